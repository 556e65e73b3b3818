"""Joining containers, and cutting them apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Self, TypeVar, overload

import torch
from torch import Tensor

from tensordict._algo import combine, rows, split
from tensordict._core.errors import DimensionError
from tensordict._core.index import along
from tensordict._core.layout import as_dim
from tensordict._core.locking import lock
from tensordict._core.node import N, Node, bare
from tensordict._core.types import Value

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict
    from tensordict._containers.lazy import LazyStackedTensorDict
    from tensordict._ops.collection import TensorCollection

C = TypeVar("C", bound="TensorCollection")


def stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
    """Copy containers with the same keys and shapes into one, along a new batch dimension."""
    return _join(combine.stack, torch.stack, input, dim, out)


def cat(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
    """Copy containers with the same keys into one, along an existing batch dimension."""
    return _join(combine.cat, torch.cat, input, dim, out)


@overload
def lazy_stack(
    input: Iterable[TensorDict],
    dim: int = 0,
    *,
    out: None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> LazyStackedTensorDict: ...
@overload
def lazy_stack(
    input: Iterable[C],
    dim: int = 0,
    *,
    out: C | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> C: ...
def lazy_stack(
    input: Iterable[TensorCollection],
    dim: int = 0,
    *,
    out: TensorCollection | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> TensorCollection:
    """Stack containers without copying them. Their keys and shapes may differ.

    Args:
        input: The members. Typed containers give their own class around the stack.
        dim: Where the new batch dimension goes.
        out: A container to copy the result into.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse members whose batch sizes differ.
    """
    join = partial(combine.lazy_stack, name=stack_dim_name, strict=strict_shape)
    return _join(join, torch.stack, input, dim, out)


def maybe_dense_stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
    """Stack densely where keys and shapes agree, and lazily at the levels where they do not."""
    return _join(partial(combine.stack, lazy_if_needed=True), torch.stack, input, dim, out)


@overload
def dense_stack_tds(td_list: LazyStackedTensorDict, dim: int | None = None) -> TensorCollection: ...
@overload
def dense_stack_tds(td_list: Sequence[C], dim: int | None = None) -> C: ...
def dense_stack_tds(
    td_list: Sequence[TensorCollection] | LazyStackedTensorDict, dim: int | None = None
) -> Node:
    """Stack a list along `dim`, or the members of a lazy stack along its own dimension."""
    if isinstance(td_list, Node):
        if dim is not None and as_dim(dim, td_list._shape_) != td_list._stack_dim_:
            raise DimensionError(
                f"The stack lies along dimension {td_list._stack_dim_}, not {dim}."
            )
        return td_list._wrap_(combine.stack(td_list._members_ or (), td_list._stack_dim_))
    if dim is None:
        raise ValueError("dense_stack_tds() needs dim to stack a list.")
    return combine.stack(td_list, dim)


class CombineOps(Node):
    """Joining containers, and cutting them into views."""

    @staticmethod
    def stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
        """The function `stack`."""
        return stack(input, dim, out=out)

    @staticmethod
    def cat(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
        """The function `cat`."""
        return cat(input, dim, out=out)

    @overload
    @staticmethod
    def lazy_stack(
        input: Iterable[TensorDict],
        dim: int = 0,
        *,
        out: None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> LazyStackedTensorDict: ...
    @overload
    @staticmethod
    def lazy_stack(
        input: Iterable[C],
        dim: int = 0,
        *,
        out: C | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> C: ...
    @staticmethod
    def lazy_stack(
        input: Iterable[TensorCollection],
        dim: int = 0,
        *,
        out: TensorCollection | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> TensorCollection:
        """The function `lazy_stack`."""
        return lazy_stack(
            input, dim, out=out, stack_dim_name=stack_dim_name, strict_shape=strict_shape
        )

    @staticmethod
    def maybe_dense_stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
        """The function `maybe_dense_stack`."""
        return maybe_dense_stack(input, dim, out=out)

    def to_lazystack(self, dim: int = 0) -> Self:
        """Return a lazy stack of views of the rows along `dim`."""
        dim, names = as_dim(dim, self._shape_), self._names_
        if self._members_ is not None and self._stack_dim_ == dim:
            return self
        members = split.unbind(bare(self), dim)
        return self._wrap_(combine.lazy_stack(members, dim, names[dim] if names else None))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Return a view of each row along a batch dimension."""
        return split.unbind(self, dim)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Cut into views of `split_size` rows, or of each size in a list."""
        return _pieces(self, split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Cut into at most `chunks` views of one size, but for a shorter last one."""
        size = self._shape_[as_dim(dim, self._shape_)]
        _check_count(chunks)
        return _pieces(self, (size + chunks - 1) // chunks if size else [0] * chunks, dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> tuple[Self, ...]:
        """Cut into exactly so many views, of nearly one size, or at the listed positions."""
        dim = as_dim(dim, self._shape_)
        cuts = (
            indices_or_sections.tolist()
            if isinstance(indices_or_sections, Tensor)
            else indices_or_sections
        )
        if isinstance(cuts, int):
            _check_count(cuts)
            size = self._shape_[dim]
            sizes = [size // cuts + (i < size % cuts) for i in range(cuts)]
            return _pieces(self, sizes, dim)
        spans = pairwise([None, *cuts, None])
        pieces = [self._index_(along(dim, slice(*span), self._shape_)) for span in spans]
        return _locked_like(tuple(pieces), self)


def _join(
    join: Callable[..., Value],
    join_tensors: Callable[..., Value],
    input: Iterable[C],
    dim: int,
    out: C | None,
) -> C:
    items = input if isinstance(input, (list, tuple)) else list(input)
    # Code that walks a tree calls these functions on its leaves as well.
    tensors = len(items) > 0 and isinstance(items[0], Tensor)
    result: C = join_tensors(items, dim, out=out) if tensors else join(items, dim)
    if out is None or tensors:
        return result
    if out._shape_ != result._shape_:
        raise DimensionError(
            f"out must have batch size {list(result._shape_)}, but it has {list(out._shape_)}."
        )
    rows.write(out, None, result, rows.Missing.CREATE)
    return out


def _pieces(node: N, sizes: int | Sequence[int], dim: int) -> tuple[N, ...]:
    return _locked_like(split.split(node, sizes, dim), node)


def _locked_like(pieces: tuple[N, ...], origin: Node) -> tuple[N, ...]:
    return tuple([lock(piece) for piece in pieces]) if origin._locked_ else pieces


def _check_count(count: int) -> None:
    if count < 1:
        raise DimensionError(f"The number of pieces must be positive, but got {count}.")
