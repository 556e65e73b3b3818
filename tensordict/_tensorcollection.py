"""An import path that TorchRL uses."""

from tensordict._ops.collection import TensorCollection

__all__ = ["TensorCollection"]
