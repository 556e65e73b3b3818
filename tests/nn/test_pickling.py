"""Modules that hold functions which pickle cannot find by name."""

import copy
import functools
import pickle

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
