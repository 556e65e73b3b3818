import pytest
import torch
from torch.nn import functional

from tensordict import TensorDict, TensorDictParams, set_lazy_legacy
from tensordict._containers import torch_functions
from tests.containers import check, ids, sample
from tests.math.samples import LABELS, agree, batch, pair, words

MASK = torch.tensor([[True, False, True], [False, False, True]])
ROWS = {
    "atleast_2d": lambda x: torch.atleast_2d(x, x)[1],
    "atleast_1d": torch.atleast_1d,
    "broadcast_to": lambda x: torch.broadcast_to(x, (4, 2, 3)),
    "cat": lambda x: torch.concat([x, x], dim=1),
    "chunk": lambda x: torch.chunk(x, 2, 1)[0],
    "clone": lambda x: torch.clone(x, memory_format=torch.contiguous_format),
    "detach": lambda x: torch.detach(torch.clone(x)),
    "flatten": torch.flatten,
    "flip": lambda x: torch.flip(x, [1]),
    "fliplr": lambda x: torch.fliplr(torch.flipud(x)),
    "gather": lambda x: torch.gather(x, 1, torch.tensor([[2], [0]])),
    "masked_select": lambda x: torch.masked_select(x, MASK),
    "movedim": lambda x: torch.movedim(torch.moveaxis(x, 0, 1), 0, 0),
    "narrow": lambda x: torch.narrow(x, 1, 1, 2),
    "permute": lambda x: torch.permute(input=x, dims=(1, 0)),
    "repeat_interleave": lambda x: torch.repeat_interleave(x, 2, dim=0),
    "reshape": lambda x: torch.reshape(x, shape=(3, 2)),
    "roll": lambda x: torch.roll(x, 1, 1),
    "rot90": torch.rot90,
    "split": lambda x: torch.split(x, [1, 2], dim=1)[1],
    "squeeze": lambda x: torch.squeeze(torch.unsqueeze(x, 0)),
    "stack": lambda x: torch.stack([x, x], 1),
    "swapaxes": lambda x: torch.swapaxes(torch.swapdims(x, 0, 1), 1, 0),
    "tensor_split": lambda x: torch.tensor_split(x, indices=[1], dim=1)[1],
    "tile": lambda x: torch.tile(x, (2, 1)),
    "transpose": lambda x: torch.transpose(x, 0, 1),
    "unbind": lambda x: torch.unbind(x)[1],
    "unflatten": lambda x: torch.unflatten(x, 1, sizes=(3, 1)),
}


@pytest.mark.parametrize("name", ROWS)
def test_functions_of_rows(make_in_memory, name):
    check(ROWS[name](make_in_memory(sample(ids(2, 3)))), ROWS[name](ids(2, 3)))


@pytest.mark.parametrize("name", torch_functions._POINTWISE.split())
def test_every_pointwise_function(name):
    func = getattr(torch, name)
    operands = [batch(), batch(), batch()]
    if name.startswith("bitwise"):
        operands = [(td * 100).to(torch.int64) for td in operands]
    # As many operands as the function takes.
    for count in (1, 2, 3):
        try:
            func(*[td["x"] for td in operands[:count]])
            break
        except (TypeError, RuntimeError):
            continue
    agree(func(*operands[:count]), func, *operands[:count])


def test_arguments_of_pointwise_functions(make):
    td, two = make(), torch.tensor(2.0)
    agree(torch.sub(two, td, alpha=3), lambda x: 2 - 3 * x, td)
    agree(torch.pow(2, td), lambda x: 2**x, td)
    agree(torch.div(input=td, other=0.1, rounding_mode="trunc"), lambda x: (x / 0.1).trunc(), td)
    agree(torch.clamp(td, max=td * 0.5), lambda x: x * 0.5, td)
    agree(torch.max(td, two), lambda x: torch.full_like(x, 2), td)
    assert torch.eq(td, td).get("label").all()
    assert torch.ne(two, td).all()
    out = batch()
    assert torch.exp(td, out=out) is out
    agree(out, torch.exp, td)


def test_like_functions(make):
    td = make()
    agree(torch.zeros_like(td), torch.zeros_like, td)
    agree(torch.full_like(td, 2, dtype=torch.int32), lambda x: torch.full(x.shape, 2).int(), td)
    assert torch.ones_like(td, requires_grad=True).requires_grad
    assert torch.empty_like(td, device="meta").device.type == "meta"
    for noise in (torch.rand_like(td), torch.randn_like(td), torch.randint_like(td, 2, 9)):
        assert (noise != td).get("x").all()
        assert words(noise) == LABELS


def test_reductions(make):
    td = make()
    agree(torch.sum(td), torch.sum, td)
    agree(torch.mean(td, axis=0, keepdim=True), lambda x: x.mean(0, True), td)
    agree(torch.var(td, 0, False), lambda x: x.var(0, False), td)
    agree(torch.std(td, False), lambda x: x.std(False), td)
    agree(torch.std(td, dim=1, correction=2), lambda x: x.std(1, correction=2), td)
    agree(torch.min(td, 0).indices, lambda x: x.argmin(0), td)


def test_where():
    td, mask = pair(), torch.tensor([True, False])
    assert torch.where(mask, td, -td)["a"].tolist() == [1, -2]
    assert torch.where(mask, 0, td)["a"].tolist() == [0, 2]
    assert torch.where(td > 2, td, 0)["b"].tolist() == [[0, 0], [3, 4]]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"])
def test_losses(name, reduction):
    options = {"smooth_l1_loss": {"beta": 0.1}, "huber_loss": {"delta": 0.1}}.get(name, {})
    td, target = batch(), batch()

    def loss(x, y):
        return getattr(functional, name)(x, y, reduction=reduction, **options)

    agree(loss(td, target), loss, td, target)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda td: functional.mse_loss(td, td, reduce=False), TypeError),
        (lambda td: functional.mse_loss(td, td, weight=td), TypeError),
        (lambda td: functional.mse_loss(td, td, reduction="max"), ValueError),
        (lambda td: torch.gather(td, 0, torch.tensor([0]), sparse_grad=True), NotImplementedError),
        (lambda td: torch.matmul(td, td), TypeError),
    ],
)
def test_what_is_not_supported_raises(call, error):
    with pytest.raises(error):
        call(pair())


def test_stack_options():
    out = TensorDict(batch_size=[2, 2])
    assert torch.stack([pair(), pair()], out=out)["a"].shape == out["a"].shape == (2, 2)
    with set_lazy_legacy(True):
        assert torch.stack([pair(), pair()]).stack_dim == 0


def test_clone_is_that_of_the_class():
    assert type(torch.clone(TensorDictParams(pair()))) is TensorDictParams
