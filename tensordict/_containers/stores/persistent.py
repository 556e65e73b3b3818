"""`PersistentTensorDict`: a container over an HDF5 file or a Zarr store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

from typing_extensions import deprecated

from tensordict._api.backends import FileLike, FileMode, OpenOptions
from tensordict._api.collection import TensorCollection
from tensordict._backends import catalog
from tensordict._backends.files import tree
from tensordict._backends.session import Session
from tensordict._containers.dense import TensorDict
from tensordict._containers.stores.external import ExternalTensorDict, give_batch_size, handle
from tensordict._core import build, errors
from tensordict._core.extras import require
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, ShapeLike, Value
from tensordict._io.values import damaged
from tensordict._tree import resize
from tensordict._tree.write import coerce

if TYPE_CHECKING:
    from tensordict._backends.files.hdf5_driver import Hdf5Driver
    from tensordict._backends.files.zarr_driver import ZarrDriver

Backend: TypeAlias = Literal["h5", "zarr"]

_MODES = ("r", "r+", "w", "w-", "x", "a")


class PersistentTensorDict(ExternalTensorDict):
    """A container whose entries lie in an HDF5 file or a Zarr store, and are read on demand.

    Each read gives a new tensor, so changing that tensor leaves the file as it is. Assignments
    and in-place methods write to the file. Indexing gives a view that reads and writes its rows.

    Args:
        batch_size: By default the one that the file records, or else none.
        filename: A path. HDF5 also takes a file object, and Zarr a URL or a store.
        group: An open h5py or zarr group, in place of `filename`.
        mode: "r" reads, "r+" also writes, "w" starts empty, "w-" and "x" do so only if there is
            no such file, and "a" is "r+" on a file that is created if need be.
        backend: "h5" or "zarr". A `group` decides this itself.
        device: Where tensors are moved when they are read.
        validate_batch_size: Check `batch_size` against the shape of each array.
        non_tensor_as_stack: Insist that each column of strings has one for every row. Otherwise a
            column of another length reads as one list.
        allow_pickle: Load values that only a pickle can hold. Loading one can run any code.
        **kwargs: Options for each new array: those of h5py's `create_dataset` or of zarr's
            `create_array`, and `checksums=True`.
    """

    LOCKING: ClassVar[None] = None
    """PyPI's tensordict passes this to h5py. Here readers and writers take turns by themselves."""

    def __init__(
        self,
        *,
        batch_size: ShapeLike | None = None,
        filename: FileLike | None = None,
        group: Value = None,
        mode: FileMode = "r",
        backend: Backend = "h5",
        device: DeviceLike | None = None,
        validate_batch_size: bool = True,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
        **kwargs: Value,
    ) -> None:
        if (filename is None) == (group is None):
            raise RuntimeError("Pass either filename or group to PersistentTensorDict, not both.")
        shape = None if batch_size is None else as_shape(batch_size)
        if group is None:
            session = _opened(backend, filename, mode, allow_pickle, kwargs)
        else:
            backend = "zarr" if type(group).__module__.startswith("zarr.") else "h5"
            session = Session(_driver(backend)(group, allow_pickle, _options(backend, kwargs)))
        if shape is None:
            _settle(session)
        else:
            give_batch_size(session, shape, validate_batch_size)
        if non_tensor_as_stack:
            _check_columns(session)
        self._attach_(session, (), as_device(device))

    @property
    def file(self) -> Any:  # Any: a group of h5py, which has no annotations, or of zarr.
        """The h5py or zarr group that holds the entries."""
        if not self._session_.closed:
            self._session_.refresh()
        return self._driver_.handle(self._path_)

    @property
    def _driver_(self) -> tree.TreeDriver:
        driver = self._session_.driver
        assert isinstance(driver, tree.TreeDriver)
        return driver

    @property
    @deprecated("PersistentTensorDict.kwargs is deprecated. Keep the options that you passed.")
    def kwargs(self) -> dict[str, Value]:
        """The options of each new array."""
        return self._driver_.options

    def clone(self, recurse: bool = True, *, newfile: FileLike | None = None) -> Self:
        """Return a copy in memory, or with `newfile` one in that file, of the same format."""
        if newfile is None:
            return super().clone(recurse)
        driver = self._driver_
        session = save(self, newfile, driver.backend, driver.codec.allow_pickle, driver.options)
        return handle(type(self), session, (), self._device_)

    @property
    def filename(self) -> str:
        """The name of the file or the store."""
        return self._session_.driver.where

    @property
    def mode(self) -> Literal["r", "r+"]:
        """Whether the file is open for writing too."""
        return "r+" if self._session_.driver.writable else "r"

    @classmethod
    def from_dict(  # type: ignore[override]  # It needs to be told where to write.
        cls,
        input_dict: Mapping[Any, Value] | TensorCollection,  # Any: a key is a str or a tuple.
        filename: FileLike,
        *,
        auto_batch_size: bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        backend: Backend = "h5",
        batch_dims: int | None = None,
        allow_pickle: bool | None = None,
        **kwargs: Value,
    ) -> Self:
        """Save a dict or a container as `to_h5` or `to_zarr` does, and open the result.

        Args:
            input_dict: The entries.
            filename: Where to save them.
            auto_batch_size: Infer the batch size. By default only that of a dict is inferred.
            batch_size: The batch size of the result.
            device: Where tensors are moved when they are read.
            backend: "h5" or "zarr".
            batch_dims: The most batch dimensions to infer.
            allow_pickle: See the class.
            **kwargs: See the class.
        """
        if auto_batch_size is None:
            auto_batch_size = batch_size is None and not isinstance(input_dict, Node)
        source = sized(input_dict, auto_batch_size, batch_size, batch_dims)
        return handle(
            cls, save(source, filename, backend, allow_pickle, kwargs), (), as_device(device)
        )


def sized(
    entries: Mapping[Any, Value] | TensorCollection,
    auto_batch_size: bool,
    batch_size: ShapeLike | None,
    batch_dims: int | None,
) -> Node:
    """A dict or a container, with the batch size that the arguments of `from_dict` ask for."""
    infers = auto_batch_size or batch_dims is not None
    if infers and batch_size is not None:
        raise ValueError("Pass batch_size, or auto_batch_size and batch_dims, but not both.")
    if not isinstance(entries, Node):
        source: Node = TensorDict(entries, batch_size)
    elif infers or (batch_size is not None and as_shape(batch_size) != entries._shape_):
        source = coerce.shallow_copy(entries)
    else:
        return entries
    if infers:
        resize.infer_batch_size(source, batch_dims)
    elif batch_size is not None:
        resize.set_batch_size(source, as_shape(batch_size))
    return source


def save(
    source: Node,
    filename: FileLike,
    backend: str,
    allow_pickle: bool | None,
    options: Mapping[str, Value],
) -> Session:
    """Replace a file with a copy of a container, and open it for writing."""
    cls, options = _driver(backend), dict(options)
    progress = options.pop("progress", False)
    options = _options(backend, options)
    path = cls.local_path(filename)
    if path is None:  # Only a path can be replaced in one step.
        session = Session(
            cls.open(filename, "a" if backend == "zarr" else "w", allow_pickle, options)
        )
        session.replace(source, progress)
        return session
    with cls.replacing(path, options) as driver:
        Session(driver, catalog.Group()).replace(source, progress)
    reopened = cls.saved(path, allow_pickle, options)
    reopened.codec.own = driver.codec.own
    return Session(reopened)


def load(backend: str, filename: FileLike, opening: OpenOptions) -> Session:
    """Open a file with the batch size that is given, recorded or inferred."""
    infers = opening.auto_batch_size or opening.batch_dims is not None
    if infers and opening.batch_size is not None:
        raise TypeError("Pass batch_size, or auto_batch_size and batch_dims, but not both.")
    session = _opened(backend, filename, opening.mode, opening.allow_pickle, {})
    if opening.batch_size is None:
        catalog.infer(session.root, opening.batch_dims, infers, opening.non_tensor_as_stack)
        _settle(session)
    else:
        give_batch_size(session, as_shape(opening.batch_size))
    if opening.non_tensor_as_stack:
        _check_columns(session)
    return session


def _opened(
    backend: str,
    filename: Value,
    mode: str,
    allow_pickle: bool | None,
    options: Mapping[str, Value],
) -> Session:
    cls = _driver(backend)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {list(_MODES)}, but got {mode!r}.")
    path = cls.local_path(filename)
    exists = (
        path is not None
        and os.path.exists(path)
        and (os.path.isfile(path) or bool(os.listdir(path)))
    )
    if exists and mode in ("w-", "x"):
        raise FileExistsError(f"Cannot create {path} with mode={mode!r}: it exists.")
    if path is not None and (mode == "w" or not (exists or mode in ("r", "r+"))):
        return save(build.dense({}, (), None, None), path, backend, allow_pickle, options)
    return Session(cls.open(filename, mode, allow_pickle, _options(backend, options)))


def _driver(backend: str) -> type[Hdf5Driver] | type[ZarrDriver]:
    """The driver, whose module loads its library."""
    if backend == "h5":
        from tensordict._backends.files.hdf5_driver import Hdf5Driver

        return Hdf5Driver
    if backend == "zarr":
        require("zarr", "zarr")
        from tensordict._backends.files.zarr_driver import ZarrDriver

        return ZarrDriver
    raise NotImplementedError(f"backend must be 'h5' or 'zarr', but got {backend!r}.")


def _options(backend: str, given: Mapping[str, Value]) -> dict[str, Value]:
    options = dict(given)
    return _driver(backend).with_checksums(options) if options.pop("checksums", False) else options


def _settle(session: Session) -> None:
    """Hand the batch size of each group down, and check that its children can take it."""
    catalog.impose(session.root, session.root.shape)
    if (found := catalog.misfit(session.root, False)) is not None:
        path, leaf, batch = found
        problem = (
            f"it has shape {list(leaf.shape)}, but a group above it has batch size {list(batch)}"
        )
        raise damaged(session.driver.place(path), problem)


def _check_columns(session: Session) -> None:
    if (found := catalog.misfit(session.root, True)) is not None:
        raise errors.DimensionError(
            f"{session.driver.place(found[0])} has values of shape {list(found[1].shape)}, which "
            f"does not start with the batch size {list(found[2])}. Without "
            "non_tensor_as_stack=True it reads as one list."
        )
