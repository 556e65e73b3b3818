"""Running a user's code so that it ends in time, prints nothing and leaves no state behind."""

from __future__ import annotations

import contextlib
import io
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from types import FrameType
from unittest import mock

import numpy as np
import torch

_FRAGILE = ("torch", "contextlib", "tensordict._dry_run")


class TimeLimit(BaseException):
    """The time is up. It is no `Exception`, so that user code does not catch it."""


class Clock:
    """A time limit, which starts now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    @property
    def left(self) -> float:
        """The seconds that remain."""
        return self.seconds - (time.monotonic() - self._start)

    def check(self) -> None:
        """Raise if the time is up. Where there are no signals, this is the only way to stop."""
        if self.left <= 0:
            raise TimeLimit

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Interrupt the block with `TimeLimit` when the time is up."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(number: int, frame: FrameType | None) -> None:
            # Where modes are entered and left, an exception would leave one active for good.
            if frame is None or not frame.f_globals.get("__name__", "").startswith(_FRAGILE):
                raise TimeLimit

        handler = signal.signal(signal.SIGALRM, interrupt)
        # It repeats, in case the first comes at a bad moment or a bare `except:` swallows it.
        timer = signal.setitimer(signal.ITIMER_REAL, max(self.left, 0.001), 0.05)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Drop what a block prints and warns, and put the global generators back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")))
        stack.enter_context(contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO(), "utf-8")))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """As `restoring`, with the generators seeded and nothing compiled, so that runs repeat."""
    with restoring(), _uncompiled(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        for gpu in (torch.cuda, torch.accelerator):  # All tensors stay on the CPU.
            stack.enter_context(mock.patch.object(gpu, "synchronize", lambda device=None: None))
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiling takes far longer than a dry run, and hides the calls from its rules."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled yet, so do not load it.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if "TORCHDYNAMO_DISABLE" not in os.environ:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            stack.callback(os.environ.pop, "TORCHDYNAMO_DISABLE", None)
        yield
