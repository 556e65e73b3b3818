"""`Rebuild`: the one way in which a new tree is made from an old one, entry by entry."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries.stacked import member_part, restacked
from tensordict._core.node import Described, Entry, N, Node, Reason, kind_of, unwrapped
from tensordict._core.types import KeyPath

# Any: each subclass knows what its operands are.
Others: TypeAlias = Sequence[Any]
"""What goes down the tree beside it: other containers, numbers, or the state of an algorithm."""

R = TypeVar("R")


class Rebuild:
    """Makes a tree like another. A subclass overrides the steps in which it differs.

    `run` takes care of typed classes, of lazy stacks, and of the operands that lie beside a
    container. A step that returns None leaves its key out.

    Attributes:
        reason: Why typed containers are made, which decides whether `__post_init__` runs.
        keeps_class: Whether typed containers and subclasses keep their class.
        reads: Whether leaves are read. If not, those in a file are passed as `EntryInfo`.
    """

    reason: Reason = Reason.REBUILD
    keeps_class: bool = True
    reads: bool = True

    def run(self, node: N, others: Others = (), path: KeyPath = ()) -> N | None:
        """The result for the container at `path`."""
        if node._is_leaf_:
            return self.alone(node)
        store = node if node._source_ is None else node._source_
        if store._members_ is None:
            result = self.level(node, others, path)
        else:
            result = self.stack(node, others, path)
        if result is None or not self.keeps_class:
            return result  # type: ignore[return-value]  # Plain containers have the same interface.
        return node._wrap_(result, self.reason)

    def whole(self, node: N, others: Others = (), path: KeyPath = ()) -> N:
        """`run`, for a rebuild that leaves out no container."""
        result = self.run(node, others, path)
        assert result is not None
        return result

    def level(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        """The result for the entries of one container. A lazy stack is read as a dense one."""
        fn = self.for_plain(node, others)
        tables = self.tables(node, others) if others and fn is not None else None
        if others and tables is None:
            fn = None
        entries: dict[str, Entry] = {}
        held: Mapping[str, Any]  # Any: an entry is merely described only if the subclass asks.
        if node._is_dense_:
            held = node._entries_
        else:
            held = node._read_all_() if self.reads else node._describe_all_()
        for key, entry in held.items():
            if type(entry) is Tensor and fn is not None and not entry.is_nested:
                try:
                    if not tables:
                        entries[key] = fn(entry)
                        continue
                    partner = tables[0].get(key)
                    if type(partner) is Tensor and partner.ndim == entry.ndim:
                        if len(tables) == 1:
                            entries[key] = fn(entry, partner)
                            continue
                        if (partners := _partners(tables, key, entry.ndim)) is not None:
                            entries[key] = fn(entry, *partners)
                            continue
                except Exception as error:
                    self.explain(error, (*path, key))
                    raise
            result: Entry | None
            if isinstance(entry, Node) and not entry._is_leaf_:
                result = self.child(node, path + (key,), entry, others)
            else:
                result = self.leaf(node, path + (key,), entry, others)
            if result is not None:
                entries[key] = result
        return self.container(node, entries, others, path)

    # The steps.

    def for_plain(self, node: Node, others: Others) -> Callable[..., Tensor] | None:
        """A function that does for the plain tensors of `node` what `leaf` does, with no detour.

        It gets the tensor, and the plain tensor of that rank which each of the `tables` holds.
        """
        return None

    def tables(self, node: Node, others: Others) -> list[Mapping[str, Entry]] | None:
        """Where `for_plain` finds its partners. None leaves every tensor to `leaf`."""
        found = []
        for other in others:
            if not isinstance(other, Node):
                return None
            store = other if other._source_ is None else unwrapped(other)
            if not store._is_dense_ or store._shape_ != node._shape_:
                return None
            found.append(store._entries_)
        return found

    def explain(self, error: Exception, path: KeyPath) -> None:
        """Add the key to an error that the function of `for_plain` has raised."""

    # Any: an entry, or an `EntryInfo` if the subclass does not read.
    def leaf(self, holder: Node, path: KeyPath, entry: Any, others: Others) -> Entry | None:
        """The result for one leaf of any kind. `others` lie beside its holder; see `below`."""
        raise NotImplementedError

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Others) -> Entry | None:
        """The result for a nested container."""
        return self.run(
            entry, [self.below(other, path) for other in others] if others else (), path
        )

    def container(
        self, node: Node, entries: dict[str, Entry], others: Others, path: KeyPath
    ) -> Node | None:
        """The plain container for the results of one level."""
        return build.dense(entries, node._shape_, node._device_, node._names_)

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        """The result for a lazy stack, member by member. Return `level(...)` for a dense one."""
        members = node._members_ or []
        results = [
            self.run(member, [self.part(other, node, position) for other in others], path)
            for position, member in enumerate(members)
        ]
        if members and all([result is None for result in results]):
            return None
        filled = [
            build.dense({}, member._shape_, member._device_, None) if result is None else result
            for member, result in zip(members, results, strict=True)
        ]
        return restacked(node, filled)

    def alone(self, leaf: N) -> N | None:
        """The result when the root is itself a leaf."""
        return kind_of(leaf).carried(leaf)

    def below(self, other: Any, path: KeyPath) -> Any:  # Any: see `Others`.
        """What an operand holds under the last key of `path`. A number is the same everywhere."""
        return other._entries_.get(path[-1]) if isinstance(other, Node) else other

    def part(self, other: Any, stack: Node, position: int) -> Any:  # Any: see `Others`.
        """The part of an operand that lies beside one member of a lazy stack."""
        return member_part(other, stack, position) if isinstance(other, Node) else other


def _partners(tables: list[Mapping[str, Entry]], key: str, rank: int) -> list[Tensor] | None:
    found = []
    for table in tables:
        partner = table.get(key)
        if type(partner) is not Tensor or partner.ndim != rank:
            return None
        found.append(partner)
    return found


class _ByFunction(Rebuild):
    def __init__(
        self,
        change: Callable[[KeyPath, Entry], Entry | None],
        device: torch.device | None,
        reason: Reason,
    ) -> None:
        self.change, self.device, self.reason = change, device, reason

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry | None:
        return self.change(path, entry)

    def alone(self, leaf: N) -> N | None:
        return cast("N | None", self.change((), leaf))

    def container(
        self, node: Node, entries: dict[str, Entry], others: Others, path: KeyPath
    ) -> Node:
        return build.dense(entries, node._shape_, self.device or node._device_, node._names_)


def rebuild(
    node: N,
    change: Callable[[KeyPath, Entry], Entry | None],
    device: torch.device | None = None,
    reason: Reason = Reason.REBUILD,
) -> N:
    """The same tree with `change(path, leaf)` for each leaf, unchecked. None leaves one out."""
    return _ByFunction(change, device, reason).whole(node)


def fold(
    node: Node,
    leaf: Callable[[KeyPath, Node, Described], R],
    container: Callable[[KeyPath, Node, dict[str, R]], R],
    stack: Callable[[KeyPath, Node, list[R]], R] | None = None,
    read: bool = True,
    path: KeyPath = (),
) -> R:
    """Make something other than a container of a tree, from the bottom up.

    Args:
        node: The root.
        leaf: Takes the path of a leaf, its holder and the leaf.
        container: Takes the path of a container, the container and the results of its entries.
        stack: Takes the results of the members instead. Without it, a lazy stack is read as dense.
        read: Whether leaves are read, or only described where that would cost something.
        path: The path of the root.
    """
    if stack is not None and node._members_ is not None:
        return stack(
            path, node, [fold(m, leaf, container, stack, read, path) for m in node._members_]
        )
    results: dict[str, R] = {}
    for key, entry in (node._read_all_() if read else node._describe_all_()).items():
        if type(entry) is Tensor or not isinstance(entry, Node) or entry._is_leaf_:
            results[key] = leaf((*path, key), node, entry)
        else:
            results[key] = fold(entry, leaf, container, stack, read, (*path, key))
    return container(path, node, results)
