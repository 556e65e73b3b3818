"""Adding an entry to a memory-mapped container and to its directory."""

from __future__ import annotations

import json
import os
from pathlib import Path

from torch import Tensor

from tensordict._core import build, locking
from tensordict._core.layout import CPU
from tensordict._core.node import Entry, Node, Reason, Route, unwrapped
from tensordict._core.types import KeyPath
from tensordict._io import atomic, sharing
from tensordict._io.building import TreeBuilder
from tensordict._io.format import SaveOptions
from tensordict._io.memmap import directory, manifests, mapped, reopening
from tensordict._io.memmap.folder import Folder, owned_files, token_of
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.memmap.reader import Reader, records_of
from tensordict._io.sharing import Shared
from tensordict._io.stored import SavedBytes, SavedGroup, blocks_in, tree_of
from tensordict._io.values import outdated
from tensordict._tree import walk
from tensordict._tree.write import coerce


def add_tensor(
    node: Node, path: KeyPath, tensor: Tensor, options: SaveOptions, blank: bool
) -> MemoryMappedTensor:
    """Add a mapped copy of `tensor`, or zeros like it, to a memory-mapped container."""
    key, *rest = path
    if rest and (child := walk.child_of(node, key)) is not None:
        return add_tensor(child, tuple(rest), tensor, options, blank)
    store = unwrapped(node)
    backing = store._backing_
    if not isinstance(backing, Shared) or not backing.is_memmap or store._members_ is not None:
        raise RuntimeError(
            "Can only make a memmap tensor within a memory-mapped tensordict that is no lazy "
            "stack. Call memmap_() first."
        )
    if key in store._keys_():
        raise RuntimeError(f"The key {key!r} already exists. Write into it, or use another key.")
    addition = build.dense({}, store._shape_, None, store._names_)
    coerce.fill(addition, {path: tensor})
    _check_field(node, key, addition._read_(key))
    tree = tree_of(addition)
    assert isinstance(tree, SavedGroup)
    if blank:
        reopening.blank(tree)
    if backing.root is None:
        built = directory.to_memory(tree, options)
    else:
        built = _write_entry(store, backing, tree, key, options)
    entry = built._read_(key)
    store._bind_(key, entry)
    if isinstance(entry, Node):
        locking.lock(entry, store)
    return walk.fetch(store, path)  # type: ignore[return-value]  # It is the tensor just added.


def _check_field(node: Node, key: str, entry: Entry) -> None:
    """Let a typed container refuse the key, although it is locked."""
    if node._source_ is not None:
        unlocked = build.dense({}, node._shape_, None, None)
        node._wrap_(unlocked, Reason.SHELL)._admit_(key, entry, Route.SET)


def _write_entry(
    store: Node, backing: Shared, tree: SavedGroup, key: str, options: SaveOptions
) -> Node:
    root, item = Path(backing.root or ""), tree.entries[key]
    present = tree_of(store)
    assert isinstance(present, SavedGroup)
    present.entries[key] = item
    manifests.place(present, backing.folder, options.robust_key)
    tree.folder, blocks = backing.folder, blocks_in(item)
    with atomic.writing(root) as work:
        fields = Reader(Folder(root)).fields(backing.folder)
        is_same = token_of(fields) == backing.token and fields.get("shape") == list(store._shape_)
        if not is_same or key in records_of(fields):
            raise outdated(root, "has changed")
        manifests.add_entry(fields, key, item, options.robust_key)
        files = manifests.group_files(item, options.robust_key, backing.token)
        files[backing.folder + MANIFEST] = json.dumps(fields).encode()
        stored = [block for block in blocks if block.nbytes]
        kept = {b for b in stored if _maps(b, root / b.name)}
        names = [block.name for block in stored if block not in kept] + list(files)
        _check_room(root, names[:-1], options.existsok)
        directory.make_folders(work / "new", tree)
        (work / "new").mkdir(exist_ok=True)
        directory.write_blocks(work / "new", [b for b in stored if b not in kept], {}, options)
        directory.write_files(work / "new", files)
        directory.make_folders(root, item)
        for name in names:  # The manifest that lists the entry comes last.
            atomic.sync(work / "new" / name)
            os.replace(work / "new" / name, root / name)
        built = TreeBuilder(device=CPU, fetch=Folder(root, "r+").tensor).run(tree)
    return sharing.mark(tree, built, backing)


def _maps(block: SavedBytes, path: Path) -> bool:
    origin = mapped.whole_file(block.source)
    return origin is not None and path.exists() and path.samefile(origin.filename)


def _check_room(root: Path, names: list[str], existsok: bool) -> None:
    taken = [name for name in names if os.path.lexists(root / name)]
    replaceable = set(owned_files(root, taken)) if taken and existsok else set()
    for name in taken:
        if name not in replaceable:
            raise mapped.in_the_way(root / name)
