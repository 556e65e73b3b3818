import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name)


def figures(pattern, capsys):
    return [
        float(figure) for figure in re.findall(pattern + r" (\d+\.\d+)", capsys.readouterr().out)
    ]


def test_the_cartpole_policy_learns(capsys):
    pytest.importorskip("gymnasium")
    load("cartpole")["main"]()
    before, after = figures("training:", capsys)
    assert before < 30 and after > 150


def test_the_text_model_learns_in_one_graph(capsys):
    torch.compiler.reset()
    graphs = []
    load("text_batches")["main"](lambda graph, _: graphs.append(graph) or graph.forward)
    first, last = figures("loss", capsys)
    assert last < first / 5 and len(graphs) == 1


def test_both_checkers_catch_every_mistake():
    run = subprocess.run(
        [sys.executable, EXAMPLES / "show_checks.py"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "caught all 10 mistakes" in run.stdout


def test_a_missed_or_unexpected_finding_fails_the_demonstration(capsys):
    marked = {("a.py", 1): "x.typo  # mistake: a typo"}
    assert load("show_checks")["compare"](marked, {"mypy": {("a.py", 2): "oops"}}) == 2
    assert re.search(r"NOT CAUGHT.*UNEXPECTED", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    "checker",
    [
        ["mypy", "--strict", "--follow-imports=silent"],
        ["pyright", "--pythonpath", sys.executable],
        ["ty", "check", "--python", sys.executable],
        ["pyrefly", "check", "--python-interpreter-path", sys.executable],
    ],
    ids=lambda checker: checker[0],
)
def test_the_checkers_accept_the_text_example(checker):
    command = [sys.executable, "-m", *checker, EXAMPLES / "text_batches.py"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=EXAMPLES.parents[1])
    assert run.returncode == 0, run.stdout + run.stderr
