"""Telling numbers from text in the cells of a CSV file, and refusing what is in between."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tensordict._core import deprecations

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"}
    | {f"{sign}{word}" for sign in ("", "-") for word in ("nan", "NaN", "1.#IND", "1.#QNAN")}
)
"""What pandas takes for a missing value. In a column of text, only the empty cell is one."""

CACHED = 1 << 18
"""How many bytes are searched at a time, so that they stay in the processor's cache."""

_SAMPLED = 32
_LONGEST_NUMBER = 400  # It bounds the time that the patterns below can take.
_NUMBER = r"\s*+[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?\s*+"
_PLAIN_NUMBER = re.compile(_NUMBER.replace(r"\.", "[.,]"))
_UNIT = r"[\s$\u20ac\u00a3\u00a5%]*+"
_GROUPED = r"\d{1,3}(?:,\d\d)*([.,'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?"
_DECORATED_NUMBER = re.compile(
    rf"['(=\"]*+{_UNIT}[-+\u2212\u2013]?{_UNIT}(?:{_GROUPED}|(?:\d*+[.,])?\d++(?:[eE][-+]?\d+)?)"
    rf"{_UNIT}[-)\"]?"
)
TOTAL = re.compile(r"\s*+(?:(?:grand |sub)?totals?|sum):?\s*+", re.I)
_PLACEHOLDER = re.compile(
    rf"\s*+(?:[-\u2013\u2014?.#]*|#[A-Z/0]+[!?]?|n\.?/?a\.?)\s*+|{TOTAL.pattern}", re.I
)
_MAY_CONVERT = re.compile(r"[-+.,\deE\s]*+|\s*+(?:true|false|[-+]?(?:nan|inf|infinity))\s*+", re.I)
_WHOLE_PART = re.compile(rb"[-+]?(\d+)\Z")


def is_word(cell: str) -> bool:
    """Say whether a cell makes its column text, whatever the others hold."""
    return cell not in MISSING and not _MAY_CONVERT.fullmatch(cell)


def count_padded(data: bytes | memoryview, delimiter: str) -> int:
    """Count, at the speed of a search, the words that start as 007 does."""
    text, count = np.frombuffer(data, np.uint8), 0
    for start in range(0, len(text), CACHED):
        part = text[start : start + CACHED + 2]
        before = part[:-2]
        found = (before <= ord('"')) | (
            before == delimiter.encode()[-1]
        )  # A break, space or quote.
        found &= part[1:-1] == ord("0")
        found &= part[2:] - np.uint8(ord("0")) < 10
        count += int(np.count_nonzero(found))
    return count


def decimal_mark(data: bytes, delimiter: str, where: str) -> str:
    """Where a comma does not end a cell, it may be the decimal mark."""
    unclear = None
    for mark in ".,":
        for whole, fraction in _numbers_with(mark, data, delimiter):
            if len(fraction) != 3 or len(whole) > 3 or whole.startswith("0"):
                return mark
            unclear = unclear or (f"{whole}{mark}{fraction}", mark)
    if delimiter == ";" and unclear is not None:
        number, mark = unclear
        raise ValueError(
            f"In {where}, {number!r} could have decimals or thousands. Pass decimal={mark!r}, "
            f"or thousands={mark!r} with decimal={',.'.replace(mark, '')!r}."
        )
    return "."


def _numbers_with(mark: str, data: bytes, delimiter: str) -> Iterator[tuple[str, str]]:
    """What stands on each side of the mark, in the cells that are a number with one."""
    edges = f'{delimiter}\r\n" '
    # A pattern that starts with a plain character is searched for quickly.
    pattern = rf"\{mark}(?<=\d.)(\d++(?:[eE][-+]?\d++)?)(?![^{edges}])"
    for found in re.finditer(pattern.encode(), data) if mark.encode() in data else ():
        before = data[max(0, found.start() - 40) : found.start()]
        whole = _WHOLE_PART.search(before)
        if whole is not None and before[whole.start() - 1 : whole.start()] in edges.encode():
            yield whole[1].decode(), found[1].decode()


def _looks_numeric(cell: str) -> bool:
    patterns = _DECORATED_NUMBER, _PLACEHOLDER, _PLAIN_NUMBER
    return len(cell) <= _LONGEST_NUMBER and any(pattern.fullmatch(cell) for pattern in patterns)


def sampled(rows: int) -> list[int]:
    """Some rows from all over a table. Steps of the golden ratio meet no period of it."""
    if rows <= _SAMPLED:
        return list(range(rows))
    return [int(step * 0.6180339887 % 1 * rows) for step in range(_SAMPLED)]


def is_mostly_words(sample: Sequence[object]) -> bool:
    """Say whether so few of these cells resemble numbers that `check_text` would find nothing."""
    cells = [cell for cell in sample if isinstance(cell, str) and cell not in MISSING]
    return 4 * sum(not cell[0].isalpha() and _looks_numeric(cell) for cell in cells) < len(cells)


def check_text(name: object, values: list[str | None], where: str, decimal: str) -> None:
    """Refuse text that is numbers in another spelling, and warn of a column that nearly is."""
    number = re.compile(_NUMBER.replace(r"\.", re.escape(decimal)))
    cells = [cell for cell in values if cell is not None and cell not in MISSING]
    odd = [cell for cell in cells if not number.fullmatch(cell)]
    if not odd:
        return
    found = f"Column {name!r} of {where} has {odd[0]!r:.80} in row {values.index(odd[0]) + 1}"
    keep = f"To read the column as text, pass converters={{{name!r}: str}}."
    decorated = (
        len(c) <= _LONGEST_NUMBER and _DECORATED_NUMBER.fullmatch(c) for c in odd[:_SAMPLED]
    )
    if (len(odd) < len(cells) or any(decorated)) and all(map(_looks_numeric, odd)):
        raise ValueError(
            f"{found}, which is no plain number. Say how to read it with decimal=, thousands=, "
            f"na_values= or converters=, or leave out a row of totals with skipfooter=. {keep}"
        )
    if 2 * len(odd) < len(cells):
        message = f"{found}, so it is read as text although most of it is numbers."
        deprecations.warn(UserWarning, f"{message} {keep}")
