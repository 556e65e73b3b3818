"""Conversions to and from plain Python objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from tensordict._algo import convert
from tensordict._core.node import Node
from tensordict._core.types import Value

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict


class ConvertOps(Node):
    """Conversions to and from plain Python objects."""

    def to_dict(self, *, retain_none: bool = True) -> dict[str, Value]:
        """Return nested dicts around the same tensors."""
        return convert.to_dict(self, retain_none)

    def to_tensordict(self) -> TensorDict:
        """Return a copy made of plain, dense containers."""
        return cast("TensorDict", convert.to_tensordict(self))
