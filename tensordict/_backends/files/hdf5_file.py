"""An HDF5 file that other handles, processes and forks have open too. Importing it loads h5py.

The HDF5 library assumes that nobody else writes. It caches what it has read, shares those caches
among all opens of a file in one process, and writes them out on closing, in a forked child too.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

from tensordict._backends.errors import ClosedError, stale
from tensordict._backends.files.tree import Handle, touch
from tensordict._core.extras import require
from tensordict._core.types import Value

h5py = require("h5py", "h5")

Stamp: TypeAlias = tuple[int, int]
"""The size of a file and its time of change."""

# Bytes past the end of any file, which serve as locks: a gate, the data, and two to probe with.
_GATE, _DATA, _PROBES = 2**62, 2**62 + 1, 2**62 + 2


class _Caches:
    """What the library shares among all opens of one file in this process.

    Attributes:
        stamp: That of the file when the caches agreed with it.
        revision: Counts the changes of keys and shapes that this process has made.
        inherited: Whether they were filled by the process that this one was forked from.
        in_turn: Whether the thread that has `lock` also has the lock on the file.
    """

    def __init__(self, stamp: Stamp) -> None:
        self.stamp: Stamp | None = stamp
        self.revision = 0
        self.inherited = self.in_turn = False
        self.lock = threading.RLock()


class Hdf5File:
    """One open of a file. For a file object, or another driver of HDF5, it only passes things on.

    Attributes:
        native: The file as h5py opened it.
        view: The file opened past the library's caches, once another process has outdated those.
        is_borrowed: Whether the user opened it.
        was_replaced: Whether a save has taken the place of the data that this was opened for.
    """

    def __init__(self, native: Handle, is_borrowed: bool, stamp: Stamp | None = None) -> None:
        self.native, self.is_borrowed = native, is_borrowed
        self.path: str = os.path.abspath(native.filename)
        self.can_write: bool = native.mode != "r"
        self.view: Handle | None = None
        self.view_stamp: Stamp | None = None
        self.revision = 0
        self.was_replaced = False
        self.caches: _Caches | None = None
        if native.driver == "sec2" and sys.platform != "win32":
            self.descriptor: int = native.id.get_vfd_handle()
            self.status = status = os.fstat(self.descriptor)
            fresh = _Caches(stamp or _stamp(status))
            self.caches = _caches.setdefault((status.st_dev, status.st_ino), fresh)
            self.revision = self.caches.revision
            _files.add(self)

    @classmethod
    def open(cls, filename: Value, mode: str, insist: bool) -> Self:
        """Open a path or a file object. With `insist`, another process's lock is no obstacle."""
        if mode != "r" or not isinstance(filename, (str, os.PathLike)):
            return cls(_opened(filename, mode, insist), False)
        with open(filename, "rb") as file, _locked(file.fileno(), exclusive=False):
            stamp = _stamp(os.fstat(file.fileno()))
            return cls(_opened(filename, mode, insist), False, stamp)

    @property
    def is_the_writer(self) -> bool:
        """Whether all changes go through this process's caches, so that those are always true."""
        return self.can_write and not (self.caches is not None and self.caches.inherited)

    def is_current(self) -> bool:
        """Whether the file that `current` gave still shows what is stored."""
        caches = self.caches
        if caches is None or self.revision != caches.revision:
            return caches is None
        if not self.native:
            raise ClosedError(f"{self.path} was closed through h5py. Open it again to use it.")
        known = caches.stamp if self.view is None else self.view_stamp
        return self.is_the_writer or known == _stamp(os.fstat(self.descriptor))

    def check_in_place(self) -> None:
        """Raise if another file has taken the name. One that was moved or deleted still works."""
        if self.caches is not None and not self.was_replaced:
            with contextlib.suppress(OSError):
                self.was_replaced = not os.path.samestat(os.stat(self.path), self.status)
        if self.was_replaced:
            raise stale(self.path)

    def current(self) -> Handle:
        """The file as it is now. Call it in a `turn`."""
        if self.caches is not None:
            self.revision = self.caches.revision
        if not self.is_current():
            stamp = _stamp(os.fstat(self.descriptor))
            try:
                view = h5py.File(_Reader(self.descriptor, self.path), "r", locking=False)
            except OSError as error:
                raise stale(self.path, "is being changed by another program") from error
            if self.view is not None:
                self.view.close()
            self.view, self.view_stamp = view, stamp
        return self.native if self.view is None else self.view

    @contextlib.contextmanager
    def turn(self, writes: bool = False) -> Iterator[None]:
        """Wait until no other thread or process is writing, or if this one `writes`, reading."""
        caches = self.caches
        if caches is None:
            yield
            return
        with caches.lock:
            if caches.in_turn or (self.is_the_writer and not writes):
                yield
                return
            with _locked(self.descriptor, exclusive=writes):
                caches.in_turn = True
                try:
                    yield
                finally:
                    caches.in_turn = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Enclose writes. Afterwards other processes find a whole file, and see that it changed."""
        caches = self.caches
        if caches is None:
            yield
            self.native.flush()
            return
        before, caches.stamp = caches.stamp, None  # A child that is forked now trusts nothing.
        try:
            yield
        finally:
            self.native.flush()
            touch(self.descriptor, 0 if before is None else before[1])
            caches.stamp = _stamp(os.fstat(self.descriptor))

    def restructured(self, is_known: bool) -> None:
        """Tell this process's other handles, and this one unless it knows, to describe it again."""
        if self.caches is not None:
            self.caches.revision += 1
            self.revision += is_known

    def close(self) -> None:
        """Close the file. A forked child writes nothing as it does."""
        if self.view is not None:
            self.view.close()
        if self.native and self.can_write and not self.is_the_writer:
            with self.turn(), _diverted(self.descriptor):
                self.native.close()
        elif self.native:
            with self.turn(self.can_write):
                self.native.close()
        self.caches = None
        _files.discard(self)
        _inherited.discard(self)

    def _forked(self) -> None:
        caches = self.caches
        if caches is None or not self.native:
            return
        caches.inherited, caches.in_turn, caches.lock = True, False, threading.RLock()
        if self.is_borrowed:
            return
        if self.can_write:
            _inherited.add(self)  # The garbage collector would close it the usual way.
        # A descriptor of its own cannot write, and does not prolong the parent's lock on the file.
        with contextlib.suppress(OSError), open(self.path, "rb") as own:
            if os.path.samestat(os.fstat(own.fileno()), self.status):
                os.dup2(own.fileno(), self.descriptor, inheritable=False)


class Sink(io.FileIO):
    """A new file that hides a failed write from HDF5, which could crash as it closes the file."""

    error: OSError | None = None

    def __init__(self, path: os.PathLike[str]) -> None:
        super().__init__(path, "w+")
        self.process = os.getpid()

    def write(self, data: Any, /) -> int:  # Any: whatever has a buffer.
        """Write all of the data, or keep the error for `check`."""
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self.error is None and self.process == os.getpid():
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        """Set the size, or keep the error for `check`."""
        try:
            return super().truncate(size) if self.process == os.getpid() else 0
        except OSError as error:
            self.error = self.error or error
            return 0

    def check(self) -> None:
        """Raise the error of the first write that failed."""
        if self.error is not None:
            raise self.error


class _Reader(io.RawIOBase):
    """Reads a descriptor at a position of its own. The library takes each for another file."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path, self.position = descriptor, path, 0

    def __repr__(self) -> str:
        return self.path  # h5py gives this as the file's name.

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        start = os.fstat(self.descriptor).st_size if whence == os.SEEK_END else 0
        self.position = offset + (self.position if whence == os.SEEK_CUR else start)
        return self.position

    def readinto(self, buffer: Any, /) -> int:  # Any: whatever has a buffer.
        rest = whole = memoryview(buffer).cast("B")
        # One call of the system reads at most 2 GiB.
        while rest and (count := os.preadv(self.descriptor, [rest], self.position)):
            rest, self.position = rest[count:], self.position + count
        return len(whole) - len(rest)


def _opened(filename: Value, mode: str, insist: bool) -> Handle:
    try:
        return h5py.File(filename, mode)
    except OSError as error:
        is_open_unlocked = "locking flag" in str(error)  # In this process, by an earlier call.
        if not (is_open_unlocked or (insist and isinstance(error, BlockingIOError))):
            raise
    return h5py.File(filename, mode, locking=False)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _locked(descriptor: int, exclusive: bool) -> Iterator[None]:
    """Take turns with other processes, by locks on bytes. HDF5's own lock is of another kind.

    Readers only pass through the gate, so a writer that holds it is not starved by them.
    """
    if sys.platform == "win32":  # pragma: no cover
        yield
        return
    import fcntl

    kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    with contextlib.suppress(OSError):
        try:
            fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 2, _GATE)
        except OSError:
            # The probe fails without locks, and on NFS and macOS, where HDF5's lock covers every
            # byte and would be waited for without end. Then there are no turns.
            fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 1, _PROBES + exclusive)
            fcntl.lockf(descriptor, kind, 1, _GATE)
            fcntl.lockf(descriptor, kind, 1, _DATA)
        if not exclusive:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _GATE)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing the file has released it.
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 4, _GATE)


@contextlib.contextmanager
def _diverted(descriptor: int) -> Iterator[None]:
    """Send what is written through a descriptor to a scratch file."""
    with open(os.dup(descriptor), "rb") as real, tempfile.TemporaryFile() as scratch:
        os.dup2(scratch.fileno(), descriptor, inheritable=False)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # It is closed, unless another open shares it.
                if os.path.sameopenfile(descriptor, scratch.fileno()):
                    os.dup2(real.fileno(), descriptor, inheritable=False)


def _after_fork() -> None:
    for file in list(_files):
        file._forked()


def _close_inherited() -> None:
    for file in list(_inherited):
        file.close()


_caches: weakref.WeakValueDictionary[tuple[int, int], _Caches] = weakref.WeakValueDictionary()
_files: weakref.WeakSet[Hdf5File] = weakref.WeakSet()
_inherited: set[Hdf5File] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(_close_inherited)
