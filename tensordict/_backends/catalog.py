"""What an external store holds, described without its data, and the batch sizes that fit it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import Self
from urllib.parse import quote

import torch

from tensordict._core.layout import as_names, numel, padded_names, tidy_names
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.stored import StoredGroup
from tensordict._io.stored_json import checked, schema_version_in, shape_from
from tensordict._io.values import Json, damaged, dtype_named, parse_json
from tensordict._pickle import pickled_as

MAX_ENTRIES = 1_000_000
_ESCAPED = "%%"


@pickled_as("StoredLeaf")
@dataclasses.dataclass(frozen=True, slots=True)
class Leaf:
    """A stored tensor, or stored Python values.

    Attributes:
        shape: The shape of the tensor, or of the values. One value for a whole batch has `()`.
        dtype: That of the tensor. None for Python values.
        metadata: Whether it is for the batch as a whole: `MetaData`, or an `UnbatchedTensor`.
        partial: Whether the driver can read and write a region of it.
        detail: Whatever else the driver wants to remember.
    """

    shape: Shape
    dtype: torch.dtype | None
    metadata: bool = False
    partial: bool = False
    detail: Value = None

    @property
    def nbytes(self) -> int:
        """The size of a tensor. A Python value counts as a pointer."""
        return numel(self.shape) * (self.dtype.itemsize if self.dtype else 8)

    def to_json(self) -> str:
        """Describe the shape, the dtype and the kind as text."""
        return json.dumps([self.shape, self.dtype and str(self.dtype), self.metadata])

    @classmethod
    def from_json(cls, text: str | bytes, where: object) -> Self:
        """Undo `to_json`. An error names `where`."""
        match parse_json(text, where):
            case [shape, dtype, bool(metadata)]:
                dtype = None if dtype is None else dtype_named(dtype, where)
                return cls(checked_shape(shape, where), dtype, metadata)
        raise damaged(where, f"{text!r:.60} does not describe a leaf")


@pickled_as("StoredGroup")
@dataclasses.dataclass(slots=True)
class Group(StoredGroup[Leaf]):
    """A stored container: its `shape`, `names`, class (`kind`), `entries` and `schema_version`.

    Attributes:
        declared: False if the store records no batch size, so that `shape` is a placeholder.
    """

    declared: bool = True

    def __setstate__(self, state: tuple[None, dict[str, Value]]) -> None:
        for name, value in {"schema_version": 1, **state[1]}.items():  # Older pickles lack it.
            setattr(self, name, value)

    def groups(self) -> dict[KeyPath, Group]:
        """This group and all below it, each before those below it."""
        return {path: item for path, item in self.walk() if isinstance(item, Group)}

    def copy(self) -> Group:
        """New groups around the same leaves."""
        entries = {k: e.copy() if isinstance(e, Group) else e for k, e in self.entries.items()}
        version = self.schema_version
        return Group(
            self.shape, self.names, self.kind, entries, self.declared, schema_version=version
        )

    def header(self) -> dict[str, Json]:
        """The layout, the class and the keys, as JSON data."""
        fields = {
            "names": self.names and list(self.names),
            "class": self.kind,
            "schema_version": self.schema_version != 1 and self.schema_version,
        }
        given = {name: value for name, value in fields.items() if value}
        return {"batch_size": list(self.shape), "version": 1, **given, "keys": list(self.entries)}

    @classmethod
    def from_header(cls, header: Json, where: object) -> Self:
        """An empty group with the layout and the class that `header()` gave."""
        if not isinstance(header, dict) or not isinstance(header.get("class", ""), str):
            raise damaged(where, f"{header!r:.60} does not describe a group")
        if header.get("version", 1) != 1:
            raise damaged(where, f"its format version is {header['version']!r:.20}, and not 1")
        keys = header.get("keys", [])
        if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
            raise damaged(where, f"{keys!r:.60} is not a list of keys")
        with checked(where):
            shape = shape_from(header.get("batch_size"))
            names, version = as_names(header.get("names"), len(shape)), schema_version_in(header)
        return cls(shape, names, header.get("class"), schema_version=version)


def take_header(group: Group, model: Group, keys: Iterable[str]) -> None:
    """Give a group the layout and the class of another, and put these keys first, in order."""
    group.shape, group.names = model.shape, model.names
    group.kind, group.schema_version = model.kind, model.schema_version
    entries = group.entries
    group.entries = {key: entries[key] for key in keys if key in entries} | entries


def checked_shape(sizes: Json, where: object) -> Shape:
    """Validate a shape that a store declares."""
    try:
        return shape_from(list(sizes) if isinstance(sizes, tuple) else sizes)
    except ValueError as error:
        raise damaged(where, str(error)) from None


def stored_name(key: str, unsafe: bool) -> str:
    """The name under which a key is stored: the key itself, unless the store cannot take it."""
    if key and key.isprintable() and not (unsafe or key.startswith(_ESCAPED)):
        return key
    return _ESCAPED + quote(key, safe="", errors="surrogatepass").replace(".", "%2E")


def follows_rows(leaf: Leaf, batch: Shape) -> bool:
    """Whether a leaf belongs to the rows of a batch, and not to the batch as a whole."""
    if leaf.dtype is not None:
        return not leaf.metadata
    return bool(leaf.shape) and leaf.shape[: len(batch)] == batch


def misfit(group: Group, strict: bool) -> tuple[KeyPath, Leaf, Shape] | None:
    """A leaf that does not start with its batch size. Only `strict` looks at Python values."""
    for path, item in group.groups().items():
        for key, leaf in item.entries.items():
            if isinstance(leaf, Group) or leaf.metadata:
                continue
            counts = leaf.dtype is not None or (strict and leaf.shape)
            if counts and leaf.shape[: len(item.shape)] != item.shape:
                return (*path, key), leaf, item.shape
    return None


def impose(group: Group, shape: Shape) -> None:
    """Give a group a batch size. Its children keep a declared one that starts with it."""
    group.shape, group.declared = shape, True
    group.names = tidy_names(padded_names(group.names, len(shape)))
    for child in group.entries.values():
        if isinstance(child, Group):
            kept = child.declared and child.shape[: len(shape)] == shape
            impose(child, child.shape if kept else shape)


def infer(group: Group, max_ndim: int | None, everywhere: bool, strict: bool) -> Shape | None:
    """Give groups the longest batch size that their entries share, and return it if any has one.

    Args:
        group: The root.
        max_ndim: The most dimensions to take.
        everywhere: Whether to replace declared batch sizes too.
        strict: Whether every column of values counts, or only those as long as the tensors.
    """
    shapes: list[Shape] = []
    columns: list[Shape] = []
    for item in group.entries.values():
        if isinstance(item, Group):
            if (found := infer(item, max_ndim, everywhere, strict)) is not None:
                shapes.append(found)
        elif (item.dtype is not None or item.shape) and not item.metadata:
            (columns if item.dtype is None else shapes).append(item.shape)
    shapes += [c for c in columns if strict or not shapes or c[:1] == shapes[0][:1]]
    if shapes and (everywhere or not group.declared):
        length = 0
        while length < len(shapes[0]) and len({shape[: length + 1] for shape in shapes}) == 1:
            length += 1
        impose(group, shapes[0][:length][:max_ndim])
    return group.shape if shapes else None
