"""The rows of HDF5 and Zarr in the table of formats. Their backends load on first use."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

from tensordict._api.backends import OpenOptions
from tensordict._core.node import Node, as_child, unwrapped
from tensordict._core.types import PathLike
from tensordict._io import atomic
from tensordict._io.format import Format, Glimpse, LoadOptions, Opened, SaveOptions
from tensordict._io.stored import SavedTree, tree_of
from tensordict._tree import walk

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection
    from tensordict._containers.stores.external import ExternalTensorDict

_ZARR_MANIFESTS = {"zarr.json", ".zgroup", ".zarray"}


def _is_hdf5(glimpse: Glimpse) -> bool:
    return glimpse.head.startswith(b"\x89HDF")


def _is_zarr(glimpse: Glimpse) -> bool:
    if glimpse.is_folder:
        return not _ZARR_MANIFESTS.isdisjoint(os.listdir(atomic.current(glimpse.path)))
    # Listing a zip file takes time, and the first member of an archive already tells.
    if glimpse.head.startswith(b"PK") and b"meta.json" not in glimpse.head:
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(glimpse.path) as archive:
            names = archive.namelist()
            return "meta.json" not in names and any(
                name.rpartition("/")[2] in _ZARR_MANIFESTS for name in names
            )
    return False


def _open(backend: str, path: PathLike, options: LoadOptions) -> Node:
    from tensordict._containers.stores import entry_points

    opening = OpenOptions(options.mode or "r", allow_pickle=options.allow_pickle, raw=options.raw)
    node = entry_points.open_file(None if options.raw else options.asked, backend, path, opening)
    part = as_child(walk.find(node, options.subpath)) if options.subpath else node
    if part is None:
        raise ValueError(f"No tensordict found under subpath {options.subpath} in {path}.")
    return part if options.device is None else cast("TensorCollection", part).to(options.device)


def _read(backend: str, path: PathLike, options: LoadOptions) -> Opened:
    node = _open(backend, path, options)
    return Opened(tree_of(node, options.lenient), options.subpath, close=partial(close, node))


def _write(backend: str, tree: SavedTree, path: PathLike, options: SaveOptions) -> None:
    from tensordict._containers.stores import entry_points

    assert tree.node is not None
    close(
        entry_points.save_file(
            tree.node, backend, path, options.allow_pickle, {"progress": options.progress}
        )
    )


def close(node: Node) -> bool:
    """Close the file behind a container, and say whether there was one."""
    store = unwrapped(node)
    if is_open := hasattr(store, "_session_"):
        cast("ExternalTensorDict", store).close()
    return is_open


def _row(
    name: str, backend: str, suffixes: tuple[str, ...], recognises: Callable[[Glimpse], bool]
) -> Format:
    read, write = partial(_read, backend), partial(_write, backend)
    return Format(name, suffixes, recognises, read, write, open=partial(_open, backend))


HDF5 = _row("hdf5", "h5", (".h5", ".hdf5"), _is_hdf5)
ZARR = _row("zarr", "zarr", (".zarr",), _is_zarr)
