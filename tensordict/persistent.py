"""Containers over HDF5 files and Zarr stores."""

from tensordict._backends.persistent import PersistentTensorDict

__all__ = ["PersistentTensorDict"]
