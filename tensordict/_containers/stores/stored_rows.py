"""`StoredRows`: rows that were read into memory, and still stand for those in the store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, SupportsIndex, cast

from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core import errors
from tensordict._core.index import BatchIndex, compose
from tensordict._core.node import Changes, Entry, Node, Plan, as_child, unwrapped
from tensordict._core.types import Value
from tensordict._tree.write import coerce

if TYPE_CHECKING:
    from tensordict._containers.stores.external import ExternalTensorDict


class _Entries(dict[str, Entry]):
    """Shortcuts that change tensors behind a container's back are taken only for a plain dict."""


class StoredRows(TensorDict):
    """What an int or a slice selects from a store, as it was at one moment.

    As with a view in memory, its in-place methods write to the store too, and an entry that has
    been replaced no longer belongs to the store.
    """

    _keeps_class_: bool = False
    _store_: ExternalTensorDict
    _rows_: BatchIndex
    _linked_: dict[str, Entry]

    def _is_linked_(self, key: str) -> bool:
        return self._linked_.get(key) is self._entries_[key]

    def _within_(self, index: BatchIndex | None) -> BatchIndex:
        return self._rows_ if index is None else compose(self._rows_, index, self._store_._shape_)

    def _check_changes_(self, changes: Changes) -> None:
        if self._locked_:
            raise RuntimeError(
                f"Cannot modify locked TensorDict: these rows were read from a store, which would "
                f"not see {errors.listing(changes)} change. Write to it with set_() or "
                "store[index] = ..., or call copy() to get rows that you can change in memory."
            )

    def _commit_(self, plan: Plan) -> None:
        if self._store_._session_.closed:  # Rows outlive it, and can still change in memory.
            super()._commit_(plan)
        else:
            self._store_._commit_(plan)

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        if self._is_linked_(key):
            self._store_._write_(key, self._within_(index), value)
        self._store_._afterwards_(functools.partial(super()._write_, key, index, value))

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        if self._is_linked_(key):
            self._store_._commit_([(self._modify_stored_, key, change)])
        else:
            self._store_._afterwards_(functools.partial(super()._modify_, key, change))

    def _modify_stored_(self, key: str, change: Callable[[Tensor], object]) -> None:
        # Read again, so that what others wrote in the meantime is not undone.
        tensor = self._store_._read_(key, self._rows_)
        assert isinstance(tensor, Tensor)
        change(tensor)
        self._write_(key, None, tensor)

    def _index_(self, index: BatchIndex) -> Self:
        rows = super()._index_(index)
        if index.basic:
            linked = [key for key in self._entries_ if self._is_linked_(key)]
            link(rows, self._store_, self._within_(index), linked)
        return rows

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Value, ...]:
        return coerce.shallow_copy(self).__reduce_ex__(protocol)


def link(
    rows: Node, store: ExternalTensorDict, index: BatchIndex, keys: list[str] | None = None
) -> Node:
    """Tie rows that were just read, and the containers in them, to where they came from."""
    entries = rows._entries_
    if keys is None:
        for key, entry in entries.items():
            if (child := as_child(entry)) is not None:
                below = cast("ExternalTensorDict", unwrapped(cast("Node", store._describe_(key))))
                link(unwrapped(child), below, index)
    rows.__class__ = StoredRows
    assert isinstance(rows, StoredRows)
    rows._store_, rows._rows_, rows._entries_ = store, index, _Entries(entries)
    rows._linked_ = dict(entries) if keys is None else {key: entries[key] for key in keys}
    return rows
