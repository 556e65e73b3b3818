"""Every name that stored data refers to. A name that was ever released must keep resolving.

A pickle finds a function or a class by its module and name, so it would break whenever code moves.
Here, a pickle names only two kinds of place:

- a public module, for what is exported (`publish`);
- this module, for the helpers that rebuild objects (`pickled_as`), wherever they are defined.

`FORMER_HOMES` lists what older data names, and `install()` makes those places importable.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PACKAGE = "tensordict"
_PUBLIC = ("tensordict", "tensordict.nn", "tensordict.utils", "tensordict.backend")

# The modules with frozen names that load on first use, by how those names start.
_LOADED_ON_DEMAND = {
    "hdf5": "tensordict._backends.files.hdf5_driver",
    "zarr": "tensordict._backends.files.zarr_driver",
    "": "tensordict.store",
}

# Each module of an earlier release, with the names that it had. `old=new` renames. What stands
# for a name today is frozen here or exported. Rows are only ever added.
FORMER_HOMES = {
    "_algo.convert": "_generic_tuple=generic_tuple",
    "_algo.equality": "assert_close",
    "_algo.expand": "expand_as_right expand_right",
    "_algo.grouping": "group_by isin remove_duplicates",
    "_algo.ingest": "LayoutConflictError",
    "_algo.linked": "LinkedList",
    "_algo.merge": "merge_tensordicts",
    "_algo.outline": "get_printoptions set_printoptions",
    "_algo.packing": "PackLayout",
    "_algo.restore": "dense imported_class instance jagged lazy values",
    "_algo.walk": "default_is_leaf is_leaf_nontensor",
    "_backends.catalog": "Group=StoredGroup Leaf=StoredLeaf",
    "_backends.codec": "Codec",
    "_backends.driver": "ConflictError Contents Driver",
    "_backends.entry_points": "MissingFilenameError from_h5 from_zarr storage_of",
    "_backends.external": "ExternalTensorDict _reopened=stored_container",
    "_backends.hdf5_driver": "_reopened=hdf5_driver",
    "_backends.lazy_store": "LazyStackedTensorDictStore _reopened=stored_stack",
    "_backends.persistent": "PersistentTensorDict",
    "_backends.redis_driver": (
        "Address=RedisAddress IsStackError=StoreKindError NoStoreError RedisDriver"
    ),
    "_backends.redis_link": "Link=RedisLink",
    "_backends.redis_stack": "StackDriver=RedisStackDriver",
    "_backends.session": "ClosedError",
    "_backends.staging": "ReadOnlyError=ReadOnlyStoreError",
    "_backends.store": "TensorDictStore",
    "_backends.zarr_driver": "_reopened=zarr_driver",
    "_containers.base": "TensorDictBase",
    "_containers.conversions": (
        "from_any from_arrow from_csv from_dict from_json from_namedtuple from_pandas from_parquet "
        "from_pytree from_struct_array from_tuple fromkeys make_tensordict to_arrow"
    ),
    "_containers.dense": "TensorDict",
    "_containers.lazy": "LazyStackedTensorDict",
    "_containers.loading": "collate",
    "_containers.non_tensor": (
        "MetaData NonTensorData NonTensorDataBase NonTensorStack is_non_tensor"
    ),
    "_containers.view": "RowView",
    "_core.errors": (
        "ArgumentError DimensionError InvalidKeyError KeyMismatchError LeafInTheWayError "
        "UnknownFieldError"
    ),
    "_core.keys": "NestedKey unravel_key unravel_key_list unravel_key_to_tuple",
    "_core.options": (
        "Setting capture_non_tensor_stack lazy_legacy list_to_stack set_capture_non_tensor_stack "
        "set_lazy_legacy set_list_to_stack"
    ),
    "_core.unbatched": "UnbatchedTensor",
    "_formats.archive": "is_memmap_archive pack_memmap refresh_archive_checksums unpack_memmap",
    "_formats.consolidated": "_restore=consolidated _view=consolidated_view",
    "_formats.mapped": "MemoryMappedTensor _remap=mapped_tensor",
    "_formats.mapping": (
        "DeviceError FileInTheWayError Origin=FileOrigin _rebuild_storage=mapped_storage"
    ),
    "_formats.mirror": "Link=ValuesLink nothing",
    "_formats.safetensors": "from_safetensors to_safetensors",
    "_formats.sharing": "Shared=SharedBacking _restore=shared",
    "_formats.survey": "print_directory_tree verify_saved",
    "_formats.values": "DamagedDataError NotEncodableError PickleRefusedError",
    "_ops.collection": "TensorCollection is_tensor_collection",
    "_ops.combine": "cat dense_stack_tds lazy_stack maybe_dense_stack stack",
    "_ops.dtypes": "is_bool is_floating is_inexact is_integer",
    "_ops.file_functions": "append_memmap from_consolidated load_memmap memmap",
    "_ops.modules": "from_module from_modules",
    "_ops.padding": "pad pad_sequence unpad_sequence",
    "_typed.attributes": "ReadOnlyError",
    "_typed.attrs": "TensorAttrs",
    "_typed.conversion": "CastError",
    "_typed.decorator": "tensorclass",
    "_typed.from_dataclass": "converted=dataclass_twin from_dataclass",
    "_typed.inspection": "is_tensorclass validate",
    "_typed.key_of": "key_of",
    "_typed.options": "UnknownOptionError",
    "_typed.per_row": "PerRow column",
    "_typed.strict": "FieldTypeError",
    "_typed.tensorclass": "TensorClass",
    "_typed.typed_tensordict": "TypedTensorDict",
    "nn._base": "OutKeyError TensorDictModuleBase _drop_unselected=drop_unselected",
    "nn._dispatch": "NoKeysError dispatch",
    "nn._probabilistic_module": "MissingArgumentError ProbabilisticTensorDictModule",
    "nn._probabilistic_sequence": "ProbabilisticTensorDictSequential",
    "nn._switches": (
        "AGGREGATE INTERACTION InteractionType SKIP_EXISTING composite_lp_aggregate "
        "interaction_type set_composite_lp_aggregate set_interaction_type set_skip_existing "
        "skip_existing"
    ),
    "nn.params": "TensorDictParams _restore=params",
    "nn.utils": "_identity=identity",
    # What PyPI's tensordict writes.
    "_lazy": "LazyStackedTensorDict",
    "_reductions": (
        "_make_td=pypi_container _rebuild_tensordict_files_consolidated=pypi_consolidated"
    ),
    "_td": "TensorDict _SubTensorDict=pypi_row_view",
    "_unbatched": "UnbatchedTensor",
    "persistent": "_H5Backend=pypi_leftover _ZarrBackend=pypi_leftover",
    "tensorclass": (
        "MetaData NonTensorData NonTensorStack _reconstruct_typed_metadata=pypi_metadata"
    ),
    "utils": "_LockedSchema=pypi_leftover _StringOnlyDict=pypi_entries",
}

# By module and name, what it is called today.
_RENAMED = {
    f"{_PACKAGE}.{module}": {item.split("=")[0]: item.split("=")[-1] for item in names.split()}
    for module, names in FORMER_HOMES.items()
}
_frozen: dict[str, object] = {}


def pickled_as(name: str, *, safe: bool = False) -> Callable[[T], T]:
    """Have pickles call a function or class `tensordict._pickle.<name>`.

    Once released, the name stays, and so does the meaning of each argument or attribute.

    Args:
        name: The frozen name.
        safe: Whether `torch.load(weights_only=True)` may call it. A file then chooses its
            arguments, so it must check them and run no code that they name.
    """

    def freeze(thing: T) -> T:
        _relocate(thing, __name__)
        setattr(thing, "__qualname__", name)  # noqa: B010  Checkers do not know that it has one.
        _frozen[name] = thing
        if safe:
            allow_in_safe_mode(thing, name)
        return thing

    return freeze


def allow_in_safe_mode(thing: Any, name: str, module: str = __name__) -> None:  # Any: a callable.
    """Have `torch.load(weights_only=True)` take `thing` for a name, and for its former names."""
    paths = [f"{module}.{name}", *former_paths(name)]
    torch.serialization.add_safe_globals([(thing, path) for path in paths])


def former_paths(name: str) -> Iterator[str]:
    """Each `module.name` under which older data knows what is called `name` today."""
    for module, names in _RENAMED.items():
        if name in names.values():
            yield from [f"{module}.{old}" for old, new in names.items() if new == name]


def publish(module: ModuleType, keep: type) -> None:
    """Have pickles name what a public module exports by that module.

    Subclasses of `keep` stay as they are, since users inherit annotations from them that only
    their own module can resolve. Their instances name them by `public_home`.
    """
    for name in module.__all__:
        thing = vars(module).get(name)
        if not (inspect.isfunction(thing) or inspect.isclass(thing)) or thing.__name__ != name:
            continue
        if is_private(thing.__module__) and not (
            inspect.isclass(thing) and issubclass(thing, keep)
        ):
            _relocate(thing, module.__name__)


def is_private(module: str) -> bool:
    """Whether a module is one of the library's that no new pickle may name."""
    return module.startswith(f"{_PACKAGE}.") and "._" in module and module != __name__


@functools.cache
def public_home(module: str, name: str) -> str:
    """The module that exports what a private one defines, if any does."""
    defined = vars(sys.modules[module]).get(name)
    homes = (
        home for home in _PUBLIC if getattr(importlib.import_module(home), name, ()) is defined
    )
    return next(homes, module)


def find(module: str, name: str) -> object | None:
    """What stands today for a name in a former module of the library, if anything does."""
    current = _RENAMED.get(module, {}).get(name)
    if current is None:
        return None
    if current in _frozen:
        return _frozen[current]
    for home in (*_PUBLIC, __name__):
        if (found := getattr(importlib.import_module(home), current, None)) is not None:
            return found  # type: ignore[no-any-return]  # An attribute of a module.
    return None


def frozen(name: str) -> Any:  # Any: each has a signature of its own.
    """What a frozen name stands for."""
    if name not in _frozen and not name.startswith("__"):
        importlib.import_module(
            next(module for start, module in _LOADED_ON_DEMAND.items() if name.startswith(start))
        )
    if name not in _frozen:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _frozen[name]


__getattr__ = frozen


def _relocate(thing: object, module: str) -> None:
    if inspect.isclass(thing) and inspect.get_annotations(thing):
        # `typing.get_type_hints` would look for their names in the new module.
        with contextlib.suppress(NameError):
            thing.__annotations__ = inspect.get_annotations(thing, eval_str=True)
    thing.__module__ = module


class _FormerModules:
    """Imports the modules that are gone. It is the last finder, so one that exists comes first."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Answer for a former module, and for the packages above one."""
        if not name.startswith(f"{_PACKAGE}."):
            return None
        if not any(f"{module}.".startswith(f"{name}.") for module in _RENAMED):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]  # `importlib.abc` is slow to import.

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        """Fill the module."""
        answer_former_names(module)


def answer_former_names(module: ModuleType) -> None:
    """Let a module answer for the names that it once had."""
    own = vars(module).get("__getattr__")

    def look_up(name: str) -> object:
        found = find(module.__name__, name)
        if found is None and own is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return own(name) if found is None and own is not None else found

    vars(module)["__getattr__"] = look_up


def install() -> None:
    """Make the former names resolve. All modules but those that load on first use are imported."""
    sys.meta_path.append(_FormerModules())
    for name, names in _RENAMED.items():
        module = sys.modules.get(name)
        # Only where one is missing, as a `__getattr__` slows every read from a module.
        if module is not None and names.keys() - vars(module).keys():
            answer_former_names(module)
