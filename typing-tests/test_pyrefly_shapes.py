"""pyrefly's shape types on the typed containers. Run it through pyrefly_shapes.sh."""

import os
import runpy
import shutil

import checkers
import pytest
from corpus import HERE, Case

SHAPES = os.environ.get("TYPING_TESTS_SHAPES", "")
CASE = Case("steps.py", HERE / "cases" / "shapes" / "steps.py")

pytestmark = pytest.mark.skipif(not SHAPES, reason="pyrefly_shapes.sh installs the stubs")


def test_mistakes_are_reported_and_nothing_else(tmp_path):
    shutil.copy(CASE.path, tmp_path)
    assert CASE.mismatches("pyrefly", checkers.pyrefly(tmp_path.resolve(), SHAPES)) == []


def test_the_program_runs(monkeypatch):
    monkeypatch.syspath_prepend(SHAPES)
    assert runpy.run_path(str(CASE.path))["steps"].batch_size == (4, 5)
