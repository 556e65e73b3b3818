"""Pickling modules that hold a lambda or a local function, which pickle cannot find by name."""

from __future__ import annotations

import copy
import functools
import io
import pickle
import types
from collections.abc import Callable

from torch import Tensor, nn

from tensordict._core.node import Node
from tensordict._pickle import pickled_as


class HoldsFunctions(nn.Module):
    """A module whose attributes may be functions of any origin."""

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]  # In torch.
        return {name: _ByValue(v) if _is_nameless(v) else v for name, v in state.items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        # `copy.copy` hands the state back as it was given.
        plain = {name: v.function if isinstance(v, _ByValue) else v for name, v in state.items()}
        super().__setstate__(plain)  # type: ignore[no-untyped-call]  # In torch.


def _is_nameless(value: object) -> bool:
    if isinstance(value, functools.partial):
        return any(map(_is_nameless, (value.func, *value.args, *value.keywords.values())))
    if not callable(value) or isinstance(value, (nn.Module, types.MethodType)):
        return False
    return "<" in getattr(value, "__qualname__", type(value).__qualname__)


class _ByValue:
    """Is pickled as the code of a function, and copied as the function is."""

    def __init__(self, function: object) -> None:
        self.function = function

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(self.function, memo)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[bytes, list[object]]]:
        import cloudpickle

        # What the function refers to is left to the outer pickler, so that a module which is
        # also a submodule comes back as one object, and shared memory stays shared.
        referred: list[object] = []

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # It has no annotations.
            def persistent_id(self, obj: object) -> int | None:
                if not isinstance(obj, (nn.Module, Tensor, Node)):
                    return None
                referred.append(obj)
                return len(referred) - 1

        stream = io.BytesIO()
        Pickler(stream).dump(self.function)
        return _load_function, (stream.getvalue(), referred)


@pickled_as("function_by_value")
def _load_function(pickled: bytes, referred: list[object]) -> object:
    """Rebuild a function. That runs code, so `weights_only=True` refuses it."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> object:
            return referred[pid]

    return Unpickler(io.BytesIO(pickled)).load()
