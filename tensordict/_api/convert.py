"""The public conversion functions."""

from tensordict._containers import data_parallel  # noqa: F401  Importing it hooks into torch.
from tensordict._containers.conversions import (
    from_any,
    from_arrow,
    from_csv,
    from_dict,
    from_json,
    from_namedtuple,
    from_pandas,
    from_parquet,
    from_pytree,
    from_struct_array,
    from_tuple,
    fromkeys,
    make_tensordict,
    to_arrow,
)

__all__ = [
    "from_any",
    "from_arrow",
    "from_csv",
    "from_dict",
    "from_json",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_pytree",
    "from_struct_array",
    "from_tuple",
    "fromkeys",
    "make_tensordict",
    "to_arrow",
]
