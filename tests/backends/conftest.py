import os

import pytest

from tensordict import TensorDict, TensorDictStore
from tests.backends import servers


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """A killed process does not need it."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def server():
    with servers.Server() as started:
        yield started


@pytest.fixture(scope="session")
def cluster():
    with servers.cluster() as nodes:
        yield nodes


@pytest.fixture
def address(server):
    """The arguments that reach an empty server."""
    server.client.flushall()
    return server.address


class File:
    """One place to save to and open from."""

    def __init__(self, kind, path):
        self.kind, self.path = kind, path

    def save(self, data, **options):
        return getattr(data, f"to_{self.kind}")(self.path, **options)

    def open(self, cls=TensorDict, **options):
        return getattr(cls, f"from_{self.kind}")(self.path, **options)


class Store:
    kind = "redis"

    def __init__(self, address):
        self.address = {**address, "td_id": "test"}

    def save(self, data, **options):
        return data.to_store(**self.address, **options)

    def open(self, cls=None, **options):
        return TensorDictStore.from_store(**self.address, tensorclass_cls=cls, **options)


@pytest.fixture(params=["h5", "zarr"])
def file(request, tmp_path):
    return File(request.param, tmp_path / f"my dätä.{request.param}")


@pytest.fixture
def store(address):
    return Store(address)


@pytest.fixture(params=["h5", "zarr", "redis"])
def place(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("store")
    return File(request.param, tmp_path / f"my dätä.{request.param}")
