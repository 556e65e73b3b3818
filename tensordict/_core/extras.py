"""Loading optional libraries on first use."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ImportError(
            f"This needs {module}, which is not installed. Install tensordict with its {extra!r} "
            f'extra: in a clone of the project, pip install ".[{extra}]".'
        ) from None
