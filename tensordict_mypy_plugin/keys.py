"""The methods that take keys: a literal key must name a field, and has that field's type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from mypy.messages import format_type_distinctly
from mypy.nodes import ARG_NAMED, ARG_POS, DictExpr, Expression, IndexExpr, NameExpr, TypeInfo
from mypy.plugin import MethodContext
from mypy.typeops import make_simplified_union
from mypy.types import Instance, NoneType, Type

from tensordict_mypy_plugin import codes, internals, lost_writes, names, paths, schema
from tensordict_mypy_plugin.paths import Found, Missing


class _Argument(NamedTuple):
    expression: Expression
    type: Type


def applies(info: TypeInfo, method: str) -> bool:
    """Whether a class is a typed container on which one of `METHODS` is the library's own."""
    root, owner = schema.root_of(info), info.get_containing_type_info(method)
    # The index of a tensorclass is never a key.
    if root is None or (root == names.TENSOR_CLASS and method in ("__getitem__", "__setitem__")):
        return False
    return owner is not None and schema.is_library(owner)


def check(ctx: MethodContext, method: str) -> Type:
    """Check a call of one of `METHODS`, and return its type."""
    owner = schema.as_instance(ctx.type)
    if owner is None or not ctx.args or not applies(owner.type, method):
        return ctx.default_return_type
    return METHODS[method](ctx, owner) or ctx.default_return_type


def _index(ctx: MethodContext, owner: Instance) -> Type | None:
    """`state[key]`, and `pop`."""
    if _argument(ctx, "default"):
        return _get(ctx, owner)
    found = _find(ctx, owner)
    return make_simplified_union([item.field.type for item in found]) if found else None


def _get(ctx: MethodContext, owner: Instance) -> Type | None:
    default = _argument(ctx, "default")
    # With a default, this is how one asks for a field that only a subclass has.
    found = _find(ctx, owner, must_exist=default is None)
    # The further options, such as `as_list`, change the type of the result.
    if not found or sum(map(len, ctx.args)) > (2 if default else 1):
        return None
    types = [item.field.stored_type for item in found]
    if default is not None:
        types.append(default.type)
    elif any(item.field.may_be_absent or item.is_under_optional for item in found):
        types.append(NoneType())
    return make_simplified_union(types)


def _set(ctx: MethodContext, owner: Instance) -> None:
    """`state[key] = value`, and `set`."""
    fields = _find(ctx, owner, writes=True)
    if fields and isinstance(ctx.context, IndexExpr):
        lost_writes.check(ctx.api, ctx.context, ctx.context.base, f'["{fields[0].field.name}"]')
    for found in fields:
        if "frozen" in schema.flags_of(found.owner.type) and not _argument(ctx, "inplace"):
            message = (
                f'Field "{found.field.name}" of the frozen class "{found.owner.type.name}" cannot '
                "be set; use replace() for a copy, or set_() to write in place"
            )
            ctx.api.fail(message, ctx.context, code=codes.FROZEN)
        if len(ctx.args) > 1 and ctx.args[1]:
            _check_value(ctx, found, _Argument(ctx.args[1][0], ctx.arg_types[1][0]))


def _name_fields(ctx: MethodContext, owner: Instance) -> None:
    """A method whose first parameter takes one existing key, or several."""
    strict = _argument(ctx, "strict")
    if strict is None or _is_true(strict.expression):
        _find(ctx, owner, must_exist=_argument(ctx, "default") is None)


def _merge(ctx: MethodContext, owner: Instance) -> None:
    """`replace` and `update`, with keywords or a dict display."""
    for path, value in [*_keyword_entries(ctx), *_display_entries(ctx)]:
        result = paths.follow(ctx.api, owner, path)
        if isinstance(result, Missing):
            _report(ctx, result, writes=True)
        elif result is not None and not _merges_into(value.type, result.field.type):
            _check_value(ctx, result, value)


def _merges_into(value: Type, field: Type) -> bool:
    """Whether a value is a plain mapping whose entries go into a nested container."""
    return (
        schema.derives_from(value, "typing.Mapping")
        and not schema.derives_from(value, names.TYPED_TENSORDICT)
        and any(schema.derives_from(item, names.COLLECTION) for item in schema.alternatives(field))
    )


METHODS: Final[dict[str, Callable[[MethodContext, Instance], Type | None]]] = {
    "__getitem__": _index,
    "pop": _index,
    "get": _get,
    "__setitem__": _set,
    "set": _set,
    "replace": _merge,
    "update": _merge,
    **dict.fromkeys(
        ("select", "exclude", "__delitem__", "del_", "set_", "set_at_", "get_at", "fill_"),
        _name_fields,
    ),
    **dict.fromkeys(("rename_key_", "get_item_shape", "entry_class", "separates"), _name_fields),
}


def _find(
    ctx: MethodContext, owner: Instance, *, must_exist: bool = True, writes: bool = False
) -> list[Found]:
    """Check the keys given for the first parameter. Return their fields, if all are known."""
    results = [
        paths.follow(ctx.api, owner, path)
        for key, kind in zip(ctx.arg_types[0], ctx.arg_kinds[0], strict=True)
        if not kind.is_star()
        for path in paths.paths_of(key)
    ]
    for result in results:
        if isinstance(result, Missing) and must_exist:
            _report(ctx, result, writes=writes)
    found = [result for result in results if isinstance(result, Found)]
    return found if len(found) == len(results) else []


def _report(ctx: MethodContext, missing: Missing, *, writes: bool) -> None:
    code = codes.EXTRA_KEY if writes and missing.is_storable else codes.KEY
    ctx.api.fail(missing.message, ctx.context, code=code)


def _check_value(ctx: MethodContext, found: Found, value: _Argument) -> None:
    if schema.accepts(ctx.api, found.field, value.expression, value.type):
        return
    expected = found.field.accepted_type
    has, wants = format_type_distinctly(value.type, expected, options=ctx.api.options)
    message = (
        f'Value for field "{found.field.name}" of "{found.owner.type.name}" has incompatible '
        f"type {has}; expected {wants}"
    )
    ctx.api.fail(message, ctx.context, code=codes.VALUE)


def _argument(ctx: MethodContext, name: str) -> _Argument | None:
    for parameter, expressions, types in zip(
        ctx.callee_arg_names, ctx.args, ctx.arg_types, strict=True
    ):
        if parameter == name and expressions:
            return _Argument(expressions[0], types[0])
    return None


def _is_true(expression: Expression) -> bool:
    return isinstance(expression, NameExpr) and expression.fullname == "builtins.True"


def _keyword_entries(ctx: MethodContext) -> Iterator[tuple[paths.KeyPath, _Argument]]:
    """The keywords that went to the last parameter, `**kwargs`."""
    for name, kind, expression, typ in zip(
        ctx.arg_names[-1], ctx.arg_kinds[-1], ctx.args[-1], ctx.arg_types[-1], strict=True
    ):
        if name is not None and kind == ARG_NAMED and name != ctx.callee_arg_names[-1]:
            yield (name,), _Argument(expression, typ)


def _display_entries(ctx: MethodContext) -> Iterator[tuple[paths.KeyPath, _Argument]]:
    """The items of dict displays that went to the first parameter."""
    for display, kind in zip(ctx.args[0], ctx.arg_kinds[0], strict=True):
        if kind != ARG_POS or not isinstance(display, DictExpr):
            continue
        for key, value in display.items:
            for path in paths.paths_of(internals.peek_type(ctx.api, key)) if key else ():
                yield path, _Argument(value, internals.peek_type(ctx.api, value))
