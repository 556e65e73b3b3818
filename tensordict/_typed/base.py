"""What the two typed containers share: reading fields, taking data in, and strict checks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._containers.view import RowView
from tensordict._containers.wrapper import Wrapper
from tensordict._convert.objects import records_as_dicts
from tensordict._core import build, errors, locking
from tensordict._core.entries import stacked
from tensordict._core.index import BatchIndex
from tensordict._core.node import Changes, Entry, EntryInfo, Node, Reason, Route, unwrapped
from tensordict._core.numbers import NUMBERS
from tensordict._core.types import NO_DEFAULT, Value
from tensordict._tree import resize, structure, walk
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.versions import Versioning
from tensordict._tree.write import assign, coerce
from tensordict._typed import objects, per_row
from tensordict._typed.check import advice, dims, strict
from tensordict._typed.errors import FieldTypeError, NotAContainerError
from tensordict._typed.options import Options
from tensordict._typed.overlay import Overlay, restacked
from tensordict._typed.post_init import PostInit
from tensordict._typed.schema import Field, Schema, settle

_new = object.__new__
_set = object.__setattr__
_INGEST = Reason.INGEST  # Reading a member of an enum is slow.


class Typed(Wrapper):
    """A container whose class declares its entries."""

    _schema_: ClassVar[Schema] = Schema("Typed", Options())
    # The fields that take a plain tensor as it is, so that assignment can skip the general path.
    _direct_fields_: ClassVar[frozenset[str]] = frozenset()
    # Whether a rebuild has anything to do but wrap.
    _finishes_: ClassVar[bool] = False
    _post_init_: ClassVar[PostInit | None] = None
    # While a custom `__init__` runs: the names that it has assigned.
    _assigned_: set[str] | None = None
    # What loaders ask of the class. A class without fields has none.
    _versioning_: ClassVar[Versioning | None] = None

    __schema_version__: ClassVar[int] = 1

    @classmethod
    def __migrate__(cls, old: TensorDict, version: int, /) -> TensorCollection:
        """Turn data that was saved at an earlier `__schema_version__` into that of this one.

        Override it, and every loader calls it. `old` is a plain copy that it may change.
        """
        return old

    # What the two containers do differently.

    def _set_attribute_(self, name: str, value: Value) -> None:
        """Serve an assignment that has no shortcut."""
        raise NotImplementedError

    def _convert_(self, field: Field, value: Value, route: Route) -> Value:
        """Turn a value into what the source is to store for a field, or into None."""
        raise NotImplementedError

    def _plain_value_(self, field: Field, entry: Node) -> Value:
        """What the attribute gives for a non-tensor entry, in a class that is not strict."""
        raise NotImplementedError

    def _absent_value_(self, field: Field) -> Value:
        """What the attribute gives for a field without an entry."""
        raise NotImplementedError

    def _admit_undeclared_(self, key: str, route: Route) -> None:
        """Raise or warn about a key that is no field."""
        raise NotImplementedError

    @classmethod
    def _may_lack_(cls, field: Field) -> bool:
        """Whether an instance without an entry for this field still suits its annotation."""
        raise NotImplementedError

    @classmethod
    def _stores_default_(cls, field: Field) -> bool:
        """Whether the constructor makes an entry of the default."""
        return True

    @classmethod
    def _warn_of_missing_(cls, source: Node) -> None:
        """Warn about the fields that a dict left out."""
        raise NotImplementedError

    # Reading.

    def _field_value_(self, name: str, entry: Entry | None) -> Value:
        """What the attribute gives for anything but a plain tensor."""
        if isinstance(entry, (Typed, Tensor)):
            return entry
        settle(type(self))
        schema = self._schema_
        field = schema.fields[name]
        if entry is None:
            if self._assigned_ is not None and name not in self._assigned_ and field.has_default:
                self._assign_field_(name, field.initial(schema.options.strict))
                return self._field_value_(name, self._entries_.get(name))
            return self._absent_value_(field)
        if type(entry) is field.hint.container and entry._is_dense_:
            return entry
        if not entry._is_leaf_:
            return self._typed_child_(field, entry)
        value = objects.read(self, schema, field, entry)
        return self._plain_value_(field, entry) if value is NO_DEFAULT else value

    def _describe_(self, key: str) -> Entry | EntryInfo:
        entry = self._source_._describe_(key)
        if type(entry) is Tensor or not isinstance(entry, Node) or entry._source_ is not None:
            return entry
        settle(type(self))
        field = self._schema_.fields.get(key)
        return entry if field is None else self._typed_child_(field, entry)

    def _typed_child_(self, field: Field, child: Node) -> Node:
        """Give a plain container the class of its annotation. A file cannot hold that class."""
        kind = self._nested_class_(field)
        if kind is None or child._source_ is not None or child._is_leaf_:
            return child
        if kind._is_tensorclass_ and not all([k in kind._schema_.fields for k in child._keys_()]):
            return child
        return kind._shell_(child)

    @classmethod
    def _nested_class_(cls, field: Field) -> type[Typed] | None:
        kind = field.hint.container
        if kind is None or not issubclass(kind, Typed) or kind._schema_.is_root:
            return None
        keeps_brackets = not (cls._is_tensorclass_ or cls._schema_.options.strict)
        return None if keeps_brackets and kind._is_tensorclass_ else kind

    def _not_set_(self, field: Field) -> AttributeError:
        return AttributeError(
            f"{type(self).__name__!r} has field {field.name!r} declared but not set"
        )

    def _hidden_keys_(self) -> list[str]:
        return [name for name, field in self._schema_.fields.items() if not field.declared.repr]

    # Writing.

    def _assign_field_(self, name: str, value: Value) -> None:
        assign.set_entry(self, (name,), value)

    def _takes_(self, key: str, tensor: Tensor) -> bool:
        return key in type(self)._direct_fields_ and self._source_._takes_(key, tensor)

    def _trusts_(self, other: Node) -> bool:
        cls = type(self)
        alike = type(other) is cls and self._assigned_ is None
        return alike and cls._direct_fields_.issuperset(other._keys_())

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        settle(type(self))
        field = self._schema_.fields.get(key)
        if self._assigned_ is not None:
            self._assigned_.add(key)
        if field is None:
            self._admit_undeclared_(key, route)
        else:
            value = self._convert_(field, value, route)
            if value is None:
                return None
        return self._source_._admit_(key, value, Route.ADOPT)

    def _convert_annotated_(self, field: Field, value: Value, route: Route) -> Value:
        """The conversions that an annotation asks for in either container. Else, the value."""
        kind = self._nested_class_(field)
        if isinstance(value, per_row.PerRow):
            return objects.from_column(field.name, value, self._shape_)
        if isinstance(value, Node):
            plain = value._source_ is None and not value._is_leaf_
            if kind is None or not plain or route is Route.SET:
                return value
            if self._typed_child_(field, value) is value and not self._schema_.options.strict:
                return value
            return kind._ingest_(coerce.shallow_copy(coerce.fit_child(self, field.name, value)))
        if kind is not None and isinstance(value, Mapping) and route is not Route.SET:
            return kind._take_in_(self._staged_child_(field, kind, value), owned=True)
        if field.hint.per_row and not (isinstance(value, Tensor) or value is None):
            return objects.for_each_row(self._schema_, field, value, self._shape_)
        return value

    def _convert_strictly_(self, field: Field, value: Value, route: Route) -> Value:
        """Keep a value as it is. Only the raw data in a dict is made to suit its field."""
        if isinstance(value, (Tensor, Node)):
            return value
        if route is not Route.SET and field.hint.batched and not isinstance(value, NUMBERS):
            return value
        return objects.for_all_rows(value, self._shape_)

    def _check_changes_(self, changes: Changes) -> None:
        self._source_._check_changes_(changes)
        self._check_values_(changes)

    def _check_values_(self, changes: Changes) -> None:
        schema = self._schema_
        # A custom `__init__` may set the batch size last, and is checked when it has ended.
        if not schema.options.strict or self._assigned_ is not None:
            return
        settle(type(self))
        for key, entry in changes.items():
            field = schema.fields.get(key)
            if entry is None and field is not None and not self._may_lack_(field):
                raise advice.mismatch(schema, field, "None", "A required field cannot be unset.")
            if field is None and entry is not None:
                raise schema.unknown(key)
        strict.check(self, schema, changes)
        if isinstance(self._source_, RowView):  # Setting a field of it writes into stored rows.
            for key, entry in changes.items():
                stored = self._describe_(key) if self._has_(key) else None
                if isinstance(entry, Tensor) and isinstance(stored, EntryInfo) and stored.dtype:
                    strict.check_cast(schema, key, entry, stored.dtype)

    def _check_write_(self, key: str, index: BatchIndex | None, values: Node) -> None:
        self._source_._check_write_(key, index, values)
        schema = self._schema_
        if schema.options.strict and key in schema.fields and values._is_leaf_:
            settle(type(self))
            objects.check_write(self, schema, key, index, values)

    def _check_cast_(self, key: str, value: Tensor, dtype: torch.dtype) -> None:
        self._source_._check_cast_(key, value, dtype)
        schema = self._schema_
        if schema.options.strict and key in schema.fields:
            strict.check_cast(schema, key, value, dtype)

    def _uniform_keys_(self) -> tuple[str, ...]:
        settle(type(self))
        return self._schema_.uniform

    def _filler_(self, key: str, entry: Node) -> Value:
        field = self._schema_.fields.get(key)
        is_strict = self._schema_.options.strict
        return objects.filler(field, entry) if field and is_strict and entry._is_leaf_ else None

    # Making instances around existing entries.

    @classmethod
    def _shell_(cls, source: Node) -> Self:
        instance = _new(cls)
        _set(instance, "_source_", source)
        return instance

    def _wrap_(self, source: Node, reason: Reason = Reason.REBUILD) -> Self:
        if reason is _INGEST:
            return self._ingest_(source)
        result = _new(type(self))
        _set(result, "_source_", source)
        if type(self)._finishes_ and reason is not Reason.SHELL:
            result._finish_(reason)
        return result

    def _finish_(self, reason: Reason) -> None:
        options = self._schema_.options
        if options.strict and not is_compiling():
            self._merge_rows_()
        skips = options.skip_post_init_on_rebuild or reason is not Reason.REBUILD
        if self._post_init_ is not None and not skips:
            self._post_init_each_()
        if options.frozen:
            locking.lock(self)

    def _merge_rows_(self) -> None:
        """After a stack, make one value again of each field that is annotated as one."""
        schema, source = self._schema_, self._source_
        if not schema.prepared:
            settle(type(self))
        entries = source._entries_
        dense = type(entries) is dict
        # Stored data is left unread. Reading the field makes the same test.
        for name in schema.uniform if dense or stacked.is_stack(source) else ():
            if not dense and (name not in entries or walk.is_tensor(source._describe_(name))):
                continue
            entry = entries.get(name)
            if isinstance(entry, Node) and entry._is_leaf_:
                merged = objects.merged(schema, name, entry, source._shape_)
                if dense and merged is not None:
                    source._bind_(name, merged)

    def _post_init_each_(self) -> None:
        """Call `__post_init__`: on each member, if this is a lazy stack."""
        store, post_init = unwrapped(self), self._post_init_
        assert post_init is not None
        if stacked.is_stack(store):
            members = stacked.members_of(self)
            for member in members:
                member._post_init_each_()
            if self._source_ is store:
                self._adopt_(restacked(store, [member._source_ for member in members]))
        elif not store._is_dense_:  # Reading a file or a server must not write to it.
            overlay = Overlay(self._source_)
            try:
                post_init.call(self._adopt_(overlay), {})
            finally:
                self._adopt_(overlay._close_())
        elif not store._locked_:
            post_init.call(self, {})
        else:  # Loaded data is locked before its class has seen it.
            store._locked_ = False
            try:
                post_init.call(self, {})
            finally:
                locking.lock(store)

    @classmethod
    def _ingest_(cls, source: Node) -> Self:
        if type(source) is cls:
            return source
        if cls._schema_.options.strict and source._is_dense_ and not source._locked_:
            # Rows that were stacked on the way in are merged, in a container that is only ours.
            source = structure.like(source, dict(source._read_all_()))
            cls._shell_(source)._merge_rows_()
        return cls._take_in_(source)

    @classmethod
    def _take_in_(
        cls, source: Node, owned: bool = False, complete: bool = True, post_init: bool = True
    ) -> Self:
        """Wrap data from outside.

        Args:
            source: The data.
            owned: Whether nobody else holds the source, so that its children may be given classes.
            complete: Whether a strict class insists on its required fields.
            post_init: Whether to call `__post_init__`.
        """
        settle(cls)
        schema, instance = cls._schema_, cls._shell_(source)
        if schema.is_root:
            raise TypeError(f"{cls.__name__} has no fields. Call this on a subclass of it.")
        if cls._is_tensorclass_ or schema.options.strict:
            instance._check_declared_()
        for field in schema.nested:
            name, kind = field.name, cls._nested_class_(field)
            child = None if kind is None else walk.child_of(source, name)
            if kind is not None and child is not None and child._source_ is None:
                typed = kind._take_in_(child, owned, complete)
                if owned:
                    source._bind_(name, typed)
                elif typed._source_ is not child:  # Its `__post_init__` gave it an overlay.
                    overlay = Overlay(instance._source_)
                    overlay._bind_(name, typed)
                    instance._adopt_(overlay._close_())
        if schema.options.strict:
            instance._check_entries_()
            if complete and cls._is_tensorclass_:
                instance._store_defaults_()
        if post_init and cls._post_init_ is not None:
            instance._post_init_each_()
        if complete and schema.options.strict:
            instance._check_complete_()
        return locking.lock(instance) if schema.options.frozen else instance

    def _store_defaults_(self) -> None:
        """Give wrapped data the defaults that it lacks, if that is all it lacks and it has room."""
        source, fields = self._source_, self._schema_.fields
        for member in stacked.members_of(self):
            member._store_defaults_()
        absent = [f for n, f in fields.items() if n not in source._keys_() and not f.hint.nullable]
        has_room = source._is_dense_ and source._backing_ is None and not source._locked_
        if has_room and all([f.has_default for f in absent]):
            defaults = {f.name: f.initial(own_copy=True) for f in absent if f.default is not None}
            if defaults:
                assign.Update().run(self, defaults)

    # Any, here and below: keys may be nested, and Mapping is invariant in them.
    @classmethod
    def _from_items_(cls, items: Mapping[Any, Value] | Node, wanted: LayoutRequest) -> Node:
        if isinstance(items, Node):
            return coerce.shallow_copy(unwrapped(wanted.impose(items)))
        if not isinstance(items, Mapping):
            raise TypeError(f"Expected a dict or a container, but got a {type(items).__name__}.")
        layout = build.dense({}, wanted.shape or (), wanted.device, None)
        return wanted.finish(cls._staged_(items, layout))

    @classmethod
    def _staged_(cls, items: Mapping[Any, Value], layout: Node, depth: int = 0) -> Node:
        """Convert the items of a dict, leaving checks and typed children to `_take_in_`."""
        if depth > errors.MAX_DEPTH:
            raise errors.too_deep(str(next(iter(items), "")))
        settle(cls)
        schema = cls._schema_
        source = build.dense({}, layout._shape_, layout._device_, layout._names_)
        shell, values = cls._shell_(source), coerce.grouped(items)
        if schema.options.strict:
            for name, field in schema.fields.items():
                if name not in values and field.has_default and field.default is not None:
                    values[name] = field.initial(own_copy=True)
        for key, value in values.items():
            fits = type(value) is Tensor and shell._takes_(key, value)
            entry = value if fits else shell._stage_item_(key, value, depth)
            if entry is not None:
                source._bind_(key, entry)
        return source

    def _staged_child_(
        self, field: Field, kind: type[Typed], items: Mapping[Any, Value], depth: int = 0
    ) -> Node:
        """Convert a nested dict. Under `Shaped[Step, "*batch t"]` it gains the dimension `t`."""
        child = kind._staged_(items, self, depth)
        rules = field.contract.container_rules if field.contract is not None else ()
        if self._schema_.options.strict and rules and rules[0].shape is not None:
            ndim = dims.least_rank(rules[0].shape, len(self._shape_))
            if ndim > len(self._shape_):
                resize.infer_batch_size(child, ndim)
        return child

    def _stage_item_(self, key: str, value: Value, depth: int) -> Entry | None:
        field = self._schema_.fields.get(key)
        kind = None if field is None else self._nested_class_(field)
        is_dict = isinstance(value, Mapping) and not isinstance(value, Node)
        if field is not None and kind is not None and is_dict:
            return self._staged_child_(field, kind, value, depth + 1)
        if field is None or field.hint.container is not None or field.hint.anything:
            items = records_as_dicts(value)
            if field is not None and kind is not None and items is not value:
                return self._staged_child_(field, kind, items, depth + 1)
            value = items
        if self._shape_ and isinstance(value, NUMBERS):
            value = objects.for_all_rows(value, self._shape_)  # No tensor without dimensions fits.
        return self._admit_(key, value, Route.MERGE)

    # Checks of a whole instance.

    def _check_declared_(self) -> None:
        fields = self._schema_.fields
        for key in stacked.every_key(self._source_):
            if key not in fields:
                raise self._schema_.unknown(key, "take the key")

    def _check_entries_(self, as_stored: bool = False) -> None:
        """`as_stored` does not let a plain child pass for the class that it reads as."""
        schema, source = self._schema_, self._source_
        entries = source._entries_
        if type(entries) is not dict or not strict.passes(source, schema, entries):
            describe = source._describe_ if as_stored else self._describe_
            present = [name for name in schema.fields if name in source._keys_()]
            strict.Check(self, schema).run({name: describe(name) for name in present})

    def _check_complete_(self) -> None:
        keys, fields = self._source_._keys_(), self._schema_.fields
        missing = [n for n, f in fields.items() if n not in keys and not self._may_lack_(f)]
        if missing:
            raise FieldTypeError(
                f"{type(self).__name__} is missing required field(s): {', '.join(missing)}. Give "
                "them values, or let their annotations allow None."
            )


def check_source(cls: type, source: object) -> Node:
    """Return the argument of `from_tensordict` if it is a container."""
    if not isinstance(source, Node) or source._is_leaf_:
        raise NotAContainerError(
            f"{cls.__name__}.from_tensordict() wraps a tensordict, but got a "
            f"{type(source).__name__}. For a dict, use from_dict()."
        )
    return source
