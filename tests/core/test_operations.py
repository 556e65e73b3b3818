"""What the contract suite leaves out: options, errors and the `with` forms."""

import random

import pytest
import torch

import tensordict
from tensordict import TensorClass, TensorDict, is_leaf_nontensor
from tensordict._api.collection import TensorCollection
from tensordict._core.index import normalize, normalize_general
from tests.containers import KINDS, check, ids, labels, sample
from tests.contract import OPERATIONS, ROWS, random_index

Z = torch.zeros


@pytest.fixture(params=KINDS)
def box(request):
    return KINDS[request.param](sample(ROWS))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.reshape(5),
        lambda t: t.reshape(-1, -1),
        lambda t: t.flatten(1, 0),
        lambda t: t.unsqueeze(3),
        lambda t: t.permute(0, 0),
        lambda t: t.movedim((0, 1), (0, 0)),
        lambda t: t.expand(4, 2),
        lambda t: t.expand(3),
        lambda t: t.repeat(2),
        lambda t: t.roll((1, 1), 0),
        lambda t: t.rot90(1, (0, 0)),
        lambda t: t.gather(1, torch.tensor([0])),
        lambda t: t.narrow(0, 3, 2),
        lambda t: t.split([1, 1]),
        lambda t: t.split(0),
        lambda t: t.chunk(0),
        lambda t: t[::-1],
        lambda t: t[..., ...],
        lambda t: t[[0, 1], [0, 1, 2]],
        lambda t: t[Z(2)],
        lambda t: torch.stack([t, t[:2]]),
        lambda t: torch.cat([t, t[:, :2]]),
        lambda t: tensordict.stack([]),
    ],
)
def test_bad_dimensions(box, call):
    with pytest.raises(IndexError):
        call(box)


def test_index_shortcuts_agree_with_the_general_path():
    def facts(index):
        return index.ndim, index.shape, index.dims, index.basic

    for index in (0, -4, slice(1, None, 2), slice(9, 2), torch.tensor([1, 1])):
        assert facts(normalize(index, (4, 3))) == facts(normalize_general(index, (4, 3)))


def test_key_shortcuts_agree_with_the_general_path():
    td, general = sample(ROWS), tensordict.TensorDictBase
    for key in ("x", "inner", ("inner", "y"), (("inner",), "y")):
        assert td[key] is general.__getitem__(td, key)
    other, new = td.copy(), Z(4, 3)
    general.__setitem__(other, "x", new)
    assert td.set("x", new)["x"] is other["x"]


def test_indices_of_four_dimensions_match_torch():
    rows = ids(2, 3, 2, 3)
    dense = sample(rows)
    for seed in range(150):
        index = random_index(random.Random(seed), rows.shape)
        for box in (dense, dense.to_lazystack(seed % 4)):
            check(box[index], rows[index])


def test_operations_that_change_nothing_return_the_container(box):
    same = [
        box[...],
        box[:],
        box[()],
        box.reshape(4, 3),
        box.squeeze(),
        box.permute(0, 1),
        box.atleast_2d(),
    ]
    assert all(result is box for result in same)
    assert box.atleast_3d().batch_size == (1, 4, 3) and box[0, 0].atleast_1d().batch_size == (1,)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.view(-1),
        lambda t: t.permute(1, 0),
        lambda t: t.unsqueeze(0),
        lambda t: t.flatten(),
    ],
)
def test_block_writes_back_in_the_original_shape(box, change):
    with change(box) as changed:
        changed.set("extra", change(ROWS) * 2)
    assert torch.equal(box.get("extra"), ROWS * 2)
    check(box, ROWS)


def test_block_on_a_locked_container_writes_in_place():
    td = sample(ROWS).transpose(0, 1).lock_()
    with td.reshape(-1) as flat:
        flat["id"].zero_()
    assert flat.is_locked and not td["id"].any()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("flatten", ()),
        ("unflatten", (0, (2, 2))),
        ("repeat", (2, 1)),
        ("roll", (1, 0)),
        ("repeat_interleave", (2, 0)),
    ],
)
def test_in_place_forms(name, arguments):
    td = sample(ROWS)
    inner = td["inner"]
    assert getattr(td, name)(*arguments, inplace=True) is td and td["inner"] is inner
    check(td, getattr(ROWS, name)(*arguments))


def test_masked_select_and_out(box):
    check(box.masked_select((ROWS > 6)[..., None]), ROWS[ROWS > 6])
    index, out = torch.tensor([[1, 0, 3]]), sample(ids(1, 3))
    assert box.gather(0, index, out=out) is out
    check(out, ROWS.gather(0, index))


def test_joining_into_out():
    out = sample(ids(2, 3, start=50))
    storage = out["x"]
    assert TensorDict.stack(sample(ids(2, 3)).unbind(0), out=out) is out and out["x"] is storage
    check(out, ids(2, 3))
    with pytest.raises(RuntimeError, match="out must have"):
        TensorDict.cat([out, out], out=out)


def test_joining_unlike_containers():
    class Other(TensorClass):
        id: torch.Tensor

    td = sample(ids(2))
    for join in (torch.stack, torch.cat):
        for other in (td.exclude("x"), td.rename_keys({"x": "z"})):
            with pytest.raises(KeyError, match="'x'"):
                join([td, other])
        with pytest.raises(RuntimeError, match=r"\('inner', 'y'\).*\[2\].*\[2, 5\]"):
            join([td, td.replace(inner={"y": Z(2, 5)})])
        with pytest.raises(TypeError):
            join([td, Z(2)])
        with pytest.raises(TypeError, match="Other"):
            join([KINDS["tensorclass"](td.copy()), Other(Z(2), batch_size=[2])])
    assert torch.stack([td.cpu(), td]).device is None is torch.cat([td.cpu(), td]).device


def test_view_as_dtype():
    td = TensorDict(a=torch.ones(2, 2), batch_size=[2, 2])
    assert td.view(torch.int32).view(torch.float32)["a"].all()
    assert td.view(torch.uint8, batch_size=[2, 8]).batch_size == (2, 8)
    with pytest.raises(RuntimeError, match="mismatch"):
        td.view(torch.uint8)


def test_new_tensors(box):
    assert box.new_full([5], 3).get("x").tolist() == [[3, 3]] * 5
    assert box.new_ones(2, dtype=torch.half, device="meta").get(("inner", "y")).is_meta
    assert box.new_empty(1, 1).get("x").shape == (1, 1, 2)
    buffer = box.new_zeros(6, 3)
    buffer[1:5] = box
    check(buffer[1:5], ROWS)
    assert buffer[0, 0].get_non_tensor("label") is None


def test_new_tensor_and_lazy_options():
    td = TensorDict(a=Z(2, 3), b=Z(2).int(), batch_size=[2])
    made = td.new_tensor([1.0, 2.0, 3.0])
    assert made.batch_size == (3,) and made["b"].dtype is torch.int32
    assert td.new_tensor(made[:1])["a"].tolist() == [1]
    assert td.to_lazystack().new_zeros(3, empty_lazy=True).is_empty()
    holder = TensorDict(stack=sample(ROWS).to_lazystack(1), batch_size=[4])
    assert holder.new_zeros(2, 2)["stack", "x"].shape == (2, 2, 3, 2)


def test_empty(box):
    assert type(box.empty()) is type(box) and not box.empty().keys()
    assert set(box.empty(True).keys(True)) == {"inner", "label"}
    other = box.empty(True, batch_size=[2], device="meta", names=["t"])
    assert (other.get("inner").batch_size, other.get("inner").device.type, other.names) == (
        (2,),
        "meta",
        ["t"],
    )
    assert box.empty(batch_size=[7]).batch_size == (7,)


def test_contiguous():
    td = TensorDict(a=Z(3, 1).T)
    assert td.contiguous()["a"] is td["a"] and td.contiguous(canonical=True)["a"].stride() == (3, 1)
    td["a"] = Z(3, 2).T
    assert td.contiguous(inplace=True) is td and td.is_contiguous()


def test_apply_options(box):
    td = box.to_tensordict()
    assert td.apply(lambda t: t[0], batch_size=[3], is_leaf=is_leaf_nontensor)["label"] == labels(
        ROWS[0]
    )
    assert box.apply(abs, device="meta", names=["a", "b"]).get("inner").names == ["a", "b"]
    assert list(box.named_apply(lambda key, t: t if key == "x" else None).keys()) == ["x", "label"]
    assert box.exclude("label").apply(lambda t: None) is None
    assert "inner" in box.apply(lambda t: None, filter_empty=False)
    assert not box.apply(lambda t, u: t * u, td.select("id"), default=0).get("x").any()
    assert box.lock_().apply(abs, propagate_lock=True).is_locked
    seen = set()
    box.named_apply(lambda key, t: seen.add(key), nested_keys=True)
    assert seen == {"id", "x", ("inner", "y")}
    assert td.apply(torch.neg, out=td) is td and td["id"].max() == 0
    assert td.apply(lambda e: e[:1], call_on_nested=True, batch_size=[1, 3])[
        "inner"
    ].batch_size == (1, 3)


def test_apply_errors(box):
    with pytest.raises(KeyError, match="other container"):
        box.apply(torch.add, box.select("id"))
    with pytest.raises(RuntimeError, match="mismatch"):
        box.apply(torch.sum)


def test_apply_refuses_to_mislabel_rows():
    with pytest.raises(RuntimeError, match="'label'"):
        sample(ROWS).apply(lambda t: t[0], batch_size=[3])


def test_locks_follow_the_tree():
    child = TensorDict(a=Z(1))
    first, second = TensorDict(child=child, lock=True), TensorDict(child=child, lock=True)
    for held in (child, first):
        with pytest.raises(RuntimeError, match="locked graph"):
            held.unlock_()
    del second
    with first.unlock_():
        child["b"] = Z(1)
    assert child.is_locked and not first.clone()["child"].is_locked
    first.is_locked = False
    assert not child.is_locked


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors(layout):
    rows = [torch.ones(n, 2) for n in (1, 2, 3)]
    td = TensorDict(j=torch.nested.nested_tensor(rows, layout=layout), batch_size=[3])
    assert td.get_item_shape("j") == (3, -1, 2)
    assert [len(row["j"]) for row in torch.cat([td[1:], td.flip(0)[[0]], td.split(1)[0]])] == [
        2,
        3,
        3,
        1,
    ]
    td[1] = TensorDict(j=Z(2, 2))
    assert not td[1]["j"].any()
    for bad in (lambda: td.unsqueeze(0), lambda: td.set_at_("j", Z(5, 2), 0)):
        with pytest.raises(RuntimeError):
            bad()


PUBLIC = [name for name in dir(TensorCollection) if not name.startswith("_")]


@pytest.mark.parametrize("name", OPERATIONS)
def test_library_calls_no_public_member(name):
    """A class whose fields hide every public name works as a child and through the base class."""
    fields = {"__annotations__": dict.fromkeys([*PUBLIC, "id"], "torch.Tensor")}
    hiding = type("Hiding", (TensorClass,), fields, shadow=True)
    parent = TensorDict(
        child=hiding._ingest_(TensorDict(id=ROWS, batch_size=[4, 3])), batch_size=[4, 3]
    )
    result = OPERATIONS[name](parent)
    assert type(result["child"]) is hiding and repr(result)
    assert torch.equal(TensorCollection.clone(result["child"]).id, OPERATIONS[name](ROWS))


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.flatten(),
        lambda t: t.unflatten(0, [2]),
        lambda t: t.exclude(),
        lambda t: t.unflatten_keys(),
    ],
)
def test_an_operation_with_nothing_to_do_gives_new_containers(operation):
    td = TensorDict(inner={"x": torch.ones(2)}, batch_size=[2])
    result = operation(td)
    result["inner", "y"] = result["z"] = torch.ones(2)
    assert list(td.keys(True, True)) == [("inner", "x")]


def test_apply_on_threads_keeps_the_order_and_the_grad_mode():
    td = TensorDict({str(n): {"x": torch.full((2,), n + 0.0).requires_grad_()} for n in range(9)})
    with torch.no_grad():
        result = td.named_apply(lambda key, x: x + 1, num_threads=3, lock=True)
    assert [leaf[0].item() for leaf in result.values(True, True)] == list(range(1, 10))
    assert result.is_locked and not result.requires_grad


def test_apply_in_place_may_turn_on_requires_grad():
    td = TensorDict(x=torch.ones(2), batch_size=[2])
    assert td.apply_(lambda tensor: tensor.requires_grad_())["x"].requires_grad


def test_picking_tensors_for_another_batch_size_leaves_text_behind():
    td = TensorDict(x=torch.ones(2), s=["a", "b"], batch_size=[2])
    picked = td.apply(lambda x: x.repeat(2), batch_size=[4], filter_empty=True)
    assert list(picked.keys()) == ["x"]
