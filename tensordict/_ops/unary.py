"""Pointwise functions of one container."""

from __future__ import annotations

from tensordict._core.node import Node


class UnaryOps(Node):
    """Pointwise functions of one container."""
