"""Public names."""

from tensordict._containers import vmap
from tensordict._containers.loading import collate
from tensordict._ops.padding import pad, pad_sequence, unpad_sequence

vmap.install()

__all__ = ["collate", "pad", "pad_sequence", "unpad_sequence"]
