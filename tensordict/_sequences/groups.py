"""Giving each row a statistic of the rows that have the same label."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, Protocol, TypeAlias, get_args, overload

import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.entries.cells import unnest
from tensordict._core.errors import DimensionError
from tensordict._core.index import positions_tensor
from tensordict._core.layout import numel
from tensordict._core.types import Shape
from tensordict._math import reduce
from tensordict._sequences import jagged
from tensordict._sequences.arguments import C

Statistic: TypeAlias = Literal["sum", "mean", "std", "min", "max", "count"]


class RowLabels(Protocol):
    """Anything with a value for each row: a tensor, an array, a `PerRow` or a `NonTensorStack`."""

    def tolist(self) -> object: ...


@overload
def group_reduce(
    values: Tensor, by: RowLabels | Sequence[object], reduce: Statistic, *, correction: float = 1
) -> Tensor: ...
@overload
def group_reduce(
    values: C, by: RowLabels | Sequence[object], reduce: Statistic, *, correction: float = 1
) -> C: ...
def group_reduce(
    values: Tensor | TensorCollection,
    by: RowLabels | Sequence[object],
    reduce: Statistic,
    *,
    correction: float = 1,
) -> Tensor | TensorCollection:
    """Replace each row with a statistic of its group. The result has the shape of `values`.

    Args:
        values: A tensor, or a container of them. Each feature is reduced on its own.
        by: A label for each row, in a tensor or a text column. Its shape is the leading
            dimensions of `values`, and rows with equal labels form a group.
        reduce: "sum", "mean", "std", "min", "max" or "count". Integers and booleans have a
            floating-point mean and std.
        correction: As in `torch.std`. With the default, a group of one row has the std NaN.
    """
    if reduce not in get_args(Statistic):
        raise ValueError(f"reduce must be one of {list(get_args(Statistic))}, but got {reduce!r}.")
    if not isinstance(values, (Tensor, TensorCollection)):
        raise TypeError(f"values must be a tensor or a container, not a {type(values).__name__}.")
    groups = _Groups(by)
    statistic = partial(groups.statistic, name=reduce, correction=correction)
    return statistic(values) if isinstance(values, Tensor) else groups.of_each(values, statistic)


class _Groups:
    """The number of each row's group, in `numbers`, for labels of this `shape`."""

    def __init__(self, by: RowLabels | Sequence[object]) -> None:
        self.shape: Shape
        if isinstance(by, Tensor) and not jagged.is_ragged(by):
            distinct, self.numbers = torch.unique(by.flatten(), return_inverse=True)
            self.shape, self.count = tuple(by.shape), len(distinct)
        else:
            labels, self.shape = _labels(by)
            self.numbers, self.count = _numbered(labels)

    def of_each(self, batch: C, statistic: partial[Tensor]) -> C:
        """Apply a statistic to each tensor that has rows."""
        self._check(batch._shape_, "batch size")
        dims = tuple(range(len(self.shape)))
        return reduce.Normalization(lambda leaf, _: statistic(leaf)).along(batch, dims)

    def statistic(self, values: Tensor, name: Statistic, correction: float) -> Tensor:
        """For each row, the statistic of its group."""
        if jagged.is_ragged(values):
            raise DimensionError(
                "Rows of different lengths have no common statistic. Reduce each row first, or "
                "use pad_ragged()."
            )
        self._check(tuple(values.shape), "shape")
        rows = values.reshape(numel(self.shape), *values.shape[len(self.shape) :])
        numbers = self.numbers.to(values.device)
        if name in ("min", "max"):
            places = _beside(numbers, rows).expand_as(rows)
            found = self._zeros(rows).scatter_reduce_(
                0, places, rows, f"a{name}", include_self=False
            )
        elif name == "count":
            found = self._sizes(numbers, rows).expand(-1, *rows.shape[1:])
        else:
            found = self._moment(rows, numbers, name, correction)
        return found.index_select(0, numbers).view(values.shape)

    def _moment(self, rows: Tensor, numbers: Tensor, name: Statistic, correction: float) -> Tensor:
        if rows.is_floating_point() or rows.is_complex():
            # In 16 bits a running sum stops growing after a few hundred rows.
            dtype, rows = rows.dtype, rows.to(torch.promote_types(rows.dtype, torch.float32))
        elif name == "sum":
            dtype, rows = torch.int64, rows.long()
        else:
            dtype, rows = torch.get_default_dtype(), rows.to(torch.get_default_dtype())
        sums = self._zeros(rows).index_add_(0, numbers, rows)
        if name == "sum":
            return sums.to(dtype)
        sizes = self._sizes(numbers, rows)
        means = sums / sizes
        if name == "mean":
            return means.to(dtype)
        # Two passes, since the mean of squares less the squared mean loses all digits.
        squares = (rows - means.index_select(0, numbers)).abs().square()
        spread = self._zeros(squares).index_add_(0, numbers, squares)
        variances = spread / (sizes - correction).clamp_min(0)
        # The root of 0 has no gradient. As in torch.std, it is taken to be 0.
        alike = variances == 0
        return variances.masked_fill(alike, 1).sqrt().masked_fill(alike, 0).to(dtype.to_real())

    def _zeros(self, rows: Tensor) -> Tensor:
        return rows.new_zeros((self.count, *rows.shape[1:]))

    def _sizes(self, numbers: Tensor, rows: Tensor) -> Tensor:
        return _beside(numbers.bincount(minlength=self.count), rows)

    def _check(self, shape: Shape, what: str) -> None:
        if not self.shape or shape[: len(self.shape)] != self.shape:
            raise DimensionError(
                f"by must have a label for each row of values, which has {what} {list(shape)}, but "
                f"its shape is {list(self.shape)}."
            )


def _beside(column: Tensor, rows: Tensor) -> Tensor:
    """A tensor of one dimension, as one that broadcasts over the features of `rows`."""
    return column.view(len(column), *[1] * (rows.ndim - 1))


def _labels(by: object) -> tuple[list[object], Shape]:
    rows = by if isinstance(by, Tensor) or not hasattr(by, "tolist") else by.tolist()  # pyright: ignore[reportAttributeAccessIssue]  # Just tested.
    if isinstance(rows, (str, bytes)) or not isinstance(rows, Sequence):
        raise TypeError(
            f"by must be a plain tensor, a text column or a list with a label for each row, but "
            f"got {by!r:.80}. Pass the entry itself, and not its key."
        )
    return unnest(rows)


def _numbered(labels: list[object]) -> tuple[Tensor, int]:
    """The number of each label among the distinct ones, and how many those are."""
    try:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    except TypeError as error:
        raise TypeError(f"The labels in by must be hashable, but found an {error}.") from None
    if any([isinstance(label, Tensor) for label in numbers]):
        # Tensors hash by identity, so that each row would be a group of its own.
        raise TypeError("by is a list of tensors. Pass one tensor, as torch.stack() gives.")
    return positions_tensor([numbers[label] for label in labels]), len(numbers)
