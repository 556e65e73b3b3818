"""`batch[index].field = value`: the index makes a new container, and the write ends with it."""

from __future__ import annotations

from mypy.nodes import CallExpr, Context, Expression, IndexExpr, MemberExpr, RefExpr, TypeInfo
from mypy.plugin import AttributeContext, CheckerPluginInterface
from mypy.types import AnyType, TupleType, Type, get_proper_type

from tensordict_mypy_plugin import codes, internals, names, schema


def check_attribute(ctx: AttributeContext) -> Type:
    """Look at one use of a field, which is reported if it assigns to indexed rows."""
    if ctx.is_lvalue and isinstance(ctx.context, MemberExpr):
        name = ctx.context.name
        check(ctx.api, ctx.context, ctx.context.expr, f".{name}")
    return ctx.default_attr_type


def check(api: CheckerPluginInterface, target: Context, holder: Expression, field: str) -> None:
    """Report a write to `target`, a field of `holder`, if that is a selection of rows."""
    index = _row_index(api, holder)
    if index is None:
        return
    # `+=` changes the tensor in place, which reaches the batch unless the index made a copy.
    if not _copies(index) and internals.is_augmented(api, target):
        return
    message = (
        "This write is lost, as indexing makes a new container; index the field instead, as in "
        f"batch{field}[index] = value"
    )
    api.fail(message, target, code=codes.LOST_WRITE)


def _row_index(api: CheckerPluginInterface, expression: Expression) -> Type | None:
    """The type of the index in `batch[index]`, `batch[index].inner` or `batch[index]["inner"]`."""
    if not isinstance(expression, IndexExpr | MemberExpr):
        return None
    parent = expression.base if isinstance(expression, IndexExpr) else expression.expr
    if isinstance(expression, MemberExpr) and not _holds_index(parent):
        return None  # Nearly every write ends here, before any type is inferred.
    if _is_construction(parent):
        return None  # No batch is left behind that could miss the write.
    owner = schema.as_instance(internals.peek_type(api, parent))
    # Only a typed class is known to be indexed so. The rows of a lazy stack are its members.
    if owner is None or schema.root_of(owner.type) is None:
        return None
    if isinstance(expression, IndexExpr):
        getter = owner.type.get_containing_type_info("__getitem__")
        index = internals.peek_type(api, expression.index)
        if getter is None or not schema.is_library(getter):
            return None
        if not (owner.type.has_base(names.TYPED_TENSORDICT) and _may_be_key(index)):
            return index
    return _row_index(api, parent)


def _is_construction(expression: Expression) -> bool:
    callee = expression.callee if isinstance(expression, CallExpr) else None
    return isinstance(callee, RefExpr) and isinstance(callee.node, TypeInfo)


def _holds_index(expression: Expression) -> bool:
    while isinstance(expression, MemberExpr):
        expression = expression.expr
    return isinstance(expression, IndexExpr)


def _parts(index: Type) -> list[Type]:
    found: list[Type] = []
    for choice in schema.alternatives(index):
        found += choice.items if isinstance(choice, TupleType) else [choice]
    return found


def _may_be_key(index: Type) -> bool:
    return any(
        isinstance(get_proper_type(part), AnyType) or schema.is_text(part) for part in _parts(index)
    )


def _copies(index: Type) -> bool:
    return any(
        schema.derives_from(part, base) for part in _parts(index) for base in names.COPYING_INDICES
    )
