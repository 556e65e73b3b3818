"""`pytest --tensordict`: each dry run as a test.

pytest loads this in every project that has tensordict installed. It lies outside that package,
and imports it only once the option is given, so that other test runs never wait for torch.
"""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the options."""
    group = parser.getgroup("tensordict")
    group.addoption(
        "--tensordict",
        action="store_true",
        help="collect everything marked @tensordict.dry_run as a test",
    )
    group.addoption(
        "--tensordict-timeout",
        type=float,
        metavar="SECONDS",
        help="the time limit of each dry run",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker with which `-m` selects the dry runs."""
    config.addinivalue_line("markers", "dry_run: a dry run that --tensordict collected")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Look for marks in every Python file, whatever its name."""
    if not parent.config.getoption("tensordict") or file_path.suffix != ".py":
        return None
    from tensordict_pytest_plugin.items import MarkedFile

    return MarkedFile.from_parent(parent, path=file_path)
