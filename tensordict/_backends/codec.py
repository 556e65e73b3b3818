"""Tensors and Python values as bytes."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._core.layout import numel
from tensordict._core.types import Shape, Value
from tensordict._io import values as forms
from tensordict._pickle import pickled_as

Values: TypeAlias = NDArray[np.object_]

# A pickle ends at its STOP code, so that PyPI's tensordict does not see what follows it.
_EXACT = b"\n#exact:"


@pickled_as("Codec")
class Codec:
    """Writes plain values as JSON, and others as a pickle followed, if it can, by exact JSON.

    With `allow_pickle=None` the only pickles that it loads are those that it made itself.
    """

    def __init__(self, allow_pickle: bool | None) -> None:
        self.allow_pickle: bool | None = allow_pickle
        self.own: set[bytes] = set()

    def dump(self, values: Values, key: str) -> bytes:
        """Encode one value, or nested lists of the values of the rows."""
        value = values.tolist()
        if forms.is_plain(value):
            return json.dumps(value).encode()
        data = forms.pickled(value, key)
        with contextlib.suppress(forms.NotEncodableError):
            return data + _EXACT + json.dumps(forms.encode(value)).encode()
        self.own.add(hashlib.sha256(data).digest())
        return data

    def load(self, data: bytes, shape: Shape, where: str) -> Values:
        """Undo `dump`. Spaces may follow the data."""
        rows = [self._parse(data.rstrip(b" "), where)]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in rows):
                raise forms.damaged(where, f"it does not hold values of shape {list(shape)}")
            rows = [value for row in rows for value in row]
        return as_values(rows, shape)

    def _parse(self, data: bytes, where: str) -> Value:
        if not is_pickle(data):
            return forms.parse_json(data, where)
        if not data.endswith(b".") and _EXACT in data:
            return forms.decode(forms.parse_json(data.rpartition(_EXACT)[2], where), where)
        own = self.allow_pickle is None and hashlib.sha256(data).digest() in self.own
        return forms.unpickled(data, own or self.allow_pickle, where)


def is_pickle(data: bytes) -> bool:
    """Whether encoded values start with a pickle, and not with JSON."""
    return data.startswith(b"\x80")


def as_values(items: Sequence[Value], shape: Shape) -> Values:
    """An array of objects, which may themselves be lists or arrays."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def tensor_from(data: bytes | memoryview, shape: Shape, dtype: torch.dtype, where: str) -> Tensor:
    """Copy bytes into a new tensor."""
    expected = numel(shape) * dtype.itemsize
    if len(data) != expected:
        raise forms.damaged(where, f"it has {len(data)} bytes, but its shape needs {expected}")
    return tensor_over(memoryview(bytearray(data)), shape, dtype)


def tensor_over(memory: memoryview, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The tensor that lies in memory which nobody else has."""
    if not memory.nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(shape)
