"""The base classes, and the marker for an argument that was not passed."""

from tensordict._api.collection import TensorCollection, is_tensor_collection
from tensordict._compat.functions import (  # noqa: F401  Other libraries import these.
    _ACCEPTED_CLASSES,
    _NESTED_TENSORS_AS_LISTS,
)
from tensordict._containers.base import TensorDictBase
from tensordict._core.types import NO_DEFAULT

__all__ = ["NO_DEFAULT", "TensorCollection", "TensorDictBase", "is_tensor_collection"]
