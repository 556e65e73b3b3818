import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensordict import TensorDict, from_module, from_modules
from tensordict.nn import EnsembleModule, TensorDictModule, TensorDictSequential, functional_vmap

X = torch.arange(8.0).reshape(4, 2)


def layers(count):
    return [nn.Linear(2, 2) for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"loop": True}, {"chunk_size": 4}])
def test_rows_of_parameters_with_shared_and_own_inputs(options):
    modules = layers(6)
    params = from_modules(*modules).reshape(2, 3)
    shared = functional_vmap(modules[0], params=params, args=(X,), method="forward", **options)
    assert_close(shared.flatten(0, 1), torch.stack([module(X) for module in modules]))
    inputs = torch.randn(4, 2, 3, 2)
    own = functional_vmap(
        modules[0], params=params, kwargs={"input": inputs}, in_dims={"input": -3}, **options
    )
    assert_close(own[1, 1], modules[4](inputs[:, 1, 1]))


@pytest.mark.parametrize("loop", [False, True])
def test_containers_in_and_out(loop):
    modules = [TensorDictModule(layer, "x", "y") for layer in layers(2)]
    td = TensorDict(x=X, name=list("abcd"), batch_size=[4])
    result = functional_vmap(modules[0], params=from_modules(*modules), args=(td,), loop=loop)
    assert (result.batch_size, result[1]["name"]) == ((2, 4), list("abcd"))
    assert_close(result["y"][1], modules[1](X))
    assert "y" not in td


def test_mistakes():
    module = nn.Linear(2, 2)
    params = from_modules(module, module)
    with pytest.raises(KeyError, match="'input'"):
        functional_vmap(module, params=params, in_dims={"input": 0})
    for wrong in (params, from_module(module)):
        with pytest.raises(ValueError, match=r"\[4, 2\]"):
            functional_vmap(module, params=wrong, kwargs={"input": X}, in_dims={"input": 0})
    with pytest.raises(ValueError, match="loop"):
        functional_vmap(module, params=params, loop=True, randomness="same")
    with pytest.raises(ValueError, match="num_copies"):
        EnsembleModule(TensorDictModule(module, "x", "y"), 0)


def test_ensembles_in_a_row():
    first = EnsembleModule(TensorDictModule(nn.Linear(2, 2), "x", "y"), 3)
    second = EnsembleModule(TensorDictModule(nn.Linear(2, 1), "y", "z"), 3, expand_input=False)
    result = TensorDictSequential(first, second)(TensorDict(x=X, batch_size=[4]))
    one, two = first.params_td["module"][2], second.params_td["module"][2]
    hidden = X @ one["weight"].T + one["bias"]
    assert_close(result["z"][2], hidden @ two["weight"].T + two["bias"])
    assert len(set(result["z"][:, 0, 0].tolist())) == 3
    result["z"].sum().backward()
    assert first.params_td["module", "weight"].grad is not None
    before = first.params_td.detach().clone()
    assert (first.reset_parameters_recursive() != before).all()


def test_an_ensemble_keeps_buffers_and_allows_dropout():
    module = TensorDictModule(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), "x", "y")
    ensemble = EnsembleModule(module, 2, expand_input=False)
    result = ensemble(TensorDict(x=X.expand(2, 4, 2), batch_size=[2, 4]))
    assert not torch.equal(*result["y"])
    assert len(list(ensemble.params_td.buffers())) == 3


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "docs" / "examples" / "ensemble.py"
    inside, outside = runpy.run_path(str(example))["main"]()
    assert inside.mean() < outside.mean() / 3
    assert "members" in capsys.readouterr().out
