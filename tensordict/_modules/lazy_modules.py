"""Stacked parameters of lazy modules, whose shapes only a first call under `torch.vmap` tells.

Until then the stack has shape `(rows, 0)`, so that it can go wherever a tensor can, and
`nn.parameter.is_lazy` holds for it.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from tensordict._pickle import pickled_as
from tensordict._torch import functorch
from tensordict._torch.modules import buffers_of, parameters_of
from tensordict._torch.tensors import base_of


class _EmptyStack:
    """Takes back the refusals of an uninitialised tensor, since an empty stack has a shape."""

    shape = Tensor.shape
    __torch_function__ = vars(nn.Parameter)["__torch_function__"]

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> tuple[Any, ...]:  # Any: a tensor.
        return empty_stack, (self.detach(), isinstance(self, nn.Parameter), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return empty_stack(*copy.deepcopy(self.__reduce_ex__(2)[1], memo))


class UninitializedParameters(_EmptyStack, nn.UninitializedParameter):
    """The stacked parameters of lazy modules that have not been called."""


class UninitializedBuffers(_EmptyStack, nn.UninitializedBuffer):
    """The stacked buffers of lazy modules that have not been called."""


@pickled_as("empty_stack", safe=True)
def empty_stack(stacked: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    """Mark a stack of placeholders as uninitialised."""
    tensor: Tensor = nn.Parameter(stacked, requires_grad) if is_parameter else nn.Buffer(stacked)
    _become(tensor, UninitializedParameters if is_parameter else UninitializedBuffers)
    return tensor


def _become(tensor: Tensor, kind: type[Tensor]) -> None:
    tensor.__class__ = kind  # As torch does when it initialises one, since optimizers hold it.


def placeholder(tensor: Tensor) -> Tensor:
    """An empty tensor in place of an uninitialised one, and any other as it is."""
    if not nn.parameter.is_lazy(tensor):
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def awaits_shape(row: Tensor) -> bool:
    """Say whether a tensor is one row of an empty stack."""
    if not functorch.is_vmap_row(row):
        return False
    stack = functorch.behind(row)
    # A view of the stack would not pass the new shape on to it.
    return stack.shape[1:] == (0,) and base_of(stack) is None


def initialize_later(module: nn.Module) -> None:
    """Have the first call of a lazy module fill the stacks whose rows it then holds."""
    module.__dict__["initialize_parameters"] = functools.partial(_initialize, module)


def _initialize(module: Any, *args: object, **kwargs: object) -> None:
    # Any: `initialize_parameters` is only a convention of lazy modules.
    del module.initialize_parameters
    held = {**parameters_of(module), **buffers_of(module)}
    rows = {n: t for n, t in held.items() if t is not None and functorch.is_vmap_row(t)}
    stacks = {name: functorch.behind(row) for name, row in rows.items()}
    made: dict[str, list[Tensor]] = {n: [] for n, row in rows.items() if awaits_shape(row)}
    if not made:
        module.initialize_parameters(*args, **kwargs)
        return
    # Outside vmap, and row by row, each gets the values that a module of its own would.
    with functorch.outside_transforms(), torch.no_grad():
        for position in range(len(stacks[next(iter(made))])):
            for name, tensors in made.items():
                tensors.append(_uninitialized_like(stacks[name]))
            for name, stack in stacks.items():
                _put(module, name, made[name][-1] if name in made else stack[position])
            module.initialize_parameters(*args, **kwargs)
        for name, tensors in made.items():
            stack = stacks[name]
            stack.data = torch.stack(tensors)
            _become(stack, nn.Parameter if isinstance(stack, nn.Parameter) else Tensor)
    for name, row in rows.items():
        _put(module, name, functorch.as_row_like(stacks[name], row) if name in made else row)


def _uninitialized_like(stack: Tensor) -> Tensor:
    trained = isinstance(stack, nn.Parameter)
    # Any: torch's stubs give these constructors the wrong parameters.
    kind: Any = nn.UninitializedParameter if trained else nn.UninitializedBuffer
    tensor: Tensor = kind(False, device=stack.device, dtype=stack.dtype)
    return tensor


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    store = buffers_of(module) if name in buffers_of(module) else parameters_of(module)
    store[name] = tensor
