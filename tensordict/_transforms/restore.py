"""The functions that pickles name, to build containers again. Their arguments are a format.

`torch.load(weights_only=True)` may call them with any arguments, so they check what they are
given and run no code that a file chooses.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch import Tensor

from tensordict import _pickle
from tensordict._core import build, errors, locking
from tensordict._core.entries import non_tensor
from tensordict._core.entries.stacked import is_stack
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.layout import as_device, as_dim, as_names, numel, tidy_names
from tensordict._core.node import Entry, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath, Names, Shape, Value
from tensordict._pickle import pickled_as
from tensordict._tree import combine, nesting, versions

# Any: a function, and whatever it takes.
Reduction: TypeAlias = tuple[Any, ...]

# torch.save writes this protocol, and its safe mode reads no later one.
TORCH_PROTOCOL = 2

_KEPT_ATTRIBUTES = ("_hook_in_", "_hook_out_")


@pickled_as("dense", safe=True)
def dense(
    entries: dict[str, Entry], shape: Shape, device: torch.device | None, names: Names, lock: bool
) -> Node:
    """A `TensorDict`."""
    shape = _checked_shape(shape)
    held: dict[str, Entry] = {}
    node = build.dense(held, shape, as_device(device), as_names(names, len(shape)))
    known = shape[: shape.index(-1)] if -1 in shape else shape
    for key, entry in entries.items():
        if not isinstance(key, str) or not isinstance(entry, (Tensor, Node)):
            raise TypeError(f"A pickled container holds a {type(entry).__name__} at {key!r}.")
        if kind_of(entry).has_rows and entry_shape(entry)[: len(known)] != known:
            raise errors.batch_mismatch(key, shape, entry_shape(entry))
        if isinstance(entry, Node):
            nesting.check_nesting(node, key, entry)
    held.update(entries)
    if device is not None:
        node._device_ = _shared_device(node, as_device(device))
    return locking.lock(node) if lock else node


@pickled_as("lazy", safe=True)
def lazy(
    members: list[Node],
    dim: int,
    name: str | None,
    shape: Shape,
    device: torch.device | None,
    lock: bool,
) -> Node:
    """A lazy stack. `shape` and `device` matter only if it has no members."""
    shape = _checked_shape(shape)
    dim = as_dim(dim, shape)
    node = build.lazy([], 0, name)
    for member in members:
        combine.check_member(node, members[0], member)
    node = build.lazy(list(members), as_dim(dim, members[0]._shape_, 1) if members else dim, name)
    only_own = tidy_names(tuple([name if at == dim else None for at in range(len(shape))]))
    node._set_layout_(shape, as_device(device), node._names_ if members else only_own)
    return locking.lock(node) if lock else node


@pickled_as("values", safe=True)
def values(
    kind: type[Node],
    items: list[Value],
    shape: Shape,
    varying: Shape | None,
    device: torch.device | None,
    names: Names,
) -> Node:
    """A non-tensor entry, from its one value or from the value of each element."""
    shape = _checked_shape(shape)
    if not issubclass(kind, non_tensor.NonTensorNode) or len(items) not in (1, numel(shape)):
        raise ValueError(f"A pickled {kind.__name__} has {len(items)} values for {list(shape)}.")
    one = len(items) == 1
    made = non_tensor.single(items[0], shape) if one else non_tensor.per_row(list(items), shape)
    entry = non_tensor.make(kind, made._cells_, shape)
    entry._varying_, entry._device_ = varying, as_device(device)
    entry._names_ = as_names(names, len(shape))
    return entry


def values_recipe(entry: Node, protocol: int) -> Reduction:
    """The call of `values` for an entry: with what it shows, and not all that its views share."""
    assert isinstance(entry, non_tensor.NonTensorNode)
    items = [entry._first_()] if entry._cells_.uniform or entry._is_single_() else entry._flat_()
    layout = entry._shape_, entry._varying_, entry._device_, entry._names_
    return values, (class_reference(type(entry), protocol), items, *layout)


@pickled_as("instance", safe=True)
def instance(
    kind: type[Node],
    source: Node,
    attributes: Mapping[str, Value],
    stamp: Mapping[KeyPath, int] | None = None,
) -> Node:
    """Give a container a user's class and attributes. No `__init__` or `__post_init__` runs.

    `stamp` holds the schema versions other than 1 that it was pickled with.
    """
    if not (isinstance(source, Node) and isinstance(kind, type) and issubclass(kind, Node)):
        raise TypeError(f"Expected a container and its class, but got {type(source)} and {kind}.")
    if is_stack(source) and issubclass(kind, type(source)):
        source.__class__ = kind
    node = source if type(source) is kind else versions.unpickled(kind, source, stamp)
    vars(node).update(own_attributes(attributes))
    return node


@pickled_as("jagged", safe=True)
def jagged(data: Tensor, offsets: Tensor, lengths: Tensor | None, dim: int) -> Tensor:
    """A jagged tensor. torch's own pickle of one loads safely only once Dynamo is imported."""
    sizes = offsets.diff() if lengths is None else lengths
    if len(sizes) and not offsets.is_meta:
        if (
            min(offsets.min(), sizes.min()) < 0
            or (offsets[:-1] + sizes).max() > data.shape[dim - 1]
        ):
            raise ValueError("The offsets of a pickled jagged tensor lie outside its values.")
        bounds = int(sizes.min()), int(sizes.max())
    else:
        bounds = 0, 0
    return torch.nested.nested_tensor_from_jagged(data, offsets, lengths, dim, *bounds)


@pickled_as("imported_class")
def imported_class(module: str, name: str) -> type[Node]:
    """A container class, found as pickle finds classes."""
    importlib.import_module(module)
    return defined_class(module, name)


def defined_class(module: str, name: str) -> type[Node]:
    """A container class that exists already. Looking for it runs no code."""
    found = _pickle.find(module, name) or _bound_to(module, name)
    if not (isinstance(found, type) and issubclass(found, Node)):
        raise TypeError(
            f"The file holds a {module}.{name}, but no such container class is defined. Import "
            f"{module} before loading: the safe mode of torch.load imports nothing."
        )
    return found


def _bound_to(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    if module == "tensordict":  # It loads some of its classes on first use.
        return getattr(found, name, None)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


class PickledCall:
    """Is pickled as the result of a call."""

    def __init__(self, recipe: Reduction) -> None:
        self.recipe = recipe

    def __reduce__(self) -> Reduction:
        return self.recipe


def class_reference(cls: type[Node], protocol: SupportsIndex) -> type[Node] | PickledCall:
    """What to pickle for a container class.

    One of the library goes by its public name. A user's is named so that the safe mode can find
    it, without being allowed to call it.
    """
    if _pickle.is_private(cls.__module__):
        return _public_reference(_pickle.public_home(cls.__module__, cls.__name__), cls.__name__)
    if int(protocol) > TORCH_PROTOCOL or _bound_to(cls.__module__, cls.__qualname__) is not cls:
        return cls
    return PickledCall((imported_class, (cls.__module__, cls.__qualname__)))


@functools.cache  # Given the same object again, pickle writes only a reference to it.
def _public_reference(module: str, name: str) -> PickledCall:
    return PickledCall((imported_class, (module, name)))


def own_attributes(attributes: Mapping[str, Value]) -> dict[str, Value]:
    """Those attributes of an instance that are its user's and not the library's."""
    return {
        name: value
        for name, value in attributes.items()
        if not (name.startswith("_") and name.endswith("_")) or name in _KEPT_ATTRIBUTES
    }


def _checked_shape(shape: Shape) -> Shape:
    if not all([type(size) is int and size >= -1 for size in shape]):
        raise ValueError(f"A pickled container has the batch size {shape!r}.")
    return tuple(shape)


def _shared_device(node: Node, saved: torch.device | None) -> torch.device | None:
    """The device of the entries, which `map_location` may have changed."""
    children = [
        entry
        for entry in node._entries_.values()
        if isinstance(entry, Tensor) or not entry._is_leaf_
    ]
    devices = {entry.device if isinstance(entry, Tensor) else entry._device_ for entry in children}
    return saved if not devices else devices.pop() if len(devices) == 1 else None


# In the safe mode, a file that asks for an import gets a look-up.
_pickle.allow_in_safe_mode(defined_class, "imported_class")
_pickle.allow_in_safe_mode(UnbatchedTensor, "UnbatchedTensor", "tensordict")
