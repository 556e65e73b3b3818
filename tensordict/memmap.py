"""The public import path of `MemoryMappedTensor`."""

from tensordict._formats.mapped import MemoryMappedTensor

__all__ = ["MemoryMappedTensor"]
