"""Padding non-tensor values, and keeping them beside rows of different lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import nest, unnest
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Shape

Margins: TypeAlias = Sequence[tuple[int, int]]
"""How much to add before and after each leading dimension."""


def grown(shape: Shape, margins: Margins) -> Shape:
    """A shape with its margins. A size that differs between rows stays -1."""
    pairs = zip(shape, margins, strict=False)
    return tuple([n if n == -1 else n + sum(margin) for n, margin in pairs]) + shape[len(margins) :]


def pad_tensor(tensor: Tensor, margins: Margins, value: float) -> Tensor:
    """`torch.constant_pad_nd`, which counts from the last dimension."""
    sizes = [0, 0] * (tensor.ndim - len(margins)) + [n for pair in reversed(margins) for n in pair]
    return torch.constant_pad_nd(tensor, sizes, value)


def constant(value: object, batch: Shape) -> Node:
    """An entry with one value for a whole batch."""
    return non_tensor.single(value, batch)


def listed(rows: list[object]) -> Node:
    """An entry with one value for each row."""
    return non_tensor.per_row(rows, (len(rows),))


def padded(entry: Node, margins: Margins, filler: object = None) -> Node:
    """Add rows that hold `filler`."""
    own = _cells(entry)
    if own._cells_.uniform and all([max(margin) <= 0 for margin in margins]):
        return non_tensor.resized(own, grown(own._shape_, margins))

    def combine(slots: list[Tensor]) -> Tensor:
        places = pad_tensor(slots[0], margins, -1)
        return torch.where(places < 0, slots[1], places)

    return non_tensor.join([own, non_tensor.single(filler, ())], combine)


def padded_to(entry: Node, shape: Shape, full: Shape, left: bool, filler: object = None) -> Node:
    """Grow the batch size from `shape` to `full`, on one side."""
    own = _cells(entry)
    if shape == full or (own._cells_.uniform and own._shape_ == full):
        return own
    gaps = [goal - size for size, goal in zip(shape, full, strict=True)]
    margins = [(gap, 0) if left else (0, gap) for gap in gaps]
    return padded(non_tensor.folded(own, len(shape)), margins, filler)


def stacked(column: Sequence[object], dim: int, path: KeyPath) -> Node:
    """Stack entries of one batch size."""
    return non_tensor.stack(list(column), dim, path)


def by_row(entry: Node, ndim: int) -> list[object]:
    """One value for each element of the first `ndim` dimensions. Further ones become lists."""
    return non_tensor.folded(_cells(entry), ndim)._flat_()


def as_list(entry: Node, ndim: int) -> Node:
    """Rows of different lengths cannot share a grid, so each member keeps its own in a list."""
    return non_tensor.single(nest(by_row(entry, ndim), entry._shape_[:ndim]), ())


def unlisted(entry: Node, shape: Shape) -> Node:
    """Undo `as_list` for a stack of them, with None in the padding."""
    own = _cells(entry)
    if -1 in own._shape_:
        return non_tensor.resized(own, shape)
    rows = [non_tensor.per_row(*unnest(values, len(shape) - 1)) for values in own._flat_()]
    return stacked([padded_to(row, row._shape_, shape[1:], False) for row in rows], 0, ())


def _cells(entry: Node) -> NonTensorNode:
    assert isinstance(entry, NonTensorNode)
    return entry
