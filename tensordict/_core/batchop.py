"""The description of an operation on batch dimensions, which every kind of entry can follow."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from tensordict._core.layout import tidy_names
from tensordict._core.types import Names, Shape

Dims = tuple[int | None, ...]
Reorder = Callable[[Tensor, tuple[int, ...]], Tensor]


class BatchOp:
    """Replaces the first `ndim` dimensions of every entry with dimensions of size `shape`.

    Attributes:
        leaf: Does it to one tensor. It takes the new sizes as an argument, because a lazy stack
            runs it on each member with a stack dimension of size 1.
        dims: For each new dimension, the old one that it continues, or None.
        moved: The old dimensions whose rows are reordered, repeated or dropped.
        copies: Whether the result has its own storage.
        keeps_names: Whether a continued dimension keeps its name.
        reorder: For an operation that only reorders rows, does it along any dimensions of a tensor.
    """

    __slots__ = ("copies", "dims", "keeps_names", "leaf", "moved", "ndim", "reorder", "shape")

    def __init__(
        self,
        ndim: int,
        shape: Shape,
        dims: Dims,
        leaf: Callable[[Tensor, Shape], Tensor],
        moved: tuple[int, ...] = (),
        copies: bool = False,
        keeps_names: bool = True,
        reorder: Reorder | None = None,
    ) -> None:
        self.ndim: int = ndim
        self.shape: Shape = shape
        self.dims: Dims = dims
        self.leaf: Callable[[Tensor, Shape], Tensor] = leaf
        self.moved: tuple[int, ...] = moved
        self.copies: bool = copies
        self.keeps_names: bool = keeps_names
        self.reorder: Reorder | None = reorder


def follow_names(names: Names, ndim: int, dims: Dims) -> Names:
    """Carry names through an operation that turns the first `ndim` dimensions into `dims`."""
    if names is None:
        return None
    return tidy_names(tuple([None if dim is None else names[dim] for dim in dims]) + names[ndim:])
