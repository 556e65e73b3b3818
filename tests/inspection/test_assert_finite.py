import math

import pytest
import torch

import tensordict
from tensordict import NonTensorStack, TensorDict, UnbatchedTensor, assert_finite


def message(td):
    with pytest.raises(AssertionError) as caught:
        assert_finite(td)
    return str(caught.value)


def test_the_first_bad_row_is_named(data, stored):
    assert assert_finite(stored(data.clone())) is None
    data["obs"][5, 0, 0], data["obs"][3, 2, 1] = math.nan, -math.inf
    assert message(stored(data)) == (
        "key 'obs' holds -inf in row (3, 2), at index [3, 2, 1], the first of 2 values that are "
        "not finite."
    )


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize(
    "value, words",
    [
        (torch.tensor([0, math.nan]), "holds nan in row 1."),
        (torch.tensor([0, math.nan]).to(torch.float8_e4m3fn), "holds nan in row 1."),
        (torch.tensor([0, complex(0, math.inf)]), "holds infj in row 1."),
        (torch.tensor([0, math.inf]).to_sparse(), "holds inf in row 1."),
        (jagged([0.0], [1.0, math.nan]), "holds nan in row 1, at index [1, 1]."),
        (UnbatchedTensor(torch.tensor([0, 0, math.nan])), "holds nan at index [2]."),
        (NonTensorStack(1.0, math.nan), "holds nan in row 1."),
    ],
    ids=lambda value: "",
)
def test_each_kind_of_entry(value, words):
    assert message(TensorDict({("a", "b"): value}, [2])) == f"key ('a', 'b') {words}"


def test_large_values_whose_sum_overflows_are_finite():
    td = TensorDict(x=torch.full((4,), 6e4, dtype=torch.float16), y=torch.zeros(0), s="nan")
    assert assert_finite(td) is None


def test_keys_that_only_some_members_have_and_further_keys():
    members = [TensorDict(x=1.0), TensorDict(x=math.inf, own=math.nan)]
    stack = TensorDict(inner=tensordict.lazy_stack(members), batch_size=[2])
    assert message(stack) == (
        "key ('inner', 'x') holds inf in row 1. Also not finite: ('inner', 'own')."
    )


def test_a_tensor_is_refused():
    with pytest.raises(TypeError, match="takes a container"):
        assert_finite(torch.ones(2))
