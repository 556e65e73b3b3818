"""Growing the batch dimensions of one container."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import stacked
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.node import Entry, N, Node, Reason, kind_of, unwrapped
from tensordict._core.types import KeyPath, Plan, Shape
from tensordict._padding import ragged, values
from tensordict._padding.values import Margins, grown, pad_tensor
from tensordict._tree import walk
from tensordict._tree.rebuild import Rebuild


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


def pad(node: N, margins: Margins, value: float) -> N:
    """A padded copy. It is dense, unless the members of a lazy stack differ."""
    if node._is_leaf_:
        return values.padded(node, margins)  # type: ignore[return-value]  # The labels share one interface.
    return _Padding(value).whole(node, (margins,))


def pad_in_place(node: Node, margins: Margins, value: float, safe: bool) -> None:
    """Replace each leaf. Unless `safe`, each is let go of before the next is padded."""
    plan: Plan = []
    _Padding(value).plan(plan, node, margins, (), safe)
    Node._commit_(node, plan)


class _Padding(Rebuild):
    """The margins go down the tree as its one operand."""

    def __init__(self, value: float) -> None:
        self.value = value

    def for_plain(self, node: Node, others: Sequence[Margins]) -> Callable[..., Tensor] | None:
        # Any other value must be checked against each dtype.
        return (lambda leaf: pad_tensor(leaf, others[0], 0)) if self.value == 0 else None

    def tables(self, node: Node, others: Sequence[Margins]) -> list[Mapping[str, Entry]]:
        return []

    def part(self, other: Margins, stack: Node, position: int) -> Margins:
        return [*other[: stack._stack_dim_], *other[stack._stack_dim_ + 1 :]]

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Sequence[Margins]) -> Entry:
        margins = others[0]
        if isinstance(entry, Node):
            if kind_of(entry).is_constant(entry) and path[-1] in holder._uniform_keys_():
                return kind_of(entry).carried(entry, grown(entry._shape_, margins))
            return values.padded(entry, margins, holder._filler_(path[-1], entry))
        kind = kind_of(entry)
        if not kind.has_rows:
            return kind.computed(entry, grown(holder._shape_, margins))
        if not kind.is_regular:
            raise RuntimeError(
                f"Cannot pad the nested tensor at key {show_key(path)}. Call to_padded_tensor() "
                "first."
            )
        ragged.check_fill(self.value, entry.dtype, path)
        return pad_tensor(entry, margins, self.value)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Sequence[Margins], path: KeyPath
    ) -> Node:
        return build.dense(entries, grown(node._shape_, others[0]), node._device_, node._names_)

    def stack(self, node: Node, others: Sequence[Margins], path: KeyPath) -> Node | None:
        if not stacked.is_unlike(node):
            return self.level(node, others, path)
        own = (self.part(others[0], node, 0),)
        members = [self.whole(member, own, path) for member in stacked.members_of(unwrapped(node))]
        return stacked.restacked(node, self._with_fillers(node, members, others[0]))

    def plan(self, plan: Plan, node: Node, margins: Margins, path: KeyPath, safe: bool) -> None:
        """The steps that pad a tree in place."""
        store, shape = unwrapped(node), grown(node._shape_, margins)
        if stacked.is_stack(store):
            store._check_changes_(dict.fromkeys(store._keys_()))
            for member in stacked.members_of(store):
                self.plan(plan, member, self.part(margins, store, 0), path, safe)
            plan.append((self._add_fillers, store, margins, shape))
            return
        if type(store._entries_) is not dict:
            raise RuntimeError(
                f"A {type(store).__name__} cannot be padded in place. Pad it with inplace=False."
            )
        store._check_changes_(store._entries_)
        for key in list(store._keys_()):
            entry, below = store._read_(key), (*path, key)
            if (child := walk.as_child(entry)) is not None:
                self.plan(plan, child, margins, below, safe)
            elif safe:
                plan.append((store._bind_, key, self.leaf(node, below, entry, (margins,))))
            else:
                store._bind_(key, self.leaf(node, below, entry, (margins,)))
        plan.append((store._set_layout_, shape, store._device_, store._names_))

    def _add_fillers(self, stack: Node, margins: Margins, shape: Shape) -> None:
        members = stack._members_ or []  # Its own list, which others may hold too.
        members[:] = self._with_fillers(stack, members, margins)
        stack._set_layout_(shape, stack._device_, stack._names_)

    def _with_fillers(self, stack: Node, members: list[Node], margins: Margins) -> list[Node]:
        """Pad along the stack dimension, with members modelled on the nearest one."""
        dim, filler = stack._stack_dim_, _Filler(self.value)
        before, after = margins[dim] if dim < len(margins) else (0, 0)
        kept = members[max(-before, 0) : len(members) - max(-after, 0)]
        head = [filler.whole(members[0]) for _ in range(before)]
        return head + kept + [filler.whole(members[-1]) for _ in range(after)]


class _Filler(Rebuild):
    """Makes a member that is all padding."""

    reason = Reason.SHELL

    def __init__(self, value: float) -> None:
        self.value = value

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: object) -> Entry:
        if isinstance(entry, Node):
            return values.constant(holder._filler_(path[-1], entry), entry._shape_)
        return torch.full_like(entry, self.value) if kind_of(entry).has_rows else entry
