"""Comparing containers for equality, non-tensor values included, and for closeness."""

from __future__ import annotations

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import same_value
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import show_key
from tensordict._core.index import along
from tensordict._core.keys import NestedKey, unravel_key_to_tuple
from tensordict._core.node import Entry, N, Node
from tensordict._core.types import KeyPath
from tensordict._math import pairwise
from tensordict._math.operands import Operand, OperandLike, expanded, line_up
from tensordict._tree import walk


def compare(node: N, other: OperandLike, equal: bool) -> N:
    """`node == other`, or `node != other` if `equal` is false."""
    return _Equality(equal).run(*line_up(node, [other]))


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
    flags = [
        same_value(a, b) == equal for a, b in zip(first._flat_(), second._flat_(), strict=True)
    ]
    return torch.tensor(flags, dtype=torch.bool, device=first._device_).view(first._shape_)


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


def assert_close(
    actual: Node,
    expected: Node,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    intersection: bool = False,
    msg: str = "",
    prefix: NestedKey = (),
) -> bool:
    """Check two containers leaf by leaf with `torch.testing.assert_close`, and return True.

    Non-tensor entries must be there on both sides, but their values are not compared: `==`
    does that.

    Args:
        actual: The container under test.
        expected: What it should hold.
        rtol: The relative tolerance. Give both tolerances, or neither for torch's defaults.
        atol: The absolute tolerance.
        equal_nan: Whether NaN matches NaN.
        intersection: Whether to skip the keys that only one side has.
        msg: Text to add to the error.
        prefix: A key to put before those that the error names.

    Raises:
        AssertionError: Two leaves differ in value, shape, dtype or device.
        KeyError: The keys differ.
    """
    if not (isinstance(actual, Node) and isinstance(expected, Node)):
        raise TypeError(
            f"assert_close() compares two containers, but got a {type(actual).__name__} and a "
            f"{type(expected).__name__}. For tensors, use torch.testing.assert_close()."
        )
    for path, found, wanted in _pairs(actual, expected, intersection, unravel_key_to_tuple(prefix)):
        if found.is_nested and wanted.is_nested:
            sides: tuple[object, object] = (found.unbind(), wanted.unbind())
        else:
            sides = (found, wanted)
        try:
            torch.testing.assert_close(*sides, rtol=rtol, atol=atol, equal_nan=equal_nan)
        except AssertionError as error:
            raise AssertionError(f"key {path} does not match. {error}\n{msg}".strip()) from None
    return True


def _pairs(
    actual: Entry, expected: Entry, intersection: bool, path: KeyPath
) -> list[tuple[KeyPath, Tensor, Tensor]]:
    """The tensors to compare. It raises if the two trees differ."""
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return [(path, actual, expected)]
    if isinstance(actual, NonTensorNode) and isinstance(expected, NonTensorNode):
        return []
    first, second = walk.as_child(actual), walk.as_child(expected)
    if first is None or second is None:
        raise AssertionError(
            f"key {show_key(path)} does not match: it holds a {type(actual).__name__}, but a "
            f"{type(expected).__name__} was expected."
        )
    stack = first if first._members_ is not None else second
    if stack._members_ is not None and first._shape_ == second._shape_:
        parts = [
            (walk.member_part(first, stack, i), walk.member_part(second, stack, i), path)
            for i in range(len(stack._members_))
        ]
        return [pair for a, b, at in parts for pair in _pairs(a, b, intersection, at)]
    ours, theirs = first._read_all_(), second._read_all_()
    for key in [] if intersection else [*pairwise.every_key(first), *pairwise.every_key(second)]:
        if key not in ours or key not in theirs:
            advice = "Pass intersection=True to compare the shared keys."
            raise pairwise.one_sided((*path, key), key not in ours, advice)
    shared = [key for key in ours if key in theirs]
    return [pair for k in shared for pair in _pairs(ours[k], theirs[k], intersection, (*path, k))]
