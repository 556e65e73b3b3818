"""Former home of what lies in `_containers.stores.entry_points`."""

from __future__ import annotations

import importlib
from typing import Any

from tensordict._api.backends import OpenOptions as Opening

__all__ = ["Opening"]


def __getattr__(name: str) -> Any:
    if name not in ("open_file", "save_file"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tensordict._containers.stores.entry_points"), name)
