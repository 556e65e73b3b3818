"""Dimensions whose size varies between rows: under one name, they must vary alike."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._typed.check import dims


class Axis(NamedTuple):
    """A dimension of a nested tensor along which its rows differ, and the field that holds it."""

    field: str
    tensor: Tensor
    dim: int


def named_axes(
    field: str, tensor: Tensor, pairs: list[tuple[dims.ShapeWord, dims.Size]]
) -> dict[str, Axis]:
    """The varying dimensions of a nested tensor that its annotation names, by name."""
    axes, at = {}, 0
    for dim, found in pairs:
        sizes = found if isinstance(found, tuple) else (found,)
        if dim.name and not dim.broadcasts and dims.VARIES in sizes:
            axes[dim.name] = Axis(field, tensor, at + sizes.index(dims.VARIES))
        at += len(sizes)
    return axes


def difference(name: str, found: Axis, expected: Axis) -> str:
    """Describe the first row whose lengths differ, or give an empty string."""
    # Lengths are data, which neither a trace nor a meta tensor can read.
    if is_compiling() or found.tensor.is_meta or expected.tensor.is_meta:
        return ""
    own, other = _lengths(found), _lengths(expected)
    if own.shape != other.shape:
        return f"It has {len(own)} rows, and field {expected.field!r} has {len(other)}."
    if torch.equal(own, other):
        return ""
    row = int((own != other).nonzero()[0])
    return (
        f"Its lengths along {name!r} must be those of field {expected.field!r}, but row {row} has "
        f"{int(own[row])} against {int(other[row])}. If they may differ, name them differently."
    )


def _lengths(axis: Axis) -> Tensor:
    tensor = axis.tensor
    if tensor.layout is not torch.jagged:
        return torch.tensor([row.shape[axis.dim - 1] for row in tensor.unbind()], device="cpu")
    # A jagged tensor has lengths of its own only if there are gaps between its rows.
    lengths: Tensor | None = tensor.lengths()  # type: ignore[attr-defined]  # Not in torch's stubs.
    return (tensor.offsets().diff() if lengths is None else lengths).to("cpu", torch.int64)  # type: ignore[attr-defined]  # As above.
