"""The outline of saved data: its structure and values, and where the bytes of its tensors lie.

Every format writes from an outline and reads into one. `building` turns it into containers.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

from tensordict._core.entries.cells import nest, unnest
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import MAX_DEPTH
from tensordict._core.layout import as_names, numel
from tensordict._core.node import Node, Reason, unwrapped
from tensordict._core.types import KeyPath, Names, Shape, Value
from tensordict._io.blocks import FORMS, Block, Leaf, leaf_of
from tensordict._io.classes import class_name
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
from tensordict._tree import walk
from tensordict._tree.write.coerce import same_tensor

MAX_NDIM = 64
VERSION = 1
"""The version of this library's additions to each format."""


@dataclasses.dataclass(slots=True, eq=False)
class Values:
    """A non-tensor entry. `kind` is "rows" for a flat list of values, else "one" or "meta"."""

    kind: str
    shape: Shape
    items: list[Value]
    names: Names = None
    node: NonTensorNode | None = None
    folder: str = ""

    def flat(self) -> list[Value]:
        """The value of each element."""
        return self.items if self.kind == "rows" else self.items * numel(self.shape)

    def nested(self) -> Value:
        """The one value, or nested lists of them."""
        return nest(self.items, self.shape) if self.kind == "rows" else self.items[0]


@dataclasses.dataclass(slots=True, eq=False)
class Group:
    """A container.

    Attributes:
        entries: For a lazy stack, its members under "0", "1", and so on.
        stack_dim: Set for a lazy stack. Its `names` are then the name of that dimension alone.
        split_dim: Set for a lazy stack that is stored as if it were dense.
        cls: The name of a typed container's class.
        needs_class: Whether it is an error if that class cannot be found.
        node: The container that this outline was made from.
        folder: Where its manifest lies in a directory: a relative name that ends with `/`.
    """

    shape: Shape
    names: Names
    entries: dict[str, Item]
    stack_dim: int | None = None
    split_dim: int | None = None
    cls: str | None = None
    needs_class: bool = False
    node: Node | None = None
    folder: str = ""


Item: TypeAlias = Group | Values | Leaf
Outline: TypeAlias = Group | Values


def outline_of(node: Node, path: KeyPath = ()) -> Outline:
    """Outline a container. Tensors that are stored elsewhere are not read."""
    if isinstance(node, NonTensorNode):
        return values_of(node)
    if not isinstance(node, Node):
        raise TypeError(
            f"Expected a container, but got a {type(node).__name__}. Wrap it in a TensorDict."
        )
    store = unwrapped(node)
    group = Group(store._shape_, store._names_, {}, node=node)
    if is_typed(type(node)):
        group.cls, group.needs_class = class_name(type(node)), node._is_tensorclass_
    if store._members_ is not None:
        group.stack_dim = dim = store._stack_dim_
        group.names = group.names and group.names[dim : dim + 1]
        for position, member in enumerate(store._members_):
            group.entries[str(position)] = outline_of(member, (*path, str(position)))
        return group
    for key in store._keys_():
        entry = store._describe_(key)
        if not isinstance(entry, Node) and walk.is_tensor(entry):
            group.entries[key] = leaf_of(store, (*path, key), entry)
            continue
        child = entry if isinstance(entry, Node) else store._read_(key)
        assert isinstance(child, Node)
        group.entries[key] = outline_of(child, (*path, key))
    return group


def stacked_outline(stack: Node) -> Group:
    """Outline a lazy stack as the dense container that it reads as. This stacks its tensors."""
    dense = stack._wrap_(Node._map_(unwrapped(stack), same_tensor), Reason.SHELL)
    group = outline_of(dense)
    assert isinstance(group, Group)
    return group


def values_of(entry: NonTensorNode) -> Values:
    """Outline a non-tensor entry."""
    if not entry._is_single_():
        return Values("rows", entry._shape_, entry._flat_(), entry._names_, entry)
    kind = "meta" if entry._is_metadata_ else "one"
    return Values(kind, entry._shape_, [entry._first_()], entry._names_, entry)


def ingests(cls: type[Node]) -> bool:
    """Say whether a class gives itself to the data that is loaded for it."""
    return getattr(cls._ingest_, "__func__", None) is not vars(Node)["_ingest_"].__func__


def is_typed(cls: type[Node]) -> bool:
    """Say whether this is a class of the user's, which is saved by name."""
    return ingests(cls) and not cls.__module__.startswith("tensordict.")


def check_loadable(node: Node | None) -> None:
    """Refuse a tensorclass that holds an undeclared key, since its class would refuse the file."""
    check = getattr(node, "_check_declared_", None)
    if check is not None and node is not None and node._is_tensorclass_:
        check()


def items_in(item: Item, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Item]]:
    """An item and all below it, each with its path."""
    yield path, item
    if isinstance(item, Group):
        for key, entry in item.entries.items():
            yield from items_in(entry, (*path, key))


def blocks_in(item: Item) -> list[Block]:
    """Every block, in the order of the keys."""
    if isinstance(item, Group):
        return [block for entry in item.entries.values() for block in blocks_in(entry)]
    return list(item.blocks.values()) if isinstance(item, Leaf) else []


# The outline as JSON, for the formats that keep it in one piece.


def to_json(item: Item, path: KeyPath = ()) -> Json:
    """Spell an outline. Raises `NotEncodableError` for a value that needs a pickle."""
    if isinstance(item, Leaf):
        blocks = {part: _block_json(block) for part, block in item.blocks.items()}
        return {"form": item.form, "blocks": blocks, "ragged_dim": item.ragged_dim}
    record: Json = {"batch_size": item.shape, "names": item.names}
    if isinstance(item, Values):
        try:
            return {**record, "kind": item.kind, "items": encode(item.items)}
        except NotEncodableError as error:
            raise NotEncodableError(
                f"Cannot save key {path!r} in a format without pickles. {error} Use memmap()."
            ) from None
    check_loadable(item.node)
    record["entries"] = {key: to_json(entry, (*path, key)) for key, entry in item.entries.items()}
    for field in ("stack_dim", "split_dim", "cls", "needs_class"):
        if (value := getattr(item, field)) is not None and value is not False:
            record[field] = value
    return record


def _block_json(block: Block) -> Json:
    place = {"name": block.name} if block.name else {"start": block.start}
    crc = {} if block.crc is None else {"crc32": block.crc}
    return {"shape": block.shape, "dtype": str(block.dtype), **place, **crc}


def from_json(record: Json, where: object, depth: int = 0) -> Item:
    """Undo `to_json`. Call it under `checked`."""
    if "form" in record:
        blocks = {part: block_from(block, where) for part, block in record["blocks"].items()}
        return leaf_from(record["form"], blocks, record["ragged_dim"])
    shape = shape_from(record["batch_size"])
    if "items" in record:
        kind, items = record["kind"], decode(record["items"], where)
        expected = {"rows": numel(shape), "one": 1, "meta": 1}[kind]
        expect(type(items) is list and len(items) == expected, f"{expected} values")
        return Values(kind, shape, items, as_names(record["names"], len(shape)))
    check_depth(depth)
    entries = {key: from_json(entry, where, depth + 1) for key, entry in record["entries"].items()}
    dim, split = optional_size(record.get("stack_dim")), optional_size(record.get("split_dim"))
    names = as_names(record["names"], len(shape) if dim is None else 1)
    cls = optional_text(record.get("cls"))
    return Group(shape, names, entries, dim, split, cls, bool(record.get("needs_class")))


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
    valid = type(sizes) is list and len(sizes) <= MAX_NDIM
    valid = valid and all(type(size) is int and size >= 0 for size in sizes)
    if not valid or numel([size or 1 for size in sizes]) >= 1 << 58:
        raise ValueError(f"{sizes!r:.80} is not a shape within the limits")
    return tuple(sizes)


def optional_size(value: Json) -> int | None:
    """Validate a count, an offset or a checksum."""
    return None if value is None else shape_from([value])[0]


def optional_text(value: Json) -> str | None:
    """Validate a name."""
    expect(value is None or type(value) is str, f"text, but found {value!r:.40}")
    return value  # type: ignore[no-any-return]  # Just checked.


def block_from(record: Json, where: object) -> Block:
    """Validate the record of a block."""
    return Block(
        shape_from(record["shape"]),
        dtype_named(record["dtype"], where),
        name=optional_text(record.get("name")) or "",
        start=optional_size(record.get("start")) or 0,
        crc=optional_size(record.get("crc32")),
    )


def leaf_from(form: Json, blocks: dict[str, Block], ragged_dim: Json = 1) -> Leaf:
    """Validate the record of a tensor."""
    parts = set(blocks) - ({"lengths"} if form == "jagged" else set())
    expect(parts == set(FORMS[form]), f"the parts {FORMS[form]} of a {form} tensor")
    return Leaf(form, blocks, optional_size(ragged_dim) or 1)


def rows_from(data: Json, shape: Shape | None) -> Values:
    """Read nested lists as per-row values. Without a shape, every regular level is a dimension."""
    expect(type(data) is list, "a list of values")
    items, found = unnest(data) if shape is None else unnest(data, len(shape))
    if shape is not None and (items or numel(shape)):
        expect(found == shape, f"values of shape {list(shape)}, but found {list(found)}")
    return Values("rows", found if shape is None else shape, items)
