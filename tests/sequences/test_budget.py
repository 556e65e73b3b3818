import math
import pickle
import random

import pytest
import torch

from tensordict import TensorDict, lazy_stack, lengths, split_by_budget
from tests.sequences.samples import PROMPTS, TOKENS, replies, rows_of


def loads_of(costs, budget):
    batch = TensorDict(
        cost=torch.tensor(costs), row=torch.arange(len(costs)), batch_size=len(costs)
    )
    parts = split_by_budget(batch, costs, budget)
    assert parts.restore([part["row"] for part in parts]).tolist() == list(range(len(costs)))
    return [part["cost"].sum().item() for part in parts]


def test_micro_batches_keep_their_class_and_go_back_in_order(cls):
    batch = replies(cls)
    parts = split_by_budget(batch, lengths(batch.get("tokens")), 3)
    assert [index.tolist() for index in parts.indices] == [[0, 3], [1, 2]]
    assert [rows_of(part.get("tokens")) for part in parts] == [[[1, 2], [6]], [[], [3, 4, 5]]]
    whole = parts.restore(parts)
    assert (type(parts[0]), type(whole), whole.to_dict()["prompt"]) == (cls, cls, PROMPTS)
    assert rows_of(parts.restore(part.get("tokens") for part in parts)) == TOKENS


def test_they_are_few_balanced_and_within_the_budget():
    rng = random.Random(0)
    for _ in range(30):
        costs = [rng.randint(1, 400) for _ in range(rng.randint(20, 80))]
        loads = loads_of(costs, 1000)
        assert max(loads) <= 1000
        assert len(loads) <= math.ceil(sum(costs) / 1000) + 1
        assert max(loads) - min(loads) <= 200


@pytest.mark.parametrize(
    ("costs", "budget", "loads"),
    [
        ([5] * 5, 20, [15, 10]),
        ([3, 3, 2, 2, 2], 6, [6, 6]),
        ([6] * 3, 10, [6, 6, 6]),
        ([0, 0], 1, [0]),
        ([0.5, 0.25, 0.25], 0.5, [0.5, 0.5]),
        ([1, 2], math.inf, [3]),
    ],
)
def test_known_cases(costs, budget, loads):
    assert loads_of(costs, budget) == loads


def test_costs_and_a_budget_in_tensors():
    assert len(split_by_budget(replies(), torch.ones(4).bfloat16(), torch.tensor(2))) == 2


def test_a_lazy_stack_no_rows_and_pickling():
    stack = lazy_stack([TensorDict(x=torch.ones(n)) for n in (1, 3, 2)])
    parts = pickle.loads(pickle.dumps(split_by_budget(stack, [1, 3, 2], 3)))
    assert [len(row["x"]) for row in parts.restore(parts)] == [1, 3, 2]
    assert split_by_budget(replies()[:0], [], 3) == ()


@pytest.mark.parametrize(
    ("costs", "budget", "error", "message"),
    [
        ([1, 9, 1, 1], 5, ValueError, "Row 1 costs 9.*budget of 5"),
        ([1, 1, -1, 1], 5, ValueError, "Row 2 costs -1"),
        ([1, 1, 1, math.nan], 5, ValueError, "Row 3 costs nan"),
        ([1, 1], 5, ValueError, r"4 rows, but got shape \[2\]"),
        ([1] * 4, 0, ValueError, "must be positive"),
        ("tokens", 5, TypeError, "a number for each row"),
    ],
)
def test_bad_arguments(costs, budget, error, message):
    with pytest.raises(error, match=message):
        split_by_budget(replies(), costs, budget)


def test_results_must_match_the_micro_batches():
    parts = split_by_budget(replies(), [1, 1, 1, 3], 3)
    with pytest.raises(ValueError, match=r"with \[3, 1\] rows"):
        parts.restore([torch.ones(1), torch.ones(3)])
    with pytest.raises(TypeError, match="not a float"):
        parts.restore([0.5, 0.5])
