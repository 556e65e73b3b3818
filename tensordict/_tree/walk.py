"""Finding an entry by its path, and `entries`: the one walk over all of a tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from tensordict._core import errors
from tensordict._core.entries.stacked import holders
from tensordict._core.entries.stacked import member_part as member_part
from tensordict._core.entries.stacked import members_of as members_of
from tensordict._core.entries.stacked import stack_name as stack_name
from tensordict._core.node import Described, Entry, EntryInfo, Node
from tensordict._core.node import as_child as as_child
from tensordict._core.node import entry_shape as entry_shape
from tensordict._core.types import IsLeaf, KeyPath

Found: TypeAlias = "tuple[KeyPath, Node, Described]"
"""The path of an entry, the container that holds it, and the entry."""


def default_is_leaf(cls: type) -> bool:
    """Say whether entries of this class are leaves by default: tensors are, and nothing else."""
    return not issubclass(cls, Node)


def is_leaf_nontensor(cls: type) -> bool:
    """Say whether entries of this class are tensors or non-tensor values. Pass it as `is_leaf`."""
    return not issubclass(cls, Node) or cls._is_leaf_


class MemberLeaves:
    """An `is_leaf` with which `items` and `values` give the tensors that a lazy stack stores."""

    def __call__(self, cls: type) -> bool:
        return default_is_leaf(cls)


def is_node(value: object) -> bool:
    """The `is_leaf` with which a pytree stops at containers."""
    return isinstance(value, Node)


def child_of(node: Node, key: str) -> Node | None:
    """The nested container under `key`, if there is one. It reads no data."""
    if node._is_dense_:
        return as_child(node._entries_.get(key))
    return as_child(node._describe_(key)) if node._has_(key) else None


def owner_of(node: Node, path: KeyPath) -> Node | None:
    """The container that holds, or would hold, the last part of `path`."""
    if len(path) == 1:
        return node
    if not node._is_dense_:
        return node._reach_(path[:-1])
    dense = type(node)
    child: Any = node  # Any: nearly all levels are told by their exact type.
    for depth, key in enumerate(path[:-1], 1):
        child = child._entries_.get(key)
        if type(child) is not dense:
            child = as_child(child)
            return None if child is None else owner_of(child, path[depth:])
    return child  # type: ignore[no-any-return]  # As above.


def has(node: Node, path: KeyPath) -> bool:
    """Say whether there is an entry at `path`."""
    owner = owner_of(node, path)
    return owner is not None and owner._has_(path[-1])


def find(node: Node, path: KeyPath) -> Entry | None:
    """The entry at `path`, or None."""
    owner = owner_of(node, path)
    return None if owner is None else owner._entries_.get(path[-1])


def holder_of(node: Node, path: KeyPath) -> Node:
    """The container that holds the existing entry at `path`."""
    owner = owner_of(node, path)
    if owner is None or not owner._has_(path[-1]):
        raise not_found(node, path)
    return owner


def fetch(node: Node, path: KeyPath) -> Entry:
    """The existing entry at `path`."""
    return holder_of(node, path)._read_(path[-1])


def not_found(node: Node, path: KeyPath, under: KeyPath = ()) -> KeyError:
    """The error for a missing path. It names the first part that is missing."""
    key = path[0]
    if key not in node._keys_():
        nested = (p for p, _, _ in entries(node) if key in (p[-1], ".".join(p), "/".join(p)))
        meant = next(nested, None)
        hint = f" Did you mean {errors.show_key((*under, *meant))}?" if meant else ""
        return errors.missing_key(key, type(node).__name__, node._keys_(), under, hint)
    child = child_of(node, key)
    if child is None:
        return leaf_in_the_way((*under, key), (*under, *path))
    return not_found(child, path[1:], (*under, key))


def leaf_in_the_way(leaf: KeyPath, path: KeyPath) -> KeyError:
    """The error for a path that leads through a leaf."""
    return errors.LeafInTheWayError(
        f"key {errors.show_key(path)} needs a nested container at {errors.show_key(leaf)}, but "
        "that entry is a leaf."
    )


def class_of(described: Described) -> type:
    """The class that an entry has, or will have once read."""
    return described.kind if isinstance(described, EntryInfo) else type(described)


def is_tensor(described: Described) -> bool:
    """Say whether an entry, read or not, is a tensor."""
    if isinstance(described, EntryInfo):
        return described.dtype is not None
    return isinstance(described, Tensor)


def entries(
    node: Node,
    *,
    read: bool = False,
    shapes: bool = True,
    by_member: bool = False,
    numbered: bool = False,
    children_first: bool = False,
    prefix: KeyPath = (),
) -> list[Found]:
    """Every entry of a tree in order, nested containers included.

    Args:
        node: The root.
        read: Read each level in one trip. Otherwise what is not in memory is only described.
        shapes: Whether such a description must have the right shape, dtype and device.
        by_member: List what the members of a lazy stack hold, instead of what the stack reads as.
        numbered: With `by_member`, put the position of the member into each path.
        children_first: List a container after its entries, instead of before them.
        prefix: What each path starts with.
    """
    found: list[Found] = []
    look = _read if read else _describe if shapes else _classify
    _visit(found, node, prefix, look, by_member, numbered, children_first)
    return found


def _read(node: Node) -> Mapping[str, Described]:
    return node._read_all_()


def _describe(node: Node) -> Mapping[str, Described]:
    return node._describe_all_()


def _classify(node: Node) -> Mapping[str, Described]:
    return node._classify_all_()


def _visit(
    found: list[Found],
    node: Node,
    prefix: KeyPath,
    look: Callable[[Node], Mapping[str, Described]],
    by_member: bool,
    numbered: bool,
    children_first: bool,
) -> None:
    if by_member and node._members_ is not None:
        for position, member in enumerate(node._members_):
            below = (*prefix, str(position)) if numbered else prefix
            _visit(found, member, below, look, by_member, numbered, children_first)
        return
    for key, entry in (node._entries_ if node._is_dense_ else look(node)).items():
        if type(entry) is Tensor or not isinstance(entry, Node) or entry._is_leaf_:
            found.append((prefix + (key,), node, entry))
            continue
        path = prefix + (key,)
        if not children_first:
            found.append((path, node, entry))
        _visit(found, entry, path, look, by_member, numbered, children_first)
        if children_first:
            found.append((path, node, entry))


def listed(
    node: Node,
    nested: bool = True,
    leaves_only: bool = False,
    is_leaf: IsLeaf | None = None,
    children_first: bool = False,
    prefix: KeyPath = (),
) -> list[Found]:
    """The entries that `keys()` lists with these arguments. It reads no data."""
    members = isinstance(is_leaf, MemberLeaves) and not children_first
    found: list[Found]
    if nested or members:
        found = entries(
            node,
            shapes=False,
            by_member=members,
            numbered=True,
            children_first=children_first,
            prefix=prefix,
        )
        if not nested:
            top = holders(node)
            found = [item for item in found if any([item[1] is holder for holder in top])]
    else:
        found = [((*prefix, key), node, entry) for key, entry in node._classify_all_().items()]
    if not leaves_only:
        return found
    if is_leaf is None:
        return [item for item in found if type(item[2]) is Tensor or is_tensor(item[2])]
    return [item for item in found if is_leaf(class_of(item[2]))]


def walk(
    node: Node,
    nested: bool = True,
    leaves_only: bool = False,
    is_leaf: IsLeaf | None = None,
    children_first: bool = False,
    prefix: KeyPath = (),
) -> Iterator[tuple[KeyPath, Node]]:
    """The path and the holder of each entry that is `listed`."""
    found = listed(node, nested, leaves_only, is_leaf, children_first, prefix)
    return iter([(path, holder) for path, holder, _ in found])


def leaves(node: Node, prefix: KeyPath = ()) -> dict[KeyPath, Entry]:
    """Read every entry but the containers. A lazy stack is read as if it were dense."""
    found: list[Any] = entries(node, read=True, prefix=prefix)  # Any: none is merely described.
    return {path: e for path, _, e in found if type(e) is Tensor or as_child(e) is None}


def stored_tensors(node: Node) -> list[Tensor | EntryInfo]:
    """Each tensor, unread. A lazy stack gives those of its members."""
    found: list[Tensor | EntryInfo] = []
    _add_tensors(found, node)
    return found


def _add_tensors(found: list[Tensor | EntryInfo], node: Node) -> None:
    """`_visit` without the paths, which take most of its time."""
    if node._members_ is not None:
        for member in node._members_:
            _add_tensors(found, member)
        return
    store = node if node._source_ is None else node._source_
    for entry in (store._entries_ if store._is_dense_ else store._describe_all_()).values():
        if type(entry) is Tensor:
            found.append(entry)
        elif not isinstance(entry, Node):
            found += [entry] if is_tensor(entry) else []
        elif not entry._is_leaf_:
            _add_tensors(found, entry)


def live_tensors(node: Node) -> list[Tensor]:
    """The tensors in memory, without those that a file or a server holds."""
    return [tensor for tensor in stored_tensors(node) if isinstance(tensor, Tensor)]


def tensors(node: Node) -> list[Tensor]:
    """Every tensor as it is stored: for a lazy stack, those of each member."""
    found: list[Any] = stored_tensors(node)  # Any: what is described as a tensor reads as one.
    if any([type(tensor) is EntryInfo for tensor in found]):
        found = [
            holder._read_(path[-1]) if type(entry) is EntryInfo else entry
            for path, holder, entry in entries(node, by_member=True)
            if is_tensor(entry)
        ]
    return found


def is_empty(node: Node) -> bool:
    """Say whether a tree has no leaf. Unlike `entries`, it stops at the first."""
    store = node if node._source_ is None else node._source_
    if store._members_ is not None:
        return all(is_empty(member) for member in store._members_)
    for entry in (store._entries_ if store._is_dense_ else store._classify_all_()).values():
        if type(entry) is Tensor or not isinstance(entry, Node) or not is_empty(entry):
            return False
    return not node._is_leaf_
