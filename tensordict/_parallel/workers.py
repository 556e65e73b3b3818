"""A pool of seeded worker processes that stays a few tasks ahead of its reader."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.types import Value
from tensordict._transforms.carrying import portable

if TYPE_CHECKING:
    from multiprocessing.pool import AsyncResult, Pool
    from multiprocessing.process import BaseProcess
    from multiprocessing.sharedctypes import Synchronized

_TASKS_PER_WORKER = 2  # One that runs, and one that waits for it.
_HEALTH_CHECK_SECONDS = 0.2
_PROTOCOL = pickle.HIGHEST_PROTOCOL


class Workers:
    """The options of a pool. The processes start when the first result is asked for."""

    def __init__(
        self,
        count: int | None,
        pool: Pool | None,
        generator: torch.Generator | None,
        max_tasks: int | None,
        threads: int,
        start_method: str | None,
        progress: bool,
    ) -> None:
        for name, number in (("num_workers", count), ("worker_threads", threads)):
            if number is not None and number < 1:
                raise ValueError(f"{name} must be at least 1, but got {number}.")
        self.count: int = getattr(pool, "_processes", None) or count or os.cpu_count() or 1
        self.pool, self.generator, self.max_tasks = pool, generator, max_tasks
        self.threads, self.start_method, self.progress = threads, start_method, progress

    def run(
        self, fn: Callable[[Any], Value], tasks: Iterable[object], total: int
    ) -> Iterator[Value]:
        """Yield `fn(task)` for each of the `total` tasks, in order."""
        results = self._results(fn, tasks, total)
        if self.progress:
            try:
                results = iter(require("tqdm", "progress").tqdm(results, total=total))
            except ImportError as error:  # The work matters more than its bar.
                deprecations.warn(UserWarning, f"No progress bar is shown. {error}")
        return results

    def _results(
        self, fn: Callable[[Any], Value], tasks: Iterable[object], total: int
    ) -> Iterator[Value]:
        with self._open(total) as pool:
            processes = set(_processes(pool))
            pending: deque[AsyncResult[bytes]] = deque()
            for task in tasks:
                pending.append(pool.apply_async(_call, (fn, task)))
                if len(pending) >= _TASKS_PER_WORKER * self.count:
                    yield _awaited(pending.popleft(), pool, processes)
            while pending:
                yield _awaited(pending.popleft(), pool, processes)

    def _open(self, total: int) -> contextlib.AbstractContextManager[Pool]:
        if self.pool is not None:
            return contextlib.nullcontext(self.pool)
        context = torch.multiprocessing.get_context(self.start_method)
        seed = int(
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        )
        arguments = (seed, context.Value("q", 0), self.threads)
        return context.Pool(max(1, min(self.count, total)), _start, arguments, self.max_tasks)


def _awaited(result: AsyncResult[bytes], pool: Pool, processes: set[BaseProcess]) -> Value:
    """Wait for a result. A pool replaces a dead worker in silence, and its task never ends."""
    while True:
        processes.update(_processes(pool))
        result.wait(_HEALTH_CHECK_SECONDS)
        if result.ready():
            processes -= {process for process in processes if process.exitcode == 0}
            return pickle.loads(result.get())
        for process in processes:
            if process.exitcode:
                raise RuntimeError(
                    f"A worker process ended with exit code {process.exitcode}. It may have run "
                    "out of memory, or been unable to import fn."
                )


def _processes(pool: Pool) -> list[BaseProcess]:
    return list(getattr(pool, "_pool", ()))


def _start(base_seed: int, started: Synchronized[int], threads: int) -> None:
    with started.get_lock():
        seed = base_seed + started.value
        started.value += 1
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))


def _call(fn: Callable[[Any], Value], task: object) -> bytes:
    """Return the result by value.

    torch would pass each tensor as a file descriptor. A long job runs out of those, and they are
    lost if the worker retires before its result is read.
    """
    stream = io.BytesIO()
    _CompactPickler(stream, _PROTOCOL).dump(fn(task))
    return stream.getvalue()


class _CompactPickler(pickle.Pickler):
    """Pickles any tensor as a container does its own: a view without the rest of its storage."""

    def reducer_override(self, obj: object) -> Value:
        stand_in = portable(obj, _PROTOCOL)
        return NotImplemented if stand_in is obj else stand_in.__reduce_ex__(_PROTOCOL)
