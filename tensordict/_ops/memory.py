"""Shared memory and consolidation."""

from __future__ import annotations

from tensordict._core.node import Node


class MemoryOps(Node):
    """Shared memory and consolidation."""
