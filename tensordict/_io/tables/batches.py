"""Batches from Parquet files of any size.

The row groups of all files are put in one order. Each rank takes an equal stretch of those rows
and cuts it into windows, which are shuffled, and those into batches. So a batch is known by its
number alone, whichever worker makes it, and a run can resume from that number.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tensordict._convert import arrow, frames
from tensordict._core.errors import listing
from tensordict._core.extras import require
from tensordict._core.node import N
from tensordict._core.types import PathLike
from tensordict._io.tables import parquet
from tensordict._tree.ingest import LayoutRequest, as_class

_WINDOW_ROWS = 1 << 16
_WINDOW_BYTES = 64 << 20


class BatchPlan(NamedTuple):
    """Which rows go into which batch. `iter_parquet` describes the fields."""

    rows: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int


class _RowGroup(NamedTuple):
    file: int
    number: int
    rows: int


class ParquetBatches(IterableDataset[N], Generic[N]):
    """What `iter_parquet` returns. Give it to a `DataLoader` with `batch_size=None`."""

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        cls: type[N],
        plan: BatchPlan,
        start: int,
        columns: Sequence[str] | None,
        separator: str | None,
        dtype: torch.dtype | None,
    ) -> None:
        for name, least in (("rows", 1), ("seed", 0), ("rank", 0), ("world_size", 1)):
            _check_count(name, getattr(plan, name), least)
        if plan.rank >= plan.world_size:
            raise ValueError(
                f"rank must be below world_size={plan.world_size}, but got {plan.rank}."
            )
        self._cls, self._plan, self._separator, self._dtype = cls, plan, separator, dtype
        self._survey(path)
        self._columns = self._schema.names if columns is None else list(columns)
        if unknown := set(self._columns) - set(self._schema.names):
            raise KeyError(f"{path} has no column {listing(unknown)}, only {self._schema.names}.")
        total = sum(group.rows for group in self._groups)
        self._first, self._end = (total * r // plan.world_size for r in (plan.rank, plan.rank + 1))
        fitting = min(_WINDOW_ROWS, _WINDOW_BYTES * total // max(1, self._nbytes))
        self._window = plan.rows * max(1, fitting // plan.rows)
        self._epoch = 0
        self._resume(start, start)

    def _survey(self, path: PathLike | Sequence[PathLike]) -> None:
        """Read the footer of each file."""
        pyarrow, datasets = require("pyarrow", "tables"), require("pyarrow.dataset", "tables")
        source = (
            os.fspath(path)
            if isinstance(path, (str, os.PathLike))
            else [os.fspath(file) for file in path]
        )
        dataset = datasets.dataset(
            source, format="parquet", partitioning="hive", ignore_prefixes=parquet.NOT_DATA
        )
        self._files = sorted(dataset.get_fragments(), key=lambda fragment: fragment.path)
        if not self._files:
            raise FileNotFoundError(f"{path} holds no Parquet file.")
        # The dataset goes by its first file, and would drop the columns that only others have.
        schemas = [dataset.schema, *(fragment.physical_schema for fragment in self._files)]
        try:
            self._schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        except (pyarrow.ArrowException, TypeError) as error:
            raise ValueError(f"The files of {path} disagree on a column: {error}") from None
        self._groups: list[_RowGroup] = []
        self._nbytes = 0
        self._gappy: set[str] = set()
        stored = {name for schema in schemas[1:] for name in schema.names}
        for position, fragment in enumerate(self._files):
            self._gappy |= stored - set(fragment.physical_schema.names)
            for number in range(fragment.metadata.num_row_groups):
                group = fragment.metadata.row_group(number)
                self._groups.append(_RowGroup(position, number, group.num_rows))
                self._nbytes += group.total_byte_size
                for column in map(group.column, range(group.num_columns)):
                    if column.is_stats_set and column.statistics.null_count:
                        self._gappy.add(column.path_in_schema)

    def __len__(self) -> int:
        """How many batches this rank gets in an epoch."""
        return -((self._first - self._end) // self._plan.rows)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of a shuffled pass. Another epoch than the current starts at its top."""
        _check_count("epoch", epoch, 0)
        if epoch != self._epoch:
            self._epoch = epoch
            self._resume(0, 0)

    def state_dict(self) -> dict[str, int]:
        """Where this process is in its pass. The workers of a `DataLoader` each have their own."""
        return {**self._identity(), "epoch": self._epoch, "start": self._origin, "next": self._next}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Let the next pass go on from where `state_dict` was called."""
        for name, value in self._identity().items():
            if state.get(name) != value:
                raise ValueError(
                    f"The state was taken with {name}={state.get(name)}, but now {name}={value}, "
                    "so rows would be skipped or repeated."
                )
        self._resume(state["next" if get_worker_info() is None else "start"], state["next"])
        self._epoch = state["epoch"]

    def _identity(self) -> dict[str, int]:
        return {**self._plan._asdict(), "total_rows": sum(group.rows for group in self._groups)}

    def _resume(self, origin: int, start: int) -> None:
        """Begin the next pass at batch `start`. The first worker's turn is at batch `origin`."""
        _check_count("start", start, 0)
        if start > len(self):
            raise ValueError(f"start is {start}, but this rank has only {len(self)} batches.")
        self._origin, self._next, self._pending = origin, start, (origin, start)

    def __iter__(self) -> Iterator[N]:
        (self._origin, self._next), self._pending = self._pending, (0, 0)
        return self._batches(self._origin, self._next)

    def _batches(self, origin: int, start: int) -> Iterator[N]:
        worker, rows = get_worker_info(), self._plan.rows
        own, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        per_window = self._window // rows
        for window, table in enumerate(self._windows(start // per_window), start // per_window):
            order = self._random(1 + self._plan.rank, window).permutation(len(table))
            for number in range(
                max(start, window * per_window), min(len(self), (window + 1) * per_window)
            ):
                if (number - origin) % workers == own:
                    at = number % per_window * rows
                    part = (
                        table.take(order[at : at + rows])
                        if self._plan.shuffle
                        else table.slice(at, rows)
                    )
                    columns = parquet.entries_of(part, self._dtype, self._gappy)
                    batch = frames.from_columns(
                        columns, len(part), LayoutRequest(), self._separator
                    )
                    self._next = number + 1
                    yield as_class(self._cls, batch)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._plan.seed, self._epoch, *stream])

    def _windows(self, skipped: int) -> Iterator[arrow.Table]:
        """The rows of this rank, a window at a time."""
        pyarrow = require("pyarrow", "tables")
        held: list[arrow.Table] = []
        count = 0
        for part in self._parts(self._first + skipped * self._window, self._end):
            held.append(part)
            count += len(part)
            while count >= self._window:
                table = pyarrow.Table.from_batches(held)
                held, count = table.slice(self._window).to_batches(), count - self._window
                yield self._for_taking(table.slice(0, self._window))
        if count:
            yield self._for_taking(pyarrow.Table.from_batches(held))

    def _for_taking(self, table: arrow.Table) -> arrow.Table:
        """pyarrow would join the chunks of a table again for each batch that is taken from it."""
        return table.combine_chunks() if self._plan.shuffle else table

    def _parts(self, first: int, end: int) -> Iterator[arrow.Table]:
        """The rows from `first` to `end` in the order of this epoch."""
        datasets = require("pyarrow.dataset", "tables")
        scanning = datasets.ParquetFragmentScanOptions(
            use_buffered_stream=True, buffer_size=1 << 20, pre_buffer=False
        )
        groups = self._groups
        if self._plan.shuffle:
            groups = [groups[at] for at in self._random(0).permutation(len(groups)).tolist()]
        position = 0
        for group in groups:
            at, position = position, position + group.rows
            if max(at, first) >= min(position, end):
                continue
            fragment = self._files[group.file].subset(row_group_ids=[group.number])
            for part in fragment.to_batches(
                schema=self._schema,
                columns=self._columns,
                batch_size=self._window,
                batch_readahead=1,
                fragment_scan_options=scanning,
                use_threads=False,
            ):
                if at + len(part) > first:
                    yield part.slice(max(0, first - at), end - max(at, first))
                if (at := at + len(part)) >= end:
                    return


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
