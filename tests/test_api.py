"""Released names, keywords and import paths keep working. Additions are free.

At a release, `python -m tests.test_api` records what is new. Removing or narrowing a line of the
snapshot by hand breaks a program that someone has written.
"""

import importlib
import inspect
import math
import subprocess
import sys
from functools import reduce
from inspect import Parameter
from pathlib import Path

import pytest

import tensordict

SNAPSHOT = Path(__file__).with_name("api_snapshot.txt")
COMMON = "tensordict:TensorCollection."
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# Python makes these itself, or they are a means to something that other tests check.
MACHINERY = {
    *("__abstractmethods__", "__annotate_func__", "__annotations__", "__annotations_cache__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__orig_bases__", "__parameters__"),
    *("__slots__", "__static_attributes__", "__weakref__", "__init__", "__new__", "__getattr__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__init_subclass__"),
}


def public_modules():
    root = Path(tensordict.__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(("tensordict", *parts)))


def public_names(module):
    """What `__all__` lists, or without one, what the module defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, thing in vars(module).items()
        if not name.startswith("_") and getattr(thing, "__module__", None) == module.__name__
    ]


def ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("tensordict")


def parameters(thing):
    """Names, kinds and defaults, without annotations, whose spelling varies between Pythons."""
    try:
        signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    except (TypeError, ValueError):
        return ""
    literal = (type(None), bool, int, float, str, tuple)
    shown = [
        p.replace(
            annotation=p.empty,
            default=p.default if p.default is p.empty or type(p.default) in literal else ...,
        )
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def describe(path, thing, seen):
    if not inspect.isclass(thing):
        yield path + (parameters(thing) if callable(thing) and ours(thing) else "")
        return
    yield path + (parameters(thing) if ours(thing.__init__) else "")
    if thing in seen or not ours(thing):
        return
    seen.add(thing)
    inherited = tensordict.TensorCollection.__mro__ if is_container(thing) else ()
    for name in dir(thing):
        owner = next((base for base in thing.__mro__ if name in vars(base)), None)
        member = getattr(thing, name, None)
        if not ours(owner) or owner in inherited or name in MACHINERY:
            continue
        if not name.startswith("_"):
            yield f"{path}.{name}" + (parameters(member) if inspect.isroutine(member) else "")
        elif name.startswith("__") and inspect.isroutine(member):
            yield f"{path}.{name}"


def is_container(thing):
    base = tensordict.TensorCollection
    return inspect.isclass(thing) and issubclass(thing, base) and thing is not base


def surface():
    """One line a name: `module:name(parameters)`. The containers' common members stand once."""
    lines, seen = set(), set()
    for module in sorted(public_modules(), key=lambda module: module.__name__):
        lines.add(f"{module.__name__}:")
        for name in public_names(module):
            lines.update(describe(f"{module.__name__}:{name}", getattr(module, name), seen))
    return lines


def parse(text):
    function = eval(f"lambda {text[1:-1]}: None", {"inf": math.inf})
    return list(inspect.signature(function).parameters.values())


def narrowings(released, current):
    """The reasons why a call that fits the first parameter list may not fit the second."""
    old, new = parse(released), parse(current)
    by_place = [p for p in new if p.kind in POSITIONAL]
    by_name = {p.name: p for p in new if p.kind in NAMED}
    kept = set()
    for place, p in enumerate(old):
        if p.kind in VARIADIC:
            if not any(other.kind is p.kind for other in new):
                yield f"{p} is gone"
            continue
        at_place = by_place[place] if place < len(by_place) else None
        # Nobody passes the instance or the class by name.
        unnamed = p.kind is Parameter.POSITIONAL_ONLY or p.name in ("self", "cls")
        heir = at_place if unnamed else by_name.get(p.name)
        if heir is None:
            yield f"{p.name} is gone"
            continue
        kept.add(heir.name)
        if p.kind in POSITIONAL and heir is not at_place:
            yield f"{p.name} has lost its place"
        if p.default is p.empty:
            continue
        if heir.default is p.empty:
            yield f"{p.name} has lost its default"
        # None and markers stand for "not given", and say nothing of the behaviour.
        elif p.default != heir.default and not {p.default, heir.default} & {None, ...}:
            yield f"the default of {p.name} has changed"
    for p in new:
        if p.name not in kept and p.kind not in VARIADIC and p.default is p.empty:
            yield f"{p.name} is required"


def breaks(line):
    """The ways in which the package fails a line of the snapshot."""
    path, bracket, rest = line.partition("(")
    module_name, _, name = path.partition(":")
    try:
        module = importlib.import_module(module_name)
        thing = reduce(getattr, name.split("."), module) if name else module
    except (ImportError, AttributeError):
        return [f"{path} is gone"]
    exported = name.partition(".")[0]
    if exported and exported not in getattr(module, "__all__", [exported]):
        return [f"{path} is not in __all__"]
    if not bracket:
        return []
    current = parameters(thing) or "()"
    return [f"{path}: {reason}" for reason in narrowings(bracket + rest, current)]


def test_nothing_released_is_removed_or_narrowed():
    assert [fault for line in SNAPSHOT.read_text().splitlines() for fault in breaks(line)] == []


def test_no_container_narrows_a_common_member():
    lines = SNAPSHOT.read_text().splitlines()
    recorded = {line.partition("(")[0] for line in lines}
    containers = [n for n in tensordict.__all__ if is_container(getattr(tensordict, n))]
    inherited = [
        line.replace(COMMON, f"tensordict:{name}.")
        for name in containers
        if f"tensordict:{name}" in recorded
        for line in lines
        if line.startswith(COMMON)
    ]
    assert len(inherited) > 1000
    own = [line for line in inherited if line.partition("(")[0] not in recorded]
    assert [fault for line in own for fault in breaks(line)] == []


@pytest.mark.parametrize(
    ("released", "current", "reasons"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *rest, d=3, **options)", []),
        ("(a, *, b=1)", "(a=0, b=1)", []),
        ("(a, /)", "(renamed)", []),
        ("(self, a)", "(self, /, a)", []),
        ("(*, a=1, b=2)", "(*, b=2, a=1)", []),
        ("(a=None)", "(a=...)", []),
        ("(a, b=1)", "(a)", ["b is gone"]),
        ("(a, *, b=1)", "(a, **options)", ["b is gone"]),
        ("(a)", "(renamed)", ["a is gone", "renamed is required"]),
        ("(a)", "(a, /)", ["a is gone", "a is required"]),
        ("(a, b)", "(a, *, b)", ["b has lost its place"]),
        ("(a, b=1)", "(a, c=0, b=1)", ["b has lost its place"]),
        ("(a=1)", "(a)", ["a has lost its default"]),
        ("(a=False)", "(a=True)", ["the default of a has changed"]),
        ("(a)", "(a, *, b)", ["b is required"]),
        ("(*keys, **options)", "(keys=())", ["*keys is gone", "**options is gone"]),
    ],
)
def test_what_counts_as_narrowing(released, current, reasons):
    assert list(narrowings(released, current)) == reasons


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("tensordict.vanished:", "is gone"),
        ("tensordict.utils:vanished", "is gone"),
        ("tensordict:TensorDict.vanished(self)", "is gone"),
        ("tensordict:__doc__", "is not in __all__"),
        ("tensordict:TensorDict.clone(self, *, vanished=1)", "vanished is gone"),
    ],
)
def test_a_removal_is_found(line, fault):
    (found,) = breaks(line)
    assert found.endswith(fault)


def test_every_public_name_has_a_docstring():
    for module in public_modules():
        for thing in [getattr(module, name) for name in getattr(module, "__all__", ())]:
            members = inspect.getmembers(thing) if inspect.isclass(thing) else []
            for name, member in [(module.__name__, thing), *members]:
                if callable(member) and ours(member) and not name.startswith("_"):
                    assert inspect.getdoc(member), (thing, name)


def test_import_is_light():
    heavy = [
        "torch._dynamo",
        "h5py",
        "zarr",
        "redis",
        "pandas",
        "pyarrow",
        "safetensors",
        "tensordict._backends",
        "tensordict._containers.stores",
    ]
    program = (
        "import gc, sys, torch; before = set(sys.modules); import tensordict\n"
        f"print(gc.isenabled(), *[m for m in {heavy} if m in sys.modules and m not in before])\n"
        "print(tensordict.store.TensorDictStore is tensordict.TensorDictStore, end=' ')\n"
        "print(callable(tensordict.memmap))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True) == "True\nTrue True\n"
    )


if __name__ == "__main__":
    if faults := [fault for line in SNAPSHOT.read_text().splitlines() for fault in breaks(line)]:
        sys.exit("\n".join(faults))
    SNAPSHOT.write_text("\n".join(sorted(surface())) + "\n")
