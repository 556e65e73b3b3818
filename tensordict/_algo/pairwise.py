"""Combining the entries of two containers, key by key."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tensordict._algo.apply import Application
from tensordict._algo.walk import is_leaf_nontensor
from tensordict._core.cells import same_value
from tensordict._core.node import Entry, N, Node
from tensordict._core.nontensor import NonTensorNode
from tensordict._core.types import Value


def compare(node: N, other: Value, fn: Callable[[Tensor, Value], Tensor], equal: bool) -> N:
    """Compare each leaf with its counterpart in `other`, or with `other` itself."""

    def leaf(entry: Entry, theirs: Value = other) -> Tensor:
        if not isinstance(entry, NonTensorNode):
            assert isinstance(entry, Tensor)
            return fn(entry, theirs)
        mine = entry._flat_()
        rows = theirs._flat_() if isinstance(theirs, NonTensorNode) else [theirs] * len(mine)
        same = [same_value(a, b) == equal for a, b in zip(mine, rows, strict=True)]
        return torch.tensor(same, dtype=torch.bool).view(entry._shape_)

    application = Application(leaf)
    application.is_leaf, application.filter_empty = is_leaf_nontensor, False
    return application.run(node, [other] if isinstance(other, Node) else [])  # type: ignore[return-value]  # It keeps the class.
