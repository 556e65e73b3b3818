"""Conversions between containers and plain Python objects."""

from __future__ import annotations

from tensordict._core import build
from tensordict._core.node import Entry, Node
from tensordict._core.nontensor import NonTensorNode, clone_tensor
from tensordict._core.types import Value


def to_dict(node: Node, retain_none: bool) -> dict[str, Value]:
    """Nested dicts around the same tensors."""
    result: dict[str, Value] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, NonTensorNode):
            result[key] = entry._plain_()
        else:
            result[key] = to_dict(entry, retain_none) if isinstance(entry, Node) else entry
    if retain_none and node._is_tensorclass_:
        result.update(dict.fromkeys(node._unset_fields_()))
    return result


def to_tensordict(node: Node) -> Node:
    """A copy made of plain, dense containers."""
    entries: dict[str, Entry] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, NonTensorNode):
            entries[key] = entry._map_(clone_tensor)
        else:
            entries[key] = to_tensordict(entry) if isinstance(entry, Node) else entry.clone()
    return build.dense(entries, node._shape_, node._device_, node._names_)
