import zipfile

import pytest
import torch

import tensordict
from tensordict import DamagedDataError, load_memmap
from tests.files.data import assert_same, contents, rich, small


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tdz"


def test_it_is_a_sound_zip_with_aligned_tensors(path):
    td = rich().save(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist()[0] == "meta.json" and archive.testzip() is None
    assert all(td[key].data_ptr() % 64 == 0 for key in ("x", "half", ("deep", "z")))
    assert tensordict.is_memmap_archive(path) and not td.is_locked
    assert not any(map(tensordict.is_memmap_archive, [path.parent, __file__, "missing"]))


@pytest.mark.parametrize("compression", ["bzip2", "lzma", zipfile.ZIP_DEFLATED])
def test_compression(path, compression):
    td = rich().set("zeros", torch.zeros(2, 500_000))
    td.dumps(path, compression=compression)
    assert path.stat().st_size < 30_000
    loaded = load_memmap(path, num_threads=2)
    assert not loaded.pop("zeros").any()
    assert_same(loaded, rich())
    with pytest.raises(RuntimeError, match="uncompressed"):
        load_memmap(path, mode="r+")


def test_bad_input(path):
    small().save(path)
    with pytest.raises(FileExistsError):
        small().memmap(path, existsok=False)
    with pytest.raises(ValueError, match="compression"):
        small().save(path, compression="zstd")
    with pytest.raises(ValueError, match="not a zip"):
        load_memmap(__file__)


def test_writes_reach_the_file_only_when_asked(path, folder):
    small(1).save(path)[:] = small(2)
    assert_same(load_memmap(path), small(1))
    with pytest.warns(UserWarning, match="'a' is replaced"):
        td = small(1).memmap_like(path)
    td["a"][0] = 5
    with pytest.raises(RuntimeError, match="non-tensor"):
        td["words"][0] = "lost"
    assert td["words"][0] == "1:0" and load_memmap(path)["a"][:, 0].tolist() == [5, 0, 0]
    with pytest.raises(DamagedDataError, match="refresh_archive_checksums"):
        tensordict.unpack_memmap(path, folder)
    assert tensordict.refresh_archive_checksums(path) == path
    assert_same(load_memmap(tensordict.unpack_memmap(path, folder)), td)


def test_pack_and_unpack(path, folder, tmp_path):
    rich().memmap(folder)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    tensordict.pack_memmap(folder, path, compression="deflate", compresslevel=1)
    assert_same(load_memmap(path), rich())
    tensordict.unpack_memmap(path, folder)
    assert contents(folder) == before
    (folder / "notes.txt").write_text("edited")
    with pytest.raises(FileExistsError):
        tensordict.unpack_memmap(path, folder)
    for source, target in ((tmp_path, path), (folder, folder / "inside.tdz")):
        with pytest.raises(ValueError, match="directory"):
            tensordict.pack_memmap(source, target)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_made_by_another_tool(path, folder, method):
    rich().memmap(folder)
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    assert_same(load_memmap(path), rich())
