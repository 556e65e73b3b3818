"""Every backend passes the contract suite, plain and in both typed containers."""

import runpy
import shutil
from pathlib import Path

import pytest

from tensordict import PersistentTensorDict, TensorDict
from tensordict.backend import ExternalTensorDict, RowView
from tests.containers import Sample, TypedSample, ids, lazy, sample
from tests.contract import ROWS, Contract

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "sqlite_backend.py"
WRAPPERS = {
    "plain": lambda td: td,
    "tensorclass": Sample.from_tensordict,
    "typed": TypedSample.from_tensordict,
}


class Wrapped(Contract):
    chains = 8

    @pytest.fixture(params=WRAPPERS)
    def box(self, request, make):
        stored = make(sample(ROWS))
        yield WRAPPERS[request.param](stored)
        stored.close()


class Copied(Wrapped):
    """A save waits for the disk, so each test works on a copy of one."""

    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("saved") / "data"
        PersistentTensorDict.from_dict(sample(ROWS), path, backend=cls.backend).close()
        return path

    @pytest.fixture
    def make(self, saved, tmp_path):
        (shutil.copytree if saved.is_dir() else shutil.copy)(saved, path := tmp_path / "data")
        return lambda _: PersistentTensorDict(filename=path, mode="r+", backend=self.backend)


class TestHdf5(Copied):
    backend = "h5"


class TestZarr(Copied):
    backend = "zarr"


class TestRedis(Wrapped):
    @pytest.fixture
    def make(self, address):
        return lambda td: td.to_store(**address)


class TestShardsOnRedis(Contract):
    chains = 8

    @pytest.fixture
    def make(self, address):
        return lambda td: td.to_store(shards=3, **address)


class TestLazyStackOnRedis(Wrapped):
    @pytest.fixture
    def make(self, address):
        return lambda td: lazy(td).to_store(**address)


class TestLazyStackOnRedisAlongTheLastDimension(Contract):
    chains = 8

    @pytest.fixture
    def make(self, address):
        return lambda td: lazy(td, -1).to_store(**address)


class TestSqliteExample(Contract):
    chains = 8
    driver = runpy.run_path(str(EXAMPLE))["SqliteDriver"]

    @pytest.fixture
    def box(self):
        stored = ExternalTensorDict(self.driver(":memory:"), batch_size=ROWS.shape)
        yield stored.update(sample(ROWS))
        stored.close()

    def test_it_opens_again(self, tmp_path):
        first = ExternalTensorDict(self.driver(tmp_path / "db"), batch_size=[4, 3])
        first.update(sample(ROWS)).rename_("a", "b").close()
        second = ExternalTensorDict(self.driver(tmp_path / "db"))
        assert (second == sample(ROWS)).all() and second.names == ["a", "b"]
        second.close()

    def test_it_is_short_and_runs(self, capsys):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        assert capsys.readouterr().out == "[1.0, 2.0, 1.0, 1.0] [None, 'second', None, None]\n"
        assert len(EXAMPLE.read_text().splitlines()) < 100
        assert EXAMPLE.read_text() in (EXAMPLE.parents[1] / "new_backend.md").read_text()


class TestRowView(Contract):
    chains = 8

    @pytest.fixture
    def make(self):
        def make(td):
            whole = sample(ids(6, 3, start=500))
            whole[[4, 0, 2, 5]] = td
            return RowView(whole, [4, 0, 2, 5])

        return make

    def test_adding_and_removing(self, box):
        box.set("extra", ROWS * 3)
        assert (box["extra"] == ROWS * 3).all()
        with pytest.raises(RuntimeError, match=r"Cannot remove .*extra.* from some rows"):
            del box["extra"]

    def test_it_needs_no_batch_dimension(self):
        whole = TensorDict(x=1.0)
        RowView(whole, None)[0]["x"] = 2.0
        assert whole["x"] == 2
        with pytest.raises(IndexError, match="0-d container"):
            RowView(whole, None)[[0, 0]]["x"]
