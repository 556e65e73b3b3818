"""The public import path of `MemoryMappedTensor`."""

from tensordict._io.memmap.mapped import MemoryMappedTensor

__all__ = ["MemoryMappedTensor"]
