"""Pickling and copying, by Python's own protocols."""

from __future__ import annotations

import copy
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, SupportsIndex, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tensordict._algo import coerce, restore, structure
from tensordict._core import build
from tensordict._core.node import Entry, Node
from tensordict._core.nontensor import NonTensorNode
from tensordict._core.types import Value

# Any: a function, and whatever it takes.
Recipe: TypeAlias = tuple[Any, ...]
Memo: TypeAlias = dict[int, Any]

# torch.save writes this protocol, and its safe mode reads no later one.
_TORCH_PROTOCOL = 2


class PickleOps(Node):
    """Pickling and copying, by Python's own protocols."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | Recipe:
        cls, version = type(self), int(protocol)
        customised = (
            cls.__reduce__ is not object.__reduce__ or cls.__getstate__ is not object.__getstate__
        )
        if isinstance(self, NonTensorNode) and not customised:
            return _values_recipe(self, version)
        source = self._source_
        if customised or (source is None and not _in_memory(self)):
            return super().__reduce_ex__(protocol)
        attributes = restore.own_attributes(vars(self))
        if source is not None:
            return restore.instance, (_named(cls, version), source, attributes)
        recipe = _recipe(self)
        if attributes or not cls.__module__.startswith("tensordict._containers."):
            return restore.instance, (_named(cls, version), _Call(recipe), attributes)
        return recipe

    def __copy__(self) -> Self:
        result = self._copy_() if isinstance(self, NonTensorNode) else coerce.shallow_copy(self)
        if type(result) is type(self):
            vars(result).update(restore.own_attributes(vars(self)))
        return result

    def __deepcopy__(self, memo: Memo) -> Self:
        if isinstance(self, NonTensorNode):
            return self._copy_(deep=True)
        result = memo[id(self)] = self._wrap_(_deep_copy(self, memo))
        if type(result) is type(self):
            vars(result).update(copy.deepcopy(restore.own_attributes(vars(self)), memo))
        return result


class _Call:
    """Is pickled as the result of a call."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __reduce__(self) -> Recipe:
        return self.recipe


class _View:
    """Part of a larger storage. torch would write all of it, once for each such tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: SupportsIndex) -> Value:
        return self.tensor.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]  # torch has no annotations here.


# Another process gets the view itself, so that writes to shared memory still reach both.
ForkingPickler.register(_View, lambda view: reduce_tensor(view.tensor))  # type: ignore[no-untyped-call]  # As above.


def _in_memory(node: Node) -> bool:
    return node._members_ is not None or type(node._entries_) is dict


def _recipe(node: Node) -> Recipe:
    recipe = None if node._backing_ is None else node._backing_.reduce(node)
    if recipe is not None:
        return recipe
    shape, device, names, lock = node._shape_, node._device_, node._names_, node._locked_
    if node._members_ is not None:
        dim = node._stack_dim_
        return restore.lazy, (node._members_, dim, names and names[dim], shape, device, lock)
    entries = {key: _portable(entry) for key, entry in node._read_all_().items()}
    return restore.dense, (entries, shape, device, names, lock)


def _values_recipe(entry: NonTensorNode, protocol: int) -> Recipe:
    """Only the values that it shows are pickled, and not all that it shares with other views."""
    items = [entry._first_()] if entry._cells_.uniform or entry._is_single_() else entry._flat_()
    layout = entry._shape_, entry._varying_, entry._device_, entry._names_
    return restore.values, (_named(type(entry), protocol), items, *layout)


def _portable(entry: object) -> object:
    if not isinstance(entry, Tensor):
        return entry
    if entry.layout is torch.jagged:
        jagged: Value = entry  # torch does not annotate these members.
        data = jagged.values().detach().requires_grad_(entry.requires_grad)
        return _Call(
            (restore.jagged, (data, jagged.offsets(), jagged.lengths(), jagged._ragged_idx))
        )
    plain = type(entry) is Tensor and entry.layout is torch.strided
    if not plain or entry.is_nested or entry.requires_grad:
        return entry
    return _View(entry) if entry.untyped_storage().nbytes() > entry.nbytes else entry


def _named(cls: type[Node], protocol: int) -> type[Node] | _Call:
    """Refer to a class so that the safe mode can find it, without being allowed to call it."""
    found: object = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    if protocol > _TORCH_PROTOCOL or found is not cls:
        return cls
    return _Call((restore.imported_class, (cls.__module__, cls.__qualname__)))


def _deep_copy(node: Node, memo: Memo) -> Node:
    if node._source_ is not None:
        return (
            copy.deepcopy(node._source_, memo)
            if _in_memory(node)
            else _deep_copy(node._source_, memo)
        )
    if node._members_:
        return structure.each_member(node, lambda member: copy.deepcopy(member, memo))
    if node._members_ is not None:
        return coerce.shallow_copy(node)
    entries = {key: _deep_entry(entry, memo) for key, entry in node._read_all_().items()}
    return build.dense(entries, node._shape_, node._device_, node._names_)


def _deep_entry(entry: Entry, memo: Memo) -> Entry:
    """Clone plain data: torch refuses a tensor in a graph, and copies all that is behind a view."""
    if isinstance(entry, (Node, torch.nn.Parameter, torch.nn.Buffer)) or (
        entry.requires_grad and entry.is_leaf and not entry.is_nested
    ):
        return copy.deepcopy(entry, memo)
    if id(entry) not in memo:
        memo[id(entry)] = entry.clone()
        memo.setdefault(id(memo), []).append(entry)  # Its id must not be used again.
    clone: Tensor = memo[id(entry)]
    return clone
