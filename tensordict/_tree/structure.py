"""Containers with other keys around the same leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import show_key
from tensordict._core.keys import KeyTree, key_tree
from tensordict._core.node import Entry, N, Node, Reason, unwrapped
from tensordict._core.types import IsLeaf, KeyPath, Shape
from tensordict._tree import walk
from tensordict._tree.write import coerce


def like(node: Node, entries: dict[str, Entry]) -> Node:
    """A dense container with the layout of `node`."""
    return build.dense(entries, node._shape_, node._device_, node._names_)


def each_member(node: Node, change: Callable[[Node], Node]) -> Node:
    """A lazy stack of what `change` makes of each member of one."""
    return restacked(node, [change(member) for member in node._members_ or ()])


def restacked(node: Node, members: list[Node]) -> Node:
    """A lazy stack like `node`, with one new member for each of its own."""
    stack = build.lazy(members, node._stack_dim_, walk.stack_name(node))
    if not members:
        stack._set_layout_(node._shape_, node._device_, node._names_)
    return stack


def select(
    node: N, keys: KeyTree, strict: bool, reason: Reason = Reason.REBUILD, prefix: KeyPath = ()
) -> N:
    """Keep these keys."""
    if node._members_ is not None:
        return node._wrap_(
            each_member(node, lambda m: select(m, keys, strict, reason, prefix)), reason
        )
    entries: dict[str, Entry] = {}
    present = node._entries_
    for key, below in keys.items():
        entry = present.get(key)
        if below is not None and entry is not None:
            child = entry if isinstance(entry, Node) and not entry._is_non_tensor_ else None
            if child is None and strict:
                raise walk.leaf_in_the_way((*prefix, key), (*prefix, key, next(iter(below))))
            entry = None if child is None else select(child, below, strict, reason, (*prefix, key))
        if entry is not None:
            entries[key] = entry
        elif strict and key not in node._unset_fields_():
            raise walk.not_found(node, (key,), prefix)
    result = build.dense(entries, node._shape_, node._device_, node._names_)
    return result if type(result) is type(node) else node._wrap_(result, reason)


def exclude(node: N, keys: KeyTree) -> N:
    """Drop these keys, where they exist."""
    if node._members_ is not None:
        return node._wrap_(each_member(node, lambda member: exclude(member, keys)))
    entries: dict[str, Entry] = {}
    for key in node._keys_():
        if key not in keys:
            entries[key] = node._read_(key)
        elif (below := keys[key]) is not None:
            child = walk.child_of(node, key)
            entries[key] = node._read_(key) if child is None else exclude(child, below)
    return node._wrap_(like(node, entries))


def filtered(node: N, keep: Callable[[Entry], bool], reason: Reason = Reason.REBUILD) -> N:
    """Keep, at every level, the entries that pass. A child is judged after its own entries."""
    if node._members_ is not None:
        return node._wrap_(each_member(node, lambda m: filtered(m, keep, reason)), reason)
    entries: dict[str, Entry] = {}
    for key, entry in node._read_all_().items():
        child = walk.as_child(entry)
        result = entry if child is None else filtered(child, keep, reason)
        if keep(result):
            entries[key] = result
    return node._wrap_(like(node, entries), reason)


def without_empty(node: N) -> N:
    """Drop the nested containers that hold nothing."""
    return filtered(node, lambda entry: not (isinstance(entry, Node) and walk.is_empty(entry)))


def skeleton(node: N, keep_values: bool) -> N:
    """The nested containers without their tensors, and with or without non-tensor values."""
    if isinstance(node, NonTensorNode):
        return node._copy_()
    if node._members_ is not None:
        return node._wrap_(each_member(node, lambda m: skeleton(m, keep_values)), Reason.SHELL)
    entries: dict[str, Entry] = {}
    for key in node._keys_():
        described = node._describe_(key)
        if walk.as_child(described) is not None or (keep_values and not walk.is_tensor(described)):
            entry = node._read_(key)
            assert isinstance(entry, Node)
            entries[key] = skeleton(entry, keep_values)
    return node._wrap_(like(node, entries), Reason.SHELL)


def flatten_keys(node: Node, separator: str, is_leaf: IsLeaf | None) -> Node:
    """Join the parts of each nested key."""
    if node._members_ is not None:
        return each_member(node, lambda member: flatten_keys(member, separator, is_leaf))
    entries: dict[str, Entry] = {}
    _flatten_into(entries, node, "", separator, is_leaf)
    return build.dense(entries, node._shape_, node._device_, node._names_)


def _flatten_into(
    entries: dict[str, Entry], node: Node, prefix: str, separator: str, is_leaf: IsLeaf | None
) -> None:
    for key, entry in node._read_all_().items():
        name = prefix + key
        if (
            type(entry) is not Tensor
            and isinstance(entry, Node)
            and not (entry._is_non_tensor_ or (is_leaf and is_leaf(type(entry))))
        ):
            _flatten_into(entries, entry, name + separator, separator, is_leaf)
        elif name in entries:
            raise KeyError(
                f"Two entries would both be flattened to {name!r}. Use another separator."
            )
        else:
            entries[name] = entry


def unflatten_keys(node: Node, separator: str) -> Node:
    """Split each key of the top level into a nested key."""
    if node._members_ is not None:
        return each_member(node, lambda member: unflatten_keys(member, separator))
    return assemble(node, [(tuple(k.split(separator)), e) for k, e in node._read_all_().items()])


def rename(node: Node, mapping: Mapping[KeyPath, KeyPath], strict: bool) -> Node:
    """Move entries to new keys, all at once, so that keys may be swapped."""
    if node._members_ is not None:
        return each_member(node, lambda member: rename(member, mapping, strict))
    moves = {
        old: new for old, new in mapping.items() if old != new and (strict or walk.has(node, old))
    }
    rest = coerce.shallow_copy(exclude(unwrapped(node), key_tree(moves)))
    for old in moves:
        _drop_emptied(rest, old[:-1])
    staying = rest._read_all_()
    placed: list[tuple[KeyPath, Entry]] = []
    for key in node._keys_():
        if key in staying:
            placed.append(((key,), staying[key]))
        placed += [(new, walk.fetch(node, old)) for old, new in moves.items() if old[0] == key]
    for old in moves:
        walk.holder_of(node, old)
    return assemble(node, placed)


def _drop_emptied(node: Node, path: KeyPath) -> None:
    """Remove the plain containers along `path` that have no key left."""
    child = walk.child_of(node, path[0]) if path else None
    if child is not None:
        _drop_emptied(child, path[1:])
        if not (
            child._is_tensorclass_ or any([len(m._keys_()) for m in child._members_ or [child]])
        ):
            node._delete_(path[0])


def assemble(model: Node, placed: list[tuple[KeyPath, Entry]]) -> Node:
    """Build a tree with the layout of `model` from entries and their paths."""
    root = like(model, {})
    branches = {path[:length] for path, _ in placed for length in range(1, len(path))}
    # An entry that other paths lead through goes first, as a copy that can take them.
    ahead = [item for item in placed if item[0] in branches]
    ahead.sort(key=lambda item: len(item[0]))
    for path, entry in ahead + [item for item in placed if item[0] not in branches]:
        holder = root
        for depth, part in enumerate(path[:-1]):
            if part not in holder._keys_():
                holder._bind_(part, like(holder, {}))
            child = walk.child_of(holder, part)
            if child is None:
                raise walk.leaf_in_the_way(path[: depth + 1], path)
            holder = child
        if path[-1] in holder._keys_():
            raise KeyError(f"Two entries would both have the key {show_key(path)}.")
        if path in branches and isinstance(entry, Node):
            entry = coerce.shallow_copy(entry)
        holder._bind_(path[-1], coerce.admit(holder, path[-1], entry, len(path) - 1))
    return root


def densified(node: N, fn: Callable[[Tensor], Tensor]) -> N:
    """Read a tree into dense containers, passing each tensor through `fn`."""
    if node._is_non_tensor_:
        return node._map_(fn)
    entries: dict[str, Entry] = {
        key: densified(entry, fn) if isinstance(entry, Node) else fn(entry)
        for key, entry in node._read_all_().items()
    }
    return node._wrap_(like(node, entries))


def reallocated(
    node: N,
    shape: Shape,
    skip: int,
    make: Callable[[Tensor, Shape, int], Tensor] | None,
    reason: Reason,
    empty_lazy: bool = False,
) -> N:
    """The same tree with `shape` in place of the first `skip` dimensions.

    `make(tensor, shape, skip)` gives each new tensor. Without it the tensors are left out.
    """
    batch = shape + node._shape_[skip:]
    if isinstance(node, NonTensorNode):
        blank = (
            non_tensor.resized(node, batch)
            if node._is_single_()
            else non_tensor.single(None, batch)
        )
        return blank._copy_()  # type: ignore[return-value]  # The labels share one interface.
    if node._members_ is not None and node._stack_dim_ >= skip:
        members = [reallocated(m, shape, skip, make, reason, empty_lazy) for m in node._members_]
        return node._wrap_(build.lazy(members, node._stack_dim_ - skip + len(shape), None), reason)
    if node._members_ is not None and empty_lazy and batch:
        hollow: list[Node] = [
            build.dense({}, batch[1:], node._device_, None) for _ in range(batch[0])
        ]
        return node._wrap_(build.lazy(hollow, 0, None), Reason.SHELL)
    entries: dict[str, Entry] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, NonTensorNode) and not entry._is_single_():
            entries[key] = non_tensor.single(
                node._filler_(key, entry), shape + entry._shape_[skip:]
            )
        elif isinstance(entry, Node):
            entries[key] = reallocated(entry, shape, skip, make, reason, empty_lazy)
        elif make is not None:
            entries[key] = make(entry, shape, skip)
    return node._wrap_(build.dense(entries, batch, node._device_, None), reason)
