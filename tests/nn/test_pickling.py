"""Modules that hold nameless functions, and modules that PyPI's tensordict pickled."""

import copy
import functools
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictSequential,
    WrapModule,
)

SAMPLES = Path(__file__).with_name("samples") / "pypi_modules.pt"


def again(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize(
    "module",
    [
        TensorDictModule(lambda x: 2 * x, "x", "y"),
        TensorDictModule(functools.partial(lambda k, x: k * x, 2), "x", "y"),
        WrapModule(lambda td: td.set("y", 2 * td["x"])),
        TensorDictSequential(lambda td: td.set("y", 2 * td["x"])),
        ProbabilisticTensorDictModule(
            "x", "y", distribution_class=lambda x: torch.distributions.Normal(2 * x, 1.0)
        ),
    ],
)
@pytest.mark.parametrize("duplicate", [again, copy.copy, copy.deepcopy])
def test_a_lambda_comes_back(module, duplicate):
    assert duplicate(module)(TensorDict(x=4.0))["y"] == 8


def test_a_module_in_a_closure_stays_the_one_that_is_trained():
    layer = nn.Linear(1, 1)
    both = again(nn.ModuleList([layer, TensorDictModule(lambda x: layer(x), "x", "y")]))
    nn.init.constant_(both[0].bias, 5)
    assert both[1](x=torch.zeros(1)) == 5


def test_a_copy_keeps_the_very_function():
    module = TensorDictModule(lambda x: x, "x", "y")
    assert copy.deepcopy(module).module is copy.copy(module).module is module.module


@pytest.fixture(scope="module")
def written_by_pypi():
    """Written with PyPI's tensordict 0.15.7. Each `Linear` computes 2x + 1."""
    return torch.load(SAMPLES, weights_only=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layer", {"y": 3}),
        ("function", {"y": -1}),
        ("selected", {"y": 4}),
        ("sequence", {"z": 7}),
        ("policy", {"y": 3, "z": 3, "score": -0.9189385}),
        ("wrapped", {"y": 3}),
        ("step", {}),
        ("scale", {"y": 1, "z": 1}),
    ],
)
def test_modules_that_pypis_tensordict_pickled(written_by_pypi, name, expected):
    for module in (written_by_pypi[name], again(written_by_pypi[name])):
        result = module(TensorDict(x=[1.0], pair=[4.0, 0.0])).exclude("x", "pair")
        assert {key: value.item() for key, value in result.items()} == pytest.approx(expected)
        assert module.out_keys == list(expected)


def test_their_selection_can_be_undone(written_by_pypi):
    for name in ("selected", "sequence"):
        assert again(written_by_pypi[name]).reset_out_keys().out_keys == ["y", "z"]


def test_their_pickled_functions_do_not_run_in_a_safe_load():
    allowed = torch.serialization.safe_globals([TensorDictModule, nn.Linear])
    with allowed, pytest.raises(pickle.UnpicklingError, match="could run any code"):
        torch.load(SAMPLES, weights_only=True)
