"""Reductions of the leaves: statistics, then extremes, then `all` and `any`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from tensordict._core.layout import as_dim
from tensordict._core.locking import locked_like
from tensordict._core.node import Node
from tensordict._core.types import Shape, ShapeLike, Value
from tensordict._math import extremes, pairwise, search
from tensordict._math import reduce as reduction
from tensordict._math.extremes import OneDim
from tensordict._math.reduce import Dim, Rename, over_one_dim

DType: TypeAlias = torch.dtype | None
Interpolation: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
Apart: TypeAlias = Literal[False] | None
"""The values of `reduce` that give a result for each leaf."""

T = TypeVar("T")


class Extremes(NamedTuple, Generic[T]):
    """How a checker sees the named tuples of torch, when they hold containers."""

    values: T
    indices: T


class ReductionOps(Node):
    """Statistics of each leaf, or of all together. `sum` explains the shared arguments."""

    # With one parameter on a line, these signatures would take 400 more of them. They return
    # `Value` where the type depends on flags that a checker does not know.
    # fmt: off

    @overload
    def sum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
            reduce: Apart = ..., key_transform: None = ...) -> Self: ...
    @overload
    def sum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ..., reduce: Literal[True],
            key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def sum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
            reduce: bool | None = ..., key_transform: Rename | None = ...) -> Value: ...
    def sum(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
            reduce: bool | None = None, key_transform: Rename | None = None) -> Value:
        """Add up the elements of each leaf.

        A single non-tensor value stays. Per-row values along a reduced dimension belong to no
        row of the result, and are left out.

        Args:
            dim: The batch dimensions to reduce. `"feature"` reduces all others, and None all.
            keepdim: Keep the reduced dimensions, with size 1.
            dtype: The dtype to compute in.
            reduce: Reduce all leaves together, and return one tensor. With an int `dim`, the
                leaves are concatenated along it first.
            key_transform: Renames each key of a resulting container, which is then untyped.
        """
        fn = _in_dtype(torch.sum, dtype)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: Apart = ...) -> Self: ...
    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: Literal[True]) -> Tensor: ...
    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: bool | None = ...) -> Value: ...
    def nansum(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
               reduce: bool | None = None) -> Value:
        """Like `sum`, but count NaN as zero."""
        fn = _in_dtype(torch.nansum, dtype)
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Apart = ..., key_transform: None = ...) -> Self: ...
    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[True], key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: bool | None = ..., key_transform: Rename | None = ...) -> Value: ...
    def mean(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
             reduce: bool | None = None, key_transform: Rename | None = None) -> Value:
        """Average the elements of each leaf. The arguments are those of `sum`."""
        fn = _in_dtype(torch.mean, dtype)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: Apart = ...) -> Self: ...
    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: Literal[True]) -> Tensor: ...
    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: bool | None = ...) -> Value: ...
    def nanmean(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
                reduce: bool | None = None) -> Value:
        """Like `mean`, but leave NaN out."""
        fn = _in_dtype(torch.nanmean, dtype)
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Apart = ...) -> Self: ...
    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[True]) -> Tensor: ...
    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: bool | None = ...) -> Value: ...
    def prod(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
             reduce: bool | None = None) -> Value:
        """Multiply the elements of each leaf. The arguments are those of `sum`."""
        fn = over_one_dim(_in_dtype(torch.prod, dtype))
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def std(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: Apart = ..., key_transform: None = ...) -> Self: ...
    @overload
    def std(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: Literal[True], key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def std(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: bool | None = ..., key_transform: Rename | None = ...) -> Value: ...
    def std(self, dim: Dim = None, keepdim: bool = False, *, correction: float = 1,
            reduce: bool | None = None, key_transform: Rename | None = None) -> Value:
        """Return the standard deviation of each leaf, over `n - correction`. Otherwise as `sum`."""
        fn = partial(torch.std, correction=correction)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def var(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: Apart = ..., key_transform: None = ...) -> Self: ...
    @overload
    def var(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: Literal[True], key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def var(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: bool | None = ..., key_transform: Rename | None = ...) -> Value: ...
    def var(self, dim: Dim = None, keepdim: bool = False, *, correction: float = 1,
            reduce: bool | None = None, key_transform: Rename | None = None) -> Value:
        """Return the variance of each leaf, over `n - correction`. Otherwise as `sum`."""
        fn = partial(torch.var, correction=correction)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def quantile(self, q: float | Tensor, dim: Dim = ..., keepdim: bool = ..., *,
                 interpolation: Interpolation = ..., reduce: Apart = ...,
                 key_transform: None = ...) -> Self: ...
    @overload
    def quantile(self, q: float | Tensor, dim: Dim = ..., keepdim: bool = ..., *,
                 interpolation: Interpolation = ..., reduce: Literal[True],
                 key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def quantile(self, q: float | Tensor, dim: Dim = ..., keepdim: bool = ..., *,
                 interpolation: Interpolation = ..., reduce: bool | None = ...,
                 key_transform: Rename | None = ...) -> Value: ...
    def quantile(self, q: float | Tensor, dim: Dim = None, keepdim: bool = False, *,
                 interpolation: Interpolation = "linear", reduce: bool | None = None,
                 key_transform: Rename | None = None) -> Value:
        """Return the quantile `q` of each leaf. The other arguments are as in torch and `sum`.

        A tensor of several quantiles adds a first dimension to each leaf, and to the batch
        size too if `dim` is given.
        """
        fn = over_one_dim(lambda leaf, at: torch.quantile(leaf, q, at, interpolation=interpolation))
        lead = tuple(q.shape) if isinstance(q, Tensor) else ()
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform, lead)

    @overload
    def norm(self, *, out: Self | None = ..., dtype: DType = ...,
             key_transform: None = ...) -> Self: ...
    @overload
    def norm(self, *, out: Node | None = ..., dtype: DType = ...,
             key_transform: Rename | None = ...) -> Value: ...
    def norm(self, *, out: Node | None = None, dtype: DType = None,
             key_transform: Rename | None = None) -> Value:
        """Return the 2-norm of each whole leaf. `out` takes a copy; the rest is as in `sum`."""
        fn = partial(_norm, dtype=dtype)
        result: Node = reduction.Norm(fn).along(self)
        return pairwise.into(out, locked_like(reduction.renamed(result, key_transform), self))

    # fmt: on

    def logsumexp(
        self, dim: ShapeLike | None = None, keepdim: bool = False, *, out: Self | None = None
    ) -> Self:
        """Return `log(sum(exp(x)))` along batch dimensions, by default all of them, stably."""
        asked = tuple(range(len(self._shape_))) if dim is None else reduction.as_tuple(dim)
        dims = reduction.batch_dims(self, asked or (0,))
        return pairwise.into(out, reduction.Along(torch.logsumexp, (), keepdim).along(self, dims))

    def softmax(self, dim: int, dtype: DType = None) -> Self:
        """Apply the softmax along a batch dimension, computing in `dtype` if there is one."""
        fn = over_one_dim(_in_dtype(torch.softmax, dtype))
        return reduction.Normalization(fn).along(self, (as_dim(dim, self._shape_),))

    # With one parameter on a line, these signatures would take 300 more of them.
    # fmt: off

    @overload
    def max(self, dim: None = ..., keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: bool = ...) -> Self: ...
    @overload
    def max(self, dim: None = ..., keepdim: bool = ..., *, reduce: Literal[True],
            return_indices: bool = ...) -> Tensor: ...
    @overload
    def max(self, dim: OneDim, keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: Literal[True] = ...) -> Extremes[Self]: ...
    @overload
    def max(self, dim: OneDim, keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: Literal[False]) -> Self: ...
    @overload
    def max(self, dim: OneDim | None = ..., keepdim: bool = ..., *, reduce: bool | None = ...,
            return_indices: bool = ...) -> Value: ...
    def max(self, dim: OneDim | None = None, keepdim: bool = False, *, reduce: bool | None = None,
            return_indices: bool = True) -> Value:
        """Return the largest element of each leaf, or `(values, indices)` along one `dim`."""
        if dim is None:
            return reduction.run(self, extremes.largest, None, keepdim, reduce)
        found = extremes.search(self, torch.max, dim, keepdim, reduce, return_indices)
        return torch.return_types.max(found) if return_indices else found[0]

    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *,
             reduce: Apart = ...) -> Self: ...
    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: bool | None = ...) -> Value: ...
    def amax(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Value:
        """Return the largest elements along any dimensions, without their indices."""
        return reduction.run(self, extremes.largest, dim, keepdim, reduce)

    @overload
    def cummax(self, dim: int, *, reduce: Apart = ...,
               return_indices: Literal[True] = ...) -> Extremes[Self]: ...
    @overload
    def cummax(self, dim: int, *, reduce: Apart = ..., return_indices: Literal[False]) -> Self: ...
    @overload
    def cummax(self, dim: int, *, reduce: bool | None = ...,
               return_indices: bool = ...) -> Value: ...
    def cummax(self, dim: int, *, reduce: bool | None = None, return_indices: bool = True) -> Value:
        """Return `(values, indices)` of the largest elements so far along a batch dimension."""
        found = extremes.scan(self, torch.cummax, dim, reduce, return_indices)
        return torch.return_types.cummax(found) if return_indices else found[0]

    @overload
    def min(self, dim: None = ..., keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: bool = ...) -> Self: ...
    @overload
    def min(self, dim: None = ..., keepdim: bool = ..., *, reduce: Literal[True],
            return_indices: bool = ...) -> Tensor: ...
    @overload
    def min(self, dim: OneDim, keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: Literal[True] = ...) -> Extremes[Self]: ...
    @overload
    def min(self, dim: OneDim, keepdim: bool = ..., *, reduce: Apart = ...,
            return_indices: Literal[False]) -> Self: ...
    @overload
    def min(self, dim: OneDim | None = ..., keepdim: bool = ..., *, reduce: bool | None = ...,
            return_indices: bool = ...) -> Value: ...
    def min(self, dim: OneDim | None = None, keepdim: bool = False, *, reduce: bool | None = None,
            return_indices: bool = True) -> Value:
        """Return the smallest element of each leaf, or `(values, indices)` along one `dim`."""
        if dim is None:
            return reduction.run(self, extremes.smallest, None, keepdim, reduce)
        found = extremes.search(self, torch.min, dim, keepdim, reduce, return_indices)
        return torch.return_types.min(found) if return_indices else found[0]

    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *,
             reduce: Apart = ...) -> Self: ...
    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: bool | None = ...) -> Value: ...
    def amin(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Value:
        """Return the smallest elements along any dimensions, without their indices."""
        return reduction.run(self, extremes.smallest, dim, keepdim, reduce)

    @overload
    def cummin(self, dim: int, *, reduce: Apart = ...,
               return_indices: Literal[True] = ...) -> Extremes[Self]: ...
    @overload
    def cummin(self, dim: int, *, reduce: Apart = ..., return_indices: Literal[False]) -> Self: ...
    @overload
    def cummin(self, dim: int, *, reduce: bool | None = ...,
               return_indices: bool = ...) -> Value: ...
    def cummin(self, dim: int, *, reduce: bool | None = None, return_indices: bool = True) -> Value:
        """Return `(values, indices)` of the smallest elements so far along a batch dimension."""
        found = extremes.scan(self, torch.cummin, dim, reduce, return_indices)
        return torch.return_types.cummin(found) if return_indices else found[0]

    # fmt: on

    @overload
    def all(self, dim: None = None) -> bool: ...
    @overload
    def all(self, dim: ShapeLike) -> Self: ...
    def all(self, dim: ShapeLike | None = None) -> bool | Self:
        """Say whether every element of every tensor is true, or test that along `dim`."""
        if dim is None:
            return not search.any_tensor(
                self, lambda leaf: not reduction.as_regular(leaf).all(), True
            )
        dims = reduction.batch_dims(self, reduction.as_tuple(dim))
        return reduction.Along(torch.all).along(self, dims)

    @overload
    def any(self, dim: None = None) -> bool: ...
    @overload
    def any(self, dim: ShapeLike) -> Self: ...
    def any(self, dim: ShapeLike | None = None) -> bool | Self:
        """Say whether any element of any tensor is true, or test that along `dim`."""
        if dim is None:
            return search.any_tensor(self, lambda leaf: reduction.as_regular(leaf).any(), True)
        dims = reduction.batch_dims(self, reduction.as_tuple(dim))
        return reduction.Along(torch.any).along(self, dims)


def _in_dtype(fn: Callable[..., Tensor], dtype: DType) -> Callable[..., Tensor]:
    """A keyword costs torch a fifth of the time of a small reduction, even if it is None."""
    return fn if dtype is None else partial(fn, dtype=dtype)


def _norm(leaf: Tensor, dims: Shape | None, dtype: DType) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(leaf, dim=dims, dtype=dtype)
    return norm
