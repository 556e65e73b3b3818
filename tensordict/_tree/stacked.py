"""An old import path, kept until its users have moved."""

from tensordict._core.entries.stacked import (
    elements,
    index_stack,
    is_regular,
    select_members,
    transform_stack,
)

__all__ = ["elements", "index_stack", "is_regular", "select_members", "transform_stack"]
