"""Saving the class of a container by name, and finding it again without running foreign code."""

from __future__ import annotations

import ast
import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader

from tensordict._core.node import Node


def class_name(cls: type) -> str:
    """Spell a class as `module.Name`."""
    return f"{cls.__module__}.{cls.__qualname__}"


def plain_name(saved: str) -> str:
    """Spell `module:Name` or `<class 'module.Name'>` as `module.Name`."""
    return saved.removeprefix("<class '").removesuffix("'>").replace(":", ".")


def find_class(saved: str, preferred: type | None = None) -> type[Node] | None:
    """The container class that a saved name stands for, or None.

    Args:
        saved: `module.Name`, `module:Name` or `<class 'module.Name'>`.
        preferred: The class on which the loader was called. It wins if its own name matches.
    """
    name = plain_name(saved)
    last = name.rpartition(".")[2]
    if preferred is not None and issubclass(preferred, Node) and preferred.__name__ == last:
        return preferred
    found = _defined(name)
    if found is None and (module := _module_defining(name)) is not None:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
        found = _defined(name)
    return found


def _defined(name: str) -> type[Node] | None:
    """Look among the container classes that exist. A name bound in its module comes first."""
    module, _, last = name.rpartition(".")
    bound = getattr(sys.modules.get(module), "__dict__", {}).get(last)
    if isinstance(bound, type) and issubclass(bound, Node):
        return bound
    matches = [cls for cls in _subclasses(Node) if cls.__name__ == last and class_name(cls) == name]
    if not matches and module == "__mp_main__":  # What a spawned process calls `__main__`.
        return _defined(f"__main__.{last}")
    return matches[-1] if matches else None


def _subclasses(cls: type[Node]) -> Iterator[type[Node]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def _module_defining(name: str) -> str | None:
    """A module that is not yet imported, and whose source shows that it defines this container.

    Importing runs code, so a name in a file must not be enough to import just any module.
    """
    parts = name.split(".")
    if "__main__" in parts or not all(part.isidentifier() for part in parts):
        return None
    spec, depth = None, 0
    while depth < len(parts) - 1 and (inner := _find_spec(parts[: depth + 1], spec)) is not None:
        spec, depth = inner, depth + 1
    if spec is None or not isinstance(spec.loader, SourceFileLoader):
        return None
    try:
        source = spec.loader.get_source(spec.name) or ""
        statements = ast.parse(source).body
    except (ImportError, SyntaxError):
        return None
    classes = [s for s in statements if isinstance(s, ast.ClassDef) and s.name == parts[depth]]
    is_outer = depth < len(parts) - 1
    defines = any(is_outer or cls.bases or cls.decorator_list for cls in classes)
    mentions = re.search(r"tensor(class|dict)", source, re.IGNORECASE)
    return ".".join(parts[:depth]) if defines and mentions else None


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
