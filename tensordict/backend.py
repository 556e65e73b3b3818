"""What it takes to write a new backend: subclass `Driver`, and hand it to `ExternalTensorDict`."""

from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.driver import Block, Contents, Driver, Region
from tensordict._backends.errors import (
    ClosedError,
    ConflictError,
    MissingFilenameError,
    NoStoreError,
    ReadOnlyStoreError,
    StoreKindError,
)
from tensordict._containers.stores.entry_points import storage_of
from tensordict._containers.stores.external import ExternalTensorDict
from tensordict._containers.view import RowView
from tensordict._core.types import KeyPath
from tensordict._io.values import DamagedDataError, StaleHandleError

__all__ = [
    "Block",
    "ClosedError",
    "ConflictError",
    "Contents",
    "DamagedDataError",
    "Driver",
    "ExternalTensorDict",
    "Group",
    "KeyPath",
    "Leaf",
    "MissingFilenameError",
    "NoStoreError",
    "ReadOnlyStoreError",
    "Region",
    "RowView",
    "StaleHandleError",
    "StoreKindError",
    "storage_of",
]
