"""Conversions: to plain Python objects, from them, and to and from tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, overload

import torch
from numpy.typing import NDArray

from tensordict._api.backends import OpenOptions
from tensordict._convert import frames, objects, plain, pytrees, records
from tensordict._convert.frames import DataFrame
from tensordict._convert.plain import Style, TensorForm
from tensordict._core.keys import NestedKey
from tensordict._core.node import Node, unwrapped
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._io.tables import csv_files, json_files, parquet
from tensordict._io.tables.streams import File
from tensordict._tree import walk
from tensordict._tree.ingest import LayoutRequest, as_class
from tensordict._tree.write import coerce

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection
    from tensordict._containers.dense import TensorDict

T = TypeVar("T")


class ConvertOps(Node):
    """Conversions to and from Python objects, arrays and tables.

    The constructors take their layout options as `from_dict` does, and return the class on which
    they are called. The keys of their dicts are Any because `Mapping` is invariant in them.
    """

    @classmethod
    def _from_items_(cls, items: Mapping[Any, Value], wanted: LayoutRequest) -> Node:
        """The entries for an instance. A typed class converts the values as its fields ask."""
        return objects.from_items(items, wanted)

    # To Python objects.

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: TensorForm = False,
        tolist_first: bool = False,
    ) -> dict[str, Value]:
        """Return nested dicts around the same tensors, with non-tensor entries as plain values.

        Args:
            retain_none: Keep None values, and list the unset fields of a tensorclass as None.
            convert_tensors: True turns tensors into lists, and `"numpy"` into arrays.
            tolist_first: Give nested containers and non-tensor entries as `tolist` does.
        """
        return plain.to_dict(self, Style(retain_none, _checked(convert_tensors), tolist_first))

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: TensorForm = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Value:
        """Return a dict for each element, in lists nested once for each batch dimension.

        Args:
            convert_nodes: False leaves the elements as containers.
            convert_tensors: As in `to_dict`.
            tolist_first: As in `to_dict`.
            as_linked_list: Return a list that writes assigned items back to this container.
        """
        if convert_tensors and not convert_nodes:
            raise TypeError(
                "A container holds tensors, so convert_tensors needs convert_nodes=True."
            )
        style = Style(True, _checked(convert_tensors), tolist_first) if convert_nodes else None
        rows = plain.to_list(self, style)
        return plain.LinkedRows(rows, td=self) if as_linked_list and self._shape_ else rows

    def to_tensordict(self, *, retain_none: bool | None = None) -> TensorDict:
        """Return a copy made of plain, dense containers.

        Args:
            retain_none: Store the unset fields of a tensorclass as None entries.
        """
        return cast("TensorDict", plain.to_tensordict(self, bool(retain_none)))

    def numpy(self) -> dict[str, Value]:
        """Return nested dicts of arrays that share memory with the tensors. None is left out."""
        return plain.to_dict(self, Style(False, "numpy"))

    def to_struct_array(self) -> NDArray[Any]:
        """Copy into a NumPy structured array whose shape is the batch size."""
        return records.to_struct_array(self)

    @overload
    def to_namedtuple(self, dest_cls: None = None) -> Value: ...
    @overload
    def to_namedtuple(self, dest_cls: Callable[..., T]) -> T: ...
    def to_namedtuple(self, dest_cls: Callable[..., Value] | None = None) -> Value:
        """Return nested named tuples around the same tensors.

        Args:
            dest_cls: The class of the result, and of each nested tuple whose keys it takes.
        """
        return plain.to_namedtuple(self, dest_cls)

    def to_pytree(self) -> Value:
        """Undo `from_pytree`. Any other container is returned as it is."""
        return pytrees.to_pytree(self)

    # From Python objects.

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Value] | TensorCollection,
        *,
        auto_batch_size: bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: NamesLike = None,
    ) -> Self:
        """Build a container from a dict, converting each value as `from_any` does.

        Args:
            input_dict: The entries. With batch dimensions, a bare number is a non-tensor value.
            auto_batch_size: Give each container the leading dimensions that its entries share.
            batch_size: The batch size, which is otherwise empty or computed.
            device: Where to move the tensors.
            batch_dims: Compute the batch size, with at most this many dimensions.
            names: A name, or None, for each batch dimension.
        """
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, names, size_wins=True
        )
        return as_class(cls, objects.from_items(input_dict, wanted))

    def from_dict_instance(
        self,
        input_dict: Mapping[Any, Value] | TensorCollection,
        *,
        auto_batch_size: bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: NamesLike = None,
    ) -> Self:
        """Undo `to_dict`: as `from_dict`, with the classes that this container has at each key."""
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, names, size_wins=True
        )
        node = objects.from_items(input_dict, wanted, self)
        source = coerce.shallow_copy(unwrapped(node)) if isinstance(input_dict, Node) else node
        return objects.with_classes_of(self, source)

    @classmethod
    def from_list(
        cls,
        input: Sequence[Mapping[Any, Value] | TensorCollection],
        *,
        auto_batch_size: bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: NamesLike = None,
        lazy: bool | None = None,
    ) -> Self:
        """Stack dicts or containers. The layout options describe the result, list included.

        With `lazy=None` the stack is dense if the keys and shapes agree, and lazy otherwise.
        """
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, names, size_wins=True
        )
        return as_class(cls, objects.from_rows(input, wanted, lazy, cls._from_items_))

    @classmethod
    def fromkeys(cls, keys: Iterable[NestedKey], value: Value = 0) -> Self:
        """Give each key the same value. A number becomes a separate tensor for each key."""
        return as_class(cls, LayoutRequest().build(dict.fromkeys(keys, value)))

    @overload
    @classmethod
    def from_any(
        cls,
        obj: Mapping[Any, Value] | tuple[Value, ...],
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self: ...
    @overload
    @classmethod
    def from_any(
        cls,
        obj: object,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Value: ...
    @classmethod
    def from_any(
        cls,
        obj: object,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Value:
        """Convert an object by its type, and the objects inside it likewise.

        Dicts, tuples, dataclass instances, structured arrays, DataFrames and open HDF5 files
        become containers. A list becomes a tensor if it holds numbers, and else a NonTensorStack.
        Anything else is returned as it is.
        """
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, size_wins=isinstance(obj, Mapping)
        )
        result = objects.from_any(obj, wanted, cls._from_items_)
        return as_class(cls, result) if walk.as_child(result) is not None else result

    @classmethod
    def from_tuple(
        cls,
        obj: Sequence[Value],
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self:
        """Store the items of a tuple under the keys `"0"`, `"1"` and so on."""
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        return as_class(cls, cls._from_items_(objects.positions_of(obj), wanted))

    @classmethod
    def from_namedtuple(
        cls,
        named_tuple: tuple[Value, ...],
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self:
        """Store the fields of a named tuple, or of a result such as that of `torch.max`."""
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        return as_class(cls, cls._from_items_(objects.named_fields_of(named_tuple), wanted))

    @classmethod
    def from_struct_array(
        cls,
        struct_array: NDArray[Any],
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self:
        """Store the fields of a structured array, sharing its memory where their alignment allows.

        The batch size is the array's shape by default.
        """
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        return as_class(cls, records.from_struct_array(struct_array, wanted))

    @overload
    @classmethod
    def from_dataclass(
        cls,
        dataclass: object,
        *,
        dest_cls: None = None,
        as_tensorclass: Literal[False] = False,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Self: ...
    @overload
    @classmethod
    def from_dataclass(
        cls,
        dataclass: object,
        *,
        dest_cls: type[T],
        as_tensorclass: bool = False,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> T: ...
    @overload
    @classmethod
    def from_dataclass(
        cls,
        dataclass: object,
        *,
        dest_cls: None = None,
        as_tensorclass: bool,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Value: ...
    @classmethod
    def from_dataclass(
        cls,
        dataclass: object,
        *,
        dest_cls: type | None = None,
        as_tensorclass: bool = False,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
    ) -> Value:
        """Store the fields of a dataclass instance.

        With `as_tensorclass=True` or a `dest_cls`, this is the function `from_dataclass`, which
        returns a tensorclass.
        """
        if as_tensorclass or dest_cls is not None:
            return objects.as_tensorclass(
                dataclass,
                dest_cls=dest_cls,
                auto_batch_size=auto_batch_size,
                batch_dims=batch_dims,
                device=device,
                batch_size=batch_size,
            )
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        return as_class(cls, cls._from_items_(objects.dataclass_fields_of(dataclass), wanted))

    @overload
    @classmethod
    def from_pytree(
        cls,
        pytree: Mapping[Any, Value] | list[Value] | tuple[Value, ...],
        *,
        batch_size: ShapeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Self: ...
    @overload
    @classmethod
    def from_pytree(
        cls,
        pytree: object,
        *,
        batch_size: ShapeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Value: ...
    @classmethod
    def from_pytree(
        cls,
        pytree: object,
        *,
        batch_size: ShapeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
    ) -> Value:
        """Store nested lists, tuples and dicts so that `to_pytree` can rebuild them.

        Each level records its type under the key `"_pytree_type"`. Numbers and arrays become
        tensors, and other leaves non-tensor values.
        """
        result = pytrees.from_pytree(
            pytree, LayoutRequest(auto_batch_size, batch_dims, None, batch_size, size_wins=True)
        )
        return as_class(cls, result) if isinstance(result, Node) else result

    # Tables.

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
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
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
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        frame = csv_files.read(path, kwargs)
        return as_class(cls, frames.from_frame(frame, wanted, separator, dtype))

    def to_csv(
        self,
        path: File,
        *,
        separator: str | None = None,
        escape_formulas: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> None:
        """Write the table of `to_pandas` as CSV.

        Args:
            path: The file, which is replaced whole or not at all, or a stream.
            separator: Joins nested keys.
            escape_formulas: Put an apostrophe before text that a spreadsheet would run as a
                formula. Set it for text that you do not trust. Numbers are left alone.
            progress: Show a progress bar.
            **kwargs: Options of `DataFrame.to_csv`.
        """
        csv_files.write(frames.to_frame(self, separator), path, escape_formulas, progress, kwargs)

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
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        frame = json_files.read(path, lines, kwargs)
        return as_class(cls, frames.from_frame(frame, wanted, separator, dtype))

    def to_json(
        self,
        path: File,
        *,
        separator: str | None = None,
        lines: bool = False,
        progress: bool = False,
        **kwargs: Value,
    ) -> None:
        """Write the table of `to_pandas` as an array of records, or with `lines` one on each line.

        `kwargs` go to `DataFrame.to_json`, which keeps at most 15 decimals of a float.
        """
        json_files.write(frames.to_frame(self, separator), path, lines, progress, kwargs)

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
        wanted = LayoutRequest(auto_batch_size, batch_dims, device, batch_size)
        options = {"columns": None if columns is None else list(columns), **kwargs}
        return as_class(cls, parquet.read(path, wanted, separator, dtype, options))

    def to_parquet(
        self, path: File, *, separator: str | None = None, progress: bool = False, **kwargs: Value
    ) -> None:
        """Write a column for each leaf, which may be jagged or have further dimensions.

        `separator` joins nested keys. `kwargs` go to pyarrow's `write_table`.
        """
        parquet.write(self, path, separator, progress, kwargs)


def _open_hdf5(file: Value, wanted: LayoutRequest) -> Node:
    # The stores load on first use.
    from tensordict._containers.stores import entry_points

    options = OpenOptions(file.mode, wanted.infers, wanted.max_ndim, wanted.shape)
    node: Node = entry_points.open_file(None, "h5", file.filename, options)
    return LayoutRequest(device=wanted.device).impose(node)


objects.open_hdf5 = _open_hdf5


def _checked(form: TensorForm) -> TensorForm:
    if form not in (False, True, "numpy"):
        raise ValueError(f"convert_tensors must be False, True or 'numpy', but got {form!r}.")
    return form
