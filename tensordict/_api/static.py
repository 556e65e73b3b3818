"""Public names for static typing."""

from tensordict._typed.key_of import key_of

__all__ = ["key_of"]
