"""`CudaGraphModule`: record the kernels of a function once, and replay them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch

from tensordict._core import deprecations
from tensordict._core.keys import NestedKey
from tensordict._core.types import DeviceLike, Value
from tensordict.nn._entries import Keys, key_list
from tensordict.nn._graph_buffers import Buffers, CallArguments
from tensordict.nn._switches import InteractionType, interaction_type

__all__ = ["CudaGraphModule"]

R = TypeVar("R")


class CudaGraphModule(Generic[R]):
    """Call a function through a CUDA graph, which launches all its kernels at once.

    The function must run the same kernels at every call. So its inputs keep their shapes and
    require no gradient, other arguments keep their values, and it does not branch on data. To
    train, put the backward pass and the optimizer step inside it. Results are copies. What the
    function does to its arguments, in place or by key, is done to the caller's. Without CUDA it
    warns once and calls the function directly.

    Args:
        module: A function or module over tensors or containers.
        warmup: The number of the call that records. Those before it run as usual.
        in_keys: The entries that it reads of a container, unless the module lists them.
            By default it may read all.
        out_keys: The entries that it writes, likewise.
        device: The CUDA device. By default the current one.
    """

    def __init__(
        self,
        module: Callable[..., R],
        warmup: int = 2,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        if not isinstance(warmup, int) or warmup < 1:
            raise ValueError(f"warmup must be a whole number from 1 up, but got {warmup!r}.")
        self.module: Callable[..., R] = module
        self.warmup: int = warmup
        self.counter: int = 0
        self.in_keys: list[NestedKey] | None = _keys_of(module, "in_keys", in_keys)
        self.out_keys: list[NestedKey] | None = _keys_of(module, "out_keys", out_keys)
        self.device: DeviceLike | None = device
        self._buffers: Buffers | None = None
        self._recorded_type: InteractionType | None = None
        self._has_cuda = torch.cuda.is_available()
        if not self._has_cuda:
            deprecations.warn(UserWarning, "CUDA is not available, so no graph will be recorded.")

    def __call__(self, *args: Value, **kwargs: Value) -> R:
        """Run, record or replay, as the number of calls so far says."""
        self.counter += 1
        return self._on_cuda((args, kwargs)) if self._has_cuda else self.module(*args, **kwargs)

    def __getstate__(self) -> dict[str, Value]:
        # A graph belongs to one process, so a copy warms up and records anew.
        state = {k: v for k, v in vars(self).items() if k not in ("_stream", "_graph")}
        return {**state, "_buffers": None, "counter": 0}

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]  # In torch.

    def _on_cuda(self, call: CallArguments) -> R:
        with torch.cuda.device(self._stream.device):
            if self.counter < self.warmup:
                return self._warm_up(call)
            if self._buffers is None:
                self._buffers, self._recorded_type = self._record(call), interaction_type()
            elif interaction_type() is not self._recorded_type:
                deprecations.warn(
                    UserWarning,
                    f"The graph repeats the interaction type {self._recorded_type} that it was "
                    "recorded with. Make one CudaGraphModule for each type.",
                )
            self._buffers.fill(call)
            self._graph.replay()
            result: R = self._buffers.deliver(call)
            return result

    def _warm_up(self, call: CallArguments) -> R:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self.module(*call[0], **call[1])
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _record(self, call: CallArguments) -> Buffers:
        buffers = Buffers(call, self.in_keys)
        buffers.require_cuda()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream):
            buffers.run(self.module)
        return buffers

    def state_dict(self) -> dict[str, Value]:
        """Return that of the module, or an empty one for a plain function."""
        state: dict[str, Value] = getattr(self.module, "state_dict", dict)()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Value]) -> None:
        """Load it into the module, if that has state."""
        load = getattr(self.module, "load_state_dict", None)
        if load is not None:
            load(state_dict)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(module={self.module!r}, warmup={self.warmup}, "
            f"in_keys={self.in_keys}, out_keys={self.out_keys})"
        )


def _keys_of(module: object, name: str, given: Keys | None) -> list[NestedKey] | None:
    own: Keys | None = getattr(module, name, None)
    keys = [None if found is None else key_list(found, name) for found in (own, given)]
    if keys[0] is not None and keys[1] and keys[0] != keys[1]:
        deprecations.warn(UserWarning, f"The module's own {name} apply. Leave the argument out.")
    return keys[1] if keys[0] is None else keys[0]
