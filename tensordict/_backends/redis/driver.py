"""The Redis driver: one string for each leaf, in the layout of PyPI's tensordict."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensordict._backends import catalog
from tensordict._backends.catalog import Group, Leaf, checked_shape
from tensordict._backends.codec import Values, is_pickle, tensor_over
from tensordict._backends.driver import Block, Contents, Region, Request, region_shape
from tensordict._backends.errors import StoreKindError
from tensordict._backends.redis import columns, log
from tensordict._backends.redis.base import Address, Fields, ServerDriver, StoreListing
from tensordict._backends.redis.link import Trips
from tensordict._backends.redis.runs import Runs, StoredBytes, byte_runs, size_of
from tensordict._backends.redis.scripts import MANIFEST
from tensordict._backends.redis.space import Bytes, Fetch
from tensordict._core.errors import MAX_DEPTH
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.classes import find_class
from tensordict._io.storages import bytes_of
from tensordict._io.stored_json import checked
from tensordict._io.values import Json, damaged, dtype_named, parse_json
from tensordict._pickle import pickled_as


class Placement(NamedTuple):
    """Where a leaf lies. A `width` makes it a column whose items are padded to that length."""

    stored: StoredBytes
    width: int = 0


@pickled_as("RedisDriver")
class RedisDriver(ServerDriver):
    """A store in one slot. Each read and each transaction is one step on the server.

    Attributes:
        changes: Those of the transaction under way, for the log.
        log: The state of the log on the server, and `next_log` that after the transaction.
    """

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.changes: list[log.Change] = []
        self.log = self.next_log = log.LogState()

    def clear(self, empty: Group) -> None:
        """The next change writes a manifest."""
        super().clear(empty)
        self.log = log.LogState()

    # Describing.

    def describe(self, listing: StoreListing) -> Group:
        """Build the catalog."""
        if "__type__" in listing.headers:
            is_stack = listing.headers["__type__"] == "lazy_stack"
            raise StoreKindError(f"{self.where} {'is a lazy stack' if is_stack else 'has shards'}.")
        shape = checked_shape(parse_json(listing.headers["__batch_size__"], self.where), self.where)
        changes = log.changes_in(listing.steps, self.where)
        groups = log.headers_after(listing.manifest.get("groups", ()), changes)
        root, known = self.skeleton(groups, shape)
        root.kind = root.kind or listing.headers.get("__tensorclass__")
        for name, (fields, size) in listing.leaves.items():
            path = self.path_of(name, known, listing)
            parent = root.find(path[:-1])
            batch = parent.shape if isinstance(parent, Group) else shape
            root.add(path, self._leaf(path, name, fields, size, batch))
        if (found := catalog.misfit(root, True)) is not None:
            raise damaged(self.place(found[0]), f"its shape does not start with {list(found[2])}")
        size = len(listing.headers[MANIFEST]) if listing.manifest.get("log") else 0
        self.log = log.LogState.beside(size).after(listing.steps)
        return ordered(root, known.values())

    def load_changes(self, root: Group) -> Mapping[KeyPath, Group] | None:
        """Read the steps of the log that this handle has missed, if they are still there."""
        if root is not self.root or self.log.room <= 0 or not self.address.cache_metadata:
            return None
        layout, [steps] = self.space.look([("LRANGE", log.KEY, str(self.log.length), "-1")])

        def leaf_at(path: KeyPath, stored: Json, parent: Group) -> Leaf:
            name, fields, size = stored
            return self._leaf(self.checked(path), name, fields, size, parent.shape)

        with checked(self.where):
            if not log.leads(steps, self.space.layout, layout, self.where):
                return None
            groups = log.groups_after(root, log.changes_in(steps, self.where), leaf_at, self.where)
        self.root, self.space.layout, self.log = groups[()], layout, self.log.after(steps)
        return groups

    def skeleton(self, groups: Iterable[Json], shape: Shape) -> tuple[Group, dict[str, KeyPath]]:
        """The groups of a manifest, and the paths that they list, by name."""
        root, known = Group(shape), {}
        for parts, header in groups:
            path, group = self.checked(tuple(parts)), Group.from_header(header, self.where)
            if path:
                root.add(path, group)
            else:
                root = group
            known.update({name_of((*path, key)): (*path, key) for key in header["keys"]})
        catalog.impose(root, shape)
        return root, known

    def path_of(self, name: str, known: Mapping[str, KeyPath], listing: StoreListing) -> KeyPath:
        """The path of a leaf. One that no manifest lists is split at its dots, if that can be."""
        if not listing.leaves[name][0]:
            raise damaged(self.where, f"the key {self.space.prefix}m:{name} has vanished")
        parts = name.split(".")
        through_leaf = any(".".join(parts[:n]) in listing.leaves for n in range(1, len(parts)))
        return known.get(name) or self.checked((name,) if through_leaf else tuple(parts))

    def checked(self, path: KeyPath) -> KeyPath:
        """Validate a path that the server gave."""
        if len(path) > MAX_DEPTH + 1 or not all(isinstance(key, str) for key in path):
            raise damaged(self.where, f"{path!r:.60} is not a key of at most {MAX_DEPTH} levels")
        return path

    def _leaf(self, path: KeyPath, name: str, fields: Fields, size: int, batch: Shape) -> Leaf:
        place, segment = self.place(path), segment_of(fields)
        if fields.get("is_non_tensor") != "1":
            shape = checked_shape(parse_json(fields["shape"], place), place)
            dtype = dtype_named(fields["dtype"], place)
            stored = StoredBytes(name, numel(shape) * dtype.itemsize, segment)
            return Leaf(shape, dtype, False, True, Placement(stored))
        default = list(batch) if fields["encoding"] == "json_array" else []
        shape = checked_shape(
            parse_json(fields["rows"], place) if "rows" in fields else default, place
        )
        stored, width = (
            StoredBytes(name, int(fields["size"]) if segment else size, segment),
            int(fields.get("width", 0)),
        )
        if not shape or stored.size != columns.size_of_column(shape, width):
            width = 0  # PyPI's tensordict does not keep the padding when it writes a row.
        return Leaf(shape, None, "metadata" in fields, width > 0, Placement(stored, width))

    # Reading.

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Fetch all regions in one round trip."""
        trips = self.reading([(request, None) for request in requests])
        return self.space.link.run(trips) if requests else []

    def reading(self, requests: Sequence[tuple[Request, memoryview | None]]) -> Trips[list[Block]]:
        """Read regions. The bytes of one that comes with memory go there, and it gives None."""
        known: dict[tuple[Value, ...], tuple[Runs, int]] = {}
        fetches: list[Fetch] = []
        for (_, leaf, region), into in requests:
            alike = (id(region), leaf.shape, leaf.dtype, leaf.detail.width, leaf.detail.stored.size)
            if alike not in known:
                runs = _runs_of(leaf, region)
                known[alike] = runs, size_of(runs)
            runs, size = known[alike]
            memory = np.empty(size, np.uint8).data if into is None else into
            fetches.append(Fetch(leaf.detail.stored, runs, memory))
        yield from self.space.reading(fetches)
        return [
            self._decode(*request, fetch.into) if into is None else None
            for (request, into), fetch in zip(requests, fetches, strict=True)
        ]

    def _decode(self, path: KeyPath, leaf: Leaf, region: Region, data: memoryview) -> Block:
        shape = region_shape(region, leaf.shape)
        if leaf.dtype is not None:
            return tensor_over(data, shape, leaf.dtype)
        if not leaf.partial:
            return self.codec.load(bytes(data), shape, self.place(path))
        text = columns.from_cells(np.asarray(data), leaf.shape, leaf.detail.width)
        return self.codec.load(text, (numel(shape),), self.place(path)).reshape(shape)

    # Writing.

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Collect the writes, and send them as one call of a script."""
        with self.collecting():
            yield
            self.finish()
            self.space.commit(self.call)
        self.committed()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Start a transaction. `finish` and `committing` end it."""
        self.next_root, self.changes, self.next_log = None, [], self.log
        with self.space.collecting() as call:
            if self.replaces:
                self.space.purge(call)
            yield

    def committing(self, step: str) -> Trips[None]:
        """Send the call of a shard."""
        if step or self.call.steps:
            yield from self.space.committing(self.call, step=step)
        self.committed()

    def committed(self) -> None:
        """Count what was added to the log."""
        super().committed()
        self.log = self.next_log

    def finish(self) -> None:
        """Record the new catalog, if there is one."""
        root, call = self.next_root, self.call
        if root is None:
            return
        call.add("SET", "__batch_size__", json.dumps(root.shape))
        step = log.step(self.space.layout, call.restructure(), self.changes)
        if len(step) <= self.log.room:
            call.add("RPUSH", log.KEY, step)
            self.next_log = self.log.after([step])
            return
        call.add("UNLINK", log.KEY)
        manifest = {"groups": groups_of(root), "listed": bool(root.leaves()), "log": True}
        self.next_log = log.LogState.beside(self.put_headers(root, manifest))

    def put_headers(self, root: Group, manifest: Mapping[str, Json]) -> int:
        """Record what every kind of store has, and give the size of the manifest."""
        text = json.dumps({"version": 1, **manifest})
        self.call.add("SET", MANIFEST, text)
        self.call.add("SET", "__device__", self.device)
        # PyPI's tensordict fails on any other class here. The manifest names those.
        if root.kind is not None and getattr(find_class(root.kind), "_is_tensorclass_", True):
            self.call.add("SET", "__tensorclass__", root.kind)
        return len(text)

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Note a header for the log."""
        self.changes.append(("group", path, group.header()))

    def append_keys(self, path: KeyPath, group: Group, keys: Sequence[str]) -> None:
        """Note the keys for the log."""
        self.changes.append(("keys", path, list(keys)))

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Pad a column of plain values, so that its rows can be read and written one by one."""
        old, shape = self.root.find(path), contents.shape
        name = old.detail.stored.name if isinstance(old, Leaf) else name_of(path)
        size, width = contents.nbytes, 0
        if contents.dtype is None:
            width = columns.width_for(contents, old.detail.width if isinstance(old, Leaf) else 0)
            size = (
                columns.size_of_column(shape, width)
                if width
                else len(self.to_bytes(path, contents))
            )
        placement = Placement(self.space.stored(name, size), width)
        partial = bool(contents.dtype or width)
        return Leaf(shape, contents.dtype, contents.metadata, partial, placement)

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Replace the string and the description of a leaf."""
        stored: StoredBytes = leaf.detail.stored
        if isinstance(old := self.root.find(path), Leaf):
            self.remove(old.detail.stored)
        width = leaf.detail.width
        pieces = columns.pieces_of(contents, width) if width else pieces_of(contents)
        self.space.put(self.call, stored, pieces)
        if leaf.dtype is not None:
            fields = {"shape": json.dumps(leaf.shape), "dtype": str(leaf.dtype)}
        else:
            plain = "json_array" if len(leaf.shape) == 1 else "json"
            fields = {
                "is_non_tensor": "1",
                "encoding": "pickle" if not width and is_pickle(contents.encoded) else plain,
            }
            extra = {"rows": leaf.shape, "width": width, "metadata": leaf.metadata}
            fields.update({name: json.dumps(value) for name, value in extra.items() if value})
        described = self.put_fields(stored, fields, True)
        if leaf != old:
            self.changes.append(("leaf", path, (stored.name, described, stored.size)))

    def put_fields(self, stored: StoredBytes, fields: Fields, listed: bool) -> Fields:
        """Describe a string, and give all its fields."""
        if stored.segment:
            fields = {**fields, "segment": str(stored.segment), "size": str(stored.size)}
        self.call.add(
            "HSET", f"m:{stored.name}", *[text for pair in fields.items() for text in pair]
        )
        if listed:
            self.call.add("SADD", "__keys__", stored.name)
        return fields

    def remove(self, stored: StoredBytes) -> None:
        """Remove a string and its description."""
        for suffix in [f"m:{stored.name}", *[suffix for suffix, _ in stored.parts()]]:
            self.call.add("UNLINK", suffix)
        self.call.add("SREM", "__keys__", stored.name)

    def delete(self, path: KeyPath) -> None:
        """Remove a leaf or a group."""
        if isinstance(old := self.root.find(path), Leaf):
            self.remove(old.detail.stored)
        self.changes.append(("removal", path, None))

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """Whether the values fit the padded column."""
        items = columns.items_of(values)
        return items is not None and max(map(len, items)) <= leaf.detail.width

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Overwrite a region. A whole tensor is sent ahead, as a new one would be."""
        stored, runs = leaf.detail.stored, _runs_of(leaf, region)
        if leaf.dtype is None:
            cells = columns.to_cells(block, leaf.shape, leaf.detail.width, region)
            self.space.write(self.call, stored, runs, cells)
        elif runs == [0, stored.size]:
            self.space.put(self.call, stored, pieces_of(Contents.of(block)))
        else:
            self.space.write(self.call, stored, runs, bytes_of(block))


def name_of(path: KeyPath) -> str:
    """Join a path with dots. A part that holds one, or could be taken for a suffix, is escaped."""
    ends = [key.rpartition(":")[2] if ":" in key else "" for key in path]
    unsafe = [
        "." in key or end.isdigit() or end == "idx" for key, end in zip(path, ends, strict=True)
    ]
    return ".".join(map(catalog.stored_name, path, unsafe))


def groups_of(root: Group) -> list[Json]:
    """The groups of a tree, for a manifest."""
    return [[path, group.header()] for path, group in root.groups().items()]


def ordered(root: Group, paths: Iterable[KeyPath]) -> Group:
    """Put the entries in the order of `paths`, and those that it lacks last."""
    ranks = {path: rank for rank, path in enumerate(paths)}
    for path, group in root.groups().items():
        keys = sorted(group.entries, key=lambda key: ranks.get((*path, key), len(ranks)))
        group.entries = {key: group.entries[key] for key in keys}
    return root


def segment_of(fields: Fields) -> int:
    """The size of the strings that a leaf is cut into, or 0."""
    segment = int(fields.get("segment", 0))
    if segment and segment < 2**19:
        raise ValueError(f"a segment cannot have {segment} bytes")
    return segment


def pieces_of(contents: Contents) -> Iterable[Bytes] | None:
    """The bytes of a prepared leaf, or None for zeros."""
    if contents.dtype is None:
        return [contents.encoded]
    return contents.fetch and (bytes_of(block) for _, block in contents.blocks())


def _runs_of(leaf: Leaf, region: Region) -> Runs:
    if leaf.dtype is not None:
        return byte_runs(leaf.shape, leaf.dtype.itemsize, region)
    if leaf.partial:
        return columns.runs_of(leaf.shape, leaf.detail.width, region)
    return [0, leaf.detail.stored.size]
