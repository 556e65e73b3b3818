"""CSV, JSON and Parquet files."""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict._convert import arrow, frames
from tensordict._convert.frames import DataFrame
from tensordict._core import deprecations
from tensordict._core.extras import require
from tensordict._core.node import Entry, Node
from tensordict._core.types import PathLike, Value
from tensordict._io import atomic
from tensordict._io.tables import delimited
from tensordict._tree.ingest import Wanted

File: TypeAlias = PathLike | IO[str] | IO[bytes]
Options: TypeAlias = dict[str, Value]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts like that of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_csv(file: File, options: Options) -> DataFrame:
    """Read a CSV file."""
    return delimited.parse(_read_text(file, options), _name(file), options)


def write_csv(frame: DataFrame, file: File, escape_formulas: bool, options: Options) -> None:
    """Write a CSV file."""
    if escape_formulas:
        for name in frame.columns:
            if frame[name].dtype.kind == "O":
                frame[name] = frame[name].astype(object).map(_defused, na_action="ignore")
        frame = frame.rename(columns=_defused)
    if (frame.isna() | (frame == "")).all(axis=1).any():
        # Without quotes, a row of missing values looks like an empty row of a spreadsheet.
        options.setdefault("quoting", csv.QUOTE_NONNUMERIC)
    with _writing(file, options) as target:
        frame.to_csv(target, **{"index": False, **options})


def read_json(file: File, lines: bool, options: Options) -> DataFrame:
    """Read an array of records, a record on each line, or an object of columns."""
    pandas = require("pandas", "tables")
    text, where = _read_text(file, options), _name(file)
    if options:
        exact = {"precise_float": True, "dtype": False}
        exact |= {"convert_dates": False} if frames.guesses_lossily() else {}
        return pandas.read_json(io.StringIO(text), lines=lines, **{**exact, **options})
    if lines and text.lstrip().startswith("["):
        raise ValueError(f"{where} starts an array, not a record on each line. Pass lines=False.")
    if lines:
        numbered = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
        data = [_parse_json(line, where, before) for before, line in numbered if line.strip()]
    else:
        data = _parse_json(text, where, 0)
    columns = _json_columns(data, where)
    return pandas.DataFrame({name: _json_series(v, name, where) for name, v in columns.items()})


def write_json(frame: DataFrame, file: File, lines: bool, options: Options) -> None:
    """Write records. pandas rounds to 15 digits, so it writes only when given options."""
    if options:
        options = {"orient": "records", "double_precision": 15, **options}
        with _writing(file, options) as target:
            frame.to_json(target, lines=lines, **options)
        return
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    records = [json.dumps(row, separators=(",", ":"), default=_json_value) for row in rows]
    text = "".join(f"{record}\n" for record in records) if lines else f"[{','.join(records)}]"
    with _writing(file, options) as target, _opened(target, "w", **options) as stream:
        stream.write(text)


def read_parquet(
    file: File, wanted: Wanted, separator: str | None, dtype: torch.dtype | None, options: Options
) -> Node:
    """Read flat columns as `from_frame` does, and nested ones as `from_table` does."""
    table = require("pyarrow.parquet", "tables").read_table(file, **options)
    columns = [
        (name, _parquet_entry(name, column, dtype))
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    return frames.from_columns(columns, table.num_rows, wanted, separator)


def write_parquet(frame: DataFrame, file: File, options: Options) -> None:
    """Write a Parquet file."""
    table = require("pyarrow", "tables").Table.from_pandas(frame, preserve_index=False)
    with _writing(file, {"mode": "x" if "filesystem" in options else "w"}) as target:
        require("pyarrow.parquet", "tables").write_table(table, target, **options)


def _parquet_entry(name: str, column: arrow.Array, dtype: torch.dtype | None) -> Entry:
    reader = arrow.ColumnReader(copy=True, nulls="fill")
    kind, types = column.type, reader.types
    if types.is_timestamp(kind) or types.is_duration(kind):
        return frames.from_series(column.to_pandas(), dtype)
    if types.is_integer(kind) or types.is_boolean(kind):
        nullable = require("pandas", "tables").ArrowDtype
        return frames.from_series(column.to_pandas(types_mapper=nullable).rename(name), dtype)
    if not types.is_floating(kind) and reader.has_nulls(column.combine_chunks()):
        return reader.objects(column)  # A tensor would hide which values are missing.
    entry = reader.entry(column, (name,))
    if isinstance(entry, Tensor):
        return frames.cast_column(name, entry, dtype)
    return entry if dtype is None else entry._map_(lambda t: frames.cast_column(name, t, dtype))


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, (str, os.PathLike)) else "the stream"


@contextlib.contextmanager
def _opened(file: File, mode: str, **options: Value) -> Iterator[IO[Any]]:
    """Open a file as pandas does, so that compression and streams work alike everywhere."""
    common = require("pandas.io.common", "tables")
    with common.get_handle(file, mode, is_text="b" not in mode, **options) as handles:
        yield handles.handle


def _read_text(file: File, options: Options) -> str:
    """Read and decode a file, and take the options that this uses out of `options`."""
    encoding, errors = options.pop("encoding", None), options.pop("encoding_errors", "strict")
    access = {
        name: options.pop(name) for name in ("compression", "storage_options") if name in options
    }
    with _opened(file, "rb", **{"compression": "infer", **access}) as stream:
        data = stream.read()
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = encoding or next(marked, "utf-8")
    try:
        text: str = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        error.reason = (
            f"line {line} of {_name(file)} is not {encoding} text. Pass the file's encoding, such "
            "as encoding='cp1252' for what Excel saves in Western Europe and America"
        )
        raise
    if "\0" in text:
        raise ValueError(
            f"{_name(file)} holds NUL bytes, so it is not {encoding} text. If it is UTF-16, pass "
            "encoding='utf-16-le'."
        )
    return text.removeprefix("\ufeff")


@contextlib.contextmanager
def _writing(file: File, options: Options) -> Iterator[File]:
    """Where to write, so that a local file is replaced whole or not at all."""
    if not isinstance(file, (str, os.PathLike)):
        yield file
        return
    path = os.path.expanduser(file)
    special = "://" in path or (os.path.exists(path) and not os.path.isfile(path))
    if special or options.get("mode", "w") != "w":
        yield file
        return
    # The temporary name does not have the suffix that pandas would go by.
    infer = require("pandas.io.common", "tables").infer_compression
    if options.get("compression", "infer") == "infer":
        options["compression"] = infer(path, "infer")
    with atomic.replacing_file(path) as temporary:
        yield temporary


def _defused(value: Value) -> Value:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, (int, float, np.number)):
        return value
    text = str(value)
    risky = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else value


def _parse_json(text: str, where: str, lines_before: int) -> Value:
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


def _json_columns(data: Value, where: str) -> dict[str, list[Value]]:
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


def _json_series(values: list[Value], name: str, where: str) -> frames.Series:
    """Let pandas choose the type of numbers and booleans, unless it would round an integer."""
    kinds = set(map(type, values)) - {type(None)}
    if str in kinds and kinds & {int, float}:
        text = next(value for value in values if type(value) is str)
        deprecations.warn(
            UserWarning,
            f"Field {name!r} of {where} holds numbers, but {text!r} in record "
            f"{values.index(text) + 1}, so it does not become a tensor. A missing number is null.",
        )
    huge = any(type(v) is int and abs(v) > frames.LARGEST_EXACT_FLOAT for v in values)
    inferred = kinds <= {int, float, bool} and not (huge and (None in values or float in kinds))
    return require("pandas", "tables").Series(values, dtype=None if inferred else object)


def _json_value(value: Value) -> Value:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert or exclude {value!r}.")
