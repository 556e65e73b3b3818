"""Taking a container apart for `vmap`, and putting it together with one dimension less or more.

Per-row values cross as their slot numbers, which torch maps like any other tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import Cells, Pool
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.index import along
from tensordict._core.layout import tidy_names
from tensordict._core.node import Entry, Node, Reason
from tensordict._core.types import Names, Shape
from tensordict._torch.functorch import varies_in_vmap
from tensordict._tree import walk

# Each takes the tensors as torch hands them back, and the size of the mapped dimension.
EntryBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Entry]
TensorBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Tensor]
NodeBuilder: TypeAlias = Callable[[Sequence[Tensor], int], Node]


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

    Attributes:
        tensors: What torch is to map.
        pools: The per-row values that went in.
        build: Makes the container on the other side.
    """

    def __init__(self, node: Node, dim: int | None, outward: bool) -> None:
        """`dim` is the batch dimension to remove or, going outward, to add. None does neither."""
        self.outward = outward
        self.tensors: list[Tensor] = []
        self.pools: list[MappedPool] = []
        self.build = self._container(node, dim)

    def _container(self, node: Node, dim: int | None) -> NodeBuilder:
        if isinstance(node, NonTensorNode):
            return self._values(node, dim)
        if node._members_ is not None and (dim is None or dim < node._stack_dim_ + self.outward):
            return self._lazy_stack(node, dim)
        parts = {key: self._entry(entry, node, dim) for key, entry in node._read_all_().items()}

        def assemble(tensors: Sequence[Tensor], size: int) -> Node:
            entries = {key: part(tensors, size) for key, part in parts.items()}
            shape, names = self._shape(node._shape_, dim, size), self._names(node._names_, dim)
            return node._wrap_(build.dense(entries, shape, node._device_, names), Reason.EXACT)

        return assemble

    def _lazy_stack(self, node: Node, dim: int | None) -> NodeBuilder:
        parts = [self._container(member, dim) for member in node._members_ or ()]
        name = walk.stack_name(node)
        stack_dim = node._stack_dim_ + (0 if dim is None else 1 if self.outward else -1)
        return lambda tensors, size: node._wrap_(
            build.lazy([part(tensors, size) for part in parts], stack_dim, name), Reason.EXACT
        )

    def _entry(self, entry: Entry, holder: Node, dim: int | None) -> EntryBuilder:
        if isinstance(entry, NonTensorNode):
            # Where there are no rows, a list is one value and not one for each row.
            return self._values(entry, dim if self.outward or holder._shape_ else None)
        if isinstance(entry, Node):
            return self._container(entry, dim)
        if not isinstance(entry, UnbatchedTensor):
            return self._tensor(entry, dim)
        data = self._carried(entry) if self.outward and varies_in_vmap(entry) else _kept(entry)
        return lambda tensors, size: UnbatchedTensor(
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
