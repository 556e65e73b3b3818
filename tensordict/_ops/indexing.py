"""Indexing and iterating along the batch dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

from tensordict._algo import rows
from tensordict._core.index import EVERYTHING, along, normalize, positions_tensor
from tensordict._core.keys import unravel_key_to_tuple
from tensordict._core.node import N, Node
from tensordict._core.types import Index, Value


class IndexOps(Node):
    """Indexing and iterating along the batch dimensions."""

    def __getitem__(self, index: Index) -> Self:
        """Select rows of every entry, with any index that a tensor takes."""
        if type(index) is int:
            return self._subscript_(normalize(index, self._shape_))
        _refuse_key(index)
        return read_rows(self, index)

    def __setitem__(self, index: Index, value: Value) -> None:
        """Write a container or a dict into rows, or a number or a tensor into all of them.

        An entry that only the value has is created, with zeros or None in the other rows.
        """
        _refuse_key(index)
        write_rows(self, index, value)

    def __getitems__(self, index: Sequence[int]) -> Self:
        """Read a whole batch at once, for a DataLoader."""
        positions = positions_tensor(index) if isinstance(index, (list, tuple, range)) else index
        if self._is_tensorclass_:  # It may define its own __getitem__.
            return self[positions]  # type: ignore[index]  # A sampler may give a tensor.
        return self._index_(normalize(positions, self._shape_))

    def __iter__(self) -> Iterator[Self]:
        """Yield the rows along the first batch dimension."""
        if not self._shape_:
            raise TypeError(
                f"Cannot iterate over the rows of a 0-d {type(self).__name__}. For its entries, "
                "use keys(), values() or items()."
            )
        return (self._subscript_(along(0, row, self._shape_)) for row in range(self._shape_[0]))


def read_rows(node: N, index: Index) -> N:
    """Index a container. An index that selects everything returns the container itself."""
    if index is Ellipsis or (type(index) is slice and index == EVERYTHING and node._shape_):
        return node
    at = normalize(index, node._shape_)
    return node._subscript_(at) if at.ndim or at.shape else node


def write_rows(node: Node, index: Index, value: Value) -> None:
    """Assign to an index of a container."""
    rows.write(node, normalize(index, node._shape_), value, rows.Missing.CREATE)


def _refuse_key(index: object) -> None:
    if unravel_key_to_tuple(index):
        raise ValueError(
            f"Invalid indexing arguments: {index!r}. A tensorclass is indexed along its batch "
            f"dimensions; to read a field, use the attribute or get({index!r})."
        )
