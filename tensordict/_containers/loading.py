"""Containers in a DataLoader."""

from __future__ import annotations

from collections.abc import Sequence

from torch.utils.data._utils.collate import default_collate_fn_map

from tensordict._algo import combine
from tensordict._core.node import Node


def _collate(batch: Sequence[Node] | Node, *, collate_fn_map: object = None) -> Node:
    return batch if isinstance(batch, Node) else combine.stack(batch, 0)


default_collate_fn_map[Node] = _collate
