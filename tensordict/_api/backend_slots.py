"""The functions behind `BackendOps`, which `_backends` binds when it is imported."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch

from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, PathLike, ShapeLike, Value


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
Mode: TypeAlias = str
"""One of "r", "r+", "w", "w-", "x" and "a"."""

# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, ...].
Schema: TypeAlias = Mapping[Any, tuple[ShapeLike, torch.dtype]]


class Opening(NamedTuple):
    """The options of `from_h5` and `from_zarr`."""

    mode: Mode
    auto_batch_size: bool
    batch_dims: int | None
    batch_size: ShapeLike | None
    non_tensor_as_stack: bool
    allow_pickle: bool | None


open_file: Callable[[type[Node], str, FileLike, Opening], Node]
"""Takes the class that was asked for, the backend, the file and the options."""

save_file: Callable[[Node, str, FileLike, bool | None, Mapping[str, Value]], Node]
"""Takes a container, the backend, the file, `allow_pickle` and the options of its arrays."""

upload: Callable[[Node, Mapping[str, Value]], Node]
"""Takes a container and the arguments of `TensorDictStore.from_tensordict`."""

allocate: Callable[
    [type[Node], Schema, ShapeLike | None, str | None, DeviceLike | None, dict[str, Value]], Node
]
"""Takes the class that was asked for, and the arguments of `from_schema`."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Fill the slots on first use, so that importing the package does not load the backends."""
        if name not in ("open_file", "save_file", "upload", "allocate"):
            raise AttributeError(name)
        importlib.import_module("tensordict._containers.stores.entry_points")
        return globals()[name]
