"""Functions that take several containers, or that pad and group them."""

from tensordict._api.combine import dense_stack_tds, pad, pad_sequence, unpad_sequence
from tensordict._containers.conversions import make_tensordict
from tensordict._containers.loading import collate
from tensordict._math.merge import merge_tensordicts
from tensordict._tree.grouping import group_by

__all__ = [
    "collate",
    "dense_stack_tds",
    "group_by",
    "make_tensordict",
    "merge_tensordicts",
    "pad",
    "pad_sequence",
    "unpad_sequence",
]
