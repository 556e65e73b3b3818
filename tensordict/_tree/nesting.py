"""Refusing containers that would hold themselves, or nest too deeply."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries.stacked import members_of
from tensordict._core.errors import MAX_DEPTH, too_deep
from tensordict._core.node import Node, unwrapped


def check_nesting(parent: Node, key: str, child: Node, depth: int = 0) -> None:
    """Raise unless `child` may go into `parent`, which lies `depth` levels below its root."""
    if parent._source_ is not None:
        parent = unwrapped(parent)
    if parent._parent_ is not None:
        depth = max(depth, level(parent))
    _descend(child, parent, key, MAX_DEPTH - depth)


def check_depth(member: Node) -> None:
    """Raise unless `member` may go into a new lazy stack, which nothing can hold yet."""
    _descend(member, None, "member", MAX_DEPTH)


def level(node: Node) -> int:
    """How many containers are known to lie above this one."""
    count = 0
    while count <= MAX_DEPTH and not is_compiling() and node._parent_ is not None:
        parent = node._parent_()
        if parent is None or not any(
            unwrapped(c) is node for c in _below(parent) if isinstance(c, Node)
        ):
            break
        node, count = parent, count + 1
    return count


def _descend(node: Node, forbidden: Node | None, key: str, room: int) -> None:
    if node._source_ is not None:
        node = unwrapped(node)
    if node is forbidden:
        raise ValueError(f"Key {key!r} would make a container hold itself. Store a copy() instead.")
    if room <= 0:
        raise too_deep(key)
    for entry in node._entries_.values() if node._is_dense_ else _below(node):
        if type(entry) is not Tensor and isinstance(entry, Node) and not entry._is_leaf_:
            _descend(entry, forbidden, key, room - 1)


def _below(node: Node) -> Iterable[object]:
    entries = node._entries_
    # A file or a server stores copies, so nothing in it can lead back here.
    return entries.values() if type(entries) is dict else members_of(node)
