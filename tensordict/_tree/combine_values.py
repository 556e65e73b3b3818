"""Stacking and concatenating non-tensor entries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.compiler import is_compiling

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import show_place
from tensordict._core.index import is_traced
from tensordict._core.options import CAPTURE_NON_TENSOR_STACK
from tensordict._core.types import KeyPath


def stack(column: Sequence[object], dim: int, path: KeyPath = ()) -> NonTensorNode:
    """Give each entry its own row. Equal `MetaData` stays one value."""
    entries = _checked(column, path, None)
    first = entries[0]
    shape = (*first._shape_[:dim], len(entries), *first._shape_[dim:])
    may_merge = CAPTURE_NON_TENSOR_STACK.value or all(e._is_metadata_ for e in entries)
    if may_merge and _one_value(entries):
        return non_tensor.resized(first, shape)
    if may_merge and is_compiling():
        return non_tensor.join(entries, lambda slots: torch.stack(slots, dim), _label(entries))
    if not first._shape_ and not is_traced():
        # `_first_`, with its usual case spelt out: a dataset stacks thousands of these.
        values = [e._cells_.pool.items[0] if e._cells_.uniform else e._first_() for e in entries]
        return non_tensor.per_row(values, shape)
    result = non_tensor.join(entries, lambda slots: torch.stack(slots, dim))
    varying = {dim}
    for entry in entries:
        if not entry._cells_.uniform:
            own = range(len(entry._shape_)) if entry._varying_ is None else entry._varying_
            varying.update(old + (old >= dim) for old in own)
    result._varying_ = tuple(sorted(varying))
    return result


def cat(column: Sequence[object], dim: int, path: KeyPath = ()) -> NonTensorNode:
    """Keep one value if all entries have the same, else one for each row."""
    entries = _checked(column, path, dim)
    if _one_value(entries):
        shape = entries[0]._shape_
        total = sum([entry._shape_[dim] for entry in entries])
        return non_tensor.resized(entries[0], (*shape[:dim], total, *shape[dim + 1 :]))
    return non_tensor.join(entries, lambda slots: torch.cat(slots, dim), _label(entries))


def _one_value(entries: Sequence[NonTensorNode]) -> bool:
    first = entries[0]
    return all(
        entry._is_single_()
        and (
            (entry._cells_.uniform and entry._cells_.pool is first._cells_.pool)
            or (not is_compiling() and interchangeable(entry._first_(), first._first_()))
        )
        for entry in entries
    )


def _label(entries: Sequence[NonTensorNode]) -> type[NonTensorNode] | None:
    """Compiled code compares no values, and leaves it to the first read to find them alike."""
    deferred = is_compiling() and not any([entry._is_per_row_ for entry in entries])
    return type(entries[0]) if deferred else None


def _checked(column: Sequence[object], path: KeyPath, free_dim: int | None) -> list[NonTensorNode]:
    """Check the kinds. Trailing dimensions that disagree become lists within the values."""
    first = column[0]._shape_ if isinstance(column[0], NonTensorNode) else ()
    entries = [e for e in column if isinstance(e, NonTensorNode) and e._shape_ == first]
    if len(entries) == len(column):
        return entries
    entries = [entry for entry in column if isinstance(entry, NonTensorNode)]
    if len(entries) != len(column):
        place = show_place(path)
        kinds = sorted({type(entry).__name__ for entry in column})
        raise RuntimeError(f"Cannot join non-tensor values and other entries{place}: {kinds}.")
    ndim = 0
    while all(
        ndim < len(e._shape_) and (ndim == free_dim or e._shape_[ndim] == first[ndim])
        for e in entries
    ):
        ndim += 1
    return [non_tensor.folded(entry, ndim) for entry in entries]
