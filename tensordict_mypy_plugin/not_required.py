"""`NotRequired[T]` on a field of a `TypedTensorDict`. mypy allows it in a `TypedDict` only."""

from __future__ import annotations

from typing import Final

from mypy.nodes import AssignmentStmt, CastExpr, Expression, StrExpr, TempNode
from mypy.plugin import AnalyzeTypeContext
from mypy.types import AnyType, Type, TypeOfAny

from tensordict_mypy_plugin import internals, names

_STAND_IN: Final = "tensordict: not required"


def analyze(ctx: AnalyzeTypeContext, fullname: str) -> Type:
    """Read such a field as one of type `T` that has a default. Leave any other use to mypy."""
    owner = internals.current_class_body(ctx.api)
    statement = internals.current_statement(ctx.api)
    if (
        owner is None
        or not owner.has_base(names.TYPED_TENSORDICT)
        or not isinstance(statement, AssignmentStmt)
        or not statement.new_syntax
        or len(ctx.type.args) != 1
    ):
        return internals.analyze_special_form(ctx.api, ctx.type, fullname)
    if isinstance(statement.rvalue, TempNode):
        # The dataclass transform takes any right-hand side for a default. This one fits any type.
        statement.rvalue = CastExpr(StrExpr(_STAND_IN), AnyType(TypeOfAny.special_form))
        statement.rvalue.set_line(statement)
    return ctx.api.analyze_type(ctx.type.args[0])


def is_stand_in(default: Expression) -> bool:
    """Whether a default is the one that `analyze` gave to a field."""
    inner = default.expr if isinstance(default, CastExpr) else None
    return isinstance(inner, StrExpr) and inner.value == _STAND_IN
