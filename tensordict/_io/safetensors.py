"""safetensors files, with the structure of the container in their metadata."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensordict._core.errors import MAX_DEPTH, show_key
from tensordict._core.extras import require
from tensordict._core.layout import as_device, as_names, numel
from tensordict._core.types import DeviceLike, KeyPath, PathLike, Shape, Value
from tensordict._io import atomic, storages
from tensordict._io.blocks import CHUNK, Block, Leaf, block_of, checksum_of, source_of
from tensordict._io.building import Builder
from tensordict._io.classes import plain_name
from tensordict._io.outline import (
    VERSION,
    Group,
    Item,
    Outline,
    Values,
    blocks_in,
    check_depth,
    check_version,
    checked,
    expect,
    from_json,
    items_in,
    optional_size,
    outline_of,
    shape_from,
    stacked_outline,
    to_json,
)
from tensordict._io.values import Json, NotEncodableError, approximate, damaged, parse_json

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection

_COMMON, _OWN = "tensordict", "tensordict_typed"


def to_safetensors(data: TensorCollection, path: PathLike, *, checksums: bool = False) -> None:
    """Save a container as a safetensors file, whole or not at all.

    Each tensor is named by its key, joined with dots. Batch sizes, names, classes and non-tensor
    values go in the metadata. Values that only a pickle can hold are refused.

    Args:
        data: The container.
        path: The file to write.
        checksums: Record a checksum of each tensor, for `verify_saved`.
    """
    library = require("safetensors.torch", "safetensors")
    outline = _merge_stacks(outline_of(data))
    blocks = _named_blocks(outline)
    to_json(outline)
    with atomic.replacing_file(path) as staged:
        seen: set[int] = set()
        tensors = {name: _dense(block, staged.parent, seen) for name, block in blocks.items()}
        for name, block in blocks.items():
            block.crc = checksum_of(block_of(tensors[name]), int) if checksums else None
        try:
            common = {"version": 1, "root": _node(outline)}
        except NotEncodableError as error:  # PyPI's tensordict must fail, and not load a part.
            common = {"version": f"unsupported: {error}"}
        own = {"version": VERSION, "root": to_json(outline)}
        try:
            library.save_file(tensors, staged, {_COMMON: json.dumps(common), _OWN: json.dumps(own)})
        except KeyError as error:
            raise NotEncodableError(f"safetensors cannot hold the dtype {error}.") from None
        except require("safetensors", "safetensors").SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None


def _merge_stacks(item: Outline) -> Outline:
    """Store a lazy stack whose members are alike as other programs expect: stacked."""
    if isinstance(item, Values):
        return item
    if item.stack_dim is not None and item.node is not None and _are_alike(item):
        dim, first = item.stack_dim, dict(items_in(item.entries["0"]))
        item = stacked_outline(item.node)
        item.split_dim = dim
        for path, below in items_in(item):  # A value that all members have stays one value.
            own = first.get(path)
            if isinstance(below, Values) and isinstance(own, Values) and own.kind != "rows":
                below.kind, below.items = own.kind, own.items
    for key, entry in item.entries.items():
        item.entries[key] = entry if isinstance(entry, Leaf) else _merge_stacks(entry)
    return item


def _are_alike(stack: Group) -> bool:
    members = list(stack.entries.values())
    forms = {item.form for _, item in items_in(stack) if isinstance(item, Leaf)}
    plain = forms == {"plain"} and not any(getattr(member, "cls", None) for member in members)
    return plain and len({json.dumps(to_json(member)) for member in members}) == 1


def _named_blocks(outline: Outline) -> dict[str, Block]:
    paths: dict[str, KeyPath] = {"__metadata__": ("__metadata__",)}
    blocks: dict[str, Block] = {}
    for path, item in items_in(outline):
        for part, block in item.blocks.items() if isinstance(item, Leaf) else ():
            block.name = ".".join(path if part == "data" else (*path, part))
            if block.name in paths:
                raise NotEncodableError(
                    f"Cannot save key {show_key(path)}: its name {block.name!r} is taken by "
                    f"{show_key(paths[block.name])}. Rename one of them."
                )
            paths[block.name], blocks[block.name] = path, block
    return blocks


def _dense(block: Block, scratch: PathLike, seen: set[int]) -> Tensor:
    """A contiguous CPU tensor that shares memory with no other. Large copies go to the disk."""
    source = block.source
    if isinstance(source, Tensor) and source.is_cpu and source.is_contiguous():
        address = source.untyped_storage().data_ptr()
        if address not in seen and not (source.is_conj() or source.is_neg()):
            seen.add(address)
            return source.detach()
    if block.nbytes <= CHUNK:
        tensor = torch.empty(block.shape, dtype=block.dtype, device="cpu")
        block.copy_into(tensor, int)
        return tensor
    spill = os.path.join(scratch, f"spill{id(block)}")
    with open(spill, "wb") as stream:
        block.write(stream, int, sparse=True, checksum=False)
    with storages.opened(spill, "r+") as file:
        return storages.typed_view(file.mapped(block.nbytes), block.dtype, block.shape)


def _node(group: Item) -> Json:
    """Spell an outline as PyPI's tensordict does."""
    if not isinstance(group, Group) or group.stack_dim is not None:
        raise NotEncodableError("a stack whose members differ")
    node: Json = {"batch_size": group.shape, "names": group.names, "keys": {}}
    if group.needs_class:
        node["class"] = f"<class '{group.cls}'>"
    if group.split_dim is not None:
        node["stack_dim"] = group.split_dim
    for key, item in group.entries.items():
        if isinstance(item, Leaf) and item.form in ("plain", "unbatched"):
            unbatched = {"unbatched": True} if item.form == "unbatched" else {}
            node["keys"][key] = {"tensor": item.blocks["data"].name, **unbatched}
        elif isinstance(item, Values) and item.kind != "rows":
            node["keys"][key] = {"non_tensor": approximate(item.items[0])}
        elif isinstance(item, Group):
            node["keys"][key] = {"td": _node(item)}
        else:
            raise NotEncodableError(f"the nested tensor or per-row values {key!r}")
    return node


def from_safetensors(path: PathLike, *, device: DeviceLike | None = None) -> Value:
    """Load a safetensors file, on `device` if one is given.

    A file that `to_safetensors` wrote gives the container that was saved. Any other gives a
    `TensorDict` without batch dimensions, nested at the dots in the names.
    """
    target = as_device(device)
    move = None if target is None else lambda tensor: tensor.to(target)
    return Builder(source_of, path, target, move=move).run(read(path))


def read(path: PathLike) -> Outline:
    """The outline of a file. Its blocks have the mapped tensors as their sources."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        stored = {name: block_of(file.get_tensor(name)) for name in file.offset_keys()}
    for name, block in stored.items():
        block.name = name
    with checked(path):
        field = next((field for field in (_OWN, _COMMON) if field in metadata), None)
        if field is None:
            return _by_dots(stored)
        fields = parse_json(metadata[field], path)
        check_version(fields["version"], path)
        root = fields["root"]
        outline = from_json(root, path) if field == _OWN else _outline(root, stored, 0)
        if isinstance(outline, Leaf):
            raise TypeError("expected a container")
        blocks = blocks_in(outline)
        expect(sorted(b.name for b in blocks) == sorted(stored), "the tensors that it lists")
        for block in blocks:
            found = stored[block.name]
            expect(
                (found.shape, found.dtype) == (block.shape, block.dtype), f"another {block.name}"
            )
            block.source = found.source
        _check_splits(outline, os.path.getsize(path))
    return outline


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


def _check_splits(outline: Outline, size: int) -> None:
    """A stack may not declare more members than the file has bytes."""
    for _, item in items_in(outline):
        if isinstance(item, Group) and item.split_dim is not None:
            members = numel([count or 1 for count in item.shape[: item.split_dim + 1]])
            expect(item.shape[item.split_dim] > 0 and members <= size, "a stack within the limits")


def _outline(node: Json, stored: dict[str, Block], depth: int) -> Group:
    """Read a node that PyPI's tensordict wrote."""
    check_depth(depth)
    shape: Shape = shape_from(node["batch_size"])
    group = Group(shape, as_names(node.get("names"), len(shape)), {})
    group.split_dim = optional_size(node.get("stack_dim"))
    if "class" in node:
        group.cls, group.needs_class = plain_name(node["class"]), True
    for key, record in node["keys"].items():
        if "tensor" in record:
            form = "unbatched" if record.get("unbatched") else "plain"
            group.entries[key] = Leaf(form, {"data": stored[record["tensor"]]})
        elif "td" in record:
            group.entries[key] = _outline(record["td"], stored, depth + 1)
        else:
            group.entries[key] = Values("one", shape, [record["non_tensor"]])
    return group


def _by_dots(stored: dict[str, Block]) -> Group:
    """Nest names at their dots. Where a name is also a tensor, the rest stays one key."""
    root = Group((), None, {})
    for name, block in stored.items():
        group, parts, depth = root, name.split(".", MAX_DEPTH), 0
        while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) not in stored:
            child = group.entries.setdefault(parts[depth], Group((), None, {}))
            assert isinstance(child, Group)
            group, depth = child, depth + 1
        group.entries[".".join(parts[depth:])] = Leaf("plain", {"data": block})
    return root
