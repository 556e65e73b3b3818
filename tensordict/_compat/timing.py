"""`timeit`: a stopwatch by name."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import ClassVar, Self


class timeit(contextlib.ContextDecorator):
    """Add the time of a block, or of each call of a function, to the total for a name."""

    _calls: ClassVar[dict[str, int]] = {}
    _seconds: ClassVar[dict[str, float]] = {}

    def __init__(self, name: str) -> None:
        self.name: str = name
        self._starts: list[float] = []  # A timed function may call itself.

    def __enter__(self) -> Self:
        self._starts.append(time.perf_counter())
        return self

    def __exit__(self, *exception: object) -> None:
        elapsed = time.perf_counter() - self._starts.pop()
        timeit._calls[self.name] = timeit._calls.get(self.name, 0) + 1
        timeit._seconds[self.name] = timeit._seconds.get(self.name, 0.0) + elapsed

    @staticmethod
    def print(prefix: str | None = None) -> None:
        """Log the mean and the total of each name, at the level INFO."""
        for name, seconds in sorted(timeit._seconds.items()):
            label, mean = f"{prefix} {name}" if prefix else name, seconds / timeit._calls[name]
            logging.getLogger("tensordict").info(
                "%s took %.4f msec on average, and %.4f sec in all", label, mean * 1000, seconds
            )

    @staticmethod
    def erase() -> None:
        """Forget all times."""
        timeit._calls.clear()
        timeit._seconds.clear()
