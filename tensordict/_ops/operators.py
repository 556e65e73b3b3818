"""Python's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from tensordict._algo.inplace import modify
from tensordict._algo.operands import OperandLike, is_operand
from tensordict._algo.pairwise import LeafFunction, binary, unary
from tensordict._core.node import N, Node
from tensordict._core.types import Value


def operate(node: N, fn: LeafFunction, other: OperandLike, locks: bool = True) -> N:
    """Apply a binary operator, or leave an operand of another kind to its own class."""
    if isinstance(other, Node) or is_operand(other):
        return binary(node, fn, other, None, locks)
    return NotImplemented  # type: ignore[no-any-return]  # Python then asks the other operand.


def _reflected(fn: Callable[[Value, Tensor], Tensor]) -> LeafFunction:
    return lambda leaf, other: fn(other, leaf)


class OperatorOps(Node):
    """Python's operators, with the operands of `add`. Five of them also work in place."""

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
