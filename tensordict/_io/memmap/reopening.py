"""`memmap_like` over data that exists: what it keeps, and the warnings for what it cannot."""

from __future__ import annotations

import dataclasses
import math
import os

import torch

from tensordict._core import deprecations
from tensordict._core.entries.cells import interchangeable
from tensordict._core.errors import show_key
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, PathLike, Shape
from tensordict._io import atomic
from tensordict._io.building import TreeBuilder
from tensordict._io.format import LoadOptions, Opened, SaveOptions
from tensordict._io.memmap import archive, directory, manifests, text
from tensordict._io.memmap.folder import Folder, token_of
from tensordict._io.memmap.reader import Reader
from tensordict._io.sharing import Shared
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    items_in,
)
from tensordict._io.values import DamagedDataError, Pickled

_LISTED = 30


def blank(tree: SavedTree) -> SavedTree:
    """Make the tensors of a tree zeros. Nested tensors keep their sizes."""
    for _, item in items_in(tree):
        if isinstance(item, SavedTensor):
            item.blocks["data"].source = None
    return tree


def new_archive(tree: SavedTree, path: PathLike, options: SaveOptions) -> Node:
    """Save a blank tree as an archive that writes reach. Nothing of an old one is kept."""
    if options.existsok and archive.is_memmap_archive(path):
        merge = _Merge(path)
        old = archive.read(path, LoadOptions(lenient=True, content=False)).tree
        for key in old.leaves() if isinstance(old, SavedGroup) else [()]:
            merge.lose(key, "is replaced")
        merge.warn()
    return archive.save(tree, path, options, "r+")


def allocate(tree: SavedTree, prefix: PathLike, options: SaveOptions) -> Node:
    """Save a blank tree, starting from the rows that `prefix` holds under the same keys."""
    with atomic.exclusive(prefix):
        old = _existing(tree, prefix, options)
        merge = _Merge(prefix)
        if old is not None:
            merge.item(tree, old.tree, ())
            merge.warn()
        if old is None or merge.changes:
            result = directory.save(tree, prefix, options, written=merge.hide_extras)
        else:  # A buffer is reopened as it is, so those who have it open are not disturbed.
            merge.hide_extras()
            token = token_of(Reader(Folder(prefix)).fields(tree.folder))
            root, live = os.path.abspath(prefix), options.share_non_tensor
            result = directory.finish(
                tree, Shared(False, True, root, "", os.fspath(prefix), token, live)
            )
    return result


def _existing(tree: SavedTree, prefix: PathLike, options: SaveOptions) -> Opened | None:
    if not options.existsok or not os.path.exists(atomic.current(prefix) / manifests.MANIFEST):
        return None
    try:
        old = directory.read(
            prefix, LoadOptions(mode="r+", robust_key=options.robust_key, lenient=True)
        )
    except (DamagedDataError, FileNotFoundError) as error:
        error.add_note(f"memmap_like() keeps what {prefix} holds. Remove it to start anew.")
        raise
    asked = None if tree.node is None else type(tree.node)
    if (migration := TreeBuilder(prefix, asked=asked).migration(old.tree)) is not None:
        raise migration.writing_refused()
    return old


class _Merge:
    """Gives a template the values of saved data.

    Attributes:
        changes: Whether the files must change.
        losses: What happens to the values that cannot be kept.
        extras: The saved entries that the template lacks, by container.
    """

    def __init__(self, where: PathLike) -> None:
        self.where = where
        self.changes = False
        self.losses: list[str] = []
        self.extras: list[tuple[SavedGroup, str, KeyPath]] = []

    def warn(self) -> None:
        """Say what is about to be lost, and what a class will stumble over."""
        if self.losses:
            hidden = len(self.losses) - _LISTED
            listed = "; ".join(self.losses[:_LISTED]) + f"; and {hidden} more" * (hidden > 0)
            deprecations.warn(
                UserWarning,
                f"memmap_like() drops saved values of {self.where}: {listed}. "
                "To keep them, use another directory or a template like the saved data.",
            )
        if strays := [show_key(path) for group, _, path in self.extras if group.needs_class]:
            deprecations.warn(
                UserWarning,
                f"{self.where} holds {', '.join(strays)}, which the template lacks. The values "
                "stay there, and load with load(path, raw=True) or through a __migrate__.",
            )

    def hide_extras(self) -> None:
        """Take the entries that stay only in the files out of the template again."""
        for group, key, _ in self.extras:
            del group.entries[key]

    def lose(self, path: KeyPath, how: str) -> None:
        """Record that the values at a key are not kept."""
        self.changes = True
        self.losses.append(f"key {show_key(path)} {how}" if path else f"the data {how}")

    def item(self, new: SavedItem, old: SavedItem, path: KeyPath) -> None:
        """Let any entry start from the saved one."""
        if (
            isinstance(new, SavedGroup)
            and isinstance(old, SavedGroup)
            and new.stack_dim == old.stack_dim
        ):
            self.group(new, old, path)
        elif isinstance(new, SavedTensor) and isinstance(old, SavedTensor):
            self.tensor(new, old, path)
        elif isinstance(new, SavedValues) and isinstance(old, SavedValues):
            self.values(new, old, path)
        else:
            self.lose(path, "is replaced by another kind of entry")

    def group(self, new: SavedGroup, old: SavedGroup, path: KeyPath) -> None:
        """A container. It gains the saved entries that it lacks, until `hide_extras`."""
        facts = [(g.shape, g.names, g.kind, g.needs_class, g.schema_version) for g in (new, old)]
        self.changes |= facts[0] != facts[1] or not new.entries.keys() <= old.entries.keys()
        new.folder = old.folder
        for key, entry in old.entries.items():
            if key not in new.entries:
                extra = None if new.stack_dim is not None else _resized(entry, old.shape, new.shape)
                if extra is None:
                    self.lose((*path, key), "does not fit the template and is removed")
                    continue
                new.entries[key] = extra
                self.extras.append((new, key, (*path, key)))
            self.item(new.entries[key], entry, (*path, key))

    def tensor(self, new: SavedTensor, old: SavedTensor, path: KeyPath) -> None:
        """A tensor keeps its rows if they have the same dtype and shape."""
        block, stored = new.blocks["data"], old.blocks["data"]
        before, after = (f"{b.dtype}{list(b.shape)}" for b in (stored, block))
        alike = (new.form, block.dtype, len(block.shape), block.shape[1:]) == (
            old.form,
            stored.dtype,
            len(stored.shape),
            stored.shape[1:],
        )
        if not alike or not _have_same_sizes(new, old):
            return self.lose(path, f"is zeroed, as it was {before} and becomes {after}")
        block.source = stored.tensor()
        if block.shape < stored.shape:
            block.source = block.source[: block.shape[0]]
            self.lose(path, f"is cut from {stored.shape[0]} to {block.shape[0]} rows")
        new.blocks |= {part: sizes for part, sizes in old.blocks.items() if part != "data"}
        self.changes |= block.shape != stored.shape
        return None

    def values(self, new: SavedValues, old: SavedValues, path: KeyPath) -> None:
        """A non-tensor entry keeps its rows, and new ones get the values of the template."""
        if old.items[:1] and isinstance(old.items[0], Pickled):
            raise RuntimeError(
                "memmap_like() would keep the saved tensors, but cannot keep the pickled values "
                f"of key {show_key(path)}. Reopen the data with load_memmap(allow_pickle=True), or "
                "remove it."
            )
        new.folder, new.stamp = old.folder, old.stamp
        if "rows" not in (new.form, old.form) and interchangeable(new.items[0], old.items[0]):
            self.changes |= (new.form, new.shape) != (old.form, old.shape)
            return None
        if (
            "meta" in (new.form, old.form)
            or new.shape[1:] != old.shape[1:]
            or len(new.shape) != len(old.shape)
        ):
            return self.lose(path, "gets the values of the template")
        count, kept = math.prod(new.shape), math.prod(old.shape)
        if count < kept:
            self.lose(path, f"is cut from {old.shape[0]} to {new.shape[0]} rows")
        if count <= kept:
            new.form, new.in_file = old.form, old.in_file and count == kept
            new.items = (
                text.Joined([old], count) if old.form == "rows" and count < kept else old.items
            )
        else:
            self.changes = True
            new.form, new.items = "rows", text.Joined([old, _from(new, kept)], count)
        new.node = None
        return None


def _from(item: SavedValues, start: int) -> SavedValues:
    """The values from an element on."""
    count = math.prod(item.shape) - start
    return SavedValues(
        item.form, (count,), item.items[start:] if item.form == "rows" else item.items
    )


def _have_same_sizes(new: SavedTensor, old: SavedTensor) -> bool:
    """Say whether the rows of two nested tensors have the same shapes. Other tensors pass."""
    parts = new.blocks.keys() - {"data"}
    return parts == old.blocks.keys() - {"data"} and all(
        torch.equal(new.blocks[part].tensor().cpu(), old.blocks[part].tensor()) for part in parts
    )


def _resized(item: SavedItem, old: Shape, new: Shape) -> SavedItem | None:
    """A blank template of a saved entry, for a container that goes to another batch size."""
    if old[1:] != new[1:] or len(old) != len(new):
        return None
    if isinstance(item, SavedValues):
        shape = new + item.shape[len(old) :]
        return (
            SavedValues("one", shape, [None])
            if item.form == "rows"
            else SavedValues(item.form, shape, item.items)
        )
    if isinstance(item, SavedTensor):
        data = item.blocks["data"]
        if item.form not in ("plain", "unbatched") and old != new:
            return None
        shape = new + data.shape[len(old) :] if item.form == "plain" else data.shape
        return SavedTensor(
            item.form, {**item.blocks, "data": SavedBytes(shape, data.dtype)}, item.ragged_dim
        )
    if item.stack_dim is not None and old != new:
        return None
    shape = new + item.shape[len(old) :]
    group = dataclasses.replace(item, shape=shape, entries={})
    for key, entry in item.entries.items():
        sizes = (item.shape, shape) if item.stack_dim is None else ((), ())
        if (template := _resized(entry, *sizes)) is None:
            return None
        group.entries[key] = template
    return group
