"""Reading rows, and writing rows or many entries at once. A refused write changes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from torch import Tensor

from tensordict._core import locking
from tensordict._core.entries.stacked import is_stack
from tensordict._core.index import EVERYTHING, normalize, positions_tensor
from tensordict._core.keys import NestedKey, as_path, key_tree, unravel_key_to_tuple
from tensordict._core.locking import locked_like
from tensordict._core.node import N, Node, Reason, Route
from tensordict._core.types import Index, IsLeaf, Value
from tensordict._math import choose, inplace, lockstep
from tensordict._math.operands import Operand, OperandLike, Scalar, plain, row_mask
from tensordict._tree.write import assign, coerce, rows
from tensordict._tree.write.rows import Missing

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection

# Any: Mapping is invariant in its keys, so NestedKey would refuse a dict[str, Tensor].
UpdateSource: TypeAlias = "TensorCollection | Mapping[Any, Value]"


class UpdateOps(Node):
    """Reading rows, and writing rows or many entries at once. A refused write changes nothing."""

    def update(
        self,
        input_dict_or_td: UpdateSource | None = None,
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
        plain = keys_to_update is None and is_leaf is None and not (clone or inplace)
        if plain and assign.rebind(self, source):
            return self
        update = assign.Update(
            clone, inplace, non_blocking, is_leaf, update_batch_size, ignore_lock
        )
        update.run(self, source, None if keys_to_update is None else key_tree(keys_to_update))
        return self

    def update_(
        self,
        input_dict_or_td: UpdateSource | None = None,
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
            whole = keys_to_update is None and not (clone or non_blocking)
            by_member = whole and is_stack(self) and type(source) is type(self)
            if by_member and lockstep.modified(self, Tensor.copy_, [source]):
                return self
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
        input_dict_or_td: UpdateSource,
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

    def copy_(self, tensordict: UpdateSource, non_blocking: bool = False) -> Self:
        """Copy values into existing entries, as `update_` does."""
        UpdateOps.update_(self, tensordict, non_blocking=non_blocking)
        return self

    def copy_at_(
        self, tensordict: UpdateSource, idx: Index, non_blocking: bool = False, *, fast: bool = True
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

    def replace(self, *args: UpdateSource, **kwargs: Value) -> Self:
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

    def __getitem__(self, index: Index) -> Self:
        """Select rows of every entry, with any index that a tensor takes."""
        if type(index) is int:
            return self._subscript_(normalize(index, self._shape_))
        _refuse_key(index)
        return read_rows(self, index)

    def __setitem__(self, index: Index, value: Value) -> None:
        """Write a container or a dict into rows, or a number or a tensor into all of them.

        An entry that only the value has is created, with zeros or None in the other rows.
        """
        _refuse_key(index)
        rows.write(self, normalize(index, self._shape_), value, Missing.CREATE)

    def __getitems__(self, index: Sequence[int]) -> Self:
        """Read a whole batch at once, for a DataLoader."""
        positions = positions_tensor(index) if isinstance(index, (list, tuple, range)) else index
        if self._is_tensorclass_:  # It may define its own __getitem__.
            return self[positions]  # type: ignore[index]  # A sampler may give a tensor.
        return self._index_(normalize(positions, self._shape_))

    def __iter__(self) -> Iterator[Self]:
        """Yield the rows along the first batch dimension."""
        if not self._shape_:
            raise TypeError(
                f"Cannot iterate over the rows of a 0-d {type(self).__name__}. For its entries, "
                "use keys(), values() or items()."
            )
        return (self._subscript_(normalize(row, self._shape_)) for row in range(self._shape_[0]))

    def where(
        self,
        condition: Tensor,
        other: OperandLike,
        *,
        out: Self | None = None,
        pad: float | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """Take the rows of `self` where `condition` is true, and the others from `other`.

        Args:
            condition: The mask.
            other: A container, whose non-tensor values come with its rows; or a number or a
                tensor, which broadcasts with each leaf from the right.
            out: A container to `update` with the result. It may be `self`.
            pad: Stands in for a tensor that only one container has. Without it, that raises.
            update_batch_size: Passed on to that `update`.
        """
        result = choose.where(self, condition, other, pad)
        if out is None:
            return result if isinstance(other, (Node, Mapping)) else locked_like(result, self)
        assign.Update(resizes=update_batch_size).run(out, result)
        return out

    def masked_fill(self, mask: Tensor, value: Scalar | Tensor) -> Self:
        """Return a copy whose tensors hold `value` in the rows where `mask` is true."""
        return choose.masked_fill(self, mask, value)

    def masked_fill_(self, mask: Tensor, value: Scalar | Tensor) -> Self:
        """Apply `masked_fill` in place."""
        change = inplace.Modification(Tensor.masked_fill_, fills=True, masked=True)
        return change.run(self, [row_mask(self, mask), Operand(plain(value))])

    def fill_(self, key: NestedKey, value: Scalar | Tensor) -> Self:
        """Write one number into the tensor under `key`, or into every tensor below it."""
        return inplace.fill(self, as_path(key), value)

    def zero_(self) -> Self:
        """Write zeros into every tensor."""
        return inplace.modify(self, Tensor.zero_, fills=True)


def _merged(source: UpdateSource | None, entries: dict[str, Value]) -> UpdateSource:
    if isinstance(source, Node):
        return {**source._read_all_(), **entries}
    return {**(source or {}), **entries}


def _is_tensorclass(cls: type) -> bool:
    return issubclass(cls, Node) and cls._is_tensorclass_


def _holds_locked(node: Node) -> bool:
    """Whether a copy has frozen children, which are its own and so may be changed."""
    return any([store._locked_ for store in locking.stores(node)])


def read_rows(node: N, index: Index) -> N:
    """Index a container. An index that selects everything returns the container itself."""
    if index is Ellipsis or (type(index) is slice and index == EVERYTHING and node._shape_):
        return node
    at = normalize(index, node._shape_)
    return node._subscript_(at) if at.ndim or at.shape else node


def _refuse_key(index: object) -> None:
    if unravel_key_to_tuple(index):
        raise ValueError(
            f"Invalid indexing arguments: {index!r}. A tensorclass is indexed along its batch "
            f"dimensions; to read a field, use the attribute or get({index!r})."
        )
