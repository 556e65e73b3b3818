"""Comparing containers for equality, non-tensor values included."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tensordict._core.node import Entry, N, Node, kind_of
from tensordict._core.types import KeyPath
from tensordict._math import lockstep, pairwise, values
from tensordict._math.operands import Operand, OperandLike, line_up


def compare(node: N, other: OperandLike, equal: bool) -> N:
    """`node == other`, or `node != other` if `equal` is false."""
    result = lockstep.mapped(node, torch.eq if equal else torch.ne, (other,), keeps_text=False)
    return _Equality(equal).whole(*line_up(node, [other])) if result is None else result


class _Equality(pairwise.Pairing):
    def __init__(self, equal: bool) -> None:
        super().__init__(torch.eq if equal else torch.ne)
        self.equal = equal

    def values(
        self, node: Node, entry: Entry | None, operands: Sequence[Operand], path: KeyPath
    ) -> Entry | None:
        other = operands[0].value
        if not isinstance(other, Node):
            return super().values(node, entry, operands, path)
        first = _or_unset(node, entry, path, True)
        second = _or_unset(other, pairwise.descend(operands[0], path).picked(), path, False)
        if pairwise.holds_values(first) and pairwise.holds_values(second):
            kind = kind_of(second)
            if entry is None and kind.is_constant(second) and kind.plain(second) is None:
                return None
            same = values.equal(first, second)
        else:
            same = torch.zeros(node._shape_, dtype=torch.bool)
        flags = same if self.equal else ~same
        return flags if node._device_ is None else flags.to(node._device_)

    def hollow(self, entry: Entry | None, path: KeyPath) -> Entry | None:
        raise self.missing(path, entry is None)


def _or_unset(node: Node, entry: Entry | None, path: KeyPath, first: bool) -> Entry:
    """A field that reads as None compares as that value."""
    if entry is not None:
        return entry
    if path[-1] not in node._unset_fields_():
        raise pairwise.one_sided(path, first, "Compare the same keys, for example with select().")
    return values.unset(node._shape_)
