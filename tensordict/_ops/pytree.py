"""Every container class is a node of torch's pytrees."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeAlias

import torch
from torch.utils import _pytree

from tensordict._algo import treespec, walk
from tensordict._algo.treespec import Structure
from tensordict._core import build, nontensor
from tensordict._core.node import Node, Reason, bare
from tensordict._core.nontensor import NonTensorNode
from tensordict._core.types import Value
from tensordict._formats import values

# For a lazy stack it is the stack dimension and its name.
Context: TypeAlias = Structure | tuple[int, str | None]

_ITSELF = "data"  # The key under which a non-tensor entry lies in its own context.


class PytreeOps(Node):
    """Registers each subclass."""

    # The declared fields, so that the structure does not depend on the order they were set in.
    _field_order_: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Value) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)


class FieldKey(_pytree.MappingKey[str, Value]):
    """A step of a key path into a tensorclass, whose brackets take no keys."""

    def get(self, mapping: Value) -> Value:
        """Read the field."""
        return mapping._read_(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _pytree.MappingKey) and other.key == self.key

    def __hash__(self) -> int:
        return hash((self.key,))


def _register(cls: type[Node]) -> None:
    def unflatten(children: Iterable[Value], context: Context) -> Node:
        return _unflatten(cls, list(children), context)

    _pytree.register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=_dump,
        from_dumpable_context=_load,
        flatten_with_keys_fn=_flatten_with_keys,
    )


def _flatten(node: PytreeOps) -> tuple[list[Value], Context]:
    source = node._source_
    if source is None:
        source = node
    if source._members_:
        dim, names = source._stack_dim_, source._names_
        return walk.members_of(node), (dim, names[dim] if names else None)
    if source._is_non_tensor_:
        source = build.dense({_ITSELF: source}, source._shape_, None, None)
    return treespec.flatten(source, node._field_order_)


def _flatten_with_keys(node: PytreeOps) -> tuple[list[tuple[Value, Value]], Context]:
    children, context = _flatten(node)
    if not isinstance(context, Structure):
        return [(_pytree.SequenceKey(at), child) for at, child in enumerate(children)], context
    step = FieldKey if node._is_tensorclass_ else _pytree.MappingKey
    return [(step(k), child) for k, child in zip(context.child_keys(), children, strict=True)], context


def _unflatten(cls: type[Node], children: list[Value], context: Context) -> Node:
    if isinstance(context, Structure):
        source = treespec.unflatten(children, context)
    else:
        source = _restack(cls, children, *context)
    if type(source) is cls:
        return source
    if cls._is_non_tensor_:
        return source._read_(_ITSELF)  # type: ignore[return-value]  # It is a non-tensor entry.
    # The leaves may be gradients or placeholders, which a __post_init__ must not take for data.
    return object.__new__(cls)._wrap_(source, Reason.SHELL)


def _restack(cls: type[Node], members: list[Value], dim: int, name: str | None) -> Node:
    for member in members:
        if not isinstance(member, Node):
            raise TypeError(f"A lazy stack holds containers, but got a {type(member).__name__}.")
    members = [bare(member) if type(member) is cls else member for member in members]
    return build.lazy(members, min(dim, len(members[0]._shape_)), name)


def _dump(context: Context) -> str:
    """The context as JSON, for `torch.export.save`."""
    parts: Value = context
    if isinstance(context, Structure):
        entries = {key: _dump_entry(entry) for key, entry in (context.values or {}).items()}
        sizes = [None if size is None else tuple(size) for size in context.sizes]
        layout = context.shape, context.device and str(context.device), context.names
        parts = (context.keys, sizes, *layout, entries, context.unbatched)
    return json.dumps(values.encode(parts))


def _dump_entry(entry: NonTensorNode) -> Value:
    shape = tuple([size if isinstance(size, int) else 0 for size in entry._shape_])
    return (True, entry._first_(), shape) if entry._is_single_() else (False, entry._flat_(), shape)


def _load(dumped: str) -> Context:
    parts = values.decode(values.parse_json(dumped, "the pytree"), "the pytree")
    if len(parts) == 2:
        return parts[0], parts[1]
    keys, sizes, shape, device, names, saved, unbatched = parts
    entries = {
        key: nontensor.single(value, size) if single else nontensor.per_row(value, size)
        for key, (single, value, size) in saved.items()
    }
    return Structure(keys, sizes, shape, device and torch.device(device), names, entries, unbatched)


@contextlib.contextmanager
def containers_as_leaves() -> Iterator[None]:
    """Make every container a pytree leaf for the length of a block, in all threads."""
    registry = _pytree.SUPPORTED_NODES
    classes = [cls for cls in registry if isinstance(cls, type) and issubclass(cls, Node)]
    hidden = {cls: registry.pop(cls) for cls in classes}
    try:
        yield
    finally:
        registry.update(hidden)
