"""Replacing a file or the data in a folder, so that a crash leaves the old data or the new.

A file, and a folder that does not exist yet, are written aside and renamed. An existing folder
keeps its place, since it may be the current directory, a mount point or hold the user's files:

1. The new data is written below `WORK` inside it, in a folder that is named after the writer.
2. Renaming that to `WORK/ready` commits it. From here on `current` points readers there.
3. The old files are removed and the new ones are hard-linked into place.
4. `WORK` is removed. If the process dies first, the next save repeats step 3.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import re
import shutil
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

from tensordict._core.types import PathLike
from tensordict._io.progress import on_threads
from tensordict._io.values import damaged, parse_json

R = TypeVar("R")

WORK = ".tensordict-save"
_ATTEMPTS = 100
_MANY_FILES = 24
_LOCK = "lock"
_WRITER = re.compile(r"by-(?P<host>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]+")
_PATIENCE = 30.0
"""The seconds for which a writer that the lock did not keep out may do nothing."""
_held: dict[tuple[int, int, str], Path] = {}
"""The folder of each workspace in use, by process, thread and place."""
_MANIFESTS = ("meta.json", "zarr.json", ".zgroup", ".zarray", ".zmetadata")

Owned: TypeAlias = Callable[[Path, Collection[str]], Iterable[str]]
"""Lists the files of the old data in a folder, given the folder and the files about to arrive.

All names are relative to the folder and use `/`.
"""


@contextlib.contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """Give a path to write to. It replaces `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save a file as {target}: it is a folder.")
    with _workspace(_beside(target)) as work:
        staged = work / target.name  # Libraries choose a compression, or name a member, by it.
        yield staged
        if target.exists():
            shutil.copymode(target, staged)
        sync(staged)
        os.replace(staged, target)
    sync(target.parent)


@contextlib.contextmanager
def replacing_folder(path: PathLike, owned: Owned) -> Iterator[Path]:
    """Give an empty folder to fill. It replaces the data in `path` if the block ends well.

    Only the files that `owned` lists are removed. If another file is in the way of a new one,
    `FileExistsError` is raised and nothing has changed.
    """
    target = Path(os.path.realpath(path))
    with exclusive(target) as work:
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(f"Cannot write into {target}: it is not a folder.")
        staged = work / "new"
        staged.mkdir()
        yield staged
        incoming = _sync_tree(staged)
        if not target.exists():
            os.rename(staged, target)
            sync(target.parent)
            return
        if not work.is_relative_to(target):
            raise FileExistsError(f"Another program created {target} during the save. Save again.")
        old = set(owned(target, incoming))
        _check_room(target, incoming, old)
        for name in old.intersection(incoming):  # Private data stays private.
            if (target / name).is_file():
                shutil.copymode(target / name, staged / name)
        (work / "old.json").write_text(json.dumps(list(old)))
        sync(work / "old.json")
        os.replace(work / "old.json", target / WORK / "old.json")
        os.rename(staged, target / WORK / "ready")
        sync(target / WORK)
        _install(target, work)


@contextlib.contextmanager
def exclusive(path: PathLike) -> Iterator[Path]:
    """Keep other writers from a file, a folder or a free name. Gives scratch space.

    The thread that holds it may save there, so that it can read and then write as one step.
    """
    target = Path(os.path.realpath(path))
    aside = _beside(target)
    if not target.is_dir() or aside.exists():
        with _workspace(aside) as work:
            if not target.is_dir():  # The writer that was waited for may have created it.
                yield work
                return
    with _workspace(target / WORK) as work:
        yield work


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Wait for other writers of a folder and finish a save that was killed. Gives scratch space."""
    if not folder.is_dir():
        raise NotADirectoryError(f"Cannot write into {folder}: it is not a folder.")
    with _workspace(folder / WORK) as work:
        yield work


def current(folder: PathLike) -> Path:
    """Where the data of a folder is whole: the folder, unless a save is being moved into it."""
    if not os.path.isdir(os.path.join(folder, WORK, "ready")):
        return Path(folder)
    ready = Path(folder, WORK, "ready")
    if ready.is_symlink() or ready.parent.is_symlink():
        raise damaged(ready, "it is reached through a symbolic link, which could lead anywhere")
    return ready


def read_whole(folder: PathLike, manifest: str, read: Callable[[Path], R]) -> R:
    """Read the `current` data, and start again if a save replaced its `manifest` meanwhile."""

    def state() -> tuple[Path, object]:
        root = current(folder)
        return root, stamp(f"{root}/{manifest}")

    for _ in range(_ATTEMPTS):
        before = state()
        try:
            result = read(before[0])
        except (OSError, ValueError):
            if state() == before:
                raise
        else:
            if state() == before:
                return result
    raise RuntimeError(f"{folder} was saved again during each of {_ATTEMPTS} attempts to read it.")


def stamp(path: PathLike) -> tuple[int, int] | None:
    """Something that changes when a file is replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def files_in(folder: PathLike) -> list[str]:
    """Every file below a folder, by relative name, leaving out the remains of saves."""
    found: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                found.append(entry.name)
            elif not entry.name.endswith(WORK):
                found += [f"{entry.name}/{name}" for name in files_in(entry.path)]
    return found


def sync(path: PathLike) -> None:
    """Wait until a file, or the list of names in a folder, is on the disk."""
    if sys.platform == "win32" and os.path.isdir(path):  # pragma: no cover
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link(source: PathLike, target: PathLike) -> None:
    """Give a file a second name, or copy it where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


def link_unshared(source: PathLike, target: PathLike) -> None:
    """As `link`, for a file about to be changed. One that a backup has linked to is copied."""
    if os.stat(source).st_nlink > 1:
        shutil.copyfile(source, target)
    else:
        link(source, target)


def _beside(target: Path) -> Path:
    name = target.name
    if len(os.fsencode(name)) > 200:
        name = f"{zlib.crc32(os.fsencode(name)):08x}"
    return target.parent / f".{name}{WORK}"


@contextlib.contextmanager
def _workspace(work: Path) -> Iterator[Path]:
    """An empty folder in `work` that no other writer uses. It is removed afterwards."""
    key = os.getpid(), threading.get_ident(), os.path.realpath(work)
    if key in _held:
        inner = _held[key] / os.urandom(4).hex()
        inner.mkdir()
        try:
            yield inner
        finally:
            shutil.rmtree(inner, ignore_errors=True)
        return
    with _locked(work):
        own = _held[key] = _claim(work)
        try:
            if (work / "ready").is_dir():
                _install(work.parent, own)
            yield own
        finally:
            del _held[key]
            try:
                own.rmdir()
            except OSError:
                shutil.rmtree(own, ignore_errors=True)


@contextlib.contextmanager
def _locked(work: Path) -> Iterator[None]:
    """Create a folder and hold its lock, which the system releases if this process dies."""
    # A network file system locks only a regular file that is open for writing.
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    while True:
        try:
            with contextlib.suppress(FileExistsError):
                os.makedirs(work)
            if not stat.S_ISDIR(os.lstat(work).st_mode):
                raise damaged(work, "it is a symbolic link or a file, where a save needs a folder")
            descriptor = os.open(work / _LOCK, flags, 0o666)
        except FileNotFoundError:  # The last writer has just removed the folder.
            continue
        try:
            _flock(descriptor, release=False)
            # The writer that was waited for has removed the file that it locked.
            if _is_open_as(work / _LOCK, descriptor):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(work / _LOCK)
                return
        finally:
            _flock(descriptor, release=True)  # Closing is not enough if a fork shares the lock.
            os.close(descriptor)
            with contextlib.suppress(OSError):  # Another writer has come, or a save is unfinished.
                work.rmdir()


def _flock(descriptor: int, release: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some file systems have no locks. See `_claim`.
            fcntl.flock(descriptor, fcntl.LOCK_UN if release else fcntl.LOCK_EX)


def _claim(work: Path) -> Path:
    """Create this writer's folder, once it is the only one, and clear what dead writers left.

    Under the lock it is, at once. But the lock of a network folder may hold on one host only, or
    not at all. A writer that is wrongly taken for dead loses its folder, and so cannot commit.
    """
    host = f"{zlib.crc32(socket.gethostname().encode()):08x}"
    own = work / f"by-{host}-{os.getpid()}-{os.urandom(8).hex()}"
    seen, since = None, time.monotonic()
    while True:
        try:
            own.mkdir(parents=True)
            others = set(os.listdir(work)) - {own.name, _LOCK}
        except FileNotFoundError:
            continue
        rivals = [work / name for name in sorted(others) if _may_be_writing(name, host)]
        if rivals and (activity := _activity(rivals)) != seen:
            seen, since = activity, time.monotonic()
        if not rivals or time.monotonic() - since > _PATIENCE:
            break
        own.rmdir()
        time.sleep(random.SystemRandom().uniform(0.001, 0.05))  # Forks must not draw alike.
    for name in others - {"ready", "old.json"} if "ready" in others else others:
        if (work / name).is_dir() and not (work / name).is_symlink():
            # Renaming it first keeps a writer that still lives from committing a part of it.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree((work / name).rename(own / name), ignore_errors=True)
        else:
            (work / name).unlink(missing_ok=True)
    return own


def _may_be_writing(name: str, host: str) -> bool:
    writer = _WRITER.fullmatch(name)
    if writer is None or writer["host"] != host or not os.path.isdir("/proc/self"):
        return writer is not None and (writer["host"] != host or _exists(int(writer["pid"])))
    try:
        status = Path(f"/proc/{writer['pid']}/stat").read_text()
    except OSError:
        return False
    return status.rpartition(")")[2].split()[0] not in "ZX"  # It has ended, unnoticed so far.


def _exists(pid: int) -> bool:
    if sys.platform == "win32":  # pragma: no cover  # There, the signal below would end it.
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _activity(folders: list[Path]) -> list[object]:
    """Something that changes while writers work in these folders."""
    found: list[object] = [*folders]
    for folder in folders:
        with contextlib.suppress(OSError):
            found += [stamp(folder / name) for name in files_in(folder)]
    return found


def _is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _sync_tree(folder: Path) -> list[str]:
    names = files_in(folder)
    _sync_all([f"{folder}/{name}" for name in [*names, *_folders(names), ""]])
    return names


def _sync_all(paths: list[str]) -> None:
    """Wait for many files at once, which a file system serves with one write of its journal."""
    if len(paths) >= _MANY_FILES:
        with contextlib.suppress(RuntimeError):  # No thread starts while Python shuts down.
            on_threads(sync, paths, 8)
            return
    for path in paths:
        sync(path)


def _folders(names: Iterable[str]) -> list[str]:
    """The folders that files lie in, each after its parent."""
    found: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return sorted(found)


def _check_room(target: Path, incoming: list[str], old: set[str]) -> None:
    folders = dict.fromkeys(_folders(incoming))  # In order, and quick to search.
    for name in [*folders, *incoming]:
        path = target / name
        if name in old or not os.path.lexists(path):
            continue
        is_folder = path.is_dir() and not path.is_symlink()
        inside = [] if name in folders or not is_folder else files_in(path)
        emptied = bool(inside) and old.issuperset(f"{name}/{inner}" for inner in inside)
        if is_folder and (name in folders or emptied):
            continue
        raise FileExistsError(
            f"Cannot save into {target}: {path} is in the way and is not part of the saved data. "
            "Move it, or save to another folder."
        )


def _install(target: Path, trash: Path) -> None:
    """Move committed data into place. It can be repeated after a crash at any point."""
    work = target / WORK
    incoming = files_in(current(target))
    old = parse_json((work / "old.json").read_bytes(), work / "old.json")
    if not isinstance(old, list) or not all(isinstance(name, str) for name in old):
        raise damaged(work / "old.json", "it is not a list of names")
    for folder in _folders([*old, *incoming]):
        if not (target / folder).resolve().is_relative_to(target.resolve()):
            raise damaged(work / "old.json", f"{folder!r} lies outside the folder")

    # Manifests go first and come last, so that other programs fail rather than read a mix.
    def order(name: str) -> tuple[bool, int]:
        return not name.endswith(_MANIFESTS), name.count("/")

    for name in sorted({*old, *incoming}, key=order):
        path = target / name.lstrip("/")
        if path.is_symlink() or path.is_file():
            path.unlink()
    for folder in reversed(_folders(old)):
        with contextlib.suppress(OSError):  # It still holds files of the user's.
            (target / folder).rmdir()
    for folder in _folders(incoming):
        (target / folder).mkdir(exist_ok=True)
    for name in sorted(incoming, key=order, reverse=True):
        link(work / "ready" / name, target / name)
    _sync_all([f"{target}/{folder}" for folder in [*_folders(incoming), ""]])
    os.rename(work / "ready", trash / "done")
    shutil.rmtree(trash / "done")
    (work / "old.json").unlink()
