"""Private functions and constants that TorchRL imports from `tensordict.utils` and `.base`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.index import normalize
from tensordict._core.keys import unravel_key_to_tuple
from tensordict._core.layout import as_dim
from tensordict._core.node import Entry, Node, entry_shape
from tensordict._core.types import Index
from tensordict._tree.walk import MemberLeaves, is_leaf_nontensor


class _EveryMemberLeaf(MemberLeaves):
    """TorchRL's locked storages write only the keys that this lists, so it lists strings too."""

    def __call__(self, cls: type) -> bool:
        return is_leaf_nontensor(cls)


_ACCEPTED_CLASSES = (Tensor, TensorCollection)
_NESTED_TENSORS_AS_LISTS = _EveryMemberLeaf()
_unravel_key_to_tuple = unravel_key_to_tuple


def _getitem_batch_size(batch_size: Sequence[int], index: Index) -> torch.Size:
    at = normalize(index, tuple(batch_size))
    return torch.Size((*at.shape, *batch_size[at.ndim :]))


def _is_non_tensor(cls: type) -> bool:
    return issubclass(cls, Node) and cls._is_leaf_


def _maybe_correct_neg_dim(dim: int, shape: Sequence[int]) -> int:
    return as_dim(dim, shape)


def _shape(entry: Entry) -> torch.Size:
    return torch.Size(entry_shape(entry))
