"""`promote(batch, Next, **added)`: the fields of `batch` and the keywords must make a `Next`."""

from __future__ import annotations

from collections.abc import Iterator

from mypy.messages import format_type_distinctly
from mypy.nodes import ARG_NAMED
from mypy.plugin import FunctionContext
from mypy.subtypes import is_subtype
from mypy.types import Instance, NoneType, Type

from tensordict_mypy_plugin import codes, names, schema, unpacking
from tensordict_mypy_plugin.schema import Field


def check(ctx: FunctionContext) -> Type:
    """Report each field that is missing, unknown or of the wrong type."""
    target = schema.as_instance(ctx.default_return_type)
    is_plain_call = len(ctx.args) == 3 and len(ctx.args[0]) == 1
    if target is not None and is_plain_call and (fields := schema.fields_of(ctx.api, target)):
        for problem in _problems(ctx, target, fields):
            ctx.api.fail(problem, ctx.context, code=codes.PROMOTE)
    return ctx.default_return_type


def _problems(ctx: FunctionContext, target: Instance, fields: dict[str, Field]) -> Iterator[str]:
    title = target.type.name
    added = {
        name: (expression, typ)
        for name, kind, expression, typ in zip(
            ctx.arg_names[2], ctx.arg_kinds[2], ctx.args[2], ctx.arg_types[2], strict=True
        )
        if name is not None and kind == ARG_NAMED
    }
    for name, (expression, typ) in added.items():
        if name not in fields:
            yield f'"{title}" has no field "{name}"{codes.suggestion(name, fields)}'
        elif not schema.accepts(ctx.api, fields[name], expression, typ):
            has, wants = format_type_distinctly(typ, fields[name].type, options=ctx.api.options)
            yield f'Value for field "{name}" of "{title}" has type {has}; expected {wants}'
    carried = unpacking.fields_left(ctx, ctx.args[0][0], names.ROOTS)
    for field in carried or ():
        if field.name not in fields:
            yield f'"{title}" has no field "{field.name}"; exclude() it from the batch first'
        elif field.name not in added and not _carries_over(field, fields[field.name]):
            expected = fields[field.name].type
            has, wants = format_type_distinctly(field.type, expected, options=ctx.api.options)
            yield f'Field "{field.name}" of the batch has type {has}; "{title}" expects {wants}'
    # A plain tensordict, or `**mapping`, may hold any field.
    if carried is not None and len(added) == len(ctx.args[2]):
        given = added.keys() | {field.name for field in carried if not field.may_be_absent}
        for field in fields.values():
            if field.is_required and field.name not in given and not _is_none(field, carried):
                yield f'Missing field "{field.name}" in promotion to "{title}"'


def _carries_over(field: Field, into: Field) -> bool:
    return is_subtype(field.stored_type, into.type)


def _is_none(field: Field, carried: list[Field]) -> bool:
    """Whether the batch has the field, at worst as a None that the next class allows."""
    return any(own.name == field.name for own in carried) and is_subtype(NoneType(), field.type)
