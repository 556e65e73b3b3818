"""The end of a consolidated file, which says what its bytes are.

It closes with the JSON of PyPI's tensordict and that text's length. Just before them, where that
reader does not look, lie this library's tree, its length, a checksum of both texts and a mark.
"""

from __future__ import annotations

import json
import struct
import zlib
from typing import IO, NamedTuple

from tensordict._core.layout import as_names, numel, padded_names
from tensordict._core.types import Shape
from tensordict._io.classes import plain_name
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
)
from tensordict._io.stored_json import (
    VERSION,
    block_from,
    check_depth,
    check_size,
    check_version,
    checked,
    expect,
    from_json,
    shape_from,
    stack_from,
    tensor_from,
    to_json,
)
from tensordict._io.values import Json, NotEncodableError, approximate, damaged, parse_json

_MARK = b"td.typed"
_TRAILER = struct.Struct("<QI8s")
_MAX_REPEATS = 1 << 26  # A few bytes can declare one value for any number of rows.
_FIELDS = ("cls", "non_tensors", "leaves", "cls_metadata")
_JAGGED = {"data": "<NJT_VALUES>", "lengths": "<NJT_LENGTHS>", "offsets": "<NJT_OFFSETS>"}
_PLAIN_CLASSES = ("TensorDict", "LazyStackedTensorDict", "NonTensorStack")


class Footer(NamedTuple):
    """A tree, the bytes that its tensors take, and the state of the saved container."""

    tree: SavedTree
    size: int
    locked: bool
    has_device: bool


def spell(tree: SavedTree, size: int, locked: bool) -> bytes:
    """The footer that follows `size` bytes of tensors."""
    own = {"version": VERSION, "size": size, "locked": locked, "root": to_json(tree)}
    own |= {"device": device} if (device := _device_of(tree)) else {}
    try:
        common = _node(tree, locked, root=True)
    except NotEncodableError as error:  # That reader must fail, and not load a part.
        common = {"cls": f"unsupported: {error}"}
    first, second = json.dumps(own).encode(), json.dumps(common).encode()
    trailer = _TRAILER.pack(len(first), zlib.crc32(first + second), _MARK)
    return first + trailer + second + len(second).to_bytes(8, "little")


def _device_of(item: SavedTree) -> str | None:
    """A container that had any device comes back on the CPU."""
    return None if item.node is None or item.node._device_ is None else "cpu"


def _node(item: SavedTree, locked: bool, root: bool = False) -> Json:
    if isinstance(item, SavedValues):
        if item.form != "rows" or 0 in item.shape or root:
            raise NotEncodableError("a non-tensor entry that is empty or has no container")
        return _stack_of_values(item.nested(), len(item.shape), locked)
    node: Json = {"cls": "TensorDict", "non_tensors": {}, "leaves": {}}
    facts: Json
    if item.stack_dim is None:
        names = padded_names(item.names, len(item.shape))
        facts = {"device": _device_of(item), "names": names, "batch_size": item.shape}
    else:
        node["cls"] = "LazyStackedTensorDict"
        facts = {"stack_dim": item.stack_dim, "stack_dim_name": padded_names(item.names, 1)[0]}
    if item.needs_class and not root:
        node["cls"] = f"<class '{item.kind}'>"
    node["cls_metadata"] = {**facts, "is_locked": locked}
    for key, entry in item.entries.items():
        if isinstance(entry, SavedTensor):
            node["leaves"] |= _leaves(key, entry)
        elif isinstance(entry, SavedValues) and entry.form != "rows":
            node["non_tensors"][key] = [approximate(entry.items[0]), entry.shape, None]
        elif key in _FIELDS:
            raise NotEncodableError(f"a container under the key {key!r}")
        else:
            node[key] = _node(entry, locked)
    return node


def _stack_of_values(rows: Json, ndim: int, locked: bool) -> Json:
    facts = {"stack_dim": 0, "stack_dim_name": None, "is_locked": locked}
    node: Json = {"cls": "NonTensorStack", "non_tensors": {}, "leaves": {}, "cls_metadata": facts}
    if ndim == 1:
        node["non_tensors"] = {at: [approximate(row), (), None] for at, row in enumerate(rows)}
        return node
    return node | {at: _stack_of_values(row, ndim - 1, locked) for at, row in enumerate(rows)}


def _leaves(key: str, leaf: SavedTensor) -> Json:
    def record(block: SavedBytes) -> list[Json]:
        pad = -block.nbytes % 8
        return [str(block.dtype), block.shape, block.start, block.start + block.nbytes + pad, pad]

    if leaf.form not in ("plain", "jagged") or key.startswith("<NJT"):
        raise NotEncodableError(f"the {leaf.form} tensor {key!r}")
    if leaf.form == "plain":
        return {key: record(leaf.blocks["data"])}
    leaves = {tag + key: record(leaf.blocks[p]) for p, tag in _JAGGED.items() if p in leaf.blocks}
    leaves[_JAGGED["offsets"] + key].append(leaf.ragged_dim)
    return leaves


def read(file: IO[bytes], file_size: int, where: object) -> Footer:
    """Read and check the end of a file."""

    def text_before(end: int, length: int) -> bytes:
        if not 0 < length <= end:
            raise damaged(where, "it is cut short, or is not a consolidated file")
        check_size(length, where)
        file.seek(end - length)
        return file.read(length)

    common = text_before(file_size - 8, int.from_bytes(text_before(file_size, 8), "little"))
    size = file_size - 8 - len(common)
    trailer = text_before(size, _TRAILER.size) if size >= _TRAILER.size else b""
    with checked(where):
        if trailer.endswith(_MARK):
            length, crc, _ = _TRAILER.unpack(trailer)
            own = text_before(size - _TRAILER.size, length)
            expect(zlib.crc32(own + common) == crc, "a footer that matches its checksum")
            fields, size = parse_json(own, where), size - _TRAILER.size - length
            check_version(fields["version"], where)
            expect(fields["size"] == size, f"{fields['size']} bytes of tensors, but found {size}")
            tree, locked = from_json(fields["root"], where), fields["locked"]
            device = fields.get("device")
        else:
            fields = parse_json(common, where)
            tree, facts = _tree(fields, where, 0), fields["cls_metadata"]
            locked, device = facts.get("is_locked"), facts.get("device")
            ends = [block.start + block.nbytes for block in blocks_in(tree)]
            expect(size - max(ends, default=0) < 16, f"tensors that fill its {size} bytes")
        if isinstance(tree, SavedTensor):
            raise TypeError("expected a container")
        _check_places(blocks_in(tree), size)
    return Footer(tree, size, bool(locked), bool(device))


def _check_places(blocks: list[SavedBytes], size: int) -> None:
    end = 0
    for start, nbytes, itemsize in sorted([(b.start, b.nbytes, b.dtype.itemsize) for b in blocks]):
        if start < end or start % itemsize or start >= end + 16:
            raise ValueError("expected tensors apart, and no gap between them")
        end = start + nbytes
    expect(end <= size, f"{end} bytes of tensors, but found {size}")


def _tree(node: Json, where: object, depth: int) -> SavedTree:
    """Read a node that PyPI's tensordict wrote."""
    check_depth(depth)
    facts, cls = node["cls_metadata"], plain_name(node["cls"])
    entries: dict[str, SavedItem] = dict(_read_leaves(node["leaves"], where))
    for key, (value, batch, _) in node["non_tensors"].items():
        entries[key] = SavedValues("one", shape_from(batch), [value])
    for key, child in node.items():
        if key not in _FIELDS and isinstance(child, dict):
            entries[key] = _tree(child, where, depth + 1)
    if "stack_dim" in facts:
        members = {str(at): entries[str(at)] for at in range(len(entries))}
        if cls == "NonTensorStack":
            return _joined(list(members.values()), shape_from([facts["stack_dim"]])[0])
        group = stack_from(members, facts["stack_dim"], facts.get("stack_dim_name"))
    else:
        shape = shape_from(facts["batch_size"])
        group = SavedGroup(shape, as_names(facts.get("names"), len(shape)), None, entries)
    if cls not in _PLAIN_CLASSES:
        group.kind, group.needs_class = cls, True
    return group


def _read_leaves(records: Json, where: object) -> dict[str, SavedTensor]:
    parts: dict[str, dict[str, SavedBytes]] = {}
    ragged: dict[str, Json] = {}
    for name, (dtype, shape, start, stop, pad, *rest) in records.items():
        block = block_from({"dtype": dtype, "shape": shape, "start": start}, where)
        expect(stop - pad - start == block.nbytes, f"{block.nbytes} bytes for {name!r}")
        part = next((part for part, tag in _JAGGED.items() if name.startswith(tag)), None)
        key = name.removeprefix(_JAGGED[part]) if part else name
        parts.setdefault(key, {})[part or "data"] = block
        if part is not None:
            ragged[key] = rest[0] if rest else ragged.get(key, 1)
    return {
        key: tensor_from("jagged" if key in ragged else "plain", blocks, ragged.get(key, 1))
        for key, blocks in parts.items()
    }


def _joined(members: list[SavedItem], dim: int) -> SavedValues:
    """Stack non-tensor values along a dimension."""
    parts = [member for member in members if isinstance(member, SavedValues)]
    inner: Shape = parts[0].shape
    expect(len(parts) == len(members) and all(p.shape == inner for p in parts), "equal rows")
    shape = (*inner[:dim], len(parts), *inner[dim:])
    expect(dim <= len(inner) and numel(shape) <= _MAX_REPEATS, "a stack within the limits")
    step, flats = numel(inner[dim:]), [part.flat() for part in parts]
    starts = range(0, numel(inner), step or 1)
    return SavedValues(
        "rows", shape, [v for at in starts for flat in flats for v in flat[at : at + step]]
    )
