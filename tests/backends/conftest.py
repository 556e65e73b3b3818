import multiprocessing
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

    def __init__(self, kind, path, **options):
        self.kind, self.path, self.options = kind, path, options

    def save(self, data, **options):
        return getattr(data, f"to_{self.kind}")(self.path, **self.options, **options)

    def open(self, cls=TensorDict, **options):
        return getattr(cls, f"from_{self.kind}")(self.path, **options)


class Store:
    kind = "redis"

    def __init__(self, address, **options):
        self.address, self.options = {**address, "td_id": "test"}, options

    def save(self, data, **options):
        return data.to_store(**self.address, **self.options, **options)

    def open(self, cls=None, **options):
        return TensorDictStore.from_store(**self.address, tensorclass_cls=cls, **options)


class Child:
    """A forked process that calls `function` with each argument that it is sent."""

    def __init__(self, function):
        self.pipe, other = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=self.serve, args=(function, other), daemon=True
        )
        self.process.start()
        other.close()

    @staticmethod
    def serve(function, pipe):
        while True:
            arguments = pipe.recv()
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                pipe.send((None, error))

    def start(self, *arguments):
        self.pipe.send(arguments)

    def result(self):
        assert self.pipe.poll(60), "the child hangs"
        result, error = self.pipe.recv()
        if error is not None:
            raise error
        return result

    def __call__(self, *arguments):
        self.start(*arguments)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()


def in_child(function):
    with Child(function) as child:
        return child()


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
