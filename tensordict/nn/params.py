"""The public import path of `TensorDictParams`."""

from tensordict._containers.params import (
    TensorDictParams,
    _restore,  # noqa: F401  Stored pickles name it here.
)

__all__ = ["TensorDictParams"]
