"""Show each mistake being caught: of names and types by mypy and pyright, of shapes by dry runs.

The exit status is 1 unless they report every marked line, and nothing in cartpole.py.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

HERE = Path(__file__).resolve().parent
MARK = "# mistake: "

Place: TypeAlias = tuple[str, int]
"""A file name and a line number."""

Findings: TypeAlias = dict[Place, str]


def run(checker: str, *arguments: str | Path) -> str:
    """Run a checker with this interpreter, and return its report."""
    command = [sys.executable, "-m", checker, *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=HERE.parents[1])
    if done.returncode not in (0, 1) or (done.returncode and not done.stdout):
        sys.exit(f"{checker} did not run:\n{done.stdout}{done.stderr}")
    return done.stdout


def mypy(files: Sequence[Path]) -> Findings:
    """The first error that `mypy --strict` reports on each line."""
    report = run("mypy", "--strict", "--follow-imports=silent", "--output=json", *files)
    errors = [json.loads(line) for line in report.splitlines() if line]
    return {
        (Path(error["file"]).name, error["line"]): error["message"]
        for error in reversed(errors)
        if error["severity"] == "error"
    }


def pyright(files: Sequence[Path]) -> Findings:
    """The first error or warning that pyright reports on each line."""
    report = json.loads(run("pyright", "--outputjson", "--pythonpath", sys.executable, *files))
    return {
        (Path(error["file"]).name, error["range"]["start"]["line"] + 1): error["message"]
        for error in reversed(report["generalDiagnostics"])
        if error["severity"] != "information"
    }


def dry_runs(files: Sequence[Path]) -> Findings:
    """The first error that `python -m tensordict check` reports on each line."""
    errors = json.loads(run("tensordict", "check", "--format=json", *files))
    return {(Path(error["path"]).name, error["line"]): error["message"] for error in errors[::-1]}


def marked_lines(file: Path) -> dict[Place, str]:
    """The lines that a comment marks as mistakes."""
    lines = enumerate(file.read_text(encoding="utf-8").splitlines(), 1)
    return {(file.name, number): line.strip() for number, line in lines if MARK in line}


def compare(marked: dict[Place, str], reports: dict[str, Findings]) -> int:
    """Print what each checker made of each mistake. Return how many results were wrong."""
    wrong = 0
    for place, line in marked.items():
        code, _, reason = line.partition(MARK)
        print(f"\n{place[0]}:{place[1]}: {reason}\n    {code.strip()}")
        for checker, findings in reports.items():
            print(f"    {checker + ':':9}{findings.get(place, 'NOT CAUGHT').splitlines()[0]}")
            wrong += place not in findings
    for checker, findings in reports.items():
        for place in sorted(findings.keys() - marked.keys()):
            print(f"\n{place[0]}:{place[1]}: UNEXPECTED from {checker}: {findings[place]}")
            wrong += 1
    return wrong


def main() -> int:
    """Check the clean file and the two faulty ones."""
    clean, faulty = HERE / "cartpole.py", HERE / "mistakes.py"
    print(f"Running mypy --strict and pyright on {clean.name} and {faulty.name}...", flush=True)
    marked = marked_lines(faulty)
    wrong = compare(marked, {"mypy": mypy([clean, faulty]), "pyright": pyright([clean, faulty])})
    shapes = HERE / "wrong_shapes.py"
    print(f"\nRunning python -m tensordict check on {clean.name} and {shapes.name}...", flush=True)
    hidden = marked_lines(shapes)
    wrong += compare(hidden, {"dry run": dry_runs([clean, shapes])})
    if wrong:
        print(f"\nFAILED: {wrong} missed or unexpected.")
        return 1
    print(f"\n{clean.name} is clean, and both checkers caught all {len(marked)} mistakes.")
    print(f"The dry runs caught {len(hidden)} more, which no type checker sees.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
