"""An import path that TorchRL uses."""

from tensordict._api.collection import TensorCollection

__all__ = ["TensorCollection"]
