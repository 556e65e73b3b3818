"""Lining up the other operands of an operation with the leaves of a container."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._core import build, numbers, shapes
from tensordict._core.entries.stacked import member_part
from tensordict._core.errors import DimensionError
from tensordict._core.index import along
from tensordict._core.layout import broadcasts_to
from tensordict._core.node import Entry, N, Node, entry_shape, kind_of
from tensordict._core.types import Shape, Value
from tensordict._tree import walk
from tensordict._tree.write import coerce

Scalar: TypeAlias = int | float | complex | np.number[Any] | np.bool_
OperandLike: TypeAlias = Node | Tensor | Scalar | NDArray[Any] | Mapping[Any, Value]
LeafOperand: TypeAlias = Tensor | float
"""What one leaf is combined with."""

# For each lazy stack on the way down: its dimension, the member's position, and its length.
_Picks: TypeAlias = tuple[tuple[int, int, int], ...]


class Operand:
    """A number, a tensor or a container on its way down a tree.

    Attributes:
        ndim: How many leading dimensions it shares with the leaves. The others broadcast from
            the right, as in torch.
        per_row: Whether it is one tensor over the batch, and so says nothing about features.
        picks: The rows to select once the rank of the leaf is known.
    """

    __slots__ = ("by_rank", "ndim", "per_row", "picks", "value")

    def __init__(
        self, value: Value, ndim: int = 0, per_row: bool = False, picks: _Picks = ()
    ) -> None:
        self.value = value  # On the way down it is a container, then an entry of any kind or None.
        self.ndim = ndim
        self.per_row = per_row
        self.picks = picks
        self.by_rank: dict[int, LeafOperand] = {}

    def holding(self, value: Value) -> Operand:
        """An entry of this container, lined up in the same way."""
        return Operand(value, self.ndim, False, self.picks)

    def member(self, stack: Node, position: int) -> Operand:
        """The part that lies beside one member of a lazy stack."""
        value, dim = self.value, stack._stack_dim_
        shared = dim < self.ndim
        if (
            isinstance(value, Node)
            and not self.picks
            and (shared or value._shape_ == stack._shape_)
        ):
            return Operand(member_part(value, stack, position), self.ndim - shared)
        pick = (dim, position, stack._shape_[dim])
        return Operand(value, self.ndim, self.per_row, (*self.picks, pick))

    def keeps_batch_of(self, node: Node) -> bool:
        """Whether, combined with a plain tensor of `node`, it is sure to keep the batch size."""
        value = self.value
        if isinstance(value, Tensor):
            covers_rows = self.per_row and self.ndim <= len(node._shape_) + len(self.picks)
            return type(value) is Tensor and (covers_rows or not value.ndim)
        return not (self.picks and isinstance(value, Node))

    def picked(self) -> Entry | None:
        """The value of `holding`, with the picks made in it if it is no tensor."""
        entry: Entry | None = self.value
        for dim, position, count in self.picks:
            if isinstance(entry, Node) and entry._shape_[dim : dim + 1] == (count,):
                entry = entry._index_(along(dim, position, entry._shape_))
        return entry

    def beside(self, rank: int) -> LeafOperand:
        """The number or tensor to combine with a leaf that has `rank` dimensions."""
        value: LeafOperand = self.value
        if rank not in self.by_rank:
            if isinstance(value, Tensor) and value.ndim and kind_of(value).has_rows:
                value = self._reshaped(value, rank)
            self.by_rank[rank] = value
        return self.by_rank[rank]

    def _reshaped(self, value: Tensor, rank: int) -> Tensor:
        rank += len(self.picks)
        if value.ndim > rank and (self.per_row or self.picks):
            raise DimensionError(
                f"An operand of shape {list(value.shape)} has more dimensions than the entry."
            )
        if self.ndim or self.picks:
            value = spread(value, self.ndim, rank)
        for dim, position, count in self.picks:
            if value.shape[dim] not in (1, count):
                raise DimensionError(
                    f"Expected an operand of size 1 or {count} along the stack dimension, but got "
                    f"one of shape {list(self.value.shape)}."
                )
            value = value.select(dim, position if value.shape[dim] == count else 0)
        return value


def spread(tensor: Tensor, at: int, rank: int) -> Tensor:
    """Insert dimensions of size 1 at position `at`, until there are `rank` dimensions."""
    for _ in range(rank - tensor.ndim):
        tensor = tensor.unsqueeze(at)
    return tensor


def is_operand(value: object) -> TypeGuard[OperandLike]:
    """Say whether an operator should handle this value, or leave it to the value's own class."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, (Tensor, Node, *numbers.NUMBERS, Mapping))


def plain(value: object) -> Entry | Scalar | None:
    """Turn NumPy values into numbers and tensors, and a dict into a container."""
    if not is_operand(value):
        raise TypeError(
            "Expected a container, a dict, a tensor or a number as the other operand, but got a "
            f"{type(value).__name__}."
        )
    if isinstance(value, (Tensor, Node)):
        return value
    if isinstance(value, np.generic):
        number: Scalar = value.item()
        return number
    if isinstance(value, np.ndarray):
        return numbers.from_numpy(value)
    if isinstance(value, Mapping):
        return coerce.admit(build.dense({}, (), None, None), "other", value)
    return value


def line_up(node: N, others: Sequence[object], grows: bool = True) -> tuple[N, list[Operand]]:
    """Broadcast batch sizes together. The whole shape of a tensor counts as a batch size.

    Args:
        node: The container that gives the result its structure.
        others: The other operands.
        grows: Whether the batch size of `node` may be expanded too. If not, a container that
            counts more or fewer of the same dimensions as its batch is paired as it is.
    """
    values = [plain(other) for other in others]
    shape = node._shape_
    if not grows:
        return node, [_within(node, value) for value in values]
    for value in values:
        batch = _batch_of(value)
        if batch and batch != shape:
            shape = _broadcast(shape, batch, grows)
    return expanded(node, shape), [_fitted(value, shape, node) for value in values]


def row_mask(node: Node, mask: Tensor) -> Operand:
    """A boolean mask over the leading dimensions of each leaf."""
    if isinstance(mask, Node):
        raise TypeError(f"A mask must be one boolean tensor, but got a {type(mask).__name__}.")
    if not isinstance(mask, Tensor):
        mask = torch.as_tensor(mask)
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"Expected a boolean mask, but got one of dtype {mask.dtype}.")
    shared = min(mask.ndim, len(node._shape_))
    if not _covers(tuple(mask.shape[:shared]), node._shape_[:shared]):
        raise DimensionError(
            f"A mask of shape {list(mask.shape)} does not match the leading dimensions of batch "
            f"size {list(node._shape_)}."
        )
    return Operand(mask, mask.ndim, per_row=True)


def expanded(node: N, shape: Shape) -> N:
    """A view of `node` with a batch size that its own broadcasts to."""
    return node if node._shape_ == shape else node._transform_(shapes.expand(node._shape_, shape))


def _batch_of(value: object) -> Shape:
    if isinstance(value, Node):
        return value._shape_
    return tuple(value.shape) if isinstance(value, Tensor) and kind_of(value).has_rows else ()


def _within(node: Node, value: object) -> Operand:
    """Line up an operand with a container whose batch size stays."""
    shape, batch = node._shape_, _batch_of(value)
    if batch and batch != shape:
        ndim = min(len(batch), len(shape))
        if (
            isinstance(value, Node)
            and batch[:ndim] == shape[:ndim]
            and (not broadcasts_to(batch, shape) or _same_shapes(node, value))
        ):
            return Operand(value, ndim)
        _broadcast(shape, batch, False)
    return _fitted(value, shape, node)


def _same_shapes(node: Node, other: Node) -> bool:
    """Whether the tensors that both have agree in shape, so that there is nothing to broadcast."""
    for path, own, _ in walk.listed(node, leaves_only=True):
        holder = walk.owner_of(other, path)
        if holder is None or not holder._has_(path[-1]):
            continue
        if entry_shape(holder._describe_(path[-1])) != entry_shape(own._describe_(path[-1])):
            return False
    return True


def _fitted(value: object, shape: Shape, node: Node) -> Operand:
    """Where either container has no batch size, nothing says which dimensions are rows."""
    if not (isinstance(value, (Tensor, Node)) and _batch_of(value)):
        return Operand(value)
    if isinstance(value, Node):
        return Operand(expanded(value, shape), len(shape) if node._shape_ else 0)
    return Operand(spread(value, 0, len(shape)), len(shape), per_row=True)


def _covers(given: Shape, batch: Shape) -> bool:
    """A size of -1, which differs between the members of a lazy stack, is checked per leaf."""
    return all([n == 1 or size in (n, -1) for n, size in zip(given, batch, strict=True)])


def _broadcast(own: Shape, other: Shape, grows: bool) -> Shape:
    ndim = max(len(own), len(other))
    left, right = (1,) * (ndim - len(own)) + own, (1,) * (ndim - len(other)) + other
    shape = tuple([b if a == 1 else a for a, b in zip(left, right, strict=True)])
    if not (broadcasts_to(other, shape) and (grows or shape == own)):
        raise DimensionError(
            f"Cannot broadcast an operand of shape {list(other)} {'with' if grows else 'to'} batch "
            f"size {list(own)}. A tensor operand covers batch dimensions only; to reach the "
            "feature dimensions, use apply()."
        )
    return shape
