"""Broadcasting that adds dimensions on the right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from torch import Tensor

from tensordict._core import shapes
from tensordict._core.errors import DimensionError
from tensordict._core.node import N, Node
from tensordict._math.operands import expanded, spread


@overload
def expand_right(tensor: Tensor, shape: Sequence[int]) -> Tensor: ...
@overload
def expand_right(tensor: N, shape: Sequence[int]) -> N: ...
def expand_right(tensor: Tensor | Node, shape: Sequence[int]) -> Tensor | Node:
    """Return a view with `shape`, whose first dimensions are those of `tensor`.

    For a container, shapes are batch sizes. Dimensions of size 1 grow, and -1 keeps a size.
    """
    own, shape = _shape_of(tensor), tuple(shape)
    fits = all([n == 1 or size in (n, -1) for n, size in zip(own, shape, strict=False)])
    if len(own) > len(shape) or not fits:
        raise DimensionError(
            f"Cannot expand shape {list(own)} on the right to {list(shape)}: its sizes must match "
            "the leading ones, or be 1."
        )
    if isinstance(tensor, Tensor):
        return spread(tensor, len(own), len(shape)).expand(shape)
    padded = own + (1,) * (len(shape) - len(own))
    return expanded(tensor._transform_(shapes.reshape(own, padded, True, True)), shape)


@overload
def expand_as_right(tensor: Tensor, dest: Tensor | Node) -> Tensor: ...
@overload
def expand_as_right(tensor: N, dest: Tensor | Node) -> N: ...
def expand_as_right(tensor: Tensor | Node, dest: Tensor | Node) -> Tensor | Node:
    """Call `expand_right` with the shape of a tensor, or the batch size of a container."""
    return expand_right(tensor, _shape_of(dest))


def _shape_of(value: Tensor | Node) -> tuple[int, ...]:
    return value._shape_ if isinstance(value, Node) else tuple(value.shape)
