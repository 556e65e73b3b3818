"""Marking, finding and importing code, the output, and the pytest option."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from tensordict import dry_run
from tensordict._cli.main import main
from tensordict._dry_run.command import check

ROOT = Path(__file__).parents[2]
RIGHT = "@dry_run\ndef right(x: Float[Tensor, 'b t']) -> Float[Tensor, 'b']:\n    return x.sum(1)\n"
WRONG = "@dry_run\ndef wrong(x: Float[Tensor, 'b t']) -> Float[Tensor, 'b']:\n    return x.sum(0)\n"


def places(*targets, **options):
    findings = check([str(target) for target in targets], **options).findings
    return [(finding.shown_path, finding.line, finding.code) for finding in findings]


def test_marking_changes_nothing():
    def function(): ...

    class Net(torch.nn.Module): ...

    before = dict(vars(function)), dict(vars(Net))
    assert dry_run(function) is dry_run(d=3)(function) is function and dry_run()(Net) is Net
    assert (vars(function), vars(Net)) == before
    for wrong in (12, torch.nn.Linear(2, 2)):
        with pytest.raises(TypeError, match="marks a function, a method or a class"):
            dry_run(wrong)


def test_the_formats_and_the_exit_status(write, capsys):
    write(RIGHT, "good.py"), write(WRONG, "a,b/bad.py")
    assert main(["check", "good.py"]) == 0
    assert capsys.readouterr() == ("", "No errors in 1 dry run.\n")
    assert main(["check", "."]) == 1
    text = capsys.readouterr().out
    assert text.startswith("a,b/bad.py:8: error: the result has") and text.endswith(" [shape]\n")
    assert main(["check", "--format", "json", "."]) == 1
    (record,) = json.loads(capsys.readouterr().out)
    assert record["message"] in text
    del record["message"]
    assert record == {"path": "a,b/bad.py", "line": 8, "code": "shape", "target": "wrong"}
    assert main(["check", "--format", "github", "."]) == 1
    assert capsys.readouterr().out.startswith("::error file=a%2Cb/bad.py,line=8,title=shape::the")


def test_one_failure_hides_no_other(write, tmp_path):
    write("import not_installed\n" + RIGHT, "a.py")
    write(RIGHT + "def (", "b.py")
    write(RIGHT + "raise SystemExit(0)", "c.py")
    write("@dry_run\ndef leaves():\n    raise SystemExit(0)\n" + WRONG, "d.py")
    assert places(".", "nowhere") == [
        ("nowhere", 1, "import"),
        ("a.py", 6, "import"),
        ("b.py", 9, "import"),
        ("c.py", 9, "import"),
        ("d.py", 8, "exception"),
        ("d.py", 11, "shape"),
    ]


def test_only_marked_code_runs(write, tmp_path):
    write("dry_run = True\nopen('ran', 'w')", "script.py")
    write(WRONG, ".venv/lib/other.py")
    assert places(".") == [(".", 1, "nothing-marked")]
    write("def unmarked():\n    open('ran', 'w')\n" + RIGHT, "model.py")
    assert places(".") == [] and not (tmp_path / "ran").exists()


def test_a_mark_that_an_import_does_not_reach_is_reported(found):
    (finding,) = found("def main():\n    @dry_run\n    def inner(): ...")
    assert (finding.code, finding.line) == ("not-run", 3)


def test_other_spellings_of_the_mark(write):
    write(WRONG.removeprefix("@dry_run\n"), "library.py")
    write(
        "import library, tensordict as td\ndry_run(library.wrong)\nsmall = td.dry_run(b=2)\n"
        + WRONG.replace("@dry_run", "@small")
        + RIGHT.replace("right", "wrong"),
        "marks.py",
    )
    assert places("marks.py") == [("library.py", 7, "shape"), ("marks.py", 11, "shape")]


@pytest.mark.parametrize("target", ["src", "src/lab/models/net.py", "lab", "lab.models.net"])
@pytest.mark.parametrize("has_init", [True, False])
def test_packages_with_relative_imports(write, tmp_path, target, has_init):
    for folder in ("src/lab", "src/lab/models") if has_init else ():
        write("", f"{folder}/__init__.py")
    write("class Step(TensorClass):\n    x: Float[Tensor, '*batch d']", "src/lab/data.py")
    source = "from ..data import Step\n@dry_run\ndef f(s: 'Step') -> 'Step':\n    return s.x"
    write(source, "src/lab/models/net.py")
    sys.path[:0] = [] if target.startswith("src") else [str(tmp_path / "src")]
    assert places(target) == [("src/lab/models/net.py", 9, "type")]
    for name in ("lab", "lab.models"):
        sys.modules.pop(name)


def test_a_script_imports_its_neighbours_and_from_the_current_directory(write):
    write("A = 1", "project/common.py"), write("B = 1", "tools/beside.py")
    write("import beside, project.common\n" + RIGHT, "tools/script.py")
    assert places("tools") == []
    del sys.modules["project"]


def test_files_with_one_name_are_kept_apart(write):
    for folder, size in (("first", 3), ("second", 4)):
        write(f"SIZE = {size}", f"{folder}/settings.py")
        write(f"from settings import SIZE\nassert SIZE == {size}\n{WRONG}", f"{folder}/model.py")
    write(WRONG, "json.py"), write(WRONG, "my-model.v2.py")
    assert [place[::2] for place in places(".")] == [
        (name, "shape")
        for name in ("json.py", "my-model.v2.py", "first/model.py", "second/model.py")
    ]


def test_the_time_limit(write):
    write("@dry_run\ndef endless():\n    while True: pass\n", "a.py")
    assert places("a.py", timeout=0.05) == [("a.py", 8, "timeout")]


def test_a_run_leaves_no_trace(found, capsys):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return generators, torch.get_rng_state().tolist(), torch.is_grad_enabled()

    before = state()
    assert not found("""
        import random, numpy
        print("imported")
        torch.manual_seed(3)
        @dry_run
        def f(x: Float[Tensor, "b"]):
            print(random.random(), numpy.random.rand(), torch.rand(1))
            torch.set_grad_enabled(False)
    """)
    assert state() == before and capsys.readouterr() == ("", "")


def test_compiled_code_runs_uncompiled(found):
    (finding,) = found("""
        @dry_run
        @torch.compile(fullgraph=True, backend=lambda *_: 1 / 0)
        def f(v: Float[Tensor, "b 1"], r: Float[Tensor, "b"]):
            return v - r
    """)
    assert finding.code == "broadcast"


def test_the_pre_commit_hook_runs_the_check(write):
    write(WRONG)
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert main(hook["entry"].removeprefix("python -m tensordict").split() + hook["args"]) == 1


def test_pytest_collects_each_dry_run(write, monkeypatch, capsys):
    write(RIGHT + WRONG, "model.py"), write("import not_installed\n" + RIGHT, "broken.py")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytest.main(["-p", "tensordict_pytest_plugin", "--assert=plain", "-v", "--tensordict"])
    output = capsys.readouterr().out
    assert "model.py::right PASSED" in output and "2 failed, 1 passed" in output
    assert "model.py:11: error: the result has shape `[t]`" in output


def test_the_plugin_costs_other_test_runs_nothing(write, tmp_path, monkeypatch):
    write(WRONG, "model.py")
    test = "import sys\ndef test(): assert 'torch' not in sys.modules"
    (tmp_path / "test_light.py").write_text(test)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "pytest", "-p", "tensordict_pytest_plugin"]
    assert "= 1 passed" in subprocess.run(command, capture_output=True, text=True).stdout
