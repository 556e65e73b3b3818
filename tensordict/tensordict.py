"""An older import path of the containers."""

from tensordict._api.collection import is_tensor_collection
from tensordict._containers.base import TensorDictBase
from tensordict._containers.dense import TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict.base import NO_DEFAULT
from tensordict.functional import (
    dense_stack_tds,
    make_tensordict,
    merge_tensordicts,
    pad,
    pad_sequence,
)
from tensordict.utils import (
    NestedKey,
    assert_allclose_td,
    expand_as_right,
    expand_right,
    is_tensorclass,
)

__all__ = [
    "NO_DEFAULT",
    "LazyStackedTensorDict",
    "MemoryMappedTensor",
    "NestedKey",
    "TensorDict",
    "TensorDictBase",
    "assert_allclose_td",
    "dense_stack_tds",
    "expand_as_right",
    "expand_right",
    "is_tensor_collection",
    "is_tensorclass",
    "make_tensordict",
    "merge_tensordicts",
    "pad",
    "pad_sequence",
]
