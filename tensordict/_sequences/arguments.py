"""The check of the batch that each function of this package takes."""

from __future__ import annotations

from typing import TypeVar

from tensordict._api.collection import TensorCollection
from tensordict._core.errors import DimensionError
from tensordict._core.node import Node

C = TypeVar("C", bound=TensorCollection)


def check_container(batch: object, function: str) -> Node:
    """Raise unless `batch` is a container."""
    if not isinstance(batch, Node):
        raise TypeError(f"{function}() takes a container, but got a {type(batch).__name__}.")
    return batch


def count_rows(batch: object, function: str) -> int:
    """The size of the first batch dimension, which must exist."""
    shape = check_container(batch, function)._shape_
    if not shape:
        raise DimensionError(
            f"{function}() needs rows, but the batch size is []. Pass batch_size when you build "
            "the container, or call auto_batch_size_(1)."
        )
    return shape[0]
