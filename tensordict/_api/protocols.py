"""How Python pickles and copies a container, and how torch's pytrees take one apart."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any, ClassVar, Self, SupportsIndex, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from tensordict import _pickle
from tensordict._core import build
from tensordict._core.entries import non_tensor, stacked
from tensordict._core.node import Entry, Node, Reason, kind_of, unwrapped
from tensordict._core.types import Value
from tensordict._io import values
from tensordict._torch import pytree
from tensordict._transforms import restore, treespec
from tensordict._transforms.carrying import portable
from tensordict._transforms.restore import PickledCall, Reduction, class_reference
from tensordict._transforms.treespec import Structure
from tensordict._tree import versions
from tensordict._tree.write import coerce

Memo: TypeAlias = dict[int, Any]


# A tuple holds the dimension of a lazy stack and its name, or is a structure `_as_constants`.
Context: TypeAlias = Structure | tuple[Value, ...]
_STACK_CONTEXT = 2  # The length of the first kind of tuple.

_ITSELF = "data"  # The key under which a non-tensor entry lies in its own context.


class ProtocolOps(Node):
    """Pickling and copying. Each subclass also becomes a node of torch's pytrees."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | Reduction:
        cls, version = type(self), int(protocol)
        customised = (
            cls.__reduce__ is not object.__reduce__ or cls.__getstate__ is not object.__getstate__
        )
        if self._is_leaf_ and not customised:
            return restore.values_recipe(self, version)
        source = self._source_
        if customised or (source is None and not _in_memory(self)):
            return super().__reduce_ex__(protocol)
        attributes = restore.own_attributes(vars(self))
        if source is not None:
            arguments = class_reference(cls, version), source, attributes
            stamp = versions.of_instance(self)
            return restore.instance, (*arguments, stamp) if stamp else arguments
        recipe = _recipe(self, version)
        if attributes or not cls.__module__.startswith("tensordict._containers."):
            return restore.instance, (
                class_reference(cls, version),
                PickledCall(recipe),
                attributes,
            )
        return recipe

    def __copy__(self) -> Self:
        result = kind_of(self).carried(self) if self._is_leaf_ else coerce.shallow_copy(self)
        if type(result) is type(self):
            vars(result).update(restore.own_attributes(vars(self)))
        return result

    def __deepcopy__(self, memo: Memo) -> Self:
        if self._is_leaf_:
            return self._map_(non_tensor.clone_tensor)
        result = memo[id(self)] = self._wrap_(_deep_copy(self, memo))
        if type(result) is type(self):
            vars(result).update(copy.deepcopy(restore.own_attributes(vars(self)), memo))
        return result

    # The declared fields, so that the structure does not depend on the order they were set in.
    _field_order_: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Value) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)


def _in_memory(node: Node) -> bool:
    return stacked.is_stack(node) or type(node._entries_) is dict


def _recipe(node: Node, protocol: int) -> Reduction:
    recipe = None if node._backing_ is None else node._backing_.reduce(node)
    if recipe is not None:
        return recipe
    shape, device, names, lock = node._shape_, node._device_, node._names_, node._locked_
    if stacked.is_stack(node):
        members, dim = stacked.members_of(node), node._stack_dim_
        return restore.lazy, (members, dim, names and names[dim], shape, device, lock)
    entries = {key: portable(entry, protocol) for key, entry in node._read_all_().items()}
    return restore.dense, (entries, shape, device, names, lock)


def _deep_copy(node: Node, memo: Memo) -> Node:
    if node._source_ is not None:
        return (
            copy.deepcopy(node._source_, memo)
            if _in_memory(node)
            else _deep_copy(node._source_, memo)
        )
    if stacked.is_stack(node):
        members = [copy.deepcopy(member, memo) for member in stacked.members_of(node)]
        return stacked.restacked(node, members)
    entries = {key: _deep_entry(entry, memo) for key, entry in node._read_all_().items()}
    return build.dense(entries, node._shape_, node._device_, node._names_)


def _deep_entry(entry: Entry, memo: Memo) -> Entry:
    """Clone plain data: torch refuses a tensor in a graph, and copies all that is behind a view."""
    # A buffer is a plain tensor with attributes, and asking for its class is slow.
    is_plain = type(entry) is Tensor and not entry.requires_grad and not vars(entry)
    if not is_plain and (isinstance(entry, Node) or _is_module_state(entry)):
        return copy.deepcopy(entry, memo)
    clone: Tensor | None = memo.get(id(entry))
    if clone is None:
        clone = memo[id(entry)] = entry.clone()  # type: ignore[union-attr]  # It is a tensor.
        memo.setdefault(id(memo), []).append(entry)  # Its id must not be used again.
    return clone


def _is_module_state(tensor: Tensor) -> bool:
    """Whether a tensor is a parameter or a buffer, or is trained as a parameter is."""
    is_trained = tensor.requires_grad and tensor.is_leaf and kind_of(tensor).is_regular
    return is_trained or isinstance(tensor, (torch.nn.Parameter, torch.nn.Buffer))


class FieldKey(pytree.MappingKey[str, Value]):
    """A step of a key path into a tensorclass, whose brackets take no keys."""

    def get(self, mapping: Value) -> Value:
        """Read the field."""
        return mapping._read_(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, pytree.MappingKey) and other.key == self.key

    def __hash__(self) -> int:
        return hash((self.key,))


def _register(cls: type[Node]) -> None:
    def unflatten(children: Value, context: Context) -> Node:
        if type(context) is Structure:
            source = treespec.unflatten(children, context)
        else:
            source = _unflatten_other(cls, children, context)
        if type(source) is cls:
            return source
        if cls._is_leaf_:
            return source._read_(_ITSELF)  # type: ignore[return-value]  # It is a non-tensor entry.
        # The leaves may be gradients or placeholders, which __post_init__ must not take for data.
        return object.__new__(cls)._wrap_(source, Reason.EXACT)

    is_ours = _pickle.is_private(cls.__module__)
    pytree.register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name=f"{'tensordict' if is_ours else cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=_dump,
        from_dumpable_context=_load,
        flatten_with_keys_fn=_flatten_with_keys,
    )
    if is_ours:
        pytree.add_serialized_names(cls, _pickle.former_paths(cls.__qualname__))


def _flatten(node: ProtocolOps) -> tuple[list[Value], Context]:
    source = node._source_
    if source is None:
        source = node
    if not source._is_dense_ and (members := stacked.members_of(node)):
        return members, (source._stack_dim_, stacked.stack_name(source))
    if source._is_leaf_:
        source = build.dense({_ITSELF: source}, source._shape_, None, None)
    if is_dynamo_compiling() and is_exporting():
        children, found = treespec.flatten(source, node._field_order_)
        return children, _as_constants(found)
    return treespec.flatten(source, node._field_order_)


def _flatten_with_keys(node: ProtocolOps) -> tuple[list[tuple[Value, Value]], Context]:
    children, context = _flatten(node)
    if isinstance(context, tuple) and len(context) == _STACK_CONTEXT:
        return [(pytree.SequenceKey(at), child) for at, child in enumerate(children)], context
    found = context if isinstance(context, Structure) else _from_constants(context)
    step = FieldKey if node._is_tensorclass_ else pytree.MappingKey
    steps: list[Value] = [step(key) for key in found.child_keys()]
    return list(zip(steps, children, strict=True)), context


def _unflatten_other(cls: type[Node], children: list[Value], context: Value) -> Node:
    if len(context) == _STACK_CONTEXT:
        return _restack(cls, children, *context)
    return treespec.unflatten(children, _from_constants(context))


def _restack(cls: type[Node], members: list[Value], dim: int, name: str | None) -> Node:
    for member in members:
        if not isinstance(member, Node):
            raise TypeError(f"A lazy stack holds containers, but got a {type(member).__name__}.")
    members = [unwrapped(member) if type(member) is cls else member for member in members]
    return build.lazy(members, min(dim, len(members[0]._shape_)), name)


def _as_constants(found: Structure) -> tuple[Value, ...]:
    """A structure in built-in types, which is all that Dynamo can export or a file can hold."""
    entries = {
        key: (None, e._first_()) if e._is_single_() else (e._shape_, e._flat_())
        for key, e in (found.values or {}).items()
    }
    sizes = [None if size is None else tuple(size) for size in found.sizes]
    layout = found.shape, found.device and str(found.device), found.names
    return (found.keys, sizes, *layout, entries, found.unbatched)


def _from_constants(parts: tuple[Value, ...]) -> Structure:
    keys, sizes, shape, device, names, saved, unbatched = parts
    entries = {
        key: non_tensor.single(value, shape) if rows is None else non_tensor.per_row(value, rows)
        for key, (rows, value) in saved.items()
    }
    return Structure(keys, sizes, shape, device and torch.device(device), names, entries, unbatched)


def _dump(context: Context) -> str:
    """The context as JSON, for `torch.export.save`."""
    parts = _as_constants(context) if isinstance(context, Structure) else context
    return json.dumps(values.encode(parts))


def _load(dumped: str) -> Context:
    parts: tuple[Value, ...] = values.decode(values.parse_json(dumped, "the pytree"), "the pytree")
    return parts if len(parts) == _STACK_CONTEXT else _from_constants(parts)


@contextlib.contextmanager
def containers_as_leaves() -> Iterator[None]:
    """Make every container a pytree leaf for the length of a block, in all threads."""
    registry = pytree.SUPPORTED_NODES
    classes = [cls for cls in registry if isinstance(cls, type) and issubclass(cls, Node)]
    hidden = {cls: registry.pop(cls) for cls in classes}
    try:
        yield
    finally:
        registry.update(hidden)
