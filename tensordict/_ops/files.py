"""Saving to files and loading from them."""

from __future__ import annotations

from tensordict._core.node import Node


class FileOps(Node):
    """Saving to files and loading from them."""
