"""One store whose rows lie in runs on several nodes. Each run, a shard, is an ordinary store.

A cluster makes a step atomic only within one slot. A row lies in one shard with all its entries,
so it is never torn. A call that is more than a write of rows takes the lease of each shard first.
One that changes whole entries is then prepared on all shards before any makes it, so that the next
handle can finish or undo what a killed writer has begun.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.codec import Values, tensor_over
from tensordict._backends.driver import Block, Contents, Region, Request, region_shape
from tensordict._backends.errors import ConflictError, NoStoreError, StoreKindError
from tensordict._backends.redis import scripts
from tensordict._backends.redis.base import Address, ServerDriver, StoreListing
from tensordict._backends.redis.driver import RedisDriver
from tensordict._backends.redis.link import Trips, side_by_side
from tensordict._backends.redis.space import SHARDS, Space, shard_ids
from tensordict._backends.staging import Stage
from tensordict._core.errors import ArgumentError, DimensionError
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.values import damaged
from tensordict._pickle import pickled_as

T = TypeVar("T")

MAX_SHARDS = 1024

_STEPS = [("LINDEX", scripts.PREPARED, "0"), ("HGET", "__version__", "step")]


@pickled_as("RedisShardedDriver")
class ShardedDriver(ServerDriver):
    """Its own keys only list the shards. A leaf with a shape is cut by row, and others are copied.

    Attributes:
        count: How many shards to make, if there are none yet.
        bounds: The first row of each shard, and the number of all rows.
        changes: What the transaction under way does to whole entries, given a shard's stage.
        patches: What it writes to the rows of each shard.
    """

    def __init__(self, address: Address, count: int = 1) -> None:
        super().__init__(address)
        self.count = count
        self.shards: list[RedisDriver] = []
        self.bounds: list[int] = [0]
        self.changes: list[Callable[[Stage, range], object]] = []
        self.patches: dict[int, dict[KeyPath, list[tuple[Region, Block]]]] = {}
        self.has_read = self.has_leases = self.outdated = False

    def pickled_state(self) -> dict[str, Value]:
        """An empty store makes its shards again."""
        return {**super().pickled_state(), "count": self.count}

    def close(self) -> None:
        """Close the connection to each node."""
        self._use([])
        super().close()

    def forked(self) -> None:
        """Become a new writer of each shard."""
        super().forked()
        self.has_leases = False
        for shard in self.shards:
            shard.forked()

    def clear(self, empty: Group) -> None:
        """Remove all shards."""
        super().clear(empty)
        self._use([])

    def _use(self, ids: list[str]) -> None:
        for shard in self.shards:
            shard.close()
        link, self.shards = self.address.link, []
        slots = link.follow_cluster() if ids else {}
        for number, td_id in enumerate(ids):
            branch = link.branch(self._key_of(td_id), slots)
            shard = RedisDriver(self.address._replace(link=branch, td_id=td_id))
            shard.where = shard.space.where = f"shard {number} of {self.where}"
            shard.codec, shard.device = self.codec, self.device
            self.shards.append(shard)

    def _key_of(self, td_id: str) -> str:
        return f"{self.address.prefix}:{{{td_id}}}"

    def _on_each(
        self, shards: Sequence[RedisDriver], trips: Callable[[Space], Trips[T]]
    ) -> list[T]:
        return side_by_side([(shard.space.link, trips(shard.space)) for shard in shards])

    # Describing.

    def is_current(self) -> bool:
        """A change of the keys reaches every shard, so the first speaks for all."""
        if self.replaces or self.outdated or not self.address.cache_metadata:
            return self.replaces
        spaces = [self.space, *[shard.space for shard in self.shards[:1]]]
        found = side_by_side([(space.link, space.looking()) for space in spaces])
        return all(layout == space.layout for (layout, _), space in zip(found, spaces, strict=True))

    def load(self) -> Group:
        """Start again if a save removes the shards meanwhile."""
        for _ in range(3):
            before = self.space.look()[0] if self.shards else None
            try:
                root = super().load()
            except NoStoreError:
                if before == self.space.look()[0]:
                    raise
            else:
                self.outdated = False
                return root
        return super().load()

    def describe(self, listing: StoreListing) -> Group:
        """Join the catalogs of the shards, once those agree."""
        if SHARDS not in listing.headers:
            raise StoreKindError(f"{self.where} has no shards.")
        ids = shard_ids(listing.headers[SHARDS], self.where)[: MAX_SHARDS + 1]
        if ids != [shard.address.td_id for shard in self.shards]:
            self._use(ids)
        self.count, self.bounds = len(ids), _bounds(listing.manifest["rows"], len(ids))
        deadline = time.monotonic() + self.address.link.timeout
        while time.monotonic() < deadline:
            looks = self._on_each(self.shards, lambda space: space.looking(_STEPS))
            if any(prepared for _, (prepared, _) in looks):
                self._settle()
                continue
            for shard, (layout, _) in zip(self.shards, looks, strict=True):
                if layout != shard.space.layout or not shard.root.shape:
                    shard.load()
            sizes = [shard.root.shape[:1] for shard in self.shards]
            first, *others = [_with_rows(shard.root, self.bounds[-1]) for shard in self.shards]
            fits = sizes == [(b - a,) for a, b in itertools.pairwise(self.bounds)]
            if fits and all(other == first for other in others):
                return first
            if looks == self._on_each(self.shards, lambda space: space.looking(_STEPS)):
                raise damaged(self.where, "its shards differ in their keys, shapes or dtypes")
        raise TimeoutError(f"Other writers kept changing the keys of {self.where}.")

    def _settle(self) -> None:
        """Wait for the writer of a prepared change. If it has died, finish or undo the change."""
        with self._leased(self.shards):
            looks = self._on_each(self.shards, lambda space: space.looking(_STEPS))
            made = {last for _, (_, last) in looks}
            for shard, (_, (prepared, _)) in zip(self.shards, looks, strict=True):
                if prepared and prepared in made:
                    shard.space.finish_prepared()
                elif prepared:
                    shard.space.link.send("UNLINK", shard.space.prefix + scripts.PREPARED)

    # Reading.

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Ask all shards at once. Each fills its own rows of a tensor."""
        self.has_read = True
        asked: dict[int, list[tuple[Request, memoryview | None]]] = {}
        cuts: dict[int, list[tuple[int, Region, slice]]] = {}  # Leaves often share their regions.
        blocks: list[Block] = []
        pending: list[tuple[Values, slice | tuple[()], Region, int, int]] = []
        for path, leaf, region in requests:
            if id(region) not in cuts:
                cuts[id(region)] = self._cut(region)
            shape = region_shape(region, leaf.shape)
            if leaf.dtype is not None:
                memory = np.empty((shape[0], numel(shape[1:]) * leaf.dtype.itemsize), np.uint8)
                blocks.append(tensor_over(memory.data, shape, leaf.dtype))
                for number, inner, part in cuts[id(region)]:
                    request = path, self._leaf_in(number, path), inner
                    asked.setdefault(number, []).append((request, memory[part].reshape(-1).data))
                continue
            blocks.append(np.empty(shape, object))
            for number, inner, rows in cuts[id(region)] if shape else self._any_shard(requests):
                own, batch = self._leaf_in(number, path), asked.setdefault(number, [])
                within = () if own.partial else inner
                pending.append((blocks[-1], rows if shape else (), within, number, len(batch)))
                batch.append(((path, own, inner if own.partial else ()), None))
        with self._noting_conflicts():
            trips = [(self.shards[n].space.link, self.shards[n].reading(asked[n])) for n in asked]
            found = dict(zip(asked, side_by_side(trips), strict=True))
        for block, at, within, number, position in pending:
            values = found[number][position]
            block[at or ...] = values[within] if within else values
        return blocks

    def _leaf_in(self, number: int, path: KeyPath) -> Leaf:
        leaf = self.shards[number].root.find(path)
        assert isinstance(leaf, Leaf)
        return leaf

    def _any_shard(self, requests: Sequence[Request]) -> list[tuple[int, Region, slice]]:
        """For a value of the whole batch, a shard that is asked anyway."""
        region = next((region for _, _, region in requests if region), ())
        return [(self._cut(region)[0][0], (), slice(0))]

    def _cut(self, region: Region) -> list[tuple[int, Region, slice]]:
        """For each shard of a region: its number, the region in it, and the rows of the block."""
        first = region[0] if region else slice(0, self.bounds[-1], 1)
        rows = range(first.start, first.stop, first.step) if isinstance(first, slice) else first
        cuts: list[tuple[int, Region, slice]] = []
        start = 0
        while start < len(rows):
            number = bisect.bisect_right(self.bounds, rows[start]) - 1
            low, high = self.bounds[number : number + 2]
            stop = bisect.bisect_left(rows, high, start)
            inner = (
                slice(rows[start] - low, rows[stop - 1] - low + 1, rows.step)
                if isinstance(rows, range)
                else rows[start:stop] - low
            )
            cuts.append((number, (inner, *region[1:]) if region else (), slice(start, stop)))
            start = stop
        return cuts

    @contextlib.contextmanager
    def _noting_conflicts(self) -> Iterator[None]:
        try:
            yield
        except ConflictError:
            self.outdated = True  # Any shard may be the cause, and not only the first.
            raise

    # Writing. The shards hear of it at the end of the transaction.

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Each shard finds its own form for Python values."""
        return Leaf(contents.shape, contents.dtype, contents.metadata, bool(contents.shape))

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """A shard whose column they do not fit rewrites that by itself."""
        return True

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Give each shard its rows, or the one value."""
        self.changes.append(
            lambda stage, rows: stage.put(path, contents.part(rows) if leaf.shape else contents)
        )

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Give each shard the group, with its own number of rows."""
        if self.shards and not self.replaces and group.shape[:1] != (self.bounds[-1],):
            raise DimensionError(
                f"The {self.bounds[-1]} rows of {self.where} are spread over shards, so its batch "
                f"size cannot become {list(group.shape)}. Save a copy with that batch size."
            )

        def change(stage: Stage, rows: range) -> None:
            stage.set_header(path, dataclasses.replace(group, shape=(len(rows), *group.shape[1:])))

        self.changes.append(change)

    def append_keys(self, path: KeyPath, group: Group, keys: Sequence[str]) -> None:
        """The shards may have been given new groups before new leaves."""
        if len(keys) > 1:
            self.put_group(path, group)

    def delete(self, path: KeyPath) -> None:
        """Remove an entry from each shard."""
        self.changes.append(lambda stage, _: stage.delete(path))

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Give each shard its rows of the block."""
        if not self.shards:  # They are made by this transaction.
            self.bounds = _bounds(leaf.shape[0], self.count)
        for number, inner, part in self._cut(region):
            self.patches.setdefault(number, {}).setdefault(path, []).append((inner, block[part]))

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """Take the lease of each shard, or that of the store while there are none."""
        return self._leased(self.shards) if self.shards and self.writable else super().reserved()

    @contextlib.contextmanager
    def _leased(self, shards: Sequence[RedisDriver]) -> Iterator[None]:
        """In the order of the shards, so that no two writers wait for each other."""
        with contextlib.ExitStack() as leases:
            if not self.has_leases:
                for shard in shards:
                    leases.enter_context(shard.space.leased())
                self.has_leases = True
                leases.callback(setattr, self, "has_leases", False)
            yield

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Collect the writes, and send each shard its own."""
        self.next_root, self.changes, self.patches, self.has_read = None, [], {}, False
        try:
            with self._noting_conflicts(), contextlib.ExitStack() as calls:
                for shard in self.shards:
                    calls.enter_context(shard.collecting())
                yield
                if self.shards:
                    self._commit()
                elif self.next_root is not None:
                    self._create(self.next_root)
        finally:
            self.changes, self.patches = [], {}
        self.committed()

    def _stage(self, number: int) -> None:
        """Turn the changes into the call of one shard."""
        shard, rows = self.shards[number], range(*self.bounds[number : number + 2])
        stage = Stage(shard, shard.root)
        for change in self.changes:
            change(stage, rows)
        for path, pieces in self.patches.get(number, {}).items():
            stage.write_regions(path, pieces)
        stage.flush()
        shard.finish()

    def _commit(self) -> None:
        for number in range(len(self.shards)) if self.changes else self.patches:
            self._stage(number)
        involved = [shard for shard in self.shards if shard.call.steps or shard.call.seen]
        if not any(shard.call.steps for shard in involved):
            return
        if len(involved) == 1 or not (self.changes or self.has_read):
            self._send(involved)  # After a conflict, writing the same rows again does no harm.
            return
        step = uuid.uuid4().hex if self.changes else ""
        with self._leased(involved):
            self._check(involved, step)
            for shard in involved:
                shard.call.is_prepared = bool(step)
            try:
                self._send(involved, step)
            except ConflictError:
                self.outdated = True
                raise TimeoutError(
                    f"The lease on {self.where} ran out during a write, which may have been made "
                    "on only some shards. Pass a longer timeout."
                ) from None

    def _check(self, shards: Sequence[RedisDriver], step: str) -> None:
        """Make sure that every shard will take its call."""
        script = scripts.PREPARE if step else scripts.CHECK
        try:
            side_by_side([(s.space.link, s.space.committing(s.call, script, step)) for s in shards])
        except Exception as error:
            if step and not self.address.link.is_lost(error):
                self._settle()
            raise

    def _send(self, shards: Sequence[RedisDriver], step: str = "") -> None:
        side_by_side([(shard.space.link, shard.committing(step)) for shard in shards])

    def _create(self, root: Group) -> None:
        """Fill new shards that nobody knows of, and then name them in one step."""
        rows = _check_rows(root.shape, self.count)
        self.bounds = _bounds(rows, self.count)
        ids = self._spread_ids()
        if not self.replaces:  # A handle that was cleared changes only what it adds to.
            self.put_group((), root)
        with self.space.collecting() as call:
            if self.replaces:
                self.space.purge(call)
            self.space.announce_shards(call, ids)
            call.add("SET", "__type__", "sharded")
            call.add("SET", "__device__", self.device)
            call.add("SET", SHARDS, json.dumps(ids))
            call.add("SET", scripts.MANIFEST, json.dumps({"version": 2, "rows": rows}))
            call.restructure()
            try:
                self._use(ids)
                for number, shard in enumerate(self.shards):
                    with shard.collecting():
                        self._stage(number)
                        self._send([shard])
                self.space.commit(call)
            except BaseException as error:
                self._use([])
                if self.space.layout != call.next_layout and not self.address.link.is_lost(error):
                    self.space.remove_shards(ids)
                raise

    def _spread_ids(self) -> list[str]:
        """New ids whose slots lie on the primaries in turn."""
        link, prefix = self.address.link, self.address.prefix
        slots, save = link.follow_cluster(), uuid.uuid4().hex[:12]
        primaries = [*sorted(set(slots.values()))] if slots else [None]
        if len(primaries) > 1 and "}" in prefix.partition("{")[2]:
            raise ArgumentError(
                f"The braces in prefix={prefix!r} tie all shards to one node. Leave them out."
            )
        candidates = (f"{save}.{number}/{self.address.td_id}" for number in itertools.count())
        return [
            next(td_id for td_id in candidates if link.owner(self._key_of(td_id), slots) == primary)
            for primary in itertools.islice(itertools.cycle(primaries), self.count)
        ]


def check_count(count: object) -> int:
    """Validate the argument `shards`."""
    if (
        not isinstance(count, (int, np.integer))
        or isinstance(count, bool)
        or not 0 < count <= MAX_SHARDS
    ):
        raise ArgumentError(f"shards must be an int from 1 to {MAX_SHARDS}, but got {count!r}.")
    return int(count)


def _check_rows(shape: Shape, count: int) -> int:
    if not shape or shape[0] < count:
        raise DimensionError(
            f"Each of the {count} shards needs a row of the first batch dimension, but the batch "
            f"size is {list(shape)}. Give a batch size, or fewer shards."
        )
    return shape[0]


def _bounds(rows: int, count: int) -> list[int]:
    return [rows * number // count for number in range(count + 1)]


def _with_rows(group: Group, rows: int) -> Group:
    """The catalog of a shard, as that of the whole store."""
    entries: dict[str, Group | Leaf] = {}
    for key, item in group.entries.items():
        if isinstance(item, Group):
            entries[key] = _with_rows(item, rows)
        else:
            shape = item.shape and (rows, *item.shape[1:])
            entries[key] = Leaf(shape, item.dtype, item.metadata, bool(shape))
    return dataclasses.replace(group, shape=(rows, *group.shape[1:]), entries=entries)
