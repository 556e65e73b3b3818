"""The table of formats, by which saved data is recognised, loaded, checked and converted.

A new format is a module with `recognises`, `read` and `write` (see `Format`), and a row here.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from tensordict._api.store_formats import HDF5, ZARR
from tensordict._core.errors import show_key
from tensordict._core.node import Node
from tensordict._core.types import PathLike
from tensordict._io import consolidated, loading, safetensors
from tensordict._io.building import TreeBuilder
from tensordict._io.format import Format, Glimpse, LoadOptions
from tensordict._io.memmap import archive, directory
from tensordict._io.progress import progress_bar
from tensordict._io.stored import SavedTensor, SavedTree, SavedValues, Unread, items_in
from tensordict._io.values import damaged

MEMMAP = Format("memmap", (), directory.recognises, directory.read, directory.write)
CONSOLIDATED = Format(
    "consolidated", (".bin",), consolidated.recognises, consolidated.read, consolidated.write
)
ARCHIVE = Format(
    "archive", (".tdz",), archive.recognises, archive.read, archive.write, archive.verify
)
SAFETENSORS = Format(
    "safetensors", (".safetensors",), safetensors.recognises, safetensors.read, safetensors.write
)

# The first that recognises data has it. A consolidated file starts with any bytes at all, and a
# Zarr store may be a zip file, as an archive is.
FORMATS = [
    MEMMAP,
    CONSOLIDATED,
    ZARR,
    ARCHIVE,
    HDF5,
    SAFETENSORS,
]

_GLIMPSED = 64


def format_of(path: PathLike) -> Format:
    """The format of existing data, by its content. A damaged file is judged by its name."""
    glimpse = Glimpse(path, os.path.isdir(path))
    if os.path.isfile(path):
        with open(path, "rb", buffering=0) as file:
            head = file.read(_GLIMPSED)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _GLIMPSED))
            glimpse = Glimpse(path, False, head, file.read(_GLIMPSED))
    elif not glimpse.is_folder:
        return MEMMAP  # Its reader says what is missing.
    if (found := next((row for row in FORMATS if row.recognises(glimpse)), None)) is not None:
        return found
    if glimpse.is_folder:
        return MEMMAP
    if (named := format_for(path)) is MEMMAP:
        raise damaged(path, "it is not a zip archive or other saved data, or is cut short")
    return named


def format_for(path: PathLike, name: str | None = None) -> Format:
    """The format to write: the one called `name`, or that of the suffix, or else a directory."""
    if name is None:
        return next((row for row in FORMATS if os.fspath(path).endswith(row.suffixes)), MEMMAP)
    rows = {row.name: row for row in FORMATS}
    if name not in rows:
        raise ValueError(f"format must be one of {list(rows)}, but got {name!r}.")
    return rows[name]


def load(path: PathLike, options: LoadOptions) -> Node:
    """Load data of any format."""
    return loading.load(format_of(path), path, options)


@contextlib.contextmanager
def surveyed(format: Format, path: PathLike) -> Iterator[SavedTree]:
    """Give the structure of saved data, checked. No tensor, pickle or class is loaded."""
    opened = format.read(path, LoadOptions(mode="r", raw=True, lenient=True, content=False))
    try:
        if format.open is None:  # A container of its own has checked itself.
            TreeBuilder(path, typed=False).run(opened.tree)
        yield opened.tree
    finally:
        if opened.close is not None:
            opened.close()


def verify(format: Format, path: PathLike, tree: SavedTree, progress: bool) -> int:
    """Read what has a checksum or may fail to decode. Returns how many tensors had a checksum."""
    for _, item in items_in(tree):
        for _ in item.items if isinstance(item, SavedValues) else ():
            pass
    if format.verify is not None:
        return format.verify(path, tree, progress)
    blocks = [
        (key, block)
        for key, item in items_in(tree)
        if isinstance(item, SavedTensor)
        for block in item.blocks.values()
        if block.crc is not None or isinstance(block.source, Unread)
    ]
    with progress_bar(sum(block.nbytes for _, block in blocks), progress) as advance:
        for key, block in blocks:
            if block.checksum(advance) != block.crc and block.crc is not None:
                where = os.path.join(path, block.name) if os.path.isdir(path) else path
                raise damaged(where, f"key {show_key(key)} does not match its checksum")
    return len({key for key, block in blocks if block.crc is not None})
