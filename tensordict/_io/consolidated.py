"""Consolidation: all tensors of a container as views of one block of bytes."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensordict._core import build, locking
from tensordict._core.backing import Backing
from tensordict._core.layout import CPU
from tensordict._core.node import N, Node, Reason, unwrapped
from tensordict._core.types import PathLike, Shape
from tensordict._io import atomic, building, footer, storages
from tensordict._io.building import TreeBuilder
from tensordict._io.format import Glimpse, LoadOptions, Opened, SaveOptions
from tensordict._io.nested import assemble
from tensordict._io.progress import on_threads, progress_bar
from tensordict._io.sharing import MappedFile, guarded
from tensordict._io.storages import DeviceError
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
    items_in,
    tree_of,
)
from tensordict._io.stored_json import to_json
from tensordict._pickle import pickled_as
from tensordict._torch.tensors import copy_each
from tensordict._transforms.carrying import Carried
from tensordict._tree.casting import DeviceTransfer

_WORTH_A_THREAD = 8 << 20
"""The bytes below which starting a thread takes longer than copying them."""


@dataclasses.dataclass
class ConsolidateOptions:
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

    def check_writable(self, node: Node) -> None:
        """Raise if a save has replaced the file that writes should reach."""
        origin = storages.origin_of(self.data.untyped_storage())
        if origin is not None and origin.shared:
            MappedFile(origin).check_writable(node)

    def layout(self, node: Node) -> SavedTree | None:
        """The tree of a tree with its offsets, unless a tensor has since left the block."""
        tree = tree_of(node)
        storage = self.data.untyped_storage()
        for block in blocks_in(tree):
            source = block.source
            if not isinstance(source, Tensor):
                return None
            if block.nbytes:
                if source.untyped_storage() is not storage or not source.is_contiguous():
                    return None
                block.start = int(source.storage_offset()) * block.dtype.itemsize
        return tree

    def moved(self, node: Node, device: torch.device, non_blocking: bool) -> Node | None:
        """Copy the block, and view it as before."""
        tree = self.layout(node)
        if tree is None:
            return None
        # The builder reads the sizes of a nested tensor, so they must have arrived.
        is_nested = any(
            isinstance(item, SavedTensor) and len(item.blocks) > 1 for _, item in items_in(tree)
        )
        data = self.data.to(device, non_blocking=non_blocking and not is_nested)
        built = TreeBuilder(device=device, rebuilds=True, fetch=viewer(data)).run(tree)
        result = _backed(built, data, self.was_locked)
        return locking.locked_like(result, node)

    def reduce(self, node: Node) -> tuple[object, ...] | None:
        """Pickle the block once, and each tensor as a place in it."""
        tree = self.layout(unwrapped(node))
        if not isinstance(tree, SavedGroup):
            return None
        data = Carried(self.data)
        return _restore, (_stand_ins(tree, data), data, self.was_locked)


class _View:
    """Is unpickled as a tensor that views a block."""

    def __init__(self, data: Carried, leaf: SavedTensor, batch: Shape) -> None:
        places = {p: (b.dtype, b.shape, b.start) for p, b in leaf.blocks.items()}
        self.arguments = data, leaf.form, leaf.ragged_dim, places, batch

    def __reduce__(self) -> tuple[Any, ...]:  # Any: a recipe for pickle.
        return _view, self.arguments


# A view keeps its block alive, so that the id in its key is not used again meanwhile.
_SIZES: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


@pickled_as("consolidated_view", safe=True)
def _view(
    data: Tensor,
    form: str,
    ragged_dim: int,
    places: dict[str, tuple[torch.dtype, Shape, int]],
    batch: Shape,
) -> Tensor:
    parts = {part: storages.typed_view(data, *place) for part, place in places.items()}
    for part in parts.keys() & {"offsets", "lengths"}:  # Jagged tensors line up by sharing these.
        parts[part] = _SIZES.setdefault((id(data), *places[part]), parts[part])
    return assemble(SavedTensor(form, {}, ragged_dim), parts, batch, "A pickled container")


def _stand_ins(group: SavedGroup, data: Carried) -> Node:
    """A tree with a `_View` for each tensor, fit only to be pickled."""
    entries: dict[str, Any] = {}  # Any: the stand-ins are no entries until they are unpickled.
    for key, item in group.entries.items():
        if isinstance(item, SavedTensor):
            entries[key] = _View(data, item, group.shape)
        else:
            entries[key] = _stand_ins(item, data) if isinstance(item, SavedGroup) else item.node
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


def viewer(data: Tensor) -> Callable[[SavedBytes], Tensor]:
    """A function that gives the tensor of a block in `data`."""
    typed: dict[torch.dtype, Tensor] = {}

    def view(block: SavedBytes) -> Tensor:
        dtype, size = block.dtype, block.dtype.itemsize
        if dtype not in typed:
            typed[dtype] = storages.typed_view(data, dtype, (data.numel() // size,))
        whole = typed[dtype]
        start = whole.storage_offset() + block.start // size
        return whole.as_strided(block.shape, _strides(block.shape), start)

    return view


def _strides(shape: Shape) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] or 1)
    return strides


def block_of(node: Node) -> Tensor | None:
    """The bytes that all tensors of a consolidated container view."""
    backing = node._backing_
    if not isinstance(backing, Consolidated):
        return None
    return backing.data if backing.layout(node) is not None else None


def arrange(blocks: list[SavedBytes]) -> int:
    """Give each block its offset, a multiple of 8 and of its item size. Returns the total size."""
    end = 0
    for block in blocks:
        block.start = end + -end % max(8, block.dtype.itemsize)
        end = block.start + block.nbytes
    return end + -end % 8


def consolidate(node: N, options: ConsolidateOptions) -> N:
    """Copy the tensors of a container into one block, and return a locked container of views."""
    if options.filename is not None and options.device not in (None, CPU):
        raise DeviceError(f"A file cannot lie on {options.device}. Pass filename or device.")
    if _is_as_asked(node, options):
        return node
    tree, was_locked = tree_of(node), node._locked_
    if options.inplace:
        building.check_in_memory(tree, "consolidate(inplace=True)")
    data = None
    if options.filename is not None:
        with atomic.exclusive(options.filename):  # So that the file just written is mapped.
            saving = SaveOptions(checksums=options.checksums, progress=options.progress)
            size = write(tree, options.filename, saving, was_locked)
            with storages.opened(options.filename, "r+") as file:
                data = file.mapped(size)
    if data is None or options.use_buffer:
        data = _gather(blocks_in(tree), options, node._device_)
    else:
        _view_all(tree, data)
    device = CPU if options.filename is not None else node._device_ and data.device
    builder = TreeBuilder(device=device, rebuilds=not options.inplace)
    result: Any = builder.run(tree)  # Any: it has the class of `node`.
    if options.inplace:
        result = building.adopt(node, tree, result)
    if options.filename is not None and not options.use_buffer:
        guarded(tree, result, options.filename)
    return locking.lock(_backed(result, data, was_locked))  # type: ignore[no-any-return]  # As above.


def _is_as_asked(node: Node, options: ConsolidateOptions) -> bool:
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
    tree = tree_of(node)
    arrange(blocks_in(tree))
    return bool(to_json(tree) == to_json(read(filename, LoadOptions()).tree))


def _gather(
    blocks: list[SavedBytes], options: ConsolidateOptions, home: torch.device | None
) -> Tensor:
    """Copy blocks into new bytes, and make the copies their sources."""
    size, device = arrange(blocks), CPU if options.filename else options.device or home or CPU
    if device == CPU and (options.share_memory or options.filename is not None):
        data = storages.anonymous(size)
    else:
        pin = options.pin_memory and device == CPU
        with storages.ordinary_mode():
            data = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pin)
        _zero_padding(data, blocks)
    transfer, view = DeviceTransfer.as_one_copy(options.non_blocking), viewer(data)

    def copy(batch: list[tuple[SavedBytes, Tensor]]) -> None:
        targets, sources = [], []
        for block, target in batch:
            source = block.source
            if type(source) is Tensor and source.device == device:
                targets.append(target)
                sources.append(source)
            else:
                if isinstance(source, Tensor):
                    transfer.note(source.device, device)
                block.copy_into(target, advance, transfer.non_blocking)
            block.source = target
        if targets:
            with torch.no_grad():
                copy_each(targets, sources)
            advance(sum([target.nbytes for target in targets]) if options.progress else 0)

    # Each thread gets one run of the block, and small data gets none.
    runs = max(1, min(max(options.num_threads, 100 * options.progress), size // _WORTH_A_THREAD))
    batches: list[list[tuple[SavedBytes, Tensor]]] = [[] for _ in range(runs)]
    for block in blocks:
        middle = block.start + block.nbytes // 2 if runs > 1 else 0
        batches[middle * runs // (size + 1)].append((block, view(block)))
    with progress_bar(size, options.progress) as advance:
        on_threads(copy, [batch for batch in batches if batch], options.num_threads)
    transfer.finish()
    return data


def _zero_padding(data: Tensor, blocks: list[SavedBytes]) -> None:
    """Padding is sent and saved too, so it must not hold what the memory held before."""
    if len(data) <= 4096 * len(blocks):  # That many bytes are cleared as fast as one gap.
        data.zero_()
        return
    for block, after in zip(blocks, [*(b.start for b in blocks[1:]), len(data)], strict=False):
        if (end := block.start + block.nbytes) < after:
            data[end:after].zero_()


def _view_all(tree: SavedTree, data: Tensor) -> None:
    view = viewer(data)
    for block in blocks_in(tree):
        block.source = view(block)


def recognises(glimpse: Glimpse) -> bool:
    """Say whether a file ends with JSON and its length."""
    return glimpse.tail[-9:-8] == b"}" and glimpse.tail.endswith(bytes(3))


def write(tree: SavedTree, filename: PathLike, options: SaveOptions, locked: bool = False) -> int:
    """Write a file, whole or not at all, and return the size of its tensors."""
    blocks = blocks_in(tree)
    size = arrange(blocks)
    to_json(tree)  # Raises for what cannot be saved, before anything is written.
    with (
        atomic.replacing_file(filename) as staged,
        open(staged, "wb") as file,
        progress_bar(size, options.progress) as advance,
    ):
        for block in blocks:
            file.write(bytes(block.start - file.tell()))
            block.write(file, advance, sparse=True, checksum=options.checksums)
        file.write(bytes(size - file.tell()) + footer.spell(tree, size, locked))
    return size


def read(filename: PathLike, options: LoadOptions) -> Opened:
    """Map a file privately."""
    with storages.opened(filename, "r") as file:
        with open(file.descriptor, "rb", closefd=False) as stream:
            found = footer.read(stream, file.size, filename)
        data = file.mapped(found.size)
    _view_all(found.tree, data)

    def attach(node: Node) -> Node:
        _backed(node, data, found.locked)
        return locking.lock(node) if found.locked else node

    return Opened(found.tree, device=CPU if found.has_device else None, attach=attach)


@dataclasses.dataclass
class Manifest:
    """What `unpack` needs beside the bytes. It can be pickled, and holds no tensor data."""

    tree: SavedTree
    classes: dict[str, type[Node]]
    has_device: bool


def pack(node: Node, device: torch.device | None = None) -> tuple[Manifest, Tensor]:
    """A container as one block of bytes. A consolidated one is not copied."""
    backing = node._backing_
    tree = backing.layout(node) if isinstance(backing, Consolidated) else None
    if tree is not None and isinstance(backing, Consolidated):
        data = backing.data.to(device or backing.data.device)
    else:
        tree = tree_of(node)
        data = _gather(blocks_in(tree), ConsolidateOptions(device=device), node._device_)
    classes: dict[str, type[Node]] = {}
    for _, item in items_in(tree):
        if isinstance(item, SavedGroup) and item.kind is not None and item.node is not None:
            classes[item.kind] = type(item.node)
        if isinstance(item, SavedValues):
            item.items = list(item.items)
        if not isinstance(item, SavedTensor):
            item.node = None
    for block in blocks_in(tree):
        block.source = None
    return Manifest(tree, classes, node._device_ is not None), data


def unpack(manifest: Manifest, data: Tensor) -> Node:
    """Undo `pack`. The result is consolidated, and not locked."""
    device = data.device if manifest.has_device else None
    builder = TreeBuilder("The received data", device, fetch=viewer(data))
    builder.classes = manifest.classes
    return _backed(builder.run(manifest.tree), data, False)
