"""Loading the modules that PyPI's tensordict pickled, whose attributes have other names."""

from __future__ import annotations

import pickle
from typing import Any, TypeAlias

import torch
from torch import nn

from tensordict._core.keys import unravel_key_list, unravel_key_to_tuple
from tensordict._torch.modules import forward_hooks_of
from tensordict.nn import (
    AddStateIndependentNormalScale,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorClassModuleWrapper,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    WrapModule,
    common,
    composite_lp_aggregate,
    mappings,
)
from tensordict.nn._pickling import HoldsFunctions

Attributes: TypeAlias = dict[str, Any]  # Any: the attributes of a module.


class _OutKeysSelect:
    """Receives the state of the hook that `select_out_keys` registers there."""


def _set_module_state(self: TensorDictModuleBase, state: Attributes) -> None:
    HoldsFunctions.__setstate__(self, state)
    own = vars(self)
    if isinstance(self, WrapModule):
        own.setdefault("_in_keys", [])
        own.setdefault("_out_keys", [])
    if isinstance(self, TensorClassModuleWrapper):
        own.setdefault("_input_class_", self.tc_module.input_type)
    if isinstance(self, ProbabilisticTensorDictModule) and "_score_keys_" not in own:
        _take_over_sampler(own)
    if isinstance(self, TensorDictModule) and "_kwargs" in own and "_keywords_" not in own:
        _take_over_wrapper(self, own)
    if "_out_keys_apparent" in own:
        _take_over_selection(self, own)


def _take_over_wrapper(module: TensorDictModule, own: Attributes) -> None:
    own["_keywords_"], own["_get_kwargs_"] = own.pop("_kwargs"), own.pop("_get_kwargs", {})
    sequential = isinstance(module, TensorDictSequential)
    # The options that its earlier releases did not have.
    own.setdefault("inplace", None if sequential else True)
    own.setdefault("strict", False)
    own.setdefault("method", None)
    own.setdefault("method_kwargs", {})
    if isinstance(own.get("module"), bytes):
        if _may_be_loading_safely(type(module)):
            raise pickle.UnpicklingError(
                f"This {type(module).__name__} holds a pickled function, which could run any code. "
                "If you trust the file, load it with weights_only=False, and without listing the "
                "class among torch's safe globals."
            )
        own["module"] = pickle.loads(own["module"])
    if isinstance(module, ProbabilisticTensorDictSequential):
        own["_composite_option_"] = own.setdefault("return_composite", False)
        own["_presampled_"] = not own.pop("_requires_sample", True)
        own.pop("_det_part", None)  # It would keep modules alive that the sequence drops.


def _may_be_loading_safely(cls: type) -> bool:
    """`torch.load(weights_only=True)` builds only the classes that are listed as safe."""
    listed = torch.serialization.get_safe_globals()
    return any(cls is (item[0] if isinstance(item, tuple) else item) for item in listed)


def _take_over_sampler(own: Attributes) -> None:
    keys = own.pop("_log_prob_keys", None) or [own.pop("log_prob_key", own.get("_log_prob_key"))]
    own["_score_keys_"] = unravel_key_list(keys)
    # Its earlier releases lack these.
    own["_aggregates_"] = bool(own.pop("_composite_lp_aggreate_at_init", composite_lp_aggregate()))
    own.setdefault("num_samples", None)
    generator, key = own.pop("_generator", None), own.pop("_generator_key", None)
    own["_generator_"] = generator if key is None else unravel_key_to_tuple(key)


def _take_over_selection(module: TensorDictModuleBase, own: Attributes) -> None:
    """There, `_out_keys` lists all outputs, and `_out_keys_apparent` the selected ones."""
    selected = own.pop("_out_keys_apparent")
    hooks = forward_hooks_of(module)
    selecting = [number for number, hook in hooks.items() if isinstance(hook, _OutKeysSelect)]
    for number in selecting:
        del hooks[number]
    if selecting or (
        isinstance(module, TensorDictSequential) and own.pop("_select_before_return", False)
    ):
        module.select_out_keys(*selected)
    elif "_out_keys" not in own:
        module.out_keys = selected


def _set_scale_state(self: AddStateIndependentNormalScale, state: Attributes) -> None:
    nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]  # In torch.
    if not hasattr(self, "_mapping"):
        self._mapping = mappings(self.scale_mapping)


MEMBERS: dict[object, dict[str, object]] = {
    TensorDictModuleBase: {"__setstate__": _set_module_state},
    AddStateIndependentNormalScale: {"__setstate__": _set_scale_state},
    common: {"_OutKeysSelect": _OutKeysSelect},
}
