import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensordict import TensorDict, TensorDictParams, from_module, from_modules

X = torch.arange(8.0).reshape(4, 2)


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.BatchNorm1d(2)).eval()


def identities(module):
    return [(name, id(t)) for name, t in module.state_dict(keep_vars=True).items()]


def test_from_module():
    module = network()
    params = TensorDict.from_module(module)
    assert [(".".join(key), id(t)) for key, t in params.items(True, True)] == identities(module)
    assert (params.is_locked, from_module(module).is_locked) == (False, True)
    assert list(from_module(module, filter_empty=False).keys()) == ["0", "1", "2"]
    assert not from_module(module, use_state_dict=True)["0", "bias"].requires_grad
    wrapped = from_module(module, as_module=True)
    assert isinstance(wrapped, TensorDictParams)
    assert list(map(id, wrapped.parameters())) == list(map(id, module.parameters()))
    assert nn.parameter.is_lazy(from_module(nn.LazyLinear(2), as_module=True)["bias"])


@pytest.mark.parametrize("lazy", [False, True])
def test_from_modules(lazy):
    modules = [network(), network()]
    params = TensorDict.from_modules(*modules, lazy_stack=lazy)

    def call(row):
        with row.to_module(modules[0]):
            return modules[0](X)

    outputs = torch.vmap(call)(params)
    assert_close(outputs, torch.stack([module(X) for module in modules]))
    outputs.sum().backward()
    assert (modules[1][0].bias if lazy else params["0", "bias"]).grad is not None


@pytest.mark.parametrize("preserve", [True, False])
def test_stacked_lazy_modules_take_their_shapes_at_the_first_call(preserve):
    modules = [nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()) for _ in range(3)]
    params = from_modules(*modules, as_module=True)
    weight = params["0", "weight"]

    def call(row):
        with row.to_module(modules[0], preserve_module_state=preserve):
            return modules[0](X)

    first, second = (torch.vmap(call)(params) for _ in range(2))
    first.square().sum().backward()
    assert_close(first, second)
    assert not torch.equal(first[0], first[1])
    assert (weight.grad.shape, params["1", "running_mean"].shape) == ((3, 5, 2), (3, 5))


def test_identical_parameters_are_expanded():
    shared = nn.Linear(2, 2)
    modules = [nn.Sequential(shared, nn.Linear(2, 2)) for _ in range(3)]
    params = from_modules(*modules, expand_identical=True, as_module=True)
    assert list(dict(params.named_parameters())) == ["1.weight", "1.bias"]
    params["0", "bias"].sum().backward()
    assert shared.bias.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    "options", [{}, {"preserve_module_state": False}, {"inplace": True}, {"use_state_dict": True}]
)
def test_a_block_restores_the_module_even_after_an_error(options):
    module, other = network(), network()
    before, output = identities(module), module(X)
    with pytest.raises(ZeroDivisionError), from_module(other).data.to_module(module, **options):
        assert_close(module(X), other(X))
        raise ZeroDivisionError
    with TensorDict({("0", "weight"): torch.ones(2, 2)}).to_module(module, **options):
        assert module[0].weight.sum() == 4
    assert identities(module) == before
    assert_close(module(X), output)


def test_the_swap_leads_back():
    module, target = nn.Linear(2, 2, bias=False), TensorDict()
    before = identities(module)
    new = TensorDict(weight=torch.zeros(2, 2), bias=torch.ones(2))
    assert new.to_module(module, swap_dest=target) is target
    assert module(X).sum() == 8
    assert target.to_module(module, return_swap=False) is None
    assert identities(module) == before


def test_registrations():
    module = network()
    module[0].bias.requires_grad_(False)
    values = from_module(module).data.clone()
    values["2", "running_mean"] = nn.Parameter(torch.zeros(2), requires_grad=False)
    values.to_module(module)
    assert [p.requires_grad for p in module.parameters()] == [True, False, True, True]
    assert type(module[2].running_mean) is torch.Tensor
    assert module[0].weight.data_ptr() == values["0", "weight"].data_ptr()
    former = values.to_module(module, preserve_module_state=False)
    assert list(dict(module.named_parameters())) == ["2.running_mean"]
    former.to_module(module, preserve_module_state=False)
    assert len(list(module[0].parameters())) == 2


def test_gradients_reach_computed_weights():
    module, scale = nn.Linear(2, 1), torch.ones((), requires_grad=True)
    with from_module(module).apply(lambda t: t.detach() * scale).to_module(module):
        module(X).sum().backward()
    assert_close(scale.grad, module(X).sum())
    assert module.weight.grad is None


def test_shared_layers_and_tied_weights():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    module, weight = nn.Sequential(first, second, first), torch.ones(2, 2)
    before = identities(module)
    with TensorDict({(name, "weight"): weight for name in "012"}).to_module(module):
        assert first.weight is second.weight
    assert identities(module) == before


def test_an_assigned_buffer_returns_to_the_container():
    module = network()
    values = from_module(module).data.clone().lock_()
    with values.to_module(module):
        module[2].running_mean = torch.ones(2)
    assert (values["2", "running_mean"].sum(), module[2].running_mean.sum()) == (2, 0)


def test_load_hooks_run():
    module = nn.Linear(1, 1)
    module.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update(bias=state.pop("old"))
    )
    TensorDict(old=torch.ones(1)).to_module(module, use_state_dict=True)
    assert module.bias.item() == 1


@pytest.mark.parametrize(
    ("extra", "options", "error", "text"),
    [
        ({("0", "wieght"): X}, {}, KeyError, "Did you mean 'weight'"),
        ({("7", "weight"): X}, {}, KeyError, "no submodule"),
        ({("2", "bias"): X}, {"inplace": True}, RuntimeError, r"\[2\].*\[4, 2\]"),
        ({("2", "bias"): "text"}, {}, TypeError, "non-tensor"),
        ({}, {"memo": {}}, RuntimeError, "memo"),
    ],
)
def test_a_refused_load_changes_nothing(extra, options, error, text):
    module = network()
    before, state = identities(module), copy.deepcopy(module.state_dict())
    with pytest.raises(error, match=text):
        TensorDict({("0", "bias"): torch.ones(2), **extra}).to_module(module, **options)
    assert identities(module) == before
    assert_close(module.state_dict(), state)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: from_module(X), TypeError),
        (lambda: TensorDict().to_module(X), TypeError),
        (from_modules, ValueError),
        (lambda: from_modules(nn.LazyLinear(2), lazy_stack=True), RuntimeError),
        (lambda: from_modules(network(), as_module=True, lazy_stack=True), RuntimeError),
    ],
)
def test_mistakes(call, error):
    with pytest.raises(error):
        call()


def test_param_count():
    td = TensorDict(a=X, n={"b": X, "c": X[0]}, s="text")
    assert (td.param_count(), td.param_count(count_duplicates=False)) == (18, 10)
