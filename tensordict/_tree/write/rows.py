"""Writing into existing storage: whole entries, or the rows that an index selects."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import show_key, show_place
from tensordict._core.index import BatchIndex, Item, check_bounds, is_traced, normalize
from tensordict._core.keys import KeyTree
from tensordict._core.layout import broadcasts_to, numel
from tensordict._core.leaves import storages, write_obstacle, written_rows
from tensordict._core.node import Entry, EntryInfo, Node, Plan, Reason, Route
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._tree import stacked, walk
from tensordict._tree.write import coerce, fitting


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
    if index is not None and not index.basic:
        check_bounds(index, node._shape_)
    if keys is None and not non_blocking and write_exactly(node, index, value):
        return
    writer = RowWriter([], missing, non_blocking)
    writer.whole_rows = index is not None
    writer.container(node, index, value, (), keys)
    if writer.skipped and not writer.matched:
        raise walk.not_found(node, writer.skipped)
    node._commit_(writer.plan)


def write_exactly(node: Node, index: BatchIndex | None, value: Value) -> bool:
    """The short path of a write. Say whether it applied; if not, nothing has changed."""
    plan = fitting.exact_plan(node, index, value)
    if plan is not None:
        node._commit_(plan)
    return plan is not None


def write_entry(
    holder: Node, path: KeyPath, index: BatchIndex, value: Value, non_blocking: bool = False
) -> None:
    """Write rows of one entry of `holder`, with an index that may reach beyond the batch."""
    key = path[-1]
    described = holder._describe_(key)
    shape = walk.entry_shape(described)
    check_bounds(index, shape)
    within_batch = index.ndim <= len(holder._shape_) and type(value) is Tensor
    if within_batch and not non_blocking and write_exactly(holder, index, {key: value}):
        return
    writer = RowWriter([], Missing.RAISE, non_blocking)
    if holder._members_ is None:
        writer.entry(holder, key, index, value, None, path)
    elif isinstance(described, (Node, UnbatchedTensor)) or described.dtype is None or -1 in shape:
        writer.container(holder, index, {key: value}, path[:-1])
    elif index.ndim <= len(holder._shape_):
        rows = writer.tensor(described, index, value, (), path)
        full = index.shape + shape[index.ndim :]
        writer.container(holder, index, {key: rows.expand(full)}, path[:-1])
    else:  # Members are told apart by batch dimensions only, so the entry is rewritten whole.
        whole = build.dense({key: holder._read_(key)}, holder._shape_, None, None)
        write_entry(whole, path, index, value, non_blocking)
        writer.container(holder, None, whole, path[:-1])
    holder._commit_(writer.plan)


def cloned(source: Value) -> Value:
    """A source for `write` that shares no memory with the destination."""
    if isinstance(source, Node):
        return source._map_(non_tensor.clone_tensor)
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

    __slots__ = ("matched", "missing", "non_blocking", "plan", "skipped", "whole_rows")

    def __init__(self, plan: Plan, missing: Missing, non_blocking: bool = False) -> None:
        self.plan = plan
        self.missing = missing
        self.non_blocking = non_blocking
        self.whole_rows = False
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
        target = node._shape_ if index is None else index.shape + node._shape_[index.ndim :]
        if isinstance(node, NonTensorNode):
            self.plan.append(
                (node._assign_, index, fitting.as_values(value, target, target, len(target), path))
            )
        elif node._members_ is not None:
            self._members(node, index, value, target, path, keys)
        elif isinstance(value, Node) and not value._is_non_tensor_:
            given = value._shape_
            if given != target:
                fitting.check_batch(given, target, path)
            self._entries(node, index, value._read_all_(), given, target, path, keys)
            if value._source_ is not None and keys is None and self.whole_rows:
                self._clear_unset(node, index, value, target, path)
        elif isinstance(value, Mapping):
            self._entries(node, index, coerce.grouped(value), None, target, path, keys)
        else:
            self._fill(node, index, value, target, path)

    def _entries(
        self,
        node: Node,
        index: BatchIndex | None,
        items: Mapping[str, Value],
        given: Shape | None,
        target: Shape,
        path: KeyPath,
        keys: KeyTree | None,
    ) -> None:
        """`given` is the batch size of the source, which a dict does not have."""
        present = node._keys_()
        for key, value in items.items():
            if keys is not None and key not in keys:
                continue
            if key not in present:
                self._absent(node, key, index, value, given, target, path)
                continue
            self.entry(node, key, index, value, given, (*path, key), keys and keys[key])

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
        """Write into one existing entry."""
        existing = node._describe_(key)
        target = node._shape_ if index is None else index.shape + node._shape_[index.ndim :]
        child = walk.as_child(existing)
        if child is not None:
            return self.container(child, index, value, path, keys)
        self.matched = True
        if isinstance(existing, UnbatchedTensor):
            if index is None or isinstance(value, UnbatchedTensor):
                self.plan.append(
                    (node._write_, key, None, self.tensor(existing, None, value, (), path))
                )
        elif isinstance(existing, Node) or not walk.is_tensor(existing):
            self._values(
                node, existing, index, value, target if given is None else given, target, path
            )
        else:
            tensor = self.tensor(
                existing, index, value, (given or ())[: len(target)], path, len(target)
            )
            self.plan.append((node._write_, key, index, tensor))
        return None

    def _values(
        self,
        node: Node,
        existing: Entry | EntryInfo,
        index: BatchIndex | None,
        value: Value,
        given: Shape,
        target: Shape,
        path: KeyPath,
    ) -> None:
        shape, ndim = walk.entry_shape(existing), len(target)
        full = shape if index is None else index.shape + shape[index.ndim :]
        values = fitting.as_values(value, given, full, ndim, path)
        node._check_write_(path[-1], index, values)
        lists = full[ndim:]
        if lists and (values._is_single_() or values._shape_[min(len(given), ndim) :] != lists):
            if isinstance(existing, NonTensorNode) and (
                existing._where_ is not None or existing._cells_.on_write
            ):
                # Replacing the entry of a view or of a file would leave the original as it was.
                raise fitting.wrong_shape(path, values._shape_, full)
            self.plan.append((_fold, node, path[-1]))
        self.plan.append((node._write_, path[-1], index, values))

    def tensor(
        self,
        existing: Tensor | EntryInfo,
        index: BatchIndex | None,
        value: Value,
        given: Shape,
        path: KeyPath,
        batch_ndim: int = 0,
    ) -> Tensor:
        """Convert and check a value for a tensor entry, so that the write cannot fail."""
        tensor = fitting.as_tensor(value, existing.dtype, path)
        if isinstance(existing, Tensor):
            if obstacle := write_obstacle(existing, index):
                raise RuntimeError(f"Cannot write key {show_key(path)}. {obstacle}")
            fitting.check_layouts(existing, index, tensor, path)
            if existing.is_nested:
                for row, new in written_rows(existing, index, tensor):
                    if new.ndim and new.shape != row.shape:
                        raise fitting.wrong_shape(path, tuple(new.shape), tuple(row.shape))
                return tensor
        shape = tuple(existing.shape)
        full = shape if index is None else index.shape + shape[index.ndim :]
        found = walk.entry_shape(tensor)
        while len(found) > len(full) and found[0] == 1:
            tensor, found = tensor[0], found[1:]
        # With too few dimensions, torch would spread the rows over the features.
        askew = numel(given) > 1 and len(found) - len(given) < len(full) - batch_ndim
        if askew or not broadcasts_to(found, full):
            raise fitting.wrong_shape(path, found, full)
        # A copy to the host must have ended before it is copied again.
        later = self.non_blocking and tensor.is_cpu
        return tensor.to(existing.device or tensor.device, existing.dtype, later)

    def _absent(
        self,
        node: Node,
        key: str,
        index: BatchIndex | None,
        value: Value,
        given: Shape | None,
        target: Shape,
        path: KeyPath,
    ) -> None:
        if self.missing is Missing.SKIP:
            self.skipped = (*path, key)
            return
        if self.missing is Missing.RAISE:
            raise errors.missing_key(key, type(node).__name__, node._keys_(), path)
        route = Route.MERGE if given is None else Route.ADOPT
        rows = build.dense({}, target if given is None else given, node._device_, None)
        entry = node._wrap_(rows, Reason.SHELL)._admit_(key, value, route)
        if entry is not None:
            self._create(node, key, index, entry, rows._shape_, target, (*path, key))

    def _create(
        self,
        node: Node,
        key: str,
        index: BatchIndex | None,
        entry: Entry,
        given: Shape,
        target: Shape,
        path: KeyPath,
    ) -> None:
        blank = fitting.blank(node, key, entry, given, target, node._shape_, torch.device("meta"))
        node._check_changes_({key: blank})
        if isinstance(entry, NonTensorNode):
            node._check_write_(key, index, entry)
        # Checked against a stand-in without storage, as the entry does not exist yet.
        stand_in = build.dense({key: blank}, node._shape_, None, None)
        RowWriter([], Missing.RAISE).entry(stand_in, key, index, entry, given, path)
        self.matched = True
        self.plan.append((_allocate, node, key, entry, given, target))
        self.plan.append((_write_new, node, key, index, entry, given, path))

    def _clear_unset(
        self, node: Node, index: BatchIndex | None, value: Node, target: Shape, path: KeyPath
    ) -> None:
        """A field that is None in the new rows must not keep its old value there."""
        for key in value._unset_fields_():
            if key not in node._keys_() or numel(target) == 0:
                continue
            existing = node._describe_(key)
            if walk.is_tensor(existing) or walk.as_child(existing) is not None:
                raise KeyError(
                    f"Field {show_key((*path, key))} is None in the value but set in the "
                    "destination, whose rows cannot be None one by one. Give the field a value, "
                    "or write value.to_tensordict() to keep what is there."
                )
            nothing = non_tensor.single(None, ())
            node._check_write_(key, index, nothing)
            self.plan.append((node._write_, key, index, nothing))

    def _fill(
        self, node: Node, index: BatchIndex | None, value: Value, target: Shape, path: KeyPath
    ) -> None:
        if not isinstance(value, (Tensor, *coerce.NUMBERS)) and coerce.as_numbers(value) is None:
            place = show_place(path)
            raise TypeError(
                f"Expected a container, a dict, a tensor or a number to write{place}, but got a "
                f"{type(value).__name__}."
            )
        for key in node._keys_():
            existing = node._describe_(key)
            if walk.is_tensor(existing) or walk.as_child(existing) is not None:
                self.entry(node, key, index, value, None, (*path, key))

    def _members(
        self,
        node: Node,
        index: BatchIndex | None,
        value: Value,
        target: Shape,
        path: KeyPath,
        keys: KeyTree | None,
    ) -> None:
        members = walk.members_of(node)
        selection = stacked.select_members(node, index)
        if selection is not None and selection.new_dim is None:
            member = members[selection.positions[0]]
            return self.container(member, _rest(member, selection.rest), value, path, keys)
        value = fitting.spread(value, target, path)
        if selection is not None:
            dim = selection.new_dim or 0
            places = [
                (i, selection.rest, (*[slice(None)] * dim, n))
                for n, i in enumerate(selection.positions)
            ]
        elif index is not None and numel(target):
            shape, traced = stacked.elements(node, index.as_op())
            grid = torch.ones(shape, device="cpu").nonzero().tolist()
            places = [(i, at, tuple(row)) for (i, at), row in zip(traced, grid, strict=True)]
        else:
            places = []
        if len(places) > 1 and _overlaps(value, [members[place[0]] for place in places]):
            value = cloned(value)  # Else a member could be read after it is written.
        for position, rest, row in places:
            member = members[position]
            at, part = _rest(member, rest), fitting.part(value, row)
            exact = keys is None and not self.non_blocking and fitting.exact_plan(member, at, part)
            if exact:
                self.plan += exact
                self.matched = True
            else:
                self.container(member, at, part, path, keys)
        return None


def _overlaps(value: Value, members: list[Node]) -> bool:
    """Whether a source may share memory with the members that it is written into."""
    if is_traced():
        return True
    read = _read_storages(value)
    return bool(read) and any(read & _read_storages(member) for member in members)


def _read_storages(value: Value) -> set[int]:
    if isinstance(value, Node):
        return storages(walk.live_tensors(value))
    if isinstance(value, dict):
        return {address for item in value.values() for address in _read_storages(item)}
    return storages([value])


def _rest(member: Node, rest: tuple[Item, ...]) -> BatchIndex | None:
    return normalize(rest, member._shape_) if rest else None


def _fold(node: Node, key: str) -> None:
    """Let the rows of a non-tensor entry hold lists of any length."""
    entry = node._read_(key)
    if isinstance(entry, NonTensorNode) and len(entry._shape_) > len(node._shape_):
        node._bind_(key, non_tensor.folded(entry, len(node._shape_)))


def _allocate(node: Node, key: str, entry: Entry, given: Shape, target: Shape) -> None:
    if key in node._keys_():  # Several rows of one member may ask for it.
        return
    if isinstance(entry, (Node, UnbatchedTensor)):
        blank = fitting.blank(node, key, entry, given, target, node._shape_, node._device_)
        node._bind_(key, coerce.admit(node, key, blank))
    else:
        node._allocate_(
            key, node._shape_ + fitting.features(tuple(entry.shape), given, target), entry
        )


def _write_new(
    node: Node, key: str, index: BatchIndex | None, entry: Entry, given: Shape, path: KeyPath
) -> None:
    writer = RowWriter([], Missing.RAISE)
    writer.entry(node, key, index, entry, given, path)
    Node._commit_(node, writer.plan)
