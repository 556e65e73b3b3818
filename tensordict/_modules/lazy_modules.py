"""Stacked parameters of lazy modules, whose shapes only a first call under `torch.vmap` tells.

Until then the stack has shape `(rows, 0)`, so that it can go wherever a tensor can.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tensordict._torch import functorch
from tensordict._torch.modules import buffers_of, parameters_of
from tensordict._torch.tensors import base_of


def placeholder(tensor: Tensor) -> Tensor:
    """An empty tensor in place of an uninitialised one, and any other as it is."""
    if not nn.parameter.is_lazy(tensor):
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def awaits_shape(module: nn.Module, row: Tensor | None) -> bool:
    """Say whether a lazy module is being given one row of an empty stack."""
    if not isinstance(module, LazyModuleMixin) or row is None or not functorch.is_vmap_row(row):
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
    made: dict[str, list[Tensor]] = {n: [] for n, row in rows.items() if awaits_shape(module, row)}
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
            stacks[name].data = torch.stack(tensors)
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
