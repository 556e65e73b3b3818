"""Former home of these names."""

from tensordict._io.stored import (
    SavedGroup,
    SavedTree,
    SavedValues,
    blocks_in,
    check_loadable,
    items_in,
    values_of,
)
from tensordict._io.stored_json import optional_text

__all__ = ["blocks_in", "check_loadable", "items_in", "optional_text", "values_of"]
Group, Outline, Values = SavedGroup, SavedTree, SavedValues
