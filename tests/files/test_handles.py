"""An open container sees the current data, or its writes raise and say to reopen it."""

import fcntl
import mmap
import os
import pickle
import shutil
import socket
import time
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import tensordict
from tensordict import StaleHandleError, TensorDict, lazy_stack, load_memmap
from tensordict._io import atomic, consolidated, storages
from tensordict._io.format import LoadOptions, SaveOptions
from tensordict._io.memmap import directory, reopening
from tests.files.data import assert_same, contents, exit_code, facts, small, start_child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

WRITES = {
    "row": lambda td: td.__setitem__(0, TensorDict(a=torch.zeros(2))),
    "set_": lambda td: td.set_("a", torch.zeros(3, 2)),
    "nested": lambda td: td["inner"].set_at_("b", torch.tensor(0), 1),
    "update_": lambda td: td.update_(small(0).exclude("words")),
}
OPENERS = {
    "memmap": ("data", lambda td, path: td.memmap(path)),
    "load": ("data", lambda td, path: load_memmap(td.memmap(path).saved_path)),
    "consolidated": ("data.bin", lambda td, path: td.consolidate(path)),
    "archive": ("data.tdz", lambda td, path: (td.save(path), load_memmap(path, mode="r+"))[1]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("opener", OPENERS)
def test_a_write_after_a_save_over_the_data_raises(tmp_path, opener, write):
    name, opened = OPENERS[opener]
    old = opened(small(1), tmp_path / name)
    opened(small(2), tmp_path / name)
    with pytest.raises(StaleHandleError, match="Reopen"):
        WRITES[write](old)
    assert_same(old, small(1))
    assert_same(load_memmap(tmp_path / name), small(2))


def test_so_does_a_write_to_a_key_that_the_save_removed(folder):
    old = TensorDict(a=torch.ones(2), batch_size=[2]).memmap(folder)
    TensorDict(b=torch.ones(2), batch_size=[2]).memmap(folder)
    with pytest.raises(StaleHandleError, match="Reopen"):
        old[0] = TensorDict(a=5.0)
    shutil.rmtree(folder)  # Nothing can read the files now, so nothing misses the write.
    old[0] = TensorDict(a=5.0)
    assert old["a"].tolist() == [5, 1]


def test_a_view_is_outdated_too_and_refreshing_mends_it(folder):
    old = small(1).memmap(folder)
    view = old[1:]
    small(2).memmap(folder)
    with pytest.raises(StaleHandleError, match="Reopen"):
        view[0] = small(3)[0]
    old.memmap_refresh_()[:] = small(3)
    assert_same(load_memmap(folder), small(3))


def test_a_container_that_saves_itself_goes_on(folder):
    td = load_memmap(small(1).memmap(folder).saved_path)
    for change in ({"a": td["a"] + 1}, {"inner": td["inner"].clone()}):
        td.update(change).save(folder)
        td[0] = small(5)[0]
        assert_same(td.save(folder), td)
        assert_same(load_memmap(folder), td)


def test_a_pickled_reader_does_not_switch_to_a_later_save(folder):
    only_text = TensorDict(s=["old"] * 2000, batch_size=[2000])
    for td in (small(1), only_text.set("s", [f"old {n:40}" for n in range(2000)])):
        content = pickle.dumps(td.memmap(folder))
        td.clone().memmap(folder)
        with pytest.raises(StaleHandleError, match="replaced"):
            pickle.loads(content)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("name", ["data", "data.tdz"])
def test_nor_when_the_later_files_get_the_old_inodes(tmp_path, name, mode):
    td = TensorDict(a=torch.ones(2))
    td.save(tmp_path / name)
    content = ForkingPickler.dumps(load_memmap(tmp_path / name, mode=mode))
    with storages.opened(__file__, "r") as file:
        if file.generation() is None and (name, mode) != ("data", "r+"):
            pytest.skip("this file system does not tell its inodes' generations")
    for _ in range(4):
        td.save(tmp_path / name)
        with pytest.raises(StaleHandleError, match="replaced"):
            pickle.loads(content)


def test_make_memmap_after_an_append(folder):
    td = small(1).memmap(folder)
    tensordict.append_memmap(folder, small(2))
    for holder in (td, td["inner"]):
        with pytest.raises(StaleHandleError, match="memmap_refresh_"):
            holder.make_memmap("c", [3])
    td.memmap_refresh_().make_memmap("c", [6])
    assert load_memmap(folder)["c"].tolist() == [0] * 6


def test_writes_follow_an_append_that_copied_a_linked_file(folder, tmp_path):
    td = small(1).memmap(folder)
    shutil.copytree(folder, tmp_path / "backup", copy_function=os.link)
    tensordict.append_memmap(folder, small(2))
    td[:] = small(3)
    assert_same(load_memmap(folder), torch.cat([small(3), small(2)]))
    assert_same(load_memmap(tmp_path / "backup"), small(1))


def test_writers_on_two_hosts_whose_locks_do_not_meet(saved, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    versions = [small(1), small(2, rows=4).set("more", torch.ones(4))]
    saved.save(versions[0])

    def write(host):
        socket.gethostname = lambda: f"host {host}"
        for _ in range(6):
            saved.save(versions[host])

    writers = [start_child(lambda host=host: write(host)) for host in range(2)]
    for _ in range(20):
        assert facts(saved.load()) in map(facts, versions)
    assert [exit_code(pid) for pid in writers] == [0, 0]
    assert os.listdir(saved.path.parent) == [saved.path.name]


def test_the_lock_is_one_that_a_network_folder_honours(folder, monkeypatch):
    modes = []
    monkeypatch.setattr(fcntl, "flock", lambda fd, _: modes.append(fcntl.fcntl(fd, fcntl.F_GETFL)))
    small().memmap(folder)
    assert modes and all(mode & os.O_RDWR for mode in modes)


def test_a_writer_that_died_on_another_host_is_waited_for_and_cleared(folder, monkeypatch):
    monkeypatch.setattr(atomic, "_PATIENCE", 0.1)
    small(1).memmap(folder)
    (folder / atomic.WORK / "by-00000000-1-ab" / "new").mkdir(parents=True)
    start = time.monotonic()
    small(2).memmap(folder)
    assert time.monotonic() - start > 0.1 and not (folder / atomic.WORK).exists()


@pytest.mark.parametrize("name", ["data", "data.bin"])
def test_data_larger_than_memory_opens_read_only(tmp_path, name):
    rows = 4 * storages.memory_size() >> 20
    TensorDict(x=torch.zeros(1 << 20, dtype=torch.uint8)).expand(rows).memmap_like(
        tmp_path / "data"
    )
    if name != "data":
        tree = directory.read(tmp_path / "data", LoadOptions()).tree
        consolidated.write(reopening.blank(tree), tmp_path / name, SaveOptions())
    loaded = load_memmap(tmp_path / name, mode="r")
    loaded["x"][-1, -1] = 1
    assert loaded[rows - 1]["x"].sum() == 1 and not load_memmap(tmp_path / name)[-1]["x"].any()


def test_more_tensors_than_the_system_maps(tmp_path):
    with open("/proc/sys/vm/max_map_count") as file:
        limit = int(file.read())
    if limit > 300_000:
        pytest.skip("this system allows too many mappings to use them up")
    stack = lazy_stack([TensorDict(x=torch.ones(n % 3 + 1)) for n in range(300)])
    stack.save(tmp_path / "data")
    before = contents(tmp_path)

    def run():
        with open("/proc/self/maps") as maps:
            held = [mmap.mmap(-1, 1) for _ in range(limit - len(maps.readlines()) - 200)]
        for use in (stack.save, load_memmap):
            with pytest.raises(OSError, match=r"max_map_count.*archive"):
                use(tmp_path / "data")
        assert contents(tmp_path) == before and held and len(stack.save(tmp_path / "a.tdz")) == 300

    assert exit_code(start_child(run)) == 0
