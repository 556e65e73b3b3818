"""The containers whose entries lie in HDF5, Zarr or Redis. They load on first use."""
