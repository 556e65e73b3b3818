import operator

import pytest
import torch

from tensordict import TensorDict, lazy_stack
from tensordict._math import lockstep
from tests.math.samples import (
    LABELS,
    Copying,
    agree,
    batch,
    jagged,
    leaves,
    pair,
    ragged,
    rows,
    unbatched,
    words,
)
from tests.math.test_pointwise import BINARY, UNARY


def check(make, name, *args, **kwargs):
    td = make()
    expected = getattr(td, name)(*args, **kwargs)
    assert getattr(td, name + "_")(*args, **kwargs) is td
    agree(td, torch.clone, expected)
    assert words(td) == LABELS


def test_unary(make):
    for name in UNARY:
        check(make, name)


@pytest.mark.parametrize("name", BINARY)
def test_binary(make, name):
    for other in (batch(), make(), batch()[0], torch.rand(3), 0.5):
        check(make, name, other)


def test_further_arguments(make):
    check(make, "add", batch(), alpha=2)
    check(make, "sub", 1, alpha=2)
    check(make, "lerp", batch(), 0.25)
    check(make, "lerp", 2, batch())
    check(make, "addcmul", batch(), batch(), value=2)
    check(make, "addcdiv", batch(), 3, value=2)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow"])
def test_operators(make, name):
    td = make()
    before = leaves(td)
    assert getattr(operator, "i" + name)(td, 2) is td
    agree(td, lambda x: getattr(operator, name)(x, 2), before)


def test_the_shortcut_agrees_with_the_general_way(monkeypatch):
    quick, other = batch().set("wide", torch.ones(2, 3).double()), batch()
    other["wide"] = quick["wide"] * 3
    slow = quick.clone()
    assert lockstep.modified(quick, torch.Tensor.lerp_, [other, 0.5])
    monkeypatch.setattr(lockstep, "modified", lambda *args: False)
    assert (slow.lerp_(other, 0.5) == quick).all()


def test_storage_and_lock_are_kept():
    td = pair().lock_()
    storage = td["a"]
    td += pair().set("extra", torch.ones(2))
    assert storage.tolist() == [2, 4]


def test_a_backend_gets_one_commit():
    td = Copying(batch())
    td.add_(batch())
    assert (td.commits, td["inner"].commits) == (1, 0)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.int64), "can't be cast"),
        (lambda: torch.ones(2, requires_grad=True), "requires grad"),
        (lambda: torch.ones(4, requires_grad=True)[:2], "requires grad"),
        (lambda: torch.ones(1).expand(2), "single memory location"),
        (inference_tensor, "inference"),
    ],
)
def test_a_rejected_leaf_changes_nothing(last, message):
    td = pair().set(("n", "last"), last())
    with pytest.raises(RuntimeError, match=rf"\('n', 'last'\).*{message}"):
        td.mul_(0.5)
    assert td["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda other: other.exclude("inner"), KeyError),
        (lambda other: other.set("inner", torch.ones(2, 3)), KeyError),
        (lambda other: other.set(("inner", "y"), "word"), KeyError),
        (lambda other: other.set(("inner", "y"), torch.ones(2, 3, 4)), RuntimeError),
        (lambda other: other.set(("inner", "y"), torch.ones(2, 3) * 1j), RuntimeError),
        (lambda other: other.expand(4, 2, 3), RuntimeError),
    ],
)
def test_a_rejected_operand_changes_nothing(make, spoil, error):
    td = make()
    before = leaves(td)
    with pytest.raises(error):
        td.add_(spoil(batch()))
    agree(td, torch.clone, before)


def test_operands_may_share_storage_with_the_leaves():
    td = pair()
    td /= td["a"]
    assert td["b"].tolist() == [[1, 2], [1.5, 2]]
    td = pair()
    td -= td[0]
    assert td["b"].tolist() == [[0, 0], [2, 2]]
    td = TensorDict(a=torch.tensor(1.0), b=torch.tensor(10.0))
    td += TensorDict(a=td["b"], b=td["a"])
    assert (td["a"], td["b"]) == (11, 11)
    td = TensorDict(done=torch.tensor([True, False]), a=torch.ones(2), batch_size=[2])
    assert td.masked_fill_(td["done"], 0)["a"].tolist() == [0, 1]


def test_mapped_and_sparse_operands(tmp_path):
    td = pair().memmap(tmp_path / "pair")
    td -= td[0]
    assert td["b"].tolist() == [[0, 0], [2, 2]]
    assert pair().add_(pair().apply(torch.Tensor.to_sparse))["a"].tolist() == [2, 4]


def test_gradients_flow_through():
    source = pair().requires_grad_()
    td = pair().add_(source).mul_(3)
    td.sum(reduce=True).backward()
    assert (source.grad == 3).all()
    with torch.no_grad():
        assert source.sub_(1)["a"].tolist() == [0, 1]


def test_zero_and_fill(make):
    td = make()
    assert td.fill_("inner", 3).fill_("id", torch.tensor(2)).fill_("label", 1) is td
    assert (td.get(("inner", "y")) == 3).all()
    assert (td.get("id") == 2).all()
    assert (td.get("x") < 1).all()
    with pytest.raises(KeyError, match="Did you mean 'inner'"):
        td.fill_("iner", 0)
    assert not td.zero_().any()
    assert words(td) == LABELS


def test_a_value_that_does_not_fit_changes_nothing():
    td = TensorDict(n={"a": torch.zeros(2), "b": torch.zeros(2, dtype=torch.int8)})
    with pytest.raises(RuntimeError, match=r"'b'.*overflow"):
        td.fill_("n", 1000)
    assert not td.any()


def test_special_leaves():
    assert rows(ragged().add_(ragged()).mul_(torch.tensor([1, 10])), "a") == [[2], [40, 60]]
    assert rows(ragged().fill_("a", 7), "a") == [[7], [7, 7]]
    assert rows(jagged().add_(jagged()).mul_(2).mul_(torch.tensor([1, 0])), "j") == [[4], [0, 0]]
    assert rows(jagged().zero_(), "j") == [[0], [0, 0]]
    assert unbatched().add_(1)["u"].tolist() == [4, 1, 5]
    assert not pair().expand(3, 2).zero_().any()
    assert pair().expand(3, 2).clone().transpose(0, 1).neg_()["a"][1].tolist() == [-2] * 3
    assert TensorDict(e={}, s="word").add_(TensorDict())["s"] == "word"
    assert lazy_stack([TensorDict(), TensorDict()]).add_(1).batch_size == (2,)


@pytest.mark.parametrize(("own", "other"), [([], [2]), ([2], [2, 3]), ([2, 3], [2])])
def test_an_operand_that_counts_other_dimensions_as_its_batch(own, other):
    td = TensorDict(a=torch.zeros(2, 3), batch_size=own)
    end = TensorDict(a=torch.arange(6.0).view(2, 3), batch_size=other)
    assert torch.equal(td.lerp_(end, 0.5).add_(end)["a"], end["a"] * 1.5)
    assert list(td.batch_size) == own


@pytest.mark.parametrize(
    "write", [lambda td: td.add_(1), lambda td: td.mul_(torch.ones(2)), lambda td: td.zero_()]
)
def test_a_write_to_files_that_were_replaced_is_refused(tmp_path, write):
    td = TensorDict(a=torch.ones(2), stored=pair().memmap(tmp_path), batch_size=[2])
    (pair() * 2).save(tmp_path)
    with pytest.raises(RuntimeError, match=tmp_path.name):
        write(td)
    assert td["a"].tolist() == [1, 1]
