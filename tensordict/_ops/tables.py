"""Tables."""

from __future__ import annotations

from tensordict._core.node import Node


class TableOps(Node):
    """Tables."""
