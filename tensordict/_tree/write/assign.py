"""Binding and removing entries. Every write is validated in full before any of it is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tensordict._core import errors
from tensordict._core.entries import stacked
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.errors import DimensionError
from tensordict._core.keys import KeyTree
from tensordict._core.locking import lock
from tensordict._core.node import Changes, Entry, N, Node, Plan, Route, unwrapped
from tensordict._core.types import IsLeaf, KeyPath, Value
from tensordict._tree import structure, walk
from tensordict._tree.nesting import level
from tensordict._tree.split import unbind
from tensordict._tree.write import coerce
from tensordict._tree.write.at_once import write_at_once
from tensordict._tree.write.rows import Missing, RowWriter, nested_under, write_whole_entry


def set_entry(
    node: Node,
    path: KeyPath,
    value: Value,
    route: Route = Route.SET,
    inplace: bool = False,
    non_blocking: bool = False,
) -> None:
    """Store a value, and make the containers that lead to it."""
    if inplace and not non_blocking and write_at_once(node, path, ..., value):
        return None
    if inplace and walk.has(node, path):
        return write_whole_entry(node, path, value, Missing.CREATE, non_blocking)
    if type(value) is Tensor:  # One entry that plainly fits needs no plan.
        holder = node if len(path) == 1 else walk.owner_of(node, path) if node._is_dense_ else None
        if holder is not None and holder._takes_(path[-1], value):
            return holder._bind_(path[-1], value)
    if non_blocking:
        value = _moved(value, node, non_blocking)
    if node._is_dense_ and len(path) == 1 and not node._locked_:  # Nor does one that is admitted.
        return node._change_({path[0]: node._admit_(path[0], value, route)})
    return node._transact_(lambda plan: plan_set(plan, node, path, value, route))


def plan_set(
    plan: Plan, node: Node, path: KeyPath, value: Value, route: Route, at: int = 0
) -> None:
    """Validate the binding of `value` at the parts of `path` from `at` on."""
    key = path[at]
    if at + 1 < len(path) and at == 0 and len(path) - 1 + level(unwrapped(node)) > errors.MAX_DEPTH:
        raise errors.too_deep(key)
    members = node._members_
    if members is not None and (at + 1 < len(path) or _one_for_each(node, value)):
        if node._locked_ and walk.child_of(node, key) is None:
            raise errors.locked([key])
        if not _one_for_each(node, value):
            value = stacked.member_parts(coerce.admit(node, path[-1], value), node)
        for member, part in zip(stacked.members_of(node), value, strict=True):
            plan_set(plan, member, path, part, route, at)
    elif at + 1 == len(path):
        plan_changes(plan, node, {key: node._admit_(key, value, route)})
    elif (child := walk.child_of(node, key)) is not None:
        try:
            plan_set(plan, child, path, value, route, at + 1)
        except RuntimeError as error:
            errors.place_under(error, (key,))
            raise
    elif node._has_(key):
        raise walk.leaf_in_the_way(path[: at + 1], path)
    else:
        branch = coerce.admit(node, key, nested_under(path[at + 1 :], value), at)
        own = branch if node._is_dense_ else node._admit_(key, branch, route)
        plan_changes(plan, node, {key: own})


def plan_changes(plan: Plan, node: Node, changes: Changes, check: bool = True) -> None:
    """Add the binding or removal of entries that already fit `node`."""
    (node._check_changes_ if check else node._check_values_)(changes)
    if node._members_ is None:
        plan.append((node._change_, changes))
        return
    holders = stacked.holders(unwrapped(node))
    for key, entry in changes.items():
        parts = [None] * len(holders) if entry is None else stacked.dealt(node, entry)
        for holder, part in zip(holders, parts, strict=True):
            if type(part) is Tensor and holder._takes_(key, part):
                plan.append((holder._bind_, key, part))
            else:
                own = None if part is None else holder._admit_(key, part, Route.ADOPT)
                plan_changes(plan, holder, {key: own}, check)


def plan_delete(plan: Plan, node: Node, path: KeyPath) -> bool:
    """Add the removal of an entry, from each member that has it. Say whether there is one."""
    key, rest, found = path[0], path[1:], False
    for holder in stacked.holders(node):
        if rest:
            child = walk.child_of(holder, key)
            found |= child is not None and plan_delete(plan, child, rest)
        elif holder._has_(key):
            if node._locked_ and holder is not node:
                raise errors.locked(path)
            plan_changes(plan, holder, {key: None})
            found = True
    return found


def delete(node: Node, path: KeyPath) -> None:
    """Remove an existing entry."""
    holder = walk.owner_of(node, path) if node._is_dense_ else None
    if holder is not None and holder._is_dense_ and not holder._locked_ and holder._has_(path[-1]):
        holder._delete_(path[-1])  # As in `set_entry`.
        return

    def make_plan(plan: Plan) -> None:
        if not plan_delete(plan, node, path) and (path[1:] or path[0] not in node._unset_fields_()):
            raise walk.not_found(node, path)

    node._transact_(make_plan)


def rebind(node: Node, source: Node | Mapping[Any, Value]) -> bool:
    """The short path of `update`, for dense trees of leaves that fit. Say if it applied."""
    found: list[tuple[dict[str, Entry], dict[str, Entry]]] = []
    if not _match(node, source, found):
        return False
    for entries, tensors in found:
        entries.update(tensors)
    return True


def _match(node: Node, source: Value, found: list[tuple[Any, dict[str, Entry]]]) -> bool:
    store = node if node._source_ is None else node._source_
    if not store._is_dense_ or store._locked_:
        return False
    trusted = False  # Whether whatever the source holds is known to fit.
    if type(source) is not dict:
        if not isinstance(source, Node):
            return False
        given = source if source._source_ is None else source._source_
        if not given._is_dense_ or given._shape_ != store._shape_:
            return False
        same_device = store._device_ is None or store._device_ == given._device_
        trusted = same_device and (store is node or node._trusts_(source))
        source = given._entries_
    leaves: dict[str, Entry] = {}
    for key, value in source.items():
        if type(value) is Tensor and (trusted or (type(key) is str and node._takes_(key, value))):
            leaves[key] = value
        elif not (trusted and isinstance(value, Node) and value._is_leaf_):
            child: Any = store._entries_.get(key)  # Any: a dense one is told by exact type.
            if type(child) is not type(node) or store is not node:
                child = walk.child_of(node, key) if type(key) is str else None
            if child is None or not _match(child, value, found):
                return False
        else:
            leaves[key] = value
    found.append((store._entries_, leaves))
    return True


class Update:
    """One call of `update`: merges a dict or a container into a container."""

    __slots__ = (
        "clone",
        "dict_route",
        "ignore_lock",
        "inplace",
        "is_leaf",
        "non_blocking",
        "plan",
        "resizes",
    )

    def __init__(
        self,
        clone: bool = False,
        inplace: bool = False,
        non_blocking: bool = False,
        is_leaf: IsLeaf | None = None,
        resizes: bool = False,
        ignore_lock: bool = False,
    ) -> None:
        self.plan: Plan = []
        self.dict_route = Route.MERGE
        self.clone = clone
        self.inplace = inplace
        self.non_blocking = non_blocking
        self.is_leaf = is_leaf
        self.resizes = resizes
        self.ignore_lock = ignore_lock

    def run(
        self, node: Node, source: Node | Mapping[Any, Value], keys: KeyTree | None = None
    ) -> None:
        """Validate the whole update, then make it."""

        def make_plan(plan: Plan) -> None:
            self.plan = plan
            if node._is_leaf_:
                RowWriter(plan, Missing.RAISE).container(node, None, source, ())
            else:
                self._merge(node, source, keys, ())

        node._transact_(make_plan)
        if self.ignore_lock and node._locked_:
            lock(node)

    def _merge(
        self, node: Node, source: Node | Mapping[Any, Value], keys: KeyTree | None, path: KeyPath
    ) -> None:
        items: Mapping[str, Value]
        if isinstance(source, Node):
            shape, given = node._shape_, source._shape_
            if given != shape and given[: len(shape)] != shape[: len(given)]:
                return self._resize(node, source, path)
            if node._members_ is not None:
                return self._merge_members(node, source, keys, path)
            if source._members_ is not None:
                partial = [k for k in stacked.partial_keys(source) if keys is None or k in keys]
                source = structure.without(source, partial, path)
            items, route = _chosen_entries(source, keys), Route.ADOPT
            # Then the tensors of the source are known to fit.
            trusted = (
                given == shape
                and node._source_ is None
                and (node._device_ is None or node._device_ == source._device_)
                and not (self.inplace or self.clone)
            )
        elif isinstance(source, Mapping):
            items, route, trusted = coerce.grouped(source), self.dict_route, False
        else:
            raise TypeError(f"Expected a container or a dict, but got a {type(source).__name__}.")
        changes: dict[str, Entry | None] = {}
        if self.inplace and keys is None and self.is_leaf is None:
            writer = RowWriter(self.plan, Missing.CREATE, self.non_blocking)
            items = writer.bulk(node, None, items, None)
        for key, value in items.items():
            if trusted and type(value) is Tensor:
                changes[key] = value
            elif keys is None or key in keys:
                self._item(node, key, value, route, keys and keys[key], path, changes)
        if changes:
            plan_changes(self.plan, node, changes, not self.ignore_lock)
        return None

    def _item(
        self,
        node: Node,
        key: str,
        value: Value,
        route: Route,
        keys: KeyTree | None,
        path: KeyPath,
        changes: dict[str, Entry | None],
    ) -> None:
        branch = not value._is_leaf_ if isinstance(value, Node) else isinstance(value, Mapping)
        if branch and not (self.is_leaf and self.is_leaf(type(value))):
            child = walk.child_of(node, key)
            if child is not None and not self.inplace and _needs_members(child, value):
                # A dense child cannot take the entries of unlike members, so a stack replaces it.
                members = unbind(coerce.shallow_copy(unwrapped(child)), value._stack_dim_)
                child = changes[key] = child._wrap_(stacked.restacked(value, list(members)))
            if child is not None:
                return None if child is value else self._merge(child, value, keys, (*path, key))
            if keys is not None:
                whole = value if isinstance(value, Node) else coerce.admit(node, key, value)
                assert isinstance(whole, Node)
                value = _only(whole, keys)
        if self.inplace and node._has_(key) and value is not None:
            writer = RowWriter(self.plan, Missing.CREATE, self.non_blocking)
            return writer.container(node, None, {key: value}, path)
        entry = node._admit_(key, _moved(value, node, self.non_blocking), route)
        if self.clone and entry is not None:
            entry = entry._map_(clone_tensor) if isinstance(entry, Node) else entry.clone()
        changes[key] = entry
        return None

    def _merge_members(self, node: Node, source: Node, keys: KeyTree | None, path: KeyPath) -> None:
        if len(source._shape_) < len(node._shape_):
            source = coerce.fit_child(node, path[-1] if path else "source", source)
        for position, member in enumerate(walk.members_of(node)):
            part = walk.member_part(source, node, position)
            if unwrapped(part) is not unwrapped(member):
                self._merge(member, part, keys, path)

    def _resize(self, node: Node, source: Node, path: KeyPath) -> None:
        """Take over the batch size of a source that replaces every entry."""
        place = errors.show_place(path)
        problem = (
            f"update() got batch size {list(source._shape_)}{place}, but the destination has "
            f"{list(node._shape_)}."
        )
        if not self.resizes:
            raise DimensionError(f"{problem} Pass update_batch_size=True to take it over.")
        left = [p for p, _ in walk.walk(node, leaves_only=True) if not walk.has(source, p)]
        if left:
            raise DimensionError(
                f"{problem} The source must replace {errors.show_key(left[0])} too."
            )
        if self.clone:
            source = source._map_(clone_tensor)
        device = node._device_
        copy = source._map_(lambda tensor: tensor.to(device), device is None, device)
        plan_overwrite(self.plan, node, copy, not self.ignore_lock)


def _needs_members(child: Node, value: Value) -> bool:
    """Whether the source is a stack of unlike members, and the destination has none."""
    if not isinstance(value, Node) or value._members_ is None or child._members_ is not None:
        return False
    ndim = value._stack_dim_ + 1
    return child._shape_[:ndim] == value._shape_[:ndim] and not stacked.is_regular(value)


def plan_overwrite(plan: Plan, node: Node, result: Node, check: bool = True) -> None:
    """Add steps that give `node` the layout and entries of `result`, keeping nested objects."""
    if node._members_ is not None:
        return _overwrite_members(plan, node, result, check)
    entries = result._read_all_()
    changes: dict[str, Entry | None] = {key: None for key in node._keys_() if key not in entries}
    for key, entry in entries.items():
        old, new = walk.child_of(node, key), walk.as_child(entry)
        if old is not None and new is not None and type(unwrapped(old)) is type(unwrapped(new)):
            if old is not new:
                plan_overwrite(plan, old, new, check)
        elif key not in node._keys_() or node._describe_(key) is not entry:
            changes[key] = entry
    if changes:
        (node._check_changes_ if check else node._check_values_)(changes)
    plan.append((node._set_layout_, result._shape_, result._device_, result._names_))
    plan.append((node._change_, changes))
    return None


def overwrite(node: Node, result: Node, check: bool = True) -> None:
    """The `inplace=True` form of an operation: `node` becomes its `result`."""
    if result is not node:
        plan: Plan = []
        plan_overwrite(plan, node, result, check)
        node._commit_(plan)


def in_place_or_new(node: N, result: N, inplace: bool) -> N:
    """What an operation with an `inplace` option returns: `result`, or `node` made into it."""
    if inplace:
        overwrite(node, result)
    return node if inplace else result


def _overwrite_members(plan: Plan, node: Node, result: Node, check: bool) -> None:
    members, dim = node._members_ or [], node._stack_dim_
    if len(result._shape_) <= dim:
        raise DimensionError(
            f"A lazy stack along dimension {dim} cannot have batch size {list(result._shape_)}."
        )
    parts = [
        unwrapped(walk.member_part(unwrapped(result), node, i)) for i in range(result._shape_[dim])
    ]
    if len(parts) == len(members):
        for member, part in zip(members, parts, strict=True):
            plan_overwrite(plan, member, part, check)
    elif check and node._locked_:
        raise errors.locked(node._keys_())
    else:
        plan.append((members.__setitem__, slice(None), parts))
    plan.append((node._set_layout_, result._shape_, result._device_, result._names_))


def _chosen_entries(source: Node, keys: KeyTree | None) -> Mapping[str, Entry]:
    if keys is None:
        return source._read_all_()
    return {key: source._read_(key) for key in source._keys_() if key in keys}


def _only(node: Node, keys: KeyTree) -> Node:
    """A shallow copy with just these keys."""
    copy = coerce.shallow_copy(node)
    for path, _ in list(walk.walk(copy, children_first=True)):
        branch: KeyTree | None = keys
        for part in path:
            if branch is not None and part not in branch:
                delete(unwrapped(copy), path)
                break
            branch = branch and branch[part]
    return copy


def _moved(value: Value, node: Node, non_blocking: bool) -> Value:
    if non_blocking and isinstance(value, Tensor) and node._device_ is not None:
        return value.to(node._device_, non_blocking=True)
    return value


def _one_for_each(node: Node, value: Value) -> bool:
    """Whether a list gives each member of a lazy stack its own value, whatever their shapes."""
    if not isinstance(value, list) or len(value) != len(node._members_ or ()):
        return False
    kinds = (
        (Tensor, Node, str) if node._stack_dim_ == 0 and len(node._shape_) > 1 else (Tensor, Node)
    )
    return all(isinstance(item, kinds) for item in value)


def move(node: Node, old: KeyPath, new: KeyPath) -> None:
    """Rename an existing entry. One key may lead through the other."""
    holder = walk.owner_of(node, old) if node._is_dense_ else None
    if holder is not None and holder._is_dense_ and old[:-1] == new[:-1]:
        entry = holder._entries_[old[-1]]
        if type(entry) is Tensor and holder._takes_(new[-1], entry):  # As in `set_entry`.
            return holder._change_({new[-1]: entry, old[-1]: None})

    def plan_moves(plan: Plan) -> None:
        for each in stacked.holders(node):
            _plan_move(plan, each, old, new)

    return node._transact_(plan_moves)


def _plan_move(plan: Plan, node: Node, old: KeyPath, new: KeyPath) -> None:
    entry = walk.fetch(node, old)
    if new[: len(old)] == old:
        holder = walk.holder_of(node, old)
        plan_set(
            plan, node, old, coerce.admit(holder, old[-1], {new[len(old) :]: entry}), Route.ADOPT
        )
        return
    plan_set(plan, node, new, entry, Route.ADOPT)
    if old[: len(new)] != new:
        plan_delete(plan, node, old)
