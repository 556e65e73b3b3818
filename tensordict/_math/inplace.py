"""Pointwise operations in place. All leaves are checked before the first one is changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.entries.stacked import holders
from tensordict._core.entries.tensor import storages, write_obstacle
from tensordict._core.errors import DimensionError
from tensordict._core.index import is_traced
from tensordict._core.layout import broadcasts_to, shape_of
from tensordict._core.node import (
    Described,
    Entry,
    EntryInfo,
    N,
    Node,
    entry_shape,
    kind_of,
    unwrapped,
)
from tensordict._core.types import KeyPath, Plan, Shape
from tensordict._math import lockstep, pairwise
from tensordict._math.operands import LeafOperand, Operand, OperandLike, Scalar, line_up
from tensordict._tree import walk
from tensordict._tree.rebuild import Rebuild


def modify(node: N, fn: Callable[..., object], *others: OperandLike, fills: bool = False) -> N:
    """Call an in-place function on each leaf and the matching part of each other operand."""
    if lockstep.modified(node, fn, others):
        return node
    return Modification(fn, fills).run(*line_up(node, others, grows=False))


def fill(node: N, path: KeyPath, value: Scalar | Tensor) -> N:
    """Write one value into every tensor at or below `path`."""
    owner = walk.holder_of(node, path)
    if unwrapped(owner)._is_dense_ and isinstance(value, (int, float)):
        entry = owner._describe_(path[-1])
        if type(entry) is Tensor and kind_of(entry).is_regular and not entry.is_inference():
            try:  # One step needs no plan: torch refuses it whole, or does it.
                owner._modify_(path[-1], lambda tensor: tensor.fill_(value))
            except RuntimeError as error:
                raise pairwise.at_key(error, path) from None
            return node
    planner = _Planner(Modification(Tensor.fill_, fills=True), set())
    operands = line_up(node, [value], grows=False)[1]
    for holder in holders(owner):
        entry = holder._describe_(path[-1])
        if (child := walk.as_child(entry)) is None:
            planner.leaf(holder, path, entry, operands)
        else:
            planner.run(child, operands, path)
    node._commit_(planner.plan)
    return node


class Modification:
    """One in-place function.

    Args:
        fn: Changes its first argument.
        fills: Whether it only overwrites, so that elements may share memory.
        masked: Whether it selects rows, and so leaves alone the tensors that have none.
    """

    def __init__(
        self, fn: Callable[..., object], fills: bool = False, masked: bool = False
    ) -> None:
        self.fn = fn
        self.fills = fills
        self.masked = masked

    def run(self, node: N, operands: list[Operand]) -> N:
        """Validate the whole change, then make it."""
        written: set[int] = set()
        # An operand may be one of the leaves, as in `td *= td["mask"]`, and must not change midway.
        for operand in operands:
            if isinstance(operand.value, Tensor):
                operand.value = operand.value.clone()
            elif isinstance(operand.value, Node) and not is_traced():
                written = storages(walk.live_tensors(node))
        planner = _Planner(self, written)
        planner.run(node, operands)
        node._commit_(planner.plan)
        return node

    def apply(self, leaf: Tensor, values: Sequence[LeafOperand]) -> None:
        """Change one tensor."""
        if kind_of(leaf).is_regular or not (self.fills or pairwise.needs_rows(leaf, values)):
            self.fn(leaf, *values)
            return
        for row in pairwise.rows_of(leaf, values):
            self.fn(*row)


class _Planner(Rebuild):
    """Goes down a tree beside the operands, and collects validated steps in place of a new tree.

    Attributes:
        written: The storages that the steps write to.
    """

    reads = False

    def __init__(self, change: Modification, written: set[int]) -> None:
        self.change, self.written = change, written
        self.plan: Plan = []
        self.rehearsed: set[tuple[object, ...]] = set()
        self.shared: set[tuple[KeyPath, int]] = set()

    def part(self, other: Operand, stack: Node, position: int) -> Operand:
        return other.member(stack, position)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Sequence[Operand], path: KeyPath
    ) -> None:
        if node._backing_ is not None and not is_compiling():
            node._backing_.check_writable(unwrapped(node))

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Sequence[Operand]) -> None:
        if not others or pairwise.holds_tensors(entry):
            self.run(entry, _partners(others, path, nested=True), path)

    def leaf(
        self, holder: Node, path: KeyPath, entry: Described, others: Sequence[Operand]
    ) -> None:
        kind, change = kind_of(entry), self.change
        if isinstance(entry, Node) or not kind.is_tensor:
            return
        if not kind.has_rows and (change.masked or self._met_before(entry, path)):
            return
        partners, shape = _partners(others, path, nested=False), entry_shape(entry)
        try:
            values = pairwise.arguments(entry, len(shape), partners)
            if kind.is_regular or isinstance(entry, EntryInfo):
                _check_shapes(shape, values)
            else:
                for row, *parts in pairwise.rows_of(entry, values):
                    _check_shapes(shape_of(row), parts)  # type: ignore[arg-type]  # The first is a row.
            self._check_kernel(entry, values)
        except (RuntimeError, TypeError) as error:
            raise pairwise.at_key(error, path) from None
        if self.written:
            values = [
                v.clone() if isinstance(v, Tensor) and self.written & storages([v]) else v
                for v in values
            ]
        self.plan.append((holder._modify_, path[-1], lambda tensor: change.apply(tensor, values)))

    def _met_before(self, entry: Tensor | EntryInfo, path: KeyPath) -> bool:
        """The members of a lazy stack may share a tensor without rows, which must change once."""
        if isinstance(entry, EntryInfo) or is_traced():
            return False
        place = (path, entry.data_ptr())
        met = place in self.shared
        self.shared.add(place)
        return met

    def _check_kernel(self, leaf: Tensor | EntryInfo, values: list[LeafOperand]) -> None:
        if is_compiling():  # A trace fails before any of it has run.
            return
        if isinstance(leaf, Tensor) and (obstacle := write_obstacle(leaf, None, self.change.fills)):
            raise RuntimeError(obstacle)
        kinds = [(v.dtype, v.device, v.ndim > 0) for v in values if isinstance(v, Tensor)]
        mix = (leaf.dtype, leaf.device, *kinds)
        if mix not in self.rehearsed:
            self.rehearsed.add(mix)
            lockstep.rehearse(self.change.fn, leaf, values)


def _partners(operands: Sequence[Operand], path: KeyPath, nested: bool) -> list[Operand]:
    partners = []
    for operand in operands:
        partner = pairwise.descend(operand, path) if isinstance(operand.value, Node) else operand
        if partner.value is None:
            raise pairwise.one_sided(path, False, "In place, the other needs every key.")
        if partner is not operand and nested != isinstance(partner.value, Node):
            raise pairwise.unlike_kinds(path)
        partners.append(partner)
    return partners


def _check_shapes(shape: Shape, values: Sequence[LeafOperand]) -> None:
    for value in values:
        if isinstance(value, Tensor) and not broadcasts_to(shape_of(value), shape):
            raise DimensionError(
                f"An operand of shape {list(shape_of(value))} does not broadcast to the entry's "
                f"shape {list(shape)}."
            )
