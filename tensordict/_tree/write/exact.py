"""Plans for plain tensors that need no conversion, which are most writes in a training loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tensordict._core import build
from tensordict._core.entries.stacked import restacked
from tensordict._core.entries.tensor import PLAIN, overlap, storages
from tensordict._core.index import BatchIndex, along, normalize
from tensordict._core.keys import KeyTree
from tensordict._core.node import Node, Plan
from tensordict._core.types import Value
from tensordict._torch.tensors import copy_each, is_view
from tensordict._tree import walk

_LARGE = 4096  # Elements in a tensor.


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
    return _Copies(plan, index, casts, host_only).level(store, values, keys)


class _Copies:
    """One call of `plan_copies`. What holds for all levels is asked once."""

    __slots__ = ("any_dtype", "host_only", "index", "inference", "no_grad", "picks", "plan", "step")

    def __init__(self, plan: Plan, index: BatchIndex | None, casts: bool, host_only: bool) -> None:
        self.plan, self.step, self.index, self.host_only = plan, plan[-1], index, host_only
        self.picks = picks = index is not None and not index.basic
        self.any_dtype = casts and not picks
        self.no_grad, self.inference = (
            not torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )

    def level(
        self, store: Node, values: Mapping[str, Value], keys: KeyTree | None
    ) -> dict[str, Value]:
        entries, index, others = store._entries_, self.index, {}
        _, targets, sources = self.step
        for key, source in values.items():
            if keys is not None and key not in keys:
                continue
            entry: Any = entries.get(key)  # Any: its kind is told by exact type.
            kind = type(source)
            if kind is type(store):
                if not (type(entry) is kind and _fits(entry, index, source)):
                    others[key] = source
                elif rest := self.level(entry, source._entries_, keys and keys[key]):
                    others[key] = build.dense(rest, source._shape_, source._device_, source._names_)
                continue
            try:
                if (
                    (kind is Tensor is type(entry) or (_is_plain(source) and _is_plain(entry)))
                    and (self.any_dtype or source.dtype is entry.dtype)
                    and (self.no_grad or not (entry.requires_grad or source.requires_grad))
                    and (not self.host_only or (source.is_cpu and entry.is_cpu))
                    and (self.inference or not entry.is_inference())
                    and source.data_ptr()  # It is 0 on the meta device. A sparse tensor raises.
                ):
                    if index is None:
                        target = entry
                    elif self.picks:
                        if self.plan_picked(entry, index, source):
                            continue
                        target = None
                    elif type(entry) is Tensor:
                        target = entry[index.at]
                    else:  # The brackets of a mapped tensor would make the view one too.
                        target = Tensor.__getitem__(entry, index.at)
                    if (
                        target is not None
                        and (target.shape == source.shape or not source.ndim)
                        # With a stride of 0 it is expanded, or sparse.
                        and (target.is_contiguous() or 0 not in target.stride())
                        and not (is_view(source) and overlap(entry, source))
                    ):
                        targets.append(target)
                        sources.append(source)
                        continue
            except RuntimeError:  # A nested or a compressed tensor has no shape, or no strides.
                pass
            others[key] = source
        return others

    def plan_picked(self, entry: Tensor, index: BatchIndex, source: Tensor) -> bool:
        """Rows that are no view take a call of their own."""
        usual = entry.layout is torch.strided and source.device == entry.device
        fits = usual and source.shape == index.shape + tuple(entry.shape)[index.ndim :]
        if fits:
            self.plan.append((PLAIN.write, entry, index, source))
        return fits


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, build.mapped_tensor, Parameter)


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


def plan_alike(plan: Plan, node: Node, index: BatchIndex | None, value: Node) -> Node | None:
    """Plan what `plan_copies` can of a whole container, and return what is left of it, or None."""
    if value._members_:
        return _plan_large_members(plan, node, index, value)
    if not (type(value) is type(node) and node._is_dense_ and _fits(node, index, value)):
        return value
    rest = plan_copies(plan, node, index, value._entries_, None, True, False)
    return build.dense(rest, value._shape_, value._device_, value._names_) if rest else None


def _plan_large_members(
    plan: Plan, node: Node, index: BatchIndex | None, stack: Node
) -> Node | None:
    """Copy large members of a lazy stack straight into their rows, with no stacked copy between."""
    members = stack._members_ or []
    if not (node._is_dense_ and stack._source_ is None and is_large(members[0])):
        return stack
    rows = _rows_of_members(node, index, stack) if _fits(node, index, stack) else None
    if rows is None or not all([member._is_dense_ for member in members]):
        return stack
    if storages(walk.live_tensors(stack)) & storages(walk.live_tensors(node)):
        return stack  # A member could be read after it is written.
    left = []
    for row, member in zip(rows, members, strict=True):
        rest = plan_copies(plan, node, row, member._entries_, None, True, False)
        left.append(build.dense(rest, member._shape_, member._device_, member._names_))
    return restacked(stack, left) if any([member._entries_ for member in left]) else None


def is_large(member: Node) -> bool:
    """Say whether a copy of the tensors of a container costs more than a call for each of them."""
    tensors = walk.live_tensors(member)
    return sum([tensor.numel() for tensor in tensors]) > _LARGE * len(tensors)


def _rows_of_members(node: Node, index: BatchIndex | None, stack: Node) -> list[BatchIndex] | None:
    """The rows of `node` that each member goes to, if each of them is one position."""
    dim, shape = stack._stack_dim_, node._shape_
    if index is None:
        return [along(dim, position, shape) for position in range(shape[dim])]
    if dim:
        return None
    if isinstance(index.at, slice):
        return [normalize(position, shape) for position in range(shape[0])[index.at]]
    return [normalize(position, shape) for position in index.at.tolist()] if index.gathers else None
