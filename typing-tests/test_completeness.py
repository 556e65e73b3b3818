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
        # A gap in a base class shows in each subclass too.
        if item["severity"] == "error" and "Type of base class" not in item["message"]
    ]
    assert not gaps, "\n".join(gaps)
    assert report["completenessScore"] == 1
