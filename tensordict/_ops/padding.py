"""Padding, ragged entries and pinned memory."""

from __future__ import annotations

from tensordict._core.node import Node


class PaddingOps(Node):
    """Padding, ragged entries and pinned memory."""
