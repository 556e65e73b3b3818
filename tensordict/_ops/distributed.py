"""Communication through torch.distributed."""

from __future__ import annotations

from tensordict._core.node import Node


class DistributedOps(Node):
    """Communication through torch.distributed."""
