"""Containers as pytrees."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree

from tensordict._containers.dense import TensorDict
from tensordict._core import build
from tensordict._core.node import Node, Reason


def register(cls: type[Node]) -> None:
    """Make a container class a pytree node."""

    def unflatten(values: Any, context: Any) -> Node:
        keys, shape, device, names = context
        dense = build.dense(dict(zip(keys, values, strict=True)), shape, device, names)
        return object.__new__(cls)._wrap_(dense, Reason.REBUILD)

    _pytree.register_pytree_node(cls, _flatten, unflatten)


def _flatten(node: Node) -> tuple[list[Any], Any]:
    entries = node._read_all_()
    return list(entries.values()), (tuple(entries), node._shape_, node._device_, node._names_)


register(TensorDict)
