"""An old import path, kept until its users have moved."""

from tensordict._core.entries.non_tensor import cat, stack

__all__ = ["cat", "stack"]
