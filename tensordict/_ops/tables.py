"""Conversions to and from DataFrames and table files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch

from tensordict._algo.ingest import Wanted, as_class
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, ShapeLike, Value
from tensordict._formats import frames, tabular
from tensordict._formats.frames import DataFrame
from tensordict._formats.tabular import File


class TableOps(Node):
    """Conversions to and from DataFrames and table files. They need the `tables` extra.

    A table has one row for each element of a one-dimensional batch, and a column for each leaf.
    """

    @classmethod
    def from_pandas(
        cls,
        dataframe: DataFrame,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Copy the columns of a DataFrame. Its index is left out.

        Numbers and booleans become tensors, categories their codes, and times int64 nanoseconds.
        Any other column gives each row its own value, with None for a missing one.

        Args:
            dataframe: The table.
            auto_batch_size: As in `from_dict`.
            batch_dims: As in `from_dict`.
            device: Where to put the tensors.
            batch_size: By default, the number of rows.
            separator: Split column names at this text, into nested keys.
            dtype: Cast the numeric and boolean columns.
        """
        wanted = Wanted(auto_batch_size, batch_dims, device, batch_size)
        return as_class(cls, frames.from_frame(dataframe, wanted, separator, dtype))

    def to_pandas(self, *, separator: str | None = None) -> DataFrame:
        """Copy into a DataFrame. `separator` joins nested keys, which need one."""
        return frames.to_frame(self, separator)

    @classmethod
    def from_csv(
        cls,
        path: File,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Value,
    ) -> Self:
        """Read a CSV file as `from_pandas` reads a DataFrame.

        The delimiter, the decimal mark and a byte-order mark are recognised. A file that could be
        misread raises ValueError, which names the place and the option that settles it. `kwargs`
        go to `pandas.read_csv`: `sep=` is the delimiter, whereas `separator` makes nested keys.
        """
        wanted = Wanted(auto_batch_size, batch_dims, device, batch_size)
        frame = tabular.read_csv(path, kwargs)
        return as_class(cls, frames.from_frame(frame, wanted, separator, dtype))

    def to_csv(
        self,
        path: File,
        *,
        separator: str | None = None,
        escape_formulas: bool = False,
        **kwargs: Value,
    ) -> None:
        """Write the table of `to_pandas` as CSV.

        Args:
            path: The file, which is replaced whole or not at all, or a stream.
            separator: Joins nested keys.
            escape_formulas: Put an apostrophe before text that a spreadsheet would run as a
                formula. Set it for text that you do not trust. Numbers are left alone.
            **kwargs: Options of `DataFrame.to_csv`.
        """
        tabular.write_csv(frames.to_frame(self, separator), path, escape_formulas, kwargs)

    @classmethod
    def from_json(
        cls,
        path: File,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        lines: bool = False,
        **kwargs: Value,
    ) -> Self:
        """Read JSON records as `from_pandas` reads a DataFrame. Strings stay strings.

        With `lines`, each line holds a record. `kwargs` go to `pandas.read_json`.
        """
        wanted = Wanted(auto_batch_size, batch_dims, device, batch_size)
        frame = tabular.read_json(path, lines, kwargs)
        return as_class(cls, frames.from_frame(frame, wanted, separator, dtype))

    def to_json(
        self, path: File, *, separator: str | None = None, lines: bool = False, **kwargs: Value
    ) -> None:
        """Write the table of `to_pandas` as an array of records, or with `lines` one on each line.

        `kwargs` go to `DataFrame.to_json`, which keeps at most 15 decimals of a float.
        """
        tabular.write_json(frames.to_frame(self, separator), path, lines, kwargs)

    @classmethod
    def from_parquet(
        cls,
        path: File,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        columns: Sequence[str] | None = None,
        **kwargs: Value,
    ) -> Self:
        """Read a Parquet file: flat columns as `from_pandas` does, others as `from_arrow` does.

        `columns` names the ones to read. `kwargs` go to `pyarrow.parquet.read_table`.
        """
        wanted = Wanted(auto_batch_size, batch_dims, device, batch_size)
        options = {"columns": None if columns is None else list(columns), **kwargs}
        return as_class(cls, tabular.read_parquet(path, wanted, separator, dtype, options))

    def to_parquet(self, path: File, *, separator: str | None = None, **kwargs: Value) -> None:
        """Write the table of `to_pandas` as Parquet. `kwargs` go to pyarrow's `write_table`."""
        tabular.write_parquet(frames.to_frame(self, separator), path, kwargs)
