"""Typed containers that hold many tensors and act like one.

This is an independent implementation of the API of PyPI's tensordict.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tensordict import _install, base, functional, nn, tensordict, utils  # noqa: F401
from tensordict._api.collection import TensorCollection, is_tensor_collection
from tensordict._api.combine import (
    cat,
    dense_stack_tds,
    lazy_stack,
    maybe_dense_stack,
    pad,
    pad_sequence,
    stack,
    unpad_sequence,
)
from tensordict._api.dtypes import is_bool, is_floating, is_inexact, is_integer
from tensordict._api.modules import from_module, from_modules
from tensordict._api.packing import PackLayout
from tensordict._compat.deprecated import get_defaults_to_none, set_get_defaults_to_none
from tensordict._compat.parsing import parse_tensor_dict_string
from tensordict._containers.base import TensorDictBase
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
from tensordict._containers.dense import TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._containers.loading import collate
from tensordict._containers.non_tensor import (
    MetaData,
    NonTensorData,
    NonTensorDataBase,
    NonTensorStack,
    is_non_tensor,
)
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import (
    ArgumentError,
    DimensionError,
    InvalidKeyError,
    KeyMismatchError,
    LeafInTheWayError,
    UnknownFieldError,
)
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
from tensordict._dry_run.examples import allocate, example
from tensordict._dry_run.marks import dry_run
from tensordict._inspect.description import Description, describe
from tensordict._inspect.differences import Difference, Differences, diff
from tensordict._inspect.finite import assert_finite
from tensordict._io.classes import set_import_classes
from tensordict._io.memmap.archive import (
    is_memmap_archive,
    pack_memmap,
    refresh_archive_checksums,
    unpack_memmap,
)
from tensordict._io.memmap.mapped import MemoryMappedTensor
from tensordict._io.storages import DeviceError, FileInTheWayError
from tensordict._io.tables.batches import ParquetBatches
from tensordict._io.values import (
    DamagedDataError,
    NotEncodableError,
    PickleRefusedError,
    StaleHandleError,
)
from tensordict._math.closeness import assert_close
from tensordict._math.merge import merge_tensordicts
from tensordict._printing.summary import get_printoptions, set_printoptions
from tensordict._sequences.budget import MicroBatches, split_by_budget
from tensordict._sequences.groups import group_reduce
from tensordict._sequences.jagged import lengths
from tensordict._sequences.packing import PackedSequences, pack_sequences, unpack_sequences
from tensordict._sequences.padding import pad_ragged
from tensordict._sequences.patterns import rearrange
from tensordict._tree.grouping import group_by
from tensordict._tree.ingest import LayoutConflictError
from tensordict._tree.versions import SchemaError
from tensordict._tree.walk import default_is_leaf, is_leaf_nontensor
from tensordict._typed.errors import (
    CastError,
    FieldTypeError,
    NotAContainerError,
    ReadOnlyError,
    UnknownOptionError,
)
from tensordict._typed.inspection import validate
from tensordict._typed.key_of import key_of
from tensordict._typed.per_row import PerRow
from tensordict._typed.promote import promote
from tensordict._version import __version__
from tensordict.nn import (
    TensorClassModuleBase,
    TensorClassModuleWrapper,
    TensorDictParams,
    as_tensordict_module,
)
from tensordict.typedtensordict import TypedTensorDict

# isort: split
# `memmap` and `tensorclass` are each a module and a function. Importing a module binds its
# name here, so the functions come last.
_import_module("tensordict.memmap")
from tensordict._api.file_functions import (  # noqa: E402
    append_memmap,
    convert_saved,
    from_consolidated,
    from_safetensors,
    iter_parquet,
    load,
    load_memmap,
    memmap,
    save,
    to_safetensors,
    truncate_memmap,
    upgrade,
    verify_saved,
)
from tensordict.tensorclass import (  # noqa: E402
    TensorAttrs,
    TensorClass,
    from_dataclass,
    is_tensorclass,
    tensorclass,
)

assert_allclose_td = assert_close

if TYPE_CHECKING:
    from tensordict import backend, persistent, store  # noqa: F401
    from tensordict._containers.stores.entry_points import from_h5, from_zarr
    from tensordict._containers.stores.lazy_store import LazyStackedTensorDictStore
    from tensordict._containers.stores.persistent import PersistentTensorDict
    from tensordict._containers.stores.store import TensorDictStore
else:
    _ON_FIRST_USE = {
        "from_h5": "tensordict._containers.stores.entry_points",
        "from_zarr": "tensordict._containers.stores.entry_points",
        "LazyStackedTensorDictStore": "tensordict._containers.stores.lazy_store",
        "PersistentTensorDict": "tensordict._containers.stores.persistent",
        "TensorDictStore": "tensordict._containers.stores.store",
    }

    def __getattr__(name: str) -> object:
        if name in ("backend", "persistent", "store"):
            return _import_module(f"tensordict.{name}")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'tensordict' has no attribute {name!r}")
        return getattr(_import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "KEY_SEPARATOR",
    "ArgumentError",
    "CastError",
    "DamagedDataError",
    "Description",
    "DeviceError",
    "Difference",
    "Differences",
    "DimensionError",
    "FieldTypeError",
    "FileInTheWayError",
    "InvalidKeyError",
    "KeyMismatchError",
    "LayoutConflictError",
    "LazyStackedTensorDict",
    "LazyStackedTensorDictStore",
    "LeafInTheWayError",
    "MemoryMappedTensor",
    "MetaData",
    "MicroBatches",
    "NestedKey",
    "NonTensorData",
    "NonTensorDataBase",
    "NonTensorStack",
    "NotAContainerError",
    "NotEncodableError",
    "PackLayout",
    "PackedSequences",
    "ParquetBatches",
    "PerRow",
    "PersistentTensorDict",
    "PickleRefusedError",
    "ReadOnlyError",
    "SchemaError",
    "StaleHandleError",
    "TensorAttrs",
    "TensorClass",
    "TensorClassModuleBase",
    "TensorClassModuleWrapper",
    "TensorCollection",
    "TensorDict",
    "TensorDictBase",
    "TensorDictParams",
    "TensorDictStore",
    "TypedTensorDict",
    "UnbatchedTensor",
    "UnknownFieldError",
    "UnknownOptionError",
    "__version__",
    "allocate",
    "append_memmap",
    "as_tensordict_module",
    "assert_allclose_td",
    "assert_close",
    "assert_finite",
    "capture_non_tensor_stack",
    "cat",
    "collate",
    "convert_saved",
    "default_is_leaf",
    "dense_stack_tds",
    "describe",
    "diff",
    "dry_run",
    "example",
    "from_any",
    "from_arrow",
    "from_consolidated",
    "from_csv",
    "from_dataclass",
    "from_dict",
    "from_h5",
    "from_json",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_pytree",
    "from_safetensors",
    "from_struct_array",
    "from_tuple",
    "from_zarr",
    "fromkeys",
    "get_defaults_to_none",
    "get_printoptions",
    "group_by",
    "group_reduce",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_leaf_nontensor",
    "is_memmap_archive",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "iter_parquet",
    "key_of",
    "lazy_legacy",
    "lazy_stack",
    "lengths",
    "list_to_stack",
    "load",
    "load_memmap",
    "make_tensordict",
    "maybe_dense_stack",
    "memmap",
    "merge_tensordicts",
    "pack_memmap",
    "pack_sequences",
    "pad",
    "pad_ragged",
    "pad_sequence",
    "parse_tensor_dict_string",
    "promote",
    "rearrange",
    "refresh_archive_checksums",
    "save",
    "set_capture_non_tensor_stack",
    "set_get_defaults_to_none",
    "set_import_classes",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "split_by_budget",
    "stack",
    "tensorclass",
    "to_arrow",
    "to_safetensors",
    "truncate_memmap",
    "unpack_memmap",
    "unpack_sequences",
    "unpad_sequence",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
    "upgrade",
    "validate",
    "verify_saved",
]

_install.install()
