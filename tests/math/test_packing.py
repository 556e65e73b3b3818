import pytest
import torch
from torch import Tensor

from tensordict import PackLayout, TensorClass, TensorDict, TypedTensorDict
from tests.math.samples import agree, batch, jagged, pair, ragged, unbatched


@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_pack_and_unpack(make, dim):
    td = make().filter_non_tensor_data()
    flat, layout = td.pack(dim)
    columns = [td.get("id")[..., None], td.get(("inner", "y"))[..., None], td.get("x")]
    assert torch.equal(flat, torch.cat(columns, -1).movedim(-1, dim))
    assert flat.is_contiguous()
    assert (layout.keys, layout.offsets, layout.numel) == (
        ("id", ("inner", "y"), "x"),
        (0, 1, 2),
        4,
    )
    assert torch.equal(td.pack(dim, layout=layout)[0], flat)
    assert hash(layout) == hash(td.pack(dim)[1])
    back = layout.unpack(flat)
    agree(back, torch.clone, td)
    flat.zero_()
    assert not back.any()


def test_unpack_rebuilds_classes_and_nested_batch_sizes():
    class Inner(TypedTensorDict):
        y: Tensor

    class Outer(TensorClass):
        inner: Inner
        spare: TensorDict

    inner = Inner(y=torch.ones(2, 3), batch_size=[2, 3])
    flat, layout = Outer(inner, TensorDict(batch_size=[2]), batch_size=[2], device="cpu").pack()
    back = layout.unpack(flat.expand(5, 2, 3).to("meta"))
    assert (type(back), type(back.inner), type(back.spare)) == (Outer, Inner, TensorDict)
    assert (back.inner.batch_size, back.device.type) == ((5, 2, 3), "meta")


def test_a_layout_by_hand():
    layout = PackLayout(["b", ("a",)], [[2], []])
    assert pair().pack(layout=layout)[0].tolist() == [[1, 2, 1], [3, 4, 2]]
    assert TensorDict(batch_size=[2]).pack()[0].shape == (2, 0)
    with pytest.raises(ValueError, match="3 columns"):
        layout.unpack(torch.ones(2, 2))
    with pytest.raises(ValueError, match="1 shapes"):
        PackLayout(["a", "b"], [[]])
    with pytest.raises(ValueError, match="packs along"):
        pair().pack(0, layout=layout)
    with pytest.raises(KeyError, match="container lacks the key 'b'"):
        pair().select("a").pack(layout=layout)
    with pytest.raises(ValueError, match=r"'b' the features \[2\]"):
        pair().set("b", torch.ones(2, 1, 2)).pack(layout=layout)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (batch, TypeError, "'label' holds no tensor"),
        (lambda: pair().set("c", torch.tensor([1, 2])), TypeError, "'c' is torch.int64"),
        (ragged, RuntimeError, "differ"),
        (jagged, RuntimeError, "'j'"),
        (unbatched, RuntimeError, "'u'"),
    ],
)
def test_what_cannot_be_packed(build, error, message):
    with pytest.raises(error, match=message):
        build().pack()


def test_joining_entries(make_in_memory):
    td = make_in_memory()
    expected = torch.stack([td.get("id"), td.get(("inner", "y"))], -1)
    assert td.stack_tensors("id", ("inner", "y"), out_key="extra", dim=-1, keep_entries=True) is td
    assert torch.equal(td.get("extra"), expected)
    td.cat_tensors("extra", "x", out_key="x", dim=-1)
    assert torch.equal(td.get("x")[..., :2], expected)
    assert ("id" in td.keys(), "extra" in td.keys()) == (True, False)  # noqa: SIM118


def test_a_rejected_join_changes_nothing():
    td = pair().set("c", torch.ones(2)).set("n", pair())
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        td.cat_tensors("a", "c", out_key="d")
    with pytest.raises(KeyError, match="which is removed"):
        td.cat_tensors("n", out_key=("n", "d"))
    assert set(td.keys()) == {"a", "b", "c", "n"}


def test_joining_all_leaves(make):
    td = make(batch().set("x", torch.ones(2, 3)))
    first, last, inner = td.get("id"), td.get("x"), td.get(("inner", "y"))
    assert torch.equal(td.cat_from_tensordict(1), torch.cat([first, last, inner], 1))
    out = torch.empty(3, 2, 3)
    assert td.stack_from_tensordict(sorted=True, out=out) is out
    assert torch.equal(out, torch.stack([first, inner, last]))
    ordered = td.cat_from_tensordict(sorted=["x", "id", ("inner", "y")])
    assert torch.equal(ordered, torch.cat([last, first, inner]))
    with pytest.raises(RuntimeError, match="each of"):
        td.cat_from_tensordict(sorted=["x"])
