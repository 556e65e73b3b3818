"""`Next(**state, y=y)`. To mypy, `state` is a mapping that fills any parameter with anything."""

from __future__ import annotations

from mypy.expandtype import expand_type_by_instance
from mypy.maptype import map_instance_to_supertype
from mypy.messages import format_type_distinctly
from mypy.nodes import ARG_STAR2, CallExpr, Expression, FuncDef, MemberExpr
from mypy.plugin import FunctionContext
from mypy.subtypes import is_subtype
from mypy.typeops import bind_self
from mypy.types import CallableType, Instance, Type

from tensordict_mypy_plugin import codes, internals, names, paths, schema
from tensordict_mypy_plugin.schema import Field


def check(ctx: FunctionContext) -> Type:
    """Match the fields of each unpacked TypedTensorDict with a constructor's parameters."""
    call, target = ctx.context, schema.as_instance(ctx.default_return_type)
    if isinstance(call, CallExpr) and ARG_STAR2 in call.arg_kinds and target is not None:
        mappings = (names.TYPED_TENSORDICT,)
        unpacked = {
            argument: fields
            for argument, kind in zip(call.args, call.arg_kinds, strict=True)
            if kind == ARG_STAR2 and (fields := fields_left(ctx, argument, mappings)) is not None
        }
        if unpacked and (init := _init_signature(target)):
            _match(ctx, target.type.name, init, unpacked)
    return ctx.default_return_type


def _init_signature(target: Instance) -> CallableType | None:
    """The signature of `__init__` without `self`, unless it is overloaded."""
    method = target.type.get_method("__init__")
    if not isinstance(method, FuncDef) or not isinstance(method.type, CallableType):
        return None
    owner = map_instance_to_supertype(target, method.info)
    return expand_type_by_instance(bind_self(method.type, target), owner)


def fields_left(
    ctx: FunctionContext, argument: Expression, roots: tuple[str, ...]
) -> list[Field] | None:
    """The fields of an argument that derives from one of `roots`. None if they are not known."""
    if isinstance(argument, CallExpr) and isinstance(argument.callee, MemberExpr):
        method = argument.callee.name
        if method in ("select", "exclude"):
            return _filter(ctx, fields_left(ctx, argument.callee.expr, roots), method, argument)
    source = schema.as_instance(internals.peek_type(ctx.api, argument))
    if source is None or schema.root_of(source.type) not in roots:
        return None
    return list(schema.fields_of(ctx.api, source).values()) or None


def _filter(
    ctx: FunctionContext, fields: list[Field] | None, method: str, call: CallExpr
) -> list[Field] | None:
    """The fields left by `select` or `exclude`, whose result has the class but not all its keys."""
    keys = [
        paths.paths_of(internals.peek_type(ctx.api, key)) if not kind.is_star() else []
        for key, kind in zip(call.args, call.arg_kinds, strict=True)
        if not kind.is_named()
    ]
    if fields is None or any(len(choices) != 1 for choices in keys):
        return None
    if method == "select":
        return [field for field in fields if any(path[0] == field.name for (path,) in keys)]
    return [field for field in fields if [(field.name,)] not in keys]


def _match(
    ctx: FunctionContext, target: str, init: CallableType, unpacked: dict[Expression, list[Field]]
) -> None:
    given, perhaps_given = _other_arguments(ctx, unpacked)
    problems = []
    for field in (field for fields in unpacked.values() for field in fields):
        parameter = init.argument_by_name(field.name)
        if parameter is None:
            problems.append(f'Unpacked field "{field.name}" is not a field of "{target}"')
        elif field.name in given and not field.may_be_absent:
            problems.append(f'"{target}" gets field "{field.name}" twice; exclude() it first')
        elif not is_subtype(field.stored_type, parameter.typ):
            has, wants = format_type_distinctly(field.type, parameter.typ, options=ctx.api.options)
            problems.append(f'Unpacked field "{field.name}" has type {has}; expected {wants}')
        if not field.may_be_absent:
            given.add(field.name)
    # A mapping in the first place, `State({...})`, may hold any field.
    if None not in given:
        problems += [
            f'Missing field "{name}" in call to "{target}"'
            for name, kind in zip(init.arg_names, init.arg_kinds, strict=True)
            if kind.is_required() and name not in given | perhaps_given
        ]
    for problem in problems:
        ctx.api.fail(problem, ctx.context, code=codes.UNPACK)


def _other_arguments(
    ctx: FunctionContext, unpacked: dict[Expression, list[Field]]
) -> tuple[set[str | None], set[str | None]]:
    """The parameters that the remaining arguments fill for certain, and those that they may."""
    certain: set[str | None] = set()
    possible: set[str | None] = set()
    for name, arguments, kinds in zip(ctx.callee_arg_names, ctx.args, ctx.arg_kinds, strict=True):
        for argument, kind in zip(arguments, kinds, strict=True):
            if argument not in unpacked:
                (possible if kind.is_star() else certain).add(name)
    return certain, possible
