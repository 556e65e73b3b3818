"""The keys of one store on Redis: reading them in one step, and changing them in one step."""

from __future__ import annotations

import contextlib
import json
import os
import random
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tensordict._backends.driver import BLOCK_BYTES, ConflictError
from tensordict._backends.redis import scripts
from tensordict._backends.redis.link import Command, Link
from tensordict._core.types import Value
from tensordict._io.values import damaged

Bytes: TypeAlias = bytes | bytearray | memoryview
Runs: TypeAlias = list[int]
"""Ranges of bytes, as start, stop, start, stop and so on."""

ABSENT = "absent"
_ANY = "*"
_SMALL = 2**16  # Lua copies each string, so more than this goes past it.
_NEVER_SPLIT = 2**20  # The lowest limit on a string that a server can have.
_UPLOAD_SECONDS = 86_400


class Stored(NamedTuple):
    """Bytes under the key `d:<name>`. With a `segment` size, they go on in `d:<name>:1`..."""

    name: str
    size: int
    segment: int = 0

    def parts(self) -> list[tuple[str, int]]:
        """The suffix and the size of each string."""
        return [self.part(n) for n in range(-(-self.size // self.segment) if self.segment else 1)]

    def part(self, number: int) -> tuple[str, int]:
        """The suffix and the size of one string."""
        size = min(self.segment, self.size - number * self.segment) if self.segment else self.size
        return f"d:{self.name}:{number}" if number else f"d:{self.name}", size

    def split(self, runs: Runs) -> Iterator[tuple[tuple[str, int], Runs]]:
        """Yield each string that the runs touch, with the runs within it."""
        if not self.segment:
            yield self.part(0), runs
            return
        found: dict[int, Runs] = {}
        for start, stop in zip(runs[::2], runs[1::2], strict=True):
            for number in range(start // self.segment, -(-stop // self.segment)):
                base = number * self.segment
                found.setdefault(number, []).extend(
                    (max(start - base, 0), min(stop - base, self.segment))
                )
        yield from ((self.part(number), inner) for number, inner in found.items())


class Call:
    """The keys, the arguments and the plan of one call of a script."""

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

    def command(self, script: str, **plan: Value) -> Command:
        """The command that makes this call."""
        text = json.dumps({**plan, "sizes": list(self.sizes.items()), "steps": self.steps})
        keys = [self.prefix + suffix for suffix in self.keys]
        return "EVAL", script, len(keys), *keys, text, *self.arguments


class Space:
    """The keys that start with `<prefix>:{<td_id>}:`, which a cluster keeps on one node.

    Attributes:
        layout: The token that the server had when the catalog was read. It changes with each
            change of a key, a shape or a dtype.
        call: The writes of the transaction under way.
    """

    def __init__(self, link: Link, prefix: str, td_id: str) -> None:
        self.link = link
        self.prefix = f"{prefix}:{{{td_id}}}:"
        self.where = f"the store {td_id!r} (prefix {prefix!r}) on {link}"
        self.layout = ABSENT
        self.call: Call | None = None
        self.identity = uuid.uuid4().hex
        self.sequence = 0

    @property
    def writer(self) -> str:
        """Who holds a lease or made a write. A forked process is somebody else."""
        return f"{self.identity}-{os.getpid()}"

    # Reading.

    def look(self, commands: Sequence[Command] = ()) -> tuple[str, list[Value]]:
        """The server's layout token, and the replies to commands on suffixes at that moment."""
        given = [(name, self.prefix + suffix) for name, suffix in commands]
        layout, *replies = self.link.send_together([Call(self).command(scripts.LAYOUT), *given])
        return layout.decode(), replies

    def read(self, wanted: Sequence[tuple[Stored, Runs]]) -> list[list[bytes]]:
        """The bytes of each request, in pieces. A transaction then depends on them."""
        call = Call(self)
        direct: list[Command] = []
        lists: dict[int, tuple[Runs, int]] = {}  # By identity: leaves often share their runs.
        places: list[list[tuple[bool, int]]] = []
        for stored, all_runs in wanted:
            places.append([])
            for (suffix, size), runs in stored.split(all_runs):
                key = call.key(suffix, size)
                if runs and sum(runs[1::2]) - sum(runs[::2]) >= _SMALL * len(runs) // 2:
                    for start, stop in zip(runs[::2], runs[1::2], strict=True):
                        places[-1].append((True, len(direct)))
                        direct.append(("GETRANGE", self.prefix + suffix, start, stop - 1))
                    continue
                if id(runs) not in lists:
                    lists[id(runs)] = runs, call.argument(_inclusive(runs))
                places[-1].append((False, len(call.steps)))
                call.steps.append([key, lists[id(runs)][1]])
        names = [] if self.call is None else list({stored.name for stored, _ in wanted})
        gather = call.command(scripts.READ, layout=self.layout, names=names)
        reply, *large = self.link.send_together([gather, *direct])
        versions, small = self._checked(reply, call)
        for name, version in zip(names, versions, strict=True):
            assert self.call is not None
            self.call.seen.setdefault(name, version.decode())
        return [[(large if is_direct else small)[n] for is_direct, n in found] for found in places]

    def _checked(self, reply: list[Value], call: Call) -> list[Value]:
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

    def stored(self, name: str, size: int) -> Stored:
        """How new bytes will lie on the server."""
        limit = size if size <= _NEVER_SPLIT else self.link.string_limit()
        return Stored(name, size, limit // 2 if size > limit else 0)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Call]:
        """Collect writes, and make all of them or none."""
        call = self.call = Call(self)
        try:
            yield call
            if call.steps:
                self._commit(call)
        except Exception as error:
            errors = self.link.redis.exceptions
            if call.uploads and not isinstance(
                error, (errors.ConnectionError, errors.TimeoutError)
            ):
                self.link.send("DEL", *[self.prefix + suffix for suffix in call.uploads])
            raise
        finally:
            self.call = None

    def _commit(self, call: Call) -> None:
        self.sequence += 1
        restructures = scripts.MANIFEST in call.keys
        layout = uuid.uuid4().hex if restructures else self.layout
        command = call.command(
            scripts.WRITE,
            layout=self.layout,
            writer=self.writer,
            sequence=self.sequence,
            seen=call.seen,
            uploads=[call.key(suffix) for suffix in call.uploads],
            changed=list(call.changed),
            next=restructures and layout,
        )
        self._checked(self.link.send(*command), call)
        self.layout = layout

    def write(self, call: Call, stored: Stored, all_runs: Runs, data: Bytes) -> None:
        """Overwrite runs of existing bytes."""
        view, done = memoryview(data), 0
        most = _NEVER_SPLIT if len(view) <= _NEVER_SPLIT else self._block_size()
        for (suffix, size), runs in stored.split(all_runs):
            for batch, length in _batches(runs, most):
                payload = call.argument(view[done : done + length])
                call.steps.append(["SCATTER", call.key(suffix, size), payload, batch])
                done += length
        call.changed.add(stored.name)

    def put(self, call: Call, stored: Stored, pieces: Iterable[Bytes] | None) -> None:
        """Store new bytes, or zeros for None. Large ones are sent ahead under another key."""
        call.changed.add(stored.name)
        call.created.update(suffix for suffix, _ in stored.parts())
        if stored.size <= _SMALL:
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
                self.link.send("SET", key, stream.take(size), "EX", _UPLOAD_SECONDS)
                continue
            self.link.send_together(
                [("SETRANGE", key, size - 1, b"\0"), ("EXPIRE", key, _UPLOAD_SECONDS)]
            )
            for start in range(0, 0 if pieces is None else size, most):
                self.link.send("SETRANGE", key, start, stream.take(min(most, size - start)))
        stream.take(1)  # Lets the source run to its end.

    def _block_size(self) -> int:
        return min(BLOCK_BYTES, self.link.string_limit())

    def purge(self, call: Call) -> None:
        """Start a transaction with the removal of all keys, those of killed uploads included."""
        self.layout = _ANY
        for key in self.link.keys_under(self.prefix):
            if (suffix := key.decode().removeprefix(self.prefix)) not in scripts.BOOKKEEPING:
                call.add("UNLINK", suffix)

    def clear(self) -> None:
        """Remove all keys."""
        if keys := self.link.keys_under(self.prefix):
            self.link.send("UNLINK", *keys)
        self.layout = ABSENT

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Hold other writers off. The lease runs out in time for them, should this one die."""
        deadline = time.monotonic() + self.link.timeout
        while not self._lease(max(int(self.link.timeout * 500), 1)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Another writer holds {self.where}; nothing was done.")
            time.sleep(_jitter.uniform(0, 0.002))
        errors = self.link.redis.exceptions
        try:
            yield
        except (errors.ConnectionError, errors.TimeoutError):
            raise
        except BaseException:
            self._lease(0)
            raise
        self._lease(0)

    def _lease(self, milliseconds: int) -> bool:
        command = Call(self).command(scripts.LEASE, writer=self.writer, time=str(milliseconds))
        return bool(self.link.send(*command))


_jitter = random.SystemRandom()  # It leaves the user's seed alone, and differs after a fork.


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
    """Runs as GETRANGE takes them, in JSON. They are text, since Lua prints numbers slowly."""
    bounds = runs.copy()
    bounds[1::2] = [stop - 1 for stop in runs[1::2]]
    return '["' + '","'.join(map(str, bounds)) + '"]' if runs else "[]"


def _batches(runs: Runs, most: int) -> Iterator[tuple[list[int], int]]:
    """Yield lists of start and length that add up to at most `most` bytes, each with its sum."""
    batch: list[int] = []
    total = 0
    for start, stop in zip(runs[::2], runs[1::2], strict=True):
        while start < stop:
            length = min(stop - start, most - total)
            batch += (start, length)
            start, total = start + length, total + length
            if total == most:
                yield batch, total
                batch, total = [], 0
    if batch:
        yield batch, total
