"""What `torch.vmap` and the other transforms of `torch.func` are doing to a tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch

_native: Any = vars(torch._C)["_functorch"]  # Any: not every checker finds this submodule.

transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether the caller runs inside `vmap`, `grad` or another transform."""

is_vmap_row: Callable[[Tensor], bool] = _native.is_batchedtensor
"""Whether a tensor stands for each row of another one, inside `vmap`."""

behind: Callable[[Tensor], Tensor] = _native.get_unwrapped
"""The tensor that a transform has wrapped: for a row of `vmap`, all rows."""

outside_transforms: Callable[[], contextlib.AbstractContextManager[object]] = (
    pyfunctorch.temporarily_clear_interpreter_stack
)
"""A block that runs as if no transform were active."""


def as_it_is(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A block in which no transform takes hold of a tensor that none has wrapped."""
    if torch.compiler.is_compiling() or _native.is_functorch_wrapped_tensor(tensor):
        return contextlib.nullcontext()
    return torch._C._DisableFuncTorch()


def as_row_like(rows: Tensor, like: Tensor) -> Tensor:
    """Map `rows` along its first dimension, in the `vmap` that `like` belongs to."""
    row: Tensor = _native._add_batch_dim(rows, 0, _native.maybe_get_level(like))
    return row


def each_row(tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Map tensors along a dimension in the innermost `vmap`, as it does with its arguments."""
    level, wrap = _native.current_level(), _native._add_batch_dim
    return [wrap(tensor, dim, level) for tensor in tensors]


def all_rows(tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Undo `each_row`, as `vmap` does with its results."""
    level, size, unwrap = _native.current_level(), vmap_size(), _native._remove_batch_dim
    return [unwrap(tensor, level, size, dim) for tensor in tensors]


def varies_in_vmap(tensor: Tensor) -> bool:
    """Whether a tensor differs between the rows of the innermost `vmap`."""
    level = pyfunctorch.retrieve_current_functorch_interpreter().level()
    return _native._unwrap_batched(tensor, level)[1] is not None


def vmap_size() -> int:
    """How many rows the innermost `vmap` maps at once."""
    interpreter: Any = pyfunctorch.retrieve_current_functorch_interpreter()  # Any: that of a vmap.
    size: int = interpreter.batch_size()
    return size


def flat_integers(numbers: Tensor) -> list[int]:
    """Read a tensor of integers, even one that was made inside `torch.func.grad`."""
    while _native.is_gradtrackingtensor(numbers):
        numbers = behind(numbers)
    with torch._C._DisableFuncTorch():
        return numbers.flatten().tolist()
