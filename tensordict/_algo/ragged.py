"""Reading entries whose shape differs between the members of a lazy stack."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from tensordict._algo import walk
from tensordict._core.node import Entry, Node
from tensordict._core.types import KeyPath, Value


def read(
    node: Node,
    path: KeyPath,
    as_list: bool,
    as_padded_tensor: bool,
    as_nested_tensor: bool,
    padding_side: Literal["left", "right"],
    padding_value: float,
    layout: torch.layout | None,
) -> Value:
    """Read an existing entry in one of the three forms. Only a lazy stack has rows to list."""
    if as_list + as_padded_tensor + as_nested_tensor > 1:
        raise ValueError("Pass only one of as_list, as_padded_tensor and as_nested_tensor.")
    holder = walk.holder_of(node, path)
    if holder._members_ is None or not walk.is_tensor(holder._describe_(path[-1])):
        return holder._read_(path[-1])
    rows = _rows(holder, path[-1])
    if as_list:
        return rows
    tensors = [row for row in rows if isinstance(row, Tensor)]
    if as_nested_tensor:
        return torch.nested.as_nested_tensor(tensors, layout=layout or torch.jagged)
    return torch.nn.utils.rnn.pad_sequence(tensors, True, padding_value, padding_side)


def _rows(node: Node, key: str) -> list[Entry]:
    return [member._read_(key) for member in node._members_ or ()]
