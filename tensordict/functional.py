"""Functions that take several containers, or that pad and group them."""

from tensordict._algo.grouping import group_by
from tensordict._algo.merge import merge_tensordicts
from tensordict._containers.conversions import make_tensordict
from tensordict._containers.loading import collate
from tensordict._ops.combine import dense_stack_tds
from tensordict._ops.padding import pad, pad_sequence, unpad_sequence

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
