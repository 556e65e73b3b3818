"""Checking entries against annotations: always in a strict class, and on demand in any."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries.stacked import is_stack
from tensordict._core.node import (
    Changes,
    Described,
    EntryInfo,
    Node,
    entry_shape,
    kind_of,
    unwrapped,
)
from tensordict._core.types import Shape
from tensordict._tree import walk
from tensordict._typed import objects
from tensordict._typed.check import advice, dims, ragged
from tensordict._typed.check.advice import mismatch
from tensordict._typed.check.contract import ContainerRule, TensorRule
from tensordict._typed.errors import FieldTypeError as FieldTypeError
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
        self.waiting: list[tuple[Field, Shape, dims.ShapeWord, dims.Size]] = []
        # What each `#*name` has broadcast to so far, where no plain `*name` fixes it.
        self.broadcast: dict[str, Binding] = {}
        # The first nested tensor seen for each name of a dimension whose size varies.
        self.ragged: dict[str, ragged.Axis] = {}

    def run(self, changes: Mapping[str, Described | None]) -> None:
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

    def add(self, name: str, entry: Described) -> None:
        """Raise unless one more entry suits its field, and the sizes that are bound so far."""
        self._entry(self.schema.fields[name], entry)

    def _recall(self, field: Field, entry: Described) -> None:
        """Take the sizes of an entry that stays."""
        if walk.is_tensor(entry):
            for rule in field.tests.tensors:
                if self._fit(field, rule, entry_shape(entry), entry) is None:
                    return
        elif isinstance(entry, Node):
            for holder in field.tests.container_rules:
                if isinstance(entry, holder.kind) and not self._fit(field, holder, entry._shape_):
                    return

    def _entry(self, field: Field, entry: Described) -> None:
        contract = field.tests
        if isinstance(entry, Node) and entry._is_leaf_:
            objects.check_values(
                self.schema, field, objects.by_row(field, entry, self.node._shape_)
            )
        elif isinstance(entry, Node):
            self._container(field, entry)
        elif entry.dtype is not None:
            self._tensor(field, entry)
        elif is_stack(self.node):
            self._entry(field, self.node._read_(field.name))
        elif not contract.values:
            raise mismatch(self.schema, field, "a stored value that is not a tensor")

    def _container(self, field: Field, child: Node) -> None:
        contract, reason = field.tests, ""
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
        is_plain = child._source_ is None and not (kind._is_leaf_ or hasattr(kind, "_schema_"))
        return is_plain and not unwrapped(self.node)._is_dense_

    def _tensor(self, field: Field, tensor: Tensor | EntryInfo) -> None:
        kind, shape = walk.class_of(tensor), entry_shape(tensor)
        contract, reason = field.tests, ""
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
        if isinstance(entry, Tensor) and not kind_of(entry).is_regular:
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

    def _late(self, field: Field, shape: Shape, dim: dims.ShapeWord, found: dims.Size) -> str:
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
            if isinstance(entry, Node) and entry._is_leaf_:
                field = fields[key]
                objects.check_values(schema, field, objects.by_row(field, entry, node._shape_))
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


def check_cast(schema: Schema, key: str, value: Tensor, dtype: torch.dtype) -> None:
    """Raise if writing a value into a tensor of integers or booleans would drop a fraction."""
    if dtype.is_floating_point or dtype.is_complex or is_compiling():
        return  # A trace cannot read the values.
    if not (value.is_floating_point() or value.is_complex()) or value.is_meta:
        return
    given = kind_of(value).flat(value)
    whole = given.real.round().clamp(0, 1) if dtype is torch.bool else given.real.round()
    lost = given[(given != whole) | given.isinf()]
    if lost.numel():
        number = lost[0].item()
        raise FieldTypeError(
            f"{schema.name}.{key} holds {dtype}, and cannot take {number:.6g} without changing it. "
            f"Round the value or cast it with to({dtype}) first, or give the field a float dtype."
        )


def _origin(name: str, bound: Mapping[str, Binding]) -> str:
    size, field, shape = bound[name]
    shown = list(size) if isinstance(size, tuple) else size
    if not field:
        return f"{name!r} is the batch size, {shown}"
    return f"{name!r} is {shown}, bound by field {field!r} of shape {list(shape)}"
