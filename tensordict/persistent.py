"""Containers over HDF5 files and Zarr stores."""

from tensordict._containers.stores.persistent import PersistentTensorDict

__all__ = ["PersistentTensorDict"]
