"""The names that PyPI's tensordict has deprecated, and that still work there.

The containers and modules declare the members for checkers, which then flag their use.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import deprecated

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._containers.non_tensor import NonTensorData, NonTensorStack
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.options import Setting
from tensordict._core.types import NO_DEFAULT, PathLike, Value
from tensordict._torch.modules import buffers_of, parameters_of
from tensordict._tree import walk
from tensordict._typed.tensorclass import TensorClass
from tensordict._typed.typed_tensordict import TypedTensorDict
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    functional_modules,
)

T = TypeVar("T")

_GET_DEFAULTS_TO_NONE: Setting[bool] = Setting(True)


@deprecated("get() returns None for a missing key. Write td[key] to have it raise.")
def get_defaults_to_none(set_to_none: bool = True) -> bool:
    """Read `set_get_defaults_to_none`. The argument is not used."""
    return _GET_DEFAULTS_TO_NONE.value


@deprecated("get() returns None for a missing key. Write td[key] to have it raise.")
def set_get_defaults_to_none(set_to_none: bool = True) -> None:
    """With False, `get` and `get_at` raise KeyError for a missing key that has no default."""
    _GET_DEFAULTS_TO_NONE.value = bool(set_to_none)
    # The default argument itself is changed, so that other programs pay for no test in each read.
    containers = (TensorDict, LazyStackedTensorDict, TensorClass, TypedTensorDict)
    for owner in {base for cls in containers for base in cls.__mro__}:
        for name in vars(owner).keys() & {"get", "get_at"}:
            inspect.unwrap(vars(owner)[name]).__defaults__ = (None if set_to_none else NO_DEFAULT,)


@deprecated("Use to_module() to put tensors into a module.")
def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace an attribute of a module: with a parameter, a buffer if it was one, or plainly."""
    _set_tensor(vars(module), module, name, tensor)


@deprecated("Use to_module() to put tensors into a module.")
def set_tensor_dict(
    module_dict: dict[str, object], module: nn.Module, name: str, tensor: Tensor
) -> None:
    """The same as `set_tensor`, given also the `__dict__` of the module."""
    _set_tensor(module_dict, module, name, tensor)


def _set_tensor(plain: dict[str, object], module: nn.Module, name: str, tensor: Tensor) -> None:
    was_buffer = name in buffers_of(module)
    for store in (plain, parameters_of(module), buffers_of(module)):
        store.pop(name, None)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    elif was_buffer:
        buffers_of(module)[name] = tensor
    else:
        plain[name] = tensor


# Members of the containers.


@deprecated("Use load_memmap_().")
def load_(self: TensorCollection, prefix: PathLike, *args: Value, **kwargs: Value) -> Value:
    """The same as `load_memmap_`."""
    return TensorCollection.load_memmap_(self, prefix, *args, **kwargs)


def _quantized_cast(dtype: torch.dtype) -> Callable[..., Value]:
    @deprecated("A cast has no scale. Use apply() with torch.quantize_per_tensor.")
    def cast(self: TensorCollection, *, cast_filter: Value = NO_DEFAULT) -> Value:
        """Cast to a quantized dtype, which torch refuses for floating-point tensors."""
        return TensorCollection.to(self, dtype, cast_filter=cast_filter)

    return cast


@deprecated("Use get(key, as_nested_tensor=True).")
def get_nestedtensor(
    self: LazyStackedTensorDict,
    key: NestedKey,
    default: Value = NO_DEFAULT,
    *,
    layout: torch.layout | None = None,
) -> Value:
    """Nest the members' tensors. A tensor as `default` stands in for those that are missing."""
    if self._stack_dim_ != 0:
        raise RuntimeError(f"get_nestedtensor() needs stack_dim 0, but it is {self._stack_dim_}.")
    if not (default is NO_DEFAULT or isinstance(default, Tensor) or walk.has(self, as_path(key))):
        return default
    rows = [member.get(key, default) for member in self.tensordicts]
    return torch.nested.nested_tensor(rows, layout=layout)


@deprecated("Use keys().")
def valid_keys(self: LazyStackedTensorDict, *args: Value, **kwargs: Value) -> Value:
    """The same as `keys`."""
    return self.keys(*args, **kwargs)


def _hook(attribute: str) -> property:
    warned = deprecated("Pass the hook to the constructor of the lazy stack.")
    return property(
        warned(lambda self: getattr(self, attribute)),
        warned(lambda self, hook: setattr(self, attribute, hook)),
    )


@deprecated("Use maybe_to_stack().")
def from_nontensordata(cls: type[NonTensorStack], non_tensor: NonTensorData) -> Value:
    """Give each element of an entry a value of its own."""
    return non_tensor.maybe_to_stack()


# Members of the modules.


class _Fallback(Generic[T]):
    """A computed attribute that yields to one of the instance, or of the module that it wraps."""

    def __init__(self, compute: Callable[[Value], T]) -> None:
        self.compute = compute

    def __get__(self, module: TensorDictModule | None, owner: type) -> object:
        if module is None:
            return self
        try:
            return module.__getattr__(self.compute.__name__)
        except AttributeError:
            return self.compute(module)


@deprecated("A module may lie on several devices. Read that of a parameter.")
def device(self: TensorDictModule) -> torch.device:
    """The device of the first parameter, or else the CPU."""
    return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))


@deprecated("It only recognises the modules that functorch.make_functional made.")
def is_functional(self: TensorDictModule) -> bool:
    """Whether the wrapped module takes its parameters as an argument."""
    return type(self.module).__name__ in ("FunctionalModule", "FunctionalModuleWithBuffers")


@deprecated("Use get_dist_params().")
def det_part(self: ProbabilisticTensorDictSequential) -> TensorDictSequential:
    """A sequence of all modules but the last."""
    return TensorDictSequential(*list(self)[:-1])


MEMBERS: dict[object, dict[str, object]] = {
    TensorCollection: {
        "load_": load_,
        "qint8": _quantized_cast(torch.qint8),
        "qint32": _quantized_cast(torch.qint32),
        "quint8": _quantized_cast(torch.quint8),
        "quint4x2": _quantized_cast(torch.quint4x2),
    },
    LazyStackedTensorDict: {
        "get_nestedtensor": get_nestedtensor,
        "valid_keys": valid_keys,
        "hook_in": _hook("_hook_in_"),
        "hook_out": _hook("_hook_out_"),
    },
    NonTensorStack: {"from_nontensordata": classmethod(from_nontensordata)},
    functional_modules: {"set_tensor": set_tensor, "set_tensor_dict": set_tensor_dict},
    TensorDictModule: {"device": _Fallback(device), "is_functional": _Fallback(is_functional)},
    ProbabilisticTensorDictSequential: {"det_part": _Fallback(det_part)},
}
