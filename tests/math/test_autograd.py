import pytest
import torch

from tensordict import TensorDict, UnbatchedTensor
from tests.math.samples import LABELS, Copying, agree, batch, pair, ragged, rows, unbatched, words


def test_detach_and_data_are_views(make_in_memory):
    td = make_in_memory().requires_grad_()
    assert td.requires_grad
    for view in (td.detach(), td.data):
        assert type(view) is type(td)
        assert not view.requires_grad
        assert words(view) == LABELS
    td.data.zero_()
    assert not td.any()
    assert not (td * 2).detach_().requires_grad
    assert not td.requires_grad_(False).requires_grad


def test_backward_and_grad(make_in_memory):
    td, weights = make_in_memory().requires_grad_(), batch()
    assert td.grad is None
    (td * td).sum().backward()
    assert type(td.grad) is type(td)
    agree(td.grad, lambda x: 2 * x, td)
    assert not td.zero_grad(set_to_none=False).grad.any()
    (td * 3).backward(weights)
    agree(td.grad, lambda x: 3 * x, weights)
    assert td.zero_grad().zero_grad().grad is None


def test_backward_options():
    td = pair().requires_grad_().set("count", torch.tensor([1, 2]))
    loss = (td**3).sum()
    loss.backward(retain_graph=True, inputs=td.select("a", "count"))
    assert list(td.lock_().grad.keys()) == ["a"]
    assert td.grad.is_locked
    with pytest.warns(UserWarning, match="create_graph"):
        loss.backward(create_graph=True, inputs=[td["b"]])
    assert td.grad["b"].requires_grad


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (None, RuntimeError, "'a' has shape"),
        (pair().select("a"), KeyError, "'b'"),
        (pair().set("a", {"c": torch.ones(2)}), KeyError, "cannot be paired"),
        (torch.ones(2), TypeError, "must be a container"),
    ],
)
def test_bad_gradients(gradient, error, message):
    with pytest.raises(error, match=message):
        (pair().requires_grad_() * 2).backward(gradient)


def test_nothing_to_differentiate():
    with pytest.raises(RuntimeError, match="No tensor"):
        pair().backward()


def test_flags_change_everywhere_or_nowhere():
    td = pair().set("count", torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match=r"'count'.*floating point"):
        td.requires_grad_()
    assert not td.requires_grad
    td = pair().requires_grad_()
    td["b"] = td["b"][:, :1]
    with pytest.raises(RuntimeError, match=r"'b'.*detach"):
        td.requires_grad_(False)
    with pytest.raises(RuntimeError, match="'b' is a view"):
        td.detach_()
    assert td["a"].requires_grad


def test_assigning_grad(make_in_memory):
    td, first, second = make_in_memory().requires_grad_(), batch(), batch()
    td.grad = first
    agree(td.grad, torch.clone, first)
    td.grad = second
    with pytest.raises(KeyError, match="'y'"):
        td.grad = batch().exclude("inner")
    with pytest.raises(RuntimeError, match="'x' must be"):
        td.grad = batch().set("x", torch.ones(2, 3))
    agree(td.grad, torch.clone, second)
    td.grad = None
    assert td.grad is None


def test_assigning_data(make):
    td, new = make(), batch()
    td.data = new
    agree(td, torch.clone, new)
    td.data = new.select("id").clone().zero_()
    assert (td.get("id").any(), td.get("x").all()) == (False, True)
    with pytest.raises(KeyError, match="other"):
        td.data = TensorDict(other=torch.ones(2, 3), batch_size=[2, 3])
    with pytest.raises(RuntimeError, match="batch size"):
        td.data = new[0]
    with pytest.raises(KeyError):
        td.data = TensorDict(inner=torch.ones(2, 3), batch_size=[2, 3])


def test_assigning_data_keeps_the_tensor_objects():
    td, new = pair().requires_grad_(), pair() * 2
    leaf = td["a"]
    with pytest.raises(RuntimeError, match="'b'"):
        td.data = new.clone().set("b", torch.ones(2, dtype=torch.int64))
    assert leaf.tolist() == [1, 2]
    td.data = new
    assert td["a"] is leaf
    assert (leaf.requires_grad, leaf.data_ptr()) == (True, new["a"].data_ptr())


def test_storage_takes_no_part():
    td = Copying(batch())
    assert (td.requires_grad, td.grad, td.requires_grad_(False).detach_()._shape_) == (
        False,
        None,
        (2, 3),
    )
    with pytest.raises(RuntimeError, match="clone"):
        td.requires_grad_()
    with pytest.raises(RuntimeError, match="in storage"):
        td.grad = batch()
    with pytest.raises(RuntimeError, match="stays"):
        td.data = batch().double()


def test_ragged_stacks():
    td = ragged().requires_grad_()
    (td * td).backward(torch.ones_like(td))
    assert rows(td.grad, "a") == [[2], [4, 6]]


def test_torch_autograd_grad(make_in_memory):
    td, weights = make_in_memory().requires_grad_(), batch()
    result = torch.autograd.grad(td * 2, td, weights)
    assert type(result) is type(td)
    agree(result, lambda x: 2 * x, weights)
    agree(torch.autograd.grad((td * td).sum(reduce=True), td), lambda x: 2 * x, td)
    assert td.grad is None


def test_torch_autograd_grad_of_several_inputs():
    td, scale = pair().requires_grad_(), torch.tensor(3.0, requires_grad=True)
    loss = (td.select("a") * scale).sum()
    by_td, by_scale = torch.autograd.grad(loss, [td, scale], allow_unused=True)
    assert (list(by_td.keys()), by_td["a"].tolist(), by_scale) == (["a"], [3, 3], 3)


def test_an_unbatched_entry_gets_a_gradient_of_its_kind():
    td = unbatched().requires_grad_()
    found = torch.autograd.grad(td * 2, td, unbatched())
    (td * 2).backward(unbatched())
    for gradient in (found, td.grad):
        assert (type(gradient["a"]), type(gradient["u"])) == (torch.Tensor, UnbatchedTensor)
        assert (gradient["u"].tolist(), gradient["u"].batch_size) == ([6, 0, 8], (2,))


@pytest.mark.filterwarnings("error")
def test_backward_passes_over_an_unbatched_entry_that_was_not_reduced():
    table = torch.ones(3, requires_grad=True)
    td = TensorDict(a=torch.ones(2, requires_grad=True), u=UnbatchedTensor(table), batch_size=[2])
    td.sum().backward()
    with pytest.warns(UserWarning, match="Nothing is differentiated from key 'u'"):
        (td * 2).sum().backward()
    assert (td["a"].grad.tolist(), table.grad) == ([3, 3], None)
