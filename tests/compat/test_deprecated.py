"""What PyPI's tensordict has deprecated works, and warns."""

import pytest
import torch
from torch import nn

from tensordict import NonTensorData, NonTensorStack, TensorClass, TensorDict, lazy_stack
from tensordict.base import get_defaults_to_none, set_get_defaults_to_none
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    functional_modules,
)

X = torch.ones(2)


class Item(TensorClass):
    x: torch.Tensor


def warned(function, *args, **kwargs):
    with pytest.warns(DeprecationWarning) as caught:
        result = function(*args, **kwargs)
    assert any(warning.filename == __file__ for warning in caught)
    return result


def test_get_can_be_made_to_raise():
    containers = [TensorDict(x=X), lazy_stack([TensorDict(x=X)]), Item(X)]
    warned(set_get_defaults_to_none, False)
    try:
        assert warned(get_defaults_to_none) is False
        for container in containers:
            assert container.get("y", None) is None
            with pytest.raises(KeyError):
                container.get("y")
            with pytest.raises(KeyError):
                container.get_at("y", 0)
    finally:
        warned(set_get_defaults_to_none)
    assert [container.get("y") for container in containers] == [None] * 3


def test_loading_and_quantized_casts(tmp_path):
    Item(X).save(tmp_path)
    assert warned(Item(X * 0).load_, tmp_path).x.tolist() == [1, 1]
    assert warned(TensorDict(x=X).qint8, cast_filter=lambda key, leaf: False)["x"] is X
    with pytest.warns(DeprecationWarning), pytest.raises(RuntimeError):
        TensorDict(x=X).quint8()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_lazy_stacks():
    stack = lazy_stack([TensorDict(a=X, b=X), TensorDict(a=X[:1])])
    assert list(warned(stack.valid_keys)) == ["a"]
    assert [len(row) for row in warned(stack.get_nestedtensor, "a")] == [2, 1]
    assert [len(row) for row in warned(stack.get_nestedtensor, "b", torch.ones(3))] == [2, 3]
    assert warned(stack.get_nestedtensor, "b", None) is None
    even = lazy_stack([TensorDict(a=X)])
    warned(setattr, even, "hook_out", torch.neg)
    assert even["a"].tolist() == [[-1, -1]] and warned(getattr, even, "hook_in") is None


def test_a_value_for_each_row():
    rows = warned(NonTensorStack.from_nontensordata, NonTensorData("a", batch_size=[2]))
    assert (type(rows), rows.tolist()) == (NonTensorStack, ["a", "a"])


def test_members_of_modules():
    layer = TensorDictModule(nn.Linear(1, 1, device="meta"), "x", "param")
    policy = ProbabilisticTensorDictSequential(layer, ProbabilisticTensorDictModule("param", "y"))
    with pytest.warns(DeprecationWarning):
        assert (policy.device.type, layer.is_functional) == ("meta", False)
    with pytest.warns(DeprecationWarning):
        assert list(policy.det_part) == [layer]


@pytest.mark.filterwarnings("error")
def test_a_device_of_the_users_comes_first():
    layer = TensorDictModule(nn.Identity(), "x", "y")
    layer.module.device = "wrapped"
    assert layer.device == "wrapped"
    layer.device = "own"
    assert layer.device == "own"


def test_setting_a_tensor_on_a_module():
    norm = nn.BatchNorm1d(2)
    warned(functional_modules.set_tensor, norm, "weight", X)
    warned(functional_modules.set_tensor_dict, vars(norm), norm, "running_mean", X)
    assert norm.weight is dict(norm.named_buffers())["running_mean"] is X
    assert list(dict(norm.named_parameters())) == ["bias"]
