"""Gathering the fields of a class: those of its bases, and those of its own body."""

from __future__ import annotations

import sys
import typing
from collections.abc import Iterator
from types import FrameType

from tensordict._typed import hints
from tensordict._typed.define import declarations
from tensordict._typed.hints import Annotation
from tensordict._typed.schema import Field, Schema, module_of


def collect(cls: type, schema: Schema, annotations: dict[str, Annotation]) -> None:
    """Fill a schema with the fields of the bases of `cls`, and then with its own."""
    arguments = schema.arguments
    for base in reversed(cls.__mro__[1:]):
        own = base.__dict__
        if "_schema_" in own:
            arguments.update(own["_schema_"].arguments)
        elif "__dataclass_fields__" in own:
            arguments.update(_borrowed(base))
    if schema.options.strict:
        for given in _type_arguments(cls):
            arguments.update({name: field.specialised(given) for name, field in arguments.items()})
    for name in schema.body.keys() & arguments.keys() - annotations.keys():
        # A new default needs no new annotation. A property takes the place of the field's own.
        if not hasattr(schema.body[name], "__get__"):
            annotations[name] = arguments[name].declared.type
    frame, options = _class_statement(cls), schema.options
    declared = declarations.declare(annotations, schema.body, module_of(cls), options.kw_only)
    for name, declaration in declared.items():
        arguments[name] = Field(declaration, cls, not (options.kw_only and declaration.kw_only))
        arguments[name].resolve(frame, options.strict or not options.autocast)
    for name, field in list(arguments.items()):
        kind = declarations.kind_of(field.declared)
        if kind is declarations.CLASS_VAR:
            del arguments[name]
        else:
            (schema.fields if kind is declarations.FIELD else schema.init_vars)[name] = field
    schema.take_stock()


def _type_arguments(cls: type) -> Iterator[dict[object, Annotation]]:
    """What the class statement gives to the type variables of each generic base."""
    for base in vars(cls).get("__orig_bases__", ()):
        variables = getattr(hints.origin_of(base), "__parameters__", ())
        if all(isinstance(variable, typing.TypeVar) for variable in variables):
            yield dict(zip(variables, typing.get_args(base), strict=False))


def _borrowed(base: type) -> dict[str, Field]:
    """The fields of a base that is a plain dataclass."""
    fields = {}
    for name, declared in vars(base)["__dataclass_fields__"].items():
        owner = next((c for c in base.__mro__ if name in hints.own_annotations(c)), base)
        fields[name] = Field(declared, owner, not declared.kw_only)
        fields[name].resolve()
    return fields


def _class_statement(cls: type) -> FrameType | None:
    """The frame in which `cls` is being defined.

    A class inside a function may name that function's variables in a string annotation, and Python
    keeps no other way to them. They are read once, here, while the class statement runs.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_globals.get("__name__") != cls.__module__
        or frame.f_code.co_name in ("__init_subclass__", "__new__")
    ):
        frame = frame.f_back
    return frame
