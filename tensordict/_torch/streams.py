"""Accelerators, whose work is queued on streams and runs later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def is_accelerator(device: torch.device) -> bool:
    """Whether `torch.accelerator` serves a device. It does not serve `lazy` or `xla`."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def on_callers_stream(job: Callable[P, R]) -> Callable[P, R]:
    """Have a job use this thread's device and stream, in whichever thread it runs.

    A new thread starts on the default ones, where it would not wait for the work queued here.
    """
    accelerator = torch.accelerator.current_accelerator()
    backend = None if accelerator is None else torch.get_device_module(accelerator)
    # Asking for the stream would start the device. MPS lacks this function, and has one stream.
    if not getattr(backend, "is_initialized", bool)():
        return job
    stream = torch.accelerator.current_stream()

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        # Not `with stream`, which keeps its state in the object that all threads share.
        torch.accelerator.set_stream(stream)
        return job(*args, **kwargs)

    return run


def devices_of_group(group: object) -> Sequence[torch.device]:
    """The kinds of device that a process group has a backend for. A backend itself lists none."""
    return getattr(group, "_device_types", ())
