"""Sums, means and other statistics of the leaves."""

from __future__ import annotations

from functools import partial
from typing import Literal, Self, TypeAlias, overload

import torch
from torch import Tensor

from tensordict._algo import pairwise
from tensordict._algo import reduce as reduction
from tensordict._algo.reduce import Dim, Rename, over_one_dim
from tensordict._core.layout import as_dim
from tensordict._core.node import Node
from tensordict._core.types import Shape, ShapeLike, Value
from tensordict._ops.extrema import ExtremaOps

DType: TypeAlias = torch.dtype | None
Interpolation: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]


class ReductionOps(ExtremaOps):
    """Statistics of each leaf, or of all together. `sum` explains the shared arguments."""

    # With one parameter on a line, these signatures would take 400 more of them.
    # fmt: off

    @overload
    def sum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
            reduce: Literal[False] | None = ..., key_transform: None = ...) -> Self: ...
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
        fn = partial(torch.sum, dtype=dtype)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: Literal[False] | None = ...) -> Self: ...
    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: Literal[True]) -> Tensor: ...
    @overload
    def nansum(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
               reduce: bool | None = ...) -> Value: ...
    def nansum(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
               reduce: bool | None = None) -> Value:
        """Like `sum`, but count NaN as zero."""
        fn = partial(torch.nansum, dtype=dtype)
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[False] | None = ..., key_transform: None = ...) -> Self: ...
    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[True], key_transform: Rename | None = ...) -> Tensor: ...
    @overload
    def mean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: bool | None = ..., key_transform: Rename | None = ...) -> Value: ...
    def mean(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
             reduce: bool | None = None, key_transform: Rename | None = None) -> Value:
        """Average the elements of each leaf. The arguments are those of `sum`."""
        fn = partial(torch.mean, dtype=dtype)
        return reduction.run(self, fn, dim, keepdim, reduce, key_transform)

    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: Literal[False] | None = ...) -> Self: ...
    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: Literal[True]) -> Tensor: ...
    @overload
    def nanmean(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
                reduce: bool | None = ...) -> Value: ...
    def nanmean(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
                reduce: bool | None = None) -> Value:
        """Like `mean`, but leave NaN out."""
        fn = partial(torch.nanmean, dtype=dtype)
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[False] | None = ...) -> Self: ...
    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: Literal[True]) -> Tensor: ...
    @overload
    def prod(self, dim: Dim = ..., keepdim: bool = ..., *, dtype: DType = ...,
             reduce: bool | None = ...) -> Value: ...
    def prod(self, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None,
             reduce: bool | None = None) -> Value:
        """Multiply the elements of each leaf. The arguments are those of `sum`."""
        fn = over_one_dim(partial(torch.prod, dtype=dtype))
        return reduction.run(self, fn, dim, keepdim, reduce)

    @overload
    def std(self, dim: Dim = ..., keepdim: bool = ..., *, correction: float = ...,
            reduce: Literal[False] | None = ..., key_transform: None = ...) -> Self: ...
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
            reduce: Literal[False] | None = ..., key_transform: None = ...) -> Self: ...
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
                 interpolation: Interpolation = ..., reduce: Literal[False] | None = ...,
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
        result: Node = reduction.Norm(fn).run(self)
        return pairwise.into(out, reduction.renamed(result, key_transform))

    # fmt: on

    def logsumexp(
        self, dim: ShapeLike | None = None, keepdim: bool = False, *, out: Self | None = None
    ) -> Self:
        """Return `log(sum(exp(x)))` along batch dimensions, by default all of them, stably."""
        asked = tuple(range(len(self._shape_))) if dim is None else reduction.as_tuple(dim)
        dims = reduction.batch_dims(self, asked or (0,))
        return pairwise.into(out, reduction.Along(torch.logsumexp, (), keepdim).run(self, dims))

    def softmax(self, dim: int, dtype: DType = None) -> Self:
        """Apply the softmax along a batch dimension, computing in `dtype` if there is one."""
        fn = over_one_dim(partial(torch.softmax, dtype=dtype))
        return reduction.Normalization(fn).run(self, (as_dim(dim, self._shape_),))


def _norm(leaf: Tensor, dims: Shape, dtype: DType) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(leaf, dim=dims, dtype=dtype)
    return norm
