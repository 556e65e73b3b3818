"""The nodes that pytest collects: a file with marks, and one dry run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tensordict._dry_run import search, sources
from tensordict._dry_run.findings import Finding


class MarkedFile(pytest.File):
    """A file whose marks become tests. So does a failure to import it, which stops no other."""

    def collect(self) -> Iterator[DryRun]:
        """One test for each mark."""
        timeout = self.config.getoption("tensordict_timeout") or search.TIMEOUT
        subjects, findings = sources.load(self.path.resolve(), timeout)
        runs: list[tuple[str, int, Callable[[], list[Finding]]]] = [
            *[(s.name, s.place.line, functools.partial(search.run, s, timeout)) for s in subjects],
            *[(f.target or "import", f.line, [f].copy) for f in findings],
        ]
        counts: collections.Counter[str] = collections.Counter()
        for name, line, run in runs:
            counts[name] += 1
            label = name if counts[name] == 1 else f"{name}[{counts[name]}]"
            yield DryRun.from_parent(self, name=label, line=line, run=run)


class DryRun(pytest.Item):
    """One dry run."""

    # Any: the arguments of a node are pytest's own.
    def __init__(self, *, line: int, run: Callable[[], list[Finding]], **node: Any) -> None:
        super().__init__(**node)
        self._line, self._run = line, run
        self.add_marker("dry_run")

    def runtest(self) -> None:
        """Fail with the lines that `python -m tensordict check` would print."""
        if findings := self._run():
            pytest.fail("\n".join(map(str, findings)), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        """Where the marked code is."""
        return self.path, self._line - 1, f"dry run of {self.name}"
