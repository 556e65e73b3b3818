"""Process-wide settings, each changed for a block, for a function or for good."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, Self, TypeVar

from tensordict._pickle import pickled_as

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R")


@pickled_as("Setting")
class Setting(Generic[T]):
    """Holds the current value of a setting."""

    def __init__(self, value: T) -> None:
        self.value: T = value


class Switch(Generic[T]):
    """Changes a setting. Use it as a context manager or a decorator, or call `set()`."""

    def __init__(self, setting: Setting[T], mode: T) -> None:
        self._setting = setting
        self._previous: list[T] = []
        self.mode: T = mode

    def set(self) -> Self:
        """Change the setting until `unset()` is called."""
        self._previous.append(self._setting.value)
        self._setting.value = self._value()
        return self

    def clone(self) -> Self:
        """Return a switch to the same mode that has not been set yet."""
        fresh = copy.copy(self)
        fresh._previous = []
        return fresh

    def _value(self) -> T:
        return self.mode

    def unset(self) -> None:
        """Restore the value from before `set()`."""
        self._setting.value = self._previous.pop()

    def __enter__(self) -> None:
        self.set()

    def __exit__(self, *exception: object) -> None:
        self.unset()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return switched


LIST_TO_STACK: Setting[bool | None] = Setting(None)
CAPTURE_NON_TENSOR_STACK: Setting[bool | None] = Setting(None)
LAZY_LEGACY: Setting[bool | None] = Setting(None)


class set_list_to_stack(Switch[bool | None]):
    """Choose whether a stored list gives one item to each row (the default) or is one value."""

    def __init__(self, mode: bool) -> None:
        super().__init__(LIST_TO_STACK, mode)


class set_capture_non_tensor_stack(Switch[bool | None]):
    """Choose whether stacking equal non-tensor values keeps one value. It is off by default."""

    def __init__(self, mode: bool) -> None:
        super().__init__(CAPTURE_NON_TENSOR_STACK, mode)


class set_lazy_legacy(Switch[bool | None]):
    """Choose whether `torch.stack` returns a lazy stack. It is off by default."""

    def __init__(self, mode: bool) -> None:
        super().__init__(LAZY_LEGACY, mode)


def _current(setting: Setting[bool | None], default: bool, allow_none: bool) -> bool | None:
    return default if setting.value is None and not allow_none else setting.value


def list_to_stack(allow_none: bool = False) -> bool | None:
    """Read `set_list_to_stack`. With `allow_none`, a setting never changed gives None."""
    return _current(LIST_TO_STACK, True, allow_none)


def capture_non_tensor_stack(allow_none: bool = False) -> bool | None:
    """Read `set_capture_non_tensor_stack`. With `allow_none`, one never changed gives None."""
    return _current(CAPTURE_NON_TENSOR_STACK, False, allow_none)


def lazy_legacy(allow_none: bool = False) -> bool | None:
    """Read `set_lazy_legacy`. With `allow_none`, a setting never changed gives None."""
    return _current(LAZY_LEGACY, False, allow_none)
