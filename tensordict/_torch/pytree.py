"""torch's pytrees, which have no public module."""

from torch.utils._pytree import (
    SUPPORTED_NODES,
    MappingKey,
    SequenceKey,
    TreeSpec,
    keystr,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from torch.utils._pytree import _broadcast_to_and_flatten as spread_over_leaves

__all__ = [
    "SUPPORTED_NODES",
    "MappingKey",
    "SequenceKey",
    "TreeSpec",
    "keystr",
    "register_pytree_node",
    "spread_over_leaves",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]
