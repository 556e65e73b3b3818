"""Keeping a non-tensor entry and its files alike, as a mapping does for a tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch.compiler import is_compiling

from tensordict._core import build, deprecations
from tensordict._core.entries.cells import Cells, Pool, listed
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.types import Shape, Value
from tensordict._io import atomic
from tensordict._io.memmap import manifests, text
from tensordict._io.memmap.folder import Folder, token_of
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.reader import Reader
from tensordict._io.memmap.text import TextTable, ValuesOnDisk
from tensordict._io.storages import Mode, by_value, same_path
from tensordict._io.stored import SavedValues
from tensordict._io.stored_json import shape_from
from tensordict._io.values import PickleRefusedError, outdated
from tensordict._pickle import pickled_as

UNREAD = "unread"
"""The stamp of an entry that was pickled without its values, which lie in its files."""


class Scratch:
    """A private temporary folder, which the process that made it removes."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="tensordict-")
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@pickled_as("ValuesLink")
@dataclasses.dataclass
class FileLink:
    """Where the files of a non-tensor entry are.

    Attributes:
        root: The saved directory, or a scratch folder for data that is only shared.
        folder: The entry's folder in it.
        parent: The folder of its container. None in a scratch folder.
        token: The save that wrote it.
        allow_pickle: Whether to load the pickles that others write there.
        live: Whether it is an error if others write a pickle that may not be loaded.
        stamp: The version of the files that the entry holds.
        writes: Whether writes reach the files.
    """

    root: str
    folder: str
    parent: str | None
    token: object
    allow_pickle: bool | None
    live: bool
    stamp: object = None
    writes: bool = True

    def current_stamp(self) -> object:
        """The version of the files on the disk."""
        return atomic.stamp(f"{self.root}/{self.folder}{MANIFEST}")

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        # It must go along exactly when the tensors beside it go by reference.
        return (nothing, ()) if self.parent is None or by_value(protocol) else _send(self)


@pickled_as("nothing", safe=True)
def nothing() -> None:
    """What is unpickled in place of an object that stays behind."""


def _send(link: FileLink) -> Any:  # Any: a recipe for pickle.
    return FileLink, dataclasses.astuple(link)


ForkingPickler.register(FileLink, _send)


class Keeper:
    """Runs after each write to an entry, whose rows it holds in a `ValuesOnDisk`.

    Attributes:
        known: The values before the write.
        column: The rows, unless they all have one value.
    """

    def __init__(self, entry: NonTensorNode) -> None:
        cells = self.cells = entry._cells_
        self.form = "meta" if entry._is_metadata_ else "one"
        self.column: ValuesOnDisk | None = None
        if cells.lookup is not None:
            cells.settle()
        form = self.form if cells.uniform else "rows"
        self.hold(SavedValues(form, cells.shape, cells.pool.values()))
        cells.on_write = self

    def __call__(self) -> None:
        raise NotImplementedError

    def hold(self, values: SavedValues) -> None:
        """Make the entry read as these values. Rows that were appended since are left out."""
        cells, count = self.cells, math.prod(self.cells.shape)
        base = values.items.base if isinstance(values.items, ValuesOnDisk) else values.items
        self.known = SavedValues(values.form, values.shape, base)
        if values.form != "rows" and self.column is None:
            cells.pool, cells.uniform, cells.lookup = Pool(list(base), 1), True, None
        else:
            self.spread(count).base = base

    def spread(self, count: int) -> ValuesOnDisk:
        """Let each row have a value of its own, at no cost for each."""
        if self.column is None:
            self.column = ValuesOnDisk(self.known.items, count)
        cells = self.cells
        if not self.holds_column():
            cells.pool = Pool(self.column, count)  # type: ignore[arg-type]  # It stands for a list.
        cells.uniform, cells.lookup = False, None
        return self.column

    def holds_column(self) -> bool:
        """Say whether the cells still read from `column`."""
        items: object = self.cells.pool.items
        return items is self.column

    def undo(self) -> None:
        """Forget the write."""
        if self.column is not None:
            self.column.changed.clear()
        self.hold(self.known)


class Guard(Keeper):
    """Undoes each write, which the file `where` could not keep."""

    def __init__(self, entry: NonTensorNode, where: object) -> None:
        super().__init__(entry)
        self.where = where

    def __call__(self) -> None:
        self.undo()
        raise RuntimeError(
            f"The non-tensor values in {self.where} cannot be changed in place, as only its "
            "tensors can. Save a changed clone(), or use a memmap directory."
        )


class Mirror(Keeper):
    """Brings each write to an entry to its files, and what others wrote there to the entry.

    Attributes:
        busy: The threads that are changing the cells, whose reads must not refresh them.
        is_cut_off: Whether the files are no longer those of the entry.
    """

    def __init__(
        self, entry: NonTensorNode, link: FileLink, scratch: Scratch | None = None
    ) -> None:
        self.link, self.scratch, self.entry = link, scratch, weakref.ref(entry)
        self.busy: list[int] = []
        self.is_cut_off = False
        super().__init__(entry)
        self.cells.__class__ = _MirroredCells
        if link.stamp == UNREAD:
            self.refresh()
            if self.is_cut_off or link.stamp == UNREAD:
                raise outdated(link.root)

    def spread(self, count: int) -> ValuesOnDisk:
        """As for any keeper. The column can then ask for a longer mapping."""
        column = super().spread(count)
        column.catch_up = self._reread
        return column

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Keep reads of the cells from refreshing them."""
        self.busy.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self.busy.remove(thread)

    def link_to_send(self) -> FileLink | None:
        """What ties a pickled entry to the files. Its stamp is `UNREAD` if they have its values."""
        self.refresh()
        if self.column is not None and self.column.changed:  # They were written in private.
            return None
        is_in_files = isinstance(self.known.items, TextTable) and self.link.parent is not None
        stamp = UNREAD if is_in_files and not self.is_cut_off else self.link.stamp
        return dataclasses.replace(self.link, stamp=stamp)

    # Reading.

    def refresh(self) -> None:
        """Take in what others have written. Rows in a table need no more than its mapping."""
        if self.is_cut_off or threading.get_ident() in self.busy:
            return
        if self.link.current_stamp() in (None, self.link.stamp):
            return
        try:
            self._reread()
        except PickleRefusedError as error:
            if self.link.live:
                raise
            deprecations.warn(UserWarning, f"This container keeps its older values. {error}")

    def _reread(self) -> None:
        link = self.link

        def read(root: Path) -> tuple[SavedValues, object] | None:
            mode: Mode = "r+" if link.writes else "r"
            source = Folder(root, mode, link.root)
            if (batch := self._batch(source)) is None:
                return None
            stored = Reader(source, allow_pickle=link.allow_pickle).tree(link.folder, batch)
            mine = self.cells.shape
            if (
                not isinstance(stored, SavedValues)
                or stored.shape[1:] != mine[1:]
                or stored.shape < mine
            ):
                raise outdated(link.root, "has changed its layout")
            return stored, source.stamps[link.folder + MANIFEST]

        found = None if self.is_cut_off else atomic.read_whole(link.root, MANIFEST, read)
        if found is None:
            self.is_cut_off = True
            return
        with self.changing():
            self.hold(found[0])
        link.stamp, entry = found[1], self.entry()
        if found[0].form == "rows" and entry is not None and entry._shape_:
            entry.__class__ = build.non_tensor_stack  # Else each read would compare all rows.

    def _batch(self, source: Folder) -> Shape | None:
        """The saved batch size of the container. None once another save has replaced the data."""
        if self.link.parent is None:
            return self.cells.shape
        try:
            fields = Reader(source).fields(self.link.parent)
        except FileNotFoundError:
            return None
        if token_of(fields) != self.link.token or "shape" not in fields:
            return None
        return shape_from(fields["shape"])

    # Writing.

    def __call__(self) -> None:
        text.untraced(self._write)()

    def _write(self) -> None:
        with self.changing():
            try:
                changes = self._changes()
                if self.link.writes and os.path.isdir(self.link.root):
                    with atomic.writing(Path(self.link.root)) as work:
                        self._store(changes, work)
                else:
                    self._keep_in_memory(changes)
            except BaseException:
                self.undo()
                raise

    def _changes(self) -> Mapping[int, Value] | SavedValues:
        """The rows that the write changed, or the one value that it gave to all."""
        cells, count = self.cells, math.prod(self.cells.shape)
        if cells.uniform:
            return SavedValues(self.form, cells.shape, cells.pool.values()[:1])
        if not self.holds_column():  # Compiled code wrote.
            lookup, written = cells.lookup, cells.pool.values()
            written = written if lookup is None else [written[place] for place in listed(lookup)]
            column = self.spread(count)
            pairs = enumerate(zip(list(column), written, strict=True))
            column.changed |= {slot: new for slot, (old, new) in pairs if new is not old}
        return dict(self.spread(count).changed)

    def _keep_in_memory(self, changes: Mapping[int, Value] | SavedValues) -> None:
        if isinstance(changes, SavedValues):
            self.column, self.is_cut_off = None, True
            self.hold(changes)

    def _store(self, changes: Mapping[int, Value] | SavedValues, work: Path) -> None:
        batch = self._catch_up()
        if isinstance(changes, SavedValues) and changes.shape == self.known.shape:
            self.column = None
            return self._rewrite(changes, batch, work)
        if isinstance(changes, SavedValues):  # Rows were appended, which keep their values.
            count = math.prod(changes.shape)
            self.spread(count)
            changes = dict.fromkeys(range(count), changes.items[0])
        if text.suits_table(self.known, changes.values()):
            self._put(changes, work)
        else:
            items = self._whole().flat()
            for slot, value in changes.items():
                items[slot] = value
            self._rewrite(SavedValues("rows", self.known.shape, items), batch, work)
        pending = self.column.changed if self.column is not None else {}
        for slot, value in changes.items():
            if pending.get(slot) is value:  # Another thread may have written meanwhile.
                pending.pop(slot, None)
        return None

    def _catch_up(self) -> Shape:
        """Make `known` what the files hold, and return the batch size of the container."""
        link, table = self.link, self.known.items
        is_current = link.current_stamp() == link.stamp
        if is_current and isinstance(table, TextTable) and not self.is_cut_off:
            return table.shape[:1]
        batch = None if self.is_cut_off else self._batch(Folder(link.root))
        if batch is None:
            raise outdated(link.root)
        if not is_current or batch != self.known.shape[: len(batch)]:
            self._reread()
        return batch

    def _whole(self) -> SavedValues:
        """The stored values, with a mapping that covers all that was added to their heap."""
        if isinstance(self.known.items, TextTable):
            self._reread()
        return self.known

    def _put(self, changes: Mapping[int, Value], work: Path) -> None:
        root, link = Path(self.link.root), self.link
        (root / link.folder).mkdir(exist_ok=True)
        self.known.folder = link.folder
        if text.make_table(root, work, self.known):
            self._reread()
        table = self.known.items
        assert isinstance(table, TextTable)
        if table.is_wasteful(table.put(root, list(changes), list(changes.values()))):
            table = self._whole().items
            assert isinstance(table, TextTable)
            table.compact(root, work)
            self._reread()

    def _rewrite(self, values: SavedValues, batch: Shape, work: Path) -> None:
        link = self.link
        values.folder, folder = link.folder, Path(link.root, link.folder)
        files = manifests.files_of_values(values, batch, link.folder, False)
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (work / "file").write_bytes(content)
            # The file system's own clock is too coarse to tell quick writes apart.
            now = time.time_ns()
            os.utime(work / "file", ns=(now, now))
            os.replace(work / "file", Path(link.root, name))
        if isinstance(self.known.items, TextTable):
            text.remove_files(folder)
        link.stamp = link.current_stamp()
        self.hold(values)


class _MirroredCells(Cells):
    """Cells that look for the writes of others when they are asked whether they are uniform.

    Every read starts with that question.
    """

    __slots__ = ()
    on_write: Mirror  # pyright: ignore[reportIncompatibleVariableOverride]  # It is never replaced.
    _uniform: bool = vars(Cells)["uniform"]  # The slot that the property hides.

    @property
    def uniform(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]  # It acts as one.
        """Whether all slots hold one value."""
        if not is_compiling():
            self.on_write.refresh()
        return self._uniform

    @uniform.setter
    def uniform(self, value: bool) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]  # As above.
        self._uniform = value  # type: ignore[misc]  # It is a slot of the base under another name.

    def take(self, slots: list[int]) -> list[Value]:
        """Read the rows of a table together."""
        if self.uniform or self.lookup is not None or not isinstance(self.pool.items, ValuesOnDisk):
            return super().take(slots)
        return self.pool.items.take(slots)

    def settle(self) -> None:
        """Prepare for a write to some rows, without reading the others."""
        mirror, pool = self.on_write, self.pool
        if self.lookup is not None:
            with mirror.changing():
                super().settle()
            return
        if pool.lent and not self._uniform:  # Compiled code expects the values as they were.
            self.pool, pool.items = Pool([], 0), list(pool.items)
        mirror.spread(math.prod(self.shape))


def note_saved(item: SavedValues, root: str, token: str) -> None:
    """After a save, let the result read a large entry from its files, and tell the source."""
    item.stamp = atomic.stamp(f"{root}/{item.folder}{MANIFEST}")
    if os.path.exists(f"{root}/{item.folder}{text.INDEX}"):
        text.read_from_index(item, Folder(root, "r+"))
    old = None if item.node is None else item.node._cells_.on_write
    if isinstance(old, Mirror) and same_path(old.link.root, root):
        if (old.link.folder, old.link.token, old.cells.shape) == (item.folder, token, item.shape):
            with old.changing():
                old.hold(SavedValues(item.form, item.shape, item.items))
            old.link.stamp = item.stamp
        else:  # What saved itself is up to date, so it may go on in memory.
            old.link.writes, old.is_cut_off = False, True
