"""The conversions as functions that return a `TensorDict`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast, overload

import torch
from numpy.typing import NDArray

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._convert import arrow
from tensordict._convert.frames import DataFrame
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._io.tables.streams import File
from tensordict._tree.ingest import LayoutRequest

# The keys of a dict are Any because `Mapping` is invariant in them.


def make_tensordict(
    input_dict: Mapping[Any, Value] | TensorCollection | None = None,
    batch_size: ShapeLike | None = None,
    device: DeviceLike | None = None,
    auto_batch_size: bool | None = None,
    **kwargs: Value,
) -> TensorDict:
    """As `from_dict`, with further entries as keywords. The dict wins where both have a key."""
    given = input_dict._read_all_() if isinstance(input_dict, Node) else input_dict or {}
    return TensorDict.from_dict(
        {**kwargs, **given}, batch_size=batch_size, device=device, auto_batch_size=auto_batch_size
    )


def fromkeys(keys: Iterable[NestedKey], value: Value = 0) -> TensorDict:
    """Give each key the same value. See `TensorDict.fromkeys`."""
    return TensorDict.fromkeys(keys, value)


def from_dict(
    d: Mapping[Any, Value] | TensorCollection,
    *,
    auto_batch_size: bool | None = None,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
    names: NamesLike = None,
) -> TensorDict:
    """Convert a dict. See `TensorDict.from_dict`."""
    return TensorDict.from_dict(
        d,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        names=names,
    )


@overload
def from_any(
    obj: Mapping[Any, Value] | tuple[Value, ...],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> TensorDict: ...
@overload
def from_any(
    obj: object,
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> Value: ...
def from_any(
    obj: object,
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> Value:
    """Convert an object by its type. See `TensorDict.from_any`."""
    return TensorDict.from_any(
        obj,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
    )


def from_tuple(
    obj: Sequence[Value],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> TensorDict:
    """Convert a tuple. See `TensorDict.from_tuple`."""
    return TensorDict.from_tuple(
        obj,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
    )


def from_namedtuple(
    named_tuple: tuple[Value, ...],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> TensorDict:
    """Convert a named tuple. See `TensorDict.from_namedtuple`."""
    return TensorDict.from_namedtuple(
        named_tuple,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
    )


def from_struct_array(
    struct_array: NDArray[Any],
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
) -> TensorDict:
    """Convert a NumPy structured array. See `TensorDict.from_struct_array`."""
    return TensorDict.from_struct_array(
        struct_array,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
    )


@overload
def from_pytree(
    pytree: Mapping[Any, Value] | list[Value] | tuple[Value, ...],
    *,
    batch_size: ShapeLike | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
) -> TensorDict: ...
@overload
def from_pytree(
    pytree: object,
    *,
    batch_size: ShapeLike | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
) -> Value: ...
def from_pytree(
    pytree: object,
    *,
    batch_size: ShapeLike | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
) -> Value:
    """Convert nested lists, tuples and dicts reversibly. See `TensorDict.from_pytree`."""
    return TensorDict.from_pytree(
        pytree, auto_batch_size=auto_batch_size, batch_dims=batch_dims, batch_size=batch_size
    )


def from_pandas(
    dataframe: DataFrame,
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
) -> TensorDict:
    """Convert a DataFrame. See `TensorDict.from_pandas`."""
    return TensorDict.from_pandas(
        dataframe,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
    )


def from_csv(
    path: File,
    *,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    device: DeviceLike | None = None,
    batch_size: ShapeLike | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
    **kwargs: Value,
) -> TensorDict:
    """Read a CSV file. See `TensorDict.from_csv`."""
    return TensorDict.from_csv(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        **kwargs,
    )


def from_json(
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
) -> TensorDict:
    """Read JSON records. See `TensorDict.from_json`."""
    return TensorDict.from_json(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        lines=lines,
        **kwargs,
    )


def from_parquet(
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
) -> TensorDict:
    """Read a Parquet file. See `TensorDict.from_parquet`."""
    return TensorDict.from_parquet(
        path,
        auto_batch_size=auto_batch_size,
        batch_dims=batch_dims,
        device=device,
        batch_size=batch_size,
        separator=separator,
        dtype=dtype,
        columns=columns,
        **kwargs,
    )


def from_arrow(
    table: arrow.Table,
    *,
    copy: bool | None = None,
    nulls: arrow.Nulls = "raise",
    mask_key: NestedKey | None = None,
    device: DeviceLike | None = None,
) -> TensorDict:
    """Convert an Arrow table, viewing its numbers where that is safe.

    Structs become nested containers, lists of numbers jagged tensors, and lists of a fixed size
    further dimensions. Any other column gives each row its own Python value.

    Args:
        table: A table, a record batch, or anything else that `pyarrow.table` takes.
        copy: True always copies. None copies read-only buffers, such as those of a mapped file.
            False views them too, and writing into such a view crashes the process.
        nulls: `"raise"` refuses nulls. `"fill"` puts NaN, 0, an empty list or None in their place.
            `"mask"` also adds, for each column with null rows, a mask that is true on the others.
        mask_key: Where the masks go. The default is `"_mask"`.
        device: Where to put the tensors.
    """
    path = None if mask_key is None else as_path(mask_key)
    return cast(
        TensorDict, arrow.from_table(table, copy, nulls, path, LayoutRequest(device=device))
    )


def to_arrow(td: TensorCollection) -> arrow.Table:
    """Undo `from_arrow`, for a container with one batch dimension.

    The columns view the contiguous numeric tensors that are on the CPU.
    """
    return arrow.to_table(td)
