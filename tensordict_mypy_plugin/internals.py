"""Each use of mypy beyond its plugin API. Look here first when a release of mypy breaks a test."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, cast

from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.nodes import Context, Expression, MypyFile, OperatorAssignmentStmt, Statement, TypeInfo
from mypy.plugin import CheckerPluginInterface, TypeAnalyzerPluginInterface
from mypy.semanal import SemanticAnalyzer
from mypy.typeanal import TypeAnalyser
from mypy.types import ProperType, Type, UnboundType, get_proper_type

# The attributes under which a statement holds further statements.
_NESTED_STATEMENTS: Final = (
    *("defs", "func", "items", "impl"),
    *("body", "bodies", "else_body", "handlers", "finally_body"),
)


def _analyzer(api: TypeAnalyzerPluginInterface) -> SemanticAnalyzer | None:
    """The semantic analyzer, unless the checker is the one that reads this type."""
    owner = cast(TypeAnalyser, api).api
    return owner if isinstance(owner, SemanticAnalyzer) else None


def current_statement(api: TypeAnalyzerPluginInterface) -> Statement | None:
    """The statement that holds the type being analysed."""
    analyzer = _analyzer(api)
    return analyzer.statement if analyzer else None


def current_class_body(api: TypeAnalyzerPluginInterface) -> TypeInfo | None:
    """The class in whose body, outside any method, the type being analysed stands."""
    analyzer = _analyzer(api)
    return analyzer.type if analyzer and analyzer.is_class_scope() else None


def analyze_special_form(api: TypeAnalyzerPluginInterface, form: UnboundType, name: str) -> Type:
    """Treat a special form of `typing` as mypy does when no plugin claims it."""
    result = cast(TypeAnalyser, api).try_analyze_special_unbound_type(form, name)
    assert result is not None, f"mypy does not know {name}"
    return result


def retract_undefined_name(api: TypeAnalyzerPluginInterface, name: UnboundType) -> None:
    """Take back the error that mypy gave when it looked a string up as a forward reference."""
    analyzer = _analyzer(api)
    if analyzer is None:
        return
    by_file, file = analyzer.errors.error_info_map, analyzer.errors.file
    kept = [
        error
        for error in by_file.pop(file, [])
        if error.code != errorcodes.NAME_DEFINED
        or error.line != name.line
        or not error.message.startswith(f'Name "{name.name}" is not defined')
    ]
    # An empty list would still count as a file with errors.
    if kept:
        by_file[file] = kept


def peek_type(
    api: CheckerPluginInterface, expression: Expression, expected: Type | None = None
) -> ProperType:
    """Infer an argument apart from its call, whose own check reports the errors."""
    with api.msg.filter_errors():
        return get_proper_type(api.get_expression_type(expression, expected))


def is_augmented(api: CheckerPluginInterface, target: Context) -> bool:
    """Whether an expression of the current module is the target of `+=` or its like."""
    # mypy's visitors are compiled, and a plugin cannot subclass them.
    pending: list[object] = [cast(TypeChecker, api).tree]
    while pending:
        node = pending.pop()
        if isinstance(node, OperatorAssignmentStmt) and node.lvalue is target:
            return True
        if isinstance(node, list):
            pending += node
        elif isinstance(node, Statement | MypyFile):
            pending += [getattr(node, name, None) for name in _NESTED_STATEMENTS]
    return False


def depend_on_fields(api: CheckerPluginInterface, info: TypeInfo, members: Iterable[str]) -> None:
    """Check the current code again when the fields of a class change, or these other members."""
    checker = cast(TypeChecker, api)
    checker.module_refs.add(info.module_name)  # For incremental runs.
    # For the daemon. It reads `plugin_deps` only with a whole module, but this with each function.
    triggers = checker.tree.alias_deps[checker.tscope.current_target()]
    # The generated `__mypy-replace` lists all fields. A wildcard would loop: each function that
    # is checked again adds members to the dataclasses of its module, and so triggers itself.
    triggers.update(f"{info.fullname}.{name}" for name in ("__mypy-replace", *members))
