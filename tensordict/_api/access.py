"""Reading, writing, listing, choosing and renaming entries by key."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, KeysView, Mapping, Sequence, ValuesView
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, overload

import torch
from torch import Tensor

from tensordict._core import context
from tensordict._core.entries import non_tensor, stacked
from tensordict._core.errors import show_key
from tensordict._core.index import normalize
from tensordict._core.keys import KEY_SEPARATOR, NestedKey, as_key, as_path, key_tree
from tensordict._core.node import Entry, N, Node, Plan, Reason, Route, unwrapped
from tensordict._core.types import NO_DEFAULT, Index, IsLeaf, KeyPath, Value
from tensordict._padding import ragged
from tensordict._tree import structure, walk
from tensordict._tree.linked import unwrap
from tensordict._tree.views import TensorDictItems, TensorDictKeys, TensorDictValues
from tensordict._tree.write import assign, coerce, rows, writeback

if TYPE_CHECKING:
    from tensordict._containers.base import TensorDictBase


# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, str].
Renaming: TypeAlias = Mapping[Any, NestedKey]
KeySet: TypeAlias = Sequence[NestedKey] | Renaming | Callable[[KeyPath, Tensor], bool]


class AccessOps(Node):
    """Reading, writing, listing, choosing and renaming entries by key."""

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        return coerce.admit(self, key, value)

    @overload
    def get(self, key: NestedKey, *, as_list: Literal[True]) -> list[Tensor]: ...
    @overload
    def get(
        self,
        key: NestedKey,
        *,
        as_padded_tensor: Literal[True],
        padding_side: Literal["left", "right"] = "right",
        padding_value: float = 0.0,
    ) -> Tensor: ...
    @overload
    def get(
        self, key: NestedKey, *, as_nested_tensor: Literal[True], layout: torch.layout | None = None
    ) -> Tensor: ...
    @overload
    def get(
        self,
        key: NestedKey,
        default: Value = None,
        *,
        as_list: bool = False,
        as_padded_tensor: bool = False,
        as_nested_tensor: bool = False,
        padding_side: Literal["left", "right"] = "right",
        padding_value: float = 0.0,
        layout: torch.layout | None = None,
    ) -> Value: ...
    def get(
        self,
        key: NestedKey,
        default: Value = None,
        *,
        as_list: bool = False,
        as_padded_tensor: bool = False,
        as_nested_tensor: bool = False,
        padding_side: Literal["left", "right"] = "right",
        padding_value: float = 0.0,
        layout: torch.layout | None = None,
    ) -> Value:
        """Return the entry at `key`, or `default` if there is none.

        A tensordict returns a non-tensor value in its wrapper, and a tensorclass without it.
        The keyword arguments read an entry whose shape differs between the members of a lazy
        stack.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What a missing key gives. `NO_DEFAULT` raises KeyError instead.
            as_list: Return the tensor of each member.
            as_padded_tensor: Return one tensor, padded to the largest shape.
            as_nested_tensor: Return a nested tensor.
            padding_side: Where the padding goes.
            padding_value: What it is made of.
            layout: The layout of the nested tensor. It is jagged by default.
        """
        holder: Node | None = self
        if type(key) is str:
            last = key
        else:
            path = as_path(key)
            holder, last = walk.owner_of(self, path), path[-1]
        if (as_list or as_padded_tensor or as_nested_tensor) and walk.has(self, as_path(key)):
            form = as_list, as_padded_tensor, as_nested_tensor
            return ragged.read(self, as_path(key), *form, padding_side, padding_value, layout)
        entry = None if holder is None else holder._entries_.get(last)
        if type(entry) is torch.Tensor:
            return entry
        if entry is not None and self._source_ is None:
            return entry  # In any wrapper, also if a nested tensorclass holds it.
        value = default if holder is None else holder._present_(last, entry, default)
        if value is NO_DEFAULT:
            raise walk.not_found(self, as_path(key))
        return value

    def get_at(self, key: NestedKey, index: Index, default: Value = None, **form: Value) -> Value:
        """Return `get(key, **form)[index]`. Without such keywords, it reads no other rows."""
        path = as_path(key)
        holder = walk.owner_of(self, path)
        if holder is None or not holder._has_(path[-1]):
            if default is NO_DEFAULT:
                raise walk.not_found(self, path)
            return default
        if form:
            return AccessOps.get(self, key, NO_DEFAULT, **form)[index]
        at = normalize(index, walk.entry_shape(holder._describe_(path[-1])))
        if at.ndim > len(holder._shape_):
            return holder._entries_[path[-1]][at.at]  # type: ignore[index]  # Containers take indices too.
        return holder._read_(path[-1], at)

    def get_non_tensor(self, key: NestedKey, default: Value = NO_DEFAULT) -> Value:
        """Return a non-tensor entry without its wrapper: its value, or a list of its rows."""
        path = as_path(key)
        if default is not NO_DEFAULT and not walk.has(self, path):
            return default
        holder = walk.holder_of(self, path)
        return unwrap(holder, path[-1], holder._read_(path[-1]))

    def set(
        self, key: NestedKey, item: Value, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Store a value under `key`, making the nested containers that lead to it.

        Numbers and arrays become tensors, dicts become containers, and a list of other objects
        gives one to each row. Anything else is kept as `NonTensorData`.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            item: The value. Its shape must start with the batch size.
            inplace: Copy into the existing entry, if there is one, instead of replacing it.
            non_blocking: Let a copy to another device run asynchronously.
        """
        assign.set_entry(self, as_path(key), item, Route.SET, inplace, non_blocking)
        return self

    def set_(self, key: NestedKey, item: Value, *, non_blocking: bool = False) -> Self:
        """Copy a value into an existing entry. This works on a locked container."""
        rows.write_whole_entry(self, as_path(key), item, rows.Missing.RAISE, non_blocking)
        return self

    def set_at_(
        self, key: NestedKey, value: Value, index: Index, *, non_blocking: bool = False
    ) -> Self:
        """Copy a value into the rows at `index` of an existing entry."""
        rows.write_entry(self, as_path(key), index, value, non_blocking)
        return self

    def set_non_tensor(self, key: NestedKey, value: Value) -> Self:
        """Store a value as it is, for the whole batch, even if it is a number or a list."""
        entry = value if _is_leaf_class(type(value)) else non_tensor.single(value, ())
        assign.set_entry(self, as_path(key), entry, Route.ADOPT)
        return self

    def setdefault(self, key: NestedKey, default: Value, inplace: bool = False) -> Value:
        """Return the entry at `key`, after storing `default` there if there was none."""
        path = as_path(key)
        if not walk.has(self, path):
            assign.set_entry(self, path, default, Route.ADOPT, inplace)
        return AccessOps.get(self, path)

    def create_nested(self, key: NestedKey) -> Self:
        """Store an empty container under `key`."""
        path = as_path(key)
        assign.set_entry(self, path, coerce.admit(self, path[-1], {}), Route.ADOPT)
        return self

    def pop(self, key: NestedKey, default: Value = NO_DEFAULT) -> Value:
        """Remove an entry and return it. Without a default, a missing key raises KeyError."""
        path = as_path(key)
        holder = walk.owner_of(self, path)
        if holder is not None and holder._has_(path[-1]):
            entry = holder._take_(path[-1])
            assign.delete(self, path)
            return entry
        if default is NO_DEFAULT and not (len(path) == 1 and path[0] in self._unset_fields_()):
            raise walk.not_found(self, path)
        return None if default is NO_DEFAULT else default

    def popitem(self) -> tuple[str, Value]:
        """Remove the last entry, and return its key and the entry."""
        keys = list(self._keys_())
        if not keys:
            raise KeyError(f"popitem() found no entry in this {type(self).__name__}.")
        return keys[-1], AccessOps.pop(self, keys[-1])

    def del_(self, key: NestedKey) -> Self:
        """Remove an entry."""
        assign.delete(self, as_path(key))
        return self

    def __delitem__(self, key: NestedKey) -> None:
        assign.delete(self, as_path(key))

    def clear(self) -> Self:
        """Remove every entry."""

        def make_plan(plan: Plan) -> None:
            for holder in stacked.holders(self):
                if removed := dict.fromkeys(holder._keys_()):
                    assign.plan_changes(plan, holder, removed)

        self._transact_(make_plan)
        return self

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move an entry to another key. With `safe`, an entry already there raises KeyError."""
        old, new = as_path(old_key), as_path(new_key)
        walk.holder_of(self, old)
        if safe and walk.has(self, new):
            raise KeyError(f"key {show_key(new)} is already present in this {type(self).__name__}.")
        if old != new:
            assign.move(self, old, new)
        return self

    def __contains__(self, key: object) -> bool:
        """Whether there is an entry at a key, which may be nested."""
        return self._has_(key) if type(key) is str else walk.has(self, as_path(key))

    @overload
    def keys(
        self,
        include_nested: Literal[False] = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> KeysView[str]: ...
    @overload
    def keys(
        self,
        include_nested: bool,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> KeysView[NestedKey]: ...
    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> KeysView[Any]:  # Any: see the overloads.
        """Return a view of the keys. A lazy stack lists those that all its members have.

        Args:
            include_nested: List the keys of nested containers too, as tuples.
            leaves_only: List only leaves, which by default are the tensors.
            is_leaf: Says, from the class of an entry, whether it is a leaf.
            sort: Sort the keys.
        """
        view = TensorDictKeys()
        view.node = self
        chosen = include_nested or leaves_only or is_leaf or sort
        return view.choosing(include_nested, leaves_only, is_leaf, sort) if chosen else view

    @overload
    def items(
        self,
        include_nested: Literal[False] = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> ItemsView[str, Value]: ...
    @overload
    def items(
        self,
        include_nested: bool,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> ItemsView[NestedKey, Value]: ...
    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> ItemsView[Any, Value]:  # Any: see the overloads.
        """Return a view of the keys and their entries. The arguments are those of `keys`."""
        view = TensorDictItems()
        view.node = self
        chosen = include_nested or leaves_only or is_leaf or sort
        return view.choosing(include_nested, leaves_only, is_leaf, sort) if chosen else view

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: IsLeaf | None = None,
        *,
        sort: bool = False,
    ) -> ValuesView[Value]:
        """Return a view of the entries. The arguments are those of `keys`."""
        view = TensorDictValues()
        view.node = self
        chosen = include_nested or leaves_only or is_leaf or sort
        return view.choosing(include_nested, leaves_only, is_leaf, sort) if chosen else view

    @property
    def sorted_keys(self) -> list[str]:
        """The keys of this level, sorted."""
        return sorted(self._keys_())

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[NestedKey, Value], ...]:
        """Return the key and the wrapper of each non-tensor entry."""
        found = walk.listed(self, include_nested)
        return tuple(
            [
                (as_key(path), holder._read_(path[-1]))
                for path, holder, entry in found
                if type(entry) is not Tensor and _is_leaf_class(walk.class_of(entry))
            ]
        )

    def is_non_tensor(self, key: NestedKey) -> bool:
        """Say whether the entry at `key` holds non-tensor values."""
        return _is_leaf_class(AccessOps.entry_class(self, key))

    def entry_class(self, key: NestedKey) -> type:
        """Return the class of an entry, without reading it."""
        path = as_path(key)
        return walk.class_of(walk.holder_of(self, path)._describe_(path[-1]))

    def get_item_shape(self, key: NestedKey) -> torch.Size:
        """Return the shape of an entry, without reading it. Sizes that vary by row are -1."""
        path = as_path(key)
        return torch.Size(walk.entry_shape(walk.holder_of(self, path)._describe_(path[-1])))

    def is_empty(self) -> bool:
        """Say whether there is no tensor and no non-tensor value, at any level."""
        return walk.is_empty(self)

    @overload
    def select(  # type: ignore[overload-overlap]  # A tensorclass is no TensorDictBase.
        self,
        *keys: NestedKey,
        inplace: bool = False,
        strict: bool = True,
        as_tensordict: Literal[False] = False,
    ) -> Self: ...
    @overload
    def select(
        self, *keys: NestedKey, inplace: bool = False, strict: bool = True, as_tensordict: bool
    ) -> TensorDictBase: ...
    def select(
        self,
        *keys: NestedKey,
        inplace: bool = False,
        strict: bool = True,
        as_tensordict: bool = False,
    ) -> Node:
        """Keep only these keys.

        Args:
            *keys: The keys to keep.
            inplace: Remove the others from this container, and return it.
            strict: Raise KeyError for a missing key, instead of passing over it.
            as_tensordict: Return a tensordict, even from a tensorclass.
        """
        if inplace:
            kept = structure.select(self, key_tree(keys), strict, Reason.SHELL)
            self._transact_(lambda plan: _plan_keep(plan, self, kept))
            return unwrapped(self) if as_tensordict else self
        if as_tensordict:
            return unwrapped(structure.select(self, key_tree(keys), strict, Reason.SHELL))
        return structure.select(self, key_tree(keys), strict)

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> Self:
        """Drop these keys, passing over any that are missing."""
        if not inplace:
            return structure.exclude(self, key_tree(keys)) if keys else coerce.shallow_copy(self)
        _remove(self, [as_path(key) for key in keys])
        return self

    def split_keys(
        self,
        *key_sets: KeySet,
        inplace: bool = False,
        default: Value = NO_DEFAULT,
        strict: bool = True,
        reproduce_struct: bool = False,
    ) -> tuple[Self, ...]:
        """Deal the entries out to one container for each set, and a last one for the rest.

        Args:
            *key_sets: Each is a list of keys, a dict from old keys to new ones, or a test of the
                path and the value of each tensor. A set takes from what earlier ones left.
            inplace: Remove the chosen entries from this container, and return it as the last.
            default: With `strict=False`, the value for a missing key.
            strict: Raise KeyError for a missing key.
            reproduce_struct: Give every result all the nested containers, even empty ones.
        """
        rest = coerce.shallow_copy(unwrapped(self))
        parts: list[Node] = []
        taken: list[KeyPath] = []
        for key_set in key_sets:
            moves = _moves(rest, key_set)
            part = structure.rename(structure.select(rest, key_tree(moves), strict), moves, False)
            if default is not NO_DEFAULT and default is not None:
                for old, new in moves.items():
                    if not walk.has(rest, old):
                        assign.set_entry(part, new, default)
            parts.append(
                _with_skeleton(self, part) if reproduce_struct else structure.without_empty(part)
            )
            rest = structure.exclude(rest, key_tree(moves))
            taken += moves
        if inplace:
            _remove(self, taken)
            if not reproduce_struct:
                AccessOps.filter_empty_(self)
        last = (
            self
            if inplace
            else self._wrap_(rest if reproduce_struct else structure.without_empty(rest))
        )
        return (*[self._wrap_(part) for part in parts], last)

    def separates(
        self,
        *keys: NestedKey,
        default: Value = NO_DEFAULT,
        strict: bool = True,
        filter_empty: bool = True,
    ) -> Self:
        """Remove these entries, and return them in a new container.

        Args:
            *keys: The keys to take.
            default: The value for a missing key.
            strict: Without a default, raise KeyError for a missing key instead of storing None.
            filter_empty: Also remove the nested containers that are left empty.
        """
        paths = [as_path(key) for key in keys]
        taken = structure.select(unwrapped(self), key_tree(paths), strict and default is NO_DEFAULT)
        for path in paths:
            if not walk.has(taken, path):
                filler = non_tensor.single(None, ()) if default is NO_DEFAULT else default
                assign.set_entry(taken, path, filler, Route.ADOPT)
        _remove(self, paths)
        if filter_empty:
            AccessOps.filter_empty_(self)
        return self._wrap_(taken)

    def rename_keys(self, mapping: Renaming, *, strict: bool = True) -> Self:
        """Return a container with entries under new keys. All move at once, so keys can swap."""
        moves = {as_path(old): as_path(new) for old, new in mapping.items()}
        return self._wrap_(structure.rename(self, moves, strict))

    def flatten_keys(
        self, separator: str = KEY_SEPARATOR, inplace: bool = False, is_leaf: IsLeaf | None = None
    ) -> Self:
        """Bring every leaf to the top level, under its key parts joined with `separator`.

        In a `with` statement, the end of the block writes changes back under the nested keys.
        """
        flat = structure.flatten_keys(self, separator, is_leaf)
        return _rekeyed(self, flat, inplace, structure.unflatten_keys, separator)

    def unflatten_keys(self, separator: str = KEY_SEPARATOR, inplace: bool = False) -> Self:
        """Undo `flatten_keys`. It has a `with` form too."""
        nested = structure.unflatten_keys(self, separator)
        return _rekeyed(self, nested, inplace, structure.flatten_keys, separator, None)

    def filter_non_tensor_data(self) -> Self:
        """Return a container without the non-tensor entries, or containers that hold only those."""
        return structure.filtered(
            self, lambda e: isinstance(e, Tensor) or not (e._is_leaf_ or walk.is_empty(e))
        )

    def filter_empty_(self) -> Self:
        """Remove the nested containers that hold nothing."""
        found = walk.entries(self, shapes=False)
        nested = [(path, e) for path, _, e in found if isinstance(e, Node) and not e._is_leaf_]
        _remove(self, [path for path, child in nested if walk.is_empty(child)])
        return self


def _is_leaf_class(cls: type) -> bool:
    return issubclass(cls, Node) and cls._is_leaf_


def _rekeyed(
    node: N, result: Node, inplace: bool, inverse: Callable[..., Node], *args: object
) -> N:
    if inplace:
        assign.overwrite(node, result)
        return context.reversible(node, node, writeback.in_place, inverse, *args)
    return context.reversible(node._wrap_(result), node, writeback.through, inverse, *args)


def _remove(node: Node, paths: list[KeyPath]) -> None:
    removed = set(paths)
    topmost = [p for p in paths if not any([p[:length] in removed for length in range(1, len(p))])]
    node._transact_(lambda plan: [assign.plan_delete(plan, node, path) for path in topmost])


def _plan_keep(plan: Plan, node: Node, kept: Node) -> None:
    """Add the removal of whatever `kept` lacks."""
    for holder, left in zip(stacked.holders(node), stacked.holders(kept), strict=True):
        for key in holder._keys_():
            if not left._has_(key):
                assign.plan_delete(plan, holder, (key,))
                continue
            child, below = walk.child_of(holder, key), walk.child_of(left, key)
            if child is not None and below is not None and below is not child:
                _plan_keep(plan, child, below)


def _moves(node: Node, key_set: KeySet) -> dict[KeyPath, KeyPath]:
    if isinstance(key_set, Mapping):
        return {as_path(old): as_path(new) for old, new in key_set.items()}
    if callable(key_set):
        found = [
            (path, holder._read_(path[-1])) for path, holder in walk.walk(node, leaves_only=True)
        ]
        return {
            path: path for path, leaf in found if isinstance(leaf, Tensor) and key_set(path, leaf)
        }
    return {as_path(key): as_path(key) for key in key_set}


def _with_skeleton(model: Node, part: Node) -> Node:
    whole = structure.skeleton(unwrapped(model), keep_values=False)
    assign.Update().run(whole, part)
    return whole
