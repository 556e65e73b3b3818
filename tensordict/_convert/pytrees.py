"""Nested lists, tuples and dicts as containers that remember what they were."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tensordict._core import errors, numbers
from tensordict._core.entries import non_tensor
from tensordict._core.node import Entry, Node, kind_of
from tensordict._core.types import Value
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.write import coerce

_TYPE_KEY = "_pytree_type"
_PAIR_PREFIX = "<NON_NESTED>"  # Starts the key of a {"key": ..., "value": ...} child.


def from_pytree(tree: Value, wanted: LayoutRequest) -> Value:
    """A container for a list, tuple or dict. A leaf gives a leaf."""
    if isinstance(tree, Node):
        return wanted.impose(tree)
    packed = _packed(tree, wanted, "pytree", 0)
    if isinstance(packed, dict):
        return wanted.build(packed)
    return packed if isinstance(packed, Tensor) else tree


def to_pytree(entry: Entry) -> Value:
    """Undo `from_pytree`. A container that it did not make is a leaf."""
    if isinstance(entry, Node) and entry._is_leaf_:
        return kind_of(entry).plain(entry)
    if isinstance(entry, Tensor) or _TYPE_KEY not in entry._keys_():
        return entry
    entries = dict(entry._read_all_())
    kind = _constant(entries.pop(_TYPE_KEY))
    items: dict[Any, Value] = {}
    for key, below in entries.items():
        if key.startswith(_PAIR_PREFIX) and isinstance(below, Node):
            items[_constant(below._read_("key"))] = to_pytree(below._read_("value"))
        else:
            items[key] = to_pytree(below)
    if issubclass(kind, dict):
        rebuilt = kind()  # The first argument of a defaultdict is not its content.
        rebuilt.update(items)
        return rebuilt
    if hasattr(kind, "_fields"):
        return kind(**items)
    return kind([items[key] for key in sorted(items, key=int)])


def _packed(tree: Value, wanted: LayoutRequest, key: str, depth: int) -> Entry | dict[str, Value]:
    if isinstance(tree, Node):
        return coerce.shallow_copy(tree) if wanted.infers else tree
    if isinstance(tree, Tensor):
        return tree
    if not isinstance(tree, (dict, list, tuple)):
        numeric = isinstance(tree, np.ndarray) or not wanted.shape
        tensor = numbers.as_numbers(tree) if numeric else None
        return non_tensor.single(tree, ()) if tensor is None else tensor
    if depth > errors.MAX_DEPTH:
        raise errors.too_deep(key)
    items: dict[str, Value] = {}
    for position, (name, branch) in enumerate(_named(tree).items()):
        packed = _packed(branch, wanted, str(name), depth + 1)
        if type(name) is str and name != _TYPE_KEY and not name.startswith(_PAIR_PREFIX):
            items[name] = packed
        else:
            pair = {"value": packed, "key": non_tensor.single(name, ())}
            items[f"{_PAIR_PREFIX}{position}"] = pair
    items[_TYPE_KEY] = non_tensor.single(type(tree), ())
    return items


def _named(tree: Value) -> Mapping[Any, Value]:
    if isinstance(tree, dict):
        return tree
    names = getattr(tree, "_fields", None) or map(str, range(len(tree)))
    return dict(zip(names, tree, strict=True))


def _constant(entry: Entry) -> Value:
    """The value of a non-tensor entry that stacking may have repeated for each row."""
    kind = kind_of(entry)
    return kind.plain(entry) if kind.is_constant(entry) else kind.elements(entry)[0]
