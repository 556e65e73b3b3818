"""A `__post_init__` that changes an instance over a file or a server."""

import dataclasses
import pickle

import pytest
import torch
from torch import Tensor

from tensordict import PersistentTensorDict, TensorClass, TensorDict, TensorDictStore, lazy_stack
from tests.backends import servers


class Inner(TensorClass):
    y: Tensor

    def __post_init__(self):
        self.y = self.y.double()


class Sample(TensorClass):
    x: Tensor
    inner: Inner
    kept: Tensor
    scratch: Tensor | None = None
    total: Tensor = dataclasses.field(default=None)
    note: str = "raw"

    def __post_init__(self):
        self.x = self.x.float()
        self.total = self.x.sum(-1)
        self.note = "opened"
        self.scratch = None


def data(rows=3):
    x = torch.arange(2 * rows).view(rows, 2)
    ones = {name: torch.ones(rows) for name in ("kept", "scratch")}
    return TensorDict(x=x, inner={"y": torch.ones(rows)}, note="raw", **ones, batch_size=[rows])


@pytest.fixture(scope="module")
def server():
    with servers.Server() as started:
        yield started


@pytest.fixture(params=["h5", "zarr", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return data().to_store(**request.getfixturevalue("server").address)
    return getattr(data(), f"to_{request.param}")(tmp_path / f"data.{request.param}")


def assert_unchanged(store):
    assert set(store.keys()) == set(data().keys()) and store["note"] == "raw"
    assert (store["x"].dtype, store["inner", "y"].dtype) == (torch.int64, torch.float32)
    assert (store.to_tensordict() == data()).all()


def test_the_values_stay_in_the_instance(store):
    sample = Sample.from_tensordict(store)
    assert (sample.x.dtype, sample.inner.y.dtype) == (torch.float32, torch.float64)
    assert (sample.total.tolist(), sample.note, sample.scratch) == ([1, 5, 9], "opened", None)
    assert sample[1].total == 5 and sample[[2, 0]].total.tolist() == [9, 1]
    assert sample.clone().inner.y.dtype is torch.float64 and "scratch" not in list(sample.keys())
    assert_unchanged(store)


def test_changes_in_place_stay_there_too(store):
    class Centred(TensorClass, skip_post_init_on_rebuild=True):
        x: Tensor
        inner: TensorDict
        kept: Tensor
        scratch: Tensor
        note: str

        def __post_init__(self):
            self.fill_("kept", 7)
            self.inner.mul_(2)
            self.inner["z"] = self.kept
            self[0] = {"x": torch.tensor([8, 8])}

    centred = Centred.from_tensordict(store)
    assert centred.x[0].tolist() == [8, 8] and centred.inner["y"].tolist() == [2] * 3
    assert centred[2].inner["z"] == 7
    assert_unchanged(store)


def test_later_writes_reach_the_store(store):
    sample = Sample.from_tensordict(store)
    sample[0] = {"x": torch.tensor([7.0, 7.0]), "kept": 2, "inner": {"y": 3}}
    assert sample.x[0].tolist() == store["x"][0].tolist() == [7, 7]
    assert sample.inner.y[0] == store["inner", "y"][0] == 3 and store["kept"][0] == 2
    sample.total = torch.zeros(3)
    assert store["total"].tolist() == sample.total.tolist() == [0] * 3
    assert store["x"].dtype is torch.int64 and store["note"] == "raw"


def test_a_read_only_file_opens_pickles_and_closes(tmp_path):
    data().to_h5(tmp_path / "data.h5").close()
    before = (tmp_path / "data.h5").read_bytes()
    sample = Sample.from_h5(tmp_path / "data.h5")
    copy = pickle.loads(pickle.dumps(sample))
    assert copy.total.tolist() == [1, 5, 9] and copy.kept.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="read"):
        sample.total = torch.zeros(3)
    sample.close()
    copy.close()
    assert (tmp_path / "data.h5").read_bytes() == before


def test_a_post_init_that_only_reads_leaves_the_bare_store(tmp_path):
    class Checked(TensorClass):
        inner: TensorDict

        def __post_init__(self):
            assert self.inner["y"].all()

    store = data().select("inner").to_h5(tmp_path / "data.h5")
    assert type(Checked.from_tensordict(store)._source_) is PersistentTensorDict


def test_each_member_of_a_stored_stack_keeps_its_own(server):
    stack = lazy_stack([data(), data()]).to_store(**server.address)
    sample = TensorDictStore.from_store(**server.address, td_id=stack.td_id, tensorclass_cls=Sample)
    assert sample.total.tolist() == [[1, 5, 9]] * 2 and sample.td_id == stack.td_id
    assert_unchanged(stack[1])
