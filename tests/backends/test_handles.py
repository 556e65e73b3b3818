"""Several handles, threads and processes on one store."""

import os
import pickle
import runpy
import subprocess
import sys
import threading

import h5py
import pytest
import torch
import zarr

from tensordict import PersistentTensorDict, TensorDict, lazy_stack
from tensordict._backends.files import tree
from tensordict._backends.redis import log
from tensordict.backend import ExternalTensorDict, StaleHandleError
from tests.backends.conftest import Child, File, Store, in_child
from tests.backends.test_contract import EXAMPLE
from tests.backends.two_handles import TwoHandles
from tests.containers import check, ids, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROWS = ids(4, 3)


class Large(TwoHandles):
    @pytest.fixture(autouse=True)
    def _every_store_counts_as_large(self, monkeypatch):
        monkeypatch.setattr(tree, "FEW", 2)
        monkeypatch.setattr(log, "_SHORT_MANIFEST", 0)


class TestHdf5(Large):
    steps, has_one_writing_process, keeps_old_saves = 150, True, True

    @pytest.fixture
    def place(self, tmp_path):
        return File("h5", tmp_path / "data", chunks=(2,))


class TestZarr(Large):
    @pytest.fixture
    def place(self, tmp_path):
        return File("zarr", tmp_path / "data")


class TestZarrInMemory(TwoHandles):
    steps, can_fork = 30, False

    @pytest.fixture
    def place(self, monkeypatch):
        monkeypatch.setattr(pickle, "dumps", lambda value: value)  # It would copy the store.
        monkeypatch.setattr(pickle, "loads", lambda value: value)
        return File("zarr", zarr.storage.MemoryStore())


class TestRedis(Large):
    steps = 150

    @pytest.fixture(params=[None, 3], ids=["whole", "shards"])
    def place(self, address, request):
        return Store(address, shards=request.param)


class TestSqliteExample(TwoHandles):
    can_fork = False

    @pytest.fixture
    def place(self, tmp_path, monkeypatch):
        driver = runpy.run_path(str(EXAMPLE))["SqliteDriver"]
        monkeypatch.setattr(pickle, "dumps", lambda value: value)  # Its module has no name.
        monkeypatch.setattr(pickle, "loads", lambda value: value)

        class Database:
            def save(self, data):
                return self.open(batch_size=data.batch_size).clear().update(data)

            def open(self, mode=None, batch_size=None):
                made = driver(tmp_path / "db")
                made.db.execute("PRAGMA synchronous = OFF")
                return ExternalTensorDict(made, batch_size=batch_size)

        return Database()


# A save over the data.


def test_a_writer_says_that_its_file_was_saved_over(file):
    old = file.save(sample(ROWS))
    file.save(sample(ROWS + 1)).close()
    for use in (old.zero_, old.to_tensordict, lambda: old.set("new", ROWS)):
        with pytest.raises(StaleHandleError, match=r"dätä.*saved over.*Open it again"):
            use()
    check(file.open(), ROWS + 1)


def test_a_pickled_reader_does_not_switch_to_a_later_save(file):
    file.save(sample(ROWS)).close()
    reader = file.open()
    before = pickle.dumps(reader["inner"])
    file.save(TensorDict(inner={"y": ROWS}, batch_size=[4])).close()
    for sent in (before, pickle.dumps(reader), pickle.dumps(pickle.loads(before))):
        with pytest.raises(StaleHandleError, match="saved over"):
            pickle.loads(sent).to_tensordict()
    check(reader, ROWS)


def test_a_file_that_was_moved_still_takes_writes(tmp_path):
    saved = sample(ROWS).to_h5(tmp_path / "a")
    os.rename(tmp_path / "a", tmp_path / "b")
    saved[0] = sample(ROWS[1])
    saved.close()
    check(TensorDict.from_h5(tmp_path / "b")[0], ROWS[1])


@pytest.mark.parametrize("first", range(3))
def test_a_store_that_became_another_kind_says_so(store, first):
    data = sample(ROWS)
    saves = [
        lambda: store.save(data),
        lambda: store.save(data, shards=2),
        lambda: store.save(lazy_stack(list(data))),
    ]
    old = saves[first]()
    saves[first - 1]()
    with pytest.raises(StaleHandleError, match="another kind"):
        old["x"]
    check(store.open(), ROWS)


# Changes in place.


def test_a_handle_keeps_the_batch_size_that_it_was_opened_with(file):
    writer = file.save(TensorDict(x=ROWS, inner={"y": ROWS}))
    readers = [file.open(batch_size=[4]), file.open(batch_size=[4])]
    readers[1] = pickle.loads(pickle.dumps(readers[1]))
    writer["inner", "z"] = ROWS + 1
    for reader in readers:
        assert reader[1]["inner", "z"].tolist() == [4, 5, 6] and reader.batch_size == (4,)
    writer["short"] = ids(2)
    with pytest.raises(StaleHandleError, match=r"'short'.*batch size \[4\]"):
        readers[0]["x"]


def test_rows_that_were_selected_under_another_batch_size_say_so(tmp_path):
    writer = TensorDict(x=ids(4), batch_size=[4]).to_zarr(tmp_path / "z")
    rows = TensorDict.from_zarr(tmp_path / "z")[1:]
    writer.clear().batch_size = [6]
    writer["x"] = ids(6)
    with pytest.raises(IndexError, match="Index it again"):
        rows["x"]


def test_a_reader_beside_a_writer_of_the_same_process_cannot_write(tmp_path):
    writer = sample(ROWS).to_h5(tmp_path / "a")
    with pytest.raises(PermissionError, match="reading only"):
        TensorDict.from_h5(tmp_path / "a").zero_()
    check(writer, ROWS)


def test_a_writer_that_comes_after_a_reader_is_told_why_it_cannot(tmp_path):
    sample(ROWS).to_h5(tmp_path / "a").close()
    reader = TensorDict.from_h5(tmp_path / "a")
    with pytest.raises(OSError, match="open the writer first"):
        TensorDict.from_h5(tmp_path / "a", mode="r+")
    check(reader, ROWS)


def test_zarr_follows_what_other_programs_change(tmp_path):
    path = tmp_path / "z"
    saved = TensorDict(x=torch.zeros(2, dtype=torch.int32), batch_size=[2]).to_zarr(path)
    saved["g"] = {"y": ids(2)}
    group = zarr.open_group(path, mode="r+", use_consolidated=False)
    group["g"].attrs["licence"] = "CC-BY"
    group["g"].create_group("theirs").create_array("a", data=ids(2).numpy())
    group.create_array("x", data=torch.ones(2).numpy(), compressors=None, overwrite=True)
    assert saved["x"].tolist() == [1.0, 1.0]
    saved["g", "z"] = ids(2)
    assert zarr.open_group(path, mode="r")["g"].attrs["licence"] == "CC-BY"
    assert list(TensorDict.from_zarr(path)["g"].keys()) == ["y", "theirs", "z"]


def test_writers_that_add_episodes_at_once_keep_them_all(place):
    if place.kind == "h5":
        pytest.skip("Only one process writes to HDF5.")
    place.save(TensorDict()).close()

    def add(writer):
        opened = place.open(mode="r+")
        for n in range(4):
            opened["data", f"round_{n}", f"demo_{writer}"] = ids(2)

    with Child(add) as first, Child(add) as second:
        first.start(0), second.start(1)
        first.result(), second.result()
    assert len(list(place.open().keys(True, True))) == 8


def test_a_worker_never_sees_a_torn_row_of_hdf5(tmp_path):
    def row(number):
        return {"a": number, "text": "#" * (number % 40) + str(number), "b": number}

    file = TensorDict(a=ids(4, 99), text=list("abcd"), b=ids(4), batch_size=[4]).to_h5(
        tmp_path / "a"
    )
    file[1] = row(0)

    def read():
        number = 0
        while number < 100:
            found = file[1].to_tensordict()
            number = int(found["b"])
            assert found["text"] == row(number)["text"] and found["a"].eq(number).all()

    with Child(read) as worker:
        worker.start()
        for number in range(101):
            file[1] = row(number)
            file["extra"] = ids(4, number % 3)
        worker.result()


# Forks.


def test_a_worker_that_opens_the_file_itself_sees_what_the_parent_wrote(tmp_path):
    file = sample(ROWS).to_h5(tmp_path / "a", chunks=(2,))
    check(file, ROWS)
    with Child(lambda: check(TensorDict.from_h5(tmp_path / "a"), ROWS + 1)) as worker:
        file.update_(sample(ROWS + 1))
        worker()
        file.close()
        TensorDict.from_h5(tmp_path / "a", mode="r+").close()  # The worker holds no lock.


def test_a_worker_that_cannot_follow_links_says_so(tmp_path):
    TensorDict(x=1).to_h5(tmp_path / "other").close()
    with h5py.File(tmp_path / "a", "w") as raw:
        raw["x"] = h5py.ExternalLink("other", "/x")
    file = PersistentTensorDict(filename=tmp_path / "a", mode="r+")
    with Child(lambda: int(file["x"])) as worker:
        assert worker() == 1
        file["y"] = 2
        with pytest.raises(StaleHandleError, match="other files"):
            worker()


PARENT_AND_CHILD = """
import gc, os, sys, torch
from tensordict import TensorDict
files = [TensorDict(x=torch.ones(4), batch_size=[4]).to_h5(path) for path in sys.argv[1:]]
reading, writing = os.pipe()
if not os.fork():  # It closes one file, forgets one, and leaves the last to the end of Python.
    os.read(reading, 1)
    files.pop().close(), files.pop(), gc.collect()
    sys.exit()
for file in files:
    file["z"] = torch.ones(4, 10_000)
    file.close()
os.write(writing, b".")
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_no_end_of_a_child_harms_the_parents_hdf5_file(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    run = [sys.executable, "-W", "ignore", "-c", PARENT_AND_CHILD, *paths]
    assert subprocess.run(run, capture_output=True, check=True).stderr == b""
    assert [TensorDict.from_h5(path)["z"].sum() for path in paths] == [40_000] * 3


@pytest.mark.parametrize("call", ["read", "write"])
def test_a_child_is_not_held_up_by_a_thread_of_the_parent(place, monkeypatch, call):
    saved = place.save(sample(ROWS))
    driver, inside, release = saved._session_.driver, threading.Event(), threading.Event()
    read_many = driver.read_many

    def slow(requests):
        if threading.current_thread() is thread:
            inside.set(), release.wait()
        return read_many(requests)

    monkeypatch.setattr(driver, "read_many", slow)
    thread = threading.Thread(
        target=saved.clone if call == "read" else lambda: saved["inner"].add_(0)
    )
    thread.start()
    inside.wait()
    try:
        with Child(lambda: check(saved, ROWS)) as child:
            child.start()
            release.set()
            child.result()
    finally:
        release.set()
        thread.join()


@pytest.mark.parametrize("shards", [None, 2])
def test_workers_with_one_process_id_are_different_writers(store, shards):
    saved, reused = (
        store.save(TensorDict(x=torch.zeros(2), batch_size=[2]), shards=shards),
        os.getpid() + 1,
    )

    def write():
        os.getpid = lambda: reused
        saved.add_(1)

    in_child(write), in_child(write)
    assert saved["x"].tolist() == [2, 2]
