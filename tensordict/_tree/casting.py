"""Moving and casting the tensors of a tree."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build
from tensordict._core.node import Entry, N, Node, Reason
from tensordict._core.types import CastFilter, KeyPath
from tensordict._tree import walk
from tensordict._tree.structure import each_member
from tensordict._tree.write.coerce import same_tensor

_HOST = ("cpu", "meta")


def map_with_path(
    node: N,
    fn: Callable[[KeyPath, Tensor], Tensor],
    device: torch.device | None = None,
    reason: Reason = Reason.REBUILD,
    prefix: KeyPath = (),
) -> N:
    """`Node._map_`, for a function that needs to know where the tensor is."""
    if node._is_non_tensor_:
        return node._map_(same_tensor, False, device)
    if node._members_ is not None:
        stack = each_member(node, lambda m: map_with_path(m, fn, device, reason, prefix))
        return node._wrap_(stack, reason)
    entries: dict[str, Entry] = {
        key: map_with_path(entry, fn, device, reason, (*prefix, key))
        if isinstance(entry, Node)
        else fn((*prefix, key), entry)
        for key, entry in node._read_all_().items()
    }
    return node._wrap_(
        build.dense(entries, node._shape_, device or node._device_, node._names_), reason
    )


def to_dtype(node: N, dtype: torch.dtype, cast_filter: CastFilter | None) -> N:
    """Cast the tensors that pass the filter, or all of them."""
    if cast_filter is None:
        return node._map_(lambda tensor: tensor.to(dtype=dtype))
    return map_with_path(node, lambda path, t: t.to(dtype=dtype) if cast_filter(path, t) else t)


class Transfer:
    """Copies tensors between devices, and waits once, at the end, where that is needed.

    With `non_blocking=None` every copy is queued. Later CUDA work is ordered after a copy to
    CUDA by its stream, but any other reader needs the copies to have ended.
    """

    def __init__(self, non_blocking: bool | None, pin: bool = False) -> None:
        self.waits = non_blocking is None and not is_compiling()
        self.non_blocking = self.waits or bool(non_blocking)
        self.pin = pin
        self.pinned: dict[int, Tensor] = {}
        self.busy: set[torch.device] = set()

    def pin_ahead(self, node: Node, num_threads: int) -> None:
        """Pin the host tensors of a tree on several threads."""
        tensors = [t for _, _, t in walk.stored_tensors(node) if isinstance(t, Tensor) and t.is_cpu]
        with ThreadPoolExecutor(max(1, min(num_threads, len(tensors)))) as pool:
            self.pinned = dict(
                zip(map(id, tensors), pool.map(Tensor.pin_memory, tensors), strict=True)
            )

    def copy(
        self,
        tensor: Tensor,
        device: torch.device | None,
        dtype: torch.dtype | None,
        memory_format: torch.memory_format | None = None,
    ) -> Tensor:
        """Queue one copy."""
        if device is not None and tensor.device != device:
            self.note(tensor.device, device)
            if self.pin and tensor.is_cpu and device.type not in _HOST:
                pinned = self.pinned.get(id(tensor))
                tensor = tensor.pin_memory() if pinned is None else pinned
        if memory_format is None or tensor.ndim not in (4, 5):
            return tensor.to(device, dtype, self.non_blocking)
        return tensor.to(device, dtype, self.non_blocking, memory_format=memory_format)

    def note(self, source: torch.device, target: torch.device) -> None:
        """Remember the device to wait for after a copy from `source` to `target`."""
        if self.waits and target.type not in ("cuda", "meta"):
            device = source if target.type == "cpu" else target
            if device.type not in _HOST:
                self.busy.add(device)

    def run(
        self, node: N, convert: Callable[[KeyPath, Tensor], Tensor], device: torch.device | None
    ) -> N:
        """Convert each tensor with a function that calls `copy`, and wait."""
        result = map_with_path(node, convert, device, Reason.SHELL)
        self.finish()
        # Only now may a __post_init__ read the tensors.
        return result._map_(same_tensor, True)

    def finish(self) -> None:
        """Wait for the queued copies."""
        for device in self.busy:
            torch.accelerator.synchronize(device)


def cast(
    node: N,
    device: torch.device | None,
    dtype: torch.dtype | None,
    transfer: Transfer,
    memory_format: torch.memory_format | None = None,
    cast_filter: CastFilter | None = None,
) -> N:
    """The general form of `to`."""
    only_moves = dtype is None and memory_format is None
    backing = node._backing_
    moved = None
    if only_moves and backing is not None and device is not None:
        moved = backing.moved(
            node._source_ if node._source_ is not None else node, device, transfer.non_blocking
        )
    if moved is not None and device is not None:
        for tensor in walk.tensors(node)[:1]:
            transfer.note(tensor.device, device)
        transfer.finish()
        return node._wrap_(moved)
    if only_moves and all([tensor.device == device for _, _, tensor in walk.stored_tensors(node)]):
        return node._map_(same_tensor, True, device)

    def convert(path: KeyPath, tensor: Tensor) -> Tensor:
        casts = dtype is not None and (cast_filter is None or cast_filter(path, tensor))
        return transfer.copy(tensor, device, dtype if casts else None, memory_format)

    return transfer.run(node, convert, device)
