"""The leaves of a container, seen as the parameters or the buffers of a module."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, MutableMapping
from typing import TypeGuard

from torch import Tensor, nn

from tensordict._core import errors
from tensordict._core.layout import starts_with
from tensordict._core.node import Node
from tensordict._tree import walk


class Registry(MutableMapping[str, Tensor]):
    """A live stand-in for a module's `_parameters` or `_buffers`, with dotted names.

    torch reads and replaces tensors through those dicts. As the container is the only store,
    `Module.to`, `functional_call` and `export` see and change the entries themselves.
    """

    def __init__(self, node: Node, parameters: bool) -> None:
        self.node = node
        self.parameters = parameters

    def _holds(self, entry: object) -> TypeGuard[Tensor]:
        return isinstance(entry, Tensor) and is_parameter(entry) is self.parameters

    def _locate(self, name: str) -> tuple[Node, str]:
        found = locate(self.node, name)
        if found is None or not self._holds(found[0]._read_(found[1])):
            raise KeyError(name)
        return found

    def __getitem__(self, name: str) -> Tensor:
        holder, key = self._locate(name)
        tensor = holder._read_(key)
        assert isinstance(tensor, Tensor)
        return tensor

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        holder, key = locate(self.node, name) or (self.node, name)
        if tensor is not None and not starts_with(tensor, holder._shape_):
            raise errors.batch_mismatch(name, holder._shape_, tensor.shape)
        holder._change_({key: tensor})

    def __delitem__(self, name: str) -> None:
        holder, key = self._locate(name)
        holder._delete_(key)

    def _tensors(self) -> dict[str, Tensor]:
        found = walk.entries(self.node)
        return {".".join(path): entry for path, _, entry in found if self._holds(entry)}

    def items(self) -> ItemsView[str, Tensor]:
        """The tensors in one walk. The inherited method would search the tree for each name."""
        return self._tensors().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors())

    def __len__(self) -> int:
        return len(self._tensors())


def is_parameter(tensor: Tensor) -> bool:
    """`isinstance(tensor, nn.Parameter)`, which runs slow Python code for a plain tensor."""
    kind = type(tensor)
    return kind is nn.Parameter or (kind is not Tensor and isinstance(tensor, nn.Parameter))


def locate(node: Node, name: str) -> tuple[Node, str] | None:
    """The holder and key of the entry with a dotted name. A key may have dots of its own."""
    if node._has_(name):
        return node, name
    parts = tuple(name.split("."))
    if (holder := walk.owner_of(node, parts)) is not None and holder._has_(parts[-1]):
        return holder, parts[-1]
    for cut in range(1, len(parts)):
        child = walk.child_of(node, ".".join(parts[:cut]))
        found = None if child is None else locate(child, ".".join(parts[cut:]))
        if found is not None:
            return found
    return None
