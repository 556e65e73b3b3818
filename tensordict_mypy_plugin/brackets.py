"""The bracket form, `TensorClass["frozen", "nocast"]`.

It is analysed as the class itself, with the flags as extra attributes of that one type. mypy keeps
those through aliases, its cache and the daemon, so a subclass finds them on its bases.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from mypy.nodes import AssignmentStmt, ClassDef, Expression, IndexExpr, StrExpr, TupleExpr, TypeInfo
from mypy.plugin import AnalyzeTypeContext
from mypy.types import Instance, NoneType, RawExpressionType, Type, UnboundType

from tensordict_mypy_plugin import codes, internals, names

# Text that starts with this parses as no type, and names no attribute that a program can spell.
_MARK: Final = "tensordict flag: "


def analyze(ctx: AnalyzeTypeContext, info: TypeInfo, root: str) -> Type:
    """Analyse a reference to a typed container that is not generic."""
    result = Instance(info, [], ctx.type.line, ctx.type.column)
    if not ctx.type.args:
        return result
    flags = set(_read_flags(ctx, info, root))
    if conflict := describe_conflict(flags, root):
        ctx.api.fail(conflict, ctx.context, code=codes.OPTION)
        flags -= names.CAST_FLAGS
    _keep_strings_from_lookup(ctx)
    for flag in sorted(flags):
        result = result.copy_with_extra_attr(_MARK + flag, NoneType())
    return result


def flags_on(base: Instance) -> set[str]:
    """The flags that stood in brackets behind a base class."""
    attributes = base.extra_attrs.attrs if base.extra_attrs else ()
    return {name.removeprefix(_MARK) for name in attributes if name.startswith(_MARK)}


def describe_conflict(flags: set[str], root: str) -> str | None:
    """The error message for flags that exclude each other, if there are any."""
    casts = sorted(flags & names.CAST_FLAGS)
    if len(casts) < 2 or root != names.TENSOR_CLASS:
        return None
    return "Class options " + " and ".join(f'"{flag}"' for flag in casts) + " exclude each other"


def describe_unknown(option: str, known: frozenset[str]) -> str:
    """The error message for an option that does not exist."""
    return f'Unknown class option "{option}"{codes.suggestion(option, known)}'


def _read_flags(ctx: AnalyzeTypeContext, info: TypeInfo, root: str) -> Iterator[str]:
    for argument in ctx.type.args:
        flag = _string_of(argument)
        if flag is None:
            problem = (
                f'"{info.name}" takes no type arguments, and its class options must be string '
                "literals for mypy to read them"
            )
        elif flag in names.KEYWORD_OPTIONS[root]:
            problem = f'Class option "{flag}" must be given as a class keyword'
        elif flag not in names.FLAGS[root]:
            problem = describe_unknown(flag, names.FLAGS[root])
        else:
            yield flag
            continue
        ctx.api.fail(problem, ctx.context, code=codes.OPTION)


def _string_of(argument: Type) -> str | None:
    if isinstance(argument, UnboundType):
        return argument.original_str_expr
    if isinstance(argument, RawExpressionType) and isinstance(argument.literal_value, str):
        return argument.literal_value.removeprefix(_MARK)
    return None


def _keep_strings_from_lookup(ctx: AnalyzeTypeContext) -> None:
    """Stop mypy from taking the flags for forward references.

    It searches them for type variables before it asks a plugin. A name that it does not find is
    an error, or postpones the class to the last pass, when it is too late for those that need it.
    So the strings are marked for the passes to come.
    """
    arguments = list(ctx.type.args)
    for position, argument in enumerate(arguments):
        if isinstance(argument, UnboundType) and argument.original_str_expr:
            internals.retract_undefined_name(ctx.api, argument)
            text = _MARK + argument.original_str_expr
            arguments[position] = RawExpressionType(text, "builtins.str", argument.line)
    ctx.type.args = tuple(arguments)
    # Bases and aliases are expressions, which each pass turns into types anew.
    for item in _bracketed_expressions(ctx):
        if isinstance(item, StrExpr) and not item.value.startswith(_MARK):
            item.value = _MARK + item.value


def _bracketed_expressions(ctx: AnalyzeTypeContext) -> list[Expression]:
    statement = internals.current_statement(ctx.api)
    candidates: list[Expression] = []
    if isinstance(statement, ClassDef):
        candidates = statement.base_type_exprs
    elif isinstance(statement, AssignmentStmt):
        candidates = [statement.rvalue]
    place = (ctx.type.line, ctx.type.column)
    for candidate in candidates:
        if isinstance(candidate, IndexExpr) and (candidate.line, candidate.column) == place:
            index = candidate.index
            return index.items if isinstance(index, TupleExpr) else [index]
    return []
