"""What `keys()`, `values()` and `items()` return."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from torch import Tensor

from tensordict._core.keys import as_key, unravel_key_to_tuple
from tensordict._core.node import EntryInfo, Node
from tensordict._core.types import IsLeaf, KeyPath, Value
from tensordict._tree import walk


class Listing:
    """The entries of a container that match the arguments of `keys()`."""

    # Defaults on the class, as most views are made with none of them and used once.
    nested: bool = False
    leaves_only: bool = False
    is_leaf: IsLeaf | None = None
    sort: bool = False
    plain: bool = True
    started: Iterator[Any] | None = None

    def __init__(
        self, node: Node, nested: bool, leaves_only: bool, is_leaf: IsLeaf | None, sort: bool
    ) -> None:
        self.node = node
        if nested or leaves_only or is_leaf or sort:
            self.nested, self.leaves_only, self.is_leaf = nested, leaves_only, is_leaf
            self.sort, self.plain = sort, False

    def found(self, children_first: bool = False) -> list[walk.Found]:
        """Each of them, unread."""
        found = walk.listed(self.node, self.nested, self.leaves_only, self.is_leaf, children_first)
        return sorted(found, key=lambda item: ".".join(item[0])) if self.sort else found

    def dense_leaves(self) -> list[tuple[Any, Value]] | None:
        """The short path for `(True, True)`: each key and tensor, if the whole tree is dense."""
        if not (self.nested and self.leaves_only) or self.is_leaf or self.sort:
            return None
        pairs: list[tuple[Any, Value]] = []
        return pairs if _collect(pairs, self.node, ()) else None

    def pairs(self) -> Iterator[tuple[Any, Value]]:
        """Each key and entry. What is not in memory is read when its turn comes."""
        node = self.node
        if self.plain:
            return ((key, node._read_(key)) for key in list(node._keys_()))
        if (pairs := self.dense_leaves()) is not None:
            return iter(pairs)
        return (
            (as_key(path), holder._read_(path[-1]) if type(entry) is EntryInfo else entry)
            for path, holder, entry in self.found()
        )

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
        return f"{type(self).__name__}({[as_key(path) for path, _, _ in self.found()]})"


def _collect(pairs: list[tuple[Any, Value]], node: Node, prefix: KeyPath) -> bool:
    entries = node._entries_
    if type(entries) is not dict:
        return node._is_leaf_
    for key, entry in entries.items():
        if type(entry) is Tensor or not isinstance(entry, Node):
            pairs.append((prefix + (key,) if prefix else key, entry))
        elif not _collect(pairs, entry, prefix + (key,)):
            return False
    return True


# Any: a key is a string or a tuple, depending on the arguments, as the overloads of keys() say.
class TensorDictKeys(Listing, KeysView[Any]):
    """A live, set-like view of keys. Any spelling of a nested key can be looked up in it."""

    def __iter__(self) -> Iterator[Any]:
        if self.plain:
            return iter(list(self.node._keys_()))
        if (pairs := self.dense_leaves()) is not None:
            return iter([key for key, _ in pairs])
        return iter([as_key(path) for path, _, _ in self.found(True)])

    def __contains__(self, key: object) -> bool:
        if type(key) is str and not self.leaves_only:
            return self.node._has_(key)
        path = unravel_key_to_tuple(key)
        holder = walk.owner_of(self.node, path) if self.nested or len(path) == 1 else None
        if not path or holder is None or not holder._has_(path[-1]):
            return False
        is_leaf = self.is_leaf or walk.is_leaf_nontensor
        return not self.leaves_only or is_leaf(walk.class_of(holder._describe_(path[-1])))


class TensorDictItems(Listing, ItemsView[Any, Value]):
    """A live view of keys and entries, which are read one at a time."""

    def __iter__(self) -> Iterator[tuple[Any, Value]]:
        entries = self.node._entries_
        return (
            iter(entries.copy().items()) if self.plain and type(entries) is dict else self.pairs()
        )

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and any(item[0] == k and item[1] is v for k, v in self)


class TensorDictValues(Listing, ValuesView[Value]):
    """A live view of entries, which are read one at a time."""

    def __iter__(self) -> Iterator[Value]:
        entries = self.node._entries_
        if self.plain and type(entries) is dict:
            return iter(list(entries.values()))
        if (pairs := self.dense_leaves()) is not None:
            return iter([entry for _, entry in pairs])
        return (entry for _, entry in self.pairs())

    def __contains__(self, value: object) -> bool:
        return any(value is entry for entry in self)
