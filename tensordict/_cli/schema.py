"""What `schema` prints. Text from a file appears only as a checked identifier or a literal."""

from __future__ import annotations

import builtins
import keyword
import re
import unicodedata
from collections.abc import Collection

import torch

from tensordict._core.layout import common_shape
from tensordict._core.types import KeyPath
from tensordict._io.stored import (
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    items_in,
)
from tensordict._typed.public import TensorClass

_DTYPES = ["Bool", "BFloat16", "Float16", "Float32", "Float64", "Complex64", "Complex128"]
_DTYPES += [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_ANNOTATIONS = {getattr(torch, name.lower()): name for name in _DTYPES}
_VALUE_TYPES = (str, bytes, int, float, bool)
_IMPORTS = {
    "typing": ["Any", "Self"],
    "jaxtyping": sorted([*_DTYPES, "Shaped"]),
    "torch": ["Tensor"],
    "tensordict": ["PerRow", "TensorClass"],
}
_IMPORTED = {name for names in _IMPORTS.values() for name in names}
# A field of such a name would hide what later annotations or the constructor mean by it.
_NOT_FIELDS = {*_IMPORTED, *(t.__name__ for t in _VALUE_TYPES), "classmethod", "lock", "self"}

_RENAME = '''
    @classmethod
    def from_tensordict(cls, tensordict: Any, *args: Any, **kwargs: Any) -> Self:
        """Wrap the data, with other names for the keys that cannot be fields."""
        renamed = tensordict.copy()
{}
        return super().from_tensordict(renamed, *args, **kwargs)
'''


def schema_source(tree: SavedTree, name: str | None = None) -> str:
    """A module whose last class wraps the data."""
    if not isinstance(tree, SavedGroup):
        raise ValueError("it holds one non-tensor entry, which needs no class")
    writer = _Writer({path[-1] for path, _ in items_in(tree) if path})
    writer.add_class([tree], name or _saved_name([tree]) or "Data", ())
    lines = [f"        renamed.rename_key_({old!a}, {new!a})" for old, new in writer.renames]
    if lines:
        writer.used |= {"Any", "Self"}
        writer.classes[-1] += _RENAME.format("\n".join(lines))
    imports = [
        f"from {module} import {', '.join(used)}\n"
        for module, names in _IMPORTS.items()
        if (used := [name for name in names if name in writer.used])
    ]
    return "\n\n".join(["# ruff: noqa: F722\n" + "".join(imports), *writer.classes])


class _Writer:
    """Collects classes, each after those that it mentions."""

    def __init__(self, keys: set[str]) -> None:
        self.classes: list[str] = []
        self.names: set[str] = set()
        self.keys = keys  # No class may be named as a field is.
        self.used = {"TensorClass"}
        self.renames: list[tuple[KeyPath, KeyPath]] = []

    def add_class(self, groups: list[SavedGroup], wanted: str, path: KeyPath) -> str:
        """Write one class for containers that lie at the same key, and return its name."""
        groups = [member for group in groups for member in _members(group)]
        keys = dict.fromkeys(key for group in groups for key in group.entries)
        name = _identifier(wanted, {*self.names, *_IMPORTED, *dir(builtins), *self.keys}, "Data")
        self.names.add(name)
        fields: dict[str, str] = {}
        taken = {*_NOT_FIELDS, *dir(TensorClass)}
        for key in keys:
            field = _identifier(key, taken, "field")
            if field != key:
                field = _identifier(key, {*taken, *keys, *fields, *self.names}, "field")
                self.renames.append(((*path, key), (*path, field)))
            holders = [group for group in groups if key in group.entries]
            optional = " | None = None" if len(holders) < len(groups) else ""
            fields[field] = self.annotation(holders, key, (*path, field)) + optional
        ordered = sorted(fields.items(), key=lambda item: item[1].endswith("= None"))
        body = [f"    {field}: {annotation}\n" for field, annotation in ordered] or ["    pass\n"]
        self.classes.append(f"class {name}(TensorClass):\n" + "".join(body))
        return name

    def annotation(self, holders: list[SavedGroup], key: str, path: KeyPath) -> str:
        """The type of the entries that several containers have under one key."""
        items = [holder.entries[key] for holder in holders]
        if all(isinstance(item, SavedGroup) for item in items):
            groups = [item for item in items if isinstance(item, SavedGroup)]
            wanted = _saved_name(groups) or key.title().replace("_", "")
            return self.add_class(groups, wanted, path)
        if all(isinstance(item, SavedTensor) for item in items):
            leaves = [item for item in items if isinstance(item, SavedTensor)]
            return self.tensor(leaves, len(holders[0].shape))
        return self.value(items)

    def tensor(self, leaves: list[SavedTensor], batch_ndim: int) -> str:
        """The jaxtyping annotation of tensors."""
        kinds = {_ANNOTATIONS.get(leaf.blocks["data"].dtype, "Shaped") for leaf in leaves}
        kind = kinds.pop() if len(kinds) == 1 else "Shaped"
        shapes = {leaf.blocks["data"].shape for leaf in leaves}
        forms, dims = {leaf.form for leaf in leaves}, ["..."]
        if len({len(shape) for shape in shapes}) == 1 and forms in ({"plain"}, {"unbatched"}):
            dims = ["_" if size < 0 else str(size) for size in common_shape(list(shapes))]
            dims = ["*batch", *dims[batch_ndim:]] if forms == {"plain"} else dims
        self.used |= {kind, "Tensor"}
        return f'{kind}[Tensor, "{" ".join(dims)}"]'

    def value(self, items: list[SavedItem]) -> str:
        """The type of non-tensor entries."""
        entries = [item for item in items if isinstance(item, SavedValues)]
        types = {type(value) for entry in entries for value in entry.items}
        is_known = len(entries) == len(items) and len(types) == 1 and types <= set(_VALUE_TYPES)
        name = types.pop().__name__ if is_known else "Any"
        per_row = entries and (len(items) > 1 or entries[0].form == "rows")
        self.used |= {name, "PerRow"} if per_row else {name}
        return f"PerRow[{name}]" if per_row else name


def _members(group: SavedGroup) -> list[SavedGroup]:
    if group.stack_dim is None:
        return [group]
    members = [member for member in group.entries.values() if isinstance(member, SavedGroup)]
    return [inner for member in members for inner in _members(member)]


def _saved_name(groups: list[SavedGroup]) -> str:
    return (groups[0].kind or "").rpartition(".")[2]


def _identifier(text: str, taken: Collection[str], fallback: str) -> str:
    """The text if it is a free, public identifier, and else something like it that is."""
    name = text
    if not text.isidentifier() or unicodedata.normalize("NFKC", text) != text:
        name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    name = name.lstrip("_")
    if not name.isidentifier():
        name = f"{fallback}_{name}".rstrip("_")
    candidate, number = name, 1
    while candidate in taken or keyword.iskeyword(candidate):
        number += 1
        candidate = f"{name}_{number}"
    return candidate
