"""`TensorClass`: a dataclass of tensors."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeGuard, overload

from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._api.update import UpdateSource
from tensordict._core import build, deprecations, errors
from tensordict._core.entries.stacked import is_stack
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Entry, Node, Route, unwrapped
from tensordict._core.types import NO_DEFAULT, DeviceLike, Index, NamesLike, ShapeLike, Value
from tensordict._tree import resize, walk
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.linked import unwrap
from tensordict._tree.write import assign
from tensordict._typed import attributes, conversion, objects, options
from tensordict._typed.base import Typed, check_source
from tensordict._typed.define import builder
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.overlay import growing
from tensordict._typed.schema import Field, Schema, settle


class TensorClassBase(Typed, TensorCollection):  # pyright: ignore[reportIncompatibleVariableOverride]  # A wrapper always has a source.
    """The members of a tensorclass that type checkers see. Subclass `TensorClass`."""

    _is_tensorclass_ = True

    if not TYPE_CHECKING:  # A field may take this name, so the stubs declare it as Any.

        @classmethod
        def fields(cls):
            """Return the fields of the class, as `dataclasses.fields` does."""
            return dataclasses.fields(cls)

    @classmethod
    def from_tensordict(
        cls,
        tensordict: TensorCollection,
        non_tensordict: Mapping[str, Value] | None = None,
        safe: builtins.bool | None = None,
    ) -> Self:
        """Wrap a tensordict of any backend without a copy. A write to either shows in both.

        Args:
            tensordict: The entries. Each key must be a field, and a field without one is None.
            non_tensordict: Values for further fields, which are stored in `tensordict` as they are.
            safe: Deprecated, and without effect. The keys are always checked.
        """
        if safe is not None:
            deprecations.warn(
                DeprecationWarning, "safe has no effect: the keys are always checked."
            )
        source = check_source(cls, tensordict)
        extra = {key: value for key, value in (non_tensordict or {}).items() if value is not None}
        for key in extra:
            if key in source._keys_():
                raise KeyError(f"Field {key!r} is in both the tensordict and non_tensordict.")
        if extra:
            shell = cls._shell_(source)
            shell._check_declared_()
            assign.Update().run(shell, {k: objects.for_all_rows(v, ()) for k, v in extra.items()})
        return cls._take_in_(source)

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Value] | TensorCollection,  # Any: keys may be nested.
        *,
        auto_batch_size: builtins.bool | None = None,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: builtins.int | None = None,
        names: NamesLike = None,
    ) -> Self:
        """Build an instance from a dict of fields. Nested dicts take the class of their field.

        A field that the dict lacks is None. In a strict class it gets its default, or raises.

        Args:
            input_dict: The values by field.
            auto_batch_size: Take the longest batch size that the entries share.
            batch_size: The batch size.
            device: The device to move the tensors to.
            batch_dims: The most dimensions that `auto_batch_size` may find. It turns that on.
            names: A name, or None, for each batch dimension.
        """
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, names, size_wins=True
        )
        source = cls._from_items_(input_dict, wanted)
        left_out = [
            name
            for name, field in cls._schema_.fields.items()
            if field.has_default and field.default is not None
            if name not in source._keys_() and name not in input_dict
        ]
        if left_out:
            deprecations.warn(
                FutureWarning,
                f"{cls.__name__}.from_dict() leaves {left_out} as None and does not use their "
                "defaults. Put them in the dict, or set strict=True on the class.",
            )
        return cls._take_in_(source, owned=True)

    # PyPI's tensordict spells the parameters of these three otherwise on a tensorclass.

    @overload
    def set(
        self,
        key: NestedKey,
        item: Value,
        inplace: builtins.bool = False,
        non_blocking: builtins.bool = False,
    ) -> Self: ...
    @overload
    def set(
        self,
        key: NestedKey,
        *,
        value: Value,
        inplace: builtins.bool = False,
        non_blocking: builtins.bool = False,
    ) -> Self: ...
    def set(  # pyright: ignore[reportIncompatibleMethodOverride]  # The first overload takes all that the base does.
        self,
        key: NestedKey,
        item: Value = NO_DEFAULT,
        inplace: builtins.bool = False,
        non_blocking: builtins.bool = False,
        *,
        value: Value = NO_DEFAULT,
    ) -> Self:
        """Store a value in a field, or under a nested key. `value` is another name for `item`."""
        if value is not NO_DEFAULT or item is NO_DEFAULT:
            item = _one_of("item", item, "value", value)
        TensorCollection.set(self, key, item, inplace, non_blocking=non_blocking)
        return self

    @overload
    def set_at_(
        self, key: NestedKey, value: Value, index: Index, non_blocking: builtins.bool = False
    ) -> Self: ...
    @overload
    def set_at_(
        self, key: NestedKey, value: Value, *, idx: Index, non_blocking: builtins.bool = False
    ) -> Self: ...
    def set_at_(  # pyright: ignore[reportIncompatibleMethodOverride]  # The first overload takes all that the base does.
        self,
        key: NestedKey,
        value: Value,
        index: Value = NO_DEFAULT,
        non_blocking: builtins.bool = False,
        *,
        idx: Value = NO_DEFAULT,
    ) -> Self:
        """Copy a value into some rows of a field. `idx` is another name for `index`."""
        if idx is not NO_DEFAULT or index is NO_DEFAULT:
            index = _one_of("index", index, "idx", idx)
        TensorCollection.set_at_(self, key, value, index, non_blocking=non_blocking)
        return self

    def update_(
        self,
        input_dict_or_td: UpdateSource | None = None,
        clone: builtins.bool = False,
        inplace: Value = NO_DEFAULT,
        *,
        non_blocking: builtins.bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **kwargs: Value,
    ) -> Self:
        """Copy values into existing fields, as a tensordict does. `inplace` has no effect."""
        if inplace is not NO_DEFAULT and "inplace" in self._schema_.fields:
            kwargs["inplace"] = inplace
        TensorCollection.update_(
            self,
            input_dict_or_td,
            clone,
            non_blocking=non_blocking,
            keys_to_update=keys_to_update,
            **kwargs,
        )
        return self

    def get_at(self, key: NestedKey, index: Index, default: Value = None, **form: Value) -> Value:
        """Return some rows of a field, reading no others. Non-tensor values have no wrapper."""
        entry = TensorCollection.get_at(self, key, index, default, **form)
        if type(entry) is Tensor or not _is_leaf(entry) or self._schema_.options.tensor_only:
            return entry
        path = as_path(key)
        holder = walk.holder_of(self, path)
        field = holder._schema_.fields.get(path[-1]) if isinstance(holder, Typed) else None
        return objects.read_rows(field, entry)

    def extend(self, tensordict: Sequence[TensorCollection] | TensorCollection) -> None:
        """Add members to the lazy stack that this instance wraps."""
        stack: Any = growing(self)  # Any: only a lazy stack has the method.
        if not is_stack(self):
            raise AttributeError(
                f"extend() needs a lazy stack, but this {type(self).__name__} is dense."
            )
        rows = (
            tensordict
            if isinstance(tensordict, Sequence)
            else TensorCollection.unbind(tensordict, self._stack_dim_)
        )
        stack.extend([unwrapped(self._ingest_(row)) for row in rows])

    def __replace__(self, /, **changes: Value) -> Self:
        """Serve `copy.replace`: build a copy with `__init__`, keeping the layout where it fits."""
        schema = self._schema_
        kept: dict[str, Value] = {
            n: self._entries_.get(n) for n, f in schema.fields.items() if f.declared.init
        }
        if schema.has_custom_init or attributes.has_custom_setattr(type(self)):
            kept = {name: getattr(self, name) for name in kept}
        kept = {n: objects.detached(v) if _is_leaf(v) else v for n, v in kept.items()}
        arguments = {**kept, **changes}
        if "device" not in schema.fields:
            arguments.setdefault("device", self._device_)
        if "batch_size" not in arguments and self._holds_(changes):
            arguments["batch_size"] = self._shape_
        result = type(self)(**arguments)
        if len(result._shape_) == len(self._shape_) and self._names_ and "names" not in changes:
            resize.set_names(result, self._names_)
        return result

    def _holds_(self, changes: Mapping[str, Value]) -> builtins.bool:
        """Whether new values fit the batch size."""
        shell = self._shell_(build.dense({}, self._shape_, None, None))
        try:
            for name in changes.keys() & self._schema_.fields.keys():
                shell._admit_(name, changes[name], Route.SET)
        except RuntimeError:
            return False
        return True

    def _set_attribute_(self, name: str, value: Value) -> None:
        private = name[:1] == "_" == name[-1:] and name not in self._schema_.fields
        if self._schema_.options.frozen and not private and self._assigned_ is None:
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        attributes.set_member(self, name, value, private)

    def _convert_(self, field: Field, value: Value, route: Route) -> Value:
        chosen = self._schema_.options
        if value is None:
            return None
        if chosen.autocast and route is Route.SET:
            value = conversion.autocast(self, field, value)
        value = self._convert_annotated_(field, value, route)
        if chosen.strict and not chosen.tensor_only:
            return self._convert_strictly_(field, value, route)
        return conversion.by_default(self, field, value, route)

    def _plain_value_(self, field: Field, entry: Node) -> Value:
        return entry if self._schema_.options.tensor_only else unwrap(self, field.name, entry)

    def _absent_value_(self, field: Field) -> Value:
        strict = self._schema_.options.strict
        if strict and not (field.hint.nullable or field.default is None):
            raise self._not_set_(field)
        return None

    def _admit_undeclared_(self, key: str, route: Route) -> None:
        schema = self._schema_
        if route is not Route.ADOPT or schema.options.strict:
            raise schema.unknown(key)
        if key not in self._keys_():
            deprecations.undeclared_key(schema.name, key, errors.suggestion(key, schema.fields))

    @classmethod
    def _may_lack_(cls, field: Field) -> builtins.bool:
        return field.hint.nullable

    def _unset_fields_(self) -> list[str]:
        keys, schema = self._keys_(), self._schema_
        settle(type(self))
        strict = schema.options.strict
        return [
            n for n, f in schema.fields.items() if n not in keys and (f.hint.nullable or not strict)
        ]

    def _present_(self, key: str, entry: Entry | None, default: Value) -> Value:
        if entry is None:
            return None if key in self._unset_fields_() else default
        if key in self._schema_.fields and not self._schema_.options.tensor_only:
            return self._field_value_(key, entry)
        return unwrap(self, key, entry)


def _is_leaf(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and value._is_leaf_


def _one_of(name: str, value: Value, alias: str, other: Value) -> Value:
    if (value is NO_DEFAULT) == (other is NO_DEFAULT):
        raise TypeError(f"Pass exactly one of {name} and {alias}, which mean the same.")
    return other if value is NO_DEFAULT else value


class TensorClass(TensorClassBase):
    """A dataclass of tensors that share their leading dimensions, and that acts like one tensor.

    Annotate the fields in a subclass. Its constructor takes them, and then the keywords
    `batch_size`, `device`, `names` and `lock`. Options are class keywords, as in
    `class Batch(TensorClass, strict=True)`, and the flags may be written `TensorClass["strict"]`.

    Options:
        strict: Check values, dtypes and shapes against the annotations, and convert nothing.
        autocast: Convert each value to the class that its field is annotated with.
        nocast: Keep Python numbers and NumPy arrays as they are.
        tensor_only: Allow only tensors and containers in the annotations.
        frozen: Refuse assignments, and lock each instance.
        shadow: Let fields take the names of members, such as `sum` or `device`.
        skip_post_init_on_rebuild: Run `__post_init__` only on data that comes from outside.
        kw_only: Take the fields of this class by keyword only.
        cast_filter: The default `cast_filter` of `to` and the dtype methods.
        init, order, unsafe_hash, match_args, eq, slots: As for a dataclass. `==` always compares
            element by element, and with `eq` its result is true if all elements are equal.
    """

    _schema_: ClassVar[Schema] = Schema("TensorClass", options.Options())
    _given_: ClassVar[Mapping[str, Value]] = {}

    def __init_subclass__(cls, **keywords: Value) -> None:
        given = builder.split_options(cls, keywords, options.Options._fields)
        super().__init_subclass__(**keywords)
        cls._given_ = given
        try:
            cls._define_(given)
        except (TypeError, AttributeError) as error:
            if not any(getattr(base, "_decorated_", False) for base in cls.__bases__):
                raise
            builder.postpone(cls, error)

    @classmethod
    def _define_(cls, given: Mapping[str, Value]) -> None:
        builder.define(cls, TensorClass, given)
        chosen = cls._schema_.options
        options.check_exclusive(chosen)
        cls._cast_filter_ = chosen.cast_filter and staticmethod(chosen.cast_filter)

    def __class_getitem__(cls, item: object) -> object:
        return builder.with_flags(cls, item, options.FLAGS)

    def __init__(self, *args: Value, **kwargs: Value) -> None:
        builder.init_of_root(self, args, kwargs)

    def __getattr__(self, name: str) -> Value:
        return attributes.missing_attribute(self, name)

    __setattr__ = attributes.set_attribute

    def __setitem__(self, index: Value, value: Value) -> None:
        if type(value) is not type(self) and isinstance(value, TensorClassBase):
            _check_compatible(self, value)
        TensorCollection.__setitem__(self, index, value)

    def __delattr__(self, name: str) -> None:
        if self._schema_.options.frozen:
            raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")
        if name[:1] != "_" and not hasattr(type(self), name) and name not in vars(self):
            raise self._schema_.unknown(name, "delete")
        object.__delattr__(self, name)


def _check_compatible(rows: Typed, value: Typed) -> None:
    """Rows of an unrelated class with other fields would leave some stale, and add others."""
    own, given = rows._schema_, value._schema_
    is_related = isinstance(rows, type(value)) or isinstance(value, type(rows))
    if not is_related and own.fields.keys() != given.fields.keys():
        raise FieldTypeError(
            f"Cannot write a {given.name}, with fields {errors.listing(given.fields)}, into the "
            f"rows of a {own.name}, with {errors.listing(own.fields)}. To write the fields that "
            "they share, pass value.select(...).to_tensordict()."
        )


builder.exempt_from_type_checks(TensorClass)
