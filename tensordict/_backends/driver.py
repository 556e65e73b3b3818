"""`Driver`: all that a backend has to supply."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.codec import Codec, Values, tensor_from
from tensordict._backends.errors import ConflictError  # noqa: F401  Older pickles name it here.
from tensordict._core.errors import show_key
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape
from tensordict._io.storages import bytes_of, memory_size

BLOCK_BYTES = 32 * 2**20
"""About how much of one tensor is in memory at a time while it is saved."""

BLOCK_VALUES = 2**14
"""The same for the values of a column, whose sizes are not known before they are read."""

Region: TypeAlias = tuple[slice | NDArray[np.int64], ...]
"""Part of a leaf: slices of its first dimensions, with explicit bounds and a positive step.

At most one item is instead an array of increasing positions. `()` is the whole leaf.
"""

# Any: whether it is a Tensor or Values follows from the dtype of the leaf.
Block: TypeAlias = Any
"""The data of a region, with no dimension dropped: a CPU tensor, or a NumPy array of objects."""

Request: TypeAlias = tuple[KeyPath, Leaf, Region]


@dataclasses.dataclass
class Contents:
    """The data of a leaf that is about to be stored. It is read only when it is asked for.

    Attributes:
        shape: The shape of the leaf.
        dtype: Its dtype, or None for Python values.
        fetch: Gives a range of the first dimension, or all for None. Without it, all is zero.
        metadata: As for `Leaf`.
        encoded: Python values in the form that the driver has chosen for them.
        advance: Is told the size of each block that has been stored.
    """

    shape: Shape
    dtype: torch.dtype | None
    fetch: Callable[[slice | None], Block] | None = None
    metadata: bool = False
    encoded: Block = None
    advance: Callable[[int], object] | None = None

    @classmethod
    def of(cls, data: Tensor | Values, metadata: bool = False) -> Contents:
        """Contents that are in memory already."""
        dtype = data.dtype if isinstance(data, Tensor) else None
        return cls(tuple(data.shape), dtype, lambda at: data if at is None else data[at], metadata)

    def part(self, rows: range) -> Contents:
        """The contents of a run of the first dimension."""

        def fetch(at: slice | None) -> Block:
            inner = rows if at is None else rows[at]
            return self.read(slice(inner.start, inner.stop, 1))

        shape = (len(rows), *self.shape[1:])
        return Contents(shape, self.dtype, self.fetch and fetch, advance=self.advance)

    def read(self, rows: slice | None = None) -> Block:
        """Everything, or a range of the first dimension."""
        if self.fetch is None:
            shape = self.shape if rows is None else (rows.stop - rows.start, *self.shape[1:])
            return torch.zeros(shape, dtype=self.dtype, device="cpu")
        data = self.fetch(rows)
        return data.detach().to("cpu", self.dtype) if isinstance(data, Tensor) else data

    @property
    def nbytes(self) -> int:
        """The size of a tensor. A Python value counts as a pointer."""
        return numel(self.shape) * (self.dtype.itemsize if self.dtype else 8)

    def blocks(self, multiple: int = 1) -> Iterator[tuple[Region, Block]]:
        """Yield pieces of about `BLOCK_BYTES` or `BLOCK_VALUES`, each a `multiple` of rows."""
        size, count = self.nbytes, self.shape[0] if self.shape else 1
        most = BLOCK_BYTES if self.dtype else 8 * BLOCK_VALUES
        step = max(most * count // max(size, 1) // multiple, 1) * multiple
        for start in range(0, count if size else 0, step):
            rows = slice(start, min(start + step, count), 1)
            yield ((), self.read()) if step >= count else ((rows,), self.read(rows))
            if self.advance is not None:
                self.advance(size * (rows.stop - start) // count)


class Driver:
    """Stores groups and leaves by path. `ExternalTensorDict` makes a container of it.

    A subclass implements `load`, `read`, `put`, `put_group` and `delete`. It is handed only
    validated data, inside `transaction()`, and never from two threads at once.

    Args:
        where: What errors call the store, such as its file name.
        writable: False refuses every write before the driver sees it.
        allow_pickle: Whether to load values that only a pickle can hold.
    """

    holds_back: bool = True
    """Whether the writes of a call wait in memory for its end. If not, `add_` goes by leaf."""

    takes_unbatched: bool = False
    """Whether it keeps `metadata` for a tensor too, which then reads as an `UnbatchedTensor`."""

    checks_itself: bool = False
    """Whether reads and transactions raise `ConflictError` once `load` is out of date.

    If not, `is_current` is asked before each call.
    """

    def __init__(self, where: str, writable: bool = True, allow_pickle: bool | None = None) -> None:
        self.where: str = where
        self.writable: bool = writable
        self.codec: Codec = Codec(allow_pickle)

    def load(self) -> Group:
        """Describe all that the store holds."""
        raise NotImplementedError

    def read(self, path: KeyPath, leaf: Leaf, region: Region) -> Block:
        """Read into new memory. The region is `()` unless the leaf is `partial`."""
        raise NotImplementedError

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Add or replace a leaf. Its group exists."""
        raise NotImplementedError

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Add a group, or record its new `header()`. Its entries are stored by other calls."""
        raise NotImplementedError

    def delete(self, path: KeyPath) -> None:
        """Remove a leaf, or a group that is empty by now."""
        raise NotImplementedError

    # Optional.

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Decide how contents will be stored, or refuse them. Nothing has been written yet."""
        if contents.dtype is None:
            self.to_bytes(path, contents)
        return Leaf(contents.shape, contents.dtype, contents.metadata)

    def check_key(self, path: KeyPath) -> None:
        """Raise if nothing can be stored at this path."""

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Overwrite a region of a `partial` leaf."""
        raise NotImplementedError

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """Whether `write` can put these Python values into a `partial` leaf."""
        return False

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Make all reads of one call."""
        return [self.read(*request) for request in requests]

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        """Enclose the reads and writes of one call that changes the store."""
        return contextlib.nullcontext()

    def append_keys(self, path: KeyPath, group: Group, keys: Sequence[str]) -> None:
        """Record that a group has these further keys at its end, and is otherwise as it was."""
        self.put_group(path, group)

    def put_catalog(self, root: Group) -> None:
        """Take note of the whole new tree, at the end of a transaction that changed it."""

    def is_current(self) -> bool:
        """Whether what `load` gave is still true. Raises `StaleHandleError` if no load can be."""
        return True

    def load_changes(self, root: Group) -> Mapping[KeyPath, Group] | None:
        """In place of `load`, give a new root, and each other group that differs from `root`'s."""
        return None

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """Keep other writers out, while a call that met a `ConflictError` is made again."""
        return contextlib.nullcontext()

    def forked(self) -> None:
        """Let go of what must not be shared with the parent. It is called in each forked child."""

    def close(self) -> None:
        """Let go of the file or the connection."""

    # Helpers.

    def place(self, path: KeyPath) -> str:
        """What errors call an entry."""
        return f"Key {show_key(path)} of {self.where}" if path else self.where

    def to_bytes(self, path: KeyPath, contents: Contents) -> bytes | memoryview:
        """The bytes of a tensor, in C order, or Python values in a form that loses nothing."""
        if contents.dtype is not None:
            return bytes_of(contents.read())
        if contents.encoded is None:
            contents.encoded = self.codec.dump(contents.read(), show_key(path))
        encoded: bytes = contents.encoded
        return encoded

    def from_bytes(self, path: KeyPath, leaf: Leaf, data: bytes) -> Block:
        """Undo `to_bytes`."""
        if leaf.dtype is None:
            return self.codec.load(data, leaf.shape, self.place(path))
        return tensor_from(data, leaf.shape, leaf.dtype, self.place(path))


def check_room(shape: Shape, dtype: torch.dtype | None, driver: Driver, path: KeyPath) -> None:
    """Refuse a read that the machine has no memory for, whatever the store declares."""
    size = numel(shape) * (dtype.itemsize if dtype else 8)
    if size > memory_size():
        raise MemoryError(
            f"{driver.place(path)} would take {size} bytes to read with shape {list(shape)}, and "
            f"this machine has {memory_size()}. Read some of its rows at a time."
        )


def region_shape(region: Region, shape: Shape) -> Shape:
    """The shape of the block that a region selects."""
    sizes = [len(range(i.start, i.stop, i.step) if isinstance(i, slice) else i) for i in region]
    return (*sizes, *shape[len(region) :])
