"""einops patterns on the batch dimensions."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from tensordict._core.batchop import BatchOp
from tensordict._core.errors import DimensionError
from tensordict._core.extras import require
from tensordict._core.types import Shape
from tensordict._sequences.arguments import C, check_container


def rearrange(batch: C, pattern: str, **sizes: int) -> C:
    """Apply an einops pattern to the batch dimensions, as in `rearrange(batch, "b t -> (b t)")`.

    Features stay as they are, and text follows its rows. As with `reshape`, the result is a view
    where it can be. It needs the `einops` extra.

    Args:
        batch: A container.
        pattern: As for `einops.rearrange`. Its left side names the batch dimensions and no others.
        **sizes: The sizes of the axes that a dimension is split into.
    """
    einops = require("einops", "einops")
    old = check_container(batch, "rearrange")._shape_
    if -1 in old:
        raise DimensionError(f"Cannot rearrange batch size {list(old)}, whose rows differ in size.")
    try:
        shape = einops.rearrange(torch.empty(old, dtype=torch.bool), pattern, **sizes).shape
    except (einops.EinopsError, ValueError) as error:  # The second is for a missing arrow.
        message = f"Cannot rearrange batch size {list(old)} by {pattern!r}: {str(error).strip()}"
        raise DimensionError(message) from None
    left, right = pattern.split("->")
    before, after = _axes(left, len(old)), _axes(right, len(shape))
    # A lazy stack runs `leaf` on one member at a time, so a whole dimension may be shorter there.
    splits = {name: size for name, size in sizes.items() if name not in before}

    def leaf(tensor: Tensor, _: Shape) -> Tensor:
        features = "".join([f" tensordict_feature{dim}" for dim in range(len(old), tensor.ndim)])
        result: Tensor = einops.rearrange(tensor, f"{left}{features}->{right}{features}", **splits)
        return result

    dims = tuple([before.index(axis) if axis and axis in before else None for axis in after])
    return batch._transform_(BatchOp(len(old), tuple(shape), dims, leaf))


def _axes(side: str, ndim: int) -> list[str | None]:
    """The name of each dimension on one side of a pattern. None is a merged or a new one."""
    items = re.findall(r"\([^)]*\)|[^\s()]+", side)
    axes: list[str | None] = []
    for item in items:
        if item == "...":
            axes += [f"...{number}" for number in range(ndim - len(items) + 1)]
        else:
            axes.append(item if item.isidentifier() else None)
    return axes
