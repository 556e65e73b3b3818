"""Locking, and the `with` form of operations."""

from __future__ import annotations

from types import TracebackType
from typing import Self

from tensordict._algo import writeback
from tensordict._core import context, locking
from tensordict._core.node import Node


class LockOps(Node):
    """Locking, and the `with` form of operations."""

    @property
    def is_locked(self) -> bool:
        """Whether entries cannot be added, replaced or removed. In-place writes still work."""
        return locking.is_locked(self)

    @is_locked.setter
    def is_locked(self, value: bool) -> None:
        (locking.lock if value else locking.unlock)(self)

    def lock_(self) -> Self:
        """Lock this container and all below it. In a `with` statement, only for the block."""
        was_locked = self._locked_
        return context.reversible(locking.lock(self), self, writeback.restore_lock, was_locked)

    def unlock_(self) -> Self:
        """Unlock this container and all below it. In a `with` statement, only for the block."""
        was_locked = locking.is_locked(self)
        return context.reversible(locking.unlock(self), self, writeback.restore_lock, was_locked)

    def __enter__(self) -> Self:
        """Start a block whose end undoes the operation that gave this container."""
        context.enter(self)
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        context.leave(self, exc_type is None)
