"""Growing the batch dimensions of one container."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.node import Entry, N, Node, Plan, Reason, unwrapped
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._padding import ragged
from tensordict._tree import stacked, walk

Margins = list[tuple[int, int]]
"""How much to add before and after each leading dimension."""


def as_margins(pad_size: Sequence[int], shape: Shape) -> Margins:
    """Validate `pad_size` against a batch size."""
    if len(pad_size) % 2 or len(pad_size) > 2 * len(shape):
        raise DimensionError(
            f"pad_size must hold a pair of sizes for each of at most {len(shape)} batch "
            f"dimensions, but got {list(pad_size)}."
        )
    margins = [(int(pad_size[at]), int(pad_size[at + 1])) for at in range(0, len(pad_size), 2)]
    for size, (before, after) in zip(shape, margins, strict=False):
        if size + min(before, 0) + min(after, 0) < 0 and size != -1:
            raise DimensionError(f"pad_size {list(pad_size)} cuts off more than {list(shape)}.")
    return margins


def pad(node: N, margins: Margins, value: float, path: KeyPath = ()) -> N:
    """A padded copy. It is dense, unless the members of a lazy stack differ."""
    if isinstance(node, NonTensorNode):
        return pad_values(node, margins)  # type: ignore[return-value]  # The labels share one interface.
    if node._members_ is not None and not stacked.is_regular(node):
        own = _member_margins(node, margins)
        members = [pad(member, own, value, path) for member in node._members_]
        members = _with_fillers(node, members, margins, value)
        return node._wrap_(build.lazy(members, node._stack_dim_, walk.stack_name(node)))
    shape = _grown(node._shape_, margins)
    entries = {
        key: _pad_entry(node, entry, margins, value, (*path, key))
        for key, entry in node._read_all_().items()
    }
    return node._wrap_(build.dense(entries, shape, node._device_, node._names_))


def pad_in_place(node: Node, margins: Margins, value: float, safe: bool) -> None:
    """Replace each leaf. Unless `safe`, each is let go of before the next is padded."""
    plan: Plan = []
    _plan(plan, node, margins, value, (), safe)
    Node._commit_(node, plan)


def pad_values(entry: NonTensorNode, margins: Margins, filler: Value = None) -> NonTensorNode:
    """Pad a non-tensor entry with `filler`."""
    if entry._cells_.uniform and all([max(margin) <= 0 for margin in margins]):
        return non_tensor.resized(entry, _grown(entry._shape_, margins))

    def combine(slots: list[Tensor]) -> Tensor:
        grown = _pad_tensor(slots[0], margins, -1)
        return torch.where(grown < 0, slots[1], grown)

    return non_tensor.join([entry, non_tensor.single(filler, ())], combine)


def _plan(
    plan: Plan, node: Node, margins: Margins, value: float, path: KeyPath, safe: bool
) -> None:
    store, shape = unwrapped(node), _grown(node._shape_, margins)
    if store._members_ is not None:
        store._check_changes_(dict.fromkeys(store._keys_()))
        for member in store._members_:
            _plan(plan, member, _member_margins(store, margins), value, path, safe)
        plan.append((_add_fillers, store, margins, value, shape))
        return
    if type(store._entries_) is not dict:
        raise RuntimeError(
            f"A {type(store).__name__} cannot be padded in place. Pad it with inplace=False."
        )
    store._check_changes_(store._entries_)
    for key in list(store._keys_()):
        entry, below = store._read_(key), (*path, key)
        if isinstance(entry, Node) and not entry._is_non_tensor_:
            _plan(plan, entry, margins, value, below, safe)
        elif safe:
            plan.append((store._bind_, key, _pad_entry(node, entry, margins, value, below)))
        else:
            store._bind_(key, _pad_entry(node, entry, margins, value, below))
    plan.append((store._set_layout_, shape, store._device_, store._names_))


def _add_fillers(stack: Node, margins: Margins, value: float, shape: Shape) -> None:
    members = stack._members_ or []
    members[:] = _with_fillers(stack, members, margins, value)
    stack._set_layout_(shape, stack._device_, stack._names_)


def _with_fillers(stack: Node, members: list[Node], margins: Margins, value: float) -> list[Node]:
    """Pad along the stack dimension, with members modelled on the nearest one."""
    dim = stack._stack_dim_
    before, after = margins[dim] if dim < len(margins) else (0, 0)
    kept = members[max(-before, 0) : len(members) - max(-after, 0)]
    head = [_filler(members[0], value) for _ in range(before)]
    return head + kept + [_filler(members[-1], value) for _ in range(after)]


def _filler(model: Node, value: float) -> Node:
    if model._members_ is not None:
        members = [_filler(member, value) for member in model._members_]
        return model._wrap_(build.lazy(members, model._stack_dim_, None), Reason.SHELL)
    entries: dict[str, Entry] = {}
    for key, entry in model._read_all_().items():
        if isinstance(entry, NonTensorNode):
            entries[key] = non_tensor.single(model._filler_(key, entry), entry._shape_)
        elif isinstance(entry, Node):
            entries[key] = _filler(entry, value)
        else:
            entries[key] = (
                entry if isinstance(entry, UnbatchedTensor) else torch.full_like(entry, value)
            )
    filler = build.dense(entries, model._shape_, model._device_, model._names_)
    return model._wrap_(filler, Reason.SHELL)


def _pad_entry(holder: Node, entry: Entry, margins: Margins, value: float, path: KeyPath) -> Entry:
    if isinstance(entry, NonTensorNode):
        if entry._is_single_() and path[-1] in holder._uniform_keys_():
            return non_tensor.resized(entry, _grown(entry._shape_, margins))
        return pad_values(entry, margins, holder._filler_(path[-1], entry))
    if isinstance(entry, Node):
        return pad(entry, margins, value, path)
    if isinstance(entry, UnbatchedTensor):
        return UnbatchedTensor(entry, _grown(holder._shape_, margins))
    if entry.is_nested:
        raise RuntimeError(
            f"Cannot pad the nested tensor at key {show_key(path)}. Call to_padded_tensor() first."
        )
    ragged.check_fill(value, entry.dtype, path)
    return _pad_tensor(entry, margins, value)


def _pad_tensor(tensor: Tensor, margins: Margins, value: float) -> Tensor:
    sizes = [0, 0] * (tensor.ndim - len(margins)) + [n for pair in reversed(margins) for n in pair]
    return torch.constant_pad_nd(tensor, sizes, value)


def _member_margins(stack: Node, margins: Margins) -> Margins:
    return margins[: stack._stack_dim_] + margins[stack._stack_dim_ + 1 :]


def _grown(shape: Shape, margins: Margins) -> Shape:
    pairs = zip(shape, margins, strict=False)
    return tuple([n if n == -1 else n + sum(margin) for n, margin in pairs]) + shape[len(margins) :]
