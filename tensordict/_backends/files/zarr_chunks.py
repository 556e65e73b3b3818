"""The chunks of Zarr arrays: choosing their sizes, and finding single rows in plain ones.

A plain chunk is uncompressed and holds whole rows. zarr reads and writes a chunk only as a whole,
which for one row of a 32 MiB chunk takes thousands of times as long as going to its bytes.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensordict._backends.driver import Region
from tensordict._backends.files.forms import NumpyArray, fitted_chunks
from tensordict._backends.files.tree import Handle
from tensordict._core.layout import numel
from tensordict._core.types import Shape
from tensordict._io.values import damaged

_TEXT_ROWS = 4096


def default_chunks(shape: Shape, dtype: np.dtype[Any], size: int) -> Shape:
    """Chunks of about `size` bytes, all alike so that the last one is not mostly padding."""
    if not shape or dtype.kind == "O":
        return fitted_chunks([max(_TEXT_ROWS // max(numel(shape[1:]), 1), 1)], shape)
    count = max(-(-numel(shape) * dtype.itemsize // size), 1)
    return fitted_chunks([-(-shape[0] // count)], shape)


def given_chunks(sizes: int | Collection[int], shape: Shape, sharded: bool) -> Shape:
    """The user's sizes of chunks or shards, for an array of any shape."""
    leading = [sizes] if isinstance(sizes, int) else list(sizes)[: len(shape)]
    whole = fitted_chunks(leading, shape)
    return (*leading, *whole[len(leading) :]) if sharded else whole  # A shard holds whole chunks.


def has_plain_chunks(array: Handle) -> bool:
    """Go by the JSON of the format, which stays as it is when zarr's classes change."""
    if not array.ndim or array.chunks[1:] != array.shape[1:] or array.dtype.kind not in "biufc":
        return False
    match array.metadata.to_dict().get("codecs"):
        case [{"name": "bytes", "configuration": {"endian": endian}}]:
            return bool(endian == "little")
        case [{"name": "bytes"}]:  # Single bytes have no order.
            return True
    return False


def by_chunk(array: Handle, region: Region) -> Iterator[tuple[str, slice | NumpyArray, slice]]:
    """For each plain chunk of a region: its key, the rows in it, and those of the block."""
    first, size = region[0] if region else slice(0, array.shape[0], 1), array.chunks[0]
    rows = range(first.start, first.stop, first.step) if isinstance(first, slice) else first
    start = 0
    while start < len(rows):
        number = int(rows[start]) // size
        offset = number * size
        stop = bisect.bisect_left(rows, offset + size, start)
        inside: slice | NumpyArray
        if isinstance(rows, range):
            inside = slice(rows[start] - offset, rows[stop - 1] - offset + 1, rows.step)
        else:
            inside = rows[start:stop] - offset
        key = array.metadata.encode_chunk_key((number, *[0] * (array.ndim - 1)))
        yield f"{array.path}/{key}".lstrip("/"), inside, slice(start, stop)
        start = stop


def plain_size(array: Handle) -> int:
    """The bytes of each plain chunk."""
    size: int = numel(array.chunks) * array.dtype.itemsize
    return size


def plain_rows(array: Handle, key: str, data: NDArray[np.uint8], place: str) -> NumpyArray:
    """View the bytes of a plain chunk as its rows."""
    if len(data) != plain_size(array):
        raise damaged(place, f"its chunk {key} has {len(data)} bytes, and not {plain_size(array)}")
    rows: NumpyArray = data.view(array.dtype.newbyteorder("<")).reshape(array.chunks)
    return rows
