import numpy as np
import pytest
import torch

from tensordict import NonTensorStack, PerRow, TensorDict, group_reduce
from tests.sequences.samples import Replies, replies

LABELS = torch.tensor([7, -2, 7, 7, -2, 10**12, 10**12])
MODELS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "std": lambda rows: rows.std(0),
    "min": lambda rows: rows.amin(0),
    "max": lambda rows: rows.amax(0),
    "count": lambda rows: torch.full(rows.shape[1:], len(rows)),
}
COLUMNS = {
    "tensor": lambda words: LABELS,
    "array": np.array,
    "list": list,
    "per_row": PerRow,
    "stack": lambda words: NonTensorStack(*words),
    "entry": lambda words: TensorDict(w=words, batch_size=[7])["w"],
}


def model(values, name):
    return torch.stack([MODELS[name](values[label == LABELS]) for label in LABELS])


@pytest.mark.parametrize("name", MODELS)
def test_each_statistic_by_each_kind_of_column(name):
    values = torch.randn(7, 2, dtype=torch.float64, requires_grad=True)
    for column in COLUMNS.values():
        result = group_reduce(values, column([str(n) for n in LABELS.tolist()]), name)
        torch.testing.assert_close(result, model(values, name))
    if name != "count":
        found, wanted = (
            torch.autograd.grad(r.sum(), values) for r in (result, model(values, name))
        )
        torch.testing.assert_close(found, wanted)


def test_a_container_keeps_its_class_and_text():
    batch = replies(Replies).exclude("tokens", "logp")
    means = group_reduce(batch, batch.prompt, "mean")
    assert (means.reward.tolist(), means.prompt) == ([1, 1, 1, 3], batch.prompt)


def test_labels_over_two_dimensions():
    result = group_reduce(torch.arange(4).view(2, 2), [["a", "b"], ["b", "b"]], "sum")
    assert result.tolist() == [[0, 6], [6, 6]]


def test_dtypes_and_precision():
    flags, one = torch.tensor([True, False, True, True]), torch.zeros(4)
    assert group_reduce(flags, one, "sum").tolist() == [3] * 4
    assert group_reduce(flags, one, "mean").tolist() == [0.75] * 4
    assert group_reduce(flags, one, "min").tolist() == [False] * 4
    halves = group_reduce(torch.ones(1024, dtype=torch.bfloat16), torch.zeros(1024), "sum")
    assert (halves[0], halves.dtype) == (1024, torch.bfloat16)
    assert group_reduce(torch.tensor([0.0, 1, 2]) + 1e6, one[:3], "std").tolist() == [1] * 3


def test_the_std_of_equal_values_and_of_one_row():
    values = torch.tensor([2.0, 2.0, 5.0], requires_grad=True)
    assert group_reduce(values, [0, 0, 1], "std").isnan().tolist() == [False, False, True]
    spread = group_reduce(values, [0, 0, 1], "std", correction=0)
    assert spread.tolist() == torch.autograd.grad(spread.sum(), values)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", MODELS)
def test_no_rows(name):
    assert group_reduce(torch.ones(0, 3), [], name).shape == (0, 3)


@pytest.mark.parametrize(
    ("values", "by", "name", "error", "message"),
    [
        (torch.ones(2), [0, 1], "median", ValueError, "'median'"),
        (torch.ones(3), [0, 1], "sum", ValueError, r"shape \[3\], but its shape is \[2\]"),
        (torch.ones(2), "ab", "sum", TypeError, "not its key"),
        (torch.ones(2), list(torch.ones(2)), "sum", TypeError, "list of tensors"),
        (torch.ones(2), [{}, {}], "sum", TypeError, "hashable"),
        ([1.0, 2.0], [0, 1], "sum", TypeError, "not a list"),
        (replies(), [0] * 4, "sum", ValueError, "'tokens'.*different lengths"),
    ],
)
def test_bad_arguments(values, by, name, error, message):
    with pytest.raises(error, match=message):
        group_reduce(values, by, name)
