"""Cutting a batch into micro-batches of bounded cost."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.errors import DimensionError
from tensordict._core.index import along, positions_tensor
from tensordict._core.node import Node, kind_of
from tensordict._sequences import jagged
from tensordict._sequences.arguments import C, count_rows
from tensordict._tree import combine, split

C_co = TypeVar("C_co", bound=TensorCollection, covariant=True)
R = TypeVar("R", bound=Tensor | TensorCollection)

_Part: TypeAlias = list[int]
"""The rows of one micro-batch."""


class MicroBatches(tuple[C_co, ...]):
    """The tuple of micro-batches that `split_by_budget` returns.

    Attributes:
        indices: For each micro-batch, the positions that its rows have in the batch.
    """

    indices: tuple[Tensor, ...]

    def restore(self, results: Iterable[R]) -> R:
        """Join a tensor, or a container, for each micro-batch, in the row order of the batch."""
        parts: list[Any] = list(results)  # Any: all are tensors or all are containers.
        found = [p._shape_[:1] if isinstance(p, Node) else _rows_of(p) for p in parts]
        wanted = [(len(index),) for index in self.indices]
        if found != wanted or not parts:
            raise DimensionError(
                f"Expected a result for each of the {len(self)} micro-batches, with "
                f"{[n for (n,) in wanted]} rows, but got shapes that start with "
                f"{[list(shape) for shape in found]}."
            )
        order = torch.cat(self.indices).argsort()
        if isinstance(parts[0], Tensor):
            return _joined_tensors(parts, order)  # type: ignore[return-value]  # R is a tensor here.
        joined: R = combine.cat(parts, 0)._index_(along(0, order, (len(order),)))
        return joined


def split_by_budget(
    batch: C, costs: Tensor | Sequence[float] | NDArray[np.number[Any]], budget: float | Tensor
) -> MicroBatches[C]:
    """Copy the rows into few micro-batches of about equal cost, of which none exceeds `budget`.

    The same costs always give the same micro-batches. Within each, rows keep their order.

    Args:
        batch: A container, whose first batch dimension is cut.
        costs: What each row costs, such as its number of tokens.
        budget: The most that the rows of one micro-batch may cost together.

    Raises:
        ValueError: One row alone costs more than the budget.
    """
    budget = budget.item() if isinstance(budget, Tensor) else budget
    parts = _partition(_checked(costs, count_rows(batch, "split_by_budget"), budget), budget)
    sizes = [len(part) for part in parts]
    order = positions_tensor([row for part in parts for row in part])
    ordered = batch._index_(along(0, order, batch._shape_))
    result = MicroBatches(split.split(ordered, sizes, 0) if parts else ())
    result.indices = order.split_with_sizes(sizes)
    return result


def _rows_of(result: object) -> tuple[int, ...]:
    if not isinstance(result, Tensor):
        raise TypeError(f"restore() takes tensors or containers, not a {type(result).__name__}.")
    return (result.size(0),) if result.ndim else ()


def _joined_tensors(parts: list[Tensor], order: Tensor) -> Tensor:
    if not jagged.is_ragged(parts[0]):
        return torch.cat(parts).index_select(0, order.to(parts[0].device))
    kind = kind_of(parts[0])
    rows = [row for part in parts for row in kind_of(part).rows(part)]
    return kind.from_rows(parts[0], [rows[position] for position in order.tolist()])


def _checked(costs: object, rows: int, budget: float) -> list[float]:
    array = np.asarray(costs.tolist() if isinstance(costs, Tensor) else costs)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"costs must be a number for each row, but got {costs!r:.80}.")
    if array.shape != (rows,):
        raise DimensionError(
            f"Expected a cost for each of the {rows} rows, but got shape {list(array.shape)}."
        )
    if not budget > 0:
        raise ValueError(f"budget must be positive, but got {budget}.")
    wrong = np.flatnonzero(~(np.isfinite(array) & (array >= 0) & (array <= budget)))
    if len(wrong):
        raise ValueError(
            f"Row {wrong[0]} costs {array[wrong[0]]}, but a cost must lie between 0 and the budget "
            f"of {budget}. Raise the budget, or shorten or drop such rows ({len(wrong)} in all)."
        )
    values: list[float] = array.tolist()
    return values


def _partition(costs: list[float], budget: float) -> list[_Part]:
    """Finding the fewest parts is NP-hard, so this combines two greedy rules."""
    if not costs:
        return []
    rows = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    fewest = max(math.ceil(sum(costs) / budget), 1)
    parts = _spread(rows, costs, fewest, budget)
    if parts is None:
        tight = _fitted(rows, costs, budget)
        parts = _spread(rows, costs, len(tight), budget) or _levelled(tight, costs)
    return sorted([sorted(part) for part in parts if part])


def _spread(rows: list[int], costs: list[float], count: int, budget: float) -> list[_Part] | None:
    """Give each row, dearest first, to the cheapest of `count` parts. None if one overflows."""
    parts: list[_Part] = [[] for _ in range(count)]
    loads: list[tuple[float, int]] = [(0, number) for number in range(count)]
    for row in rows:
        load, number = loads[0]
        load += costs[row]
        if load > budget:
            return None
        parts[number].append(row)
        heapq.heapreplace(loads, (load, number))
    return parts


def _fitted(rows: list[int], costs: list[float], budget: float) -> list[_Part]:
    """Give each row, dearest first, to the fullest part that has room for it."""
    parts: list[_Part] = []
    rooms: list[tuple[float, int]] = []
    for row in rows:
        place = bisect_left(rooms, (costs[row], 0))
        if place == len(rooms):
            rooms.append((budget, len(parts)))
            parts.append([])
        room, number = rooms.pop(place)
        parts[number].append(row)
        insort(rooms, (room - costs[row], number))
    return parts


def _levelled(parts: list[_Part], costs: list[float]) -> list[_Part]:
    """Let each part, dearest first, trade a row with the cheapest one, in a few rounds."""
    loads = [sum([costs[row] for row in part]) for part in parts]
    for _ in range(4):
        cheapest = [(load, number) for number, load in enumerate(loads)]
        heapq.heapify(cheapest)
        for dear in sorted(range(len(parts)), key=loads.__getitem__, reverse=True):
            known, cheap = cheapest[0]
            if known != loads[cheap]:  # It has since given rows away.
                heapq.heapreplace(cheapest, (loads[cheap], cheap))
                continue
            moved = _trade(parts[dear], parts[cheap], costs, loads[dear] - known)
            loads[dear] -= moved
            loads[cheap] += moved
            heapq.heapreplace(cheapest, (loads[cheap], cheap))
    return parts


def _trade(dear: _Part, cheap: _Part, costs: list[float], gap: float) -> float:
    """Move or swap the row that narrows the gap most, and return the cost that changed sides."""
    offers = [(0.0, -1), *sorted([(costs[row], row) for row in cheap])]  # -1 offers no row.
    left, best = gap, None
    for row in dear:
        place = bisect_left(offers, (costs[row] - gap / 2, -1))
        for cost, other in offers[max(place - 1, 0) : place + 1]:
            if (narrowed := abs(gap - 2 * (costs[row] - cost))) < left:
                left, best = narrowed, (row, other, costs[row] - cost)
    if best is None:
        return 0
    row, other, moved = best
    dear.remove(row)
    cheap.append(row)
    if other >= 0:
        cheap.remove(other)
        dear.append(other)
    return moved
