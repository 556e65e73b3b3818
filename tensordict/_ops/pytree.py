"""Every container class is a node of torch's pytrees."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import ClassVar, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils import _pytree

from tensordict._algo import treespec, walk
from tensordict._algo.treespec import Structure
from tensordict._core import build, nontensor
from tensordict._core.node import Node, Reason, bare
from tensordict._core.types import Value
from tensordict._formats import values

# A tuple holds the dimension of a lazy stack and its name, or is a structure `_as_constants`.
Context: TypeAlias = Structure | tuple[Value, ...]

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
    def unflatten(children: Value, context: Context) -> Node:
        if type(context) is Structure:
            source = treespec.unflatten(children, context)
        else:
            source = _unflatten_other(cls, children, context)
        if type(source) is cls:
            return source
        if cls._is_non_tensor_:
            return source._read_(_ITSELF)  # type: ignore[return-value]  # It is a non-tensor entry.
        # The leaves may be gradients or placeholders, which __post_init__ must not take for data.
        return object.__new__(cls)._wrap_(source, Reason.EXACT)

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
        return walk.members_of(node), (source._stack_dim_, walk.stack_name(source))
    if source._is_non_tensor_:
        source = build.dense({_ITSELF: source}, source._shape_, None, None)
    if is_dynamo_compiling() and is_exporting():
        children, found = treespec.flatten(source, node._field_order_)
        return children, _as_constants(found)
    return treespec.flatten(source, node._field_order_)


def _flatten_with_keys(node: PytreeOps) -> tuple[list[tuple[Value, Value]], Context]:
    children, context = _flatten(node)
    if node._members_:
        return [(_pytree.SequenceKey(at), child) for at, child in enumerate(children)], context
    found = context if isinstance(context, Structure) else _from_constants(context)
    step = FieldKey if node._is_tensorclass_ else _pytree.MappingKey
    steps: list[Value] = [step(key) for key in found.child_keys()]
    return list(zip(steps, children, strict=True)), context


def _unflatten_other(cls: type[Node], children: list[Value], context: Value) -> Node:
    if len(context) == 2:
        return _restack(cls, children, *context)
    return treespec.unflatten(children, _from_constants(context))


def _restack(cls: type[Node], members: list[Value], dim: int, name: str | None) -> Node:
    for member in members:
        if not isinstance(member, Node):
            raise TypeError(f"A lazy stack holds containers, but got a {type(member).__name__}.")
    members = [bare(member) if type(member) is cls else member for member in members]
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
        key: nontensor.single(value, shape) if rows is None else nontensor.per_row(value, rows)
        for key, (rows, value) in saved.items()
    }
    return Structure(keys, sizes, shape, device and torch.device(device), names, entries, unbatched)


def _dump(context: Context) -> str:
    """The context as JSON, for `torch.export.save`."""
    parts = _as_constants(context) if isinstance(context, Structure) else context
    return json.dumps(values.encode(parts))


def _load(dumped: str) -> Context:
    parts: tuple[Value, ...] = values.decode(values.parse_json(dumped, "the pytree"), "the pytree")
    return parts if len(parts) == 2 else _from_constants(parts)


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
