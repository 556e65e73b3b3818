"""What is reported: a finding, the comments that silence it, and the output formats."""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
import os
import re
import tokenize
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensordict._dry_run.checks.problems import Code, Problem, SourceLine
from tensordict._dry_run.subjects import Subject

_IGNORE = re.compile(r"#\s*tensordict:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]))")


class Finding(NamedTuple):
    """One error, and the marked function or class whose dry run met it."""

    path: str
    line: int
    code: Code
    message: str
    target: str = ""

    @property
    def shown_path(self) -> str:
        """The path from the current directory, if the file lies below it."""
        here = os.path.realpath(os.curdir) + os.sep
        return (
            os.path.realpath(self.path).removeprefix(here)
            if os.path.isabs(self.path)
            else self.path
        )

    def __str__(self) -> str:
        return f"{self.shown_path}:{self.line}: error: {self.message} [{self.code}]"


def unless_ignored(problem: Problem, message: str, subject: Subject) -> list[Finding]:
    """The finding for a problem, or none if a comment silences a line that led to it."""
    places = problem.stack or (subject.place,)
    if any(is_ignored(place, problem.code) for place in places):
        return []
    if len(set(places)) > 1:
        message = f"{message.removesuffix('.')}, in the dry run of `{subject.name}`"
    return [Finding(*places[0], problem.code, message, subject.name)]


def is_ignored(place: SourceLine, code: str) -> bool:
    """Say whether the statement at a place has a comment `# tensordict: ignore[code]`."""
    lines = linecache.getlines(place.path)
    if not any(_IGNORE.search(line) for line in lines):
        return False
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        span = _statement_at(place.line, "".join(lines))
        for token in tokenize.generate_tokens(iter(lines).__next__):
            is_comment = token.type == tokenize.COMMENT and token.start[0] in span
            found = _IGNORE.search(token.string) if is_comment else None
            if found and (found[1] is None or code in re.split(r"[\s,]+", found[1])):
                return True
    return False


def _statement_at(line: int, source: str) -> range:
    """The lines of the statement, or of the head of the block, that a line is part of."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            inner = [child.lineno for child in ast.walk(node) if isinstance(child, ast.stmt)][1:]
            last = max(node.lineno, min(inner) - 1) if inner else node.end_lineno or node.lineno
            if first <= line <= last:
                return range(first, last + 1)
    return range(line, line + 1)


def _as_text(findings: Sequence[Finding]) -> str:
    return "".join(f"{finding}\n" for finding in findings)


def _as_json(findings: Sequence[Finding]) -> str:
    records = [{**finding._asdict(), "path": finding.shown_path} for finding in findings]
    return json.dumps(records, indent=2) + "\n"


def _as_github(findings: Sequence[Finding]) -> str:
    """Workflow commands, which GitHub Actions shows beside the lines of a pull request."""

    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in text)

    lines = []
    for finding in findings:
        path = escaped(finding.shown_path, "%\r\n:,")
        message = escaped(f"{finding.message} [{finding.code}]", "%\r\n")
        lines.append(f"::error file={path},line={finding.line},title={finding.code}::{message}\n")
    return "".join(lines)


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "text": _as_text,
    "json": _as_json,
    "github": _as_github,
}
