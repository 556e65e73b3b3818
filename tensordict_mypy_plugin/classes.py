"""The definition of a typed container: its options, in all three forms, and its fields.

mypy's own dataclass transform builds the constructor afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from mypy.nodes import (
    AssignmentStmt,
    CallExpr,
    ClassDef,
    Expression,
    FloatExpr,
    IntExpr,
    NameExpr,
    StrExpr,
    TempNode,
    TypeInfo,
    Var,
)
from mypy.plugin import ClassDefContext
from mypy.semanal import refers_to_fullname
from mypy.types import Instance, Type, UnionType, get_proper_type

from tensordict_mypy_plugin import brackets, codes, names, not_required, schema

# The options that change what mypy accepts, so that it has to know their values.
_MUST_BE_LITERAL: Final = frozenset({"frozen", "shadow", "kw_only"})
# The options that the dataclass transform reads from the class keywords.
_TRANSFORM_OPTIONS: Final = ("frozen", "kw_only")
_NO_LINE: Final = -1


def configure(ctx: ClassDefContext) -> None:
    """Read and check a class. mypy calls this once for each base, in each of its passes."""
    root = schema.root_of(ctx.cls.info)
    if root is None or ctx.cls.fullname == root:
        return
    _withdraw_keywords(ctx.cls)
    options = _options(ctx, root)
    _inject_keywords(ctx.cls, options)
    schema.store_flags(ctx, options & names.FLAGS[root])
    for statement, var in _declared_fields(ctx.cls):
        _check_name(ctx, statement, var, root, shadow="shadow" in options)
        if root == names.TYPED_TENSORDICT:
            schema.store_default(ctx, var.name, _kind_of_default(statement.rvalue))
        elif "tensor_only" in options:
            _check_tensor_only(ctx, statement, var)


def _options(ctx: ClassDefContext, root: str) -> set[str]:
    """The options that are on."""
    options: set[str] = set()
    for base in ctx.cls.info.bases:
        options |= schema.flags_of(base.type) | brackets.flags_on(base)
    for name, value in _keywords(ctx.cls).items():
        setting = _read_keyword(ctx, root, name, value)
        if setting:
            options.add(name)
        elif setting is False:
            options.discard(name)
    if conflict := brackets.describe_conflict(options, root):
        ctx.api.fail(conflict, ctx.cls, code=codes.OPTION)
        options -= names.CAST_FLAGS
    return options


def _keywords(cls: ClassDef) -> dict[str, Expression]:
    """The keywords of the class statement and of its `@tensorclass(...)`."""
    keywords = {name: value for name, value in cls.keywords.items() if name != "metaclass"}
    for call in cls.decorators:
        if isinstance(call, CallExpr) and refers_to_fullname(call.callee, names.DECORATOR):
            # mypy checks the names against the decorator's signature.
            known = _known_options(names.TENSOR_CLASS) - names.DATACLASS_OPTIONS
            keywords |= {
                name: value
                for name, value in zip(call.arg_names, call.args, strict=True)
                if name is not None and name in known
            }
    return keywords


def _known_options(root: str) -> frozenset[str]:
    return names.FLAGS[root] | names.KEYWORD_OPTIONS[root]


def _read_keyword(ctx: ClassDefContext, root: str, name: str, value: Expression) -> bool | None:
    """Whether a keyword turns an option on or off. None if it does neither, or mypy cannot tell."""
    if name not in _known_options(root):
        if not _takes_own_keywords(ctx.cls.info):
            message = brackets.describe_unknown(name, _known_options(root))
            ctx.api.fail(message, value, code=codes.OPTION)
        return None
    setting = ctx.api.parse_bool(value)
    is_other_literal = isinstance(value, StrExpr | IntExpr | FloatExpr)
    if setting is None and name != "cast_filter" and (name in _MUST_BE_LITERAL or is_other_literal):
        message = f'Class option "{name}" must be a literal True or False for mypy to read it'
        ctx.api.fail(message, value, code=codes.OPTION)
    return setting


def _takes_own_keywords(info: TypeInfo) -> bool:
    """Whether a base of the user's may consume class keywords."""
    return info.fallback_to_any or any(
        "__init_subclass__" in base.names and not schema.is_library(base) for base in info.mro[1:-1]
    )


def _inject_keywords(cls: ClassDef, options: set[str]) -> None:
    """Show the dataclass transform the options that came by brackets, decorator or inheritance."""
    for name in _TRANSFORM_OPTIONS:
        if name in options and name not in cls.keywords:
            true = NameExpr("True")
            true.fullname, true.line = "builtins.True", _NO_LINE
            cls.keywords[name] = true


def _withdraw_keywords(cls: ClassDef) -> None:
    """Undo `_inject_keywords`: the daemon analyses the same statement again when a base changes."""
    for name in _TRANSFORM_OPTIONS:
        if name in cls.keywords and cls.keywords[name].line == _NO_LINE:
            del cls.keywords[name]


def _declared_fields(cls: ClassDef) -> Iterator[tuple[AssignmentStmt, Var]]:
    for statement in cls.defs.body:
        if isinstance(statement, AssignmentStmt) and statement.new_syntax:
            target = statement.lvalues[0]
            var = target.node if isinstance(target, NameExpr) else None
            if isinstance(var, Var) and not var.is_classvar and not _is_argument_only(var.type):
                yield statement, var


def _is_argument_only(typ: Type | None) -> bool:
    proper = get_proper_type(typ)
    return isinstance(proper, Instance) and proper.type.module_name == "dataclasses"


def _kind_of_default(value: Expression) -> schema.Default:
    if isinstance(value, CallExpr) and refers_to_fullname(value.callee, names.FIELD):
        if "default_factory" in value.arg_names:
            return "factory"
        if "default" not in value.arg_names:
            return "required"
        value = value.args[value.arg_names.index("default")]
    if isinstance(value, TempNode):
        return "required"
    is_none = refers_to_fullname(value, "builtins.None") or not_required.is_stand_in(value)
    return "none" if is_none else "value"


def _check_name(
    ctx: ClassDefContext, statement: AssignmentStmt, var: Var, root: str, *, shadow: bool
) -> None:
    """Let a field hide a member of the library if the class has `shadow`, and else report it."""
    owner = next((base for base in ctx.cls.info.mro[1:] if var.name in base.names), None)
    root_info = next(base for base in ctx.cls.info.mro if base.fullname == root)
    if owner is None or owner not in root_info.mro:
        return
    var.allow_incompatible_override = True
    if not shadow and owner.fullname != names.REPLACEABLE_MEMBERS:
        message = (
            f'Field "{var.name}" hides a member of "{root_info.name}"; '
            "rename it, or set the class option shadow=True"
        )
        ctx.api.fail(message, statement, code=codes.FIELD)


def _check_tensor_only(ctx: ClassDefContext, statement: AssignmentStmt, var: Var) -> None:
    declared = get_proper_type(var.type)
    # Not `schema.alternatives`: recursive aliases cannot be expanded this early.
    for item in declared.items if isinstance(declared, UnionType) else [declared]:
        instance = get_proper_type(item)
        if not isinstance(instance, Instance) or instance.type.fallback_to_any:
            continue
        if not any(instance.type.has_base(base) for base in (names.TENSOR, names.COLLECTION)):
            message = (
                f'Field "{var.name}" of a tensor_only class must be a tensor or a container, '
                f'not "{instance.type.name}"'
            )
            ctx.api.fail(message, statement, code=codes.FIELD)
