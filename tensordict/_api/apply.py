"""Calling a function on every leaf, or on chunks of rows in worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar, overload

import torch

from tensordict._core import locking
from tensordict._core.layout import as_device, as_names, as_shape
from tensordict._core.node import N, Node
from tensordict._core.types import (
    NO_DEFAULT,
    DeviceLike,
    IsLeaf,
    NamesLike,
    NoDefault,
    ShapeLike,
    Value,
)
from tensordict._parallel import chunks as chunking
from tensordict._parallel.workers import Workers
from tensordict._tree.apply import Application
from tensordict._tree.write import assign, rows

if TYPE_CHECKING:
    from multiprocessing.pool import Pool

    from tensordict._api.collection import TensorCollection


R = TypeVar("R")
Out = TypeVar("Out", bound="TensorCollection")


class ApplyOps(Node):
    """Calling a function on every leaf, or on chunks of rows in worker processes."""

    def apply(
        self,
        fn: Callable[..., Value],
        *others: TensorCollection,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        names: NamesLike | NoDefault = NO_DEFAULT,
        inplace: bool = False,
        default: Value = NO_DEFAULT,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        is_leaf: IsLeaf | None = None,
        out: Self | None = None,
        named: bool = False,
        nested_keys: bool = False,
        num_threads: int = 0,
        lock: bool = False,
    ) -> Self:
        """Return a container of `fn(leaf, *other_leaves)` for each tensor.

        Non-tensor entries are kept as they are. A result of None leaves its key out, and a
        container that is emptied in this way is left out too: at the root, None is returned.

        Args:
            fn: Takes a leaf, and the leaf of each other container under the same key.
            *others: Containers with the same keys.
            batch_size: The batch size of the result, if `fn` changes it.
            device: The device of the result, if `fn` changes it.
            names: The dimension names of the result.
            inplace: Copy the results into the existing tensors, and return this container.
            default: What `fn` gets for a key that another container lacks.
            filter_empty: True leaves out every empty container, and False keeps them all.
            propagate_lock: Lock the result if this container is locked.
            call_on_nested: Pass the entries of this level to `fn` whole, containers included.
            is_leaf: Says, from the class of an entry, whether `fn` gets it whole.
            out: A container to store the results in.
            named: Pass the key to `fn` first, as `named_apply` does.
            nested_keys: Pass the whole key, and not only its last part.
            num_threads: Call `fn` on so many threads. By default the calling one does.
            lock: Lock the result.
        """
        application = Application(fn)
        if named:
            application.pass_key, application.nested_keys = True, nested_keys
        if default is not NO_DEFAULT or filter_empty is not None or call_on_nested or is_leaf:
            _choose(application, default, filter_empty, call_on_nested, is_leaf)
        lock = lock or (propagate_lock and self._locked_)
        return _run(
            self, application, others, batch_size, device, names, inplace, lock, out, num_threads
        )

    def named_apply(
        self,
        fn: Callable[..., Value],
        *others: TensorCollection,
        nested_keys: bool = False,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        names: NamesLike | NoDefault = NO_DEFAULT,
        inplace: bool = False,
        default: Value = NO_DEFAULT,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        is_leaf: IsLeaf | None = None,
        out: Self | None = None,
        num_threads: int = 0,
        lock: bool = False,
    ) -> Self:
        """Like `apply`, with the key first: its last part, or with `nested_keys` all of it."""
        application = Application(fn)
        application.pass_key, application.nested_keys = True, nested_keys
        _choose(application, default, filter_empty, call_on_nested, is_leaf)
        lock = lock or (propagate_lock and self._locked_)
        return _run(
            self, application, others, batch_size, device, names, inplace, lock, out, num_threads
        )

    def apply_(self, fn: Callable[..., Value], *others: TensorCollection, **kwargs: Value) -> Self:
        """`apply` with `inplace=True`."""
        ApplyOps.apply(self, fn, *others, inplace=True, **kwargs)
        return self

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
        chunks = chunking.Chunks(
            self, dim, chunksize, num_chunks, workers.count, index_with_generator
        )
        return (
            chunking.joined(fn, chunks, workers)
            if out is None
            else chunking.into(out, fn, chunks, workers)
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
        chunks = chunking.Chunks(
            self, dim, chunksize, num_chunks, workers.count, index_with_generator
        )
        if shuffle:
            chunks.shuffle(generator)
        return workers.run(fn, chunks, len(chunks))


def _choose(
    application: Application,
    default: Value,
    filter_empty: bool | None,
    call_on_nested: bool,
    is_leaf: IsLeaf | None,
) -> None:
    application.default, application.filter_empty = default, filter_empty
    application.call_on_nested, application.is_leaf = call_on_nested, is_leaf


def _run(
    node: N,
    application: Application,
    others: tuple[Node, ...],
    batch_size: ShapeLike | None,
    device: DeviceLike | NoDefault | None,
    names: NamesLike | NoDefault,
    inplace: bool,
    lock: bool,
    out: N | None,
    num_threads: int,
) -> N:
    if batch_size is not None:
        application.shape = as_shape(batch_size)
    if device is not NO_DEFAULT:
        application.device = as_device(device)
    if names is not NO_DEFAULT:
        shape = node._shape_ if application.shape is None else application.shape
        application.names = as_names(names, len(shape))
    if inplace:
        application.keeps_class = application.keep_values = False
        application.only_changes = True
    if num_threads:
        result = application.run_on_threads(node, others, num_threads)
    else:
        result = application.run(node, others)
    if inplace:
        if result is not None:
            rows.write(node, None, result, rows.Missing.CREATE)
        return node
    if out is not None and result is not None:
        assign.Update().run(out, result)
        result = out
    if lock and result is not None:
        locking.lock(result)
    # None is returned only if `fn` returns it, and would burden every other caller's types.
    return result  # type: ignore[return-value]
