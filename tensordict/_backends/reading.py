"""Reading leaves through a driver: the rows that an index selects, or all of them in pieces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict._backends import driver as drivers
from tensordict._backends.catalog import Group, Leaf, follows_rows
from tensordict._backends.codec import as_values
from tensordict._backends.driver import Block, Driver, Request, check_room, region_shape
from tensordict._backends.selection import Selection
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape

LeavesToRead: TypeAlias = Mapping[KeyPath, tuple[Leaf, Shape]]
"""The leaves to read, each with the batch size of its group."""

_Finish: TypeAlias = Callable[[list[Block]], Block]


def leaves_of(groups: Mapping[KeyPath, Group]) -> LeavesToRead:
    """All leaves below some groups."""
    return {
        (*path, key): (leaf, group.shape)
        for prefix, top in groups.items()
        for path, group in top.walk(prefix)
        if isinstance(group, Group)
        for key, leaf in group.entries.items()
        if isinstance(leaf, Leaf)
    }


def read(driver: Driver, leaves: LeavesToRead, index: BatchIndex | None) -> dict[KeyPath, Block]:
    """Read in one call of the driver. Values of a whole batch come as an array of shape `()`."""
    requests: list[Request] = []
    finishers: dict[KeyPath, tuple[int, int, _Finish]] = {}
    selections: dict[Shape, Selection] = {}
    for path, (leaf, batch) in leaves.items():
        start = len(requests)
        by_row = follows_rows(leaf, batch)
        selection = None
        if index is not None and by_row:
            leading = leaf.shape[: index.ndim]
            selection = selections.get(leading) or Selection(index, leading)
            selections[leading] = selection
        finish = _request(driver, requests, path, leaf, selection)
        finishers[path] = start, len(requests), finish if by_row or leaf.dtype else _one_value
    blocks = driver.read_many(requests)
    return {path: finish(blocks[a:b]) for path, (a, b, finish) in finishers.items()}


def read_converted(
    driver: Driver, leaves: LeavesToRead, convert: Callable[[KeyPath, Tensor], Tensor]
) -> dict[KeyPath, Block]:
    """Read all rows and cast or move each tensor, with about one block unconverted at a time."""
    if sum(leaf.nbytes for leaf, _ in leaves.values()) <= drivers.BLOCK_BYTES:
        return _converted(read(driver, leaves, None), convert)
    runs: dict[int | KeyPath, dict[KeyPath, Leaf]] = {}
    blocks: dict[KeyPath, Block] = {}
    for path, (leaf, batch) in leaves.items():
        if follows_rows(leaf, batch) and leaf.partial and leaf.shape and leaf.nbytes:
            # Where a read is one atomic step, the leaves of a row come together and it stays whole.
            runs.setdefault(leaf.shape[0] if driver.holds_back and batch else path, {})[path] = leaf
        else:
            blocks.update(_converted(read(driver, {path: (leaf, batch)}, None), convert))
    for together in runs.values():
        blocks.update(_read_in_blocks(driver, together, convert))
    return blocks


def _read_in_blocks(
    driver: Driver, leaves: dict[KeyPath, Leaf], convert: Callable[[KeyPath, Tensor], Tensor]
) -> dict[KeyPath, Block]:
    count = next(iter(leaves.values())).shape[0]
    step = max(drivers.BLOCK_BYTES * count // sum(leaf.nbytes for leaf in leaves.values()), 1)
    results: dict[KeyPath, Block] = {}
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count), 1)
        requests: list[Request] = [(path, leaf, (rows,)) for path, leaf in leaves.items()]
        for path, leaf, region in requests:
            check_room(region_shape(region, leaf.shape), leaf.dtype, driver, path)
        found = dict(zip(leaves, driver.read_many(requests), strict=True))
        for path, block in _converted(found, convert).items():
            if not start:
                results[path] = _allocated(driver, path, leaves[path].shape, block)
            results[path][rows] = block
    return results


def _allocated(driver: Driver, path: KeyPath, shape: Shape, like: Block) -> Block:
    if not isinstance(like, Tensor):
        return np.empty(shape, object)
    if like.is_cpu:
        check_room(shape, like.dtype, driver, path)
    channels_last = not like.is_contiguous() and like.ndim in (4, 5)  # `to` was asked for it.
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    order = formats[like.ndim] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def _converted(
    blocks: dict[KeyPath, Block], convert: Callable[[KeyPath, Tensor], Tensor]
) -> dict[KeyPath, Block]:
    return {
        path: convert(path, block) if isinstance(block, Tensor) else block
        for path, block in blocks.items()
    }


def _request(
    driver: Driver, requests: list[Request], path: KeyPath, leaf: Leaf, selection: Selection | None
) -> _Finish:
    """Add the reads of one leaf, and return what makes the result of their blocks."""
    shape = leaf.shape if selection is None else selection.shape + leaf.shape[selection.ndim :]
    if numel(shape) == 0:
        return lambda _: _nothing(shape, leaf.dtype)
    regions = selection.regions if selection is not None and leaf.partial else [()]
    for region in regions:
        check_room(region_shape(region, leaf.shape), leaf.dtype, driver, path)
        requests.append((path, leaf, region))
    if selection is None:
        return lambda blocks: blocks[0]
    if leaf.partial:
        return selection.result
    return lambda blocks: selection.result([blocks[0][at] for at in selection.regions])


def _nothing(shape: Shape, dtype: torch.dtype | None) -> Block:
    return (
        np.empty(shape, object) if dtype is None else torch.empty(shape, dtype=dtype, device="cpu")
    )


def _one_value(blocks: list[Block]) -> Block:
    return as_values([blocks[0].tolist() if blocks else []], ())
