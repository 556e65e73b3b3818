"""What all backends do alike: keys and values come back, views write through, handles travel."""

import copy
import dataclasses
import datetime
import pickle

import pytest
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import tensordict
from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict._backends import driver
from tensordict.backend import storage_of
from tests.backends.conftest import File, Store
from tests.containers import Inner, Sample, TypedSample, as_tensorclass, check, ids, lazy, sample

ROWS = ids(4, 3)
KEYS = ["shape", "a/b", "a.b", "..", ".", "", "cls", "zarr.json", ".zarray", "%%a", "x:1", "x"]
KEYS += ["x:idx", "温度", "a b", "nul\0", "back\\slash", "__keys__", "\udcff", "{}*"]
DTYPES = "bool uint8 int8 int16 uint16 int32 uint64 float16 bfloat16 float64 complex64 float8_e5m2"
VALUES = ["hé", "", "a\0b", "\uffff", b"ab", b"a\0", None, 3, 2**70, 0.1, True, 1j, (1, (2.0, "a"))]
VALUES += [[1, "a"], {"k": [1, None]}, {1: {2}}, datetime.date(2020, 1, 2)]


@dataclasses.dataclass
class Custom:
    number: int


def same(found, expected):
    assert (type(found), found) == (type(expected), expected)


def test_keys_come_back_in_order(place):
    data = TensorDict({key: ids(2, start=n) for n, key in enumerate(KEYS)}, [2])
    data["a"] = {"b": -ids(2), "..": {"c.d": ids(2)}, "hollow": {}}
    place.save(data).close()
    opened = place.open()
    assert list(opened.keys(True)) == list(data.keys(True))
    assert (opened == data).all() and (opened[1] == data[1]).all()


def test_tensors_come_back(place):
    data = TensorDict({name: ids(3, 2).to(getattr(torch, name)) for name in DTYPES.split()}, [3])
    data["empty"], data["flat"] = torch.zeros(3, 0), ids(3).to(torch.uint16)
    data["odd"] = {
        "strided": ids(2, 3).T,
        "broadcast": torch.ones(()).expand(3, 2),
        "negative zero": torch.tensor(-0.0).expand(3),
        "conjugate": torch.tensor([1j, 2, 3]).conj(),
        "graph": torch.ones(3, requires_grad=True) * 2,
    }
    saved = place.save(data)
    saved[[2, 0]] = saved[[2, 0]]
    saved.close()
    opened = place.open()
    for key, tensor in data.items(True, True):
        for found, expected in [(opened[key], tensor), (opened[[2, 0]][key], tensor[[2, 0]])]:
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert repr(found.tolist()) == repr(expected.tolist())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_batches_without_rows(place, shape):
    place.save(TensorDict(x=torch.ones(shape), text="a", batch_size=shape)).add_(1).close()
    opened = place.open()
    assert opened.batch_size == shape and opened["text"] == "a"
    assert torch.equal(opened["x"], torch.full(shape, 2.0))


def test_values_come_back(place):
    data = TensorDict(batch_size=[2])
    for n, value in enumerate(VALUES):
        data[f"one{n}"] = NonTensorData(value)
        data[f"each{n}"] = NonTensorStack(NonTensorData(value), NonTensorData(value))
    data["mixed"], data["note"] = NonTensorStack(1, 1.0), MetaData("m")
    place.save(data).close()
    opened = place.open()
    row = opened[1].to_tensordict()
    for n, value in enumerate(VALUES):
        same(opened[f"one{n}"], value)
        same(row[f"each{n}"], value)
        assert opened.entry_class(f"each{n}") is NonTensorStack
    same(row["mixed"], 1.0)
    assert type(opened.get("note")) is opened.entry_class("note") is MetaData


def test_rows_of_values_can_become_anything(place):
    saved = place.save(TensorDict(tag="same", batch_size=[4]))
    saved[0] = {"tag": "same"}
    assert saved["tag"] == "same"
    expected = ["same"] * 4
    for row, value in [(1, "b"), (3, "long" * 50), (0, None), (2, (1, 2)), (2, "c"), (3, "d")]:
        saved[row] = {"tag": NonTensorData(value)}
        expected[row] = value
        assert saved["tag"] == expected
    saved.set_("tag", "all")
    assert place.open()["tag"] == "all"


def test_layout_comes_back(place):
    data = TensorDict(x=ids(2, 3), inner=TensorDict(y=ids(2, 3), batch_size=[2, 3]), batch_size=[2])
    data["inner"].names = [None, "deep"]
    saved = place.save(data.rename("time"))
    assert (place.open().names, place.open()["inner"].names) == (["time"], ["time", "deep"])
    saved.batch_size = [2, 3]
    saved.names = ["a", "b"]
    assert (place.open().batch_size, place.open()["inner"].names) == ((2, 3), ["a", "b"])


def test_classes_come_back(place):
    saved = place.save(as_tensorclass(sample(ROWS)))
    assert type(saved) is Sample
    storage_of(saved).close()
    opened = place.open()
    assert (type(opened), type(opened.inner), type(opened[[0]].inner)) == (Sample, Inner, Inner)
    check(opened, ROWS)
    storage_of(opened).close()
    place.save(TypedSample.from_tensordict(sample(ROWS)))
    assert type(place.open()) is TypedSample and type(place.open(Sample)) is Sample
    with pytest.raises(TypeError, match="not over a file"):
        storage_of(sample(ROWS))


def test_a_class_that_is_gone_warns(place):
    class Fleeting(TensorClass):
        x: Tensor

    Fleeting.__qualname__ = "Saved"
    place.save(Fleeting(x=ids(2), batch_size=[2]))
    Fleeting.__qualname__ = "Renamed"
    with pytest.warns(UserWarning, match=r"Saved.*not a typed container"):
        assert place.open()["x"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "value",
    [
        torch.nested.nested_tensor([torch.ones(n) for n in range(1, 5)], layout=torch.jagged),
        torch.eye(4).to_sparse(),
        torch.empty(4, device="meta"),
        NonTensorData(lambda: 0),
        lazy_stack([TensorDict(x=torch.ones(n)) for n in range(4)]),
        lazy_stack([TensorDict({str(n): 1}) for n in range(4)]),
    ],
    ids=["jagged", "sparse", "meta", "lambda", "ragged", "partial"],
)
def test_what_cannot_be_stored_is_refused_first(place, value):
    saved = place.save(TensorDict(x=ids(4), batch_size=[4]))
    with pytest.raises(RuntimeError, match="bad"):
        saved.update({"x": -ids(4), "bad": value})
    with pytest.raises(RuntimeError, match="bad"):
        place.save(TensorDict(x=-ids(4), bad=value, batch_size=[4]))
    assert list(saved.keys()) == ["x"] and place.open().to_dict()["x"].tolist() == [0, 1, 2, 3]


def test_an_unbatched_tensor_comes_back_from_a_file(file, tmp_path):
    model = sample(ROWS).set("scale", UnbatchedTensor(torch.arange(5.0)))
    saved = file.save(model)
    for td in (saved, model):
        td[0] = td[1].to_tensordict()
        td[2] = 7
        td.exclude("label", inplace=True).add_(1)
        td.split(2)[0].mul_(2)
        td[1].set_("scale", td["scale"] + 1)
    for opened in (file.open(auto_batch_size=True), saved.to_h5(tmp_path / "copy")):
        assert opened.batch_size == (4, 3) and (opened == model).all()
        for scale in (opened[1:]["scale"], opened[[0, 1, 3]].to_tensordict()["scale"]):
            assert (type(scale), scale.batch_size) == (UnbatchedTensor, (3, 3))
            assert scale.tolist() == model["scale"].tolist()


def test_redis_refuses_an_unbatched_tensor(store):
    with pytest.raises(RuntimeError, match="'scale' holds an UnbatchedTensor"):
        store.save(TensorDict(scale=UnbatchedTensor(torch.ones(5)), batch_size=[4]))


def test_pickles_load_only_when_allowed(place):
    saved = place.save(TensorDict(x=ids(2), thing=NonTensorData(Custom(1)), batch_size=[2]))
    assert saved["thing"] == Custom(1)
    for options in ({}, {"allow_pickle": False}):
        opened = place.open(**options)
        assert opened["x"].tolist() == [0, 1] and "thing" in repr(opened)
        with pytest.raises(RuntimeError, match=r"'thing'.*allow_pickle=True"):
            opened["thing"]
    assert place.open(allow_pickle=True)["thing"] == Custom(1)


def test_changing_the_structure(place):
    saved, model = place.save(sample(ROWS)), sample(ROWS)
    for td in (saved, model):
        td["x"] = ids(4, 3, 5)
        td["id"] = {"deep": {"er": ROWS}}
        td.rename_key_("inner", "moved")
        td["inner"] = td["moved"]
        td["moved"] = td["moved"]
        td["taken"] = td.pop("id")["deep"]
        td["label"] = ROWS
        td.update({"taken": td["inner"], "moved": 1.0 * ROWS})
        td.exclude("x", inplace=True)
    assert set(place.open().keys(True)) == set(model.keys(True))
    assert (place.open() == model).all()
    child = saved["inner"]
    saved.clear()
    assert place.open().is_empty()
    with pytest.raises(KeyError, match="no longer"):
        child["y"]


@pytest.mark.parametrize("index", [1, slice(1, 3), (slice(None), 2)], ids=str)
@pytest.mark.parametrize(
    "write",
    [
        lambda rows: rows.add_(1),
        lambda rows: rows["inner"].zero_(),
        lambda rows: rows.set_("label", "new").fill_("x", 7),
        lambda rows: rows[1:].update_({"id": 5}),
        lambda rows: rows[0]["inner"].add_(1),
    ],
)
def test_in_place_writes_through_rows_are_stored(place, index, write):
    saved, model = place.save(sample(ROWS)), sample(ROWS)
    rows = saved[index]
    write(rows), write(model[index])
    assert (saved == model).all() and (rows == model[index]).all()


def test_pieces_write_through_as_in_memory(place):
    saved, model = place.save(sample(ROWS)), sample(ROWS)
    pieces = []
    for td in (saved, model):
        piece = td.split(2)[1]
        piece["x"], piece["new"] = torch.ones(2, 3), torch.ones(2, 3)
        pieces.append(piece.add_(1).set_("x", 5))
    assert (saved == model).all() and (pieces[0] == pieces[1]).all()
    assert type(pickle.loads(pickle.dumps(pieces[0]))) is TensorDict
    saved.close()
    pieces[0].set("later", ids(2, 3)).set_("later", 1)
    assert pieces[0]["later"].all()


@pytest.mark.parametrize("index", [1, slice(1, 3)], ids=str)
def test_setting_a_key_of_rows_is_stored_or_raises(place, index):
    saved = place.save(sample(ROWS))
    if place.kind == "redis":
        with pytest.raises(RuntimeError, match="read from a store"):
            saved[index]["id"] = -ROWS[index]
        assert isinstance(saved[index], TensorDict)
        saved[index].unlock_().set("id", -ROWS[index]).set_("id", 0)
        check(saved, ROWS)
        return
    saved[index]["id"] = saved[index]["new"] = -ROWS[index]
    assert torch.equal(saved["id"][index], -ROWS[index])
    assert saved["new"].sum() == -ROWS[index].sum()
    with pytest.raises(RuntimeError, match="writes in place into a Tensor of shape"):
        saved[index]["x"] = ROWS[index][..., None]
    with pytest.raises(RuntimeError, match="row view has batch size"):
        saved[index].batch_size = []


@pytest.mark.parametrize(
    "index",
    [3, slice(2, 90, 7), [40, 2, 2], ([1, 50, 1], [0, 2, 1]), ids(3000, 3) % 2 == 0],
    ids=range(5),
)
def test_a_batch_reads_only_its_own_elements(place, monkeypatch, index):
    rows = ids(3000, 3)
    saved, counts = place.save(TensorDict(x=rows, batch_size=rows.shape)), []
    own = saved._session_.driver
    read = own.read_many

    def counting(requests):
        blocks = read(requests)
        counts.extend(block.numel() for block in blocks)
        return blocks

    monkeypatch.setattr(own, "read_many", counting)
    assert torch.equal(saved[index]["x"], rows[index])
    assert sum(counts) == rows[index].unique().numel()


def test_saving_streams(place, tmp_path, monkeypatch, capsys):
    data = TensorDict(x=ids(64, 512), inner={"y": ids(64)})
    source = data.to_h5(tmp_path / "source.h5")
    monkeypatch.setattr(driver, "BLOCK_BYTES", 2**15)
    monkeypatch.setattr(driver, "memory_size", lambda: 2**16)
    with pytest.raises(MemoryError, match=r"'x' of .*source.h5.*rows at a time"):
        source["x"]
    saved = place.save(source, progress=True, **({"chunks": (4,)} if place.kind == "zarr" else {}))
    assert "100%" in capsys.readouterr().err
    monkeypatch.undo()
    assert (saved == data).all()


@pytest.mark.parametrize(
    "index", [slice(None), slice(1, 60, 2), list(range(0, 64, 3))], ids=range(3)
)
def test_large_writes_go_piece_by_piece(place, monkeypatch, index):
    model = TensorDict(x=ids(64, 512), batch_size=[64])
    saved = place.save(model)
    monkeypatch.setattr(driver, "BLOCK_BYTES", 2**14)
    saved[index] = model[index] = -model[index]
    assert (saved == model).all()


def test_a_lazy_stack_and_a_view_can_be_saved(file):
    check(file.save(lazy(sample(ROWS), 1)), ROWS)
    check(file.save(file.open()[[3, 1]]), ROWS[[3, 1]])


def test_saving_over_the_source(place):
    saved = place.save(sample(ROWS))
    check(place.save(saved), ROWS)
    place.save(place.open()["inner"])
    assert list(place.open().keys()) == ["y"] and torch.equal(place.open()["y"], ROWS + 0.5)


def test_from_schema(place):
    options = place.address if place.kind == "redis" else {"filename": place.path}
    schema = {"x": ([2], torch.bfloat16), ("a", "b"): ((), torch.bool), "c": (9000, torch.int64)}
    made = TensorDict.from_schema(
        schema, batch_size=[3], storage=place.kind, device="cpu", **options
    )
    made[1] = 1
    assert made.device == torch.device("cpu") and made["x"].dtype is torch.bfloat16
    assert place.open()["a", "b"].tolist() == [False, True, False]
    assert place.open()["c"].sum(1).tolist() == [0, 9000, 0]


def test_from_schema_in_memory(tmp_path):
    schema = {"y": ([2], torch.int16)}
    plain = Inner.from_schema(schema, batch_size=[3])
    plain[0] = 1
    assert type(plain) is Inner and plain.y.tolist() == [[1, 1], [0, 0], [0, 0]]
    assert TensorDict.from_schema(schema, storage="shared").is_shared()
    mapped = TensorDict.from_schema(schema, batch_size=[3], storage="memmap", prefix=tmp_path)
    assert mapped.is_memmap() and TensorDict.load_memmap(tmp_path)["y"].tolist() == [[0, 0]] * 3
    for error, options in [
        (ValueError, {"storage": "disk"}),
        (TypeError, {"storage": "h5"}),
        (TypeError, {"prefix": "x"}),
        (ValueError, {"storage": "memmap", "device": "meta"}),
    ]:
        with pytest.raises(error):
            TensorDict.from_schema(schema, **options)
    with pytest.raises(TypeError, match="for 'y' it gives"):
        TensorDict.from_schema({"y": ([2], "float")})


def test_the_device_applies_to_reads(place):
    place.save(sample(ROWS))
    options = {"device": "meta"}
    if place.kind == "redis":
        opened = place.open(**options)
    else:
        opened = tensordict.PersistentTensorDict(filename=place.path, backend=place.kind, **options)
    assert opened["inner", "y"].is_meta and opened[0]["x"].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_and_indices(place):
    saved = place.save(sample(ROWS).to("cuda"))
    index = torch.tensor([2, 0], device="cuda")
    saved[index] = saved[index].to_tensordict()
    assert saved.add_(0)["x"].is_cuda
    check(saved.to("cpu"), ROWS)


def test_copies_are_in_memory_and_pickles_open_again(place):
    saved = place.save(sample(ROWS))
    for copied in (copy.copy(saved), copy.deepcopy(saved), pickle.loads(pickle.dumps(saved[1:]))):
        assert type(copied) is TensorDict
        copied.zero_()
    check(saved, ROWS)
    again = pickle.loads(pickle.dumps(saved["inner"].lock_()))
    assert type(again) is type(saved) and again.is_locked
    again.zero_()
    assert not saved["inner", "y"].any()


def test_a_closed_container_says_so(place):
    saved = place.save(sample(ROWS))
    child = saved["inner"]
    saved.close(), saved.close()
    for use in (lambda: saved["x"], lambda: child.zero_(), lambda: pickle.dumps(saved)):
        with pytest.raises(KeyError, match="was closed"):
            use()


class Together(torch.utils.data.Dataset):
    """Each start of a worker takes seconds, so one serves all backends."""

    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return [part[row] for part in self.parts]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start, tmp_path, address):
    data = sample(ROWS)
    parts = [File(kind, tmp_path / kind).save(data) for kind in ("h5", "zarr")]
    parts += [data.to_zarr(tmp_path / "packed", compressors="auto"), Store(address).save(data)]
    parts += [lazy(data).to_store(**address), as_tensorclass(data).to_h5(tmp_path / "typed")]
    options = {"batch_size": 2, "num_workers": 2, "multiprocessing_context": start, "timeout": 120}
    batches = list(DataLoader(Together(parts), **options))
    for n, part in enumerate(parts):
        check(torch.cat([batch[n] for batch in batches]), ROWS)
        if start == "fork":
            check(torch.cat(list(DataLoader(part, **options))), ROWS)
        check(part, ROWS)
