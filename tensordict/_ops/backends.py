"""Moving data to and from HDF5, Zarr and Redis."""

from __future__ import annotations

from tensordict._core.node import Node


class BackendOps(Node):
    """Moving data to and from HDF5, Zarr and Redis."""
