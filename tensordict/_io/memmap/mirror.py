"""Keeping a non-tensor entry and its files alike, as a mapping does for a tensor."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from tensordict._core.entries.cells import Cells, Pool
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.layout import numel
from tensordict._core.types import Shape, Value
from tensordict._io import atomic
from tensordict._io.memmap import manifests
from tensordict._io.memmap.folder import Folder, token_of
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.reader import Reader
from tensordict._io.outline import Values, shape_from
from tensordict._io.storages import by_value
from tensordict._pickle import pickled_as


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
class Link:
    """Where the files of a non-tensor entry are.

    Attributes:
        root: The saved directory, or a scratch folder for data that is only shared.
        folder: The entry's folder in it.
        parent: The folder of its container. None in a scratch folder.
        token: The save that wrote it.
        allow_pickle: Whether to load the pickles that others write there.
        live: Whether reads look for the writes of others.
        stamp: The version of the files that the entry holds.
    """

    root: str
    folder: str
    parent: str | None
    token: object
    allow_pickle: bool | None
    live: bool
    stamp: object = None

    def current_stamp(self) -> object:
        """The version of the files on the disk."""
        return atomic.stamp(f"{self.root}/{self.folder}{MANIFEST}")

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        # It must go along exactly when the tensors beside it go by reference.
        return (nothing, ()) if self.parent is None or by_value(protocol) else _send(self)


@pickled_as("nothing", safe=True)
def nothing() -> None:
    """What is unpickled in place of an object that stays behind."""


def _send(link: Link) -> Any:  # Any: a recipe for pickle.
    return Link, dataclasses.astuple(link)


ForkingPickler.register(Link, _send)


class Guard:
    """Runs after each write to an entry. This one undoes the write, which no file could keep."""

    def __init__(self, entry: NonTensorNode, where: object) -> None:
        self.cells, self.where = entry._cells_, where
        self.kind = "meta" if entry._is_metadata_ else "one"
        self.known = self.held()
        self.cells.on_write = self

    def __call__(self) -> None:
        self.hold(self.known)
        raise RuntimeError(
            f"The non-tensor values in {self.where} cannot be changed in place, as only its "
            "tensors can. Save a changed clone(), or use a memmap directory."
        )

    def held(self) -> Values:
        """The values in memory."""
        cells = self.cells
        if cells.lookup is not None:
            cells.settle()
        kind = self.kind if cells.uniform else "rows"
        return Values(kind, cells.shape, list(cells.pool.values()))

    def hold(self, values: Values) -> None:
        """Put values into memory. Rows that were appended since the load are left out."""
        cells = self.cells
        if values.kind != "rows" and cells.uniform:
            cells.pool = Pool(values.items[:1], 1)
        else:
            count = numel(cells.shape)
            cells.pool, cells.uniform, cells.lookup = (
                Pool(values.flat()[:count], count),
                False,
                None,
            )


class Mirror(Guard):
    """Writes an entry's files after each write to it, merged with what others have written."""

    def __init__(self, entry: NonTensorNode, link: Link, scratch: Scratch | None = None) -> None:
        super().__init__(entry, link.root)
        self.link, self.scratch, self.busy = link, scratch, False
        if link.live:
            self.cells.__class__ = _LiveCells

    def __call__(self) -> None:
        self.busy = True
        try:
            if os.path.isdir(self.link.root):
                with atomic.writing(Path(self.link.root)) as work:
                    self._store(work)
        except BaseException:
            self.hold(self.known)
            raise
        finally:
            self.known, self.busy = self.held(), False

    def refresh(self) -> None:
        """Take in what others have written."""
        if self.busy or (version := self.link.current_stamp()) in (None, self.link.stamp):
            return
        self.busy = True
        try:
            if (batch := self._batch()) is not None:
                self.hold(self._stored(batch))
            self.known, self.link.stamp = self.held(), version
        finally:
            self.busy = False

    def _batch(self) -> Shape | None:
        """The saved batch size of the container. None once another save has replaced the data."""
        link = self.link
        if link.parent is None:
            return self.cells.shape
        try:
            fields = Reader(Folder(link.root)).fields(link.parent)
        except FileNotFoundError:
            return None
        if token_of(fields) != link.token or "shape" not in fields:
            return None
        return shape_from(fields["shape"])

    def _stored(self, batch: Shape) -> Values:
        reader = Reader(Folder(self.link.root), allow_pickle=self.link.allow_pickle)
        stored = reader.outline(self.link.folder, batch)
        if not isinstance(stored, Values) or stored.shape[1:] != self.cells.shape[1:]:
            raise RuntimeError(f"{self.link.root} has changed since it was loaded. Load it again.")
        return stored

    def _store(self, work: Path) -> None:
        link, values, batch = self.link, self.held(), self._batch()
        if batch is None:
            return
        if link.current_stamp() != link.stamp or batch != values.shape[: len(batch)]:
            values = _merged(self._stored(batch), self.known, values)
            self.hold(values)
        values.folder = link.folder
        folder = Path(link.root, link.folder)
        folder.mkdir(exist_ok=True)
        for name, content in manifests.files_of_values(values, batch, link.folder, False).items():
            (work / "file").write_bytes(content)
            # The file system's own clock is too coarse to tell quick writes apart.
            now = time.time_ns()
            os.utime(work / "file", ns=(now, now))
            os.replace(work / "file", Path(link.root, name))
        link.stamp = link.current_stamp()


class _LiveCells(Cells):
    """Cells that look for the writes of other processes whenever they are read."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Value:
        if name in ("pool", "uniform", "lookup"):
            object.__getattribute__(self, "on_write").refresh()
        return object.__getattribute__(self, name)


def _merged(stored: Values, before: Values, after: Values) -> Values:
    """The stored values, with the changes from `before` to `after`."""
    if after.kind != "rows" and after.shape == stored.shape:
        return after
    items = list(stored.flat())
    for at, (old, new) in enumerate(zip(before.flat(), after.flat(), strict=True)):
        if old is not new:
            items[at] = new
    return Values("rows", stored.shape, items)
