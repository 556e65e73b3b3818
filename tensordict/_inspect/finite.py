"""`assert_finite`."""

from __future__ import annotations

import cmath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.errors import show_key
from tensordict._core.node import kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._inspect import pieces
from tensordict._inspect.pieces import ElementRun, Piece

_MAX_NAMED = 10


class _Bad(NamedTuple):
    """The values of one leaf that are not finite: the first, and how many."""

    at: Shape
    value: object
    total: int
    has_rows: bool


def assert_finite(batch: TensorCollection, /) -> None:
    """Check that a container holds no NaN and no infinity, in tensors or in Python numbers.

    Data on disk is read a block at a time.

    Raises:
        AssertionError: With the key, the first bad row, and the other keys that have one.
    """
    node = pieces.require_container("assert_finite", batch)
    found: dict[KeyPath, _Bad] = {}
    for path, piece in pieces.pieces(node):
        for bad in _search(piece):
            earlier = found.get(path, bad._replace(total=0))
            first = min(earlier, bad, key=lambda each: each.at)
            found[path] = first._replace(total=earlier.total + bad.total)
    if found:
        raise AssertionError(_message(found, len(node._shape_)))


def _search(piece: Piece) -> list[_Bad]:
    described = piece.described
    if isinstance(described, Tensor):
        if not (described.is_floating_point() or described.is_complex()) or described.is_meta:
            return []
        is_packed = described.layout is torch.jagged
        if is_packed and _sum_is_finite(described.values()):
            return []
    found = []
    for block in pieces.blocks(piece):
        position, value, total = _bad_values(block)
        if total:
            index = pieces.placed(block.locate(position), piece.members)
            found.append(_Bad(index, value, total, kind_of(described).has_rows))
    return found


def _sum_is_finite(tensor: Tensor) -> bool:
    """One pass and no temporary. A sum can also overflow, so a no needs a second look."""
    return cmath.isfinite(pieces.computable(tensor).sum().item())


def _bad_values(block: ElementRun) -> tuple[int, object, int]:
    """The position and value of the first element that is not finite, and how many there are."""
    values = block.values
    if isinstance(values, list):
        numbers = (float, complex, np.inexact)
        bad = [at for at, v in enumerate(values) if isinstance(v, numbers) and not np.isfinite(v)]
        return (bad[0], values[bad[0]], len(bad)) if bad else (0, None, 0)
    if _sum_is_finite(values):
        return 0, None, 0
    mask = ~pieces.computable(values).isfinite()
    position = pieces.first_true(mask)
    return position, values.reshape(-1)[position].item(), int(mask.sum())


def _message(found: dict[KeyPath, _Bad], batch_dims: int) -> str:
    (path, bad), *others = found.items()
    row = bad.at[:batch_dims] if bad.has_rows else ()
    place = f" in row {row[0] if len(row) == 1 else row}" if row else ""
    if len(bad.at) > len(row):
        place += f"{',' * bool(row)} at index {pieces.show_index(bad.at)}"
    message = f"key {show_key(path)} holds {bad.value}{place}"
    message += f", the first of {bad.total} values that are not finite." if bad.total > 1 else "."
    if others:
        names = ", ".join(show_key(other) for other, _ in others[:_MAX_NAMED])
        more = f" and {len(others) - _MAX_NAMED} more" if len(others) > _MAX_NAMED else ""
        message += f" Also not finite: {names}{more}."
    return message
