"""Non-tensor entries: Python objects that follow their rows. `cell_view` holds their storage."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build
from tensordict._core.entries.cell_view import (
    NonTensorNode,
    clone_tensor,
    folded,
    join,
    make,
    per_row,
    resized,
    single,
)
from tensordict._core.entries.cells import Cells, Pool, all_alike, interchangeable, unnest
from tensordict._core.entries.kind import Column, Destination
from tensordict._core.errors import batch_mismatch, show_place
from tensordict._core.index import BatchIndex, is_traced
from tensordict._core.layout import broadcasts_to
from tensordict._core.node import EntryInfo, Node, NodeKind
from tensordict._core.options import CAPTURE_NON_TENSOR_STACK
from tensordict._core.types import KeyPath, Plan, Shape, Value

__all__ = [
    "NON_TENSOR",
    "NonTensorNode",
    "cat",
    "clone_tensor",
    "folded",
    "from_list",
    "join",
    "make",
    "per_row",
    "resized",
    "single",
    "stack",
]


class NonTensorKind(NodeKind[NonTensorNode]):
    """One Python object for the whole batch, or one for each element."""

    def is_constant(self, entry: NonTensorNode | EntryInfo) -> bool:
        if isinstance(entry, EntryInfo):
            return not (issubclass(entry.kind, NonTensorNode) and entry.kind._is_per_row_)
        return entry._is_single_()

    def plain(self, entry: NonTensorNode) -> Value:
        return entry._plain_()

    def elements(self, entry: NonTensorNode) -> list[Value]:
        return entry._flat_()

    def fit(self, entry: NonTensorNode, batch: Shape, key: str | KeyPath) -> NonTensorNode:
        if entry._shape_[: len(batch)] == batch:
            return entry
        if not entry._is_single_():
            raise batch_mismatch(key, batch, entry._shape_)
        return resized(entry, batch)

    def rebatched(self, entry: NonTensorNode, batch: Shape) -> NonTensorNode:
        return resized(entry, batch) if entry._is_single_() else entry

    def carried(self, entry: NonTensorNode, batch: Shape | None = None) -> NonTensorNode:
        if batch is None or batch == entry._shape_:
            return entry._copy_()
        if entry._is_single_():
            return resized(entry, batch)
        if entry._shape_[: len(batch)] != batch and all_alike(entry._flat_()):
            return single(entry._first_(), batch)
        return entry._copy_()

    def stack(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> NonTensorNode:
        return stack(column, dim, path)

    def cat(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> NonTensorNode:
        return cat(column, dim, path)

    def blank(
        self,
        like: NonTensorNode,
        batch: Shape,
        features: Shape,
        filler: Value,
        device: torch.device | None,
    ) -> NonTensorNode:
        return single(filler, batch)

    def plan_write(
        self, plan: Plan, existing: NonTensorNode | EntryInfo, value: Value, to: Destination
    ) -> None:
        holder, key, ndim = to.holder, to.path[-1], len(to.batch)
        full = to.selected(existing.shape if isinstance(existing, EntryInfo) else existing._shape_)
        given = to.batch if to.given is None else to.given
        values = _as_values(value, given, full, to)
        holder._check_write_(key, to.index, values)
        lists = full[ndim:]
        if lists and (values._is_single_() or values._shape_[min(len(given), ndim) :] != lists):
            if isinstance(existing, NonTensorNode) and existing._is_shared_():
                # Replacing the entry of a view or of a file would leave the original as it was.
                raise to.misfit(values._shape_, full)
            plan.append((_fold, holder, key))
        plan.append((holder._write_, key, to.index, values))

    def plan_own_write(
        self, plan: Plan, entry: NonTensorNode, value: Value, to: Destination
    ) -> None:
        plan.append((entry._assign_, to.index, _as_values(value, to.batch, to.batch, to)))

    def write(self, entry: NonTensorNode, index: BatchIndex | None, value: NonTensorNode) -> None:
        entry._assign_(index, value)


NON_TENSOR = NonTensorKind()
NonTensorNode._kind_ = NON_TENSOR


def from_list(rows: list[Value]) -> NonTensorNode:
    """Give each item of a list its own row. Nested lists of one length add dimensions."""
    if rows and all([isinstance(row, NonTensorNode) for row in rows]):
        return stack(rows, 0)
    return per_row(*unnest(rows))


def _as_values(value: Value, given: Shape, full: Shape, to: Destination) -> NonTensorNode:
    """Convert and check a value for a selection of shape `full`.

    Dimensions beyond the batch came from lists. Where they differ, the value's go back to lists.
    """
    if not isinstance(value, NonTensorNode):
        if isinstance(value, Tensor) and tuple(value.shape) == given:
            value = per_row(value.flatten().tolist(), given)
        elif isinstance(value, list) and full:
            value = from_list(value)
        else:
            return single(value, ())
    values: NonTensorNode = value
    if values._shape_ == full or values._is_single_():
        return values
    batch_ndim = len(to.batch)
    own_ndim = min(len(given), batch_ndim)
    if values._shape_[own_ndim:] != full[batch_ndim:]:
        values, full = folded(values, own_ndim), full[:batch_ndim]
    if not broadcasts_to(values._shape_, full):
        raise to.misfit(value._shape_, full)
    return values


def _fold(holder: Node, key: str) -> None:
    """Let the rows of an entry hold lists of any length."""
    entry = holder._read_(key)
    if isinstance(entry, NonTensorNode) and len(entry._shape_) > len(holder._shape_):
        holder._bind_(key, folded(entry, len(holder._shape_)))


def stack(column: Sequence[object], dim: int, path: KeyPath = ()) -> NonTensorNode:
    """Give each entry its own row. Equal `MetaData` stays one value."""
    entries = _checked(column, path, None)
    first = entries[0]
    shape = (*first._shape_[:dim], len(entries), *first._shape_[dim:])
    may_merge = CAPTURE_NON_TENSOR_STACK.value or all(e._is_metadata_ for e in entries)
    if may_merge and _one_value(entries):
        return resized(first, shape)
    if may_merge and is_compiling():
        return join(entries, lambda slots: torch.stack(slots, dim), _label(entries))
    if not first._shape_ and not is_traced():
        # `_first_`, with its usual case spelt out: a dataset stacks thousands of these.
        values = [e._cells_.pool.items[0] if e._cells_.uniform else e._first_() for e in entries]
        return per_row(values, shape)
    if not is_traced() and all([entry._cells_.uniform for entry in entries]):
        # The values are not repeated for each element, of which there may be millions.
        places = torch.arange(len(entries), device="cpu").view(-1, *[1] * (len(shape) - dim - 1))
        pool = Pool([entry._first_() for entry in entries], len(entries))
        cells = Cells(pool, shape, False, places.expand(shape))
        result = make(build.non_tensor_stack, cells, shape)
    else:
        result = join(entries, lambda slots: torch.stack(slots, dim))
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
        return resized(entries[0], (*shape[:dim], total, *shape[dim + 1 :]))
    return join(entries, lambda slots: torch.cat(slots, dim), _label(entries))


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
    return [folded(entry, ndim) for entry in entries]
