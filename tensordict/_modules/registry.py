"""The leaves of a container, seen as the parameters or the buffers of a module."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, MutableMapping
from typing import TypeGuard

from torch import Tensor, nn

from tensordict._core import errors
from tensordict._core.node import Node
from tensordict._tree import walk
from tensordict._tree.write import coerce


class Registry(MutableMapping[str, Tensor]):
    """A live stand-in for a module's `_parameters` or `_buffers`, with dotted names.

    torch reads and replaces tensors through those dicts. As the container is the only store,
    `Module.to`, `functional_call` and `export` see and change the entries themselves.
    """

    def __init__(self, node: Node, parameters: bool) -> None:
        self.node = node
        self.parameters = parameters

    def _holds(self, entry: object) -> TypeGuard[Tensor]:
        return isinstance(entry, Tensor) and isinstance(entry, nn.Parameter) is self.parameters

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
        if tensor is not None and not coerce.starts_with(tensor, holder._shape_):
            raise errors.batch_mismatch(name, holder._shape_, tensor.shape)
        holder._change_({key: tensor})

    def __delitem__(self, name: str) -> None:
        holder, key = self._locate(name)
        holder._delete_(key)

    def _tensors(self) -> dict[str, Tensor]:
        leaves = walk.leaves(self.node).items()
        return {".".join(path): leaf for path, leaf in leaves if self._holds(leaf)}

    def items(self) -> ItemsView[str, Tensor]:
        """The tensors in one walk. The inherited method would search the tree for each name."""
        return self._tensors().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors())

    def __len__(self) -> int:
        return len(self._tensors())


def locate(node: Node, name: str) -> tuple[Node, str] | None:
    """The holder and key of the entry with a dotted name. A key may have dots of its own."""
    if name in node._keys_():
        return node, name
    parts = name.split(".")
    for cut in range(1, len(parts)):
        child = walk.child_of(node, ".".join(parts[:cut]))
        found = None if child is None else locate(child, ".".join(parts[cut:]))
        if found is not None:
            return found
    return None
