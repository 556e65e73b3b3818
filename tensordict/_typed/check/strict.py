"""Checking entries against annotations: always in a strict class, and on demand in any."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries.cells import interchangeable
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.node import Changes, Entry, EntryInfo, Node, unwrapped
from tensordict._core.types import Shape, Value
from tensordict._tree import walk
from tensordict._typed.check import advice, dims, ragged
from tensordict._typed.check.contract import ContainerRule, Contract, TensorRule
from tensordict._typed.errors import FieldTypeError as FieldTypeError
from tensordict._typed.hints import show
from tensordict._typed.schema import Field, Schema


class Binding(NamedTuple):
    """The size of a named dimension, and the field and shape that it was taken from."""

    size: dims.Size
    field: str = ""
    shape: Shape = ()


class Check:
    """One pass over the fields of one container, whose shapes share their dimension names."""

    def __init__(self, node: Node, schema: Schema) -> None:
        self.node = node
        self.schema = schema
        self.bound = {dims.BATCH: Binding(node._shape_)}
        # Formulas and broadcasts wait until the other fields have given the names their sizes.
        self.waiting: list[tuple[Field, Shape, dims.Dim, dims.Size]] = []
        # What each `#*name` has broadcast to so far, where no plain `*name` fixes it.
        self.broadcast: dict[str, Binding] = {}
        # The first nested tensor seen for each name of a dimension whose size varies.
        self.ragged: dict[str, ragged.Axis] = {}

    def run(self, changes: Mapping[str, Entry | EntryInfo | None]) -> None:
        """Raise unless the container suits its annotations once these changes are made."""
        node, schema = self.node, self.schema
        if any([name in changes for name in schema.named]):
            for name in schema.named:
                if name not in changes and name in node._keys_():
                    self._recall(schema.fields[name], node._describe_(name))
        for key, entry in changes.items():
            field = schema.fields.get(key)
            if field is not None and entry is not None:
                self._entry(field, entry)
        for field, shape, dim, found in self.waiting:
            problem = self._late(field, shape, dim, found)
            if problem:
                raise mismatch(schema, field, f"shape {list(shape)}", problem)

    def add(self, name: str, entry: Entry | EntryInfo) -> None:
        """Raise unless one more entry suits its field, and the sizes that are bound so far."""
        self._entry(self.schema.fields[name], entry)

    def _recall(self, field: Field, entry: Entry | EntryInfo) -> None:
        """Take the sizes of an entry that stays."""
        if walk.is_tensor(entry):
            for rule in _contract(field).tensors:
                if self._fit(field, rule, walk.entry_shape(entry), entry) is None:
                    return
        elif isinstance(entry, Node):
            for holder in _contract(field).container_rules:
                if isinstance(entry, holder.kind) and not self._fit(field, holder, entry._shape_):
                    return

    def _entry(self, field: Field, entry: Entry | EntryInfo) -> None:
        contract = _contract(field)
        if isinstance(entry, NonTensorNode):
            check_values(self.schema, field, field.hint.rows(entry, self.node._shape_))
        elif isinstance(entry, Node):
            self._container(field, entry)
        elif entry.dtype is not None:
            self._tensor(field, entry)
        elif self.node._members_ is not None:
            self._entry(field, self.node._read_(field.name))
        elif not contract.values:
            raise mismatch(self.schema, field, "a stored value that is not a tensor")

    def _container(self, field: Field, child: Node) -> None:
        contract, reason = _contract(field), ""
        for rule in contract.container_rules:
            if isinstance(child, rule.kind) or self._stands_for(child, rule.kind):
                problem = self._fit(field, rule, child._shape_)
                if problem is None:
                    return
                reason = reason or problem + advice.for_rank(rule, child._shape_, self.node._shape_)
        found = f"an instance of {type(child).__name__}"
        if reason:
            raise mismatch(
                self.schema, field, f"{found} of batch size {list(child._shape_)}", reason
            )
        raise mismatch(self.schema, field, found, advice.for_value(field.hint, contract, child))

    def _stands_for(self, child: Node, kind: type[Node]) -> bool:
        """A lazy stack or a store shows each plain child as one of its own sort."""
        is_plain = child._source_ is None and not (
            kind._is_non_tensor_ or hasattr(kind, "_schema_")
        )
        return is_plain and not unwrapped(self.node)._is_dense_

    def _tensor(self, field: Field, tensor: Tensor | EntryInfo) -> None:
        kind, shape = walk.kind_of(tensor), walk.entry_shape(tensor)
        contract, reason = _contract(field), ""
        for rule in contract.tensors:
            if issubclass(kind, rule.kind) and (rule.dtypes is None or tensor.dtype in rule.dtypes):
                problem = self._fit(field, rule, shape, tensor)
                if problem is None:
                    return
                reason = reason or problem + advice.for_rank(rule, shape, self.node._shape_)
        reason = reason or advice.for_tensor(field.hint, contract, tensor.dtype)
        found = f"a {kind.__name__} of shape {list(shape)} and dtype {tensor.dtype}"
        raise mismatch(self.schema, field, found, reason)

    def _fit(
        self, field: Field, rule: TensorRule | ContainerRule, shape: Shape, entry: object = None
    ) -> str | None:
        """Bind the names in a shape, or bind none and say what is wrong with it."""
        if rule.shape is None:
            return None
        pairs = dims.align(rule.shape, shape)
        if pairs is None:
            return f"Expected shape {self._expected(rule)}."
        bound = dict(self.bound)
        for dim, found in pairs:
            if dim.size is not None and not dims.agrees(dim, found, dim.size):
                return f"Expected shape {self._expected(rule)}."
            if dim.name in bound and not dims.agrees(dim, found, bound[dim.name].size):
                return f"Expected shape {self._expected(rule)}: {_origin(dim.name, bound)}."
            if dim.name and dim.name not in bound and not dim.broadcasts and found != dims.VARIES:
                bound[dim.name] = Binding(found, field.name, shape)
        if isinstance(entry, Tensor) and entry.is_nested:
            axes = ragged.named_axes(field.name, entry, pairs)
            for name, axis in axes.items():
                if name in self.ragged and (
                    problem := ragged.difference(name, axis, self.ragged[name])
                ):
                    return problem
            self.ragged = {**axes, **self.ragged}
        self.bound = bound
        for dim, found in pairs:
            if dim.formula is not None or (dim.broadcasts and dim.name):
                self.waiting.append((field, shape, dim, found))
        return None

    def _late(self, field: Field, shape: Shape, dim: dims.Dim, found: dims.Size) -> str:
        names = dim.variables if dim.formula is not None else (dim.name,)
        if not all([name in self.bound for name in names]):
            if dim.name and isinstance(found, tuple):
                return self._broadcast(dim.name, Binding(found, field.name, shape))
            if dim.name and found != 1:
                self.bound[dim.name] = Binding(found, field.name, shape)
            return ""
        sizes = [self.bound[name].size for name in names]
        expected = sizes[0] if dim.formula is None else dim.formula(*sizes)
        if dims.agrees(dim, found, expected):
            return ""
        origins = "; ".join([_origin(name, self.bound) for name in names])
        return f"Expected {expected} for {dim.text!r}: {origins}."

    def _broadcast(self, name: str, binding: Binding) -> str:
        """As in jaxtyping, the fields that are marked `#*name` must broadcast with each other."""
        before = self.broadcast.setdefault(name, binding)
        assert isinstance(before.size, tuple) and isinstance(binding.size, tuple)
        sizes = dims.broadcast(before.size, binding.size)
        if sizes is None:
            return f"{list(binding.size)} does not broadcast: {_origin(name, self.broadcast)}."
        if sizes != before.size:
            self.broadcast[name] = Binding(sizes, binding.field, binding.shape)
        return ""

    def _expected(self, rule: TensorRule | ContainerRule) -> str:
        words: list[object] = []
        for dim in rule.shape or ():
            size = self.bound[dim.name].size if dim.name in self.bound else dim.text
            words += size if isinstance(size, tuple) else [size]
        return f"[{', '.join([str(word) for word in words])}]"


def check(node: Node, schema: Schema, changes: Changes) -> None:
    """Raise unless a container suits its annotations once these changes are made."""
    entries = node._entries_
    if type(entries) is dict:
        staying = {name: entries[name] for name in schema.named if name in entries}
        if passes(node, schema, {**staying, **changes}):
            return
    Check(node, schema).run(changes)


def passes(node: Node, schema: Schema, entries: Changes) -> bool:
    """The quick test of entries that fit the batch size. After a no, `Check` has the last word."""
    fields, skipped = schema.fields, len(node._shape_)
    sizes: dict[str, int] = {}
    for key, entry in entries.items():
        contract = fields[key].contract if key in fields else None
        if contract is None or entry is None:
            continue
        if type(entry) is not Tensor:
            if isinstance(entry, NonTensorNode):
                check_values(schema, fields[key], fields[key].hint.rows(entry, node._shape_))
            elif not isinstance(entry, contract.any_batch_size):
                return False
            continue
        if contract.simple is None or entry.is_nested:
            return False
        dtypes, features = contract.simple
        if dtypes is not None and entry.dtype not in dtypes:
            return False
        if features is not None and not _has_features(entry.shape, skipped, features, sizes):
            return False
    return True


def _has_features(
    shape: Shape, at: int, features: tuple[str | int | None, ...], sizes: dict[str, int]
) -> bool:
    if len(shape) != at + len(features):
        return False
    for wanted in features:
        size = sizes.setdefault(wanted, shape[at]) if isinstance(wanted, str) else wanted
        if size is not None and size != shape[at]:
            return False
        at += 1
    return True


def check_values(schema: Schema, field: Field, entry: NonTensorNode) -> None:
    """Raise unless each object in a non-tensor entry suits the field."""
    if field.hint.anything or entry._is_mapped_():
        return  # vmap hides the rows.
    if is_compiling() and (field.hint.per_row or not entry._cells_.uniform):
        return  # Reading a column would recompile the graph for each batch.
    check_each(schema, field, entry)
    if field.hint.uniform and not entry._cells_.uniform and numel(entry._shape_):
        one_value(schema, field.name, entry)


def check_each(schema: Schema, field: Field, entry: NonTensorNode) -> None:
    """Read the objects of an entry, and raise for the first that the field does not allow."""
    contract = _contract(field)
    for value in [entry._first_()] if entry._cells_.uniform else entry._flat_():
        if not any([test(value) for test in contract.values]):
            hint = advice.for_value(field.hint, contract, value)
            raise mismatch(schema, field, _show_value(value), hint)


def check_write(
    node: Node, schema: Schema, key: str, index: BatchIndex | None, values: NonTensorNode
) -> None:
    """Raise unless a field still suits its annotation after these rows are written."""
    field = schema.fields[key]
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


def check_cast(schema: Schema, key: str, value: Tensor | complex, dtype: torch.dtype) -> None:
    """Raise if writing a value into a tensor of integers or booleans would drop a fraction."""
    if dtype.is_floating_point or dtype.is_complex or is_compiling():
        return  # A trace cannot read the values.
    given = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.complex128)
    given = given.values() if given.is_nested else given
    if not (given.is_floating_point() or given.is_complex()) or given.is_meta:
        return
    whole = given.real.round().clamp(0, 1) if dtype is torch.bool else given.real.round()
    lost = given[(given != whole) | given.isinf()]
    if lost.numel():
        number = value if not isinstance(value, Tensor) else lost[0].item()
        raise FieldTypeError(
            f"{schema.name}.{key} holds {dtype}, and cannot take {number:.6g} without changing it. "
            f"Round the value or cast it with to({dtype}) first, or give the field a float dtype."
        )


def one_value(schema: Schema, key: str, entry: NonTensorNode) -> Value:
    """The object that all rows of a plain field share."""
    cells = entry._cells_
    # While tracing, the slots are symbolic, but the objects that they choose from are known.
    values = cells.pool.values() if cells.uniform or is_compiling() else entry._flat_()
    first = values[0] if values else next(iter(cells.pool.values()), None)
    for value in values:
        if value is not first and not interchangeable(value, first):
            raise _rows_differ(schema, key, first, value)
    return first


def mismatch(schema: Schema, field: Field, found: str, reason: str = "") -> FieldTypeError:
    """The error for a value that its annotation does not allow."""
    return FieldTypeError(
        f"{schema.name}.{field.name} is annotated {show(field.hint.annotation)}, but got {found}. "
        f"{reason}".rstrip()
    )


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


def _origin(name: str, bound: Mapping[str, Binding]) -> str:
    size, field, shape = bound[name]
    shown = list(size) if isinstance(size, tuple) else size
    if not field:
        return f"{name!r} is the batch size, {shown}"
    return f"{name!r} is {shown}, bound by field {field!r} of shape {list(shape)}"


def _contract(field: Field) -> Contract:
    assert field.contract is not None, "settle() comes before any check"
    return field.contract
