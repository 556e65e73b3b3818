"""Parquet files. pyarrow parses them, and `_convert.arrow` turns the columns into entries."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import Tensor

from tensordict._convert import arrow, frames
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.node import Entry, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath
from tensordict._io.progress import progress_bar
from tensordict._io.tables import streams
from tensordict._io.tables.streams import File, Keywords
from tensordict._tree.ingest import LayoutRequest

_ROW_GROUP = 1 << 20
NOT_DATA = [".", "_", "README", "LICENSE"]
"""How the names start of those files in a folder that hold no rows."""


def read(
    file: File,
    wanted: LayoutRequest,
    separator: str | None,
    dtype: torch.dtype | None,
    options: Keywords,
) -> Node:
    """Read flat columns as `from_frame` does, and nested ones as `from_table` does."""
    parquet, asked = require("pyarrow.parquet", "tables"), options.get("columns")
    options = {"ignore_prefixes": NOT_DATA, **options}
    ranges = {} if asked is None else _ranges(_schema_of(file, options))
    stored = None if asked is None else [name for name in asked if name not in ranges]
    table = parquet.read_table(file, **options | {"columns": stored})
    columns = entries_of(table, dtype)
    for name, steps in (ranges or _ranges(table.schema)).items():
        if asked is not None and name not in asked:
            continue
        if len(steps) != table.num_rows:
            deprecations.warn(
                UserWarning,
                f"The index {name!r} of {streams.name_of(file)} is left out: pandas stored it as "
                f"{steps}, but {table.num_rows} rows were read. Write it with index=True.",
            )
            continue
        index = torch.arange(steps.start, steps.stop, steps.step) if steps else torch.arange(0)
        columns.append((name, frames.cast_column(name, index, dtype)))
    return frames.from_columns(columns, table.num_rows, wanted, separator)


def _schema_of(file: File, options: Keywords) -> arrow.ArrowSchema:
    dataset = require("pyarrow.parquet", "tables").ParquetDataset
    skipped = options["ignore_prefixes"]
    return dataset(file, filesystem=options.get("filesystem"), ignore_prefixes=skipped).schema


def _ranges(schema: arrow.ArrowSchema) -> dict[str, range]:
    """The named indices that pandas has stored as three numbers, and not as a column."""
    indices = (schema.pandas_metadata or {}).get("index_columns", ())
    return {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indices
        if isinstance(index, dict)
        and index["name"] is not None
        and index["name"] not in schema.names
    }


def entries_of(
    table: arrow.Table, dtype: torch.dtype | None, gappy: Container[str] = ()
) -> list[tuple[str, Entry]]:
    """An entry for each column. The `gappy` ones get the form that they would have with nulls."""
    reader = arrow.ColumnReader(copy=True, nulls="fill")
    return [
        (name, _entry(reader, name, column, dtype, name in gappy or column.null_count > 0))
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]


def _entry(
    reader: arrow.ColumnReader,
    name: str,
    column: arrow.Array,
    dtype: torch.dtype | None,
    has_gaps: bool,
) -> Entry:
    kind, types = column.type, reader.types
    if types.is_timestamp(kind) or types.is_duration(kind):
        return frames.from_series(column.to_pandas().rename(name), dtype)
    if has_gaps and types.is_integer(kind):
        try:
            column = column.cast("float64")
        except reader.arrow.ArrowInvalid:  # A float would round a value.
            return reader.objects(column, (name,))
        kind = column.type
    if has_gaps and types.is_boolean(kind):
        return reader.objects(column, (name,))
    if not types.is_floating(kind) and reader.has_nulls(column):
        return reader.objects(column, (name,))  # A tensor would hide which values are missing.
    entry = reader.entry(column, (name,))
    if isinstance(entry, Tensor):
        return frames.cast_column(name, entry, dtype)
    return entry if dtype is None else entry._map_(lambda t: frames.cast_column(name, t, dtype))


def write(node: Node, file: File, separator: str | None, progress: bool, options: Keywords) -> None:
    """Write a column for each leaf. `options` go to `pyarrow.parquet.write_table`."""
    pyarrow, parquet = require("pyarrow", "tables"), require("pyarrow.parquet", "tables")
    leaves, rows = frames.named_leaves(node, separator)
    table = pyarrow.table(
        {name: _column(path, entry, rows) for name, (path, entry) in leaves.items()}
    )
    with streams.replacing(file, in_place="filesystem" in options) as target:
        if not progress:
            parquet.write_table(table, target, **options)
            return
        step = options.pop("row_group_size", None) or _ROW_GROUP
        with (
            parquet.ParquetWriter(target, table.schema, **options) as writer,
            progress_bar(rows, progress, "rows") as advance,
        ):
            for start in range(0, rows, step):
                writer.write_table(part := table.slice(start, step), step)
                advance(len(part))


def _column(path: KeyPath, entry: Entry, rows: int) -> arrow.Array:
    shape = entry_shape(entry)
    if shape[:1] != (rows,) and not (isinstance(entry, Node) and kind_of(entry).is_constant(entry)):
        raise frames.misfit(path, entry, rows)
    return arrow.array_of(entry, rows, path)
