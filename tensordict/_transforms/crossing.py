"""Taking a container apart for `vmap`, and putting it together with one dimension less or more.

The two halves run on either side of torch's own work, so the first returns a function that does
the second. Per-row values cross as their slot numbers, which torch maps like any other tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor, stacked
from tensordict._core.entries.cells import Cells, Pool
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import along
from tensordict._core.layout import tidy_names
from tensordict._core.node import Entry, Node, Reason, kind_of, unwrapped
from tensordict._core.types import Names, Shape
from tensordict._torch.functorch import varies_in_vmap
from tensordict._tree import split

# Each takes the tensors as torch hands them back, and the size of the mapped dimension.
EntryBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Entry]
TensorBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Tensor]
NodeBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Node]

Unlike: TypeAlias = list[dict[str, Entry]]
"""For each member of a lazy stack, the entries that cannot be stacked with those of the others."""


class MappedPool(Pool):
    """Values that batched slots select from, so that none can be read until `vmap` returns."""

    __slots__ = ("active",)

    def __init__(self, source: Pool) -> None:
        super().__init__([], source.size, [source])
        source.lent = self.active = True

    def is_mapped(self) -> bool:
        """Whether this `vmap`, or one around it, is still running."""
        return self.active or super().is_mapped()


class Crossing:
    """One container on its way into or out of the mapped function.

    Args:
        node: The container.
        dim: The batch dimension to remove or, going outward, to add. None does neither.
        outward: Whether it is a result.
        left_behind: Each container that went in without the unlike entries of its members, with
            those. It gets them back if it comes out. All crossings of a call share the list.

    Attributes:
        tensors: What torch is to map.
        pools: The per-row values that went in.
        build: Makes the container on the other side.
    """

    def __init__(
        self, node: Node, dim: int | None, outward: bool, left_behind: list[tuple[Node, Unlike]]
    ) -> None:
        self.outward, self.left_behind = outward, left_behind
        self.tensors: list[Tensor] = []
        self.pools: list[MappedPool] = []
        self.build = self._container(node, dim)

    def _container(self, node: Node, dim: int | None) -> NodeBuilder:
        if isinstance(node, NonTensorNode):
            return self._values(node, dim)
        if stacked.is_stack(node):
            if dim is None or dim < node._stack_dim_ + self.outward:
                return self._lazy_stack(node, dim)
            if dim == node._stack_dim_ and not self.outward:
                return self._across_members(node, dim)
        dense = self._dense(node, node._read_all_(), dim)
        for entered, unlike in self.left_behind if self.outward else ():
            if entered is unwrapped(node) and dim is not None:
                return lambda tensors, size: _rejoined(dense(tensors, size), unlike, dim)
        return dense

    def _dense(self, node: Node, held: Mapping[str, Entry], dim: int | None) -> NodeBuilder:
        # Nearly all entries are plain tensors that torch maps, and then only need a place.
        all_cross = dim == 0 if self.outward else dim is not None
        parts: dict[str, int | EntryBuilder] = {}
        for key, entry in held.items():
            if all_cross and type(entry) is Tensor:
                parts[key] = len(self.tensors)
                self.tensors.append(entry)
            else:
                parts[key] = self._entry(entry, node, dim)

        def assemble(tensors: Sequence[Tensor], size: int) -> Node:
            entries = {
                key: tensors[part] if isinstance(part, int) else part(tensors, size)
                for key, part in parts.items()
            }
            shape, names = self._shape(node._shape_, dim, size), self._names(node._names_, dim)
            return node._wrap_(build.dense(entries, shape, node._device_, names), Reason.EXACT)

        return assemble

    def _lazy_stack(self, node: Node, dim: int | None) -> NodeBuilder:
        parts = [self._container(member, dim) for member in stacked.members_of(unwrapped(node))]
        name = stacked.stack_name(node)
        stack_dim = node._stack_dim_ + (0 if dim is None else 1 if self.outward else -1)
        return lambda tensors, size: node._wrap_(
            build.lazy([part(tensors, size) for part in parts], stack_dim, name), Reason.EXACT
        )

    def _across_members(self, node: Node, dim: int) -> NodeBuilder:
        """Map over the members of a lazy stack. Only what they have alike can go in."""
        alike: dict[str, Entry] = {}
        for key in node._keys_():
            with contextlib.suppress(RuntimeError):  # The shapes differ.
                alike[key] = node._read_(key)
        unlike = [
            {key: entry for key, entry in member._read_all_().items() if key not in alike}
            for member in stacked.members_of(unwrapped(node))
        ]
        dense = self._dense(node, alike, dim)
        if not any(unlike):
            return dense

        def assemble(tensors: Sequence[Tensor], size: int) -> Node:
            entered = dense(tensors, size)
            self.left_behind.append((unwrapped(entered), unlike))
            return entered

        return assemble

    def _entry(self, entry: Entry, holder: Node, dim: int | None) -> EntryBuilder:
        if isinstance(entry, NonTensorNode):
            # Where there are no rows, a list is one value and not one for each row.
            return self._values(entry, dim if self.outward or holder._shape_ else None)
        if isinstance(entry, Node):
            return self._container(entry, dim)
        kind = kind_of(entry)
        if kind.has_rows:
            return self._tensor(entry, dim)
        data = self._carried(entry) if self.outward and varies_in_vmap(entry) else _kept(entry)
        return lambda tensors, size: kind.rebatched(
            data(tensors, size), self._shape(holder._shape_, dim, size)
        )

    def _tensor(self, tensor: Tensor, dim: int | None) -> TensorBuilder:
        if not self.outward:
            return _kept(tensor) if dim is None else self._carried(tensor)
        if dim is None or varies_in_vmap(tensor):
            return self._carried(tensor)
        # torch expands a result that is the same in all rows rightly only along dimension 0.
        shape = tuple(tensor.shape)
        return lambda _, size: tensor.unsqueeze(dim).expand(self._shape(shape, dim, size))

    def _carried(self, tensor: Tensor) -> TensorBuilder:
        place = len(self.tensors)
        self.tensors.append(tensor)
        return lambda tensors, _: tensors[place]

    def _values(self, entry: NonTensorNode, dim: int | None) -> NodeBuilder:
        shape, pool, varying = entry._shape_, entry._cells_.pool, entry._varying_
        if entry._cells_.uniform:
            return lambda _, size: non_tensor.resized(entry, self._shape(shape, dim, size))
        if dim is None:
            return lambda _, size: entry._copy_()
        if not self.outward:
            if varying is not None and dim not in varying:
                return lambda _, size: entry._index_(along(dim, 0, shape))._copy_()
            pool = MappedPool(pool)
            self.pools.append(pool)
        slots = self._tensor(entry._slots_(), dim)

        def assemble(tensors: Sequence[Tensor], size: int) -> Node:
            new = self._shape(shape, dim, size)
            kind = build.non_tensor_stack if new else build.non_tensor_data
            return non_tensor.make(
                kind, Cells(pool, new, False, slots(tensors, size)), new
            )._copy_()

        return assemble

    def _shape(self, shape: Shape, dim: int | None, size: int) -> Shape:
        if dim is None:
            return shape
        return shape[:dim] + ((size, *shape[dim:]) if self.outward else shape[dim + 1 :])

    def _names(self, names: Names, dim: int | None) -> Names:
        if names is None or dim is None:
            return names
        return tidy_names(
            names[:dim] + ((None, *names[dim:]) if self.outward else names[dim + 1 :])
        )


def _kept(tensor: Tensor) -> TensorBuilder:
    return lambda tensors, size: tensor


def _rejoined(result: Node, unlike: Unlike, dim: int) -> Node:
    """A lazy stack of the rows of a result, each with the entries that it had left behind."""
    rows = split.unbind(unwrapped(result), dim)
    members = [
        build.dense({**own, **row._read_all_()}, row._shape_, row._device_, row._names_)
        for row, own in zip(rows, unlike, strict=True)
    ]
    return result._wrap_(build.lazy(members, dim, None), Reason.EXACT)
