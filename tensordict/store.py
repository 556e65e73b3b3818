"""Containers on a Redis server."""

from typing import Literal, TypeAlias

from tensordict._containers.stores.lazy_store import LazyStackedTensorDictStore
from tensordict._containers.stores.store import TensorDictStore

__all__ = ["STORE_BACKENDS", "LazyStackedTensorDictStore", "TensorDictStore"]

STORE_BACKENDS: TypeAlias = Literal["redis", "dragonfly"]
