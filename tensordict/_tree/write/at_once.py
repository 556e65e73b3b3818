"""Writes that are one call into torch, and so need no plan to be all or nothing."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensordict._core.entries.tensor import overlap
from tensordict._core.index import Item, check_bounds, is_traced, normalize
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Value
from tensordict._torch.tensors import any_requires_grad, copy_each, is_view
from tensordict._tree import walk

_WIDE_FLOATS = (torch.float32, torch.float64)
_address_of = torch.UntypedStorage.data_ptr


def write_at_once(node: Node, path: KeyPath, at: Item, value: Value) -> bool:
    """Write a plain tensor or a number into a plain tensor, and say whether that could be done.

    One copy needs no plan: torch checks it before it changes anything, but for the positions of
    a tensor. `at` is such a tensor, or a basic index.
    """
    holder = node if len(path) == 1 else walk.owner_of(node, path)
    if holder is None or is_dynamo_compiling():
        return False
    store = holder if holder._source_ is None else holder._source_
    if not store._is_dense_:
        return at is ... and _write_members(store, path[-1], value)
    entry = store._entries_.get(path[-1]) if store._backing_ is None else None
    # torch notices an inference tensor only after the write, and an overlap not at all.
    if type(entry) is not Tensor or entry.is_inference():
        return False
    try:
        if type(value) is Tensor:
            fills = not value.ndim
            usable = value.dtype is entry.dtype and value.data_ptr()
            if not usable or (is_view(value) and overlap(entry, value)):
                return False
        else:
            fills = type(value) is float and entry.dtype in _WIDE_FLOATS
            if not fills:
                return False
        if fills and not entry.is_contiguous():  # torch would fill an expanded tensor.
            return False
        if type(at) is Tensor:
            check_bounds(normalize(at, shape := tuple(entry.shape)), shape)
        entry[at] = value
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False  # The plan names the key.
    return True


def _write_members(stack: Node, key: str, value: Value) -> bool:
    """`write_at_once` for a whole entry of a lazy stack."""
    members, dim = stack._members_, stack._stack_dim_
    if not members or type(value) is not Tensor or is_traced():
        return False
    targets: list[Any] = [  # Any: they are told by their exact type.
        member._entries_.get(key) if member._is_dense_ and member._backing_ is None else None
        for member in members
    ]
    if any([type(target) is not Tensor for target in targets]):
        return False
    try:
        sources = list(value.unbind(dim))
        if not can_write_each(targets, [sources]):
            return False
    except (RuntimeError, IndexError):
        return False
    copy_each(targets, sources)
    return True


def can_write_each(targets: list[Tensor], columns: list[list[Tensor]]) -> bool:
    """Say whether one call may change each target by its partner in each column, and not fail.

    Sparse and nested tensors give False, or raise RuntimeError.
    """
    if any(map(Tensor.is_inference, targets)) and not torch.is_inference_mode_enabled():
        return False
    # With a stride of 0 a tensor is expanded, or sparse.
    if not all(map(Tensor.is_contiguous, targets)) and any([0 in t.stride() for t in targets]):
        return False
    if is_watched([targets, *columns]):
        return False
    if not columns:
        return True
    for column in columns:
        for target, partner in zip(targets, column, strict=True):
            if target.dtype is not partner.dtype or target.shape != partner.shape:
                return False
            if not (target.is_cpu and partner.is_cpu) and target.device != partner.device:
                return False
    # A partner must not change midway, as it would if it were also a target.
    written = set(_addresses(targets))
    return all([written.isdisjoint(_addresses(column)) for column in columns])


def is_watched(columns: list[list[Tensor]]) -> bool:
    """Say whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any(starmap(any_requires_grad, columns))


def _addresses(tensors: list[Tensor]) -> Iterator[int]:
    return map(_address_of, map(Tensor.untyped_storage, tensors))
