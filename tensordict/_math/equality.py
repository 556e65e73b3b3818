"""Comparing containers for equality, non-tensor values included."""

from __future__ import annotations

import operator

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import same_value
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import along
from tensordict._core.node import Entry, N, Node
from tensordict._core.types import KeyPath
from tensordict._math import lockstep, pairwise
from tensordict._math.closeness import assert_close as assert_close
from tensordict._math.operands import Operand, OperandLike, expanded, line_up


def compare(node: N, other: OperandLike, equal: bool) -> N:
    """`node == other`, or `node != other` if `equal` is false."""
    result = lockstep.mapped(node, torch.eq if equal else torch.ne, (other,), keeps_text=False)
    return _Equality(equal).run(*line_up(node, [other])) if result is None else result


def compare_values(first: NonTensorNode, second: NonTensorNode, equal: bool) -> Tensor:
    """Compare two non-tensor entries, with one boolean for each batch element."""
    if first._is_single_() and second._is_single_():
        shape = max(first._shape_, second._shape_, key=len)
        same = same_value(first._first_(), second._first_())
        return torch.full(shape, same == equal, dtype=torch.bool, device=first._device_)
    if first._is_single_():
        first = non_tensor.resized(first, second._shape_)
    elif not second._shape_:
        second = expanded(second, first._shape_)
    ndim = 0
    while ndim < len(first._shape_) and first._shape_[: ndim + 1] == second._shape_[: ndim + 1]:
        ndim += 1
    first, second = non_tensor.folded(first, ndim), non_tensor.folded(second, ndim)
    ours, theirs = first._flat_(), second._flat_()
    text = not is_compiling() and {*map(type, ours), *map(type, theirs)} <= {str}
    flags = list(map(operator.eq if text else same_value, ours, theirs))
    same = torch.tensor(flags, dtype=torch.bool, device=first._device_).view(first._shape_)
    return same if equal else ~same


class _Equality(pairwise.Pairing):
    def __init__(self, equal: bool) -> None:
        super().__init__(torch.eq if equal else torch.ne)
        self.equal = equal

    def values(
        self, node: Node, entry: Entry | None, operands: list[Operand], path: KeyPath
    ) -> Entry | None:
        other = operands[0].value
        if not isinstance(other, Node):
            return super().values(node, entry, operands, path)
        first = _or_unset(node, entry, path, True)
        second = _or_unset(other, pairwise.descend(operands[0], path).value, path, False)
        if isinstance(first, NonTensorNode) and isinstance(second, NonTensorNode):
            if entry is None and second._is_single_() and second._first_() is None:
                return None
            for dim, position, count in operands[0].picks:
                if second._shape_[dim : dim + 1] == (count,):
                    second = second._index_(along(dim, position, second._shape_))
            flags = compare_values(first, second, self.equal)
        else:
            flags = torch.full(node._shape_, not self.equal, dtype=torch.bool)
        return flags if node._device_ is None else flags.to(node._device_)

    def hollow(self, entry: Entry | None, path: KeyPath) -> Entry | None:
        raise self.missing(path, entry is None)


def _or_unset(node: Node, entry: Entry | None, path: KeyPath, first: bool) -> Entry:
    """A field that reads as None compares as that value."""
    if entry is not None:
        return entry
    if path[-1] not in node._unset_fields_():
        raise pairwise.one_sided(path, first, "Compare the same keys, for example with select().")
    return non_tensor.single(None, node._shape_)
