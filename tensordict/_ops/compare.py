"""Comparison."""

from __future__ import annotations

import builtins
import operator
from typing import Self

from tensordict._algo import pairwise, walk
from tensordict._core.node import Node


class CompareOps(Node):
    """Comparison."""

    def __eq__(self, other: object) -> Self:  # type: ignore[override]  # Elementwise, as a tensor's is.
        return pairwise.compare(self, other, operator.eq, True)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]  # As above.
        return pairwise.compare(self, other, operator.ne, False)

    def all(self) -> bool:
        """Say whether every element of every tensor is true."""
        return builtins.all(tensor.all() for tensor in walk.tensors(self))

    def any(self) -> bool:
        """Say whether any element of any tensor is true."""
        return builtins.any(tensor.any() for tensor in walk.tensors(self))
