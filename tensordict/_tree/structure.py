"""Containers with other keys, or none, around the same leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from tensordict._core import build, deprecations, errors
from tensordict._core.entries.stacked import (
    each_holder,
    every_key,
    is_stack,
    is_unlike,
    members_of,
    partial_keys,
)
from tensordict._core.entries.stacked import restacked as restacked
from tensordict._core.keys import KeyTree, key_tree
from tensordict._core.node import Described, Entry, N, Node, Reason, as_child, kind_of, unwrapped
from tensordict._core.types import IsLeaf, KeyPath, Shape
from tensordict._tree import walk
from tensordict._tree.rebuild import Others, Rebuild
from tensordict._tree.write import coerce


def like(node: Node, entries: dict[str, Entry]) -> Node:
    """A dense container with the layout of `node`."""
    return build.dense(entries, node._shape_, node._device_, node._names_)


def select(
    node: N, keys: KeyTree, strict: bool, reason: Reason = Reason.REBUILD, prefix: KeyPath = ()
) -> N:
    """Keep these keys."""
    if node._is_dense_:  # An environment does this at each step.
        return node._wrap_(_selected(node, keys, strict, reason, prefix), reason)
    return each_holder(node, reason, _selected, keys, strict, reason, prefix)


def _selected(node: Node, keys: KeyTree, strict: bool, reason: Reason, prefix: KeyPath) -> Node:
    entries: dict[str, Entry] = {}
    present = node._entries_
    for key, below in keys.items():
        entry = present.get(key)
        if below is not None and entry is not None:
            child = as_child(entry)
            if child is None and strict:
                raise walk.leaf_in_the_way((*prefix, key), (*prefix, key, next(iter(below))))
            entry = None if child is None else select(child, below, strict, reason, (*prefix, key))
        if entry is not None:
            entries[key] = entry
        elif strict and key not in node._unset_fields_():
            raise walk.not_found(node, (key,), prefix)
    return build.dense(entries, node._shape_, node._device_, node._names_)


def exclude(node: N, keys: KeyTree) -> N:
    """Drop these keys, where they exist."""
    if node._is_dense_:  # As in `select`.
        return node._wrap_(_excluded(node, keys))
    return each_holder(node, Reason.REBUILD, _excluded, keys)


def _excluded(node: Node, keys: KeyTree) -> Node:
    store = node if node._source_ is None else node._source_
    if store._is_dense_:
        entries = dict(store._entries_)
    else:  # What is dropped is not read.
        entries = {key: node._read_(key) for key in node._keys_() if keys.get(key, {}) is not None}
    for key, below in keys.items():
        if below is None:
            entries.pop(key, None)
        elif (child := walk.child_of(node, key)) is not None:
            entries[key] = exclude(child, below)
    return build.dense(entries, store._shape_, store._device_, store._names_)


class _Filter(Rebuild):
    def __init__(self, keep: Callable[[Entry], bool], reason: Reason) -> None:
        self.keep, self.reason = keep, reason

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry | None:
        return entry if self.keep(entry) else None

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Others) -> Entry | None:
        return self.leaf(holder, path, self.whole(entry), others)


def filtered(node: N, keep: Callable[[Entry], bool], reason: Reason = Reason.REBUILD) -> N:
    """Keep, at every level, the entries that pass. A child is judged after its own entries."""
    return _Filter(keep, reason).whole(node)


def without_empty(node: N) -> N:
    """Drop the nested containers that hold nothing."""
    return filtered(node, lambda entry: not (isinstance(entry, Node) and walk.is_empty(entry)))


class _Skeleton(Rebuild):
    reads, reason = False, Reason.SHELL

    def __init__(self, keep_values: bool) -> None:
        self.keep_values = keep_values

    def leaf(self, holder: Node, path: KeyPath, entry: Described, others: Others) -> Entry | None:
        if type(entry) is Tensor or not self.keep_values or walk.is_tensor(entry):
            return None
        values = holder._read_(path[-1])
        assert isinstance(values, Node)
        return kind_of(values).carried(values)


def skeleton(node: N, keep_values: bool) -> N:
    """The nested containers without their tensors, and with or without non-tensor values."""
    return _Skeleton(keep_values).whole(node)


def flatten_keys(node: Node, separator: str, is_leaf: IsLeaf | None) -> Node:
    """Join the parts of each nested key."""
    if node._is_dense_:
        return node._wrap_(_flattened(node, separator, is_leaf))
    return each_holder(unwrapped(node), Reason.REBUILD, _flattened, separator, is_leaf)


def _flattened(node: Node, separator: str, is_leaf: IsLeaf | None) -> Node:
    entries: dict[str, Entry] = {}
    _flatten_into(entries, node, "", separator, is_leaf)
    return like(node, entries)


def _flatten_into(
    entries: dict[str, Entry], node: Node, prefix: str, separator: str, is_leaf: IsLeaf | None
) -> None:
    for key, entry in node._read_all_().items():
        name = prefix + key
        if (
            type(entry) is not Tensor
            and isinstance(entry, Node)
            and not (entry._is_leaf_ or (is_leaf and is_leaf(type(entry))))
        ):
            _flatten_into(entries, entry, name + separator, separator, is_leaf)
        elif name in entries:
            raise KeyError(
                f"Two entries would both be flattened to {name!r}. Use another separator."
            )
        else:
            entries[name] = entry


def unflatten_keys(node: Node, separator: str) -> Node:
    """Split each key of the top level into a nested key. All nested containers are new."""
    return each_holder(unwrapped(node), Reason.REBUILD, _unflattened, separator)


def _unflattened(node: Node, separator: str) -> Node:
    placed = [
        (tuple(key.split(separator)), e if type(e) is Tensor else _new_if_child(e))
        for key, e in node._read_all_().items()
    ]
    return assemble(node, placed)


def _new_if_child(entry: Entry) -> Entry:
    child = as_child(entry)
    return entry if child is None else coerce.shallow_copy(child)


def rename(node: Node, mapping: Mapping[KeyPath, KeyPath], strict: bool) -> Node:
    """Move entries to new keys, all at once, so that keys may be swapped."""
    return each_holder(unwrapped(node), Reason.REBUILD, _renamed, mapping, strict)


def _renamed(node: Node, mapping: Mapping[KeyPath, KeyPath], strict: bool) -> Node:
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
        if not (child._is_tensorclass_ or len(every_key(child))):
            node._delete_(path[0])


def assemble(model: Node, placed: list[tuple[KeyPath, Entry]]) -> Node:
    """Build a tree with the layout of `model` from entries that fit it, and their paths."""
    root = like(model, {})
    children = [path for path, e in placed if type(e) is not Tensor and as_child(e) is not None]
    shared: set[KeyPath] = set()
    if children:  # One that other paths lead through goes first, as a copy that can take them.
        shared = {path[:n] for path, _ in placed for n in range(1, len(path))} & set(children)
        placed = sorted(placed, key=lambda item: (0, len(item[0])) if item[0] in shared else (1, 0))
    made: dict[KeyPath, Node] = {(): root}
    for path, entry in placed:
        key, above = path[-1], path[:-1]
        holder = made.get(above)
        if holder is None:
            holder = _holder_at(made, above, path)
        if key in holder._entries_:
            if path in made:
                raise walk.leaf_in_the_way(path, next(p for p, _ in placed if p[:-1] >= path))
            raise KeyError(f"Two entries would both have the key {errors.show_key(path)}.")
        if shared or type(entry) is not Tensor:
            entry = _new_if_child(entry) if path in shared else entry
            holder._bind_(key, coerce.admit(holder, key, entry, len(above)))
        else:
            holder._entries_[key] = entry  # type: ignore[index]  # It was made here, and is dense.
    return root


def _holder_at(made: dict[KeyPath, Node], above: KeyPath, path: KeyPath) -> Node:
    """Find or make the containers that lead to `path`."""
    if len(above) > errors.MAX_DEPTH:
        raise errors.too_deep(path[0])
    key, parent = above[-1], made.get(above[:-1])
    if parent is None:
        parent = _holder_at(made, above[:-1], path)
    child: Node | None
    if parent._has_(key):
        child = walk.child_of(parent, key)
    else:
        child = build.dense({}, parent._shape_, parent._device_, parent._names_)
        parent._bind_(key, child)
    if child is None:
        raise walk.leaf_in_the_way(above, path)
    made[above] = child
    return child


class _Densify(Rebuild):
    def __init__(self, fn: Callable[[Tensor], Tensor], common_keys: bool) -> None:
        self.fn, self.common_keys = fn, common_keys

    def for_plain(self, node: Node, others: Others) -> Callable[..., Tensor]:
        return self.fn

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry:
        return self.fn(entry) if isinstance(entry, Tensor) else entry._map_(self.fn)

    def alone(self, leaf: N) -> N:
        return leaf._map_(self.fn)

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        # A field that is left out would read as None, as if no member had set it.
        if self.common_keys and node._source_ is None:
            node = without(node, partial_keys(node), path)
        return self.level(node, others, path)


def without(stack: Node, partial: list[str], path: KeyPath) -> Node:
    """Drop keys that only some members have, and that a dense container has no rows for."""
    if not partial:
        return stack
    deprecations.warn(
        UserWarning,
        f"Only some members of the lazy stack{errors.show_place(path)} have {sorted(partial)}, so "
        "the dense container leaves them out. To keep them, set them in every member or use "
        "densify().",
    )
    return exclude(unwrapped(stack), dict.fromkeys(partial))


def densified(node: N, fn: Callable[[Tensor], Tensor], common_keys: bool = False) -> N:
    """Read a tree into dense containers, passing each tensor through `fn`.

    A key that only some members of a lazy stack have raises. With `common_keys` it warns, unless
    the stack is typed.
    """
    return _Densify(fn, common_keys).whole(node)


class _Reallocate(Rebuild):
    def __init__(
        self,
        shape: Shape,
        skip: int,
        make: Callable[[Tensor, Shape], Tensor] | None,
        reason: Reason,
        empty_lazy: bool,
    ) -> None:
        self.shape, self.skip, self.make = shape, skip, make
        self.reason, self.empty_lazy = reason, empty_lazy

    def batch(self, node: Node) -> Shape:
        return self.shape + node._shape_[self.skip :]

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry | None:
        if isinstance(entry, Tensor):
            return self.make and kind_of(entry).resized(entry, self.skip, self.shape, self.make)
        kind = kind_of(entry)
        if kind.is_constant(entry):
            return kind.carried(kind.rebatched(entry, self.batch(entry)))
        filler = holder._filler_(path[-1], entry) if path else None
        return kind.blank(entry, self.batch(entry), (), filler, None)

    def alone(self, leaf: N) -> N | None:
        return self.leaf(leaf, (), leaf, ())  # type: ignore[return-value]  # The labels share one interface.

    def container(
        self, node: Node, entries: dict[str, Entry], others: Others, path: KeyPath
    ) -> Node:
        return build.dense(entries, self.batch(node), node._device_, None)

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        dim, members = node._stack_dim_, members_of(unwrapped(node))
        place = dim - self.skip + len(self.shape)  # Dimensions line up on the right.
        if dim >= self.skip:
            return build.lazy([self.whole(member, (), path) for member in members], place, None)
        if place >= 0 and self.shape[place] == len(members) and is_unlike(node):
            inner = self.shape[:place] + self.shape[place + 1 :]
            each = _Reallocate(inner, self.skip - 1, self.make, self.reason, self.empty_lazy)
            return build.lazy([each.whole(member, (), path) for member in members], place, None)
        return self.level(without(node, partial_keys(node), path), others, path)

    def run(self, node: N, others: Others = (), path: KeyPath = ()) -> N | None:
        batch = self.batch(node)
        if self.empty_lazy and batch and is_stack(node) and node._stack_dim_ < self.skip:
            hollow = [build.dense({}, batch[1:], node._device_, None) for _ in range(batch[0])]
            return node._wrap_(build.lazy(hollow, 0, None), Reason.SHELL)
        return super().run(node, others, path)


def reallocated(
    node: N,
    shape: Shape,
    skip: int,
    make: Callable[[Tensor, Shape], Tensor] | None,
    reason: Reason,
    empty_lazy: bool = False,
) -> N:
    """The same tree with `shape` in place of the first `skip` dimensions.

    `make(tensor, its_new_shape)` gives each new tensor. Without it the tensors are left out.
    """
    return _Reallocate(shape, skip, make, reason, empty_lazy).whole(node)
