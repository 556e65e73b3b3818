"""What `keys()`, `values()` and `items()` return."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from torch import Tensor

from tensordict._core.keys import as_key, unravel_key_to_tuple
from tensordict._core.node import Entry, Node
from tensordict._core.types import IsLeaf, KeyPath, Value
from tensordict._tree import walk


class Listing:
    """The entries of a container that match the arguments of `keys()`."""

    def __init__(
        self, node: Node, nested: bool, leaves_only: bool, is_leaf: IsLeaf | None, sort: bool
    ) -> None:
        self.node = node
        self.nested = nested
        self.leaves_only = leaves_only
        self.is_leaf = is_leaf
        self.sort = sort
        self.started: Iterator[Any] | None = None

    def found(self, children_first: bool = False) -> list[tuple[KeyPath, Node]]:
        """The path and the holder of each."""
        found = list(
            walk.walk(self.node, self.nested, self.leaves_only, self.is_leaf, children_first)
        )
        return sorted(found, key=lambda item: ".".join(item[0])) if self.sort else found

    def in_memory(self, children_first: bool = False) -> dict[Any, Entry] | None:
        """The short path: the entries by key, if the options are plain and the tree is dense."""
        entries = self.node._entries_
        if self.is_leaf is not None or self.sort or type(entries) is not dict:
            return None
        if not (self.nested or self.leaves_only):
            return entries
        found: dict[Any, Entry] = {}
        return found if self._collect(found, self.node, (), children_first) else None

    def _collect(
        self, found: dict[Any, Entry], node: Node, prefix: KeyPath, children_first: bool
    ) -> bool:
        entries = node._entries_
        if type(entries) is not dict:
            return node._is_non_tensor_
        for key, entry in entries.items():
            name = (*prefix, key) if prefix else key
            if type(entry) is Tensor or not isinstance(entry, Node):
                found[name] = entry
                continue
            if not (self.leaves_only or children_first):
                found[name] = entry
            if self.nested and not self._collect(found, entry, (*prefix, key), children_first):
                return False
            if children_first and not self.leaves_only:
                found[name] = entry
        return True

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __next__(self) -> Any:
        """Let `next(td.values(True, True))` work, as it does on a generator."""
        if self.started is None:
            self.started = iter(self)
        return next(self.started)

    def __len__(self) -> int:
        return len(self.found() if self.nested or self.leaves_only else self.node._keys_())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({[as_key(path) for path, _ in self.found()]})"


# Any: a key is a string or a tuple, depending on the arguments, as the overloads of keys() say.
class TensorDictKeys(Listing, KeysView[Any]):
    """A live, set-like view of keys. Any spelling of a nested key can be looked up in it."""

    def __iter__(self) -> Iterator[Any]:
        if self.nested or self.leaves_only or self.sort:
            entries = self.in_memory(True)
            return iter(
                [as_key(p) for p, _ in self.found(True)] if entries is None else list(entries)
            )
        return iter(list(self.node._keys_()))

    def __contains__(self, key: object) -> bool:
        if type(key) is str and not self.leaves_only:
            return key in self.node._keys_()
        path = unravel_key_to_tuple(key)
        holder = walk.owner_of(self.node, path) if self.nested or len(path) == 1 else None
        if not path or holder is None or path[-1] not in holder._keys_():
            return False
        is_leaf = self.is_leaf or walk.is_leaf_nontensor
        return not self.leaves_only or is_leaf(walk.kind_of(holder._describe_(path[-1])))


class TensorDictItems(Listing, ItemsView[Any, Value]):
    """A live view of keys and entries, which are read one at a time."""

    def __iter__(self) -> Iterator[tuple[Any, Value]]:
        if (entries := self.in_memory()) is not None:
            return iter(list(entries.items()))
        return ((as_key(path), holder._read_(path[-1])) for path, holder in self.found())

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and any(item[0] == k and item[1] is v for k, v in self)


class TensorDictValues(Listing, ValuesView[Value]):
    """A live view of entries, which are read one at a time."""

    def __iter__(self) -> Iterator[Value]:
        if (entries := self.in_memory()) is not None:
            return iter(list(entries.values()))
        return (holder._read_(path[-1]) for path, holder in self.found())

    def __contains__(self, value: object) -> bool:
        return any(value is entry for entry in self)
