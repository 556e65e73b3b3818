"""Changing the batch size, the names or the recorded device of a whole tree."""

from __future__ import annotations

import torch
from torch import Tensor

from tensordict._core import errors
from tensordict._core.entries.stacked import is_stack, member_batch
from tensordict._core.layout import padded_names, starts_with, tidy_names
from tensordict._core.locking import children
from tensordict._core.node import (
    Described,
    EntryInfo,
    Node,
    Plan,
    as_child,
    entry_shape,
    kind_of,
    unwrapped,
)
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._tree.walk import is_empty, is_tensor


def set_batch_size(node: Node, shape: Shape) -> None:
    """Give a tree another batch size, or raise and change nothing."""
    node._transact_(lambda plan: plan_batch_size(plan, node, shape))


def recheck(node: Node, shape: Shape) -> None:
    """Give a new tree, whose tensors may no longer fit its batch size, the batch size `shape`."""
    if not is_stack(node):
        set_batch_size(node, ())
    set_batch_size(node, shape)


def plan_batch_size(plan: Plan, node: Node, shape: Shape, prefix: KeyPath = ()) -> None:
    """Validate a new batch size. Children keep a longer one that starts with it."""
    if shape == node._shape_:
        return
    if is_stack(node):
        inner = member_batch(node, shape)
        for member in children(node):
            plan_batch_size(plan, member, inner, prefix)
    else:
        for key, entry in node._describe_all_().items():
            if type(entry) is not Tensor or not starts_with(entry, shape):
                _plan_entry(plan, node, (*prefix, key), entry, shape)
    names = node._names_ and tidy_names(padded_names(node._names_, len(shape)))
    plan.append((node._set_layout_, shape, node._device_, names))


def _plan_entry(plan: Plan, node: Node, path: KeyPath, entry: Described, shape: Shape) -> None:
    stored = isinstance(entry, EntryInfo)  # Then a constant has no batch size of its own to change.
    if stored and not is_tensor(entry):
        entry = node._read_(path[-1])
    kind = kind_of(entry)
    if kind.is_constant(entry):
        if not stored:
            plan.append((node._bind_, path[-1], kind.rebatched(entry, shape)))
    elif entry_shape(entry)[: len(shape)] != shape:
        child = as_child(entry)
        if child is None:
            raise errors.batch_mismatch(path, shape, entry_shape(entry))
        plan_batch_size(plan, child, shape, path)


def infer_batch_size(node: Node, max_ndim: int | None = None, keep_longer: bool = False) -> None:
    """Give each container the longest batch size that its entries share."""
    if is_stack(node):
        return
    shapes: list[Shape] = []
    for entry in node._describe_all_().values():
        child = as_child(entry)
        if child is not None:
            longer = keep_longer and max_ndim is not None and len(child._shape_) >= max_ndim
            if not longer:
                infer_batch_size(child, max_ndim, keep_longer)
        if _constrains(entry):
            shapes.append(entry_shape(entry))
    shape = _common_prefix(shapes) if shapes else node._shape_
    set_batch_size(node, shape[:max_ndim])


def _constrains(entry: Described) -> bool:
    """Whether an entry limits the batch size of its container."""
    child = as_child(entry)
    if child is None:
        return not kind_of(entry).is_constant(entry)
    if is_stack(child):
        return not is_empty(child)
    return any(_constrains(below) for below in child._describe_all_().values())


def _common_prefix(shapes: list[Shape]) -> Shape:
    prefix: list[int] = []
    for sizes in zip(*shapes, strict=False):
        if sizes[0] == -1 or any(size != sizes[0] for size in sizes):
            break
        prefix.append(sizes[0])
    return tuple(prefix)


def set_names(node: Node, names: Names) -> None:
    """Name the batch dimensions of a container, and the same dimensions of all below it."""
    store = unwrapped(node)
    leading = padded_names(names, len(store._shape_))
    store._set_layout_(store._shape_, store._device_, tidy_names(leading))
    if is_stack(store):
        leading = leading[: store._stack_dim_] + leading[store._stack_dim_ + 1 :]
    for child in children(store):
        set_names(child, inherited_names(leading, child))


def inherited_names(leading: tuple[str | None, ...], child: Node) -> Names:
    """The names of a child whose first dimensions are called `leading`."""
    own = padded_names(child._names_, len(child._shape_))[len(leading) :]
    return tidy_names(leading + tuple([None if name in leading else name for name in own]))


def record_device(node: Node, device: torch.device | None) -> None:
    """Record a device throughout a tree, without moving anything."""
    store = unwrapped(node)
    store._set_layout_(store._shape_, device, store._names_)
    for child in children(store):
        record_device(child, device)
