"""The files of a Zarr folder, which stay readable after a save over it. Importing it loads zarr.

zarr's own store finds each chunk by its name, and would give a reader a mix of two saves.
"""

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
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import MemoryStore, WrapperStore

from tensordict._backends.errors import stale
from tensordict._backends.files.tree import SAVE_ID, touch
from tensordict._backends.files.zarr_folder import MANIFESTS
from tensordict._io import atomic
from tensordict._io.values import damaged, parse_json

# A mapping keeps a file alive without a descriptor. Linux allows a process 65,530 of them.
MAX_PINS = 2048 if sys.platform == "linux" else 0
_MAX_PINS_IN_PROCESS = 16384
_snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()


class Pin(NamedTuple):
    """A mapped file, and its inode and size, which no other file can have while it is mapped."""

    identity: tuple[int, int]
    data: NDArray[np.uint8]


class Snapshot:
    """One save in a folder. After the next, it goes on reading the chunks that it has mapped.

    Attributes:
        save_id: What tells this save from later ones. Empty for another program's.
        described: The stamp of the root's manifest when the keys were read. Whoever changes them
            touches that file.
        has_all: Whether every chunk is mapped.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.pins: dict[str, Pin] = {}
        self.has_all, self.replaced = True, False
        self.described = self.checked = self._stamp()
        self.save_id = self._read_save_id()
        self.room = min(MAX_PINS, _MAX_PINS_IN_PROCESS - sum(len(s.pins) for s in _snapshots))
        _snapshots.add(self)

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
            raise stale(self.path)
        return None if pin is None else pin.data

    def _keep(self, name: str, pin: Pin | None) -> None:
        self.pins.pop(name, None)
        if pin is not None and len(self.pins) < self.room:
            self.pins[name] = pin
        elif pin is not None:
            self.has_all = False

    def was_replaced(self) -> bool:
        """Whether something else has been saved in the folder since it was opened."""
        if not self.replaced and (stamp := self._stamp()) != self.checked:
            self.checked = stamp
            self.replaced = self._read_save_id() != self.save_id
        return self.replaced

    def has_same_keys(self) -> bool:
        """Whether nobody else has changed the keys of this save."""
        return self.was_replaced() or self.checked == self.described

    def announce_change(self) -> None:
        """Have all other handles read the keys again. Call it with the folder's lock."""
        manifest = manifest_in(self.path)
        latest = max(stamp[1] for stamp in (self.described, self._stamp(), (0, 0)) if stamp)
        touch(manifest, latest)
        self.described = self.checked = atomic.stamp(manifest)

    def _stamp(self) -> tuple[int, int] | None:
        root = atomic.current(self.path)
        return atomic.stamp(f"{root}/zarr.json") or atomic.stamp(f"{root}/.zgroup")

    def _read_save_id(self) -> str:
        for _ in range(2):  # A save may end between the two steps.
            with contextlib.suppress(OSError):
                manifest = atomic.current(self.path) / "zarr.json"
                match parse_json(manifest.read_bytes(), manifest):
                    case {"attributes": dict(attributes)}:
                        return str(attributes.get(SAVE_ID, ""))
        return ""


class SnapshotStore(WrapperStore[Store]):
    """A store for reading arrays: it takes chunks from a `Snapshot`, and may insist on them."""

    def __init__(self, store: Store, snapshot: Snapshot | None, complete: bool, where: str) -> None:
        super().__init__(store)
        self.snapshot, self.complete, self.where = snapshot, complete, where

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """Read a chunk, or part of it."""
        if self.snapshot is None:
            found = await self._store.get(key, prototype, byte_range)
        elif (data := self.snapshot.read(key)) is None:
            found = None
        else:
            chunk = MemoryStore({key: prototype.buffer.from_bytes(data.data)})
            found = await chunk.get(key, prototype, byte_range)
            # A copy, since the mapped file would show later writes.
            found = None if found is None else prototype.buffer.from_bytes(found.to_bytes())
        if found is None and self.complete:
            raise lost_chunk(self.where, key)
        return found


def lost_chunk(where: str, name: str) -> Exception:
    """The error for a chunk that was saved and is gone."""
    return damaged(where, f"its chunk {name} is missing")


def manifest_in(folder: str) -> str:
    """The file that describes a group."""
    return f"{folder}/zarr.json" if os.path.exists(f"{folder}/zarr.json") else f"{folder}/.zgroup"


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
