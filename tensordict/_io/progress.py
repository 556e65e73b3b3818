"""Long jobs: showing their progress, spreading them over threads, and not waiting for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from tensordict._core.extras import require
from tensordict._torch.streams import on_callers_stream

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound="_Sized")

Advance: TypeAlias = Callable[[int], object]
"""Takes the number of bytes just done. Where nobody watches, `int` serves."""


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class TensorDictFuture(Generic[R]):
    """A save that goes on in the background. The source must not change until it has ended."""

    def __init__(
        self,
        job: Callable[[], R] | Iterable[Future[Any]] = (),  # Any: they may return anything.
        resulting_td: R | None = None,
        *,
        futures: Iterable[Future[Any]] = (),
    ) -> None:
        """Start a job on a thread, or stand for futures. The result is `resulting_td` if given."""
        if callable(job):
            pool = ThreadPoolExecutor(1)
            job = [pool.submit(on_callers_stream(job))]
            pool.shutdown(wait=False)
        self.futures: list[Future[Any]] = [*job, *futures]
        self.resulting_td: R | None = resulting_td

    def result(self) -> R:
        """Wait for the save, and return its result or raise its error."""
        results: list[R] = [future.result() for future in self.futures]
        return results[-1] if self.resulting_td is None else self.resulting_td


def on_threads(job: Callable[[T], R], items: Sequence[T], num_threads: int) -> list[R]:
    """Map over items, in this thread unless several are asked for."""
    if num_threads <= 1 or len(items) <= 1:
        return [job(item) for item in items]
    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(on_callers_stream(job), items))


def for_each(
    job: Callable[[S, Advance], object], items: Sequence[S], num_threads: int, bar: bool
) -> None:
    """Run a job on items of some bytes each, which it reports as done to its second argument."""
    with progress_bar(sum(item.nbytes for item in items) if bar else 0, bar) as advance:
        on_threads(lambda item: job(item, advance), items, num_threads)


@contextlib.contextmanager
def progress_bar(total: int, enabled: bool, unit: str = "B") -> Iterator[Advance]:
    """Give a function to call with each number of units done."""
    if not enabled:
        yield lambda done: None
        return
    with require("tqdm.auto", "progress").tqdm(total=total, unit=unit, unit_scale=True) as bar:
        yield bar.update
