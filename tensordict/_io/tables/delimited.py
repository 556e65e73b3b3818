"""Parsing CSV as people save it. What is unclear raises, and names the place and the remedy."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from tensordict._convert.frames import LARGEST_EXACT_FLOAT, DataFrame, Series, guesses_lossily
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.types import Value

_DELIMITERS = ",;\t|"
_SAMPLED_LINES = 50

# With one of these options of pandas, the caller has said where the table lies in the file.
_LAYOUT_OPTIONS = frozenset(
    {"header", "names", "index_col", "nrows", "skipfooter", "comment", "on_bad_lines"}
    | {"dialect", "quotechar", "quoting", "escapechar", "doublequote", "lineterminator"}
    | {"skip_blank_lines"}
)
_MISSING_OPTIONS = frozenset({"na_values", "keep_default_na", "na_filter"})
_VALUE_OPTIONS = _MISSING_OPTIONS | {"converters", "parse_dates", "dtype_backend"}

_NUMBER = r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*"
_UNIT = r"[\s$\u20ac\u00a3\u00a5%]*"
_GROUPED = r"\d{1,3}(?:,\d\d)*([.,'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?"
_DECORATED_NUMBER = re.compile(
    rf"['(=\"]*{_UNIT}[-+\u2212\u2013]?{_UNIT}(?:{_GROUPED}|\d*[.,]?\d+(?:[eE][-+]?\d+)?)"
    rf"{_UNIT}[-)\"]?"
)
_TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum):?\s*", re.I)
_PLACEHOLDER = re.compile(
    rf"\s*(?:[-\u2013\u2014?.#]*|#[A-Z/0]+[!?]?|n\.?/?a\.?)\s*|{_TOTAL.pattern}", re.I
)


def parse(text: str, where: str, options: dict[str, Value]) -> DataFrame:
    """Parse the text of a CSV file. `options` go to `pandas.read_csv`."""
    pandas = require("pandas", "tables")
    options = {"sep" if name == "delimiter" else name: value for name, value in options.items()}
    if not options.keys() & _LAYOUT_OPTIONS and isinstance(options.get("skiprows", 0), int):
        table = _Table(text, where, options.pop("skiprows", 0), options.pop("sep", None))
        text, options = "".join(table.lines), {**table.options, **options}
    elif not options.keys() & {"sep", "dialect"}:
        options["sep"] = _delimiter(text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES])
    if options.get("sep") in (";", "\t", "|") and not options.keys() & {"decimal", "thousands"}:
        options["decimal"] = _decimal_mark(text, options["sep"], where)
    if options.get("skipfooter"):
        options.setdefault("engine", "python")  # The only one that can, and else pandas warns.
    plain = {name: value for name, value in options.items() if name not in _VALUE_OPTIONS}
    cells = pandas.read_csv(io.StringIO(text), dtype=str, na_filter=False, **plain)
    if len(options.get("sep", ",") or "") == 1 and "engine" not in options:
        exact = {"float_precision": "round_trip"} if guesses_lossily() else {}
        options = {"low_memory": False, **exact, **options}
    frame = pandas.read_csv(io.StringIO(text), **options).reset_index(drop=True)
    cells = cells.reset_index(drop=True)
    converted = options.get("converters", ())
    for position, name in enumerate(list(frame.columns)):
        if str(name).startswith("Unnamed: ") and (cells[name] == "").all():
            del frame[name]  # A margin of the sheet.
        elif name not in converted and position not in converted:
            frame[name] = _mended(frame[name], cells[name], where, options)
    label = cells.iloc[-1, 0] if cells.size and "skipfooter" not in options else None
    if isinstance(label, str) and _TOTAL.fullmatch(label):
        message = f"The last row of {where} is called {label!r}, and is read as data."
        deprecations.warn(
            UserWarning, f"{message} Pass skipfooter=1 to leave it out, or 0 to keep it."
        )
    return frame.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)


class _Table:
    """The lines of a file without its empty rows, checked against the header.

    Attributes:
        options: What `pandas.read_csv` must be told about these lines.
    """

    def __init__(self, text: str, where: str, skip: int, delimiter: str | None) -> None:
        lines = io.StringIO(text, newline="").readlines()
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[skip : skip + 1])):  # Excel's.
            delimiter, skip = delimiter or hint[1], skip + 1
        self.where, self.skip, self.lines = where, skip, lines[skip:]
        self.delimiter = delimiter or _delimiter(self.lines[:_SAMPLED_LINES])
        self.options: dict[str, Value] = {"sep": self.delimiter}
        if len(self.delimiter) == 1:  # Anything longer is a regular expression.
            limit = csv.field_size_limit(2**31 - 1)
            try:
                self._check()
            finally:
                csv.field_size_limit(limit)

    def _check(self) -> None:
        rows = self._rows()
        first, header = next(rows, (0, []))
        if not header:
            raise ValueError(f"{self.where} is empty. Expected a header line and rows.")
        names = [name.strip() for name in header]
        width = max(at for at, name in enumerate(names) if name or not at) + 1
        start = min(at for at, name in enumerate(names) if name or at == width - 1)
        # pandas leaves the column of its index without a name.
        unnamed = [at for at in range(1, width) if not names[at] and at > start]
        for line, row in rows:
            too_long = len(row) > width and any(cell.strip() for cell in row[width:])
            if too_long or len(row) < width or (unnamed and any(row[at] for at in unnamed)):
                raise self._misfit(line, row, first, names)
            if row == header and width > 1:
                raise ValueError(f"{self._at(line)} repeats the header. Remove that line.")
        self._check_names(first, names)
        padded = self.delimiter != " " and re.search(
            rf"{re.escape(self.delimiter)} | {re.escape(self.delimiter)}", self.lines[first]
        )
        self.options.update(usecols=range(width), index_col=False, skipinitialspace=bool(padded))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with the place of its first line, and blank out the empty ones."""
        reader = csv.reader(self.lines, delimiter=self.delimiter, skipinitialspace=True)
        start, seen, gap, filler = 0, False, None, f"{self.delimiter} \t\r\n"
        for row in reader:
            line = self.lines[start]
            if line.strip(filler):
                if gap is not None:
                    self._warn_of_gap(gap)
                yield start, row
                seen, gap = True, None
            else:
                self.lines[start] = "\n"
                gap = start if seen and self.delimiter in line else gap
            start = reader.line_num

    def _warn_of_gap(self, line: int) -> None:
        deprecations.warn(
            UserWarning,
            f"{self._at(line)} has only empty cells and is left out. To read it as missing "
            "values, pass skip_blank_lines=False.",
        )

    def _check_names(self, line: int, names: list[str]) -> None:
        remedy = "If the file has no header, pass names=[...]."
        for name, count in Counter(names).items():
            if name and count > 1:
                raise ValueError(f"{self._at(line)} names {count} columns {name!r}. {remedy}")
        if any(re.fullmatch(r"-?\d+[.,]\d+", name) for name in names):
            message = f"{self._at(line)} is read as the header but looks like data. {remedy}"
            deprecations.warn(UserWarning, f"{message} Otherwise pass header=0.")

    def _misfit(self, line: int, row: list[str], first: int, names: list[str]) -> ValueError:
        named = sum(map(bool, names))
        if len(row) < len(names):
            remedy = "Remove a footer with skipfooter=, or pass header=0 to pad short rows."
        else:
            remedy = (
                f"If line {self.skip + first + 1} is a title or a comment, pass skiprows= with the "
                "number of lines above the header. Otherwise name each column, and put quotes "
                f"round cells that hold {self.delimiter!r}."
            )
        return ValueError(
            f"{self._at(line)} has {len(row)} cell(s), but the header on line "
            f"{self.skip + first + 1} names {named} column(s). {remedy}"
        )

    def _at(self, line: int) -> str:
        return f"Line {self.skip + line + 1} of {self.where}"


def _delimiter(lines: list[str]) -> str:
    """The delimiter that cuts the first line, and most others, into the same number of cells."""

    def score(delimiter: str) -> tuple[int, int]:
        starts = [line[:10_000] for line in lines if line.strip()]
        widths = [len(row) for row in csv.reader(starts, delimiter=delimiter)]
        return (widths.count(widths[0]), widths[0]) if widths and widths[0] > 1 else (0, 0)

    return max(_DELIMITERS, key=score)


def _decimal_mark(text: str, delimiter: str, where: str) -> str:
    """Where a comma does not end a cell, it may be the decimal mark."""
    edge = rf"[^{delimiter}\r\n\" ]"

    def cell(number: str) -> re.Match[str] | None:
        return re.search(rf"(?<!{edge})[-+]?{number}(?:[eE][-+]?\d+)?(?!{edge})", text)

    for mark in ".,":
        if cell(rf"(?![1-9]\d?\d?[{mark}]\d{{3}}\b)\d+[{mark}]\d+"):
            return mark
    if delimiter == ";" and (unclear := cell(r"\d+[.,]\d{3}")):
        mark = "," if "," in unclear[0] else "."
        raise ValueError(
            f"In {where}, {unclear[0]!r} could have decimals or thousands. Pass decimal={mark!r}, "
            f"or thousands={mark!r} with decimal={',.'.replace(mark, '')!r}."
        )
    return "."


def _mended(column: Series, cells: Series, where: str, options: dict[str, Value]) -> Series:
    """Undo what pandas loses when it guesses a type, and refuse numbers that it took for text."""
    kind, present = column.dtype.kind, column.notna()
    if kind in "iuf":
        digits = cells[present].str.strip()
        if digits.str.match(r"0\d+$").any():  # A code such as 007.
            return cells.where(present)
        huge = kind == "f" and (column.abs() >= LARGEST_EXACT_FLOAT).any()
        if huge and digits.str.fullmatch(r"[-+]?\d+").all():
            return digits.map(int).astype(object).reindex(column.index)
        return column
    if not (present.any() and isinstance(column[present].iloc[0], str)):
        return column
    _check_text(cells[present], where, options.get("decimal", "."))
    if not options.keys() & _MISSING_OPTIONS:
        column = cells.where(cells != "")  # "NA" and "None" are words here.
    return column.str.strip() if options.get("skipinitialspace") else column


def _check_text(cells: Series, where: str, decimal: str) -> None:
    if not cells.str.contains("[0-9]").any():  # Far quicker than the patterns below.
        return
    numeric = cells.str.fullmatch(_NUMBER.replace(r"\.", re.escape(decimal)))
    odd = cells[~numeric]
    if odd.empty:
        return
    found = f"Column {cells.name!r} of {where} has {odd.iloc[0]!r} in row {numeric.argmin() + 1}"
    keep = f"To read the column as text, pass converters={{{cells.name!r}: str}}."
    some_numbers = numeric.any() or any(map(_DECORATED_NUMBER.fullmatch, odd[:_SAMPLED_LINES]))
    if some_numbers and all(
        _DECORATED_NUMBER.fullmatch(cell) or _PLACEHOLDER.fullmatch(cell) for cell in odd
    ):
        raise ValueError(
            f"{found}, which is no plain number. Say how to read it with decimal=, thousands=, "
            f"na_values= or converters=, or leave out a row of totals with skipfooter=. {keep}"
        )
    if len(odd) < numeric.sum():
        message = f"{found}, so it is read as text although most of it is numbers."
        deprecations.warn(UserWarning, f"{message} {keep}")
