"""Fields that hold Python objects: how their entries are made, read and checked.

The rest of the typed containers knows such an entry only as a leaf.
"""

from __future__ import annotations

from typing import cast

from torch.compiler import is_compiling

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.node import Node
from tensordict._core.types import NO_DEFAULT, Shape, Value
from tensordict._typed import per_row
from tensordict._typed.check import advice
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.hints import show
from tensordict._typed.schema import Field, Schema

# Making entries.


def for_all_rows(value: Value, shape: Shape) -> Node:
    """An entry that keeps one object as it is, even a number or a list."""
    return non_tensor.single(value, shape)


def from_column(name: str, column: per_row.PerRow[Value], shape: Shape) -> Node:
    """An entry with the values of a column, which later writes to either leave apart."""
    return _entry(per_row.fitting_entry(name, column, shape))._copy_()


def for_each_row(schema: Schema, field: Field, value: Value, shape: Shape) -> Node:
    """The entry of a `PerRow` field, from lists or from one value."""
    entry = _entry(per_row.as_entry(field.name, value, shape, field.hint.holds_lists))
    if schema.options.strict and entry._cells_.uniform:
        _check_each(schema, field, entry)  # A traced check skips columns.
    return entry


def detached(leaf: Node) -> Node:
    """A copy for another instance. A single value is to take the batch size of its new home."""
    entry = _entry(leaf)
    return non_tensor.resized(entry, ()) if entry._is_single_() else entry._copy_()


def merged(schema: Schema, name: str, leaf: Node, shape: Shape) -> Node | None:
    """One value again for a field that a stack gave one in each row. It raises if they differ."""
    entry = _entry(leaf)
    if not (entry._is_per_row_ and numel(entry._shape_)):
        return None
    return non_tensor.single(_one_value(schema, name, non_tensor.folded(entry, len(shape))), shape)


def filler(field: Field, leaf: Node) -> Value:
    """What a strict field holds in rows that were given no value, such as padding."""
    first = _entry(leaf)._first_() if numel(leaf._shape_) else None
    if field.hint.uniform:
        return first
    # What zeros are to a tensor.
    return type(first)() if type(first).__module__ == "builtins" else None


# Reading.


def read(holder: Node, schema: Schema, field: Field, leaf: Node) -> Value:
    """What the annotation makes a field read as, or `NO_DEFAULT` if it leaves that open."""
    entry = _entry(leaf)
    if entry._is_mapped_():
        return entry  # Inside vmap no one row is at hand.
    if field.hint.per_row:
        if field.hint.nullable and is_none(entry):
            return None
        return per_row.column(by_row(field, entry, holder._shape_), (holder, field.name))
    if field.name in schema.uniform:
        return _one_value(schema, field.name, non_tensor.folded(entry, len(holder._shape_)))
    return NO_DEFAULT


def read_rows(field: Field | None, leaf: Node) -> Value:
    """Some rows of a field, without their wrapper."""
    entry = _entry(leaf)
    return per_row.column(entry) if field is not None and field.hint.per_row else entry._plain_()


def is_none(leaf: Node) -> bool:
    """Say whether an entry is one None for the whole batch."""
    entry = _entry(leaf)
    return entry._cells_.uniform and entry._first_() is None


def by_row(field: Field, leaf: Node, shape: Shape) -> NonTensorNode:
    """An entry with one object of the annotated type in each element of a batch."""
    entry = _entry(leaf)
    return non_tensor.folded(entry, len(shape)) if field.hint.holds_lists else entry


# Checking.


def check_values(schema: Schema, field: Field, leaf: Node) -> None:
    """Raise unless each object in a non-tensor entry suits the field."""
    entry = _entry(leaf)
    if field.hint.anything or entry._is_mapped_():
        return  # vmap hides the rows.
    if is_compiling() and (field.hint.per_row or not entry._cells_.uniform):
        return  # Reading a column would recompile the graph for each batch.
    _check_each(schema, field, entry)
    if field.hint.uniform and not entry._cells_.uniform and numel(entry._shape_):
        _one_value(schema, field.name, entry)


def _check_each(schema: Schema, field: Field, entry: NonTensorNode) -> None:
    """Read the objects of an entry, and raise for the first that the field does not allow."""
    contract = field.tests
    for value in [entry._first_()] if entry._cells_.uniform else entry._flat_():
        if not any([test(value) for test in contract.values]):
            hint = advice.for_value(field.hint, contract, value)
            raise advice.mismatch(schema, field, _show_value(value), hint)


def check_write(node: Node, schema: Schema, key: str, index: BatchIndex | None, leaf: Node) -> None:
    """Raise unless a field still suits its annotation after these rows are written."""
    field, values = schema.fields[key], _entry(leaf)
    check_values(schema, field, values)
    if key not in schema.uniform or index is None or not numel(values._shape_):
        return
    if numel(index.shape) in (0, numel(node._shape_[: index.ndim])) and index.basic:
        return  # It writes every row, or none.
    if key in node._keys_():
        stored = node._read_(key)
        old = stored._first_() if isinstance(stored, NonTensorNode) else None
    elif field.has_default or field.hint.nullable:
        old = None if node._is_tensorclass_ else field.initial(own_copy=False)
    else:
        return  # The other rows have no value yet, and take this one.
    if not interchangeable(old, values._first_()):
        raise _rows_differ(schema, key, old, values._first_())


def _one_value(schema: Schema, key: str, entry: NonTensorNode) -> Value:
    """The object that all rows of a plain field share."""
    cells = entry._cells_
    # While tracing, the slots are symbolic, but the objects that they choose from are known.
    values = cells.pool.values() if cells.uniform or is_compiling() else entry._flat_()
    first = values[0] if values else next(iter(cells.pool.values()), None)
    for value in values:
        if value is not first and not interchangeable(value, first):
            raise _rows_differ(schema, key, first, value)
    return first


def _rows_differ(schema: Schema, key: str, first: Value, second: Value) -> FieldTypeError:
    annotation = show(schema.fields[key].hint.annotation)
    return FieldTypeError(
        f"{schema.name}.{key} is annotated {annotation}, which is one value for the whole batch, "
        f"but its rows would hold {_show_value(first)} and {_show_value(second)}. For one value "
        f"in each row, annotate it PerRow[{annotation}]."
    )


def _show_value(value: Value) -> str:
    text = repr(value)
    text = text if len(text) <= 60 else f"{text[:50]} (and more)"
    return text if value is None else f"the {type(value).__name__} {text}"


def _entry(leaf: Node) -> NonTensorNode:
    """Every leaf that is a node holds objects."""
    return cast("NonTensorNode", leaf)
