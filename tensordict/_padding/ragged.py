"""Tensors of different shapes, gathered into one padded or nested tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.utils import rnn

from tensordict._core.entries.ragged import jagged
from tensordict._core.entries.stacked import is_stack, members_of
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.node import Node, entry_shape, kind_of, unwrapped
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._tree import walk


def read(
    node: Node,
    path: KeyPath,
    as_list: bool,
    as_padded_tensor: bool,
    as_nested_tensor: bool,
    padding_side: str,
    padding_value: float,
    layout: torch.layout | None,
) -> Value:
    """Read an existing entry in one of the three forms. A plain tensor is returned as it is."""
    if as_list + as_padded_tensor + as_nested_tensor > 1:
        raise ValueError("Pass only one of as_list, as_padded_tensor and as_nested_tensor.")
    left, holder, key = pads_left(padding_side), walk.holder_of(node, path), path[-1]
    kind = kind_of(holder._describe_(key))
    if not (kind.is_tensor and kind.has_rows):
        return holder._present_(key, holder._read_(key), None)
    if as_padded_tensor:
        return _read_padded(holder, path, padding_value, left)
    if as_nested_tensor and not is_stack(holder):
        return holder._read_(key)
    rows = _read_rows(holder, key)
    if as_list:
        return rows
    if not all([isinstance(row, Tensor) for row in rows]):
        raise ValueError(
            f"Key {show_key(path)} varies at two levels, and a nested tensor has one. Read it with "
            "as_list=True or as_padded_tensor=True."
        )
    return nested(rows, layout or torch.jagged, path)


def _read_rows(node: Node, key: str) -> Value:
    if is_stack(node):
        return [_read_rows(member, key) for member in members_of(unwrapped(node))]
    entry = node._read_(key)
    if isinstance(entry, Tensor) and not (kind := kind_of(entry)).is_regular:
        return list(kind.rows(entry))
    return entry


def _read_padded(node: Node, path: KeyPath, value: float, left: bool) -> Tensor:
    if is_stack(node):
        rows = [_read_padded(member, path, value, left) for member in members_of(unwrapped(node))]
        return padded(rows, value, left, path).movedim(0, node._stack_dim_)
    entry = node._read_(path[-1])
    if not isinstance(entry, Tensor):
        raise TypeError(f"Key {show_key(path)} holds a {type(entry).__name__} in some members.")
    return unnested(entry, value, left, path)


def unnested(tensor: Tensor, value: float, left: bool, path: KeyPath) -> Tensor:
    """Pad a nested tensor. Any other is returned as it is."""
    if kind_of(tensor).is_regular:
        return tensor
    if tensor.size(0) == 0:
        shape = [max(size, 0) for size in entry_shape(tensor)]
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    return padded(kind_of(tensor).rows(tensor), value, left, path)


def pads_left(side: str) -> bool:
    """Validate a `padding_side`."""
    if side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', but got {side!r}.")
    return side == "left"


def varying_dims(shapes: Sequence[Sequence[int]], path: KeyPath) -> list[int]:
    """The dimensions whose size is not the same in all shapes."""
    first = shapes[0]
    others = [shape for shape in shapes if shape != first]
    if not others:
        return []
    if any([len(shape) != len(first) for shape in others]):
        raise unlike_shapes(shapes, path, "they must have the same number of dimensions")
    return [dim for dim, size in enumerate(first) if any([shape[dim] != size for shape in others])]


def longest(shapes: Sequence[Sequence[int]]) -> Shape:
    """The smallest shape that each of `shapes` fits into."""
    return tuple([max(sizes) for sizes in zip(*shapes, strict=True)])


def padded(rows: Sequence[Tensor], value: float, left: bool, path: KeyPath) -> Tensor:
    """Stack tensors along a new first dimension, each padded to the largest size in any."""
    shapes = [row.shape for row in rows]
    varying = varying_dims(shapes, path)
    if not varying:
        return torch.stack(list(rows))
    rows = _promoted(rows)
    check_fill(value, rows[0].dtype, path)
    if varying == [0] and abs(value) <= 2**53:  # torch takes the value as a float.
        return rnn.pad_sequence(list(rows), True, value, "left" if left else "right")
    shape = longest(shapes)
    result = rows[0].new_full((len(rows), *shape), value)
    for number, row in enumerate(rows):
        spans = zip(row.shape, shape, strict=True)
        result[(number, *[slice(full - n, full) if left else slice(n) for n, full in spans])] = row
    return result


def valid_positions(lengths: Sequence[int], left: bool, device: torch.device) -> Tensor:
    """A row for each length, true where a padded tensor holds data."""
    size = max(lengths, default=0)
    steps = torch.arange(size, device=device)
    counts = torch.tensor(lengths, device=device).unsqueeze(1)
    return steps >= size - counts if left else steps < counts


def nested(rows: Sequence[Tensor], layout: torch.layout, path: KeyPath) -> Tensor:
    """Copy tensors into one nested tensor."""
    if layout not in (torch.jagged, torch.strided):
        raise ValueError(f"layout must be torch.jagged or torch.strided, but got {layout}.")
    shapes = [row.shape for row in rows]
    varying = varying_dims(shapes, path)
    if not shapes[0] or not kind_of(rows[0]).is_regular:
        raise unlike_shapes(
            shapes, path, "a nested tensor is made of plain tensors of 1 or more dimensions"
        )
    if layout is torch.strided:
        return torch.nested.as_nested_tensor(list(_promoted(rows)))
    if len(varying) > 1:
        raise unlike_shapes(shapes, path, "a jagged tensor varies in one dimension only")
    dim = varying[0] if varying else 0
    return jagged(torch.cat(list(rows), dim), [shape[dim] for shape in shapes], dim + 1)


def check_fill(value: float, dtype: torch.dtype, path: KeyPath) -> None:
    """Raise if tensors of `dtype` cannot hold a padding value."""
    if value == 0 or dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return
    limits = torch.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise RuntimeError(f"Cannot pad key {show_key(path)} with {value}, as it holds {dtype}.")


def unlike_shapes(shapes: Sequence[Sequence[int]], path: KeyPath, rule: str) -> DimensionError:
    """The error for entries that cannot be gathered."""
    found = [list(shape) for shape in dict.fromkeys(map(tuple, shapes))]
    return DimensionError(f"Cannot batch key {show_key(path)} with shapes {found[:8]}: {rule}.")


def _promoted(rows: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give tensors the one dtype that `torch.stack` would."""
    dtypes = {row.dtype for row in rows}
    if len(dtypes) == 1:
        return rows
    dtype = reduce(torch.promote_types, dtypes)
    return [row.to(dtype) for row in rows]
