"""Calling a function on each leaf, and building a checked container from the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import all_alike
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.keys import as_key
from tensordict._core.node import Entry, Node, Reason
from tensordict._core.types import NO_DEFAULT, IsLeaf, KeyPath, Names, NoDefault, Shape, Value
from tensordict._tree import walk
from tensordict._tree.write import coerce

# The entry of another container beside a leaf, or the default that stands in for it.
Others: TypeAlias = Sequence[Value]


class Application:
    """One call of `apply`. The class attributes are the defaults of its options."""

    shape: Shape | None = None
    device: torch.device | NoDefault | None = NO_DEFAULT
    names: Names | NoDefault = NO_DEFAULT
    default: Value = NO_DEFAULT
    filter_empty: bool | None = None
    call_on_nested: bool = False
    is_leaf: IsLeaf | None = None
    pass_key: bool = False
    nested_keys: bool = False
    keep_values: bool = True
    keeps_unbatched: bool = True  # With a new batch size, whether `fn` passes them over.
    checked: bool = True
    keeps_class: bool = True
    reason: Reason = Reason.REBUILD

    def __init__(self, fn: Callable[..., Value]) -> None:
        self.fn = fn

    def run(self, node: Node, others: Others = (), path: KeyPath = ()) -> Node | None:
        """The result for one container, or None if it is filtered out."""
        store = node if node._source_ is None else node._source_
        if store._is_non_tensor_:
            return coerce.shallow_copy(node)
        if store._members_ == [] and self.shape is None:
            return coerce.shallow_copy(node)
        if store._members_ is not None and self.shape is None:
            result = self._members(store, others, path)
        else:
            result = self._entries(store, others, path)
        return (
            node._wrap_(result, self.reason) if result is not None and self.keeps_class else result
        )

    def _entries(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        shape = node._shape_ if self.shape is None else self.shape
        device = node._device_ if self.device is NO_DEFAULT else self.device
        names = node._names_ if self.shape is None else None
        if self.names is not NO_DEFAULT:
            names = self.names and (self.names + (None,) * len(shape))[: len(shape)]
        entries: dict[str, Entry] = {}
        result = build.dense(entries, shape, device, names)
        fn, source = self.fn, node._read_all_()
        plain = not (others or self.pass_key or self.is_leaf or self.call_on_nested)
        rows = shape[0] if len(shape) == 1 and device is None else None
        for key, entry in source.items():
            if plain and type(entry) is Tensor:
                value = fn(entry)
            elif plain and isinstance(entry, Node) and not entry._is_non_tensor_:
                if (child := self.run(entry, (), (*path, key))) is not None:
                    entries[key] = child  # It was made with this layout.
                continue
            else:
                value = self._entry(entry, others, (*path, key))
            try:  # The first case of `coerce.starts_with`, without the call.
                if rows is not None and type(value) is Tensor and value.shape[0] == rows:
                    entries[key] = value
                    continue
            except (IndexError, RuntimeError):
                pass
            if value is not None:
                trusted = not self.checked and isinstance(value, (Tensor, Node))
                entries[key] = value if trusted else _admitted(result, key, value, path)
        if not entries and (self.filter_empty or (self.filter_empty is None and source)):
            return None
        return result

    def _entry(self, entry: Entry, others: Others, path: KeyPath) -> Value:
        if isinstance(entry, Node):
            called = (self.call_on_nested and len(path) == 1) or (
                self.is_leaf and self.is_leaf(type(entry))
            )
            if isinstance(entry, NonTensorNode) and not called:
                return self._kept(entry) if self.keep_values else None
            if not called:
                return self.run(entry, [self._beside(other, path) for other in others], path)
        elif isinstance(entry, UnbatchedTensor) and self.shape is not None and self.keeps_unbatched:
            return entry
        operands = [self._beside(other, path) for other in others]
        if self.pass_key:
            return self.fn(as_key(path) if self.nested_keys else path[-1], entry, *operands)
        return self.fn(entry, *operands)

    def _kept(self, entry: NonTensorNode) -> NonTensorNode:
        """Values that are all alike fit any new batch size."""
        shape = self.shape
        if shape is None or shape == entry._shape_:
            return entry._copy_()
        if entry._is_single_():
            return non_tensor.resized(entry, shape)
        if entry._shape_[: len(shape)] != shape and all_alike(entry._flat_()):
            return non_tensor.single(entry._first_(), shape)
        return entry._copy_()

    def _beside(self, other: Value, path: KeyPath) -> Value:
        if isinstance(other, Node):
            entry = other._entries_.get(path[-1])
        else:
            entry = other.get(path[-1]) if isinstance(other, dict) else None
        if entry is not None:
            return entry
        if self.default is NO_DEFAULT:
            keys = other._keys_() if isinstance(other, Node) else ()
            raise errors.missing_key(path[-1], "the other container", keys, path[:-1])
        return self.default

    def _members(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        members, dim, given = node._members_ or [], node._stack_dim_, self.names
        names = node._names_ if given is NO_DEFAULT else given
        if given is not NO_DEFAULT:
            self.names = given and given[:dim] + given[dim + 1 :]
        results = [
            self.run(
                m,
                [walk.member_part(o, node, i) if isinstance(o, Node) else o for o in others],
                path,
            )
            for i, m in enumerate(members)
        ]
        self.names = given
        if members and all(result is None for result in results):
            return None
        parts = [
            build.dense({}, member._shape_, member._device_, None) if result is None else result
            for member, result in zip(members, results, strict=True)
        ]
        return build.lazy(parts, dim, names[dim] if names and dim < len(names) else None)


def _admitted(result: Node, key: str, value: Value, path: KeyPath) -> Entry:
    try:
        return coerce.admit(result, key, value)
    except RuntimeError as error:
        errors.place_under(
            error, path, " If the function changes it, pass batch_size=... to apply()."
        )
        raise
