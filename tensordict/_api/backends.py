"""Moving data to and from HDF5, Zarr and Redis.

Each method imports the stores on first use, so that importing the package does not load them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self, TypeAlias, overload

import torch

from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, PathLike, ShapeLike, Value

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict
    from tensordict._containers.lazy import LazyStackedTensorDict
    from tensordict._containers.stores.external import ExternalTensorDict
    from tensordict._containers.stores.lazy_store import LazyStackedTensorDictStore
    from tensordict._containers.stores.persistent import PersistentTensorDict
    from tensordict._containers.stores.store import TensorDictStore


class FileObject(Protocol):
    """A binary file, which h5py can use in place of a path."""

    def seek(self, offset: int, whence: int = ..., /) -> int:
        """Move to a position."""
        ...


class ZarrStore(Protocol):
    """Any store of zarr, named here without importing that library."""

    @property
    def supports_listing(self) -> bool:
        """Whether it can list its keys."""
        ...


FileLike: TypeAlias = PathLike | FileObject | ZarrStore
FileMode: TypeAlias = str
"""One of "r", "r+", "w", "w-", "x" and "a"."""

# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, ...].
LeafSchema: TypeAlias = Mapping[Any, tuple[ShapeLike, torch.dtype]]


class OpenOptions(NamedTuple):
    """The options of `from_h5` and `from_zarr`. With `raw`, no container gets a typed class."""

    mode: FileMode = "r"
    auto_batch_size: bool = False
    batch_dims: int | None = None
    batch_size: ShapeLike | None = None
    non_tensor_as_stack: bool = False
    allow_pickle: bool | None = None
    raw: bool = False


# The containers without a class of their own to keep. A typed one stays in its class.
# They are subclasses of the mixin below, which mypy reports in an overload and still follows.
Plain: TypeAlias = "TensorDict | LazyStackedTensorDict | ExternalTensorDict"


class BackendOps(Node):
    """Moving data to and from HDF5, Zarr and Redis."""

    @overload
    def to_h5(  # type: ignore[misc]  # See `Plain`.
        self: Plain,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> PersistentTensorDict: ...
    @overload
    def to_h5(
        self,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> Self: ...
    def to_h5(
        self,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> Node:
        """Save as an HDF5 file, and return a container over that file, open for writing.

        An existing file is replaced in one step. Data larger than the memory is streamed.

        Args:
            filename: A path, or a binary file object.
            allow_pickle: Whether the result loads pickles. By default only those just saved.
            checksums: Store checksums, which each later read verifies.
            progress: Show a progress bar.
            **kwargs: Options of h5py's `create_dataset`, such as `compression="gzip"`, and the
                `batch_size` and `device` of the result.
        """
        from tensordict._containers.stores import entry_points

        kwargs.update(checksums=checksums, progress=progress)
        return entry_points.save_file(self, "h5", filename, allow_pickle, kwargs)

    @overload
    def to_zarr(  # type: ignore[misc]  # See `Plain`.
        self: Plain,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> PersistentTensorDict: ...
    @overload
    def to_zarr(
        self,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> Self: ...
    def to_zarr(
        self,
        filename: FileLike,
        *,
        allow_pickle: bool | None = None,
        checksums: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> Node:
        """Save as a Zarr store, and return a container over it. See `to_h5`.

        `filename` may also be a URL or a store of zarr, and `kwargs` are options of its
        `create_array`. `chunks=(16,)` applies to the leading dimensions of every array.
        """
        from tensordict._containers.stores import entry_points

        kwargs.update(checksums=checksums, progress=progress)
        return entry_points.save_file(self, "zarr", filename, allow_pickle, kwargs)

    @overload
    @classmethod
    def from_h5(  # type: ignore[misc]  # See `Plain`.
        cls: type[Plain],
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> PersistentTensorDict: ...
    @overload
    @classmethod
    def from_h5(
        cls,
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> Self: ...
    @classmethod
    def from_h5(
        cls,
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> Node:
        """Open an HDF5 file, whose entries are then read on demand.

        A typed class wraps the file in itself. `TensorDict` gives the typed class that was saved,
        if any, and `PersistentTensorDict` always the file as it is. Data of an earlier
        `__schema_version__` is read into memory and migrated.

        Args:
            filename: A path, or a binary file object.
            mode: "r" to read, "r+" to write too. `PersistentTensorDict` lists the others.
            auto_batch_size: Infer the batch size even if the file records one.
            batch_dims: Infer a batch size of at most this many dimensions.
            batch_size: Use this one. By default it is the recorded one, or else inferred.
            non_tensor_as_stack: Insist that each column of strings has one for every row.
            allow_pickle: Load values that only a pickle can hold. Loading one can run any code.
        """
        from tensordict._containers.stores import entry_points

        options = OpenOptions(
            mode, auto_batch_size, batch_dims, batch_size, non_tensor_as_stack, allow_pickle
        )
        return entry_points.open_file(cls, "h5", filename, options)

    @overload
    @classmethod
    def from_zarr(  # type: ignore[misc]  # See `Plain`.
        cls: type[Plain],
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> PersistentTensorDict: ...
    @overload
    @classmethod
    def from_zarr(
        cls,
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> Self: ...
    @classmethod
    def from_zarr(
        cls,
        filename: FileLike,
        *,
        mode: FileMode = "r",
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        batch_size: ShapeLike | None = None,
        non_tensor_as_stack: bool = False,
        allow_pickle: bool | None = None,
    ) -> Node:
        """Open a Zarr store of format 2 or 3, from a folder, a zip file, a URL or a zarr store.

        See `from_h5`.
        """
        from tensordict._containers.stores import entry_points

        options = OpenOptions(
            mode, auto_batch_size, batch_dims, batch_size, non_tensor_as_stack, allow_pickle
        )
        return entry_points.open_file(cls, "zarr", filename, options)

    @overload
    def to_store(  # type: ignore[misc]  # See `Plain`.
        self: LazyStackedTensorDict,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: None = None,
        progress: bool = False,
        **kwargs: Value,
    ) -> LazyStackedTensorDictStore: ...
    @overload
    def to_store(  # type: ignore[misc]  # See `Plain`.
        self: Plain,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: int | None = None,
        progress: bool = False,
        **kwargs: Value,
    ) -> TensorDictStore: ...
    @overload
    def to_store(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: int | None = None,
        progress: bool = False,
        **kwargs: Value,
    ) -> Self: ...
    def to_store(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: int | None = None,
        progress: bool = False,
        **kwargs: Value,
    ) -> Node:
        """Copy to a Redis server, and return a container over that copy.

        `shards` spreads the rows over that many nodes of a cluster, and `progress` shows a bar. The
        other arguments are those of `TensorDictStore`.
        """
        from tensordict._containers.stores import entry_points

        kwargs.update(backend=backend, host=host, port=port, db=db, prefix=prefix, device=device)
        kwargs.update(unix_socket_path=unix_socket_path, shards=shards, progress=progress)
        return entry_points.upload(self, kwargs)

    @overload
    @classmethod
    def from_schema(  # type: ignore[misc]  # See `Plain`.
        cls: type[Plain],
        schema: LeafSchema,
        *,
        batch_size: ShapeLike | None = None,
        storage: Literal["h5", "zarr"],
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> PersistentTensorDict: ...
    @overload
    @classmethod
    def from_schema(  # type: ignore[misc]  # See `Plain`.
        cls: type[Plain],
        schema: LeafSchema,
        *,
        batch_size: ShapeLike | None = None,
        storage: Literal["redis", "dragonfly"],
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> TensorDictStore: ...
    @overload
    @classmethod
    def from_schema(
        cls,
        schema: LeafSchema,
        *,
        batch_size: ShapeLike | None = None,
        storage: str | None = None,
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> Self: ...
    @classmethod
    def from_schema(
        cls,
        schema: LeafSchema,
        *,
        batch_size: ShapeLike | None = None,
        storage: str | None = None,
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> Node:
        """Allocate zeros where they are to lie, without building them in memory first.

        Args:
            schema: For each key, its shape after the batch dimensions and its dtype.
            batch_size: The batch size.
            storage: None for plain tensors, "shared", "memmap", "h5", "zarr", "redis" or
                "dragonfly".
            device: The device of the result.
            **kwargs: The arguments of `memmap_like`, `to_h5`, `to_zarr` or `to_store`, such as
                `filename` and `shards`.
        """
        from tensordict._containers.stores.schema import allocate

        return allocate(cls, schema, batch_size, storage, device, kwargs)
