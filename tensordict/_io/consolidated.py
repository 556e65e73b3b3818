"""Consolidation: all tensors of a container as views of one block of bytes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensordict._core import build, locking
from tensordict._core.backing import Backing
from tensordict._core.node import N, Node, Reason, unwrapped
from tensordict._core.types import PathLike, Shape
from tensordict._io import atomic, building, footer, storages
from tensordict._io.blocks import Block, Leaf, assemble, source_of
from tensordict._io.building import CPU, Builder
from tensordict._io.outline import Group, Outline, blocks_in, items_in, outline_of, to_json
from tensordict._io.progress import on_threads, progress_bar
from tensordict._io.sharing import guarded
from tensordict._io.storages import DeviceError
from tensordict._pickle import pickled_as
from tensordict._tree.casting import Transfer


@dataclasses.dataclass
class Options:
    """How to consolidate. `TensorDict.consolidate` describes each field."""

    filename: PathLike | None = None
    num_threads: int = 0
    device: torch.device | None = None
    non_blocking: bool = False
    inplace: bool = False
    use_buffer: bool = False
    share_memory: bool = False
    pin_memory: bool = False
    checksums: bool = False
    progress: bool = False


class Consolidated(Backing):
    """The backing of the root of a consolidated tree.

    Attributes:
        data: The bytes that the tensors view.
        was_locked: Whether the source was locked. A pickled copy is locked only then.
    """

    is_consolidated = True

    def __init__(self, data: Tensor, was_locked: bool) -> None:
        self.data, self.was_locked = data, was_locked

    def layout(self, node: Node) -> Outline | None:
        """The outline of a tree with its offsets, unless a tensor has since left the block."""
        outline = outline_of(node)
        storage = self.data.untyped_storage()
        for block in blocks_in(outline):
            source = block.source
            if not isinstance(source, Tensor):
                return None
            if block.nbytes:
                if source.untyped_storage() is not storage or not source.is_contiguous():
                    return None
                block.start = int(source.storage_offset()) * block.dtype.itemsize
        return outline

    def moved(self, node: Node, device: torch.device, non_blocking: bool) -> Node | None:
        """Copy the block, and view it as before."""
        outline = self.layout(node)
        if outline is None:
            return None
        data = self.data.to(device, non_blocking=non_blocking)
        built = Builder(viewer(data), device=device, rebuilds=True).run(outline)
        result = _backed(built, data, self.was_locked)
        return locking.locked_like(result, node)

    def reduce(self, node: Node) -> tuple[object, ...] | None:
        """Pickle the block once, and each tensor as a place in it."""
        outline = self.layout(unwrapped(node))
        if not isinstance(outline, Group):
            return None
        return _restore, (_stand_ins(outline, self.data), self.data, self.was_locked)


class _View:
    """Is unpickled as a tensor that views a block."""

    def __init__(self, data: Tensor, leaf: Leaf, batch: Shape) -> None:
        places = {p: (b.dtype, b.shape, b.start) for p, b in leaf.blocks.items()}
        self.arguments = data, leaf.form, leaf.ragged_dim, places, batch

    def __reduce__(self) -> tuple[Any, ...]:  # Any: a recipe for pickle.
        return _view, self.arguments


@pickled_as("consolidated_view", safe=True)
def _view(
    data: Tensor,
    form: str,
    ragged_dim: int,
    places: dict[str, tuple[torch.dtype, Shape, int]],
    batch: Shape,
) -> Tensor:
    parts = {part: storages.typed_view(data, *place) for part, place in places.items()}
    return assemble(Leaf(form, {}, ragged_dim), parts, batch, "A pickled container")


def _stand_ins(group: Group, data: Tensor) -> Node:
    """A tree with a `_View` for each tensor, fit only to be pickled."""
    entries: dict[str, Any] = {}  # Any: the stand-ins are no entries until they are unpickled.
    for key, item in group.entries.items():
        if isinstance(item, Leaf):
            entries[key] = _View(data, item, group.shape)
        else:
            entries[key] = _stand_ins(item, data) if isinstance(item, Group) else item.node
    source = group.node
    assert source is not None
    if group.stack_dim is not None and entries:
        name = group.names[0] if group.names else None
        store: Node = build.lazy(list(entries.values()), group.stack_dim, name)
    else:
        store = build.dense(entries, group.shape, source._device_, source._names_)
    return source._wrap_(store, Reason.SHELL)


@pickled_as("consolidated", safe=True)
def _restore(node: Node, data: Tensor, lock: bool) -> Node:
    _backed(node, data, lock)
    return locking.lock(node) if lock else node


def _backed(node: N, data: Tensor, was_locked: bool) -> N:
    unwrapped(node)._backing_ = Consolidated(data, was_locked)
    return node


def viewer(data: Tensor) -> Callable[[Block], Tensor]:
    """A function that gives the tensor of a block in `data`."""
    return lambda block: storages.typed_view(data, block.dtype, block.shape, block.start)


def block_of(node: Node) -> Tensor | None:
    """The bytes that all tensors of a consolidated container view."""
    backing = node._backing_
    if not isinstance(backing, Consolidated):
        return None
    return backing.data if backing.layout(node) is not None else None


def arrange(blocks: list[Block]) -> int:
    """Give each block its offset, a multiple of 8 and of its item size. Returns the total size."""
    end = 0
    for block in blocks:
        block.start = end + -end % max(8, block.dtype.itemsize)
        end = block.start + block.nbytes
    return end + -end % 8


def consolidate(node: N, options: Options) -> N:
    """Copy the tensors of a container into one block, and return a locked container of views."""
    if options.filename is not None and options.device not in (None, CPU):
        raise DeviceError(f"A file cannot lie on {options.device}. Pass filename or device.")
    if _is_as_asked(node, options):
        return node
    outline, was_locked = outline_of(node), node._locked_
    if options.inplace:
        building.check_in_memory(outline, "consolidate(inplace=True)")
    data = (
        None if options.filename is None else _write(outline, options.filename, options, was_locked)
    )
    if data is None or options.use_buffer:
        data = _gather(blocks_in(outline), options, node._device_)
    device = CPU if options.filename is not None else node._device_ and data.device
    fetch = source_of if options.filename is None or options.use_buffer else viewer(data)
    builder = Builder(fetch, device=device, rebuilds=not options.inplace)
    result: Any = builder.run(outline)  # Any: it has the class of `node`.
    if options.inplace:
        result = building.adopt(node, outline, result)
    if options.filename is not None and not options.use_buffer:
        guarded(outline, result, options.filename)
    return locking.lock(_backed(result, data, was_locked))  # type: ignore[no-any-return]  # As above.


def _is_as_asked(node: Node, options: Options) -> bool:
    data = block_of(node)
    if data is not None and options.filename is not None:
        return not (options.checksums or options.use_buffer) and _maps(node, data, options.filename)
    return (
        data is not None
        and options.device in (None, data.device)
        and (not options.share_memory or storages.is_unnamed(data))
        and (not options.pin_memory or data.is_pinned())
    )


def _maps(node: Node, data: Tensor, filename: PathLike) -> bool:
    """Say whether a block is this file, whose footer still describes the container."""
    origin = storages.reference_to(data.untyped_storage())
    if origin is None or not origin.shared or not storages.same_path(origin.filename, filename):
        return False
    outline = outline_of(node)
    arrange(blocks_in(outline))
    return bool(to_json(outline) == to_json(read(filename)[0].outline))


def _gather(blocks: list[Block], options: Options, home: torch.device | None) -> Tensor:
    """Copy blocks into new bytes, and make the copies their sources."""
    size, device = arrange(blocks), CPU if options.filename else options.device or home or CPU
    if device == CPU and (options.share_memory or options.filename is not None):
        data = storages.anonymous(size)
    else:
        pin = options.pin_memory and device == CPU
        with storages.ordinary_mode():
            data = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pin)
        # Padding is sent and saved too, so it must not hold what the memory held before.
        ends = [block.start + block.nbytes for block in blocks]
        for end, start in zip(ends, [*(block.start for block in blocks[1:]), size], strict=False):
            if end < start:
                data[end:start].zero_()
    transfer = Transfer(options.non_blocking or None)

    def copy(block: Block) -> None:
        if isinstance(block.source, Tensor):
            transfer.note(block.source.device, device)
        view = storages.typed_view(data, block.dtype, block.shape, block.start)
        block.copy_into(view, advance, transfer.non_blocking)
        block.source = view

    with progress_bar(size, options.progress) as advance:
        on_threads(copy, blocks, options.num_threads)
    transfer.finish()
    return data


def _write(outline: Outline, filename: PathLike, options: Options, locked: bool) -> Tensor:
    blocks = blocks_in(outline)
    size = arrange(blocks)
    to_json(outline)  # Raises for what cannot be saved, before anything is written.
    with atomic.replacing_file(filename) as staged:
        with open(staged, "wb") as file, progress_bar(size, options.progress) as advance:
            for block in blocks:
                file.write(bytes(block.start - file.tell()))
                block.write(file, advance, sparse=False, checksum=options.checksums)
            file.write(bytes(size - file.tell()) + footer.spell(outline, size, locked))
        with storages.opened(staged, "r+") as written:
            return written.mapped(size, os.path.abspath(filename))


def load(filename: PathLike, asked: type[Node] | None) -> Node:
    """Map a consolidated file, so that writes stay in this process."""
    (outline, _, locked, has_device), data = read(filename)
    builder = Builder(viewer(data), filename, CPU if has_device else None, asked)
    result = _backed(builder.run(outline), data, locked)
    return locking.lock(result) if locked else result


def read(filename: PathLike) -> tuple[footer.Footer, Tensor]:
    """The footer of a consolidated file, and its tensor bytes."""
    with storages.opened(filename, "r") as file:
        with open(file.descriptor, "rb", closefd=False) as stream:
            found = footer.read(stream, file.size, filename)
        return found, file.mapped(found.size)


@dataclasses.dataclass
class Manifest:
    """What `unpack` needs beside the bytes. It can be pickled, and holds no tensor data."""

    outline: Outline
    classes: dict[str, type[Node]]
    has_device: bool


def pack(node: Node, device: torch.device | None = None) -> tuple[Manifest, Tensor]:
    """A container as one block of bytes. A consolidated one is not copied."""
    backing = node._backing_
    outline = backing.layout(node) if isinstance(backing, Consolidated) else None
    if outline is not None and isinstance(backing, Consolidated):
        data = backing.data.to(device or backing.data.device)
    else:
        outline = outline_of(node)
        data = _gather(blocks_in(outline), Options(device=device), node._device_)
    classes: dict[str, type[Node]] = {}
    for _, item in items_in(outline):
        if isinstance(item, Group) and item.cls is not None and item.node is not None:
            classes[item.cls] = type(item.node)
        if not isinstance(item, Leaf):
            item.node = None
    for block in blocks_in(outline):
        block.source = None
    return Manifest(outline, classes, node._device_ is not None), data


def unpack(manifest: Manifest, data: Tensor) -> Node:
    """Undo `pack`. The result is consolidated, and not locked."""
    builder = Builder(
        viewer(data), "The received data", data.device if manifest.has_device else None
    )
    builder.classes = manifest.classes
    return _backed(builder.run(manifest.outline), data, False)
