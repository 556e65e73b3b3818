"""What HDF5 and Zarr share: a tree of groups and arrays, described by attributes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tensordict._backends.catalog import MAX_ENTRIES, Group, Leaf, checked_shape
from tensordict._backends.codec import Values, as_values, is_pickle
from tensordict._backends.driver import Block, Contents, Driver, Region
from tensordict._backends.errors import ConflictError
from tensordict._backends.files import forms
from tensordict._backends.files.forms import NumpyArray
from tensordict._core import deprecations
from tensordict._core.errors import MAX_DEPTH, show_key
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.values import DamagedDataError, Json, StaleHandleError, damaged, dtype_named

# Any: a group or an array of h5py, which has no annotations, or of zarr.
Handle: TypeAlias = Any

# The attributes. PyPI's tensordict has the first four.
HEADER = "__tensordict__"
STACK = "__tensordict_stack__"
ENCODED = "__tensordict_non_tensor__"
TEXT = "__tensordict_str__"
EXTRA = "__tensordict_entry__"
ADDED = "__tensordict_added__"
SAVE_ID = "__tensordict_save__"

FEW = 64
"""Up to this many entries, a list of them is written anew at each change."""

MAX_REPEATED = 100_000
"""How many entries may be reached again through groups that have several names."""

_SAMPLED_ROWS = 64  # They decide whether a column of bytes is text.


class Encoded(NamedTuple):
    """Python values as an array of the store, with the attributes that explain it."""

    form: str
    array: NumpyArray | None  # None for a column of text, which is written block by block.
    attrs: dict[str, Json]


class _Visit(NamedTuple):
    """A group where it was first met, with the number of paths below it."""

    path: KeyPath
    group: Group
    size: int


class TreeDriver(Driver):
    """Maps groups and leaves to the objects of a library. `Leaf.detail` is the form of values.

    Attributes:
        handles: The library's object at the root, and at those other paths that are at hand.
        options: Passed on to the library for each new array.
        names: The stored name of every entry.
        tensors: The leaf that each array of numbers holds.
        listed: For each group with a list of keys, how many are on it.
        unlisted: For each such group, the position of every key that was added after its list.
        aliases: The further paths of groups that have several.
        repeated: How many entries are reached again through those.
    """

    holds_back: bool = False
    takes_unbatched: bool = True
    backend: str  # As `PersistentTensorDict` calls it.

    def __init__(
        self,
        root: Handle,
        where: str,
        writable: bool,
        allow_pickle: bool | None,
        options: Mapping[str, Value],
    ) -> None:
        super().__init__(where, writable, allow_pickle)
        self.options: dict[str, Value] = dict(options)
        self._start_at(root)

    def _start_at(self, root: Handle) -> None:
        self.handles: dict[KeyPath, Handle] = {(): root}
        self.names: dict[KeyPath, str] = {}
        self.tensors: dict[KeyPath, Leaf] = {}
        self.listed: dict[KeyPath, int] = {}
        self.unlisted: dict[KeyPath, dict[str, int]] = {}
        self.is_binary: dict[KeyPath, bool] = {}
        self.aliases: list[tuple[KeyPath, _Visit]] = []
        self.repeated: int = 0

    # The library.

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and arrays in a group, by stored name."""
        raise NotImplementedError

    def identity(self, group: Handle) -> Hashable:
        """What a group has in common with itself under another name."""
        raise NotImplementedError

    def attributes(self, handle: Handle) -> Mapping[str, Json]:
        """At least the attributes that are named above."""
        raise NotImplementedError

    def put_attribute(self, path: KeyPath, name: str, value: Json) -> None:
        """Set one attribute, and keep the others."""
        raise NotImplementedError

    def name_of(self, key: str) -> str:
        """The stored name of a key."""
        raise NotImplementedError

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Add or replace an array, to hold zeros if `blank`. Strings have the dtype `object`."""
        raise NotImplementedError

    def new_group(self, path: KeyPath, header: Json) -> Handle:
        """Add a group."""
        raise NotImplementedError

    def remove(self, path: KeyPath) -> None:
        """Remove an array, or a group whose entries have been removed."""
        raise NotImplementedError

    def get(self, path: KeyPath, region: Region) -> NumpyArray:
        """Read part of an array into new memory."""
        raise NotImplementedError

    def set(self, path: KeyPath, region: Region, array: NumpyArray) -> None:
        """Write part of an array."""
        raise NotImplementedError

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write all of an array."""
        raise NotImplementedError

    def native(self, values: Values) -> NumpyArray | None:
        """Python values as an array of numbers or bytes, if the format stores them so."""
        return None

    def blob(self, data: bytes) -> NumpyArray:
        """Encoded values as an array."""
        return np.frombuffer(data, np.uint8)

    def handle(self, path: KeyPath) -> Handle:
        """The library's object at a path."""
        found = self.handles.get(path)
        if found is None:
            found = self.handles[path] = self.handle(path[:-1])[self.names[path]]
        return found

    def stored_name(self, path: KeyPath) -> str:
        """The name of an entry in its group. One that another program made keeps its own."""
        return self.names.get(path) or self.name_of(path[-1])

    # Describing.

    def describe(self, root: Handle) -> Group:
        """Describe the tree below a group, and check it against what its groups declare."""
        self._start_at(root)
        with self.reporting(()):
            group = self._describe_group((), {})
            for path, first in self.aliases:
                self._name_again(path, first)
            return group.copy() if self.aliases else group

    def _describe_group(self, path: KeyPath, seen: dict[Hashable, _Visit | None]) -> Group:
        """`seen` has the visit of each group so far, or None while that is under way."""
        self._check_limits(path)
        handle, place = self.handles[path], self.place(path)
        identity, before = self.identity(handle), len(self.names) + self.repeated
        if identity in seen:
            return self._repeat(path, seen[identity])
        seen[identity] = None
        header = self.attributes(handle).get(HEADER)
        group = Group(declared=False) if header is None else Group.from_header(header, place)
        members = self.members(path)
        for name, key in self._keys(path, header or {}, members).items():
            below = (*path, key)
            self.handles[below], self.names[below] = members[name], name
            is_array = hasattr(members[name], "dtype")
            group.entries[key] = (
                self._describe_array(below) if is_array else self._describe_group(below, seen)
            )
        if header is not None:
            self._check_rows(path, group, complete="keys" in header)
        seen[identity] = _Visit(path, group, len(self.names) + self.repeated - before)
        return group

    def _check_limits(self, path: KeyPath) -> None:
        if len(path) > MAX_DEPTH or len(self.names) > MAX_ENTRIES:
            raise damaged(
                self.where, f"it nests deeper than {MAX_DEPTH} or has over {MAX_ENTRIES} entries"
            )

    def _repeat(self, path: KeyPath, first: _Visit | None) -> Group:
        """Count a group that is met under another name. A few links can make billions of paths."""
        if first is None:
            raise damaged(self.place(path), "it links to a group that holds it")
        self.repeated += first.size
        if self.repeated > MAX_REPEATED:
            raise DamagedDataError(
                f"{self.place(path)} is another name for the group {show_key(first.path)}, and "
                f"such shared groups may repeat at most {MAX_REPEATED} entries in one file. Open "
                "one group of it with PersistentTensorDict(group=...)."
            )
        self.aliases.append((path, first))
        return first.group

    def _name_again(self, path: KeyPath, first: _Visit) -> None:
        for below, item in first.group.walk():
            if isinstance(item, Group):
                self._check_limits((*path, *below))
            if below:
                self.names[(*path, *below)] = self.names[(*first.path, *below)]

    def _keys(self, path: KeyPath, header: Json, members: Mapping[str, Handle]) -> dict[str, str]:
        """The key of each stored name, in order: the listed ones, ours, and then all others."""
        keys = {self._found_name(key, members): key for key in header.get("keys", ())}
        for name in keys.keys() - members.keys():
            raise damaged(
                self.place(path),
                f"its entry {keys[name]!r} is missing. If that was removed on purpose, delete "
                f"the attribute {HEADER!r} of the group too",
            )
        others, added = sorted(members.keys() - keys.keys()), []
        if "keys" in header:
            for name in others:
                match self.attributes(members[name]).get(ADDED):
                    # Another program may have copied the entry, with this, to a new name.
                    case [int(position), str(key)] if self.name_of(key) == name:
                        added.append((position, key, name))
            self.listed[path] = len(keys)
            self.unlisted[path] = {key: position for position, key, _ in added}
        keys.update({name: key for _, key, name in sorted(added)})
        return keys | {name: name for name in others if name not in keys}

    def _found_name(self, key: str, members: Mapping[str, Handle]) -> str:
        name = self.name_of(key)
        return name if name in members else key

    def _describe_array(self, path: KeyPath) -> Leaf:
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
        dtype = forms.tensor_dtype(handle.dtype.base)
        if dtype is None or handle.shape is None or STACK in attrs or extra.get("native"):
            form = "native" if extra.get("native") else "text" if "shape" in extra else "foreign"
            return Leaf(shape, None, metadata, bool(shape), form)
        dtype = dtype_named(extra["dtype"], place) if "dtype" in extra else dtype
        leaf = self.tensors[path] = Leaf(shape, dtype, metadata, partial=True)
        return leaf

    def _check_rows(self, path: KeyPath, group: Group, complete: bool) -> None:
        """Check entries against a declared batch size, which only this library keeps exact."""
        for key, item in group.entries.items():
            if (
                isinstance(item, Group)
                or item.metadata
                or item.shape[: len(group.shape)] == group.shape
            ):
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
        except (DamagedDataError, StaleHandleError, ConflictError, MemoryError, ImportError):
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
        items = forms.times_of(array) if array.dtype.kind in "Mm" else array.ravel().tolist()
        if leaf.detail == "text":
            items = list(map(forms.as_text, items))
        elif leaf.detail == "foreign" and array.dtype.kind != "V":  # That is opaque, or a record.
            items = self._text_or_bytes(path, leaf, items)
        return as_values(items, array.shape)

    def _text_or_bytes(self, path: KeyPath, leaf: Leaf, items: list[Value]) -> list[Value]:
        """Another program's column has one type: bytes if its first rows are not all UTF-8."""
        if leaf.shape and bytes in map(type, items):
            if path not in self.is_binary:
                with self.reporting(path):
                    first = self.get(path, (slice(0, min(_SAMPLED_ROWS, leaf.shape[0]), 1),))
                decoded = map(forms.as_text, first.ravel().tolist())
                self.is_binary[path] = bytes in map(type, decoded)
            if self.is_binary[path]:
                return items
        texts = list(map(forms.as_text, items))
        if leaf.shape and bytes in map(type, texts):
            deprecations.warn(
                UserWarning,
                f"{self.place(path)} starts as text, but some later rows are not UTF-8. Those read "
                "as bytes.",
            )
        return texts

    # Writing.

    def check_key(self, path: KeyPath) -> None:
        """Every key has a stored name."""
        self.name_of(path[-1])

    def prepare(self, path: KeyPath, contents: Contents) -> Leaf:
        """Choose a form for Python values that PyPI's tensordict reads too, if there is one."""
        shape = contents.shape
        if contents.dtype is not None:
            forms.stored_dtype(path, contents.dtype)
            return Leaf(shape, contents.dtype, contents.metadata, partial=True)
        encoded = contents.encoded = self._encode(path, contents)
        if shape and (encoded.array is None or encoded.array.ndim):
            encoded.attrs[STACK] = list(shape)
        elif shape:
            encoded.attrs[ENCODED]["shape"] = list(shape)
        if contents.metadata:
            encoded.attrs.setdefault(EXTRA, {})["metadata"] = True
        partial = bool(shape) and encoded.form != "blob"
        return Leaf(shape, None, contents.metadata, partial, encoded.form)

    def _encode(self, path: KeyPath, contents: Contents) -> Encoded:
        shape = list(contents.shape)
        if shape and all(forms.is_text(block) for _, block in contents.blocks()):
            return Encoded("text", None, {EXTRA: {"shape": shape}})
        values = contents.read()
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
            if array is None:
                self._put_array(path, leaf.shape, np.dtype(object), attrs, False)
                self.fill(path, contents)
            else:
                self._put_array(path, array.shape, array.dtype, attrs, False)
                if array.size:
                    self.set(path, (), array)
            return
        if self.tensors.get(path) != leaf or contents.fetch is None:
            extra: dict[str, Json] = {"shape": list(leaf.shape)}
            if leaf.metadata:
                extra["metadata"] = True
            if leaf.dtype not in forms.NUMPY_DTYPES:
                extra["dtype"] = str(leaf.dtype)
            dtype = forms.stored_dtype(path, leaf.dtype)
            self._put_array(path, leaf.shape, dtype, {EXTRA: extra}, contents.fetch is None)
            self.tensors[path] = leaf
        self.fill(path, contents)

    def _put_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> None:
        if (position := self.unlisted.get(path[:-1], {}).get(path[-1])) is not None:
            attrs = {**attrs, ADDED: [position, path[-1]]}
        self.handles[path] = self.new_array(path, shape, dtype, attrs, blank)
        self.names[path] = self.stored_name(path)
        self.tensors.pop(path, None)

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Add a group, or record its header."""
        if path and path not in self.names:
            self.handles[path] = self.new_group(path, group.header())
            self.names[path] = self.stored_name(path)
        else:
            self.put_attribute(path, HEADER, group.header())
        self.listed[path], self.unlisted[path] = len(group.entries), {}

    def append_keys(self, path: KeyPath, group: Group, keys: Sequence[str]) -> None:
        """Mark the entries with their places. A long list is rewritten once it is a fifth short."""
        count = len(group.entries)
        if count <= FEW or 5 * self.listed.get(path, 0) < 4 * count:
            self.put_group(path, group)
            return
        for position, key in enumerate(keys, count - len(keys)):
            self.put_attribute((*path, key), ADDED, [position, key])
            self.unlisted[path][key] = position

    def takes(self, leaf: Leaf, values: Values) -> bool:
        """Only text columns are written in place."""
        return leaf.detail == "text" and forms.is_text(values)

    def write(self, path: KeyPath, leaf: Leaf, region: Region, block: Block) -> None:
        """Write a region, piece by piece, since the block may be one number broadcast."""
        for part, piece in Contents.of(block).blocks():
            self.set(path, _narrowed(region, part), forms.to_array(piece))

    def delete(self, path: KeyPath) -> None:
        """Remove an array or a group."""
        self.remove(path)
        for known in (self.handles, self.names, self.tensors, self.listed, self.unlisted):
            known.pop(path, None)


def touch(file: int | str, after: int) -> None:
    """Give a file a time of change that is later than `after`, for other processes to notice.

    The system's own clock for files may stand still for some milliseconds.
    """
    now = max(time.time_ns(), after + 1000)
    try:
        os.utime(file, ns=(now, now))
    except PermissionError:  # Only the owner may choose the time.
        time.sleep(0.01)
        os.utime(file)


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
