"""Parameters stay parameters, buffers stay buffers, and ties and laziness hold."""

import copy
import io

import pytest
import torch
from torch import nn

from tensordict import TensorDict, TensorDictParams, from_module, from_modules


def tied():
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    second.weight = first.weight
    return nn.Sequential(first, second)


def saved_and_loaded(thing):
    stream = io.BytesIO()
    torch.save(thing, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


@pytest.mark.parametrize(
    "derive", [torch.clone, TensorDictParams.clone, copy.deepcopy, lambda p: p.to(torch.float64)]
)
def test_tied_parameters_stay_tied(derive):
    params = from_module(tied(), as_module=True)
    derived = derive(params)
    assert derived["0", "weight"] is derived["1", "weight"] is not params["0", "weight"]


@pytest.mark.parametrize("trained", [False, True])
def test_a_parameter_in_the_place_of_a_buffer_is_a_buffer(trained):
    norm, given = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2), trained)
    TensorDict(running_mean=given).to_module(norm)
    assert not isinstance(norm.running_mean, nn.Parameter)
    assert "running_mean" in dict(norm.named_buffers())
    if trained:
        norm.running_mean.sum().backward()
        assert given.grad.tolist() == [1, 1]


def test_loading_into_held_params_keeps_them_trained():
    holder = nn.ModuleDict({"extra": TensorDictParams(gain=torch.ones(2), steps=torch.tensor(3))})
    from_module(holder).apply(torch.zeros_like).to_module(holder)
    assert {name: p.tolist() for name, p in holder.named_parameters()} == {"extra.gain": [0, 0]}
    assert list(dict(holder.named_buffers())) == ["extra.steps"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_module_takes_weights():
    with pytest.warns(DeprecationWarning):
        module = torch.jit.script(nn.Sequential(nn.Linear(2, 1)))
    with from_module(module).apply(torch.zeros_like).to_module(module):
        assert module(torch.ones(2)) == 0
    assert module(torch.ones(2)) != 0


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy, saved_and_loaded, torch.clone])
def test_stacked_lazy_modules_are_lazy_until_called(again):
    module = nn.LazyBatchNorm1d()
    params = again(from_modules(module, nn.LazyBatchNorm1d(), as_module=True))
    assert isinstance(params["weight"], nn.UninitializedParameter)
    assert isinstance(params["running_mean"], nn.UninitializedBuffer)

    def call(row):
        with row.to_module(module):
            return module(torch.ones(4, 3))

    assert torch.vmap(call)(params).shape == (2, 4, 3)
    assert (type(params["weight"]), params["weight"].shape) == (nn.Parameter, (2, 3))
    assert not nn.parameter.is_lazy(params["running_mean"])


def test_a_clone_of_lazy_parameters_is_lazy():
    params = from_module(nn.LazyLinear(2), as_module=True)
    clone = params.clone()
    assert nn.parameter.is_lazy(clone["weight"]) and clone["weight"] is not params["weight"]


def test_shared_params_take_writes_and_stay_shared():
    params = TensorDictParams(w=torch.ones(2)).share_memory_()
    assert not params.is_locked
    assert params.set_("w", torch.zeros(2)).is_shared()


def test_from_dict_and_rename_give_modules():
    params = TensorDictParams.from_dict({"w": torch.ones(2)}, batch_size=[2]).rename("row")
    assert (type(params), params.names, len(list(params.parameters()))) == (
        TensorDictParams,
        ["row"],
        1,
    )


def test_copying_into_expanded_weights():
    shared = nn.Linear(1, 1, bias=False)
    holder = nn.ModuleDict(
        {"all": from_modules(shared, shared, expand_identical=True, as_module=True)}
    )
    before = shared.weight.item()
    with TensorDict(all={"weight": torch.ones(2, 1, 1)}).to_module(holder, inplace=True):
        assert shared.weight.item() == 1
    with pytest.raises(RuntimeError, match=r"'weight'.*expanded along dimension 0"):
        TensorDict(all={"weight": torch.rand(2, 1, 1)}).to_module(holder, inplace=True)
    assert shared.weight.item() == before
