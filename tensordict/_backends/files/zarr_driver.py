"""The Zarr driver. Importing it loads zarr."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import json
import os
import re
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.errors import ZarrUserWarning
from zarr.storage import LocalStore, StorePath

from tensordict._backends import catalog
from tensordict._backends.catalog import Group
from tensordict._backends.codec import Codec
from tensordict._backends.driver import BLOCK_BYTES, Contents, Region, region_shape
from tensordict._backends.files import tree
from tensordict._backends.files.tree import Array, Handle, TreeDriver
from tensordict._backends.files.zarr_files import MANIFESTS, SAVE_ID, Chunks, Folder, lost_chunk
from tensordict._backends.session import check_room
from tensordict._core.errors import show_key
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io import atomic
from tensordict._io.values import Json, NotEncodableError, PickleRefusedError, damaged
from tensordict._pickle import pickled_as

_TEXT_ROWS = 4096
_CODED_CHUNK_BYTES = 2**20  # Such a chunk is decoded whole for any row of it.
_MAX_NAME_BYTES = 255
_CHUNK = re.compile(r"c([./]\d+)*|\d+([./]\d+)*")


class ZarrDriver(TreeDriver):
    """A Zarr group.

    Uncompressed chunks of whole rows in a local folder are read and written row by row, which
    zarr itself does only chunk by chunk.
    """

    def __init__(
        self, group: Handle, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> None:
        store = group.store
        path = self.local_path(store)
        where = os.path.join(path, group.path).rstrip("/") if path else str(group.store_path)
        super().__init__(group, where, not group.read_only, allow_pickle, options)
        self.path: str | None = path and os.path.abspath(path).removesuffix(f"/{atomic.WORK}/ready")
        self.folder: Folder | None = None
        self.readers: dict[KeyPath, Handle] = {}
        self.plain: dict[KeyPath, bool] = {}
        self.consolidated: bool = False
        self.shared: bool = True  # Whether other writers may have the folder open.

    @classmethod
    def open(
        cls, filename: Value, mode: str, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> Self:
        """Open a folder, a URL or a zarr store in a mode of h5py."""
        kind: Any = "w-" if mode == "x" else mode  # Any: zarr checks it.

        def group_in(store: Value) -> Handle:
            try:
                return zarr.open_group(store, mode=kind, use_consolidated=False)
            except OSError:
                raise
            except Exception as error:  # Its parsers raise all kinds.
                raise damaged(filename, f"it is not a Zarr group ({error!r:.300})") from error

        path = cls.local_path(filename)
        if path is None:
            return cls(group_in(filename), allow_pickle, options)
        if mode in ("r", "r+") and not os.path.exists(path):
            raise FileNotFoundError(f"Cannot open {path}: there is no such folder.")
        with contextlib.ExitStack() as stack:
            # A writer waits for any save under way, and finishes one that was killed.
            if mode != "r" and os.path.isdir(path):
                stack.enter_context(atomic.writing(Path(path)))
            group = atomic.read_whole(
                os.path.abspath(path),
                "zarr.json",
                lambda root: group_in(LocalStore(root, read_only=mode == "r")),
            )
        return cls(group, allow_pickle, options)

    @classmethod
    @contextlib.contextmanager
    def replacing(cls, filename: str, options: Mapping[str, Value]) -> Iterator[Self]:
        """Give an empty store, which takes the place of the old one if the block ends well."""
        with atomic.replacing_folder(filename, _owned) as temporary:
            group = zarr.create_group(temporary, attributes={SAVE_ID: uuid.uuid4().hex})
            driver = cls(group, None, options)
            driver.where, driver.consolidated, driver.shared = filename, True, False
            yield driver

    @classmethod
    def saved(cls, path: str, allow_pickle: bool | None, options: Mapping[str, Value]) -> Self:
        """Open what was just saved for writing."""
        return cls.open(path, "r+", allow_pickle, options)

    @staticmethod
    def local_path(filename: Value) -> str | None:
        """The folder that a path or a store stands for. None for a URL or any other store."""
        if isinstance(filename, LocalStore):
            return str(filename.root)
        is_path = isinstance(filename, (str, os.PathLike)) and "://" not in os.fspath(filename)
        return os.fspath(filename) if is_path else None

    @staticmethod
    def with_checksums(options: Mapping[str, Value]) -> dict[str, Value]:
        """Array options under which each chunk is checked as it is read."""
        given = options.get("compressors") or ()
        given = [ZstdCodec()] if given == "auto" else given
        codecs = given if isinstance(given, (list, tuple)) else [given]
        return {**options, "compressors": [*codecs, Crc32cCodec()]}

    def close(self) -> None:
        """Close the store, which finishes a zip file."""
        self.folder, self.readers = None, {}
        self.handles[()].store.close()

    def __reduce__(self) -> tuple[Value, ...]:
        root = self.handles[()]
        return _reopened, (
            self.path or root.store,
            root.path,
            self.writable,
            self.codec,
            self.options,
        )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Take turns with other writers of a folder, who may share a chunk."""
        if self.path is None or not self.shared:
            yield
            return
        with atomic.writing(Path(self.path)):
            if self.folder is not None and self.folder.was_replaced():
                raise self.folder.stale()
            yield

    # Describing.

    def load(self) -> Group:
        """Describe the tree, and hold on to its chunks. Start again if a save gets in between."""
        while True:
            self.readers, self.plain = {}, {}
            self.folder = folder = Folder(self.path) if self.path and self.shared else None
            try:
                root = self._load_once()
            except (OSError, ValueError):
                if folder is None or not self._moved(folder):
                    raise
            else:
                if folder is None or not folder.was_replaced():
                    return root

    def _moved(self, folder: Folder) -> bool:
        opened = self.handles[()].store.root
        return folder.was_replaced() or opened != atomic.current(folder.path)

    def _load_once(self) -> Group:
        old = self.handles[()]
        store = old.store
        if self.folder is not None:
            store = LocalStore(atomic.current(self.folder.path), read_only=store.read_only)
        with self.reporting(()):
            top = zarr.Group.open(
                StorePath(store, old.path),
                old.metadata.zarr_format if self.folder is None else None,
            )
        summary = top.metadata.consolidated_metadata
        self.consolidated = self.consolidated or summary is not None
        self.handles[()] = _unconsolidated(top)
        root = super().load()
        present = {handle.path for handle in self.handles.values()}
        for name in summary.flattened_metadata if summary is not None else ():
            if f"{top.path}/{name}".lstrip("/") not in present:
                raise damaged(
                    self.where, f"its consolidated metadata lists {name!r}, which is missing"
                )
        arrays = {path: self.handles[path] for path in root.leaves()}
        for path, array in arrays.items():
            self._check_array(path, array)
        if self.folder is not None:
            self.folder.pin_below([array.path for array in arrays.values()])
        return root

    def _check_array(self, path: KeyPath, array: Handle) -> None:
        metadata = array.metadata.to_dict()
        codecs = [metadata.get(field) for field in ("codecs", "filters", "compressor")]
        if "pickle" in json.dumps(codecs, default=repr).lower() and not self.codec.allow_pickle:
            raise PickleRefusedError(
                f"{self.place(path)} is encoded with pickle, which can run any code. Pass "
                "allow_pickle=True if you trust where it came from."
            )

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and arrays in a group. Other files in a folder are the user's."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ZarrUserWarning)
            found = dict(_unconsolidated(self.handles[path]).members())
        if self.path is not None:
            root = Path(self.path).resolve()
            for name, member in found.items():
                if not Path(member.store.root, member.path).resolve().is_relative_to(root):
                    raise damaged(self.place((*path, name)), f"it links to a place outside {root}")
        return found

    def attributes(self, handle: Handle) -> Mapping[str, Json]:
        """All attributes."""
        attributes: Mapping[str, Json] = handle.metadata.attributes
        return attributes

    # Reading and writing rows.

    def get(self, path: KeyPath, region: Region) -> Array:
        """Read part of an array."""
        array = self.handles[path]
        if not self._is_plain(path):
            check_room(array.chunks, None, self, path)
            reader = self._reader(path)
            return np.asarray(reader.oindex[region] if region else reader[...])
        assert self.folder is not None
        result = np.empty(region_shape(region, array.shape), array.dtype)
        for name, rows, part in _by_chunk(array, region):
            data = self.folder.read(name)
            if data is None and self._is_complete(path):
                raise lost_chunk(self.place(path), name)
            if data is None:
                result[part] = array.fill_value
            else:
                result[part] = self._as_chunk(path, name, data)[(rows, *region[1:])]
        return result

    def set(self, path: KeyPath, region: Region, array: Array) -> None:
        """Write part of an array."""
        target = self.handles[path]
        pieces = list(_by_chunk(target, region)) if self._is_plain(path) else []
        if pieces and all(os.path.isfile(f"{self.path}/{name}") for name, _, _ in pieces):
            for name, rows, part in pieces:
                file = f"{self.path}/{name}"
                data = (
                    np.memmap(file, np.uint8, "r+")
                    if os.path.getsize(file)
                    else np.empty(0, np.uint8)
                )
                self._as_chunk(path, name, data)[(rows, *region[1:])] = array[part]
        elif region:
            with self.reporting(path):  # The rest of each chunk is read first.
                self._reader(path).set_orthogonal_selection(region, array)
        else:
            _writing_all(target)[...] = array

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write every chunk, so that one that is lost can be noticed."""
        array = _writing_all(self.handles[path])
        if contents.fetch is None and self.path and _has_plain_chunks(array):
            for name, _, _ in _by_chunk(array, ()):  # A sparse file takes no time.
                os.makedirs(os.path.dirname(f"{self.path}/{name}"), exist_ok=True)
                with open(f"{self.path}/{name}", "wb") as file:
                    file.truncate(numel(array.chunks) * array.dtype.itemsize)
            return
        for region, block in contents.blocks((array.shards or array.chunks or (1,))[0]):
            array[region or ...] = tree.to_array(block)

    def _is_plain(self, path: KeyPath) -> bool:
        if path not in self.plain:
            self.plain[path] = self.folder is not None and _has_plain_chunks(self.handles[path])
        return self.plain[path]

    def _is_complete(self, path: KeyPath) -> bool:
        attributes = self.attributes(self.handles[path])
        return tree.EXTRA in attributes or tree.ENCODED in attributes

    def _reader(self, path: KeyPath) -> Handle:
        if path not in self.readers:
            array = self.handles[path]
            store = Chunks(array.store, self.folder, self._is_complete(path), self.place(path))
            self.readers[path] = _writing_all(array, StorePath(store, array.path))
        return self.readers[path]

    def _as_chunk(self, path: KeyPath, name: str, data: NDArray[np.uint8]) -> Array:
        array = self.handles[path]
        size = numel(array.chunks) * array.dtype.itemsize
        if len(data) != size:
            raise damaged(
                self.place(path), f"its chunk {name} has {len(data)} bytes, and not {size}"
            )
        chunk: Array = data.view(array.dtype.newbyteorder("<")).reshape(array.chunks)
        return chunk

    # Changing the tree.

    def name_of(self, key: str) -> str:
        """Escape what would be a path, a hidden file or a manifest."""
        unsafe = "/" in key or "\\" in key or key.startswith(".") or key in MANIFESTS
        return catalog.stored_name(key, unsafe)

    def check_key(self, path: KeyPath) -> None:
        """Refuse a key that is too long for a file name, or the name of a file of the user's."""
        name = self.stored_name(path)
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise NotEncodableError(
                f"Key {show_key(path)} is too long for Zarr, which makes a folder of it: the limit "
                f"is {_MAX_NAME_BYTES} bytes."
            )
        group = self.handles.get(path[:-1])
        if self.path and group is not None and path not in self.handles:
            place = Path(self.path, group.path, name)
            if place.exists() and not any((place / manifest).exists() for manifest in MANIFESTS):
                raise FileExistsError(f"Cannot store key {show_key(path)}: {place} is in the way.")

    def put_header(self, path: KeyPath, header: Json) -> None:
        """Add a group, or record its header."""
        attrs = {tree.HEADER: header}
        if path in self.handles:
            with warnings.catch_warnings():  # A zip file keeps both, and reads the later one.
                warnings.filterwarnings("ignore", "Duplicate name")
                self.handles[path] = self.handles[path].update_attributes(attrs)
        else:
            parent = self.handles[path[:-1]]
            self.handles[path] = parent.create_group(
                self.stored_name(path), attributes=attrs, overwrite=True
            )

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Add an array. By default its chunks are uncompressed runs of whole rows."""
        is_text, group = dtype.kind == "O", self.handles[path[:-1]]
        options = {"compressors": None, **self.options}
        if is_text or not shape or tree.ENCODED in attrs:
            options = {"compressors": options["compressors"]}
        if blank:  # Readers that skip chunks of zeros must agree.
            options.pop("fill_value", None)
        for name in ("chunks", "shards"):
            if isinstance(sizes := options.get(name), (int, tuple, list)):
                options[name] = _fitted(sizes, shape, name == "shards" or "shards" in options)
        if "shards" not in options:
            size = BLOCK_BYTES if options["compressors"] is None else _CODED_CHUNK_BYTES
            options.setdefault("chunks", _default_chunks(shape, dtype, size))
        arguments: dict[str, Any] = {"shape": shape, "dtype": str if is_text else dtype, **options}
        if path in self.handles:  # Bad options must not cost the old array.
            zarr.create_array({}, zarr_format=group.metadata.zarr_format, **arguments)
        self.readers.pop(path, None)
        self.plain.pop(path, None)
        return group.create_array(
            self.stored_name(path), attributes=attrs, overwrite=True, **arguments
        )

    def put_catalog(self, root: Group) -> None:
        """Keep the consolidated metadata true, since other programs trust it."""
        super().put_catalog(root)
        top = self.handles[()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ZarrUserWarning)
            if self.consolidated:
                zarr.consolidate_metadata(top.store, top.path)


def _unconsolidated(group: Handle) -> Handle:
    """The group as its files describe it, and not as the summary at the root does."""
    metadata = dataclasses.replace(group.metadata, consolidated_metadata=None)
    return zarr.Group(zarr.AsyncGroup(metadata, group.store_path))


def _writing_all(array: Handle, place: StorePath | None = None) -> Handle:
    """The array, set to keep the chunks that hold only zeros."""
    config: Any = {"write_empty_chunks": True}  # Any: zarr's type for it is private.
    return zarr.Array(zarr.AsyncArray(array.metadata, place or array.store_path, config))


def _has_plain_chunks(array: Handle) -> bool:
    """Go by the JSON of the format, which stays as it is when zarr's classes change."""
    if not array.ndim or array.chunks[1:] != array.shape[1:] or array.dtype.kind not in "biufc":
        return False
    match array.metadata.to_dict().get("codecs"):
        case [{"name": "bytes", "configuration": {"endian": endian}}]:
            return bool(endian == "little")
        case [{"name": "bytes"}]:  # Single bytes have no order.
            return True
    return False


def _by_chunk(array: Handle, region: Region) -> Iterator[tuple[str, slice | Array, slice]]:
    """For each chunk that a region touches: its file, the rows in it, and those of the block."""
    first, size = region[0] if region else slice(0, array.shape[0], 1), array.chunks[0]
    rows = range(first.start, first.stop, first.step) if isinstance(first, slice) else first
    start = 0
    while start < len(rows):
        number = int(rows[start]) // size
        offset = number * size
        stop = bisect.bisect_left(rows, offset + size, start)
        inside: slice | Array
        if isinstance(rows, range):
            inside = slice(rows[start] - offset, rows[stop - 1] - offset + 1, rows.step)
        else:
            inside = rows[start:stop] - offset
        key = array.metadata.encode_chunk_key((number, *[0] * (array.ndim - 1)))
        yield f"{array.path}/{key}", inside, slice(start, stop)
        start = stop


def _default_chunks(shape: Shape, dtype: np.dtype[Any], size: int) -> Shape:
    """Chunks of equal size, so that the last one is not mostly padding."""
    if not shape or dtype.kind == "O":
        return tree.fitted_chunks([max(_TEXT_ROWS // max(numel(shape[1:]), 1), 1)], shape)
    count = max(-(-numel(shape) * dtype.itemsize // size), 1)
    return tree.fitted_chunks([-(-shape[0] // count)], shape)


def _fitted(sizes: int | Collection[int], shape: Shape, sharded: bool) -> Shape:
    leading = [sizes] if isinstance(sizes, int) else list(sizes)[: len(shape)]
    whole = tree.fitted_chunks(leading, shape)
    return (*leading, *whole[len(leading) :]) if sharded else whole  # A shard holds whole chunks.


def _owned(folder: Path, incoming: Collection[str]) -> list[str]:
    """The manifests and chunks of the Zarr tree in a folder."""
    names = set(os.listdir(folder))
    found = [name for name in MANIFESTS if name in names]
    if not found:
        return []
    if ".zarray" in names or _is_array(folder / "zarr.json"):
        return found + [name for name in atomic.files_in(folder) if _CHUNK.fullmatch(name)]
    for child in [folder / name for name in names]:
        if child.is_dir() and not child.is_symlink():
            found += [f"{child.name}/{name}" for name in _owned(child, incoming)]
    return found


def _is_array(manifest: Path) -> bool:
    try:
        return bool(json.loads(manifest.read_bytes())["node_type"] == "array")
    except FileNotFoundError:
        return False
    except (ValueError, LookupError, TypeError):  # It is damaged, and a group has no chunks.
        return (manifest.parent / "c").exists()


@pickled_as("zarr_driver")
def _reopened(
    store: Value, inner: str, writable: bool, codec: Codec, options: Mapping[str, Value]
) -> ZarrDriver:
    root = ZarrDriver.open(store, "r+" if writable else "r", None, options).handles[()]
    driver = ZarrDriver(root[inner] if inner else root, None, options)
    driver.codec = codec
    return driver
