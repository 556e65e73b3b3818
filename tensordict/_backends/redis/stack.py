"""A lazy stack on Redis: for each key, one string that joins the bytes of all members.

To the containers above, member `i` is an ordinary group with the key `str(i)`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordict._backends.catalog import MAX_ENTRIES, Group, Leaf, checked_shape
from tensordict._backends.codec import tensor_from, tensor_over
from tensordict._backends.driver import Block, Contents, Region, Request, check_room, region_shape
from tensordict._backends.errors import NoStoreError, StoreKindError
from tensordict._backends.redis.base import Address, Fields, StoreListing
from tensordict._backends.redis.driver import (
    RedisDriver,
    groups_of,
    name_of,
    ordered,
    pieces_of,
    segment_of,
)
from tensordict._backends.redis.runs import Runs, StoredBytes, byte_runs, extend, size_of
from tensordict._backends.redis.space import SMALL, Bytes, Fetch, ScriptCall
from tensordict._core.layout import as_names, numel
from tensordict._core.types import KeyPath
from tensordict._io.storages import bytes_of
from tensordict._io.stored_json import optional_text, schema_version_in
from tensordict._io.values import Json, damaged, dtype_named, parse_json
from tensordict._pickle import pickled_as


class MemberColumn(NamedTuple):
    """One key of all members. Those that lack it have None, and no bytes."""

    stored: StoredBytes
    leaves: list[Leaf | None]
    offsets: list[int]
    listed: bool  # Whether PyPI's tensordict can read it.


@pickled_as("RedisStackDriver")
class StackDriver(RedisDriver):
    """The members of a lazy stack. A Python value has a slot of `Leaf.detail` bytes."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.stack_dim: int = 0
        self.columns: dict[KeyPath, MemberColumn] = {}
        self.next_columns: dict[KeyPath, MemberColumn] = {}
        self.replaced: dict[KeyPath, dict[int, tuple[Leaf, Contents] | None]] = {}
        self.patches: list[tuple[KeyPath, Leaf, Region, Block]] = []

    def clear(self, empty: Group) -> None:
        """Remove the store from the server. This handle goes on with empty members."""
        super().clear(empty)
        self.columns = {}

    # Describing.

    def describe(self, listing: StoreListing) -> Group:
        """Build the catalog, with a group for each member."""
        headers, manifest = listing.headers, listing.manifest
        if headers.get("__type__") != "lazy_stack":
            if self.root.entries:  # This handle had a stack, which was saved over.
                raise StoreKindError(f"{self.where} is no longer a lazy stack.")
            raise NoStoreError(f"{self.where} is not a lazy stack. Open it with TensorDictStore.")
        count, self.stack_dim = int(headers["__count__"]), int(headers["__stack_dim__"])
        inner = checked_shape(parse_json(headers["__inner_batch_size__"], self.where), self.where)
        if not (0 <= count <= MAX_ENTRIES and 0 <= self.stack_dim <= len(inner)):
            raise damaged(
                self.where, f"it cannot have {count} members along dimension {self.stack_dim}"
            )
        trees = [
            self.skeleton(tree, tuple(tree[0][1]["batch_size"]))
            for tree in manifest.get("trees", ())
        ]
        known = {name: path for _, names in trees for name, path in names.items()}
        uses = manifest.get("members") or [0] * count
        trees = trees or [(Group(inner), {})]
        members = [trees[number][0].copy() for number, _ in zip(uses, range(count), strict=True)]
        columns = {}
        for name, (fields, _) in listing.leaves.items():
            path = self.path_of(name, known, listing)
            column = columns[path] = self._column(path, name, fields, count)
            for member, leaf in zip(members, column.leaves, strict=True):
                if leaf is not None:
                    member.add(path, leaf)
        self.columns = columns
        entries: dict[str, Group | Leaf] = {
            str(position): ordered(member, trees[number][1].values())
            for position, (member, number) in enumerate(zip(members, uses, strict=True))
        }
        dim_names = as_names([manifest.get("stack_dim_name")], 1)
        kind = optional_text(manifest.get("class")) or headers.get("__tensorclass__")
        return Group((count,), dim_names, kind, entries, schema_version=schema_version_in(manifest))

    def _column(self, path: KeyPath, name: str, fields: Fields, count: int) -> MemberColumn:
        place = self.place(path)
        leaves: list[Leaf | None]
        if "members" in fields:
            leaves = [
                item and _from_json(item, place) for item in parse_json(fields["members"], place)
            ]
        else:
            dtype = dtype_named(fields["dtype"], place)
            if fields.get("homogeneous") == "0":
                shapes = parse_json(fields["shapes"], place)
                leaves = [
                    Leaf(checked_shape(shape, place), dtype, partial=True) for shape in shapes
                ]
            else:
                shape = checked_shape(parse_json(fields["shape"], place), place)
                leaves = [Leaf(shape[1:], dtype, partial=True)] * min(shape[0], count + 1)
        if len(leaves) != count:
            raise damaged(place, f"it does not describe {count} members")
        offsets = _offsets(leaves)
        stored = StoredBytes(name, offsets[-1], segment_of(fields))
        return MemberColumn(stored, leaves, offsets, "members" not in fields)

    # Reading.

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Fetch all regions in one round trip. The small ones of a column come together."""
        runs: dict[tuple[KeyPath, int | None], Runs] = {}
        sizes: dict[tuple[KeyPath, int | None], int] = {}
        spans: dict[int, tuple[tuple[KeyPath, int | None], slice]] = {}
        # In the order of their bytes, which a leaf that is cut into segments needs.
        for number in sorted(range(len(requests)), key=lambda n: int(requests[n][0][0])):
            path, leaf, region = requests[number]
            own = self._runs(self.columns, path, leaf, region)
            size = size_of(own)
            bundle = path[1:], number if size >= SMALL else None
            extend(runs.setdefault(bundle, []), own)
            start = sizes.get(bundle, 0)
            sizes[bundle], spans[number] = start + size, (bundle, slice(start, start + size))
        fetched = self._fetch([(self.columns[key].stored, runs[key, n]) for key, n in runs])
        data, blocks = dict(zip(runs, fetched, strict=True)), []
        for number, (path, leaf, region) in enumerate(requests):
            bundle, span = spans[number]
            shape = region_shape(region, leaf.shape)
            if leaf.dtype is None:
                blocks.append(self.from_bytes(path, leaf, bytes(data[bundle][span])))
            elif bundle[1] is None:
                blocks.append(tensor_from(data[bundle][span], shape, leaf.dtype, self.where))
            else:
                blocks.append(tensor_over(data[bundle], shape, leaf.dtype))
        return blocks

    def read_alike(self, positions: list[int], leaves: dict[KeyPath, Leaf]) -> dict[KeyPath, Block]:
        """Stack the tensors that members, given in order, have in one shape and dtype."""
        wanted: list[tuple[StoredBytes, Runs]] = []
        for key, leaf in leaves.items():
            check_room((len(positions), *leaf.shape), leaf.dtype, self, key)
            column = self.columns[key]
            runs: Runs = []
            for position in positions:
                extend(runs, column.offsets[position : position + 2])
            wanted.append((column.stored, runs if numel(leaf.shape) else []))
        return {
            key: tensor_over(data, (len(positions), *leaf.shape), leaf.dtype)
            for (key, leaf), data in zip(leaves.items(), self._fetch(wanted), strict=True)
            if leaf.dtype is not None
        }

    def _fetch(self, wanted: list[tuple[StoredBytes, Runs]]) -> list[memoryview]:
        fetches = [Fetch(at, runs, np.empty(size_of(runs), np.uint8).data) for at, runs in wanted]
        if fetches:
            self.space.link.run(self.space.reading(fetches))
        return [fetch.into for fetch in fetches]

    def _runs(
        self, columns: dict[KeyPath, MemberColumn], path: KeyPath, leaf: Leaf, region: Region
    ) -> Runs:
        position = int(path[0])
        start, stop = columns[path[1:]].offsets[position : position + 2]
        if not region or leaf.dtype is None:
            return [start, stop]
        return byte_runs(leaf.shape, leaf.dtype.itemsize, region, start)

    # Writing. Nothing is sent until it is known which columns must be laid out anew.

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Collect the writes, and send them as one call of a script."""
        self.next_columns = self.columns
        try:
            with super().transaction():
                yield
        finally:
            self.replaced, self.patches = {}, []
        self.columns = self.next_columns

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Give a Python value its old slot if it fits, and else one with room to grow."""
        if contents.dtype is not None:
            return Leaf(contents.shape, contents.dtype, partial=True)
        size, old = len(self.to_bytes(path, contents)), self.root.find(path)
        fits = isinstance(old, Leaf) and old.dtype is None and size <= old.detail
        slot = old.detail if fits and isinstance(old, Leaf) else max(size + size // 2, 16)
        contents.encoded = contents.encoded.ljust(slot)
        return Leaf(contents.shape, None, contents.metadata, False, slot)

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Note the new leaf of one member."""
        self.replaced.setdefault(path[1:], {})[int(path[0])] = leaf, contents

    def put_group(self, path: KeyPath, group: Group) -> None:
        """A stack keeps no log."""

    def delete(self, path: KeyPath) -> None:
        """Note that a member has lost a leaf."""
        if isinstance(self.root.find(path), Leaf):
            self.replaced.setdefault(path[1:], {})[int(path[0])] = None

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Note a write to a region."""
        self.patches.append((path, leaf, region, block))

    def finish(self) -> None:
        """Send the columns that changed, the other writes and the new catalog."""
        root, call = self.next_root or self.root, self.call
        if self.next_root is not None:
            self.next_columns = dict(self.columns)
        for key, changes in self.replaced.items():
            self._replace(key, changes, len(root.entries))
        for path, leaf, region, block in self.patches:
            runs = self._runs(self.next_columns, path, leaf, region)
            self.space.write(call, self.next_columns[path[1:]].stored, runs, bytes_of(block))
        if self.next_root is not None:
            self._put_catalog(call, root)

    def _replace(
        self, key: KeyPath, changes: dict[int, tuple[Leaf, Contents] | None], count: int
    ) -> None:
        old = self.columns.get(key)
        if (
            old is not None
            and len(changes) < count
            and all(new and new[0] == old.leaves[n] for n, new in changes.items())
        ):
            for position, new in changes.items():
                data = b"".join(_pieces(new))
                self.space.write(self.call, old.stored, old.offsets[position : position + 2], data)
            return
        leaves: list[Leaf | None] = [None] * count if old is None else list(old.leaves)
        for position, new in changes.items():
            leaves[position] = new and new[0]
        kept = memoryview(b"")
        if old is not None:
            if any(leaf is not None and n not in changes for n, leaf in enumerate(leaves)):
                [kept] = self._fetch([(old.stored, [0, old.stored.size])])
            self.remove(old.stored)
            self.call.add("UNLINK", f"d:{old.stored.name}:idx")

        def pieces() -> Iterator[Bytes]:
            for position in range(count):
                if position in changes:
                    yield from _pieces(changes[position])
                elif old is not None:
                    yield kept[old.offsets[position] : old.offsets[position + 1]]

        if any(leaves):
            self._put_column(
                key, name_of(key) if old is None else old.stored.name, leaves, pieces()
            )
        else:
            self.next_columns.pop(key, None)

    def _put_column(
        self, key: KeyPath, name: str, leaves: list[Leaf | None], pieces: Iterator[Bytes]
    ) -> None:
        offsets, first = _offsets(leaves), leaves[0]
        stored = self.space.stored(name, offsets[-1])
        self.space.put(self.call, stored, pieces)
        shapes = [
            leaf.shape
            for leaf in leaves
            if leaf and first and leaf.dtype and leaf.dtype == first.dtype
        ]
        listed = len(shapes) == len(leaves)
        if first is not None and listed:
            alike = len(set(shapes)) == 1
            shape = json.dumps([len(leaves), *first.shape])
            fields = {
                "shape": shape,
                "dtype": str(first.dtype),
                "layout": "stack",
                "homogeneous": str(int(alike)),
            }
            if not alike:
                fields["shapes"] = json.dumps(shapes)
                self.call.add("SET", f"d:{name}:idx", np.array(offsets, "<i8").tobytes())
        else:
            fields = {
                "members": json.dumps([leaf and [leaf.to_json(), leaf.detail] for leaf in leaves])
            }
        self.put_fields(stored, fields, listed)
        self.next_columns[key] = MemberColumn(stored, leaves, offsets, listed)

    def _put_catalog(self, call: ScriptCall, root: Group) -> None:
        members = [member for member in root.entries.values() if isinstance(member, Group)]
        trees: dict[str, int] = {}
        uses = [trees.setdefault(json.dumps(groups_of(member)), len(trees)) for member in members]
        columns = self.next_columns.values()
        call.restructure()
        call.add("SET", "__type__", "lazy_stack")
        call.add("SET", "__count__", str(len(members)))
        call.add("SET", "__stack_dim__", str(self.stack_dim))
        call.add("SET", "__inner_batch_size__", json.dumps(members[0].shape))
        manifest = {
            "trees": [json.loads(tree) for tree in trees],
            "members": uses if len(trees) > 1 else None,
            "class": root.kind,
            **({"schema_version": root.schema_version} if root.schema_version != 1 else {}),
            "stack_dim_name": root.names and root.names[0],
            "listed": any(column.listed for column in columns),
            "unlisted": [column.stored.name for column in columns if not column.listed],
        }
        self.put_headers(root, manifest)


def _offsets(leaves: list[Leaf | None]) -> list[int]:
    def size(leaf: Leaf) -> int:
        return numel(leaf.shape) * leaf.dtype.itemsize if leaf.dtype else int(leaf.detail)

    return [0, *itertools.accumulate(0 if leaf is None else size(leaf) for leaf in leaves)]


def _pieces(new: tuple[Leaf, Contents] | None) -> Iterator[Bytes]:
    if new is not None:
        pieces = pieces_of(new[1])
        yield from [bytes(new[1].nbytes)] if pieces is None else pieces


def _from_json(item: Json, place: str) -> Leaf:
    text, slot = item
    leaf = Leaf.from_json(text, place)
    if leaf.dtype is not None:
        return Leaf(leaf.shape, leaf.dtype, partial=True)
    return Leaf(leaf.shape, None, leaf.metadata, False, checked_shape([slot], place)[0])
