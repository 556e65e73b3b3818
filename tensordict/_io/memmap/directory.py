"""The memmap directory: saving a container as one file for each tensor, and mapping it again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Container
from pathlib import Path

from torch import Tensor

from tensordict._core import locking
from tensordict._core.layout import CPU
from tensordict._core.node import Node, unwrapped
from tensordict._core.types import KeyPath, PathLike
from tensordict._io import atomic, building, progress, sharing, storages
from tensordict._io.building import TreeBuilder
from tensordict._io.format import Glimpse, LoadOptions, Opened, SaveOptions
from tensordict._io.memmap import manifests, mapped, mirror, text
from tensordict._io.memmap.folder import Folder, owned_files, read_whole, token_of
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.memmap.reader import Reader
from tensordict._io.progress import Advance
from tensordict._io.sharing import Shared
from tensordict._io.storages import Origin
from tensordict._io.stored import (
    SavedBytes,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
    groups_in,
    items_in,
)


def save(
    tree: SavedTree,
    prefix: PathLike,
    options: SaveOptions,
    inplace: Node | None = None,
    written: Callable[[], object] = bool,
) -> Node:
    """Replace the data in a directory, and return a container that maps the new files.

    `written` may take entries out of the tree, which are then saved but not returned.
    """
    root = os.path.abspath(prefix)
    storages.check_mappings(len(blocks_in(tree)), prefix)
    with atomic.exclusive(prefix):  # So that the files that are mapped are those just written.
        token = write(tree, prefix, options)
        written()
        for block in blocks_in(tree):
            path = f"{root}/{block.name}"
            block.source = storages.mapped_file(path, block.dtype, block.shape, MemoryMappedTensor)
        for item, _, _ in manifests.values_in(tree):
            mirror.note_saved(item, root, token)
    return finish(
        tree,
        Shared(False, True, root, "", os.fspath(prefix), token, options.share_non_tensor),
        inplace,
    )


def write(tree: SavedTree, prefix: PathLike, options: SaveOptions) -> str:
    """Replace the data in a directory. Returns the token by which this save is known."""
    manifests.place(tree, "", options.robust_key)
    files, indexed = value_files(tree, options.checksums)
    blocks = blocks_in(tree)
    with atomic.replacing_folder(prefix, owned_files) as staged:
        kept = _check_targets(blocks, os.path.realpath(prefix), options)
        # Containers that map the files which stay must go on taking the directory for their own.
        stays = kept and not options.moves_files
        token = (_old_token(prefix, tree) if stays else None) or os.urandom(8).hex()
        make_folders(staged, tree)
        write_blocks(staged, blocks + write_indexed(staged, indexed), kept, options)
        write_files(staged, files | manifests.group_files(tree, options.robust_key, token))
    return token


def finish(tree: SavedTree, backing: Shared, inplace: Node | None = None) -> Node:
    """The locked container over the sources of a tree. `inplace` takes them in place of its own."""
    result = TreeBuilder(device=CPU, rebuilds=inplace is None).run(tree)
    if inplace is not None:
        result = building.adopt(inplace, tree, result)
    return locking.lock(sharing.mark(tree, result, backing))


def to_memory(tree: SavedTree, options: SaveOptions, inplace: Node | None = None) -> Node:
    """Copy the blocks of a tree to shared memory without a name."""

    def copy(block: SavedBytes, advance: Advance) -> None:
        source = block.source
        if not (isinstance(source, MemoryMappedTensor) and storages.is_unnamed(source)):
            tensor = storages.typed_view(storages.anonymous(block.nbytes), block.dtype, block.shape)
            block.copy_into(tensor, advance)
            block.source = MemoryMappedTensor._over_(tensor)

    blocks = blocks_in(tree)
    storages.check_mappings(len(blocks), "memmap()")
    progress.for_each(copy, blocks, options.num_threads, options.progress)
    return finish(tree, Shared(is_memmap=True, live=options.share_non_tensor), inplace)


def _check_targets(
    blocks: list[SavedBytes], root: str, options: SaveOptions
) -> dict[SavedBytes, Origin]:
    """Enforce `copy_existing` and `existsok`. Returns the blocks whose files need no copy."""
    kept: dict[SavedBytes, Origin] = {}
    moved: set[int] = set()
    for block in blocks:
        source, target = block.source, f"{root}/{block.name}"
        origin = (
            storages.origin_of(source.untyped_storage()) if isinstance(source, Tensor) else None
        )
        if origin is not None:
            home = os.path.realpath(origin.filename)
            is_inside = home.startswith(root + os.sep)
            may_stay = (
                is_inside and origin.inode not in moved if options.moves_files else home == target
            )
            if (
                may_stay
                and origin.nbytes == block.nbytes
                and mapped.whole_file(source, options.moves_files)
            ):
                kept[block] = origin
                moved.add(origin.inode)  # Two keys must not come to share a file.
                continue
            if isinstance(source, MemoryMappedTensor) and not is_inside:
                mapped.check_copy(origin, options.copy_existing)
        if not options.existsok and os.path.lexists(target):
            raise mapped.in_the_way(target)
    return kept


def _old_token(prefix: PathLike, tree: SavedTree) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        token = token_of(Reader(Folder(prefix)).fields(tree.folder))
        return token if isinstance(token, str) else None
    return None


def value_files(
    tree: SavedTree, checksums: bool, but: Container[SavedValues] = ()
) -> tuple[dict[str, bytes], list[SavedValues]]:
    """The files of the non-tensor entries, and the entries that are too large to hold as bytes."""
    files: dict[str, bytes] = {}
    indexed = []
    for item, batch, key in manifests.values_in(tree):
        if item in but:
            continue
        if not checksums and text.can_index(item):
            indexed.append(item)
        else:
            files |= manifests.files_of_values(item, batch, key, checksums)
    return files, indexed


def write_indexed(root: Path, items: list[SavedValues]) -> list[SavedBytes]:
    """Write the manifests of large non-tensor entries. Returns their indices, yet unwritten."""
    indices = []
    for item in items:
        with open(root / item.folder / MANIFEST, "xb") as manifest:
            indices.append(text.write_indexed(item, manifest))
    return indices


def make_folders(root: Path, item: SavedItem) -> None:
    """Create the folders of an item."""
    for _, below in items_in(item):
        if not isinstance(below, SavedTensor) and below.folder:
            os.makedirs(root / below.folder, exist_ok=True)


def write_files(root: Path, files: dict[str, bytes]) -> None:
    """Write small files. Two names that a file system takes for one are an error."""
    for name, content in files.items():
        with open(f"{root}/{name}", "xb") as file:
            file.write(content)


def write_blocks(
    root: Path, blocks: list[SavedBytes], kept: dict[SavedBytes, Origin], options: SaveOptions
) -> None:
    """Write each block to its file. One that is `kept` gets a link to the file that it maps."""

    def write_block(block: SavedBytes, advance: Advance = int) -> None:
        if block in kept:
            atomic.link(kept[block].filename, root / block.name)
            block.crc = block.checksum(advance) if options.checksums else None
        elif block.nbytes:
            with open(f"{root}/{block.name}", "xb") as file:
                block.write(file, advance, sparse=True, checksum=options.checksums)

    if options.num_threads > 1 or options.progress:
        progress.for_each(write_block, blocks, options.num_threads, options.progress)
    else:
        for block in blocks:
            write_block(block)


def recognises(glimpse: Glimpse) -> bool:
    """Say whether a path is a memmap directory."""
    return glimpse.is_folder and os.path.lexists(atomic.current(glimpse.path) / MANIFEST)


def read_tree(source: Folder, reader: Reader, subpath: KeyPath = ()) -> SavedTree:
    """Read the manifests of a directory, and map its tensors."""
    tree = reader.descend(subpath)
    source.exact = {folder for folder, token in reader.tokens.items() if token is not None}
    blocks = blocks_in(tree)
    storages.check_mappings(len(blocks), source.final)
    for block in blocks:
        block.source = source.tensor(block)
    return tree


def read(prefix: PathLike, options: LoadOptions) -> Opened:
    """Map the data in a directory."""
    writable = options.mode == "r+" or (options.mode is None and os.access(prefix, os.W_OK))

    def read_from(source: Folder) -> Opened:
        reader = Reader(source, options.robust_key, options.allow_pickle, options.lenient)
        tree = read_tree(source, reader, options.subpath)
        for item, _, _ in manifests.values_in(tree):
            item.stamp = source.stamps.get(item.folder + MANIFEST)
        backing = Shared(
            root=source.final, prefix=os.fspath(prefix), token=reader.tokens.get(tree.folder)
        )
        backing.stamp = source.stamps.get(MANIFEST)

        def attach(node: Node) -> Node:
            return sharing.mark(tree, node, backing, options.allow_pickle, writable)

        again = SaveOptions(robust_key=reader.escaped)
        return Opened(tree, options.subpath, CPU, writable, attach, again)

    try:
        return read_whole(prefix, options.mode, read_from)
    except FileNotFoundError as error:
        if error.filename != f"{Path(prefix)}/{MANIFEST}":
            raise
        raise FileNotFoundError(
            error.errno,
            f"{prefix} holds no saved container. Pass the path that was given to memmap() or "
            "save(). This file is missing",
            error.filename,
        ) from None


def home_of(node: Node) -> Path | None:
    """The directory that a container was saved to or loaded from, if it still maps it."""
    backing = node._backing_
    if not isinstance(backing, Shared) or backing.root is None:
        return None
    return backing.path(backing.root)


def check_distinct(tree: SavedTree) -> None:
    """Raise if one container lies in two places, since it could map the files of only one."""
    stores = [id(unwrapped(group.node)) for group in groups_in(tree) if group.node is not None]
    if len(set(stores)) < len(stores):
        raise RuntimeError(
            "memmap_() cannot map a tree that holds the same container twice. Call memmap(), "
            "which gives each place a container of its own."
        )
