"""Helpers for keys, shapes and non-tensor values."""

import logging
from typing import TypeAlias

from torch.nn import Buffer

from tensordict._api.dtypes import is_bool, is_floating, is_inexact, is_integer
from tensordict._compat.functions import (  # noqa: F401  Other libraries import these.
    _getitem_batch_size,
    _is_non_tensor,
    _maybe_correct_neg_dim,
    _shape,
    _unravel_key_to_tuple,
)
from tensordict._compat.parsing import parse_tensor_dict_string
from tensordict._compat.timing import timeit
from tensordict._containers.non_tensor import is_non_tensor
from tensordict._core.keys import (
    KEY_SEPARATOR,
    NestedKey,
    unravel_key,
    unravel_key_list,
    unravel_key_to_tuple,
)
from tensordict._core.options import (
    capture_non_tensor_stack,
    lazy_legacy,
    list_to_stack,
    set_capture_non_tensor_stack,
    set_lazy_legacy,
    set_list_to_stack,
)
from tensordict._core.types import DeviceLike, Index
from tensordict._io.listing import print_directory_tree
from tensordict._io.progress import TensorDictFuture
from tensordict._math.closeness import assert_close
from tensordict._math.expand import expand_as_right, expand_right
from tensordict._printing.summary import get_printoptions, set_printoptions
from tensordict._tree.grouping import isin, remove_duplicates
from tensordict._tree.linked import LinkedList
from tensordict.tensorclass import is_tensorclass

DeviceType: TypeAlias = DeviceLike
IndexType: TypeAlias = Index | str
assert_allclose_td = assert_close

logger: logging.Logger = logging.getLogger("tensordict")
"""The logger of the package."""

__all__ = [
    "KEY_SEPARATOR",
    "Buffer",
    "DeviceType",
    "IndexType",
    "LinkedList",
    "NestedKey",
    "TensorDictFuture",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "expand_as_right",
    "expand_right",
    "get_printoptions",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_non_tensor",
    "is_tensorclass",
    "isin",
    "lazy_legacy",
    "list_to_stack",
    "logger",
    "parse_tensor_dict_string",
    "print_directory_tree",
    "remove_duplicates",
    "set_capture_non_tensor_stack",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "timeit",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
]
