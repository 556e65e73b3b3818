"""Changing the batch size, the names or the recorded device of a whole tree."""

from __future__ import annotations

import torch

from tensordict._core import errors
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError
from tensordict._core.layout import padded_names, tidy_names
from tensordict._core.locking import children
from tensordict._core.node import Entry, EntryInfo, Node, Plan, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._tree.walk import as_child, entry_shape, is_empty, is_tensor


def set_batch_size(node: Node, shape: Shape) -> None:
    """Give a tree another batch size, or raise and change nothing."""
    plan: Plan = []
    plan_batch_size(plan, node, shape)
    node._commit_(plan)


def recheck(node: Node, shape: Shape) -> None:
    """Give a new tree, whose tensors may no longer fit its batch size, the batch size `shape`."""
    if node._members_ is None:
        set_batch_size(node, ())
    set_batch_size(node, shape)


def plan_batch_size(plan: Plan, node: Node, shape: Shape, prefix: KeyPath = ()) -> None:
    """Validate a new batch size. Children keep a longer one that starts with it."""
    if shape == node._shape_:
        return
    if node._members_ is not None:
        return _plan_lazy_batch_size(plan, node, shape, prefix)
    for key in node._keys_():
        entry, path = node._describe_(key), (*prefix, key)
        fits = entry_shape(entry)[: len(shape)] == shape
        if not is_tensor(entry) and isinstance(entry, EntryInfo):
            entry = node._read_(key)
        if isinstance(entry, UnbatchedTensor):
            plan.append((node._bind_, key, UnbatchedTensor(entry, shape)))
        elif isinstance(entry, NonTensorNode) and entry._is_single_():
            if isinstance(node._describe_(key), Node):  # A stored value has no shape to update.
                plan.append((node._bind_, key, non_tensor.resized(entry, shape)))
        elif not fits:
            child = as_child(entry)
            if child is None:
                raise errors.batch_mismatch(path, shape, entry_shape(entry))
            plan_batch_size(plan, child, shape, path)
    names = node._names_ and tidy_names(padded_names(node._names_, len(shape)))
    plan.append((node._set_layout_, shape, node._device_, names))
    return None


def _plan_lazy_batch_size(plan: Plan, node: Node, shape: Shape, prefix: KeyPath) -> None:
    members, dim = node._members_ or [], node._stack_dim_
    if shape[dim : dim + 1] != (len(members),):
        raise DimensionError(
            f"A lazy stack of {len(members)} members along dimension {dim} cannot have batch size "
            f"{list(shape)}. Make it dense with contiguous() first."
        )
    for member in members:
        plan_batch_size(plan, member, shape[:dim] + shape[dim + 1 :], prefix)
    names = node._names_ and tidy_names(padded_names(node._names_, len(shape)))
    plan.append((node._set_layout_, shape, node._device_, names))


def infer_batch_size(node: Node, max_ndim: int | None = None, keep_longer: bool = False) -> None:
    """Give each container the longest batch size that its entries share."""
    if node._members_ is not None:
        return
    shapes: list[Shape] = []
    for key in node._keys_():
        entry = node._describe_(key)
        child = as_child(entry)
        if child is not None:
            longer = keep_longer and max_ndim is not None and len(child._shape_) >= max_ndim
            if not longer:
                infer_batch_size(child, max_ndim, keep_longer)
        if _constrains(entry):
            shapes.append(entry_shape(entry))
    shape = _common_prefix(shapes) if shapes else node._shape_
    set_batch_size(node, shape[:max_ndim])


def _constrains(entry: Entry | EntryInfo) -> bool:
    """Whether an entry limits the batch size of its container."""
    if isinstance(entry, NonTensorNode):
        return not entry._is_single_()
    if isinstance(entry, Node):
        if entry._members_ is not None:
            return not is_empty(entry)
        return any(_constrains(entry._describe_(key)) for key in entry._keys_())
    if isinstance(entry, EntryInfo) and not is_tensor(entry):
        return issubclass(entry.kind, NonTensorNode) and entry.kind._is_per_row_
    return not isinstance(entry, UnbatchedTensor)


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
    if store._members_ is not None:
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
