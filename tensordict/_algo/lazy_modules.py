"""Stacked parameters of lazy modules, whose shapes only a first call under `torch.vmap` tells.

Until then the stack has shape `(rows, 0)`, so that it can go wherever a tensor can.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn.modules.lazy import LazyModuleMixin


def placeholder(tensor: Tensor) -> Tensor:
    """An empty tensor in place of an uninitialised one, and any other as it is."""
    if not nn.parameter.is_lazy(tensor):
        return tensor
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def for_module(module: nn.Module, name: str, row: Tensor) -> Tensor:
    """What a module gets for one row: for an empty stack, a tensor that it can materialise."""
    if not isinstance(module, LazyModuleMixin) or not _functorch.is_batchedtensor(row):
        return row
    stack = _functorch.get_unwrapped(row)
    # A view of the stack would not pass the new shape on to it.
    if stack.shape[1:] != (0,) or stack._base is not None:
        return row
    trained = isinstance(stack, nn.Parameter)
    stand_in = nn.UninitializedParameter() if trained else nn.UninitializedBuffer()
    level = _functorch.maybe_get_level(row)
    stand_in.__dict__["materialize"] = functools.partial(_materialize, module, name, stack, level)
    return stand_in


def _materialize(
    module: nn.Module,
    name: str,
    stack: Tensor,
    level: int,
    shape: Sequence[int],
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    with torch._C._DisableFuncTorch():
        stack.data = stack.new_empty((len(stack), *shape), device=device, dtype=dtype)
    row = _functorch._add_batch_dim(stack, 0, level)
    for store in (module._parameters, module._buffers, module.__dict__):
        if name in store:
            store[name] = row  # type: ignore[assignment]  # torch.func also puts tensors among parameters.
