"""The largest and the smallest elements, with their indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tensordict._core.layout import as_dim
from tensordict._core.node import Node
from tensordict._core.types import Shape
from tensordict._math import reduce

OneDim: TypeAlias = int | Literal["feature"]
# Any: torch has a class of its own for the values and indices of each function.
Search: TypeAlias = Callable[[Tensor, int], Any]
# Any: torch declares that its named tuples hold tensors, and here they may hold containers.
ValuesAndIndices: TypeAlias = Any
"""A list of the values and, if they are wanted, the indices."""


def largest(leaf: Tensor, dims: Shape | None) -> Tensor:
    """`torch.amax`. Over all dimensions `max` does the same, in half the time."""
    return leaf.max() if dims is None else leaf.amax(dims)


def smallest(leaf: Tensor, dims: Shape | None) -> Tensor:
    """`torch.amin`, likewise."""
    return leaf.min() if dims is None else leaf.amin(dims)


def search(
    node: Node, fn: Search, dim: OneDim, keepdim: bool, together: bool | None, indices: bool
) -> ValuesAndIndices:
    """The values that `torch.max` or `torch.min` finds and, if they are wanted, their indices."""
    one = _one(dim)
    return _both(fn, indices, lambda part: reduce.run(node, part, one, keepdim, together))


def scan(
    node: Node, fn: Search, dim: int, together: bool | None, indices: bool
) -> ValuesAndIndices:
    """As `search`, for `torch.cummax` and `torch.cummin`."""
    asked = reduce.as_tuple(_one(dim))
    if together:
        joined, dims = reduce.side_by_side(node, asked)
        return list(fn(joined, dims[0]))
    dims = (as_dim(asked[0], node._shape_),)
    return _both(fn, indices, lambda part: reduce.Scan(part).along(node, dims))


def _both(
    fn: Search, indices: bool, run: Callable[[reduce.Reducer], Node | Tensor]
) -> ValuesAndIndices:
    """Search each leaf once. A second run meets the leaves in the same order, for the indices."""
    found: list[Tensor] = []

    def values(leaf: Tensor, dim: int) -> Tensor:
        # amax is several times as fast, but shares a gradient out among ties.
        if not (indices or leaf.requires_grad) and fn in (torch.max, torch.min):
            return leaf.amax(dim) if fn is torch.max else leaf.amin(dim)
        pair: tuple[Tensor, Tensor] = fn(leaf, dim)
        found.append(pair[1])
        return pair[0]

    first = run(reduce.over_one_dim(values))
    found.reverse()
    return [first, run(lambda leaf, dims: found.pop())] if indices else [first]


def _one(dim: Any) -> Any:  # Any: callers pass a tuple, against the annotation.
    if not isinstance(dim, (tuple, list)):
        return dim
    if len(dim) != 1:
        raise TypeError(f"Expected one dimension, but got {dim}. amax() and amin() take several.")
    return dim[0]
