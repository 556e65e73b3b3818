"""`PerRow`: the annotation, and the value, of a field with one object for each batch element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import numpy as np
import torch

from tensordict._core import errors
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import nest, same_value, unnest
from tensordict._core.index import normalize
from tensordict._core.layout import numel
from tensordict._core.node import Node, kind_of
from tensordict._core.types import Index, Shape, Value
from tensordict._pickle import pickled_as
from tensordict._tree.write import rows

T = TypeVar("T")

_MAX_SHOWN = 12  # A longer column prints its ends alone.
_MAX_WIDTH = 60  # And so does a longer value.


class PerRow(Generic[T]):
    """A column of Python objects, one for each element of a batch.

    A field annotated `PerRow[str]` reads as a column whatever its batch size, and is written
    from a column, from lists, or from one value for all rows. A column is indexed as a tensor is.

    Args:
        values: The objects of a column with one dimension.
    """

    __slots__ = ("_entry_", "_home_")

    def __init__(self, values: Sequence[T]) -> None:
        if isinstance(values, (str, bytes)):
            raise TypeError(f"PerRow takes a list with one value for each row, but got {values!r}.")
        self._entry_: Node = non_tensor.per_row(list(values), (len(values),))
        # The container and field that it was read from, which assignments go through.
        self._home_: tuple[Node, str] | None = None

    if TYPE_CHECKING:
        # Checkers take the type of a constructor argument from `__set__`.
        def __get__(self, instance: object, owner: type | None = None) -> Self: ...

        def __set__(
            self,
            instance: object,
            value: PerRow[T]
            | T
            | Sequence[T]
            | Sequence[Sequence[T]]
            | Sequence[Sequence[Sequence[T]]],
        ) -> None: ...

    @property
    def shape(self) -> torch.Size:
        """The batch size that the column spans."""
        return torch.Size(self._entry_._shape_)

    def item(self) -> T:
        """The value of a column with one element."""
        if numel(self._entry_._shape_) != 1:
            raise ValueError(
                f"item() needs one element, but the column has shape {list(self.shape)}. Index it "
                "first, or use tolist()."
            )
        value: T = self._elements_()[0]
        return value

    def tolist(self) -> list[T]:
        """The values in a new list. Further batch dimensions nest, unless you `flatten()` first."""
        values: list[T] = nest(self._elements_(), self._entry_._shape_ or (1,))
        return values

    def flatten(self) -> PerRow[T]:
        """A copy with one dimension."""
        return PerRow(self._elements_())

    def eq(self, value: T | PerRow[T]) -> torch.Tensor:
        """A mask of the rows that hold `value`, or that equal the same row of another column."""
        own, shape = self._elements_(), self._entry_._shape_
        if not isinstance(value, PerRow):
            others = [value] * len(own)
        elif not value._entry_._shape_:
            others = [value.item()] * len(own)
        elif not shape:
            return value.eq(self)
        elif value._entry_._shape_ == shape:
            others = value._elements_()
        else:
            raise errors.DimensionError(
                f"eq() compares columns row by row, but they have the shapes {list(shape)} and "
                f"{list(value.shape)}."
            )
        matches = [same_value(mine, other) for mine, other in zip(own, others, strict=True)]
        return torch.tensor(matches, dtype=torch.bool).reshape(shape)

    def __len__(self) -> int:
        if not self._entry_._shape_:
            raise TypeError("A column without batch dimensions has no length. Use item().")
        return self._entry_._shape_[0]

    def __getitem__(self, index: Index) -> PerRow[T]:
        return column(self._entry_._index_(normalize(index, self._entry_._shape_)))

    def __setitem__(self, index: Index, value: PerRow[T] | T | Sequence[T]) -> None:
        at = normalize(index, self._entry_._shape_)
        values = as_entry("column", value, at.shape + self._entry_._shape_[at.ndim :])
        if self._home_ is not None:
            holder, key = self._home_
            rows.write(holder, at, {key: values}, rows.Missing.RAISE)
        rows.write(self._entry_, at, values, rows.Missing.RAISE)

    def __iter__(self) -> Iterator[PerRow[T]]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return any(same_value(value, own) for own in self._elements_())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PerRow):
            other = other._plain_()
        elif self._entry_._shape_ and isinstance(other, (str, bytes, int, float)):
            # As an index, the False that this would give selects no row and raises nothing.
            raise TypeError(
                f"== compares a whole column with a column or a list. For a mask of the rows that "
                f"hold {other!r}, use eq({other!r})."
            )
        return same_value(self._plain_(), other)

    def __str__(self) -> str:
        return repr(self) if self._entry_._shape_ else str(self.item())

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self._entry_._shape_ else self.item(), spec)

    if not TYPE_CHECKING:  # A checker is to report the attribute.

        def __getattr__(self, name):
            raise AttributeError(
                f"A PerRow column has no attribute {name!r}. Get at its values with item() for "
                "one row, or tolist() for several."
            )

    def __repr__(self) -> str:
        is_long = numel(self._entry_._shape_) > _MAX_SHOWN
        return f"PerRow({self._show_(is_long)}{f', shape={list(self.shape)}' if is_long else ''})"

    def _show_(self, ends_only: bool) -> str:
        if not self._entry_._shape_:
            text = repr(self.item())
            return text if len(text) <= _MAX_WIDTH else f"{text[: _MAX_WIDTH - 13]}...{text[-10:]}"
        size, edge = len(self), 3 if len(self.shape) == 1 else 2
        if not ends_only or size <= 2 * edge:
            return f"[{', '.join([row._show_(ends_only) for row in self])}]"
        ends = [self[row]._show_(ends_only) for row in (*range(edge), *range(-edge, 0))]
        return f"[{', '.join([*ends[:edge], '...', *ends[edge:]])}]"

    def __reduce__(self) -> tuple[object, tuple[Node]]:
        return column, (self._entry_,)

    def _elements_(self) -> list[T]:
        return kind_of(self._entry_).elements(self._entry_)

    def _plain_(self) -> Value:
        return nest(self._elements_(), self._entry_._shape_)


@pickled_as("column")
def column(entry: Node, home: tuple[Node, str] | None = None) -> PerRow[Value]:
    """Present an entry as a column."""
    result: PerRow[Value] = object.__new__(PerRow)
    result._entry_, result._home_ = entry, home
    return result


def fitting_entry(key: str, values: PerRow[Value], shape: Shape) -> Node:
    """The entry of a column. Even one whose rows are all alike belongs to a batch of one size."""
    found = values._entry_._shape_
    if any([size != wanted for size, wanted in zip(found, shape, strict=False)]):
        raise RuntimeError(
            f"batch dimension mismatch for key {key!r}: the column has shape {list(found)}, but "
            f"the batch size is {list(shape)}. Give one value for each row, or one for all."
        )
    return values._entry_


def as_entry(key: str, value: Value, shape: Shape, holds_lists: bool = True) -> Node:
    """Give each element of a batch its value.

    Lists are read as deep as the batch goes. Unless the values may be lists themselves, a list
    gives a column its rows before the container has a batch size, as a tensor has its own.
    """
    if isinstance(value, PerRow):
        value = fitting_entry(key, value, shape)
    if isinstance(value, Node) and value._is_leaf_:
        return kind_of(value).fit(value, shape, key)
    if not shape and not holds_lists and isinstance(value, list):
        return non_tensor.per_row(*unnest(value))
    if not shape or not isinstance(value, (list, tuple, range, np.ndarray)):
        return non_tensor.single(value, shape)
    values, found = unnest(_as_lists(value, len(shape)), len(shape))
    if found != shape and (values or found != shape[: len(found)]):
        raise RuntimeError(
            f"batch dimension mismatch for key {key!r}: the lists have shape {list(found)}, but "
            f"the batch size is {list(shape)}. Give one value for each row, or one for all."
        )
    return non_tensor.per_row(values, shape)


def _as_lists(value: Value, depth: int) -> Value:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, (list, tuple, range)):
        return value
    return list(value) if depth == 1 else [_as_lists(row, depth - 1) for row in value]
