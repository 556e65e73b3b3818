"""`LazyStackedTensorDict`: a stack that keeps its members."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._containers.base import TensorDictBase
from tensordict._containers.deprecated import DeprecatedStackMembers
from tensordict._core import build, errors
from tensordict._core.batchop import BatchOp
from tensordict._core.entries import stacked
from tensordict._core.entries.kind import Column
from tensordict._core.entries.tensor import show_column
from tensordict._core.errors import DimensionError, KeyMismatchError
from tensordict._core.index import BatchIndex
from tensordict._core.layout import (
    as_device,
    as_dim,
    as_names,
    as_shape,
    common_shape,
    padded_names,
    tidy_names,
)
from tensordict._core.node import (
    Described,
    Entry,
    EntryInfo,
    Node,
    Plan,
    Route,
    as_child,
    entry_shape,
    kind_of,
    unwrapped,
)
from tensordict._core.types import DeviceLike, KeyPath, Names, NamesLike, Shape, ShapeLike, Value
from tensordict._tree import combine, resize, split, structure, walk
from tensordict._tree.write import assign, rows

_SOME_TENSOR = EntryInfo((), torch.float32)


class LazyStackedTensorDict(TensorDictBase, DeprecatedStackMembers):
    """A stack that keeps its members, whose keys and shapes may differ. See `lazy_stack`.

    Reading an entry stacks it anew, so changing that tensor changes no member. Writes to the
    stack go to the members. `keys()` lists the keys that all members have.

    Args:
        *tensordicts: The members.
        stack_dim: Where the new batch dimension goes.
        hook_out: Called on each tensor that is read, to give what is returned.
        hook_in: Called on each tensor that is stored, to give what is kept.
        batch_size: For an empty stack, the batch size of the members to come.
        device: The device that the members must have.
        names: The names of all batch dimensions.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse members whose batch sizes differ. Otherwise such sizes read as -1.
    """

    _members_: list[Node]  # pyright: ignore[reportIncompatibleVariableOverride]  # Never None here.
    _stack_name_: str | None = None
    _hook_out_: Callable[[Tensor], Tensor] | None = None
    _hook_in_: Callable[[Tensor], Tensor] | None = None
    # What stands in for the members while there are none.
    _vacant_: tuple[Shape, torch.device | None] = ((), None)

    def __init__(
        self,
        *tensordicts: TensorCollection,
        stack_dim: int = 0,
        hook_out: Callable[[Tensor], Tensor] | None = None,
        hook_in: Callable[[Tensor], Tensor] | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        names: NamesLike = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> None:
        self._members_ = []
        self._vacant_ = as_shape(batch_size), as_device(device)
        for member in tensordicts:
            combine.check_member(None, tensordicts[0], member, strict_shape)
            if device is not None and member._device_ != self._vacant_[1]:
                raise RuntimeError(
                    f"Expected members on {device}, but one is on {member._device_}."
                )
        self._members_ = list(tensordicts)  # pyright: ignore[reportIncompatibleVariableOverride]  # As declared above.
        self._stack_dim_ = as_dim(stack_dim, self._inner_shape_(), 1)
        self._stack_name_, self._hook_out_, self._hook_in_ = stack_dim_name, hook_out, hook_in
        self._measure_()
        if names is not None:
            resize.set_names(self, as_names(names, len(self._shape_)))

    @property
    def tensordicts(self) -> list[Any]:  # Any: the members may be containers of any class.
        """The members."""
        return self._members_

    @property
    def stack_dim(self) -> int:
        """The batch dimension along which the members lie."""
        return self._stack_dim_

    def insert(self, index: int, tensordict: TensorCollection) -> None:
        """Add a member before position `index`."""
        self._add_(index, [tensordict])

    def append(self, tensordict: TensorCollection) -> None:
        """Add a member at the end."""
        self._add_(len(self._members_), [tensordict])

    def extend(self, tensordict: Iterable[TensorCollection] | TensorCollection) -> None:
        """Add the containers of a list, or the rows of one along the stack dimension."""
        if isinstance(tensordict, Node):
            count = tensordict._shape_[as_dim(self._stack_dim_, tensordict._shape_)]
            added = [stacked.member_part(tensordict, self, row) for row in range(count)]
        else:
            added = list(tensordict)
        self._add_(len(self._members_), added)

    def __contains__(self, key: object) -> bool:
        """Whether all members have an entry at a key, or whether a container is itself a member."""
        if isinstance(key, Node):
            return any([member is key for member in self._members_])
        return super().__contains__(key)

    def _add_(self, position: int, added: Sequence[Node]) -> None:
        if self._locked_:
            raise errors.locked(["a member"])
        first = [*self._members_[:1], *added[:1]]
        for member in added:
            combine.check_member(self, first[0], member, strict=-1 not in self._shape_)
        known = self._shape_ if self._members_ and -1 not in self._shape_ else None
        self._members_[position:position] = added
        self._measure_(known and first[0]._shape_)

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Value] | TensorCollection | Sequence[Mapping[Any, Value]],
        *,
        auto_batch_size: bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: NamesLike = None,
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
    ) -> Self:
        """Build a stack from a list of dicts, or from a dict with the keys "0", "1" and so on.

        Any other dict gives its rows. `stack_dim` and `stack_dim_name` place and name the new
        dimension, and the other arguments are those of `TensorDict.from_dict`.
        """
        if not isinstance(input_dict, (Mapping, Node)):
            input_dict = {str(position): member for position, member in enumerate(input_dict)}
        stack = super().from_dict(
            input_dict,
            auto_batch_size=auto_batch_size,
            batch_size=batch_size,
            device=device,
            batch_dims=batch_dims,
            names=names,
        )
        if not stack._members_ or (stack_dim == 0 and stack_dim_name is None):
            return stack
        return cast("Self", combine.lazy_stack(stack._members_, stack_dim, stack_dim_name))

    if not TYPE_CHECKING:  # On this class, PyPI's tensordict calls the first argument `items`.

        @staticmethod
        @functools.wraps(TensorDictBase.lazy_stack, assigned=("__doc__",))
        def lazy_stack(input=None, dim=0, *, items=None, device=None, **options):
            return TensorDictBase.lazy_stack(input if items is None else items, dim, **options)

        @staticmethod
        @functools.wraps(TensorDictBase.maybe_dense_stack, assigned=("__doc__",))
        def maybe_dense_stack(input=None, dim=0, out=None, strict=False, *, items=None):
            given = input if items is None else items
            return TensorDictBase.maybe_dense_stack(given, dim, out=out, strict=strict)

    @classmethod
    def _ingest_(cls, source: Node) -> Self:
        """Stack children called "0", "1", ..., or else the rows of the first dimension."""
        keys = [str(position) for position in range(len(source._keys_()))]
        children = [child for key in keys if (child := walk.child_of(source, key)) is not None]
        if source._members_ is None and keys and len(children) == len(keys):
            source = combine.lazy_stack(children, 0)
        elif (
            source._members_ is None
            and source._shape_
            and source._shape_[0]
            and source._backing_ is None
        ):
            source = combine.lazy_stack(
                split.unbind(source, 0), 0, source._names_[0] if source._names_ else None
            )
        return cast("Self", source)

    def _inner_shape_(self) -> Shape:
        members = self._members_
        shape = members[0]._shape_ if members else self._vacant_[0]
        for member in members:
            if member._shape_ != shape:
                return common_shape([each._shape_ for each in members])
        return shape

    def _measure_(self, inner: Shape | None = None) -> None:
        inner, dim = self._inner_shape_() if inner is None else inner, self._stack_dim_
        self._shape_ = (*inner[:dim], len(self._members_), *inner[dim:])

    @property
    def _device_(self) -> torch.device | None:  # type: ignore[override]  # Set through the members.
        members = self._members_
        device = members[0]._device_ if members else self._vacant_[1]
        for member in () if device is None else members:
            if member._device_ != device:
                return None
        return device

    @property
    def _names_(self) -> Names:  # type: ignore[override]  # Set through the members.
        inner = self._members_[0]._names_ if self._members_ else None
        if inner is None and self._stack_name_ is None:
            return None
        names, dim = padded_names(inner, len(self._shape_) - 1), self._stack_dim_
        return tidy_names((*names[:dim], self._stack_name_, *names[dim:]))

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        dim = self._stack_dim_
        self._vacant_ = shape[:dim] + shape[dim + 1 :], device
        self._stack_name_ = names[dim] if names else None
        self._measure_()

    def _keys_(self) -> Collection[str]:
        members = self._members_
        common = dict.fromkeys(members[0]._keys_() if members else ()).keys()
        for member in members:
            keys = member._entries_.keys() if member._is_dense_ else member._keys_()
            if keys != common:
                common = {key: None for key in common if key in keys}.keys()
        return common

    def _has_(self, key: str) -> bool:
        for member in self._members_:
            if not (key in member._entries_ if member._is_dense_ else member._has_(key)):
                return False
        return len(self._members_) > 0

    def _reach_(self, keys: KeyPath) -> Node | None:
        members = self._members_
        if not (keys and members and members[0]._is_dense_):
            return super()._reach_(keys)
        dense = type(members[0])
        found: list[Any] = members  # Any: they are told by their exact type.
        for depth, key in enumerate(keys):  # With no stack for each level.
            if any([type(child) is not dense for child in found]):
                found = [_reached(child, keys[depth:]) for child in found]
                break
            found = [child._entries_.get(key) for child in found]
        for child in found:
            if type(child) is not dense and as_child(child) is None:
                return None
        return as_child(self._joined_(keys[-1], found))

    def _classify_all_(self) -> Mapping[str, Described]:
        first = self._members_[0]._classify_all_() if self._members_ else {}
        return {
            key: _SOME_TENSOR if type(first[key]) is Tensor else self._describe_(key)
            for key in self._keys_()
        }

    def _describe_(self, key: str) -> Described:
        members = self._members_
        column: Column = [m._entries_[key] if m._is_dense_ else m._describe_(key) for m in members]
        first, dim, ndim = column[0], self._stack_dim_, len(self._shape_) - 1
        if isinstance(first, Node) or not kind_of(first).has_rows:
            return self._read_(key)
        if first.dtype is None:
            return EntryInfo(self._shape_, None, None, build.non_tensor_stack)
        dtype, shapes = first.dtype, [entry_shape(entry) for entry in column]
        for entry in column:
            if not isinstance(entry, Node) and entry.dtype is not dtype:
                dtype = torch.promote_types(dtype, entry.dtype or dtype)
        shape = shapes[0]
        if shapes.count(shape) != len(shapes):
            batch = common_shape([own[:ndim] for own in shapes])
            shape = batch + common_shape([own[ndim:] for own in shapes])
        return EntryInfo((*shape[:dim], len(column), *shape[dim:]), dtype, first.device)

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        if index is not None:
            return structure.select(self, {key: None}, True)._index_(index)._read_(key)
        return self._joined_(
            key, [m._entries_[key] if m._is_dense_ else m._read_(key) for m in self._members_]
        )

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        members = self._members_
        if index is not None or not (members and members[0]._keys_()):
            self._check_keys_()
            return {key: self._read_(key, index) for key in self._keys_()}
        try:
            columns = combine.columns_of(members, ())
        except KeyMismatchError:
            self._check_keys_()
            raise
        return {key: self._joined_(key, column) for key, column in columns.items()}

    def _check_keys_(self) -> None:
        if partial := sorted({k for m in self._members_ for k in m._keys_()} - set(self._keys_())):
            raise KeyMismatchError(
                f"Only some members of the lazy stack have {partial}, so it cannot be read as one "
                "container. Set these keys in every member, or exclude() them."
            ) from None

    def _joined_(self, key: str, column: Column) -> Entry:
        """What the entries of the members read as."""
        first, dim = column[0], self._stack_dim_
        if isinstance(first, Tensor):
            try:
                tensor = kind_of(first).read_across(column, dim, self._shape_)
            except (RuntimeError, TypeError) as error:
                raise _cannot_read(key, column) from error
            return tensor if self._hook_out_ is None else self._hook_out_(tensor)
        child: Node
        dense, shape = type(first) if first._is_dense_ else None, first._shape_
        if all([type(entry) is dense and entry._shape_ == shape for entry in column]):
            child = _unchecked(list(column), dim, self._stack_name_, shape)
        elif all([isinstance(entry, Node) for entry in column]):
            child = combine.lazy_stack(column, dim, self._stack_name_, checked=False)
        else:
            raise _cannot_read(key, column)
        if self._locked_ and not child._is_leaf_:
            unwrapped(child)._locked_ = True
        return child

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        if self._hook_in_ is not None and isinstance(value, Tensor):
            value = self._hook_in_(value)
        return super()._admit_(key, value, route)

    def _bind_(self, key: str, entry: Entry) -> None:
        self._change_({key: entry})

    def _delete_(self, key: str) -> None:
        self._change_({key: None})

    def _change_(self, changes: Mapping[str, Entry | None]) -> None:
        plan: Plan = []
        assign.plan_changes(plan, self, changes, check=False)
        self._commit_(plan)

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        rows.write(self, index, {key: value}, rows.Missing.RAISE)

    def _index_(self, index: BatchIndex) -> Self:
        return cast("Self", stacked.index_stack(self, index))

    def _transform_(self, op: BatchOp) -> Self:
        if -1 in self._shape_[: op.ndim]:
            raise DimensionError(
                f"The members of this lazy stack differ in batch size ({list(self._shape_)}), so "
                "it can be indexed but not reshaped."
            )
        return cast("Self", stacked.transform_stack(self, op))

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        result = stacked.restacked(self, [m._map_(fn, views, device) for m in self._members_])
        if not self._members_ and device is not None:
            result._set_layout_(self._shape_, device, self._names_)
        return cast("Self", result)


def _reached(entry: object, keys: KeyPath) -> Node | None:
    child = as_child(entry)
    return None if child is None else child._reach_(keys)


def _cannot_read(key: str, column: Column) -> RuntimeError:
    # TorchRL matches the first words, to read such an entry member by member.
    return RuntimeError(
        f"Failed to stack tensors within a tensordict at key {key!r}: the members of the lazy "
        f"stack hold {show_column(column)}. Read them with get(key, as_list=True), "
        "as_padded_tensor=True or as_nested_tensor=True."
    )


def _unchecked(
    members: list[Node], dim: int, name: str | None, inner: Shape | None = None
) -> LazyStackedTensorDict:
    result = object.__new__(LazyStackedTensorDict)
    result._members_ = members
    result._stack_dim_ = dim
    result._stack_name_ = name
    result._measure_(inner)
    return result


build.lazy = _unchecked
