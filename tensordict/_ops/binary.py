"""Pointwise functions of several operands."""

from __future__ import annotations

from tensordict._core.node import Node


class BinaryOps(Node):
    """Pointwise functions of several operands."""
