import os

import pytest

from tests.files.data import FORMATS, Saved


@pytest.fixture(params=FORMATS)
def saved(request, tmp_path):
    return Saved(tmp_path, request.param)


@pytest.fixture(autouse=True)
def synced(monkeypatch):
    """Record each fsync in place of waiting for the disk. A killed process does not need it."""
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"
