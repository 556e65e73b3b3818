"""Containers from Python objects: dicts, lists, tuples, dataclasses, arrays and frames."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from tensordict._convert import frames, records
from tensordict._core import deprecations, errors, numbers
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import unnest
from tensordict._core.node import Entry, N, Node, Reason, kind_of
from tensordict._core.types import Value
from tensordict._tree import combine, walk
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.write import coerce

Make: TypeAlias = Callable[[Mapping[Any, Value], LayoutRequest], Node]

# Slots that higher layers fill when they are imported, as in `_core/build.py`.
as_tensorclass: Callable[..., Value]
"""The function `tensordict.from_dataclass`."""

open_hdf5: Callable[[Value, LayoutRequest], Node]
"""Takes an open `h5py.File`."""


def from_items(
    items: Mapping[Any, Value] | Node, wanted: LayoutRequest, model: Node | None = None
) -> Node:
    """A container of these items, each converted as by `from_any`.

    Args:
        items: The keys and values. A container gives itself.
        wanted: The layout of the result.
        model: A container whose non-tensor keys are kept as they are.
    """
    if isinstance(items, Node):
        return wanted.impose(items)
    if not isinstance(items, Mapping):
        raise TypeError(f"Expected a dict or a container, but got a {type(items).__name__}.")
    return wanted.build(_prepared(items, wanted, model, 0))


def from_any(obj: Value, wanted: LayoutRequest, make: Make = from_items) -> Value:
    """Convert by type. What stands for no container and is no list comes back as it is."""
    if isinstance(obj, Node):
        return wanted.impose(obj)
    if isinstance(obj, list):
        obj = _from_list(obj)
    if isinstance(obj, Tensor):
        return obj.to(device=wanted.device)
    if isinstance(obj, Node):
        return obj
    if is_instance(obj, "pandas", "DataFrame"):
        return frames.from_frame(obj, wanted)
    if isinstance(obj, np.ndarray) and obj.dtype.names is not None:
        return records.from_struct_array(obj, wanted)
    if is_instance(obj, "h5py", "File"):
        return open_hdf5(obj, wanted)  # noqa: F821  The slot is filled by now.
    items = _items_of(obj)
    return obj if items is None else make(items, wanted)


def from_rows(rows: Sequence[Value], wanted: LayoutRequest, lazy: bool | None, make: Make) -> Node:
    """Stack dicts or containers along a new first dimension."""
    shape, max_ndim = wanted.shape, wanted.max_ndim
    if max_ndim == 0 or (shape is not None and shape[:1] != (len(rows),)):
        asked = "batch_dims=0" if shape is None else f"batch_size={list(shape)}"
        raise errors.DimensionError(
            f"The first batch dimension is the list, which has {len(rows)} items, but got {asked}."
        )
    each = LayoutRequest(
        wanted.infers, max_ndim and max_ndim - 1, wanted.device, shape and shape[1:]
    )
    members = [each.impose(row) if isinstance(row, Node) else make(row, each) for row in rows]
    stacked = combine.lazy_stack(members, 0) if lazy else combine.stack(members, 0, lazy is None)
    return LayoutRequest(names=wanted.names).impose(stacked)


def with_classes_of(model: N, node: Node) -> N:
    """Give a new tree the classes that `model` has at the same keys."""
    for key in list(node._keys_()):
        child = walk.child_of(node, key)
        inner = None if child is None else walk.child_of(model, key)
        if inner is not None and child is not None and child._source_ is None:
            node._bind_(key, with_classes_of(inner, coerce.shallow_copy(child)))
        elif model._is_tensorclass_ and _is_none(node._read_(key)):
            node._delete_(key)
    # A TypedTensorDict checks no field here, so that some of its entries can be converted alone.
    return model._wrap_(node, Reason.INGEST if model._is_tensorclass_ else Reason.SHELL)


def positions_of(items: Sequence[Value]) -> dict[str, Value]:
    """The items of a tuple, under the keys "0", "1" and so on."""
    if not isinstance(items, (tuple, list)):
        raise TypeError(f"Expected a tuple, but got a {type(items).__name__}.")
    return {str(position): item for position, item in enumerate(items)}


def named_fields_of(items: tuple[Value, ...]) -> dict[str, Value]:
    """The fields of a named tuple, or of what `torch.max` and the like return."""
    names = getattr(items, "_fields", getattr(items, "__match_args__", None))
    if names is None or not isinstance(items, tuple):
        raise TypeError(
            f"Expected a named tuple, but got a {type(items).__name__}. from_any() takes any type."
        )
    return dict(zip(names, items, strict=True))


def dataclass_fields_of(obj: Value) -> dict[str, Value]:
    """The fields of a dataclass instance, without copying them."""
    if isinstance(obj, type) or not dataclasses.is_dataclass(obj):
        found = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
        raise TypeError(f"Expected an instance of a dataclass, but got {found}.")
    return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}


def records_as_dicts(value: Value) -> Value:
    """Turn named tuples and dataclass instances into dicts, at any depth of them and of dicts."""
    is_record = hasattr(value, "_fields") or not isinstance(value, (tuple, Node))
    items = _items_of(value) if is_record else None
    return value if items is None else {key: records_as_dicts(item) for key, item in items.items()}


def is_instance(obj: object, module: str, name: str) -> bool:
    """Test for a class of an optional library without importing it."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def _is_none(entry: Entry) -> bool:
    kind = kind_of(entry)
    return kind.is_constant(entry) and kind.plain(entry) is None


def _values_at(model: Node, key: Value) -> Node | None:
    """The non-tensor entry under `key`, if there is one. No tensor is read."""
    if not model._has_(key) or walk.is_tensor(model._describe_(key)):
        return None
    entry = model._read_(key)
    return entry if isinstance(entry, Node) and entry._is_leaf_ else None


def _prepared(
    items: Mapping[Any, Value], wanted: LayoutRequest, model: Node | None, depth: int
) -> dict[Any, Value]:
    """Rewrite values as `coerce.fill` should take them."""
    return {
        key: value if type(value) is Tensor else _value(key, value, wanted, model, depth)
        for key, value in items.items()
    }


def _value(
    key: Value, value: Value, wanted: LayoutRequest, model: Node | None, depth: int
) -> Value:
    if isinstance(value, Node):
        return coerce.shallow_copy(value) if wanted.infers else value
    if isinstance(value, (Tensor, str)):
        return value
    if isinstance(value, list):
        return _from_list(value) if model is None else _like(model, key, value)
    if model is not None and _values_at(model, key) is not None:
        return non_tensor.single(value, ())
    if isinstance(value, numbers.NUMBERS):
        # It has no batch dimension, and `to_dict` gives such a number for a non-tensor entry.
        return non_tensor.single(value, ()) if wanted.shape else value
    items = _items_of(value)
    if items is None:
        return from_any(value, LayoutRequest())
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep(key)
    return _prepared(items, wanted, None if model is None else walk.child_of(model, key), depth + 1)


def _like(model: Node, key: Value, values: list[Value]) -> Entry:
    entry = _values_at(model, key)
    if entry is None:
        return _from_list(values)
    if kind_of(entry).is_constant(entry):
        return non_tensor.single(values, ())
    return non_tensor.per_row(*unnest(values, len(entry._shape_)))


def _items_of(obj: Value) -> Mapping[Any, Value] | None:
    if isinstance(obj, Mapping):
        return obj if type(obj) is dict or not is_instance(obj, "h5py", "File") else None
    if isinstance(obj, tuple):
        if hasattr(obj, "_fields"):
            return named_fields_of(obj)
        if type(obj).__module__ == "torch.return_types":
            deprecations.warn(
                FutureWarning,
                f"A torch.return_types.{type(obj).__name__} gets the keys '0', '1' and so on. To "
                "use its field names, write from_namedtuple(). To keep the numbers, from_tuple().",
            )
        return positions_of(obj)
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return dataclass_fields_of(obj)
    return None


def _from_list(rows: list[Value]) -> Entry:
    """A tensor for a regular list of numbers, and a row for each item otherwise."""
    values, shape = unnest(rows)
    numeric = not values or isinstance(values[0], numbers.NUMBERS)
    tensor = numbers.as_numbers(rows) if numeric else None
    return non_tensor.per_row(values, shape) if tensor is None else tensor
