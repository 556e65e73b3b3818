"""The settings that change how modules run, for the whole process or for one thread."""

from __future__ import annotations

import copy
import enum
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeVar

from tensordict._core.keys import NestedKey, as_path, unravel_key_list
from tensordict._core.node import Node
from tensordict._core.options import Setting
from tensordict._pickle import pickled_as
from tensordict._tree import walk

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R")


class InteractionType(enum.StrEnum):
    """How a probabilistic module gets a value from its distribution.

    `RANDOM` draws one. `MODE`, `MEDIAN` and `MEAN` read that statistic. `DETERMINISTIC` reads
    `deterministic_sample`, or else the mode of a finite distribution and the mean of any other.
    """

    MODE = "mode"
    MEDIAN = "median"
    MEAN = "mean"
    RANDOM = "random"
    DETERMINISTIC = "deterministic"

    @classmethod
    def from_str(cls, type_str: str) -> InteractionType:
        """Look a member up by name, ignoring case."""
        return cls(type_str)

    @classmethod
    def _missing_(cls, value: object) -> InteractionType:
        member = cls.__members__.get(str(value).upper())
        if member is None:
            known = [str(member) for member in cls]
            raise ValueError(
                f"Expected one of {known}, but {value!r} is not a valid {cls.__name__}."
            )
        return member


class ThreadSetting(Generic[T]):
    """A process-wide value that a thread may override for itself."""

    def __init__(self, name: str, value: T) -> None:
        self.name: str = name
        pickled_as(name)(self)
        self.shared: T = value
        self.local: threading.local = threading.local()
        # Until a thread overrides it, a read is one attribute, which torch.compile can guard.
        self.ever_overridden: bool = False

    def __reduce__(self) -> str:
        return self.name  # A switch that is sent to another process controls the setting there.

    def overrides(self) -> list[T]:
        """The values of this thread's own blocks, innermost last."""
        self.ever_overridden = True
        if not hasattr(self.local, "values"):
            self.local.values = []
        values: list[T] = self.local.values
        return values

    def is_overridden(self) -> bool:
        """Say whether this thread has a value of its own."""
        return self.ever_overridden and bool(getattr(self.local, "values", None))

    def get(self) -> T:
        """The value that this thread sees."""
        return (
            self.overrides()[-1] if self.ever_overridden and self.is_overridden() else self.shared
        )


class ThreadSwitch(Generic[T]):
    """Changes a `ThreadSetting`. Use it as a context manager or a decorator, or call `set()`."""

    def __init__(self, setting: ThreadSetting[T], mode: T, thread_local: bool) -> None:
        self._setting = setting
        self._previous: list[T] = []
        self.mode: T = mode
        self.thread_local: bool = thread_local

    def set(self) -> Self:
        """Change the setting until `unset()` is called."""
        setting = self._setting
        if self.thread_local or (setting.ever_overridden and setting.is_overridden()):
            setting.overrides().append(self.mode)
        else:
            self._previous.append(setting.shared)
            setting.shared = self.mode
        return self

    def unset(self) -> None:
        """Restore the value from before `set()`."""
        if self._setting.ever_overridden and self._setting.is_overridden():
            self._setting.overrides().pop()
        else:
            self._setting.shared = self._previous.pop()

    def clone(self) -> Self:
        """Return a switch with the same options that has not been entered."""
        fresh = copy.copy(self)
        fresh._previous = []
        return fresh

    def __enter__(self) -> None:
        self.set()

    def __exit__(self, *exception: object) -> None:
        self.unset()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            with ThreadSwitch(self._setting, self.mode, self.thread_local):
                return function(*args, **kwargs)

        return switched


def _environment_flag(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    return text not in ("0", "false", "f", "no", "n", "off") if text else default


DISPATCH: Setting[bool] = Setting(_environment_flag("DISPATCH_TDNN_MODULES", True))
AGGREGATE: ThreadSetting[bool] = ThreadSetting(
    "AGGREGATE", _environment_flag("COMPOSITE_LP_AGGREGATE", False)
)
INTERACTION: ThreadSetting[InteractionType | None] = ThreadSetting("INTERACTION", None)
SKIP_EXISTING: ThreadSetting[bool | list[NestedKey]] = ThreadSetting("SKIP_EXISTING", False)


def interaction_type() -> InteractionType | None:
    """Read `set_interaction_type`. None means that each module uses its own default."""
    return INTERACTION.get()


class set_interaction_type(ThreadSwitch[InteractionType | None]):
    """Override the `default_interaction_type` of every probabilistic module.

    Args:
        type: An `InteractionType` or its name. None gives the choice back to the modules.
        thread_local: Whether other threads are left unaffected.
    """

    def __init__(
        self,
        type: InteractionType | str | None = InteractionType.DETERMINISTIC,
        *,
        thread_local: bool = False,
    ) -> None:
        if type is not None and not isinstance(type, InteractionType):
            type = InteractionType(type)
        super().__init__(INTERACTION, type, thread_local)
        self.type: InteractionType | None = type


def composite_lp_aggregate(nowarn: bool = False) -> bool:
    """Read `set_composite_lp_aggregate`. It never warns, whatever `nowarn` says."""
    return AGGREGATE.get()


class set_composite_lp_aggregate(ThreadSwitch[bool]):
    """Choose whether a composite distribution sums the log-probabilities of its components.

    It also decides the default log-probability key, so set it before building modules.
    """

    def __init__(self, mode: bool = True, *, thread_local: bool = False) -> None:
        super().__init__(AGGREGATE, mode, thread_local)


def skip_existing() -> bool | list[NestedKey]:
    """Read `set_skip_existing`."""
    return SKIP_EXISTING.get()


def can_skip(
    mode: bool | list[NestedKey],
    tensordict: Node,
    in_keys: Sequence[NestedKey],
    out_keys: Sequence[NestedKey],
) -> bool:
    """Say whether a module's outputs are all present, and none of them is also an input."""
    written = unravel_key_list(out_keys)
    if not written or (isinstance(mode, list) and any(key not in mode for key in written)):
        return False
    read = unravel_key_list(in_keys)
    return all(key not in read and walk.has(tensordict, as_path(key)) for key in written)


class set_skip_existing(ThreadSwitch[bool | list[NestedKey]]):
    """Let a module return its input as it is when that already holds all its outputs.

    As a decorator of `forward(self, tensordict, ...)` it gives that method the same behaviour.

    Args:
        mode: True, False, or the only keys that may be skipped. A decorator takes None to
            follow the surrounding block.
        in_key_attr: Where a decorator finds the module's input keys.
        out_key_attr: Where it finds the output keys.
        thread_local: Whether other threads are left unaffected.
    """

    def __init__(
        self,
        mode: bool | Sequence[NestedKey] | None = True,
        in_key_attr: str = "in_keys",
        out_key_attr: str = "out_keys",
        *,
        thread_local: bool = False,
    ) -> None:
        value: bool | list[NestedKey]
        if isinstance(mode, Sequence):
            value = unravel_key_list([mode] if isinstance(mode, str) else mode)
        else:
            value = bool(mode)
        super().__init__(SKIP_EXISTING, value, thread_local)
        self._follows_block = mode is None
        self.in_key_attr: str = in_key_attr
        self.out_key_attr: str = out_key_attr

    def __enter__(self) -> None:
        if self._follows_block:
            raise RuntimeError(
                "set_skip_existing(None) only decorates a method. For a block, pass True, False "
                "or a list of keys."
            )
        self.set()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        method: Callable[..., R] = function
        in_attr, out_attr = self.in_key_attr, self.out_key_attr

        @functools.wraps(function)
        def skipping(module: object, tensordict: Any, *args: Any, **kwargs: Any) -> Any:
            # Any: the arguments and the result are those of the method.
            mode = SKIP_EXISTING.get()
            if mode and can_skip(
                mode, tensordict, getattr(module, in_attr), getattr(module, out_attr)
            ):
                return tensordict
            return method(module, tensordict, *args, **kwargs)

        checked: Callable[..., R] = skipping
        return checked if self._follows_block else super().__call__(checked)
