"""Writing many entries at once. A write that is refused changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tensordict._algo import assign, coerce, rows
from tensordict._algo.rows import Missing
from tensordict._core import locking
from tensordict._core.index import normalize
from tensordict._core.keys import NestedKey, key_tree
from tensordict._core.node import Node, Reason, Route
from tensordict._core.types import Index, IsLeaf, Value

if TYPE_CHECKING:
    from tensordict._ops.collection import TensorCollection

# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, Tensor].
Source: TypeAlias = "TensorCollection | Mapping[Any, Value]"


class UpdateOps(Node):
    """Writing many entries at once. A write that is refused changes nothing."""

    def update(
        self,
        input_dict_or_td: Source | None = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        is_leaf: IsLeaf | None = None,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
        **kwargs: Value,
    ) -> Self:
        """Store the entries of a dict or a container, merging nested containers.

        Args:
            input_dict_or_td: The entries. A dict may be nested and have tuple keys.
            clone: Store copies instead of the tensors themselves.
            inplace: Copy into the entries that exist, and add only the others.
            non_blocking: Let copies to another device run asynchronously.
            keys_to_update: Take only these keys.
            is_leaf: Says, from its class, whether a nested container replaces the existing one.
            update_batch_size: Take over the batch size of a source that replaces every tensor.
            ignore_lock: Write even if the container is locked.
            **kwargs: More entries, which win over those of the source.
        """
        source = _merged(input_dict_or_td, kwargs) if kwargs else input_dict_or_td
        if source is None or source is self:
            return self
        if keys_to_update is None and is_leaf is None and not clone:
            if not inplace and assign.rebind(self, source):
                return self
            if inplace and not non_blocking and rows.write_exactly(self, None, source):
                return self
        update = assign.Update(
            clone, inplace, non_blocking, is_leaf, update_batch_size, ignore_lock
        )
        update.run(self, source, None if keys_to_update is None else key_tree(keys_to_update))
        return self

    def update_(
        self,
        input_dict_or_td: Source | None = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **kwargs: Value,
    ) -> Self:
        """Copy values into existing entries. This works on a locked container.

        Every key of a dict, or of `keys_to_update`, must exist here. A container may have further
        keys, which are left out, as long as one matches.

        Args:
            input_dict_or_td: The values.
            clone: Copy the source first, for one that overlaps the destination in memory.
            non_blocking: Let copies to another device run asynchronously.
            keys_to_update: Take only these keys.
            **kwargs: More values.
        """
        source = _merged(input_dict_or_td, kwargs) if kwargs else input_dict_or_td
        if source is not None and source is not self:
            missing = (
                Missing.SKIP
                if isinstance(source, Node) and keys_to_update is None
                else Missing.RAISE
            )
            keys = None if keys_to_update is None else key_tree(keys_to_update)
            rows.write(
                self, None, rows.cloned(source) if clone else source, missing, keys, non_blocking
            )
        return self

    def update_at_(
        self,
        input_dict_or_td: Source,
        idx: Index,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
    ) -> Self:
        """Copy values into the rows at `idx` of existing entries. See `update_`."""
        source = rows.cloned(input_dict_or_td) if clone else input_dict_or_td
        keys = None if keys_to_update is None else key_tree(keys_to_update)
        rows.write(self, normalize(idx, self._shape_), source, Missing.RAISE, keys, non_blocking)
        return self

    def copy_(self, tensordict: Source, non_blocking: bool = False) -> Self:
        """Copy values into existing entries, as `update_` does."""
        UpdateOps.update_(self, tensordict, non_blocking=non_blocking)
        return self

    def copy_at_(
        self, tensordict: Source, idx: Index, non_blocking: bool = False, *, fast: bool = True
    ) -> Self:
        """Copy values into the rows at `idx`, as `update_at_` does.

        Args:
            tensordict: The values.
            idx: The rows.
            non_blocking: Let copies to another device run asynchronously.
            fast: Insist on a container as the source. False takes a dict too.
        """
        if fast and not isinstance(tensordict, Node):
            raise RuntimeError("copy_at_() takes a container. For a dict, pass fast=False.")
        UpdateOps.update_at_(self, tensordict, idx, non_blocking=non_blocking)
        return self

    def replace(self, *args: Source, **kwargs: Value) -> Self:
        """Return a shallow copy with some entries replaced. It works on a frozen class too.

        Args:
            *args: A dict or a container of new entries.
            **kwargs: New entries. Nested dicts and tensordicts are merged, as by `update`.
        """
        copy = coerce.shallow_copy(self if self._source_ is None else self._source_)
        shell = self._wrap_(copy, Reason.SHELL)
        merged: dict[Any, Value] = {}
        for source in (*args, kwargs):
            merged.update(source._read_all_() if isinstance(source, Node) else source)
        update = assign.Update(is_leaf=_is_tensorclass, ignore_lock=_holds_locked(copy))
        update.dict_route = Route.SET
        update.run(shell, merged)
        return self._wrap_(copy)


def _merged(source: Source | None, entries: dict[str, Value]) -> Source:
    if isinstance(source, Node):
        return {**source._read_all_(), **entries}
    return {**(source or {}), **entries}


def _is_tensorclass(cls: type) -> bool:
    return issubclass(cls, Node) and cls._is_tensorclass_


def _holds_locked(node: Node) -> bool:
    """Whether a copy has frozen children, which are its own and so may be changed."""
    return any(child._locked_ or _holds_locked(child) for child in locking.children(node))
