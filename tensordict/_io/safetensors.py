"""safetensors files, with the structure of the container in their metadata."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensordict._core.errors import MAX_DEPTH, show_key
from tensordict._core.extras import require
from tensordict._core.layout import as_names, numel
from tensordict._core.types import KeyPath, PathLike, Shape
from tensordict._io import atomic, storages
from tensordict._io.classes import plain_name
from tensordict._io.format import Glimpse, LoadOptions, Opened, SaveOptions
from tensordict._io.progress import progress_bar
from tensordict._io.stored import (
    CHUNK,
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
    items_in,
    stacked_tree,
)
from tensordict._io.stored_json import (
    VERSION,
    check_depth,
    check_version,
    checked,
    expect,
    from_json,
    optional_size,
    shape_from,
    to_json,
)
from tensordict._io.values import Json, NotEncodableError, approximate, damaged, parse_json

_COMMON, _OWN = "tensordict", "tensordict_typed"


def recognises(glimpse: Glimpse) -> bool:
    """Say whether a file starts with the length of a JSON header, and that header."""
    return glimpse.head[8:9] == b"{"


def write(tree: SavedTree, path: PathLike, options: SaveOptions) -> None:
    """Write a file, whole or not at all."""
    library = require("safetensors.torch", "safetensors")
    tree = _merge_stacks(tree)
    blocks = _named_blocks(tree)
    to_json(tree)
    total = sum(block.nbytes for block in blocks.values())
    with atomic.replacing_file(path) as staged, progress_bar(total, options.progress) as advance:
        densifier = _Densifier(staged)
        tensors = {name: densifier.dense(block) for name, block in blocks.items()}
        for name, block in blocks.items():
            block.crc = SavedBytes.of(tensors[name]).checksum() if options.checksums else None
        try:
            common = {"version": 1, "root": _node(tree)}
        except NotEncodableError as error:  # PyPI's tensordict must fail, and not load a part.
            common = {"version": f"unsupported: {error}"}
        own = {"version": VERSION, "root": to_json(tree)}
        try:
            library.save_file(tensors, staged, {_COMMON: json.dumps(common), _OWN: json.dumps(own)})
        except KeyError as error:
            raise NotEncodableError(f"safetensors cannot hold the dtype {error}.") from None
        except require("safetensors", "safetensors").SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        advance(total)  # The library writes all tensors in one call.


def _merge_stacks(item: SavedTree) -> SavedTree:
    """Store a lazy stack whose members are alike as other programs expect: stacked."""
    if isinstance(item, SavedValues):
        return item
    if item.stack_dim is not None and item.node is not None and _are_alike(item):
        dim, first = item.stack_dim, dict(items_in(item.entries["0"]))
        item = stacked_tree(item.node)
        item.split_dim = dim
        for path, below in items_in(item):  # A value that all members have stays one value.
            own = first.get(path)
            if (
                isinstance(below, SavedValues)
                and isinstance(own, SavedValues)
                and own.form != "rows"
            ):
                below.form, below.items = own.form, own.items
    for key, entry in item.entries.items():
        item.entries[key] = entry if isinstance(entry, SavedTensor) else _merge_stacks(entry)
    return item


def _are_alike(stack: SavedGroup) -> bool:
    members = list(stack.entries.values())
    forms = {item.form for _, item in items_in(stack) if isinstance(item, SavedTensor)}
    plain = forms == {"plain"} and not any(getattr(member, "kind", None) for member in members)
    return plain and len({json.dumps(to_json(member)) for member in members}) == 1


def _named_blocks(tree: SavedTree) -> dict[str, SavedBytes]:
    paths: dict[str, KeyPath] = {"__metadata__": ("__metadata__",)}
    blocks: dict[str, SavedBytes] = {}
    for path, item in items_in(tree):
        for part, block in item.blocks.items() if isinstance(item, SavedTensor) else ():
            block.name = ".".join(path if part == "data" else (*path, part))
            if block.name in paths:
                raise NotEncodableError(
                    f"Cannot save key {show_key(path)}: its name {block.name!r} is taken by "
                    f"{show_key(paths[block.name])}. Rename one of them."
                )
            paths[block.name], blocks[block.name] = path, block
    return blocks


class _Densifier:
    """Gives contiguous CPU tensors that share no memory. Past a budget, copies go to the disk."""

    def __init__(self, scratch: PathLike) -> None:
        self.scratch, self.budget = scratch, 16 * CHUNK
        self.seen: set[int] = set()

    def dense(self, block: SavedBytes) -> Tensor:
        """The tensor of a block: its source if that will do."""
        source = block.source
        if isinstance(source, Tensor) and source.is_cpu and source.is_contiguous():
            address = source.untyped_storage().data_ptr()
            if address not in self.seen and not (source.is_conj() or source.is_neg()):
                self.seen.add(address)
                return source.detach()
        if block.nbytes <= min(CHUNK, max(self.budget, CHUNK >> 8)):
            self.budget -= block.nbytes
            tensor = torch.empty(block.shape, dtype=block.dtype, device="cpu")
            block.copy_into(tensor)
            return tensor
        with open(spill := f"{self.scratch}.{id(block)}", "wb") as stream:
            block.write(stream, sparse=True)
        return storages.mapped_file(spill, block.dtype, block.shape, Tensor)


def _node(group: SavedItem) -> Json:
    """Spell a tree as PyPI's tensordict does."""
    if not isinstance(group, SavedGroup) or group.stack_dim is not None:
        raise NotEncodableError("a stack whose members differ")
    node: Json = {"batch_size": group.shape, "names": group.names, "keys": {}}
    if group.needs_class:
        node["class"] = f"<class '{group.kind}'>"
    if group.split_dim is not None:
        node["stack_dim"] = group.split_dim
    for key, item in group.entries.items():
        if isinstance(item, SavedTensor) and item.form in ("plain", "unbatched"):
            unbatched = {"unbatched": True} if item.form == "unbatched" else {}
            node["keys"][key] = {"tensor": item.blocks["data"].name, **unbatched}
        elif isinstance(item, SavedValues) and item.form != "rows":
            node["keys"][key] = {"non_tensor": approximate(item.items[0])}
        elif isinstance(item, SavedGroup):
            node["keys"][key] = {"td": _node(item)}
        else:
            raise NotEncodableError(f"the nested tensor or per-row values {key!r}")
    return node


def read(path: PathLike, options: LoadOptions) -> Opened:
    """Map a file privately."""
    return Opened(_read_tree(path), device=None)


def _read_tree(path: PathLike) -> SavedTree:
    with _opened(path) as file:
        metadata = file.metadata() or {}
        stored = {name: SavedBytes.of(file.get_tensor(name)) for name in file.offset_keys()}
    for name, block in stored.items():
        block.name = name
    with checked(path):
        field = next((field for field in (_OWN, _COMMON) if field in metadata), None)
        if field is None:
            return _by_dots(stored)
        fields = parse_json(metadata[field], path)
        check_version(fields["version"], path)
        root = fields["root"]
        tree = from_json(root, path) if field == _OWN else _tree(root, stored, 0)
        if isinstance(tree, SavedTensor):
            raise TypeError("expected a container")
        blocks = blocks_in(tree)
        expect(sorted(b.name for b in blocks) == sorted(stored), "the tensors that it lists")
        for block in blocks:
            found = stored[block.name]
            expect(
                (found.shape, found.dtype) == (block.shape, block.dtype), f"another {block.name}"
            )
            block.source = found.source
        _check_splits(tree, os.path.getsize(path))
    return tree


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Any]:  # Any: the library is loaded on first use.
    library = require("safetensors", "safetensors")
    try:
        with (
            storages.opened(path, "r") as opened,
            library.safe_open(opened.stable_path(), "pt") as file,
        ):
            yield file
    except (library.SafetensorError, RuntimeError, TypeError) as error:
        raise damaged(path, str(error)) from None


def _check_splits(tree: SavedTree, size: int) -> None:
    """A stack may not declare more members than the file has bytes."""
    for _, item in items_in(tree):
        if isinstance(item, SavedGroup) and item.split_dim is not None:
            members = numel([count or 1 for count in item.shape[: item.split_dim + 1]])
            expect(item.shape[item.split_dim] > 0 and members <= size, "a stack within the limits")


def _tree(node: Json, stored: dict[str, SavedBytes], depth: int) -> SavedGroup:
    """Read a node that PyPI's tensordict wrote."""
    check_depth(depth)
    shape: Shape = shape_from(node["batch_size"])
    group = SavedGroup(shape, as_names(node.get("names"), len(shape)))
    group.split_dim = optional_size(node.get("stack_dim"))
    if "class" in node:
        group.kind, group.needs_class = plain_name(node["class"]), True
    for key, record in node["keys"].items():
        if "tensor" in record:
            form = "unbatched" if record.get("unbatched") else "plain"
            group.entries[key] = SavedTensor(form, {"data": stored[record["tensor"]]})
        elif "td" in record:
            group.entries[key] = _tree(record["td"], stored, depth + 1)
        else:
            group.entries[key] = SavedValues("one", shape, [record["non_tensor"]])
    return group


def _by_dots(stored: dict[str, SavedBytes]) -> SavedGroup:
    """Nest names at their dots. Where a name is also a tensor, the rest stays one key."""
    root = SavedGroup()
    for name, block in stored.items():
        group, parts, depth = root, name.split(".", MAX_DEPTH), 0
        while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) not in stored:
            child = group.entries.setdefault(parts[depth], SavedGroup())
            assert isinstance(child, SavedGroup)
            group, depth = child, depth + 1
        group.entries[".".join(parts[depth:])] = SavedTensor("plain", {"data": block})
    return root
