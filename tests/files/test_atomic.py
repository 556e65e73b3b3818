"""A save leaves the old data or the new, whole."""

import contextlib
import itertools
import os
import random
import signal
import time

import pytest
import torch

import tensordict
from tensordict import TensorDict
from tests.files.data import Saved, assert_same, contents, exit_code, facts, small, start_child

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def old():
    return small(1).set("gone", torch.ones(3)).set("turns", {"into": torch.ones(3)})


def new():
    return small(2, rows=4).set("turns", torch.ones(4)).set("gone", "text")


def killed_at(step, job):
    """Run a job in a child that gets SIGKILL just before its n-th change to the file system."""

    def run():
        count = itertools.count()

        def deadly(function):
            def call(*args, **kwargs):
                if next(count) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        for name in ("rename", "replace", "link", "unlink", "rmdir", "mkdir"):
            setattr(os, name, deadly(getattr(os, name)))
        job()

    code = exit_code(start_child(run))
    assert code in (0, -signal.SIGKILL)
    return code != 0


def leftovers(folder):
    return [
        path
        for path in folder.rglob("*")
        if "tensordict-save" in path.name or path.suffix == ".growing"
    ]


def test_kill_at_every_step(saved):
    outcomes = set()
    for step in itertools.count():
        saved.save(old())
        assert not leftovers(saved.path.parent)
        was_killed = killed_at(step, lambda: saved.save(new()))
        before = contents(saved.path.parent)
        outcomes.add([facts(old()), facts(new())].index(facts(saved.load())))
        assert contents(saved.path.parent) == before
        if not was_killed:
            break
    assert outcomes == {0, 1}


def test_kill_during_the_first_save(folder):
    for step in itertools.count():
        if not killed_at(step, lambda: new().memmap(folder)) or folder.exists():
            break
    assert_same(TensorDict.load_memmap(folder), new())
    old().memmap(folder)
    assert not leftovers(folder.parent)


def test_kill_during_an_append(folder):
    small(1).memmap(folder)
    rows = 3
    for step in itertools.count(0, 2):
        was_killed = killed_at(step, lambda: tensordict.append_memmap(folder, small(1)))
        found = TensorDict.load_memmap(folder)
        assert len(found) in (rows, rows + 3)
        rows = len(found)
        assert_same(found, torch.cat([small(1)] * (rows // 3)))
        if (not was_killed and not leftovers(folder)) or step > 60:
            break
    tensordict.append_memmap(folder, small(1))
    assert not leftovers(folder)


def test_kill_at_random_times(saved):
    rng = random.Random(0)
    versions = [TensorDict({k: torch.full((50_000,), v) for k in "abcd"}) for v in (1, 2)]
    saved.save(versions[0])
    for _ in range(6):
        pid = start_child(lambda: [saved.save(td) for td in itertools.cycle(versions)])
        time.sleep(rng.uniform(0.01, 0.06))
        os.kill(pid, signal.SIGKILL)
        assert exit_code(pid) == -signal.SIGKILL
        assert len(torch.cat(list(saved.load().values())).unique()) == 1


def test_every_file_and_its_folder_are_synced(saved, synced):
    for td in (old(), new()):
        synced.clear()
        saved.save(td)
        paths = [*saved.files(), *(path.parent for path in saved.files())]
        assert {path.stat().st_ino for path in paths} <= set(synced)


def test_file_size_limit(saved):
    saved.save(old())
    before = contents(saved.path.parent)
    large = new().set("large", torch.rand(4, 50_000, generator=torch.Generator().manual_seed(0)))

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(OSError, match="too large"):
            saved.save(large)

    assert exit_code(start_child(run)) == 0
    assert contents(saved.path.parent) == before


def test_a_reader_beside_two_writers_sees_no_mix(saved):
    saved.save(old())
    writers = [
        start_child(lambda td=td: [saved.save(td) for _ in range(8)]) for td in (old(), new())
    ]
    for _ in range(60):
        assert facts(saved.load()) in (facts(old()), facts(new()))
    assert [exit_code(pid) for pid in writers] == [0, 0]


def test_saving_over_the_source(saved):
    td = torch.cat([small(1), small(2)]).set("square", torch.arange(36).view(6, 6))
    saved.save(td)
    reader = saved.load()
    changed = reader[1:].set("square", reader["square"].T[1:]).rename_key_("a", "renamed")
    expected = changed.clone()
    saved.save(changed)
    assert_same(saved.load(), expected)
    assert_same(reader, td)


def test_an_old_reader_cannot_write_into_the_new_data(saved):
    saved.save(small(1))
    reader = saved.load()
    saved.save(small(2))
    # Only a directory is loaded so that writes reach it.
    refused = pytest.raises(RuntimeError, match="Reopen")
    with refused if saved.suffix == ".dir" else contextlib.nullcontext():
        reader[0] = small(3)[0]
    assert_same(saved.load(), small(2))


def test_files_of_the_user_stay(folder, monkeypatch):
    old().memmap(folder)
    mine = [
        folder / name for name in ("notes.txt", "turns/notes.txt", "other.memmap", "runs/meta.json")
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"mine": 1}')
    monkeypatch.chdir(folder)
    small(2).memmap(".")
    assert all(path.read_text() == '{"mine": 1}' for path in mine)
    assert not {"gone.memmap", "into.memmap"} & {path.name for path in folder.rglob("*")}
    assert os.path.samefile(os.getcwd(), folder)
    assert_same(TensorDict.load_memmap("."), small(2))


@pytest.mark.parametrize("name", ["inner", "meta.json", "a.memmap/notes"])
def test_a_file_of_the_user_in_the_way_is_an_error(folder, name):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text('{"mine": 1}')
    before = contents(folder)
    with pytest.raises(FileExistsError, match="in the way"):
        small().memmap(folder)
    assert contents(folder) == before


def test_wrong_kind_of_target(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError):
        small().memmap(tmp_path / "file")
    with pytest.raises(IsADirectoryError):
        small().consolidate(tmp_path)


def test_a_link_to_the_target_is_followed(saved, tmp_path):
    saved.save(old())
    link = Saved(tmp_path / "links", saved.suffix)
    link.path.parent.mkdir()
    link.path.symlink_to(saved.path)
    link.save(new())
    assert link.path.is_symlink()
    assert_same(saved.load(), new())


def test_without_hard_links(folder, monkeypatch):
    def refuse(source, target):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    old().memmap(folder)
    small(1).memmap(folder)[:] = small(2)
    tensordict.append_memmap(folder, small(3))
    assert_same(TensorDict.load_memmap(folder), torch.cat([small(2), small(3)]))
