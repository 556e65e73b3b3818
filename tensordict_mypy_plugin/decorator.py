"""`@tensorclass`, which makes its class a subclass of `TensorClass` at run time as well."""

from __future__ import annotations

from mypy.mro import MroError, calculate_mro
from mypy.nodes import ARG_STAR2, CallExpr, TypeInfo
from mypy.plugin import ClassDefContext
from mypy.types import Instance

from tensordict_mypy_plugin import classes, codes, names


def add_base(ctx: ClassDefContext) -> None:
    """Give a decorated class the base `TensorClass`, and then treat it as any subclass."""
    info = ctx.cls.info
    base = ctx.api.named_type_or_none(names.TENSOR_CLASS)
    if base is None:
        if not ctx.api.final_iteration:
            ctx.api.defer()
        return
    if not info.has_base(names.TENSOR_CLASS) and not _inherit(info, base):
        message = f'"{info.name}" cannot become a tensorclass, because of its base classes'
        ctx.api.fail(message, ctx.reason, code=codes.OPTION)
        return
    if isinstance(ctx.reason, CallExpr) and ARG_STAR2 in ctx.reason.arg_kinds:
        message = "mypy cannot read class options that are passed with **; spell them out"
        ctx.api.fail(message, ctx.reason, code=codes.OPTION)
    classes.configure(ctx)


def skip_second_transform(ctx: ClassDefContext) -> bool:
    """Do nothing: the new base already brings the dataclass transform, keywords included."""
    return True


def _inherit(info: TypeInfo, base: Instance) -> bool:
    """Append a base to a class. Return whether that was possible."""
    is_special = info.is_enum or info.is_protocol or info.tuple_type or info.typeddict_type
    if is_special or info.has_base(names.COLLECTION):
        return False
    bases, mro = info.bases, info.mro
    info.bases = [old for old in bases if old.type.fullname != "builtins.object"] + [base]
    info.mro = []
    try:
        calculate_mro(info)
    except MroError:
        info.bases, info.mro = bases, mro
        return False
    info.metaclass_type = info.calculate_metaclass_type()
    return True
