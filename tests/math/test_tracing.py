import pytest
import torch

from tensordict import assert_close
from tests.containers import KINDS
from tests.math.samples import LABELS, agree, batch, over_features, pair, words

MASK = torch.tensor([[True, False, True], [False, False, True]])


def compiled(fn):
    torch._dynamo.reset()
    return torch.compile(fn, fullgraph=True, backend="eager")


def arithmetic(x, y, t):
    z = (2 / x - y * t).exp().clamp(0, 5).lerp(y, 0.5).where(MASK, torch.zeros_like(x))
    z = z.add_(y, alpha=2).masked_fill_(~MASK, 1).detach()
    return z, (x > y).any(0), x.mean(0), x.max(1).values, torch.add(x, y).sum("feature")


@pytest.mark.parametrize("kind", ["dense", "tensorclass", "typed"])
def test_compiled_arithmetic(kind):
    arguments = KINDS[kind](batch()), KINDS[kind](batch()), torch.rand(3)
    results = compiled(arithmetic)(*arguments)
    for found, expected in zip(results, arithmetic(*arguments), strict=True):
        assert type(found) is type(expected)
        assert assert_close(found, expected)
    assert words(results[0]) == LABELS


def test_compiled_operators_with_a_tensor():
    def every(x, t):
        left = [x + t, x - t, x * t, x / t, x**t, x // t, x % t, x < t, x >= t, x == t, x != t]
        right = [t + x, t - x, t * x, t / x, t**x, t // x, t % x, t < x, t >= x, t == x, t != x]
        return [*left, *right, (x > 2) & (t > 2), (t > 2) | (x > 2), (x > 2) ^ (t > 2)]

    arguments = pair(), torch.tensor([3.0, 2.0])
    for found, expected in zip(compiled(every)(*arguments), every(*arguments), strict=True):
        assert assert_close(found, expected)


def test_compiled_augmented_assignment_is_in_place():
    def step(x, t):
        x += t
        x *= t
        x -= t
        x /= t
        x **= t
        return x + t

    found, expected, t = pair(), pair(), torch.tensor([3.0, 2.0])
    assert assert_close(compiled(step)(found, t), step(expected, t))
    assert assert_close(found, expected)


def test_compiled_packing():
    def doubled(x):
        flat, layout = x.pack()
        return layout.unpack(flat * 2)

    assert assert_close(compiled(doubled)(pair()), pair() * 2)


def test_vmap(make_in_memory):
    def step(x, y, t):
        return (x * y + t).exp().where(t > 0.5, y).add_(y)

    x, y, t = make_in_memory(), batch(), torch.rand(2, 3)
    result = torch.vmap(step)(x, y, t)
    agree(result, torch.clone, step(x, y, t))
    assert words(result) == LABELS
    agree(torch.vmap(lambda row: row.sum(0))(x), lambda leaf: leaf.sum(1), x)
    agree(torch.vmap(torch.mul)(x, t), lambda leaf: leaf * over_features(t, leaf), x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda():
    td, other = batch(), batch(start=10)
    moved = td.cuda().lerp_(other.cuda(), 0.5).where(MASK.cuda(), other.cuda())
    expected = td.lerp_(other, 0.5).where(MASK, other)
    assert assert_close(moved.cpu(), expected)
    assert (moved == expected.cuda()).get("label").all()
