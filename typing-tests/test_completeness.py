"""Every public name has a known type."""

import json
import os
import sys
from pathlib import Path

from checkers import run


def test_verifytypes_gives_100_percent(tmp_path, monkeypatch):
    # With --verifytypes, pyright ignores --pythonpath and takes the first Python on the path.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    options = ("--verifytypes", "tensordict", "--ignoreexternal", "--outputjson")
    report = json.loads(run(tmp_path, "pyright", *options))["typeCompleteness"]
    gaps = [
        f"{symbol['name']}: {item['message']}"
        for symbol in report["symbols"]
        for item in symbol["diagnostics"]
        if item["severity"] == "error"
    ]
    # One gap in a base class makes hundreds of names partially unknown, so those are listed last.
    gaps.sort(key=lambda gap: "partially unknown" in gap)
    assert report["completenessScore"] == 1, "\n".join(gaps[:40])
