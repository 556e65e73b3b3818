"""Comparing elements, and testing them."""

from __future__ import annotations

import builtins
from typing import Self, overload

import torch

from tensordict._algo import equality, reduce, walk
from tensordict._algo.operands import OperandLike, is_operand
from tensordict._core.node import Node
from tensordict._core.types import ShapeLike, Value
from tensordict._ops.operators import operate


class CompareOps(Node):
    """Comparisons give a container of boolean tensors, and take the operands of `add`.

    Between containers, `==` and `!=` also compare non-tensor values, and give one boolean for
    each batch element. Otherwise such values pass through.
    """

    def __eq__(self, other: Value) -> Self:  # type: ignore[override]  # Elementwise, as a tensor's is.
        if not is_operand(other):
            return NotImplemented
        return equality.compare(self, other, True)

    def __ne__(self, other: Value) -> Self:  # type: ignore[override]  # As above.
        if not is_operand(other):
            return NotImplemented
        return equality.compare(self, other, False)

    def __lt__(self, other: OperandLike) -> Self:
        return operate(self, torch.lt, other, locks=False)

    def __le__(self, other: OperandLike) -> Self:
        return operate(self, torch.le, other, locks=False)

    def __gt__(self, other: OperandLike) -> Self:
        return operate(self, torch.gt, other, locks=False)

    def __ge__(self, other: OperandLike) -> Self:
        return operate(self, torch.ge, other, locks=False)

    @overload
    def all(self, dim: None = None) -> bool: ...
    @overload
    def all(self, dim: ShapeLike) -> Self: ...
    def all(self, dim: ShapeLike | None = None) -> bool | Self:
        """Say whether every element of every tensor is true, or test that along `dim`."""
        if dim is None:
            return builtins.all(reduce.flat(leaf).all() for leaf in walk.tensors(self))
        return reduce.Along(torch.all).run(self, reduce.batch_dims(self, reduce.as_tuple(dim)))

    @overload
    def any(self, dim: None = None) -> bool: ...
    @overload
    def any(self, dim: ShapeLike) -> Self: ...
    def any(self, dim: ShapeLike | None = None) -> bool | Self:
        """Say whether any element of any tensor is true, or test that along `dim`."""
        if dim is None:
            return builtins.any(reduce.flat(leaf).any() for leaf in walk.tensors(self))
        return reduce.Along(torch.any).run(self, reduce.batch_dims(self, reduce.as_tuple(dim)))
