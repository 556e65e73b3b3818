"""Keys whose value mypy knows, and the fields that they lead to."""

from __future__ import annotations

import itertools
from typing import NamedTuple, TypeAlias

from mypy.plugin import CheckerPluginInterface
from mypy.subtypes import is_subtype
from mypy.types import Instance, LiteralType, NoneType, TupleType, Type, UnionType, get_proper_type

from tensordict_mypy_plugin import codes, names, schema
from tensordict_mypy_plugin.schema import Field

KeyPath: TypeAlias = tuple[str, ...]


class Found(NamedTuple):
    """A key that leads to a field of `owner`."""

    owner: Instance
    field: Field
    is_under_optional: bool = False


class Missing(NamedTuple):
    """A key that leads nowhere."""

    message: str
    is_storable: bool
    """Whether a write would succeed all the same, as on a TypedTensorDict that is not strict."""


def paths_of(key: Type) -> list[KeyPath]:
    """The keys, flattened, that a value of this type can be. Empty unless all are known."""
    proper = get_proper_type(key)
    if isinstance(proper, Instance) and proper.last_known_value is not None:
        proper = proper.last_known_value
    if isinstance(proper, LiteralType) and proper.fallback.type.fullname == "builtins.str":
        return [(str(proper.value),)]
    if isinstance(proper, UnionType):
        choices = [paths_of(item) for item in proper.items]
        return list(itertools.chain.from_iterable(choices)) if all(choices) else []
    if isinstance(proper, TupleType) and proper.items:
        parts = [paths_of(item) for item in proper.items]
        return [sum(combination, ()) for combination in itertools.product(*parts)]
    return []


def follow(api: CheckerPluginInterface, owner: Instance, path: KeyPath) -> Found | Missing | None:
    """Find the field at a path. None if the path enters a container with no declared fields."""
    fields = schema.fields_of(api, owner)
    if not fields:
        return None
    name, rest = path[0], path[1:]
    if name not in fields:
        message = f'"{owner.type.name}" has no field "{name}"{codes.suggestion(name, fields)}'
        is_open = "strict" not in schema.flags_of(owner.type)
        return Missing(message, is_open and owner.type.has_base(names.TYPED_TENSORDICT))
    return _descend(api, owner, fields[name], rest) if rest else Found(owner, fields[name])


def _descend(
    api: CheckerPluginInterface, owner: Instance, field: Field, rest: KeyPath
) -> Found | Missing | None:
    choices = schema.alternatives(field.type)
    child = schema.as_instance(choices[0]) if len(choices) == 1 else None
    if child is None:
        return None
    if child.type.has_base(names.TENSOR):
        message = (
            f'Field "{field.name}" of "{owner.type.name}" is a tensor and has no key "{rest[0]}"'
        )
        return Missing(message, is_storable=False)
    result = follow(api, child, rest)
    if isinstance(result, Found) and (field.may_be_absent or is_subtype(NoneType(), field.type)):
        return result._replace(is_under_optional=True)
    return result
