"""The model of stored data: a tree of groups, and where the bytes of its tensors lie.

Every format and every backend describes its data as a `StoredGroup`. A file format writes from a
`SavedTree` and reads into one: `tree_of` makes it from containers, and `building` undoes that.
"""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Generic, NamedTuple, Self, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from tensordict._core.entries.cells import nest
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import show_key
from tensordict._core.index import BatchIndex, along
from tensordict._core.node import EntryInfo, Node, Reason, unwrapped
from tensordict._core.types import KeyPath, Names, Shape, Value
from tensordict._io.classes import class_name, is_typed
from tensordict._io.progress import Advance
from tensordict._io.storages import bytes_of
from tensordict._io.values import NotEncodableError, Pickled, PickleRefusedError
from tensordict._torch.tensors import ragged_dim, row_shapes
from tensordict._tree import versions

L = TypeVar("L")

CHUNK = 16 << 20
"""The size of the parts in which a tensor is written. Two are in memory at most."""

ROWS_AT_ONCE = 4096
"""How many non-tensor values are read at a time from data that is not in memory."""

FORMS = {
    "plain": ("data",),
    "unbatched": ("data",),
    "strided": ("data", "shape"),
    "jagged": ("data", "offsets"),
}
"""The blocks that make up each form of tensor. A jagged tensor may have "lengths" as well."""


@dataclasses.dataclass(slots=True)
class StoredGroup(Generic[L]):
    """A stored container, whose leaves are of type `L`.

    Attributes:
        shape: Its batch size.
        names: The names of its batch dimensions.
        kind: Its class, as `module.Name`, if it is a typed container.
        entries: What it holds, in order.
        schema_version: The `__schema_version__` of that class when it was stored.
    """

    shape: Shape = ()
    names: Names = None
    kind: str | None = None
    entries: dict[str, Self | L] = dataclasses.field(default_factory=dict)
    schema_version: int = dataclasses.field(default=1, kw_only=True)

    def find(self, path: KeyPath) -> Self | L | None:
        """What lies at a path below this group, if anything."""
        item: Self | L | None = self
        for key in path:
            item = item.entries.get(key) if isinstance(item, type(self)) else None
        return item

    def add(self, path: KeyPath, item: Self | L) -> None:
        """Put an item at a path, and add the groups that lead to it."""
        group = self
        for key in path[:-1]:
            child = group.entries.get(key)
            if not isinstance(child, type(self)):
                child = group.entries[key] = type(self)(group.shape, group.names)
            group = child
        group.entries[path[-1]] = item

    def walk(self, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Self | L]]:
        """Yield this group and all below it, each group before its entries."""
        yield prefix, self
        for key, item in self.entries.items():
            if isinstance(item, type(self)):
                yield from item.walk((*prefix, key))
            else:
                yield (*prefix, key), item

    def leaves(self, prefix: KeyPath = ()) -> dict[KeyPath, L]:
        """Every leaf below this group."""
        return {path: item for path, item in self.walk(prefix) if not isinstance(item, StoredGroup)}


class Unread(NamedTuple):
    """An entry that is still in a file or on a server."""

    holder: Node
    key: str


@dataclasses.dataclass(slots=True, eq=False)
class SavedBytes:
    """A dense array of bytes.

    Attributes:
        source: What it holds. Bytes that this does not cover are zeros.
        name: The file or member that holds it.
        start: Its offset, in a format that has all blocks in one file.
        crc: Its CRC-32, if one is recorded.
    """

    shape: Shape
    dtype: torch.dtype
    source: Tensor | Unread | None = None
    name: str = ""
    start: int = 0
    crc: int | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """The block that holds a dense tensor."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor)

    @property
    def nbytes(self) -> int:
        """Its size."""
        return math.prod(self.shape) * self.dtype.itemsize

    def tensor(self) -> Tensor:
        """The source of a block that is in memory, or mapped."""
        assert isinstance(self.source, Tensor)
        return self.source

    def pieces(self) -> Iterator[Tensor]:
        """Consecutive parts of the source, each small enough to hold in memory."""
        source = self.source
        if isinstance(source, Tensor):
            yield from _split(source.detach())
        elif source is not None:
            for index in self._row_ranges():
                piece = source.holder._read_(source.key, index)
                assert isinstance(piece, Tensor)
                yield from _split(piece.detach())

    def _row_ranges(self) -> list[BatchIndex | None]:
        if self.nbytes <= CHUNK:
            return [None]
        rows = self.shape[0]
        step = max(1, CHUNK * rows // self.nbytes)
        return [along(0, slice(at, at + step), self.shape) for at in range(0, rows, step)]

    def chunks(self) -> Iterator[memoryview]:
        """The bytes of the source."""
        return (bytes_of(piece) for piece in self.pieces() if piece.numel())

    def write(
        self, file: IO[bytes], advance: Advance = int, sparse: bool = False, checksum: bool = False
    ) -> None:
        """Write the block where `file` stands. `sparse` leaves a hole in place of zeros."""
        left, crc = self.nbytes, 0
        for chunk in self.chunks():
            file.write(chunk)
            crc = zlib.crc32(chunk, crc) if checksum else crc
            left -= len(chunk)
            advance(len(chunk))
        if left and sparse:
            file.truncate(file.seek(left, 1))
        if left and (checksum or not sparse):
            zeros = memoryview(bytes(min(left, CHUNK)))
            for at in range(0, left, CHUNK):
                crc = zlib.crc32(zeros[: left - at], crc) if checksum else crc
                if not sparse:
                    file.write(zeros[: left - at])
        advance(left)
        self.crc = crc if checksum else None

    def copy_into(self, target: Tensor, advance: Advance = int, non_blocking: bool = False) -> None:
        """Copy the source into a contiguous tensor of the same shape."""
        if isinstance(self.source, Tensor):
            target.copy_(self.source.detach(), non_blocking)
        elif self.source is not None:
            flat, at = target.view(-1), 0
            for piece in self.pieces():
                flat[at : at + piece.numel()].view(piece.shape).copy_(piece)
                at += piece.numel()
        advance(self.nbytes)

    def checksum(self, advance: Advance = int) -> int:
        """The CRC-32 of the source."""
        crc = 0
        for chunk in self.chunks():
            crc = zlib.crc32(chunk, crc)
            advance(len(chunk))
        return crc


def _split(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.nbytes <= CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _split(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK * len(tensor) // tensor.nbytes)):  # type: ignore[no-untyped-call]  # torch has no annotations here.
            yield from _split(part)


@dataclasses.dataclass(slots=True, eq=False)
class SavedTensor:
    """A tensor of one of the `FORMS`.

    Attributes:
        ragged_size: What torch calls the ragged size of a jagged tensor in memory, such as "j2".
            Tensors with the same one line up.
    """

    form: str
    blocks: dict[str, SavedBytes]
    ragged_dim: int = 1
    ragged_size: str | None = None


class LazyValues(Sequence[Value]):
    """Non-tensor values that are read when they are asked for."""

    def take(self, slots: Sequence[int]) -> list[Value]:
        """The values at these places, none of which is negative."""
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> Value: ...
    @overload
    def __getitem__(self, index: slice) -> list[Value]: ...
    def __getitem__(self, index: int | slice) -> Value:
        slots = range(len(self))[index]
        return self.take(slots) if isinstance(slots, range) else self.take([slots])[0]

    def __iter__(self) -> Iterator[Value]:
        for start in range(0, len(self), ROWS_AT_ONCE):
            yield from self[start : start + ROWS_AT_ONCE]


@dataclasses.dataclass(slots=True, eq=False)
class SavedValues:
    """A non-tensor entry.

    Attributes:
        form: "rows" if `items` has the value of each element, else "one", or "meta" for MetaData.
        node: The entry that this was made from.
        folder: As for `SavedGroup`.
        in_file: Whether `items` reads the file that was opened, so that an entry can keep it.
        stamp: Which version of its manifest was read.
    """

    form: str
    shape: Shape
    items: Sequence[Value]
    names: Names = None
    node: NonTensorNode | None = None
    folder: str = ""
    in_file: bool = False
    stamp: object = None

    def flat(self) -> list[Value]:
        """The value of each element, in a new list."""
        return list(self.items) * (1 if self.form == "rows" else math.prod(self.shape))

    def nested(self) -> Value:
        """The one value, or nested lists of them."""
        return nest(self.flat(), self.shape) if self.form == "rows" else self.items[0]


@dataclasses.dataclass(slots=True, kw_only=True)
class SavedGroup(StoredGroup[SavedTensor | SavedValues]):
    """A container in a file. The entries of a lazy stack are its members, under "0", "1", ...

    Attributes:
        stack_dim: Set for a lazy stack. Its `names` are then the name of that dimension alone.
        split_dim: Set for a lazy stack that is stored as if it were dense.
        needs_class: Whether it is an error if the class `kind` cannot be found.
        node: The container that this was made from.
        folder: Where its manifest lies in a directory: a relative name that ends with `/`.
    """

    stack_dim: int | None = None
    split_dim: int | None = None
    needs_class: bool = False
    node: Node | None = None
    folder: str = ""


SavedItem: TypeAlias = SavedGroup | SavedValues | SavedTensor
SavedTree: TypeAlias = SavedGroup | SavedValues
"""What a file holds: a container, or a non-tensor entry that was saved alone."""


def items_in(item: SavedItem) -> Iterator[tuple[KeyPath, SavedItem]]:
    """An item and all below it, each with its path."""
    return item.walk() if isinstance(item, SavedGroup) else iter([((), item)])


def groups_in(item: SavedItem) -> list[SavedGroup]:
    """Every container, each before those below it."""
    if not isinstance(item, SavedGroup):
        return []
    found = [item]
    for entry in item.entries.values():
        if isinstance(entry, SavedGroup):
            found += groups_in(entry)
    return found


def blocks_in(item: SavedItem) -> list[SavedBytes]:
    """Every block, in the order of the keys."""
    found: list[SavedBytes] = []
    for entry in item.entries.values() if isinstance(item, SavedGroup) else [item]:
        if isinstance(entry, SavedTensor):
            found += entry.blocks.values()
        elif isinstance(entry, SavedGroup):
            found += blocks_in(entry)
    return found


def tree_of(node: Node, lenient: bool = False) -> SavedTree:
    """Describe a container for saving. What is stored elsewhere is not read yet.

    With `lenient`, a pickle that may not be loaded gives `Pickled` in place of an error.
    """
    if isinstance(node, NonTensorNode):
        return values_of(node)
    if not isinstance(node, Node):
        raise TypeError(
            f"Expected a container, but got a {type(node).__name__}. Wrap it in a TensorDict."
        )
    root = _group_of(node, (), lenient)
    if any(group.kind for group in groups_in(root)):
        for path, version in versions.of_tree(node).items():
            if isinstance(group := root.find(path), SavedGroup):
                group.schema_version = version
    return root


def _group_of(node: Node, path: KeyPath, lenient: bool) -> SavedGroup:
    store = unwrapped(node)
    group = SavedGroup(store._shape_, store._names_, node=node)
    if not type(node).__module__.startswith("tensordict.") and is_typed(type(node)):
        group.kind, group.needs_class = class_name(type(node)), node._is_tensorclass_
    if store._members_ is not None:
        group.stack_dim = dim = store._stack_dim_
        group.names = group.names and group.names[dim : dim + 1]
        for position, member in enumerate(store._members_):
            group.entries[str(position)] = _group_of(member, (*path, str(position)), lenient)
        return group
    for key in store._keys_():
        entry: Any = store._describe_(key)  # Any: it is narrowed step by step.
        if isinstance(entry, EntryInfo):
            entry = _unread(Unread(store, key), entry, lenient)
        if isinstance(entry, Tensor):
            group.entries[key] = tensor_of(entry, path, key)
        elif isinstance(entry, NonTensorNode):
            group.entries[key] = values_of(entry)
        else:
            is_child = isinstance(entry, Node)
            group.entries[key] = _group_of(entry, (*path, key), lenient) if is_child else entry
    return group


def _unread(source: Unread, info: EntryInfo, lenient: bool) -> Any:  # Any: an item or an entry.
    """Describe an entry of a file or a server, and read it only if nothing else tells its form."""
    shape = tuple(info.shape)
    if info.kind is Tensor and info.dtype is not None and -1 not in shape:
        return SavedTensor("plain", {"data": SavedBytes(shape, info.dtype, source)})
    try:
        if getattr(info.kind, "_is_per_row_", False) and math.prod(shape) > ROWS_AT_ONCE:
            values = _UnreadValues(source, shape)
            values.take([0])  # A pickle is refused now, and not in the middle of a save.
            return SavedValues("rows", shape, values)
        return source.holder._read_(source.key)
    except PickleRefusedError:
        if not lenient:
            raise
        return SavedValues("one", shape, [Pickled()])


class _UnreadValues(LazyValues):
    """The per-row values of a file or a server."""

    def __init__(self, source: Unread, shape: Shape) -> None:
        self.source, self.shape = source, shape

    def __len__(self) -> int:
        return math.prod(self.shape)

    def take(self, slots: Sequence[int]) -> list[Value]:
        """Read the rows from the first of these places to the last."""
        if not slots:
            return []
        width = math.prod(self.shape[1:])
        first, last = min(slots) // width, max(slots) // width
        rows = self.source.holder._read_(
            self.source.key, along(0, slice(first, last + 1), self.shape)
        )
        assert isinstance(rows, NonTensorNode)
        values = rows._flat_()
        return [values[slot - first * width] for slot in slots]


def tensor_of(tensor: Tensor, path: KeyPath, key: str) -> SavedTensor:
    """Take apart the tensor `key` of the container at `path`."""
    layout = tensor.layout
    if tensor.is_quantized or (layout is not torch.strided and layout is not torch.jagged):
        raise NotEncodableError(
            f"Key {show_key((*path, key))} holds a sparse or quantized tensor, which has no plain "
            "bytes to store. Call to_dense() or dequantize() on it first."
        )
    if isinstance(tensor, UnbatchedTensor):
        return SavedTensor("unbatched", {"data": SavedBytes.of(tensor.as_subclass(Tensor))})
    if not tensor.is_nested:
        return SavedTensor("plain", {"data": SavedBytes(tuple(tensor.shape), tensor.dtype, tensor)})
    if layout is torch.jagged:
        jagged: Any = tensor  # Any: a jagged tensor has methods that Tensor does not declare.
        parts = {"data": jagged.values(), "offsets": jagged.offsets(), "lengths": jagged.lengths()}
        blocks = {part: SavedBytes.of(value) for part, value in parts.items() if value is not None}
        dim = ragged_dim(tensor)
        return SavedTensor("jagged", blocks, dim, str(tensor.shape[dim]))
    sizes = row_shapes(tensor)
    data = tensor.detach().contiguous().values()[: int(sizes.prod(1).sum())]
    return SavedTensor("strided", {"data": SavedBytes.of(data), "shape": SavedBytes.of(sizes)})


def values_of(entry: NonTensorNode) -> SavedValues:
    """Describe a non-tensor entry."""
    if not entry._is_single_():
        cells = entry._cells_
        is_whole = entry._where_ is None and not cells.uniform and cells.lookup is None
        held: object = cells.pool.values() if is_whole else None
        items = held if isinstance(held, LazyValues) else entry._flat_()
        return SavedValues("rows", entry._shape_, items, entry._names_, entry)
    form = "meta" if entry._is_metadata_ else "one"
    return SavedValues(form, entry._shape_, [entry._first_()], entry._names_, entry)


def stacked_tree(stack: Node) -> SavedGroup:
    """Describe a lazy stack as the dense container that it reads as. This stacks its tensors."""
    dense = stack._wrap_(Node._map_(unwrapped(stack), lambda tensor: tensor), Reason.SHELL)
    group = tree_of(dense)
    assert isinstance(group, SavedGroup)
    return group


def check_loadable(node: Node | None) -> None:
    """Refuse a tensorclass that holds an undeclared key, since its class would refuse the file."""
    check: Callable[[], None] | None = getattr(node, "_check_declared_", None)
    if check is not None and node is not None and node._is_tensorclass_:
        check()
