"""Filling and choosing by mask."""

from __future__ import annotations

from tensordict._core.node import Node


class MaskOps(Node):
    """Filling and choosing by mask."""
