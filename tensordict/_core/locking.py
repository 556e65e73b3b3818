"""Locking a tree, so that its keys and the objects behind them cannot change."""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.node import N, Node, unwrapped


def children(node: Node) -> list[Node]:
    """The containers directly below this one: the members of a lazy stack, else its entries."""
    if node._members_ is not None:
        return node._members_
    return [
        entry
        for entry in node._classify_all_().values()
        if type(entry) is not Tensor and isinstance(entry, Node) and not entry._is_leaf_
    ]


def stores(node: Node) -> list[Node]:
    """Every container of a tree, without its wrappers."""
    store = unwrapped(node)
    found = [store]
    for child in children(store):
        found += stores(child)
    return found


def lock(node: N, holder: Node | None = None) -> N:
    """Lock a container and all below it. `holder` is the parent that locks it."""
    store = unwrapped(node)
    store._locked_ = True
    if holder is not None and not is_compiling():
        others = [ref for ref in store._lock_holders_ if ref() is not None and ref() is not holder]
        store._lock_holders_ = (*others, weakref.ref(holder))
    for child in children(store):
        lock(child, store)
    return node


def is_locked(node: Node) -> bool:
    """Say whether a container is locked. A lazy stack is, too, if all its members are."""
    if node._locked_ or not node._members_:
        return node._locked_
    return is_locked(node._members_[0]) and all(map(is_locked, node._members_))


def locked_like(result: N, origin: Node) -> N:
    """Lock the result of an operation if the container that it came from is locked."""
    return lock(result) if origin._locked_ else result


def unlock(node: N) -> N:
    """Unlock a container and all below it, unless another locked container holds any of them."""
    tree = stores(node)
    if not is_compiling():
        _check_holders(tree)
    for store in tree:
        store._locked_ = False
        if store._backing_ is not None:
            store._backing_ = None
    return node


def _check_holders(tree: list[Node]) -> None:
    inside = {id(store) for store in tree}
    for store in tree:
        for ref in store._lock_holders_:
            holder = ref()
            if holder is None or not holder._locked_ or id(holder) in inside:
                continue
            if any(unwrapped(child) is store for child in children(holder)):
                raise RuntimeError(
                    "Cannot unlock a tensordict that is part of a locked graph: a locked "
                    f"container with keys {list(holder._keys_())} holds it, or one of its "
                    "children. Unlock that container, or work on a copy()."
                )
