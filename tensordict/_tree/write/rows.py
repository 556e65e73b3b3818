"""Writing into existing storage: whole entries, or the rows that an index selects."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, errors
from tensordict._core.entries import stacked
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.entries.kind import Destination
from tensordict._core.entries.tensor import PLAIN
from tensordict._core.errors import show_key, show_place
from tensordict._core.index import BatchIndex, along, check_bounds, compose, is_traced, normalize
from tensordict._core.keys import KeyTree
from tensordict._core.layout import numel
from tensordict._core.node import (
    Entry,
    Node,
    Plan,
    Reason,
    Route,
    as_child,
    entry_shape,
    kind_of,
    unwrapped,
)
from tensordict._core.numbers import NUMBERS, as_numbers, as_tensor
from tensordict._core.types import Index, KeyPath, Shape, Value
from tensordict._tree import structure, walk
from tensordict._tree.write import coerce, sources
from tensordict._tree.write.at_once import write_at_once
from tensordict._tree.write.exact import has_copies, plan_alike, plan_copies

_BASIC = (int, slice)
_Numbers = dict[torch.dtype, tuple[Tensor, Tensor]]  # One number, as given and as cast.


class Missing(enum.Enum):
    """What to do with a key that the destination lacks."""

    CREATE = enum.auto()  # Add it, with zeros or None in the other rows.
    RAISE = enum.auto()
    SKIP = enum.auto()


def write(
    node: Node,
    index: BatchIndex | None,
    value: Value,
    missing: Missing,
    keys: KeyTree | None = None,
    non_blocking: bool = False,
) -> None:
    """Validate a write, then make it. Without an index it writes whole entries."""

    def make_plan(plan: Plan) -> None:
        if index is not None and not index.basic:
            check_bounds(index, node._shape_)
        rest = value
        if keys is None and not non_blocking and isinstance(value, Node) and not is_traced():
            rest = plan_alike(plan, node, index, value)
            if rest is None:
                return
        writer = RowWriter(plan, missing, non_blocking)
        writer.whole_rows = index is not None
        writer.typed_value = isinstance(value, Node) and value._source_ is not None
        writer.container(node, index, rest, (), keys)
        if writer.skipped and not (writer.matched or has_copies(plan)):
            raise walk.not_found(node, writer.skipped)

    node._transact_(make_plan)


def write_whole_entry(
    node: Node, path: KeyPath, value: Value, missing: Missing, non_blocking: bool = False
) -> None:
    """Copy a value into the entry at `path`."""
    if not non_blocking and write_at_once(node, path, ..., value):
        return
    holder, key = walk.owner_of(node, path), path[-1]
    if holder is None or not holder._has_(key):  # Members may differ, or the error needs the root.
        write(node, None, nested_under(path, value), missing, None, non_blocking)
        return
    source = {key: value}
    holder._transact_(
        lambda plan: RowWriter(plan, missing, non_blocking).container(
            holder, None, source, path[:-1]
        )
    )


def write_entry(
    node: Node, path: KeyPath, index: Index, value: Value, non_blocking: bool = False
) -> None:
    """Write rows of the existing entry at `path`, with an index that may reach beyond the batch."""
    basic = type(index) in _BASIC or (
        type(index) is tuple and all([type(item) in _BASIC for item in index])
    )
    picks = type(index) is Tensor and index.dtype is torch.int64 and type(value) is Tensor
    if (basic or picks) and not non_blocking and write_at_once(node, path, index, value):
        return
    holder = walk.holder_of(node, path)
    holder._transact_(
        lambda plan: RowWriter(plan, Missing.RAISE, non_blocking).rows(holder, path, index, value)
    )


def cloned(source: Value) -> Value:
    """A source for `write` that shares no memory with the destination."""
    if isinstance(source, Node):
        return source._map_(clone_tensor)
    if isinstance(source, Mapping):
        return {key: cloned(value) for key, value in source.items()}
    return source.clone() if isinstance(source, Tensor) else source


def nested_under(path: KeyPath, value: Value) -> dict[Any, Value]:
    """A source for `write` that holds one value."""
    for key in reversed(path[1:]):
        value = {key: value}
    return {path[0]: value}


class RowWriter:
    """Collects validated in-place writes."""

    __slots__ = (
        "exact",
        "matched",
        "missing",
        "non_blocking",
        "plan",
        "skipped",
        "typed_value",
        "whole_rows",
    )

    def __init__(self, plan: Plan, missing: Missing, non_blocking: bool = False) -> None:
        self.plan = plan
        self.missing = missing
        self.non_blocking = non_blocking
        self.exact = not is_traced()  # Whether tensors may be copied in bulk.
        self.whole_rows = False
        # In a tensordict, a field that is None may just have been left out by `select`.
        self.typed_value = False
        self.matched = False
        self.skipped: KeyPath = ()

    def container(
        self,
        node: Node,
        index: BatchIndex | None,
        value: Value,
        path: KeyPath,
        keys: KeyTree | None = None,
    ) -> None:
        """Write a container, a dict, or one tensor or number for every tensor entry."""
        store = node if node._source_ is None else unwrapped(node)
        target = store._shape_ if index is None else index.shape + store._shape_[index.ndim :]
        if store._is_leaf_:
            kind_of(node).plan_own_write(self.plan, node, value, Destination(node, path, index))
        elif store._members_ is not None:
            self._members(node, index, value, target, path, keys)
        elif isinstance(value, Node) and not value._is_leaf_:
            given = value._shape_
            if given != target:
                sources.check_batch(given, target, path)
            if value._is_tensorclass_ and node._is_tensorclass_ and type(value) is not type(node):
                sources.check_fields(node, value, path)
            if value._members_ is not None and given == target and stacked.partial_keys(value):
                return self._by_member(node, index, value, path, keys)
            self._entries(node, index, value._read_all_(), given, path, keys)
            if value._source_ is not None and keys is None and self.whole_rows:
                self._clear_unset(node, index, value, target, path)
        elif isinstance(value, Mapping):
            flat = all([type(key) is str for key in value])
            self._entries(node, index, value if flat else coerce.grouped(value), None, path, keys)
        else:
            self._fill(node, index, value, path, {})
        return None

    def _by_member(
        self, node: Node, index: BatchIndex | None, stack: Node, path: KeyPath, keys: KeyTree | None
    ) -> None:
        """Write a stack whose members differ in their keys: each into the rows that are its own."""
        absent = [key for key in stacked.partial_keys(stack) if not node._has_(key)]
        for position, member in enumerate(
            stacked.members_of(structure.without(stack, absent, path))
        ):
            row = along(stack._stack_dim_, position, stack._shape_)
            at = row if index is None else compose(index, row, node._shape_)
            self.container(node, at, member, path, keys)

    def _entries(
        self,
        node: Node,
        index: BatchIndex | None,
        items: Mapping[str, Value],
        given: Shape | None,
        path: KeyPath,
        keys: KeyTree | None,
    ) -> None:
        """`given` is the batch size of the source, which a dict does not have."""
        for key, value in self.bulk(node, index, items, keys).items():
            if node._has_(key):
                self.entry(node, key, index, value, given, (*path, key), keys and keys[key])
            else:
                self._absent(Destination(node, (*path, key), index, given), value)

    def bulk(
        self, node: Node, index: BatchIndex | None, items: Mapping[str, Value], keys: KeyTree | None
    ) -> Mapping[str, Value]:
        """Write the tensors that fit a dense tree exactly, and return the other items of `keys`."""
        store = node if node._source_ is None else unwrapped(node)
        if store._backing_ is not None and not is_compiling():
            store._backing_.check_writable(store)
        if self.exact and store._is_dense_:
            return plan_copies(
                self.plan, store, index, items, keys, store is node, self.non_blocking
            )
        return items if keys is None else {k: value for k, value in items.items() if k in keys}

    def entry(
        self,
        node: Node,
        key: str,
        index: BatchIndex | None,
        value: Value,
        given: Shape | None,
        path: KeyPath,
        keys: KeyTree | None = None,
    ) -> None:
        """Write into one existing entry, as its kind sees fit."""
        existing = node._describe_(key)
        if isinstance(existing, Node) and not existing._is_leaf_:
            return self.container(existing, index, value, path, keys)
        self.matched = True
        kind = kind_of(existing)
        if kind.is_tensor and isinstance(value, Node):
            value = kind_of(value).plain(value)
        to = Destination(node, path, index, given, self.non_blocking)
        return kind.plan_write(self.plan, existing, value, to)

    def rows(self, holder: Node, path: KeyPath, index: Index, value: Value) -> None:
        """Write into one existing entry, with an index of its own dimensions."""
        key, described = path[-1], holder._describe_(path[-1])
        shape, kind = entry_shape(described), kind_of(described)
        at = normalize(index, shape)
        check_bounds(at, shape)
        if holder._backing_ is not None and not is_compiling():
            holder._backing_.check_writable(unwrapped(holder))
        if holder._members_ is None:
            self.entry(holder, key, at, value, None, path)
        elif isinstance(described, Node) or kind is not PLAIN:
            self.container(holder, at, {key: value}, path[:-1])
        elif at.ndim <= len(holder._shape_):
            to = Destination(holder, path, at, None, self.non_blocking)
            whole = PLAIN.fitted(described, value, to).expand(to.selected(shape))
            self.container(holder, at, {key: whole}, path[:-1])
        else:  # Members are told apart by batch dimensions only, so the entry is rewritten whole.
            copy = build.dense({key: holder._read_(key)}, holder._shape_, None, None)
            write_entry(copy, (key,), index, value, self.non_blocking)
            self.container(holder, None, copy, path[:-1])

    def _absent(self, to: Destination, value: Value) -> None:
        node, key = to.holder, to.path[-1]
        if self.missing is Missing.SKIP:
            self.skipped = to.path
            return
        if self.missing is Missing.RAISE:
            raise errors.missing_key(key, type(node).__name__, node._keys_(), to.path[:-1])
        route = Route.MERGE if to.given is None else Route.ADOPT
        to.given = to.batch if to.given is None else to.given
        rows = build.dense({}, to.given, node._device_, None)
        entry = node._wrap_(rows, Reason.SHELL)._admit_(key, value, route)
        if entry is None:
            return
        blank = sources.blank(to, entry, torch.device("meta"))
        node._check_changes_({key: blank})
        if isinstance(entry, Node) and entry._is_leaf_:
            node._check_write_(key, to.index, entry)
        # Checked against a stand-in without storage, as the entry does not exist yet.
        stand_in = build.dense({key: blank}, node._shape_, None, None)
        RowWriter([], Missing.RAISE).entry(stand_in, key, to.index, entry, to.given, to.path)
        self.matched = True
        self.plan.append((_write_new, to, entry))

    def _clear_unset(
        self, node: Node, index: BatchIndex | None, value: Node, target: Shape, path: KeyPath
    ) -> None:
        """A field that is None in the new rows must not keep its old value there."""
        for key in value._unset_fields_():
            if not node._has_(key) or numel(target) == 0:
                continue
            existing = node._describe_(key)
            if not walk.is_tensor(existing) and as_child(existing) is None:
                self.entry(node, key, index, None, None, (*path, key))
            elif self.typed_value:
                raise KeyError(
                    f"Field {show_key((*path, key))} is None in the value but set in the "
                    "destination, whose rows cannot be None one by one. Give the field a value, "
                    "or write value.to_tensordict() to keep what is there."
                )

    def _fill(
        self, node: Node, index: BatchIndex | None, value: Value, path: KeyPath, numbers: _Numbers
    ) -> None:
        if not isinstance(value, (Tensor, *NUMBERS)) and as_numbers(value) is None:
            raise TypeError(
                f"Expected a container, a dict, a tensor or a number to write{show_place(path)}, "
                f"but got a {type(value).__name__}."
            )
        items: dict[str, Value] = {}
        for key, entry in node._describe_all_().items():
            if type(entry) is Tensor and isinstance(value, NUMBERS):
                dtype = entry.dtype
                if dtype not in numbers:
                    number = as_tensor(value, dtype, path)
                    numbers[dtype] = number, number.to(dtype)
                number, items[key] = numbers[dtype]
                if number.dtype is not dtype:
                    node._check_cast_(key, number, dtype)
            elif (child := as_child(entry)) is not None and not stacked.is_stack(child):
                self._fill(child, index, value, (*path, key), numbers)
            elif child is not None or walk.is_tensor(entry):
                items[key] = value
        self._entries(node, index, items, None, path, None)

    def _members(
        self,
        stack: Node,
        index: BatchIndex | None,
        value: Value,
        target: Shape,
        path: KeyPath,
        keys: KeyTree | None,
    ) -> None:
        places = stacked.written_places(stack, index, target)
        if len(places) != 1 or places[0].row:
            value = sources.spread(value, target, path)
        members = [stacked.member_at(stack, place.position) for place in places]
        if len(places) > 1 and sources.overlaps(value, members):
            value = cloned(value)  # Else a member could be read after it is written.
        for member, (_, rest, row) in zip(members, places, strict=True):
            at = normalize(rest, member._shape_) if rest else None
            self.container(member, at, sources.part(value, row) if row else value, path, keys)


def _write_new(to: Destination, entry: Entry) -> None:
    """Add an entry of zeros, or of None, and write the rows of `entry` into it."""
    node, key = to.holder, to.path[-1]
    if not node._has_(key):  # Several rows of one member may ask for it.
        if isinstance(entry, Tensor) and kind_of(entry) is PLAIN:  # A store need not be sent zeros.
            node._allocate_(key, node._shape_ + sources.features(to, tuple(entry.shape)), entry)
        else:
            node._bind_(key, coerce.admit(node, key, sources.blank(to, entry, node._device_)))
    plan: Plan = []
    RowWriter(plan, Missing.RAISE).entry(node, key, to.index, entry, to.given, to.path)
    Node._commit_(node, plan)
