"""Mapping a function over chunks of a container, in worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar, overload

import torch

from tensordict._algo import mapping
from tensordict._algo.workers import Workers
from tensordict._core.node import Node
from tensordict._core.types import Value

if TYPE_CHECKING:
    from multiprocessing.pool import Pool

    from tensordict._ops.collection import TensorCollection

R = TypeVar("R")
Out = TypeVar("Out", bound="TensorCollection")


class ParallelOps(Node):
    """Mapping a function over chunks of a container, in worker processes."""

    @overload
    def map(
        self,
        fn: Callable[[Self], R],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        out: None = None,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = False,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> R: ...
    @overload
    def map(
        self,
        fn: Callable[[Self], object],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        out: Out,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = False,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> Out: ...
    def map(
        self,
        fn: Callable[[Self], Value],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        out: TensorCollection | None = None,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = False,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> Value:
        """Call a function on chunks in worker processes, and join its results along `dim`.

        Args:
            fn: Takes a chunk, and returns a container, a tensor or None. It must be picklable.
                None is left out of the result, which is None if nothing else is returned.
            dim: The batch dimension to cut.
            num_workers: The number of processes. By default there is one for each CPU.
            out: A container to write the results into, as `update_` does. If it is shared or
                memory-mapped, the workers do the writing.
            chunksize: The length of a chunk. With 0, `fn` gets single rows and they are stacked.
            num_chunks: The number of chunks, at most. By default there is one for each worker.
            pool: A pool to use and leave open, in place of the options that make one.
            generator: Draws the seed of the first worker, in place of torch's global generator.
            max_tasks_per_child: Replace a worker after this many chunks.
            worker_threads: The number of torch threads in each worker.
            index_with_generator: Cut each chunk when it is due, and not all at the start.
            pbar: Show a progress bar. It needs the `progress` extra.
            mp_start_method: `"fork"`, `"spawn"` or `"forkserver"`.
        """
        workers = Workers(
            num_workers, pool, generator, max_tasks_per_child, worker_threads, mp_start_method, pbar
        )
        chunks = mapping.Chunks(
            self, dim, chunksize, num_chunks, workers.count, index_with_generator
        )
        return (
            mapping.joined(fn, chunks, workers)
            if out is None
            else mapping.into(out, fn, chunks, workers)
        )

    def map_iter(
        self,
        fn: Callable[[Self], R],
        dim: int = 0,
        num_workers: int | None = None,
        *,
        shuffle: bool = False,
        chunksize: int | None = None,
        num_chunks: int | None = None,
        pool: Pool | None = None,
        generator: torch.Generator | None = None,
        max_tasks_per_child: int | None = None,
        worker_threads: int = 1,
        index_with_generator: bool = True,
        pbar: bool = False,
        mp_start_method: str | None = None,
    ) -> Iterator[R]:
        """Yield the result for each chunk, computing only a few ahead. The options are `map`'s.

        With `shuffle`, the rows are dealt to the chunks at random, by `generator`.
        """
        workers = Workers(
            num_workers, pool, generator, max_tasks_per_child, worker_threads, mp_start_method, pbar
        )
        chunks = mapping.Chunks(
            self, dim, chunksize, num_chunks, workers.count, index_with_generator
        )
        if shuffle:
            chunks.shuffle(generator)
        return workers.run(fn, chunks, len(chunks))
