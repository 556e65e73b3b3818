"""The storage that all tensors of a dense container lie in, when they share one."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from tensordict._core.node import Node


class Backing:
    """Set on a locked container whose tensors are mapped, shared or consolidated.

    Unlocking drops it, since entries can then be replaced by ones that lie elsewhere.
    """

    is_shared: bool = False
    is_memmap: bool = False
    is_consolidated: bool = False

    def moved(self, node: Node, device: torch.device, non_blocking: bool) -> Node | None:
        """Copy the container to a device in one block. None leaves it to go leaf by leaf."""
        return None

    def viewed(self, view: Node) -> None:
        """Mark a view of the container as lying in the same storage."""

    def check_writable(self, node: Node) -> None:
        """Raise if a write in place would be lost, as one to a file that was replaced is."""

    def reduce(self, node: Node) -> tuple[object, ...] | None:
        """Pickle the container, as `__reduce__` would. None leaves it to go leaf by leaf."""
        return None
