"""Runs the real type checkers on a folder, and reads their diagnostics."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PLUGIN = "tensordict_mypy_plugin"
TIMEOUT_S = 600

# A folder filled by `pip install --target`, to test another release of mypy. See oldest_mypy.sh.
OTHER_MYPY = os.environ.get("TYPING_TESTS_MYPY")

# Reading torch takes mypy most of its time, so the caches outlive the test run.
MYPY_CACHES = Path(OTHER_MYPY or ROOT / ".mypy_cache") / "typing-tests"

_MYPY_LINE = re.compile(r"(.+?):(\d+): error: (.*?)(?:  \[([\w-]+)\])?")
_TY_LINE = re.compile(r"(.+?):(\d+):\d+: (?:error|warning|fatal)\[([\w-]+)\] (.*)")


class Diagnostic(NamedTuple):
    file: str
    line: int
    code: str
    message: str


class CheckerFailed(Exception):
    """A checker crashed or did not start, so its silence proves nothing."""


def run(folder, module, *arguments):
    """Run a tool of this environment, and return what it printed."""
    environment = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1", "NO_COLOR": "1"}
    if OTHER_MYPY:
        environment["PYTHONPATH"] = OTHER_MYPY
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )
    output = done.stdout + done.stderr
    if done.returncode not in (0, 1) or "Traceback" in output or not done.stdout:
        raise CheckerFailed(f"{module} exited with {done.returncode}:\n{output[-4000:]}")
    return done.stdout


def parse_mypy(output):
    matches = map(_MYPY_LINE.fullmatch, output.splitlines())
    return [Diagnostic(Path(m[1]).as_posix(), int(m[2]), m[4], m[3]) for m in matches if m]


def mypy(folder, plugins=()):
    (folder / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nplugins = {', '.join(plugins)}\n"
        "[mypy-tqdm.*]\nignore_missing_imports = True\n"  # The examples use it.
    )
    cache = MYPY_CACHES / ("plugin" if plugins else "plain")
    return parse_mypy(run(folder, "mypy", "--cache-dir", cache, "."))


def mypy_with_plugin(folder):
    return mypy(folder, [PLUGIN])


def pyright(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    output = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    return [
        Diagnostic(
            _relative(folder, row["file"]),
            row["range"]["start"]["line"] + 1,
            row.get("rule", ""),
            row["message"],
        )
        for row in json.loads(output)["generalDiagnostics"]
        if row["severity"] != "information"
    ]


def ty(folder):
    (folder / "ty.toml").touch()
    output = run(folder, "ty", "check", "--python", sys.executable, "--output-format", "concise")
    matches = map(_TY_LINE.fullmatch, output.splitlines())
    return [Diagnostic(_relative(folder, m[1]), int(m[2]), m[3], m[4]) for m in matches if m]


def pyrefly(folder, *search_path):
    (folder / "pyrefly.toml").write_text(
        f'search-path = {json.dumps([".", *search_path])}\nreplace-imports-with-any = ["tqdm"]\n'
    )
    options = ("--python-interpreter-path", sys.executable, "--min-severity", "warn")
    output = run(folder, "pyrefly", "check", *options, "--output-format", "json")
    return [
        Diagnostic(_relative(folder, row["path"]), row["line"], row["name"], row["description"])
        for row in json.loads(output)["errors"]
    ]


def _relative(folder, file):
    path = (folder / file).resolve()
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


CHECKERS = {
    "plugin": mypy_with_plugin,
    "mypy": mypy,
    "pyright": pyright,
    "ty": ty,
    "pyrefly": pyrefly,
}
