"""Each operation on batch dimensions, described once as a `BatchOp` from the batch size."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core.batchop import BatchOp, Dims, Reorder
from tensordict._core.errors import DimensionError
from tensordict._core.layout import as_dim, broadcasts_to, numel
from tensordict._core.types import Shape


def reshape(old: Shape, new: Shape, view: bool = False, keeps_names: bool = False) -> BatchOp:
    """The same elements in another shape. With `view`, torch refuses to copy."""
    new = _resolved(new, numel(old))
    ndim = len(old)

    def leaf(tensor: Tensor, shape: Shape) -> Tensor:
        full = shape + tuple(tensor.shape)[ndim:]
        if not full:  # Sizes are passed one by one, which is faster but cannot spell none.
            return tensor.view(())
        return tensor.view(*full) if view else tensor.reshape(*full)

    return BatchOp(ndim, new, _unchanged_ends(old, new), leaf, (), False, keeps_names)


def flatten(old: Shape, start: int, end: int) -> BatchOp:
    """Merge the dimensions from `start` to `end`."""
    if not old:
        return reshape(old, (1,))
    start, end = as_dim(start, old), as_dim(end, old)
    if end < start:
        raise DimensionError(f"start_dim ({start}) must not come after end_dim ({end}).")
    op = reshape(old, (*old[:start], numel(old[start : end + 1]), *old[end + 1 :]), False, True)
    op.dims = (*range(start), start if start == end else None, *range(end + 1, len(old)))
    return op


def unflatten(old: Shape, dim: int, sizes: Shape) -> BatchOp:
    """Split one dimension. The last of the new ones takes its name."""
    dim = as_dim(dim, old)
    sizes = _resolved(sizes, old[dim])
    op = reshape(old, (*old[:dim], *sizes, *old[dim + 1 :]), True, True)
    op.dims = (*range(dim), *[None] * (len(sizes) - 1), *range(dim, len(old)))
    return op


def unsqueeze(old: Shape, dim: int) -> BatchOp:
    """Add a dimension of size 1."""
    at = as_dim(dim, old, 1)
    return BatchOp(at, (*old[:at], 1), (*range(at), None), lambda t, _: t.unsqueeze(at))


def squeeze(old: Shape, dims: Sequence[int] | None) -> BatchOp:
    """Remove those of `dims`, or of all dimensions, that have size 1."""
    asked = range(len(old)) if dims is None else [as_dim(dim, old) for dim in dims]
    gone = [dim for dim in asked if old[dim] == 1]
    kept = tuple([dim for dim in range(len(old)) if dim not in gone])
    return BatchOp(len(old), tuple([old[dim] for dim in kept]), kept, lambda t, _: t.squeeze(gone))


def permute(old: Shape, dims: Sequence[int]) -> BatchOp:
    """Reorder the leading dimensions."""
    order = tuple([as_dim(dim, old) for dim in dims])
    ndim = len(order)
    if sorted(order) != list(range(ndim)):
        raise DimensionError(
            f"Expected a permutation of {list(range(ndim))}, but got {list(dims)}."
        )
    shape = tuple([old[dim] for dim in order])
    return BatchOp(ndim, shape, order, lambda t, _: t.permute((*order, *range(ndim, t.ndim))))


def swapped(old: Shape, first: int, second: int) -> list[int]:
    """The permutation that exchanges two dimensions."""
    order = list(range(len(old)))
    first, second = as_dim(first, old), as_dim(second, old)
    order[first], order[second] = second, first
    return order


def moved(old: Shape, source: Sequence[int], destination: Sequence[int]) -> list[int]:
    """The permutation that takes each source dimension to its destination."""
    sources = [as_dim(dim, old) for dim in source]
    places = [as_dim(dim, old) for dim in destination]
    if not len(set(sources)) == len(set(places)) == len(sources) == len(places):
        raise DimensionError(
            f"Expected as many distinct sources as destinations, but got {sources} and {places}."
        )
    order = [dim for dim in range(len(old)) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return order


def expand(old: Shape, new: Shape) -> BatchOp:
    """Broadcast, without copying. A size of -1 keeps the dimension."""
    ndim, added = len(old), len(new) - len(old)
    shape = tuple([old[i - added] if n == -1 and i >= added else n for i, n in enumerate(new)])
    if not broadcasts_to(old, shape) or any([size < 0 for size in shape[:added]]):
        raise DimensionError(f"Cannot expand batch size {list(old)} to {list(new)}.")
    dims = (*[None] * added, *range(ndim))
    return BatchOp(ndim, shape, dims, lambda t, size: t.expand((*size, *t.shape[ndim:])))


def repeat(old: Shape, counts: Shape) -> BatchOp:
    """Copy the batch along each dimension. Extra counts add leading dimensions."""
    ndim, added = len(old), len(counts) - len(old)
    if added < 0 or any([count < 0 for count in counts]):
        raise DimensionError(
            f"Expected a count of 0 or more for each dimension of batch size {list(old)}, but "
            f"got {list(counts)}."
        )
    shape = tuple([size * n for size, n in zip((1,) * added + old, counts, strict=True)])
    return BatchOp(
        ndim,
        shape,
        (*[None] * added, *range(ndim)),
        lambda t, _: t.repeat((*counts, *[1] * (t.ndim - ndim))),
        tuple([dim for dim in range(ndim) if counts[added + dim] != 1]),
        copies=True,
    )


def flip(old: Shape, dims: Sequence[int]) -> BatchOp:
    """Reverse dimensions."""
    return reordering(old, tuple([as_dim(dim, old) for dim in dims]), torch.flip)


def roll(old: Shape, shifts: Shape, dims: Sequence[int]) -> BatchOp:
    """Shift dimensions, wrapping round."""
    rolled = tuple([as_dim(dim, old) for dim in dims])
    if len(shifts) != len(rolled) or not rolled:
        raise DimensionError(
            f"Expected one shift for each of {list(dims)}, but got {list(shifts)}."
        )
    return reordering(old, rolled, lambda tensor, moved: tensor.roll(shifts, moved))


def reordering(old: Shape, moved: tuple[int, ...], reorder: Reorder) -> BatchOp:
    """Copy the rows in another order along the dimensions `moved`."""
    ndim = max(moved, default=-1) + 1
    dims = tuple(range(ndim))
    return BatchOp(
        ndim, old[:ndim], dims, lambda t, _: reorder(t, moved), moved, True, True, reorder
    )


def roll_flat(old: Shape, shifts: Shape) -> BatchOp:
    """Shift the elements of the whole batch, in order, wrapping round."""
    ndim, every = len(old), tuple(range(len(old)))

    def leaf(tensor: Tensor, _: Shape) -> Tensor:
        return tensor.reshape((numel(old), *tensor.shape[ndim:])).roll(shifts, 0).view(tensor.shape)

    return BatchOp(ndim, old, every, leaf, every, copies=True)


def gather(old: Shape, dim: int, index: Tensor) -> BatchOp:
    """Pick rows as `torch.gather` does. The index covers the leading batch dimensions."""
    dim, ndim, shape = as_dim(dim, old), index.ndim, tuple(index.shape)
    if not dim < ndim <= len(old) or any(i != dim and n > old[i] for i, n in enumerate(shape)):
        raise DimensionError(
            f"Cannot gather along dimension {dim} of batch size {list(old)} with an index of "
            f"shape {list(shape)}."
        )

    def leaf(tensor: Tensor, _: Shape) -> Tensor:
        features = tensor.shape[ndim:]
        spread = index.to(tensor.device)[(..., *[None] * len(features))]
        return torch.gather(tensor, dim, spread.expand((*shape, *features)))

    return BatchOp(ndim, shape, tuple(range(ndim)), leaf, tuple(range(ndim)), copies=True)


def _resolved(shape: Shape, count: int) -> Shape:
    """Work out the size given as -1, and check that there are `count` elements."""
    if count < 0:
        raise DimensionError(
            "The members of this lazy stack differ in batch size, so it can be indexed but not "
            "reshaped."
        )
    known, free = 1, 0
    for size in shape:
        if size < 0:
            free += 1 if size == -1 else 2
        else:
            known *= size
    if free == 0 and known == count:
        return shape
    if free == 1 and known > 0 and count % known == 0:
        return tuple([count // known if size == -1 else size for size in shape])
    raise DimensionError(f"The shape {list(shape)} is invalid for a batch of {count} elements.")


def _unchanged_ends(old: Shape, new: Shape) -> Dims:
    """A reshape leaves alone the leading and the trailing dimensions that keep their size."""
    most = min(len(old), len(new))
    head = tail = 0
    while head < most and old[head] == new[head]:
        head += 1
    while head + tail < most and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    return (*range(head), *[None] * (len(new) - head - tail), *range(len(old) - tail, len(old)))
