"""Saving a container as a memmap directory, or to memory without a name, and loading it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from tensordict._core import locking
from tensordict._core.node import Node, unwrapped
from tensordict._core.types import KeyPath, PathLike
from tensordict._io import atomic, building, sharing, storages
from tensordict._io.blocks import Block, Leaf, checksum_of
from tensordict._io.building import CPU, Builder
from tensordict._io.memmap import manifests, mapped
from tensordict._io.memmap.folder import Folder, owned_files, read_whole, token_of
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.memmap.reader import Pickled, Reader
from tensordict._io.outline import Group, Item, Outline, Values, blocks_in, items_in
from tensordict._io.progress import Advance, on_threads, progress_bar
from tensordict._io.sharing import Shared
from tensordict._io.storages import Mode
from tensordict._io.values import DamagedDataError


@dataclasses.dataclass
class Options:
    """How to save. `TensorDict.memmap` describes each field."""

    copy_existing: bool = False
    num_threads: int = 0
    share_non_tensor: bool = False
    existsok: bool = True
    robust_key: bool = True
    checksums: bool = False
    progress: bool = False


def to_memory(outline: Outline, options: Options, inplace: Node | None = None) -> Node:
    """Copy the blocks of an outline to shared memory without a name."""
    blocks = blocks_in(outline)

    def copy(block: Block) -> Tensor:
        source = block.source
        if isinstance(source, MemoryMappedTensor) and storages.is_unnamed(source):
            return source
        tensor = storages.typed_view(storages.anonymous(block.nbytes), block.dtype, block.shape)
        block.copy_into(tensor, advance)
        return MemoryMappedTensor._over_(tensor)

    with progress_bar(sum(block.nbytes for block in blocks), options.progress) as advance:
        tensors = dict(zip(blocks, on_threads(copy, blocks, options.num_threads), strict=True))
    backing = Shared(is_memmap=True, live=options.share_non_tensor)
    return _finish(outline, tensors.__getitem__, backing, inplace)


def save(outline: Outline, prefix: PathLike, options: Options, inplace: Node | None = None) -> Node:
    """Replace the data in a directory, and return a container that maps the new files."""
    manifests.place(outline, "", options.robust_key)
    files = manifests.value_files(outline, options.checksums)
    blocks, root = blocks_in(outline), os.path.abspath(prefix)
    kept = _check_targets(blocks, os.path.realpath(prefix), options)
    with atomic.replacing_folder(prefix, owned_files) as staged:
        # Containers that map the files which stay must go on taking the directory for their own.
        token = (_old_token(root, outline) if kept else None) or os.urandom(8).hex()
        make_folders(staged, outline)
        write_blocks(staged, blocks, kept, options)
        write_files(staged, files | manifests.group_files(outline, options.robust_key, token))
        source = Folder(staged, "r+", root)
        tensors = {block: source.tensor(block) for block in blocks}
    first = next((tensor for tensor in tensors.values() if tensor.numel()), None)
    copied = first is not None and mapped.whole_file(first) is None
    if copied and _old_token(root, outline) == token:  # The file system has no hard links.
        tensors = {block: Folder(root, "r+").tensor(block) for block in blocks}
    backing = Shared(False, True, root, "", os.fspath(prefix), token, options.share_non_tensor)
    return _finish(outline, tensors.__getitem__, backing, inplace)


def _finish(
    outline: Outline, fetch: Callable[[Block], Tensor], backing: Shared, inplace: Node | None
) -> Node:
    result = Builder(fetch, device=CPU, rebuilds=inplace is None).run(outline)
    if inplace is not None:
        result = building.adopt(inplace, outline, result)
    return locking.lock(sharing.mark(outline, result, backing))


def _check_targets(blocks: list[Block], root: str, options: Options) -> set[Block]:
    """Enforce `copy_existing` and `existsok`. Returns the blocks that are in place already."""
    kept = set()
    for block in blocks:
        source, target = block.source, os.path.join(root, block.name)
        origin = (
            storages.origin_of(source.untyped_storage()) if isinstance(source, Tensor) else None
        )
        home = os.path.realpath(origin.filename) if origin else ""
        if (
            origin
            and home == target
            and origin.nbytes == block.nbytes
            and mapped.whole_file(source)
        ):
            kept.add(block)
            continue
        if origin and isinstance(source, MemoryMappedTensor) and not home.startswith(root + os.sep):
            mapped.check_copy(origin, options.copy_existing)
        if not options.existsok and os.path.lexists(target):
            raise mapped.in_the_way(target)
    return kept


def _old_token(root: str, outline: Outline) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        token = token_of(Reader(Folder(root)).fields(outline.folder))
        return token if isinstance(token, str) else None
    return None


def make_folders(root: Path, item: Item) -> None:
    """Create the folders of an item."""
    for _, below in items_in(item):
        if not isinstance(below, Leaf) and below.folder:
            os.makedirs(root / below.folder, exist_ok=True)


def write_files(root: Path, files: dict[str, bytes]) -> None:
    """Write small files. Two names that a file system takes for one are an error."""
    for name, content in files.items():
        with open(f"{root}/{name}", "xb") as file:
            file.write(content)


def write_blocks(root: Path, blocks: list[Block], kept: set[Block], options: Options) -> None:
    """Write each block to its file. One that is `kept` gets a link to the file that it maps."""

    def write(block: Block, advance: Advance) -> None:
        origin = mapped.whole_file(block.source) if block in kept else None
        if origin is not None:
            atomic.link(origin.filename, root / block.name)
            block.crc = checksum_of(block, advance) if options.checksums else None
        elif block.nbytes:
            with open(f"{root}/{block.name}", "xb") as file:
                block.write(file, advance, sparse=True, checksum=options.checksums)

    with progress_bar(sum(block.nbytes for block in blocks), options.progress) as advance:
        on_threads(lambda block: write(block, advance), blocks, options.num_threads)


def blank(outline: Outline) -> Outline:
    """Make the tensors of an outline zeros. Nested tensors keep their sizes."""
    for _, item in items_in(outline):
        if isinstance(item, Leaf):
            item.blocks["data"].source = None
    return outline


def reuse(outline: Outline, prefix: PathLike, robust_key: bool) -> None:
    """Let a blank outline start from the rows that a directory holds under the same keys."""

    def read(source: Folder) -> None:
        old = dict(items_in(Reader(source, robust_key, lenient=True).outline("")))
        for path, item in items_in(outline):
            found = old.get(path)
            if isinstance(item, Leaf) and isinstance(found, Leaf):
                block, stored = item.blocks["data"], found.blocks["data"]
                alike = (block.dtype, block.shape[1:]) == (stored.dtype, stored.shape[1:])
                if alike and len(block.shape) == len(stored.shape):
                    tensor = source.tensor(stored)
                    block.source = tensor[: block.shape[0]] if block.shape else tensor
            elif isinstance(item, Values) and isinstance(found, Values):
                _reuse_values(item, found)

    if os.path.exists(atomic.current(prefix) / manifests.MANIFEST):
        try:
            read_whole(prefix, "r+", read)
        except (DamagedDataError, FileNotFoundError) as error:
            error.add_note(f"memmap_like() keeps what {prefix} holds. Remove it to start anew.")
            raise


def _reuse_values(item: Values, found: Values) -> None:
    if found.items[:1] and isinstance(found.items[0], Pickled):
        raise RuntimeError(
            f"memmap_like() would keep the saved tensors, but cannot keep the pickled values in "
            f"{found.folder!r}. Reopen the data with load_memmap(allow_pickle=True), or remove it."
        )
    if found.kind == "rows" and found.shape[1:] == item.shape[1:] and item.shape:
        own = item.flat()
        item.kind, item.items = "rows", (found.items + own[len(found.items) :])[: len(own)]
        item.node = None


@dataclasses.dataclass
class Request:
    """What to load. `TensorDict.load_memmap` describes the fields."""

    builder: Callable[[Callable[[Block], Tensor], object], Builder]
    subpath: KeyPath = ()
    mode: Mode = None
    robust_key: bool = True
    allow_pickle: bool | None = None
    num_threads: int = 0
    # Whether the result will use the mappings themselves, or nothing of their content.
    device: torch.device = CPU


def read_outline(source: Folder, reader: Reader, subpath: KeyPath = ()) -> Outline:
    """Read the manifests of a directory, and tell `source` which files this library wrote."""
    outline = reader.descend(subpath)
    source.exact = {folder for folder, token in reader.tokens.items() if token is not None}
    return outline


def load(prefix: PathLike, request: Request) -> Node:
    """Map the data in a directory."""

    def read(source: Folder) -> tuple[Outline, dict[Block, Tensor], object]:
        reader = Reader(source, request.robust_key, request.allow_pickle)
        outline = read_outline(source, reader, request.subpath)
        tensors = {block: source.tensor(block) for block in blocks_in(outline)}
        return outline, tensors, reader.tokens.get(outline.folder)

    try:
        outline, tensors, token = read_whole(prefix, request.mode, read)
    except FileNotFoundError as error:
        if error.filename != f"{Path(prefix)}/{manifests.MANIFEST}":
            raise
        raise FileNotFoundError(
            error.errno,
            f"{prefix} holds no saved container. Pass the path that was given to memmap() or "
            "save(). This file is missing",
            error.filename,
        ) from None
    result = request.builder(tensors.__getitem__, prefix).run(outline)
    if request.mode == "r" or request.device != CPU or not os.access(prefix, os.W_OK):
        return result
    backing = Shared(root=os.path.abspath(prefix), prefix=os.fspath(prefix), token=token)
    return sharing.mark(outline, result, backing, request.allow_pickle)


def home_of(node: Node) -> Path | None:
    """The directory that a container was saved to or loaded from, if it still maps it."""
    backing = node._backing_
    if not isinstance(backing, Shared) or backing.root is None:
        return None
    return backing.path(backing.root)


def check_distinct(outline: Outline) -> None:
    """Raise if one container lies in two places, since it could map the files of only one."""
    groups = [
        item for _, item in items_in(outline) if isinstance(item, Group) and item.node is not None
    ]
    if len({id(unwrapped(group.node)) for group in groups if group.node is not None}) < len(groups):
        raise RuntimeError(
            "memmap_() cannot map a tree that holds the same container twice. Call memmap(), "
            "which gives each place a container of its own."
        )
