"""Former home of these names."""

from tensordict._io.stored import check_loadable
from tensordict._io.stored_json import optional_text

__all__ = ["check_loadable", "optional_text"]
