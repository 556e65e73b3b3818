"""The parameters of modules, and state dicts."""

from __future__ import annotations

from tensordict._core.node import Node


class ModuleOps(Node):
    """The parameters of modules, and state dicts."""
