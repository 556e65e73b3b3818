import fractions
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import tensordict
from tensordict import (
    MemoryMappedTensor,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
    load_memmap,
)
from tensordict.utils import TensorDictFuture, print_directory_tree
from tests.files.data import (
    FORMATS,
    Reading,
    State,
    assert_same,
    contents,
    editing,
    ramp,
    rich,
    small,
)

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("suffix", [".dir", ".tdz", ".bin", ".safetensors"])
def test_files_of_pypi_tensordict_open(suffix):
    td = FORMATS[suffix][1](SAMPLES / f"pypi{suffix}")
    assert td.names == ["t"] and td["text"] == "héllo" and torch.equal(td["x"], ramp(2, 3))
    assert type(td["reading"]) is Reading and td["reading"].label == "probe"
    assert td["stack"].stack_dim == 1 and td["stack"][:, 1]["y"].tolist() == [1, 2]
    if suffix != ".safetensors":
        assert td["grid"] == [["a", "c"], ["b", "d"]] and torch.equal(td["nested"][1], ramp(3))


def test_older_layouts_open(folder):
    Reading(x=ramp(2), label=None).memmap(folder)
    with editing(folder / "meta.json") as fields:
        fields.update(label="inline", extra=None)
    with editing(folder / "_tensordict/meta.json") as fields:
        for name in ("_typed", "_class", "_format_version"):
            del fields[name]
        fields["unknown"] = [1]
    with open(folder / "_tensordict/x.memmap", "ab") as file:
        file.write(b"left by a larger tensor")
    assert_same(load_memmap(folder), Reading(x=ramp(2), label="inline"))


def test_memmap_leaves_the_source_and_memmap_takes_it_over(folder):
    td = small()
    inner, copy = td["inner"], td.memmap(folder / "copy")
    assert not td.is_memmap() and not td.is_locked and not hasattr(td, "saved_path")
    assert td.memmap_(folder / "own") is td and td["inner"] is inner
    for mapped, name in ((copy, "copy"), (td, "own")):
        assert mapped.is_memmap() and mapped.is_locked and mapped.device == torch.device("cpu")
        assert (mapped.saved_path, mapped["inner"].saved_path) == (
            folder / name,
            folder / name / "inner",
        )
        mapped[1:] = small(5)[1:]
        assert_same(load_memmap(folder / name), mapped)
    assert not td.unlock_().is_memmap()


def test_without_a_prefix(folder):
    unnamed = small().memmap()
    assert unnamed.is_memmap() and unnamed.saved_path is None
    assert unnamed.memmap_()["a"].data_ptr() == unnamed.memmap()["a"].data_ptr()
    first = small().memmap(folder)
    second = load_memmap(folder).set("c", ramp(3)).memmap_()
    first[0] = small(4)[0]
    assert second.saved_path == folder and "c" in load_memmap(folder)
    assert second["a"][0, 0] == 4 and load_memmap(folder)["words"][0] == "4:0"
    assert load_memmap(folder, mode="r").memmap_().saved_path is None


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda td, path: td.memmap(path / "other"), RuntimeError, "copy_existing=True"),
        (lambda td, path: small().memmap(path, existsok=False), RuntimeError, "existsok=True"),
        (lambda td, path: small().memmap(path, compression="lzma"), ValueError, "archive"),
        (lambda td, path: small().memmap(archive=True), ValueError, "prefix"),
        (lambda td, path: small().memmap(atomic=True), ValueError, "prefix"),
        (lambda td, path: small().memmap_(path / "a.tdz"), ValueError, "save"),
        (lambda td, path: lazy_stack([small()] * 2).memmap_(path), RuntimeError, "twice"),
        (lambda td, path: TensorDict({"a/b": 1}).memmap(path, robust_key=False), ValueError, "a/b"),
        (lambda td, path: td.share_memory_(), RuntimeError, "mutually exclusive"),
        (
            lambda td, path: small().share_memory_().memmap_(path),
            RuntimeError,
            "mutually exclusive",
        ),
        (lambda td, path: load_memmap(path, mode="w"), ValueError, "mode"),
        (lambda td, path: load_memmap(path, subpath="a"), ValueError, "subpath"),
        (lambda td, path: load_memmap(path, "meta", out=td), ValueError, "out is on"),
        (lambda td, path: small().lock_().load_memmap_(path), RuntimeError, "locked"),
        (lambda td, path: lazy_stack([small()]).load_memmap_(path), ValueError, "Cannot load"),
        (lambda td, path: load_memmap(path).memmap_refresh_(), RuntimeError, "memmap_"),
        (lambda td, path: small().make_memmap("c", [3]), RuntimeError, "memory-mapped"),
        (lambda td, path: td.make_memmap("a", [3]), RuntimeError, "already exists"),
        (lambda td, path: td.make_memmap("c", [4]), RuntimeError, "batch dimension"),
    ],
)
def test_bad_input_changes_nothing(folder, call, error, text):
    td = small(1).memmap(folder)
    before = contents(folder)
    with pytest.raises(error, match=text):
        call(td, folder)
    assert contents(folder) == before
    assert_same(td, small(1))


def test_unescaped_names(folder):
    td = TensorDict({"a b": ramp(2), "c:d": {"e%": ramp(2)}, "ee:": "text"}).exclude("c:d")
    td.memmap(folder, robust_key=False)
    assert (folder / "a b.memmap").exists()
    for _ in range(2):
        assert_same(load_memmap(folder), td)
        assert_same(load_memmap(folder, robust_key=False), td)
        with editing(folder / "meta.json") as fields:
            fields.pop("_typed", None)


def test_threads_and_futures(folder):
    future = tensordict.save(rich(), folder, num_threads=3, return_early=True)
    assert isinstance(future, TensorDictFuture)
    assert_same(future.result(), rich())


@pytest.mark.parametrize("name", ["data", "data.tdz"])
def test_subpath_and_device(tmp_path, name):
    td = rich().set(
        "holder", Reading(x=TensorDict(z=ramp(2), batch_size=[2]), label="", batch_size=[2])
    )
    td.save(tmp_path / name)
    for subpath, expected in {
        "deep": td["deep"],
        "ragged/1": td["ragged"][1],
        ("holder", "x"): td["holder"].x,
        "holder/_tensordict/x": td["holder"].x,
    }.items():
        assert_same(load_memmap(tmp_path / name, subpath=subpath), expected)
    shapes = load_memmap(tmp_path / name, "meta", subpath="deep")
    assert shapes["z"].is_meta and shapes.device == torch.device("meta")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda(saved):
    saved.save(small(1).to("cuda"))
    assert_same(saved.load(), small(1))
    assert small(1).consolidate(pin_memory=True).to("cuda").is_consolidated()


def test_classes(folder):
    class Local(TensorClass):
        x: torch.Tensor
        runs: list = None

        def __post_init__(self):
            runs.append(1)

    runs = []
    Local(x=ramp(2)).memmap(folder)
    runs.clear()
    assert type(load_memmap(folder)) is Local and runs == [1]
    (folder / "meta.json").write_text(json.dumps({"_type": "<class '__main__.Reading'>"}))
    assert type(Reading.load_memmap(folder)) is Reading
    TensorDict(x=ramp(2)).memmap(folder)
    assert type(State.load(folder)) is State and type(Reading.load(folder)) is Reading
    with editing(folder / "meta.json") as fields:
        fields["_typed"]["class"] = "__main__.Gone"
    with pytest.warns(UserWarning, match="Gone"):
        assert type(load_memmap(folder)) is TensorDict


def test_only_classes_of_the_user_are_saved_by_name(folder):
    class Own(TensorDict):
        pass

    TensorDict(own=Own(x=ramp(2)), stack=lazy_stack([small()])).memmap(folder)
    assert type(load_memmap(folder)["own"]) is Own and type(Own.load(folder)) is Own
    assert "class" not in json.loads((folder / "stack/meta.json").read_text())["_typed"]


def test_load_into(folder):
    lazy_stack([small(1), small(2)]).memmap(folder / "stack")
    assert_same(
        lazy_stack([small(), small()]).load_memmap_(folder / "stack"),
        lazy_stack([small(1), small(2)]),
    )
    small(1, rows=4).memmap(folder / "dense")
    out = small().set("stale", ramp(3))
    inner = out["inner"]
    assert load_memmap(folder / "dense", out=out) is out and out["inner"] is inner
    assert_same(out, small(1, rows=4))
    mapped = small().memmap().load_memmap_(folder / "dense")
    assert mapped.is_locked and mapped.saved_path == folder / "dense"
    assert not mapped.load_memmap_(folder / "dense", mode="r").is_locked


def test_refresh_sees_what_others_added(folder):
    td = small().memmap(folder)
    other = load_memmap(folder).memmap_()
    other.make_memmap(("inner", "new", "c"), [3, 2], dtype=torch.int8).fill_(7)
    other.make_memmap_from_tensor("shape", ramp(3))
    other.make_memmap_from_storage("d", ramp(3).untyped_storage(), [3], dtype=torch.float32)
    other["words"][0] = "edited"
    assert (
        other["inner", "new"].is_locked and other["inner", "new"].saved_path == folder / "inner/new"
    )
    with pytest.raises(RuntimeError, match="memmap_refresh_"):
        td.make_memmap("d", [3])
    assert td["inner"].memmap_refresh_()["new", "c"].eq(7).all()
    assert td.memmap_refresh_() is td and td.is_memmap()
    assert_same(td, other)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_make_memmap_of_other_kinds(folder):
    assert small().memmap().make_memmap("c", [3]).tolist() == [0, 0, 0]
    td = Reading(x=ramp(2), label="a", batch_size=[2]).memmap(folder)
    with pytest.raises(AttributeError, match="nope"):
        td.make_memmap("nope", [2])
    td.make_memmap("extra", torch.tensor([[1], [3]]))[1].fill_(2)
    assert load_memmap(td.saved_path).extra[1].tolist() == [2, 2, 2]


def test_make_memmap_adopts_the_file_of_its_key(folder):
    td = small().memmap(folder)
    own = MemoryMappedTensor.ones(3, filename=folder / "c.memmap")
    with pytest.raises(FileExistsError):
        td.make_memmap_from_tensor("c", ramp(3), existsok=False)
    td.make_memmap_from_storage("c", own.untyped_storage(), [3], dtype=torch.float32)
    own.add_(1)
    assert load_memmap(folder)["c"].tolist() == [2, 2, 2]


def test_memmap_like_takes_no_space_and_reopens(folder):
    buffer = small(1)[0].expand(1_000_000).memmap_like(folder)
    assert not buffer["a"][:5].any() and (folder / "a.memmap").stat().st_blocks < 1000
    small(1).memmap(folder)
    assert_same(small().memmap_like(folder), small(1))
    grown = small(2, rows=4).memmap_like(folder)
    assert grown["inner", "b"].tolist() == [1, 1, 1, 0] and grown["words"][2:] == ["1:2", "2:3"]
    with pytest.warns(UserWarning, match="key 'a' is zeroed"):
        assert not small(1).double().memmap_like(folder)["a"].any()
    assert not small(1).memmap_like()["a"].any()


def test_memmap_like_does_not_drop_pickled_values(folder):
    td = small().set("v", NonTensorData(fractions.Fraction(1)))
    td.memmap(folder)
    with pytest.raises(RuntimeError, match="allow_pickle"):
        td.memmap_like(folder)


def test_strings_written_to_rows_reach_the_disk(folder):
    first = small().set("one", "same").memmap(folder)
    second = load_memmap(folder)
    first[0] = {"words": "first", "one": ("a", 1)}
    second[1:][1] = {"words": "second", "one": "b"}
    stored = load_memmap(folder)
    assert stored["words"] == ["first", "0.0:1", "second"]
    assert stored["one"] == [("a", 1), "same", "b"]
    with pytest.raises(TypeError, match="cannot be saved"):
        first[0] = {"words": lambda: 0}
    assert first["words"][0] == "first"
    load_memmap(folder, mode="r")[0] = {"words": "private"}
    assert_same(load_memmap(folder), stored)
    shutil.rmtree(folder)
    first[0] = {"words": "detached"}
    assert not folder.exists()


def test_append(folder):
    def rows(value, count, tag):
        return (
            small(value, count)
            .set("tag", tag)
            .set("whole", UnbatchedTensor(ramp(5)))
            .set("none", torch.zeros(count, 0))
        )

    reader = rows(1, 3, "a").memmap(folder, checksums=True)
    os.link(folder / "inner/b.memmap", folder.parent / "backup")
    tensordict.append_memmap(folder, rows(2, 2, "a"))
    assert load_memmap(folder)["tag"] == "a"
    tensordict.append_memmap(folder, lazy_stack(list(rows(3, 1, "b").clone())))
    assert tensordict.verify_saved(folder) == 3 and (folder.parent / "backup").stat().st_size == 24
    reader[0] = {"words": "edited", "a": 9}
    found = load_memmap(folder)
    assert found["a"][:, 0].tolist() == [9, 1, 1, 2, 2, 3] and found["tag"] == [*"aaaaab"]
    assert found["words"] == ["edited", "1:1", "1:2", "2:0", "2:1", "3:0"] and len(reader) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda td: td.exclude("a"),
        lambda td: td.set("a", td["a"].double()),
        lambda td: td.set("a", ramp(3, 5)),
        lambda td: td.set("a", "text"),
        lambda td: td.set("a", UnbatchedTensor(ramp(3, 2))),
        lambda td: td.set("whole", UnbatchedTensor(ramp(2) + 1)),
        lambda td: td.set("note", MetaData(2)),
        lambda td: td.set("item", {"x": ramp(3), "label": ""}),
        lambda td: td[0],
    ],
)
def test_rows_that_do_not_fit_are_not_appended(folder, change):
    td = small().update({"whole": UnbatchedTensor(ramp(2)), "note": MetaData(1)})
    td["item"] = Reading(x=ramp(3), label="", batch_size=[3])
    td.memmap(folder)
    before = contents(folder)
    with pytest.raises(ValueError, match="Cannot append"):
        tensordict.append_memmap(folder, change(td))
    assert contents(folder) == before


def test_only_a_dense_directory_can_grow(folder):
    lazy_stack([small()]).memmap(folder)
    for path in (folder, folder / "meta.json"):
        with pytest.raises(ValueError, match="append"):
            tensordict.append_memmap(path, small()[None])


def test_as_tensor_keeps_the_leaves_and_the_lock():
    td = small().memmap()
    assert td.as_tensor()["a"] is td["a"] and td.as_tensor().is_locked


def test_print_directory_tree(folder):
    TensorDict(a={"b": ramp(300)}).memmap(folder)
    lines = print_directory_tree(folder).splitlines()
    assert lines[0].startswith("Directory size: 1.") and lines[0].endswith("KB")
    assert lines[1:] == [
        "data/",
        "    a/",
        "        b.memmap",
        "        meta.json",
        "    meta.json",
    ]


def test_memmap_like_does_not_wipe_damaged_data(folder):
    small(1).memmap(folder)
    os.truncate(folder / "a.memmap", 3)
    before = contents(folder)
    with pytest.raises(tensordict.DamagedDataError, match=r"a\.memmap"):
        small().memmap_like(folder)
    assert contents(folder) == before


def test_data_in_a_numbered_folder_beside_a_stack_stays(folder):
    lazy_stack([small(1)] * 3).memmap(folder)
    small(2).memmap(folder / "2024")
    lazy_stack([small(3)] * 2).memmap(folder)
    assert sorted(os.listdir(folder)) == ["0", "1", "2024", "meta.json"]
    assert_same(load_memmap(folder / "2024"), small(2))


def test_notes_named_as_a_manifest_stay(folder):
    folder.mkdir()
    (folder / "meta.json").write_text("my notes")
    with pytest.raises(FileExistsError, match=r"meta\.json"):
        small().memmap(folder)
    assert (folder / "meta.json").read_text() == "my notes"


def test_a_private_file_stays_private(folder):
    small(1).memmap(folder)
    (folder / "a.memmap").chmod(0o600)
    small(2).memmap(folder)
    assert (folder / "a.memmap").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["data", "data.tdz"])
def test_loading_fake_tensors(tmp_path, name):
    small(1).save(tmp_path / name)
    with FakeTensorMode():
        td = load_memmap(tmp_path / name)
    assert type(td["a"]) is FakeTensor and td["a"].shape == (3, 2) and td.device.type == "cpu"


def test_values_take_the_names_of_their_container(saved):
    saved.save(TensorDict(words=NonTensorStack("a", "b"), batch_size=[2], names=["t"]))
    assert saved.load().get("words").names == ["t"]


def test_only_containers_are_saved(folder):
    small().memmap(folder)
    with pytest.raises(TypeError, match="got a dict"):
        tensordict.append_memmap(folder, small().to_dict())
    with pytest.raises(TypeError, match="got a dict"):
        tensordict.to_safetensors(small().to_dict(), folder / "file")


def test_no_module_is_imported_for_a_class_without_bases(folder, tmp_path, monkeypatch):
    (tmp_path / "plain_module.py").write_text("import tensordict\nclass Plain: ...\n1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    Reading(x=ramp(2), label="a").memmap(folder)
    with editing(folder / "meta.json") as fields:
        fields["_type"] = "<class 'plain_module.Plain'>"
    with pytest.raises(RuntimeError, match="Could not find the class"):
        load_memmap(folder)


def test_loading_the_wrong_path_says_what_to_do(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no saved container.*meta\.json"):
        load_memmap(tmp_path)
    torch.save(small(), tmp_path / "data.pt")
    with pytest.raises(ValueError, match=r"Open it with torch\.load"):
        load_memmap(tmp_path / "data.pt")


def test_a_strict_class_loads_as_itself_or_raises(folder):
    class Alike(TensorClass, strict=True):
        x: torch.Tensor
        label: str

    class Other(TensorClass, strict=True):
        y: torch.Tensor

    Reading(x=ramp(2), label="a").memmap(folder)
    assert type(Alike.load_memmap(folder)) is Alike
    with pytest.raises(ValueError, match="Other"):
        Other.load_memmap(folder)


def test_an_undeclared_key_is_refused_before_it_is_saved(saved):
    reading = Reading(x=ramp(2), label="a")
    with pytest.warns(DeprecationWarning):
        reading.update(TensorDict(stray=ramp(2)))
    with pytest.raises(ValueError, match="stray"):
        saved.save(reading)
    assert not saved.path.exists()
