"""torch's pytrees, which have no public module."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch.compiler import is_dynamo_compiling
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
    "mapped_function",
    "register_pytree_node",
    "spread_over_leaves",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
    "watch_tree_map",
]

_running = threading.local()


def add_serialized_names(cls: type, names: Iterable[str]) -> None:
    """Have dumped specs that hold any of these names load as a registered class."""
    SERIALIZED_TYPE_TO_PYTHON_TYPE.update(dict.fromkeys(names, cls))


def mapped_function() -> Callable[[Any], Any] | None:  # Any: a leaf.
    """While `tree_map` builds its result: its function, given one leaf for all of its trees."""
    return getattr(_running, "function", None)


@functools.cache
def watch_tree_map() -> None:
    """From now on, let `mapped_function` answer. A node is otherwise told only its new leaves."""
    unflatten = TreeSpec.unflatten

    def unflatten_watched(spec: TreeSpec, leaves: Any) -> Any:  # Any: leaves, and their tree.
        # `tree_map` passes `map(function, *leaves_of_each_tree)`, which can be asked for both.
        if is_dynamo_compiling() or type(leaves) is not map:
            return unflatten(spec, leaves)
        recipe: Any = leaves.__reduce__()
        function, *trees = recipe[1]
        if str(getattr(function, "__module__", "")).startswith("torch._"):
            return unflatten(spec, leaves)  # torch's own machinery moves no rows.
        results, outer = list(leaves), mapped_function()

        def on_one_leaf(leaf: Any) -> Any:
            _running.function = None  # It may build trees of its own.
            try:
                return function(*[leaf] * len(trees))
            finally:
                _running.function = on_one_leaf

        _running.function = on_one_leaf
        try:
            return unflatten(spec, results)
        finally:
            _running.function = outer

    TreeSpec.unflatten = unflatten_watched  # type: ignore[assignment, method-assign]  # A patch.
