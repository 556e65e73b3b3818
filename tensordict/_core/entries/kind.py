"""`Kind`: the questions that every kind of entry answers, so that no algorithm asks which it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from tensordict._core import errors
from tensordict._core.batchop import BatchOp
from tensordict._core.index import BatchIndex, along
from tensordict._core.types import KeyPath, Plan, Shape, Value

if TYPE_CHECKING:  # A node holds entries, and a kind writes through a node.
    from tensordict._core.node import EntryInfo, Node

E = TypeVar("E")

# Any: the first entry decides on the kind, and whatever joins the others checks them against it.
Column: TypeAlias = list[Any] | tuple[Any, ...]
"""The entries that several containers hold under one key."""


class Destination:
    """The rows of one entry that a value is to be written into.

    Attributes:
        holder: The container of the entry.
        path: The key of the entry, from the container on which the write was called.
        index: The rows, or None for all.
        batch: The batch size of those rows.
        given: The batch size of the container that the value comes from, if it comes from one.
    """

    __slots__ = ("batch", "given", "holder", "index", "non_blocking", "path")

    def __init__(
        self,
        holder: Node,
        path: KeyPath,
        index: BatchIndex | None,
        given: Shape | None = None,
        non_blocking: bool = False,
    ) -> None:
        self.holder = holder
        self.path = path
        self.index = index
        self.batch = self.selected(holder._shape_)
        self.given = given
        self.non_blocking = non_blocking

    def selected(self, shape: Shape) -> Shape:
        """What the index leaves of an entry of this shape."""
        return shape if self.index is None else self.index.shape + shape[self.index.ndim :]

    def misfit(self, found: Shape, expected: Shape) -> errors.DimensionError:
        """The error for a value that does not fit the rows."""
        return errors.wrong_shape(self.path, found, expected)


class Kind(Generic[E]):
    """How the entries of class `E` behave. `kind_of(entry)` finds it.

    Attributes:
        is_tensor: Whether torch computes with it.
        has_rows: Whether its leading dimensions are the batch dimensions.
        is_regular: Whether all its rows have one shape, so that it can be reshaped and packed.
    """

    is_tensor: bool = False
    has_rows: bool = True
    is_regular: bool = True

    # Reading.

    def shape(self, entry: E) -> Shape:
        """Its shape, with -1 for a size that differs between rows."""
        raise NotImplementedError

    def is_constant(self, entry: E | EntryInfo) -> bool:
        """Whether it is one value for the whole batch, which therefore fits any batch size."""
        return False

    def plain(self, entry: E) -> Value:
        """What it holds, without any wrapper."""
        return entry

    def elements(self, entry: E) -> list[Value]:
        """Every element as a Python object, in order."""
        raise NotImplementedError

    # Following its container.

    def fit(self, entry: E, batch: Shape, key: str | KeyPath) -> E:
        """The entry as a container with this batch size holds it. It raises if it cannot."""
        if self.shape(entry)[: len(batch)] != batch:
            raise errors.batch_mismatch(key, batch, self.shape(entry))
        return entry

    def rebatched(self, entry: E, batch: Shape) -> E:
        """A constant entry, for exactly this batch size. Any other entry stays as it is."""
        return entry

    def index(self, entry: E, index: BatchIndex) -> E:
        """Select rows."""
        return self.transform(entry, index.as_op())

    def transform(self, entry: E, op: BatchOp) -> E:
        """Apply a batch operation."""
        raise NotImplementedError

    def split(self, entry: E, batch: Shape, dim: int, sizes: list[int] | None) -> Sequence[E]:
        """Cut along `dim` into pieces of these sizes or, with None, into single rows."""
        if sizes is None:
            return [self.index(entry, along(dim, row, batch)) for row in range(batch[dim])]
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self.index(entry, along(dim, slice(start, start + size), batch)))
            start += size
        return pieces

    def map(
        self,
        entry: E,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> E:
        """Pass its tensors through `fn`, as `Node._map_` does."""
        raise NotImplementedError

    def stack(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> E:
        """Join along a new dimension, for a container with batch size `batch`."""
        raise NotImplementedError

    def cat(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> E:
        """Join along an existing dimension, for a container with batch size `batch`."""
        raise NotImplementedError

    # Writing.

    def blank(
        self, like: E, batch: Shape, features: Shape, filler: Value, device: torch.device | None
    ) -> E:
        """A new entry that rows such as those of `like` can be written into."""
        raise NotImplementedError

    def plan_write(
        self, plan: Plan, existing: E | EntryInfo, value: Value, to: Destination
    ) -> None:
        """Convert and check a value, and add steps that cannot fail."""
        raise NotImplementedError

    def write(self, entry: E, index: BatchIndex | None, value: E) -> None:
        """Copy a value that `plan_write` has passed into an entry in memory."""
        raise NotImplementedError
