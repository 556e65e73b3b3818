"""Adding to a memmap directory: a new entry, or more rows."""

from __future__ import annotations

import json
import os
import shutil
import zlib
from pathlib import Path

from torch import Tensor

from tensordict._core import build, locking
from tensordict._core.entries.cells import interchangeable, same_value
from tensordict._core.errors import show_place
from tensordict._core.node import Entry, Node, Reason, Route, unwrapped
from tensordict._core.types import KeyPath, PathLike, Value
from tensordict._io import atomic, sharing
from tensordict._io.blocks import Block, Leaf
from tensordict._io.building import CPU, Builder
from tensordict._io.memmap import directory, manifests, mapped
from tensordict._io.memmap.directory import Options
from tensordict._io.memmap.folder import GROWING, Folder, owned_files, token_of
from tensordict._io.memmap.manifests import ADDED, MANIFEST
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.memmap.reader import Reader, records_of
from tensordict._io.outline import Group, Item, Values, blocks_in, outline_of, stacked_outline
from tensordict._io.sharing import Shared
from tensordict._tree import walk
from tensordict._tree.write import coerce


def add_tensor(
    node: Node, path: KeyPath, tensor: Tensor, options: Options, blank: bool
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
    outline = outline_of(addition)
    assert isinstance(outline, Group)
    if blank:
        directory.blank(outline)
    if backing.root is None:
        built = directory.to_memory(outline, options)
    else:
        built = _write_entry(store, backing, outline, key, options)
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


def _write_entry(store: Node, backing: Shared, outline: Group, key: str, options: Options) -> Node:
    root, item = Path(backing.root or ""), outline.entries[key]
    present = outline_of(store)
    assert isinstance(present, Group)
    present.entries[key] = item
    manifests.place(present, backing.folder, options.robust_key)
    outline.folder, blocks = backing.folder, blocks_in(item)
    with atomic.writing(root) as work:
        fields = Reader(Folder(root)).fields(backing.folder)
        if token_of(fields) != backing.token or key in records_of(fields):
            raise RuntimeError(f"{root} has changed since it was mapped. Call memmap_refresh_().")
        manifests.add_entry(fields, key, item, options.robust_key)
        files = manifests.group_files(item, options.robust_key, backing.token)
        files[backing.folder + MANIFEST] = json.dumps(fields).encode()
        stored = [block for block in blocks if block.nbytes]
        kept = {b for b in stored if _maps(b, root / b.name)}
        names = [block.name for block in stored if block not in kept] + list(files)
        _check_room(root, names[:-1], options.existsok)
        directory.make_folders(work / "new", outline)
        (work / "new").mkdir(exist_ok=True)
        directory.write_blocks(work / "new", [b for b in stored if b not in kept], set(), options)
        directory.write_files(work / "new", files)
        directory.make_folders(root, item)
        for name in names:  # The manifest that lists the entry comes last.
            atomic.sync(work / "new" / name)
            os.replace(work / "new" / name, root / name)
        built = Builder(Folder(root, "r+").tensor, device=CPU).run(outline)
    return sharing.mark(outline, built, backing)


def _maps(block: Block, path: Path) -> bool:
    origin = mapped.whole_file(block.source)
    return origin is not None and path.exists() and path.samefile(origin.filename)


def _check_room(root: Path, names: list[str], existsok: bool) -> None:
    replaceable = set(owned_files(root, names)) if existsok else set()
    for name in names:
        if os.path.lexists(root / name) and name not in replaceable:
            raise mapped.in_the_way(root / name)


def append(prefix: PathLike, rows: Node, allow_pickle: bool | None) -> None:
    """Add rows along the first dimension. The data is as before until the last moment."""
    if not os.path.isdir(prefix):
        raise ValueError(f"Rows can be appended only to a memmap directory, and {prefix} is none.")
    new = outline_of(rows)
    with atomic.replacing_folder(prefix, owned_files) as staged:
        source = Folder(prefix)
        reader = Reader(source, allow_pickle=allow_pickle)
        saved = directory.read_outline(source, reader)
        Builder(source.tensor, prefix, typed=False).run(saved)
        tails: list[tuple[Block, Block | None]] = []
        _extend(saved, new, (), source, tails)
        fields = reader.fields(saved.folder)
        robust_key = (fields.get(ADDED) or {}).get("escaped", True)
        old_names = {block: block.name for block, _ in tails}
        manifests.place(saved, "", robust_key)
        checksums = any(block.crc is not None for block, _ in tails)
        files = manifests.value_files(saved, checksums)
        directory.make_folders(staged, saved)
        for block, tail in tails:
            _grow(Path(prefix, old_names[block]), staged / block.name, block, tail)
        token = token_of(fields) or os.urandom(8).hex()
        directory.write_files(staged, files | manifests.group_files(saved, robust_key, token))


def _grow(old: Path, new: Path, block: Block, tail: Block | None) -> None:
    """Make `new` the file `old` with more bytes, without copying what is there."""
    size = block.nbytes - (tail.nbytes if tail else 0)
    if size and old.stat().st_nlink > 1:  # Another name, such as a backup's, must not grow too.
        shutil.copyfile(old, new)
    elif size:
        Path(f"{old}{GROWING}").touch()
        atomic.link(old, new)
    if not block.nbytes:
        return
    with open(new, "ab") as file:
        file.truncate(size)
        for chunk in tail.chunks() if tail else ():
            file.write(chunk)
            block.crc = None if block.crc is None else zlib.crc32(chunk, block.crc)


def _extend(
    saved: Item, new: Item, path: KeyPath, source: Folder, tails: list[tuple[Block, Block | None]]
) -> None:
    """Check that `new` continues `saved`, and give `saved` the joined shapes and values."""
    if isinstance(saved, Leaf) and isinstance(new, Leaf):
        return _extend_leaf(saved, new, path, source, tails)
    if isinstance(saved, Leaf) or isinstance(new, Leaf) or type(saved) is not type(new):
        raise _mismatch(path, "the same kind of entry", "another")
    if not saved.shape:
        raise _mismatch(path, "saved data with a batch dimension", "the batch size []")
    if not new.shape or saved.shape[1:] != new.shape[1:]:
        raise _mismatch(path, f"a batch size like {list(saved.shape)}", list(new.shape))
    if isinstance(saved, Values) and isinstance(new, Values):
        _extend_values(saved, new, path)
    if isinstance(saved, Group) and isinstance(new, Group):
        if saved.stack_dim is not None:
            raise _mismatch(path, "a dense container in the directory", "a lazy stack")
        if new.stack_dim is not None and new.node is not None:
            new = stacked_outline(new.node)
        names = [
            (g.cls or "").rpartition(".")[2] if g.needs_class else "TensorDict"
            for g in (saved, new)
        ]
        if names[0] != names[1]:
            raise _mismatch(path, f"a {names[0]}", f"a {names[1]}")
        if saved.entries.keys() != new.entries.keys():
            raise _mismatch(path, f"the keys {sorted(saved.entries)}", sorted(new.entries))
        for key, entry in saved.entries.items():
            _extend(entry, new.entries[key], (*path, key), source, tails)
    saved.shape = (saved.shape[0] + new.shape[0], *saved.shape[1:])
    return None


def _extend_leaf(
    saved: Leaf, new: Leaf, path: KeyPath, source: Folder, tails: list[tuple[Block, Block | None]]
) -> None:
    block, tail = saved.blocks["data"], new.blocks["data"]
    if saved.form != new.form or saved.form not in ("plain", "unbatched"):
        raise _mismatch(path, "dense tensors", f"a {saved.form} and a {new.form} one")
    if saved.form == "unbatched":
        if not same_value(source.tensor(block).as_subclass(Tensor), tail.source):
            raise _mismatch(path, "the saved value of an UnbatchedTensor", "another")
        tails.append((block, None))
        return
    if (block.dtype, block.shape[1:]) != (tail.dtype, tail.shape[1:]):
        expected, found = (f"rows of {b.dtype}{list(b.shape[1:])}" for b in (block, tail))
        raise _mismatch(path, expected, found)
    block.shape = (block.shape[0] + tail.shape[0], *block.shape[1:])
    tails.append((block, tail))


def _extend_values(saved: Values, new: Values, path: KeyPath) -> None:
    if saved.kind != "rows" and all(interchangeable(saved.items[0], item) for item in new.items):
        return
    if saved.kind == "meta":
        raise _mismatch(path, f"the saved MetaData {saved.items[0]!r}", repr(new.items[0]))
    saved.kind, saved.items = "rows", saved.flat() + new.flat()


def _mismatch(path: KeyPath, expected: str, found: Value) -> ValueError:
    place = show_place(path)
    return ValueError(f"Cannot append these rows{place}: expected {expected}, but found {found}.")
