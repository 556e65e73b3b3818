"""The wrappers that let a container hold Python objects."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import torch
from torch import Tensor
from typing_extensions import TypeIs, deprecated

from tensordict._api.collection import TensorCollection
from tensordict._core import build, shapes
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import all_alike, nest, same_value, unnest
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.keys import NestedKey, unravel_key
from tensordict._core.layout import as_device, as_dim, as_names, as_shape, broadcasts_to
from tensordict._core.node import Entry, Route
from tensordict._core.types import NO_DEFAULT, DeviceLike, NamesLike, ShapeLike, Value
from tensordict._tree import split
from tensordict._tree.linked import unwrap


class NonTensorBase(NonTensorNode, TensorCollection):
    """What all non-tensor entries share. They have a batch size, and follow what it does."""

    def _take_over_(self, other: NonTensorNode) -> None:
        self._cells_, self._shape_, self._varying_ = other._cells_, other._shape_, other._varying_
        self._where_ = self._owner_ = None

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        raise TypeError(
            f"A {type(self).__name__} has no keys, so it cannot take {key!r}. Assign its data."
        )

    @property
    def data(self) -> Value:
        """The one value. Assigning it changes every row."""
        if self._is_single_():
            return self._first_()
        values = self._flat_()
        if not all_alike(values):
            raise AttributeError(
                "The rows hold different values, so there is no one data. Use tolist()."
            )
        return values[0]

    @data.setter
    def data(self, value: Value) -> None:
        self._assign_(None, non_tensor.single(value, ()))

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Value:
        """Return the value of each element in nested lists, or with no dimensions the value.

        Args:
            convert_nodes: Has no bearing here, as there are no nested containers.
            convert_tensors: Turn values that are tensors into lists, or with "numpy" into arrays.
            tolist_first: Has no bearing here either.
            as_linked_list: Return lists whose item assignment writes to this entry.
        """
        if as_linked_list and not self._is_single_():
            return unwrap(self, None, self)
        values = self._flat_()
        if convert_tensors:
            convert = (
                partial(Tensor.numpy, force=True) if convert_tensors == "numpy" else Tensor.tolist
            )
            values = [convert(value) if isinstance(value, Tensor) else value for value in values]
        return nest(values, self._shape_)

    def maybe_to_stack(self) -> NonTensorBase:
        """Return a `NonTensorStack` of the values, or this entry if it has no batch dimension."""
        if self._is_per_row_ or not self._shape_:
            return self
        stack = NonTensorStack()
        stack._take_over_(non_tensor.per_row(self._flat_(), self._shape_))
        return stack

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Value:
        """Return what the `to_dict` of a container holds for this entry: the value or the rows."""
        return unwrap(self, None, self) if as_linked_list else self._plain_()

    def __eq__(self, other: object) -> Value:
        """Compare with another entry element by element, or with a plain value as a whole."""
        if not isinstance(other, NonTensorNode):
            return same_value(self._flat_() if self._is_mapped_() else self._plain_(), other)
        shape = self._shape_ if broadcasts_to(other._shape_, self._shape_) else other._shape_
        mine, theirs = [
            e._transform_(shapes.expand(e._shape_, shape))._flat_() for e in (self, other)
        ]
        same = [same_value(first, second) for first, second in zip(mine, theirs, strict=True)]
        return torch.tensor(same, dtype=torch.bool).view(shape)

    def __ne__(self, other: object) -> Value:
        same = self == other
        return ~same if isinstance(same, Tensor) else not same

    def __repr__(self) -> str:
        layout = [f"batch_size={torch.Size(self._shape_)}", f"device={self._device_}"]
        if self._is_single_():
            return f"{type(self).__name__}(data={self._first_()}, {', '.join(layout)})"
        rows = repr(self._plain_()) if not self._is_mapped_() else "..."
        lines = ",\n".join([rows if len(rows) <= 400 else rows[:400] + "...", *layout])
        return f"NonTensorStack(\n{textwrap.indent(lines, '    ')})"

    def _repr_html_(self) -> str | None:
        return None


class NonTensorDataBase(NonTensorBase):
    """One Python object with a batch size.

    Args:
        data: The object.
        batch_size: Its batch size. A container gives it its own.
        device: A device to report. The object does not move.
        names: A name, or None, for each batch dimension.
    """

    def __init__(
        self,
        data: Value = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        names: NamesLike = None,
    ) -> None:
        value = data._plain_() if isinstance(data, NonTensorNode) else data
        self._take_over_(non_tensor.single(value, as_shape(batch_size)))
        self._device_, self._names_ = as_device(device), as_names(names, len(self._shape_))

    def _present_(self, key: str, entry: Entry | None, default: Value) -> Value:
        return self._plain_() if key == "data" else default  # It reads as a class with that field.

    def set(
        self, key: NestedKey, item: Value, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Assign `data`, which is the only key."""
        if unravel_key(key) != "data":
            return super().set(key, item, inplace, non_blocking=non_blocking)
        self.data = item
        return self

    def __call__(self, *args: Value, **kwargs: Value) -> Value:
        """Call the value, which must be a function."""
        return self.data(*args, **kwargs)

    @classmethod
    def from_tensordict(
        cls, tensordict: TensorCollection, non_tensordict: Mapping[str, Value] | None = None
    ) -> Self:
        """Build with the layout of an empty container, and the value `non_tensordict["data"]`."""
        if len(tensordict._keys_()):
            raise ValueError(
                f"A {cls.__name__} holds no entries, but got {sorted(tensordict._keys_())}."
            )
        data = (non_tensordict or {}).get("data")
        return cls(data, tensordict._shape_, tensordict._device_, tensordict._names_)

    def __class_getitem__(cls, item: object) -> GenericAlias:
        """Allow `MetaData[int]`, in annotations and as a constructor."""
        return _CheckedAlias(cls, item)


class _CheckedAlias(GenericAlias):
    """`MetaData[int]`, which as a constructor refuses a value of another class."""

    def __instancecheck__(self, instance: object) -> bool:
        kind = cast("type[NonTensorDataBase]", self.__origin__)
        return isinstance(instance, kind) and _is_a(instance.data, self.__args__[0])

    def __call__(self, data: Value = None, *args: Value, **kwargs: Value) -> NonTensorDataBase:
        kind, expected = cast("type[NonTensorDataBase]", self.__origin__), self.__args__[0]
        entry = kind(data, *args, **kwargs)
        if not _is_a(entry.data, expected):
            raise TypeError(f"{self} needs {expected.__name__} data, but got {entry.data!r}.")
        return entry


def _is_a(value: object, expected: object) -> bool:
    return expected is Any or not isinstance(expected, type) or isinstance(value, expected)


class NonTensorData(NonTensorDataBase):
    """A Python object that every element of a batch has. Stacking gives one for each row."""


class MetaData(NonTensorDataBase):
    """A Python object that belongs to the batch as a whole. Stacking equal ones keeps just one."""

    _is_metadata_ = True


class NonTensorStack(NonTensorBase):
    """One Python object for each element of a batch.

    Args:
        *args: The rows: plain values, or non-tensor entries of one batch size.
        stack_dim: Where the new batch dimension goes.
        stack_dim_name: The name of that dimension.
    """

    _is_per_row_ = True

    def __init__(self, *args: Value, stack_dim: int = 0, stack_dim_name: str | None = None) -> None:
        self._stack_(args, stack_dim)
        if stack_dim_name is not None:
            dim = as_dim(stack_dim, self._shape_)
            self._names_ = tuple([stack_dim_name if d == dim else None for d in range(self.ndim)])

    def _stack_(self, args: Sequence[Value], stack_dim: int) -> None:
        if not any(isinstance(row, NonTensorNode) for row in args):
            as_dim(stack_dim, (), 1)
            self._take_over_(non_tensor.per_row(list(args), (len(args),)))
            return
        rows = [
            row if isinstance(row, NonTensorNode) else non_tensor.single(row, ()) for row in args
        ]
        stacked = non_tensor.stack(rows, as_dim(stack_dim, rows[0]._shape_, 1))
        self._take_over_(stacked)
        if stacked._is_single_():
            self._take_over_(non_tensor.per_row(stacked._flat_(), stacked._shape_))

    @classmethod
    def from_list(
        cls, input: Sequence[Value] = (), *, non_tensors: Sequence[Value] = (), **kwargs: Value
    ) -> Self:
        """Build from a list, by either name. Nested lists of one length add batch dimensions."""
        values, shape = unnest([*input, *non_tensors])
        flat = cls(*values, **kwargs)
        return flat._transform_(shapes.reshape(flat._shape_, shape + flat._shape_[1:]))._copy_()

    @property
    def stack_dim(self) -> int:
        """The dimension along which `tensordicts` lists the rows, which is the first."""
        return 0

    @property
    def tensordicts(self) -> list[Any]:  # Any: a row is a NonTensorData or a NonTensorStack.
        """A view of each row."""
        return list(split.unbind(self, 0))

    def insert(
        self, index: int, value: Value = NO_DEFAULT, *, tensordict: Value = NO_DEFAULT
    ) -> None:
        """Add a row before position `index`. Do so before the stack goes into a container."""
        rows = self.tensordicts
        rows.insert(index, _either(value, tensordict))
        self._take_over_(NonTensorStack(*rows))

    def append(self, value: Value = NO_DEFAULT, *, tensordict: Value = NO_DEFAULT) -> None:
        """Add a row at the end."""
        self.extend([_either(value, tensordict)])

    def extend(self, values: Iterable[Value] = (), *, tensordict: Iterable[Value] = ()) -> None:
        """Add rows at the end."""
        self._take_over_(non_tensor.cat([self, NonTensorStack(*values, *tensordict)], 0))

    if TYPE_CHECKING:  # `_compat` adds it at run time.

        @classmethod
        @deprecated("Use maybe_to_stack().")
        def from_nontensordata(cls, non_tensor: NonTensorData) -> NonTensorStack:
            """Give each row of an entry its own copy of the value."""
            ...


def _either(value: Value, tensordict: Value) -> Value:
    """The one row that was passed, by our name for it or by that of a lazy stack."""
    if (value is NO_DEFAULT) == (tensordict is NO_DEFAULT):
        raise TypeError("Pass exactly one row.")
    return tensordict if value is NO_DEFAULT else value


def is_non_tensor(data: object) -> TypeIs[NonTensorData | MetaData | NonTensorStack]:
    """Say whether an object is one of the wrappers of non-tensor values."""
    return isinstance(data, NonTensorNode)


build.non_tensor_data = NonTensorData
build.meta_data = MetaData
build.non_tensor_stack = NonTensorStack
