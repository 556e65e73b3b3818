"""Turning Python numbers, lists of them and NumPy arrays into tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._core.errors import show_key
from tensordict._core.types import KeyPath, Value

NUMBERS = (int, float, complex, np.number, np.bool_)


def as_tensor(value: object, dtype: torch.dtype | None, path: KeyPath) -> Tensor:
    """Convert a value that is to be written into a tensor of this dtype."""
    if isinstance(value, Tensor):
        return value
    tensor = as_numbers(value)
    if tensor is None:
        raise TypeError(f"Key {show_key(path)} holds a tensor, but got a {type(value).__name__}.")
    rounded = dtype is torch.float64 and tensor.dtype is not dtype  # To the default dtype.
    if rounded and isinstance(value, (float, list, tuple)):
        return torch.as_tensor(value, dtype=dtype)
    return tensor


def as_numbers(value: object) -> Tensor | None:
    """Convert numbers, numeric arrays and regular lists of them. Anything else gives None."""
    if isinstance(value, (np.ndarray, np.generic)):
        return from_numpy(np.asarray(value))
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return _from_sequence(value)
    if not isinstance(value, NUMBERS) or (type(value) is int and not -(2**63) <= value < 2**63):
        return None
    return torch.tensor(value)


def from_numpy(array: NDArray[Any]) -> Tensor | None:
    """Share a numeric array with a tensor, or copy it where torch cannot share."""
    if array.dtype.kind not in "biufc":
        return None
    regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (regular and array.dtype.isnative and array.flags.writeable):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_sequence(items: Sequence[Value]) -> Tensor | None:
    first: Value = items
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if isinstance(first, (Tensor, np.ndarray)):
        rows = [item if isinstance(item, Tensor) else as_numbers(item) for item in items]
        same = [
            row for row in rows if row is not None and row.shape == getattr(rows[0], "shape", 0)
        ]
        return torch.stack(same) if len(same) == len(rows) else None
    if not isinstance(first, (*NUMBERS, list, tuple)):
        return None
    try:
        return torch.tensor(items)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # Ragged, or not all numbers.
        return None
