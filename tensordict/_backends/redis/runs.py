"""Where the bytes of a region lie, and the strings on the server that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from tensordict._backends.driver import Region
from tensordict._core.layout import numel
from tensordict._core.types import Shape

Runs: TypeAlias = list[int]
"""Ranges of bytes, as start, stop, start, stop and so on."""


class StoredBytes(NamedTuple):
    """Bytes under the key `d:<name>`. With a `segment` size, they go on in `d:<name>:1`..."""

    name: str
    size: int
    segment: int = 0

    def parts(self) -> list[tuple[str, int]]:
        """The suffix and the size of each string."""
        return [self.part(n) for n in range(-(-self.size // self.segment) if self.segment else 1)]

    def part(self, number: int) -> tuple[str, int]:
        """The suffix and the size of one string."""
        size = min(self.segment, self.size - number * self.segment) if self.segment else self.size
        return f"d:{self.name}:{number}" if number else f"d:{self.name}", size

    def split(self, runs: Runs) -> Iterator[tuple[tuple[str, int], Runs]]:
        """Yield each string that increasing runs touch, with the runs within it."""
        if not self.segment:
            yield self.part(0), runs
            return
        found: dict[int, Runs] = {}
        for start, stop in pairs(runs):
            for number in range(start // self.segment, -(-stop // self.segment)):
                base = number * self.segment
                found.setdefault(number, []).extend(
                    (max(start - base, 0), min(stop - base, self.segment))
                )
        yield from ((self.part(number), inner) for number, inner in found.items())


def pairs(runs: Runs) -> Iterator[tuple[int, int]]:
    """The start and the stop of each run."""
    return zip(runs[::2], runs[1::2], strict=True)


def size_of(runs: Runs) -> int:
    """How many bytes the runs cover."""
    return sum(runs[1::2]) - sum(runs[::2])


def extend(runs: Runs, more: Runs) -> None:
    """Add runs, as one with the last if they start where that ends."""
    runs[-1:] = more[1:] if runs[-1:] == more[:1] else [*runs[-1:], *more]


def batches(runs: Runs, most: int) -> Iterator[tuple[Runs, int]]:
    """Cut runs into lists that cover at most `most` bytes, and yield each with its size."""
    if (size := size_of(runs)) <= most:
        yield from [(runs, size)] if size else ()
        return
    batch: Runs = []
    total = 0
    for start, stop in pairs(runs):
        while start < stop:
            length = min(stop - start, most - total)
            batch += (start, start + length)
            start, total = start + length, total + length
            if total == most:
                yield batch, total
                batch, total = [], 0
    if batch:
        yield batch, total


def byte_runs(shape: Shape, itemsize: int, region: Region, base: int = 0) -> Runs:
    """Where a region lies in an array in C order that starts at byte `base`."""
    ndim = len(region)
    while (
        ndim
        and isinstance(region[ndim - 1], slice)
        and region[ndim - 1] == slice(0, shape[ndim - 1], 1)
    ):
        ndim -= 1
    length = itemsize * numel(shape[ndim:])
    stride, starts = length, np.array([base])
    for dim in reversed(range(ndim)):
        item = region[dim]
        if isinstance(item, slice) and item.step == 1 and dim == ndim - 1:
            starts, length = starts + item.start * stride, (item.stop - item.start) * stride
        else:
            positions = (
                np.arange(item.start, item.stop, item.step) if isinstance(item, slice) else item
            )
            starts = (positions[:, None] * stride + starts).ravel()
        stride *= shape[dim]
    if len(starts) == 1:
        return [int(starts[0]), int(starts[0]) + length]
    gaps = starts[1:] != starts[:-1] + length
    firsts, lasts = starts[np.append(True, gaps)], starts[np.append(gaps, True)]
    runs: Runs = np.stack([firsts, lasts + length], 1).ravel().tolist()
    return runs
