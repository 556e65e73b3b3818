"""Tensorclasses, and the entries that hold their values that are not tensors."""

from tensordict._containers.non_tensor import (
    MetaData,
    NonTensorData,
    NonTensorDataBase,
    NonTensorStack,
    is_non_tensor,
)
from tensordict._typed.attrs import TensorAttrs
from tensordict._typed.define.from_dataclass import from_dataclass
from tensordict._typed.inspection import is_tensorclass
from tensordict._typed.public import TensorClass, tensorclass

__all__ = [
    "MetaData",
    "NonTensorData",
    "NonTensorDataBase",
    "NonTensorStack",
    "TensorAttrs",
    "TensorClass",
    "from_dataclass",
    "is_non_tensor",
    "is_tensorclass",
    "tensorclass",
]
