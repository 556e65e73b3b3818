"""An older import path of the containers."""

from tensordict._containers.base import TensorDictBase
from tensordict._containers.dense import TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict

__all__ = ["LazyStackedTensorDict", "TensorDict", "TensorDictBase"]
