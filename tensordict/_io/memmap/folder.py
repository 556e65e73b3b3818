"""The files of a memmap directory: reading them safely, and telling them from the user's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from tensordict._core.errors import MAX_DEPTH
from tensordict._core.types import PathLike
from tensordict._io import atomic, storages
from tensordict._io.memmap import manifests, text
from tensordict._io.memmap.manifests import ADDED, FIELDS, MANIFEST, PICKLES
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.memmap.reader import Reader, kind_of, records_of
from tensordict._io.storages import Mode
from tensordict._io.stored import SavedBytes
from tensordict._io.stored_json import check_size
from tensordict._io.values import Json, damaged, parse_json

R = TypeVar("R")

GROWING = ".growing"
"""Ends the name of an empty file that excuses extra bytes in another while rows are appended."""

_DATA_FILES = {*PICKLES.values(), text.INDEX}


class Folder:
    """`SavedFiles` in a directory. It follows no symbolic link below its root.

    Args:
        root: Where the files are.
        mode: How to map them.
        final: Where they will be, if they are still to be moved.
    """

    def __init__(self, root: PathLike, mode: Mode = "r", final: PathLike | None = None) -> None:
        self.root = os.fspath(root)
        self.mode: Mode = mode
        self.final = os.path.abspath(final or root)
        # PyPI's tensordict leaves a file too long when it saves over a larger tensor.
        self.exact: set[str] = set()
        self.stamps: dict[str, object] = {}  # The `atomic.stamp` of each file when it was read.

    def where(self, name: str) -> str:
        """The path of a file."""
        return f"{self.root}/{name}"

    def has(self, name: str) -> bool:
        """Say whether a file exists."""
        return os.path.lexists(self.where(name))

    def listing(self, folder: str) -> list[str]:
        """The names directly in a folder."""
        return os.listdir(self.where(folder)) if os.path.isdir(self.where(folder)) else []

    def size(self, name: str) -> int:
        """The size of a file."""
        return os.lstat(self.where(name)).st_size

    def read(self, name: str, limit: int | None = None) -> bytes:
        """The content of a file. A folder is checked here, as its manifest is read first."""
        folder = name.rpartition("/")[0]
        if folder and os.path.islink(self.where(folder)):
            raise storages.link_refused(self.where(folder))
        with storages.opened(self.where(name), "r", follow_links=False) as file:
            self.stamps[name] = file.inode, file.modified
            check_size(limit or file.size, file.path)
            if limit is not None:
                return os.read(file.descriptor, min(limit, file.size))
            with open(file.descriptor, "rb", buffering=0, closefd=False) as stream:
                return stream.readall()

    def tensor(self, block: SavedBytes) -> Tensor:
        """Map the file of a block. A block without elements has none."""
        nbytes, name = block.nbytes, block.name
        if not nbytes and not self.has(name):
            return MemoryMappedTensor._over_(
                torch.empty(block.shape, dtype=block.dtype, device="cpu")
            )
        with storages.opened(self.where(name), self.mode, follow_links=False) as file:
            strict = file.size > nbytes and name[: name.rfind("/") + 1] in self.exact
            if strict and not self.has(name + GROWING):
                raise damaged(file.path, f"it has {file.size} bytes, but {nbytes} are expected")
            storage = file.mapped(nbytes, f"{self.final.rstrip(os.sep)}{os.sep}{name}")
        return MemoryMappedTensor._over_(storages.typed_view(storage, block.dtype, block.shape))


def read_whole(prefix: PathLike, mode: Mode, read: Callable[[Folder], R]) -> R:
    """Read a directory, and start again if a save replaced its data meanwhile."""
    return atomic.read_whole(prefix, MANIFEST, lambda root: read(Folder(root, mode, prefix)))


def token_of(fields: Json) -> Json:
    """The save that wrote a manifest."""
    return (fields.get(ADDED) or {}).get("save")


def owned_files(target: Path, incoming: Collection[str]) -> Iterator[str]:
    """The files that a save may remove: those of the old data, and strays that it overwrites."""
    source = Folder(target)
    names = [name + suffix for name in _listed(source, "", 0) for suffix in ("", GROWING)]
    listed = set(filter(source.has, names))
    yield from listed
    for name in set(incoming) - listed:
        is_data = name.endswith(".memmap") or name.rpartition("/")[2] in _DATA_FILES
        if os.path.isfile(source.where(name)) and (is_data or _is_manifest(source, name)):
            yield name


def _is_manifest(source: Folder, name: str) -> bool:
    """A `meta.json` is the user's unless it is a manifest, or could be one that was cut short."""
    if name.rpartition("/")[2] != MANIFEST:
        return False
    content = b""
    try:
        fields = parse_json(content := source.read(name), name)
    except ValueError:
        return content[:1] in (b"", b"{", b"\0")
    return isinstance(fields, dict) and "_type" in fields


def _positions(source: Folder, folder: str, fields: Json) -> list[int]:
    """The members of a lazy stack. Other folders with a number for a name are the user's."""
    found = {int(name) for name in source.listing(folder) if name.isdecimal()}
    first_gap = min(set(range(len(found) + 1)) - found)
    return [at for at in found if at < (fields.get(ADDED) or {}).get("count", first_gap)]


def _listed(source: Folder, folder: str, depth: int) -> list[str]:
    """The files that the manifests name, as far as they can be read."""
    names: list[str] = []
    reader = Reader(source)
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, LookupError):
        fields = reader.fields(folder)
        kind = kind_of(fields)
        names.append(folder + MANIFEST)
        children = [folder + FIELDS] if kind == "class" else []
        if kind in PICKLES and fields.get("data", PICKLES["rows"]) == PICKLES["rows"]:
            names.append(folder + PICKLES[kind])
        if kind in PICKLES:
            names += [
                folder + name for name in source.listing(folder) if text.FILES.fullmatch(name)
            ]
        if kind == "lazy":
            children = [f"{folder}{at}/" for at in _positions(source, folder, fields)]
        for key, record in records_of(fields).items() if kind == "dense" else ():
            if "type" in record:
                children.append(reader.stem(folder, key, f"/{MANIFEST}", fields) + "/")
                continue
            stem = reader.stem(folder, key, ".memmap", fields)
            parts = ["data", *(["shape"] if record.get("is_nested") else record.get("parts", ()))]
            names += [manifests.block_file(stem, part) for part in parts if part.isalpha()]
        for child in set(children) if depth <= 2 * MAX_DEPTH + 2 else ():
            names += _listed(source, child, depth + 1)
    return names
