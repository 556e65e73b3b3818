"""Checking that the rows of a CSV file fit its header. What does not names its line and remedy."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensordict._core import deprecations
from tensordict._io.tables.csv_cells import CACHED
from tensordict._io.tables.streams import Keywords

_DELIMITERS = ",;\t|"
_SNIFFED = 10_000
_NUMBER = re.compile(r"[-+]?\d++(?:[.,]\d++)?(?:[eE][-+]?\d++)?")


def delimiter_of(head: str) -> str:
    """The delimiter of a file that starts with this text. It must occur in the first line."""
    text = head.lstrip("\r\n ")[:_SNIFFED]
    header = re.sub(r'"[^"]*+"', "", text).partition("\n")[0].partition("\r")[0]
    candidates = sorted(filter(header.count, _DELIMITERS), key=header.count, reverse=True) or [","]
    try:
        return (
            csv.Sniffer().sniff(text, "".join(candidates)).delimiter
            if candidates[1:]
            else candidates[0]
        )
    except csv.Error:  # The rows disagree. The check of rows will say where.
        return candidates[0]


def has_tidy_quotes(data: bytes, delimiter: str) -> bool:
    """Say, at the speed of a search, whether every quote opens a cell, ends one or is doubled."""
    if b'"' not in data:
        return True
    text, is_edge, seen = np.frombuffer(data, np.uint8), np.zeros(256, bool), 0
    is_edge[list(f'{delimiter}"\r\n'.encode())] = True
    for start in range(0, len(text), CACHED):
        quotes = np.flatnonzero(text[start : start + CACHED] == ord('"'))
        # Look before each quote that opens, and after each that closes. At either end of the
        # file, clipping gives the quote itself.
        quotes[seen % 2 :: 2] -= 2
        if not is_edge.take(text.take(quotes + (start + 1), mode="clip")).all():
            return False
        seen += len(quotes)
    return seen % 2 == 0


class Rows:
    """The lines of a file without its empty rows, checked against the header.

    Args:
        text: The file, or its start.
        where: What to call it.
        skipped: How many lines lie above `text`.
        delimiter: One character.
        is_whole: With False the last row may be cut short.

    Attributes:
        names: The header.
        sample: The first rows below it.
        gaps: The empty rows between others.
        options: What `pandas.read_csv` must be told about these lines.
        is_plain: Whether pandas would read them rightly as they were, and untold.
    """

    def __init__(self, text: str, where: str, skipped: int, delimiter: str, is_whole: bool) -> None:
        self.lines = io.StringIO(text, newline="").readlines()
        self.where, self.skipped, self.delimiter, self.is_whole = (
            where,
            skipped,
            delimiter,
            is_whole,
        )
        self.names: list[str] = []
        self.sample: list[list[str]] = []
        self.options: Keywords = {}
        self.gaps: list[int] = []
        self.is_plain, self.first = True, 0
        limit = csv.field_size_limit(2**31 - 1)
        try:
            self._check()
        finally:
            csv.field_size_limit(limit)

    def _check(self) -> None:
        rows = self._rows()
        first, header = next(rows, (0, []))
        if not header and self.is_whole:
            raise ValueError(f"{self.where} is empty. Expected a header line and rows.")
        self.first, self.names = first, [name.strip() for name in header] or [""]
        names = self.names
        width = max(at for at, name in enumerate(names) if name or not at) + 1
        start = min(at for at, name in enumerate(names) if name or at == width - 1)
        # pandas leaves the column of its index without a name.
        unnamed = [at for at in range(1, width) if not names[at] and at > start]
        for line, row in rows:
            too_long = len(row) > width and any(cell.strip() for cell in row[width:])
            if too_long or len(row) < width or (unnamed and any(row[at] for at in unnamed)):
                raise self._misfit(line, row)
            if row == header and width > 1:
                raise ValueError(f"{self._at(line)} repeats the header. Remove that line.")
            self.is_plain &= len(row) == width
            if len(self.sample) < 30:
                self.sample.append(row)
        mark = re.escape(self.delimiter)
        padded = (
            self.delimiter != " " and header and re.search(f"{mark} | {mark}", self.lines[first])
        )
        self.is_plain &= (
            bool(self.sample) and not (padded or unnamed or first) and width == len(names)
        )
        self.options = {
            "usecols": range(width),
            "index_col": False,
            "skipinitialspace": bool(padded),
        }

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with the place of its first line, and blank out the empty ones."""
        reader = csv.reader(self.lines, delimiter=self.delimiter, skipinitialspace=True)
        mark = re.escape(self.delimiter)
        cell = rf'(?: *+"(?:[^"]++|"")*+"(?:(?!{mark})[ \t])*+|(?! *")[^{mark}\r\n]*+)'
        well_quoted = re.compile(rf"{cell}(?:{mark}{cell})*+\s*")
        start, width, gap, filler = 0, 0, None, f"{self.delimiter} \t\r\n"
        for row in reader:
            line, end = self.lines[start], reader.line_num
            if end == len(self.lines) and not self.is_whole:
                return
            if line.strip(filler):
                if '"' in line and not well_quoted.fullmatch("".join(self.lines[start:end])):
                    raise self._stray_quote(start)
                self.gaps += [] if gap is None else [gap]
                yield start, row
                width, gap = width or len(row), None
            else:
                self.lines[start] = "\n"
                if width == 1 or self.delimiter in line:  # In one column, that is an empty cell.
                    self.is_plain, gap = False, start if width else None
            start = end

    def report(self) -> None:
        """Refuse a name that occurs twice. Warn of empty rows, and of a header like a row."""
        if self.gaps:
            deprecations.warn(
                UserWarning,
                f"{self._at(self.gaps[0])} has only empty cells and is left out, as is any other "
                "such line. To read them as missing values, pass skip_blank_lines=False.",
            )
        place, remedy = self._at(self.first), "If the file has no header, pass names=[...]."
        for name, count in Counter(self.names).items():
            if name and count > 1:
                raise ValueError(f"{place} names {count} columns {name!r}. {remedy}")
        numbers = [name for name in self.names if _NUMBER.fullmatch(name)]
        # A label and then years or steps in rising order is an ordinary header.
        is_series = 1 < len(numbers) < len(self.names) and all(map(str.isdecimal, numbers))
        if numbers and not (is_series and numbers == sorted(numbers, key=lambda n: (len(n), n))):
            message = f"{place} is read as the header but looks like data. {remedy}"
            deprecations.warn(UserWarning, f"{message} Otherwise pass header=0.")

    def _stray_quote(self, line: int) -> ValueError:
        return ValueError(
            f"{self._at(line)} has a cell that starts with a quote and does not end with one, so "
            "text or rows would be lost. If quotes are ordinary characters in this file, pass "
            "quoting=csv.QUOTE_NONE. Otherwise double each quote inside a quoted cell."
        )

    def _misfit(self, line: int, row: list[str]) -> ValueError:
        header = self.skipped + self.first + 1
        if len(row) < len(self.names):
            remedy = "Remove a footer with skipfooter=, or pass header=0 to pad short rows."
        else:
            remedy = (
                f"If line {header} is a title or a comment, pass skiprows= with the number of "
                "lines above the header. Otherwise name each column, and put quotes round cells "
                f"that hold {self.delimiter!r}."
            )
        return ValueError(
            f"{self._at(line)} has {len(row)} cell(s), but the header on line {header} names "
            f"{sum(map(bool, self.names))} column(s). {remedy}"
        )

    def _at(self, line: int) -> str:
        return f"Line {self.skipped + line + 1} of {self.where}"
