import pytest
import torch

from tensordict import TensorDict, is_bool, is_floating, is_inexact, is_integer, lazy_stack
from tensordict._tree.casting import DeviceTransfer

Z = torch.zeros
META = torch.device("meta")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["dense", "lazy"])
def td(request):
    dense = TensorDict(x=Z(2) + 0.1, n={"i": torch.tensor([50257, 3])}, s="text", batch_size=[2])
    return dense if request.param == "dense" else lazy_stack([row.clone() for row in dense])


def dtypes(td):
    return td["x"].dtype, td["n", "i"].dtype


@pytest.mark.parametrize(
    "cast",
    [
        lambda t: t.to("meta", torch.half),
        lambda t: t.to(META, torch.half, False),
        lambda t: t.to(device="meta", dtype=torch.half, non_blocking=True),
        lambda t: t.to(Z(1, device=META).half()),
        lambda t: t.to(tensor=Z(1, device=META).half(), non_blocking_pin=True, num_threads=2),
        lambda t: t.to(other=TensorDict(a=Z(1).half(), device=META)),
        lambda t: t.to("meta").half(),
    ],
)
def test_forms(td, cast):
    result = cast(td)
    assert dtypes(result) == (torch.half,) * 2 and result["n"].device == result["x"].device == META
    assert dtypes(td) == (torch.float32, torch.int64) and result[0]["s"] == "text"


def test_other_with_several_dtypes_keeps_them(td):
    assert dtypes(td.to(TensorDict(a=1, b=1.0, device=META))) == dtypes(td)


@pytest.mark.parametrize(
    "call", [lambda t: t.to(1.5), lambda t: t.to(dtype="float32"), lambda t: t.to("cpu", "cpu")]
)
def test_bad_arguments(td, call):
    with pytest.raises(TypeError):
        call(td)


def test_returns_self_only_if_nothing_changes(td):
    placed = td.cpu()
    assert (
        placed is not td and placed.to("cpu") is placed and placed.to(torch.float32) is not placed
    )
    assert td.to(torch.float64, inplace=True) is td and dtypes(td) == (torch.float64,) * 2


def test_cast_filter(td):
    seen = []
    td.to(torch.half, cast_filter=lambda key, value: seen.append(key))
    assert set(seen) == {("x",), ("n", "i")}
    moved = td.to("meta", torch.half, cast_filter=is_inexact)
    assert dtypes(moved) == (torch.half, torch.int64) and moved["n", "i"].is_meta
    assert dtypes(td.bfloat16(cast_filter=is_integer)) == (torch.float32, torch.bfloat16)
    assert td.to("meta", cast_filter=lambda *_: pytest.fail("there is no dtype")).is_meta


def test_predicates():
    samples = [Z(1), Z(1).cfloat(), Z(1).int(), Z(1).bool()]
    table = [
        [test(("key",), t) for t in samples]
        for test in (is_floating, is_inexact, is_integer, is_bool)
    ]
    assert table == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    with pytest.raises(AttributeError):
        is_inexact(1.0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    [
        *("bfloat16", "float16", "float32", "float64", "half", "float", "double", "int", "bool"),
        *("complex32", "complex64", "complex128"),
        *[f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
    ],
)
def test_shorthands(name):
    assert getattr(TensorDict(a=1), name)().dtype is getattr(torch, name)


def test_type():
    for kind in (torch.float64, torch.DoubleTensor, "torch.DoubleTensor"):
        assert TensorDict(a=1).type(kind).dtype is torch.float64


def test_memory_format_applies_to_images_only():
    result = TensorDict(image=Z(2, 3, 4, 5), flat=Z(2)).to(memory_format=torch.channels_last)
    assert (
        result["image"].is_contiguous(memory_format=torch.channels_last)
        and result["flat"].is_contiguous()
    )


def test_batch_size():
    td = TensorDict(n=TensorDict(a=Z(2, 3), batch_size=[2, 3]), batch_size=[2], names=["t"])
    with pytest.warns(FutureWarning, match="erases the names"):
        cast = td.to(torch.half, batch_size=[2])
    assert (cast["n"].batch_size, cast.names) == ((2,), [None])
    assert td.to(batch_size=[]) is td and (td.batch_size, td["n"].batch_size) == ((), (2, 3))
    assert TensorDict(a=Z(2)).to("meta", batch_size=[2]).batch_size == (2,)


def test_positional_true_warns(td):
    with pytest.warns(FutureWarning, match="non_blocking=True"):
        td.to("cpu", torch.float64, True)


def test_attrs(td):
    attrs = TensorDict(x=Z(5, device=META).half(), s="kept").attrs()
    assert (attrs["x"].tgt_dtype, attrs["x"].tgt_shape, attrs["s"]) == (torch.half, (5,), "kept")
    result = td.cpu().to(attrs)
    assert (
        dtypes(result) == (torch.half, torch.int64)
        and result["x"].is_meta
        and result.device is None
    )
    assert not td.to(TensorDict(x=Z(1, device=META)).attrs(fields=["dtype"]))["x"].is_meta
    with pytest.raises(ValueError, match="size"):
        td.attrs(fields=["size"])


def test_block_keeps_untouched_values_exact(td):
    exact = td["x"].clone()
    with td.to(torch.bfloat16) as narrow:
        narrow["new", "y"] = narrow["x"] * 2
        narrow[1]["n", "i"].add_(1)
    assert td["n", "i"].tolist() == [50257, 4] and torch.equal(td["x"], exact)
    assert td["new", "y"].dtype is torch.bfloat16


def test_block_restores_the_dtype_of_replaced_entries(td):
    with td.to(torch.float64) as wide:
        wide["x"], wide["s"] = torch.ones(2, dtype=torch.float64), "new"
    assert td["x"].dtype is torch.float32 and td["x"].all() and td[0]["s"] == "new"


def test_block_on_another_device_leaves_untouched_entries(td):
    with td.to("meta"):
        pass
    assert td["n", "i"].tolist() == [50257, 3]
    on_meta = td.to("meta")
    with on_meta.to(torch.half) as narrow:
        narrow["x"].add_(1)
        narrow["y"] = Z(2)
    assert on_meta["y"].is_meta and on_meta["x"].dtype is torch.float32


def test_block_that_fails_writes_nothing(td):
    with pytest.raises(ZeroDivisionError), td.to(torch.float64) as wide:
        wide["y"] = Z(2)
        raise ZeroDivisionError
    assert "y" not in td


def test_block_needs_an_unlocked_original(td):
    with pytest.raises(RuntimeError, match="locked"), td.lock_().to(torch.float64):
        pytest.fail("the block must not start")


@pytest.mark.parametrize(
    ("source", "target", "non_blocking", "waits_for"),
    [
        ("cuda:1", "cpu", None, {"cuda:1"}),
        ("cpu", "cuda:0", None, set()),
        ("cpu", "mps:0", None, {"mps:0"}),
        ("meta", "cpu", None, set()),
        ("cuda:1", "cpu", True, set()),
        ("cuda:1", "cpu", False, set()),
    ],
)
def test_which_copies_are_waited_for(source, target, non_blocking, waits_for):
    transfer = DeviceTransfer(non_blocking)
    transfer.note(torch.device(source), torch.device(target))
    assert {str(device) for device in transfer.busy} == waits_for
    assert transfer.non_blocking is (non_blocking is not False)


@needs_cuda
@pytest.mark.parametrize(
    "options", [{}, {"non_blocking_pin": True}, {"non_blocking_pin": True, "num_threads": 2}]
)
def test_cuda_round_trip(td, options, monkeypatch):
    waits, wait = [], torch.accelerator.synchronize
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: waits.append(wait(device)))
    moved = td.cuda(**options).record_stream(torch.cuda.current_stream())
    assert moved.is_cuda and not waits
    assert moved.cpu()["n", "i"].tolist() == [50257, 3] and len(waits) == 1


@needs_cuda
def test_cuda_block(td):
    with td.to("cuda") as moved:
        moved["y"] = moved["x"] + 1
    assert td["y"].is_cpu and moved[torch.tensor([1], device="cuda")][0]["s"] == "text"
