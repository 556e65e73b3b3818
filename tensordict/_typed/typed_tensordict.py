"""`TypedTensorDict`: a tensordict with declared fields."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._containers.base import TensorDictBase
from tensordict._core import deprecations
from tensordict._core.index import normalize
from tensordict._core.node import Entry, Node, Route
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.linked import unwrap
from tensordict._typed import attributes, objects, options
from tensordict._typed.base import Typed, check_source
from tensordict._typed.define import builder
from tensordict._typed.schema import Field, Schema

_FLAGS = ("frozen", "shadow", "strict", *options.CASTING)


class TypedTensorDictBase(Typed, TensorDictBase):  # pyright: ignore[reportIncompatibleVariableOverride]  # A wrapper always has a source.
    """The members of a typed tensordict that type checkers see. Subclass `TypedTensorDict`."""

    __required_keys__: ClassVar[frozenset[str]] = frozenset()
    __optional_keys__: ClassVar[frozenset[str]] = frozenset()
    __expected_keys__: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def from_tensordict(cls, td: TensorCollection, *, check: builtins.bool = True) -> Self:
        """Wrap a tensordict of any backend without a copy. A write to either shows in both.

        Args:
            td: The entries.
            check: Raise TypeError if a required field is missing. Without it, reading such a
                field raises AttributeError.
        """
        source = check_source(cls, td)
        missing = cls._missing_in_(source)
        if check and missing:
            raise TypeError(
                f"{cls.__name__}.from_tensordict() missing required field(s): "
                f"{', '.join(missing)}. To wrap a tensordict that is filled later, pass "
                "check=False."
            )
        return cls._take_in_(source, complete=check)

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
        check: builtins.bool = True,
    ) -> Self:
        """Build an instance from a dict. It keeps undeclared keys, unless the class is strict.

        Args:
            input_dict: The values by key.
            auto_batch_size: Take the longest batch size that the entries share.
            batch_size: The batch size.
            device: The device to move the tensors to.
            batch_dims: The most dimensions that `auto_batch_size` may find. It turns that on.
            names: A name, or None, for each batch dimension.
            check: Warn if a required field is missing or, in a strict class, raise TypeError.
        """
        wanted = LayoutRequest(
            auto_batch_size, batch_dims, device, batch_size, names, size_wins=True
        )
        source = cls._from_items_(input_dict, wanted)
        if check:
            cls._warn_of_missing_(source)
        return cls._take_in_(source, owned=True, complete=check)

    @classmethod
    def _missing_in_(cls, source: Node) -> list[str]:
        return sorted([name for name in cls.__required_keys__ if name not in source._keys_()])

    @classmethod
    def _warn_of_missing_(cls, source: Node) -> None:
        missing = cls._missing_in_(source)
        if missing and not cls._schema_.options.strict:
            deprecations.missing_fields(cls.__name__, missing)

    def _set_attribute_(self, name: str, value: Value) -> None:
        attributes.set_member(self, name, value, private=name[:1] == "_")

    def _convert_(self, field: Field, value: Value, route: Route) -> Value:
        if value is None:
            return None if field.default is None else objects.for_all_rows(None, self._shape_)
        value = self._convert_annotated_(field, value, route)
        return (
            self._convert_strictly_(field, value, route) if self._schema_.options.strict else value
        )

    def _plain_value_(self, field: Field, entry: Node) -> Value:
        if self._schema_.options.strict:
            return unwrap(self, field.name, entry)
        return None if field.default is None and objects.is_none(entry) else entry

    def _absent_value_(self, field: Field) -> Value:
        if not field.has_default:
            raise self._not_set_(field)
        return field.initial(self._schema_.options.strict)

    def _admit_undeclared_(self, key: str, route: Route) -> None:
        if self._schema_.options.strict:
            raise self._schema_.unknown(key)

    @classmethod
    def _may_lack_(cls, field: Field) -> builtins.bool:
        return field.optional and (field.default is not None or field.hint.nullable)

    @classmethod
    def _stores_default_(cls, field: Field) -> builtins.bool:
        return field.factory is not None or (field.has_default and cls._schema_.options.strict)

    def _unset_fields_(self) -> list[str]:
        keys = self._keys_()
        return [n for n, f in self._schema_.fields.items() if f.default is None and n not in keys]

    def _present_(self, key: str, entry: Entry | None, default: Value) -> Value:
        if entry is None:
            return default
        return self._field_value_(key, entry) if key in self._schema_.fields else entry


class TypedTensorDict(TypedTensorDictBase):
    """A tensordict whose class declares its fields, so that checkers and editors know them.

    Annotate the fields in a subclass. Its constructor takes them by keyword, with `batch_size`,
    `device`, `names` and `lock`. A field with a default, or marked `NotRequired`, is optional.
    Options are class keywords, as in `class State(TypedTensorDict, strict=True)`, or flags in
    brackets.

    Options:
        strict: Check values, dtypes and shapes against the annotations, and convert nothing.
        frozen: Lock each instance.
        shadow: Let fields take the names of members, such as `data` or `sum`.
        kw_only: With False, take the fields of this class in order, and no mapping.
        init, order, unsafe_hash, match_args, eq, slots: As for a `TensorClass`.
    """

    _schema_: ClassVar[Schema] = Schema("TypedTensorDict", options.Options())

    def __init_subclass__(cls, **keywords: Value) -> None:
        given = builder.split_options(cls, keywords, (*_FLAGS, "kw_only", *options.OF_DATACLASS))
        super().__init_subclass__(**keywords)
        for option in options.CASTING:
            if given.pop(option, False):
                deprecations.option_without_effect(option)
        builder.define(cls, TypedTensorDict, {"kw_only": True, **given})
        fields = cls._schema_.fields
        cls.__expected_keys__ = frozenset(fields)
        cls.__optional_keys__ = frozenset([name for name, f in fields.items() if f.optional])
        cls.__required_keys__ = cls.__expected_keys__ - cls.__optional_keys__

    def __class_getitem__(cls, item: object) -> object:
        items = item if isinstance(item, tuple) else (item,)
        idle = [flag for flag in items if isinstance(flag, str) and flag in options.CASTING]
        for flag in idle:
            deprecations.option_without_effect(flag)
        rest = tuple([flag for flag in items if flag not in idle])
        return builder.with_flags(cls, rest, _FLAGS) if rest else cls

    def __init__(self, *args: Value, **kwargs: Value) -> None:
        builder.init_of_root(self, args, kwargs)

    def __getitem__(self, index: Value) -> Value:
        source = self._source_
        if type(index) is int:
            return self._wrap_(source._subscript_(normalize(index, source._shape_)))
        entry = source._entries_.get(index) if type(index) is str else None
        if type(entry) is Tensor:
            return entry
        if entry is None:
            return TensorDictBase.__getitem__(self, index)
        value = self._present_(index, entry, None)
        return unwrap(self, index, value) if isinstance(value, Node) and value._is_leaf_ else value

    def __getattr__(self, name: str) -> Value:
        return attributes.missing_attribute(self, name)

    __setattr__ = attributes.set_attribute


builder.exempt_from_type_checks(TypedTensorDict)
