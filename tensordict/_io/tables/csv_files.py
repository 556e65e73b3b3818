"""CSV files as people save them. pandas parses, and what it could have misread is looked into.

Each doubt has a test that costs a search of the bytes. Only a file that fails one is read again.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import os
import re
import warnings
from collections.abc import Hashable

import numpy as np

from tensordict._convert.frames import (
    LARGEST_EXACT_FLOAT,
    Columns,
    DataFrame,
    FrameColumn,
    Series,
    guesses_lossily,
    is_arrow_text,
)
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._io.progress import progress_bar
from tensordict._io.tables import csv_cells, streams
from tensordict._io.tables.csv_rows import Rows, delimiter_of, has_tidy_quotes
from tensordict._io.tables.streams import File, Keywords

_HEAD_LINES = 30
_WRITTEN_AT_ONCE = 50_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

# With one of these options of pandas, the caller has said where the table lies in the file.
_LAYOUT_OPTIONS = frozenset(
    {"header", "names", "index_col", "nrows", "skipfooter", "comment", "on_bad_lines"}
    | {"dialect", "quotechar", "quoting", "escapechar", "doublequote", "lineterminator"}
    | {"skip_blank_lines"}
)
_MISSING_OPTIONS = frozenset({"na_values", "keep_default_na", "na_filter"})
_VALUE_OPTIONS = _MISSING_OPTIONS | {"converters", "parse_dates", "dtype_backend"}


def read(file: File, options: Keywords) -> Columns:
    """Read a CSV file. `options` go to `pandas.read_csv`."""
    is_untouched = not options.keys() & {
        "encoding",
        "encoding_errors",
        "compression",
        "storage_options",
    }
    data, where = streams.read_utf8(file, options), streams.name_of(file)
    options = {"sep" if name == "delimiter" else name: value for name, value in options.items()}
    if options.keys() & _LAYOUT_OPTIONS or not isinstance(options.get("skiprows", 0), int):
        if not options.keys() & {"sep", "dialect"}:
            options["sep"] = delimiter_of(data[: _end_of_lines(data, _HEAD_LINES)].decode())
        return _Table(data, where, options).columns()
    skipped = options.pop("skiprows", 0)
    data = data[_end_of_lines(data, skipped) :]
    if hint := re.match(rb'"?sep=(.)"?[ \t]*(?:\r\n?|\n)', data):  # Excel's.
        options["sep"] = options.get("sep") or hint[1].decode()
        data, skipped = data[hint.end() :], skipped + 1
    head = data[: _end_of_lines(data, _HEAD_LINES)]
    delimiter = options["sep"] = options.get("sep") or delimiter_of(head.decode())
    if len(delimiter) > 1:  # It is a regular expression.
        return _Table(data, where, options).columns()
    rows = Rows(head.decode(), where, skipped, delimiter, is_whole=len(head) == len(data))
    table = None
    if rows.is_plain and (rows.is_whole or has_tidy_quotes(data, delimiter)):
        with contextlib.suppress(require("pandas", "tables").errors.ParserError):
            is_local = (
                is_untouched and isinstance(file, (str, os.PathLike)) and os.path.isfile(file)
            )
            # pandas is several times faster on a path, which serves if it has just these bytes.
            path = where if is_local and os.path.getsize(where) == len(data) else None
            table = _Table(data, where, options, rows, path)
    if table is None or not (rows.is_whole or table.is_regular()):
        rows = rows if rows.is_whole else Rows(data.decode(), where, skipped, delimiter, True)
        table = _Table("".join(rows.lines).encode(), where, rows.options | options)
    rows.report()
    return table.columns()


def _end_of_lines(data: bytes, count: int) -> int:
    """Where the first lines end."""
    end = 0
    for _, found in zip(range(count), re.finditer(rb"\r\n?|\n|\Z", data), strict=False):
        end = found.end()
    return end


class _Table:
    """What pandas made of a file.

    Attributes:
        series: Its columns.
        exact: The columns in which pandas has taken no word for a missing value.
        texts: The columns that hold text.
    """

    def __init__(
        self,
        data: bytes,
        where: str,
        options: Keywords,
        head: Rows | None = None,
        path: str | None = None,
    ) -> None:
        self.data, self.where, self.options, self.path = data, where, dict(options), path
        self.pandas, options = require("pandas", "tables"), self.options
        self.delimiter: str = options.get("sep") or ","
        if self.delimiter in (";", "\t", "|") and not options.keys() & {"decimal", "thousands"}:
            options["decimal"] = csv_cells.decimal_mark(data, self.delimiter, where)
        if options.get("skipfooter"):
            options.setdefault("engine", "python")  # The only one that can, and else pandas warns.
        if len(self.delimiter) == 1 and "engine" not in options and guesses_lossily():
            options.setdefault("float_precision", "round_trip")
        self.exact = set() if head is None else self._worded(head)
        frame = self._parse(options) if head is None else self._parse_words(head)
        self.rows = len(frame)
        self.series: dict[Hashable, Series] = dict(frame.items())
        self.texts = [name for name, column in self.series.items() if _holds_text(column)]

    def _parse(self, options: Keywords) -> DataFrame:
        with warnings.catch_warnings():  # A column of mixed types is read again as text.
            warnings.simplefilter("ignore", self.pandas.errors.DtypeWarning)
            return self.pandas.read_csv(self.path or io.BytesIO(self.data), **options)

    def _parse_words(self, head: Rows) -> DataFrame:
        """Parse so that "NA" stays a word in columns of text. Telling pandas that slows it."""
        pairs = (pair for row in head.sample for pair in zip(head.names, row, strict=True))
        if not any(cell in csv_cells.MISSING and name in self.exact for name, cell in pairs):
            frame = self._parse(self.options)
            if not any(frame[name].array.isna().any() for name in self.exact):
                return frame
        missing = {name: [""] if name in self.exact else csv_cells.MISSING for name in head.names}
        return self._parse({"na_values": missing, "keep_default_na": False} | self.options)

    def _worded(self, head: Rows) -> set[str]:
        """The columns that the first rows show to be text."""
        is_spelt_so = head.lines[0].count(" ") == "".join(head.names).count(" ")
        if self.options.keys() - {"sep", "decimal", "float_precision"} or not (
            is_spelt_so and all(head.names)
        ):
            return set()
        columns = zip(head.names, zip(*head.sample, strict=True), strict=True)
        return {name for name, cells in columns if any(map(csv_cells.is_word, cells))}

    @functools.cached_property
    def own_text(self) -> list[bytes | memoryview]:
        """The names and the cells of text, each after a line break."""
        names = "\n".join(["", *map(str, self.series)]).encode()
        return [names, *(_as_lines(self.series[name]) for name in self.texts)]

    def is_regular(self) -> bool:
        """Say whether each line was a row of the header's width, neither empty nor the header."""
        mark, width = self.delimiter, len(self.series)
        quoted = sum(_count(text, mark) for text in self.own_text) if b'"' in self.data else 0
        if _count(self.data, mark) - quoted != (self.rows + 1) * (width - 1):
            return False
        if width == 1:  # An empty line would be an empty cell.
            return not any(gap in self.data.rstrip() for gap in (b"\n\n", b"\n\r", b"\r\r", b"\n "))
        if len(self.texts) == width and (self.series[self.texts[0]] == self.texts[0]).any():
            return False
        empty = np.ones(self.rows, bool)
        for column in self.series.values():
            empty &= column.array.isna()
            if not empty.any():
                return True
        return False

    def columns(self) -> Columns:
        """The columns, without what pandas loses when it guesses a type."""
        converted, has_codes = self.options.get("converters", ()), self._has_codes()
        guessed = [
            name
            for at, name in enumerate(self.series)
            if name not in converted and at not in converted
        ]
        doubtful = [name for name in guessed if self._is_doubtful(name, has_codes)]
        plain = {name: value for name, value in self.options.items() if name not in _VALUE_OPTIONS}
        cells = self._parse(plain | {"dtype": object, "na_filter": False}) if doubtful else {}
        found: dict[Hashable, FrameColumn] = dict(self.series)
        for name in guessed:
            if name in doubtful and str(name).startswith("Unnamed: ") and not any(cells[name]):
                del found[name]  # A margin of the sheet.
            elif name in self.texts:
                found[name] = self._text(name, cells[name].tolist() if name in doubtful else None)
            elif name in doubtful:
                found[name] = self._numbers(self.series[name], cells[name].tolist())
        self._warn_of_total()
        named = [(name.strip() if isinstance(name, str) else name, v) for name, v in found.items()]
        return Columns(named, self.rows)

    def _has_codes(self) -> bool:
        """Say whether a cell such as 007 may have been read as a number."""
        if len(self.texts) == len(self.series):
            return False
        count = functools.partial(csv_cells.count_padded, delimiter=self.delimiter)
        padded = count(self.data)
        return padded > 0 and padded > sum(map(count, self.own_text))

    def _is_doubtful(self, name: Hashable, has_codes: bool) -> bool:
        """Say whether the cells of a column must be seen as they stand in the file."""
        column = self.series[name]
        if name in self.texts:
            if name in self.exact and is_arrow_text(column):
                return False
            is_pure = is_arrow_text(column) or set(map(type, column.array)) == {str}
            return (
                not is_pure
                or bool(column.array.isna().any())
                or bool(self.options.get("skipinitialspace"))
            )
        if column.dtype.kind == "f" and self.rows and not has_codes:
            numbers = np.asarray(column.array, float)
            largest = max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers))
            is_margin = np.isnan(largest) and str(name).startswith("Unnamed: ")
            return bool(is_margin or largest >= LARGEST_EXACT_FLOAT)
        return column.dtype.kind in "iuf" and has_codes

    def _numbers(self, column: Series, cells: list[str]) -> FrameColumn:
        texts = _where_present(cells, column)
        digits = [cell.strip() for cell in texts if cell is not None]
        if any(cell[0] == "0" and cell[1:].isdecimal() for cell in digits):  # A code such as 007.
            return texts
        is_huge = column.dtype.kind == "f" and (column.abs() >= LARGEST_EXACT_FLOAT).any()
        if is_huge and all(cell.lstrip("+-").isdecimal() for cell in digits):
            return [cell and int(cell) for cell in texts]
        return column

    def _text(self, name: Hashable, cells: list[str] | None) -> FrameColumn:
        column, decimal = self.series[name], self.options.get("decimal", ".")
        if cells is None:
            if not csv_cells.is_mostly_words(
                column.array.take(csv_cells.sampled(self.rows)).tolist()
            ):
                csv_cells.check_text(
                    name, _where_present(column.tolist(), column), self.where, decimal
                )
            return column
        if self.options.keys() & _MISSING_OPTIONS:
            values = _where_present(cells, column)
        else:  # "NA" and "None" are words here.
            values = [cell or None for cell in cells]
        if not csv_cells.is_mostly_words([values[row] for row in csv_cells.sampled(self.rows)]):
            csv_cells.check_text(name, values, self.where, decimal)
        return (
            [cell and cell.strip() for cell in values]
            if self.options.get("skipinitialspace")
            else values
        )

    def _warn_of_total(self) -> None:
        first = next((name for name in self.series if not str(name).startswith("Unnamed: ")), None)
        if first not in self.texts or "skipfooter" in self.options:
            return
        label = self.series[first].array[-1]
        if isinstance(label, str) and csv_cells.TOTAL.fullmatch(label):
            message = f"The last row of {self.where} is called {label!r}, and is read as data."
            deprecations.warn(
                UserWarning, f"{message} Pass skipfooter=1 to leave it out, or 0 to keep it."
            )


def _holds_text(column: Series) -> bool:
    if is_arrow_text(column):
        return len(column) > 0
    return column.dtype.kind == "O" and str in set(map(type, column.array))


def _as_lines(column: Series) -> bytes | memoryview:
    """The text of a column with a line break before each cell."""
    if not is_arrow_text(column):
        return "\n".join(["", *(cell for cell in column.array if type(cell) is str)]).encode()
    pyarrow, compute = require("pyarrow", "tables"), require("pyarrow.compute", "tables")
    kind = pyarrow.large_string()
    chunks = (
        pyarrow.chunked_array([[""]], kind).chunks
        + column.array.__arrow_array__().drop_null().cast(kind).chunks
    )
    cells = pyarrow.concat_arrays(chunks)
    joined = compute.binary_join(
        pyarrow.LargeListArray.from_arrays([0, len(cells)], cells), pyarrow.scalar("\n", kind)
    )
    return memoryview(joined[0].as_buffer())


def _count(text: bytes | memoryview, mark: str) -> int:
    if not mark.isascii():
        return bytes(text).count(mark.encode())
    array = np.frombuffer(text, np.uint8)
    parts = range(0, len(array), csv_cells.CACHED)
    return sum(
        int(np.count_nonzero(array[at : at + csv_cells.CACHED] == ord(mark))) for at in parts
    )


def _where_present(cells: list[str], column: Series) -> list[str | None]:
    return [
        None if gone else cell for cell, gone in zip(cells, column.isna().tolist(), strict=True)
    ]


def write(
    frame: DataFrame, file: File, escape_formulas: bool, progress: bool, options: Keywords
) -> None:
    """Write a CSV file. `options` go to `DataFrame.to_csv`."""
    texts = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
    if escape_formulas:
        for name in texts:
            frame[name] = frame[name].astype(object).map(_defused, na_action="ignore")
    if _needs_quotes(frame, texts):
        options.setdefault("quoting", csv.QUOTE_NONNUMERIC)
    if escape_formulas:
        frame = frame.rename(columns=_defused)
    options = {"index": False, "compression": streams.compression_of(file), **options}
    mode = options.pop("mode", "w")
    with streams.replacing(file, in_place=mode != "w") as target:
        if not progress:
            frame.to_csv(target, mode=mode, **options)
            return
        access = {
            key: options.pop(key)
            for key in ("encoding", "errors", "compression", "storage_options")
            if key in options
        }
        with (
            streams.opened(target, mode, **access) as stream,
            progress_bar(len(frame), progress, "rows") as advance,
        ):
            for start in range(0, len(frame) or 1, _WRITTEN_AT_ONCE):
                part = frame.iloc[start : start + _WRITTEN_AT_ONCE]
                part.to_csv(stream, **options | ({"header": False} if start else {}))
                advance(len(part))


def _needs_quotes(frame: DataFrame, texts: list[str]) -> bool:
    """Say whether something would be lost if only pandas chose which cells to quote."""
    cells = [frame.columns.tolist(), *(frame[name].tolist() for name in texts)]
    if any("\r" in "".join(map(str, column)) for column in cells):  # It would end the row.
        return True
    # A row of missing values looks like an empty row of a spreadsheet.
    empty = np.ones(len(frame), bool)
    for _, column in frame.items():
        empty &= (
            column.isna() | (column == "") if column.dtype.kind == "O" else column.isna()
        ).to_numpy()
        if not empty.any():
            return False
    return True


def _defused(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, (int, float, np.number)):
        return value
    text = str(value)
    risky = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else value
