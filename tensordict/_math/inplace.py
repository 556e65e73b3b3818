"""Pointwise operations in place. All leaves are checked before the first one is changed."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError
from tensordict._core.index import is_traced
from tensordict._core.layout import broadcasts_to
from tensordict._core.leaves import shape_of, storages, write_obstacle
from tensordict._core.node import EntryInfo, N, Node, Plan
from tensordict._core.types import KeyPath, Value
from tensordict._math import lockstep, pairwise
from tensordict._math.operands import Operand, OperandLike, line_up
from tensordict._tree import walk


def modify(node: N, fn: Callable[..., object], *others: OperandLike, fills: bool = False) -> N:
    """Call an in-place function on each leaf and the matching part of each other operand."""
    if lockstep.modified(node, fn, others):
        return node
    return Modification(fn, fills).run(*line_up(node, others, grows=False))


def fill(node: N, path: KeyPath, value: Value) -> N:
    """Write one value into every tensor at or below `path`."""
    change = Modification(Tensor.fill_, fills=True)
    change.below(node, path, line_up(node, [value], grows=False)[1], ())
    node._commit_(change.plan)
    return node


class Modification:
    """Collects the validated steps of one in-place call.

    Args:
        fn: Changes its first argument.
        fills: Whether it only overwrites, so that elements may share memory.
        masked: Whether it selects rows, and so leaves unbatched tensors alone.
    """

    def __init__(
        self, fn: Callable[..., object], fills: bool = False, masked: bool = False
    ) -> None:
        self.fn = fn
        self.fills = fills
        self.masked = masked
        self.plan: Plan = []
        self.written: set[int] = set()
        self.rehearsed: set[tuple[object, ...]] = set()

    def run(self, node: N, operands: list[Operand]) -> N:
        """Validate the whole change, then make it."""
        # An operand may be one of the leaves, as in `td *= td["mask"]`, and must not change midway.
        for operand in operands:
            if isinstance(operand.value, Tensor):
                operand.value = operand.value.clone()
            elif isinstance(operand.value, Node) and not is_traced():
                self.written = storages([leaf for _, _, leaf in walk.stored_tensors(node)])
        self.container(node, operands, ())
        node._commit_(self.plan)
        return node

    def container(self, node: Node, operands: list[Operand], path: KeyPath) -> None:
        """Plan the change of every tensor in a tree."""
        if node._members_ is None:
            for key in node._keys_():
                self._entry(node, operands, (*path, key))
        for position, member in enumerate(node._members_ or ()):
            self.container(member, [operand.member(node, position) for operand in operands], path)

    def below(self, node: Node, rest: KeyPath, operands: list[Operand], path: KeyPath) -> None:
        """Plan the change of one existing entry."""
        holder = walk.holder_of(node, rest)
        if holder._members_ is None:
            self._entry(holder, operands, (*path, *rest))
        for member in holder._members_ or ():
            self.below(member, rest[-1:], operands, (*path, *rest[:-1]))

    def _entry(self, node: Node, operands: list[Operand], path: KeyPath) -> None:
        leaf = node._describe_(path[-1])
        if isinstance(leaf, Node):
            if not leaf._is_non_tensor_ and (not operands or pairwise.holds_tensors(leaf)):
                self.container(leaf, _partners(operands, path, nested=True), path)
        elif walk.is_tensor(leaf) and not (self.masked and isinstance(leaf, UnbatchedTensor)):
            partners = _partners(operands, path, nested=False)
            try:
                values = pairwise.arguments(leaf, len(walk.entry_shape(leaf)), partners)
                self._check(leaf, values)
            except (RuntimeError, TypeError) as error:
                raise pairwise.at_key(error, path) from None
            if self.written:
                values = [v.clone() if self.written & storages([v]) else v for v in values]
            self.plan.append((node._modify_, path[-1], lambda tensor: self._apply(tensor, values)))

    def _apply(self, leaf: Tensor, values: list[Value]) -> None:
        by_rows = leaf.is_nested and (self.fills or pairwise.needs_rows(leaf, values))
        for row in pairwise.rows_of(leaf, values) if by_rows else [(leaf, *values)]:
            self.fn(*row)

    def _check(self, leaf: Tensor | EntryInfo, values: list[Value]) -> None:
        if isinstance(leaf, Tensor) and leaf.is_nested:
            for row, *parts in pairwise.rows_of(leaf, values):
                _check_shapes(row, parts)
        else:
            _check_shapes(leaf, values)
        if is_compiling():  # A trace fails before any of it has run.
            return
        if isinstance(leaf, Tensor) and (obstacle := write_obstacle(leaf, None, self.fills)):
            raise RuntimeError(obstacle)
        kinds = [(v.dtype, v.device, v.ndim > 0) for v in values if isinstance(v, Tensor)]
        mix = (leaf.dtype, leaf.device, *kinds)
        if mix not in self.rehearsed:
            self.rehearsed.add(mix)
            lockstep.rehearse(self.fn, leaf, values)


def _partners(operands: list[Operand], path: KeyPath, nested: bool) -> list[Operand]:
    partners = [pairwise.descend(operand, path) for operand in operands]
    for operand, partner in zip(operands, partners, strict=True):
        if partner.value is None:
            raise pairwise.one_sided(path, False, "In place, the other needs every key.")
        if partner is not operand and nested != isinstance(partner.value, Node):
            raise pairwise.unlike_kinds(path)
    return partners


def _check_shapes(leaf: Tensor | EntryInfo, values: list[Value]) -> None:
    shape = leaf.shape
    for value in values:
        if isinstance(value, Tensor) and not broadcasts_to(shape_of(value), shape):
            raise DimensionError(
                f"An operand of shape {list(shape_of(value))} does not broadcast to the entry's "
                f"shape {list(shape)}."
            )
