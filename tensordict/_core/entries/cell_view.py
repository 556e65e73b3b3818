"""`NonTensorNode`: a view of `Cells` with a batch size, which a non-tensor entry is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, errors
from tensordict._core.batchop import BatchOp, Dims, follow_names
from tensordict._core.entries.cells import (
    Cells,
    Pool,
    all_alike,
    all_immutable,
    cloned,
    interchangeable,
    listed,
    nest,
)
from tensordict._core.index import BatchIndex, is_traced
from tensordict._core.layout import numel
from tensordict._core.node import Node
from tensordict._core.types import Names, Shape, Value
from tensordict._torch.tensors import base_of, shares_storage

E = TypeVar("E", bound="NonTensorNode")


class NonTensorNode(Node):
    """A view of `Cells`. It has a batch size and no keys.

    The class of an instance is only a label. A write through another view can give the rows of
    a `NonTensorData` different values, and every method here still reads them rightly.
    """

    _is_leaf_ = True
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
        return self._cells_.lookup is not None and self._cells_.pool.is_mapped()

    def _is_single_(self) -> bool:
        """Whether it reads as one value. Traced code says so only if it need not look."""
        if self._is_per_row_:
            return False
        if self._cells_.uniform:
            return True
        if is_compiling() or self._is_mapped_():
            return isinstance(self._where_, int)
        if len(self._shape_) == 0:
            return True
        if self._cells_.lookup is None or is_traced():
            return all_alike(self._flat_())
        values = self._cells_.pool.values()
        return all_alike([values[place] for place in listed(torch.unique(self._slots_()))])

    def _is_shared_(self) -> bool:
        """Whether its values lie elsewhere too: it is a view, or a file mirrors it."""
        return self._where_ is not None or self._cells_.on_write is not None

    def _first_(self) -> Value:
        cells, where = self._cells_, self._where_
        if cells.uniform:
            return cells.pool.values()[0]
        if isinstance(where, int) and cells.lookup is None:
            return cells.take([where])[0]
        if is_traced() or not numel(self._shape_):
            return self._flat_()[0]
        slot = where[(0,) * where.ndim] if isinstance(where, Tensor) else where
        return cells.take([0 if slot is None else int(slot)])[0]

    def _flat_(self) -> list[Value]:
        """The value of each element, in a new list."""
        if self._is_mapped_():
            raise RuntimeError(
                "Inside vmap, a per-row value can be passed on but not read, as the function "
                "runs once for all rows."
            )
        cells = self._cells_
        if not cells.uniform and not is_traced():
            if self._where_ is not None:
                return cells.take(listed(self._numbers_()))
            if cells.lookup is not None:
                cells.settle()
        values = cells.pool.values()
        if cells.uniform:
            return values * numel(self._shape_)
        if self._where_ is None and cells.lookup is None:
            return list(values)
        return [values[place] for place in listed(self._slots_())]

    def _plain_(self) -> Value:
        """The one value, or nested lists of them."""
        if self._is_mapped_():
            return self
        if self._is_single_():
            return self._first_()
        if is_compiling() and not self._is_per_row_ and all_alike(self._cells_.pool.values()):
            return self._cells_.pool.values()[0]
        return nest(self._flat_(), self._shape_)

    def _numbers_(self) -> Tensor:
        """The slot of each element."""
        where = self._where_
        if where is None:
            return self._cells_.grid()
        return torch.tensor(where, device="cpu") if isinstance(where, int) else where

    def _selected_(self, index: BatchIndex | None) -> Tensor:
        """The slots that an index selects."""
        slots = self._numbers_()
        return slots if index is None else slots[index.on(slots.device)]

    def _is_one_row_(self, index: BatchIndex) -> bool:
        """Whether an index is itself the number of a slot, so that no tensor is needed."""
        return self._where_ is None and type(index.at) is int and len(self._shape_) == 1

    def _slots_(self) -> Tensor:
        """The place in the pool of each element's value."""
        cells = self._cells_
        if cells.uniform:
            return torch.zeros(self._shape_, dtype=torch.int64, device="cpu")
        if cells.lookup is None:
            return self._numbers_()
        return cells.lookup if self._where_ is None else _take(cells.lookup, self._numbers_())

    # Traversals.

    def _index_(self, index: BatchIndex) -> Self:
        if self._is_one_row_(index):
            row = index.at if index.at >= 0 else index.at + self._shape_[0]
            return self._view_(self._cells_, row, (), None)
        return self._transform_(index.as_op())

    def _transform_(self, op: BatchOp) -> Self:
        cells = self._cells_
        shape = op.shape + self._shape_[op.ndim :]
        varying = self._varying_after_(op.ndim, op.dims)
        where = None
        if op.copies:
            cells = _copied(
                cells, shape, None if cells.uniform else op.leaf(self._slots_(), op.shape)
            )
        else:
            numbers = self._numbers_()
            where = op.leaf(numbers, op.shape)
            if not _is_view(where, numbers):
                places = where if cells.lookup is None else _take(cells.lookup, where)
                cells, where = _copied(cells, shape, None if cells.uniform else places), None
        result = self._view_(cells, where, shape, varying)
        if self._names_ is not None and op.keeps_names:
            result._names_ = follow_names(self._names_, op.ndim, op.dims)
        return result

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        if views and (device is None or device == self._device_):
            return self
        if views:
            result = self._view_(self._cells_, self._where_, self._shape_, self._varying_)
            result._names_ = self._names_
            result._owner_ = self if self._owner_ is None else self._owner_
        else:
            result = self._copy_(deep=fn is clone_tensor)
        if device is not None:
            result._device_ = device
        return result

    def _copy_(self, deep: bool = False) -> Self:
        """The same values in cells of their own. `deep` copies mutable values too."""
        cells, shape = self._cells_, self._shape_
        compact = cells.lookup is not None and self._where_ is None and not is_traced()
        if compact and (not deep or all_immutable(cells.pool.values())):
            cells.pool.lent = True
            cells = Cells(cells.pool, shape, False, cells.lookup)  # No write changes a lookup.
        elif is_traced():
            whole = cells.uniform or (self._where_ is None and cells.lookup is None)
            if not cells.uniform:
                cells.pool.lent = True
            cells = Cells(
                cells.pool, shape, cells.uniform, None if whole else self._slots_().clone()
            )
        elif cells.uniform:
            value = self._first_()
            cells = Cells(Pool([cloned(value) if deep else value], 1), shape, True)
        elif deep and self._is_single_():
            cells = Cells(Pool([cloned(self._first_())], 1), shape, True)
        else:
            values = self._flat_()
            if deep and not all_immutable(values):
                values = [cloned(value) for value in values]
            cells = _own(values, shape)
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
        if self._is_per_row_ and (len(shape) == 0 or varying == ()):
            kind = build.non_tensor_data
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
            whole = index is None or (index.basic and index.shape == self._shape_[: index.ndim])
            if (whole and self._where_ is None) or len(cells.shape) == 0:
                if not is_compiling():
                    return cells.fill(value._first_())
                cells.pool = resized(value, ())._cells_.pool  # The box stays shut.
                return cells.written()
            if not is_compiling() and interchangeable(self._first_(), value._first_()):
                return None
        if is_compiling():
            return self._redirect_(index, value)
        incoming = [value._first_()] if one_value else value._flat_()
        if cells.uniform and all_alike([self._first_(), *incoming]):
            return None  # It still reads as one value.
        shape: Shape
        if index is not None and self._is_one_row_(index):
            places, shape = [index.at % self._shape_[0]], ()
        else:
            slots = self._selected_(index)
            places, shape = listed(slots), tuple(slots.shape)
        if one_value:
            incoming = incoming * len(places)
        elif value._shape_ != shape:
            order = torch.arange(len(incoming), device="cpu").view(value._shape_)
            incoming = [incoming[at] for at in listed(order.expand(shape))]
        for entry in (self, self._owner_):
            if entry is not None and entry._shape_:
                entry.__class__ = build.non_tensor_stack  # pyright: ignore[reportAttributeAccessIssue]  # Classes are only labels.
                if not one_value:
                    entry._varying_ = None
        return cells.put(places, incoming)

    def _redirect_(self, index: BatchIndex | None, value: NonTensorNode) -> None:
        """A write for compiled code: point the slots at the pool of `value`."""
        cells, theirs = self._cells_, value._cells_.pool
        slots = self._selected_(index)
        lookup = make(type(self), cells, cells.shape)._slots_().flatten().clone()
        lookup[slots.flatten()] = (value._slots_() + cells.pool.size).expand_as(slots).flatten()
        theirs.lent = True
        cells.pool = Pool([], cells.pool.size + theirs.size, [cells.pool, theirs])
        cells.lookup, cells.uniform = lookup.view(cells.shape), False
        cells.written()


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
    entries: Sequence[NonTensorNode],
    combine: Callable[[list[Tensor]], Tensor],
    label: type[NonTensorNode] | None = None,
) -> NonTensorNode:
    """Merge entries as `combine` merges tensors of their shapes.

    Traced code passes a `label` for a result that reads as one value if all turn out alike.
    """
    numbers: list[Tensor] = []
    pools: list[Pool] = []
    start = 0
    for entry in entries:
        cells = entry._cells_
        if cells.uniform:
            pools.append(cells.pool)
            numbers.append(torch.full(entry._shape_, start, device="cpu"))
        elif is_traced() or cells.lookup is not None:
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
        kind = label or (build.non_tensor_stack if shape else build.non_tensor_data)
        return make(kind, Cells(pool, shape, False, picked), shape)
    values = pool.values()
    if shape and _is_compact(picked, pool):
        return make(build.non_tensor_stack, Cells(pool, shape, False, picked), shape)
    return per_row([values[slot] for slot in listed(picked)], shape)


def _own(values: list[Value], shape: Shape) -> Cells:
    return Cells(Pool(values, len(values)), shape, False)


def _copied(cells: Cells, shape: Shape, places: Tensor | None) -> Cells:
    """New cells with the values at these places of the pool, or with its one value."""
    if places is None:  # A uniform pool is replaced and never written to, so it can be shared.
        return Cells(cells.pool, shape, True)
    if cells.lookup is None and not is_traced():
        return _own(cells.take(listed(places)), shape)
    if is_traced() or _is_compact(places, cells.pool):
        cells.pool.lent = True
        return Cells(cells.pool, shape, False, places)
    values = cells.pool.values()
    return _own([values[place] for place in listed(places)], shape)


def _is_compact(places: Tensor, pool: Pool) -> bool:
    """Whether values repeat so often that their places cost far less than a list of them."""
    return places.numel() > 16 * pool.size + 256


def _take(lookup: Tensor, slots: Tensor) -> Tensor:
    return lookup.flatten()[slots.flatten()].view(slots.shape)


def _is_view(result: Tensor, source: Tensor) -> bool:
    if is_traced():  # Of the operations that declare no copy, only a reshape may make one.
        return result is source or base_of(result) is not None
    return shares_storage(result, source)
