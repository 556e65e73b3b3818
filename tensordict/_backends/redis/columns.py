"""Columns of plain values as JSON lists whose items have one width, so that each has its place.

A cell is the brackets that open before an item, the item, those that close after it, and a comma,
each padded with spaces. The text stays valid JSON, which is what PyPI's tensordict reads.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensordict._backends.codec import Values
from tensordict._backends.driver import Contents, Region
from tensordict._backends.redis.runs import Runs, byte_runs
from tensordict._core.layout import numel
from tensordict._core.types import Shape
from tensordict._io.values import is_plain

_MAX_PADDED_BYTES = 256 * 2**20


def items_of(values: Values) -> list[str] | None:
    """The JSON of each value, which is ASCII. None unless all are plain."""
    items = values.ravel().tolist()
    return list(map(json.dumps, items)) if is_plain(items) else None


def width_for(contents: Contents, old: int) -> int:
    """A width with room for longer values. 0 if any is not plain, or padding wastes too much."""
    longest = total = 0
    for _, block in contents.blocks() if contents.shape else ():
        if (items := items_of(block)) is None:
            return 0
        longest, total = max(longest, *map(len, items)), total + sum(map(len, items))
    width = old if longest <= old <= 4 * longest + 16 else max(longest + longest // 2, 15)
    is_worth_it = width * numel(contents.shape) <= max(_MAX_PADDED_BYTES, 8 * total)
    return width if total and is_worth_it else 0


def pieces_of(contents: Contents, width: int) -> Iterator[bytes]:
    """The text of a whole column."""
    yield b"["
    for region, block in contents.blocks():
        yield to_cells(block, contents.shape, width, region)


def size_of_column(shape: Shape, width: int) -> int:
    """The bytes of a whole column. Its outer bracket comes before the first cell."""
    return 1 + numel(shape) * _cell_size(shape, width)


def runs_of(shape: Shape, width: int, region: Region) -> Runs:
    """Where the cells of a region lie."""
    return byte_runs(shape, _cell_size(shape, width), region, 1)


def to_cells(values: Values, shape: Shape, width: int, region: Region) -> bytes:
    """The cells of a region."""
    items = items_of(values)
    if items is None or max(map(len, items)) > width:
        raise RuntimeError("A column of text changed while it was being saved. Save it again.")
    positions = [np.arange(size) for size in shape[1:]]
    positions[: max(len(region) - 1, 0)] = [
        p[i] for p, i in zip(positions, region[1:], strict=False)
    ]
    opens, closes = [""], [""]
    for at, size in reversed(list(zip(positions, shape[1:], strict=True))):
        # A list opens, or closes, only where all those inside it do.
        opens = [("[" if n == 0 and " " not in b else " ") + b for n in at for b in opens]
        closes = [b + ("]" if n == size - 1 and " " not in b else " ") for n in at for b in closes]
    count = len(opens)
    cells = [
        opens[n % count] + item.ljust(width) + closes[n % count] for n, item in enumerate(items)
    ]
    is_last = runs_of(shape, width, region)[-1] == size_of_column(shape, width)
    return (",".join(cells) + ("]" if is_last else ",")).encode()


def from_cells(data: NDArray[np.uint8], shape: Shape, width: int) -> bytes:
    """The items of some cells, as one flat JSON list."""
    margin = len(shape) - 1
    cells = data.reshape(-1, _cell_size(shape, width))[:, margin : margin + width + 1].copy()
    cells[:, -1] = ord(",")
    return b"[" + cells.tobytes()[:-1] + b"]"


def _cell_size(shape: Shape, width: int) -> int:
    return width + 2 * len(shape) - 1
