"""The HDF5 driver. Importing it loads h5py."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensordict._backends import catalog
from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.codec import Codec, Values, is_pickle
from tensordict._backends.driver import BLOCK_BYTES, Contents, Region
from tensordict._backends.files import tree
from tensordict._backends.files.tree import Array, Handle, TreeDriver
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io import atomic
from tensordict._io.values import Json, damaged, parse_json
from tensordict._pickle import pickled_as

h5py = require("h5py", "h5")

_BLANK_CHUNK_BYTES = 2**16
_JSON_ATTRIBUTES = (tree.HEADER, tree.ENCODED, tree.EXTRA)


class _Sink(io.FileIO):
    """A new file that hides a failed write from HDF5, which could crash as it closes the file."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:  # Any: whatever has a buffer.
        """Write all of the data, or keep the error for `check`."""
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        """Set the size, or keep the error for `check`."""
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def check(self) -> None:
        """Raise the error of the first write that failed."""
        if self.error is not None:
            raise self.error


class Hdf5Driver(TreeDriver):
    """A group of an HDF5 file. Only the process that opened the file may write to it."""

    def __init__(
        self, group: Handle, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> None:
        file = group.file
        super().__init__(group, file.filename, file.mode != "r", allow_pickle, options)
        self.filename: str = os.path.abspath(file.filename)
        self.process: int = os.getpid()
        self.sink: _Sink | None = None

    @classmethod
    def open(
        cls, filename: Value, mode: str, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> Self:
        """Open a path or a file object in a mode of h5py."""
        try:
            file = _opened(filename, mode, insist=mode == "r")
        except OSError as error:
            if (
                error.errno is None
                and mode in ("r", "r+", "a")
                and "already open" not in str(error)
            ):
                raise damaged(filename, f"it is not a whole HDF5 file ({error})") from error
            error.add_note(f"While opening {filename} with mode={mode!r}.")
            raise
        return cls(file, allow_pickle, options)

    @classmethod
    @contextlib.contextmanager
    def replacing(cls, filename: str, options: Mapping[str, Value]) -> Iterator[Self]:
        """Give an empty store, which takes the place of the file if the block ends well."""
        with atomic.replacing_file(filename) as temporary, _Sink(temporary, "w+") as sink:
            driver = cls.open(sink, "w", None, options)
            driver.where, driver.sink = filename, sink
            try:
                with contextlib.closing(driver):
                    yield driver
            finally:
                sink.check()

    @classmethod
    def saved(cls, path: str, allow_pickle: bool | None, options: Mapping[str, Value]) -> Self:
        """Open what was just saved for writing, although a reader may have found it first."""
        return cls(_opened(path, "r+", insist=True), allow_pickle, options)

    @staticmethod
    def local_path(filename: Value) -> str | None:
        """The path of a file. None for a file object."""
        return os.fspath(filename) if isinstance(filename, (str, os.PathLike)) else None

    @staticmethod
    def with_checksums(options: Mapping[str, Value]) -> dict[str, Value]:
        """Array options under which each chunk is checked as it is read."""
        return {**options, "fletcher32": True}

    def close(self) -> None:
        """Close the file."""
        if self.handles[()]:
            self.handles[()].file.close()

    def __reduce__(self) -> tuple[Value, ...]:
        if not os.path.isfile(self.filename):
            raise TypeError(
                f"Cannot pickle {self.where}: it is no file that could be opened again."
            )
        state = (self.writable, self.process, self.codec, self.options)
        return _reopened, (self.filename, self.handles[()].name, *state)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Flush after each call, so that other processes, and a crash, find a whole file."""
        yield
        if self.process == os.getpid():
            self.handles[()].file.flush()

    def _own(self) -> None:
        if self.process != os.getpid():
            raise PermissionError(
                f"Only the process that opened {self.where} can write to it, since HDF5 has no "
                "way to share a file between writers. Use Zarr, Redis or memmap() for that."
            )

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and datasets in a group. None may lead out of the folder, or in a circle."""
        group, found = self.handles[path], {}
        above = [self.handles[path[:depth]] for depth in range(len(path) + 1)]
        for name in group:
            member = found[name] = self._follow(group, name, (*path, name))
            if isinstance(member, h5py.Datatype):
                del found[name]
            elif isinstance(member, h5py.Dataset):
                sources = member.virtual_sources() if member.is_virtual else []
                for file in [
                    *[s.file_name for s in sources],
                    *[e[0] for e in member.external or ()],
                ]:
                    self._check_inside(member, file, (*path, name))
            elif member in above:
                raise damaged(self.place((*path, name)), "it links to a group that holds it")
        return found

    def _follow(self, group: Handle, name: str, path: KeyPath) -> Handle:
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            self._check_inside(group, link.filename, path)
        member = group[name]
        if not isinstance(link, h5py.HardLink) and member.file != group.file:
            self._check_inside(group, os.path.abspath(member.file.filename), path)
        return member

    def _check_inside(self, holder: Handle, file: str, path: KeyPath) -> None:
        folder = Path(self.filename).parent.resolve()
        target = Path(holder.file.filename).absolute().parent.joinpath(file).resolve()
        if not target.is_relative_to(folder):
            raise damaged(self.place(path), f"it refers to {file!r}, which lies outside {folder}")
        if not target.exists():  # HDF5 would read zeros.
            raise damaged(self.place(path), f"it refers to {file!r}, which is missing")

    def attributes(self, handle: Handle) -> Mapping[str, Json]:
        """The attributes that describe entries."""
        attrs = handle.attrs
        names = list(attrs)
        found = {n: parse_json(attrs[n], self.where) for n in _JSON_ATTRIBUTES if n in names}
        if tree.STACK in names:
            found[tree.STACK] = attrs[tree.STACK].tolist()
        return found

    def mismatch(self, path: KeyPath, leaf: Leaf, group: Group, complete: bool) -> None:
        """PyPI's tensordict stores a tuple as a plain dataset, and infers its batch sizes."""
        if complete or len(leaf.shape) > 1:
            super().mismatch(path, leaf, group, complete)
        deprecations.warn(
            UserWarning,
            f"{self.place(path)} has shape {list(leaf.shape)}, which does not fit the recorded "
            f"batch size {list(group.shape)}, so that is not used. It may have been a tuple.",
        )
        group.declared = False

    def name_of(self, key: str) -> str:
        """Escape what HDF5 would take for a path."""
        return catalog.stored_name(key, "/" in key or key == ".")

    def put_header(self, path: KeyPath, header: Json) -> None:
        """Add a group, or record its header."""
        self._own()
        if path not in self.handles:
            self.handles[path] = self.handles[path[:-1]].create_group(self.stored_name(path))
        self.handles[path].attrs[tree.HEADER] = json.dumps(header)

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Make the dataset without a name first, so that bad options leave the old one."""
        self._own()
        group, name = self.handles[path[:-1]], self.stored_name(path)
        options = dict(self.options) if shape and 0 not in shape else {}
        if dtype.kind == "O":
            dtype, options = h5py.string_dtype(), {}  # Filters would apply to pointers only.
        if blank:
            # Without a fill value the rows that are never written hold what was in the file before.
            # HDF5 fills a whole chunk, or a whole dataset without chunks, at its first write.
            options["fillvalue"] = np.zeros((), dtype)
            if (size := numel(shape) * dtype.itemsize) > BLOCK_BYTES:
                options.setdefault("chunks", [_BLANK_CHUNK_BYTES * shape[0] // size])
        if isinstance(chunks := options.get("chunks"), (tuple, list)):
            options["chunks"] = tree.fitted_chunks(chunks, shape)
        dataset = group.create_dataset(None, shape, dtype, **options)
        for key, value in attrs.items():
            dataset.attrs[key] = json.dumps(value) if key in _JSON_ATTRIBUTES else value
        if path in self.handles:
            del group[name]
        group[name] = dataset
        return dataset

    def get(self, path: KeyPath, region: Region) -> Array:
        """Read part of a dataset."""
        dataset = self.handles[path]
        data = dataset[region]
        if type(data) is np.ndarray and (region or data.shape == dataset.shape):
            return data
        if isinstance(data, (np.generic, np.ndarray)):
            return np.asarray(data)
        return np.array(None if isinstance(data, h5py.Empty) else data, object)

    def set(self, path: KeyPath, region: Region, array: Array) -> None:
        """Write part of a dataset."""
        self._own()
        self.handles[path][region] = array
        if self.sink is not None:
            self.sink.check()

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write whole chunks at a time. A new dataset reads as zeros already."""
        dataset = self.handles[path]
        if contents.fetch is not None:
            for region, block in contents.blocks(dataset.chunks[0] if dataset.chunks else 1):
                self.set(path, region, tree.to_array(block))

    def native(self, values: Values) -> Array | None:
        """One string, or numbers or bytes of one type that NumPy gives back as they are."""
        items = values.ravel().tolist()
        kinds = set(map(type, items))
        if kinds == {str}:
            return values if tree.is_text(values) else None
        if len(kinds) != 1 or not kinds < {bool, int, float, complex, bytes}:
            return None
        array = np.array(items)
        exact = float in kinds or complex in kinds or repr(array.tolist()) == repr(items)
        return array.reshape(values.shape) if exact and array.dtype.kind in "bifcS" else None

    def blob(self, data: bytes) -> Array:
        """A scalar, which fits any batch size: JSON as text, and a pickle as bytes."""
        return np.array(data) if is_pickle(data) else np.array(data.decode(), object)


def _opened(filename: Value, mode: str, insist: bool) -> Handle:
    """Open a file. With `insist`, the lock of another process does not stand in the way."""
    try:
        return h5py.File(filename, mode)
    except OSError as error:
        is_open_unlocked = "locking flag" in str(error)  # In this process, by an earlier call.
        if not (is_open_unlocked or (insist and isinstance(error, BlockingIOError))):
            raise
    return h5py.File(filename, mode, locking=False)


@pickled_as("hdf5_driver")
def _reopened(
    filename: str,
    name: str,
    writable: bool,
    process: int,
    codec: Codec,
    options: Mapping[str, Value],
) -> Hdf5Driver:
    """In another process, such as a DataLoader worker, the writer may still have the file open."""
    file = _opened(filename, "r+" if writable and process == os.getpid() else "r", insist=True)
    driver = Hdf5Driver(file[name], None, options)
    driver.codec, driver.writable, driver.process = codec, writable, process
    return driver
