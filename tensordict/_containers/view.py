"""`RowView`: some rows of another container, which it reads and writes on demand."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Self, SupportsIndex, cast

import torch
from torch import Tensor

from tensordict._containers.base import TensorDictBase
from tensordict._core import errors
from tensordict._core.batchop import follow_names
from tensordict._core.entries import stacked
from tensordict._core.index import BatchIndex, check_bounds, normalize
from tensordict._core.index import compose as compose
from tensordict._core.node import (
    Changes,
    Entry,
    EntryInfo,
    N,
    Node,
    Plan,
    Reason,
    kind_of,
    unwrapped,
)
from tensordict._core.types import Index, Names, Shape, Value
from tensordict._tree import walk
from tensordict._tree.write import coerce, rows


class RowView(TensorDictBase):
    """The rows of a container that an index selects. Every write to it goes to that container.

    Setting a key copies the value into these rows. A new key is added to the container, with
    zeros or None in its other rows. Keys cannot be removed. A pickle holds the rows themselves.

    Args:
        source: Any container.
        idx: An index of its batch dimensions.
    """

    def __init__(self, source: Node, idx: Index | BatchIndex) -> None:
        index = idx if isinstance(idx, BatchIndex) else normalize(idx, source._shape_)
        if not index.basic:
            check_bounds(index, source._shape_)
            index = _detached(index)
        self._whole_: Node = source
        self._rows_: BatchIndex = index
        self._children_: dict[str, Node] = {}
        self._shape_ = index.shape + source._shape_[index.ndim :]
        self._device_ = source._device_
        self._names_ = follow_names(source._names_, index.ndim, index.dims)

    def _keys_(self) -> Collection[str]:
        return self._whole_._keys_()

    def _has_(self, key: str) -> bool:
        return self._whole_._has_(key)

    def _describe_(self, key: str) -> Entry | EntryInfo:
        found = self._whole_._describe_(key)
        if (child := walk.as_child(found)) is not None:
            return self._child_(key, child)
        kind = kind_of(found)
        if not (kind.has_rows and kind.is_regular):  # Only these rows can say what they are.
            return self._read_(key)
        shape = self._rows_.shape + walk.entry_shape(found)[self._rows_.ndim :]
        if isinstance(found, Node):
            return EntryInfo(shape, None, None, type(found))
        return EntryInfo(shape, found.dtype, found.device, walk.class_of(found))

    def _child_(self, key: str, child: Node) -> Node:
        if self._rows_.basic and stacked.is_unlike(child):
            return child._index_(self._rows_)  # Views of the members, which cannot be read as one.
        known = self._children_.get(key)
        if known is None or cast("RowView", unwrapped(known))._whole_ is not unwrapped(child):
            known = self._children_[key] = view_of(child, self._rows_)
        return known

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        child = walk.as_child(self._whole_._describe_(key))
        if child is not None and index is None:
            return self._child_(key, child)
        return self._whole_._read_(key, self._within_(index))

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        return self._whole_._read_all_(self._within_(index))

    def _within_(self, index: BatchIndex | None) -> BatchIndex:
        """An index of these rows, as an index of the whole container."""
        return self._rows_ if index is None else compose(self._rows_, index, self._whole_._shape_)

    def _check_changes_(self, changes: Changes) -> None:
        super()._check_changes_(changes)
        self._plan_(changes)

    def _plan_(self, changes: Changes) -> Plan:
        removed = [key for key, entry in changes.items() if entry is None and key in self._keys_()]
        if removed:
            raise RuntimeError(
                f"Cannot remove {errors.listing(removed)} from some rows only. Remove it from the "
                "whole container, or work on a to_tensordict() copy of the rows."
            )
        values = {key: entry for key, entry in changes.items() if entry is not None}
        for key, entry in values.items():
            if isinstance(entry, Tensor) and key in self._keys_():
                self._check_shape_(key, entry)
        writer = rows.RowWriter([], rows.Missing.CREATE)
        writer.container(self._whole_, self._rows_, values, ())
        return writer.plan

    def _check_shape_(self, key: str, tensor: Tensor) -> None:
        """A value that is set must read back as it is, so it cannot be broadcast."""
        found = self._describe_(key)
        if not walk.is_tensor(found) or walk.entry_shape(found) != walk.entry_shape(tensor):
            raise errors.DimensionError(
                f"Cannot set a tensor of shape {list(walk.entry_shape(tensor))} at key {key!r} of "
                f"a row view, which writes in place into a {walk.class_of(found).__name__} of "
                f"shape {list(walk.entry_shape(found))}. Work on a to_tensordict() copy of the "
                "rows."
            )

    def _change_(self, changes: Changes) -> None:
        self._commit_(self._plan_(changes))

    def _bind_(self, key: str, entry: Entry) -> None:
        self._change_({key: entry})

    def _delete_(self, key: str) -> None:
        self._change_({key: None})

    def _check_write_(self, key: str, index: BatchIndex | None, values: Node) -> None:
        self._whole_._check_write_(key, self._within_(index), values)

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        rows.write(self._whole_, self._within_(index), {key: value}, rows.Missing.RAISE)

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        self._commit_([(Node._modify_, self, key, change)])

    def _commit_(self, plan: Plan) -> None:
        self._whole_._commit_(plan)

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        self._whole_._transact_(make_plan)

    def _check_cast_(self, key: str, value: Tensor, dtype: torch.dtype) -> None:
        self._whole_._check_cast_(key, value, dtype)

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        if shape != self._shape_:
            raise errors.DimensionError(
                f"A row view has batch size {list(self._shape_)}, which cannot become "
                f"{list(shape)}. Work on a to_tensordict() copy of the rows."
            )
        super()._set_layout_(shape, device, names)

    def _subscript_(self, index: BatchIndex) -> Self:
        return cast("Self", RowView(self, index))

    def _index_(self, index: BatchIndex) -> Self:
        return self._subscript_(index) if index.basic else super()._index_(index)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Value, ...]:
        return coerce.shallow_copy(self).__reduce_ex__(protocol)


def view_of(node: N, index: BatchIndex) -> N:
    """A row view in the class of a typed container."""
    if node._source_ is None:
        return cast("N", RowView(node, index))
    return node._wrap_(RowView(unwrapped(node), index), Reason.SHELL)


def _detached(index: BatchIndex) -> BatchIndex:
    """The index with copies of its tensors, which their owner may go on to change."""
    items = tuple([item.clone() if isinstance(item, Tensor) else item for item in index.items()])
    at = items[0] if len(items) == 1 else items
    return BatchIndex(at, index.ndim, index.shape, index.dims, index.basic)
