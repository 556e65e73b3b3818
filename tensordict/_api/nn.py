"""The names of `tensordict.nn` that the top level has too."""

from tensordict._compat import nn as _adapters  # noqa: F401  # Importing it installs them.
from tensordict._ops.modules import from_module, from_modules
from tensordict.nn import (
    TensorClassModuleBase,
    TensorClassModuleWrapper,
    TensorDictParams,
    as_tensordict_module,
)

__all__ = [
    "TensorClassModuleBase",
    "TensorClassModuleWrapper",
    "TensorDictParams",
    "as_tensordict_module",
    "from_module",
    "from_modules",
]
