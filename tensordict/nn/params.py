"""The public import path of `TensorDictParams`."""

from tensordict._containers.params import TensorDictParams

__all__ = ["TensorDictParams"]
