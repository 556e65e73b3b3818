"""Helpers for keys, shapes and non-tensor values."""

import logging

from tensordict._algo.linked import LinkedList
from tensordict._containers.non_tensor import is_non_tensor
from tensordict._core.keys import NestedKey, unravel_key, unravel_key_list
from tensordict._core.options import set_lazy_legacy

logger: logging.Logger = logging.getLogger("tensordict")
"""The logger of the package."""

__all__ = [
    "LinkedList",
    "NestedKey",
    "is_non_tensor",
    "logger",
    "set_lazy_legacy",
    "unravel_key",
    "unravel_key_list",
]
