"""The public names of the typed containers."""

from tensordict._typed.inspection import validate
from tensordict._typed.per_row import PerRow

# Importing this module binds `tensordict.tensorclass`, which the function must replace afterwards.
from tensordict.tensorclass import (
    TensorAttrs,
    TensorClass,
    from_dataclass,
    is_tensorclass,
    tensorclass,
)
from tensordict.typedtensordict import TypedTensorDict

__all__ = [
    "PerRow",
    "TensorAttrs",
    "TensorClass",
    "TypedTensorDict",
    "from_dataclass",
    "is_tensorclass",
    "tensorclass",
    "validate",
]
