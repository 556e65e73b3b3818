"""Moving and casting the tensors of a tree."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.node import Entry, N, Node, Reason, unwrapped
from tensordict._core.types import CastFilter, KeyPath
from tensordict._torch.streams import is_accelerator, on_callers_stream
from tensordict._tree import walk
from tensordict._tree.rebuild import rebuild
from tensordict._tree.write.coerce import same_tensor

Convert: TypeAlias = Callable[[KeyPath, Tensor], Tensor]

_HOST = ("cpu", "meta")


def map_with_path(
    node: N, fn: Convert, device: torch.device | None = None, reason: Reason = Reason.REBUILD
) -> N:
    """`Node._map_`, for a function that needs to know where the tensor is."""

    def change(path: KeyPath, leaf: Entry) -> Entry:
        return (
            fn(path, leaf) if isinstance(leaf, Tensor) else leaf._map_(same_tensor, False, device)
        )

    return rebuild(node, change, device, reason)


def to_dtype(node: N, dtype: torch.dtype, cast_filter: CastFilter | None) -> N:
    """Cast the tensors that pass the filter, or all of them."""
    if _streams(node):
        return cast(node, None, dtype, DeviceTransfer(False), None, cast_filter)
    if cast_filter is None:
        return node._map_(lambda t: t if t.dtype is dtype else t.to(dtype=dtype))
    return map_with_path(node, lambda path, t: t.to(dtype=dtype) if cast_filter(path, t) else t)


class DeviceTransfer:
    """Copies tensors between devices, and waits once, at the end, where that is needed.

    With `non_blocking=None` every copy is queued. Later CUDA work is ordered after a copy to
    CUDA by its stream, but any other reader needs the copies to have ended.
    """

    def __init__(self, non_blocking: bool | None, pin: bool = False) -> None:
        self.waits = non_blocking is None and not is_compiling()
        self.waits_for_uploads = False
        self.non_blocking = self.waits or bool(non_blocking)
        self.pin = pin
        self.pinned: dict[int, Tensor] = {}
        self.busy: set[torch.device] = set()

    @classmethod
    def as_one_copy(cls, non_blocking: bool) -> Self:
        """Queued copies that block, or do not, as one `Tensor.to` would.

        So unless `non_blocking`, the caller may change a pinned source as soon as they finish.
        """
        transfer = cls(non_blocking or None)
        transfer.waits_for_uploads = True
        return transfer

    def pin_ahead(self, node: Node, num_threads: int) -> None:
        """Pin the host tensors of a tree on several threads."""
        tensors = [tensor for tensor in walk.live_tensors(node) if tensor.is_cpu]
        with ThreadPoolExecutor(max(1, min(num_threads, len(tensors)))) as pool:
            pinned = pool.map(on_callers_stream(Tensor.pin_memory), tensors)
            self.pinned = dict(zip(map(id, tensors), pinned, strict=True))

    def copy(
        self,
        tensor: Tensor,
        device: torch.device | None,
        dtype: torch.dtype | None,
        memory_format: torch.memory_format | None = None,
    ) -> Tensor:
        """Queue one copy."""
        queued = self.non_blocking
        if device is not None and tensor.device != device:
            queued = self.note(tensor.device, device)
            if self.pin and tensor.is_cpu and device.type not in _HOST:
                pinned = self.pinned.get(id(tensor))
                tensor = tensor.pin_memory() if pinned is None else pinned
        if memory_format is None or tensor.ndim not in (4, 5):
            return tensor.to(device, dtype, queued)
        return tensor.to(device, dtype, queued, memory_format=memory_format)

    def note(self, source: torch.device, target: torch.device) -> bool:
        """Remember which device to wait for after a copy. Returns whether it may be queued."""
        if not self.waits:
            return self.non_blocking
        if target.type == "cuda" and not (self.waits_for_uploads and source.type == "cpu"):
            return True
        device = source if target.type == "cpu" else target
        if device.type in _HOST:
            return True
        self.busy.add(device)
        return is_accelerator(device)  # torch has no way to wait for another, such as `lazy`.

    def run(self, node: N, convert: Convert, device: torch.device | None) -> N:
        """Convert each tensor with a function that calls `copy`, and wait."""
        result = map_with_path(node, convert, device, Reason.SHELL)
        self.finish()
        # Only now may a __post_init__ read the tensors.
        return result._map_(same_tensor, True)

    def finish(self) -> None:
        """Wait for the queued copies."""
        for device in self.busy:
            if is_accelerator(device):
                torch.accelerator.synchronize(device)


def cast(
    node: N,
    device: torch.device | None,
    dtype: torch.dtype | None,
    transfer: DeviceTransfer,
    memory_format: torch.memory_format | None = None,
    cast_filter: CastFilter | None = None,
) -> N:
    """The general form of `to`."""

    def convert(path: KeyPath, tensor: Tensor) -> Tensor:
        casts = dtype is not None and (cast_filter is None or cast_filter(path, tensor))
        return transfer.copy(tensor, device, dtype if casts else None, memory_format)

    if stream := _streams(node):
        transfer = DeviceTransfer(
            False
        )  # The memory of one block of rows is used again for the next.
        return node._wrap_(stream(convert, device))
    only_moves = dtype is None and memory_format is None
    backing = node._backing_
    if only_moves and backing is not None and device is not None:
        # The backing reads the block as soon as it has it, which only CUDA's streams put in order.
        queued = transfer.non_blocking and (device.type == "cuda" or not transfer.waits)
        moved = backing.moved(node if node._source_ is None else node._source_, device, queued)
        if moved is not None:
            return node._wrap_(moved)
    if only_moves and all([tensor.device == device for tensor in walk.stored_tensors(node)]):
        return node._map_(same_tensor, True, device)
    return transfer.run(node, convert, device)


def _streams(node: Node) -> Callable[[Convert, torch.device | None], Node] | None:
    """The method by which a container in a file or on a server converts a few rows at a time."""
    return getattr(unwrapped(node), "_converted_", None)
