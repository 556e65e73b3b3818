"""Choosing between two operands, row by row."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core.node import Entry, N, Node, kind_of
from tensordict._core.types import KeyPath
from tensordict._math import pairwise, values
from tensordict._math.operands import Operand, OperandLike, Scalar, line_up, plain, row_mask


def where(node: N, condition: Tensor, other: OperandLike, pad: float | None = None) -> N:
    """The rows of `node` where `condition` holds, and those of `other` elsewhere."""
    given = plain(other)
    # Unlike in arithmetic, a tensor is a value for the leaves here, and broadcasts with each.
    partner = (
        line_up(node, [given], grows=False)[1][0] if isinstance(given, Node) else Operand(given)
    )
    return _Choice(_where, pad).whole(node, [row_mask(node, condition), partner])


def masked_fill(node: N, mask: Tensor, value: Scalar | Tensor) -> N:
    """A copy with `value` in the rows where `mask` holds."""
    return _Choice(torch.masked_fill).whole(node, [row_mask(node, mask), Operand(plain(value))])


def _where(leaf: Tensor, condition: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, leaf, other)


class _Choice(pairwise.Pairing):
    """Its operands are the mask and the alternative."""

    def tensor(self, node: Node, leaf: Tensor, operands: Sequence[Operand]) -> Tensor:
        return super().tensor(node, leaf, operands) if kind_of(leaf).has_rows else leaf.clone()

    def stand_in(self, present: Entry) -> Entry:
        if isinstance(present, Node):
            return super().stand_in(present)
        if not kind_of(present).has_rows:
            return present
        pad = torch.as_tensor(self.default, dtype=present.dtype, device=present.device)
        return pad.expand([1] * present.ndim)

    def missing(self, path: KeyPath, in_first: bool) -> KeyError:
        return pairwise.one_sided(path, in_first, "Pass pad= to fill in for it.")

    def values(
        self, node: Node, entry: Entry | None, operands: Sequence[Operand], path: KeyPath
    ) -> Entry | None:
        mask, other = operands
        if not isinstance(other.value, Node):
            return super().values(node, entry, operands, path)
        theirs = pairwise.descend(other, path).picked()
        present = [side for side in (entry, theirs) if side is not None]
        sides = [side for side in present if pairwise.holds_values(side)]
        if len(sides) < len(present):
            raise pairwise.unlike_kinds(path)
        rows = mask.beside(max(len(node._shape_), mask.ndim - len(mask.picks)))
        return values.chosen(sides, torch.as_tensor(rows), node._shape_)
