"""Python's operators."""

from __future__ import annotations

from tensordict._core.node import Node


class OperatorOps(Node):
    """Python's operators."""
