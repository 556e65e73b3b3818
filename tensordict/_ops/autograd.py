"""Gradients."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from tensordict._core.node import Node


class AutogradOps(Node):
    """Gradients."""

    def detach(self) -> Self:
        """Return views of the tensors that are cut off from the autograd graph."""
        return self._map_(Tensor.detach, True)
