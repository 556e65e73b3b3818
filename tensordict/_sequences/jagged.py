"""A ragged tensor as the run of all its tokens, and the lengths that cut the run into rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.errors import DimensionError
from tensordict._core.node import Entry, N, Node, Reason, kind_of
from tensordict._core.types import KeyPath
from tensordict._padding import densify, ragged
from tensordict._torch.tensors import ragged_dim
from tensordict._tree.rebuild import Rebuild


def lengths(jagged: Tensor) -> Tensor:
    """Return the length of each row of a jagged tensor, as int64 on its device."""
    if not (isinstance(jagged, Tensor) and is_ragged(jagged)):
        found = (
            f"a plain tensor of shape {list(jagged.shape)}. For a padded one, sum its mask"
            if isinstance(jagged, Tensor)
            else f"a {type(jagged).__name__}"
        )
        raise TypeError(f"lengths() takes a jagged tensor, but got {found}.")
    tensor = as_jagged(jagged, ())
    counts: Tensor | None = tensor.lengths()  # type: ignore[attr-defined]  # Only with gaps between the rows.
    return offsets_of(tensor).diff().long() if counts is None else counts.to(torch.int64, copy=True)


def is_ragged(entry: object) -> TypeGuard[Tensor]:
    """Say whether something is a tensor whose rows differ in shape."""
    return isinstance(entry, Tensor) and (_is_jagged(entry) or not kind_of(entry).is_regular)


def as_jagged(tensor: Tensor, path: KeyPath) -> Tensor:
    """A nested tensor in the jagged layout, which varies in one dimension only."""
    if _is_jagged(tensor):
        return tensor
    return ragged.nested(tensor.unbind(), torch.jagged, path)


def _is_jagged(tensor: Tensor) -> bool:
    # Its layout would be read through `__torch_function__`, which takes 20 microseconds.
    return hasattr(tensor, "offsets")


def offsets_of(tensor: Tensor) -> Tensor:
    """Where each row of a jagged tensor starts, and the last one ends."""
    offsets: Tensor = tensor.offsets()  # type: ignore[attr-defined]  # torch's stubs lack it.
    return offsets


class Run:
    """The tokens of a jagged tensor.

    Attributes:
        tokens: All of them, in order, along the first dimension.
        offsets: Where each row starts in `tokens`, and the last one ends.
        dim: The dimension of the jagged tensor whose size varies.
    """

    def __init__(self, tokens: Tensor, offsets: Tensor, dim: int = 1) -> None:
        self.tokens, self.offsets, self.dim = tokens, offsets, dim

    @staticmethod
    def of(tensor: Tensor, path: KeyPath) -> Run:
        """Take a tensor apart. A plain one has rows of one length."""
        if not is_ragged(tensor):
            rows, length = tensor.shape[:2]
            return Run(tensor.flatten(0, 1), torch.arange(rows + 1, device=tensor.device) * length)
        tensor = as_jagged(tensor, path)
        if tensor.lengths() is not None:  # type: ignore[attr-defined]  # There are gaps between the rows.
            tensor = kind_of(tensor).from_rows(tensor, tensor.unbind())
        dim, offsets = ragged_dim(tensor), offsets_of(tensor)
        tokens = tensor.values() if dim == 1 else tensor.values().movedim(dim - 1, 0)
        start, end = int(offsets[0]), int(offsets[-1])
        if start or end != len(tokens):  # It is a view of some rows.
            tokens, offsets = tokens[start:end], offsets - start
        return Run(tokens, offsets, dim)

    def jagged(self) -> Tensor:
        """Put the tensor together again."""
        values = self.tokens if self.dim == 1 else self.tokens.movedim(0, self.dim - 1)
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, jagged_dim=self.dim)


def without_stacks(batch: N, function: str) -> N:
    """The batch with dense containers for its lazy stacks, and jagged tensors where rows differ."""
    if -1 in batch._shape_:
        raise DimensionError(
            f"{function}() takes ragged entries, but here the batch size {list(batch._shape_)} "
            "itself is ragged. Use pad_sequence() or cat() on the members."
        )
    return densify.Densifier(torch.jagged).tree(batch)


def rebuilt(node: N, rows: int, change: Callable[[KeyPath, Entry], Entry | None]) -> N:
    """A tree of dense containers with another number of rows, whose leaves `change` makes."""
    return _WithRows(rows, change).whole(node)


class _WithRows(Rebuild):
    reason = Reason.EXACT

    def __init__(self, rows: int, change: Callable[[KeyPath, Entry], Entry | None]) -> None:
        self.rows, self.change = rows, change

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: object) -> Entry | None:
        return self.change(path, entry)

    def container(
        self, node: Node, entries: dict[str, Entry], others: object, path: KeyPath
    ) -> Node:
        return build.dense(entries, (self.rows, *node._shape_[1:]), node._device_, node._names_)

    def stack(self, node: Node, others: object, path: KeyPath) -> Node | None:
        return self.level(node, (), path)
