"""The short path of pointwise operations: the leaves of alike containers, side by side in lists.

torch's `_foreach_` functions take such lists, and need few kernels on an accelerator. Whatever is
unusual gives None or False here, and is left to the general code, which also names the key of an
error.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tensordict._core.entries.stacked import is_stack, members_of
from tensordict._core.index import is_traced
from tensordict._core.node import EntryInfo, N, Node, unwrapped
from tensordict._torch.tensors import foreach
from tensordict._tree import split
from tensordict._tree.write.at_once import can_write_each, is_watched

# Any: a tensor for each leaf, or one number for all. The two are told apart by exact type.
AlignedTensors: TypeAlias = Any

_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_HALVES = frozenset([torch.float16, torch.bfloat16])
_NUMBERS = (float, int, bool)
_FUSED_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 mul neg pow reciprocal round sigmoid sign sin sinh
    sqrt sub tan tanh trunc
""".split()  # noqa: SIM905  As a list it would take 37 lines.
_FUSED = {
    **{getattr(torch, n): foreach(n) for n in [*_FUSED_NAMES, "maximum", "minimum", "rsqrt"]},
    **{getattr(Tensor, f"{n}_"): foreach(f"{n}_") for n in [*_FUSED_NAMES, "zero"]},
}
_FUSED[Tensor.copy_] = foreach("copy_")
# These give the same bits for a number as for a tensor of it without dimensions.
_TAKE_EITHER = frozenset(
    [getattr(torch, n) for n in ["add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"]]
    + [Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_]
)


class _Use(enum.Enum):
    """What is to be done with the leaves, which decides what a tree may hold."""

    COMPUTE = enum.auto()
    COMPARE = enum.auto()  # Text would have to be compared too.
    WRITE = enum.auto()
    COPY = enum.auto()  # Text would have to be written too.


# Reading a member of an enum is slow.
_COMPUTE, _COMPARE, _WRITE, _COPY = _Use.COMPUTE, _Use.COMPARE, _Use.WRITE, _Use.COPY
_WRITES = (_WRITE, _COPY)


def has_fused_form(fn: Callable[..., object]) -> bool:
    """Say whether torch can apply `fn` to a list of tensors here."""
    return not is_traced() and fn in _FUSED


def mapped(
    node: N, fn: Callable[..., Tensor], others: Sequence[object], keeps_text: bool = True
) -> N | None:
    """`fn` of each leaf and its partners. Without `keeps_text`, a tree with text gives None."""
    columns = _columns(node, others, _COMPUTE if keeps_text else _COMPARE)
    if columns is None:
        return None
    leaves, partners = columns[0], [column for column in columns[1:] if type(column) is list]
    try:
        # One fused call is one node for autograd, which would tie all leaves together.
        unfused = is_traced() or torch.is_autocast_enabled() or is_watched([leaves, *partners])
        fused = None if unfused or not leaves else _fused(fn)
        columns = columns if unfused or partners else _with_number_as_tensor(fn, columns)
        results = _each(fn, columns) if fused is None else list(fused(*columns))
    except (RuntimeError, TypeError, OverflowError):
        return None
    results.reverse()
    return node._map_(lambda _: results.pop())


def modified(node: Node, fn: Callable[..., object], others: Sequence[object]) -> bool:
    """Call an in-place function on all leaves, and say whether it did. If not, nothing changed."""
    fused = None if is_traced() else _fused(fn)
    use = _COPY if fn is Tensor.copy_ else _WRITE
    columns = None if fused is None else _columns(node, others, use)
    if fused is None or columns is None or not columns[0]:
        return False
    leaves, partners = columns[0], [column for column in columns[1:] if type(column) is list]
    try:
        if not can_write_each(leaves, partners):
            return False
        dtypes = [leaf.dtype for leaf in leaves]
        if fn is Tensor.mul_ and not partners and not _HALVES.isdisjoint(dtypes):
            return False  # The fused call rounds the number first, which makes 0.999 a 1.
        # With one dtype, the first leaf fails before any is changed.
        for place in map(dtypes.index, set(dtypes)) if len(set(dtypes)) > 1 else ():
            rehearse(fn, leaves[place], [c[place] if type(c) is list else c for c in columns[1:]])
        fused(*(columns if partners else _with_number_as_tensor(fn, columns)))
    except (RuntimeError, TypeError, OverflowError):
        return False
    return True


def rehearse(fn: Callable[..., object], leaf: Tensor | EntryInfo, values: Sequence[object]) -> None:
    """Let torch judge the dtypes, devices and numbers of an in-place call, on single elements."""
    samples = [
        torch.ones((1,) if v.ndim else (), dtype=v.dtype, device=v.device)
        if isinstance(v, Tensor)
        else v
        for v in values
    ]
    fn(torch.ones(1, dtype=leaf.dtype, device=leaf.device or "cpu"), *samples)


def _columns(node: Node, others: Sequence[object], use: _Use) -> list[AlignedTensors] | None:
    """The tensors of `node`, in the order that `_map_` meets them, and then those of each other."""
    leaves: list[Tensor] | None = None
    columns: list[AlignedTensors] = []
    for other in others:
        if type(other) in _NUMBERS:
            columns.append(other)
            continue
        own: list[Tensor] = []
        found: list[Tensor] = []
        if not (isinstance(other, Node) and _gather(node, other, own, found, use)):
            return None
        leaves = own
        columns.append(found)
    if leaves is None:
        leaves = []
        if not _gather(node, node, leaves, None, use):
            return None
    return [leaves, *columns]


def _gather(
    node: Node, other: Node, own: list[Tensor], found: list[Tensor] | None, use: _Use
) -> bool:
    """List the tensors of `node`, and in its order those of `other`. Say if the two are alike."""
    store = node if node._source_ is None else node._source_
    beside = other if other._source_ is None else other._source_
    if store._shape_ != beside._shape_:
        return False
    if not (store._is_dense_ and beside._is_dense_):
        return _gather_members(node, other, own, found, use)
    ours, theirs = store._entries_, beside._entries_
    if len(ours) != len(theirs):
        return False
    writes = use in _WRITES
    if writes and store._backing_ is not None:
        store._backing_.check_writable(store)
    entry: Any  # Any: its kind and its partner's are told by exact type.
    for key, entry in ours.items():
        partner: Any = entry if found is None else theirs.get(key)
        if type(entry) is Tensor is type(partner) or {type(entry), type(partner)} <= _PLAIN:
            own.append(entry)
            if found is not None:
                # With unlike ranks, torch would let rows meet features. A write compares shapes.
                if not writes and entry.ndim != partner.ndim:
                    return False
                found.append(partner)
        elif not (isinstance(entry, Node) and isinstance(partner, Node)):
            return False
        elif entry._is_leaf_ or partner._is_leaf_:
            if use in (_COMPARE, _COPY) or entry._is_leaf_ != partner._is_leaf_:
                return False
        elif not _gather(entry, partner, own, found, use):
            return False
    return True


def _gather_members(
    node: Node, other: Node, own: list[Tensor], found: list[Tensor] | None, use: _Use
) -> bool:
    if not is_stack(node):
        return False
    members, dim = members_of(unwrapped(node)), node._stack_dim_
    parts: Sequence[Node]
    if is_stack(other) and other._stack_dim_ == dim:
        parts = members_of(unwrapped(other))
    elif type(other._entries_) is dict:
        parts = split.unbind(unwrapped(other), dim)
    else:
        return False
    return all([_gather(m, p, own, found, use) for m, p in zip(members, parts, strict=True)])


def _fused(fn: Callable[..., object]) -> Callable[..., Any] | None:
    if not isinstance(fn, partial):
        return _FUSED.get(fn)
    fused = _FUSED.get(fn.func)
    return fused and partial(fused, **fn.keywords)


def _each(fn: Callable[..., Tensor], columns: list[AlignedTensors]) -> list[Tensor]:
    count = len(columns[0])
    return list(map(fn, *[c if type(c) is list else [c] * count for c in columns]))


def _with_number_as_tensor(
    fn: Callable[..., object], columns: list[AlignedTensors]
) -> list[AlignedTensors]:
    """On the CPU, torch converts a number anew for each leaf, which takes as long as the rest."""
    leaves, number = columns[0], columns[-1]
    if len(columns) != 2 or type(number) not in (float, int) or fn not in _TAKE_EITHER:
        return columns
    dtypes = {leaf.dtype for leaf in leaves}
    # Narrower types compute with the number in more bits than they have.
    if len(leaves) < 3 or dtypes not in ({torch.float32}, {torch.float64}):
        return columns
    if not all([leaf.is_cpu for leaf in leaves]):
        return columns
    return [leaves, [torch.full((), number, dtype=dtypes.pop(), device="cpu")] * len(leaves)]
