"""The HDF5 driver. Importing it loads h5py."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensordict._backends import catalog
from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.codec import Codec, Values, is_pickle
from tensordict._backends.driver import BLOCK_BYTES, Block, Contents, Region, Request
from tensordict._backends.errors import ConflictError, stale
from tensordict._backends.files import forms, tree
from tensordict._backends.files.forms import NumpyArray
from tensordict._backends.files.hdf5_file import Hdf5File, Sink, h5py
from tensordict._backends.files.tree import Handle, TreeDriver
from tensordict._core import deprecations
from tensordict._core.layout import numel
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io import atomic
from tensordict._io.values import Json, damaged, parse_json
from tensordict._pickle import pickled_as

_BLANK_CHUNK_BYTES = 2**16
_JSON_ATTRIBUTES = (tree.HEADER, tree.ENCODED, tree.EXTRA, tree.ADDED)


class Hdf5Driver(TreeDriver):
    """A group of an HDF5 file. Only the process that opened the file may write to it.

    Attributes:
        top: The name of the group in the file.
        process: The id of the process that may write.
        sink: Where a save writes to.
    """

    backend: str = "h5"
    checks_itself: bool = True

    def __init__(
        self,
        group: Handle,
        allow_pickle: bool | None,
        options: Mapping[str, Value],
        file: Hdf5File | None = None,
    ) -> None:
        self.file: Hdf5File = file or Hdf5File(group.file, is_borrowed=True)
        native = self.file.native
        super().__init__(group, native.filename, self.file.can_write, allow_pickle, options)
        self.top: str = group.name
        self.process: int = os.getpid()
        self.sink: Sink | None = None

    @classmethod
    def open(
        cls, filename: Value, mode: str, allow_pickle: bool | None, options: Mapping[str, Value]
    ) -> Self:
        """Open a path or a file object in a mode of h5py."""
        try:
            file = Hdf5File.open(filename, mode, insist=mode == "r")
        except OSError as error:
            is_in_use = "already open" in str(error)
            if error.errno is None and mode in ("r", "r+", "a") and not is_in_use:
                raise damaged(filename, f"it is not a whole HDF5 file ({error})") from error
            error.add_note(f"While opening {filename} with mode={mode!r}.")
            if is_in_use or isinstance(error, BlockingIOError):
                error.add_note(
                    "HDF5 lets a writer in only while no other process has the file open, and no "
                    "reader of this one. Close those, and open the writer first."
                )
            raise
        driver = cls(file.native, allow_pickle, options, file)
        driver.writable = mode != "r"  # h5py gives the mode of the first open in the process.
        return driver

    @classmethod
    @contextlib.contextmanager
    def replacing(cls, filename: str, options: Mapping[str, Value]) -> Iterator[Self]:
        """Give an empty store, which takes the place of the file if the block ends well."""
        with atomic.replacing_file(filename) as temporary, Sink(temporary) as sink:
            driver = cls.open(sink, "w", None, options)
            driver.where, driver.sink = filename, sink
            try:
                with contextlib.closing(driver):
                    driver.file.native.attrs[tree.SAVE_ID] = np.bytes_(uuid.uuid4().hex)
                    yield driver
            finally:
                sink.check()

    @classmethod
    def saved(cls, path: str, allow_pickle: bool | None, options: Mapping[str, Value]) -> Self:
        """Open what was just saved for writing, although a reader may have found it first."""
        file = Hdf5File.open(path, "r+", insist=True)
        return cls(file.native, allow_pickle, options, file)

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
        self.file.close()

    def __reduce__(self) -> tuple[Value, ...]:
        if not os.path.isfile(self.file.path):
            raise TypeError(
                f"Cannot pickle {self.where}: it is no file that could be opened again."
            )
        state = (self.writable, self.process, self.codec, self.options, self.save_id)
        return _reopened, (self.file.path, self.top, *state)

    @property
    def save_id(self) -> str:
        """What tells this save from a later one at its path. Empty for another program's file."""
        return "?" if self.file.was_replaced else str(self.file.native.attrs.get(tree.SAVE_ID, ""))

    # Other handles.

    def is_current(self) -> bool:
        """Only a reader can stay with a file that was saved over."""
        if self.writable or self.file.was_replaced:
            self.file.check_in_place()
        return self.file.is_current()

    def load(self) -> Group:
        """Describe the file as it is now."""
        with self.file.turn():
            file = self.file.current()
            if self.file.view is None:
                return self.describe(self.handles[()])
            if self.top not in file:
                raise stale(self.where, f"no longer has the group {self.top!r}")
            return self.describe(file if self.top == "/" else file[self.top])

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """Have other handles wait."""
        return self.file.turn(writes=self._may_write())

    def read_many(self, requests: Sequence[Request]) -> list[Block]:
        """Read while nobody writes, so that no row is torn."""
        with self.file.turn():
            if not self.is_current():
                raise ConflictError
            return super().read_many(requests)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Write while nobody reads."""
        if not self._may_write():  # It is refused at its first write, if it makes any.
            yield
            return
        with self.file.turn(writes=True):
            if not self.is_current():
                raise ConflictError
            with self.file.changing():
                yield
        self.file.check_in_place()  # If a save has ended meanwhile, this went to the old file.

    def put_catalog(self, root: Group) -> None:
        """Let go of the datasets of a large file, since each flush visits all that are open."""
        if len(self.handles) > tree.FEW:
            self.handles = {(): self.handles[()]}
        if self.aliases:  # The change also shows under the other names of a group.
            self.file.restructured(is_known=False)

    def _may_write(self) -> bool:
        return self.process == os.getpid() and self.file.is_the_writer

    def _check_writer(self) -> None:
        if not self._may_write():
            raise PermissionError(
                f"Only the process that opened {self.where} can write to it, since HDF5 has no "
                "way to share a file between writers. Use Zarr, Redis or memmap() for that."
            )

    def _to_restructure(self, path: KeyPath) -> Handle:
        """The object whose members or attributes are about to change."""
        self._check_writer()
        self.file.restructured(is_known=True)
        return self.handle(path)

    # Describing.

    def members(self, path: KeyPath) -> dict[str, Handle]:
        """The groups and datasets in a group. None may lead out of the folder."""
        group, found = self.handles[path], {}
        for name in group:
            member = self._follow(group, name, (*path, name))
            if isinstance(member, h5py.Dataset):
                sources = member.virtual_sources() if member.is_virtual else []
                raw_files = [external[0] for external in member.external or ()]
                for file in [*[source.file_name for source in sources], *raw_files]:
                    self._check_inside(member, file, (*path, name))
            if not isinstance(member, h5py.Datatype):
                found[name] = member
        return found

    def identity(self, group: Handle) -> Hashable:
        """h5py compares ids by their place in the file."""
        identity: Hashable = group.id
        return identity

    def _follow(self, group: Handle, name: str, path: KeyPath) -> Handle:
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            return group[name]
        if isinstance(link, h5py.ExternalLink):
            self._check_inside(group, link.filename, path)
        try:
            member = group[name]
        except (KeyError, RuntimeError) as error:  # The second is for links in a circle.
            file = f" in {link.filename!r}" if isinstance(link, h5py.ExternalLink) else ""
            problem = f"it cannot be read: it is a dangling link to {link.path!r}{file}"
            raise damaged(self.place(path), problem) from error
        if member.file != group.file:
            self._check_inside(group, os.path.abspath(member.file.filename), path)
        return member

    def _check_inside(self, holder: Handle, file: str, path: KeyPath) -> None:
        if self.file.view is not None and file != ".":  # A view would be read in that file's place.
            raise stale(self.where, "refers to other files, and another process has changed it")
        folder = Path(self.file.path).parent.resolve()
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

    # Reading and writing.

    def put_attribute(self, path: KeyPath, name: str, value: Json) -> None:
        """Store it as JSON text."""
        self._to_restructure(path).attrs[name] = json.dumps(value)

    def new_group(self, path: KeyPath, header: Json) -> Handle:
        """Add a group."""
        group = self._to_restructure(path[:-1]).create_group(self.stored_name(path))
        group.attrs[tree.HEADER] = json.dumps(header)
        return group

    def remove(self, path: KeyPath) -> None:
        """Unlink an entry."""
        del self._to_restructure(path[:-1])[self.names[path]]

    def new_array(
        self, path: KeyPath, shape: Shape, dtype: np.dtype[Any], attrs: Json, blank: bool
    ) -> Handle:
        """Make the dataset without a name first, so that bad options leave the old one."""
        group, name = self._to_restructure(path[:-1]), self.stored_name(path)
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
            options["chunks"] = forms.fitted_chunks(chunks, shape)
        dataset = group.create_dataset(None, shape, dtype, **options)
        for key, value in attrs.items():
            dataset.attrs[key] = json.dumps(value) if key in _JSON_ATTRIBUTES else value
        if path in self.names:
            del group[name]
        group[name] = dataset
        return dataset

    def get(self, path: KeyPath, region: Region) -> NumpyArray:
        """Read part of a dataset."""
        dataset = self.handle(path)
        data = dataset[region]
        if type(data) is np.ndarray and (region or data.shape == dataset.shape):
            return data
        if isinstance(data, (np.generic, np.ndarray)):
            return np.asarray(data)
        return np.array(None if isinstance(data, h5py.Empty) else data, object)

    def set(self, path: KeyPath, region: Region, array: NumpyArray) -> None:
        """Write part of a dataset."""
        self._check_writer()
        self.handle(path)[region] = array
        if self.sink is not None:
            self.sink.check()

    def fill(self, path: KeyPath, contents: Contents) -> None:
        """Write whole chunks at a time. A new dataset reads as zeros already."""
        dataset = self.handle(path)
        if contents.fetch is not None:
            for region, block in contents.blocks(dataset.chunks[0] if dataset.chunks else 1):
                self.set(path, region, forms.to_array(block))

    def native(self, values: Values) -> NumpyArray | None:
        """One string, or numbers or bytes of one type that NumPy gives back as they are."""
        items = values.ravel().tolist()
        kinds = set(map(type, items))
        if kinds == {str}:
            return values if forms.is_text(values) else None
        if len(kinds) != 1 or not kinds < {bool, int, float, complex, bytes}:
            return None
        array = np.array(items)
        exact = float in kinds or complex in kinds or repr(array.tolist()) == repr(items)
        return array.reshape(values.shape) if exact and array.dtype.kind in "bifcS" else None

    def blob(self, data: bytes) -> NumpyArray:
        """A scalar, which fits any batch size: JSON as text, and a pickle as bytes."""
        return np.array(data) if is_pickle(data) else np.array(data.decode(), object)


@pickled_as("hdf5_driver")
def _reopened(
    filename: str,
    name: str,
    writable: bool,
    process: int,
    codec: Codec,
    options: Mapping[str, Value],
    save_id: str | None = None,
) -> Hdf5Driver:
    """In another process, such as a DataLoader worker, the writer may still have the file open."""
    mode = "r+" if writable and process == os.getpid() else "r"
    file = Hdf5File.open(filename, mode, insist=True)
    driver = Hdf5Driver(file.native, None, options, file)
    driver.codec, driver.writable, driver.process = codec, writable, process
    file.was_replaced = save_id not in (None, driver.save_id)
    if name != "/" and not file.was_replaced:
        driver.top, driver.handles[()] = name, file.native[name]
    return driver
