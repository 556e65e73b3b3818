"""What `keys()`, `values()` and `items()` return."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from torch import Tensor

from tensordict._core.keys import as_key, unravel_key_to_tuple
from tensordict._core.node import EntryInfo, Node
from tensordict._core.types import IsLeaf, KeyPath, Value
from tensordict._tree import walk

Pair: TypeAlias = tuple[Any, Value]  # Any: a key is a string or a tuple.


class UnreadEntry:
    """An entry in a file, on a server or in a lazy stack, which is read when its turn comes."""

    def __init__(self, holder: Node, key: str) -> None:
        self.holder, self.key = holder, key


class EntryListing:
    """The entries of a container that match the arguments of `keys()`."""

    # Defaults on the class and no `__init__`, as most views have no options and are used once.
    node: Node
    nested: bool = False
    leaves_only: bool = False
    is_leaf: IsLeaf | None = None
    sort: bool = False
    plain: bool = True
    children_first: bool = False
    started: Iterator[Any] | None = None
    # `list(view)` asks for an iterator and then for the length. The two share one walk.
    counted: list[Pair] | None = None

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

    else:
        __init__ = object.__init__  # In place of the one that the views of a mapping have.

    def choosing(self, nested: bool, leaves_only: bool, is_leaf: IsLeaf | None, sort: bool) -> Self:
        """Take the arguments of `keys()`."""
        self.nested, self.leaves_only, self.is_leaf = nested, leaves_only, is_leaf
        self.sort, self.plain = sort, False
        return self

    def found(self, children_first: bool) -> list[Pair]:
        """Each key and entry. One that is not in memory is `UnreadEntry`."""
        node = self.node
        pairs: list[Pair] = []
        short = self.nested and not (self.is_leaf or self.sort)
        if short and _collect(pairs, node, (), self.leaves_only, children_first):
            return pairs
        found = walk.listed(node, self.nested, self.leaves_only, self.is_leaf, children_first)
        if self.sort:
            found = sorted(found, key=lambda item: ".".join(item[0]))
        return [
            (as_key(path), UnreadEntry(holder, path[-1]) if type(entry) is EntryInfo else entry)
            for path, holder, entry in found
        ]

    def walked(self) -> list[Pair]:
        """What an iterator starts on: the walk that `len` has made since, or else a new one."""
        pairs, self.counted = self.counted, None
        return self.found(self.children_first) if pairs is None else pairs

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __next__(self) -> Any:
        """Let `next(td.values(True, True))` work, as it does on a generator."""
        if self.started is None:
            self.started = iter(self)
        return next(self.started)

    def __len__(self) -> int:
        if self.plain:
            return len(self.node._entries_)
        self.counted = self.found(self.children_first)
        return len(self.counted)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({[key for key, _ in self.found(False)]})"


def _collect(
    pairs: list[Pair],
    node: Node,
    prefix: KeyPath,
    leaves_only: bool,
    children_first: bool,
) -> bool:
    """The short path of a nested listing. It says whether the whole tree is dense."""
    entries = node._entries_
    # A typed container may give its children classes, which its tensors do not show.
    if type(entries) is not dict or not (leaves_only or node._is_dense_):
        return False
    for key, entry in entries.items():
        if type(entry) is Tensor or not isinstance(entry, Node):
            pairs.append((prefix + (key,) if prefix else key, entry))
            continue
        path = prefix + (key,)
        if not (leaves_only or children_first):
            pairs.append((path if prefix else key, entry))
        if not (entry._is_leaf_ or _collect(pairs, entry, path, leaves_only, children_first)):
            return False
        if children_first and not leaves_only:
            pairs.append((path if prefix else key, entry))
    return True


def _keys(view: EntryListing) -> Iterator[Any]:
    for key, _ in view.walked():
        yield key


def _items(view: EntryListing) -> Iterator[Pair]:
    for pair in view.walked():
        entry = pair[1]
        yield (pair[0], entry.holder._read_(entry.key)) if type(entry) is UnreadEntry else pair


def _values(view: EntryListing) -> Iterator[Value]:
    for _, entry in view.walked():
        yield entry.holder._read_(entry.key) if type(entry) is UnreadEntry else entry


# Any: a key is a string or a tuple, depending on the arguments, as the overloads of keys() say.
class TensorDictKeys(EntryListing, KeysView[Any]):
    """A live, set-like view of keys. Any spelling of a nested key can be looked up in it."""

    children_first = True

    def __iter__(self) -> Iterator[Any]:
        if self.plain:
            return iter([*self.node._keys_()])
        self.counted = None
        return _keys(self)

    def __contains__(self, key: object) -> bool:
        if type(key) is str and not self.leaves_only:
            return self.node._has_(key)
        path = unravel_key_to_tuple(key)
        holder = walk.owner_of(self.node, path) if self.nested or len(path) == 1 else None
        if not path or holder is None or not holder._has_(path[-1]):
            return False
        is_leaf = self.is_leaf or walk.is_leaf_nontensor
        return not self.leaves_only or is_leaf(walk.class_of(holder._describe_(path[-1])))


class TensorDictItems(EntryListing, ItemsView[Any, Value]):
    """A live view of keys and entries, which are read one at a time."""

    def __iter__(self) -> Iterator[Pair]:
        node = self.node
        if not self.plain:
            self.counted = None
            return _items(self)
        if type(entries := node._entries_) is dict:
            return iter(entries.copy().items())
        return ((key, node._read_(key)) for key in [*node._keys_()])

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and any(item[0] == k and item[1] is v for k, v in self)


class TensorDictValues(EntryListing, ValuesView[Value]):
    """A live view of entries, which are read one at a time."""

    def __iter__(self) -> Iterator[Value]:
        node = self.node
        if not self.plain:
            self.counted = None
            return _values(self)
        if type(entries := node._entries_) is dict:
            return iter([*entries.values()])
        return (node._read_(key) for key in [*node._keys_()])

    def __contains__(self, value: object) -> bool:
        return any(value is entry for entry in self)
