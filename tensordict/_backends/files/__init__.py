"""The drivers of HDF5 and Zarr."""
