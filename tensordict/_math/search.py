"""Asking whether any tensor of a tree passes a test, which stops at the first that does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tensordict._core.entries.stacked import holders
from tensordict._core.node import Node
from tensordict._tree import walk


def any_tensor(
    node: Node, test: Callable[[Tensor], object] | None = None, reads: bool = False
) -> bool:
    """Say whether a tree has a tensor that passes `test`, or with none any tensor at all.

    The tensors of a file or a server are tested only with `reads`.
    """
    entry: Any  # Any: its kind is told by exact type.
    for holder in (node,) if node._is_dense_ else holders(node):
        for key, entry in holder._describe_all_().items():
            if type(entry) is Tensor or isinstance(entry, Tensor):
                found = test is None or test(entry)
            elif isinstance(entry, Node):
                found = not entry._is_leaf_ and any_tensor(entry, test, reads)
            elif test is None or not walk.is_tensor(entry):
                found = walk.is_tensor(entry)
            else:
                found = reads and test(holder._read_(key))  # type: ignore[arg-type]  # It was described as a tensor.
            if found:
                return True
    return False
