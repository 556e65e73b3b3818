"""Public names."""

from tensordict._backends.entry_points import from_h5, from_zarr
from tensordict._backends.lazy_store import LazyStackedTensorDictStore
from tensordict._backends.persistent import PersistentTensorDict
from tensordict._backends.store import TensorDictStore

__all__ = [
    "LazyStackedTensorDictStore",
    "PersistentTensorDict",
    "TensorDictStore",
    "from_h5",
    "from_zarr",
]
