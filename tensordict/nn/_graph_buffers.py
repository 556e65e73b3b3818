"""The fixed memory of a recorded call, which is all that a CUDA graph can read and write."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from tensordict._core.entries.non_tensor import NonTensorNode, clone_tensor
from tensordict._core.errors import show_place
from tensordict._core.keys import NestedKey, key_tree
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Value
from tensordict._torch import pytree
from tensordict._tree import structure, walk
from tensordict._tree.write import assign

Call = tuple[tuple[Value, ...], dict[str, Value]]
"""Positional and keyword arguments."""


class Buffers:
    """The memory that a recorded call reads and writes, and the copies to and from it."""

    def __init__(self, call: Call, in_keys: list[NestedKey] | None) -> None:
        self.in_keys = in_keys
        self.call: Call = _map(_copied, _map(self._needed, call))
        self.inputs = self._values(self.call)
        self.output: Value = None
        for place, value in self._values(call).items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise RuntimeError(
                    f"{_name(place)} requires a gradient, which cannot pass through a graph. "
                    "Detach it, or let the function read it from its enclosing scope."
                )

    def _needed(self, value: Value) -> Value:
        if not (self.in_keys and isinstance(value, Node)):
            return value
        return structure.select(value, key_tree(self.in_keys), strict=False)

    def _values(self, call: Call) -> dict[KeyPath, Value]:
        """Each tensor or other value among the arguments, by its place."""
        values: dict[KeyPath, Value] = {}
        named = dict([*enumerate(call[0]), *call[1].items()])
        for route, argument in pytree.tree_flatten_with_path(named, walk.is_node)[0]:
            place = pytree.keystr(route)
            if not isinstance(argument, Node):
                values[place,] = argument
                continue
            for path, leaf in walk.leaves(self._needed(argument)).items():
                values[place, *path] = leaf._plain_() if isinstance(leaf, NonTensorNode) else leaf
        return values

    def require_cuda(self) -> None:
        """Raise if any input is elsewhere, as a graph would not see it change."""
        for place, value in self.inputs.items():
            if isinstance(value, Tensor) and not value.is_cuda:
                raise ValueError(f"{_name(place)} must be on CUDA, but is on {value.device}.")

    def run(self, function: Callable[..., Value]) -> None:
        """Call the function on the buffers, and keep its output."""
        self.output = function(*self.call[0], **self.call[1])

    def fill(self, call: Call) -> None:
        """Copy new arguments in, after checking that they match the recorded ones."""
        given = self._values(call)
        missing = [_name(place) for place in self.inputs if place not in given]
        if missing:
            raise KeyError(f"The recorded call had {missing}, which this one lacks.")
        for place, recorded in self.inputs.items():
            if _signature(given[place]) != _signature(recorded):
                raise ValueError(
                    f"{_name(place)} was recorded as {_signature(recorded)!r}, but is now "
                    f"{_signature(given[place])!r}. Only the contents of tensors may change."
                )
        for place, recorded in self.inputs.items():
            if isinstance(recorded, Tensor):
                recorded.detach().copy_(given[place].detach())

    def deliver(self, call: Call) -> Value:
        """A copy of the output. Where the function wrote into an argument, so does this."""
        arguments = [*zip(self.call[0], call[0], strict=True)]
        arguments += [(recorded, call[1][name]) for name, recorded in self.call[1].items()]
        inputs = {id(value) for value in self.inputs.values()}
        for recorded, given in arguments:
            if recorded is self.output and isinstance(given, Node):
                leaves = walk.leaves(recorded).items()
                written = {path: _copied(leaf) for path, leaf in leaves if id(leaf) not in inputs}
                assign.Update().run(given, written)
                return given
        return _map(_copied, self.output)


def _map(function: Callable[[Value], Value], tree: Value) -> Value:
    return pytree.tree_map(function, tree, is_leaf=walk.is_node)


def _copied(value: Value) -> Value:
    if isinstance(value, Node):
        return value._map_(clone_tensor)
    return value.detach().clone() if isinstance(value, Tensor) else value


def _signature(value: Value) -> object:
    """What must stay the same about an argument."""
    return (list(value.shape), value.dtype) if isinstance(value, Tensor) else value


def _name(place: KeyPath) -> str:
    return f"argument {place[0]}{show_place(place[1:])}"
