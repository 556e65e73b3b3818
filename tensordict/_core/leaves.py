"""Old import paths, kept until their users have moved."""

from collections.abc import Sequence

from torch import Tensor

from tensordict._core.batchop import BatchOp
from tensordict._core.entries.ragged import RAGGED
from tensordict._core.entries.tensor import storages, write_obstacle
from tensordict._core.index import BatchIndex
from tensordict._core.layout import common_shape, shape_of
from tensordict._core.node import kind_of
from tensordict._torch.tensors import shares_storage

__all__ = ["common_shape", "shape_of", "shares_storage", "storages", "write_obstacle"]


def nested_like(model: Tensor, rows: Sequence[Tensor]) -> Tensor:
    """Use `Kind.from_rows`."""
    return RAGGED.from_rows(model, rows)


def transform_leaf(tensor: Tensor, op: BatchOp) -> Tensor:
    """Use `Kind.transform`."""
    return kind_of(tensor).transform(tensor, op)


def write_leaf(tensor: Tensor, index: BatchIndex | None, value: Tensor) -> None:
    """Use `Kind.write`."""
    kind_of(tensor).write(tensor, index, value)
