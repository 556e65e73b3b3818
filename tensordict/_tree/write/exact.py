"""Writes of plain tensors that need no conversion, which are most writes in a training loop."""

from __future__ import annotations

from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from tensordict._core import build
from tensordict._core.entries.tensor import PLAIN, overlap
from tensordict._core.index import BatchIndex
from tensordict._core.keys import KeyTree
from tensordict._core.node import Node, Plan
from tensordict._core.types import Value
from tensordict._torch.tensors import base_of, copy_each


def plan_copies(
    plan: Plan,
    store: Node,
    index: BatchIndex | None,
    values: Mapping[str, Value],
    keys: KeyTree | None,
    casts: bool,
    host_only: bool,
) -> dict[str, Value]:
    """Plan the writes into a dense tree that share one call into torch, and return the others.

    Args:
        plan: Where the step goes.
        store: The container.
        index: Its rows, or None for all.
        values: What to write.
        keys: The part of `values` to write, or None for all.
        casts: Whether a copy may change a dtype with no typed class to ask.
        host_only: Leave out the copies that could run without blocking.
    """
    if not plan or plan[-1][0] is not _copy_all:
        plan.append((_copy_all, [], []))
    _, targets, sources = plan[-1]
    entries, others, no_grad = store._entries_, {}, not torch.is_grad_enabled()
    plain, picks = (Tensor, build.mapped_tensor, Parameter), index is not None and not index.basic
    for key, source in values.items():
        if keys is not None and key not in keys:
            continue
        entry: Any = entries.get(key)  # Any: its kind is told by exact type.
        if type(source) not in plain:
            if not (type(source) is type(entry) is type(store) and _fits(entry, index, source)):
                others[key] = source
            elif rest := plan_copies(
                plan, entry, index, source._entries_, keys and keys[key], casts, host_only
            ):
                others[key] = build.dense(rest, source._shape_, source._device_, source._names_)
            continue
        if (
            type(entry) in plain
            and ((casts and not picks) or source.dtype is entry.dtype)
            and source.layout is torch.strided
            and (no_grad or not (entry.requires_grad or source.requires_grad))
            and (source.is_cpu and entry.is_cpu if host_only else not source.is_meta)
            and not entry.is_inference()
        ):
            try:
                if index is not None and picks:
                    usual = entry.layout is torch.strided and source.device == entry.device
                    if usual and source.shape == index.shape + entry.shape[index.ndim :]:
                        plan.append((PLAIN.write, entry, index, source))
                        continue
                else:
                    if index is None:
                        target = entry
                    elif type(entry) is Tensor:
                        target = entry[index.at]
                    else:  # The brackets of a mapped tensor would make the view one too.
                        target = Tensor.__getitem__(entry, index.at)
                    if (
                        (target.shape == source.shape or not source.ndim)
                        and 0 not in target.stride()  # Else it is expanded, or sparse.
                        and (base_of(source) is None or not overlap(entry, source))
                    ):
                        targets.append(target)
                        sources.append(source)
                        continue
            except RuntimeError:  # A nested or a compressed tensor has no shape, or no strides.
                pass
        others[key] = source
    return others


def has_copies(plan: Plan) -> bool:
    """Say whether `plan_copies` has added any write to a plan."""
    return any([step[0] == PLAIN.write or (step[0] is _copy_all and step[1]) for step in plan])


def _fits(child: Node, index: BatchIndex | None, source: Node) -> bool:
    if child._backing_ is not None:
        child._backing_.check_writable(child)
    shape = child._shape_
    return source._shape_ == (shape if index is None else index.shape + shape[index.ndim :])


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        copy_each(targets, sources)


def write_at_once(
    holder: Node | None, key: str, at: int | slice | EllipsisType, value: object
) -> bool:
    """Write one plain tensor into another without a plan, and say whether that could be done.

    One copy needs none: torch checks it before it changes anything.
    """
    if holder is None or type(value) is not Tensor or is_compiling():
        return False
    store = holder if holder._source_ is None else holder._source_
    entry = store._entries_.get(key) if store._is_dense_ and store._backing_ is None else None
    if type(entry) is not Tensor or value.dtype is not entry.dtype:
        return False
    # torch notices an inference tensor only after the write, and an overlap not at all. With one
    # number it would fill, which an expanded entry must refuse.
    if entry.is_inference() or overlap(entry, value) or not value.ndim or value.is_meta:
        return False
    try:
        entry[at] = value
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False  # The plan names the key.
    return True
