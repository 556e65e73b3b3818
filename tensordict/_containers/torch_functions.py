"""The `torch.*` functions that take containers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tensordict._algo import combine
from tensordict._core.options import LAZY_LEGACY
from tensordict._ops.collection import TORCH_FUNCTIONS
from tensordict._ops.combine import C, cat, lazy_stack, stack


def _stack(tensors: Sequence[C], dim: int = 0, *, out: C | None = None) -> C:
    if LAZY_LEGACY.value:
        return lazy_stack(tensors, dim, out=out)
    return combine.stack(tensors, dim) if out is None else stack(tensors, dim, out=out)


def _cat(tensors: Sequence[C], dim: int = 0, *, out: C | None = None) -> C:
    return cat(tensors, dim, out=out)


TORCH_FUNCTIONS.update({torch.stack: _stack, torch.cat: _cat, torch.concat: _cat})
