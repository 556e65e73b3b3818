import pickle

import numpy as np
import pytest
import torch
from torch import Tensor

from tensordict import PerRow, TensorClass, TypedTensorDict, lazy_stack


@pytest.fixture(
    params=[TensorClass, TensorClass["strict"], TypedTensorDict, TypedTensorDict["strict"]]
)
def card(request):
    class Card(request.param):
        rank: Tensor
        label: PerRow[str]
        path: PerRow[list[int]] | None = None

    return Card


def hand(card, *ranks):
    return torch.stack([card(rank=torch.tensor(r), label=f"c{r}") for r in ranks])


def test_it_always_reads_as_a_column(card):
    cards = hand(card, 1, 2, 3, 4)
    assert cards.label.tolist() == cards.get("label").tolist() == ["c1", "c2", "c3", "c4"]
    assert cards[1].label.item() == cards.label[1].item() == "c2"
    assert cards[1].label.tolist() == ["c2"] and cards.path is None
    grid = cards.reshape(2, 2).label
    assert grid.shape == (2, 2) and grid.tolist() == [["c1", "c2"], ["c3", "c4"]]
    assert grid[:, 1] == ["c2", "c4"] and grid.flatten() == cards.label
    assert cards.label[cards.rank > 2] == PerRow(["c3", "c4"])
    assert lazy_stack(list(cards)).label == cards.label


@pytest.mark.parametrize(
    "value", [["a", "b"], ("a", "b"), np.array(["a", "b"]), PerRow(["a", "b"])]
)
def test_it_is_written_from_rows(card, value):
    assert card(rank=torch.zeros(2), label=value, batch_size=[2])[1].label.item() == "b"
    with pytest.raises(RuntimeError, match="label"):
        card(rank=torch.zeros(3), label=value, batch_size=[3])


def test_one_value_serves_every_row(card):
    assert card(rank=torch.zeros(2), label="a", batch_size=[2]).label.tolist() == ["a", "a"]
    assert card(rank=torch.zeros(0, 2), label=[], batch_size=[0, 2]).label.shape == (0, 2)


def test_rows_may_come_before_the_batch_size(card):
    cards = card(rank=torch.zeros(2), label=["a", "b"]).auto_batch_size_()
    assert cards[1].label == "b"
    assert (
        card.from_dict({"rank": torch.zeros(2), "label": ["a", "b"]}, auto_batch_size=True)[1].label
        == "b"
    )


def test_rows_may_hold_lists(card):
    rows = [card(rank=torch.tensor(0), label="a", path=path) for path in ([1, 2], [3])]
    assert torch.stack(rows).path.tolist() == [[1, 2], [3]] and rows[0].path.item() == [1, 2]
    grid = card(rank=torch.zeros(1, 2), label=[("a", "b")], path=[[[1], [2]]], batch_size=[1, 2])
    assert grid[0, 1].path.item() == [2]


def test_assignment_reaches_the_container_and_no_other(card):
    for cards in (hand(card, 1, 2), lazy_stack(list(hand(card, 1, 2)))):
        other = card(rank=cards.rank, label=cards.label, batch_size=[2])
        column = cards.label
        column[0] = "new"
        assert cards.label == column == ["new", "c2"] and other.label == ["c1", "c2"]
        cards.label[:] = PerRow(["x", "y"])
        assert cards.label == ["x", "y"]


def test_a_strict_class_checks_each_row():
    class Card(TypedTensorDict, strict=True):
        label: PerRow[str]

    cards = Card(label=["a", "b"], batch_size=[2])
    for write in (lambda: cards.set("label", ["a", 2]), lambda: cards.label.__setitem__(0, 2)):
        with pytest.raises(TypeError, match=r"PerRow\[str\].*int 2"):
            write()
    assert cards["label"].tolist() == ["a", "b"]


def test_a_column_by_itself():
    column = PerRow(["a", "b"])
    column[1] = "c"
    assert (len(column), repr(column), "c" in column) == (2, "PerRow(['a', 'c'])", True)
    assert [cell.item() for cell in pickle.loads(pickle.dumps(column))] == ["a", "c"]
    with pytest.raises(ValueError, match="one element"):
        column.item()
    with pytest.raises(TypeError, match="item"):
        len(column[0])
    with pytest.raises(TypeError, match="list"):
        PerRow("ab")


def test_eq_gives_a_mask_of_the_rows():
    column = PerRow(["a", "b", "a"])
    assert column.eq("a").tolist() == [True, False, True]
    assert column[None].eq("b").tolist() == [[False, True, False]]
    assert column[:0].eq("a").dtype is torch.bool


def test_one_row_prints_as_its_value():
    column = PerRow([0.5, 2.0])
    assert (str(column[1]), f"{column[0]:.2f}") == ("2.0", "0.50")
    assert str(column) == f"{column}" == "PerRow([0.5, 2.0])"


def test_eq_compares_two_columns_row_by_row():
    first, second = PerRow(list("abcd")), PerRow(list("abXX"))
    assert first.eq(second).tolist() == [True, True, False, False]
    assert (
        first.eq(second[1]).tolist() == second[1].eq(first).tolist() == [False, True] + [False] * 2
    )
    with pytest.raises(ValueError, match=r"\[4\] and \[2\]"):
        first.eq(second[:2])


def test_a_column_of_one_value_still_has_its_length(card):
    short = card(rank=torch.zeros(4), label="a", batch_size=[4])
    cards = card(rank=torch.zeros(16), label=short[0].label, batch_size=[16])
    for write in (
        lambda: card(rank=torch.zeros(16), label=short.label, batch_size=[16]),
        lambda: cards.set("label", short.label),
        lambda: cards.label.__setitem__(slice(8), short.label),
    ):
        with pytest.raises(RuntimeError, match=r"column has shape \[4\]"):
            write()


def test_a_long_column_prints_briefly():
    column = PerRow(list(range(1000)))
    assert repr(column) == "PerRow([0, 1, 2, ..., 997, 998, 999], shape=[1000])"
    assert repr(column[torch.arange(20).view(2, 10)]).startswith(
        "PerRow([[0, 1, 2, ..., 7, 8, 9], ["
    )
    essay = PerRow(["word " * 1000])
    assert len(repr(essay)) < 80 and str(essay[0]) == "word " * 1000
