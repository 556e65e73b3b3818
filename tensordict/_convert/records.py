"""NumPy structured arrays, in both directions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tensordict._core import numbers
from tensordict._core.entries import non_tensor
from tensordict._core.errors import show_key
from tensordict._core.node import Described, Entry, Node, kind_of
from tensordict._core.types import KeyPath
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.rebuild import fold

_MIN_TEXT_WIDTH = 10  # Leaves room to write another short string into the array.


def from_struct_array(array: NDArray[Any], wanted: LayoutRequest) -> Node:
    """One entry for each field. Numeric fields share the array's memory where torch can."""
    if not isinstance(array, (np.ndarray, np.void)) or array.dtype.names is None:
        found = f"dtype {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"Expected a NumPy array with named fields, but got {found}.")
    fields = {name: _entry_of(np.asarray(array[name])) for name in array.dtype.names}
    return wanted.build(fields, array.shape)


def to_struct_array(node: Node) -> NDArray[Any]:
    """Copy a container into an array whose shape is the batch size."""
    return fold(node, _array_of, _record_of)


def _record_of(path: KeyPath, node: Node, fields: dict[str, NDArray[Any]]) -> NDArray[Any]:
    ndim = len(node._shape_)
    array = np.empty(node._shape_, [(key, a.dtype, a.shape[ndim:]) for key, a in fields.items()])
    for key, field in fields.items():
        array[key] = field
    return array


def _entry_of(field: NDArray[Any]) -> Entry:
    if field.dtype.names is not None:
        return from_struct_array(field, LayoutRequest())
    tensor = numbers.from_numpy(field)
    if tensor is not None:
        return tensor
    # tolist() would turn a date with nanoseconds into a bare int.
    values = list(field.ravel()) if field.dtype.kind in "mM" else field.ravel().tolist()
    return non_tensor.per_row(values, field.shape)


def _array_of(path: KeyPath, holder: Node, entry: Described) -> NDArray[Any]:
    kind = kind_of(entry)
    if isinstance(entry, Node):
        values = kind.elements(entry)
        if all(isinstance(value, str) for value in values):
            width = max([_MIN_TEXT_WIDTH, *map(len, values)])
            return np.array(values, f"U{width}").reshape(entry._shape_)
        return np.fromiter(values, object, len(values)).reshape(entry._shape_)
    if not (isinstance(entry, Tensor) and kind.is_regular and kind.has_rows):
        raise ValueError(
            f"Key {show_key(path)} has no value of one shape for each row, so it cannot be a field "
            "of a structured array. Pad, expand or exclude it."
        )
    return entry.numpy(force=True)
