import operator

import numpy as np
import pytest
import torch

from tensordict import NonTensorData, TensorClass, TensorDict, UnbatchedTensor, lazy_stack
from tensordict._math import lockstep, pairwise
from tests.math.samples import (
    LABELS,
    agree,
    batch,
    jagged,
    leaves,
    over_features,
    pair,
    ragged,
    rows,
    unbatched,
    words,
)

UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p
log2 neg reciprocal round sigmoid sign sin sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
TESTS = ["isfinite", "isnan", "isneginf", "isposinf", "isreal"]
BINARY = ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "floordiv", "mod", "lt", "le", "gt", "ge"]


def test_unary_functions(make):
    td = make()
    for name in UNARY + TESTS:
        result = getattr(td, name)()
        agree(result, getattr(torch, name), td)
        assert words(result) == LABELS
    for op in (abs, operator.neg, operator.pos):
        agree(op(td), op, td)


def test_results_keep_the_class_and_the_names(make_in_memory):
    td = batch()
    td.names = ["p", "q"]
    td = make_in_memory(td)
    for result in (td.exp(), td + td, td * 2, td * torch.ones(3), td == td, td.lerp(td, 0.5)):
        assert type(result) is type(td)
        assert (result.batch_size, result.names) == (td.batch_size, td.names)


@pytest.mark.parametrize("name", [*BINARY, "rsub", "logical_and"])
def test_binary_methods(make, name):
    td, other, model = make(), batch(), getattr(torch, name)
    method, tensor = getattr(td, name), torch.rand(2, 3)
    agree(method(other), model, td, other)
    agree(method(make(other)), model, td, other)
    agree(method(tensor), lambda x: model(x, over_features(tensor, x)), td)
    agree(method(0.5), lambda x: model(x, torch.tensor(0.5)), td)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_operators_in_both_orders(make, name):
    td, op, tensor = make(), getattr(operator, name), torch.rand(3) + 1
    agree(op(td, td), op, td, td)
    agree(op(td, tensor), lambda x: op(x, over_features(tensor, x)), td)
    agree(op(tensor, td), lambda x: op(over_features(tensor, x), x), td)
    for number in (2.0, np.float32(2), np.int64(2), torch.tensor(2.0)):
        agree(op(td, number), lambda x: op(x, 2.0), td)
        agree(op(number, td), lambda x: op(2.0, x), td)


@pytest.mark.parametrize("op", [operator.and_, operator.or_, operator.xor])
def test_bitwise_operators(op):
    flags, mask = torch.tensor([True, False]), torch.tensor([True, True])
    td = TensorDict(a=flags, s="word", batch_size=[2])
    for result in (op(td, mask), op(mask, td), op(True, td), op(td, td | True)):
        assert torch.equal(result["a"], op(flags, mask))
        assert result["s"] == "word"
    assert torch.equal((~td)["a"], ~flags)
    assert torch.equal(td.bitwise_and(td)["a"], flags)


def test_three_operands(make):
    td, other, tensor = make(), batch(), torch.rand(2, 3)
    agree(td.lerp(other, 0.3), lambda x, y: x.lerp(y, 0.3), td, other)
    agree(td.lerp(2, tensor), lambda x: x + over_features(tensor, x) * (2 - x), td)
    agree(td.addcmul(other, 2, value=3), lambda x, y: x + 6 * y, td, other)
    agree(td.addcdiv(other, td, 3), lambda x, y: x + 3 * y / x, td, other)
    agree(td.clamp(0.3, 0.6), lambda x: x.clamp(0.3, 0.6), td)
    agree(td.clamp(other, 0.6), lambda x, y: x.clamp_min(y).clamp_max(0.6), td, other)
    agree(td.clamp(min=0.5), lambda x: x.clamp_min(0.5), td)
    agree(td.clamp(max=other), torch.minimum, td, other)
    agree(td.add(other, alpha=2), lambda x, y: x + 2 * y, td, other)
    agree(td.rsub(other, alpha=2), lambda x, y: y - 2 * x, td, other)
    agree(td.mod(0.2), lambda x: x % 0.2, td)


def test_clamp_into_out():
    out = pair()
    storage = out["b"]
    assert pair().clamp(2, 3, out=out) is out
    assert storage.tolist() == [[2, 2], [3, 3]]
    with pytest.raises(KeyError, match="b"):
        pair().clamp(0, 1, out=out.select("a"))
    with pytest.raises(RuntimeError, match=r"'a'.*float32.*float64"):
        pair().clamp(0, 1, out=out.double())
    with pytest.raises(TypeError, match="min, max or both"):
        pair().clamp()


def test_batch_sizes_broadcast(make):
    td = make()
    wide = td + torch.ones(4, 1, 1)
    agree(wide, lambda x: (x + 1).expand(4, *x.shape), td)
    assert words(wide) == [LABELS] * 4
    agree(td - td[0], lambda x: x - x[0], td)
    agree(td[:1] - td, lambda x: x[:1] - x, td)
    with pytest.raises(RuntimeError, match=r"shape \[2\] with batch size \[2, 3\]"):
        td + torch.ones(2)


def test_a_container_without_batch_size_broadcasts_from_the_right(make):
    td = make()
    mean = batch().mean((0, 1))
    agree(td - mean, operator.sub, td, mean)
    agree(mean - td, operator.sub, mean, td)
    same = leaves(td)
    agree(td - same, torch.zeros_like, td)
    with pytest.raises(RuntimeError, match="'id'"):
        td - {**same, "id": torch.ones(5, 3)}
    with pytest.raises(RuntimeError, match="'id'"):
        td - {**same, "id": torch.ones(4, 2, 3)}


def test_rows_never_meet_features():
    scale = TensorDict(a=torch.ones(2, 1), b=torch.tensor([10.0, 100.0]), batch_size=[2])
    for result in (pair() * scale, scale * pair()):
        assert result["a"].tolist() == [[1], [2]]
        assert result["b"].tolist() == [[10, 20], [300, 400]]


def test_numpy_arrays_act_as_tensors():
    assert (np.array([1, 2]) * pair())["b"].tolist() == [[1, 2], [6, 8]]


@pytest.mark.parametrize("other", ["a", None, [1, 2], np.array(["a"])])
def test_other_operands_are_refused(other):
    with pytest.raises(TypeError):
        pair() - other
    with pytest.raises(TypeError, match="container, a dict, a tensor or a number"):
        pair().add(other)


def test_missing_keys(make):
    td = make()
    less, five = batch().exclude("inner", "x"), torch.tensor(5.0)
    for first, second in ((td, less), (less, td)):
        with pytest.raises(KeyError, match="'x'"):
            first + second
        filled = first.add(second, default=five)
        torch.testing.assert_close(filled.get(("inner", "y")), td.get(("inner", "y")) + 5)
        torch.testing.assert_close(filled.get("x"), td.get("x") + 5)
        assert set(first.add(second, default="intersection").keys()) == {"id", "label"}
    with pytest.raises(TypeError, match="intersection"):
        td.add(less, default="union")


def test_entries_without_tensors_need_no_partner():
    full = pair().update({"s": "word", "empty": {}})
    assert set((full + pair()).keys()) == {"a", "b", "s", "empty"}
    assert set((pair() + full).keys()) == {"a", "b"}
    assert (NonTensorData("word") + torch.tensor(1)).data == "word"


@pytest.mark.parametrize("entry", [{"c": torch.ones(2)}, "word"])
def test_unlike_kinds_of_entry(entry):
    other = pair().set("a", entry)
    for first, second in ((pair(), other), (other, pair())):
        with pytest.raises(KeyError, match="'a' cannot be paired"):
            first + second


def test_errors_of_torch_name_the_key():
    td = TensorDict(n={"flag": torch.tensor([True])})
    for call in (td.neg, lambda: td - td, lambda: td - 1):
        with pytest.raises(RuntimeError, match=r"At key \('n', 'flag'\)"):
            call()


def test_a_locked_container_gives_a_locked_result():
    td = pair().lock_()
    assert all(r.is_locked for r in (td.abs(), td + 1, td + td, td.lerp(td, 1), td.detach()))
    assert not any(r.is_locked for r in (td > 1, td == td, pair() + td, td.sum()))


def test_ragged_stacks():
    td = ragged()
    assert rows(td * td + 1, "a") == [[2], [5, 10]]
    assert rows(td * torch.tensor([10, 100]), "a") == [[10], [200, 300]]
    assert (-td)[1]["e"].tolist() == [-1]
    with pytest.raises(KeyError, match=r"Only some members.*'e'"):
        td.select("n").contiguous() + td.exclude("a")


def test_members_of_different_batch_sizes():
    td = lazy_stack([TensorDict(a=torch.ones(n), batch_size=[n]) for n in (1, 2)])
    assert rows(td + td * torch.tensor([[1], [2]]), "a") == [[2], [3, 3]]


def test_a_stack_along_a_dimension_that_only_a_child_has():
    child = lazy_stack([pair(), pair() * 2], 1)
    td = TensorDict(n=child, batch_size=[2])
    flat = TensorDict(n={"a": child["a"], "b": child["b"]}, batch_size=[2])
    assert ((td - flat) == 0).all()
    assert torch.equal((td * torch.tensor([1, 0]))["n", "a"], torch.tensor([[1.0, 2], [0, 0]]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    td = jagged(layout)
    assert rows(td + jagged(layout), "j") == rows(td + td, "j") == [[2], [4, 6]]
    assert rows(td * torch.tensor([10, 100]), "j") == [[10], [200, 300]]
    assert rows(td * 2, "j") == [[2], [4, 6]]


def test_unbatched_tensors():
    td = unbatched()
    for result in (td + td, 2 * td, torch.tensor(2.0) * td):
        assert isinstance(result["u"], UnbatchedTensor)
        assert (result["u"].tolist(), result["u"].batch_size) == ([6, 0, 8], (2,))
    assert type((td + td.clone().set("a", UnbatchedTensor(torch.ones(1))))["a"]) is torch.Tensor
    with pytest.raises(RuntimeError, match=r"'u'.*no rows"):
        td * torch.ones(2)


def test_the_shortcuts_agree_with_the_general_way(make, monkeypatch):
    td, other = make(), batch()
    quick = [td - other, td - 2, td.lerp(other, 0.5), td.where(other["id"] > 0.5, other)]
    monkeypatch.setattr(lockstep, "mapped", lambda *args, **kwargs: None)
    monkeypatch.setattr(pairwise.Pairing, "for_plain", lambda *args: None)
    slow = [
        td - other,
        td.sub(np.int64(2)),
        td.lerp(other, 0.5),
        td.where(other["id"] > 0.5, other),
    ]
    for first, second in zip(quick, slow, strict=True):
        assert type(first) is type(second)
        assert list(first.keys(True)) == list(second.keys(True))
        assert (first == second).all()


def test_fields_may_hide_the_methods():
    class Hiding(TensorClass, shadow=True):
        add: torch.Tensor
        sum: torch.Tensor
        where: torch.Tensor

    one = torch.ones(2)
    item = Hiding(add=one, sum=one, where=one, batch_size=[2])
    assert torch.sum(torch.where(one > 0, item + item, item)).add == 4


def test_a_subclass_survives_arithmetic():
    class Batch(TensorDict):
        pass

    td = Batch(a=torch.ones(2), inner=Batch(b=torch.ones(2), batch_size=[2]), batch_size=[2])
    results = [td + td, -td, td * 2, td * torch.ones(2), td.lerp(td, 0.5), td > td, td.sum(0)]
    assert {type(part) for result in results for part in (result, result["inner"])} == {Batch}


def test_only_the_leaves_that_need_a_gradient_get_one():
    td = TensorDict(a=torch.ones(2, requires_grad=True), b=torch.ones(2))
    assert [leaf.requires_grad for leaf in (td + td).exp().values()] == [True, False]


def test_clamp_into_a_container_of_the_same_kind(make):
    td, out = make(), make()
    assert td.clamp(0.3, 0.6, out=out) is out
    agree(out, lambda leaf: leaf.clamp(0.3, 0.6), td)
