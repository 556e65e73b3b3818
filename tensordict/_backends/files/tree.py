"""What HDF5 and Zarr share: a tree of groups and arrays, described by attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._backends.catalog import MAX_ENTRIES, Group, Leaf, checked_shape
from tensordict._backends.codec import Values, as_values, is_pickle
from tensordict._backends.driver import Block, Contents, Driver, Region
from tensordict._core.errors import MAX_DEPTH, show_key
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.values import (
    DamagedDataError,
    Json,
    NotEncodableError,
    damaged,
    dtype_named,
)

# Any: a group or an array of h5py, which has no annotations, or of zarr.
Handle: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

HEADER = "__tensordict__"
STACK = "__tensordict_stack__"
ENCODED = "__tensordict_non_tensor__"
TEXT = "__tensordict_str__"
EXTRA = "__tensordict_entry__"  # What PyPI's tensordict does not record.

_NONE = "\uffff"  # A noncharacter, for the rows of a text column that are None.
_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for bits in ("8", "16", "32", "64")
    for name in ("bool", "complex64", "complex128", f"int{bits}", f"uint{bits}", f"float{bits}")
    if name != "float8"
}
_TORCH = {dtype: name for name, dtype in _NUMPY.items()}


class Encoded(NamedTuple):
    """Python values as an array of the store, with the attributes that explain it."""

    form: str
    array: Array
    attrs: dict[str, Json]


class TreeDriver(Driver):
    """Maps groups and leaves to the objects of a library. `Leaf.detail` is the form of values.

    Attributes:
        handles: The library's object at each path.
        options: Passed on to the library for each new array.
    """

    holds_back: bool = False

    def __init__(
        self,
        root: Handle,
        where: str,
        writable: bool,
        allow_pickle: bool | None,
        options: Mapping[str, Value],
    ) -> None:
        super().__init__(where, writable, allow_pickle)
        self.handles: dict[KeyPath, Handle] = {(): root}
        self.options: dict[str, Value] = dict(options)
        self.names: dict[KeyPath, str] = {}
        self.tensors: dict[KeyPath, Leaf] = {}
        self.recorded: dict[KeyPath, Shape] = {}

    # The library.

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and arrays in a group, by stored name."""
        raise NotImplementedError

    def attributes(self, handle: Handle) -> Mapping[str, Json]:
        """At least the attributes that are named above."""
        raise NotImplementedError

    def name_of(self, key: str) -> str:
        """The stored name of a key."""
        raise NotImplementedError

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Add or replace an array, to hold zeros if `blank`. Strings have the dtype `object`."""
        raise NotImplementedError

    def put_header(self, path: KeyPath, header: Json) -> None:
        """Add a group if need be, and record its header."""
        raise NotImplementedError

    def get(self, path: KeyPath, region: Region) -> Array:
        """Read part of an array into new memory."""
        raise NotImplementedError

    def set(self, path: KeyPath, region: Region, array: Array) -> None:
        """Write part of an array."""
        raise NotImplementedError

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write all of an array."""
        raise NotImplementedError

    def native(self, values: Values) -> Array | None:
        """Python values as an array of numbers or bytes, if the format stores them so."""
        return None

    def blob(self, data: bytes) -> Array:
        """Encoded values as an array."""
        return np.frombuffer(data, np.uint8)

    # Describing.

    def load(self) -> Group:
        """Describe the tree, and check it against what its groups declare."""
        self.handles, self.tensors = {(): self.handles[()]}, {}
        with self.reporting(()):
            return self._load_group(())

    def _load_group(self, path: KeyPath) -> Group:
        if len(path) > MAX_DEPTH or len(self.handles) > MAX_ENTRIES:
            raise damaged(
                self.where, f"it nests deeper than {MAX_DEPTH} or has over {MAX_ENTRIES} entries"
            )
        header, place = self.attributes(self.handles[path]).get(HEADER), self.place(path)
        group = Group(declared=False) if header is None else Group.from_header(header, place)
        members = self.members(path)
        keys = (header or {}).get("keys", ())
        listed = {self._found_name(key, members): key for key in keys}
        for name in listed.keys() - members.keys():
            raise damaged(
                place,
                f"its entry {listed[name]!r} is missing. If that was removed on purpose, delete "
                f"the attribute {HEADER!r} of the group too",
            )
        for name in [*listed, *sorted(members.keys() - listed.keys())]:
            below = (*path, listed.get(name, name))
            handle = self.handles[below] = members[name]
            self.names[below] = name
            is_array = hasattr(handle, "dtype")
            group.entries[below[-1]] = (
                self._describe(below) if is_array else self._load_group(below)
            )
        if header is not None:
            self.recorded[path] = group.shape
            self._check_rows(path, group, complete="keys" in header)
        return group

    def _found_name(self, key: str, members: Mapping[str, Handle]) -> str:
        name = self.name_of(key)
        return name if name in members else key

    def _describe(self, path: KeyPath) -> Leaf:
        handle, place = self.handles[path], self.place(path)
        attrs = self.attributes(handle)
        extra = attrs.get(EXTRA, {})
        metadata = bool(extra.get("metadata"))
        if ENCODED in attrs:
            rows = attrs.get(STACK) or attrs[ENCODED].get("shape", ())
            return Leaf(checked_shape(rows, place), None, metadata, False, "blob")
        shape = checked_shape((handle.shape or ()) + handle.dtype.shape, place)
        if list(shape) != extra.get("shape", list(shape)):
            raise damaged(place, f"it has shape {list(shape)}, but was saved with {extra['shape']}")
        stored = handle.dtype.base
        dtype = _TORCH.get(stored.newbyteorder("=")) if stored.kind in "biufc" else None
        if dtype is None or handle.shape is None or STACK in attrs or extra.get("native"):
            form = "native" if extra.get("native") else "text" if "shape" in extra else "foreign"
            return Leaf(shape, None, metadata, bool(shape), form)
        dtype = dtype_named(extra["dtype"], place) if "dtype" in extra else dtype
        leaf = self.tensors[path] = Leaf(shape, dtype, partial=True)
        return leaf

    def _check_rows(self, path: KeyPath, group: Group, complete: bool) -> None:
        """Check entries against a declared batch size, which only this library keeps exact."""
        for key, item in group.entries.items():
            if isinstance(item, Group) or item.shape[: len(group.shape)] == group.shape:
                continue
            # PyPI's tensordict stores a Python number as a plain scalar.
            if not item.shape and self._is_unmarked((*path, key)):
                is_bytes = self.handles[(*path, key)].dtype.kind == "S"
                form = "native" if is_bytes else item.detail or "foreign"
                group.entries[key] = Leaf((), None, item.metadata, False, form)
                self.tensors.pop((*path, key), None)
            elif item.dtype is not None or (item.shape and item.detail != "foreign"):
                self.mismatch((*path, key), item, group, complete)

    def _is_unmarked(self, path: KeyPath) -> bool:
        return not {EXTRA, ENCODED} & self.attributes(self.handles[path]).keys()

    def mismatch(self, path: KeyPath, leaf: Leaf, group: Group, complete: bool) -> None:
        """Deal with a leaf that does not start with the batch size that its group declares."""
        raise damaged(
            self.place(path),
            f"it has shape {list(leaf.shape)}, but its group has batch size {list(group.shape)}",
        )

    @contextlib.contextmanager
    def reporting(self, path: KeyPath) -> Iterator[None]:
        """Name the file in whatever the library raises over bad data."""
        try:
            yield
        except (DamagedDataError, MemoryError, ImportError):
            raise
        except Exception as error:  # Parsers and codecs raise all kinds.
            if isinstance(error, OSError) and error.errno is not None:  # The system is at fault.
                raise
            problem = f"it cannot be read ({type(error).__name__}: {str(error)[:300]})"
            raise damaged(self.place(path), problem) from error

    # Reading.

    def read(self, path: KeyPath, leaf: Leaf, region: Region) -> Block:
        """Read a tensor, or decode Python values."""
        with self.reporting(path):
            array = self.get(path, region)
        if leaf.dtype is not None:
            array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
            return torch.from_numpy(array).to(leaf.dtype)
        if leaf.detail == "blob":
            data = array.item() if array.ndim == 0 else array.tobytes()
            return self.from_bytes(path, leaf, data)
        items = array.ravel().tolist()
        return as_values(
            items if leaf.detail == "native" else [_text(v) for v in items], array.shape
        )

    # Writing.

    def check_key(self, path: KeyPath) -> None:
        """Every key has a stored name."""
        self.name_of(path[-1])

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Choose a form for Python values that PyPI's tensordict reads too, if there is one."""
        shape = contents.shape
        if contents.dtype is not None:
            _stored_dtype(path, contents.dtype)
            return Leaf(shape, contents.dtype, partial=True)
        encoded = contents.encoded = self._encode(path, contents)
        if shape and encoded.array.ndim:
            encoded.attrs[STACK] = list(shape)
        elif shape:
            encoded.attrs[ENCODED]["shape"] = list(shape)
        if contents.metadata:
            encoded.attrs.setdefault(EXTRA, {})["metadata"] = True
        partial = bool(shape) and encoded.form != "blob"
        return Leaf(shape, None, contents.metadata, partial, encoded.form)

    def _encode(self, path: KeyPath, contents: Contents) -> Encoded:
        values, shape = contents.read(), list(contents.shape)
        if shape and is_text(values):
            return Encoded("text", _with_none(values), {EXTRA: {"shape": shape}})
        if (array := self.native(values)) is not None:
            if array.dtype.kind == "O":
                return Encoded("text", array, {TEXT: True, EXTRA: {"shape": shape}})
            return Encoded("native", array, {EXTRA: {"shape": shape, "native": True}})
        data = self.codec.dump(values, show_key(path))
        encoding = "pickle" if is_pickle(data) else "json"
        return Encoded("blob", self.blob(data), {ENCODED: {"encoding": encoding}})

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Store a leaf. A tensor like the old one keeps its array, with its chunks and filters."""
        if leaf.dtype is None:
            _, array, attrs = contents.encoded
            self.handles[path] = self.new_array(path, array.shape, array.dtype, attrs, False)
            self.tensors.pop(path, None)
            if array.size:
                self.set(path, (), array)
            return
        if self.tensors.get(path) != leaf or contents.fetch is None:
            extra: dict[str, Json] = {"shape": list(leaf.shape)}
            if leaf.dtype not in _NUMPY:
                extra["dtype"] = str(leaf.dtype)
            dtype = _stored_dtype(path, leaf.dtype)
            blank = contents.fetch is None
            self.handles[path] = self.new_array(path, leaf.shape, dtype, {EXTRA: extra}, blank)
            self.tensors[path] = leaf
        self.fill(path, contents)

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Add a group, or record its header."""
        self.put_header(path, group.header())
        self.recorded[path] = group.shape

    def put_catalog(self, root: Group) -> None:
        """Record a batch size that the file was opened with, since new entries rely on it."""
        for path, group in root.walk():
            if isinstance(group, Group) and self.recorded.get(path, group.shape) != group.shape:
                self.put_group(path, group)

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """Only text columns are written in place."""
        return leaf.detail == "text" and is_text(values)

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Write a region, piece by piece, since the block may be one number broadcast."""
        if not isinstance(block, Tensor):
            return self.set(path, region, _with_none(block))
        for part, piece in Contents.of(block).blocks():
            self.set(path, _narrowed(region, part), to_array(piece))
        return None

    def delete(self, path: KeyPath) -> None:
        """Remove an array or a group."""
        del self.handles[path[:-1]][self.stored_name(path)]
        for known in (self.handles, self.names, self.tensors, self.recorded):
            known.pop(path, None)

    def stored_name(self, path: KeyPath) -> str:
        """The name of an entry in its group. One that another program made keeps its own."""
        return self.names.get(path) or self.name_of(path[-1])


def to_array(tensor: Tensor) -> Array:
    """A CPU tensor as NumPy sees it. A dtype that NumPy lacks is widened, which is exact."""
    if tensor.dtype not in _NUMPY:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.numpy(force=True)


def is_text(values: Values) -> bool:
    """Whether each value is None, or a string that both formats give back as it is."""
    items = values.ravel().tolist()
    if not {str, type(None)}.issuperset(map(type, items)):
        return False
    text = "".join(filter(None, items))
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return "\0" not in text and _NONE not in text


def _with_none(values: Values) -> Values:
    return as_values([_NONE if v is None else v for v in values.ravel().tolist()], values.shape)


def _text(value: Value) -> Value:
    if type(value) is bytes:
        with contextlib.suppress(UnicodeDecodeError):
            value = value.decode()
    return None if type(value) is str and value == _NONE else value


def _stored_dtype(path: KeyPath, dtype: torch.dtype) -> np.dtype[Any]:
    if dtype in _NUMPY:
        return _NUMPY[dtype]
    try:
        return to_array(torch.zeros(1, dtype=dtype, device="cpu")).dtype
    except RuntimeError:
        raise NotEncodableError(
            f"Key {show_key(path)} has dtype {dtype}, which this format cannot hold. View it as "
            "an integer dtype, or save with memmap()."
        ) from None


def _narrowed(region: Region, part: Region) -> Region:
    """The region that some rows of a block belong in."""
    if not part or not region:
        return part or region
    first, rows = region[0], part[0]
    assert isinstance(rows, slice)
    if not isinstance(first, slice):
        return (first[rows], *region[1:])
    span = range(first.start, first.stop, first.step)[rows]
    return (slice(span.start, span[-1] + 1, span.step), *region[1:])


def fitted_chunks(chunks: Sequence[int], shape: Shape) -> Shape:
    """Apply chunk sizes to the leading dimensions of any array, and leave its others whole."""
    sizes = [*chunks[: len(shape)], *shape[len(chunks) :]]
    return tuple([max(min(chunk, size), 1) for chunk, size in zip(sizes, shape, strict=True)])
