"""HDF5 files and Zarr folders: those of other programs, damaged ones, and interrupted saves."""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zarr

import tensordict
from tensordict import PersistentTensorDict, TensorDict
from tensordict._backends.files import zarr_snapshot
from tensordict.backend import DamagedDataError
from tests.backends.conftest import File
from tests.containers import check, ids, sample

ROWS = ids(4, 3)
WORDS = ["a", "bb", "é", "", "e", "f"]
FORK = multiprocessing.get_context("fork")


def contents(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {file: file.read_bytes() for file in files if file.is_file()}


def in_child(function, *args):
    child = FORK.Process(target=function, args=args)
    child.start()
    return child


@pytest.fixture(params=["h5", "zarr2", "zarr3"])
def foreign(request, tmp_path):
    """Writes arrays, compressed, as the library alone would."""
    place = File(request.param.rstrip("23"), str(tmp_path / "föreign data"))

    def write(arrays):
        if place.kind == "h5":
            with h5py.File(place.path, "w") as file:
                for name, array in arrays.items():
                    data = array.astype(object) if array.dtype.kind == "U" else array
                    file.create_dataset(name, data=data, compression="gzip" if array.ndim else None)
        else:
            group = zarr.create_group(place.path, zarr_format=int(request.param[-1]))
            for name, array in arrays.items():
                dtype = str if array.dtype.kind == "U" else array.dtype
                chunks = (4, *array.shape[1:]) if array.ndim else ()
                group.create_array(name, shape=array.shape, dtype=dtype, chunks=chunks)[...] = array
        return place

    return write


@pytest.fixture
def folder(tmp_path):
    return File("zarr", tmp_path / "data")


@pytest.fixture
def h5(tmp_path):
    return File("h5", tmp_path / "data")


# Files of other programs.


def test_foreign_arrays(foreign):
    x = ids(6, 4)
    arrays = {"big": x.numpy().astype(">f4"), "zeros": np.zeros(6), "words": np.array(WORDS)}
    place = foreign({**arrays, "classes": np.array(["cat", "dog"])})
    before = contents(Path(place.path))
    opened = place.open()
    assert opened.batch_size == (6,) and opened["words"] == WORDS and not opened["zeros"].any()
    rows = opened[[5, 2, 2]].to_tensordict()
    assert torch.equal(rows["big"], x[[5, 2, 2]].float()) and rows["words"] == ["f", "é", "é"]
    assert opened[2]["words"] == "é" and opened[2]["classes"] == ["cat", "dog"]
    with pytest.raises(IndexError, match=r"'classes'.*reads as one list"):
        place.open(batch_size=[6], non_tensor_as_stack=True)
    assert place.open(non_tensor_as_stack=True).batch_size == ()
    opened.batch_size = []
    assert pickle.loads(pickle.dumps(opened)).batch_size == ()
    assert contents(Path(place.path)) == before


def test_foreign_groups_and_scalars(foreign):
    place = foreign({"train/x": np.ones((6, 4)), "test/x": np.ones((2, 4)), "rate": np.array(0.5)})
    opened = place.open()
    assert (opened.batch_size, opened["train"].batch_size, opened["rate"]) == ((), (6, 4), 0.5)
    assert place.open(batch_dims=1)["test"].batch_size == (2,)
    assert PersistentTensorDict(filename=place.path, backend=place.kind)["test"].batch_size == ()
    with pytest.raises(ValueError, match=r"'rate' of .*has shape \[\]"):
        place.open(batch_size=[6])
    options = {"filename": place.path, "backend": place.kind, "validate_batch_size": False}
    assert PersistentTensorDict(batch_size=[6], **options)["train"][5]["x"].shape == (4,)
    with pytest.raises(TypeError, match="not both"):
        place.open(batch_size=[], auto_batch_size=True)


def test_foreign_files_can_be_changed(foreign):
    place = foreign(
        {"x": ids(6, 2).numpy().astype(">i4"), "words": np.array(WORDS), "%%": np.ones(6)}
    )
    opened = place.open(mode="r+")
    opened[[4, 1]] = {"x": 0, "words": "new", "added": torch.ones(2)}
    opened["%%"] = ids(6)
    opened.close()
    again = place.open()
    assert again["x"][:, 1].tolist() == [1, 0, 5, 7, 0, 11] and again["added"].sum() == 2
    assert again["words"] == ["a", "new", "é", "", "new", "f"] and again["%%"].sum() == 15


def test_unusual_hdf5_datasets(h5):
    with h5py.File(h5.path, "w") as file:
        file["fixed"] = np.array([b"a", b"\xff"])
        file["record"] = np.array([(1, 2.5), (3, 4.5)], "i4,f8")
        file["title"], file["nothing"], file["type"] = "run 1", h5py.Empty("f"), np.dtype("f")
        file.create_dataset("pairs", (2,), "(3,)i4")[...] = ids(2, 3).numpy()
        file["alias"] = h5py.SoftLink("/pairs")
    row = h5.open(batch_size=[2])[1]
    assert (row["fixed"], row["record"], row["title"]) == (b"\xff", (3, 4.5), "run 1")
    assert row["nothing"] is None and "type" not in row and row["alias"].tolist() == [3, 4, 5]


def test_hdf5_as_pypi_tensordict_writes_it(h5):
    with h5py.File(h5.path, "w") as file:
        file.attrs["__tensordict__"] = json.dumps({"batch_size": [3], "version": 1})
        file["x"], file["count"], file["raw"] = np.ones(3), 7, np.bytes_(b"ab")
    with contextlib.closing(h5.open(mode="r+")) as opened:
        assert (opened.batch_size, opened["count"], opened["raw"]) == ((3,), 7, b"ab")
        opened.file["pair"] = (1, 2)
    with pytest.warns(UserWarning, match=r"'pair'.*tuple"):
        opened = h5.open()
    assert opened.batch_size == () and opened["pair"].tolist() == [1, 2]


def test_a_batch_size_given_on_opening_is_recorded_with_the_first_change(file):
    file.save(sample(ROWS)).close()
    with contextlib.closing(file.open(mode="r+", batch_size=[4])) as opened:
        opened["inner"].batch_size = [4]
        opened["inner", "z"] = ids(4)
    assert file.open().batch_size == (4,)
    with pytest.raises(TypeError, match="under a key"):
        file.save(tensordict.NonTensorData("text"))


def test_groups_stores_and_file_objects(tmp_path):
    data, buffer = sample(ROWS), io.BytesIO()
    with contextlib.closing(data.to_h5(buffer)) as saved:
        assert torch.equal(PersistentTensorDict(group=saved.file["inner"])["y"], ROWS + 0.5)
        with pytest.raises(TypeError, match="no file"):
            pickle.dumps(saved)
    check(tensordict.from_h5(buffer), ROWS)
    memory = zarr.storage.MemoryStore()
    TensorDict(old=1).to_zarr(memory)
    saved = data.to_zarr(memory)
    saved[0] = sample(ROWS[0])
    check(tensordict.from_zarr(memory), ROWS)
    assert "old" not in saved
    inner = PersistentTensorDict(group=data.to_zarr(tmp_path / "z").file["inner"])
    assert torch.equal(pickle.loads(pickle.dumps(inner))["y"], ROWS + 0.5)
    data.to_zarr(zarr.storage.ZipStore(tmp_path / "z.zip", mode="w")).close()
    check(TensorDict.from_zarr(zarr.storage.ZipStore(tmp_path / "z.zip", mode="r")), ROWS)


def test_array_options(h5, tmp_path):
    data = TensorDict(x=ids(8, 3), y=ids(8), text=list("abcdefgh"), batch_size=[8])
    saved = h5.save(data, compression="gzip", chunks=(2,))
    assert (saved.file["x"].chunks, saved.file["y"].compression) == ((2, 3), "gzip")
    saved = data.to_zarr(tmp_path / "z", chunks=2, shards=(4,), compressors="auto", checksums=True)
    saved[[1, 5]] = 0
    assert (saved.file["x"].chunks, saved.file["x"].shards) == ((2, 3), (4, 3))
    assert saved[[5, 6]]["y"].tolist() == [0, 6] and saved[[1, 3]]["x"].sum() == 30


def test_bad_options_cost_no_data(file):
    file.save(sample(ROWS)).close()
    with pytest.raises(TypeError, match="nonsense"):
        file.save(sample(ROWS + 1), nonsense=1)
    opened = PersistentTensorDict(filename=file.path, backend=file.kind, mode="r+", nonsense=1)
    with pytest.raises(TypeError, match="nonsense"):
        opened["x"] = ROWS
    check(opened, ROWS)
    with pytest.raises(TypeError, match="'odd' has dtype"):
        opened["odd"] = torch.zeros(4, 3, dtype=torch.uint8).view(torch.bits8)


def test_modes(file):
    def opened(mode, **options):
        made = PersistentTensorDict(filename=file.path, backend=file.kind, mode=mode, **options)
        return contextlib.closing(made)

    for mode in ("r", "r+"):
        with pytest.raises(FileNotFoundError, match="dätä"):
            opened(mode)
    with opened("a", batch_size=[2]) as made:
        made["x"] = ids(2)
    with opened("a") as made:
        assert (made.batch_size, made.mode, made.filename) == ((2,), "r+", str(file.path))
    with opened("r") as made:
        for write in (made.zero_, lambda: made.set("y", ids(2)), lambda: made[0].add_(1)):
            with pytest.raises(PermissionError, match='mode="r\\+"'):
                write()
    with pytest.raises(FileExistsError):
        opened("x")
    with opened("w") as made:
        assert made.is_empty()
    with pytest.raises(ValueError, match="mode must be"):
        opened("rw")
    with pytest.raises(RuntimeError, match="either filename or group"):
        PersistentTensorDict()
    with pytest.raises(NotImplementedError, match="'h5' or 'zarr'"):
        PersistentTensorDict(filename=file.path, backend="csv")


def test_a_clone_in_a_new_file(file, tmp_path):
    saved = file.save(sample(ROWS), chunks=(2,))
    copy = saved.clone(newfile=tmp_path / "copy")
    saved.zero_()
    check(copy, ROWS)
    assert copy.file["id"].chunks == (2, 3) and type(saved.clone()) is TensorDict
    with pytest.warns(DeprecationWarning, match="kwargs"):
        assert copy.kwargs == {"chunks": (2,)}


def test_from_dict(file):
    def size(data, **options):
        made = PersistentTensorDict.from_dict(data, file.path, backend=file.kind, **options)
        return made.batch_size

    entries = {"x": ids(2, 3), "a": {"b": ids(2, 3, 1)}}
    assert size(entries) == size(TensorDict(entries), auto_batch_size=True) == (2, 3)
    assert size(entries, batch_dims=1) == size(TensorDict(entries), batch_size=[2]) == (2,)
    assert size(TensorDict(entries)) == size(entries, auto_batch_size=False) == ()
    with pytest.raises(ValueError, match="not both"):
        size(entries, batch_size=[2], batch_dims=1)


# A save leaves the old data or the new.


def numbered(number):
    return TensorDict({key: torch.full((64, 256), number) for key in "abc"}, [64])


def keep_saving(file, started):
    for number in range(1, 10**6):
        file.save(numbered(number)).close()
        started.set()


def test_a_killed_save_leaves_whole_data(file):
    rng = random.Random(0)
    for _ in range(6):
        child = in_child(keep_saving, file, started := FORK.Event())
        assert started.wait(60)
        time.sleep(rng.random() * 0.06)
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        with contextlib.closing(file.open()) as opened:
            assert (opened == numbered(int(opened["a"][0, 0]))).all()
    file.save(numbered(0))
    assert not list(file.path.parent.rglob("*tensordict-save"))


def save_too_much(file, rows):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, 5_000))
    with pytest.raises(OSError, match="too large"):
        file.save(numbered(1)[:rows])
    gc.collect()


@pytest.mark.parametrize("rows", [8, 64])  # HDF5 holds small arrays back until they are closed.
def test_a_size_limit_leaves_the_old_data(file, rows):
    file.save(sample(ROWS)).close()
    child = in_child(save_too_much, file, rows)
    child.join()
    assert child.exitcode == 0 and os.listdir(file.path.parent) == [file.path.name]
    check(file.open(), ROWS)


def save_and_hold(file, saved):
    with contextlib.closing(file.save(numbered(1))):
        saved.set()
        time.sleep(60)


def test_a_file_opens_while_the_process_that_saved_it_has_it_open(file):
    child = in_child(save_and_hold, file, saved := FORK.Event())
    try:
        assert saved.wait(60)
        first, second = file.open(), file.open()
        assert (first == numbered(1)).all() and (second == first).all()
    finally:
        child.kill()
        child.join()


def test_a_save_that_ends_while_a_folder_is_being_opened(tmp_path, monkeypatch):
    numbered(1).to_zarr(path := tmp_path / "data").close()
    open_group = zarr.open_group

    def disturbed(*args, **kwargs):
        monkeypatch.setattr(zarr, "open_group", open_group)
        numbered(2).to_zarr(path).close()
        return open_group(tmp_path / "gone", mode="r")

    monkeypatch.setattr(zarr, "open_group", disturbed)
    assert (TensorDict.from_zarr(path) == numbered(2)).all()


def test_a_save_takes_the_layout_of_its_result(file):
    saved = file.save(numbered(1), batch_size=[64, 256], device="meta", mode="w")
    assert saved.batch_size == (64, 256) and saved["a"].is_meta
    with pytest.raises(ValueError, match="mode must be 'w'"):
        file.save(numbered(1), mode="a")
    with pytest.raises(NotImplementedError, match="not in memory"):
        saved.share_memory_()


@pytest.mark.parametrize("checksums", [False, True])
def test_open_readers_keep_their_values(file, checksums):
    file.save(sample(ROWS), checksums=checksums).close()
    reader = file.open()
    check(file.save(sample(ids(2, start=50))), ids(2, start=50))
    check(reader, ROWS)
    check(reader[1:], ROWS[1:])


def test_a_replaced_folder_never_reads_as_a_mix(folder, monkeypatch):
    monkeypatch.setattr(zarr_snapshot, "MAX_PINS", 0)
    writer = folder.save(sample(ROWS))
    check(writer, ROWS)
    folder.save(sample(ROWS + 1))
    for use in (writer.to_tensordict, writer.zero_):
        with pytest.raises(RuntimeError, match="saved over"):
            use()


def test_a_save_that_died_after_its_commit_reads_as_new(folder, tmp_path):
    folder.save(sample(ROWS))
    sample(ROWS + 1).to_zarr(tmp_path / "new")
    (work := folder.path / ".tensordict-save").mkdir()
    (work / "old.json").write_text("[]")
    (tmp_path / "new").rename(work / "ready")
    (folder.path / "zarr.json").unlink()
    check(reader := folder.open(), ROWS + 1)
    check(folder.open(mode="r+"), ROWS + 1)
    check(reader, ROWS + 1)
    assert not work.exists()


def test_files_of_the_user_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    sample(ROWS).to_zarr(".")
    mine = [tmp_path / name for name in ("a.txt", "notes/0", "inner/a.txt", "x/a.txt")]
    for path in mine:
        path.write_text("mine")
    saved = TensorDict(z=ROWS).to_zarr(".")
    with pytest.raises(FileExistsError, match="notes"):
        saved["notes"] = ROWS
    with pytest.raises(TypeError, match="too long"):
        saved["k" * 300] = ROWS
    assert list(TensorDict.from_zarr(".").keys()) == ["z"] and not (tmp_path / "id").exists()
    assert all(path.read_text() == "mine" for path in mine)


def test_other_programs_see_changes_to_a_folder(folder):
    saved = folder.save(sample(ROWS))
    reader = folder.open()
    saved[0] = sample(ROWS[1])
    check(reader[0], ROWS[1])
    saved.rename_key_("inner", "outer")
    group = zarr.open_group(folder.path, mode="r+", use_consolidated=True)
    assert sorted(group) == ["id", "label", "outer", "x"]
    group["id"][0] = 9
    assert reader["id"][0].tolist() == [9, 9, 9]


def add_to_rows(folder, start):
    opened = folder.open(mode="r+")
    for row in range(start, 16, 2):
        opened[row] = row
        opened[16].add_(1)


@pytest.mark.parametrize("options", [{}, {"compressors": "auto"}], ids=["plain", "compressed"])
def test_zarr_writers_may_share_a_chunk(folder, options):
    folder.save(TensorDict(x=torch.zeros(17), batch_size=[17]), **options)
    for child in [in_child(add_to_rows, folder, start) for start in range(2)]:
        child.join()
    assert folder.open()["x"].tolist() == list(range(17))


def try_to_write(saved):
    with pytest.raises(PermissionError, match="Only the process that opened"):
        saved.zero_()


def test_hdf5_has_one_writer(h5):
    saved = h5.save(sample(ROWS))
    (child := in_child(try_to_write, saved)).join()
    assert child.exitcode == 0
    check(saved, ROWS)


# Damage is noticed, and opening is safe.


@contextlib.contextmanager
def raw(file):
    if file.kind == "h5":
        with h5py.File(file.path, "r+") as group:
            yield group
    else:
        yield zarr.open_group(file.path, mode="r+", use_consolidated=False)


def set_header(group, **fields):
    header = {"batch_size": [4, 3], **fields}
    group.attrs["__tensordict__"] = json.dumps(header) if isinstance(group, h5py.Group) else header


@pytest.mark.parametrize(
    "damage",
    [
        lambda group: group.__delitem__("x"),
        lambda group: group["inner"].__delitem__("y"),
        lambda group: group["x"].resize((2, 3, 2)),
        lambda group: set_header(group, batch_size=[5], keys=[]),
        lambda group: set_header(group, batch_size=[-1]),
        lambda group: set_header(group, version=2),
        lambda group: set_header(group, batch_size=[4, 3, 2]),
        lambda group: set_header(group, names=["a"]),
        lambda group: set_header(group, keys=[1]),
        lambda group: set_header(group, **{"class": 1}),
    ],
)
def test_damage_is_reported(file, damage):
    file.save(sample(ROWS), checksums=True).close()
    with raw(file) as group:
        damage(group)
    with pytest.raises(DamagedDataError, match="dätä"):
        file.open()


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 7)]
)
def test_a_lost_chunk_does_not_read_as_zeros(folder, damage, checksums):
    folder.save(sample(ROWS), checksums=checksums)
    damage(folder.path / "id/c/0/0")
    opened = folder.open(mode="r+")
    for use in (lambda: opened["id"], lambda: opened.set_at_("id", 1, 0)):
        with pytest.raises(DamagedDataError, match=r"'id' of .*data"):
            use()


def test_a_member_that_only_the_summary_lists(folder):
    group = zarr.create_group(folder.path, zarr_format=2)
    group.create_array("x", data=np.ones(3))
    zarr.consolidate_metadata(folder.path)
    shutil.rmtree(folder.path / "x")
    with pytest.raises(DamagedDataError, match="lists 'x', which is missing"):
        folder.open()


def test_absent_chunks_of_other_programs_hold_the_fill_value(folder):
    group = zarr.create_group(folder.path)
    group.create_array("x", shape=(4,), dtype="i8", chunks=(2,), fill_value=7, compressors=None)
    opened = folder.open(mode="r+")
    opened[0] = 1
    assert opened["x"].tolist() == [1, 7, 7, 7]


def test_checksums_notice_a_flipped_bit(file):
    data = TensorDict(x=torch.full((64,), 0x1122334455667788), batch_size=[64])
    file.save(data, checksums=True).close()
    path = file.path / "x/c/0" if file.kind == "zarr" else file.path
    path.write_bytes(path.read_bytes().replace(b"\x88\x77", b"\x89\x77", 1))
    with pytest.raises(DamagedDataError, match=r"'x' of .*dätä"):
        file.open()["x"]


def test_files_that_are_cut_short_or_scrambled(file):
    file.save(sample(ROWS), checksums=True).close()
    rng, originals, raised = random.Random(0), contents(file.path), 0
    for _ in range(30):
        path, data = rng.choice(list(originals.items()))
        at = rng.randrange(len(data))
        scrambles = file.kind == "zarr" and rng.random() < 0.5
        path.write_bytes(data[:at] + (b"\x01" + data[at + 1 :]) * scrambles)
        try:
            with contextlib.closing(file.open()) as opened:
                check(opened, ROWS)
        except DamagedDataError as error:
            assert "dätä" in str(error)
            raised += 1
        path.write_bytes(data)
    assert raised > 20


def test_declared_sizes_allocate_nothing(file):
    file.save(TensorDict()).close()
    with raw(file) as group:
        create = group.create_dataset if file.kind == "h5" else group.create_array
        create("huge", shape=(2**40, 64), dtype="f4", chunks=(1, 64))
    opened = file.open(auto_batch_size=True)
    assert not opened[5]["huge"].any()
    with pytest.raises(MemoryError, match=r"'huge' of .*dätä"):
        opened["huge"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f: f.__setitem__("loop", f), "holds it"),
        (lambda f: f.create_group("/".join("a" * 102)), "nests deeper"),
        (lambda f: f.__setitem__("x", h5py.ExternalLink("../other", "/x")), "outside"),
        (lambda f: f.create_dataset("x", (1,), "u1", external=[("../other", 0, 1)]), "outside"),
        (lambda f: f.__setitem__("x", h5py.ExternalLink("gone", "/x")), "missing"),
        (lambda f: f.__setitem__("x", h5py.SoftLink("/nowhere")), "'x' of.*dangling.*'/nowhere'"),
        (lambda f: f.__setitem__("x", h5py.SoftLink("/x")), "'x' of.*dangling"),
        (lambda f: f.__setitem__("x", h5py.ExternalLink("data", "/y")), "'x' of.*dangling"),
    ],
)
def test_hdf5_links(tmp_path, build, message):
    TensorDict(x=1).to_h5(tmp_path / "other").close()
    (tmp_path / "in").mkdir()
    with h5py.File(tmp_path / "in/data", "w") as file:
        build(file)
    with pytest.raises(DamagedDataError, match=message):
        TensorDict.from_h5(tmp_path / "in/data")


def test_links_within_the_folder_are_followed(h5, tmp_path):
    TensorDict(x=1).to_h5(tmp_path / "other").close()
    with h5py.File(h5.path, "w") as file:
        file["x"] = h5py.ExternalLink("other", "/x")
    assert h5.open()["x"] == 1


def test_zarr_members_stay_in_the_folder(folder, tmp_path):
    folder.save(TensorDict(x=1))
    TensorDict(y=1).to_zarr(tmp_path / "other")
    (folder.path / "y").symlink_to(tmp_path / "other/y")
    with pytest.raises(DamagedDataError, match="outside"):
        folder.open()


def test_a_pickle_codec_is_refused(folder):
    zarr.create_group(folder.path, zarr_format=2).create_array("x", shape=(2,), dtype=str)
    manifest = folder.path / "x/.zarray"
    manifest.write_text(
        json.dumps({**json.loads(manifest.read_text()), "compressor": {"id": "pickle"}})
    )
    with pytest.raises(RuntimeError, match="allow_pickle=True"):
        folder.open()
    assert folder.open(allow_pickle=True)["x"] == ["", ""]


@pytest.mark.parametrize("width", [100, 2**21])
def test_new_entries_are_zero_where_old_data_was(h5, width):
    saved = h5.save(TensorDict(old=torch.ones(8, 100), last=torch.ones(8), batch_size=[8]))
    del saved["old"]
    saved[0] = {"new": torch.zeros(width)}
    assert not saved[1]["new"].any()
