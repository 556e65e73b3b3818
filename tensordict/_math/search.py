"""Asking whether any tensor of a tree passes a test, which stops at the first that does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tensordict._core.entries.stacked import is_stack, members_of
from tensordict._core.node import Node
from tensordict._tree import walk


def any_tensor(
    node: Node, test: Callable[[Tensor], object] | None = None, reads: bool = False
) -> bool:
    """Say whether a tree has a tensor that passes `test`, or with none any tensor at all.

    The tensors of a file or a server are tested only with `reads`.
    """
    entry: Any  # Any: its kind is told by exact type.
    store = node if node._source_ is None else node._source_
    if is_stack(store):
        return any(any_tensor(member, test, reads) for member in members_of(store))
    for key, entry in store._describe_all_().items():
        if type(entry) is Tensor or isinstance(entry, Tensor):
            found = test is None or test(entry)
        elif isinstance(entry, Node):
            found = not entry._is_leaf_ and any_tensor(entry, test, reads)
        elif test is None or not walk.is_tensor(entry):
            found = walk.is_tensor(entry)
        else:
            found = reads and test(store._read_(key))  # type: ignore[arg-type]  # It was described as a tensor.
        if found:
            return True
    return False
