"""The keys of one store on Redis: reading them in one step, and changing them in one step."""

from __future__ import annotations

import contextlib
import json
import random
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tensordict._backends.driver import BLOCK_BYTES
from tensordict._backends.errors import ConflictError
from tensordict._backends.redis import scripts
from tensordict._backends.redis.link import Command, ServerLink, Trips
from tensordict._backends.redis.runs import Runs, StoredBytes, batches, pairs
from tensordict._core.types import Value
from tensordict._io.values import damaged, parse_json

Bytes: TypeAlias = bytes | bytearray | memoryview

ABSENT = "absent"
SHARDS = "__shards__"
SMALL = 2**16  # Lua copies each string, so a longer leaf is sent ahead of the script.
UPLOAD_SECONDS = 86_400

_ANY = "*"
_LONG_RUN = 2**12  # From here on a command of its own is faster than a copy through Lua.
_NEVER_SPLIT = 2**20  # The lowest limit on a string that a server can have.
_ONE_STEP_BYTES = 32 * 2**20  # redis-py holds a reply twice, so a longer read goes in rounds.
_ROUND_BYTES = 4 * 2**20
_STRAY_SHARDS = "upload:shards:"


class Fetch(NamedTuple):
    """Bytes to read, and the memory that takes them."""

    stored: StoredBytes
    runs: Runs
    into: memoryview


class ScriptCall:
    """The keys, the arguments and the plan of one call of a script.

    Attributes:
        seen: The version of each leaf that was read, which must not have changed.
        changed: The leaves whose version goes up.
        next_layout: The new token, if keys, shapes or dtypes change.
        retired: The ids of shards to remove once this call has replaced their store.
        is_prepared: Whether another writer may finish it, and then needs its uploads.
    """

    def __init__(self, space: Space) -> None:
        self.prefix = space.prefix
        self.keys = {suffix: number for number, suffix in enumerate(scripts.FIXED_KEYS, 1)}
        self.arguments: list[Bytes | str] = []
        self.sizes: dict[int, int] = {}
        self.steps: list[list[Value]] = []
        self.uploads: list[str] = []
        self.seen: dict[str, str] = {}
        self.changed: set[str] = set()
        self.created: set[str] = set()
        self.next_layout: str | None = None
        self.retired: list[str] = []
        self.is_prepared = False

    def key(self, suffix: str, size: int | None = None) -> int:
        """The number of a key. With a size, the call fails unless its string is that long."""
        number = self.keys.setdefault(suffix, len(self.keys) + 1)
        if size is not None and suffix not in self.created:
            self.sizes[number] = size
        return number

    def argument(self, data: Bytes | str) -> int:
        """The number of a new argument."""
        self.arguments.append(data)
        return len(self.arguments) + 1

    def add(self, command: str, suffix: str, *arguments: Bytes | str) -> None:
        """Add a command on one key."""
        self.steps.append([command, self.key(suffix), *map(self.argument, arguments)])

    def restructure(self) -> str:
        """Give the layout a new token, so that other handles catch up."""
        self.next_layout = uuid.uuid4().hex
        return self.next_layout

    def command(self, script: str, **plan: Value) -> Command:
        """The command that makes this call."""
        text = json.dumps({**plan, "sizes": list(self.sizes.items()), "steps": self.steps})
        keys = [self.prefix + suffix for suffix in self.keys]
        arguments = () if script is scripts.CHECK else self.arguments
        return "EVAL", script, len(keys), *keys, text, *arguments


class Space:
    """The keys that start with `<prefix>:{<td_id>}:`, which a cluster keeps on one node.

    Attributes:
        layout: The token that the server had when the catalog was read. It changes with each
            change of a key, a shape or a dtype.
        call: The writes of the transaction under way.
        writer: Who holds a lease or made a write.
        sequence: The number of this writer's last write.
    """

    def __init__(self, link: ServerLink, prefix: str, td_id: str) -> None:
        self.link, self.common_prefix = link, prefix
        self.prefix = f"{prefix}:{{{td_id}}}:"
        self.where = f"the store {td_id!r} (prefix {prefix!r}) on {link}"
        self.layout = ABSENT
        self.forked()

    def forked(self) -> None:
        """Become a new writer. A process id would not do, since the system hands it out again."""
        self.writer, self.sequence = uuid.uuid4().hex, 0
        self.call: ScriptCall | None = None

    # Reading.

    def looking(self, commands: Sequence[Command] = ()) -> Trips[tuple[str, list[Value]]]:
        """The server's layout token, and the replies to commands on suffixes at that moment."""
        call = ScriptCall(self)
        call.steps = [[name, call.key(suffix), *rest] for name, suffix, *rest in commands]
        [(layout, *replies)] = yield [call.command(scripts.LOOK)]
        return layout.decode(), replies

    def look(self, commands: Sequence[Command] = ()) -> tuple[str, list[Value]]:
        """Make the trip of `looking`."""
        return self.link.run(self.looking(commands))

    def reading(self, fetches: Sequence[Fetch]) -> Trips[None]:
        """Read what the store holds at one moment. A transaction then depends on it."""
        is_long = sum(len(fetch.into) for fetch in fetches) > _ONE_STEP_BYTES
        watches = is_long or self.call is not None
        names = list({fetch.stored.name for fetch in fetches}) if watches else []
        if is_long:
            first, *others = rounds = list(_rounds(fetches))
            versions = yield from self._step(first, names)
            for later in others:
                if (yield from self._step(later, names)) != versions:
                    # Rounds could go on failing for as long as others write. One step cannot.
                    versions = yield from self._step([f for r in rounds for f in r], names)
                    break
        else:
            versions = yield from self._step(fetches, names)
        if self.call is not None:
            for name, version in zip(names, versions, strict=True):
                self.call.seen.setdefault(name, version.decode())

    def _step(
        self, fetches: Sequence[Fetch], names: list[str], by_script: bool = False
    ) -> Trips[list[bytes]]:
        """Read in one atomic step, and give the versions of the leaves `names`."""
        call = ScriptCall(self)
        direct: list[Command] = []
        lists: dict[int, tuple[Runs, int]] = {}  # By identity: leaves often share their runs.
        pieces: list[list[tuple[bool, int]]] = []
        for stored, all_runs, into in fetches:
            pieces.append([])
            for (suffix, size), runs in stored.split(all_runs):
                key = call.key(suffix, size)
                if runs and len(into) >= _LONG_RUN * len(all_runs) // 2 and not by_script:
                    for start, stop in pairs(runs):
                        pieces[-1].append((True, len(direct)))
                        direct.append(("GETRANGE", self.prefix + suffix, start, stop - 1))
                    continue
                if id(runs) not in lists:
                    lists[id(runs)] = runs, call.argument(_inclusive(runs))
                pieces[-1].append((False, len(call.steps)))
                call.steps.append([key, lists[id(runs)][1]])
        try:
            reply, *large = yield [
                call.command(scripts.READ, layout=self.layout, names=names),
                *direct,
            ]
        except self.link.redis.exceptions.OutOfMemoryError:
            if by_script:
                raise
            return (yield from self._step(fetches, names, by_script=True))  # It refuses MULTI.
        versions, small = self._checked(reply, call)
        for fetch, own in zip(fetches, pieces, strict=True):
            done = 0
            for is_direct, number in own:
                data = (large if is_direct else small)[number]
                fetch.into[done : done + len(data)] = data
                done += len(data)
        return list(versions)

    def _checked(self, reply: list[Value], call: ScriptCall) -> list[Value]:
        status, *rest = reply
        if status == b"conflict":
            raise ConflictError
        if status == b"size":
            self.layout = "outdated"  # A writer that keeps no token may have replaced the entry.
            key, found = self.prefix + list(call.keys)[rest[0] - 1], rest[1]
            state = f"has {found} bytes, and not {call.sizes[rest[0]]}" if found else "has vanished"
            raise damaged(self.where, f"the key {key!r} {state}")
        if status == b"upload":
            raise RuntimeError(
                f"Nothing was written to {self.where}: the data that was sent ahead is gone. The "
                "server may be short of memory, or the store was saved over at the same time."
            )
        return rest

    # Writing.

    def stored(self, name: str, size: int) -> StoredBytes:
        """How new bytes will lie on the server."""
        limit = size if size <= _NEVER_SPLIT else self.link.string_limit()
        return StoredBytes(name, size, limit // 2 if size > limit else 0)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[ScriptCall]:
        """Collect the writes of a transaction. If it fails, remove what was sent ahead."""
        call = self.call = ScriptCall(self)
        try:
            yield call
        except Exception as error:
            if call.uploads and not (call.is_prepared or self.link.is_lost(error)):
                self.link.send("DEL", *[self.prefix + suffix for suffix in call.uploads])
            raise
        finally:
            self.call = None

    def committing(
        self, call: ScriptCall, script: str = scripts.WRITE, step: str = ""
    ) -> Trips[None]:
        """Make all writes of a call or none. Other scripts only check or prepare that.

        `step` names a change of several shards, which is prepared on each before any makes it.
        """
        commands = {command for command, *_ in call.steps}
        plan = {
            "layout": self.layout,
            "writer": self.writer,
            "sequence": str(self.sequence + 1),
            "seen": call.seen,
            "uploads": [call.key(suffix) for suffix in call.uploads],
            "changed": list(call.changed),
            "next": call.next_layout or False,
            "frees": "UNLINK" in commands and not call.changed,
            "step": step,
        }
        self.sequence += script is scripts.WRITE
        [reply] = yield [call.command(script, **plan)]
        self._checked(reply, call)
        if script is scripts.WRITE:
            self.layout, call.uploads = call.next_layout or self.layout, []

    def commit(self, call: ScriptCall) -> None:
        """Make the trip of `committing`, if there is anything to write."""
        if call.steps:
            self.link.run(self.committing(call))
        if call.retired:
            self.remove_shards(call.retired)
            self.link.send("UNLINK", f"{self.prefix}{_STRAY_SHARDS}old")

    def finish_prepared(self) -> None:
        """Make the call that another writer has prepared. This one must hold the lease."""
        _, keys, text, *arguments = self.look([("LRANGE", scripts.PREPARED, "0", "-1")])[1][0]
        self.sequence += 1
        plan = {
            **parse_json(text, self.where),
            "writer": self.writer,
            "sequence": str(self.sequence),
        }
        keys = parse_json(keys, self.where)
        reply = self.link.send(
            "EVAL", scripts.WRITE, len(keys), *keys, json.dumps(plan), *arguments
        )
        if reply != [b"ok"]:
            raise damaged(self.where, "a change of all shards was cut short, and its data is gone")

    def write(self, call: ScriptCall, stored: StoredBytes, all_runs: Runs, data: Bytes) -> None:
        """Overwrite runs of existing bytes."""
        view, done = memoryview(data), 0
        most = _NEVER_SPLIT if len(view) <= _NEVER_SPLIT else self._block_size()
        for (suffix, size), runs in stored.split(all_runs):
            for batch, length in batches(runs, most):
                payload = call.argument(view[done : done + length])
                starts, lengths = list(map(str, batch[::2])), [b - a for a, b in pairs(batch)]
                call.steps.append(["SCATTER", call.key(suffix, size), payload, starts, lengths])
                done += length
        call.changed.add(stored.name)

    def put(self, call: ScriptCall, stored: StoredBytes, pieces: Iterable[Bytes] | None) -> None:
        """Store new bytes, or zeros for None. Large ones are sent ahead under another key."""
        call.changed.add(stored.name)
        call.created.update(suffix for suffix, _ in stored.parts())
        if stored.size <= SMALL:
            call.add(
                "SET", stored.part(0)[0], bytes(stored.size) if pieces is None else b"".join(pieces)
            )
            return
        stream = _Stream(pieces or ())
        for suffix, size in stored.parts():
            upload = f"upload:{uuid.uuid4().hex}"
            call.uploads.append(upload)
            call.steps.append(["MOVE", call.key(upload, size), call.key(suffix)])
            key, most = self.prefix + upload, self._block_size()
            if pieces is not None and size <= most:
                self.link.send("SET", key, stream.take(size), "EX", UPLOAD_SECONDS)
                continue
            self.link.send_together(
                [("SETRANGE", key, size - 1, b"\0"), ("EXPIRE", key, UPLOAD_SECONDS)]
            )
            for start in range(0, 0 if pieces is None else size, most):
                self.link.send("SETRANGE", key, start, stream.take(min(most, size - start)))
        stream.take(1)  # Lets the source run to its end.

    def _block_size(self) -> int:
        return min(BLOCK_BYTES, self.link.string_limit())

    # Removing a store, and the shards that belong to it.

    def purge(self, call: ScriptCall) -> None:
        """Start a transaction with the removal of all keys, those of killed uploads included."""
        self.layout = _ANY
        suffixes = self._suffixes()
        for suffix in suffixes:
            if suffix not in scripts.BOOKKEEPING:
                call.add("UNLINK", suffix)
        if shards := self._shards_named(suffixes):
            call.retired = shards  # On record until they are gone, for the next save to find.
            call.add("SET", f"{_STRAY_SHARDS}old", json.dumps(shards))

    def announce_shards(self, call: ScriptCall, shards: list[str]) -> None:
        """Note shards that are about to be filled. The call fails if another save removes them."""
        note = f"{_STRAY_SHARDS}{uuid.uuid4().hex}"
        self.link.send("SET", self.prefix + note, json.dumps(shards), "EX", 7 * UPLOAD_SECONDS)
        call.uploads.append(note)
        call.add("UNLINK", note)

    def clear(self) -> None:
        """Remove all keys."""
        if suffixes := self._suffixes():
            self.remove_shards(self._shards_named(suffixes))
            self.link.send("UNLINK", *[self.prefix + suffix for suffix in suffixes])
        self.layout = ABSENT

    def remove_shards(self, shards: Iterable[str]) -> None:
        """Remove all keys of other stores."""
        for td_id in shards:
            Space(self.link, self.common_prefix, td_id).clear()

    def _suffixes(self) -> list[str]:
        return [key.decode().removeprefix(self.prefix) for key in self.link.keys_under(self.prefix)]

    def _shards_named(self, suffixes: list[str]) -> list[str]:
        asked = [("GET", s) for s in suffixes if s == SHARDS or s.startswith(_STRAY_SHARDS)]
        texts = self.look(asked)[1] if asked else []
        return [td_id for text in texts if text for td_id in shard_ids(text, self.where)]

    # Turns.

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Hold other writers off. The lease runs out in time for them, should this one die."""
        deadline = time.monotonic() + self.link.timeout
        while not self._lease(max(int(self.link.timeout * 500), 1)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Another writer holds {self.where}; nothing was done.")
            time.sleep(_jitter.uniform(0, 0.002))
        try:
            yield
        except BaseException as error:
            # Telling a server that is out of reach would only wait as long again.
            if not self.link.is_lost(error) or self.link.was_reached:
                self._lease(0)
            raise
        self._lease(0)

    def _lease(self, milliseconds: int) -> bool:
        command = ScriptCall(self).command(
            scripts.LEASE, writer=self.writer, time=str(milliseconds)
        )
        return bool(self.link.send(*command))


_jitter = random.SystemRandom()  # It leaves the user's seed alone, and differs after a fork.


def shard_ids(text: str | bytes, where: str) -> list[str]:
    """Validate a stored list of shards."""
    ids = parse_json(text, where)
    if not (isinstance(ids, list) and ids and all(isinstance(td_id, str) for td_id in ids)):
        raise damaged(where, f"{ids!r:.60} is not a list of shards")
    return ids


class _Stream:
    """Hands out bytes in other sizes than they come in."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self.pieces = iter(pieces)
        self.rest = memoryview(b"")

    def take(self, count: int) -> Bytes:
        parts: list[memoryview] = []
        while count and (self.rest or self._advance()):
            parts.append(self.rest[:count])
            self.rest, count = self.rest[count:], count - len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _advance(self) -> bool:
        self.rest = memoryview(next(filter(len, self.pieces), b""))
        return bool(self.rest)


def _inclusive(runs: Runs) -> str:
    """Runs as GETRANGE takes them, in JSON."""
    bounds = runs.copy()
    bounds[1::2] = [stop - 1 for stop in runs[1::2]]
    return '["' + '","'.join(map(str, bounds)) + '"]' if runs else "[]"


def _rounds(fetches: Sequence[Fetch]) -> Iterator[list[Fetch]]:
    """Cut fetches into lists of about `_ROUND_BYTES`."""
    waiting: list[Fetch] = []
    total = 0
    for stored, all_runs, into in fetches:
        done = 0
        for runs, size in batches(all_runs, _ROUND_BYTES):
            waiting.append(Fetch(stored, runs, into[done : done + size]))
            done, total = done + size, total + size
            if total >= _ROUND_BYTES:
                yield waiting
                waiting, total = [], 0
    if waiting:
        yield waiting
