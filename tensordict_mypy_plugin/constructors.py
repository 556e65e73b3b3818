"""The calls of a constructor that `dataclass_transform` cannot describe."""

from __future__ import annotations

from typing import NamedTuple

from mypy.nodes import (
    ARG_NAMED,
    ARG_NAMED_OPT,
    ARG_POS,
    ARG_STAR2,
    ArgKind,
    CallExpr,
    Expression,
    IndexExpr,
    RefExpr,
    TypeInfo,
)
from mypy.plugin import FunctionSigContext
from mypy.subtypes import is_same_type
from mypy.types import AnyType, CallableType, Type, TypeOfAny

from tensordict_mypy_plugin import names, schema


class _Parameter(NamedTuple):
    name: str | None
    kind: ArgKind
    type: Type


def signature(ctx: FunctionSigContext, info: TypeInfo, root: str) -> CallableType:
    """Adjust the signature of a typed container's constructor to the call at hand."""
    default = ctx.default_signature
    parameters = [
        _Parameter(name, kind, _widen_for_wrapper(typ, given))
        for name, kind, typ, given in zip(
            default.arg_names, default.arg_kinds, default.arg_types, ctx.args, strict=True
        )
    ]
    parameters = _with_each_keyword_once(parameters, _keywords(info, root))
    call = ctx.context
    if root == names.TYPED_TENSORDICT and isinstance(call, CallExpr) and ARG_POS in call.arg_kinds:
        parameters = _from_mapping(ctx, parameters)
    return default.copy_modified(
        arg_names=[parameter.name for parameter in parameters],
        arg_kinds=[parameter.kind for parameter in parameters],
        arg_types=[parameter.type for parameter in parameters],
    )


def _widen_for_wrapper(typ: Type, given: list[Expression]) -> Type:
    """Let `label=MetaData("cfg")` pass: the wrapper only says how a plain value is stored."""
    if len(given) != 1 or not isinstance(given[0], CallExpr):
        return typ
    callee = given[0].callee
    callee = callee.base if isinstance(callee, IndexExpr) else callee
    cls = callee.node if isinstance(callee, RefExpr) else None
    is_wrapper = isinstance(cls, TypeInfo) and cls.has_base(names.NON_TENSOR)
    return AnyType(TypeOfAny.special_form) if is_wrapper and schema.is_plain(typ) else typ


def _keywords(info: TypeInfo, root: str) -> list[_Parameter]:
    """`batch_size` and the other keywords that the stubs declare as pseudo-fields."""
    root_info = next(base for base in info.mro if base.fullname == root)
    return [
        _Parameter(attribute["alias"], ARG_NAMED_OPT, typ)
        for attribute in root_info.metadata["dataclass"]["attributes"]
        if (typ := root_info.names[attribute["name"]].type) is not None
    ]


def _with_each_keyword_once(
    parameters: list[_Parameter], keywords: list[_Parameter]
) -> list[_Parameter]:
    """Add the keywords to a custom `__init__`, and drop those whose name a field has taken."""
    if any(parameter.kind == ARG_STAR2 for parameter in parameters):
        return parameters
    own = [
        parameter
        for parameter in parameters
        if not any(_is_same(parameter, keyword) for keyword in keywords)
    ]
    taken = {parameter.name for parameter in own}
    return own + [keyword for keyword in keywords if keyword.name not in taken]


def _is_same(left: _Parameter, right: _Parameter) -> bool:
    return (
        left.name == right.name and left.kind == right.kind and is_same_type(left.type, right.type)
    )


def _from_mapping(ctx: FunctionSigContext, parameters: list[_Parameter]) -> list[_Parameter]:
    """The form `State({...}, batch_size=...)`, whose mapping may hold any of the fields."""
    if any(parameter.kind.is_positional(star=True) for parameter in parameters):
        return parameters
    anything = AnyType(TypeOfAny.special_form)
    mapping = ctx.api.named_generic_type("typing.Mapping", [anything, anything])
    return [_Parameter(None, ARG_POS, mapping)] + [
        parameter._replace(kind=ARG_NAMED_OPT) if parameter.kind == ARG_NAMED else parameter
        for parameter in parameters
    ]
