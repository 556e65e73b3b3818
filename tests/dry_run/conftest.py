import itertools
import sys
import textwrap

import pytest

from tensordict._dry_run.command import check

collect_ignore = ["corpus"]

HEAD = """\
import torch
from jaxtyping import *
from torch import Tensor, nn
from tensordict import PerRow, TensorClass, TensorDict, dry_run
from tensordict.nn import TensorDictModule, TensorDictSequential
"""
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    """A check imports files and extends the path, which must not reach the next test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    """Write a module with the usual imports, which take five lines."""

    def write(source, name=None):
        path = tmp_path / (name or f"case_{next(NUMBERS)}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEAD + textwrap.dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture
def found(write):
    """Check some source. Lines are counted from its own first."""

    def found(source, **options):
        findings = check([str(write(source))], **options).findings
        return [finding._replace(line=finding.line - HEAD.count("\n")) for finding in findings]

    return found
