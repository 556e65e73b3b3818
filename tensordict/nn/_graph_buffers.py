"""The fixed memory of a recorded call, which is all that a CUDA graph can read and write."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from tensordict._core import deprecations
from tensordict._core.entries.non_tensor import clone_tensor
from tensordict._core.entries.stacked import is_stack, member_at
from tensordict._core.errors import show_place
from tensordict._core.keys import NestedKey, key_tree
from tensordict._core.node import Node, as_child, kind_of
from tensordict._core.types import KeyPath, Value
from tensordict._torch import pytree
from tensordict._torch.tensors import copy_each, version_of
from tensordict._tree import structure, walk
from tensordict._tree.write import assign

CallArguments: TypeAlias = tuple[tuple[Value, ...], dict[str, Value]]
"""Positional and keyword arguments."""

ArgumentLeaves: TypeAlias = dict[KeyPath, Value]
"""Tensors and other values by their place: an argument, and then the keys within it."""


class Buffers:
    """The memory that a recorded call reads and writes, and the copies to and from it.

    Attributes:
        call: The arguments that the function was recorded with.
        inputs: Their leaves, before it ran.
        mutated: The places of the tensors that it wrote into.
        bound: The entries that it added to containers or replaced.
        removed: The places of those that it deleted.
    """

    def __init__(self, call: CallArguments, in_keys: list[NestedKey] | None) -> None:
        self.in_keys = in_keys
        for place, value in self._needed_leaves(call).items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise RuntimeError(
                    f"{_name(place)} requires a gradient, which cannot pass through a graph. "
                    "Detach it, or let the function read it from its enclosing scope."
                )
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            self.call: CallArguments = _map(_copied, _map(self._needed, call))
        self.inputs = _leaves(self.call)
        self.signatures = {place: _signature(value) for place, value in self.inputs.items()}
        self.tensors = {p: value for p, value in self.inputs.items() if isinstance(value, Tensor)}
        self.output: Value = None
        self.mutated: list[KeyPath] = []
        self.bound: ArgumentLeaves = {}
        self.removed: list[KeyPath] = []

    def _needed(self, value: Value) -> Value:
        if not (self.in_keys and isinstance(value, Node)):
            return value
        return structure.select(value, key_tree(self.in_keys), strict=False)

    def _needed_leaves(self, call: CallArguments) -> ArgumentLeaves:
        return _leaves(_map(self._needed, call) if self.in_keys else call)

    def require_cuda(self) -> None:
        """Raise if any input is elsewhere, as a graph would not see it change."""
        for place, tensor in self.tensors.items():
            if not tensor.is_cuda:
                raise ValueError(f"{_name(place)} must be on CUDA, but is on {tensor.device}.")

    def run(self, function: Callable[..., Value]) -> None:
        """Call the function on the buffers. Keep its output, and what it did to its arguments."""
        versions = {place: version_of(tensor) for place, tensor in self.tensors.items()}
        before = _arguments(self.call)
        self.output = function(*self.call[0], **self.call[1])
        after = _arguments(self.call)
        if before.keys() != after.keys() or any(after[at] is not before[at] for at in before):
            raise RuntimeError(
                "The function changed a list or a dict among its arguments, which a graph cannot "
                "repeat. Pass a TensorDict, or return the new values."
            )
        left = _leaves(self.call)
        self.mutated = [
            p for p, tensor in self.tensors.items() if version_of(tensor) != versions[p]
        ]
        self.bound = {p: value for p, value in left.items() if value is not self.inputs.get(p)}
        self.removed = [place for place in self.inputs if place not in left]

    def fill(self, call: CallArguments) -> None:
        """Copy new arguments in, after checking that they match the recorded ones."""
        given = self._needed_leaves(call)
        missing = [_name(place) for place in self.inputs if place not in given]
        if missing:
            raise KeyError(f"The recorded call had {missing}, which this one lacks.")
        for place, recorded in self.signatures.items():
            if _signature(given[place]) != recorded:
                raise ValueError(
                    f"{_name(place)} was recorded as {recorded!r}, but is now "
                    f"{_signature(given[place])!r}. Only the contents of tensors may change."
                )
        unknown = [_name(p) for p in given if p not in self.inputs and p not in self.bound]
        if unknown:
            deprecations.warn(
                UserWarning,
                f"The recorded call lacked {unknown}, so the graph does not read that. Give it "
                "from the first call on, or name what the function reads as in_keys.",
            )
        _copy(list(self.tensors.values()), [given[place] for place in self.tensors])

    def deliver(self, call: CallArguments) -> Value:
        """Repeat on the caller's arguments what was done to the buffers, and copy the output."""
        given = _arguments(call)
        if self.mutated:
            leaves = self._needed_leaves(call)
            _copy([leaves[p] for p in self.mutated], [self.tensors[p] for p in self.mutated])
        for place in self.removed:
            assign.delete(*_reached(given, place))
        for place, leaf in self.bound.items():
            assign.set_entry(*_reached(given, place), _copied(leaf))
        own = {
            id(recorded): given[argument]
            for argument, recorded in _arguments(self.call).items()
            if isinstance(recorded, Node) or (argument,) in self.mutated
        }
        return _map(lambda part: own[id(part)] if id(part) in own else _copied(part), self.output)


def _arguments(call: CallArguments) -> dict[str, Value]:
    """Each container, tensor or other value among the arguments, by a name for messages."""
    named = dict([*enumerate(call[0]), *call[1].items()])
    found = pytree.tree_flatten_with_path(named, walk.is_node)[0]
    return {pytree.keystr(route): argument for route, argument in found}


def _leaves(call: CallArguments) -> ArgumentLeaves:
    """For a lazy stack, those of its members, since reading the stack gives copies."""
    leaves: ArgumentLeaves = {}
    for name, argument in _arguments(call).items():
        if as_child(argument) is None:
            leaves[name,] = argument
            continue
        found = walk.entries(argument, read=True, by_member=True, numbered=True, prefix=(name,))
        leaves.update({path: entry for path, _, entry in found if as_child(entry) is None})
    return leaves


def _reached(arguments: dict[str, Value], place: KeyPath) -> tuple[Node, KeyPath]:
    """The deepest container on the way to a place, and the rest of the way."""
    node, path = arguments[place[0]], place[1:]
    while len(path) > 1:
        below = member_at(node, int(path[0])) if is_stack(node) else walk.child_of(node, path[0])
        if below is None:
            break
        node, path = below, path[1:]
    return node, path


def _map(function: Callable[[Value], Value], tree: Value) -> Value:
    return pytree.tree_map(function, tree, is_leaf=walk.is_node)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            copy_each(targets, sources)


def _copied(value: Value) -> Value:
    if isinstance(value, Node):
        return value._map_(clone_tensor)
    return value.detach().clone() if isinstance(value, Tensor) else value


def _signature(value: Value) -> object:
    """What must stay the same about an argument."""
    if isinstance(value, Tensor):
        return list(value.shape), value.dtype
    return kind_of(value).plain(value) if isinstance(value, Node) else value


def _name(place: KeyPath) -> str:
    return f"argument {place[0]}{show_place(place[1:])}"
