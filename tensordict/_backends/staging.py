"""The writes of one call, collected and validated before the driver makes any of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensordict._backends import entries
from tensordict._backends.catalog import Group, Leaf, follows_rows, take_header
from tensordict._backends.codec import as_values
from tensordict._backends.driver import Block, Contents, Driver, Region
from tensordict._backends.errors import ReadOnlyStoreError
from tensordict._backends.selection import Selection
from tensordict._core.entries import stacked
from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import KeyMismatchError
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.node import Entry, EntryInfo, Node, kind_of, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._io.classes import class_name
from tensordict._tree import versions
from tensordict._tree.write import coerce

ReadOnlyError = ReadOnlyStoreError  # Older pickles name it here.


@dataclasses.dataclass(slots=True)
class _Draft:
    """A group that only this transaction has, and so may change.

    Attributes:
        keys: The keys that were touched, if it is a copy of a stored group. None for a new one.
        grew_only: Whether its stored keys are all still there, in their order.
    """

    group: Group
    keys: dict[str, None] | None
    grew_only: bool


class _Change(NamedTuple):
    """How a group differs from the stored one. A leaf that became a group is removed and added."""

    path: KeyPath
    old: Group | None
    draft: _Draft
    removed: list[str]
    added: list[str]


class Stage:
    """One transaction. Its cost follows what it changes, and not the size of the store.

    Attributes:
        root: The catalog as it will be. It shares with `before` each group that does not change.
        headers: The groups whose header the driver has been given.
        afterwards: What to run once the writes are made.
        touched: Whether the driver has been asked to write.
    """

    def __init__(self, driver: Driver, root: Group) -> None:
        self.driver = driver
        self.before = self.root = root
        self.drafts: dict[int, _Draft] = {}  # By the id of the group.
        self.puts: dict[KeyPath, Contents] = {}
        self.writes: dict[KeyPath, list[tuple[Region, Block]]] = {}
        self.unrecorded: set[KeyPath] = set()
        self.headers: dict[KeyPath, Group] = {}
        self.afterwards: list[Callable[[], object]] = []
        self.touched = False

    # Structure.

    def group(self, path: KeyPath) -> Group:
        """The group at a path, as it will be."""
        return group_at(self.root, path, self.driver)

    def set_layout(self, path: KeyPath, shape: Shape, names: Names) -> None:
        """Give a group another batch size or other names."""
        group = self.group(path)
        if (group.shape, group.names) != (shape, names):
            draft = self._draft(path)
            draft.group.shape, draft.group.names, draft.grew_only = shape, names, False

    def record(self, path: KeyPath) -> None:
        """Have the header of a group written, although it has not changed in this handle."""
        if isinstance(self.root.find(path), Group):
            self._draft(path)
            self.unrecorded.add(path)

    def set_header(self, path: KeyPath, model: Group) -> None:
        """Add a group if need be, and give it the header of `model`, with its order of keys."""
        if not isinstance(self.root.find(path), Group):
            self._place(path, Group())
        draft = self._draft(path)
        draft.grew_only = False
        take_header(draft.group, model, model.entries)

    def bind(self, path: KeyPath, entry: Entry, stream: bool = False) -> None:
        """Store an entry. With `stream`, a container is read piece by piece as it is written."""
        self._bind(path, entry, stream)
        if isinstance(self.root.find(path), Group):
            assert isinstance(entry, Node)
            self.record_versions(path, entry)

    def record_versions(self, path: KeyPath, node: Node) -> None:
        """Note the schema version of each container of a tree that has just been bound."""
        for below, version in versions.of_tree(node).items():
            group: Group | Leaf | None = self.root.find(path)
            for key in below:  # A lazy stack that is stored dense has no group for a member.
                group = group.entries.get(key, group) if isinstance(group, Group) else None
            if isinstance(group, Group):
                group.schema_version = version

    def _bind(self, path: KeyPath, entry: Entry, stream: bool) -> None:
        if isinstance(entry, (Tensor, NonTensorNode)):
            self.put(path, entries.contents_of(entry, path, self.driver))
        else:
            self._bind_group(path, entry, stream)

    def _bind_group(self, path: KeyPath, node: Node, stream: bool) -> None:
        source = unwrapped(node)
        if stacked.is_unlike(source):
            raise KeyMismatchError(
                f"{self.driver.place(path)} cannot hold a lazy stack whose members differ in their "
                "keys or shapes. Pad it, or save it with memmap() or, as a whole, to_store()."
            )
        if not stream and type(source._entries_) is not dict:
            source = coerce.shallow_copy(source)  # It may lie in this very store, so read it first.
        kind = class_name(type(node)) if hasattr(type(node), "_schema_") else None
        self._place(path, Group(source._shape_, source._names_, kind))
        for key in list(source._keys_()):
            found = source._describe_(key)
            if stream and (contents := entries.streamed(source, key, found)) is not None:
                self.put((*path, key), contents)
            else:
                entry = source._read_(key) if isinstance(found, EntryInfo) else found
                self._bind((*path, key), entry, stream)

    def put(self, path: KeyPath, contents: Contents) -> None:
        """Add or replace a leaf."""
        self._place(path, self.driver.prepare(path, contents))
        self.puts[path] = contents

    def delete(self, path: KeyPath) -> None:
        """Remove an entry, if it is there."""
        self._forget(path)
        if self.root.find(path) is not None:
            draft = self._draft(path[:-1], path[-1])
            draft.grew_only = False
            del draft.group.entries[path[-1]]

    def _place(self, path: KeyPath, item: Group | Leaf) -> None:
        self._forget(path)
        if isinstance(item, Group):
            self.drafts[id(item)] = _Draft(item, None, False)
            if not path:
                self.root = item
                return
        elif self.root.find(path) == item:
            return
        self.driver.check_key(path)
        self._draft(path[:-1], path[-1]).group.entries[path[-1]] = item

    def _forget(self, path: KeyPath) -> None:
        """Drop the writes to what is about to be replaced."""
        check_writable(self.driver)
        old = self.root.find(path)
        for below in old.leaves(path) if isinstance(old, Group) else (path,):
            self.puts.pop(below, None)
            self.writes.pop(below, None)

    def _draft(self, path: KeyPath, key: str | None = None) -> _Draft:
        """Copy the groups that lead to a path, and note that `key` of the last will change."""
        if path:
            group, parent = self.group(path), self._draft(path[:-1], path[-1]).group
            draft = self._draft_of(group)
            parent.entries[path[-1]] = draft.group
        else:
            draft = self._draft_of(self.root)
            self.root = draft.group
        if key is not None and draft.keys is not None:
            draft.keys[key] = None
        return draft

    def _draft_of(self, group: Group) -> _Draft:
        if id(group) not in self.drafts:
            group = dataclasses.replace(group, entries=group.entries.copy())
            self.drafts[id(group)] = _Draft(group, {}, True)
        return self.drafts[id(group)]

    # Data.

    def write(self, path: KeyPath, index: BatchIndex | None, value: Entry) -> None:
        """Copy a value into a leaf, or into some of its rows."""
        check_writable(self.driver)
        leaf = self._leaf(path, isinstance(value, Tensor))
        if isinstance(value, NonTensorNode):
            return self._write_values(path, leaf, index, value)
        assert isinstance(value, Tensor)
        plain = (
            value if kind_of(value).has_rows or not leaf.metadata else kind_of(value).plain(value)
        )
        tensor = entries.storable(plain, path).detach().to("cpu", leaf.dtype)
        if index is None or leaf.metadata:
            return self._write(path, leaf, [((), tensor.expand(leaf.shape))])
        tensor = tensor.expand(index.shape + leaf.shape[index.ndim :])
        return self._write(path, leaf, list(Selection(index, leaf.shape).pieces(tensor)))

    def _write_values(
        self, path: KeyPath, leaf: Leaf, index: BatchIndex | None, value: NonTensorNode
    ) -> None:
        values, batch = entries.values_of(value), self.group(path[:-1]).shape
        spread = follows_rows(leaf, batch)
        shape = leaf.shape if spread else batch
        if index is None or not shape:
            whole = np.broadcast_to(values, shape) if values.shape and shape else values
            return self.put(path, Contents.of(whole, leaf.metadata and not whole.shape))
        values = np.broadcast_to(values, index.shape + shape[index.ndim :])
        pieces = list(Selection(index, shape).pieces(values))
        if spread or not pieces:
            return self._write(path, leaf, pieces)
        old = self.current(path).tolist()
        if value._is_single_() and interchangeable(old, value._first_()):
            return None
        return self._rewrite(path, as_values([old] * numel(shape), shape), pieces)

    def write_regions(self, path: KeyPath, pieces: list[tuple[Region, Block]]) -> None:
        """Copy blocks into regions of a leaf, whether or not the driver can do that in place."""
        self._write(path, self._leaf(path, isinstance(pieces[0][1], Tensor)), pieces)

    def _write(self, path: KeyPath, leaf: Leaf, pieces: list[tuple[Region, Block]]) -> None:
        if not pieces or numel(leaf.shape) == 0:
            return
        tensor = leaf.dtype is not None
        if leaf.partial and (tensor or all(self.driver.takes(leaf, block) for _, block in pieces)):
            self.writes.setdefault(path, []).extend(pieces)
        elif pieces[0][0] == ():
            self.put(path, Contents.of(pieces[0][1]))
        else:
            self._rewrite(path, self.current(path), pieces)

    def _rewrite(self, path: KeyPath, whole: Block, pieces: list[tuple[Region, Block]]) -> None:
        self.put(path, Contents.of(_patched(whole, pieces)))

    def modify(
        self, path: KeyPath, change: Callable[[Tensor], object], device: torch.device | None
    ) -> None:
        """Read a tensor, run an in-place function on it and write it back."""
        check_writable(self.driver)
        self._leaf(path, True)
        tensor = self.current(path).to(device)
        change(tensor)
        self.write(path, None, tensor)
        if not self.driver.holds_back:
            self.flush()

    def current(self, path: KeyPath) -> Block:
        """A whole leaf with the staged writes made, in new memory."""
        leaf = self.root.find(path)
        assert isinstance(leaf, Leaf)
        if path in self.puts or numel(leaf.shape) == 0:
            staged = self.puts.get(path) or Contents(leaf.shape, leaf.dtype)
            whole = staged.read()
            whole = whole.clone() if isinstance(whole, Tensor) else whole.copy()
        else:
            [whole] = self.driver.read_many([(path, leaf, ())])
        return _patched(whole, self.writes.get(path, []))

    def _leaf(self, path: KeyPath, tensor: bool) -> Leaf:
        leaf = self.root.find(path)
        if not isinstance(leaf, Leaf) or (leaf.dtype is not None) != tensor:
            raise KeyError(f"{self.driver.place(path)} was removed or replaced by another writer.")
        return leaf

    # Writing it all.

    def flush(self) -> None:
        """Have the driver make the staged writes. No group ever lists a key that is not there."""
        driver = self.driver
        if not driver.writable:  # Only the layout can have changed, and that stays in this handle.
            return
        self.touched = True
        changes = list(self._changes((), self.before, self.root))
        for change in changes:
            if change.old is None:
                driver.put_group(change.path, dataclasses.replace(change.draft.group, entries={}))
            elif change.removed:
                self._remove(change.path, change.old, change.removed)
        for path, contents in self.puts.items():
            driver.put(path, self._leaf(path, contents.dtype is not None), contents)
        for path, pieces in self.writes.items():
            leaf = self._leaf(path, isinstance(pieces[0][1], Tensor))
            for region, block in pieces:
                driver.write(path, leaf, region, block)
        for change in changes:
            self._put_header(change)
        if changes:
            driver.put_catalog(self.root)
        self.before, self.drafts, self.puts, self.writes = self.root, {}, {}, {}

    def _changes(self, path: KeyPath, old: Group | None, new: Group) -> Iterator[_Change]:
        """The groups that may differ from the stored ones, each before those below it."""
        draft = self.drafts.get(id(new))
        if draft is None:
            return
        was, now = {} if old is None else old.entries, new.entries
        keys = {**now, **was} if draft.keys is None else draft.keys
        differing = [key for key in keys if type(was.get(key)) is not type(now.get(key))]
        removed, added = [k for k in differing if k in was], [k for k in differing if k in now]
        yield _Change(path, old, draft, removed, added)
        for key in keys:
            if isinstance(child := now.get(key), Group):
                stored = was.get(key)
                yield from self._changes(
                    (*path, key), stored if isinstance(stored, Group) else None, child
                )

    def _remove(self, path: KeyPath, old: Group, keys: list[str]) -> None:
        kept = dataclasses.replace(old, entries=old.entries.copy())
        gone = {key: kept.entries.pop(key) for key in keys}
        self.driver.put_group(path, kept)
        for key, item in gone.items():
            inner = [below for below, _ in item.walk()] if isinstance(item, Group) else [()]
            for below in reversed(inner):
                self.driver.delete((*path, key, *below))

    def _put_header(self, change: _Change) -> None:
        path, old, group = change.path, change.old, change.draft.group
        if old is None or not old.declared or path in self.unrecorded or change.removed:
            self.driver.put_group(path, group)
        elif change.draft.grew_only and change.added:
            self.driver.append_keys(path, group, change.added)
        elif not change.draft.grew_only and old.header() != group.header():
            self.driver.put_group(path, group)
        else:
            return
        self.headers[path] = group


def group_at(root: Group, path: KeyPath, driver: Driver) -> Group:
    """The group at a path that a container was made for."""
    group = root.find(path)
    if not isinstance(group, Group):
        raise KeyError(f"{driver.place(path)} is no longer a nested container.")
    return group


def check_writable(driver: Driver) -> None:
    """Raise unless the store may be written to."""
    if not driver.writable:
        raise ReadOnlyStoreError(
            f'{driver.where} is open for reading only. Open it with mode="r+" to change it, or '
            "call to_tensordict() to work on a copy in memory."
        )


def _patched(whole: Block, pieces: list[tuple[Region, Block]]) -> Block:
    for region, block in pieces:
        whole[region] = block
    return whole
