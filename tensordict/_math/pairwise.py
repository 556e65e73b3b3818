"""Pointwise operations: pairing the leaves of a container with those of other operands."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.leaves import nested_like, shape_of
from tensordict._core.locking import lock, locked_like
from tensordict._core.node import Entry, N, Node
from tensordict._core.types import KeyPath, Value
from tensordict._math import lockstep
from tensordict._math.operands import Operand, OperandLike, line_up, spread
from tensordict._tree import structure, walk
from tensordict._tree.write import coerce, rows

LeafFunction: TypeAlias = Callable[..., Tensor]
Default: TypeAlias = Tensor | float | Literal["intersection"] | None
"""What stands in for an entry that one side lacks."""

_Table: TypeAlias = "Mapping[str, Entry] | None"


def unary(
    node: N, fn: Callable[[Tensor], Tensor], views: bool = False, device: torch.device | None = None
) -> N:
    """Apply a function of one tensor, as `_map_` does. The result is locked if `node` is."""
    try:
        result = None if views or device else lockstep.mapped(node, fn, ())
        result = node._map_(fn, views, device) if result is None else result
    except RuntimeError:
        result = Pairing(fn).run(node, [])  # It fails again, and names the key.
    return locked_like(result, node)


def binary(
    node: N, fn: LeafFunction, other: OperandLike, default: Default = None, locks: bool = True
) -> N:
    """Apply a function of a leaf and the matching part of `other`."""
    return pointwise(node, fn, (other,), default, locks)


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
        result = Pairing(fn, default).run(first, operands)
        # Programs written for PyPI's tensordict go on to set keys in `locked * mask`.
        locks = locks and not any([operand.per_row for operand in operands])
    return lock(result) if locks and node._locked_ else result


def into(out: N | None, result: N, missing: rows.Missing = rows.Missing.CREATE) -> N:
    """The `out=` form of an operation: copy `result` into the tensors of `out`, if there is one."""
    if out is None:
        return result
    for path, holder in walk.walk(result, leaves_only=True):
        target = walk.owner_of(out, path)
        if target is not None and path[-1] in target._keys_():
            found, wanted = (_tensor_type(n, path[-1]) for n in (target, holder))
            if found != wanted:
                raise RuntimeError(f"At key {show_key(path)}, out must hold {wanted}, not {found}.")
    rows.write(out, None, result, missing)
    return out


def _tensor_type(node: Node, key: str) -> str:
    described = node._describe_(key)
    dtype = "non-tensor" if isinstance(described, Node) else described.dtype
    return f"{dtype}{list(walk.entry_shape(described))}"


class Pairing:
    """One pointwise call. Subclasses change the rules for non-tensor and for missing entries."""

    def __init__(self, fn: LeafFunction, default: Default = None) -> None:
        if isinstance(default, str) and default != "intersection":
            raise TypeError(
                f'default must be a tensor, a number, "intersection" or None, but got {default!r}.'
            )
        self.fn = fn
        self.default = default

    def run(self, node: N, operands: list[Operand], path: KeyPath = ()) -> N:
        """The result for one container, whose operands are lined up with it."""
        if node._is_non_tensor_:
            return node._map_(coerce.same_tensor)
        if node._members_ is not None:
            members = [
                self.run(member, [operand.member(node, i) for operand in operands], path)
                for i, member in enumerate(node._members_)
            ]
            return node._wrap_(structure.restacked(node, members))
        ours = node._read_all_()
        tables = _tables(node, operands)
        entries: dict[str, Entry] = {}
        for key in _all_keys(ours, operands):
            entry = ours.get(key)
            result: Entry | None = None
            if tables is not None and type(entry) is Tensor:
                result = self._plain_leaf(entry, key, operands, tables)
            if result is None:
                result = self.entry(node, entry, operands, (*path, key))
            if result is not None:
                entries[key] = result
        return node._wrap_(structure.like(node, entries))

    def _plain_leaf(
        self, leaf: Tensor, key: str, operands: list[Operand], tables: list[_Table]
    ) -> Tensor | None:
        """A shortcut for `entry`. It gives None for anything unusual, and for any error."""
        rank = leaf.ndim
        values = []
        try:
            for operand, table in zip(operands, tables, strict=True):
                values.append(operand.beside(rank) if table is None else table.get(key))
                if table is not None and (
                    type(values[-1]) is not Tensor or values[-1].ndim != rank
                ):
                    return None
            return None if leaf.is_nested else self.fn(leaf, *values)
        except (RuntimeError, TypeError):
            return None

    def entry(
        self, node: Node, entry: Entry | None, operands: list[Operand], path: KeyPath
    ) -> Entry | None:
        """The result for one key, which any side may lack. None leaves the key out."""
        below = [descend(operand, path) for operand in operands]
        sides = [entry, *[b.value for b, o in zip(below, operands, strict=True) if b is not o]]
        present = [side for side in sides if side is not None]
        if any([isinstance(side, NonTensorNode) for side in present]):
            return self.values(node, entry, operands, path)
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
            return self.leaf(node, entry, below)
        except (RuntimeError, TypeError) as error:
            raise at_key(error, path) from None

    def leaf(self, node: Node, leaf: Tensor, operands: list[Operand]) -> Tensor:
        """The result for one tensor."""
        for operand in operands:
            # A leaf with fewer features than its partner must not meet it with its rows.
            if leaf.ndim >= operand.ndim > 0 and not (operand.per_row or operand.picks):
                leaf = spread(leaf, operand.ndim, operand.value.ndim)
        result = call(self.fn, leaf, arguments(leaf, leaf.ndim, operands))
        shape = node._shape_
        if isinstance(leaf, UnbatchedTensor):
            return UnbatchedTensor(result, shape)
        if isinstance(result, UnbatchedTensor):
            result = result.as_subclass(Tensor)
        if not coerce.starts_with(result, shape) and shape_of(result)[: len(shape)] != shape:
            raise DimensionError(
                f"The result has shape {list(shape_of(result))}, which does not start with the "
                f"batch size {list(shape)}."
            )
        return result

    def values(
        self, node: Node, entry: Entry | None, operands: list[Operand], path: KeyPath
    ) -> Entry | None:
        """The result for a key with non-tensor values. Those of the first operand are kept."""
        if entry is None:
            return None
        partners = [descend(o, path).value for o in operands if isinstance(o.value, Node)]
        if not isinstance(entry, NonTensorNode) or any([holds_tensors(p) for p in partners]):
            raise unlike_kinds(path)
        return entry._copy_()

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


def _tables(node: Node, operands: list[Operand]) -> list[_Table] | None:
    """The entries of each operand that has some, if all are sure to keep the batch size."""
    tables: list[_Table] = []
    for operand in operands:
        value = operand.value
        if isinstance(value, Node):
            if operand.picks or value._shape_ != node._shape_ or type(value._entries_) is not dict:
                return None
        elif isinstance(value, Tensor):
            fits = operand.per_row and operand.ndim <= len(node._shape_) + len(operand.picks)
            if type(value) is not Tensor or (value.ndim and not fits):
                return None
        tables.append(value._entries_ if isinstance(value, Node) else None)
    return tables


def _all_keys(ours: Mapping[str, Entry], operands: list[Operand]) -> list[str]:
    keys = dict.fromkeys(ours)
    for operand in operands:
        if isinstance(operand.value, Node):
            keys.update(dict.fromkeys(every_key(operand.value)))
    return list(keys)


def descend(operand: Operand, path: KeyPath) -> Operand:
    """The entry of a container at the end of `path`, None if it has none. Others stay as is."""
    other = operand.value
    if not isinstance(other, Node):
        return operand
    entry = other._entries_.get(path[-1])
    if entry is None and other._members_ is not None and path[-1] in every_key(other):
        raise KeyMismatchError(
            f"Only some members of the other lazy stack have the key {show_key(path)}."
        )
    return operand.holding(entry)


def every_key(node: Node) -> Collection[str]:
    """The keys of a container, with those that only some members of a lazy stack have."""
    if node._members_ is None:
        return node._keys_()
    return dict.fromkeys([key for member in node._members_ for key in every_key(member)])


def holds_tensors(entry: Entry | None) -> bool:
    """Say whether an entry is a tensor or has one below it."""
    if isinstance(entry, Node):
        return any([True for _ in walk.stored_tensors(entry)])
    return entry is not None


def arguments(leaf: object, rank: int, operands: list[Operand]) -> list[Value]:
    """The values to combine with one leaf."""
    if isinstance(leaf, UnbatchedTensor) and any([o.per_row and o.ndim > 0 for o in operands]):
        raise DimensionError(
            "An UnbatchedTensor has no rows to combine with those of a tensor operand. Exclude "
            "the entry, or pass a number."
        )
    return [operand.beside(rank) for operand in operands]


def call(fn: LeafFunction, leaf: Tensor, values: list[Value]) -> Tensor:
    """Call `fn`, row by row where torch cannot pair a nested tensor with the values."""
    if not (leaf.is_nested and needs_rows(leaf, values)):
        return fn(leaf, *values)
    return nested_like(leaf, [fn(*row) for row in rows_of(leaf, values)])


def needs_rows(leaf: Tensor, values: list[Value]) -> bool:
    """Say whether any value is neither a scalar nor jagged with the very offsets of `leaf`."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]
    return any(
        [not t.layout == leaf.layout == torch.jagged or t.shape != leaf.shape for t in tensors]
    )


def rows_of(leaf: Tensor, values: list[Value]) -> list[tuple[Value, ...]]:
    """Each row of a nested tensor, followed by the values for that row."""
    count = leaf.size(0)
    columns: list[Sequence[Value]] = [leaf.unbind()]
    for value in values:
        has_rows = isinstance(value, Tensor) and value.ndim == leaf.ndim
        parts = value.unbind() if has_rows else (value,)
        columns.append(parts * count if len(parts) == 1 else parts)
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
