"""The writes of one call, collected and validated before the driver makes any of them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tensordict._backends.catalog import Group, Leaf, follows_rows
from tensordict._backends.codec import Values, as_values
from tensordict._backends.driver import Block, Contents, Driver, Region
from tensordict._backends.selection import Selection
from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import KeyMismatchError, show_key
from tensordict._core.index import BatchIndex, normalize
from tensordict._core.layout import numel
from tensordict._core.node import Entry, EntryInfo, Node, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._io.blocks import bytes_of
from tensordict._io.classes import class_name
from tensordict._io.values import NotEncodableError
from tensordict._tree import stacked
from tensordict._tree.write import coerce


class ReadOnlyError(PermissionError, ValueError, RuntimeError):
    """A store that is open for reading only was written to."""


class Stage:
    """One transaction.

    Attributes:
        root: The catalog as it will be. It is `before` itself until something in it changes.
        afterwards: What to run once the writes are made.
        touched: Whether the driver has been asked to write.
    """

    def __init__(self, driver: Driver, root: Group) -> None:
        self.driver = driver
        self.before = self.root = root
        self.puts: dict[KeyPath, Contents] = {}
        self.writes: dict[KeyPath, list[tuple[Region, Block]]] = {}
        self.afterwards: list[Callable[[], object]] = []
        self.touched = False

    # Structure.

    def set_layout(self, path: KeyPath, shape: Shape, names: Names) -> None:
        """Give a group another batch size or other names."""
        group = self._group(path)
        if (group.shape, group.names) != (shape, names):
            group = self._editable(path)
            group.shape, group.names = shape, names

    def bind(self, path: KeyPath, entry: Entry, stream: bool = False) -> None:
        """Store an entry. With `stream`, a container is read piece by piece as it is written."""
        if isinstance(entry, NonTensorNode):
            self.put(path, Contents.of(_values_of(entry), entry._is_metadata_))
        elif isinstance(entry, Node):
            self._bind_group(path, entry, stream)
        else:
            _check_tensor(path, entry)
            zeros = Contents(tuple(entry.shape), entry.dtype)
            self.put(path, zeros if _is_blank(entry) else Contents.of(entry))

    def _bind_group(self, path: KeyPath, node: Node, stream: bool) -> None:
        source = unwrapped(node)
        if source._members_ is not None and not stacked.is_regular(source):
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
            if not isinstance(found, EntryInfo):
                self.bind((*path, key), found, stream)
            elif found.dtype is not None and (source._shape_ or hasattr(source, "_session_")):
                self.put((*path, key), _streamed(source, key, found))
            else:
                self.bind((*path, key), source._read_(key))

    def put(self, path: KeyPath, contents: Contents) -> None:
        """Add or replace a leaf."""
        self._place(path, self.driver.prepare(path, contents))
        self.puts[path] = contents

    def delete(self, path: KeyPath) -> None:
        """Remove an entry, if it is there."""
        self._forget(path)
        if self.root.find(path) is not None:
            del self._editable(path[:-1]).entries[path[-1]]

    def _place(self, path: KeyPath, item: Group | Leaf) -> None:
        self._forget(path)
        if not path:
            assert isinstance(item, Group)
            self.root = item
        elif isinstance(item, Group) or self.root.find(path) != item:
            self.driver.check_key(path)
            self._editable(path[:-1]).entries[path[-1]] = item

    def _forget(self, path: KeyPath) -> None:
        """Drop the writes to what is about to be replaced."""
        check_writable(self.driver)
        old = self.root.find(path)
        for below in old.leaves(path) if isinstance(old, Group) else (path,):
            self.puts.pop(below, None)
            self.writes.pop(below, None)

    def _group(self, path: KeyPath) -> Group:
        group = self.root.find(path)
        if not isinstance(group, Group):
            raise KeyError(f"{self.driver.place(path)} is no longer a nested container.")
        return group

    def _editable(self, path: KeyPath) -> Group:
        if self.root is self.before:
            self.root = self.before.copy()
        return self._group(path)

    # Data.

    def write(self, path: KeyPath, index: BatchIndex | None, value: Entry) -> None:
        """Copy a value into a leaf, or into some of its rows."""
        check_writable(self.driver)
        leaf = self._leaf(path, isinstance(value, Tensor))
        if isinstance(value, NonTensorNode):
            return self._write_values(path, leaf, index, value)
        assert isinstance(value, Tensor)
        _check_tensor(path, value)
        tensor = value.detach().to("cpu", leaf.dtype)
        if index is None:
            return self._write(path, leaf, [((), tensor.expand(leaf.shape))])
        tensor = tensor.expand(index.shape + leaf.shape[index.ndim :])
        return self._write(path, leaf, list(Selection(index, leaf.shape).pieces(tensor)))

    def _write_values(
        self, path: KeyPath, leaf: Leaf, index: BatchIndex | None, value: NonTensorNode
    ) -> None:
        values, batch = _values_of(value), self._group(path[:-1]).shape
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
        driver, before, root = self.driver, self.before, self.root
        if not driver.writable:  # Only the layout can have changed, and that stays in this handle.
            return
        self.touched = True
        if root is not before:
            self._clear(before, root, ())
            for path, group in _groups(root):
                if not isinstance(before.find(path), Group):
                    driver.put_group(path, dataclasses.replace(group, entries={}))
        for path, contents in self.puts.items():
            driver.put(path, self._leaf(path, contents.dtype is not None), contents)
        for path, pieces in self.writes.items():
            leaf = self._leaf(path, isinstance(pieces[0][1], Tensor))
            for region, block in pieces:
                driver.write(path, leaf, region, block)
        if root is not before:
            for path, group in _groups(root):
                old = before.find(path)
                if not isinstance(old, Group) or not old.declared or old.header() != group.header():
                    driver.put_group(path, group)
            driver.put_catalog(root)
        self.before, self.puts, self.writes = root, {}, {}

    def _clear(self, old: Group, new: Group, path: KeyPath) -> None:
        """Delete what is gone, or has changed between a leaf and a group."""
        kept = {k: e for k, e in old.entries.items() if type(new.entries.get(k)) is type(e)}
        if len(kept) < len(old.entries):
            self.driver.put_group(path, dataclasses.replace(old, entries=kept))
        for key, item in old.entries.items():
            if key not in kept:
                inner = [p for p, _ in item.walk()] if isinstance(item, Group) else [()]
                for below in reversed(inner):
                    self.driver.delete((*path, key, *below))
            elif isinstance(item, Group) and isinstance(other := new.entries[key], Group):
                self._clear(item, other, (*path, key))

    def recovered(self) -> Group:
        """What the store holds after a write to it failed half way."""
        with contextlib.suppress(Exception):  # The first error is the one to report.
            found = self.driver.load()
            for path, group in _groups(found):
                if isinstance(old := self.before.find(path), Group):
                    group.shape, group.names = old.shape, old.names
            return found
        return self.before


def check_writable(driver: Driver) -> None:
    """Raise unless the store may be written to."""
    if not driver.writable:
        raise ReadOnlyError(
            f'{driver.where} is open for reading only. Open it with mode="r+" to change it, or '
            "call to_tensordict() to work on a copy in memory."
        )


def _groups(root: Group) -> list[tuple[KeyPath, Group]]:
    return [(path, item) for path, item in root.walk() if isinstance(item, Group)]


def _patched(whole: Block, pieces: list[tuple[Region, Block]]) -> Block:
    for region, block in pieces:
        whole[region] = block
    return whole


def _values_of(entry: NonTensorNode) -> Values:
    if entry._is_single_():
        return as_values([entry._first_()], ())
    return as_values(entry._flat_(), entry._shape_)


def _streamed(holder: Node, key: str, info: EntryInfo) -> Contents:
    """Only a container over a store can read rows of a tensor that lie beyond its batch size."""

    def fetch(rows: slice | None) -> Entry:
        tensor = holder._read_(key, None if rows is None else normalize(rows, info.shape))
        assert isinstance(tensor, Tensor)
        _check_tensor((key,), tensor)
        return tensor

    return Contents(info.shape, info.dtype, fetch)


def _is_blank(tensor: Tensor) -> bool:
    """Whether it is one zero, expanded, so that the store can allocate it by itself."""
    if tensor.numel() < 2 or any(tensor.stride()):
        return False
    return not any(bytes_of(tensor.detach()[(0,) * tensor.ndim].cpu()))


def _check_tensor(path: KeyPath, tensor: Tensor) -> None:
    special = {
        "an UnbatchedTensor": isinstance(tensor, UnbatchedTensor),
        "a nested tensor": tensor.is_nested,
        "a sparse tensor": tensor.layout is not torch.strided,
        "a quantized tensor": tensor.is_quantized,
        "a meta tensor": tensor.is_meta,
    }
    for kind, found in special.items():
        if found:
            raise NotEncodableError(
                f"Key {show_key(path)} holds {kind}, and this backend stores only plain tensors. "
                "Convert it, or save with memmap()."
            )
