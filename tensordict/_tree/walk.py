"""Finding and listing the entries of a tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tensordict._core import errors
from tensordict._core.index import along
from tensordict._core.leaves import shape_of
from tensordict._core.node import Entry, EntryInfo, N, Node, Reason
from tensordict._core.types import IsLeaf, KeyPath, Shape


def default_is_leaf(cls: type) -> bool:
    """Say whether entries of this class are leaves by default: tensors are, and nothing else."""
    return not issubclass(cls, Node)


def is_leaf_nontensor(cls: type) -> bool:
    """Say whether entries of this class are tensors or non-tensor values. Pass it as `is_leaf`."""
    return not issubclass(cls, Node) or cls._is_non_tensor_


class MemberLeaves:
    """An `is_leaf` with which `items` and `values` give the tensors that a lazy stack stores."""

    def __call__(self, cls: type) -> bool:
        return default_is_leaf(cls)


def is_node(value: object) -> bool:
    """The `is_leaf` with which a pytree stops at containers."""
    return isinstance(value, Node)


def as_child(entry: object) -> Node | None:
    """The entry if it is a nested container, else None."""
    return entry if isinstance(entry, Node) and not entry._is_non_tensor_ else None


def child_of(node: Node, key: str) -> Node | None:
    """The nested container under `key`, if there is one. It reads no data."""
    return as_child(node._describe_(key)) if key in node._keys_() else None


def owner_of(node: Node, path: KeyPath) -> Node | None:
    """The container that holds, or would hold, the last part of `path`."""
    for key in path[:-1]:
        child = child_of(node, key)
        if child is None:
            return None
        node = child
    return node


def has(node: Node, path: KeyPath) -> bool:
    """Say whether there is an entry at `path`."""
    owner = owner_of(node, path)
    return owner is not None and path[-1] in owner._keys_()


def find(node: Node, path: KeyPath) -> Entry | None:
    """The entry at `path`, or None."""
    owner = owner_of(node, path)
    return None if owner is None else owner._entries_.get(path[-1])


def holder_of(node: Node, path: KeyPath) -> Node:
    """The container that holds the existing entry at `path`."""
    owner = owner_of(node, path)
    if owner is None or path[-1] not in owner._keys_():
        raise not_found(node, path)
    return owner


def fetch(node: Node, path: KeyPath) -> Entry:
    """The existing entry at `path`."""
    return holder_of(node, path)._read_(path[-1])


def not_found(node: Node, path: KeyPath, under: KeyPath = ()) -> KeyError:
    """The error for a missing path. It names the first part that is missing."""
    key = path[0]
    if key not in node._keys_():
        nested = (p for p, _ in walk(node) if key in (p[-1], ".".join(p), "/".join(p)))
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


def kind_of(described: Entry | EntryInfo) -> type:
    """The class that an entry has, or will have once read."""
    return described.kind if isinstance(described, EntryInfo) else type(described)


def is_tensor(described: Entry | EntryInfo) -> bool:
    """Say whether an entry, read or not, is a tensor."""
    return (
        described.dtype is not None
        if isinstance(described, EntryInfo)
        else isinstance(described, Tensor)
    )


def entry_shape(described: Entry | EntryInfo) -> Shape:
    """The shape of a tensor or the batch size of anything else, with -1 where rows differ."""
    if isinstance(described, Node):
        return described._shape_
    return described.shape if isinstance(described, EntryInfo) else shape_of(described)


def walk(
    node: Node,
    nested: bool = True,
    leaves_only: bool = False,
    is_leaf: IsLeaf | None = None,
    children_first: bool = False,
    prefix: KeyPath = (),
) -> Iterator[tuple[KeyPath, Node]]:
    """Yield the path of each entry and the container that holds it. It reads no data."""
    if isinstance(is_leaf, MemberLeaves) and node._members_ is not None and not children_first:
        for position, member in enumerate(node._members_):
            yield from walk(member, nested, leaves_only, is_leaf, False, (*prefix, str(position)))
        return
    for key in list(node._keys_()):
        path = (*prefix, key)
        if not (nested or leaves_only):
            yield path, node
            continue
        described = node._describe_(key)
        if type(described) is Tensor and is_leaf is None:
            yield path, node
            continue
        leaf = (is_leaf or default_is_leaf)(kind_of(described))
        listed = leaf or not leaves_only
        if listed and not children_first:
            yield path, node
        if nested and isinstance(described, Node):
            yield from walk(described, nested, leaves_only, is_leaf, children_first, path)
        if listed and children_first:
            yield path, node


def leaves(node: Node, prefix: KeyPath = ()) -> dict[KeyPath, Entry]:
    """Read every tensor and non-tensor entry. A lazy stack is read as if it were dense."""
    found: dict[KeyPath, Entry] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, Node) and not entry._is_non_tensor_:
            found.update(leaves(entry, (*prefix, key)))
        else:
            found[(*prefix, key)] = entry
    return found


def stored_tensors(node: Node) -> Iterator[tuple[Node, str, Tensor | EntryInfo]]:
    """Yield each tensor, unread, with its holder and key. Lazy stacks yield their members'."""
    if node._members_ is not None:
        for member in node._members_:
            yield from stored_tensors(member)
        return
    for key in list(node._keys_()):
        described = node._describe_(key)
        if isinstance(described, Node):
            yield from stored_tensors(described)
        elif is_tensor(described):
            yield node, key, described


def live_tensors(node: Node) -> list[Tensor]:
    """The tensors in memory, without those that a file or a server holds."""
    entries = node._entries_
    if type(entries) is not dict:
        return [tensor for _, _, tensor in stored_tensors(node) if isinstance(tensor, Tensor)]
    found = []
    for entry in entries.values():
        if type(entry) is Tensor or not isinstance(entry, Node):
            found.append(entry)
        elif not entry._is_non_tensor_:
            found += live_tensors(entry)
    return found


def tensors(node: Node) -> list[Tensor]:
    """Every tensor as it is stored: for a lazy stack, those of each member."""
    found: list[Any] = [  # Any: reading what was described as a tensor gives a tensor.
        tensor if isinstance(tensor, Tensor) else holder._read_(key)
        for holder, key, tensor in stored_tensors(node)
    ]
    return found


def members_of(node: N) -> list[N]:
    """The members of a lazy stack, each in the class that wraps the stack."""
    return [node._wrap_(member, Reason.SHELL) for member in node._members_ or ()]


def stack_name(stack: Node) -> str | None:
    """The name of the dimension along which the members of a lazy stack lie."""
    return stack._names_[stack._stack_dim_] if stack._names_ else None


def member_part(other: Node, stack: Node, position: int) -> Node:
    """The rows of `other` that lie beside one member of a lazy stack."""
    return other._index_(along(stack._stack_dim_, position, other._shape_))


def is_empty(node: Node) -> bool:
    """Say whether a tree has neither tensors nor non-tensor values."""
    if node._members_ is not None:
        return all(is_empty(member) for member in node._members_)
    for key in node._keys_():
        child = node._describe_(key)
        if not isinstance(child, Node) or not is_empty(child):
            return False
    return not node._is_non_tensor_
