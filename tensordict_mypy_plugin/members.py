"""The members of `TensorClass` that the stubs declare as Any, so that fields may replace them."""

from __future__ import annotations

from mypy.plugin import AttributeContext
from mypy.types import Type


def data(ctx: AttributeContext) -> Type:
    """`data` is an instance of the same class, where no field has taken the name."""
    return ctx.default_attr_type if ctx.is_lvalue else ctx.type
