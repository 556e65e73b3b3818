"""Containers as plain Python objects."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Literal, NamedTuple, SupportsIndex, TypeAlias

from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import nest
from tensordict._core.entries.non_tensor import NonTensorNode, clone_tensor
from tensordict._core.index import normalize
from tensordict._core.node import Entry, Node, unwrapped
from tensordict._core.types import Value
from tensordict._pickle import pickled_as
from tensordict._tree import split
from tensordict._tree.linked import LinkedList
from tensordict._tree.write import rows

TensorForm: TypeAlias = bool | Literal["numpy"]


class Style(NamedTuple):
    """The options of `to_dict` and `tolist`."""

    retain_none: bool = True
    tensors: TensorForm = False
    lists_first: bool = False


def to_dict(node: Node, style: Style) -> dict[str, Value]:
    """Nested dicts, by default around the same tensors."""
    result: dict[str, Value] = {}
    for key, entry in node._read_all_().items():
        value: Value = entry
        if isinstance(entry, Tensor):
            value = _converted(entry, style.tensors) if style.tensors else entry
        elif isinstance(entry, NonTensorNode):
            value = nest(entry._flat_(), entry._shape_) if style.lists_first else entry._plain_()
        else:
            value = to_list(entry, style) if style.lists_first else to_dict(entry, style)
        if value is not None or style.retain_none:
            result[key] = value
    if style.retain_none and node._is_tensorclass_:
        result.update(dict.fromkeys(node._unset_fields_()))
    return result


def to_list(node: Node, style: Style | None) -> Value:
    """Nested lists of the elements of a batch: dicts, or containers if there is no style."""
    if not node._shape_:
        return (
            node if style is None else to_dict(node if node._members_ else unwrapped(node), style)
        )
    return [
        to_list(row, style) for row in split.unbind(node if style is None else unwrapped(node), 0)
    ]


class LinkedRows(LinkedList):
    """The rows of a container, as a list whose item assignment writes to it."""

    def __setitem__(self, index: SupportsIndex | slice, value: Value) -> None:
        node = self._holder
        assert node is not None
        if isinstance(index, slice):
            for position, row in zip(range(len(self))[index], list(value), strict=True):
                self[position] = row
            return
        _write_rows(node, (index,), value)
        list.__setitem__(self, index, value)


def _write_rows(node: Node, position: tuple[SupportsIndex, ...], value: Value) -> None:
    if isinstance(value, list):
        for at, row in enumerate(value):
            _write_rows(node, (*position, at), row)
    else:
        rows.write(node, normalize(position, node._shape_), value, rows.Missing.CREATE)


def to_tensordict(node: Node, retain_none: bool = False, copies: bool = True) -> Node:
    """A copy made of plain, dense containers. Without `copies`, the leaves are shared."""
    if isinstance(node, NonTensorNode):
        return node._map_(clone_tensor) if copies else node
    source = unwrapped(node)
    if copies and source._members_ is None and type(source._entries_) is not dict:
        source, copies = source._map_(clone_tensor), False  # A file need not copy what it reads.
    entries: dict[str, Entry] = {}
    for key, entry in source._read_all_().items():
        if isinstance(entry, Node):
            entries[key] = to_tensordict(entry, retain_none, copies)
        else:
            entries[key] = entry.clone() if copies else entry
    if retain_none and node._is_tensorclass_:
        entries.update(
            {key: non_tensor.single(None, node._shape_) for key in node._unset_fields_()}
        )
    return build.dense(entries, node._shape_, node._device_, node._names_)


def to_namedtuple(node: Node, kind: Callable[..., Value] | None, nested: bool = False) -> Value:
    """Named tuples around the same tensors. A nested one has `kind` if that takes its keys."""
    values: dict[str, Value] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, NonTensorNode):
            values[key] = entry._plain_()
        else:
            values[key] = to_namedtuple(entry, kind, True) if isinstance(entry, Node) else entry
    if kind is not None:
        for given in ({**dict.fromkeys(node._unset_fields_()), **values}, values):
            if _takes(kind, given):
                return kind(**given)
    if kind is None or nested:
        return _generic_tuple(tuple(values), tuple(values.values()))
    raise TypeError(
        f"dest_cls takes {list(inspect.signature(kind).parameters)}, but the keys are "
        f"{list(values)}."
    )


def _takes(kind: Callable[..., Value], values: dict[str, Value]) -> bool:
    try:
        inspect.signature(kind).bind(**values)
    except TypeError:
        return False
    return True


@pickled_as("generic_tuple")
def _generic_tuple(names: tuple[str, ...], values: tuple[Value, ...]) -> Value:
    return _generic_class(names)(*values)


@functools.lru_cache(maxsize=256)
def _generic_class(names: tuple[str, ...]) -> Value:
    """One class for each set of keys. It has no name to import, so it pickles by its fields."""

    def reduce(self: tuple[Value, ...]) -> Value:
        return _generic_tuple, (names, tuple(self))

    fields = collections.namedtuple("GenericDict", names)  # type: ignore[misc]  # The fields are data.
    return type("GenericDict", (fields,), {"__slots__": (), "__reduce__": reduce})


def _converted(tensor: Tensor, form: TensorForm) -> Value:
    if tensor.is_nested:
        parts = [_converted(row, form) for row in tensor.unbind()]
        return tuple(parts) if form == "numpy" else parts
    return tensor.numpy() if form == "numpy" else tensor.tolist()
