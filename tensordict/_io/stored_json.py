"""A saved tree as JSON, and the checks for JSON that cannot be trusted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tensordict._core.entries.cells import unnest
from tensordict._core.errors import MAX_DEPTH
from tensordict._core.layout import as_names, numel
from tensordict._core.types import KeyPath, Shape
from tensordict._io.stored import (
    FORMS,
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedValues,
    check_loadable,
)
from tensordict._io.values import (
    DamagedDataError,
    Json,
    NotEncodableError,
    PickleRefusedError,
    damaged,
    decode,
    dtype_named,
    encode,
)

MAX_NDIM = 64
MAX_MANIFEST = 1 << 30
_TOO_MANY = 1 << 58
VERSION = 1
"""The version of this library's additions to each format."""


def to_json(item: SavedItem, path: KeyPath = ()) -> Json:
    """Spell a tree. Raises `NotEncodableError` for a value that needs a pickle."""
    if isinstance(item, SavedTensor):
        blocks = {part: _block_json(block) for part, block in item.blocks.items()}
        return {"form": item.form, "blocks": blocks, "ragged_dim": item.ragged_dim}
    record: Json = {"batch_size": item.shape, "names": item.names}
    if isinstance(item, SavedValues):
        try:
            return {**record, "kind": item.form, "items": encode(list(item.items))}
        except NotEncodableError as error:
            raise NotEncodableError(
                f"Cannot save key {path!r} in a format without pickles. {error} Use memmap()."
            ) from None
    check_loadable(item.node)
    record["entries"] = {key: to_json(entry, (*path, key)) for key, entry in item.entries.items()}
    optional = {
        "stack_dim": item.stack_dim,
        "split_dim": item.split_dim,
        "cls": item.kind,
        "needs_class": item.needs_class or None,
        "schema_version": None if item.schema_version == 1 else item.schema_version,
    }
    record |= {field: value for field, value in optional.items() if value is not None}
    return record


def _block_json(block: SavedBytes) -> Json:
    place = {"name": block.name} if block.name else {"start": block.start}
    crc = {} if block.crc is None else {"crc32": block.crc}
    return {"shape": block.shape, "dtype": str(block.dtype), **place, **crc}


def from_json(record: Json, where: object, depth: int = 0) -> SavedItem:
    """Undo `to_json`. Call it under `checked`."""
    if "form" in record:
        blocks = {part: block_from(block, where) for part, block in record["blocks"].items()}
        return tensor_from(record["form"], blocks, record["ragged_dim"])
    shape = shape_from(record["batch_size"])
    if "items" in record:
        kind, items = record["kind"], decode(record["items"], where)
        expected = {"rows": numel(shape), "one": 1, "meta": 1}[kind]
        expect(type(items) is list and len(items) == expected, f"{expected} values")
        return SavedValues(kind, shape, items, as_names(record["names"], len(shape)))
    check_depth(depth)
    entries = {key: from_json(entry, where, depth + 1) for key, entry in record["entries"].items()}
    dim, split = optional_size(record.get("stack_dim")), optional_size(record.get("split_dim"))
    names = as_names(record["names"], len(shape) if dim is None else 1)
    group = SavedGroup(shape, names, optional_text(record.get("cls")), entries)
    group.stack_dim, group.split_dim = dim, split
    group.needs_class, group.schema_version = (
        bool(record.get("needs_class")),
        schema_version_in(record),
    )
    return group


# Reading JSON that cannot be trusted.


@contextlib.contextmanager
def checked(where: object) -> Iterator[None]:
    """Blame the file `where` for JSON that has another form than the code in the block expects."""
    try:
        yield
    except (DamagedDataError, PickleRefusedError):
        raise
    except KeyError as error:
        raise damaged(where, f"the field {error} is missing or unknown") from None
    except (TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
        raise damaged(where, str(error).rstrip(".")) from None


def expect(condition: object, what: str) -> None:
    """Assert something of a file, under `checked`."""
    if not condition:
        raise ValueError(f"expected {what}")


def check_depth(depth: int) -> None:
    """Limit nesting, under `checked`."""
    expect(depth <= MAX_DEPTH, f"containers nested at most {MAX_DEPTH} levels deep")


def check_version(version: Json, where: object) -> None:
    """Refuse a format that is newer than this library."""
    if version != VERSION:
        raise DamagedDataError(
            f"{where} has format version {version!r:.20}, but this release of tensordict reads "
            f"only version {VERSION}."
        )


def shape_from(sizes: Json) -> Shape:
    """Validate a shape, so that torch can do arithmetic on it."""
    count = 1 if type(sizes) is list and len(sizes) <= MAX_NDIM else _TOO_MANY
    for size in sizes if count == 1 else ():
        count *= (size or 1) if type(size) is int and size >= 0 else _TOO_MANY
    if count >= _TOO_MANY:
        raise ValueError(f"{sizes!r:.80} is not a shape within the limits")
    return tuple(sizes)


def optional_size(value: Json) -> int | None:
    """Validate a count, an offset or a checksum."""
    if value is None or (type(value) is int and 0 <= value < _TOO_MANY):
        return value
    raise ValueError(f"{value!r:.80} is not a size within the limits")


def schema_version_in(record: Json) -> int:
    """Validate the version of a saved class. Data that records none has version 1."""
    return shape_from([record.get("schema_version", 1)])[0]


def check_size(size: int, where: object) -> None:
    """Refuse a manifest, a footer or a pickle that is too large to parse."""
    if size > MAX_MANIFEST:
        raise damaged(where, f"its {size} bytes exceed the limit of 1 GiB for a manifest")


def optional_text(value: Json) -> str | None:
    """Validate a name."""
    if value is None or type(value) is str:
        return value
    raise ValueError(f"expected text, but found {value!r:.40}")


def block_from(record: Json, where: object) -> SavedBytes:
    """Validate the record of a block."""
    return SavedBytes(
        shape_from(record["shape"]),
        dtype_named(record["dtype"], where),
        None,
        optional_text(record.get("name")) or "",
        optional_size(record.get("start")) or 0,
        optional_size(record.get("crc32")),
    )


def tensor_from(form: Json, blocks: dict[str, SavedBytes], ragged_dim: Json = 1) -> SavedTensor:
    """Validate the record of a tensor."""
    if form != "plain" or len(blocks) != 1 or "data" not in blocks:
        parts = set(blocks) - ({"lengths"} if form == "jagged" else set())
        expect(parts == set(FORMS[form]), f"the parts {FORMS[form]} of a {form} tensor")
    return SavedTensor(form, blocks, optional_size(ragged_dim) or 1)


def stack_from(members: dict[str, SavedItem], dim: Json, name: Json) -> SavedGroup:
    """Validate a lazy stack."""
    first, dim = members["0"], shape_from([dim])[0]
    if not isinstance(first, SavedGroup):
        raise TypeError("the members of a stack must be containers")
    shape = (*first.shape[:dim], len(members), *first.shape[dim:])
    return SavedGroup(shape, as_names([name], 1), None, members, stack_dim=dim)


def rows_from(data: Json, shape: Shape | None) -> SavedValues:
    """Read nested lists as per-row values. Without a shape, every regular level is a dimension."""
    expect(type(data) is list, "a list of values")
    items, found = unnest(data) if shape is None else unnest(data, len(shape))
    if shape is not None and (items or numel(shape)):
        expect(found == shape, f"values of shape {list(shape)}, but found {list(found)}")
    return SavedValues("rows", found if shape is None else shape, items)
