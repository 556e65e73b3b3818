"""What the methods of `BackendOps` and their module-level forms do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import torch

from tensordict._api.backends import FileLike, FileMode, OpenOptions
from tensordict._api.collection import TensorCollection
from tensordict._backends.errors import MissingFilenameError
from tensordict._containers.stores import persistent
from tensordict._containers.stores.classes import as_stored
from tensordict._containers.stores.external import ExternalTensorDict, handle
from tensordict._containers.stores.persistent import PersistentTensorDict
from tensordict._containers.stores.store import TensorDictStore
from tensordict._core.layout import as_device
from tensordict._core.node import Node, Reason, unwrapped
from tensordict._core.types import ShapeLike, Value


def from_h5(
    h5_file: FileLike,
    *,
    mode: FileMode = "r",
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: ShapeLike | None = None,
    non_tensor_as_stack: bool = False,
    allow_pickle: bool | None = None,
) -> PersistentTensorDict:
    """Open an HDF5 file. See `TensorDict.from_h5`."""
    opening = OpenOptions(
        mode, auto_batch_size, batch_dims, batch_size, non_tensor_as_stack, allow_pickle
    )
    return cast("PersistentTensorDict", open_file(None, "h5", h5_file, opening))


def from_zarr(
    zarr_file: FileLike,
    *,
    mode: FileMode = "r",
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: ShapeLike | None = None,
    non_tensor_as_stack: bool = False,
    allow_pickle: bool | None = None,
) -> PersistentTensorDict:
    """Open a Zarr store. See `TensorDict.from_zarr`."""
    opening = OpenOptions(
        mode, auto_batch_size, batch_dims, batch_size, non_tensor_as_stack, allow_pickle
    )
    return cast("PersistentTensorDict", open_file(None, "zarr", zarr_file, opening))


def storage_of(container: TensorCollection) -> ExternalTensorDict:
    """The file or the store behind a typed container, to `close()` it for example."""
    source = unwrapped(container)
    while (under := vars(source).get("_under_")) is not None:  # What a __post_init__ assigned to.
        source = unwrapped(under)
    if not hasattr(source, "_session_"):
        raise TypeError(f"This {type(container).__name__} is not over a file or a server.")
    return cast("ExternalTensorDict", source)


def open_file(
    cls: type[Node] | None, backend: str, filename: FileLike, opening: OpenOptions
) -> Node:
    """Open a file as `cls`, or for None as the class that it records."""
    session = persistent.load(backend, filename, opening)
    session.is_raw = opening.raw
    if cls is not None and issubclass(cls, PersistentTensorDict):
        return handle(cls, session, (), None)
    file = handle(PersistentTensorDict, session, (), None)
    return file if opening.raw else as_stored(file, cls)


def save_file(
    node: Node,
    backend: str,
    filename: FileLike,
    allow_pickle: bool | None,
    options: Mapping[str, Value],
) -> Node:
    """Save a container, and give one of its class over the file."""
    options = dict(options)
    device = as_device(options.pop("device", node._device_))
    source = persistent.sized(
        cast("TensorCollection", node), False, options.pop("batch_size", None), None
    )
    if (mode := options.pop("mode", "w")) != "w":
        raise ValueError(f"A save replaces the file, so mode must be 'w', but got {mode!r}.")
    session = persistent.save(source, filename, backend, allow_pickle, options)
    return _like(node, handle(PersistentTensorDict, session, (), device))


def upload(node: Node, options: Mapping[str, Value]) -> Node:
    """Copy a container to a server, and give one of its class over the copy."""
    return _like(node, TensorDictStore.from_tensordict(cast("TensorCollection", node), **options))


def _like(model: Node, stored: Node) -> Node:
    return model._wrap_(stored, Reason.SHELL) if hasattr(model, "_schema_") else stored


def save_zeros(
    zeros: Node, storage: str, device: torch.device | None, options: dict[str, Value]
) -> Node:
    """What `from_schema` does for a file or a server."""
    if storage in ("redis", "dragonfly"):
        options = {"backend": storage, **options, "device": device}
        return TensorDictStore.from_tensordict(cast("TensorCollection", zeros), **options)
    if "filename" not in options:
        raise MissingFilenameError(f"from_schema(storage={storage!r}) needs filename=...")
    filename, allow_pickle = options.pop("filename"), options.pop("allow_pickle", None)
    session = persistent.save(zeros, filename, storage, allow_pickle, options)
    return handle(PersistentTensorDict, session, (), device)
