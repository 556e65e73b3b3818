"""Typed containers that hold many tensors and act like one.

This is an independent implementation of the API of PyPI's tensordict.
"""

# isort: skip_file
from tensordict._algo.outline import get_printoptions as get_printoptions
from tensordict._algo.outline import set_printoptions as set_printoptions
from tensordict._algo.walk import default_is_leaf as default_is_leaf
from tensordict._algo.walk import is_leaf_nontensor as is_leaf_nontensor
from tensordict._containers import loading, torch_functions  # noqa
from tensordict._containers.base import TensorDictBase as TensorDictBase
from tensordict._containers.dense import TensorDict as TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict as LazyStackedTensorDict
from tensordict._containers.non_tensor import MetaData as MetaData
from tensordict._containers.non_tensor import NonTensorData as NonTensorData
from tensordict._containers.non_tensor import NonTensorDataBase as NonTensorDataBase
from tensordict._containers.non_tensor import NonTensorStack as NonTensorStack
from tensordict._containers.non_tensor import is_non_tensor as is_non_tensor
from tensordict._core.keys import KEY_SEPARATOR as KEY_SEPARATOR
from tensordict._core.keys import NestedKey as NestedKey
from tensordict._core.keys import unravel_key as unravel_key
from tensordict._core.keys import unravel_key_list as unravel_key_list
from tensordict._core.keys import unravel_key_to_tuple as unravel_key_to_tuple
from tensordict._core.options import capture_non_tensor_stack as capture_non_tensor_stack
from tensordict._core.options import lazy_legacy as lazy_legacy
from tensordict._core.options import list_to_stack as list_to_stack
from tensordict._core.options import set_capture_non_tensor_stack as set_capture_non_tensor_stack
from tensordict._core.options import set_lazy_legacy as set_lazy_legacy
from tensordict._core.options import set_list_to_stack as set_list_to_stack
from tensordict._core.unbatched import UnbatchedTensor as UnbatchedTensor
from tensordict._ops.collection import TensorCollection as TensorCollection
from tensordict._ops.collection import is_tensor_collection as is_tensor_collection
from tensordict._ops.combine import cat as cat
from tensordict._ops.combine import dense_stack_tds as dense_stack_tds
from tensordict._ops.combine import lazy_stack as lazy_stack
from tensordict._ops.combine import maybe_dense_stack as maybe_dense_stack
from tensordict._ops.combine import stack as stack
from tensordict._ops.dtypes import is_bool as is_bool
from tensordict._ops.dtypes import is_floating as is_floating
from tensordict._ops.dtypes import is_inexact as is_inexact
from tensordict._ops.dtypes import is_integer as is_integer
from tensordict._version import __version__ as __version__
from tensordict._api.typed import *  # noqa
from tensordict._api.static import *  # noqa
from tensordict._api.math import *  # noqa
from tensordict._api.batching import *  # noqa
from tensordict._api.convert import *  # noqa
from tensordict._api.backends import *  # noqa
from tensordict._api.nn import *  # noqa
from tensordict._api.files import *  # noqa
from tensordict._compat import methods as _methods

_methods.install()
