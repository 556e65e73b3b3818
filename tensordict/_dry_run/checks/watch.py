"""Watching every torch call of a run.

A `TorchFunctionMode` sees the calls as the user wrote them. A dispatch mode would also see the
inner steps of `matmul`, `backward` and `vmap`, where the rules raise false alarms, and it imports
Dynamo, which takes seconds.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from tensordict._core.node import kind_of
from tensordict._dry_run.checks import operations, wiring
from tensordict._dry_run.checks.operations import Operation
from tensordict._dry_run.checks.problems import Problem, SourceLine
from tensordict._dry_run.checks.silent import Rules
from tensordict._dry_run.sandbox import Clock
from tensordict._torch.tensors import base_of

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})
# What these do with the user's tensors is the user's doing. Other libraries mean what they do.
_TRANSPARENT = ("torch", "tensordict", "einops", "contextlib", "functools")
_CALL_COST = 2000  # Any call takes about as long as computing this many elements.
_FACTORIES = ("empty", "zeros", "ones", "rand", "randn")


class TooLarge(BaseException):
    """Scaled sizes made a tensor that a dry run cannot afford. User code does not catch it."""


class Watch(TorchFunctionMode):
    """Applies the rules to each call, and keeps what is needed to explain an exception.

    Args:
        rules: The rules.
        home: The file of the marked code, which is the user's even if it is installed.
        clock: The time limit.
        budget: The work beyond which to give up, with `TooLarge`.

    Attributes:
        work: Roughly how many elements were computed.
        problems: What the rules found.
        sites: The places in the user's code that were reached, as a measure of progress.
    """

    def __init__(self, rules: Rules, home: str, clock: Clock, budget: float) -> None:
        super().__init__()
        self.rules, self.home, self.clock, self.budget = rules, home, clock, budget
        self.work = 0
        self.problems: dict[object, Problem] = {}
        self.sites: set[tuple[object, int]] = set()
        self._failure: tuple[BaseException, Operation] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Watch torch's functions and the calls of modules."""
        with register_module_forward_pre_hook(self._before_module), self:
            yield

    def __torch_function__(
        self,
        func: Callable[..., Any],  # Any, here and below: it stands for every function of torch.
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__":  # An attribute, such as `shape`.
            return func(*args, **kwargs)
        self.clock.check()
        call = operations.operation(func, args, kwargs)
        if call.name in ("cuda", "pin_memory") and call.tensors:
            return call.tensors[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if call.name == "backward" and not any(tensor.requires_grad for tensor in call.tensors):
            return None  # The loss came from arguments, which a real caller's model would compute.
        if call.name == "to" or "device" in kwargs:
            args, kwargs = [*map(_on_cpu, args)], {k: _on_cpu(v) for k, v in kwargs.items()}
        if self.work + _elements(call) > self.budget:
            raise TooLarge
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._failure = error, call
            raise
        self._after(call, operations.tensors_in([result]))
        return result

    def _after(self, call: Operation, results: list[Tensor]) -> None:
        made = [t.numel() for t in results if kind_of(t).is_regular and base_of(t) is None]
        self.work += _CALL_COST + max(sum(made), _elements(call))
        problem = self.rules.judge(call, results)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not self.is_own(frame.f_code.co_filename):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _TRANSPARENT:
                problem = None
            frame = frame.f_back
        if frame is not None:
            self.sites.add((frame.f_code, frame.f_lasti))
            if problem is not None:
                self._record(problem, frame)

    def _before_module(self, module: nn.Module, arguments: Sequence[object]) -> None:
        if (problem := wiring.unwritten_key(module, arguments)) is not None:
            self._record(problem, sys._getframe(1))

    def _record(self, problem: Problem, frame: FrameType) -> None:
        stack = self._own_lines(traceback.walk_stack(frame))
        key = problem.code, stack, frame.f_lasti, problem.suspect is None
        self.problems.setdefault(key, problem._replace(stack=stack))

    def culprit(self, error: BaseException) -> Operation | None:
        """The call that raised an exception, if it was one of torch's."""
        return self._failure[1] if self._failure and self._failure[0] is error else None

    def lines_of(self, error: BaseException) -> tuple[SourceLine, ...]:
        """The user's lines that an exception passed through, the deepest first."""
        return self._own_lines(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _own_lines(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[SourceLine, ...]:
        places = []
        for frame, line in frames:
            if frame.f_globals.get("__name__") == "tensordict._dry_run.trials":
                break  # Whoever started the run is no part of it.
            if self.is_own(frame.f_code.co_filename):
                places.append(SourceLine(frame.f_code.co_filename, line))
        return tuple(places)

    def is_own(self, path: str) -> bool:
        """Say whether a file is the user's code, and no library's."""
        return is_own(path, self.home)


@functools.lru_cache(maxsize=4096)
def is_own(path: str, home: str) -> bool:
    """Say whether a file is the user's code, given the file `home` that certainly is."""
    if path == home:
        return True
    if path.startswith(("<", _PACKAGE)):
        return False
    library = _library(path)
    return library == _library(home) if library else not path.startswith(_INSTALLED)


def _library(path: str) -> str | None:
    """The installed package that a file belongs to, if any."""
    parts = Path(path).parts
    found = [
        at
        for at, part in enumerate(parts[:-1])
        if part.endswith(("site-packages", "dist-packages"))
    ]
    return parts[found[-1] + 1] if found else None


def _on_cpu(value: object) -> object:
    """Code that asks for a GPU gets the CPU."""
    is_gpu = isinstance(value, (str, torch.device)) and str(value).startswith(
        ("cuda", "mps", "xpu")
    )
    return torch.device("cpu") if is_gpu else value


def _elements(call: Operation) -> int:
    """The size of a call's result, where it is known beforehand and may dwarf the inputs."""
    if call.name in operations.BROADCASTING:
        return math.prod(operations.broadcast(call.shapes))
    if call.name in _FACTORIES and call.arguments:
        first = call.arguments[0]
        sizes = first if isinstance(first, (tuple, list)) else call.arguments
        return math.prod(size for size in sizes if isinstance(size, int))
    if call.name in ("matmul", "bmm") and min(map(len, call.shapes), default=0) > 1:
        return math.prod(call.shapes[0][:-1]) * call.shapes[-1][-1]
    if "attention" in call.name or call.name in ("cdist", "outer"):
        # Each of the rows meets each along the longest dimension.
        rows = call.shapes[0][:-1] or call.shapes[0] if call.shapes else ()
        return math.prod(rows) * max(rows, default=0)
    return 0
