"""Storages that map a file or anonymous shared memory, and how they reach other processes.

A mapped storage carries its `Origin`. Every view of it, whatever its class, can therefore be
sent to another process as a file name, with no copy and no descriptor kept open.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tensordict._core.layout import CPU
from tensordict._core.types import PathLike, Shape
from tensordict._io.values import StaleHandleError, damaged
from tensordict._pickle import pickled_as
from tensordict._torch.tensors import shared_storage, version_of

Mode: TypeAlias = Literal["r", "r+"] | None


_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FS_IOC_GETVERSION = 0x80087601
_NOTHING = contextlib.nullcontext()
_ORIGIN = "_tensordict_origin_"
_WITNESS = "_tensordict_witness_"
_DESCRIPTORS = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else None
_FEW_MAPPINGS = 100  # Counting the mappings takes a millisecond, and malloc needs some too.
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# O_NONBLOCK keeps a named pipe in the place of a file from hanging the reader.
_FLAGS = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class FileInTheWayError(FileExistsError, RuntimeError):
    """A file exists, and `existsok=False` was passed."""


class DeviceError(ValueError, RuntimeError):
    """Mapped data was asked for on another device than the CPU."""


@pickled_as("FileOrigin")
class Origin(NamedTuple):
    """The bytes of a file that a storage maps. Writes reach the file if it is `shared`.

    Once nothing maps a removed file, a new one may get its `inode`. So an origin that is pickled
    also has the `generation` of that number, where the file system keeps one.
    """

    filename: str
    inode: int
    shared: bool
    start: int
    nbytes: int
    generation: bytes | None = None

    def is_current(self) -> bool:
        """Say whether the name still leads to the file that was mapped."""
        try:
            return os.stat(self.filename).st_ino == self.inode
        except OSError:
            return False

    def lasting(self) -> Origin:
        """This origin, for a pickle."""
        with contextlib.suppress(OSError), opened(self.filename, "r") as file:
            return self._replace(generation=file.generation())
        return self

    def is_replaced(self) -> bool:
        """Say whether another file has taken the name. One that was only removed is not."""
        return os.path.exists(self.filename) and not self.is_current()


class OpenFile(NamedTuple):
    """A regular file that is ready to be mapped."""

    descriptor: int
    path: str
    inode: int
    size: int
    shared: bool
    modified: int

    def generation(self) -> bytes | None:
        """What tells this file from an earlier one with the same inode, if anything does."""
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                return fcntl.ioctl(self.descriptor, _FS_IOC_GETVERSION, bytes(8))
        return None

    def stable_path(self) -> str:
        """A name for libraries that open by name, which a save cannot point at another file."""
        return f"{_DESCRIPTORS}/{self.descriptor}" if _DESCRIPTORS else self.path

    def mapped(self, nbytes: int, name: str | None = None) -> Tensor:
        """The first bytes of the file. `name` is what it will be called, if it is to be moved."""
        if self.size < nbytes:
            raise damaged(self.path, f"it has {self.size} bytes, but {nbytes} are expected")
        with ordinary_mode():
            data = self._map(nbytes) if nbytes else empty(0)
        filename = name or os.path.abspath(self.path)
        return traced_to(data, Origin(filename, self.inode, self.shared, 0, nbytes))

    def _map(self, nbytes: int) -> Tensor:
        try:
            return torch.from_file(
                self.stable_path(), self.shared, nbytes, dtype=torch.uint8, device="cpu"
            )
        except RuntimeError:
            check_mappings(1, self.path, always=True)
            if self.shared or sys.platform == "win32":
                raise
        # The system refuses a private mapping larger than memory, unless told not to reserve
        # room for a copy of each page. This is not the first choice, as it keeps the file open.
        flags = mmap.MAP_PRIVATE | _NO_RESERVE
        return torch.frombuffer(mmap.mmap(self.descriptor, nbytes, flags), dtype=torch.uint8)


def check_mappings(count: int, where: object, always: bool = False) -> None:
    """Raise if the system would not let this process map so many more files."""
    if count < _FEW_MAPPINGS and not always:
        return
    try:
        with open("/proc/sys/vm/max_map_count") as setting, open("/proc/self/maps", "rb") as maps:
            limit, used = int(setting.read()), maps.read().count(b"\n")
    except OSError:  # Only Linux has this limit.
        return
    if used + count + _FEW_MAPPINGS > limit:
        raise OSError(
            errno.ENOMEM,
            f"{where} needs {count} more mapped files, but this process has {used} mappings and "
            f"the system allows {limit} (vm.max_map_count). Use an archive (.tdz) or "
            "consolidate(filename), which need one, or raise that limit",
        )


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in C order: its own memory, where that has them."""
    dense = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    # Unlike numpy(), this does not stop the tensor's storage from being resized later.
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).data


def by_value(protocol: int) -> bool:
    """Say whether a pickle must hold the values of mapped data, as those of `torch.save` must."""
    return protocol <= torch.serialization.DEFAULT_PROTOCOL


@functools.cache
def memory_size() -> int:
    """The physical memory of this machine, or 1 TiB where the system does not say."""
    if sys.platform == "win32":  # pragma: no cover
        return 1 << 40
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_mode(mode: object) -> None:
    """Raise unless this is a way to map a file."""
    if mode not in (None, "r", "r+"):
        raise ValueError(f"mode must be 'r', 'r+' or None, but got {mode!r}.")


@contextlib.contextmanager
def opened(path: PathLike, mode: Mode, follow_links: bool = True) -> Iterator[OpenFile]:
    """Open a file for writing if `mode` is `"r+"`, or if it is None and the file allows it."""
    flags = _FLAGS if follow_links else _FLAGS | getattr(os, "O_NOFOLLOW", 0)
    shared = mode != "r"
    try:
        descriptor = os.open(path, flags | (os.O_RDWR if shared else os.O_RDONLY))
    except OSError as error:
        if error.errno == errno.ELOOP and not follow_links:
            raise link_refused(path) from None
        if mode is not None or error.errno not in _READ_ONLY:
            raise
        descriptor, shared = os.open(path, flags | os.O_RDONLY), False
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, "it is not a regular file")
        yield OpenFile(
            descriptor, os.fspath(path), status.st_ino, status.st_size, shared, status.st_mtime_ns
        )
    finally:
        os.close(descriptor)


def mapped_file(path: str, dtype: torch.dtype, shape: Shape, cls: type[Tensor]) -> Tensor:
    """Map a file that was just written, as a tensor of class `cls`. No elements need no file."""
    with ordinary_mode():
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu").as_subclass(cls)
        with opened(path, "r+") as file:
            data = typed_view(file.mapped(math.prod(shape) * dtype.itemsize), dtype, shape)
        return data.detach().as_subclass(cls)


def same_path(first: PathLike, second: PathLike) -> bool:
    """Say whether two names lead to one place."""
    return os.path.realpath(first) == os.path.realpath(second)


def link_refused(path: PathLike) -> Exception:
    """The error for a symbolic link among the files of saved data."""
    return damaged(
        path, "it is a symbolic link, which could lead anywhere. Copy the data with `cp -RL`"
    )


def anonymous(nbytes: int) -> Tensor:
    """Zeroed bytes without a name, which other processes can share. Pages are taken on use."""
    if not nbytes:
        return empty(0)
    if sys.platform == "win32":  # pragma: no cover
        return as_bytes(shared_storage(nbytes))
    in_memory = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 * nbytes
    with tempfile.TemporaryFile(dir="/dev/shm" if in_memory else None) as file:
        file.truncate(nbytes)
        return as_bytes(shared_storage(nbytes, file.fileno()))


def ordinary_mode() -> contextlib.AbstractContextManager[object]:
    """Leave inference mode, whose tensors cannot be written to outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING


def empty(nbytes: int) -> Tensor:
    """Bytes in private memory."""
    with ordinary_mode():
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def is_unnamed(tensor: Tensor) -> bool:
    """Say whether a tensor lies in shared memory that is no mapped file."""
    storage = tensor.untyped_storage()
    return origin_of(storage) is None and storage.is_shared()


def as_bytes(storage: UntypedStorage) -> Tensor:
    """All of a storage, as a tensor."""
    with ordinary_mode():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def typed_view(data: Tensor, dtype: torch.dtype, shape: Shape, start: int = 0) -> Tensor:
    """Read bytes, from an aligned `start` on, as a tensor."""
    with ordinary_mode():
        end = start + math.prod(shape) * dtype.itemsize
        part = data if start == 0 and end == data.numel() else data[start:end]
        return part.view(dtype).view(shape)


def section(data: Tensor, start: int, dtype: torch.dtype, shape: Shape) -> Tensor:
    """A tensor in a mapping, with a storage of its own, so that pickles leave out the rest."""
    storage, nbytes = data.untyped_storage(), math.prod(shape) * dtype.itemsize
    origin: Origin = getattr(storage, _ORIGIN)
    with ordinary_mode():
        part = torch.empty(0, dtype=dtype, device=CPU)
        part.set_(storage[start : start + nbytes], 0, shape, ())  # No strides mean contiguous.
    return traced_to(part, Origin(origin.filename, origin.inode, origin.shared, start, nbytes))


def traced_to(data: Tensor, origin: Origin) -> Tensor:
    """Record where the bytes of a whole storage come from, and return them."""
    _register()
    storage = data.untyped_storage()
    setattr(storage, _ORIGIN, origin)
    if not origin.shared:
        # It shares the version counter of all views, but does not keep the storage alive.
        with ordinary_mode():
            witness = data.detach()
            witness.data = _no_bytes()
        setattr(storage, _WITNESS, (witness, version_of(witness)))
    return data


@functools.cache
def _no_bytes() -> Tensor:
    return empty(0)


def origin_of(storage: UntypedStorage) -> Origin | None:
    """The file that a storage maps, if this library mapped it."""
    origin: Origin | None = getattr(storage, _ORIGIN, None)
    return origin


def reference_to(storage: UntypedStorage) -> Origin | None:
    """The origin of a storage, if mapping it again would give the same values."""
    origin = origin_of(storage)
    if origin is None or not origin.is_current():
        return None
    witness, version = getattr(storage, _WITNESS, (None, 0))
    return origin if witness is None or version_of(witness) == version else None


def remap(origin: Origin) -> Tensor:
    """Map again what another process had mapped."""
    with opened(origin.filename, "r+" if origin.shared else "r") as file:
        is_other = origin.generation is not None and file.generation() not in (
            None,
            origin.generation,
        )
        if file.inode != origin.inode or is_other:
            raise StaleHandleError(
                f"{origin.filename} was replaced after a tensor that maps it was pickled. Load "
                "the data again, or pickle a clone() to keep the values themselves."
            )
        data = file.mapped(origin.start + origin.nbytes)
    return section(data, origin.start, torch.uint8, (origin.nbytes,)) if origin.start else data


@functools.cache
def _register() -> None:
    """torch would move a mapped storage into shared memory, and so cut it off from its file."""
    ForkingPickler.register(UntypedStorage, _reduce_storage)


def _reduce_storage(storage: UntypedStorage) -> Any:  # Any: a recipe for pickle.
    from torch.multiprocessing import reductions

    reference = reference_to(storage)
    if reference is not None:
        return _rebuild_storage, (reference.lasting(),)
    if origin_of(storage) is not None:
        storage = as_bytes(storage).clone().untyped_storage()
    return reductions.reduce_storage(storage)  # type: ignore[no-untyped-call]  # torch has no annotations here.


@pickled_as("mapped_storage")
def _rebuild_storage(origin: Origin) -> UntypedStorage:
    return remap(origin).untyped_storage()
