"""The plugin across edits, beside pydantic's, and on broken code.

These runs skip torch, which takes mypy most of its time, so the fields are numbers and strings.
"""

import os
import shutil
import textwrap
import time

import pytest
from checkers import OTHER_MYPY, PLUGIN, ROOT, parse_mypy, run

from tensordict_mypy_plugin import plugin

WITHOUT_SITE_PACKAGES = f"""
no_site_packages = True
mypy_path = {ROOT}, {ROOT / "stubs"}
[mypy-tensordict.*,_tensordict_stubs.*]
ignore_errors = True
"""
# Not for the daemon, which would load the skipped modules after all, one at a time.
SKIPPING_TORCH = """
[mypy-torch.*,numpy.*,h5py.*,zarr.*,redis.*,pandas.*,pyarrow.*,safetensors.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


class Project:
    def __init__(self, folder, plugins=(PLUGIN,), settings=WITHOUT_SITE_PACKAGES):
        self.folder = folder
        self.clock = time.time()
        header = f"[mypy]\nplugins = {', '.join(plugins)}\ncheck_untyped_defs = True"
        (folder / "mypy.ini").write_text(header + settings)

    def write(self, files):
        self.clock += 2  # mypy misses an edit that keeps a file's size and second.
        for name, text in files.items():
            (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
            os.utime(self.folder / name, (self.clock, self.clock))

    def check(self):
        return parse_mypy(run(self.folder, "mypy", "."))

    def daemon(self, *arguments):
        return parse_mypy(run(self.folder, "mypy.dmypy", *arguments))

    def summary(self, diagnostics):
        """Each diagnostic as the text of its line and its code."""
        return {
            ((self.folder / item.file).read_text().splitlines()[item.line - 1].strip(), item.code)
            for item in diagnostics
        }


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """Makes projects whose cache holds the library and nothing else."""
    seed = Project(tmp_path_factory.mktemp("seed"))
    seed.write({"seed.py": "import tensordict.nn"})
    assert seed.check() == []

    def make():
        project = Project(tmp_path_factory.mktemp("project"))
        shutil.copytree(seed.folder / ".mypy_cache", project.folder / ".mypy_cache")
        return project

    return make


FILES = {
    "bases.py": """
        from tensordict import TensorClass
        Base = TensorClass["frozen"]
        class Middle(TensorClass, shadow=True): ...
    """,
    "leaf.py": """
        from tensordict import TypedTensorDict
        class Leaf(TypedTensorDict):
            level: int
    """,
    "models.py": """
        from typing import NotRequired
        from bases import Base, Middle
        from leaf import Leaf
        from tensordict import TypedTensorDict, tensorclass
        class Point(Base):
            x: int
        class Totals(Middle):
            sum: int
        class State(TypedTensorDict):
            leaf: Leaf
            note: NotRequired[str]
        class Later(State):
            def read(self) -> None:
                self["leaf", "level"]
        @tensorclass(frozen=True)
        class Frame:
            size_hint: int
    """,
    "source.py": """
        from models import State
        from tensordict import TensorDict
        from tensordict.nn import dispatch
        def load() -> State: raise NotImplementedError
        class Net:
            @dispatch
            def forward(self, tensordict: TensorDict) -> TensorDict: return tensordict
    """,
    "other.py": """
        from tensordict import TypedTensorDict
        class Other(TypedTensorDict):
            note: str
    """,
    "use.py": """
        from models import Frame, Point
        from source import Net, load
        def points() -> None:
            Point(1).x = 2
            Frame(1, batch_size=[])[None].size_hint = 2
        def keys() -> None:
            load()["leaf", "level"]
            load().get("note").upper()
        def modules() -> None:
            Net().forward(a=1)
    """,
}
POINT = ("Point(1).x = 2", "misc")
FRAME = ("Frame(1, batch_size=[])[None].size_hint = 2", "misc")
NOTE = ('load().get("note").upper()', "union-attr")
NO_NOTE = ('load().get("note").upper()', "tensordict-key")
LEVEL = {
    ('load()["leaf", "level"]', "tensordict-key"),
    ('self["leaf", "level"]', "tensordict-key"),
}
SUM = ("sum: int", "tensordict-field")
FORWARD = ("Net().forward(a=1)", "call-arg")

# The file, the old and the new text, and all the errors afterwards. use.py never changes.
EDITS = [
    ("bases.py", '"frozen"', '"nocast"', {FRAME, NOTE}),
    ("leaf.py", "level", "width", {FRAME, NOTE, *LEVEL}),
    ("bases.py", "shadow=True", "shadow=False", {FRAME, NOTE, *LEVEL, SUM}),
    ("models.py", "(frozen=True)", "", {NOTE, *LEVEL, SUM}),
    ("models.py", "NotRequired[str]", "str", {*LEVEL, SUM}),
    ("source.py", "@dispatch", "", {*LEVEL, SUM, FORWARD}),
    ("source.py", "models import", "other import Other as", {*LEVEL, SUM, FORWARD}),
    ("other.py", "note", "memo", {*LEVEL, SUM, FORWARD, NO_NOTE}),
    ("bases.py", '"nocast"', '"frozen"', {*LEVEL, SUM, FORWARD, NO_NOTE, POINT}),
]


def history():
    """The files to write at each step, all the files after it, and the errors then."""
    files = dict(FILES)
    yield files, files, {POINT, FRAME, NOTE}
    for name, old, new, errors in EDITS:
        assert old in files[name]
        files = {**files, name: files[name].replace(old, new)}
        yield {name: files[name]}, files, errors


def test_cold_runs(new_project):
    for _, files, errors in history():
        project = new_project()
        project.write(files)
        assert project.summary(project.check()) == errors


def test_incremental_runs(new_project):
    project = new_project()
    for changed, _, errors in history():
        project.write(changed)
        assert project.summary(project.check()) == errors, list(changed)


def test_the_daemon(tmp_path):
    project = Project(tmp_path)
    project.daemon("start", "--timeout", "600")
    try:
        for changed, _, errors in history():
            project.write(changed)
            assert project.summary(project.daemon("check", ".")) == errors, list(changed)
    finally:
        project.daemon("stop")


@pytest.mark.parametrize("plugins", [(PLUGIN, "pydantic.mypy"), ("pydantic.mypy", PLUGIN)])
def test_beside_pydantic(tmp_path, plugins):
    project = Project(tmp_path, plugins, SKIPPING_TORCH)
    source = """
        from pydantic import BaseModel
        from tensordict import TensorClass
        class Config(BaseModel):
            seed: int
        class Point(TensorClass["frozen"]):
            x: int
        Config(seed="1")  # Only pydantic's plugin allows the string.
        Config.model_construct()
        Point(1).x = 2
        Point(1).get("y")
    """
    project.write({"use.py": source})
    assert project.summary(project.check()) == {
        ("Config.model_construct()", "call-arg"),
        ("Point(1).x = 2", "misc"),
        ('Point(1).get("y")', "tensordict-key"),
    }


def test_messages_say_what_to_write(new_project):
    project = new_project()
    source = """
        from tensordict import TensorClass, TypedTensorDict, promote
        class Point(TensorClass["frozne"]): ...
        class State(TypedTensorDict):
            level: int
        class Next(State):
            width: int
        def use(state: State) -> None:
            state["levl"]
            state["level"] = "deep"
            Next(**state)
            state["extra"] = 1  # type: ignore[tensordict-extra-key]
            promote(state, Next, widht=1)
            state[0].level = 1
    """
    project.write({"use.py": source})
    assert [item.message for item in project.check()] == [
        'Unknown class option "frozne"; did you mean "frozen"?',
        '"State" has no field "levl"; did you mean "level"?',
        'Value for field "level" of "State" has incompatible type "str"; expected "int"',
        'Missing field "width" in call to "Next"',
        '"Next" has no field "widht"; did you mean "width"?',
        'Missing field "width" in promotion to "Next"',
        "This write is lost, as indexing makes a new container; index the field instead, as in "
        "batch.level[index] = value",
    ]


@pytest.mark.skipif(bool(OTHER_MYPY), reason="mypy 1.20 does not show `cls(...)` to a plugin")
def test_unpacking_in_a_class_method(new_project):
    project = new_project()
    source = """
        from typing import Self
        from tensordict import TypedTensorDict
        class State(TypedTensorDict):
            level: int
        class Next(State):
            width: int
            @classmethod
            def after(cls, state: State) -> Self:
                return cls(**state)
    """
    project.write({"use.py": source})
    assert project.summary(project.check()) == {("return cls(**state)", "tensordict-unpack")}


def test_an_older_mypy_is_refused():
    with pytest.raises(RuntimeError, match=r"needs mypy 1\.20"):
        plugin("1.19.1")


def test_brackets_in_an_import_cycle(new_project):
    project = new_project()
    first = """
        from __future__ import annotations
        import second
        from tensordict import TensorClass
        class First(TensorClass["frozen"]):
            other: second.Second | None
        def annotated(value: TensorClass["nocast"]) -> None: ...
    """
    second = """
        import first
        class Second(first.First["nocast"]):
            x: int
        Second(None, 1).x = 2
    """
    project.write({"first.py": first, "second.py": second})
    assert project.summary(project.check()) == {("Second(None, 1).x = 2", "misc")}


HEADER = """\
from dataclasses import *
from typing import *
from missing import Unknown
from tensordict import TensorClass, TypedTensorDict, promote, tensorclass
from tensordict.nn import dispatch
class S(TypedTensorDict):
    a: int
s = S(a=1)
"""
BROKEN = [
    "class A(TensorClass[()]): ...",
    "class A(TensorClass[...], TensorClass[1, None, [], b'frozen', '']): ...",
    "class A(TensorClass['frozen']['nocast']): ...",
    "class A(TensorClass['a.b', 'x[y]', 'int | str', '(']): ...",
    "class A(TensorClass[*Unknown], **Unknown): ...",
    "class A(TensorClass, TypedTensorDict, frozen=undefined): ...",
    "class A(TensorClass, S, int, Unknown, metaclass=type): x: int\nA().get('y')",
    "class A(A, TensorClass['frozen']): ...",
    "class A(B['frozen']): ...\nclass B(A['frozen']): ...",
    "A = A['frozen']\nclass B(A): ...",
    "class A(TensorClass, NamedTuple): x: int\nA(1).get('x')",
    "class A(TensorClass, Protocol): x: int\nA(1)",
    "class A(TensorClass, tensor_only=True): x: Undefined; y: 1; z: Final = 3; x: int",
    "class A(TensorClass, tensor_only=True): x: 'R'\nR = Union['R', 'A']",
    "class A(TensorClass):\n    x: int\n    def x(self): ...\nA(1).get('x')",
    "class A(TensorClass): __init__ = 3\nA(**s)",
    "class A(TensorClass):\n    def __init__(): ...\nA(**s, batch_size=[])",
    "class A(TensorClass):\n    def __init__(self, *a, **k): ...\nA(*s, **s)",
    "class A(TensorClass):\n    def __new__(cls) -> int: ...\nA(**s)",
    "class A(S):\n    def __init__(self, x): ...\nA({}, **s)",
    "class A(S): b: NotRequired; c: NotRequired[int, str]; d: list[NotRequired[int]]",
    "class A(S): b: NotRequired[NotRequired['A']] = field(); s.x: NotRequired[int]",
    "class A(S): get: int; select: int\nA().get('a'); A(**s.select)",
    "@tensorclass\nclass A(NamedTuple): x: int",
    "@tensorclass\nclass A(TypedDict): x: int",
    "@tensorclass\nclass A(Unknown, Undefined): x: int",
    "@tensorclass(1, *s, frozen=s, other=2)\n@tensorclass\n@dataclass\nclass A: x: int",
    "@tensorclass\ndef f(): ...\ntensorclass(3); tensorclass()(S)",
    "s[()]; s[((),)]; s['a', 'b', 0]; s[*s]; s[Unknown]; s[undefined]",
    "s.get(); s.get(*s); s.get(**s); s.set('a'); s.set(item=1); s.select(); S.get(s, 'b')",
    "s.replace(**s); s.replace({**s, 1: 2}); s.update(); s.pop(default=1); s['a'] += ''",
    "S(**s, **s); S(**3); S(**S); S(**s.select(*s, 1)); S(**undefined.exclude('a'))",
    "@dispatch\nclass A: ...\n@dispatch(1)\ndef f(): ...\nf(1); dispatch(); dispatch(S)(1)",
    "promote(); promote(s); promote(*s); promote(s, 3); promote(Unknown, S, **s); promote(s, S, 1)",
    "s[0].a = s[undefined].a = 1; del s[0].a; s[()].a += 1; [0 for s[0].a in ()]; S[0].a = 1",
    "def f(x):\n    class A(x, TensorClass['frozen']): y: x\n    return A(**x)['y']",
]


def test_broken_code_does_not_crash_mypy(new_project):
    project = new_project()
    project.write({f"broken{n}.py": HEADER + source for n, source in enumerate(BROKEN)})
    # A crash raises CheckerFailed. An error that stops mypy early would leave files out.
    files = {item.file for item in project.check() if item.code == "import-not-found"}
    assert len(files) == len(BROKEN)
