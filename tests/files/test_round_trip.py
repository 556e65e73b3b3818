"""Keys and values come back as they were, or are refused before anything is written."""

import collections
import datetime
import fractions
import pathlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

import tensordict
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from tensordict._io import stored
from tests.files.data import (
    FORMATS,
    Reading,
    Saved,
    State,
    assert_same,
    contents,
    ramp,
    rich,
    small,
)

KEYS = ["shape", "device", "_type", "_names", "_class", "_format_version", "_typed", "type", "cls"]
KEYS += ["leaves", "a/b", "a.b", ".", "..", "", "a b", "50%", "%2E", "温度", "meta", "_tensordict"]
KEYS += ["C:", "a\\b", "\0", "<NJT_VALUES>a", "A", "a"]
VALUES = [
    *(None, True, 2**70, -0.0, float("nan"), 1j, "", "\0\ud800", b"\xff", (), [(1,), [2]], {1}),
    *(frozenset("a"), {1: 2}, {"$td": "tuple", "v": []}, collections.OrderedDict(b=1), range(3)),
    *(pathlib.Path("a"), datetime.date(2020, 1, 2), datetime.time(3), datetime.timedelta(1, 2, 3)),
    *(
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        torch.Size([2]),
        torch.int8,
        "pickle.pkl",
    ),
    *(torch.device("cpu"), np.float32(1.5), np.arange(4).reshape(2, 2), np.array(["ab"])),
]


def test_everything(saved):
    result = saved.save(rich())
    assert_same(saved.load(), rich())
    if result is not None:
        assert_same(result, rich())


@pytest.mark.parametrize("suffix", FORMATS)
def test_samples_of_this_format_version_open(suffix):
    path = Path(__file__).parent / "samples" / f"rich{suffix}"
    assert_same(FORMATS[suffix][1](path), rich())
    assert tensordict.verify_saved(path) > 0


@pytest.mark.parametrize(
    "entry", [ramp(2), {"z": ramp(2)}, "text"], ids=["tensor", "child", "text"]
)
def test_odd_keys(saved, entry):
    td = TensorDict(dict.fromkeys(KEYS, entry), [2], names=["t"])
    saved.save(td)
    assert_same(saved.load(), td)


@pytest.mark.parametrize(
    "entries",
    [
        {"a.b": ramp(2), "a": {"b": ramp(2) + 1}},
        {"meta.json": {"z": ramp(2)}},
        {"a": ramp(2), "a.memmap": {"z": ramp(2)}},
        {"k" * 300: ramp(2)},
        {"\ud800": ramp(2)},
        {".tensordict-save": {"ready": {}}},
        {"__metadata__": ramp(2)},
        {"z": ramp(2, dtype=torch.complex128), "y": ramp(2), "w": ramp(2, dtype=torch.complex128)},
        {"a": torch.eye(2).to_sparse()},
        {"a": NonTensorData(lambda: 0, batch_size=[2])},
    ],
)
def test_kept_or_refused_before_writing(saved, entries):
    saved.save(small())
    before, td = contents(saved.path.parent), TensorDict(entries, [2])
    try:
        saved.save(td)
    except (TypeError, ValueError):
        assert contents(saved.path.parent) == before
    else:
        assert_same(saved.load(), td)


def test_values_keep_their_types(saved):
    each = NonTensorStack(*[NonTensorData(value) for value in VALUES])
    td = TensorDict({str(at): NonTensorData(value) for at, value in enumerate(VALUES)}, each=each)
    saved.save(td)
    has_pickles = saved.suffix.endswith((".dir", ".tdz"))
    assert_same(tensordict.load(saved.path, allow_pickle=True) if has_pickles else saved.load(), td)


def test_lists_in_rows_do_not_become_a_dimension(saved):
    rows = NonTensorStack(NonTensorData([1, 2]), NonTensorData([3, 4]))
    td = TensorDict(rows=rows, grid=[["a", "b"], ["c", "d"]], batch_size=[2])
    for part in (td, td[:0]):
        saved.save(part)
        assert_same(saved.load(), part)


@pytest.mark.parametrize("suffix", [".dir", ".tdz"])
@pytest.mark.parametrize("per_row", [False, True])
def test_pickles_load_only_when_allowed(tmp_path, suffix, per_row):
    value = NonTensorData(fractions.Fraction(1, 3))
    td, saved = (
        TensorDict(v=NonTensorStack(value, "x") if per_row else value),
        Saved(tmp_path, suffix),
    )
    assert_same(saved.save(td, checksums=True), td)
    for allowed in (None, False):
        with pytest.raises(RuntimeError, match="allow_pickle=True"):
            tensordict.load(saved.path, allow_pickle=allowed)
    assert_same(tensordict.load(saved.path, allow_pickle=True), td)
    tensordict.verify_saved(saved.path)


def check_with_complex(saved, td, key):
    if saved.path.suffix == ".safetensors" and version("safetensors").startswith("0.6."):
        with pytest.raises(tensordict.NotEncodableError, match="complex64"):
            saved.save(td)
        del td[key]
    saved.save(td)
    assert_same(saved.load(), td)


def test_dtypes(saved):
    names = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float64 complex64"
    td = TensorDict({name: ramp(3, dtype=getattr(torch, name)) for name in names.split()}, [3])
    check_with_complex(saved, td, "complex64")


def test_tensors_that_are_not_plain_in_memory(saved, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK", 16)
    monkeypatch.setattr("tensordict._io.safetensors.CHUNK", 16)
    base = ramp(6, 6)
    td = TensorDict(
        base=base,
        again=base,
        transposed=base.T,
        expanded=base[:1].expand(6, 6),
        conjugate=torch.complex(base, base).conj(),
        column=base[:1, 2],
        scalar=torch.tensor(3),
        tracked=base.clone().requires_grad_() * 2,
    )
    check_with_complex(saved, td, "conjugate")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors(saved):
    holes = torch.nested.nested_tensor_from_jagged(
        ramp(6), torch.tensor([0, 3, 6]), torch.tensor([1, 2])
    )
    later = torch.nested.nested_tensor_from_jagged(
        ramp(2, 5), torch.tensor([0, 1, 5]), jagged_dim=2
    )
    strided = torch.nested.nested_tensor([ramp(1, 2), ramp(3, 1)])
    td = TensorDict(holes=holes, later=later, strided=strided, batch_size=[2])
    saved.save(td)
    assert_same(saved.load(), td)
    tensordict.verify_saved(saved.path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Reading(x=ramp(2), label="a", batch_size=[2]),
        lambda: State(x=ramp(2), batch_size=[2]),
        lambda: lazy_stack([small(1), small(2)], 1),
        lambda: lazy_stack([small(1).exclude("words"), small(2).exclude("words")], 1),
        lambda: lazy_stack([small(1), small(2).exclude("a")]),
        lambda: lazy_stack([TensorDict(a=1), TensorDict(a=1.5)]),
        lambda: lazy_stack([Reading(x=ramp(n), label="a") for n in (1, 2)]),
        lambda: NonTensorStack("a", "b"),
        lambda: TensorDict(batch_size=[4]),
    ],
)
def test_roots(saved, make):
    saved.save(make())
    found, expected = saved.load(), make()
    if isinstance(expected, Reading) and expected.batch_size == (2,) and expected[0].x.ndim:
        assert type(found) is Reading
        for member, wanted in zip(found, expected, strict=True):  # They differ in shape.
            assert_same(member, wanted)
    else:
        assert_same(found, expected)


def test_the_deepest_tree(saved):
    td = TensorDict({("k",) * 101: ramp(2)})
    saved.save(td)
    assert torch.equal(saved.load()[("k",) * 101], ramp(2))


def test_a_large_tensor_is_streamed(saved, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK", 1 << 16)
    monkeypatch.setattr("tensordict._io.safetensors.CHUNK", 1 << 16)
    sizes, original = [], stored.bytes_of
    monkeypatch.setattr(
        stored, "bytes_of", lambda piece: sizes.append(piece.nbytes) or original(piece)
    )
    td = TensorDict(a=ramp(8).expand(2, 20_000, 8))
    saved.save(td)
    assert max(sizes) <= 1 << 16 and sum(sizes) == td["a"].numel() * 4
    assert torch.equal(saved.load()["a"], td["a"])


@pytest.mark.parametrize("suffix", [".dir", ".tdz", ".bin"])
def test_progress_bar(tmp_path, suffix, capsys):
    pytest.importorskip("tqdm")
    Saved(tmp_path, suffix).save(TensorDict(a=ramp(4)), progress=True)
    assert "100%" in capsys.readouterr().err


def test_foreign_safetensors_nest_at_dots(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    library.save_file({"l.w": ramp(2), "l.b": ramp(3), "l.b.scale": ramp(1)}, tmp_path / "f")
    td = tensordict.from_safetensors(tmp_path / "f", device="meta")
    assert set(td.keys(True, True)) == {("l", "w"), ("l", "b"), ("l", "b.scale")}
    assert td.device == td["l", "w"].device == torch.device("meta")


def test_a_source_in_a_file_is_read_in_parts(saved, tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    monkeypatch.setattr(stored, "CHUNK", 64)
    td = TensorDict(a=ramp(50, 3))
    source, sizes = td.to_h5(tmp_path / "source.h5"), []
    read = type(source)._read_

    def measured(*arguments):
        sizes.append(read(*arguments).nbytes)
        return read(*arguments)

    monkeypatch.setattr(type(source), "_read_", measured)
    saved.save(source)
    assert_same(saved.load(), td)
    assert_same(source.consolidate(), td)
    assert max(sizes) <= 64
    with pytest.raises(RuntimeError, match="not in memory"):
        source.memmap_()
    source.close()


@pytest.mark.parametrize("suffix", [".bin", ".safetensors"])
def test_values_that_need_a_pickle_are_refused(tmp_path, suffix):
    endless = []
    endless.append(endless)
    for value in (endless, np.array([None]), datetime.time(1, fold=1), fractions.Fraction(1)):
        with pytest.raises(TypeError, match="'v'"):
            Saved(tmp_path, suffix).save(TensorDict(v=NonTensorData(value)))
    assert not contents(tmp_path)


def test_a_value_of_every_member_stays_one_value(saved):
    stack = lazy_stack([TensorDict(x=ramp(2), text="same", batch_size=[2]) for _ in range(3)], 1)
    saved.save(stack)
    assert_same(saved.load(), stack)
