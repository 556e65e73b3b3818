"""Filling the leaves, in all rows or in those that a mask selects."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from tensordict._algo import assign, choose, inplace
from tensordict._algo.operands import Operand, OperandLike, Scalar, plain, row_mask
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.locking import locked_like
from tensordict._core.node import Node


class MaskOps(Node):
    """Filling and choosing. A mask is a boolean tensor over the leading batch dimensions."""

    def where(
        self,
        condition: Tensor,
        other: OperandLike,
        *,
        out: Self | None = None,
        pad: float | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """Take the rows of `self` where `condition` is true, and the others from `other`.

        Args:
            condition: The mask.
            other: A container, whose non-tensor values come with its rows; or a number or a
                tensor, which broadcasts with each leaf from the right.
            out: A container to `update` with the result. It may be `self`.
            pad: Stands in for a tensor that only one container has. Without it, that raises.
            update_batch_size: Passed on to that `update`.
        """
        result = choose.where(self, condition, other, pad)
        if out is None:
            return locked_like(result, self)
        assign.Update(resizes=update_batch_size).run(out, result)
        return out

    def masked_fill(self, mask: Tensor, value: Scalar | Tensor) -> Self:
        """Return a copy whose tensors hold `value` in the rows where `mask` is true."""
        return choose.masked_fill(self, mask, value)

    def masked_fill_(self, mask: Tensor, value: Scalar | Tensor) -> Self:
        """Apply `masked_fill` in place."""
        change = inplace.Modification(Tensor.masked_fill_, fills=True, masked=True)
        return change.run(self, [row_mask(self, mask), Operand(plain(value))])

    def fill_(self, key: NestedKey, value: Scalar | Tensor) -> Self:
        """Write one number into the tensor under `key`, or into every tensor below it."""
        return inplace.fill(self, as_path(key), value)

    def zero_(self) -> Self:
        """Write zeros into every tensor."""
        return inplace.modify(self, Tensor.zero_, fills=True)
