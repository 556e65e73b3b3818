import pytest
import torch

from tensordict import TensorDict
from tests.math.samples import (
    LABELS,
    agree,
    batch,
    jagged,
    leaves,
    pair,
    ragged,
    rows,
    unbatched,
    worded,
    words,
)

FIRST = torch.tensor([True, False])
MASKS = [torch.tensor([[True, False, True], [False, False, True]]), FIRST, FIRST[:, None], FIRST[0]]


def leading(mask, leaf):
    return mask.reshape((*mask.shape, *[1] * (leaf.ndim - mask.ndim)))


@pytest.mark.parametrize("mask", MASKS)
def test_where_takes_whole_rows(make, mask):
    td, other = make(), batch(start=10)
    numbers = torch.arange(6).view(2, 3)
    chosen = torch.where(leading(mask, numbers), numbers, numbers + 10)
    for partner in (other, make(other.clone())):
        result = td.where(mask, partner)
        agree(result, lambda x, y: torch.where(leading(mask, x), x, y), td, other)
        assert words(result) == [[f"r{n}" for n in row] for row in chosen.tolist()]


@pytest.mark.parametrize("mask", MASKS)
def test_filling(make, mask):
    td = make()
    before = leaves(td)
    for result in (td.masked_fill(mask, 7), td.where(~mask, 7), td.masked_fill_(mask, 7)):
        agree(result, lambda x: x.masked_fill(leading(mask, x), 7), before)
        assert words(result) == LABELS


def test_a_tensor_broadcasts_with_each_leaf_from_the_right():
    for td in (pair(), pair().to_lazystack()):
        result = td.where(FIRST, torch.tensor([7.0, 8.0]))
        assert (result["a"].tolist(), result["b"].tolist()) == ([1, 8], [[1, 2], [7, 8]])


def test_pad_fills_in_for_missing_tensors():
    full = pair().update({"n": {"flag": torch.tensor([True, True])}})
    less = pair().select("a")
    with pytest.raises(KeyError, match=r"'b'.*pad="):
        full.where(FIRST, less)
    assert full.where(FIRST, less, pad=0)["n", "flag"].tolist() == [True, False]
    result = less.where(FIRST, full, pad=0)
    assert result["b"].tolist() == [[0, 0], [3, 4]]
    assert result["n", "flag"].dtype is torch.bool


def test_values_follow_their_rows():
    single, bare = worded("u", "w").set("s", "k"), worded("u", "w").exclude("s")
    assert single.where(FIRST, single.clone())["s"] == single.where(FIRST, bare)["s"] == "k"
    assert single.where(FIRST, single.clone().set("s", "z"))["s"] == ["k", "z"]
    assert worded("u", "w").where(FIRST, bare)["s"] == ["u", "w"]
    assert bare.where(FIRST, worded("u", "w"))["s"] == ["u", "w"]
    with pytest.raises(KeyError, match="cannot be paired"):
        single.where(FIRST, bare.set("s", torch.ones(2)))


def test_where_into_out():
    td = pair()
    assert td.where(FIRST, 0, out=td) is td
    assert td["a"].tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="update_batch_size"):
        td.where(FIRST, 0, out=TensorDict(batch_size=[3]))
    out = td.where(FIRST, 0, out=TensorDict(batch_size=[3]), update_batch_size=True)
    assert out.batch_size == (2,)
    assert td.lock_().where(FIRST, 0).is_locked


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.tensor([1, 0]), RuntimeError, "boolean"),
        (torch.ones(3, dtype=torch.bool), RuntimeError, r"\[3\].*\[2\]"),
        (torch.ones(2, 2, dtype=torch.bool), RuntimeError, "'a'.*more dimensions"),
        (pair() > 0, TypeError, "one boolean tensor"),
    ],
)
def test_bad_masks(mask, error, message):
    td = pair()
    for method in (td.where, td.masked_fill, td.masked_fill_):
        with pytest.raises(error, match=message):
            method(mask, 0)
    assert (td == pair()).all()


def test_special_leaves():
    assert rows(ragged().where([True, False], -ragged()), "a") == [[1], [-2, -3]]
    assert rows(ragged().masked_fill_(FIRST, 0), "a") == [[0], [2, 3]]
    assert rows(jagged().where(FIRST, 0), "j") == [[1], [0, 0]]
    assert rows(jagged().masked_fill_(FIRST, 0), "j") == [[0], [2, 3]]
    td = unbatched()
    padded = td.exclude("u").where(FIRST, td, pad=0)
    for result in (td.where(FIRST, td * 2), padded, td.masked_fill_(FIRST, 9)):
        assert result["u"].tolist() == [3, 0, 4]


@pytest.mark.parametrize("width", [2, 3])
def test_where_with_a_container_that_counts_other_dimensions_as_its_batch(width):
    def counts(value, batch_size):
        return TensorDict(n=torch.full((2, width), value), s=str(value), batch_size=batch_size)

    for own, other in [([2], [2, width]), ([2, width], [2]), ([], [2])]:
        result = counts(1, own).where(FIRST, counts(0, other).set("s", "1"))
        assert (list(result.batch_size), result["s"]) == (own, "1")
        assert result["n"].tolist() == [[1] * width, [0] * width]
    texts = counts(1, [2, width]).where(FIRST, counts(0, [2]).set("s", ["u", "w"]))["s"]
    assert texts == [["1"] * width, ["w"] * width]
