"""An old import path, kept until its users have moved."""

from tensordict._core.shapes import (
    expand,
    flatten,
    flip,
    gather,
    moved,
    permute,
    repeat,
    reshape,
    roll,
    roll_flat,
    squeeze,
    swapped,
    unflatten,
    unsqueeze,
)

__all__ = [
    "expand",
    "flatten",
    "flip",
    "gather",
    "moved",
    "permute",
    "repeat",
    "reshape",
    "roll",
    "roll_flat",
    "squeeze",
    "swapped",
    "unflatten",
    "unsqueeze",
]
