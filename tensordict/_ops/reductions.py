"""Reductions."""

from __future__ import annotations

from tensordict._core.node import Node


class ReductionOps(Node):
    """Reductions."""
