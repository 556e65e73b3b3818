"""Cutting a container into chunks for workers, and putting their results together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensordict._core.errors import DimensionError
from tensordict._core.index import BatchIndex, along
from tensordict._core.keys import key_tree
from tensordict._core.layout import as_dim
from tensordict._core.node import N, Node, as_child, unwrapped
from tensordict._core.types import Value
from tensordict._parallel.workers import Workers
from tensordict._tree import combine, split, structure, walk
from tensordict._tree.write import rows


class Chunks:
    """The pieces of a container along one dimension. A `size` of 0 stands for single rows."""

    def __init__(
        self, node: Node, dim: int, size: int | None, count: int | None, workers: int, lazy: bool
    ) -> None:
        if size is not None and count is not None:
            raise ValueError(f"Pass chunksize or num_chunks, but not both: got {size} and {count}.")
        if (size is not None and size < 0) or (count is not None and count < 1):
            found = f"num_chunks={count}" if size is None else f"chunksize={size}"
            raise ValueError(f"chunksize is at least 0 and num_chunks at least 1, but got {found}.")
        self.node, self.lazy = node, lazy
        self.dim = as_dim(dim, node._shape_)
        self.total = node._shape_[self.dim]
        self.size = max(1, -(-self.total // (count or workers))) if size is None else size
        self.order: Tensor | None = None

    def shuffle(self, generator: torch.Generator | None) -> None:
        """Deal the rows out at random."""
        if not self.lazy:
            raise RuntimeError(
                "shuffle=True copies each chunk, so it needs index_with_generator=True."
            )
        self.order = torch.randperm(self.total, generator=generator, device="cpu")

    def places(self, node: Node) -> Iterator[BatchIndex]:
        """Where each chunk lies in a container of the same length."""
        for start in self._starts():
            place = slice(start, start + self.size) if self.size else start
            if self.order is None:
                yield along(self.dim, place, node._shape_)
            else:
                picked = self.order[place]
                yield along(self.dim, picked if self.size else int(picked), node._shape_)

    def __iter__(self) -> Iterator[Node]:
        node = self.node
        if self.lazy:
            return (node._index_(place) for place in self.places(node))
        return iter(
            split.split(node, self.size, self.dim) if self.size else split.unbind(node, self.dim)
        )

    def __len__(self) -> int:
        return len(self._starts())

    def _starts(self) -> range:
        # An empty batch still makes one chunk, from which the result takes its keys.
        return range(0, max(self.total, 1), self.size) if self.size else range(self.total)


def joined(fn: Callable[[Value], Value], chunks: Chunks, workers: Workers) -> Value:
    """Stack the results for single rows, and concatenate those for longer chunks."""
    results = [result for result in workers.run(fn, chunks, len(chunks)) if result is not None]
    if not results:
        return None
    if isinstance(results[0], Tensor):
        return (torch.cat if chunks.size else torch.stack)(results, chunks.dim)
    if not isinstance(results[0], Node):
        raise TypeError(
            f"fn must return a container, a tensor or None, but returned a "
            f"{type(results[0]).__name__}. map_iter() yields results of any type."
        )
    return (
        combine.cat(results, chunks.dim)
        if chunks.size
        else combine.stack(results, chunks.dim, True)
    )


def into(out: N, fn: Callable[[Value], Value], chunks: Chunks, workers: Workers) -> N:
    """Write the results into `out`."""
    if not isinstance(out, Node):
        raise TypeError(f"out must be a container, but got a {type(out).__name__}.")
    backing, dim = out._backing_, as_dim(chunks.dim, out._shape_)
    shared = backing is not None and (backing.is_shared or backing.is_memmap)
    if shared and out._shape_[dim] == chunks.total:
        places = list(chunks.places(out))
        tasks = zip(chunks, map(out._index_, places), strict=True)
        results = workers.run(functools.partial(_write_result, fn), tasks, len(chunks))
        for place, values in zip(places, results, strict=True):
            if values is not None:
                rows.write(out, place, values, rows.Missing.SKIP)
        return out
    start = 0
    for result in workers.run(fn, chunks, len(chunks)):
        length = _length(result, chunks)
        if result is not None:
            if start + length > out._shape_[dim]:
                raise DimensionError(
                    f"The results have more than the {out._shape_[dim]} rows of out."
                )
            place = along(dim, slice(start, start + length) if chunks.size else start, out._shape_)
            rows.write(out, place, result, rows.Missing.SKIP)
        start += length
    return out


def _length(result: Value, chunks: Chunks) -> int:
    """How many rows of `out` a result stands for. None leaves its chunk's rows as they are."""
    if result is None or not chunks.size:
        return chunks.size or 1
    shape = result._shape_ if isinstance(result, Node) else getattr(result, "shape", ())
    return int(shape[chunks.dim]) if len(shape) > chunks.dim else chunks.size


def _write_result(fn: Callable[[Node], Value], task: tuple[Node, Node]) -> Node | None:
    """Write the tensors in the worker. Return the non-tensor values, which are not shared."""
    chunk, target = task
    result = fn(chunk)
    if result is None:
        return None
    rows.write(target, None, result, rows.Missing.SKIP)
    written = [
        path
        for path, _, entry in walk.entries(target)
        if not (walk.is_tensor(entry) or as_child(entry) is not None)
        and (not isinstance(result, Node) or walk.has(result, path))
    ]
    return structure.select(unwrapped(target), key_tree(written), strict=True) if written else None
