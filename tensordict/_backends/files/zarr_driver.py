"""The Zarr driver. Importing it loads zarr."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore, StorePath, ZipStore

from tensordict._backends.codec import Codec
from tensordict._backends.driver import (
    BLOCK_BYTES,
    Contents,
    Region,
)
from tensordict._backends.errors import ConflictError
from tensordict._backends.files import forms, tree, zarr_chunks, zarr_groups
from tensordict._backends.files.forms import NumpyArray
from tensordict._backends.files.tree import Handle
from tensordict._backends.files.zarr_folder import ASIDE, MANIFESTS, Moves, owned_files
from tensordict._backends.files.zarr_reader import REVISION, ZarrReader
from tensordict._core.errors import show_key
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io import atomic
from tensordict._io.values import (
    Json,
    NotEncodableError,
)
from tensordict._pickle import pickled_as

_CODED_CHUNK_BYTES = 2**20  # Such a chunk is decoded whole for any row of it.
_MAX_NAME_BYTES = 255


class ZarrDriver(ZarrReader):
    """A Zarr group.

    Attributes:
        scratch: Space for new entries, while this handle has the lock of the folder.
        moves: What the transaction under way will rename.
        headers: The attributes that it will set, on entries that are in the folder already.
        owed: The groups whose summary this handle has removed, and writes again on closing.
    """

    backend: str = "zarr"
    local_path = staticmethod(zarr_groups.local_path)

    def __init__(
        self, group: Handle, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> None:
        super().__init__(group, allow_pickle, options)
        self.scratch: Path | None = None
        self.moves: Moves | None = None
        self.headers: dict[KeyPath, dict[str, Json]] = {}
        self.staged: list[KeyPath] = []
        self.owed: dict[str, Handle] = {}
        self.restructured = False

    @classmethod
    def open(
        cls, filename: Value, mode: str, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> Self:
        """Open a folder, a zip file, a URL or a zarr store in a mode of h5py."""
        return cls(zarr_groups.open_root(filename, mode), allow_pickle, options)

    @classmethod
    @contextlib.contextmanager
    def replacing(cls, filename: str, options: Mapping[str, Value]) -> Iterator[Self]:
        """Give an empty store, which takes the place of the old one if the block ends well."""
        with atomic.replacing_folder(filename, owned_files) as temporary:
            group = zarr.create_group(temporary, attributes={tree.SAVE_ID: uuid.uuid4().hex})
            driver = cls(group, None, options)
            driver.where = filename
            yield driver
            zarr_groups.summarize(group)

    @classmethod
    def saved(cls, path: str, allow_pickle: bool | None, options: Mapping[str, Value]) -> Self:
        """Open what was just saved for writing."""
        return cls.open(path, "r+", allow_pickle, options)

    @staticmethod
    def with_checksums(options: Mapping[str, Value]) -> dict[str, Value]:
        """Array options under which each chunk is checked as it is read."""
        given = options.get("compressors") or ()
        given = [ZstdCodec()] if given == "auto" else given
        codecs = given if isinstance(given, (list, tuple)) else [given]
        return {**options, "compressors": [*codecs, Crc32cCodec()]}

    def close(self) -> None:
        """Write the summaries that are owed, and close the store, which finishes a zip file."""
        if self.owed and (self.path is None or os.path.isdir(self.path)):
            with self.reserved():
                if self.snapshot is None or not self.snapshot.was_replaced():
                    self._summarize()
        self.snapshot, self.readers = None, {}
        self.handles[()].store.close()

    def forked(self) -> None:
        """The lock and the summaries are the parent's."""
        super().forked()
        self.scratch, self.moves, self.owed = None, None, {}

    def __reduce__(self) -> tuple[Value, ...]:
        top, save_id = self.handles[()], self.own_save_id if self.save_id is None else self.save_id
        state = (self.writable, self.codec, self.options, save_id)
        return _reopened, (self.path or top.store, top.path, *state)

    # Transactions.

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Take turns with other writers of a folder, who may share a chunk."""
        if self.snapshot is None or self.scratch is not None or not self.writable:
            yield
            return
        try:
            with atomic.writing(Path(self.snapshot.path)) as self.scratch:
                yield
        finally:
            self.scratch = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """In a folder, show the new entries only once all are whole."""
        with self.reserved():
            self.moves = moves = None if self.scratch is None else Moves(self.scratch)
            self.headers, self.staged, self.restructured = {}, [], False
            try:
                if moves is not None:
                    self._check_folder(moves)
                yield
                if self.restructured:
                    self._publish(moves)
            finally:
                self.moves = None

    def _check_folder(self, moves: Moves) -> None:
        assert self.snapshot is not None
        if not self.is_current():
            raise ConflictError
        if self.interrupted:
            for group in reversed(self.interrupted):
                if (group / ASIDE).exists():
                    moves.restore(group)
            self.snapshot.announce_change()
            self.outdated = True
            raise ConflictError

    def _publish(self, moves: Moves | None) -> None:
        """Each step leaves a tree that reads. Writing a summary takes as long as opening does."""
        snapshot, top = self.snapshot, self.handles[()]
        if snapshot is not None:
            snapshot.announce_change()  # Now too, in case this process does not get to the end.
        for group in self.summarized.values():
            zarr_groups.drop_summary(group)
        self.owed, self.summarized = self.owed | self.summarized, {}
        if moves is not None:
            moves.arrive()
            self._follow_moves()
            for path, attributes in self.headers.items():
                self.handles[path] = zarr_groups.with_attributes(self.handle(path), attributes)
            moves.leave()
        elif self.path is None and not isinstance(top.store, ZipStore):
            self.revision = uuid.uuid4().hex
            self.handles[()] = zarr_groups.with_attributes(top, {REVISION: self.revision})
        if len(self.names) <= tree.FEW and self.owed.keys() == {top.path}:
            self._summarize()
        if snapshot is not None:
            snapshot.announce_change()
        self.outdated = bool(self.aliases)  # The change shows under the other names of a group.

    def _summarize(self) -> None:
        for group in self.owed.values():
            zarr_groups.summarize(group)
        self.summarized, self.owed = self.owed, {}

    def _follow_moves(self) -> None:
        for path in self.staged:  # Each group comes before its entries.
            if path in self.names:
                place = self.handle(path[:-1]).store_path / self.names[path]
                self.handles[path] = zarr_groups.moved(self.handles[path], place)
                self.readers.pop(path, None)
                self.stamps[place.path] = self._stamp_of(place.path)

    # Writing rows.

    def set(self, path: KeyPath, region: Region, array: NumpyArray) -> None:
        """Write part of an array."""
        self._check_array(path)
        target = self.handle(path)
        pieces = list(zarr_chunks.by_chunk(target, region)) if self._is_plain(path) else []
        if pieces and all(os.path.isfile(target.store.root / key) for key, _, _ in pieces):
            for key, rows, part in pieces:
                file = target.store.root / key
                is_empty = not os.path.getsize(file)  # That cannot be mapped.
                data = np.empty(0, np.uint8) if is_empty else np.memmap(file, np.uint8, "r+")
                chunk = zarr_chunks.plain_rows(target, key, data, self.place(path))
                chunk[(rows, *region[1:])] = array[part]
        elif region:
            with self.reporting(path):  # The rest of each chunk is read first.
                self._reader(path).set_orthogonal_selection(region, array)
        else:
            zarr_groups.writing_all(target)[...] = array

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write every chunk, so that one that is lost can be noticed."""
        self._check_array(path)
        array = zarr_groups.writing_all(self.handle(path))
        if contents.fetch is None and self._is_plain(path):
            for key, _, _ in zarr_chunks.by_chunk(array, ()):  # A sparse file takes no time.
                (array.store.root / key).parent.mkdir(parents=True, exist_ok=True)
                with open(array.store.root / key, "wb") as file:
                    file.truncate(zarr_chunks.plain_size(array))
            return
        for region, block in contents.blocks((array.shards or array.chunks or (1,))[0]):
            array[region or ...] = forms.to_array(block)

    # Changing the tree.

    def check_key(self, path: KeyPath) -> None:
        """Refuse a key that is too long for a file name, or the name of a file of the user's."""
        name = self.stored_name(path)
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise NotEncodableError(
                f"Key {show_key(path)} is too long for Zarr, which makes a folder of it: the limit "
                f"is {_MAX_NAME_BYTES} bytes."
            )
        if self.path and path not in self.names and (len(path) == 1 or path[:-1] in self.names):
            place = self._folder_of(path)
            if any((place / manifest).exists() for manifest in MANIFESTS):
                if self.moves is not None and place not in self.moves.leaving:
                    self.outdated = True  # Another program has added it.
                    raise ConflictError
            elif place.exists() and isinstance(self.handle(path[:-1]), zarr.Group):
                raise FileExistsError(f"Cannot store key {show_key(path)}: {place} is in the way.")

    def _folder_of(self, path: KeyPath) -> Path:
        parent = self.handle(path[:-1])
        return Path(parent.store.root, parent.path, self.stored_name(path))

    def _is_in_folder(self, path: KeyPath) -> bool:
        """Whether other handles see a change of this entry, so that it has to wait."""
        return self.moves is not None and self.handle(path).store is self.handles[()].store

    def _site(self, path: KeyPath) -> StorePath:
        """Where to build a new entry."""
        self.restructured = True
        self.staged.append(path)
        for known in (self.readers, self.plain):
            known.pop(path, None)
        if self.moves is not None and self._is_in_folder(path[:-1]):
            return StorePath(LocalStore(self.moves.stage(self._folder_of(path))))
        site: StorePath = self.handle(path[:-1]).store_path / self.stored_name(path)
        return site

    def put_attribute(self, path: KeyPath, name: str, value: Json) -> None:
        """Set an attribute, or note it for the end of the transaction."""
        self.restructured = True
        handle = self.handle(path)
        if self._is_in_folder(path):
            self.headers.setdefault(path, {})[name] = value
        elif isinstance(handle, zarr.Group):
            self.handles[path] = zarr_groups.with_attributes(handle, {name: value})
        else:
            self.handles[path] = handle.update_attributes({name: value})

    def new_group(self, path: KeyPath, header: Json) -> Handle:
        """Add a group."""
        version = self.handles[()].metadata.zarr_format
        return zarr.create_group(
            self._site(path), zarr_format=version, attributes={tree.HEADER: header}, overwrite=True
        )

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Add an array. By default its chunks are uncompressed runs of whole rows."""
        is_text = dtype.kind == "O"
        options = {"compressors": None, **self.options}
        if is_text or not shape or tree.ENCODED in attrs:
            options = {"compressors": options["compressors"]}
        if blank:  # Readers that skip chunks of zeros must agree.
            options.pop("fill_value", None)
        for name in ("chunks", "shards"):
            if isinstance(sizes := options.get(name), (int, tuple, list)):
                options[name] = zarr_chunks.given_chunks(sizes, shape, "shards" in options)
        if "shards" not in options:
            size = BLOCK_BYTES if options["compressors"] is None else _CODED_CHUNK_BYTES
            options.setdefault("chunks", zarr_chunks.default_chunks(shape, dtype, size))
        arguments: dict[str, Any] = {"shape": shape, "dtype": str if is_text else dtype, **options}
        arguments["zarr_format"] = self.handles[()].metadata.zarr_format
        if path in self.names and self.moves is None:  # Bad options must not cost the old array.
            zarr.create_array({}, **arguments)
        return zarr.create_array(self._site(path), attributes=attrs, overwrite=True, **arguments)

    def remove(self, path: KeyPath) -> None:
        """Remove an entry, or note it for the end of the transaction."""
        self.restructured = True
        for known in (self.headers, self.readers, self.plain):
            known.pop(path, None)
        if self.moves is not None and self._is_in_folder(path[:-1]):
            self.moves.discard(self._folder_of(path))
        else:
            del self.handle(path[:-1])[self.names[path]]


@pickled_as("zarr_driver")
def _reopened(
    store: Value,
    inner: str,
    writable: bool,
    codec: Codec,
    options: Mapping[str, Value],
    save_id: str | None = None,
) -> ZarrDriver:
    if isinstance(store, ZipStore):  # Its root need not be a group.
        store, inner = StorePath(store, inner), ""
    root = zarr_groups.open_root(store, "r+" if writable else "r")
    is_later = save_id not in (None, root.attrs.get(tree.SAVE_ID, ""))
    driver = ZarrDriver(root[inner] if inner and not is_later else root, None, options)
    driver.codec, driver.save_id = codec, save_id
    return driver
