"""`TensorAttrs`: the leaves of what `attrs()` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._typed.public import TensorClass


class TensorAttrs(TensorClass):
    """The device, dtype and shape of one tensor, which `to` can give to another.

    The names of the fields have a prefix because a container has `device`, `dtype` and `shape`.
    """

    tgt_device: torch.device | None = None
    tgt_dtype: torch.dtype | None = None
    tgt_shape: torch.Size | None = None

    @classmethod
    def from_tensor(
        cls,
        tensor: Tensor,
        *,
        fields: Sequence[Literal["device", "dtype", "shape"]] = ("device", "dtype", "shape"),
    ) -> Self:
        """Record these attributes of a tensor."""
        return cls(**{f"tgt_{name}": getattr(tensor, name) for name in fields})


build.tensor_attrs = TensorAttrs
