"""Telling from the source of a module, without running it, whether it defines a container class."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name

from tensordict._core.node import Node

_DECORATORS = ("tensorclass", "from_dataclass")
_MAX_NAMES = 200
"""How many names are followed through imports and base classes."""


def module_defining(name: str) -> str | None:
    """The module whose source has a class statement for `name` that makes a container class."""
    parts = name.split(".")
    if "__main__" in parts or not all(part.isidentifier() for part in parts):
        return None
    search = _Search()
    spec, inner = _split(parts)
    if spec is None:
        return None
    classes = _class_statements(search.statements(spec), inner)
    return spec.name if any(search.makes_container(spec, cls) for cls in classes) else None


class _Search:
    """Follows names to where they are defined."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.parsed: dict[str, list[ast.stmt]] = {}

    def statements(self, spec: ModuleSpec) -> list[ast.stmt]:
        """The statements that run when a module is imported."""
        if spec.name not in self.parsed:
            self.parsed[spec.name] = []
            with contextlib.suppress(ImportError, SyntaxError, ValueError):
                if isinstance(spec.loader, SourceFileLoader):
                    module = ast.parse(spec.loader.get_source(spec.name) or "")
                    self.parsed[spec.name] = list(_unconditional(module))
        return self.parsed[spec.name]

    def makes_container(self, spec: ModuleSpec, cls: ast.ClassDef) -> bool:
        """Say whether a base class or a decorator leads to this library."""
        names = filter(None, map(_dotted, [*cls.bases, *cls.decorator_list]))
        return any(self.leads_here(spec, name.split(".")) for name in names)

    def leads_here(self, spec: ModuleSpec, parts: list[str]) -> bool:
        """Say whether a name in a module is a container class, or a decorator that makes one."""
        name = ".".join([spec.name, *parts])
        if name in self.seen or len(self.seen) > _MAX_NAMES:
            return False
        self.seen.add(name)
        statements = self.statements(spec)
        if any(self.makes_container(spec, cls) for cls in _class_statements(statements, parts)):
            return True
        for statement in statements:
            for target in _bound_by(statement, parts[0], spec):
                if self.is_container([*target.split("."), *parts[1:]]):
                    return True
        return False

    def is_container(self, parts: list[str]) -> bool:
        """The same for a full name. What has been imported is looked at, and not its source."""
        found: object = sys.modules.get(parts[0])
        for part in parts[1:]:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return issubclass(found, Node)
        if found is not None:
            is_ours = str(getattr(found, "__module__", "")).partition(".")[0] == "tensordict"
            return is_ours and getattr(found, "__name__", None) in _DECORATORS
        spec, inner = _split(parts)
        return spec is not None and self.leads_here(spec, inner)


def _unconditional(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements of a body, with those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.If, ast.Try, ast.ExceptHandler, ast.With)):
            yield from _unconditional(child)
        elif isinstance(child, ast.stmt):
            yield child


def _class_statements(statements: list[ast.stmt], parts: list[str]) -> list[ast.ClassDef]:
    classes = [s for s in statements if isinstance(s, ast.ClassDef) and s.name == parts[0]]
    if len(parts) == 1:
        return classes
    return [inner for outer in classes for inner in _class_statements(outer.body, parts[1:])]


def _dotted(expression: ast.expr | None) -> str | None:
    """The name in `a.b`, `a.b[T]` or `a.b(...)`."""
    match expression:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=value, attr=name) if (owner := _dotted(value)) is not None:
            return f"{owner}.{name}"
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _dotted(inner)
    return None


def _bound_by(statement: ast.stmt, name: str, spec: ModuleSpec) -> Iterator[str]:
    """The full names that a statement may bind to `name`."""
    match statement:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases if alias.asname == name)
            yield from (name for a in aliases if not a.asname and a.name.split(".")[0] == name)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            with contextlib.suppress(ImportError):
                home = resolve_name("." * level + (module or ""), spec.parent)
                for alias in aliases:
                    if (alias.asname or alias.name) in (name, "*"):
                        yield f"{home}.{name if alias.name == '*' else alias.name}"
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            if isinstance(target, ast.Name) and target.id == name and (other := _dotted(value)):
                yield f"{spec.name}.{other}"


def _split(parts: list[str]) -> tuple[ModuleSpec | None, list[str]]:
    """The innermost module in a full name, and the rest of the name."""
    spec, depth = None, 0
    while depth < len(parts) - 1 and (inner := _find_spec(parts[: depth + 1], spec)) is not None:
        spec, depth = inner, depth + 1
    return spec, parts[depth:]


def _find_spec(parts: list[str], parent: ModuleSpec | None) -> ModuleSpec | None:
    """Find a module as `importlib` would, but without importing the packages above it."""
    if parent is not None and parent.submodule_search_locations is None:
        return None
    folders = None if parent is None else list(parent.submodule_search_locations or ())
    for finder in sys.meta_path:
        with contextlib.suppress(ImportError, KeyError):
            if (spec := finder.find_spec(".".join(parts), folders)) is not None:
                return spec
    return None
