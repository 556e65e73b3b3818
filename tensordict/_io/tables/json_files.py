"""Tables as JSON: an array of records, a record on each line, or an object of columns."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensordict._convert import frames
from tensordict._convert.frames import Columns, DataFrame
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.types import Value
from tensordict._io.progress import progress_bar
from tensordict._io.tables import streams
from tensordict._io.tables.streams import File, Keywords
from tensordict._io.values import Json

_WRITTEN_AT_ONCE = 10_000


def read(file: File, lines: bool, options: Keywords) -> Columns:
    """Read an array of records, a record on each line, or an object of columns."""
    text, where = streams.read_utf8(file, options).decode(), streams.name_of(file)
    if options:
        exact = {"precise_float": True, "dtype": False}
        exact |= {"convert_dates": False} if frames.guesses_lossily() else {}
        frame = require("pandas", "tables").read_json(
            io.StringIO(text), lines=lines, **exact | options
        )
        return Columns(list(frame.items()), len(frame))
    if lines and text.lstrip().startswith("["):
        raise ValueError(f"{where} starts an array, not a record on each line. Pass lines=False.")
    if lines:
        numbered = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
        data = [_parse_json(line, where, before) for before, line in numbered if line.strip()]
    else:
        data = _parse_json(text, where, 0)
    columns = _json_columns(data, where)
    named = [(name, _json_column(values, name, where)) for name, values in columns.items()]
    return Columns(named, len(next(iter(columns.values()), ())))


def write(frame: DataFrame, file: File, lines: bool, progress: bool, options: Keywords) -> None:
    """Write records. pandas rounds to 15 digits, so it writes only when given options."""
    with (
        streams.replacing(file, in_place=options.get("mode", "w") != "w") as target,
        progress_bar(len(frame), progress, "rows") as advance,
    ):
        if options:
            frame.to_json(
                target, lines=lines, **{"orient": "records", "double_precision": 15, **options}
            )
            advance(len(frame))
            return
        with streams.opened(target, "w", compression=streams.compression_of(file)) as stream:
            stream.write("" if lines else "[")
            for number, records in enumerate(_records(frame)):
                stream.write(
                    "\n".join([*records, ""]) if lines else "," * bool(number) + ",".join(records)
                )
                advance(len(records))
            stream.write("" if lines else "]")


def _records(frame: DataFrame) -> Iterator[list[str]]:
    """The JSON of each row, some rows at a time."""
    encode = json.JSONEncoder(separators=(",", ":"), default=_json_value).encode
    template = (
        "{" + ",".join(encode(name).replace("%", "%%") + ":%s" for name in frame.columns) + "}"
    )
    arrays = [
        column.to_numpy(None if column.dtype.kind in "biuf" else object)
        for _, column in frame.items()
    ]
    missing = frame.isna().to_numpy()
    for start in range(0, len(frame), _WRITTEN_AT_ONCE):
        rows, columns = slice(start, start + _WRITTEN_AT_ONCE), []
        for position, array in enumerate(arrays):
            values = array[rows].tolist()
            for row in np.flatnonzero(missing[rows, position]).tolist():
                values[row] = None
            # No number holds a comma, so a column of them is encoded in one call.
            is_numeric = array.dtype.kind in "biuf"
            columns.append(encode(values)[1:-1].split(",") if is_numeric else map(encode, values))
        yield [template % row for row in zip(*columns, strict=True)] or ["{}"] * len(missing[rows])


def _parse_json(text: str, where: str, lines_before: int) -> Json:
    def unique(pairs: list[tuple[str, Value]]) -> dict[str, Value]:
        record = dict(pairs)
        if len(record) < len(pairs):
            name = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise ValueError(f"An object in {where} has the key {name!r} twice. Remove one.")
        return record

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError(f"{where} is nested too deeply to be a table.") from None
    except json.JSONDecodeError as error:
        hint = "JSON allows no comments, single quotes or trailing commas."
        if error.msg == "Extra data":
            hint = "For a record on each line, pass lines=True."
        raise ValueError(
            f"{where} is not valid JSON at line {lines_before + error.lineno}, column "
            f"{error.colno}, near {text[error.pos : error.pos + 20]!r}: {error.msg}. {hint}"
        ) from None


def _json_columns(data: Json, where: str) -> dict[str, list[Value]]:
    if isinstance(data, dict) and all(isinstance(column, dict) for column in data.values()):
        labels = dict.fromkeys(label for column in data.values() for label in column)
        return {name: [column.get(label) for label in labels] for name, column in data.items()}
    if isinstance(data, dict) and all(isinstance(column, list) for column in data.values()):
        lengths = {name: len(column) for name, column in data.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of {where} differ in length: {lengths}.")
        return data
    if not isinstance(data, list):
        raise ValueError(
            f"Expected an array of records in {where}, but found one {type(data).__name__}. Pass "
            "lines=True for a record on each line, or give json.load(...) to from_dict()."
        )
    for position, record in enumerate(data, 1):
        if not isinstance(record, dict):
            found = type(record).__name__
            raise ValueError(f"Record {position} of {where} is a {found}. Expected an object.")
    names = dict.fromkeys(name for record in data for name in record)
    return {name: [record.get(name) for record in data] for name in names}


def _json_column(values: list[Value], name: str, where: str) -> frames.FrameColumn:
    """Let pandas choose the type of numbers and booleans, unless it would round an integer."""
    kinds = set(map(type, values)) - {type(None)}
    if str in kinds and kinds & {int, float}:
        text = next(value for value in values if type(value) is str)
        deprecations.warn(
            UserWarning,
            f"Field {name!r} of {where} holds numbers, but {text!r} in record "
            f"{values.index(text) + 1}, so it does not become a tensor. A missing number is null.",
        )
    if not kinds <= {int, float, bool}:
        return values
    if values and None not in values and kinds in ({float}, {bool}):
        return np.array(values)
    huge = any(type(v) is int and abs(v) > frames.LARGEST_EXACT_FLOAT for v in values)
    if huge and (None in values or float in kinds):
        return values
    return (
        np.array(values)
        if kinds == {int} and not huge and None not in values
        else require("pandas", "tables").Series(values)
    )


def _json_value(value: Value) -> Json:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert or exclude {value!r}.")
