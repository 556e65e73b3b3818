"""Normalising every index form that torch has into one that applies to batch dimensions only."""

from __future__ import annotations

import array
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.batchop import BatchOp, Dims
from tensordict._core.errors import DimensionError
from tensordict._core.types import Shape
from tensordict._torch.functorch import transforms_active

# Index items are told apart by exact type, which a checker cannot follow.
Item = Any

EVERYTHING = slice(None)


class BatchIndex:
    """An index of the first `ndim` dimensions, which turns them into dimensions of size `shape`.

    Attributes:
        at: What to put in a tensor's brackets: one item or a tuple of ints, slices, None, bools
            and integer tensors. It has no Ellipsis, list or mask.
        dims: For each new dimension, the old one that it continues, or None.
        basic: Whether the result is a view.
        gathers: Whether it is one row of positions on the CPU, as `index_select` takes.
    """

    __slots__ = ("at", "basic", "dims", "gathers", "ndim", "shape")

    def __init__(
        self, at: Item, ndim: int, shape: Shape, dims: Dims, basic: bool, gathers: bool = False
    ) -> None:
        self.at: Item = at
        self.ndim: int = ndim
        self.shape: Shape = shape
        self.dims: Dims = dims
        self.basic: bool = basic
        self.gathers: bool = gathers

    def items(self) -> tuple[Item, ...]:
        """The index as a tuple."""
        return self.at if isinstance(self.at, tuple) else (self.at,)

    def on(self, device: torch.device) -> Item:
        """The index with its tensors where a tensor on `device` can use them."""
        if self.basic:
            return self.at
        return tuple([i.to(device) if isinstance(i, Tensor) else i for i in self.items()])

    def as_op(self) -> BatchOp:
        """The same selection, for entries that follow general operations."""
        return BatchOp(
            self.ndim,
            self.shape,
            self.dims,
            lambda tensor, _: tensor[self.on(tensor.device)],
            moved=tuple(range(self.ndim)),
            copies=not self.basic,
        )


def normalize(index: Item, shape: Shape) -> BatchIndex:
    """Work out what `index` selects from a batch of this shape."""
    if shape:
        kind = type(index)
        if kind is int:
            if not -shape[0] <= index < shape[0]:
                raise _out_of_bounds(index, 0, shape)
            return BatchIndex(index, 1, (), (), True)
        if kind is slice:
            return BatchIndex(index, 1, (_slice_length(index, shape[0]),), (0,), True)
        if kind is Tensor and index.dtype is torch.int64 and index.ndim == 1:
            return BatchIndex(
                index, 1, (index.shape[0],), (0,), False, index.is_cpu and not is_traced()
            )
        if kind is tuple and 1 < len(index) <= len(shape):
            view = _view(index, shape)
            if view is not None:
                return view
    return normalize_general(index, shape)


def _view(items: tuple[Item, ...], shape: Shape) -> BatchIndex | None:
    """The shortcut for slices and for ints that are in bounds."""
    sizes: Shape = ()
    dims: Dims = ()
    for dim, item in enumerate(items):
        if type(item) is slice:
            sizes += (_slice_length(item, shape[dim]),)
            dims += (dim,)
        elif type(item) is not int or not -shape[dim] <= item < shape[dim]:
            return None
    return BatchIndex(items, len(items), sizes, dims, True)


def along(dim: int, item: Item, shape: Shape) -> BatchIndex:
    """Normalise an index of the one dimension `dim`."""
    return normalize((*[EVERYTHING] * dim, item) if dim else item, shape)


def normalize_general(index: Item, shape: Shape) -> BatchIndex:
    """`normalize` without its shortcuts."""
    items = _spelt_out(index, shape)
    sizes: list[int] = []
    dims: list[int | None] = []
    picks: list[tuple[int, int | None, Shape]] = []  # (place in the result, dimension, shape)
    dim = 0
    basic = True
    for item in items:
        if item is None:
            sizes.append(1)
            dims.append(None)
        elif isinstance(item, bool):
            picks.append((len(sizes), None, (int(item),)))
        else:
            if isinstance(item, slice):
                sizes.append(_slice_length(item, shape[dim]))
                dims.append(dim)
            elif not isinstance(item, Tensor):
                if shape[dim] != -1 and not -shape[dim] <= item < shape[dim]:
                    raise _out_of_bounds(item, dim, shape)
            elif item.ndim:
                picks.append((len(sizes), dim, tuple(item.shape)))
            else:
                basic = False
            dim += 1
    if picks:
        # As in torch, the picked dimensions stay in place if nothing lies between them.
        place = picks[0][0] if picks[0][0] == picks[-1][0] else 0
        block = _broadcast([pick[2] for pick in picks])
        continued = picks[0][1] if len(picks) == len(block) == 1 else None
        sizes = [*sizes[:place], *block, *sizes[place:]]
        dims = [*dims[:place], *[None] * (len(block) - 1), continued, *dims[place:]]
    at = items[0] if len(items) == 1 else tuple(items)
    return BatchIndex(at, dim, tuple(sizes), tuple(dims), basic and not picks)


def check_bounds(index: BatchIndex, shape: Shape) -> None:
    """Check tensor items before a write, which torch would abandon half done."""
    if is_traced():
        return
    for dim, item in enumerate([i for i in index.items() if consumes_dim(i)]):
        # Reading an accelerator's index would stall it; there the kernel asserts.
        if isinstance(item, Tensor) and item.is_cpu and item.numel() and shape[dim] != -1:
            few = item.ndim == 1 and item.shape[0] < 64  # Then a list is quicker than a kernel.
            positions = item.tolist() if few else [*map(int, torch.aminmax(item))]
            for position in (min(positions), max(positions)):
                if not -shape[dim] <= position < shape[dim]:
                    raise _out_of_bounds(position, dim, shape)


def consumes_dim(item: Item) -> bool:
    """Say whether a normalised item indexes an existing dimension."""
    return item is not None and not isinstance(item, bool)


def is_traced() -> bool:
    """Say whether tensors may have no values to read: under torch.compile or torch.func."""
    return is_compiling() or transforms_active()


def positions_tensor(positions: Item) -> Tensor:
    """Convert a list of positions or of bools to a tensor."""
    if len(positions) == 0:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    if type(positions[0]) is int and not is_traced():
        try:  # Five times as fast as torch.tensor.
            return torch.frombuffer(array.array("q", positions), dtype=torch.int64)
        except TypeError:
            pass
    return torch.tensor(positions, device="cpu")


def _spelt_out(index: Item, shape: Shape) -> list[Item]:
    """Convert the items, and replace the Ellipsis with slices and each mask with positions."""
    several = isinstance(index, tuple) or (isinstance(index, list) and _acts_as_tuple(index))
    given = [_convert(item) for item in (index if several else (index,))]
    used = sum([_width(item) for item in given])
    if used > len(shape):
        raise DimensionError(
            f"too many indices for batch size {list(shape)}: the index covers {used} dimensions. "
            "An index applies to batch dimensions only; pass batch_size when you build the "
            "container, or call auto_batch_size_()."
        )
    if len([item for item in given if item is Ellipsis]) > 1:
        raise DimensionError("An index can hold only one Ellipsis.")
    items: list[Item] = []
    dim = 0
    for item in given:
        width = len(shape) - used if item is Ellipsis else _width(item)
        if item is Ellipsis:
            items += [EVERYTHING] * width
        elif isinstance(item, Tensor) and item.dtype is torch.bool:
            if tuple(item.shape) != shape[dim : dim + width]:
                raise DimensionError(
                    f"A mask of shape {list(item.shape)} does not match batch size {list(shape)} "
                    f"at dimension {dim}."
                )
            items += item.nonzero().unbind(1)
        else:
            items.append(item)
        dim += width
    return items


def _acts_as_tuple(items: list[Item]) -> bool:
    first = items[0] if items else 0
    if isinstance(first, Tensor):
        return first.ndim > 0
    return first is None or first is Ellipsis or isinstance(first, slice)


def _convert(item: Item) -> Item:
    if item is None or item is Ellipsis or isinstance(item, (int, slice, torch.SymInt)):
        return item
    if isinstance(item, (list, tuple, range)):
        item = positions_tensor(item)
    elif isinstance(item, (np.ndarray, np.bool_)):
        item = torch.from_numpy(np.array(item))
    elif not isinstance(item, Tensor):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise DimensionError(
            "An index is a key, or is made of ints, slices, None, Ellipsis, lists and tensors, "
            f"but it holds {item!r}."
        )
    if item.is_floating_point() or item.is_complex():
        raise DimensionError(f"An index must hold integers or bools, but it is {item.dtype}.")
    is_mask = item.dtype in (torch.bool, torch.uint8)
    if item.ndim == 0 and (is_mask or not is_traced()):
        return bool(item) if is_mask else int(item)
    return item.bool() if is_mask else item.long()


def _width(item: Item) -> int:
    """How many batch dimensions a converted item covers."""
    if isinstance(item, Tensor):
        return item.ndim if item.dtype is torch.bool else 1
    return int(item is not Ellipsis and consumes_dim(item))


def _slice_length(span: slice, size: int) -> int:
    if span.step is not None and span.step <= 0:
        raise DimensionError(f"A step must be positive, but got {span.step}. Use flip().")
    if span.start is None and span.stop is None and span.step is None:
        return size
    if is_compiling():  # slice.indices would fix a symbolic size.
        return torch.empty(size, device="meta")[span].shape[0]
    return len(range(size)[span])


def _broadcast(shapes: list[Shape]) -> Shape:
    if len(shapes) == 1:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]  # Untyped in torch.
    except RuntimeError:
        raise DimensionError(f"Indices of shapes {shapes} cannot be broadcast together.") from None


def _out_of_bounds(position: int, dim: int, shape: Shape) -> IndexError:
    return IndexError(
        f"index {position} is out of bounds for dimension {dim} of batch size {list(shape)}."
    )


def compose(outer: BatchIndex, inner: BatchIndex, shape: Shape) -> BatchIndex:
    """One index that selects what `inner` selects from the result of `outer`."""
    further = max(inner.ndim - len(outer.shape), 0)
    sizes = shape[: outer.ndim + further]
    if not sizes:
        return normalize(_trivial(outer, inner), shape)
    check_bounds(inner, outer.shape + shape[outer.ndim :])
    cpu = torch.device("cpu")
    coordinates = []
    for dim, size in enumerate(sizes):
        # Expanded, so that only the result takes memory.
        grid = torch.arange(size, device=cpu).view(-1, *[1] * (len(sizes) - dim - 1)).expand(sizes)
        coordinates.append(grid[outer.on(cpu)][inner.on(cpu)])
    return normalize(tuple(coordinates), shape)


def _trivial(outer: BatchIndex, inner: BatchIndex) -> tuple[Item, ...]:
    """Compose indices that only add dimensions."""
    result = torch.empty((), device="cpu")[outer.at][inner.at].shape
    if any(size != 1 for size in result):
        raise DimensionError(
            f"A view of a 0-d container cannot have batch size {list(result)}. Index a "
            "to_tensordict() copy instead."
        )
    return (None,) * len(result)
