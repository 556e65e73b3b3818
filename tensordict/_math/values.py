"""What choosing, comparing and reducing do to non-tensor values, on which torch cannot compute."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import shapes
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import interchangeable, same_value
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.node import Node
from tensordict._core.types import Shape


def unset(batch: Shape) -> Node:
    """What a field of a tensorclass that has no entry reads as."""
    return non_tensor.single(None, batch)


def chosen(sides: Sequence[Node], rows: Tensor, batch: Shape) -> Node:
    """The values of the first side where `rows` holds, and of the last side elsewhere."""
    entries = _entries(sides)
    if is_one_value(entries):
        return non_tensor.resized(entries[0], batch)._copy_()
    if len(entries) == 1:  # As when a partial reset brings a key that the running rows lack.
        return _with_batch(entries[0], batch)._copy_()
    return non_tensor.join(
        [_with_batch(non_tensor.folded(entry, len(batch)), batch) for entry in entries],
        lambda slots: torch.where(rows.cpu(), slots[0], slots[1]).expand(batch),
    )


def is_one_value(column: Sequence[Node]) -> bool:
    """Say whether each of these holds one value for its whole batch, and all the same one."""
    first, *others = _entries(column)
    if not all([entry._is_single_() for entry in (first, *others)]):
        return False
    # Compiled code that need not read the values is not specialised on them.
    return all(
        [
            (first._cells_.uniform and first._cells_.pool is entry._cells_.pool)
            or interchangeable(first._first_(), entry._first_())
            for entry in others
        ]
    )


def equal(ours: Node, theirs: Node) -> Tensor:
    """Compare two entries, with one boolean for each batch element."""
    first, second = _entries([ours, theirs])
    if first._is_single_() and second._is_single_():
        shape = max(first._shape_, second._shape_, key=len)
        same = same_value(first._first_(), second._first_())
        return torch.full(shape, same, dtype=torch.bool, device=first._device_)
    if first._is_single_():
        first = non_tensor.resized(first, second._shape_)
    elif not second._shape_:
        second = second._transform_(shapes.expand((), first._shape_))
    ndim = 0
    while ndim < len(first._shape_) and first._shape_[: ndim + 1] == second._shape_[: ndim + 1]:
        ndim += 1
    first, second = non_tensor.folded(first, ndim), non_tensor.folded(second, ndim)
    left, right = first._flat_(), second._flat_()
    only_text = not is_compiling() and {*map(type, left), *map(type, right)} <= {str}
    flags = list(map(operator.eq if only_text else same_value, left, right))
    return torch.tensor(flags, dtype=torch.bool, device=first._device_).view(first._shape_)


def is_constant_along(entry: Node, dims: Shape) -> bool:
    """Say whether per-row values are known to be the same along `dims`, from how they were made.

    They are not read, so that the keys of a result never depend on the data.
    """
    known = _entries([entry])[0]._varying_
    varying = range(len(entry._shape_)) if known is None else known
    return all([dim not in varying and entry._shape_[dim] > 0 for dim in dims])


def pooled(column: Sequence[Node]) -> Node:
    """The values of all these entries, in one dimension."""
    entries = _entries(column)
    if is_one_value(entries):
        return non_tensor.resized(entries[0], ())
    found = [value for entry in entries for value in entry._flat_()]
    return non_tensor.per_row(found, (len(found),))


def _with_batch(entry: NonTensorNode, batch: Shape) -> NonTensorNode:
    """Repeat the values of a container that has fewer batch dimensions."""
    for dim in range(len(entry._shape_), len(batch)):
        entry = entry._transform_(shapes.unsqueeze(entry._shape_, dim))
        entry = entry._transform_(shapes.expand(entry._shape_, batch[: dim + 1]))
    return entry


def _entries(column: Sequence[Node]) -> list[NonTensorNode]:
    entries = [entry for entry in column if isinstance(entry, NonTensorNode)]
    assert len(entries) == len(column)
    return entries
