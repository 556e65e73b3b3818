"""The programs under cases/, and what each checker must say about them.

A line that ends in `# expect: KIND` must get one of the error codes that expectations.toml lists
for that kind and checker, and no other. Any other line, and a kind that lists no code for the
checker, must get no diagnostic at all. A file with a line `# checkers: A B` is for those alone.
"""

import re
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

from checkers import CHECKERS, ROOT

HERE = Path(__file__).resolve().parent
KINDS = tomllib.loads((HERE / "expectations.toml").read_text())

_EXPECT = re.compile(r"# expect: ([\w-]+)$")
_ONLY = re.compile(r"^# checkers: (.+)$", re.MULTILINE)


class Case(NamedTuple):
    name: str
    path: Path

    @property
    def checkers(self):
        only = _ONLY.search(self.path.read_text())
        return only[1].split() if only else list(CHECKERS)

    @property
    def kinds(self):
        """The kind that each marked line names, by line number."""
        lines = enumerate(self.path.read_text().splitlines(), start=1)
        return {number: mark[1] for number, line in lines if (mark := _EXPECT.search(line))}

    def mismatches(self, checker, diagnostics):
        """Describe each way in which a checker's diagnostics differ from the marks."""
        expected = {line: KINDS[kind].get(checker, []) for line, kind in self.kinds.items()}
        found = [item for item in diagnostics if item.file == self.name]
        lines = {item.line for item in found}
        return [
            f"{self.name}:{item.line}: unexpected [{item.code}] {item.message}"
            for item in found
            if item.code not in expected.get(item.line, [])
        ] + [
            f"{self.name}:{line}: missed {self.kinds[line]}"
            for line, codes in expected.items()
            if codes and line not in lines
        ]


def _cases_in(folder, prefix):
    return [Case(f"{prefix}/{path.name}", path) for path in sorted(folder.glob("*.py"))]


RIGHT = _cases_in(HERE / "cases" / "right", "right")
WRONG = _cases_in(HERE / "cases" / "wrong", "wrong")
EXAMPLES = [
    case
    for case in _cases_in(ROOT / "docs" / "examples", "examples")
    if case.path.name != "mistakes.py"
]
CASES = RIGHT + WRONG + EXAMPLES


def copy_for(checker, folder):
    """Fill a folder with the cases that are meant for one checker."""
    for case in CASES:
        if checker in case.checkers:
            (folder / case.name).parent.mkdir(exist_ok=True)
            shutil.copy2(case.path, folder / case.name)
    for package in ("right", "wrong"):
        (folder / package / "__init__.py").touch()
