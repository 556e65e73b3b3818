"""Pointwise operations: pairing the leaves of a container with those of other operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeGuard

import torch
from torch import Tensor

from tensordict._core.entries.stacked import every_key, is_stack
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.layout import shape_of, starts_with
from tensordict._core.locking import lock, locked_like
from tensordict._core.node import Described, Entry, N, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath
from tensordict._math import lockstep, search
from tensordict._math.operands import LeafOperand, Operand, OperandLike, line_up, spread
from tensordict._tree import structure, walk
from tensordict._tree.rebuild import Rebuild
from tensordict._tree.write import coerce, rows

LeafFunction: TypeAlias = Callable[..., Tensor]
Default: TypeAlias = Tensor | float | Literal["intersection"] | None
"""What stands in for an entry that one side lacks."""


def unary(
    node: N, fn: Callable[[Tensor], Tensor], views: bool = False, device: torch.device | None = None
) -> N:
    """Apply a function of one tensor, as `_map_` does. The result is locked if `node` is."""
    try:
        result = lockstep.mapped(node, fn, ()) if lockstep.has_fused_form(fn) else None
        result = node._map_(fn, views, device) if result is None else result
    except RuntimeError:
        result = Pairing(fn).whole(node)  # It fails again, and names the key.
    return locked_like(result, node)


def binary(node: N, fn: LeafFunction, other: OperandLike, default: Default = None) -> N:
    """Apply a function of a leaf and the matching part of `other`."""
    return pointwise(node, fn, (other,), default)


def pointwise(
    node: N,
    fn: LeafFunction,
    others: Sequence[OperandLike],
    default: Default = None,
    locks: bool = True,
) -> N:
    """Apply a function of a leaf and the matching part of each other operand."""
    result = lockstep.mapped(node, fn, others)
    if result is None:
        first, operands = line_up(node, others)
        result = Pairing(fn, default).whole(first, operands)
        # Programs written for PyPI's tensordict go on to set keys in `locked * mask`.
        locks = locks and not any([operand.per_row for operand in operands])
    return lock(result) if locks and node._locked_ else result


def into(out: N | None, result: N, missing: rows.Missing = rows.Missing.CREATE) -> N:
    """The `out=` form of an operation: copy `result` into the tensors of `out`, if there is one."""
    if out is None:
        return result
    for path, holder, _ in walk.listed(result, leaves_only=True):
        target = walk.owner_of(out, path)
        if target is not None and target._has_(path[-1]):
            found, wanted = (_show_type(node._describe_(path[-1])) for node in (target, holder))
            if found != wanted:
                raise RuntimeError(f"At key {show_key(path)}, out must hold {wanted}, not {found}.")
    rows.write(out, None, result, missing)
    return out


def _show_type(entry: Described) -> str:
    return f"{'non-tensor' if isinstance(entry, Node) else entry.dtype}{list(entry_shape(entry))}"


class Pairing(Rebuild):
    """One pointwise call, with an `Operand` for each of its other arguments.

    Subclasses change the rules for non-tensor and for missing entries.
    """

    def __init__(self, fn: LeafFunction, default: Default = None) -> None:
        if isinstance(default, str) and default != "intersection":
            raise TypeError(
                f'default must be a tensor, a number, "intersection" or None, but got {default!r}.'
            )
        self.fn = fn
        self.default = default

    # The steps of a rebuild.

    def for_plain(self, node: Node, others: Sequence[Operand]) -> LeafFunction | None:
        if not all([operand.keeps_batch_of(node) for operand in others]):
            return None
        given = [(at, each) for at, each in enumerate(others) if not isinstance(each.value, Node)]
        fn = self.fn

        def call_with_all(leaf: Tensor, *partners: Tensor) -> Tensor:
            values: list[LeafOperand] = list(partners)
            for at, operand in given:
                values.insert(at, operand.beside(leaf.ndim))
            return fn(leaf, *values)

        return call_with_all if given else fn

    def tables(self, node: Node, others: Sequence[Operand]) -> list[Mapping[str, Entry]] | None:
        return super().tables(node, [each.value for each in others if isinstance(each.value, Node)])

    def explain(self, error: Exception, path: KeyPath) -> None:
        at_key(error, path)

    def part(self, other: Operand, stack: Node, position: int) -> Operand:
        return other.member(stack, position)

    def leaf(
        self, holder: Node, path: KeyPath, entry: Entry | None, others: Sequence[Operand]
    ) -> Entry | None:
        """The result for one key, which any side may lack."""
        below = [descend(operand, path) for operand in others]
        sides = [entry, *[b.value for b, o in zip(below, others, strict=True) if b is not o]]
        present = [side for side in sides if side is not None]
        if any([holds_values(side) for side in present]):
            return self.values(holder, entry, others, path)
        if len(present) < len(sides):
            if not holds_tensors(present[0]):
                return self.hollow(entry, path)
            if self.default is None:
                raise self.missing(path, entry is None)
            if isinstance(self.default, str):
                return None
            entry = self.stand_in(present[0]) if entry is None else entry
            below = [b.holding(self.stand_in(present[0])) if b.value is None else b for b in below]
        if len({isinstance(side, Node) for side in present}) > 1:
            raise unlike_kinds(path)
        if isinstance(entry, Node):
            return self.run(entry, below, path)
        assert entry is not None
        try:
            return self.tensor(holder, entry, below)
        except (RuntimeError, TypeError) as error:
            raise at_key(error, path) from None

    def child(
        self, holder: Node, path: KeyPath, entry: Node, others: Sequence[Operand]
    ) -> Entry | None:
        return self.leaf(holder, path, entry, others)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Sequence[Operand], path: KeyPath
    ) -> Node:
        """Add the keys that only the other containers have."""
        theirs = [every_key(each.value) for each in others if isinstance(each.value, Node)]
        ours = node._keys_() if theirs else ()
        for key in dict.fromkeys([key for keys in theirs for key in keys if key not in ours]):
            if (result := self.leaf(node, (*path, key), None, others)) is not None:
                entries[key] = result
        return structure.like(node, entries)

    # The rules for one key.

    def tensor(self, node: Node, leaf: Tensor, operands: Sequence[Operand]) -> Tensor:
        """The result for one tensor of any kind."""
        for operand in operands:
            # A leaf with fewer features than its partner must not meet it with its rows.
            if leaf.ndim >= operand.ndim > 0 and not (operand.per_row or operand.picks):
                leaf = spread(leaf, operand.ndim, operand.value.ndim)
        kind, batch, values = kind_of(leaf), node._shape_, arguments(leaf, leaf.ndim, operands)
        if needs_rows(leaf, values):
            result = kind.from_rows(leaf, [self.fn(*row) for row in rows_of(leaf, values)])
        else:
            result = kind.computed(self.fn(leaf, *values), batch)
        if kind.has_rows and not (starts_with(result, batch) or _has_batch(result, batch)):
            raise DimensionError(
                f"The result has shape {list(shape_of(result))}, which does not start with the "
                f"batch size {list(batch)}."
            )
        return result

    def values(
        self, node: Node, entry: Entry | None, operands: Sequence[Operand], path: KeyPath
    ) -> Entry | None:
        """The result for a key with non-tensor values. Those of the first operand are kept."""
        if entry is None:
            return None
        partners = [descend(o, path).value for o in operands if isinstance(o.value, Node)]
        if not holds_values(entry) or any([holds_tensors(partner) for partner in partners]):
            raise unlike_kinds(path)
        return kind_of(entry).carried(entry)

    def hollow(self, entry: Entry | None, path: KeyPath) -> Entry | None:
        """The result for a nested container without tensors that one side lacks."""
        return entry._map_(coerce.same_tensor) if isinstance(entry, Node) else None

    def stand_in(self, present: Entry) -> Entry:
        """What takes the place of a missing entry, given the entry that the other side has."""
        if isinstance(present, Node):
            return structure.skeleton(present, keep_values=False)
        return torch.as_tensor(self.default)

    def missing(self, path: KeyPath, in_first: bool) -> KeyError:
        """The error for a key that one side lacks."""
        return one_sided(path, in_first, "Give both the same keys, for example with select().")


def _has_batch(tensor: Tensor, batch: tuple[int, ...]) -> bool:
    """`starts_with`, for a batch size that may hold -1."""
    return shape_of(tensor)[: len(batch)] == batch


def descend(operand: Operand, path: KeyPath) -> Operand:
    """The entry of a container at the end of `path`, None if it has none. Others stay as is."""
    other = operand.value
    if not isinstance(other, Node):
        return operand
    entry = other._entries_.get(path[-1])
    if entry is None and is_stack(other) and path[-1] in every_key(other):
        raise KeyMismatchError(
            f"Only some members of the other lazy stack have the key {show_key(path)}."
        )
    return operand.holding(entry)


def holds_values(entry: object) -> TypeGuard[Node]:
    """Say whether an entry is a leaf on which torch does not compute."""
    return isinstance(entry, Node) and entry._is_leaf_


def holds_tensors(entry: Entry | None) -> bool:
    """Say whether an entry is a tensor or has one below it."""
    return search.any_tensor(entry) if isinstance(entry, Node) else entry is not None


def arguments(leaf: Described, rank: int, operands: Sequence[Operand]) -> list[LeafOperand]:
    """The values to combine with one leaf."""
    if not kind_of(leaf).has_rows and any([o.per_row and o.ndim > 0 for o in operands]):
        raise DimensionError(
            f"An {walk.class_of(leaf).__name__} has no rows to combine with those of a tensor "
            "operand. Exclude the entry, or pass a number."
        )
    return [operand.beside(rank) for operand in operands]


def needs_rows(leaf: Tensor, values: Sequence[LeafOperand]) -> bool:
    """Say whether torch can pair these only row by row.

    It combines a ragged leaf with scalars, and with jagged tensors that have its very offsets.
    """
    if kind_of(leaf).is_regular:
        return False
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]
    return any(
        [not t.layout == leaf.layout == torch.jagged or t.shape != leaf.shape for t in tensors]
    )


def rows_of(leaf: Tensor, values: Sequence[LeafOperand]) -> list[tuple[LeafOperand, ...]]:
    """Each row of a ragged leaf, followed by the values for that row."""
    own = kind_of(leaf).rows(leaf)
    columns: list[Sequence[LeafOperand]] = [own]
    for value in values:
        parts: Sequence[LeafOperand] = (value,)
        if isinstance(value, Tensor) and value.ndim == leaf.ndim:
            parts = kind_of(value).rows(value)
        columns.append([parts[0]] * len(own) if len(parts) == 1 else parts)
    return list(zip(*columns, strict=True))


def at_key(error: Exception, path: KeyPath) -> Exception:
    """Add the key to an error from torch, and keep its class."""
    error.args = (f"At key {show_key(path)}: {error}",)
    return error


def one_sided(path: KeyPath, in_first: bool, advice: str) -> KeyError:
    """The error for a key that the first operand lacks, or else another one."""
    has, lacks = ("other", "first") if in_first else ("first", "other")
    return KeyMismatchError(
        f"keys in tensordicts mismatch: the {has} container has the key {show_key(path)}, and the "
        f"{lacks} does not. {advice}"
    )


def unlike_kinds(path: KeyPath) -> KeyError:
    """The error for a key that holds different kinds of entry."""
    return KeyMismatchError(
        f"The entries at key {show_key(path)} cannot be paired: they must be all tensors, all "
        "nested containers or all non-tensor values."
    )
