"""Reading the manifests of a memmap directory or an archive into a tree."""

from __future__ import annotations

import json

import torch

from tensordict._core.errors import show_key
from tensordict._core.layout import as_names
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io import values
from tensordict._io.classes import plain_name
from tensordict._io.memmap import text
from tensordict._io.memmap.manifests import (
    ADDED,
    FIELDS,
    MANIFEST,
    PICKLES,
    RESERVED,
    TYPES,
    UNSTORABLE,
    SavedFiles,
    block_file,
    checksum,
    escaped,
    is_safe,
)
from tensordict._io.nested import element_count
from tensordict._io.stored import SavedGroup, SavedItem, SavedTensor, SavedTree, SavedValues
from tensordict._io.stored_json import (
    VERSION,
    block_from,
    check_depth,
    check_version,
    checked,
    expect,
    optional_size,
    optional_text,
    rows_from,
    schema_version_in,
    shape_from,
    stack_from,
    tensor_from,
)
from tensordict._io.values import DamagedDataError, Json, Pickled

_KINDS = {name.rpartition(".")[2]: kind for kind, name in TYPES.items()}


def kind_of(fields: Json) -> str:
    """What a manifest describes: a key of `TYPES`, or "class" for a tensorclass."""
    module, _, name = plain_name(fields["_type"]).rpartition(".")
    if module.partition(".")[0] == "tensordict" and name.partition("[")[0] in _KINDS:
        return _KINDS[name.partition("[")[0]]
    if "shape" in fields and "device" in fields:  # A subclass of TensorDict.
        return "dense"
    return "class"


def records_of(fields: Json) -> dict[str, Json]:
    """The entries in the manifest of a dense container, in order."""
    added = fields.get(ADDED) or {}
    known = set(added.get("keys", ()))
    found = {
        key: record
        for key, record in fields.items()
        if key not in ("shape", "device", "_type")
        and (key != ADDED or _is_record(record))
        and (_is_record(record) or (key in known and key not in RESERVED))
    }
    found |= added.get("entries", {})
    for key in added.get("keys", ()):
        if key not in found:
            raise ValueError(f"expected a record for the key {key!r}")
    return {**{key: found[key] for key in added.get("keys", ())}, **found}


def _is_record(record: Json) -> bool:
    return type(record) is dict and ("type" in record or "dtype" in record or "shape" in record)


class Reader:
    """Reads manifests into a tree.

    Args:
        source: The files.
        robust_key: With False, keys are taken as file names as they are.
        allow_pickle: Whether pickles are loaded.
        lenient: Whether a pickle that may not be loaded gives `Pickled` in place of an error.

    Attributes:
        tokens: The save that wrote each container, by folder. None if it was not this library.
        escaped: Whether the save escaped its file names, as far as it recorded.
    """

    def __init__(
        self,
        source: SavedFiles,
        robust_key: bool = True,
        allow_pickle: bool | None = None,
        lenient: bool = False,
    ) -> None:
        self.source, self.robust_key = source, robust_key
        self.allow_pickle, self.lenient = allow_pickle, lenient
        self.tokens: dict[str, Json] = {}
        self.seen: set[str] = set()
        self.escaped = True

    def fields(self, folder: str, whole: bool = False) -> Json:
        """The parsed manifest of a folder. Unless `whole`, values that have an index stay out."""
        name = folder + MANIFEST
        where, content, header = (
            self.source.where(name),
            self.source.read(name, text.MUCH_TEXT),
            None,
        )
        if len(content) == text.MUCH_TEXT:
            header = None if whole else text.header_in(content)
            content = header or self.source.read(name)
        fields = values.parse_json(content, where)
        with checked(where):
            added = fields.get(ADDED) or {}
            is_table = kind_of(fields) == "rows" and "table" in added
            version = fields.get("_format_version", 1)
            if not _is_record(version) and not (is_table and version == text.VERSION):
                check_version(version, where)
            check_version(added.get("version", VERSION), where)
        return fields

    def descend(self, path: KeyPath) -> SavedTree:
        """The tree of the container at `path`, for which nothing else is read."""
        folder, batch = "", tuple[int, ...]()
        for key in path:
            fields = self.fields(folder)
            if kind_of(fields) == "class":
                folder += FIELDS
                fields = self.fields(folder)
                if key + "/" == FIELDS:
                    continue
            with checked(self.source.where(folder + MANIFEST)):
                if kind_of(fields) == "dense":
                    batch = shape_from(fields["shape"])
                    found = "type" in records_of(fields).get(key, ())
                else:
                    found = key.isdecimal() and self.source.has(f"{folder}{key}/{MANIFEST}")
                folder = self.stem(folder, key, f"/{MANIFEST}", fields) + "/" if found else folder
            if not found:
                raise ValueError(
                    f"No tensordict found under subpath {show_key(path)}: "
                    f"{self.source.where(folder + MANIFEST)} lists no container {key!r}."
                )
        return self.tree(folder, batch)

    def tree(self, folder: str, batch: Shape = (), depth: int = 0) -> SavedTree:
        """The tree of the data in a folder, which lies in a container of this batch size."""
        outer = fields = self.fields(folder)
        cls = None
        if kind_of(fields) == "class":
            cls, folder = plain_name(fields["_type"]), folder + FIELDS
            fields = self.fields(folder)
        where = self.source.where(folder + MANIFEST)
        with checked(where):
            kind = kind_of(fields)
            if kind in PICKLES and cls is None:
                return self.values(kind, fields, folder, batch)
            check_depth(depth)
            expect(kind in ("dense", "lazy"), "the fields of a tensorclass")
            expect(folder not in self.seen, "each key to have a folder of its own")
            self.seen.add(folder)
            group = (self.dense if kind == "dense" else self.lazy)(fields, folder, depth)
            added = fields.get(ADDED) or {}
            self.tokens[folder] = added.get("save")
            self.escaped &= added.get("escaped") is not False
            group.schema_version = schema_version_in(added)
            group.kind, group.needs_class = cls or optional_text(added.get("class")), bool(cls)
            if cls is not None:
                self.inline_fields(group, outer)
        return group

    def inline_fields(self, group: SavedGroup, outer: Json) -> None:
        """Add the values that older releases of PyPI's tensordict kept beside the class."""
        folder = group.folder.removesuffix(FIELDS)
        fields = {key: value for key, value in outer.items() if key not in RESERVED}
        if self.source.has(folder + PICKLES["one"]):
            loaded = self.unpickled(folder + PICKLES["one"])
            fields |= {} if isinstance(loaded, Pickled) else loaded
        for key, value in fields.items():
            if value is not None and group.stack_dim is None:
                group.entries.setdefault(key, SavedValues("one", group.shape, [value]))

    def dense(self, fields: Json, folder: str, depth: int) -> SavedGroup:
        """A container with keys."""
        shape, names = shape_from(fields["shape"]), fields.get("_names")
        names = None if _is_record(names) else as_names(names, len(shape))
        group, where = SavedGroup(shape, names, folder=folder), self.source.where(folder + MANIFEST)
        for key, record in records_of(fields).items():
            if "type" in record:
                inner = self.stem(folder, key, f"/{MANIFEST}", fields) + "/"
                group.entries[key] = self.tree(inner, shape, depth + 1)
            else:
                stem = self.stem(folder, key, ".memmap", fields)
                group.entries[key] = self.leaf(record, stem, where)
        return group

    def stem(self, folder: str, key: str, ending: str, fields: Json) -> str:
        """The name under which a key was saved."""
        if key.isascii() and key.isidentifier():
            return folder + key
        name, was_escaped = escaped(key), (fields.get(ADDED) or {}).get("escaped")
        expect(not UNSTORABLE.search(key), f"a key that can name a file, but found {key!r}")
        if name == key or (self.robust_key and (was_escaped or not is_safe(key))):
            return folder + name
        expect(is_safe(key), f"a key that stays in its folder, but found {key!r}")
        guess = self.robust_key and was_escaped is None
        use_escaped = guess and (
            self.source.has(folder + name + ending) or not self.source.has(folder + key + ending)
        )
        return folder + (name if use_escaped else key)

    def leaf(self, record: Json, stem: str, where: str) -> SavedTensor:
        """A tensor."""
        form = record.get("form", "strided" if record.get("is_nested") else "plain")
        if form == "plain" and "parts" not in record:
            block = block_from(record, where)
            block.name = block_file(stem, "data")
            return SavedTensor(form, {"data": block})
        parts = {"data": record, **record.get("parts", {})}
        if form == "strided":
            parts.setdefault("shape", {"shape": record["shape"], "dtype": str(torch.int64)})
        blocks = {part: block_from(described, where) for part, described in parts.items()}
        leaf = tensor_from(form, blocks, record.get("ragged_dim", 1))
        for part, block in blocks.items():
            block.name = block_file(stem, part)
        if form == "strided":
            sizes = blocks["shape"]
            expect(sizes.dtype is torch.int64, "sizes of dtype int64")
            count = element_count(self.source.tensor(sizes), self.source.where(sizes.name))
            blocks["data"].shape = shape_from([count])
        return leaf

    def lazy(self, fields: Json, folder: str, depth: int) -> SavedGroup:
        """A lazy stack. Without a recorded count, only a gap in the numbers shows a loss."""
        count = optional_size((fields.get(ADDED) or {}).get("count"))
        if count is None:
            numbers = [name for name in self.source.listing(folder) if name.isdecimal()]
            saved = [int(n) for n in numbers if self.source.listing(f"{folder}{n}/")]
            count = max(saved, default=0) + 1
        expect(count, "a stack with members")
        entries: dict[str, SavedItem] = {
            str(at): self.tree(f"{folder}{at}/", (), depth + 1) for at in range(count)
        }
        stack = stack_from(entries, fields["stack_dim"], fields.get("stack_dim_name"))
        stack.folder = folder
        return stack

    def values(self, kind: str, fields: Json, folder: str, batch: Shape) -> SavedValues:
        """A non-tensor entry."""
        where, pickle = self.source.where(folder + MANIFEST), folder + PICKLES[kind]
        holder = fields if kind == "rows" else fields.get("_metadata") or {}
        added = holder.get(ADDED) or {}
        shape = shape_from(added["sizes"]) if "sizes" in added else None
        if kind == "rows" and "data" not in fields and shape is not None:
            return self.table(fields, folder, shape, batch)
        has_pickle = fields["data"] == PICKLES[kind] if kind == "rows" else "data" not in fields
        if "crc32" in added:
            found = checksum(fields, added, self.source.read(pickle) if has_pickle else b"")
            expect(found == added["crc32"], "values that match their checksum")
        value = fields.get("data")
        if "exact" in added and not has_pickle:
            exact = values.decode(added["exact"], where)
            # PyPI's tensordict may have written a new value and kept the addition.
            if json.dumps(values.approximate(exact)) == json.dumps(value):
                value = exact
        elif has_pickle:
            value = self.unpickled(pickle)
            if isinstance(value, Pickled):
                return SavedValues("one", batch, [value], folder=folder)
            value = value if kind == "rows" else value["data"]
        item = (
            rows_from(value, shape)
            if kind == "rows"
            else SavedValues(kind, shape or batch, [value])
        )
        item.folder = folder
        return item

    def table(self, fields: Json, folder: str, shape: Shape, batch: Shape) -> SavedValues:
        """Per-row values that stay in their files."""
        try:
            table = text.TextTable(self.source, folder, shape, fields[ADDED].get("table"))
        except (FileNotFoundError, DamagedDataError):
            # A writer has replaced the files, or the index is lost and the manifest must serve.
            latest = self.fields(folder, whole=True)
            if latest == fields:
                raise
            return self.values(kind_of(latest), latest, folder, batch)
        column = text.ValuesOnDisk(table, len(table))
        return SavedValues("rows", shape, column, folder=folder, in_file=True)

    def unpickled(self, name: str) -> Value:
        """The value in a pickle file."""
        content = self.source.read(name)
        if self.lenient and not self.allow_pickle:
            return Pickled()
        return values.unpickled(content, self.allow_pickle, self.source.where(name))
