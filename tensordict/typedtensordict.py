"""The tensordict with declared fields."""

from tensordict._typed.public import TypedTensorDict

__all__ = ["TypedTensorDict"]
