"""Mapping over processes."""

from __future__ import annotations

from tensordict._core.node import Node


class ParallelOps(Node):
    """Mapping over processes."""
