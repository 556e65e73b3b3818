"""Reading the pickles and `torch.save` files that PyPI's tensordict wrote.

Those either call a function, or make an empty instance and hand its attributes to `__setstate__`.
`FORMER_HOMES` in `_pickle.py` leads their names here. docs/pickles.md says what loads. The safe
mode of `torch.load` reaches this code, which therefore builds through the checks of `restore`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any, TypeAlias

import torch
from torch import Tensor

import tensordict
from tensordict import _pickle
from tensordict._api.collection import TensorCollection
from tensordict._containers.non_tensor import MetaData, NonTensorData, NonTensorStack
from tensordict._containers.params import TensorDictParams
from tensordict._containers.view import RowView, view_of
from tensordict._core import locking
from tensordict._core.index import normalize
from tensordict._core.node import Entry, Node, unwrapped
from tensordict._core.types import Shape, Value
from tensordict._pickle import pickled_as
from tensordict._torch import dynamo
from tensordict._transforms import restore
from tensordict._tree import combine, walk
from tensordict._tree.write import coerce

PickledState: TypeAlias = Mapping[str, Any]  # Any: the attributes of an instance.

# What an instance held for that library, as opposed to its user.
_BOOKKEEPING = """
    __lock_parents_weakrefs _batch_size _buffers _cache _consolidated _device _empty_stack_names
    _get_post_hook _hook_in _hook_out _is_locked _is_memmap _is_shared _last_op _last_op_queue
    _leaf_counts _lock_content _lock_id _locked_schema _locked_tensordicts _memmap_prefix _param_td
    _parameters _source _td_dim_name _td_dim_names _tensordict non_tensordict stack_dim tensordict
    tensordicts
"""
_RECORD_FIELDS = ("cls", "cls_metadata", "leaves", "non_tensors")
_JAGGED_PARTS = {"<NJT_VALUES>": "data", "<NJT_LENGTHS>": "lengths", "<NJT_OFFSETS>": "offsets"}


@pickled_as("pypi_leftover", safe=True)
class Leftover:
    """Stands for a helper object of that library, which has no use here."""

    def __new__(cls, *arguments: object) -> Leftover:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


@pickled_as("pypi_entries")
class _Entries(dict[str, Entry]):
    """The dict in which its older releases kept the entries."""


@pickled_as("pypi_row_view")
class _RowView:
    def __new__(cls) -> RowView:  # type: ignore[misc]  # Pickle then fills what this returns.
        return object.__new__(RowView)


@pickled_as("pypi_container", safe=True)
def container(cls: object, state: PickledState) -> Node:
    """A `TensorDict` or a lazy stack."""
    node = _lazy(state) if "tensordicts" in state else _dense(state)
    return locking.lock(node) if state.get("_is_locked") else node


@pickled_as("pypi_metadata", safe=True)
def typed_metadata(kind: type, value: Value, state: PickledState) -> Node:
    """A `MetaData[kind]`."""
    return _one_value(MetaData, value, state["_tensordict"])


@pickled_as("pypi_consolidated", safe=True)
def consolidated(record: PickledState, data: Tensor) -> Node:
    """A consolidated container, from the record that also ends its file."""
    mark: Callable[[Node, Tensor, bool], Node] = _pickle.frozen("consolidated")
    return mark(_from_record(record, data), data, bool(record["cls_metadata"].get("is_locked")))


def _dense(state: PickledState) -> Node:
    shape = tuple(state["_batch_size"])
    entries = {key: _fitted(entry, shape) for key, entry in state["_tensordict"].items()}
    return restore.dense(entries, shape, state.get("_device"), state.get("_td_dim_names"), False)


def _fitted(entry: Value, shape: Shape) -> Value:
    """That library lets one value keep a batch size that its container no longer has."""
    if isinstance(entry, (NonTensorData, MetaData)) and entry._shape_[: len(shape)] != shape:
        return restore.values(type(entry), [entry.data], shape, None, None, None)
    return entry


def _lazy(state: PickledState) -> Node:
    members, dim, name = state["tensordicts"], state["stack_dim"], state.get("_td_dim_name")
    shape = tuple(state["_batch_size"])
    return restore.lazy(members, dim, name, shape, state.get("_device"), False)


def _one_value(kind: type[Node], value: Value, layout: Node) -> Node:
    return restore.values(kind, [value], layout._shape_, None, layout._device_, layout._names_)


def _rows(members: list[Node], dim: int, shape: Shape = (0,)) -> Node:
    """Per-row values, which that library keeps as a lazy stack of single ones."""
    if not members:
        return restore.values(NonTensorStack, [], shape, None, None, None)
    with tensordict.set_capture_non_tensor_stack(False):
        return combine.stack(members, dim)


def _from_record(record: PickledState, data: Tensor) -> Node:
    facts, cls = record["cls_metadata"], record["cls"]
    shape = tuple(facts.get("batch_size", ()))
    entries = _tensors(record["leaves"], data, shape)
    for key, (value, batch, *_) in record["non_tensors"].items():
        entries[key] = restore.values(NonTensorData, [value], tuple(batch), None, None, None)
    for key in record:
        if key not in _RECORD_FIELDS and isinstance(record[key], dict):
            entries[key] = _from_record(record[key], data)
    device = facts.get("device") and data.device  # `map_location` may have moved the block.
    if "stack_dim" not in facts:
        node = restore.dense(entries, shape, device, facts.get("names"), False)
    else:
        members: list[Value] = [entries[str(position)] for position in range(len(entries))]
        dim, name = facts["stack_dim"], facts.get("stack_dim_name")
        if cls == "NonTensorStack":
            return _rows(members, dim)
        node = restore.lazy(members, dim, name, (0,) * (dim + 1), device, False)
    return node if isinstance(cls, str) else restore.instance(cls, node, {})


def _tensors(leaves: PickledState, data: Tensor, batch: Shape) -> dict[str, Entry]:
    places: dict[str, dict[str, tuple[torch.dtype, Shape, int]]] = {}
    ragged_dims: dict[str, int] = {}
    for name, (dtype, shape, start, _, _, *more) in leaves.items():
        tag = next((tag for tag in _JAGGED_PARTS if name.startswith(tag)), "")
        key, part = name.removeprefix(tag), _JAGGED_PARTS.get(tag, "data")
        places.setdefault(key, {})[part] = vars(torch)[dtype[len("torch.") :]], tuple(shape), start
        if part == "offsets":
            ragged_dims[key] = more[0] if more else 1
    view: Callable[..., Tensor] = _pickle.frozen("consolidated_view")
    return {
        key: view(
            data, "jagged" if key in ragged_dims else "plain", ragged_dims.get(key, 1), parts, batch
        )
        for key, parts in places.items()
    }


def _with_fields(cls: type[Node], source: Node, others: PickledState) -> Node:
    """A tensorclass. Its older releases kept what is no tensor beside the container."""
    values = {key: value for key, value in others.items() if value is not None}
    if values:
        was_locked = source._locked_
        source = coerce.shallow_copy(source)
        for key, value in values.items():
            source._bind_(key, _one_value(NonTensorData, value, source))
        source = locking.lock(source) if was_locked else source
    return restore.instance(cls, source, {})


def _file(state: PickledState) -> Node:
    """A handle of an HDF5 file or a Zarr store. Opening it again must not empty it."""
    mode = "r" if state["mode"] == "r" else "r+"
    layout = {"batch_size": state["_batch_size"], "device": state["_device"]}
    if state.get("zarr_group") is not None:
        return tensordict.PersistentTensorDict(group=state["zarr_group"], **layout)
    path = tuple([key for key in state.get("group_name", "").split("/") if key])
    backend = state.get("backend", "h5")
    if not path:
        return tensordict.PersistentTensorDict(
            filename=state["filename"], mode=mode, backend=backend, **layout
        )
    root = tensordict.PersistentTensorDict(filename=state["filename"], mode=mode, backend=backend)
    group: Value = walk.fetch(root, path)
    group.batch_size = state["_batch_size"]
    return group  # type: ignore[no-any-return]  # A group is a container.


def _equivalent(cls: type[Node], state: PickledState) -> Node | None:
    """What an instance of `cls` with these attributes stands for. None if they are not theirs."""
    if {"tensordict", "non_tensordict"} <= state.keys():
        if issubclass(cls, (NonTensorData, MetaData)):
            return _one_value(cls, state["non_tensordict"]["data"], state["tensordict"])
        return _with_fields(cls, state["tensordict"], state["non_tensordict"])
    if state.keys() == {"_source"}:
        return restore.instance(cls, state["_source"], {})
    if "_batch_size" not in state:
        return None
    if issubclass(cls, NonTensorStack):
        return _rows(state["tensordicts"], state["stack_dim"], tuple(state["_batch_size"]))
    if issubclass(cls, RowView):
        whole: Node = state["_source"]
        return view_of(whole, normalize(state["idx"], whole._shape_))
    if "_tensordict" in state or "tensordicts" in state:
        node = _lazy(state) if "tensordicts" in state else _dense(state)
        vars(node).update(_users(state))
        return node
    return _file(state) if cls.__name__ == "PersistentTensorDict" else None


def _users(state: PickledState) -> dict[str, Value]:
    theirs = _BOOKKEEPING.split()
    return restore.own_attributes({k: v for k, v in state.items() if k not in theirs})


def _set_state(self: TensorCollection, state: Value) -> None:
    attributes = _attributes(state)
    node = _equivalent(type(self), attributes) if isinstance(attributes, dict) else None
    if node is not None:
        _assign(self, _attributes(object.__getstate__(node)))
        if attributes.get("_is_locked") and not self._is_leaf_:
            locking.lock(self)
    elif (inherited := getattr(super(TensorCollection, self), "__setstate__", None)) is not None:
        inherited(state)
    elif type(self) in (NonTensorData, NonTensorStack, MetaData):  # The safe mode can make these.
        raise ValueError(f"A pickled {type(self).__name__} holds no values.")
    else:  # The class has a `__getstate__` of its own.
        _assign(self, attributes)


def _attributes(state: Value) -> Value:
    """Pickle keeps the attributes that lie in slots in a second dict."""
    in_two_parts = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    return {**(state[0] or {}), **state[1]} if in_two_parts else state


def _assign(node: Node, attributes: PickledState) -> None:
    for name, value in attributes.items():
        slot = getattr(type(node), name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(node, value)
        else:
            vars(node)[name] = value


def _set_params_state(self: TensorDictParams, state: PickledState) -> None:
    if "_param_td" not in state:
        return torch.nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call, no-any-return]  # In torch.
    self._attach_(unwrapped(state["_param_td"]), state["no_convert"])
    vars(self).update(_users(state))
    self._guards_source_ = bool(state.get("_lock_content")) or (
        self._locked_ and not state.get("_is_locked")
    )
    self._read_hooks_ = tuple(state.get("_get_post_hook", ()))
    return None


def install() -> None:
    """Let the containers take those attributes, also in the safe mode where that library's do."""
    setattr(TensorCollection, "__setstate__", _set_state)  # noqa: B010  Checkers know of none.
    setattr(TensorDictParams, "__setstate__", _set_params_state)  # noqa: B010  As above.
    allowed: dict[str, Value] = {
        "tensorclass.MetaData": MetaData,
        "tensorclass.NonTensorData": NonTensorData,
        "tensorclass.NonTensorStack": NonTensorStack,
        "utils._StringOnlyDict": dict,
        # These are only passed to `container`, so a file need not be given the classes themselves.
        "_td.TensorDict": Leftover,
        "_lazy.LazyStackedTensorDict": Leftover,
    }
    dynamo.allow_jagged_in_safe_mode()
    torch.serialization.add_safe_globals(
        [(thing, f"tensordict.{path}") for path, thing in allowed.items()]
    )
