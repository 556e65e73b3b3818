"""`@dispatch`, which lets a function that takes a tensordict be called with tensors.

The decorator is annotated as the identity, so that overrides and calls with a tensordict are
checked as written. The plugin marks the function, and loosens only the calls with tensors.
"""

from __future__ import annotations

from typing import Final

from mypy.nodes import ARG_STAR, ARG_STAR2, Decorator, SymbolNode
from mypy.plugin import FunctionContext, FunctionSigContext, MethodContext, MethodSigContext
from mypy.types import AnyType, CallableType, NoneType, Type, TypeOfAny, get_proper_type

from tensordict_mypy_plugin import internals, names, schema

# An extra attribute of the function's type. Unlike its decorators, that is kept in mypy's cache.
_MARK: Final = "tensordict: dispatched"


def mark(ctx: FunctionContext | MethodContext) -> Type:
    """Return the decorated function, marked. Older releases of mypy see an instance instead."""
    given = [typ for types in ctx.arg_types for typ in types]
    function = get_proper_type(given[0]) if given else None
    if not isinstance(function, CallableType):
        return ctx.default_return_type
    return function.copy_modified(
        fallback=function.fallback.copy_with_extra_attr(_MARK, NoneType())
    )


def is_marked(node: SymbolNode | None) -> bool:
    """Whether a definition is a function under `@dispatch`."""
    function = get_proper_type(node.var.type) if isinstance(node, Decorator) else None
    extra = function.fallback.extra_attrs if isinstance(function, CallableType) else None
    return extra is not None and _MARK in extra.attrs


def signature(ctx: FunctionSigContext | MethodSigContext) -> CallableType:
    """Accept any arguments if the first is a tensor, or if all are keywords."""
    default = ctx.default_signature
    if "tensordict" not in default.arg_names:
        return default
    given = ctx.args[default.arg_names.index("tensordict")]
    if given and not schema.derives_from(internals.peek_type(ctx.api, given[0]), names.TENSOR):
        return default
    anything = AnyType(TypeOfAny.special_form)
    return default.copy_modified(
        arg_types=[anything, anything],
        arg_kinds=[ARG_STAR, ARG_STAR2],
        arg_names=[None, None],
        ret_type=anything,
        variables=[],
    )
