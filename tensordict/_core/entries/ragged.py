"""Nested tensors: one batch dimension, and rows that differ in shape."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tensordict._core.batchop import BatchOp
from tensordict._core.entries.kind import Column, Destination
from tensordict._core.entries.tensor import TensorKind, cannot_join
from tensordict._core.index import BatchIndex, is_traced
from tensordict._core.layout import numel, shape_of
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._torch.tensors import fake_mode, ragged_dim

if TYPE_CHECKING:
    from tensordict._core.node import EntryInfo

_OFFSETS: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


class RaggedKind(TensorKind):
    """A nested tensor, strided or jagged. torch can do little with one, so it goes row by row."""

    is_regular = False

    def shape(self, entry: Tensor) -> Shape:
        return shape_of(entry)

    def flat(self, entry: Tensor) -> Tensor:
        rows = [row.reshape(-1) for row in self.rows(entry)]
        return torch.cat(rows) if rows else torch.empty(0, dtype=entry.dtype, device=entry.device)

    def rows(self, entry: Tensor) -> Sequence[Tensor]:
        if not _is_packed(entry) or entry.requires_grad:
            return entry.unbind()
        # A jagged `unbind` is written in Python, and takes thirty times as long.
        dim, offsets = ragged_dim(entry) - 1, _listed_offsets(entry)
        used = entry.values().narrow(dim, offsets[0], offsets[-1] - offsets[0])
        return used.split_with_sizes([end - begin for begin, end in pairwise(offsets)], dim)

    def from_rows(self, like: Tensor, rows: Sequence[Tensor]) -> Tensor:
        if like.layout is not torch.jagged:
            return torch.nested.as_nested_tensor(list(rows), dtype=like.dtype, device=like.device)
        dim = shape_of(like).index(-1) - 1
        values = torch.cat(list(rows), dim) if rows else like.values().narrow(dim, 0, 0)
        return jagged(values, [row.shape[dim] for row in rows], dim + 1)

    def nbytes(self, entry: Tensor) -> int:
        if entry.layout is not torch.jagged:
            return super().nbytes(entry)
        parts = [entry.values(), entry.offsets(), entry.lengths()]  # type: ignore[attr-defined]  # Only the private subclass declares these.
        return sum([TensorKind.nbytes(self, part) for part in parts if part is not None])

    def index(self, entry: Tensor, index: BatchIndex) -> Tensor:
        if type(index.at) is slice and index.at.step in (None, 1) and _is_packed(entry):
            start, stop, _ = index.at.indices(entry.size(0))
            return _pieces(entry, [start, max(stop - start, 0)])[1]
        return self.transform(entry, index.as_op())

    def transform(self, entry: Tensor, op: BatchOp) -> Tensor:
        """Apply the operation to row numbers, then gather those rows."""
        batch = shape_of(entry)[: op.ndim]
        if op.ndim == 0 and not op.shape:
            return entry.clone() if op.copies else entry
        if op.ndim == 1:
            numbers = op.leaf(torch.arange(numel(batch), device="cpu"), op.shape)
            if numbers.ndim == 0:
                return self.rows(entry)[int(numbers)]
            if numbers.ndim == 1:
                rows = self.rows(entry)
                return self.from_rows(entry, [rows[number] for number in numbers.tolist()])
        raise RuntimeError(
            f"A nested tensor has one batch dimension, so it cannot go from batch size "
            f"{list(batch)} to {list(op.shape)}. Pad it first with to_padded_tensor()."
        )

    def split(
        self, entry: Tensor, batch: Shape, dim: int, sizes: list[int] | None
    ) -> Sequence[Tensor]:
        if dim:
            return super().split(entry, batch, dim, sizes)
        if sizes is not None and _is_packed(entry):
            return _pieces(entry, sizes)
        rows = self.rows(entry)
        if sizes is None:
            return rows
        ends = accumulate(sizes)
        return [self.from_rows(entry, rows[e - n : e]) for n, e in zip(sizes, ends, strict=True)]

    def cat(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        if dim:
            return super().cat(column, dim, batch, path)
        try:
            return self.from_rows(column[0], [row for entry in column for row in self.rows(entry)])
        except (RuntimeError, TypeError) as error:
            raise cannot_join(column, path, error) from error

    def fitted(self, existing: Tensor | EntryInfo, value: Value, to: Destination) -> Tensor:
        if not isinstance(existing, Tensor):
            return super().fitted(existing, value, to)
        tensor = self.writable(existing, value, to)
        for row, new in _paired_rows(existing, to.index, tensor):
            if new.ndim and new.shape != row.shape:
                raise to.misfit(tuple(new.shape), tuple(row.shape))
        return tensor

    def copy_into(self, entry: Tensor, index: BatchIndex | None, value: Tensor) -> None:
        for row, new in _paired_rows(entry, index, value):
            row.copy_(new)


RAGGED = RaggedKind()


def jagged(values: Tensor, lengths: Sequence[int], dim: int = 1) -> Tensor:
    """A jagged tensor over `values`, whose rows have these lengths along dimension `dim`."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        _offsets(lengths, values.device),
        jagged_dim=dim,
        min_seqlen=min(lengths, default=0),
        max_seqlen=max(lengths, default=0),
    )


def _is_packed(entry: Tensor) -> bool:
    """Whether it is jagged with no gaps between its rows, so that a run of them is one view."""
    return entry.layout is torch.jagged and entry.lengths() is None and not is_traced()  # type: ignore[attr-defined]  # Only the private subclass declares it.


def _listed_offsets(entry: Tensor) -> list[int]:
    offsets: list[int] = entry.offsets().tolist()  # type: ignore[attr-defined]  # As above.
    return offsets


def _pieces(entry: Tensor, sizes: list[int]) -> list[Tensor]:
    """Views of runs of rows of a packed jagged tensor, from its first row on."""
    dim, values = ragged_dim(entry), entry.values()
    offsets, pieces, start = _listed_offsets(entry), [], 0
    for size in sizes:
        edges = offsets[start : start + size + 1]
        run = values.narrow(dim - 1, edges[0], edges[-1] - edges[0])
        pieces.append(jagged(run, [end - begin for begin, end in pairwise(edges)], dim))
        start += size
    return pieces


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    """One tensor for equal lengths: torch combines jagged tensors only if they share the object."""
    if is_traced() or fake_mode() is not None:
        return torch.tensor([0, *lengths], device=device).cumsum(0)
    # Autograd cannot save a tensor that was made in inference mode.
    key = (device, torch.is_inference_mode_enabled(), tuple(lengths))
    offsets = _OFFSETS.get(key)
    if offsets is None:
        offsets = _OFFSETS[key] = torch.tensor([0, *accumulate(lengths)], device=device)
    return offsets


def _paired_rows(
    entry: Tensor, index: BatchIndex | None, value: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The rows that an index selects, each with its new value."""
    rows = entry.unbind()
    picked = torch.arange(len(rows), device="cpu")
    if index is not None:
        picked = picked[index.on(picked.device)]
    one_value = picked.ndim == 0 or value.ndim == 0
    values = [value] * picked.numel() if one_value else value.unbind()
    if len(values) != picked.numel():
        raise RuntimeError(
            f"Expected {picked.numel()} rows for a nested tensor, but got {len(values)}."
        )
    return [(rows[row], new) for row, new in zip(picked.flatten().tolist(), values, strict=True)]
