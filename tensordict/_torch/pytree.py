"""torch's pytrees, which have no public module."""

from collections.abc import Iterable

from torch.utils._pytree import (
    SERIALIZED_TYPE_TO_PYTHON_TYPE,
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
    "add_serialized_names",
    "keystr",
    "register_pytree_node",
    "spread_over_leaves",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]


def add_serialized_names(cls: type, names: Iterable[str]) -> None:
    """Have dumped specs that hold any of these names load as a registered class."""
    SERIALIZED_TYPE_TO_PYTHON_TYPE.update(dict.fromkeys(names, cls))
