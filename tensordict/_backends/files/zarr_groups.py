"""Opening Zarr groups, and their consolidated metadata. Importing it loads zarr.

That metadata is called the summary here: a copy, in a group's manifest, of all manifests below it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarr
from zarr.errors import ZarrUserWarning
from zarr.storage import FsspecStore, LocalStore, ObjectStore, StorePath, ZipStore

from tensordict._backends.errors import ReadOnlyStoreError
from tensordict._backends.files.tree import Handle
from tensordict._core.types import Value
from tensordict._io import atomic
from tensordict._io.values import Json, damaged


def local_path(filename: Value) -> str | None:
    """The path that a name or a store stands for. None for a URL or any other store."""
    if isinstance(filename, LocalStore):
        return str(filename.root)
    is_path = isinstance(filename, (str, os.PathLike)) and "://" not in os.fspath(filename)
    return os.fspath(filename) if is_path else None


def is_remote(group: Handle) -> bool:
    """Whether each look at a group may be a request over the network."""
    return isinstance(group.store, (FsspecStore, ObjectStore))


def open_root(filename: Value, mode: str) -> Handle:
    """Open a folder, a zip file, a URL or a store of zarr in a mode of h5py."""
    kind: Any = "w-" if mode == "x" else mode  # Any: zarr checks it.

    def group_in(store: Value, inner: str | None = None) -> Handle:
        try:
            return zarr.open_group(store, mode=kind, path=inner, use_consolidated=False)
        except (OSError, ImportError):
            raise
        except Exception as error:  # Its parsers raise all kinds.
            raise damaged(filename, f"it is not a Zarr group ({error!r:.300})") from error

    path = local_path(filename)
    if path is None:
        return group_in(filename)
    if os.path.isfile(path):
        if mode != "r":
            raise ReadOnlyStoreError(
                f"{path} is a zipped Zarr store, which cannot be changed in place. Open it with "
                'mode="r", or unpack it.'
            )
        return group_in(ZipStore(os.path.abspath(path), mode="r"), _root_in_zip(path))
    if mode in ("r", "r+") and not os.path.exists(path):
        raise FileNotFoundError(f"Cannot open {path}: there is no such folder.")
    with contextlib.ExitStack() as stack:
        # A writer waits for any save under way, and finishes one that was killed.
        if mode != "r" and os.path.isdir(path):
            stack.enter_context(atomic.writing(Path(path)))
        return atomic.read_whole(
            os.path.abspath(path),
            "zarr.json",
            lambda root: group_in(LocalStore(root, read_only=mode == "r")),
        )


def _root_in_zip(path: str) -> str:
    """The root of a zip file, or the folder in it if somebody zipped that and not its contents."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise damaged(path, "it is neither a folder nor a whole zip file") from error
    groups = [folder for folder, _, name in names if name in ("zarr.json", ".zgroup")]
    return min(groups, key=len, default="")


def reopened(group: Handle) -> Handle:
    """A group as its own manifest describes it now."""
    return zarr.open_group(
        group.store_path,
        mode="r" if group.read_only else "r+",
        zarr_format=group.metadata.zarr_format,
        use_consolidated=False,
    )


def moved(handle: Handle, place: StorePath) -> Handle:
    """An array or a group whose files lie elsewhere now."""
    if isinstance(handle, zarr.Group):
        return zarr.Group(zarr.AsyncGroup(handle.metadata, place))
    config: Any = {"write_empty_chunks": True}  # Any: zarr's type for it is private.
    return zarr.Array(zarr.AsyncArray(handle.metadata, place, config))


def writing_all(array: Handle) -> Handle:
    """The array, set to keep the chunks that hold only zeros, so that a lost one is noticed."""
    return moved(array, array.store_path)


def without_summary(group: Handle) -> Handle:
    """The group as its files describe it, and not as its summary does."""
    metadata = dataclasses.replace(group.metadata, consolidated_metadata=None)
    return zarr.Group(zarr.AsyncGroup(metadata, group.store_path))


def members_of(group: Handle) -> dict[str, Handle]:
    """The groups and arrays in a group. Other files in a folder are the user's."""
    with _quiet():
        return dict(group.members())


def can_list(group: Handle) -> bool:
    """Whether a store shows the members of a group. Most web servers do not."""
    try:
        return bool(group.store.supports_listing and members_of(without_summary(group)))
    except Exception:  # Each store, and each server, refuses in its own way.
        return False


def with_attributes(group: Handle, attributes: dict[str, Json]) -> Handle:
    """Set attributes, and keep those that others have set since. In format 3 the summary goes."""
    with _quiet():
        return reopened(group).update_attributes(attributes)


def summarize(group: Handle) -> None:
    """Write the summary of a group anew."""
    with _quiet():
        zarr.consolidate_metadata(group.store, group.path, group.metadata.zarr_format)


def drop_summary(group: Handle) -> None:
    """Remove the summary of a group, which other programs would trust."""
    if group.metadata.zarr_format == 3:
        with_attributes(group, {})
    elif isinstance(group.store, LocalStore):
        Path(group.store.root, group.path, ".zmetadata").unlink(missing_ok=True)
    else:  # zarr has no call that removes this file.
        summarize(group)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ZarrUserWarning)
        warnings.filterwarnings("ignore", "Duplicate name")  # A zip file reads the later one.
        yield
