"""What `describe` gathers of one leaf, in one pass over its blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core.node import Node, entry_shape, kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._inspect import pieces
from tensordict._inspect.pieces import Piece

_SAMPLE = 4096  # The values that a histogram is drawn from.
_TEXTS = 3


class LeafSummary:
    """The summary of one leaf. The range and the mean are those of its finite values.

    Attributes:
        key: Its key, as a tuple.
        shape: Its shape, with -1 where rows differ.
        dtype: Its dtype or, for Python objects, their class.
        min: The least value, or None if there is none. Of complex numbers, the least magnitude.
        max: The greatest, likewise.
        nans: How many values are NaN.
        infs: How many are infinite.
        samples: The first few different objects, spelt briefly.
    """

    def __init__(self, key: KeyPath, parts: Sequence[Piece]) -> None:
        self.key = key
        self.shape = _shape_of(parts)
        self.min: float | None = None
        self.max: float | None = None
        self.nans = self.infs = 0
        self.samples: list[str] = []
        self._sum, self._count = 0.0, 0
        self._kept: list[Tensor] = []
        self._room = max(_SAMPLE // len(parts), 1)
        dtypes: dict[str, None] = {}
        for piece in parts:
            dtypes |= dict.fromkeys(self._add(piece))
        self.dtype = " | ".join(list(dtypes)[:3])

    @property
    def mean(self) -> float | None:
        """The mean, or None if there is no finite value. Of a mask, the share that is True."""
        return self._sum / self._count if self._count else None

    def histogram(self, bins: int) -> list[int]:
        """How many values of an evenly spaced sample lie in each part of the range."""
        if self.min is None or self.max is None:
            return []
        values = torch.cat([kept.cpu().double().reshape(-1) for kept in self._kept])
        # Halved, since the range of two large floats can overflow.
        span = self.max / 2 - self.min / 2
        shares = (values / 2 - self.min / 2) / span if span else torch.full_like(values, 0.5)
        places = (shares * bins).long().clamp(0, bins - 1)
        return torch.bincount(places, minlength=bins).tolist()

    def _add(self, piece: Piece) -> list[str]:
        """Take in a piece, and name the types of its values."""
        described, kind = piece.described, kind_of(piece.described)
        if isinstance(described, Node) or described.dtype is None:
            return self._add_objects(piece)
        if pieces.is_one_block(described):
            self._add_numbers(described.detach(), 1.0)
        elif isinstance(described, Tensor) and not kind.is_regular:
            self._add_numbers(kind_of(described).flat(described.detach()), 1.0)
        elif not (isinstance(described, Tensor) and described.is_meta):
            total = abs(math.prod(entry_shape(described))) or 1
            for block in pieces.blocks(piece):
                assert isinstance(block.values, Tensor)
                self._add_numbers(block.values, min(block.values.numel() / total, 1.0))
        return [str(described.dtype).removeprefix("torch.")]

    def _add_objects(self, piece: Piece) -> list[str]:
        classes: dict[str, None] = {}
        for block in pieces.blocks(piece):
            objects = block.values
            assert isinstance(objects, list)
            types = dict.fromkeys(map(type, objects))
            classes |= {"None" if cls is type(None) else cls.__name__: None for cls in types}
            if any(issubclass(cls, (int, float)) for cls in types):
                # An integer too large for a float is left out.
                numbers = [x for x in objects if isinstance(x, float) or _is_small_int(x)]
                self._add_numbers(torch.tensor(numbers, dtype=torch.float64, device="cpu"), 0.1)
                continue
            for value in objects[:100]:
                if len(self.samples) < _TEXTS and (text := pieces.brief(value)) not in self.samples:
                    self.samples.append(text)
            if self.samples:
                break  # Reading a million strings would show nothing more.
        return list(classes)

    def _add_numbers(self, values: Tensor, share: float) -> None:
        """Take in a block, which is this `share` of its piece."""
        values = pieces.computable(values)
        values = values.abs() if values.is_complex() else values
        if not values.numel():
            return
        total = values.sum(dtype=None if values.dtype is torch.float32 else _wide(values)).item()
        if not math.isfinite(total):
            nans, size = int(values.isnan().sum()), values.numel()
            values = values[values.isfinite()]
            self.nans, self.infs = self.nans + nans, self.infs + size - values.numel() - nans
            total = values.cpu().double().sum().item()
            if not values.numel():
                return
        ends = torch.aminmax(values)
        low, high = ends[0].item(), ends[1].item()
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)
        self._sum, self._count = self._sum + total, self._count + values.numel()
        self._kept.append(_thinned(values, math.ceil(self._room * share)))


def _is_small_int(value: object) -> bool:
    return isinstance(value, int) and value.bit_length() < 1024


def _wide(values: Tensor) -> torch.dtype:
    """A dtype in which a sum neither wraps around nor stalls. Apple's GPUs have no float64."""
    narrow = values.is_floating_point() and values.dtype is not torch.float64
    return torch.float32 if narrow or values.is_mps else torch.float64


def _thinned(values: Tensor, count: int) -> Tensor:
    """A copy of about `count` values. The step is prime to the sizes, to meet every feature."""
    size = values.numel()
    if size <= count:
        return values.clone()
    step = size // count
    while math.gcd(step, size) > 1:
        step += 1
    return values.reshape(-1)[::step].clone()


def _shape_of(parts: Sequence[Piece]) -> Shape:
    shapes = []
    for piece in parts:
        shape = list(entry_shape(piece.described))
        for member in piece.members[::-1] if kind_of(piece.described).has_rows else ():
            shape.insert(member.dim, member.total)
        shapes.append(shape)
    if len(shapes) == 1:
        return tuple(shapes[0])
    return tuple([sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False)])
