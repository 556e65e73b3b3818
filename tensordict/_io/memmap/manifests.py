"""The `meta.json` files of a memmap directory or an archive: naming files and writing manifests.

PyPI's tensordict ignores the field `_typed`, which holds what its layout cannot say.
"""

from __future__ import annotations

import json
import re
import zlib
from typing import Protocol

from torch import Tensor

from tensordict._core.errors import show_key
from tensordict._core.types import KeyPath, Shape
from tensordict._io import values
from tensordict._io.atomic import WORK
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    check_loadable,
    groups_in,
)
from tensordict._io.stored_json import MAX_MANIFEST, VERSION
from tensordict._io.values import Json, NotEncodableError

MANIFEST = "meta.json"
FIELDS = "_tensordict/"
ADDED = "_typed"
PICKLES = {"one": "other.pickle", "meta": "other.pickle", "rows": "pickle.pkl"}

RESERVED = frozenset(["shape", "device", "_type", "_names", "_class", "_format_version", ADDED])
TYPES = {
    "dense": "tensordict._td.TensorDict",
    "lazy": "tensordict._lazy.LazyStackedTensorDict",
    "one": "tensordict.tensorclass.NonTensorData",
    "meta": "tensordict.tensorclass.MetaData",
    "rows": "tensordict.tensorclass.NonTensorStack",
}
_ESCAPED = re.compile(r'[\x00-\x20\x7f"%*/:<>?\\|]')
_UNSAFE = re.compile(r"[\x00/\\]|^\.{0,2}\Z|^[A-Za-z]:")
_UNSAFE_PATH = re.compile(r"[\x00\\]|(?:^|/)(?:\.{0,2}(?:/|\Z)|[A-Za-z]:)")
UNSTORABLE = re.compile("[\ud800-\udfff]")


class SavedFiles(Protocol):
    """The files of saved data, by relative name."""

    def where(self, name: str) -> str:
        """What to call a file in a message."""
        ...

    def has(self, name: str) -> bool:
        """Say whether a file exists."""
        ...

    def listing(self, folder: str) -> list[str]:
        """The names directly in a folder."""
        ...

    def size(self, name: str) -> int:
        """The size of a file."""
        ...

    def read(self, name: str, limit: int | None = None) -> bytes:
        """The content of a manifest or a pickle, or its first `limit` bytes."""
        ...

    def tensor(self, block: SavedBytes) -> Tensor:
        """The tensor of a block, whose size is checked."""
        ...


def escaped(key: str) -> str:
    """The file name of a key."""
    if key in ("", ".", ".."):
        return "%2E" * len(key) or "%"
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", key)


def is_safe(name: str) -> bool:
    """Say whether a name, as it is, stays inside its folder."""
    return _UNSAFE.search(name) is None


def is_safe_path(name: str) -> bool:
    """Say whether each part of a relative name `is_safe`."""
    return _UNSAFE_PATH.search(name) is None


def block_file(stem: str, part: str) -> str:
    """The file of one part of a tensor."""
    return f"{stem}.memmap" if part == "data" else f"{stem}.{part}.memmap"


def place(item: SavedItem, folder: str, robust_key: bool, path: KeyPath = ()) -> None:
    """Choose the files of everything in a tree, or raise if a key can have none."""
    if isinstance(item, SavedTensor):
        for part, block in item.blocks.items():
            block.name = block_file(folder.removesuffix("/"), part)
        return
    item.folder = folder
    if isinstance(item, SavedValues):
        return
    check_loadable(item.node)
    item.folder += FIELDS if item.needs_class else ""
    taken = {MANIFEST}
    for key, entry in item.entries.items():
        stem = escaped(key) if robust_key else key
        names = (
            [block_file(stem, p) for p in entry.blocks]
            if isinstance(entry, SavedTensor)
            else [stem]
        )
        for name in names:
            problem = _unusable(stem, name, robust_key) or (name in taken and "is already in use")
            if problem:
                raise NotEncodableError(
                    f"Cannot save key {show_key((*path, key))}: its file name {name!r:.80} "
                    f"{problem}. Rename the key, or use consolidate(filename)."
                )
            taken.add(name)
        place(entry, f"{item.folder}{stem}/", robust_key, (*path, key))


def _unusable(stem: str, name: str, robust_key: bool) -> str | None:
    if UNSTORABLE.search(name) or name.endswith(WORK):
        return "is not allowed"
    if len(name.encode()) > 255:
        return "is longer than 255 bytes"
    return None if robust_key or is_safe(stem) else "needs robust_key=True"


def values_in(tree: SavedTree) -> list[tuple[SavedValues, Shape, KeyPath]]:
    """Every non-tensor entry, with the batch size of its container and its key."""
    if isinstance(tree, SavedValues):
        return [(tree, (), ())]
    return [
        (item, group.shape, (*path, key))
        for path, group in tree.walk()
        if isinstance(group, SavedGroup)
        for key, item in group.entries.items()
        if isinstance(item, SavedValues)
    ]


def files_of_values(
    item: SavedValues, batch: Shape, key: object, checksums: bool
) -> dict[str, bytes]:
    """The files of a non-tensor entry of a container with this batch size, the manifest last."""
    files: dict[str, bytes] = {}
    value, rows = item.nested(), item.form == "rows"
    added: Json = {"sizes": item.shape} if rows or item.shape != batch else {}
    data: Json = {"data": value}
    if not values.is_plain(value):
        try:
            data = {"data": values.approximate(value)}
            added["exact"] = values.encode(value)
        except NotEncodableError:
            content = values.pickled(value if rows else {"data": value}, key)
            files[item.folder + PICKLES[item.form]] = content
            data = {"data": PICKLES["rows"]} if rows else {}
    if checksums:
        added["crc32"] = checksum(data, added, b"".join(files.values()))
    if rows:
        fields = {**rows_header(), **data, ADDED: added}
    else:  # The reader of PyPI's tensordict refuses any other field here.
        fields = {"_type": _type(item.form), **data, "_is_non_tensor": True}
        fields["_metadata"] = {ADDED: added} if added else None
    files[item.folder + MANIFEST] = json.dumps(fields).encode()
    if max(map(len, files.values())) > MAX_MANIFEST:
        raise NotEncodableError(f"The values of {key!r} exceed the limit of 1 GiB for one entry.")
    return files


def rows_header() -> dict[str, Json]:
    """The fields with which the manifest of per-row values starts."""
    return {**_header("rows"), "stack_dim": 0, "device": None}


def checksum(fields: Json, added: Json, pickle: bytes) -> int:
    """The CRC-32 of a non-tensor entry."""
    return zlib.crc32(json.dumps([fields.get("data"), added.get("exact")]).encode() + pickle)


def group_files(tree: SavedItem, robust_key: bool, token: object = None) -> dict[str, bytes]:
    """The manifest of every container, the root first. `token` tells one save from another."""
    files: dict[str, Json] = {}
    for group in groups_in(tree):
        if group.needs_class:
            outer = group.folder.removesuffix(FIELDS)
            files[outer + MANIFEST] = {"_type": f"<class '{group.kind}'>"}
        files[group.folder + MANIFEST] = _manifest(group, robust_key, token)
    return {name: json.dumps(fields).encode() for name, fields in files.items()}


def _manifest(group: SavedGroup, robust_key: bool, token: object) -> Json:
    added: Json = {"version": VERSION, "save": token}
    if group.kind is not None and not group.needs_class:
        added["class"] = group.kind
    if group.schema_version != 1:
        added["schema_version"] = group.schema_version
    if group.stack_dim is not None and group.entries:
        name = group.names[0] if group.names else None
        added["count"] = len(group.entries)
        return {
            **_header("lazy"),
            "stack_dim": group.stack_dim,
            "stack_dim_name": name,
            ADDED: added,
        }
    added |= {"keys": [], "escaped": robust_key}
    fields = {"shape": group.shape, "device": "cpu", **_header("dense"), ADDED: added}
    if group.names is not None and group.stack_dim is None:
        fields["_names"] = group.names
    for key, item in group.entries.items():
        add_entry(fields, key, item, robust_key)
    return fields


def add_entry(fields: Json, key: str, item: SavedItem, robust_key: bool) -> None:
    """Record an entry in a manifest. One that PyPI's tensordict would misread is set aside."""
    if fields.get(ADDED, {}).get("escaped", robust_key) != robust_key:
        del fields[ADDED]["escaped"]
    aside = key in RESERVED or (
        isinstance(item, SavedTensor) and item.form in ("unbatched", "jagged")
    )
    added = fields.setdefault(ADDED, {}) if aside else fields.get(ADDED, {})
    if "keys" in added:
        added["keys"].append(key)
    (added.setdefault("entries", {}) if aside else fields)[key] = _record(item)


def _record(item: SavedItem) -> Json:
    if isinstance(item, SavedValues):
        return {"type": TYPES[item.form].rpartition(".")[2]}
    if isinstance(item, SavedGroup):
        plain = TYPES["dense" if item.stack_dim is None else "lazy"]
        return {"type": (item.kind or plain).rpartition(".")[2]}
    parts = {part: _block_record(block) for part, block in item.blocks.items()}
    record = {"device": "cpu", **parts.pop("data"), "is_nested": item.form == "strided"}
    if item.form == "strided":
        record["shape"] = parts["shape"]["shape"]
    if item.form != "plain":
        record |= {"form": item.form, "parts": parts, "ragged_dim": item.ragged_dim}
    return record


def _block_record(block: SavedBytes) -> Json:
    crc = {} if block.crc is None else {"crc32": block.crc}
    return {"shape": block.shape, "dtype": str(block.dtype), **crc}


def _type(kind: str) -> str:
    return f"<class '{TYPES[kind]}'>"


def _header(kind: str) -> dict[str, Json]:
    name = TYPES[kind].rpartition(".")[2]
    return {"_type": _type(kind), "_format_version": 1, "_class": f"tensordict:{name}"}
