"""`Wrapper`: a container that stands for another, and delegates only the primitives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from tensordict._core.batchop import BatchOp
from tensordict._core.index import BatchIndex
from tensordict._core.node import Changes, Described, Entry, EntryInfo, Node, Plan, Reason, Route
from tensordict._core.types import Names, Shape, Value


class Wrapper(Node):
    """Holds another container as `_source_`, which has the entries, the layout and the lock."""

    _source_: Node  # pyright: ignore[reportIncompatibleVariableOverride]  # Never None here.

    # To a checker these stay the plain attributes that Node declares. Nothing assigns them on a
    # wrapper: algorithms go through `unwrapped` or `_set_layout_`.
    if not TYPE_CHECKING:
        _entries_ = property(lambda self: self._source_._entries_)
        _shape_ = property(lambda self: self._source_._shape_)
        _device_ = property(lambda self: self._source_._device_)
        _names_ = property(lambda self: self._source_._names_)
        _locked_ = property(lambda self: self._source_._locked_)
        _members_ = property(lambda self: self._source_._members_)
        _stack_dim_ = property(lambda self: self._source_._stack_dim_)
        _backing_ = property(lambda self: self._source_._backing_)

    def _adopt_(self, source: Node) -> Self:
        """Point a new instance at its source, past any `__setattr__`."""
        object.__setattr__(self, "_source_", source)
        return self

    def _wrap_(self, source: Node, reason: Reason = Reason.REBUILD) -> Self:
        return object.__new__(type(self))._adopt_(source)

    def _keys_(self) -> Collection[str]:
        return self._source_._keys_()

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        return self._source_._read_(key, index)

    def _describe_(self, key: str) -> Entry | EntryInfo:
        return self._source_._describe_(key)

    def _bind_(self, key: str, entry: Entry) -> None:
        self._source_._bind_(key, entry)

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        self._source_._write_(key, index, value)

    def _delete_(self, key: str) -> None:
        self._source_._delete_(key)

    def _allocate_(self, key: str, shape: Shape, like: Tensor) -> None:
        self._source_._allocate_(key, shape, like)

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        self._source_._set_layout_(shape, device, names)

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        return self._source_._read_all_(index)

    def _has_(self, key: str) -> bool:
        return self._source_._has_(key)

    def _describe_all_(self) -> Mapping[str, Described]:
        return self._with_classes_(self._source_._describe_all_())

    def _classify_all_(self) -> Mapping[str, Described]:
        return self._with_classes_(self._source_._classify_all_())

    def _with_classes_(self, described: Mapping[str, Described]) -> Mapping[str, Described]:
        """Let `_describe_` give a class to the plain containers, as that of a subclass may."""
        plain = [
            key
            for key, entry in described.items()
            if type(entry) is not Tensor
            and isinstance(entry, Node)
            and entry._source_ is None
            and not entry._is_leaf_
        ]
        return {**described, **{key: self._describe_(key) for key in plain}} if plain else described

    def _change_(self, changes: Changes) -> None:
        self._source_._change_(changes)

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        self._source_._modify_(key, change)

    def _commit_(self, plan: Plan) -> None:
        self._source_._commit_(plan)

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        self._source_._transact_(make_plan)

    def _check_cast_(self, key: str, value: Tensor, dtype: torch.dtype) -> None:
        self._source_._check_cast_(key, value, dtype)

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        return self._source_._admit_(key, value, route)

    def _check_changes_(self, changes: Changes) -> None:
        self._source_._check_changes_(changes)

    def _check_write_(self, key: str, index: BatchIndex | None, values: Node) -> None:
        self._source_._check_write_(key, index, values)

    def _take_(self, key: str) -> Entry:
        return self._source_._take_(key)

    def _subscript_(self, index: BatchIndex) -> Self:
        return self._wrap_(self._source_._subscript_(index))

    def _index_(self, index: BatchIndex) -> Self:
        return self._wrap_(self._source_._index_(index))

    def _transform_(self, op: BatchOp) -> Self:
        return self._wrap_(self._source_._transform_(op))

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        return self._wrap_(self._source_._map_(fn, views, device))
