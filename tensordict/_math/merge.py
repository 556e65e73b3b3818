"""Merging the keys of several containers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from tensordict._core.entries import stacked
from tensordict._core.keys import as_path
from tensordict._core.node import Entry, N, Node, Route, unwrapped
from tensordict._core.types import KeyPath, Value
from tensordict._math import pairwise
from tensordict._tree import structure, walk
from tensordict._tree.write import coerce

Combine: TypeAlias = Callable[..., Value]
# Any: a mapping's key type is invariant, and every spelling of a key is allowed.
Callbacks: TypeAlias = Combine | Mapping[Any, Combine] | None


def merge_tensordicts(*tensordicts: N, callback_exist: Callbacks = None) -> N:
    """Return a container like the first, with the keys of all. No tensor is copied.

    Args:
        *tensordicts: Two containers or more. Where several have a key, the earliest wins.
        callback_exist: Combines the tensors under a key that every container has, given as
            positional arguments. It may be a dict with one function for each such key.
    """
    if len(tensordicts) < 2:
        raise RuntimeError(f"Merging takes at least two containers, but got {len(tensordicts)}.")
    for node in tensordicts:
        if walk.as_child(node) is None:
            raise TypeError(f"Can only merge containers, but got a {type(node).__name__}.")
    if isinstance(callback_exist, Mapping):
        callback_exist = {as_path(key): fn for key, fn in callback_exist.items()}
    return _merged(tensordicts[0], list(tensordicts[1:]), callback_exist, ())


def _merged(first: N, others: list[Node], callbacks: Callbacks, path: KeyPath) -> N:
    if stacked.is_stack(first):
        layout = structure.like(first, {})  # Not `first`, which one of the others may be.
        fitted = [coerce.fit_child(layout, "other", other) for other in others]
        members = [
            _merged(member, [stacked.member_part(o, first, i) for o in fitted], callbacks, path)
            for i, member in enumerate(stacked.members_of(unwrapped(first)))
        ]
        return first._wrap_(stacked.restacked(first, members))
    columns: dict[str, list[Entry]] = {}
    nodes: list[Node] = [first, *others]
    for node in nodes:
        for key, entry in node._read_all_().items():
            columns.setdefault(key, []).append(entry)
    entries: dict[str, Entry] = {}
    for key, column in columns.items():
        value = _one(column, callbacks if len(column) > len(others) else None, (*path, key))
        known = value is column[0] and key in first._keys_()
        admitted = value if known else first._admit_(key, value, Route.SET)
        if admitted is not None:
            entries[key] = admitted
    return first._wrap_(structure.like(first, entries))


def _one(column: list[Entry], callbacks: Callbacks, path: KeyPath) -> Value:
    children = [child for entry in column if (child := walk.as_child(entry)) is not None]
    if len(children) == len(column):
        return _merged(children[0], children[1:], callbacks, path)
    if children:
        raise pairwise.unlike_kinds(path)
    combine = callbacks.get(path) if isinstance(callbacks, Mapping) else callbacks
    if combine is None or not all([isinstance(entry, Tensor) for entry in column]):
        return column[0]
    return combine(*column)
