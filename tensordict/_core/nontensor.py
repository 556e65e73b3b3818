"""An entry that holds Python objects: one for the whole batch, or one for each element."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, errors
from tensordict._core.batchop import BatchOp, Dims, follow_names
from tensordict._core.cells import Cells, Pool, cloned, interchangeable, nest
from tensordict._core.index import BatchIndex, is_traced
from tensordict._core.layout import numel
from tensordict._core.node import Node
from tensordict._core.types import Names, Shape, Value

E = TypeVar("E", bound="NonTensorNode")


class NonTensorNode(Node):
    """A view of `Cells`. It has a batch size and no keys.

    The class of an instance is only a label. A write through another view can give the rows of
    a `NonTensorData` different values, and every method here still reads them rightly.
    """

    _is_non_tensor_ = True
    _is_per_row_: bool = False
    _is_metadata_: bool = False
    _names_: Names = None
    _device_: torch.device | None = None

    _cells_: Cells
    # The slots of this view: None for all of them, or an int for one.
    _where_: Tensor | int | None = None
    # The dimensions along which values can differ, if not all. With them `stack(xs)[0]` reads
    # as the single value that `xs[0]` had.
    _varying_: tuple[int, ...] | None = None
    # The entry that owns the cells, to be relabelled when a view makes its rows differ.
    _owner_: NonTensorNode | None = None

    def _keys_(self) -> Collection[str]:
        return ()

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        if shape != self._shape_:
            if not self._is_single_():
                raise errors.batch_mismatch("data", shape, self._shape_)
            self._cells_ = single(self._first_(), shape)._cells_
            self._where_ = self._owner_ = None
        super()._set_layout_(shape, device, names)

    # Reading.

    def _is_mapped_(self) -> bool:
        """Whether it lies inside vmap, where it has no value to read."""
        return self._cells_.borrowed and self._cells_.pool.is_mapped()

    def _is_single_(self) -> bool:
        """Whether it reads as one value."""
        if self._is_per_row_ or self._is_mapped_():
            return False
        if self._cells_.uniform or not self._shape_:
            return True
        values = self._flat_()
        return bool(values) and all(value is values[0] for value in values)

    def _first_(self) -> Value:
        cells, where = self._cells_, self._where_
        if cells.uniform:
            return cells.pool.values()[0]
        return cells.pool.values()[where] if isinstance(where, int) else self._flat_()[0]

    def _flat_(self) -> list[Value]:
        """The value of each element, in a new list."""
        if self._is_mapped_():
            raise RuntimeError(
                "Inside vmap, a per-row value can be passed on but not read, as the function "
                "runs once for all rows."
            )
        cells, where = self._cells_, self._where_
        values = cells.pool.values()
        if cells.uniform:
            return values * numel(self._shape_)
        if isinstance(where, int):
            return [values[where]]
        if where is None and not cells.borrowed:
            return list(values)
        return [values[slot] for slot in self._slots_().flatten().tolist()]

    def _plain_(self) -> Value:
        """The one value, or nested lists of them."""
        if self._is_mapped_():
            return self
        return self._first_() if self._is_single_() else nest(self._flat_(), self._shape_)

    def _slots_(self) -> Tensor:
        where = self._where_
        if where is None:
            return self._cells_.grid()
        return torch.tensor(where, device="cpu") if isinstance(where, int) else where

    # Traversals.

    def _index_(self, index: BatchIndex) -> Self:
        whole = self._where_ is None and not self._cells_.borrowed
        if whole and type(index.at) is int and len(self._shape_) == 1 and not is_compiling():
            return self._view_(self._cells_, index.at % self._shape_[0], (), None)
        return self._transform_(index.as_op())

    def _transform_(self, op: BatchOp) -> Self:
        cells = self._cells_
        shape = op.shape + self._shape_[op.ndim :]
        varying = self._varying_after_(op.ndim, op.dims)
        if cells.uniform and (op.copies or is_traced()):
            result = self._view_(_lend(cells, shape, None), None, shape, varying)
        else:
            slots = self._slots_()
            picked = op.leaf(slots, op.shape)
            if is_traced():
                result = self._view_(_lend(cells, shape, picked.clone()), None, shape, varying)
            elif picked.untyped_storage().data_ptr() == slots.untyped_storage().data_ptr():
                result = self._view_(cells, picked, shape, varying)
            elif cells.uniform:
                result = self._view_(_lend(cells, shape, None), None, shape, varying)
            else:
                values = cells.pool.values()
                gathered = [values[slot] for slot in picked.flatten().tolist()]
                result = self._view_(_own(gathered, shape), None, shape, varying)
        if self._names_ is not None and op.keeps_names:
            result._names_ = follow_names(self._names_, op.ndim, op.dims)
        return result

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        if views and device is None:
            return self
        result = self._copy_(deep=fn is clone_tensor)
        if device is not None:
            result._device_ = device
        return result

    def _copy_(self, deep: bool = False) -> Self:
        """The same values in cells of their own. `deep` copies mutable values too."""
        cells, shape = self._cells_, self._shape_
        if is_traced():
            cells = _lend(cells, shape, None if cells.uniform else self._slots_().clone())
        elif cells.uniform:
            value = self._first_()
            cells = Cells(Pool([cloned(value) if deep else value], 1), shape, True)
        elif deep and self._is_single_():
            cells = Cells(Pool([cloned(self._first_())], 1), shape, True)
        else:
            cells = _own([cloned(v) for v in self._flat_()] if deep else self._flat_(), shape)
        result = make(type(self), cells, shape)
        result._varying_, result._names_ = self._varying_, self._names_
        result._device_ = self._device_
        return result

    def _varying_after_(self, ndim: int, dims: Dims) -> tuple[int, ...] | None:
        varying = self._varying_
        if varying is None:
            return None
        sources = [*dims, *range(ndim, len(self._shape_))]
        return tuple([new for new, old in enumerate(sources) if old is None or old in varying])

    def _view_(
        self, cells: Cells, where: Tensor | int | None, shape: Shape, varying: Shape | None
    ) -> Self:
        kind: type[NonTensorNode] = type(self)
        if self._is_per_row_ or not cells.uniform:
            one_value = not shape or varying == ()
            kind = build.non_tensor_data if one_value else build.non_tensor_stack
        view = make(kind, cells, shape)
        view._where_, view._varying_, view._device_ = where, varying, self._device_
        if where is not None:
            view._owner_ = self if self._owner_ is None else self._owner_
        return view  # type: ignore[return-value]  # The labels share one interface.

    # Writing.

    def _assign_(self, index: BatchIndex | None, value: NonTensorNode) -> None:
        """Write `value`, which broadcasts to the selection, into the cells."""
        cells = self._cells_
        one_value = value._is_single_()
        if one_value and cells.uniform:
            if interchangeable(self._first_(), value._first_()):
                return
            if (index is None and self._where_ is None) or not cells.shape:
                cells.pool = Pool([value._first_()], 1)
                return self._written_()
        incoming = [value._first_()] if one_value else value._flat_()
        cells.make_writable()
        slots = self._slots_()
        if index is not None:
            slots = slots[index.on(slots.device)]
        values, places = cells.pool.values(), slots.flatten().tolist()
        if one_value:
            incoming = incoming * len(places)
        elif value._shape_ != slots.shape:
            order = torch.arange(len(incoming), device="cpu").view(value._shape_)
            incoming = [incoming[at] for at in order.expand_as(slots).flatten().tolist()]
        for place, item in zip(places, incoming, strict=True):
            values[place] = item
        for entry in (self, self._owner_):
            if entry is not None and entry._shape_:
                entry.__class__ = build.non_tensor_stack
                if not one_value:
                    entry._varying_ = None
        return self._written_()

    def _written_(self) -> None:
        if self._cells_.on_write is not None:
            self._cells_.on_write()


def clone_tensor(tensor: Tensor) -> Tensor:
    """The leaf function of `clone`, on which non-tensor entries copy their values too."""
    return tensor.clone()


def make(kind: type[E], cells: Cells, shape: Shape) -> E:
    """An entry over all of `cells`."""
    entry = object.__new__(kind)
    entry._cells_ = cells
    entry._shape_ = shape
    return entry


def single(value: Value, shape: Shape) -> NonTensorNode:
    """One value for a whole batch."""
    return make(build.non_tensor_data, Cells(Pool([value], 1), shape, True), shape)


def per_row(values: list[Value], shape: Shape) -> NonTensorNode:
    """One value for each element, from a flat list that it keeps."""
    if not shape:
        return single(values[0], shape)
    return make(build.non_tensor_stack, _own(values, shape), shape)


def resized(entry: NonTensorNode, shape: Shape) -> NonTensorNode:
    """The single value of `entry`, for another batch size."""
    cells = entry._cells_
    pool = cells.pool if cells.uniform else Pool([entry._first_()], 1)
    return make(type(entry), Cells(pool, shape, True), shape)


def folded(entry: NonTensorNode, ndim: int) -> NonTensorNode:
    """Keep `ndim` dimensions, and turn the others into lists within each value."""
    shape = entry._shape_
    if len(shape) <= ndim:
        return entry
    if entry._is_single_():
        return resized(entry, shape[:ndim])
    count = numel(shape[:ndim])
    return per_row(nest(entry._flat_(), (count, *shape[ndim:])), shape[:ndim])


def join(
    entries: Sequence[NonTensorNode], combine: Callable[[list[Tensor]], Tensor]
) -> NonTensorNode:
    """Merge entries as `combine` merges tensors of their shapes."""
    numbers: list[Tensor] = []
    pools: list[Pool] = []
    start = 0
    for entry in entries:
        cells = entry._cells_
        if cells.uniform:
            pools.append(cells.pool)
            numbers.append(torch.full(entry._shape_, start, device="cpu"))
        elif is_traced():
            cells.pool.lent = True
            pools.append(cells.pool)
            numbers.append(entry._slots_() + start)
        else:
            count = numel(entry._shape_)
            pools.append(Pool(entry._flat_(), count))
            numbers.append(torch.arange(start, start + count, device="cpu").view(entry._shape_))
        start += pools[-1].size
    picked, pool = combine(numbers), Pool([], start, pools)
    shape = tuple(picked.shape)
    if is_traced():
        kind = build.non_tensor_stack if shape else build.non_tensor_data
        return make(kind, Cells(pool, shape, False, picked), shape)
    values = pool.values()
    return per_row([values[slot] for slot in picked.flatten().tolist()], shape)


def _own(values: list[Value], shape: Shape) -> Cells:
    return Cells(Pool(values, len(values)), shape, False)


def _lend(cells: Cells, shape: Shape, slots: Tensor | None) -> Cells:
    """New cells over the same pool. A uniform pool is replaced and never written to."""
    if slots is not None:
        cells.pool.lent = True
    return Cells(cells.pool, shape, slots is None, slots)
