"""The half of the Zarr driver that reads. Importing it loads zarr."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath, ZipStore

from tensordict._backends import catalog
from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.driver import (
    Block,
    Region,
    check_room,
    region_shape,
)
from tensordict._backends.errors import ConflictError, stale
from tensordict._backends.files import tree, zarr_chunks, zarr_groups
from tensordict._backends.files.forms import NumpyArray
from tensordict._backends.files.tree import Handle, TreeDriver
from tensordict._backends.files.zarr_folder import ASIDE, MANIFESTS
from tensordict._backends.files.zarr_snapshot import Snapshot, SnapshotStore, lost_chunk
from tensordict._core.types import KeyPath, Value
from tensordict._io import atomic
from tensordict._io.values import (
    DamagedDataError,
    Json,
    PickleRefusedError,
    damaged,
)

REVISION = "__tensordict_revision__"  # Changes with the keys of a store that is no folder.
_REMOTE_SECONDS = 1.0  # How long a reader trusts the keys of a store on the network.


class ZarrReader(TreeDriver):
    """Describes and reads a Zarr group, and notices what others change.

    Attributes:
        path: The folder, if the store is one.
        snapshot: The save in that folder that this handle belongs to. None while it is being made.
        stamps: That of each manifest before it was read, by the path of its entry in the folder.
        summarized: The groups that have consolidated metadata, by their paths in the store.
        interrupted: The groups in which a killed writer has left an entry aside.
        save_id: If set, the only save that this handle may read.
    """

    def __init__(
        self, group: Handle, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> None:
        store = group.store
        path = zarr_groups.local_path(store)
        file = path or (str(store.path) if isinstance(store, ZipStore) else None)
        where = os.path.join(file, group.path).rstrip("/") if file else str(group.store_path)
        super().__init__(group, where, not group.read_only, allow_pickle, options)
        self.path: str | None = path and os.path.abspath(path).removesuffix(f"/{atomic.WORK}/ready")
        self.snapshot: Snapshot | None = None
        self.stamps: dict[str, object] = {}
        self.readers: dict[KeyPath, Handle] = {}
        self.plain: dict[KeyPath, bool] = {}
        self.summarized: dict[str, Handle] = {}
        self.interrupted: list[Path] = []
        self.save_id: str | None = None
        self.revision: Json = None
        self.trusted_until = 0.0
        self.uses_summary = self.outdated = self.was_forked = False

    # Other handles.

    def is_current(self) -> bool:
        """Only a reader can stay with a folder that was saved over."""
        top, snapshot = self.handles[()], self.snapshot
        if self.save_id not in (None, self.own_save_id):
            raise stale(self.where)
        if snapshot is not None:
            is_current = snapshot.has_same_keys()
            if snapshot.replaced and (self.writable or self.outdated):
                raise stale(self.where)
            return is_current and not self.outdated
        if self.path or isinstance(top.store, ZipStore) or time.monotonic() < self.trusted_until:
            return not self.outdated
        with self.reporting(()):
            is_current = bool(zarr_groups.reopened(top).attrs.get(REVISION) == self.revision)
        if is_current and zarr_groups.is_remote(top) and not self.writable:
            self.trusted_until = time.monotonic() + _REMOTE_SECONDS
        return is_current

    @property
    def own_save_id(self) -> str:
        """What tells this save from a later one in its place. Empty for another program's."""
        if self.snapshot is not None:
            return self.snapshot.save_id
        return str(self.attributes(self.handles[()]).get(tree.SAVE_ID, ""))

    def forked(self) -> None:
        """A zip file has one position, which a child must not share."""
        store = self.handles[()].store
        if isinstance(store, ZipStore) and not self.writable:
            self.outdated = self.was_forked = True

    def _check_array(self, path: KeyPath) -> None:
        """Notice an array that was replaced, also by a program that does not announce it."""
        snapshot, array = self._snapshot_of(path), self.handle(path).path
        if snapshot is None:
            return
        stamp = self._stamp_of(array)
        is_same = self.stamps.setdefault(array, stamp) == stamp
        if not is_same and (self.writable or not snapshot.was_replaced()):
            self.outdated = True
            raise ConflictError

    def _stamp_of(self, array: str) -> object:
        name = "zarr.json" if self.handles[()].metadata.zarr_format == 3 else ".zarray"
        return atomic.stamp(f"{self.handles[()].store.root}/{array}/{name}")

    # Describing.

    def load(self) -> Group:
        """Describe the tree, and hold on to its chunks. Start again if a writer gets in between."""
        if self.path is None:
            return self._load_once()
        earlier, failed_at = self.snapshot, None
        while True:
            snapshot = self.snapshot = Snapshot(self.path)
            if earlier is not None and earlier.save_id != snapshot.save_id:
                self.snapshot, earlier.replaced, self.outdated = earlier, True, True
                raise stale(self.where)
            try:
                root = self._load_once()
            except (OSError, ValueError):
                # It is damage only if it shows twice, while nobody changes the folder.
                state = snapshot.described, self.handles[()].store.root
                if state == failed_at and not snapshot.was_replaced() and snapshot.has_same_keys():
                    raise
                failed_at = state
            else:
                if not snapshot.was_replaced():
                    return root

    def _load_once(self) -> Group:
        self.readers, self.plain, self.stamps, self.interrupted = {}, {}, {}, []
        top = self._open_top()
        summary = top.metadata.consolidated_metadata
        self.revision = self.attributes(top).get(REVISION)
        self.uses_summary = self.path is None and self._needs_summary(top)
        root = self.describe(top if self.uses_summary else zarr_groups.without_summary(top))
        present = {handle.path for handle in self.handles.values()}
        for name in () if summary is None or self.aliases else summary.flattened_metadata:
            if f"{top.path}/{name}".lstrip("/") not in present:
                raise damaged(
                    self.where, f"its consolidated metadata lists {name!r}, which is missing"
                )
        arrays = {path: h for path, h in self.handles.items() if isinstance(h, zarr.Array)}
        for path, array in arrays.items():
            self._check_codecs(path, array)
        if self.snapshot is not None:
            self.snapshot.pin_below([array.path for array in arrays.values()])
        self.outdated = False
        return root

    def _open_top(self) -> Handle:
        old = self.handles[()]
        store, version = old.store, old.metadata.zarr_format
        if self.path is not None:
            store = LocalStore(atomic.current(self.path), read_only=store.read_only)
            self.handles[()], version = zarr_groups.moved(old, StorePath(store, old.path)), None
        elif self.was_forked:
            store, self.was_forked = zarr_groups.open_root(store.path, "r").store, False
        # A change of a group inside a folder outdates the summary of the root too.
        paths = {old.path, ""} if self.writable and self.path else {old.path}
        with self.reporting(()):
            groups = {path: zarr.Group.open(StorePath(store, path), version) for path in paths}
        self.summarized = {
            path: group
            for path, group in groups.items()
            if group.metadata.consolidated_metadata is not None
        }
        return groups[old.path]

    def _needs_summary(self, top: Handle) -> bool:
        """Whether to take the members from the summary, and not from listings of the store."""
        is_far = zarr_groups.is_remote(top) and not self.writable
        if top.path in self.summarized:
            return is_far or not zarr_groups.can_list(top)
        header = self.attributes(top).get(tree.HEADER)
        has_entries = bool(header.get("keys")) if isinstance(header, dict) else is_far
        if (has_entries or not top.store.supports_listing) and not zarr_groups.can_list(top):
            raise DamagedDataError(
                f"Found no entries in {self.where}: the store gives no listing of them, and has no "
                "consolidated metadata. Call zarr.consolidate_metadata on it where it lies."
            )
        return False

    def _check_codecs(self, path: KeyPath, array: Handle) -> None:
        metadata = array.metadata.to_dict()
        codecs = [metadata.get(field) for field in ("codecs", "filters", "compressor")]
        if "pickle" in json.dumps(codecs, default=repr).lower() and not self.codec.allow_pickle:
            raise PickleRefusedError(
                f"{self.place(path)} is encoded with pickle, which can run any code. Pass "
                "allow_pickle=True if you trust where it came from."
            )

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and arrays in a group. None may lead out of the folder."""
        group = self.handles[path]
        group = group if self.uses_summary else zarr_groups.without_summary(group)
        if self.path is None:
            return zarr_groups.members_of(group)
        folder, root = Path(group.store.root, group.path), Path(self.path).resolve()
        stamps = {name: self._stamp_of(f"{group.path}/{name}") for name in os.listdir(folder)}
        found = zarr_groups.members_of(group)
        if ASIDE in stamps:
            self.interrupted.append(folder)
            for name in set(os.listdir(folder / ASIDE)) - found.keys():
                stamps[name] = self._stamp_of(f"{group.path}/{ASIDE}/{name}")
                found[name] = group[f"{ASIDE}/{name}"]
        for name, member in found.items():
            if not Path(member.store.root, member.path).resolve().is_relative_to(root):
                raise damaged(self.place((*path, name)), f"it links to a place outside {root}")
            self.stamps[member.path] = stamps.get(name)
        return found

    def identity(self, group: Handle) -> Hashable:
        """Symbolic links can give a folder several names."""
        return Path(group.store.root, group.path).resolve() if self.path else str(group.path)

    def attributes(self, handle: Handle) -> Mapping[str, Json]:
        """All attributes."""
        attributes: Mapping[str, Json] = handle.metadata.attributes
        return attributes

    def name_of(self, key: str) -> str:
        """Escape what would be a path, a hidden file or a manifest."""
        unsafe = "/" in key or "\\" in key or key.startswith(".") or key in MANIFESTS
        return catalog.stored_name(key, unsafe)

    # Reading.

    def read(self, path: KeyPath, leaf: Leaf, region: Region) -> Block:
        """The chunks that were read are the array's only if it is still there afterwards."""
        try:
            return super().read(path, leaf, region)
        finally:
            self._check_array(path)

    def get(self, path: KeyPath, region: Region) -> NumpyArray:
        """Read part of an array."""
        array, snapshot = self.handle(path), self._snapshot_of(path)
        if snapshot is None or not self._is_plain(path):
            check_room(array.chunks, None, self, path)
            reader = self._reader(path)
            return np.asarray(reader.oindex[region] if region else reader[...])
        result = np.empty(region_shape(region, array.shape), array.dtype)
        for key, rows, part in zarr_chunks.by_chunk(array, region):
            data = snapshot.read(key)
            if data is None and self._is_complete(path):
                raise lost_chunk(self.place(path), key)
            if data is None:
                result[part] = array.fill_value
            else:
                chunk = zarr_chunks.plain_rows(array, key, data, self.place(path))
                result[part] = chunk[(rows, *region[1:])]
        return result

    def _snapshot_of(self, path: KeyPath) -> Snapshot | None:
        """None also for an array that is still being built in scratch space."""
        return self.snapshot if self.handle(path).store is self.handles[()].store else None

    def _is_plain(self, path: KeyPath) -> bool:
        if path not in self.plain:
            self.plain[path] = bool(self.path) and zarr_chunks.has_plain_chunks(self.handle(path))
        return self.plain[path]

    def _is_complete(self, path: KeyPath) -> bool:
        attributes = self.attributes(self.handle(path))
        return tree.EXTRA in attributes or tree.ENCODED in attributes

    def _reader(self, path: KeyPath) -> Handle:
        if path not in self.readers:
            array, snapshot = self.handle(path), self._snapshot_of(path)
            store = SnapshotStore(array.store, snapshot, self._is_complete(path), self.place(path))
            self.readers[path] = zarr_groups.moved(array, StorePath(store, array.path))
        return self.readers[path]
