"""pandas DataFrames, in both directions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import Pool
from tensordict._core.errors import show_key
from tensordict._core.extras import require
from tensordict._core.node import Entry, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath, Value
from tensordict._tree import walk
from tensordict._tree.ingest import LayoutRequest

# pandas is optional and ships no annotations.
DataFrame: TypeAlias = Any
Series: TypeAlias = Any

LARGEST_EXACT_FLOAT = 2**53
"""A float64 holds every integer up to this one."""

_MANY_ROWS = 10_000

FrameColumn: TypeAlias = "Series | NDArray[Any] | list[Value]"
"""A Series, an array of numbers, or one value for each row."""


class Columns(NamedTuple):
    """What a reader found, without the cost of a DataFrame."""

    named: Sequence[tuple[Hashable, FrameColumn]]
    rows: int


def guesses_lossily() -> bool:
    """Whether this is a pandas before 3.1, whose readers are exact only if they are told to be."""
    major, minor = require("pandas", "tables").__version__.split(".")[:2]
    return (int(major), int(minor)) < (3, 1)


def from_frame(
    frame: DataFrame | Columns,
    wanted: LayoutRequest,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
) -> Node:
    """One entry for each column, in a copy. The index is left out."""
    if not isinstance(frame, Columns):
        if not isinstance(frame, require("pandas", "tables").DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, but got a {type(frame).__name__}.")
        frame = Columns(list(frame.items()), len(frame))
    columns = [(name, _from_column(name, column, dtype)) for name, column in frame.named]
    return from_columns(columns, frame.rows, wanted, separator)


def _from_column(name: Hashable, column: FrameColumn, dtype: torch.dtype | None) -> Entry:
    if isinstance(column, list):
        return non_tensor.per_row(column, (len(column),))
    if not isinstance(column.dtype, np.dtype) or column.dtype.kind not in "biufc":
        return from_series(column, dtype)
    array = column if isinstance(column, np.ndarray) else column.to_numpy()
    return cast_column(name, torch.from_numpy(array.astype(array.dtype.newbyteorder("="))), dtype)


def from_columns(
    columns: Iterable[tuple[Hashable, Entry]],
    rows: int,
    wanted: LayoutRequest,
    separator: str | None,
) -> Node:
    """A container of named columns, nested where a name holds the separator."""
    entries: dict[KeyPath, Entry] = {}
    for name, entry in columns:
        path = _path_of(name, separator)
        if path in entries:
            raise ValueError(f"Two columns are called {show_key(path)}. Rename one of them.")
        entries[path] = entry
    return wanted.build(entries, (rows,))


def is_arrow_text(series: Series) -> bool:
    """Say whether pandas keeps a column as Arrow strings."""
    dtype = series.dtype
    return getattr(dtype, "storage", None) == "pyarrow" and dtype.type is str


def from_arrow_text(array: Any) -> Entry:  # Any: an Arrow array, whole or in chunks.
    """One string for each row. For a long column, they are made when the first is needed."""
    strings, shape = _Strings(array), (len(array),)
    if len(array) < _MANY_ROWS:
        return non_tensor.per_row(list(strings), shape)
    entry = non_tensor.per_row([], shape)
    entry._cells_.pool = Pool([], len(array), [Pool(strings, len(array))])  # type: ignore[arg-type]  # A part is only iterated.
    return entry


class _Strings:
    def __init__(self, array: Any) -> None:  # Any: as above.
        self.array = array

    def __iter__(self) -> Iterator[str | None]:
        # By way of NumPy, strings are made several times faster.
        strings: list[str | None] = self.array.to_numpy(zero_copy_only=False).tolist()
        return iter(strings)


def from_series(series: Series, dtype: torch.dtype | None) -> Entry:
    """A tensor for numbers, booleans, categories and times, and else one value for each row."""
    if is_arrow_text(series):
        return from_arrow_text(series.array.__arrow_array__())
    if series.dtype.name == "category":
        series = series.cat.codes
    kind, missing = series.dtype.kind, series.isna()
    if kind in "mM" and "date32" not in series.dtype.name and "date64" not in series.dtype.name:
        return _nanoseconds(series)
    exact = getattr(series.dtype, "numpy_dtype", series.dtype)
    if kind in "biu" and not missing.any():
        array = series.to_numpy(exact, copy=True)
    elif kind in "fc":
        array = series.to_numpy(exact, copy=True, na_value=np.nan)
    elif kind in "iu" and (series.dropna().abs() <= LARGEST_EXACT_FLOAT).all():
        array = series.to_numpy("float64", copy=True, na_value=np.nan)
    else:
        values = series.to_numpy(object, copy=True)
        values[missing.to_numpy()] = None
        return non_tensor.per_row(values.tolist(), (len(series),))
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return cast_column(series.name, torch.from_numpy(native), dtype)


def _nanoseconds(series: Series) -> Tensor:
    """Dates or durations, in any unit and of either library."""
    if not hasattr(series.array, "asi8"):  # Arrow holds it.
        series = require("pyarrow", "tables").array(series).to_pandas().rename(series.name)
    try:
        return torch.from_numpy(series.dt.as_unit("ns").array.asi8.copy())
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"Column {series.name!r} has a time that int64 nanoseconds cannot hold: they reach "
            f"from the year 1677 to 2262 ({error}). Leave the column out, or read the table with "
            "from_arrow(), which keeps times as Python values."
        ) from None


def cast_column(name: Hashable, column: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast a column, unless that would turn its missing values into arbitrary integers."""
    if dtype is None:
        return column
    if not (dtype.is_floating_point or dtype.is_complex) and column.isnan().any():
        raise ValueError(f"Column {name!r} has missing values, which {dtype} cannot hold.")
    return column.to(dtype)


def to_frame(node: Node, separator: str | None) -> DataFrame:
    """One column for each leaf, in a copy."""
    pandas = require("pandas", "tables")
    leaves, rows = named_leaves(node, separator)
    columns = {name: _column_of(path, entry, rows) for name, (path, entry) in leaves.items()}
    return pandas.DataFrame(columns, index=pandas.RangeIndex(rows))


def named_leaves(node: Node, separator: str | None) -> tuple[dict[str, tuple[KeyPath, Entry]], int]:
    """Each leaf and its key, by the name of its column, and the number of rows."""
    leaves = walk.leaves(node)
    shapes = [node._shape_] if node._shape_ else map(entry_shape, leaves.values())
    rows = next((shape[0] for shape in shapes if shape), None)
    if rows is None or len(node._shape_) > 1:
        raise ValueError(
            f"A table needs one batch dimension, but the batch size is {list(node._shape_)}. Call "
            "reshape(-1) first."
        )
    named: dict[str, tuple[KeyPath, Entry]] = {}
    for path, entry in leaves.items():
        if len(path) > 1 and separator is None:
            raise ValueError(f"Key {show_key(path)} is nested. Pass separator='.' to name it.")
        name = (separator or "").join(path)
        if name in named:
            raise ValueError(f"Two columns would be called {name!r}. Use another separator.")
        named[name] = path, entry
    return named, rows


def values_by_row(entry: Entry, rows: int) -> list[Value]:
    """One value of a non-tensor entry for each position along the first dimension."""
    kind = kind_of(entry)
    values = kind.plain(entry)
    return [values] * rows if kind.is_constant(entry) else values


def host_array(tensor: Tensor) -> Value:
    """A NumPy array. The floating types that NumPy lacks widen, exactly, to float32."""
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _column_of(path: KeyPath, entry: Entry, rows: int) -> Value:
    if not isinstance(entry, Tensor):
        values = values_by_row(entry, rows)
        if len(values) == rows:
            # Left to infer a dtype, pandas would turn integers beside None into floats.
            kinds = set(map(type, values))
            holes = type(None) in kinds and not any(issubclass(kind, str) for kind in kinds)
            return require("pandas", "tables").Series(values, dtype=object if holes else None)
    fits = entry_shape(entry) == (rows,) and kind_of(entry).has_rows
    if fits and isinstance(entry, Tensor):
        return host_array(entry)
    raise misfit(path, entry, rows)


def misfit(path: KeyPath, entry: Entry, rows: int) -> ValueError:
    """The error for a leaf that cannot be a column."""
    return ValueError(
        f"A column needs one value for each of the {rows} rows, but key {show_key(path)} is a "
        f"{type(entry).__name__} of shape {list(entry_shape(entry))}. Reshape or exclude it, "
        "or use to_arrow() or to_parquet(), which keep further dimensions."
    )


def _path_of(name: Hashable, separator: str | None) -> KeyPath:
    if isinstance(name, tuple):  # A MultiIndex pads its shorter names with "".
        parts = [part for level in name if level != "" for part in _path_of(level, separator)]
        return tuple(parts) or ("",)
    return (str(name),) if separator is None else tuple(str(name).split(separator))
