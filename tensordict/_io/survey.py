"""Former home of these names."""

from tensordict._api.file_functions import verify_saved
from tensordict._io.listing import print_directory_tree

__all__ = ["print_directory_tree", "verify_saved"]
