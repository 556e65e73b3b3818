"""The base classes, the marker for an argument that was not passed, and the conversions."""

import importlib
from typing import TYPE_CHECKING, Any

from tensordict._api.collection import TensorCollection, is_tensor_collection
from tensordict._compat.deprecated import get_defaults_to_none, set_get_defaults_to_none
from tensordict._compat.functions import (  # noqa: F401  Other libraries import these.
    _ACCEPTED_CLASSES,
    _NESTED_TENSORS_AS_LISTS,
)
from tensordict._containers.base import TensorDictBase
from tensordict._containers.conversions import (
    from_any,
    from_csv,
    from_dict,
    from_json,
    from_namedtuple,
    from_pandas,
    from_parquet,
    from_struct_array,
    from_tuple,
)
from tensordict._core import types as _types

# Any: clients write `default=NO_DEFAULT`, from which a checker would infer the parameter's type.
NO_DEFAULT: Any = _types.NO_DEFAULT
"""Marks an argument that was not passed, where `None` is a meaningful value."""

if TYPE_CHECKING:
    from tensordict._containers.stores.entry_points import from_h5, from_zarr
else:

    def __getattr__(name: str) -> object:
        if name not in ("from_h5", "from_zarr"):  # The stores load on first use.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("tensordict"), name)


__all__ = [
    "NO_DEFAULT",
    "TensorCollection",
    "TensorDictBase",
    "from_any",
    "from_csv",
    "from_dict",
    "from_h5",
    "from_json",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_struct_array",
    "from_tuple",
    "from_zarr",
    "get_defaults_to_none",
    "is_tensor_collection",
    "set_get_defaults_to_none",
]
