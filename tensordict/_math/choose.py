"""Choosing between two operands, row by row."""

from __future__ import annotations

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.node import Entry, N, Node
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._math import pairwise
from tensordict._math.expand import expand_right
from tensordict._math.operands import Operand, OperandLike, line_up, plain, row_mask


def where(node: N, condition: Tensor, other: OperandLike, pad: float | None = None) -> N:
    """The rows of `node` where `condition` holds, and those of `other` elsewhere."""
    other = plain(other)
    # Unlike in arithmetic, a tensor is a value for the leaves here, and broadcasts with each.
    partner = (
        line_up(node, [other], grows=False)[1][0] if isinstance(other, Node) else Operand(other)
    )
    return _Choice(_where, pad).run(node, [row_mask(node, condition), partner])


def masked_fill(node: N, mask: Tensor, value: Value) -> N:
    """A copy with `value` in the rows where `mask` holds."""
    return _Choice(torch.masked_fill).run(node, [row_mask(node, mask), Operand(plain(value))])


def _where(leaf: Tensor, condition: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, leaf, other)


class _Choice(pairwise.Pairing):
    """Its operands are the mask and the alternative."""

    def leaf(self, node: Node, leaf: Tensor, operands: list[Operand]) -> Tensor:
        if isinstance(leaf, UnbatchedTensor):
            return leaf.clone()
        return super().leaf(node, leaf, operands)

    def stand_in(self, present: Entry) -> Entry:
        if isinstance(present, Node):
            return super().stand_in(present)
        if isinstance(present, UnbatchedTensor):
            return present
        pad = torch.as_tensor(self.default, dtype=present.dtype, device=present.device)
        return pad.expand([1] * present.ndim)

    def missing(self, path: KeyPath, in_first: bool) -> KeyError:
        return pairwise.one_sided(path, in_first, "Pass pad= to fill in for it.")

    def values(
        self, node: Node, entry: Entry | None, operands: list[Operand], path: KeyPath
    ) -> Entry | None:
        mask, other = operands
        if not isinstance(other.value, Node):
            return super().values(node, entry, operands, path)
        ours, theirs = entry, pairwise.descend(other, path).value
        present = [side for side in (ours, theirs) if side is not None]
        sides = [side for side in present if isinstance(side, NonTensorNode)]
        if len(sides) < len(present):
            raise pairwise.unlike_kinds(path)
        shape = node._shape_
        if _one_value(sides):
            return non_tensor.resized(sides[0], shape)._copy_()
        if len(sides) == 1:  # As a reset brings a key that the running rows lack.
            return _with_batch(sides[0], shape)._copy_()
        rows = mask.beside(len(shape)).cpu()
        return non_tensor.join(
            [_with_batch(non_tensor.folded(side, len(shape)), shape) for side in sides],
            lambda slots: torch.where(rows, slots[0], slots[1]).expand(shape),
        )


def _with_batch(entry: NonTensorNode, shape: Shape) -> NonTensorNode:
    """Repeat the values of a container that has fewer batch dimensions."""
    return entry if len(entry._shape_) >= len(shape) else expand_right(entry, shape)


def _one_value(sides: list[NonTensorNode]) -> bool:
    first, last = sides[0], sides[-1]
    if not (first._is_single_() and last._is_single_()):
        return False
    # Compiled code that need not read the values is not specialised on them.
    shared = first._cells_.uniform and first._cells_.pool is last._cells_.pool
    return shared or interchangeable(first._first_(), last._first_())
