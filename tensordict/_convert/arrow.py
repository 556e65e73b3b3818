"""Arrow tables in both directions, without copying where the layouts agree."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensordict._convert import frames
from tensordict._core.entries import non_tensor
from tensordict._core.errors import show_key
from tensordict._core.extras import require
from tensordict._core.node import Entry, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath
from tensordict._tree.ingest import LayoutRequest

# pyarrow is optional and ships no annotations.
Table: TypeAlias = Any
Array: TypeAlias = Any
DataType: TypeAlias = Any
ArrowSchema: TypeAlias = Any

Nulls: TypeAlias = Literal["raise", "fill", "mask"]


def from_table(
    table: Table, copy: bool | None, nulls: Nulls, mask_key: KeyPath | None, wanted: LayoutRequest
) -> Node:
    """One entry for each column, and the masks if `nulls` asks for them."""
    if nulls not in ("raise", "fill", "mask"):
        raise ValueError(f"nulls must be 'raise', 'fill' or 'mask', but got {nulls!r}.")
    if mask_key is not None and nulls != "mask":
        raise ValueError(f"mask_key needs nulls='mask', but got nulls={nulls!r}.")
    reader, mask_key = ColumnReader(copy, nulls), mask_key or ("_mask",)
    if not isinstance(table, (reader.arrow.Table, reader.arrow.RecordBatch)):
        table = reader.arrow.table(table)
    columns: list[tuple[Hashable, Entry]] = [
        (name, reader.entry(column, (name,)))
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    if reader.masks and mask_key[0] in table.column_names:
        raise ValueError(f"A column is called {mask_key[0]!r}. Pass another mask_key.")
    columns += [((*mask_key, *path), mask) for path, mask in reader.masks.items()]
    return frames.from_columns(columns, table.num_rows, wanted, None)


def to_table(node: Node) -> Table:
    """One column for each entry of a container with one batch dimension."""
    if len(node._shape_) != 1:
        raise ValueError(
            f"A table needs one batch dimension, but the batch size is {list(node._shape_)}. Call "
            "reshape(-1) first."
        )
    entries = node._read_all_().items()
    columns = {key: array_of(entry, node._shape_[0], (key,)) for key, entry in entries}
    return require("pyarrow", "tables").table(columns)


class ColumnReader:
    """Turns Arrow columns into entries, and collects the masks of their null rows."""

    def __init__(self, copy: bool | None, nulls: Nulls) -> None:
        self.arrow = require("pyarrow", "tables")
        self.types = self.arrow.types
        self.copy = copy
        self.nulls = nulls
        self.masks: dict[KeyPath, Tensor] = {}
        self.offsets: list[Tensor] = []

    def entry(self, array: Array, path: KeyPath) -> Entry:
        """Convert a column, or a field of a struct column."""
        kind, types = array.type, self.types
        if types.is_struct(kind):
            fields = zip(kind, array.flatten(), strict=True)
            columns = [(field.name, self.entry(a, (*path, field.name))) for field, a in fields]
            return frames.from_columns(columns, len(array), LayoutRequest(), None)
        if self.nulls == "raise" and self.has_nulls(array):
            raise ValueError(
                f"Column {show_key(path)} holds null values. Pass nulls='fill' to fill them in, or "
                "nulls='mask' to also record the null rows."
            )
        if array.null_count and self.nulls == "mask":
            self.masks[path] = self._numbers(self._joined(array.is_valid()))
        if self._is_dense(kind):
            return self._dense(self._joined(array))
        if (types.is_list(kind) or types.is_large_list(kind)) and self._is_dense(kind.value_type):
            return self._jagged(self._joined(array))
        return self.objects(array, path)

    def _joined(self, array: Array) -> Array:
        """A column of numbers in one piece. Text is never joined, as it would overflow at 2 GiB."""
        if not isinstance(array, self.arrow.ChunkedArray):
            return array
        if array.num_chunks == 1:
            return array.chunk(0)
        return (
            array.cast(_wide(array.type)) if self.types.is_list(array.type) else array
        ).combine_chunks()

    def objects(self, array: Array, path: KeyPath) -> Entry:
        """One Python value for each row."""
        try:
            is_text = self.types.is_string(array.type) or self.types.is_large_string(array.type)
            # By way of NumPy, strings are made several times faster.
            values = array.to_numpy(zero_copy_only=False).tolist() if is_text else array.to_pylist()
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"Column {show_key(path)} has a value that Python cannot hold: {error}"
            ) from error
        return non_tensor.per_row(values, (len(array),))

    def has_nulls(self, array: Array) -> bool:
        """Say whether there is a null at any depth."""
        if isinstance(array, self.arrow.ChunkedArray):
            return any(map(self.has_nulls, array.chunks))
        kind = array.type
        if isinstance(array, self.arrow.ExtensionArray):
            return self.has_nulls(array.storage)
        if self.types.is_dictionary(kind):
            return self.has_nulls(array.dictionary_decode())
        return array.null_count > 0 or any(map(self.has_nulls, self._inside(array)))

    def _inside(self, array: Array) -> Iterator[Array]:
        kind = array.type
        if self.types.is_map(kind):
            start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
            yield array.items[start:stop]
        elif self.types.is_struct(kind):
            yield from array.flatten()
        elif hasattr(array, "flatten"):  # Any kind of list.
            yield array.flatten()

    def _is_dense(self, kind: DataType) -> bool:
        types = self.types
        if isinstance(kind, self.arrow.FixedShapeTensorType) or types.is_fixed_size_list(kind):
            return self._is_dense(kind.value_type)
        return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))

    def _dense(self, array: Array) -> Tensor:
        kind = array.type
        if isinstance(kind, self.arrow.FixedShapeTensorType):
            # `shape` is the order in memory, and `permutation` leads from there to the real one.
            tensor = self._dense(array.storage).view(len(array), *kind.shape)
            return tensor.permute(
                0, *[dim + 1 for dim in kind.permutation or range(len(kind.shape))]
            )
        if not self.types.is_fixed_size_list(kind):
            return self._numbers(array)
        size = kind.list_size
        items = self._dense(array.values.slice(array.offset * size, len(array) * size))
        tensor = items.view(len(array), size, *items.shape[1:])
        if array.null_count:  # What lies under a null row is arbitrary.
            filled = np.array(tensor.numpy())
            filled[array.is_null().to_numpy(False)] = np.nan if tensor.is_floating_point() else 0
            tensor = torch.from_numpy(filled)
        return tensor

    def _jagged(self, array: Array) -> Tensor:
        lengths = torch.tensor(array.value_lengths().fill_null(0).to_numpy(), dtype=torch.int64)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        # Jagged tensors line up only if they share the tensor of their offsets.
        offsets = next(filter(offsets.equal, self.offsets), offsets)
        self.offsets.append(offsets)
        return torch.nested.nested_tensor_from_jagged(
            self._dense(array.flatten()),
            offsets,
            min_seqlen=int(lengths.min()) if len(array) else 0,
            max_seqlen=int(lengths.max()) if len(array) else 0,
        )

    def _numbers(self, array: Array) -> Tensor:
        if array.null_count and not self.types.is_floating(array.type):
            array = array.fill_null(False if self.types.is_boolean(array.type) else 0)
        numbers = array.to_numpy(zero_copy_only=False)  # A null float comes as NaN.
        if numbers.flags.writeable:
            return torch.from_numpy(numbers)
        if self.copy or not len(array) or (self.copy is None and not array.buffers()[1].is_mutable):
            return torch.from_numpy(numbers.copy())
        with warnings.catch_warnings():  # pyarrow marks every view read-only.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(numbers)


def array_of(entry: Entry, rows: int, path: KeyPath) -> Array:
    """The column that holds any entry."""
    arrow = require("pyarrow", "tables")
    if isinstance(entry, Node) and entry._is_leaf_:
        try:
            array = arrow.array(frames.values_by_row(entry, rows))
            # Text past 2 GiB comes in chunks, which a field of a struct cannot be.
            is_chunked = isinstance(array, arrow.ChunkedArray)
            return array.cast(_wide(array.type)).combine_chunks() if is_chunked else array
        except (arrow.ArrowException, OverflowError) as error:
            raise TypeError(f"Key {show_key(path)} has no Arrow type: {error}") from error
    if isinstance(entry, Node):
        fields = {key: array_of(e, rows, (*path, key)) for key, e in entry._read_all_().items()}
        if not fields:
            return arrow.array([{}] * rows, arrow.struct([]))
        return arrow.StructArray.from_arrays(list(fields.values()), list(fields))
    if not kind_of(entry).has_rows or entry.is_complex():
        what = "is complex" if entry.is_complex() else "belongs to the whole batch"
        raise TypeError(f"Key {show_key(path)} {what}, which no Arrow column can say. Exclude it.")
    if kind_of(entry).is_regular:
        return _dense_array(entry)
    if entry.layout is not torch.jagged or entry_shape(entry)[1] != -1:
        raise ValueError(
            f"Key {show_key(path)} must be a jagged tensor that is ragged in dimension 1, but its "
            f"layout is {entry.layout} and its shape {list(entry_shape(entry))}."
        )
    jagged: Any = entry.contiguous()  # Any: Tensor does not declare offsets().
    offsets = jagged.offsets().long().numpy(force=True)
    return arrow.LargeListArray.from_arrays(offsets, _dense_array(jagged.values()))


def _wide(kind: DataType) -> DataType:
    """The type with 64-bit offsets, in which the chunks of a column of any size can be joined."""
    arrow = require("pyarrow", "tables")
    if arrow.types.is_list(kind):
        return arrow.large_list(_wide(kind.value_type))
    return (
        {arrow.string(): arrow.large_string(), arrow.binary(): arrow.large_binary()}.get(kind, kind)
        if not kind.num_fields and not isinstance(kind, arrow.BaseExtensionType)
        else kind
    )


def _dense_array(tensor: Tensor) -> Array:
    arrow = require("pyarrow", "tables")
    flat = arrow.array(frames.host_array(tensor).reshape(-1))
    if tensor.ndim == 1:
        return flat
    kind = arrow.fixed_shape_tensor(flat.type, tensor.shape[1:])
    storage = arrow.Array.from_buffers(kind.storage_type, len(tensor), [None], children=[flat])
    return arrow.ExtensionArray.from_storage(kind, storage)
