"""The largest and the smallest elements of the leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from tensordict._algo import reduce as reduction
from tensordict._algo.reduce import Dim, over_one_dim
from tensordict._core.layout import as_dim
from tensordict._core.node import Node
from tensordict._core.types import Value

T = TypeVar("T")
Apart: TypeAlias = Literal[False] | None
OneDim: TypeAlias = int | Literal["feature"]
# Any: torch has one class of result for each of these functions.
_Search: TypeAlias = Callable[..., Any]


class Extremes(NamedTuple, Generic[T]):
    """How a checker sees the named tuples of torch, when they hold containers."""

    values: T
    indices: T


class ExtremaOps(Node):
    """Maxima and minima. `sum` explains `dim`, `keepdim` and `reduce`."""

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
            return reduction.run(self, torch.amax, None, keepdim, reduce)
        found = _search(self, torch.max, dim, keepdim, reduce, return_indices)
        return torch.return_types.max(found) if return_indices else found[0]

    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *,
             reduce: Literal[False] | None = ...) -> Self: ...
    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amax(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: bool | None = ...) -> Value: ...
    def amax(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Value:
        """Return the largest elements along any dimensions, without their indices."""
        return reduction.run(self, torch.amax, dim, keepdim, reduce)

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
        found = _scan(self, torch.cummax, dim, reduce, return_indices)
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
            return reduction.run(self, torch.amin, None, keepdim, reduce)
        found = _search(self, torch.min, dim, keepdim, reduce, return_indices)
        return torch.return_types.min(found) if return_indices else found[0]

    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *,
             reduce: Literal[False] | None = ...) -> Self: ...
    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def amin(self, dim: Dim = ..., keepdim: bool = ..., *, reduce: bool | None = ...) -> Value: ...
    def amin(self, dim: Dim = None, keepdim: bool = False, *, reduce: bool | None = None) -> Value:
        """Return the smallest elements along any dimensions, without their indices."""
        return reduction.run(self, torch.amin, dim, keepdim, reduce)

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
        found = _scan(self, torch.cummin, dim, reduce, return_indices)
        return torch.return_types.cummin(found) if return_indices else found[0]

    # fmt: on


def _search(
    node: Node, fn: _Search, dim: OneDim, keepdim: bool, together: bool | None, indices: bool
) -> Value:
    """A list of the values and, if they are wanted, the indices."""
    _check_one(dim)
    return [reduction.run(node, part, dim, keepdim, together) for part in _parts(fn, indices)]


def _scan(node: Node, fn: _Search, dim: int, together: bool | None, indices: bool) -> Value:
    _check_one(dim)
    if together:
        joined, dims = reduction.side_by_side(node, (dim,))
        return list(fn(joined, dims[0]))
    dims = (as_dim(dim, node._shape_),)
    return [reduction.Scan(part).run(node, dims) for part in _parts(fn, indices)]


def _parts(fn: _Search, indices: bool) -> list[reduction.Reducer]:
    """One function for the values, and one for the indices if they are wanted."""
    values = over_one_dim(lambda leaf, dim: fn(leaf, dim)[0])
    return [values, over_one_dim(lambda leaf, dim: fn(leaf, dim)[1])] if indices else [values]


def _check_one(dim: object) -> None:
    if isinstance(dim, (tuple, list)):
        raise TypeError(f"Expected one dimension, but got {dim}. amax() and amin() take several.")
