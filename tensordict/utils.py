"""Helpers for keys, shapes and non-tensor values."""

import logging

from torch.nn import Buffer

from tensordict._compat.functions import (  # noqa: F401  Other libraries import these.
    _getitem_batch_size,
    _is_non_tensor,
    _maybe_correct_neg_dim,
    _shape,
    _unravel_key_to_tuple,
)
from tensordict._containers.non_tensor import is_non_tensor
from tensordict._core.keys import NestedKey, unravel_key, unravel_key_list
from tensordict._core.options import set_lazy_legacy
from tensordict._io.progress import TensorDictFuture
from tensordict._io.survey import print_directory_tree
from tensordict._math.equality import assert_close
from tensordict._math.expand import expand_as_right, expand_right
from tensordict._tree.grouping import isin, remove_duplicates
from tensordict._tree.linked import LinkedList
from tensordict.tensorclass import is_tensorclass

logger: logging.Logger = logging.getLogger("tensordict")
"""The logger of the package."""

__all__ = [
    "Buffer",
    "LinkedList",
    "NestedKey",
    "TensorDictFuture",
    "assert_close",
    "expand_as_right",
    "expand_right",
    "is_non_tensor",
    "is_tensorclass",
    "isin",
    "logger",
    "print_directory_tree",
    "remove_duplicates",
    "set_lazy_legacy",
    "unravel_key",
    "unravel_key_list",
]
