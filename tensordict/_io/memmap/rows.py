"""Changing how many rows a memmap directory has."""

from __future__ import annotations

import math
import os
import zlib
from pathlib import Path

import torch
from torch import Tensor

from tensordict._core.entries.cells import interchangeable, same_value
from tensordict._core.errors import show_place
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, PathLike
from tensordict._io import atomic
from tensordict._io.building import TreeBuilder
from tensordict._io.format import SaveOptions
from tensordict._io.memmap import directory, manifests, text
from tensordict._io.memmap.folder import GROWING, Folder, owned_files
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.reader import Reader
from tensordict._io.nested import element_count
from tensordict._io.progress import Advance, progress_bar
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
    stacked_tree,
    tree_of,
)


def append(prefix: PathLike, rows: Node, allow_pickle: bool | None, progress: bool) -> None:
    """Add rows along the first dimension. The data is as before until the last moment."""
    new = _as_dense(tree_of(rows))
    with atomic.exclusive(prefix) as work:
        if os.path.isfile(prefix):
            raise ValueError(
                f"Rows can be appended only to a memmap directory, and {prefix} is none."
            )
        if not os.path.lexists(Path(prefix, MANIFEST)):
            if not new.shape:
                raise _mismatch((), "rows with a batch dimension", "the batch size []")
            directory.write(new, prefix, SaveOptions(copy_existing=True, progress=progress))
            return
        saved, reader = _read(prefix, allow_pickle)
        if (migration := TreeBuilder(prefix, asked=type(rows)).migration(saved)) is not None:
            raise migration.writing_refused()
        growth = _Growth(Path(prefix), reader)
        growth.extend(saved, new, ())
        growth.commit(saved, work, progress)


def truncate(prefix: PathLike, rows: int, allow_pickle: bool | None, progress: bool) -> None:
    """Keep the first rows. They are copied, since a mapping of a shortened file would crash."""
    if not os.path.isdir(prefix):
        raise ValueError(f"Only a memmap directory can be truncated, and {prefix} is none.")
    with atomic.exclusive(prefix):
        saved, reader = _read(prefix, allow_pickle)
        if not saved.shape or not 0 <= rows <= saved.shape[0]:
            raise ValueError(
                f"Cannot keep {rows} rows of {prefix}, whose batch size is {list(saved.shape)}."
            )
        if rows < saved.shape[0]:
            checksums = any(block.crc is not None for block in blocks_in(saved))
            _cut(saved, rows, ())
            options = SaveOptions(robust_key=reader.escaped, checksums=checksums, progress=progress)
            directory.write(saved, prefix, options)


def _read(prefix: PathLike, allow_pickle: bool | None) -> tuple[SavedTree, Reader]:
    source = Folder(prefix)
    reader = Reader(source, allow_pickle=allow_pickle)
    saved = directory.read_tree(source, reader)
    TreeBuilder(prefix, typed=False).run(saved)  # It checks that the parts fit together.
    return saved, reader


def _cut(item: SavedItem, rows: int, path: KeyPath) -> None:
    if isinstance(item, SavedTensor):
        return _cut_tensor(item, rows)
    item.shape = (rows, *item.shape[1:])
    if isinstance(item, SavedValues):
        if item.form == "rows":
            item.items = text.Joined(
                [SavedValues("rows", (len(item.items),), item.items)], math.prod(item.shape)
            )
    elif item.stack_dim == 0:
        if not rows:
            raise ValueError(f"Cannot keep 0 rows of the lazy stack{show_place(path)}.")
        item.entries = dict(list(item.entries.items())[:rows])
    else:
        for key, entry in item.entries.items():
            _cut(entry, rows, (*path, key))
    return None


def _cut_tensor(item: SavedTensor, rows: int) -> None:
    if item.form == "unbatched":
        return
    parts = {part: block.tensor() for part, block in item.blocks.items()}
    cut = {part: tensor[: rows + (part == "offsets")] for part, tensor in parts.items()}
    if item.form == "strided":
        cut["data"] = parts["data"][: element_count(cut["shape"], "The part to keep")]
    elif item.form == "jagged":  # Rows that have `lengths` may lie anywhere in the values.
        end = None if "lengths" in parts else int(cut["offsets"][-1])
        cut["data"] = parts["data"][(*[slice(None)] * (item.ragged_dim - 1), slice(end))]
    item.blocks = {part: SavedBytes.of(tensor) for part, tensor in cut.items()}


def _as_dense(tree: SavedTree) -> SavedTree:
    """Make each lazy stack the dense container that it reads as, and close up jagged rows."""
    if isinstance(tree, SavedValues):
        return tree
    if tree.stack_dim is not None and tree.node is not None:
        tree = stacked_tree(tree.node)
    for key, entry in tree.entries.items():
        if not isinstance(entry, SavedTensor):
            tree.entries[key] = _as_dense(entry)
        elif entry.form == "jagged" and entry.ragged_dim == 1:
            tree.entries[key] = _without_gaps(entry)
    return tree


def _without_gaps(jagged: SavedTensor) -> SavedTensor:
    """The same rows, one after the other, from the first value to the last."""
    data, offsets = jagged.blocks["data"].tensor(), jagged.blocks["offsets"].tensor()
    if "lengths" in jagged.blocks:
        lengths = jagged.blocks["lengths"].tensor()
        spans = zip(offsets.tolist(), lengths.tolist(), strict=False)
        data = torch.cat([data[:0], *(data[start : start + length] for start, length in spans)])
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    data = data[int(offsets[0]) : int(offsets[-1])]
    return SavedTensor(
        "jagged", {"data": SavedBytes.of(data), "offsets": SavedBytes.of(offsets - offsets[0])}
    )


class _Growth:
    """One append: first all checks, then all writes.

    Attributes:
        tails: Each saved block, with its file and what is added to it.
        tables: Each large non-tensor entry as it is saved, with the values that are added.
    """

    def __init__(self, root: Path, reader: Reader) -> None:
        self.root, self.reader = root, reader
        self.tails: list[tuple[SavedBytes, Path, SavedBytes | None]] = []
        self.tables: dict[SavedValues, tuple[SavedValues, SavedValues]] = {}

    def extend(self, saved: SavedItem, new: SavedItem, path: KeyPath) -> None:
        """Check that `new` continues `saved`, and give `saved` the joined shapes and values."""
        if isinstance(saved, SavedTensor) and isinstance(new, SavedTensor):
            return self._tensor(saved, new, path)
        if (
            isinstance(saved, SavedTensor)
            or isinstance(new, SavedTensor)
            or type(saved) is not type(new)
        ):
            raise _mismatch(path, "the same kind of entry", "another")
        if not saved.shape:
            raise _mismatch(path, "saved data with a batch dimension", "the batch size []")
        if not new.shape or saved.shape[1:] != new.shape[1:]:
            raise _mismatch(path, f"a batch size like {list(saved.shape)}", list(new.shape))
        if isinstance(saved, SavedValues) and isinstance(new, SavedValues):
            self._values(saved, new, path)
        if isinstance(saved, SavedGroup) and isinstance(new, SavedGroup):
            self._group(saved, new, path)
        saved.shape = (saved.shape[0] + new.shape[0], *saved.shape[1:])
        return None

    def _group(self, saved: SavedGroup, new: SavedGroup, path: KeyPath) -> None:
        if saved.stack_dim is not None:
            raise _mismatch(path, "a dense container in the directory", "a lazy stack")
        names = [
            (g.kind or "").rpartition(".")[2] if g.needs_class else "TensorDict"
            for g in (saved, new)
        ]
        if names[0] != names[1]:
            raise _mismatch(path, f"a {names[0]}", f"a {names[1]}")
        if saved.entries.keys() != new.entries.keys():
            raise _mismatch(path, f"the keys {sorted(saved.entries)}", sorted(new.entries))
        for key, entry in saved.entries.items():
            self.extend(entry, new.entries[key], (*path, key))

    def _tensor(self, saved: SavedTensor, new: SavedTensor, path: KeyPath) -> None:
        if saved.form != new.form:
            raise _mismatch(path, f"a {saved.form} tensor", f"a {new.form} one")
        if saved.form == "unbatched":
            block = saved.blocks["data"]
            if not same_value(block.tensor().as_subclass(Tensor), new.blocks["data"].source):
                raise _mismatch(path, "the saved value of an UnbatchedTensor", "another")
            self.tails.append((block, self.root / block.name, None))
            return
        tails = _jagged_tails(saved, new, path) if saved.form == "jagged" else new.blocks
        for part, block in saved.blocks.items():
            tail = tails[part]
            if (block.dtype, block.shape[1:]) != (tail.dtype, tail.shape[1:]):
                expected, found = (f"rows of {b.dtype}{list(b.shape[1:])}" for b in (block, tail))
                raise _mismatch(path, expected, found)
            block.shape = (block.shape[0] + tail.shape[0], *block.shape[1:])
            self.tails.append((block, self.root / block.name, tail))

    def _values(self, saved: SavedValues, new: SavedValues, path: KeyPath) -> None:
        if saved.form != "rows" and all(interchangeable(saved.items[0], v) for v in new.items):
            return
        if saved.form == "meta":
            raise _mismatch(path, f"the saved MetaData {saved.items[0]!r}", repr(new.items[0]))
        before = SavedValues(saved.form, saved.shape, saved.items, folder=saved.folder)
        if text.suits_table(before, new.items):
            self.tables[saved] = before, new
        count = math.prod(saved.shape) + math.prod(new.shape)
        saved.form, saved.items = "rows", text.Joined([before, new], count)

    def commit(self, saved: SavedTree, work: Path, progress: bool) -> None:
        """Write the longer data, and make it count."""
        robust_key, token = self.reader.escaped, self.reader.tokens.get(saved.folder)
        manifests.place(saved, "", robust_key)
        checksums = any(block.crc is not None for block, _, _ in self.tails)
        files, indexed = directory.value_files(saved, checksums, but=self.tables)
        total = sum(tail.nbytes for _, _, tail in self.tails if tail)
        for before, _ in self.tables.values():
            text.make_table(self.root, work, before)
        with (
            atomic.replacing_folder(self.root, owned_files) as staged,
            progress_bar(total, progress) as advance,
        ):
            directory.make_folders(staged, saved)
            for block, old, tail in self.tails:
                _grow(old, staged / block.name, block, tail, advance)
            for item, (before, new) in self.tables.items():
                state = self.reader.fields(before.folder)[manifests.ADDED]["table"]
                table = text.TextTable(self.reader.source, before.folder, before.shape, state)
                added = text.Joined([new], math.prod(new.shape))
                table.stage_longer(self.root, staged, item.folder, item.shape, added)
            directory.write_blocks(
                staged, directory.write_indexed(staged, indexed), {}, SaveOptions()
            )
            # Data of PyPI's tensordict has no token, and its open handles go by that.
            directory.write_files(staged, files | manifests.group_files(saved, robust_key, token))


def _jagged_tails(saved: SavedTensor, new: SavedTensor, path: KeyPath) -> dict[str, SavedBytes]:
    """The values of new jagged rows, and their offsets as they continue the saved ones."""
    offsets, end = saved.blocks["offsets"].tensor(), saved.blocks["data"].shape[0]
    if (saved.ragged_dim, new.ragged_dim) != (1, 1):
        raise _mismatch(path, "jagged tensors that are ragged in dimension 1", "another dimension")
    if "lengths" in saved.blocks or int(offsets[-1]) != end:
        raise _mismatch(path, "a jagged tensor that was saved contiguous", "one with gaps")
    shifted = new.blocks["offsets"].tensor()[1:].long() + end
    if len(shifted) and int(shifted[-1]) > torch.iinfo(offsets.dtype).max:
        raise _mismatch(path, f"no more values than {offsets.dtype} counts", int(shifted[-1]))
    return {"data": new.blocks["data"], "offsets": SavedBytes.of(shifted.to(offsets.dtype))}


def _grow(
    old: Path, new: Path, block: SavedBytes, tail: SavedBytes | None, advance: Advance
) -> None:
    """Make `new` the file `old` with more bytes, without copying what is there."""
    size = block.nbytes - (tail.nbytes if tail else 0)
    if size:
        Path(f"{old}{GROWING}").touch()
        atomic.link_unshared(old, new)
    if not block.nbytes:
        return
    with open(new, "ab") as file:
        file.truncate(size)
        for chunk in tail.chunks() if tail else ():
            advance(file.write(chunk))
            block.crc = None if block.crc is None else zlib.crc32(chunk, block.crc)


def _mismatch(path: KeyPath, expected: str, found: object) -> ValueError:
    place = show_place(path)
    return ValueError(f"Cannot append these rows{place}: expected {expected}, but found {found}.")
