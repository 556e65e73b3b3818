"""Former home of these names."""

from tensordict._io.storages import bytes_of
from tensordict._io.stored import Block

__all__ = ["Block", "bytes_of"]
checksum_of = Block.checksum
leaf_of = None
