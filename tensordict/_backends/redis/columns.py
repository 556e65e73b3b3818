"""Columns of plain values as JSON lists whose items have one width, so that each has its place.

A cell is the brackets that open before an item, the item, those that close after it, and a comma,
each padded with spaces. The text stays valid JSON, which is what PyPI's tensordict reads.
"""

from __future__ import annotations

import json

import numpy as np
from numpy.typing import NDArray

from tensordict._backends.codec import Values
from tensordict._backends.driver import Region
from tensordict._backends.redis.runs import Runs, byte_runs
from tensordict._core.layout import numel
from tensordict._core.types import Shape
from tensordict._io.values import is_plain

_MAX_PADDED_BYTES = 256 * 2**20


def items_of(values: Values) -> list[str] | None:
    """The JSON of each value, which is ASCII. None unless all are plain."""
    items = values.ravel().tolist()
    return list(map(json.dumps, items)) if is_plain(items) else None


def width_for(items: list[str], old: int) -> int:
    """Room for longer values to come, or 0 if a few long ones would waste too much."""
    longest = max(map(len, items))
    width = old if longest <= old <= 4 * longest + 16 else max(longest + longest // 2, 15)
    return width if width * len(items) <= max(_MAX_PADDED_BYTES, 8 * sum(map(len, items))) else 0


def size_of_column(shape: Shape, width: int) -> int:
    """The bytes of a whole column. Its outer bracket comes before the first cell."""
    return 1 + numel(shape) * _cell_size(shape, width)


def runs_of(shape: Shape, width: int, region: Region) -> Runs:
    """Where the cells of a region lie."""
    return byte_runs(shape, _cell_size(shape, width), region, 1)


def to_cells(items: list[str], shape: Shape, width: int, region: Region) -> bytes:
    """The cells of a region."""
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
