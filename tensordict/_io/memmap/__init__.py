"""The memmap directory, and the archive that holds one."""
