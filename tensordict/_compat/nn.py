"""The private names of `tensordict.nn` that TorchRL uses."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.distributions import Distribution

from tensordict._api.protocols import containers_as_leaves
from tensordict._core.node import Node
from tensordict._core.options import Switch
from tensordict._core.types import Value
from tensordict._tree.write import assign
from tensordict.nn import _sampling, functional_modules, probabilistic, utils
from tensordict.nn._entries import new_destination, write
from tensordict.nn._probabilistic_module import AGGREGATION_CHANGED
from tensordict.nn._switches import DISPATCH, InteractionType, set_skip_existing
from tensordict.nn.common import TensorDictModule
from tensordict.nn.probabilistic import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from tensordict.nn.sequence import TensorDictSequential, chain_keys


def _write_to_tensordict(
    self: TensorDictModule,
    tensordict: Node,
    tensors: Sequence[Value],
    tensordict_out: Node | None = None,
) -> Node:
    if tensordict_out is None:
        inplace = self.inplace
        tensordict_out = tensordict if inplace is True else new_destination(tensordict, inplace)
    write(tensordict_out, self.out_keys_source, tensors)
    return tensordict_out


def _dist_sample(
    self: ProbabilisticTensorDictModule | ProbabilisticTensorDictSequential,
    dist: Distribution,
    interaction_type: InteractionType | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Value:
    sampler = self._last_sampler_() if isinstance(self, ProbabilisticTensorDictSequential) else self
    with _sampling.use_generator(generator):
        return sampler._value_(dist, interaction_type)


def _update_td_lp(self: ProbabilisticTensorDictModule, log_probs: Node) -> None:
    assign.overwrite(log_probs, self._renamed_(log_probs))


MEMBERS: dict[object, dict[str, object]] = {
    functional_modules: {"_exclude_td_from_pytree": containers_as_leaves},
    probabilistic: {"_use_generator": _sampling.use_generator},
    utils: {
        "_set_dispatch_td_nn_modules": functools.partial(Switch, DISPATCH),
        "_set_skip_existing_None": functools.partial(set_skip_existing, None),
    },
    TensorDictModule: {"_write_to_tensordict": _write_to_tensordict},
    TensorDictSequential: {"_compute_in_and_out_keys": staticmethod(chain_keys)},
    ProbabilisticTensorDictModule: {
        "_CHANGE_IN_C_LP_A": AGGREGATION_CHANGED,
        "_composite_lp_aggreate_at_init": property(lambda self: self._aggregates_),
        "_dist_sample": _dist_sample,
        "_resolve_generator": ProbabilisticTensorDictModule._find_generator_,
        "_update_td_lp": _update_td_lp,
    },
    ProbabilisticTensorDictSequential: {"_dist_sample": _dist_sample},
}
