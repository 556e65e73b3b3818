"""The private names that TorchRL uses."""

import torch
from torch.utils import _pytree

from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    dispatch,
)
from tensordict.nn.functional_modules import _exclude_td_from_pytree
from tensordict.nn.utils import _set_dispatch_td_nn_modules

X = torch.ones(2)


def test_switches():

    identity = dispatch(source=["a"], dest=["a", "a"])(lambda tensordict: tensordict)
    with _set_dispatch_td_nn_modules(False):
        assert identity(X) is X
    assert len(identity(X)) == 2
    with _exclude_td_from_pytree():
        assert isinstance(_pytree.tree_leaves(TensorDict(a=X))[0], TensorDict)


def test_methods():
    assert TensorDictModule(abs, "a", "b")._write_to_tensordict(TensorDict(), (X,))["b"] is X
    sampler = ProbabilisticTensorDictModule("param", "x", log_prob_key="p")
    policy = ProbabilisticTensorDictSequential(sampler)
    assert policy._dist_sample(policy.get_dist(TensorDict(param=X))) is X
    assert policy._compute_in_and_out_keys([sampler]) == (["param"], ["x"])
    scores = TensorDict(x_log_prob=X)
    sampler._update_td_lp(scores)
    assert list(scores.keys()) == ["p"]
