"""Patching a part of torch that takes a second to import, without importing it."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def once_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call a function on a module: now if it is imported, and else as soon as it is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, patch))


class _AfterImport:
    """A finder that lets the others find one module, and calls a function once that has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self.name, self.then, self.is_asking = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Answer for that module only."""
        if name != self.name or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)  # Any: a method of its loader is replaced.
        finally:
            self.is_asking = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]  # As above.

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self.name:  # In a frozen program, one loader serves all modules.
            # Not in place, as the import that led here may be going through the list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self.then(module)
