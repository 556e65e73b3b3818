"""Cutting a container into views along one batch dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries.stacked import members_of
from tensordict._core.errors import DimensionError
from tensordict._core.layout import as_dim, tidy_names
from tensordict._core.node import Entry, N, Node, kind_of
from tensordict._core.types import Shape, Value


def unbind(node: N, dim: int) -> tuple[N, ...]:
    """One container for each position along `dim`."""
    return tuple(_cut(node, as_dim(dim, node._shape_), None))


def split(node: N, sizes: int | Sequence[int], dim: int) -> tuple[N, ...]:
    """Pieces of one size, with a shorter last one, or of the listed sizes."""
    dim = as_dim(dim, node._shape_)
    total = node._shape_[dim]
    if not isinstance(sizes, (int, list, tuple)):
        sizes = _plain(sizes)
    if isinstance(sizes, (list, tuple)):
        if sum(sizes) != total or any([size < 0 for size in sizes]):
            raise DimensionError(
                f"The sizes {list(sizes)} must add up to {total}, the size of dimension {dim}."
            )
        return tuple(_cut(node, dim, list(sizes)))
    assert not isinstance(sizes, Sequence)
    if total == 0:
        return tuple(_cut(node, dim, [0]))
    if sizes <= 0:
        raise DimensionError(f"The size of a piece must be positive, but got {sizes}.")
    rest = total % sizes
    return tuple(_cut(node, dim, [sizes] * (total // sizes) + ([rest] if rest else [])))


def _plain(sizes: Value) -> int | list[int]:
    """Read sizes from a tensor, an array or a range."""
    if isinstance(sizes, (Tensor, np.ndarray, np.integer)):
        sizes = sizes.tolist()
    if not isinstance(sizes, (int, torch.SymInt, list, range)):
        raise TypeError(f"split_size must be an int or a list of ints, but got {sizes!r}.")
    return list(sizes) if isinstance(sizes, range) else cast("int | list[int]", sizes)


def _cut(node: N, dim: int, sizes: list[int] | None) -> list[N]:
    """Split into `sizes`, or unbind if there are none."""
    if node._source_ is not None:
        wrap = node._wrap_
        return [wrap(piece) for piece in _cut(node._source_, dim, sizes)]
    if node._members_ is not None and sizes is None and dim == node._stack_dim_:
        return members_of(node)
    entries = node._entries_
    if type(entries) is not dict:
        return list(kind_of(node).split(node, node._shape_, dim, sizes))
    shape, device, names = node._shape_, node._device_, node._names_
    before, after = shape[:dim], shape[dim + 1 :]
    if sizes is None:
        shapes = [before + after] * shape[dim]
        names = names and tidy_names(names[:dim] + names[dim + 1 :])
    else:
        shapes = [(*before, size, *after) for size in sizes]
    tables: list[dict[str, Entry]] = [{} for _ in shapes]
    for key, entry in entries.items():
        # Not strict, since the check would cost a tenth more.
        for table, part in zip(tables, _pieces(entry, shape, dim, sizes)):  # noqa: B905
            table[key] = part
    dense = build.dense
    made = [dense(table, size, device, names) for table, size in zip(tables, shapes, strict=True)]
    if node._backing_ is not None:
        for piece in made:
            node._backing_.viewed(piece)
    return made if not made or type(made[0]) is type(node) else [node._wrap_(p) for p in made]  # type: ignore[return-value]  # As above.


def _pieces(entry: Entry, batch: Shape, dim: int, sizes: list[int] | None) -> Sequence[Entry]:
    if isinstance(entry, Node):
        return _cut(entry, dim, sizes)
    return kind_of(entry).split(entry, batch, dim, sizes)
