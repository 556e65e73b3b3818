"""Long jobs: showing their progress, spreading them over threads, and not waiting for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeAlias, TypeVar

from tensordict._core.extras import require

T = TypeVar("T")
R = TypeVar("R")

Advance: TypeAlias = Callable[[int], object]


class TensorDictFuture(Generic[R]):
    """A save that goes on in the background. The source must not change until it has ended."""

    def __init__(self, job: Callable[[], R]) -> None:
        pool = ThreadPoolExecutor(1)
        self._future = pool.submit(job)
        pool.shutdown(wait=False)

    def result(self) -> R:
        """Wait for the save, and return its result or raise its error."""
        return self._future.result()


def now_or_later(
    job: Callable[[], R], return_early: bool, num_threads: int
) -> R | TensorDictFuture[R]:
    """Run a job, in the background if there are threads and the caller does not want to wait."""
    return TensorDictFuture(job) if return_early and num_threads > 1 else job()


def on_threads(job: Callable[[T], R], items: Sequence[T], num_threads: int) -> list[R]:
    """Map over items, in this thread unless several are asked for."""
    if num_threads <= 1 or len(items) <= 1:
        return [job(item) for item in items]
    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(job, items))


@contextlib.contextmanager
def progress_bar(total_bytes: int, enabled: bool) -> Iterator[Advance]:
    """Give a function to call with each number of bytes done."""
    if not enabled:
        yield lambda done: None
        return
    with require("tqdm.auto", "progress").tqdm(total=total_bytes, unit="B", unit_scale=True) as bar:
        yield bar.update
