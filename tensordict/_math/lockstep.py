"""The short path of pointwise operations: the leaves of alike containers, side by side in lists.

torch's `_foreach_` functions take such lists, and need few kernels on an accelerator. Whatever is
unusual gives None or False here, and is left to the general code, which also names the key of an
error.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tensordict._core.entries.stacked import is_stack, members_of
from tensordict._core.index import is_traced
from tensordict._core.node import EntryInfo, N, Node, unwrapped
from tensordict._torch.tensors import foreach
from tensordict._tree import split

# Any: a tensor for each leaf, or one number for all. The two are told apart by exact type.
Column: TypeAlias = Any

_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_LAYOUT = attrgetter("shape", "dtype", "device")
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


class _Use(enum.Enum):
    """What is to be done with the leaves, which decides what a tree may hold."""

    COMPUTE = enum.auto()
    COMPARE = enum.auto()  # Text would have to be compared too.
    WRITE = enum.auto()


def has_fused_form(fn: Callable[..., object]) -> bool:
    """Say whether torch can apply `fn` to a list of tensors here."""
    return not is_traced() and fn in _FUSED


def mapped(
    node: N, fn: Callable[..., Tensor], others: Sequence[object], keeps_text: bool = True
) -> N | None:
    """`fn` of each leaf and its partners. Without `keeps_text`, a tree with text gives None."""
    columns = _columns(node, others, _Use.COMPUTE if keeps_text else _Use.COMPARE)
    if columns is None:
        return None
    leaves, partners = columns[0], [column for column in columns[1:] if type(column) is list]
    for column in partners:  # Else torch would let rows meet features.
        if [tensor.ndim for tensor in column] != [leaf.ndim for leaf in leaves]:
            return None
    try:
        # One fused call is one node for autograd, which would tie all leaves together.
        unfused = is_traced() or torch.is_autocast_enabled() or _watched([leaves, *partners])
        fused = None if unfused or not leaves else _fused(fn)
        results = _each(fn, columns) if fused is None else list(fused(*columns))
    except (RuntimeError, TypeError):
        return None
    results.reverse()
    return node._map_(lambda _: results.pop())


def modified(node: Node, fn: Callable[..., object], others: Sequence[object]) -> bool:
    """Call an in-place function on all leaves, and say whether it did. If not, nothing changed."""
    fused = None if is_traced() else _fused(fn)
    columns = None if fused is None else _columns(node, others, _Use.WRITE)
    if fused is None or columns is None or not columns[0]:
        return False
    leaves, partners = columns[0], [column for column in columns[1:] if type(column) is list]
    try:
        if _watched([leaves, *partners]) or not _writable(leaves) or not _fit(leaves, partners):
            return False
        # With one dtype, the first leaf fails before any is changed.
        places = {leaf.dtype: place for place, leaf in enumerate(leaves)}
        for place in places.values() if len(places) > 1 else ():
            rehearse(fn, leaves[place], [c[place] if type(c) is list else c for c in columns[1:]])
        fused(*columns)
    except (RuntimeError, TypeError):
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


def _columns(node: Node, others: Sequence[object], use: _Use) -> list[Column] | None:
    """The tensors of `node`, in the order that `_map_` meets them, and then those of each other."""
    columns: list[Column] = []
    for other in (node, *others):
        if type(other) in _NUMBERS:
            columns.append(other)
            continue
        found: list[Tensor] = []
        if not (isinstance(other, Node) and _gather(node, other, found, use)):
            return None
        columns.append(found)
    return columns


def _gather(node: Node, other: Node, found: list[Tensor], use: _Use) -> bool:
    """List the tensors of `other` in the order of `node`, and say whether the two are alike."""
    ours, theirs = node._entries_, other._entries_
    if node._shape_ != other._shape_:
        return False
    if type(ours) is not dict or type(theirs) is not dict:
        return _gather_members(node, other, found, use)
    if len(ours) != len(theirs):
        return False
    if use is _Use.WRITE and node is other and node._backing_ is not None:
        node._backing_.check_writable(unwrapped(node))
    for key, entry in ours.items():
        partner: Any = entry if ours is theirs else theirs.get(key)  # Any: told by exact type.
        if type(entry) in _PLAIN and type(partner) in _PLAIN:
            found.append(partner)
        elif not (isinstance(entry, Node) and isinstance(partner, Node)):
            return False
        elif entry._is_leaf_ or partner._is_leaf_:
            if use is _Use.COMPARE or entry._is_leaf_ != partner._is_leaf_:
                return False
        elif not _gather(entry, partner, found, use):
            return False
    return True


def _gather_members(node: Node, other: Node, found: list[Tensor], use: _Use) -> bool:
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
    return all([_gather(m, p, found, use) for m, p in zip(members, parts, strict=True)])


def _fused(fn: Callable[..., object]) -> Callable[..., Any] | None:
    if not isinstance(fn, partial):
        return _FUSED.get(fn)
    fused = _FUSED.get(fn.func)
    return fused and partial(fused, **fn.keywords)


def _each(fn: Callable[..., Tensor], columns: list[Column]) -> list[Tensor]:
    count = len(columns[0])
    return list(map(fn, *[c if type(c) is list else [c] * count for c in columns]))


def _watched(columns: list[list[Tensor]]) -> bool:
    """Whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any([t.requires_grad for column in columns for t in column])


def _writable(leaves: list[Tensor]) -> bool:
    """An expanded or a sparse tensor has a stride of 0, and a nested one raises."""
    return all([0 not in tensor.stride() and not tensor.is_inference() for tensor in leaves])


def _fit(leaves: list[Tensor], partners: list[list[Tensor]]) -> bool:
    """Whether each partner is just like its leaf, and none changes midway as a leaf does."""
    if not partners:
        return True
    layouts = list(map(_LAYOUT, leaves))
    if any([list(map(_LAYOUT, column)) != layouts for column in partners]):
        return False
    # A sparse partner has no storage, and raises.
    read = {tensor.untyped_storage().data_ptr() for column in partners for tensor in column}
    return read.isdisjoint([leaf.untyped_storage().data_ptr() for leaf in leaves])
