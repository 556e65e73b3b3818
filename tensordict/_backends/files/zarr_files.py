"""The chunk files of a Zarr folder, as they were when it was opened. Importing it loads zarr."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import WrapperStore

from tensordict._io import atomic
from tensordict._io.values import damaged, parse_json

SAVE_ID = "__tensordict_save__"
MANIFESTS = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")

# A mapping keeps a file alive without a descriptor. Linux allows a process 65,530 of them.
MAX_PINS = 2048 if sys.platform == "linux" else 0
_MAX_PINS_IN_PROCESS = 16384
_folders: weakref.WeakSet[Folder] = weakref.WeakSet()


class Pin(NamedTuple):
    """A mapped file, and its inode and size, which no other file can have while it is mapped."""

    identity: tuple[int, int]
    data: NDArray[np.uint8]


class Folder:
    """Reads chunk files. After a save over the folder it goes on reading the old ones."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.pins: dict[str, Pin] = {}
        self.has_all = True
        self.replaced = False
        self.marker = self._marker()
        self.save = self._save_id()
        self.room = min(MAX_PINS, _MAX_PINS_IN_PROCESS - sum(len(f.pins) for f in _folders))
        _folders.add(self)

    def pin_below(self, prefixes: Iterable[str]) -> None:
        """Map the chunks of these arrays, as far as there is room."""
        root = atomic.current(self.path)
        for prefix in prefixes:
            for folder, _, files in os.walk(root / prefix):
                start = Path(folder).relative_to(root).as_posix()
                for name in [f"{start}/{file}" for file in files if file not in MANIFESTS]:
                    if len(self.pins) >= self.room:
                        self.has_all = False
                        return
                    if (pin := _mapped(root / name)) is not None:
                        self.pins[name] = pin

    def read(self, name: str) -> NDArray[np.uint8] | None:
        """The bytes of a chunk, which must not be changed, or None if there is no such file."""
        pin = self.pins.get(name)
        if not self.replaced:
            if pin is not None and pin.identity == _identity(f"{self.path}/{name}"):
                return pin.data
            found = _mapped(atomic.current(self.path) / name)
            if not self.was_replaced():
                self._keep(name, found)
                return None if found is None else found.data
        if pin is None and not self.has_all:
            raise self.stale()
        return None if pin is None else pin.data

    def _keep(self, name: str, pin: Pin | None) -> None:
        self.pins.pop(name, None)
        if pin is not None and len(self.pins) < self.room:
            self.pins[name] = pin
        elif pin is not None:
            self.has_all = False

    def was_replaced(self) -> bool:
        """Whether something else has been saved in the folder since it was opened."""
        if not self.replaced and (marker := self._marker()) != self.marker:
            self.marker = marker
            self.replaced = self._save_id() != self.save
        return self.replaced

    def stale(self) -> RuntimeError:
        """The error for what cannot be done after a save over the folder."""
        return RuntimeError(f"{self.path} was saved over after it was opened. Open it again.")

    def _marker(self) -> tuple[int, int] | None:
        return atomic.stamp(atomic.current(self.path) / "zarr.json")

    def _save_id(self) -> object:
        for _ in range(2):  # A save may end between the two steps.
            with contextlib.suppress(OSError):
                manifest = atomic.current(self.path) / "zarr.json"
                match parse_json(manifest.read_bytes(), manifest):
                    case {"attributes": dict(attributes)}:
                        return attributes.get(SAVE_ID)
        return None


class Chunks(WrapperStore[Store]):
    """A store for reading arrays: it takes chunks from a `Folder`, and may insist on them."""

    def __init__(self, store: Store, folder: Folder | None, complete: bool, where: str) -> None:
        super().__init__(store)
        self.folder, self.complete, self.where = folder, complete, where

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """Read a chunk, or part of it."""
        if self.folder is None:
            found = await self._store.get(key, prototype, byte_range)
        elif (data := self.folder.read(key)) is None:
            found = None
        else:
            found = prototype.buffer.from_bytes(data[_as_slice(byte_range)].tobytes())
        if found is None and self.complete:
            raise lost_chunk(self.where, key)
        return found


def lost_chunk(where: str, name: str) -> Exception:
    """The error for a chunk that was saved and is gone."""
    return damaged(where, f"its chunk {name} is missing")


def _as_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size


def _mapped(path: Path) -> Pin | None:
    try:
        file = path.open("rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with file:
        status = os.fstat(file.fileno())
        identity, size = (status.st_ino, status.st_size), status.st_size
        if not size:
            return Pin(identity, np.empty(0, np.uint8))
        if MAX_PINS:
            # It fails without /proc, or for more than the memory, since torch maps for writing.
            with contextlib.suppress(RuntimeError):
                name = f"/proc/self/fd/{file.fileno()}"
                return Pin(
                    identity,
                    torch.from_file(name, False, size, dtype=torch.uint8, device="cpu").numpy(),
                )
        return Pin(identity, np.asarray(np.memmap(file, np.uint8, "r")))
