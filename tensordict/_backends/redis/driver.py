"""The Redis driver: one string for each leaf, in the layout of PyPI's tensordict."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensordict._backends import catalog
from tensordict._backends.catalog import Group, Leaf, checked_shape
from tensordict._backends.codec import Values, is_pickle, tensor_from
from tensordict._backends.driver import Block, Contents, Driver, Region, Request, region_shape
from tensordict._backends.redis.link import Link
from tensordict._backends.redis.scripts import MANIFEST
from tensordict._backends.redis.space import ABSENT, Bytes, Call, Runs, Space, Stored
from tensordict._core.errors import MAX_DEPTH
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.blocks import bytes_of
from tensordict._io.classes import find_class
from tensordict._io.values import (
    DamagedDataError,
    Json,
    damaged,
    dtype_named,
    is_plain,
    parse_json,
)
from tensordict._pickle import pickled_as

Fields: TypeAlias = Mapping[str, str]

_HEADERS = ("__batch_size__", "__device__", "__tensorclass__", MANIFEST, "__type__")
_STACK_HEADERS = ("__count__", "__stack_dim__", "__inner_batch_size__")
_MAX_PADDED_BYTES = 256 * 2**20


class NoStoreError(KeyError, DamagedDataError):
    """There is no store with this id, or none any more."""


@pickled_as("RedisAddress")
class Address(NamedTuple):
    """Where a store lies, and how it is used."""

    link: Link
    prefix: str
    td_id: str
    backend: str
    cache_metadata: bool
    allow_pickle: bool | None


class Listing(NamedTuple):
    """What the server says of a store, at one moment."""

    headers: Mapping[str, str]
    manifest: Mapping[str, Json]
    leaves: Mapping[str, tuple[Fields, int]]  # The fields and the size of each, by name.


class Detail(NamedTuple):
    """Where a leaf lies. A `width` makes it a JSON list whose items are padded to that length."""

    stored: Stored
    width: int = 0


@pickled_as("RedisDriver")
class RedisDriver(Driver):
    """A store on Redis. Each read and each transaction is one step on the server.

    Attributes:
        device: The device that the store records, as text.
        may_be_absent: Whether no keys mean an empty store, and not one that has vanished.
        replaces: Whether the next transaction starts by removing whatever the server holds.
    """

    def __init__(self, address: Address) -> None:
        self.address: Address = address
        self.space: Space = Space(address.link, address.prefix, address.td_id)
        super().__init__(self.space.where, True, address.allow_pickle)
        self.root: Group = Group()
        self.device: str = ""
        self.may_be_absent: bool = False
        self.replaces: bool = False
        self.next_root: Group | None = None

    def __reduce__(self) -> tuple[Value, ...]:
        empty = {"root": self.root, "may_be_absent": True} if self.may_be_absent else {}
        return type(self), (self.address,), {"codec": self.codec, **empty}

    def close(self) -> None:
        """Close the connection."""
        self.address.link.close()

    def clear(self, empty: Group) -> None:
        """Remove the store from the server. This handle goes on as an empty one."""
        self.space.clear()
        self.root, self.may_be_absent = empty, True

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """Take the lease."""
        return self.space.leased()

    def is_current(self) -> bool:
        """Compare the token of the layout."""
        if self.replaces:
            return True
        return self.address.cache_metadata and self.space.look()[0] == self.space.layout

    # Describing.

    def load(self) -> Group:
        """Read the headers and the description of each leaf."""
        deadline = time.monotonic() + self.address.link.timeout
        while (found := self._list()) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Other writers kept changing the keys of {self.where}.")
        layout, listing = found
        if layout != ABSENT:
            try:
                self.root = self.describe(listing)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                if isinstance(error, DamagedDataError):
                    raise
                raise damaged(self.where, f"its description is faulty ({error!r:.200})") from None
            self.device, self.may_be_absent = listing.headers["__device__"], False
        elif not self.may_be_absent:
            raise NoStoreError(f"Found no data for {self.where}: it was removed, or never written.")
        self.space.layout = layout
        return self.root

    def _list(self) -> tuple[str, Listing] | None:
        """None if the layout changed between the two steps."""
        suffixes = (*_HEADERS, *_STACK_HEADERS)
        layout, (keys, *texts) = self.space.look(
            [("SMEMBERS", "__keys__"), *[("GET", s) for s in suffixes]]
        )
        headers = {
            s: _text(text) for s, text in zip(suffixes, texts, strict=True) if text is not None
        }
        manifest = parse_json(headers.get(MANIFEST, "{}"), self.where)
        if not isinstance(manifest, dict) or manifest.get("version", 1) != 1:
            raise damaged(self.where, f"{MANIFEST} is not a manifest of format version 1")
        # Leaves that PyPI's tensordict could not read are kept out of the set that it lists.
        names = sorted({*map(_text, keys), *map(str, manifest.get("unlisted", ()))})
        if manifest.get("listed") and not keys and layout != ABSENT:
            raise damaged(self.where, "its set __keys__ has vanished")
        asked = [
            command
            for name in names
            for command in (("HGETALL", f"m:{name}"), ("STRLEN", f"d:{name}"))
        ]
        again, replies = self.space.look(asked) if asked else (layout, [])
        fields = [{_text(k): _text(v) for k, v in reply.items()} for reply in replies[::2]]
        leaves = dict(zip(names, zip(fields, replies[1::2], strict=True), strict=True))
        return (layout, Listing(headers, manifest, leaves)) if again == layout else None

    def describe(self, listing: Listing) -> Group:
        """Build the catalog."""
        if "__type__" in listing.headers:
            raise IsStackError(f"{self.where} is a lazy stack.")
        shape = checked_shape(parse_json(listing.headers["__batch_size__"], self.where), self.where)
        root, known = self.skeleton(listing.manifest.get("groups", ()), shape)
        root.kind = root.kind or listing.headers.get("__tensorclass__")
        for name, (fields, size) in listing.leaves.items():
            path = self.path_of(name, known, listing)
            parent = root.find(path[:-1])
            batch = parent.shape if isinstance(parent, Group) else shape
            root.add(path, self._leaf(path, name, fields, size, batch))
        if (found := catalog.misfit(root, True)) is not None:
            raise damaged(self.place(found[0]), f"its shape does not start with {list(found[2])}")
        return ordered(root, known.values())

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

    def path_of(self, name: str, known: Mapping[str, KeyPath], listing: Listing) -> KeyPath:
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
            stored = Stored(name, numel(shape) * dtype.itemsize, segment)
            return Leaf(shape, dtype, False, True, Detail(stored))
        default = list(batch) if fields["encoding"] == "json_array" else []
        shape = checked_shape(
            parse_json(fields["rows"], place) if "rows" in fields else default, place
        )
        stored, width = (
            Stored(name, int(fields["size"]) if segment else size, segment),
            int(fields.get("width", 0)),
        )
        if len(shape) != 1 or stored.size != 1 + shape[0] * (width + 1):
            width = 0  # PyPI's tensordict does not keep the padding when it writes a row.
        return Leaf(shape, None, "metadata" in fields, width > 0, Detail(stored, width))

    # Reading.

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Fetch all regions in one round trip."""
        known: dict[tuple[Value, ...], Runs] = {}
        wanted: list[tuple[Stored, Runs]] = []
        for _, leaf, region in requests:
            alike = (id(region), leaf.shape, leaf.dtype, leaf.detail.width, leaf.detail.stored.size)
            if alike not in known:
                known[alike] = _runs_of(leaf, region)
            wanted.append((leaf.detail.stored, known[alike]))
        found = self.space.read(wanted) if wanted else []
        return [
            self._decode(*request, parts) for request, parts in zip(requests, found, strict=True)
        ]

    def _decode(self, path: KeyPath, leaf: Leaf, region: Region, parts: list[bytes]) -> Block:
        shape = region_shape(region, leaf.shape)
        if leaf.dtype is not None:
            return tensor_from(parts, shape, leaf.dtype, self.where)
        data = b"".join(parts)
        return self.codec.load(
            b"[" + data[:-1] + b"]" if leaf.partial else data, shape, self.place(path)
        )

    # Writing.

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Collect the writes, and send them as one call of a script."""
        self.next_root = None
        with self.space.transaction() as call:
            if self.replaces:
                self.space.purge(call)
            yield
            self.finish(call)
        if self.next_root is not None:
            self.root, self.may_be_absent, self.replaces = self.next_root, False, False

    @property
    def call(self) -> Call:
        """The transaction under way."""
        assert self.space.call is not None
        return self.space.call

    def finish(self, call: Call) -> None:
        """Record the new catalog, if there is one."""
        root = self.next_root
        if root is not None:
            call.add("SET", "__batch_size__", json.dumps(root.shape))
            self.put_headers(root, {"groups": groups_of(root), "listed": bool(root.leaves())})

    def put_headers(self, root: Group, manifest: Mapping[str, Json]) -> None:
        """Record what every kind of store has."""
        self.call.add("SET", MANIFEST, json.dumps({"version": 1, **manifest}))
        self.call.add("SET", "__device__", self.device)
        # PyPI's tensordict fails on any other class here. The manifest names those.
        if root.kind is not None and getattr(find_class(root.kind), "_is_tensorclass_", True):
            self.call.add("SET", "__tensorclass__", root.kind)

    def put_catalog(self, root: Group) -> None:
        """The groups are all in one manifest."""
        self.next_root = root

    def put_group(self, path: KeyPath, group: Group) -> None:
        """See `put_catalog`."""

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Pad a column of plain values, so that its rows can be read and written one by one."""
        old = self.root.find(path)
        name = old.detail.stored.name if isinstance(old, Leaf) else name_of(path)
        size, width = contents.nbytes, 0
        if contents.dtype is None:
            cells = _cells(contents.read()) if len(contents.shape) == 1 else None
            width = _width(cells, old.detail.width if isinstance(old, Leaf) else 0) if cells else 0
            if cells and width:
                contents.encoded = b"[" + _padded(cells, width) + b"]"
            size = len(self.to_bytes(path, contents))
        detail = Detail(self.space.stored(name, size), width)
        return Leaf(
            contents.shape, contents.dtype, contents.metadata, bool(contents.dtype or width), detail
        )

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Replace the string and the description of a leaf."""
        stored: Stored = leaf.detail.stored
        if isinstance(old := self.root.find(path), Leaf):
            self.remove(old.detail.stored)
        self.space.put(self.call, stored, pieces_of(contents))
        if leaf.dtype is not None:
            fields = {"shape": json.dumps(leaf.shape), "dtype": str(leaf.dtype)}
        else:
            plain = "json_array" if len(leaf.shape) == 1 else "json"
            fields = {
                "is_non_tensor": "1",
                "encoding": "pickle" if is_pickle(contents.encoded) else plain,
            }
            extra = {"rows": leaf.shape, "width": leaf.detail.width, "metadata": leaf.metadata}
            fields.update({name: json.dumps(value) for name, value in extra.items() if value})
        self.put_fields(stored, fields, True)

    def put_fields(self, stored: Stored, fields: Fields, listed: bool) -> None:
        """Describe a string."""
        if stored.segment:
            fields = {**fields, "segment": str(stored.segment), "size": str(stored.size)}
        self.call.add(
            "HSET", f"m:{stored.name}", *[text for pair in fields.items() for text in pair]
        )
        if listed:
            self.call.add("SADD", "__keys__", stored.name)

    def remove(self, stored: Stored) -> None:
        """Remove a string and its description."""
        for suffix in [f"m:{stored.name}", *[suffix for suffix, _ in stored.parts()]]:
            self.call.add("UNLINK", suffix)
        self.call.add("SREM", "__keys__", stored.name)

    def delete(self, path: KeyPath) -> None:
        """Remove a leaf."""
        if isinstance(old := self.root.find(path), Leaf):
            self.remove(old.detail.stored)

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """Whether the values fit the padded column."""
        cells = _cells(values)
        return cells is not None and max(map(len, cells)) <= leaf.detail.width

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Overwrite a region. A whole tensor is sent ahead, as a new one would be."""
        stored, runs = leaf.detail.stored, _runs_of(leaf, region)
        if leaf.dtype is None:
            end = b"]" if runs[-1] == stored.size else b","
            self.space.write(
                self.call, stored, runs, _padded(_cells(block) or [], leaf.detail.width) + end
            )
        elif runs == [0, stored.size]:
            self.space.put(self.call, stored, pieces_of(Contents.of(block)))
        else:
            self.space.write(self.call, stored, runs, bytes_of(block))


class IsStackError(DamagedDataError):
    """A plain store turned out to be a lazy stack."""


def name_of(path: KeyPath) -> str:
    """Join a path with dots. A part that holds one, or could be taken for a suffix, is escaped."""
    ends = [key.rpartition(":")[2] if ":" in key else "" for key in path]
    unsafe = [
        "." in key or end.isdigit() or end == "idx" for key, end in zip(path, ends, strict=True)
    ]
    return ".".join(map(catalog.stored_name, path, unsafe))


def groups_of(root: Group) -> list[Json]:
    """The groups of a tree, for a manifest."""
    return [[path, item.header()] for path, item in root.walk() if isinstance(item, Group)]


def ordered(root: Group, paths: Iterable[KeyPath]) -> Group:
    """Put the entries in the order of `paths`, and those that it lacks last."""
    ranks = {path: rank for rank, path in enumerate(paths)}
    for path, group in list(root.walk()):
        if isinstance(group, Group):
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


def byte_runs(shape: Shape, itemsize: int, region: Region, base: int = 0) -> Runs:
    """Where a region lies in an array in C order that starts at byte `base`."""
    ndim = len(region)
    while (
        ndim
        and isinstance(region[ndim - 1], slice)
        and region[ndim - 1] == slice(0, shape[ndim - 1], 1)
    ):
        ndim -= 1
    length = itemsize * numel(shape[ndim:])
    stride, starts = length, np.array([base])
    for dim in reversed(range(ndim)):
        item = region[dim]
        if isinstance(item, slice) and item.step == 1 and dim == ndim - 1:
            starts, length = starts + item.start * stride, (item.stop - item.start) * stride
        else:
            positions = (
                np.arange(item.start, item.stop, item.step) if isinstance(item, slice) else item
            )
            starts = (positions[:, None] * stride + starts).ravel()
        stride *= shape[dim]
    if len(starts) == 1:
        return [int(starts[0]), int(starts[0]) + length]
    gaps = starts[1:] != starts[:-1] + length
    firsts, lasts = starts[np.append(True, gaps)], starts[np.append(gaps, True)]
    runs: Runs = np.stack([firsts, lasts + length], 1).ravel().tolist()
    return runs


def _runs_of(leaf: Leaf, region: Region) -> Runs:
    if leaf.dtype is not None:
        return byte_runs(leaf.shape, leaf.dtype.itemsize, region)
    if leaf.partial:  # Each item is followed by a comma or the closing bracket.
        return byte_runs(leaf.shape, leaf.detail.width + 1, region, 1)
    return [0, leaf.detail.stored.size]


def _cells(values: Values) -> list[str] | None:
    items = values.tolist()
    return list(map(json.dumps, items)) if is_plain(items) else None


def _width(cells: list[str], old: int) -> int:
    """Room for longer values to come, or 0 if a few long ones would waste too much."""
    longest = max(map(len, cells))
    width = old if longest <= old <= 4 * longest + 16 else max(longest + longest // 2, 15)
    return width if width * len(cells) <= max(_MAX_PADDED_BYTES, 8 * sum(map(len, cells))) else 0


def _padded(cells: list[str], width: int) -> bytes:
    return ",".join([cell.ljust(width) for cell in cells]).encode()


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
