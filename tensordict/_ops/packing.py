"""Joining the leaves of one container."""

from __future__ import annotations

from tensordict._core.node import Node


class PackingOps(Node):
    """Joining the leaves of one container."""
