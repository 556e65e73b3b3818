"""Consolidation, shared memory, and reaching other processes."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

from tensordict import NonTensorData, TensorDict, lazy_stack, load_memmap
from tensordict._io import consolidated
from tests.files.data import Reading, assert_same, exit_code, ramp, rich, small, start_child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def storages(td):
    return {tensor.untyped_storage().data_ptr() for tensor in td.values(True, True)}


def test_consolidate():
    td = TensorDict(a=ramp(3), b={"c": ramp(3, dtype=torch.int32)}, batch_size=[3])
    block = td.consolidate(num_threads=2)
    assert_same(block, td)
    assert len(storages(block)) == 1 and block["a"].untyped_storage().nbytes() == 32
    assert block.is_locked and block.is_consolidated() and block.consolidate() is block
    assert not any(other.is_consolidated() for other in (td, block[:1], block.clone(), block["b"]))
    assert block.consolidate(share_memory=True)["a"].is_shared()
    assert td.consolidate(inplace=True) is td and len(storages(td)) == 1
    assert not td.unlock_().is_consolidated()


def test_threads_each_copy_a_run_of_the_block(monkeypatch):
    monkeypatch.setattr(consolidated, "_WORTH_A_THREAD", 16)
    assert_same(rich().consolidate(num_threads=3), rich())


def test_a_move_copies_the_block():
    moved = small().consolidate().to("meta")
    assert moved.is_consolidated() and moved["inner", "b"].is_meta and moved["words"][0] == "0.0:0"


@pytest.mark.parametrize(
    "make", [rich, lambda: Reading(x=ramp(2), label=""), lambda: lazy_stack([small(1), small(2)])]
)
def test_a_pickle_holds_the_block_once(make):
    copy = pickle.loads(pickle.dumps(make().consolidate()))
    assert_same(copy, make())
    assert copy.is_consolidated() and not copy.is_locked
    manifest, data = consolidated.pack(make())
    assert_same(consolidated.unpack(pickle.loads(pickle.dumps(manifest)), data), make())
    assert consolidated.pack(copy)[1] is consolidated.block_of(copy)


def test_consolidated_file(tmp_path):
    td = small(1).consolidate(tmp_path / "a")
    td["a"][0] = 5
    with pytest.raises(RuntimeError, match="non-tensor"):
        td["words"][0] = "lost"
    loaded = TensorDict.from_consolidated(tmp_path / "a")
    assert_same(loaded, td)
    assert loaded.is_consolidated() and not loaded.is_locked
    loaded["a"].zero_()
    loaded["late"] = ramp(3)
    assert not loaded.is_consolidated()
    assert_same(pickle.loads(pickle.dumps(loaded)), loaded)
    assert loaded.to("meta")["late"].is_meta
    td.consolidate(tmp_path / "b", use_buffer=True)["a"].zero_()
    assert_same(TensorDict.from_consolidated(tmp_path / "b"), td)
    assert TensorDict.from_consolidated(tmp_path / "b").is_locked
    with pytest.raises(ValueError, match="device"):
        td.consolidate(tmp_path / "c", device="meta")


SHARED = {
    "shared": lambda td, path: td.share_memory_(),
    "unnamed": lambda td, path: td.memmap(share_non_tensor=True),
    "directory": lambda td, path: td.memmap(path, share_non_tensor=True),
    "private_mapping": lambda td, path: td.save(path, archive=True).share_memory_(),
}


@pytest.mark.parametrize("kind", SHARED)
def test_other_processes_see_writes(kind, folder):
    td = SHARED[kind](small(1).set("one", "same"), folder)
    expected = small(1).set("one", "same")
    for row, value in enumerate((2, 3)):
        expected[row] = small(value)[row].set("one", f"own {row}")
    children = [start_child(lambda row=row: td.__setitem__(row, expected[row])) for row in range(2)]
    assert [exit_code(pid) for pid in children] == [0, 0]
    assert td.to_dict()["one"] == expected["one"]
    assert_same(td.exclude("one"), expected.exclude("one"))
    sent = pickle.loads(ForkingPickler.dumps(td))
    sent.update_(small(4).set("one", "again"))
    assert (sent.is_shared(), sent.is_memmap()) == (td.is_shared(), td.is_memmap())
    assert_same(td.exclude("one"), small(4))


@pytest.mark.parametrize("kind", [*SHARED, "consolidated"])
def test_torch_save_makes_an_independent_copy(kind, folder):
    td = SHARED.get(kind, lambda td, path: td.consolidate())(small(1), folder)
    stream = io.BytesIO()
    torch.save(td, stream)
    copy = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    assert_same(copy, td)
    copy[:] = small(2)
    assert not copy.is_shared() and not copy.is_memmap()
    assert_same(td, small(1))


def test_share_memory_takes_everything():
    td = rich().set("function", NonTensorData(lambda: 0)).share_memory_()
    assert (
        td.is_shared() and td.is_locked and td["reading"].is_shared() and td["ragged"].is_shared()
    )
    assert td["jagged"].values().is_shared() and td["ragged"][0]["y"].is_shared()
    assert not td.clone().is_shared() and not td.unlock_().is_shared()


class Rows(torch.utils.data.Dataset):
    def __init__(self, containers):
        self.containers = containers

    def __len__(self):
        return 3

    def __getitem__(self, row):
        self.containers[0][row] = {"a": 7, "words": f"worker {row}"}
        return [td[row : row + 1] for td in self.containers[1:]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method, tmp_path):
    small().memmap(tmp_path / "written")
    containers = [
        load_memmap(tmp_path / "written"),
        small(1).memmap(tmp_path / "directory"),
        load_memmap(tmp_path / "directory", mode="r"),
        small(1).memmap(),
        small(1).share_memory_(),
        small(1).save(tmp_path / "a.tdz"),
        small(1).consolidate(tmp_path / "a.bin"),
        TensorDict.from_consolidated(tmp_path / "a.bin"),
        small(1).consolidate(),
    ]
    loader = DataLoader(
        Rows(containers),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=method,
        collate_fn=list,
    )
    for rows in zip(*loader, strict=True):
        assert_same(torch.cat(rows), small(1))
    written = load_memmap(tmp_path / "written")
    assert written["a"].eq(7).all() and written["words"] == [f"worker {row}" for row in range(3)]


@pytest.mark.parametrize("kind", ["shared", "directory"])
def test_views_are_locked_and_shared_too(kind, folder):
    td = SHARED[kind](small(), folder)
    for view in (td[0], td[1:], td.unbind(0)[0], td.view(1, 3)):
        assert view.is_locked and view["inner"].is_locked
        assert (view.is_shared(), view.is_memmap()) == (td.is_shared(), td.is_memmap())
    assert not any(copy.is_locked or copy.is_memmap() for copy in (td[[0]], td.copy()))


def test_a_mapped_container_compiles(folder):
    step = torch.compile(
        lambda td: td[1:]["a"] + td["inner", "b"][0], fullgraph=True, backend="eager"
    )
    assert step(small(1).memmap(folder)).tolist() == [[2, 2], [2, 2]]


def test_consolidating_to_the_same_file_again(tmp_path):
    td = small(1).consolidate(path := tmp_path / "block")
    assert td.consolidate(path) is td
    td.names = ["t"]
    td.consolidate(path)
    assert TensorDict.from_consolidated(path).names == ["t"]


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_a_consolidated_file_records_whether_there_was_a_device(tmp_path, device):
    TensorDict(x=ramp(2), device=device).consolidate(tmp_path / "block")
    assert TensorDict.from_consolidated(tmp_path / "block").device == device


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pinning works here")
def test_pinning_is_not_silently_left_out():
    with pytest.raises(RuntimeError):
        small().consolidate(pin_memory=True)


def test_torch_save_of_a_block_with_mixed_dtypes():
    block = small(1).consolidate()
    for td in (block, block[:2], block.select("a", "inner")):
        torch.save(td, buffer := io.BytesIO())
        buffer.seek(0)
        assert_same(torch.load(buffer, weights_only=False), td)
