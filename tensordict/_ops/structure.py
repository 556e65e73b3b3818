"""Choosing, renaming and rearranging keys. The leaves are shared, not copied."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, overload

from torch import Tensor

from tensordict._algo import assign, coerce, structure, walk, writeback
from tensordict._core import context, nontensor
from tensordict._core.keys import KEY_SEPARATOR, NestedKey, as_path, key_tree
from tensordict._core.node import N, Node, Plan, Reason, Route, bare
from tensordict._core.types import NO_DEFAULT, IsLeaf, KeyPath, Value

if TYPE_CHECKING:
    from tensordict._containers.base import TensorDictBase

# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, str].
Renaming: TypeAlias = Mapping[Any, NestedKey]
KeySet: TypeAlias = Sequence[NestedKey] | Renaming | Callable[[KeyPath, Tensor], bool]


class StructureOps(Node):
    """Choosing, renaming and rearranging keys. The leaves are shared, not copied."""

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
            _keep(self, structure.select(self, key_tree(keys), strict, Reason.SHELL))
            return bare(self) if as_tensordict else self
        if as_tensordict:
            return bare(structure.select(self, key_tree(keys), strict, Reason.SHELL))
        return structure.select(self, key_tree(keys), strict)

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> Self:
        """Drop these keys, passing over any that are missing."""
        if not inplace:
            return structure.exclude(self, key_tree(keys))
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
        rest = coerce.shallow_copy(bare(self))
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
                StructureOps.filter_empty_(self)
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
        taken = structure.select(bare(self), key_tree(paths), strict and default is NO_DEFAULT)
        for path in paths:
            if not walk.has(taken, path):
                filler = nontensor.single(None, ()) if default is NO_DEFAULT else default
                assign.set_entry(taken, path, filler, Route.ADOPT)
        _remove(self, paths)
        if filter_empty:
            StructureOps.filter_empty_(self)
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
            self, lambda e: isinstance(e, Tensor) or not (e._is_non_tensor_ or walk.is_empty(e))
        )

    def filter_empty_(self) -> Self:
        """Remove the nested containers that hold nothing."""
        found = [(path, walk.child_of(holder, path[-1])) for path, holder in walk.walk(self)]
        _remove(self, [path for path, child in found if child is not None and walk.is_empty(child)])
        return self


def _rekeyed(
    node: N, result: Node, inplace: bool, inverse: Callable[..., Node], *args: object
) -> N:
    if inplace:
        assign.overwrite(node, result)
        return context.reversible(node, node, writeback.in_place, inverse, *args)
    return context.reversible(node._wrap_(result), node, writeback.through, inverse, *args)


def _remove(node: Node, paths: list[KeyPath]) -> None:
    plan: Plan = []
    removed = set(paths)
    for path in paths:
        if not any(path[:length] in removed for length in range(1, len(path))):
            assign.plan_delete(plan, node, path)
    node._commit_(plan)


def _keep(node: Node, kept: Node) -> None:
    """Remove whatever `kept` lacks."""
    if node._members_ is None:
        _remove(node, [path for path, _ in walk.walk(node) if not walk.has(kept, path)])
    else:
        assign.overwrite(node, kept)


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
    whole = structure.skeleton(bare(model), keep_values=False)
    assign.Update().run(whole, part)
    return whole
