"""Pointwise functions of several operands: the methods, then the operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from tensordict._core.errors import ArgumentError
from tensordict._core.node import N, Node
from tensordict._math import equality
from tensordict._math.inplace import modify
from tensordict._math.operands import LeafOperand, OperandLike, is_operand
from tensordict._math.pairwise import Default, LeafFunction, binary, into, pointwise, unary
from tensordict._tree.write import rows


class BinaryOps(Node):
    """Arithmetic and comparisons. `add` and `add_` explain the arguments that all share."""

    def add(
        self, other: OperandLike, *, alpha: complex | None = None, default: Default = None
    ) -> Self:
        """Return `self + alpha * other`. Non-tensor entries are those of `self`.

        Args:
            other: A number; a container, which is paired key by key; or a tensor over the batch
                dimensions, which is repeated over the features. Batch sizes broadcast.
            alpha: A factor for `other`.
            default: For a key that only one container has: a value to use on the other side,
                `"intersection"` to leave the key out, or None to raise KeyError.
        """
        return binary(self, _scaled(torch.add, alpha), other, default)

    def add_(self, other: OperandLike, *, alpha: complex | None = None) -> Self:
        """Apply `add` in place. Keys that only `other` has are skipped.

        All leaves are checked first, so that a rejected call changes nothing.
        """
        return modify(self, _scaled(Tensor.add_, alpha), other)

    def sub(
        self, other: OperandLike, *, alpha: complex | None = None, default: Default = None
    ) -> Self:
        """Return `self - alpha * other`. The arguments are those of `add`."""
        return binary(self, _scaled(torch.sub, alpha), other, default)

    def sub_(self, other: OperandLike, alpha: complex | None = None) -> Self:
        """Apply `sub` in place."""
        return modify(self, _scaled(Tensor.sub_, alpha), other)

    def rsub(
        self, other: OperandLike, *, alpha: complex | None = None, default: Default = None
    ) -> Self:
        """Return `other - alpha * self`. The arguments are those of `add`."""
        return binary(self, _scaled(torch.rsub, alpha), other, default)

    def mul(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return `self * other`. The arguments are those of `add`."""
        return binary(self, torch.mul, other, default)

    def mul_(self, other: OperandLike) -> Self:
        """Apply `mul` in place."""
        return modify(self, Tensor.mul_, other)

    def div(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return `self / other`. The arguments are those of `add`."""
        return binary(self, torch.div, other, default)

    def div_(self, other: OperandLike) -> Self:
        """Apply `div` in place."""
        return modify(self, Tensor.div_, other)

    def pow(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return `self ** other`. The arguments are those of `add`."""
        return binary(self, torch.pow, other, default)

    def pow_(self, other: OperandLike) -> Self:
        """Apply `pow` in place."""
        return modify(self, Tensor.pow_, other)

    def mod(self, other: OperandLike) -> Self:
        """Return `self % other`, which has the sign of `other`."""
        return binary(self, torch.remainder, other)

    def bitwise_and(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return `self & other`. The arguments are those of `add`."""
        return binary(self, torch.bitwise_and, other, default)

    def logical_and(self, other: OperandLike, *, default: Default = None) -> Self:
        """Mark the elements that are nonzero on both sides. The arguments are those of `add`."""
        return binary(self, _taking(torch.logical_and, other), other, default)

    def maximum(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return the larger of each pair of elements. The arguments are those of `add`."""
        return binary(self, torch.maximum if isinstance(other, Node) else _maximum, other, default)

    def maximum_(self, other: OperandLike) -> Self:
        """Apply `maximum` in place."""
        return modify(self, Tensor.clamp_min_, other)

    def minimum(self, other: OperandLike, *, default: Default = None) -> Self:
        """Return the smaller of each pair of elements. The arguments are those of `add`."""
        return binary(self, torch.minimum if isinstance(other, Node) else _minimum, other, default)

    def minimum_(self, other: OperandLike) -> Self:
        """Apply `minimum` in place."""
        return modify(self, Tensor.clamp_max_, other)

    def clamp_min(self, other: OperandLike, default: Default = None) -> Self:
        """Raise each element to at least `other`. The arguments are those of `add`."""
        return binary(self, torch.clamp_min, other, default)

    def clamp_min_(self, other: OperandLike) -> Self:
        """Apply `clamp_min` in place."""
        return modify(self, Tensor.clamp_min_, other)

    def clamp_max(self, other: OperandLike, *, default: Default = None) -> Self:
        """Lower each element to at most `other`. The arguments are those of `add`."""
        return binary(self, torch.clamp_max, other, default)

    def clamp_max_(self, other: OperandLike) -> Self:
        """Apply `clamp_max` in place."""
        return modify(self, Tensor.clamp_max_, other)

    def clamp(
        self,
        min: OperandLike | None = None,
        max: OperandLike | None = None,
        *,
        out: Self | None = None,
    ) -> Self:
        """Apply `clamp_min` and then `clamp_max`. `out` must match the result, and takes a copy."""
        if min is not None and max is not None:
            numbers = isinstance(min, (int, float)) and isinstance(max, (int, float))
            result = pointwise(self, torch.clamp if numbers else _clamp, [min, max], locks=False)
        elif min is not None:
            result = binary(self, torch.clamp_min, min)
        elif max is not None:
            result = binary(self, torch.clamp_max, max)
        else:
            raise ArgumentError("clamp() needs min, max or both.")
        return into(out, result, rows.Missing.RAISE)

    def lerp(self, end: OperandLike, weight: OperandLike) -> Self:
        """Return `self + weight * (end - self)`. Each operand is read as in `add`."""
        return pointwise(self, torch.lerp if isinstance(end, Node) else _lerp, [end, weight])

    def lerp_(self, end: OperandLike, weight: OperandLike) -> Self:
        """Apply `lerp` in place."""
        return modify(self, Tensor.lerp_ if isinstance(end, Node) else _lerp_in_place, end, weight)

    def addcmul(self, other1: OperandLike, other2: OperandLike, *, value: complex = 1) -> Self:
        """Return `self + value * other1 * other2`. Each operand is read as in `add`."""
        fn = _taking(partial(torch.addcmul, value=value), other1, other2)
        return pointwise(self, fn, [other1, other2])

    def addcmul_(self, other1: OperandLike, other2: OperandLike, *, value: complex = 1) -> Self:
        """Apply `addcmul` in place."""
        fn = _taking(partial(Tensor.addcmul_, value=value), other1, other2)
        return modify(self, fn, other1, other2)

    def addcdiv(self, other1: OperandLike, other2: OperandLike, value: complex = 1) -> Self:
        """Return `self + value * other1 / other2`. Each operand is read as in `add`."""
        fn = _taking(partial(torch.addcdiv, value=value), other1, other2)
        return pointwise(self, fn, [other1, other2])

    def addcdiv_(self, other1: OperandLike, other2: OperandLike, *, value: complex = 1) -> Self:
        """Apply `addcdiv` in place."""
        fn = _taking(partial(Tensor.addcdiv_, value=value), other1, other2)
        return modify(self, fn, other1, other2)

    # Operators.

    # NumPy then hands `array + container` over, and does not iterate over the container.
    __array_ufunc__: ClassVar[None] = None

    def __abs__(self) -> Self:
        return unary(self, torch.abs)

    def __neg__(self) -> Self:
        return unary(self, torch.neg)

    def __pos__(self) -> Self:
        return unary(self, torch.positive)

    def __invert__(self) -> Self:
        return unary(self, torch.bitwise_not)

    def __add__(self, other: OperandLike) -> Self:
        return operate(self, torch.add, other)

    def __radd__(self, other: OperandLike) -> Self:
        return operate(self, torch.add, other)

    def __iadd__(self, other: OperandLike) -> Self:
        return modify(self, Tensor.add_, other)

    def __sub__(self, other: OperandLike) -> Self:
        return operate(self, torch.sub, other)

    def __rsub__(self, other: OperandLike) -> Self:
        return operate(self, torch.rsub, other)

    def __isub__(self, other: OperandLike) -> Self:
        return modify(self, Tensor.sub_, other)

    def __mul__(self, other: OperandLike) -> Self:
        return operate(self, torch.mul, other)

    def __rmul__(self, other: OperandLike) -> Self:
        return operate(self, torch.mul, other)

    def __imul__(self, other: OperandLike) -> Self:
        return modify(self, Tensor.mul_, other)

    def __truediv__(self, other: OperandLike) -> Self:
        return operate(self, torch.div, other)

    def __rtruediv__(self, other: OperandLike) -> Self:
        return operate(self, _reflected(operator.truediv), other)

    def __itruediv__(self, other: OperandLike) -> Self:
        return modify(self, Tensor.div_, other)

    def __pow__(self, other: OperandLike) -> Self:
        return operate(self, torch.pow, other)

    def __rpow__(self, other: OperandLike) -> Self:
        return operate(self, _reflected(operator.pow), other)

    def __ipow__(self, other: OperandLike) -> Self:
        return modify(self, Tensor.pow_, other)

    def __floordiv__(self, other: OperandLike) -> Self:
        return operate(self, torch.floor_divide, other)

    def __rfloordiv__(self, other: OperandLike) -> Self:
        return operate(self, _reflected(operator.floordiv), other)

    def __mod__(self, other: OperandLike) -> Self:
        return operate(self, torch.remainder, other)

    def __rmod__(self, other: OperandLike) -> Self:
        return operate(self, _reflected(operator.mod), other)

    def __and__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_and, other)

    def __rand__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_and, other)

    def __or__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_or, other, locks=False)

    def __ror__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_or, other, locks=False)

    def __xor__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_xor, other, locks=False)

    def __rxor__(self, other: OperandLike) -> Self:
        return operate(self, torch.bitwise_xor, other, locks=False)

    # Comparisons. Their results are masks, and are never locked.

    def __eq__(self, other: object) -> Self:  # type: ignore[override]  # Elementwise, as a tensor's is.
        if not is_operand(other):
            return NotImplemented
        return equality.compare(self, other, True)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]  # As above.
        if not is_operand(other):
            return NotImplemented
        return equality.compare(self, other, False)

    def __lt__(self, other: OperandLike) -> Self:
        return operate(self, torch.lt, other, locks=False)

    def __le__(self, other: OperandLike) -> Self:
        return operate(self, torch.le, other, locks=False)

    def __gt__(self, other: OperandLike) -> Self:
        return operate(self, torch.gt, other, locks=False)

    def __ge__(self, other: OperandLike) -> Self:
        return operate(self, torch.ge, other, locks=False)


def operate(node: N, fn: LeafFunction, other: OperandLike, locks: bool = True) -> N:
    """Apply a binary operator, or leave an operand of another kind to its own class."""
    if isinstance(other, Node) or is_operand(other):
        return pointwise(node, fn, (other,), None, locks)
    return NotImplemented  # type: ignore[no-any-return]  # Python then asks the other operand.


def _reflected(fn: Callable[[LeafOperand, Tensor], Tensor]) -> LeafFunction:
    return lambda leaf, other: fn(other, leaf)


def _scaled(fn: LeafFunction, alpha: complex | None) -> LeafFunction:
    return fn if alpha is None else partial(fn, alpha=alpha)


def _as_tensor(value: LeafOperand, leaf: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    inexact = leaf.is_floating_point() or leaf.is_complex()
    return torch.tensor(value, dtype=leaf.dtype if inexact else None, device=leaf.device)


def _taking(fn: LeafFunction, *operands: OperandLike) -> LeafFunction:
    """Let a torch function that takes only tensors take the numbers among these operands."""
    if all([isinstance(operand, Node) for operand in operands]):
        return fn
    return lambda leaf, *values: fn(leaf, *[_as_tensor(value, leaf) for value in values])


def _maximum(leaf: Tensor, other: LeafOperand) -> Tensor:
    return torch.maximum(leaf, other) if isinstance(other, Tensor) else leaf.clamp_min(other)


def _minimum(leaf: Tensor, other: LeafOperand) -> Tensor:
    return torch.minimum(leaf, other) if isinstance(other, Tensor) else leaf.clamp_max(other)


def _clamp(leaf: Tensor, low: LeafOperand, high: LeafOperand) -> Tensor:
    if isinstance(low, Tensor) and isinstance(high, Tensor):
        return leaf.clamp(low, high)
    if isinstance(low, Tensor) or isinstance(high, Tensor):  # torch takes two of one kind.
        return leaf.clamp_min(low).clamp_max(high)
    return leaf.clamp(low, high)


def _lerp(leaf: Tensor, end: LeafOperand, weight: LeafOperand) -> Tensor:
    return leaf.lerp(_as_tensor(end, leaf), weight)


def _lerp_in_place(leaf: Tensor, end: LeafOperand, weight: LeafOperand) -> Tensor:
    return leaf.lerp_(_as_tensor(end, leaf), weight)
