"""Lazy stacks: containers whose entries lie in their members.

The first functions take any container, and see one that is no stack as its own only member. With
them an algorithm treats both alike.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from tensordict._core import build, shapes
from tensordict._core.batchop import BatchOp, follow_names
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.errors import DimensionError
from tensordict._core.index import (
    EVERYTHING,
    BatchIndex,
    Item,
    along,
    check_bounds,
    consumes_dim,
    normalize,
)
from tensordict._core.layout import numel
from tensordict._core.node import Entry, N, Node, Reason, entry_shape, index_entry
from tensordict._core.types import Names, Shape


def holders(node: N) -> list[N]:
    """The containers that really hold the keys of this level: itself, or the members of a stack."""
    if node._members_ is None:
        return [node]
    found: list[N] = []
    for member in members_of(node):
        found += [member] if member._members_ is None else holders(member)
    return found


def dealt(node: Node, entry: Entry) -> list[Entry]:
    """Cut an entry that fits `node` into one part for each of its `holders`."""
    if node._members_ is None:
        return [entry]
    parts: list[Entry] = []
    for member, part in zip(node._members_, member_parts(entry, node), strict=True):
        parts += [part] if member._members_ is None else dealt(member, part)
    return parts


def each_holder(node: N, reason: Reason, change: Callable[..., Node], *args: object) -> N:
    """Replace each of the `holders` with the plain container that `change(it, *args)` makes."""
    if node._members_ is None:
        return node._wrap_(change(node, *args), reason)
    members = [each_holder(member, reason, change, *args) for member in node._members_]
    return node._wrap_(restacked(node, members), reason)


def every_key(node: Node) -> Collection[str]:
    """The keys of a container, with those that only some members of a stack have."""
    if node._members_ is None:
        return node._keys_()
    return dict.fromkeys([key for member in node._members_ for key in every_key(member)])


def partial_keys(node: Node) -> list[str]:
    """The keys that some members of a stack have and others lack."""
    if node._members_ is None:
        return []
    common = node._keys_()
    if all([m._members_ is None and len(m._keys_()) == len(common) for m in node._members_]):
        return []
    return [key for key in every_key(node) if key not in common]


def is_stack(node: Node) -> bool:
    """Say whether a container is a lazy stack, or wraps one."""
    return node._members_ is not None


def members_of(stack: N) -> list[N]:
    """The members, each in the class that wraps the stack. Any other container has none."""
    if stack._source_ is None:
        return list(stack._members_ or ())  # type: ignore[arg-type]  # They have its interface.
    return [stack._wrap_(member, Reason.SHELL) for member in stack._members_ or ()]


def member_at(stack: N, position: int) -> N:
    """One of `members_of`."""
    return stack._wrap_((stack._members_ or [])[position], Reason.SHELL)


def member_part(other: N, stack: Node, position: int) -> N:
    """The rows of `other` that lie beside one member."""
    return other._index_(along(stack._stack_dim_, position, other._shape_))


def member_batch(stack: Node, batch: Shape) -> Shape:
    """The batch size that the members need for the stack to have `batch`."""
    count, dim = len(stack._members_ or ()), stack._stack_dim_
    if batch[dim : dim + 1] != (count,):
        raise DimensionError(
            f"A lazy stack of {count} members along dimension {dim} cannot have batch size "
            f"{list(batch)}. Make it dense with contiguous() first."
        )
    return batch[:dim] + batch[dim + 1 :]


def member_parts(entry: Entry, stack: Node) -> list[Entry]:
    """The rows of an entry that lie beside each member."""
    dim, positions = stack._stack_dim_, range(len(stack._members_ or ()))
    if type(entry) is Tensor and not entry.is_nested:
        # Not `unbind`, whose views autograd does not let anyone change in place.
        if dim == 0:
            return [entry[position] for position in positions]
        return [entry.select(dim, position) for position in positions]
    return [index_entry(entry, along(dim, position, stack._shape_)) for position in positions]


def stack_name(stack: Node) -> str | None:
    """The name of the dimension along which the members lie."""
    names = stack._names_
    return names[stack._stack_dim_] if names else None


def restacked(stack: Node, members: list[Node]) -> Node:
    """A lazy stack like `stack`, with one new member for each of its own."""
    result = build.lazy(members, stack._stack_dim_, stack_name(stack))
    if not members:
        result._set_layout_(stack._shape_, stack._device_, stack._names_)
    return result


class MemberSelection(NamedTuple):
    """An index that picks whole members and applies the same `rest` to each."""

    positions: list[int]
    rest: tuple[Item, ...]
    new_dim: int | None  # Where the stack dimension ends up. An int index removes it.


def select_members(node: Node, index: BatchIndex | None) -> MemberSelection | None:
    """Split an index at the stack dimension, unless it is tied to other dimensions."""
    dim, count = node._stack_dim_, len(node._members_ or ())
    if index is None or index.ndim <= dim:
        shift = 0 if index is None else len(index.shape) - index.ndim
        return MemberSelection(
            list(range(count)), () if index is None else index.items(), dim + shift
        )
    items = index.items()
    place = [place for place, item in enumerate(items) if consumes_dim(item)][dim]
    item, rest = items[place], items[:place] + items[place + 1 :]
    if not isinstance(item, (slice, Tensor)):
        return MemberSelection([item % count], rest, None)
    if len([i for i in items if isinstance(i, (Tensor, bool))]) > 1:
        return None
    if isinstance(item, slice):
        return MemberSelection(list(range(count)[item]), rest, index.dims.index(dim))
    if item.ndim != 1:
        return None
    return MemberSelection([range(count)[i] for i in item.tolist()], rest, index.dims.index(dim))


class MemberTarget(NamedTuple):
    """Where one part of a written value goes."""

    position: int  # Of the member.
    rest: tuple[Item, ...]  # The rows of that member.
    row: tuple[Item, ...]  # The rows of the value. It is empty if the member takes all.


def written_places(stack: Node, index: BatchIndex | None, target: Shape) -> list[MemberTarget]:
    """Trace a write to a selection with batch size `target` to the members that it reaches."""
    selection = select_members(stack, index)
    if selection is not None:
        positions, rest, new_dim = selection
        if new_dim is None:
            return [MemberTarget(positions[0], rest, ())]
        before = (EVERYTHING,) * new_dim
        return [
            MemberTarget(position, rest, (*before, row)) for row, position in enumerate(positions)
        ]
    if index is None or not numel(target):
        return []
    shape, traced = elements(stack, index.as_op())
    rows = torch.ones(shape, device="cpu").nonzero().tolist()
    return [MemberTarget(i, at, tuple(row)) for (i, at), row in zip(traced, rows, strict=True)]


def elements(node: Node, op: BatchOp) -> tuple[Shape, list[tuple[int, tuple[int, ...]]]]:
    """Trace each element of a result to its member and its coordinates in that member.

    Trailing dimensions that the operation leaves alone are not broken up. Returns the shape of
    the others, and their elements in order.
    """
    dim, source = node._stack_dim_, node._shape_[: op.ndim]
    whole = 0
    while (
        whole < min(len(op.shape), op.ndim - dim - 1)
        and op.dims[-1 - whole] == op.ndim - 1 - whole
        and op.shape[-1 - whole] == source[-1 - whole]
        and op.ndim - 1 - whole not in op.moved
    ):
        whole += 1
    numbers = op.leaf(torch.arange(numel(source), device="cpu").view(source), op.shape)
    for _ in range(whole):
        numbers = numbers.select(-1, 0)
    traced = []
    for number in numbers.flatten().tolist():
        at = []
        for size in reversed(source):
            at.append(number % size)
            number //= size
        at = at[whole:][::-1]
        traced.append((at[dim], (*at[:dim], *at[dim + 1 :])))
    return tuple(numbers.shape), traced


def index_stack(node: Node, index: BatchIndex) -> Node:
    """Select rows of a lazy stack. As with a tensor, only a basic index gives a view."""
    members = node._members_ or []
    if node._stack_dim_ == 0:
        if type(index.at) is int:
            return members[index.at]
        if type(index.at) is slice and index.shape[0]:
            return build.lazy(members[index.at], 0, stack_name(node))
    if not index.basic:
        check_bounds(index, node._shape_)
    selection = select_members(node, index)
    if selection is None or not selection.positions:
        return _regroup(node, index.as_op())
    positions, rest, new_dim = selection
    picked = [members[position] for position in positions]
    if any(not isinstance(item, slice) or item != EVERYTHING for item in rest):
        shape = picked[0]._shape_
        usual = normalize(rest, shape)
        picked = [
            member._index_(usual if member._shape_ == shape else normalize(rest, member._shape_))
            for member in picked
        ]
    if not index.basic and not any(isinstance(item, (Tensor, bool)) for item in rest):
        picked = [member._map_(clone_tensor) for member in picked]
    return picked[0] if new_dim is None else build.lazy(picked, new_dim, stack_name(node))


def transform_stack(node: Node, op: BatchOp) -> Node:
    """Apply a batch operation, member by member where it leaves the stack dimension alone."""
    members, dim = node._members_ or [], node._stack_dim_
    name = stack_name(node) if op.keeps_names else None
    if not members:
        return _regroup(node, op)
    if dim >= op.ndim:
        return build.lazy([m._transform_(op) for m in members], dim + len(op.shape) - op.ndim, name)
    if dim in op.moved or dim not in op.dims or op.shape[op.dims.index(dim)] != len(members):
        return _regroup(node, op)
    new_dim = op.dims.index(dim)
    inner = _for_members(op, dim, new_dim)
    only_moves = dim != new_dim and inner.dims == tuple(range(inner.ndim)) and not op.copies
    if only_moves and inner.shape == members[0]._shape_[: inner.ndim]:
        return build.lazy(list(members), new_dim, name)
    inner.leaf = _one_step(inner, members[0]._shape_[: inner.ndim]) or inner.leaf
    return build.lazy([member._transform_(inner) for member in members], new_dim, name)


def _for_members(op: BatchOp, dim: int, new_dim: int) -> BatchOp:
    """The operation without the stack dimension, which it takes from `dim` to `new_dim`."""

    def leaf(tensor: Tensor, shape: Shape) -> Tensor:
        stack_of_one = (*shape[:new_dim], 1, *shape[new_dim:])
        return op.leaf(tensor.unsqueeze(dim), stack_of_one).squeeze(new_dim)

    sources = op.dims[:new_dim] + op.dims[new_dim + 1 :]
    return BatchOp(
        op.ndim - 1,
        op.shape[:new_dim] + op.shape[new_dim + 1 :],
        tuple([None if old is None else old - (old > dim) for old in sources]),
        leaf,
        tuple([old - (old > dim) for old in op.moved]),
        op.copies,
        op.keeps_names,
        op.reorder,
    )


def _one_step(op: BatchOp, old: Shape) -> Callable[[Tensor, Shape], Tensor] | None:
    """One call into torch in place of three, for a member. None if no single call does it."""
    if op.reorder is not None:
        return shapes.reordering(old, op.moved, op.reorder).leaf
    if op.copies or op.moved:
        return None
    kept = [dim for dim in op.dims if dim is not None]
    if len(kept) == len(op.dims) == op.ndim and op.shape == tuple([old[dim] for dim in kept]):
        return shapes.permute(old, kept).leaf
    if kept == sorted(kept) and [n for n in old if n != 1] == [n for n in op.shape if n != 1]:
        return shapes.reshape(old, op.shape, view=True).leaf
    return None


def is_unlike(node: Node) -> bool:
    """Say whether a container is a lazy stack whose members differ in their keys or shapes."""
    return node._members_ is not None and not is_regular(node)


def is_regular(node: Node) -> bool:
    """Say whether every lazy stack in a tree could be made dense."""
    return _outline(node) is not None


def _outline(node: Node) -> object:
    """The keys and shapes of a tree, or None if the members of a stack in it differ."""
    if node._members_ is not None:
        outlines = [_outline(member) for member in node._members_]
        same = all(outline is not None and outline == outlines[0] for outline in outlines)
        return (node._shape_, outlines[:1]) if same else None
    described = node._describe_all_().items()
    below = {k: _outline(e) if isinstance(e, Node) else entry_shape(e) for k, e in described}
    return None if None in below.values() else (node._shape_, below)


def _regroup(node: Node, op: BatchOp) -> Node:
    """Follow an operation that mixes members."""
    members = node._members_ or []
    names = follow_names(node._names_, op.ndim, op.dims) if op.keeps_names else None
    if numel(op.shape) == 0 or not members:
        return _without_rows(node, op, names)
    if op.copies and op.ndim > 1 and is_regular(node):
        return Node._transform_(node, op)
    shape, traced = elements(node, op)
    inner = members[0]._shape_  # The members agree on the dimensions that are indexed.
    places = dict.fromkeys([at for _, at in traced if at])
    rows = {at: normalize(at[0] if len(at) == 1 else at, inner) for at in places}
    parts: list[Node] = [members[i]._index_(rows[at]) if at else members[i] for i, at in traced]
    if op.copies:
        parts = [part._map_(clone_tensor) for part in parts]
    for dim in reversed(range(len(shape))):
        size, name = shape[dim], names[dim] if names else None
        parts = [build.lazy(parts[i : i + size], 0, name) for i in range(0, len(parts), size)]
    return parts[0]


def _without_rows(node: Node, op: BatchOp, names: Names) -> Node:
    """An empty result is dense, as a stack with no members would lose the keys."""
    if not node._members_:
        return build.dense({}, op.shape + node._shape_[op.ndim :], node._device_, names)
    first, dim = node._members_[0], node._stack_dim_
    first = first._transform_(shapes.unsqueeze(first._shape_, dim))
    expanded = first._transform_(shapes.expand(first._shape_, node._shape_))
    return expanded._transform_(op)
