"""The index adapter: any index, as regions that every driver can read and write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._backends.driver import Block, Region, region_shape
from tensordict._core.errors import DimensionError
from tensordict._core.index import EVERYTHING, BatchIndex, Item, check_bounds, consumes_dim
from tensordict._core.layout import numel
from tensordict._core.types import Shape

_MAX_POSITIONS = 2048  # HDF5 takes quadratic time over longer lists.


class Selection:
    """What an index selects from leaves whose shapes start with `batch`.

    The regions cover each selected element once, and no other. Joined along `axis` they make one
    block, from which `order` picks the elements of the result.
    """

    def __init__(self, index: BatchIndex, batch: Shape) -> None:
        self.ndim, self.shape = index.ndim, index.shape
        self.regions: list[Region] = []
        self.axis = 0
        self.order: NDArray[np.int64] | None = None
        if numel(index.shape) == 0:
            return
        items = [item for item in index.items() if consumes_dim(item)]
        box = [_span(item, size) for item, size in zip(items, batch, strict=False)]
        picked = [dim for dim, item in enumerate(items) if isinstance(item, Tensor)]
        if picked:
            self._pick(index, batch, box, {dim: items[dim].cpu().numpy() for dim in picked})
        else:
            self.regions = [tuple(box)]
            self.block = region_shape(self.regions[0], ())
            if numel(self.block) != numel(index.shape):
                raise _outgrown(index, batch)
            if not index.basic:  # A bool can move dimensions.
                self.order = _order(index, self.block, None)

    def _pick(
        self, index: BatchIndex, batch: Shape, box: list[slice], picks: dict[int, NDArray[np.int64]]
    ) -> None:
        sizes = [batch[dim] for dim in picks]
        for positions, size in zip(picks.values(), sizes, strict=True):
            if positions.min() < -size or positions.max() >= size:
                check_bounds(BatchIndex(index.on(torch.device("cpu")), 0, (), (), False), batch)
        flat = np.ravel_multi_index(tuple(picks.values()), sizes, mode="wrap")
        unique, inverse = np.unique(flat, return_inverse=True)
        *leading, self.axis = picks
        # One region for each run of elements that differ only in the last picked dimension.
        lines, last = np.divmod(unique, sizes[-1])
        cuts = {*range(0, len(unique), _MAX_POSITIONS), len(unique)}
        if leading:
            cuts.update((np.flatnonzero(np.diff(lines)) + 1).tolist())
        for start, stop in itertools.pairwise(sorted(cuts)):
            region: list[slice | NDArray[np.int64]] = [*box]
            at = np.unravel_index(lines[start], sizes[:-1]) if leading else ()
            for dim, position in zip(leading, map(int, at), strict=True):
                region[dim] = slice(position, position + 1, 1)
            low, high = int(last[start]), int(last[stop - 1]) + 1
            region[self.axis] = (
                slice(low, high, 1) if high - low == stop - start else last[start:stop]
            )
            self.regions.append(tuple(region))
        block = region_shape(self.regions[0], ())
        self.block = (*block[: self.axis], len(unique), *block[self.axis + 1 :])
        inverse = inverse.reshape(np.shape(flat))
        self.order = (
            inverse.ravel() if len(index.items()) == 1 else _order(index, self.block, inverse)
        )

    def result(self, blocks: list[Block]) -> Block:
        """Turn what was read from the regions into what the index gives."""
        block = blocks[0]
        if len(blocks) > 1:
            join = torch.cat if isinstance(block, Tensor) else np.concatenate
            block = join(blocks, self.axis)
        features = tuple(block.shape[self.ndim :])
        if self.order is not None:
            block = _take(block.reshape((numel(self.block), *features)), self.order)
        return block.reshape(self.shape + features)

    def pieces(self, value: Block) -> Iterator[tuple[Region, Block]]:
        """Cut a value of the result's shape into a block for each region."""
        if not self.regions:
            return
        features = tuple(value.shape[len(self.shape) :])
        if self.order is not None:
            sources = np.empty(numel(self.block), np.int64)
            sources[self.order] = np.arange(len(self.order))  # Of repeated rows, the last wins.
            value = _take(value.reshape((len(self.order), *features)), sources)
        block, start = value.reshape(self.block + features), 0
        if len(self.regions) == 1:
            yield self.regions[0], block
            return
        for region in self.regions:
            stop = start + region_shape(region, ())[self.axis]
            yield region, block[(*[EVERYTHING] * self.axis, slice(start, stop))]
            start = stop


def _outgrown(index: BatchIndex, batch: Shape) -> DimensionError:
    return DimensionError(
        f"These {list(index.shape)} rows were selected before another writer changed the batch "
        f"size to {list(batch[: index.ndim])}. Index it again."
    )


def _span(item: Item, size: int) -> slice:
    if isinstance(item, Tensor):
        return slice(0, 1, 1)
    if isinstance(item, slice):
        return slice(*item.indices(size))
    position = range(size)[item]
    return slice(position, position + 1, 1)


def _order(index: BatchIndex, block: Shape, inverse: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """Index the positions of the block as torch would index the leaf."""
    items = list(index.items())
    places = [place for place, item in enumerate(items) if isinstance(item, Tensor)]
    for place, item in enumerate(items):
        if isinstance(item, Tensor):
            items[place] = torch.zeros_like(item, device="cpu")
        elif consumes_dim(item):
            items[place] = EVERYTHING if isinstance(item, slice) else 0
    if inverse is not None:
        items[places[-1]] = torch.from_numpy(inverse)
    return torch.arange(numel(block), device="cpu").view(block)[tuple(items)].flatten().numpy()


def _take(rows: Block, positions: NDArray[np.int64]) -> Block:
    if not isinstance(rows, Tensor):
        return rows[positions]
    at = torch.from_numpy(positions)
    # index_select is faster, but lacks some dtypes on one dimension.
    return rows.index_select(0, at) if rows.ndim > 1 else rows[at]
