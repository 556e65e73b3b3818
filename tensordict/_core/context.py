"""The `with` form of operations: what to do when the block ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from tensordict._core.entries.stacked import is_stack
from tensordict._core.node import N, Node

Finish: TypeAlias = Callable[[bool], None]
"""Ends a block. It is told whether the block ran without an exception."""

# Any: each operation passes on its own arguments.
Undo: TypeAlias = tuple[Callable[..., Finish | None], Callable[[], Node | None], tuple[Any, ...]]

_put = object.__setattr__  # A typed container refuses attributes that are not fields.


class _Held:
    """A strong reference that is read as a weak one is."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __call__(self) -> Node:
        return self.node


def reversible(result: N, origin: Node, begin: Callable[..., Finish | None], *args: object) -> N:
    """Let `result` be used in a `with` block, which calls `begin(result, origin, *args)`.

    The origin is held weakly, or every result would keep the tensors it was made from alive.
    """
    reference: Callable[[], Node | None] = weakref.ref(origin)
    if is_stack(origin) and result is not origin:
        # `stack["child"]` is made anew on each read, and would be gone before the block starts.
        reference = _Held(irreversible(origin))
    _put(result, "_undo_", (begin, reference, args))
    return result


def irreversible(node: N) -> N:
    """Mark an operation that changed nothing, so that a block on it undoes no earlier one."""
    if node._undo_ is not None:
        _put(node, "_undo_", None)
    return node


def enter(node: Node) -> None:
    """Start a block on the result of the last reversible operation."""
    finish = None
    if node._undo_ is not None:
        begin, reference, args = node._undo_
        origin = reference()
        if origin is not None:
            finish = begin(node, origin, *args)
        _put(node, "_undo_", None)
    _put(node, "_open_blocks_", (*node._open_blocks_, finish or _do_nothing))


def leave(node: Node, succeeded: bool) -> None:
    """End the innermost block."""
    finish = node._open_blocks_[-1]
    _put(node, "_open_blocks_", node._open_blocks_[:-1])
    finish(succeeded)


def _do_nothing(succeeded: bool) -> None:
    pass
