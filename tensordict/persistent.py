"""Containers over HDF5 files and Zarr stores."""

from tensordict._containers.stores.persistent import PersistentTensorDict
from tensordict._pickle import frozen

__all__ = ["PersistentTensorDict"]

_H5Backend = _ZarrBackend = frozen("pypi_leftover")  # Pickles of PyPI's tensordict name these.
