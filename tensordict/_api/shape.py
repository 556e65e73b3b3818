"""Changing the shape of the batch. Most results are views, and have a `with` form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, overload

import torch
from torch import Tensor

from tensordict._core import context, locking, shapes
from tensordict._core.batchop import BatchOp
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.entries.stacked import is_regular, is_stack
from tensordict._core.errors import DimensionError
from tensordict._core.index import along, normalize
from tensordict._core.layout import as_dim, as_shape, int_arguments
from tensordict._core.locking import locked_like
from tensordict._core.node import N, Node
from tensordict._core.types import KeyPath, Shape, ShapeLike
from tensordict._torch.tensors import shares_storage
from tensordict._tree import casting, resize, structure, walk
from tensordict._tree.write import assign, rows, writeback
from tensordict._tree.write.coerce import same_tensor

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection


class ShapeOps(Node):
    """Changing the shape of the batch. The dimensions that follow it are left alone.

    Reshaping and permuting can open a `with` block, whose end writes new and changed entries
    back to the original, in its own shape.
    """

    @overload
    def reshape(self, *sizes: int, inplace: bool = False) -> Self: ...
    @overload
    def reshape(self, shape: Sequence[int], *, inplace: bool = False) -> Self: ...
    @overload
    def reshape(self, *, size: Sequence[int], inplace: bool = False) -> Self: ...
    def reshape(
        self,
        *sizes: ShapeLike,
        shape: Sequence[int] | None = None,
        size: Sequence[int] | None = None,
        inplace: bool = False,
    ) -> Self:
        """Give the batch another shape, copying only the tensors that torch has to."""
        op = shapes.reshape(self._shape_, int_arguments(sizes, shape if size is None else size))
        return applied(self, op, True) if inplace else _reshaped(self, op)

    def view(
        self,
        *shape: ShapeLike | torch.dtype,
        size: ShapeLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self:
        """Give the batch another shape without copying, or reinterpret the tensors as a dtype.

        Args:
            *shape: The new batch size, or one dtype.
            size: The new batch size, by keyword.
            batch_size: With a dtype, the batch size of the result.
        """
        sizes = [item for item in shape if not isinstance(item, torch.dtype)]
        if len(sizes) == len(shape):
            wanted = int_arguments(sizes, batch_size if size is None else size)
            return _reshaped(self, shapes.reshape(self._shape_, wanted, view=True))
        dtype = shape[0]
        if len(shape) > 1 or not isinstance(dtype, torch.dtype):
            raise TypeError(f"view() takes sizes or one dtype, but got {shape}.")
        result = self._map_(lambda tensor: tensor.view(dtype), True)
        # A dtype of another width changes the last dimension, which may belong to the batch.
        resize.recheck(result, self._shape_ if batch_size is None else as_shape(batch_size))
        return result

    def flatten(
        self, start_dim: int | None = None, end_dim: int | None = None, *, inplace: bool = False
    ) -> Self:
        """Merge the batch dimensions from `start_dim` to `end_dim`, by default all of them."""
        op = shapes.flatten(self._shape_, start_dim or 0, -1 if end_dim is None else end_dim)
        return applied(self, op, True) if inplace else _regrouped(self, op)

    def unflatten(
        self, dim: int, unflattened_size: Sequence[int], *, inplace: bool = False
    ) -> Self:
        """Split one batch dimension into several."""
        op = shapes.unflatten(self._shape_, dim, int_arguments([unflattened_size]))
        return applied(self, op, True) if inplace else _regrouped(self, op)

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Remove the batch dimensions of size 1, or those of them that `dim` names."""
        return _reshaped(
            self, shapes.squeeze(self._shape_, None if dim is None else int_arguments([dim]))
        )

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dimension of size 1."""
        return _reshaped(self, shapes.unsqueeze(self._shape_, dim))

    def atleast_1d(self) -> Self:
        """Add leading batch dimensions of size 1 until there is one."""
        return _at_least(self, 1)

    def atleast_2d(self) -> Self:
        """Add leading batch dimensions of size 1 until there are two."""
        return _at_least(self, 2)

    def atleast_3d(self) -> Self:
        """Add leading batch dimensions of size 1 until there are three."""
        return _at_least(self, 3)

    @overload
    def permute(self, *order: int) -> Self: ...
    @overload
    def permute(self, dims: Sequence[int]) -> Self: ...
    def permute(self, *order: ShapeLike, dims: Sequence[int] | None = None) -> Self:
        """Reorder the batch dimensions."""
        return _permuted(self, int_arguments(order, dims))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """Exchange two batch dimensions."""
        return _permuted(self, shapes.swapped(self._shape_, dim0, dim1))

    def swapaxes(self, axis0: int, axis1: int) -> Self:
        """Exchange two batch dimensions, as `transpose` does."""
        return _permuted(self, shapes.swapped(self._shape_, axis0, axis1))

    def swapdims(self, axis0: int, axis1: int) -> Self:
        """Exchange two batch dimensions, as `transpose` does."""
        return _permuted(self, shapes.swapped(self._shape_, axis0, axis1))

    def movedim(self, source: ShapeLike, destination: ShapeLike) -> Self:
        """Move batch dimensions to new places, keeping the order of the others."""
        return _moved(self, source, destination)

    def moveaxis(self, source: ShapeLike, destination: ShapeLike) -> Self:
        """Move batch dimensions, as `movedim` does."""
        return _moved(self, source, destination)

    @overload
    def expand(self, *sizes: int) -> Self: ...
    @overload
    def expand(self, shape: Sequence[int]) -> Self: ...
    @overload
    def expand(self, *, size: Sequence[int]) -> Self: ...
    def expand(
        self,
        *sizes: ShapeLike,
        shape: Sequence[int] | None = None,
        size: Sequence[int] | None = None,
    ) -> Self:
        """Broadcast the batch to a larger shape, without copying.

        A lazy stack of like members that gains dimensions is read into a dense container first.
        """
        wanted = int_arguments(sizes, shape if size is None else size)
        op = shapes.expand(self._shape_, wanted)
        if len(wanted) > len(self._shape_) and is_stack(self) and is_regular(self):
            # Replay buffers are allocated this way, and a lazy one would be slow for good.
            return structure.densified(self, same_tensor)._transform_(op)
        return _view(self, op)

    def broadcast_to(self, shape: ShapeLike) -> Self:
        """Broadcast the batch, as `expand` does."""
        return _view(self, shapes.expand(self._shape_, int_arguments([shape])))

    def expand_as(self, other: TensorCollection | Tensor) -> Self:
        """Broadcast the batch to the shape of a tensor, or each leaf to its like in a container."""
        if not isinstance(other, Node):
            return _view(self, shapes.expand(self._shape_, tuple(other.shape)))

        def widen(path: KeyPath, leaf: Tensor) -> Tensor:
            model = walk.find(other, path)
            return leaf.expand_as(model) if isinstance(model, Tensor) else leaf

        result = self._transform_(shapes.expand(self._shape_, other._shape_))
        if not is_stack(result):
            result = casting.map_with_path(result, widen)
        return locking.locked_like(result, self)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """Return a view of `length` rows along `dim`, from `start`."""
        dim = as_dim(dim, self._shape_)
        size = self._shape_[dim]
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise DimensionError(
                f"Cannot take {length} rows from {start} on: dimension {dim} has {size}."
            )
        rows = self._index_(along(dim, slice(first, first + length), self._shape_))
        return locking.locked_like(rows, self)

    def flip(self, dims: ShapeLike) -> Self:
        """Reverse batch dimensions."""
        return _flipped(self, int_arguments([dims]))

    def fliplr(self) -> Self:
        """Reverse the second batch dimension."""
        return _flipped(self, [1])

    def flipud(self) -> Self:
        """Reverse the first batch dimension."""
        return _flipped(self, [0])

    def roll(
        self, shifts: ShapeLike, dims: ShapeLike | None = None, *, inplace: bool = False
    ) -> Self:
        """Shift rows along `dims`, wrapping round. Without `dims`, along the flattened batch."""
        shape, steps = self._shape_, int_arguments([shifts])
        if dims is None:
            op = shapes.roll_flat(shape, steps)
        else:
            op = shapes.roll(shape, steps, int_arguments([dims]))
        if inplace:
            return applied(self, op, True)
        return reversible(_copy(self, op), self, ShapeOps.roll, [-n for n in steps], dims)

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """Rotate `k` quarter turns in the plane of two batch dimensions."""
        first, second = [as_dim(dim, self._shape_) for dim in dims]
        if first == second:
            raise DimensionError(f"rot90() needs two different dimensions, but got {list(dims)}.")
        flipped = [[], [second], [first, second], [first]][k % 4]
        result = (
            self._transform_(shapes.flip(self._shape_, flipped))
            if flipped
            else self._map_(clone_tensor)
        )
        swap = shapes.permute(self._shape_, shapes.swapped(self._shape_, first, second))
        result = locked_like(result._transform_(swap) if k % 2 else result, self)
        return reversible(result, self, ShapeOps.rot90, -k, dims)

    def repeat(self, *repeats: ShapeLike, inplace: bool = False) -> Self:
        """Copy the batch a number of times along each dimension, as `Tensor.repeat` does."""
        op = shapes.repeat(self._shape_, int_arguments(repeats))
        return applied(self, op, True) if inplace else _copy(self, op)

    def tile(self, dims: ShapeLike) -> Self:
        """Repeat, with missing leading counts taken to be 1."""
        counts = int_arguments([dims])
        counts = (1,) * (len(self._shape_) - len(counts)) + counts
        return _copy(self, shapes.repeat(self._shape_, counts))

    def repeat_interleave(
        self,
        repeats: int | Tensor,
        dim: int | None = None,
        *,
        output_size: int | None = None,
        inplace: bool = False,
    ) -> Self:
        """Repeat each row along `dim`, or each element of the flattened batch.

        Args:
            repeats: One count, or a count for each row.
            dim: The batch dimension.
            output_size: The total, if known. It saves a synchronisation on an accelerator.
            inplace: Let this container take the result.
        """
        node = self if dim is not None else self._transform_(shapes.flatten(self._shape_, 0, -1))
        dim = as_dim(dim or 0, node._shape_)
        device = repeats.device if isinstance(repeats, Tensor) else "cpu"
        picked = torch.arange(node._shape_[dim], device=device).repeat_interleave(
            repeats, output_size=output_size
        )
        result = node._index_(along(dim, picked, node._shape_))
        return assign.in_place_or_new(self, result, True) if inplace else locked_like(result, self)

    def gather(
        self, dim: int, index: Tensor, out: Self | None = None, *, inplace: bool = False
    ) -> Self:
        """Pick rows along `dim` as `torch.gather` does. The result has the shape of the index."""
        result = applied(self, shapes.gather(self._shape_, dim, index), inplace)
        if out is None:
            return result
        rows.write(out, None, result, rows.Missing.CREATE)
        return out

    def masked_select(self, mask: Tensor, *, inplace: bool = False) -> Self:
        """Keep the rows where a mask over the leading batch dimensions is true."""
        while mask.ndim > len(self._shape_) and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        return assign.in_place_or_new(
            self, self._index_(normalize(mask.bool(), self._shape_)), inplace
        )


def applied(node: N, op: BatchOp, inplace: bool) -> N:
    """Run an operation. With `inplace`, the container itself becomes the result."""
    return assign.in_place_or_new(node, node._transform_(op), inplace)


def _view(node: N, op: BatchOp) -> N:
    result = node._transform_(op)
    if not node._locked_:
        return result
    if node._backing_ is not None and _all_views(result, node):
        node._backing_.viewed(result)
    return locking.lock(result)


def _all_views(result: Node, node: Node) -> bool:
    """Whether no tensor was copied, as a reshape may have to."""
    pairs = zip(walk.tensors(result), walk.tensors(node), strict=False)
    return not is_stack(result) and all(shares_storage(new, old) for new, old in pairs)


def _reshaped(node: N, op: BatchOp) -> N:
    old = node._shape_
    unchanged = op.ndim == len(op.shape) and op.shape == old[: op.ndim]
    return reversible(node if unchanged else _view(node, op), node, _reshape_back, old)


def _regrouped(node: N, op: BatchOp) -> N:
    """`_reshaped`, but always a new container, to which a caller may add keys of its own."""
    return reversible(_view(node, op), node, _reshape_back, node._shape_)


def _permuted(node: N, order: Sequence[int]) -> N:
    op = shapes.permute(node._shape_, order)
    unchanged = op.dims == tuple(range(op.ndim))
    return reversible(node if unchanged else _view(node, op), node, _permute_back, op.dims)


def _moved(node: N, source: ShapeLike, destination: ShapeLike) -> N:
    order = shapes.moved(node._shape_, int_arguments([source]), int_arguments([destination]))
    return _permuted(node, order)


def reversible(result: N, origin: Node, inverse: Callable[..., Node], *args: object) -> N:
    """Let a `with` block on `result` end by writing `inverse(result, *args)` to the origin."""
    return context.reversible(result, origin, writeback.through, inverse, *args)


def _reshape_back(node: Node, shape: Shape) -> Node:
    return node._transform_(shapes.reshape(node._shape_, shape))


def _permute_back(node: Node, order: Shape) -> Node:
    return node._transform_(
        shapes.permute(node._shape_, [order.index(d) for d in range(len(order))])
    )


def _at_least(node: N, ndim: int) -> N:
    shape = node._shape_
    if len(shape) >= ndim:
        return context.irreversible(node)
    wider = _view(node, shapes.expand(shape, (1,) * (ndim - len(shape)) + shape))
    return reversible(wider, node, _reshape_back, shape)


def _copy(node: N, op: BatchOp) -> N:
    return locked_like(node._transform_(op), node)


def _flipped(node: N, dims: Sequence[int]) -> N:
    result = _copy(node, shapes.flip(node._shape_, dims))
    reversible(result, node, _flipped, dims)
    return result
