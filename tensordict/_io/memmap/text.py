"""Large non-tensor entries of a directory, whose rows are read and written one at a time.

The values lie in a *heap*, each as JSON that ends with a line break, and an *index* holds where
each starts. After a save the heap is the entry's own manifest, which any reader can parse whole.
The first write renames both files and leaves a short manifest of version 2. From then on a new
value goes to the end of the heap before the index points to it, so no reader meets half of one.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.compiler import is_compiling

from tensordict._core.types import Shape, Value
from tensordict._io import atomic, storages, values
from tensordict._io.memmap import manifests
from tensordict._io.memmap.manifests import ADDED, MANIFEST, SavedFiles
from tensordict._io.stored import ROWS_AT_ONCE, LazyValues, SavedBytes, SavedValues
from tensordict._io.values import Json, NotEncodableError, damaged, outdated

P = ParamSpec("P")
R = TypeVar("R")

INDEX = "rows.index"
FILES = re.compile(r"rows(\.[0-9a-f]{16})?\.(index|heap)")
VERSION = 2

MANY_ROWS = 1000
MUCH_TEXT = 1 << 16
"""Up to these sizes an entry stays one JSON file, which is rewritten at each write."""

_DATA = b', "data": \n'
_RECORD = re.compile(rb"[^\n]*\n")
_SLACK = 1 << 20


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keep Dynamo out of a function that reads or writes files, without loading it otherwise."""
    return torch.compiler.disable(function) if is_compiling() else function  # type: ignore[no-untyped-call]  # torch has no annotations here.


def is_large(item: SavedValues) -> bool:
    """Say whether rewriting a whole entry would cost too much for a write to some rows."""
    if item.form != "rows" or not item.items:
        return False
    if len(item.items) > MANY_ROWS:
        return True
    sized = [len(v) if type(v) is str else len(repr(v)) for v in item.items if _may_be_json(v)]
    return sum(sized) > MUCH_TEXT


def _may_be_json(value: Value) -> bool:
    return type(value) in (str, bytes, list, tuple, dict)


def record_of(value: Value) -> bytes:
    """A value as it lies in a heap. Raises `NotEncodableError` if only a pickle can hold it."""
    if type(value) is str:
        return f"{encode_basestring_ascii(value)}\n".encode()
    return f"{json.dumps(values.encode(value))}\n".encode()


def _batches(items: Sequence[Value]) -> Iterator[Sequence[Value]]:
    return (items[at : at + ROWS_AT_ONCE] for at in range(0, len(items), ROWS_AT_ONCE))


# A manifest that is its own heap.


def can_index(item: SavedValues) -> bool:
    """Say whether an entry is large, and its plain JSON is also what `record_of` would write."""
    return is_large(item) and all(
        values.is_plain(list(b), tags=False) for b in _batches(item.items)
    )


def write_indexed(item: SavedValues, manifest: IO[bytes]) -> SavedBytes:
    """Write the manifest of an entry that `can_index`, and return its index."""
    header = {**manifests.rows_header(), ADDED: {"sizes": item.shape, "indexed": True}}
    end = manifest.write(json.dumps(header).encode()[:-1] + _DATA)
    starts = np.empty(len(item.items) + 1, np.int64)
    gaps, done = _gaps(item.shape), 0
    for batch in _batches(item.items):
        if len(item.shape) == 1 and set(map(type, batch)) == {str}:  # One call encodes them all.
            before = np.ones(len(batch), np.int64)
            listed = json.dumps(batch, separators=("\n,", ":"))[1:-1]
            content = f"{',' if done else '['}{listed}\n".encode()
            gaps = itertools.repeat(b",")
        else:
            own = list(itertools.islice(gaps, len(batch)))
            before = np.fromiter(map(len, own), np.int64, len(batch))
            content = b"".join(map(bytes.__add__, own, map(record_of, batch)))
        ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1
        starts[done : done + len(batch)] = end + np.append(0, ends[:-1]) + before
        end, done = end + manifest.write(content), done + len(batch)
    # With the size of the manifest, a reader notices that another program has rewritten it.
    starts[-1] = end + manifest.write(b"]" * len(item.shape) + b"}")
    block = SavedBytes.of(torch.from_numpy(starts))
    block.name = item.folder + INDEX
    return block


def _gaps(shape: Shape, first: bytes = b"") -> Iterator[bytes]:
    """What stands before each element of nested lists."""
    if len(shape) == 1:
        return itertools.chain([first + b"["], itertools.repeat(b",", shape[0] - 1))
    between = b"]" * (len(shape) - 1) + b","
    rows = (_gaps(shape[1:], between if row else first + b"[") for row in range(shape[0]))
    return itertools.chain.from_iterable(rows)


def header_in(head: bytes) -> bytes | None:
    """The JSON before the values, if these first bytes of a manifest are those of a heap."""
    header, found, _ = head.partition(_DATA)
    return header + b"}" if found and b'"indexed": true' in header else None


# Reading and writing rows.


class TextTable(LazyValues):
    """The mapped heap and index of an entry.

    Args:
        source: The files.
        folder: The folder of the entry.
        shape: Its batch size.
        state: The field `table` of a manifest of version 2. Without it the manifest is the heap.
    """

    def __init__(self, source: SavedFiles, folder: str, shape: Shape, state: Json = None) -> None:
        self.folder, self.shape, self.state = folder, shape, state
        self.names = _names(folder, state)
        self.where = source.where(self.names[0])
        self.is_in_archive = not os.path.isfile(self.where)
        heap, index = (
            source.tensor(SavedBytes((source.size(name),), torch.uint8, name=name))
            for name in self.names
        )
        count = len(self)
        if len(index) < 8 * (count + (state is None)):
            raise damaged(source.where(self.names[1]), f"it is too short for {count} rows")
        self.heap = storages.bytes_of(heap)
        self.starts = np.frombuffer(storages.bytes_of(index), np.int64, len(index) // 8)
        if state is None and self.starts[count] != len(heap):
            raise damaged(self.where, "its index belongs to another version of it")

    def __len__(self) -> int:
        return math.prod(self.shape)

    def has_grown(self) -> bool:
        """Say whether the heap that was mapped has since been added to, or replaced."""
        if os.path.isfile(self.where):
            return os.path.getsize(self.where) != len(self.heap)
        return not self.is_in_archive

    def extent(self) -> tuple[str, int]:
        """Which heap is mapped, and how much of it."""
        return self.names[0], len(self.heap)

    def take(self, slots: Sequence[int]) -> list[Value]:
        """Read the values at these places."""
        if not slots:
            return []
        records = self._records(self.starts[np.asarray(slots)].tolist())
        text = b"[" + b",".join(records) + b"]"
        found: list[Value] = values.parse_json(text, self.where)
        if len(found) != len(slots):
            raise damaged(self.where, "a line of it does not hold one value")
        return values.decode(found, self.where) if b'"$td"' in text else found

    def _records(self, starts: Iterable[int]) -> Iterator[bytes]:
        for start in starts:
            record = _RECORD.match(self.heap, start) if start >= 0 else None
            if record is None:
                raise EOFError(f"{self.where} has no value at {start}, as far as it is mapped.")
            yield record[0]

    # The methods below change the directory `root`, whose lock the caller holds.

    def put(self, root: Path, slots: Sequence[int], items: Sequence[Value]) -> int:
        """Write rows of a table of version 2 that was mapped for writing. Returns the heap size."""
        with _opened(root / self.names[0]) as heap:
            starts = _append_records(heap, items)
            size = heap.tell()
        self.starts[np.asarray(slots)] = starts
        return size

    def is_wasteful(self, size: int) -> bool:
        """Say whether so much was written since the last `compact` that another is worth it."""
        return bool(size > self.state["compact_at"])

    def convert(self, root: Path, work: Path) -> None:
        """Turn a manifest that is its own heap into a table of version 2, without reading it."""
        with _installing(root, work, self.folder, self.shape) as staged:
            for name, target in zip(self.names, staged, strict=True):
                atomic.link_unshared(root / name, target)

    def compact(self, root: Path, work: Path) -> None:
        """Rewrite the heap without the values that no row has any more."""
        starts, places = np.unique(self.starts[: len(self)], return_inverse=True)
        with _installing(root, work, self.folder, self.shape) as (heap_path, index_path):
            with open(heap_path, "xb") as heap:
                sizes = np.fromiter(map(heap.write, self._records(starts.tolist())), np.int64)
            index_path.write_bytes((np.cumsum(sizes) - sizes)[places].data)

    def stage_longer(
        self, root: Path, staged: Path, folder: str, shape: Shape, items: Sequence[Value]
    ) -> None:
        """Put the files of this table of version 2, with more rows, into the folder of a save.

        The old manifest stays valid, since no reader looks past its own rows.
        """
        heap_path, index_path = (staged / name for name in _names(folder, self.state))
        for name, target in zip(self.names, (heap_path, index_path), strict=True):
            atomic.link_unshared(root / name, target)
        with _opened(heap_path) as heap, _opened(index_path) as index:
            before = heap.seek(0, os.SEEK_END)
            index.seek(8 * len(self))
            for batch in _batches(items):
                index.write(_append_records(heap, batch).data)
            compact_at = self.state["compact_at"] + 2 * (heap.tell() - before)
        manifest = _manifest(shape, {**self.state, "compact_at": compact_at})
        (staged / folder / MANIFEST).write_bytes(manifest)


def read_from_index(item: SavedValues, source: SavedFiles) -> None:
    """Let an entry that was just saved read its values from the files, if it got an index."""
    if source.has(item.folder + INDEX):
        table = TextTable(source, item.folder, item.shape)
        item.items, item.in_file = ValuesOnDisk(table, len(table)), True


def make_table(root: Path, work: Path, item: SavedValues) -> bool:
    """Give an entry a table of version 2 unless it has one, and say whether its files changed."""
    table = _base(item)
    if not isinstance(table, TextTable):
        _create(root, work, item)
    elif table.state is None:
        table.convert(root, work)
    return not isinstance(table, TextTable) or table.state is None


def _create(root: Path, work: Path, item: SavedValues) -> None:
    """Replace the files of an entry with a table. One value for all rows takes no space."""
    with (
        _installing(root, work, item.folder, item.shape) as (heap_path, index_path),
        open(heap_path, "xb") as heap,
        open(index_path, "xb") as index,
    ):
        for batch in _batches(item.items):
            index.write(_append_records(heap, batch).data)
        index.truncate(8 * math.prod(item.shape))  # A hole points at the first value.


def suits_table(item: SavedValues, incoming: Iterable[Value]) -> bool:
    """Say whether an entry should take new values in a table, and not by being rewritten."""
    if not isinstance(_base(item), TextTable):
        is_costly = math.prod(item.shape) > MANY_ROWS or is_large(item)
        if not (is_costly and _can_hold(item.items)):
            return False
    return _can_hold(incoming)


def _base(item: SavedValues) -> Sequence[Value]:
    return item.items.base if isinstance(item.items, ValuesOnDisk) else item.items


def _can_hold(items: Iterable[Value]) -> bool:
    """Say whether a table can hold these values, which it can unless one needs a pickle."""
    try:
        for value in items:
            if type(value) is not str:
                values.encode(value)
    except NotEncodableError:
        return False
    return True


def remove_files(folder: Path, but: Iterable[str] = ()) -> None:
    """Remove the heaps and indices in the folder of an entry. Mappings of them stay valid."""
    for name in set(filter(FILES.fullmatch, os.listdir(folder))).difference(but):
        (folder / name).unlink()


def _names(folder: str, state: Json) -> tuple[str, str]:
    if state is None:
        return folder + MANIFEST, folder + INDEX
    heap, index = (f"rows.{state['name']}.{part}" for part in ("heap", "index"))
    if not FILES.fullmatch(heap) or type(state["compact_at"]) is not int:
        raise ValueError(f"{state!r:.80} does not describe a table")
    return folder + heap, folder + index


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with (
        storages.opened(path, "r+", follow_links=False) as file,
        open(file.descriptor, "r+b", closefd=False) as stream,
    ):
        yield stream


def _append_records(heap: IO[bytes], items: Sequence[Value]) -> NDArray[np.int64]:
    """Add values at the end of a heap, each object once, and return where each starts."""
    end, starts, records = heap.seek(0, os.SEEK_END), {}, []
    for value in items:
        if id(value) not in starts:
            records.append(record_of(value))
            starts[id(value)], end = end, end + len(records[-1])
    heap.write(b"".join(records))
    heap.flush()
    return np.array([starts[id(value)] for value in items], np.int64)


def _manifest(shape: Shape, state: Json) -> bytes:
    added = {"sizes": shape, "table": state}
    return json.dumps(
        {**manifests.rows_header(), "_format_version": VERSION, ADDED: added}
    ).encode()


@contextlib.contextmanager
def _installing(root: Path, work: Path, folder: str, shape: Shape) -> Iterator[tuple[Path, Path]]:
    """Give the paths of a new heap and index. Replacing the manifest then makes them count."""
    state = {"name": os.urandom(8).hex(), "compact_at": 0}
    names = _names("", state)
    yield work / names[0], work / names[1]
    # Compacting reads the heap and the index, so as many bytes must be written before it is due.
    size = sum(os.path.getsize(work / name) for name in names)
    (work / MANIFEST).write_bytes(_manifest(shape, {**state, "compact_at": 2 * size + _SLACK}))
    for name in (*names, MANIFEST):
        atomic.sync(work / name)
        os.replace(work / name, root / folder / name)
    atomic.sync(root / folder)
    remove_files(root / folder, but=names)


class ValuesOnDisk(LazyValues):
    """Stands for the list of values of a large entry, and collects the writes to it.

    Attributes:
        base: The values as they are stored. A single one stands for all rows.
        changed: The rows that were written and are not in `base`.
        catch_up: Brings `base` up to date, if it is tied to a directory.
    """

    def __init__(self, base: Sequence[Value], count: int) -> None:
        self.base, self.length = base, count
        self.changed: dict[int, Value] = {}
        self.catch_up: Callable[[], object] = bool

    def __len__(self) -> int:
        return self.length

    def __setitem__(self, slot: int, value: Value) -> None:
        self.changed[slot % self.length] = value

    def __getitem__(self, index: Any) -> Value:  # Any: an int or a slice.
        base = self.base
        if (
            type(index) is int
            and type(base) is list
            and len(base) == self.length
            and not self.changed
        ):
            return base[index]  # Compiled code can follow this much.
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, iter(self)

    def take(self, slots: Sequence[int]) -> list[Value]:
        """Read the values at these places."""
        found = (
            untraced(self._stored)(slots)
            if isinstance(self.base, TextTable)
            else self._stored(slots)
        )
        if self.changed:
            return [self.changed.get(slot, value) for slot, value in zip(slots, found, strict=True)]
        return found

    def _stored(self, slots: Sequence[int]) -> list[Value]:
        while isinstance(table := self.base, TextTable):
            try:
                return table.take(slots)
            except EOFError:  # Another may have added to the heap since it was mapped.
                self.catch_up()
                if self.base is table and table.has_grown():
                    raise outdated(table.where, "has changed") from None
                if isinstance(self.base, TextTable) and self.base.extent() == table.extent():
                    raise damaged(table.where, "it is shorter than its index says") from None
        base = self.base
        return [base[0]] * len(slots) if len(base) == 1 else [base[slot] for slot in slots]


class Joined(LazyValues):
    """The first `count` elements of several entries, one after the other."""

    def __init__(self, parts: list[SavedValues], count: int) -> None:
        self.parts, self.length = parts, count

    def __len__(self) -> int:
        return self.length

    def take(self, slots: Sequence[int]) -> list[Value]:
        """Read the values at these places, which are in rising order."""
        found: list[Value] = []
        start = 0
        for part in self.parts:
            end = start + math.prod(part.shape)
            own, items = [slot - start for slot in slots if start <= slot < end], part.items
            if isinstance(items, LazyValues):
                found += items.take(own)
            else:
                found += [items[slot if part.form == "rows" else 0] for slot in own]
            start = end
        return found
