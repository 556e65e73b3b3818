"""Reading the leaves of any container in blocks, so that data on disk is never all in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor

from tensordict._core.entries import stacked
from tensordict._core.index import along
from tensordict._core.node import Entry, EntryInfo, Node, as_child, entry_shape, kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._tree import walk

BLOCK_ELEMENTS = 2**22
BLOCK_OBJECTS = 2**14


class Member(NamedTuple):
    """One of the `total` members that a lazy stack has along `dim`."""

    dim: int
    position: int
    total: int


Members: TypeAlias = tuple[Member, ...]
"""The way to an entry through the lazy stacks above it, the outermost first."""


def members_of(stack: Node) -> list[Member]:
    """The members of a lazy stack."""
    total = stack._shape_[stack._stack_dim_]
    return [Member(stack._stack_dim_, position, total) for position in range(total)]


def placed(index: Shape, members: Members) -> Shape:
    """Where an element of the innermost member lies in the outermost stack."""
    whole = list(index)
    for member in reversed(members):
        whole.insert(member.dim, member.position)
    return tuple(whole)


class Piece(NamedTuple):
    """A leaf as one container holds it. In a lazy stack, a leaf has a piece in each member."""

    holder: Node
    key: str
    described: Entry | EntryInfo
    members: Members = ()


class ElementRun(NamedTuple):
    """Consecutive elements of a piece.

    Attributes:
        values: A dense tensor, or a flat list of objects.
        shape: Their shape.
        start: The position of their first row in the piece.
        row: The row of a ragged piece that they are.
    """

    values: Tensor | list[object]
    shape: Shape
    start: int = 0
    row: Shape = ()

    def locate(self, position: int) -> Shape:
        """Where the element at a flat position lies in the piece."""
        index: list[int] = []
        for size in reversed(self.shape):
            position, rest = divmod(position, size)
            index.insert(0, rest)
        return (*self.row, index[0] + self.start, *index[1:]) if index else self.row


def require_container(function: str, value: object) -> Node:
    """The argument of a function, if it is a container."""
    if as_child(value) is None or not isinstance(value, Node):
        raise TypeError(
            f"{function}() takes a container, but got a {type(value).__name__}. Put tensors in "
            "one, as with TensorDict(x=tensor)."
        )
    return value


def pieces(node: Node) -> list[tuple[KeyPath, Piece]]:
    """Every leaf, unread, with those that only some members of a lazy stack have."""
    found = []
    has_stacks = stacked.is_stack(node)
    for path, holder, entry in walk.entries(node, by_member=True, numbered=True):
        if isinstance(entry, Node) and not entry._is_leaf_:
            has_stacks = has_stacks or stacked.is_stack(entry)
            continue
        key, members = _decoded(node, path) if has_stacks else (path, ())
        found.append((key, Piece(holder, path[-1], entry, members)))
    return found


def _decoded(node: Node, numbered: KeyPath) -> tuple[KeyPath, Members]:
    """Take the positions of members out of a path."""
    key: list[str] = []
    members: list[Member] = []
    for part in numbered[:-1]:
        if stacked.is_stack(node):
            members.append(Member(node._stack_dim_, int(part), node._shape_[node._stack_dim_]))
            node = stacked.member_at(node, int(part))
        else:
            key.append(part)
            child = walk.child_of(node, part)
            assert child is not None, "the walk came this way"
            node = child
    return (*key, numbered[-1]), tuple(members)


def is_one_block(entry: object) -> TypeGuard[Tensor]:
    """Say whether an entry is a small plain tensor, which `blocks` would give as it is."""
    if type(entry) is not Tensor or not kind_of(entry).is_regular:
        return False
    return (
        entry.layout is torch.strided
        and entry.numel() <= BLOCK_ELEMENTS
        and not (entry.is_meta or entry.is_quantized)
    )


def blocks(piece: Piece, by_rows: bool = False) -> Iterator[ElementRun]:
    """Read a piece. Ragged rows come one by one, and with `by_rows` so do any others."""
    described = piece.described
    kind, shape = kind_of(described), entry_shape(described)
    if by_rows or not kind.is_regular:
        whole = described if isinstance(described, Tensor) else piece.holder._read_(piece.key)
        assert isinstance(whole, Tensor)
        for at, row in enumerate(whole.detach().unbind()):
            yield ElementRun(row, tuple(row.shape), row=(at,))
        return
    limit = BLOCK_ELEMENTS if kind.is_tensor else BLOCK_OBJECTS
    if math.prod(shape) <= limit:
        entry = piece.holder._read_(piece.key) if isinstance(described, EntryInfo) else described
        yield ElementRun(_values(entry), shape)
        return
    step = max(limit // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        rows = min(step, shape[0] - start)
        if isinstance(described, Tensor) and described.layout is not torch.strided:
            part: Entry = described.to_sparse().narrow_copy(0, start, rows)
        elif isinstance(described, Tensor):
            part = described[start : start + rows]
        else:
            part = piece.holder._read_(piece.key, along(0, slice(start, start + rows), shape))
        yield ElementRun(_values(part), (rows, *shape[1:]), start)


def _values(entry: Entry) -> Tensor | list[object]:
    if not isinstance(entry, Tensor):
        return kind_of(entry).elements(entry)
    tensor: Tensor = kind_of(entry).plain(entry)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


_COMPUTABLE = {
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def computable(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that torch can reduce and compare, as it cannot float8 or uint16."""
    if tensor.dtype in _COMPUTABLE:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() else tensor.double()


def first_true(mask: Tensor) -> int:
    """The flat position of the first True."""
    return int(mask.reshape(-1).to(torch.uint8).argmax())


def show_index(index: Shape) -> str:
    """An index as it would stand in brackets."""
    return f"[{', '.join(map(str, index))}]"


def brief(value: object, width: int = 32) -> str:
    """A value in one short line."""
    if isinstance(value, str):
        return repr(value if len(value) <= width else f"{value[: width - 3]}...")
    text = " ".join(repr(value).split())
    return text if len(text) <= width else f"{text[: width - 3]}..."
