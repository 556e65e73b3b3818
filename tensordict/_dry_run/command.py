"""`python -m tensordict check`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensordict._dry_run import search, sources
from tensordict._dry_run.findings import FORMATS, Finding


class Outcome(NamedTuple):
    """The errors of a check, and how many dry runs it made."""

    findings: list[Finding]
    runs: int


def check(targets: Sequence[str], timeout: float = search.TIMEOUT) -> Outcome:
    """Dry-run everything that is marked in some files, folders and packages."""
    findings: list[Finding] = []
    files: dict[Path, None] = {}
    for target in targets:
        try:
            files |= dict.fromkeys(sources.files_under(target))
        except OSError as error:
            findings.append(Finding(target, 1, "import", str(error)))
    runs = 0
    for path in files:
        subjects, found = sources.load(path, timeout)
        found += [finding for subject in subjects for finding in search.run(subject, timeout)]
        findings += sorted(dict.fromkeys(found), key=lambda finding: finding[:2])
        runs += len(subjects)
    if not runs and not findings:
        message = (
            f"nothing is marked in {len(files)} file(s), so nothing was checked; put "
            "@tensordict.dry_run on a function, a method or an nn.Module class"
        )
        findings.append(Finding(targets[0], 1, "nothing-marked", message))
    return Outcome(findings, runs)


def main(targets: Sequence[str], style: str, timeout: float) -> int:
    """Print the errors, and return the exit status. The summary goes to stderr."""
    findings, runs = check(targets, timeout)
    sys.stdout.write(FORMATS[style](findings))
    sys.stdout.flush()
    errors = f"Found {len(findings)} error{'s' * (len(findings) != 1)}" if findings else "No errors"
    print(f"{errors} in {runs} dry run{'s' * (runs != 1)}.", file=sys.stderr)
    return int(bool(findings))
