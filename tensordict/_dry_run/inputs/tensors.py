"""Random tensors whose values suit nearly any operation."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core.types import Shape

_PREFERRED = (torch.float32, torch.int64, torch.complex64, torch.uint8)
_LENGTHS = re.compile(r"length|(^|_)lens?(_|$)")


def usual_dtype(allowed: Sequence[torch.dtype] | None) -> torch.dtype:
    """The most common of the dtypes that an annotation allows."""
    if allowed is None:
        return torch.float32
    return next((dtype for dtype in _PREFERRED if dtype in allowed), allowed[0])


class Filler:
    """Draws the values of tensors, from a generator of its own.

    Args:
        seed: The seed of that generator.
        span: Integers lie below this. Lengths lie between 1 and this, if it is more than 2.
        ordered: Whether values rise along the last dimension, and floats add up to one there.
    """

    def __init__(self, seed: int = 0, span: int = 2, ordered: bool = False) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.span = span
        self.ordered = ordered

    def pick(self, count: int) -> int:
        """A random position among `count`."""
        return int(torch.randint(count, (), generator=self.generator, device="cpu"))

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype, square: bool = False) -> Tensor:
        """A tensor for the field or parameter `name`. A `square` one is positive definite."""
        if dtype is torch.bool:
            return self._mask(shape)
        if dtype.is_complex:
            return torch.complex(self._fractions(shape), self._fractions(shape)).to(dtype)
        if not dtype.is_floating_point:
            return self._integers(name, shape).to(dtype)
        values = self._fractions(shape)
        if square and shape[-1]:
            values = (values @ values.mT / shape[-1] + torch.eye(shape[-1], device="cpu")) / 2
        elif self.ordered and shape:
            values = (values / values.sum(-1, keepdim=True)).sort().values
        return values.to(dtype)

    def _fractions(self, shape: Shape) -> Tensor:
        """Well inside (0, 1), where logarithms, roots, scales and probabilities are all valid."""
        empty = torch.empty(shape, dtype=torch.float32, device="cpu")
        return empty.uniform_(0.05, 0.95, generator=self.generator)

    def _mask(self, shape: Shape) -> Tensor:
        mask = self._fractions(shape) < 0.5
        # Both values in every row, as a row that is masked out whole gives NaNs.
        rows = mask if shape and shape[-1] > 2 else mask.view(-1)
        rows[..., -1:], rows[..., :1] = False, True
        return mask

    def _integers(self, name: str, shape: Shape) -> Tensor:
        values = torch.randint(self.span, shape, generator=self.generator, device="cpu")
        rows = values if shape and shape[-1] > 2 else values.view(-1)
        rows[..., :1], rows[..., -1:] = 0, self.span - 1
        if self.span > 2 and _LENGTHS.search(name):
            return (values + 1).sort(descending=True).values
        return values.sort().values if self.ordered else values


class Zeros(Filler):
    """Gives zeros. Those of a `template` take no memory, and cannot be written to."""

    def __init__(self, template: bool) -> None:
        super().__init__()
        self.template = template

    def pick(self, count: int) -> int:
        """The first position."""
        return 0

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype, square: bool = False) -> Tensor:
        """Zeros."""
        zeros = torch.zeros(() if self.template else shape, dtype=dtype)
        return zeros.expand(shape) if self.template else zeros
