"""Storage for Python objects that behaves as a tensor's storage does.

Each batch element has a slot. An operation is applied to a tensor of slot numbers, so that a
value follows its row, and the result is a view exactly when torch's is.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.index import is_traced, positions_tensor
from tensordict._core.layout import numel
from tensordict._core.types import Shape, Value
from tensordict._torch.functorch import flat_integers, transforms_active

_IMMUTABLE = frozenset([str, bytes, int, float, bool, complex, type(None)])


class Pool:
    """A list of values in a box. Compiled code passes the box on and so never guards on them."""

    __slots__ = ("items", "lent", "parts", "size")

    def __init__(self, items: list[Value], size: int, parts: Sequence[Pool] = ()) -> None:
        self.items = items
        self.size = size
        self.parts = parts  # Pools to join on first use.
        self.lent = False  # Whether other cells read it, so that a write must copy it first.

    def values(self) -> list[Value]:
        """The list."""
        if self.parts:
            # A loop, since each compiled write adds a level.
            items, waiting = [], list(self.parts)[::-1]
            while waiting:
                part = waiting.pop()
                items += part.items
                waiting += list(part.parts)[::-1]
            self.items, self.parts = items, ()
        return self.items

    def is_mapped(self) -> bool:
        """Whether it is read inside vmap, where one element stands for many rows."""
        return transforms_active() and any([p.is_mapped() for p in self.parts])


class Cells:
    """The slots that a non-tensor entry shares with its views.

    Attributes:
        uniform: Whether all slots hold the one value in the pool.
        lookup: The place in the pool of each slot, if they are not in order. With it, traced code
            selects and writes values without reading them, and a few values fill many slots.
        on_write: Called after each write, by whoever mirrors the values elsewhere.
        spare: The last list that was made of all values, or a mark that one was. A write drops it.
    """

    __slots__ = ("lookup", "numbers", "on_write", "pool", "shape", "spare", "uniform")

    def __init__(
        self, pool: Pool, shape: Shape, uniform: bool, lookup: Tensor | None = None
    ) -> None:
        self.pool = pool
        self.shape = shape
        self.uniform = uniform
        self.lookup = lookup
        self.numbers: Tensor | None = None
        self.on_write: Callable[[], None] | None = None
        self.spare: object = None

    def grid(self) -> Tensor:
        """The slot numbers, in a tensor that the views of these cells are views of."""
        if is_traced():
            return torch.arange(numel(self.shape), device="cpu").view(self.shape)
        if self.numbers is None:
            self.numbers = torch.arange(numel(self.shape), device="cpu").view(self.shape)
        return self.numbers

    # These touch no other rows than they must, as the values may lie in a file.

    def take(self, slots: list[int]) -> list[Value]:
        """The values of these slots."""
        if self.uniform:
            return self.pool.values() * len(slots)
        values = self.pool.values()
        if self.lookup is not None:
            slots = listed(self.lookup.take(positions_tensor(slots)))
        return [values[slot] for slot in slots]

    def put(self, slots: list[int], values: list[Value]) -> None:
        """Write one value into each of these slots."""
        if self.uniform or self.lookup is not None or self.pool.lent:
            self.settle()
        stored = self.pool.values()
        for slot, value in zip(slots, values, strict=True):
            stored[slot] = value
        self.written()

    def fill(self, value: Value) -> None:
        """Write one value into every slot."""
        self.pool, self.uniform, self.lookup = Pool([value], 1), True, None
        self.written()

    def written(self) -> None:
        """Tell whoever mirrors the values that they have changed."""
        self.spare = None
        if self.on_write is not None:
            self.on_write()

    def settle(self) -> None:
        """Put the values in slot order, in a pool of their own."""
        values = self.pool.values()
        if self.uniform:
            values = values * numel(self.shape)
        elif self.lookup is not None:
            values = [values[place] for place in listed(self.lookup)]
        self.pool, self.uniform, self.lookup = Pool(list(values), len(values)), False, None


def listed(numbers: Tensor) -> list[int]:
    """Read a tensor of slots or places, even one that was made inside torch.func.grad."""
    return numbers.flatten().tolist() if is_compiling() else flat_integers(numbers)


def same_value(first: Value, second: Value) -> bool:
    """Compare two arbitrary objects. Those that cannot be compared count as different."""
    if first is second:
        return True
    if isinstance(first, (Tensor, np.ndarray)) or isinstance(second, (Tensor, np.ndarray)):
        comparable = type(first) is type(second) and first.shape == second.shape
        return comparable and bool(cast("Tensor", first == second).all())
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_value(first[k], second[k]) for k in first)
    if isinstance(first, (list, tuple)) and type(first) is type(second):
        return len(first) == len(second) and all(map(same_value, first, second))
    try:
        return bool(first == second)
    except (RuntimeError, ValueError, TypeError):
        return False


def interchangeable(first: Value, second: Value) -> bool:
    """Say whether one value can stand for both. `1` equals `True`, and yet cannot."""
    return type(first) is type(second) and same_value(first, second)


def all_alike(values: list[Value]) -> bool:
    """Say whether there are values, and the first can stand for all."""
    return len(values) > 0 and all([interchangeable(value, values[0]) for value in values])


def all_immutable(values: list[Value]) -> bool:
    """Say whether the values need no deep copy."""
    return _IMMUTABLE.issuperset(map(type, values))


def cloned(value: Value) -> Value:
    """A deep copy, or the object itself if it is immutable or cannot be copied."""
    if type(value) in _IMMUTABLE:
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # A file, a lock, a tensor inside a graph.
        return value


def nest(values: list[Value], shape: Shape) -> Value:
    """Arrange a flat list as nested lists, one level for each dimension."""
    if len(shape) <= 1:
        return values if shape else values[0]
    step = numel(shape[1:])
    return [nest(values[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]


def unnest(rows: Sequence[Value], max_ndim: int = 32) -> tuple[list[Value], Shape]:
    """Undo `nest`, descending for as long as all items are lists of one length."""
    values, shape = list(rows), [len(rows)]
    while len(shape) < max_ndim and values and isinstance(values[0], list):
        length = len(values[0])
        if not all(isinstance(row, list) and len(row) == length for row in values):
            break
        shape.append(length)
        values = [value for row in values for value in row]
    return values, tuple(shape)
