"""Finding the rows that have the same value under a key."""

from __future__ import annotations

from typing import Literal, overload

import torch
from torch import Tensor

from tensordict._core.errors import DimensionError, show_key
from tensordict._core.index import along
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.layout import as_dim
from tensordict._core.node import N, Node, kind_of
from tensordict._core.types import Value
from tensordict._tree import split, walk


def group_by(tensordict: N, key: NestedKey) -> tuple[Value, tuple[N, ...]]:
    """Sort the rows of the first batch dimension into groups, by their value under `key`.

    Returns:
        The distinct values in ascending order, and a container for each, with its rows in
        their original order. The values are a tensor, or a list for a non-tensor entry.
    """
    as_dim(0, tensordict._shape_)
    path = as_path(key)
    entry = walk.fetch(tensordict, path)
    if isinstance(entry, Tensor):
        values, labels = _unique(entry, 0)
    elif entry._is_leaf_:
        values, labels = _unique_objects(entry, show_key(path))
    else:
        raise TypeError(f"Cannot group by {show_key(path)}, which is a nested container.")
    if not len(values):
        return values, ()
    ordered = tensordict._index_(along(0, labels.argsort(stable=True), tensordict._shape_))
    return values, split.split(ordered, labels.bincount().tolist(), 0)


def isin(input: Node, reference: Node, key: NestedKey, dim: int = 0) -> Tensor:
    """Say, for each row of `input` along `dim`, whether `reference` has its value under `key`."""
    ours, theirs = _tensor_at(input, key), _tensor_at(reference, key)
    if len(input._shape_) != len(reference._shape_):
        raise DimensionError(
            "isin() needs as many batch dimensions on both sides, but got batch sizes "
            f"{list(input._shape_)} and {list(reference._shape_)}."
        )
    dim = as_dim(dim, input._shape_)
    _, labels = _unique(torch.cat([ours, theirs], dim), dim)
    return torch.isin(labels[: ours.shape[dim]], labels[ours.shape[dim] :])


@overload
def remove_duplicates(
    input: N, key: NestedKey, dim: int = 0, *, return_indices: Literal[False] = False
) -> N: ...
@overload
def remove_duplicates(
    input: N, key: NestedKey, dim: int = 0, *, return_indices: Literal[True]
) -> tuple[N, Tensor]: ...
@overload
def remove_duplicates(
    input: N, key: NestedKey, dim: int = 0, *, return_indices: bool
) -> N | tuple[N, Tensor]: ...
def remove_duplicates(
    input: N, key: NestedKey, dim: int = 0, *, return_indices: bool = False
) -> N | tuple[N, Tensor]:
    """Copy the first row with each value under `key`, in ascending order of those values.

    With `return_indices`, also return the place in the result of each row's value.
    """
    tensor = _tensor_at(input, key)
    dim = as_dim(dim, input._shape_)
    _, labels = _unique(tensor, dim)
    counts = labels.bincount()
    firsts = labels.argsort(stable=True)[counts.cumsum(0) - counts]
    result = input._index_(along(dim, firsts, input._shape_))
    return (result, labels) if return_indices else result


def _tensor_at(node: Node, key: NestedKey) -> Tensor:
    entry = walk.fetch(node, as_path(key))
    if not isinstance(entry, Tensor):
        raise KeyError(f"Key {key!r} must hold a tensor, but it holds a {type(entry).__name__}.")
    return entry


def _unique(tensor: Tensor, dim: int) -> tuple[Value, Tensor]:
    """The distinct slices, sorted, and the number of each slice among them."""
    if not tensor.shape[dim]:
        return tensor, torch.empty(0, dtype=torch.int64, device=tensor.device)
    # Comparing whole slices is far slower than comparing elements.
    values, labels = torch.unique(tensor, dim=dim if tensor.ndim > 1 else None, return_inverse=True)
    return values, labels


def _unique_objects(entry: Node, name: str) -> tuple[Value, Tensor]:
    rows, count = kind_of(entry).elements(entry), entry._shape_[0]
    if len(entry._shape_) > 1 and count:
        step = len(rows) // count
        rows = [tuple(rows[row * step : (row + 1) * step]) for row in range(count)]
    try:
        values = sorted(set(rows))
    except TypeError as error:
        raise TypeError(
            f"Cannot group by {name}: its values must hash and sort ({error})."
        ) from None
    numbers = {value: number for number, value in enumerate(values)}
    return values, torch.tensor([numbers[row] for row in rows], dtype=torch.int64, device="cpu")
