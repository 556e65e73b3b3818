"""What the plugin knows of a typed container: its root, its flags and its fields."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, Literal, NamedTuple, TypeAlias

from mypy.expandtype import expand_self_type, expand_type_by_instance
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import Expression, TypeInfo, Var
from mypy.plugin import CheckerPluginInterface, ClassDefContext
from mypy.plugins.common import add_attribute_to_class
from mypy.subtypes import find_member, is_subtype
from mypy.types import (
    CallableType,
    Instance,
    LiteralType,
    NoneType,
    ProperType,
    Type,
    TypeVarType,
    UnionType,
    flatten_nested_unions,
    get_proper_type,
    get_proper_types,
)

from tensordict_mypy_plugin import internals, names

# Notes on a class are kept in the types of members that no program can spell. Unlike `metadata`,
# members are inherited, and the daemon notices when they change.
_NOTE: Final = "__tensordict-"

Default: TypeAlias = Literal["required", "none", "value", "factory"]
"""The default of a field. "none" is `None`, or the lack of a value that `NotRequired` allows."""


class Field(NamedTuple):
    """A field, with the type arguments of the instance filled in."""

    name: str
    type: Type
    may_be_absent: bool
    """Whether a valid instance may lack the key, so that `get` returns its default."""
    is_required: bool
    """Whether the constructor must be given it."""

    @property
    def stored_type(self) -> Type:
        """The type of the entry if there is one. An optional field that is None has no entry."""
        return UnionType.make_union(alternatives(self.type)) if self.may_be_absent else self.type

    @property
    def accepted_type(self) -> Type:
        """What may be written to the field. `PerRow` says so in its `__set__`."""
        declared = get_proper_type(self.type)
        if isinstance(declared, Instance) and declared.type.get("__set__"):
            setter = get_proper_type(find_member("__set__", declared, declared))
            if isinstance(setter, CallableType) and setter.arg_types:
                return setter.arg_types[-1]
        return self.type


def root_of(info: TypeInfo) -> str | None:
    """The name of the typed container that a class derives from, if any."""
    return next((base.fullname for base in info.mro if base.fullname in names.ROOTS), None)


def is_library(info: TypeInfo) -> bool:
    """Whether a class belongs to tensordict rather than to its user."""
    return info.fullname.startswith(names.LIBRARY_PREFIXES)


def as_instance(typ: Type) -> Instance | None:
    """A type as an instance of a class. A type variable stands for its bound."""
    proper = get_proper_type(typ)
    if isinstance(proper, TypeVarType):
        proper = get_proper_type(proper.upper_bound)
    return proper if isinstance(proper, Instance) else None


def derives_from(typ: Type, base: str) -> bool:
    """Whether the values of a type are instances of the class with that qualified name."""
    instance = as_instance(typ)
    return instance is not None and instance.type.has_base(base)


def store_flags(ctx: ClassDefContext, flags: Iterable[str]) -> None:
    """Record the flags of the class being defined."""
    _write_note(ctx, "flags", " ".join(sorted(flags)))


def flags_of(info: TypeInfo) -> set[str]:
    """The flags of a class, the inherited ones included."""
    return set(_read_note(info, "flags").split())


def store_default(ctx: ClassDefContext, field: str, default: Default) -> None:
    """Record what kind of default a field of the class being defined has."""
    _write_note(ctx, f"default-{field}", default)


def _write_note(ctx: ClassDefContext, topic: str, text: str) -> None:
    literal = LiteralType(text, ctx.api.named_type("builtins.str"))
    add_attribute_to_class(
        ctx.api, ctx.cls, _NOTE + topic, literal, is_classvar=True, overwrite_existing=True
    )


def _read_note(info: TypeInfo, topic: str) -> str:
    symbol = info.get(_NOTE + topic)
    literal = get_proper_type(symbol.type) if symbol else None
    return str(literal.value) if isinstance(literal, LiteralType) else ""


def _may_be_absent(info: TypeInfo, field: str) -> bool:
    """Whether a TypedTensorDict leaves out the key of a field that it is not given."""
    default = _read_note(info, f"default-{field}")
    return default == "none" or (default == "value" and "strict" not in flags_of(info))


def fields_of(api: CheckerPluginInterface, instance: Instance) -> dict[str, Field]:
    """The fields of a typed container. Any other class has none."""
    info = instance.type
    # A base that mypy cannot see may declare any field.
    if root_of(info) is None or info.fallback_to_any:
        return {}
    fields = {}
    for attribute in info.metadata.get("dataclass", {}).get("attributes", ()):
        symbol = info.get(attribute["name"])
        is_argument_only = attribute["alias"] is not None or attribute["is_init_var"]
        if is_argument_only or symbol is None or not isinstance(symbol.node, Var):
            continue
        var = symbol.node
        if var.type is not None:
            owner = map_instance_to_supertype(instance, var.info)
            typ = expand_type_by_instance(expand_self_type(var, var.type, instance), owner)
            is_required = attribute["is_in_init"] and not attribute["has_default"]
            fields[var.name] = Field(var.name, typ, _may_be_absent(info, var.name), is_required)
    topics = ("flags", *(f"default-{name}" for name in fields))
    internals.depend_on_fields(api, info, [_NOTE + topic for topic in topics])
    return fields


def accepts(api: CheckerPluginInterface, field: Field, value: Expression, typ: Type) -> bool:
    """Whether a value may be written to a field."""
    expected = field.accepted_type
    if is_subtype(typ, expected) or (derives_from(typ, names.NON_TENSOR) and is_plain(expected)):
        return True
    # The type of a display, such as `[1, 2]`, depends on what is expected of it.
    return is_subtype(internals.peek_type(api, value, expected), expected)


def is_text(typ: Type) -> bool:
    """Whether a value of this type is a string, or a tuple of unknown length that may hold one."""
    proper = get_proper_type(typ)
    instance = proper.fallback if isinstance(proper, LiteralType) else as_instance(proper)
    return instance is not None and any(map(instance.type.has_base, names.KEY_CLASSES))


def is_plain(typ: Type) -> bool:
    """Whether a field of this type can hold something other than a tensor or a container."""
    return any(
        not (derives_from(item, names.TENSOR) or derives_from(item, names.COLLECTION))
        for item in alternatives(typ)
    )


def alternatives(typ: Type) -> list[ProperType]:
    """The members of a union but None, or else the type alone."""
    items = get_proper_types(flatten_nested_unions([typ]))
    return [item for item in items if not isinstance(item, NoneType)]
