"""Reordering, repeating and picking rows. The results are copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from tensordict._algo import assign, rows, shapes
from tensordict._core.batchop import BatchOp
from tensordict._core.errors import DimensionError
from tensordict._core.index import along, normalize
from tensordict._core.layout import as_dim, int_arguments
from tensordict._core.locking import locked_like
from tensordict._core.node import N, Node
from tensordict._core.nontensor import clone_tensor
from tensordict._core.types import ShapeLike
from tensordict._ops.shape import applied, reversible


class ReorderOps(Node):
    """Reordering, repeating and picking rows. The results are copies.

    With `inplace=True` the container keeps its identity and takes the new tensors. Flipping,
    rolling and rotating have a `with` form, as reshaping has.
    """

    def flip(self, dims: ShapeLike) -> Self:
        """Reverse batch dimensions."""
        return _flipped(self, int_arguments([dims]))

    def fliplr(self) -> Self:
        """Reverse the second batch dimension."""
        return _flipped(self, [1])

    def flipud(self) -> Self:
        """Reverse the first batch dimension."""
        return _flipped(self, [0])

    def roll(
        self, shifts: ShapeLike, dims: ShapeLike | None = None, *, inplace: bool = False
    ) -> Self:
        """Shift rows along `dims`, wrapping round. Without `dims`, along the flattened batch."""
        shape, steps = self._shape_, int_arguments([shifts])
        if dims is None:
            op = shapes.roll_flat(shape, steps)
        else:
            op = shapes.roll(shape, steps, int_arguments([dims]))
        if inplace:
            return applied(self, op, True)
        return reversible(_copy(self, op), self, ReorderOps.roll, [-n for n in steps], dims)

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """Rotate `k` quarter turns in the plane of two batch dimensions."""
        first, second = [as_dim(dim, self._shape_) for dim in dims]
        if first == second:
            raise DimensionError(f"rot90() needs two different dimensions, but got {list(dims)}.")
        flipped = [[], [second], [first, second], [first]][k % 4]
        result = (
            self._transform_(shapes.flip(self._shape_, flipped))
            if flipped
            else self._map_(clone_tensor)
        )
        swap = shapes.permute(self._shape_, shapes.swapped(self._shape_, first, second))
        result = locked_like(result._transform_(swap) if k % 2 else result, self)
        return reversible(result, self, ReorderOps.rot90, -k, dims)

    def repeat(self, *repeats: ShapeLike, inplace: bool = False) -> Self:
        """Copy the batch a number of times along each dimension, as `Tensor.repeat` does."""
        op = shapes.repeat(self._shape_, int_arguments(repeats))
        return applied(self, op, True) if inplace else _copy(self, op)

    def tile(self, dims: ShapeLike) -> Self:
        """Repeat, with missing leading counts taken to be 1."""
        counts = int_arguments([dims])
        counts = (1,) * (len(self._shape_) - len(counts)) + counts
        return _copy(self, shapes.repeat(self._shape_, counts))

    def repeat_interleave(
        self,
        repeats: int | Tensor,
        dim: int | None = None,
        *,
        output_size: int | None = None,
        inplace: bool = False,
    ) -> Self:
        """Repeat each row along `dim`, or each element of the flattened batch.

        Args:
            repeats: One count, or a count for each row.
            dim: The batch dimension.
            output_size: The total, if known. It saves a synchronisation on an accelerator.
            inplace: Let this container take the result.
        """
        node = self if dim is not None else self._transform_(shapes.flatten(self._shape_, 0, -1))
        dim = as_dim(dim or 0, node._shape_)
        device = repeats.device if isinstance(repeats, Tensor) else "cpu"
        picked = torch.arange(node._shape_[dim], device=device).repeat_interleave(
            repeats, output_size=output_size
        )
        result = node._index_(along(dim, picked, node._shape_))
        return assign.taken(self, result, True) if inplace else locked_like(result, self)

    def gather(
        self, dim: int, index: Tensor, out: Self | None = None, *, inplace: bool = False
    ) -> Self:
        """Pick rows along `dim` as `torch.gather` does. The result has the shape of the index."""
        result = applied(self, shapes.gather(self._shape_, dim, index), inplace)
        if out is None:
            return result
        rows.write(out, None, result, rows.Missing.CREATE)
        return out

    def masked_select(self, mask: Tensor, *, inplace: bool = False) -> Self:
        """Keep the rows where a mask over the leading batch dimensions is true."""
        while mask.ndim > len(self._shape_) and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        return assign.taken(self, self._index_(normalize(mask.bool(), self._shape_)), inplace)


def _copy(node: N, op: BatchOp) -> N:
    return locked_like(node._transform_(op), node)


def _flipped(node: N, dims: Sequence[int]) -> N:
    result = _copy(node, shapes.flip(node._shape_, dims))
    reversible(result, node, _flipped, dims)
    return result
