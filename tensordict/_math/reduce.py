"""Reducing each leaf, or all leaves together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from tensordict._core import build, deprecations
from tensordict._core.batchop import BatchOp, follow_names
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError, show_place
from tensordict._core.layout import as_dim
from tensordict._core.locking import children
from tensordict._core.node import Entry, N, Node, Reason, unwrapped
from tensordict._core.types import KeyPath, Names, Shape, Value
from tensordict._math import pairwise
from tensordict._math.operands import expanded
from tensordict._tree import combine, shapes, split, stacked, structure, walk

Dim: TypeAlias = int | Sequence[int] | Literal["feature"] | None
Rename: TypeAlias = Callable[[str], str]
Reducer: TypeAlias = Callable[[Tensor, Shape], Tensor]
"""Takes a tensor and at least one dimension, and removes those dimensions."""


def run(
    node: Node,
    fn: Reducer,
    dim: Dim,
    keepdim: bool = False,
    together: bool | None = None,
    rename: Rename | None = None,
    lead: Shape = (),
) -> Value:
    """One call of a reduction: a container, or a tensor if the leaves go `together`.

    `lead` holds the dimensions that `fn` puts in front, as `quantile` does.
    """
    if isinstance(dim, str) and dim != "feature":
        raise TypeError(f'dim must be an int, a tuple of ints, "feature" or None, but got {dim!r}.')
    if isinstance(dim, str) and keepdim:
        raise TypeError('dim="feature" keeps the batch size already, so it takes no keepdim=True.')
    dims = () if dim is None or isinstance(dim, str) else as_tuple(dim)
    if together:
        if isinstance(dim, str):
            return _features_together(node, fn, len(node._shape_), len(lead))
        if not dims:
            return fn(torch.cat([flat(leaf) for leaf in _some_tensors(node)]), (0,))
        joined, dims = side_by_side(node, dims)
        return _reduced(fn, joined, dims, keepdim, len(lead))
    if isinstance(dim, str):
        result = _Features(fn, lead).run(node)
    elif dims:
        result = Along(fn, lead, keepdim).run(node, batch_dims(node, dims))
    else:
        result = Whole(fn, lead, keepdim).run(node)
    return renamed(result, rename)


def as_tuple(dim: int | Sequence[int]) -> Shape:
    """One dimension or several."""
    return tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)  # type: ignore[return-value]  # Other sequences are not supported by torch either.


def batch_dims(node: Node, dims: Shape) -> Shape:
    """Check batch dimensions, and make them non-negative."""
    found = tuple([as_dim(dim, node._shape_) for dim in dims])
    if len(set(found)) < len(found):
        raise DimensionError(f"A dimension appears twice in {list(dims)}.")
    return found


def over_one_dim(fn: Callable[[Tensor, int], Tensor]) -> Reducer:
    """Extend a torch function that takes a single dimension to several."""

    def reducer(tensor: Tensor, dims: Shape) -> Tensor:
        if len(dims) == 1:
            return fn(tensor, dims[0])
        return fn(tensor.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1), 0)

    return reducer


def flat(tensor: Tensor) -> Tensor:
    """All elements of any tensor, in one dimension."""
    if tensor.is_nested:
        return torch.cat([row.reshape(-1) for row in tensor.unbind()] or [tensor.values().view(-1)])
    return (tensor.as_subclass(Tensor) if isinstance(tensor, UnbatchedTensor) else tensor).reshape(
        -1
    )


def side_by_side(node: Node, dims: Shape) -> tuple[Tensor, Shape]:
    """All leaves joined along the first of `dims`, and `dims` made non-negative."""
    _check_has_tensors(node)
    joined = torch.cat(list(dense_tensors(node).values()), dims[0])
    if min(dims) < 0 and joined.ndim > len(node._shape_):
        deprecations.warn(
            FutureWarning,
            "With reduce=True, a negative dim counts from the end of each leaf, and not from the "
            "end of the batch size. Write a non-negative dim.",
        )
    return joined, tuple([as_dim(dim, joined.shape) for dim in dims])


def dense_tensors(node: Node) -> dict[KeyPath, Tensor]:
    """The tensors by key. A lazy stack is read as if it were dense, and must allow that."""
    check_regular(node, ())
    return {path: leaf for path, leaf in walk.leaves(node).items() if isinstance(leaf, Tensor)}


def renamed(node: Node, rename: Rename | None) -> Node:
    """A tree with each key renamed. It is untyped, as the new keys are no fields."""
    if rename is None:
        return node
    node = unwrapped(node)
    if node._members_ is not None:
        return structure.each_member(node, lambda member: renamed(member, rename))
    entries: dict[str, Entry] = {}
    for key, entry in node._read_all_().items():
        name, child = rename(key), walk.as_child(entry)
        if not isinstance(name, str) or name in entries:
            raise KeyError(
                f"key_transform must give distinct strings, but made {name!r} of {key!r}."
            )
        entries[name] = entry if child is None else renamed(child, rename)
    return structure.like(node, entries)


class Along:
    """Reduces batch dimensions. Subclasses keep the traversal, and change which dimensions go."""

    def __init__(self, fn: Reducer, lead: Shape = (), keepdim: bool = False) -> None:
        self.fn = fn
        self.lead = lead
        self.keepdim = keepdim

    def run(self, node: N, dims: Shape = (), path: KeyPath = ()) -> N:
        """Reduce one container along the batch dimensions `dims`."""
        if node._members_ is not None and not stacked.is_regular(node):
            return node._wrap_(self.ragged(node, dims, path))
        shape, names = self.layout(node, dims)
        entries: dict[str, Entry] = {}
        for key, entry in node._read_all_().items():
            result = self.entry(node, entry, dims, shape, (*path, key))
            if result is not None:
                entries[key] = result
        return node._wrap_(build.dense(entries, shape, node._device_, names))

    def entry(
        self, node: Node, entry: Entry, dims: Shape, shape: Shape, path: KeyPath
    ) -> Entry | None:
        if isinstance(entry, NonTensorNode):
            return self.values(entry, dims, shape)
        if isinstance(entry, Node):
            return self.run(entry, dims, path)
        try:
            if isinstance(entry, UnbatchedTensor):
                return UnbatchedTensor(self.unbatched(entry), shape)
            return self.leaf(entry, dims, len(node._shape_))
        except (RuntimeError, IndexError) as error:
            raise pairwise.at_key(error, path) from None

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        op = _dropping(node._shape_, dims, self.keepdim)
        added = (None,) * len(self.lead)
        return self.lead + op.shape, follow_names(node._names_, op.ndim, added + op.dims)

    def leaf(self, tensor: Tensor, dims: Shape, batch_ndim: int) -> Tensor:
        return _reduced(self.fn, tensor, dims, self.keepdim, len(self.lead))

    def unbatched(self, tensor: Tensor) -> Tensor:
        return tensor

    def values(self, entry: NonTensorNode, dims: Shape, shape: Shape) -> Entry | None:
        """Values that can differ along `dims` describe no row of the result, and are left out."""
        if entry._is_single_():
            return non_tensor.resized(entry, shape)
        if not is_constant(entry, dims):
            return None
        rows = entry._transform_(_dropping(entry._shape_, dims, self.keepdim))
        return expanded(rows, self.lead + rows._shape_)._copy_()

    def ragged(self, node: Node, dims: Shape, path: KeyPath) -> Node:
        """Reduce a lazy stack that has no dense form, member by member."""
        own = node._stack_dim_
        if own in dims:
            check_regular(node, path)
        inner = tuple([dim - (dim > own) for dim in dims])
        members = [self.run(member, inner, path) for member in node._members_ or ()]
        place = len(self.lead) + own - (0 if self.keepdim else sum([dim < own for dim in dims]))
        result = combine.stack(members, place, lazy_if_needed=True)
        result._set_layout_(result._shape_, result._device_, self.layout(node, dims)[1])
        return result


class Scan(Along):
    """Runs along a batch dimension and keeps it, as `cummax` does."""

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        return node._shape_, node._names_

    def leaf(self, tensor: Tensor, dims: Shape, batch_ndim: int) -> Tensor:
        return self.fn(tensor, dims)

    def values(self, entry: NonTensorNode, dims: Shape, shape: Shape) -> Entry | None:
        return entry._copy_() if entry._is_single_() or is_constant(entry, dims) else None


class Normalization(Scan):
    """Rescales along a batch dimension. Each row stays what it was, and keeps its values."""

    def run(self, node: N, dims: Shape = (), path: KeyPath = ()) -> N:
        result = super().run(node, dims, path)
        if node._members_ is None or result._members_ is not None:
            return result
        dim = node._stack_dim_
        members = list(split.unbind(unwrapped(result), dim))
        return node._wrap_(build.lazy(members, dim, walk.stack_name(node)), Reason.SHELL)

    def values(self, entry: NonTensorNode, dims: Shape, shape: Shape) -> Entry | None:
        return entry._copy_()


class _Features(Along):
    """Reduces what follows the batch dimensions of each container."""

    def leaf(self, tensor: Tensor, dims: Shape, batch_ndim: int) -> Tensor:
        if tensor.is_nested and batch_ndim:
            rows = [self.leaf(row, dims, batch_ndim - 1) for row in tensor.unbind()]
            return torch.stack(rows, len(self.lead))
        return self.fn(as_features(tensor, batch_ndim), (batch_ndim,))


class Whole(Along):
    """Reduces every element of each leaf."""

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        return super().layout(node, tuple(range(len(node._shape_)))) if self.keepdim else ((), None)

    def leaf(self, tensor: Tensor, dims: Shape, batch_ndim: int) -> Tensor:
        if tensor.is_nested or not tensor.ndim:
            result = self.fn(flat(tensor), (0,))
        else:
            result = self.fn(tensor, tuple(range(tensor.ndim)))
        return result.reshape(self.lead + (1,) * tensor.ndim) if self.keepdim else result

    def values(self, entry: NonTensorNode, dims: Shape, shape: Shape) -> Entry | None:
        return non_tensor.resized(entry, shape) if entry._is_single_() else None

    def ragged(self, node: Node, dims: Shape, path: KeyPath) -> Node:
        pooled = _pooled(node._members_ or [], path)
        result = self.run(pooled, (), path)
        if not self.keepdim:
            return result
        shape = self.lead + (1,) * len(node._shape_)
        return result._transform_(shapes.reshape(result._shape_, shape))


class Norm(Whole):
    """A norm is of a whole tensor, whether it is batched or not."""

    def unbatched(self, tensor: Tensor) -> Tensor:
        return self.fn(flat(tensor), (0,))


def is_constant(entry: NonTensorNode, dims: Shape) -> bool:
    """Say whether per-row values are known to be the same along `dims`, from how they were made.

    They are not read, so that the keys of a result never depend on the data.
    """
    varying = range(len(entry._shape_)) if entry._varying_ is None else entry._varying_
    return all([dim not in varying and entry._shape_[dim] > 0 for dim in dims])


def _dropping(shape: Shape, dims: Shape, keepdim: bool) -> BatchOp:
    """The batch operation that takes the first position along each of `dims`."""
    kept = tuple([dim for dim in range(len(shape)) if keepdim or dim not in dims])
    first = slice(0, 1) if keepdim else 0
    index = tuple([first if dim in dims else slice(None) for dim in range(len(shape))])
    sizes = tuple([1 if dim in dims else shape[dim] for dim in kept])
    return BatchOp(len(shape), sizes, kept, lambda tensor, _: tensor[index])


def _reduced(fn: Reducer, tensor: Tensor, dims: Shape, keepdim: bool, lead: int) -> Tensor:
    result = fn(tensor, dims)
    for dim in sorted(dims) if keepdim else ():
        result = result.unsqueeze(lead + dim)
    return result


def as_features(tensor: Tensor, batch_ndim: int) -> Tensor:
    """The tensor with exactly one dimension after the batch dimensions."""
    if not batch_ndim:
        return flat(tensor)
    return tensor.unsqueeze(-1) if tensor.ndim == batch_ndim else tensor.flatten(batch_ndim)


def _features_together(node: Node, fn: Reducer, ndim: int, lead: int) -> Tensor:
    leaves = _some_tensors(node)
    if any([isinstance(leaf, UnbatchedTensor) for leaf in leaves]):
        raise DimensionError("An UnbatchedTensor has no features for each row. Exclude it first.")
    if not ndim:
        return fn(torch.cat([flat(leaf) for leaf in leaves]), (0,))
    stacks = _lazy_stacks(node)
    if all([stacked.is_regular(s) for s in stacks]) and not any(
        [leaf.is_nested for leaf in leaves]
    ):
        dense = dense_tensors(node).values() if stacks else leaves
        columns = [as_features(leaf, ndim) for leaf in dense]
        return fn(torch.cat(columns, ndim), (ndim,))
    dim = 0 if node._members_ is None else node._stack_dim_
    rows = [
        _features_together(row, fn, ndim - 1, lead) for row in split.unbind(unwrapped(node), dim)
    ]
    return torch.stack(rows, lead + dim)


def _pooled(nodes: Sequence[Node], path: KeyPath) -> Node:
    """One container without batch dimensions, with all that these have under each key."""
    if any([node._members_ is not None for node in nodes]):
        return _pooled([m for node in nodes for m in node._members_ or [node]], path)
    columns: dict[str, list[Value]] = {}
    for node in nodes:
        for key, entry in node._read_all_().items():
            columns.setdefault(key, []).append(entry)
    entries = {key: _pool(column, (*path, key)) for key, column in columns.items()}
    return nodes[0]._wrap_(build.dense(entries, (), nodes[0]._device_, None), Reason.SHELL)


def _pool(column: list[Value], path: KeyPath) -> Entry:
    if all([isinstance(entry, Tensor) for entry in column]):
        unbatched = isinstance(column[0], UnbatchedTensor)
        return column[0] if unbatched else torch.cat([flat(entry) for entry in column])
    if all([isinstance(entry, NonTensorNode) for entry in column]):
        values = [value for entry in column for value in entry._flat_()]
        return non_tensor.per_row(values, (len(values),))
    if all([walk.as_child(entry) is not None for entry in column]):
        return _pooled(column, path)
    raise pairwise.unlike_kinds(path)


def _check_has_tensors(node: Node) -> None:
    if not pairwise.holds_tensors(node):
        raise ValueError("reduce=True reduces all tensors together, but the container has none.")


def _some_tensors(node: Node) -> list[Tensor]:
    _check_has_tensors(node)
    return walk.tensors(node)


def _lazy_stacks(node: Node) -> list[Node]:
    """The outermost lazy stacks of a tree."""
    if node._members_ is not None:
        return [node]
    return [stack for child in children(node) for stack in _lazy_stacks(child)]


def check_regular(node: Node, path: KeyPath) -> None:
    """Raise unless the tree, found at `path`, can be read as if it were dense."""
    if not all([stacked.is_regular(stack) for stack in _lazy_stacks(node)]):
        place = show_place(path)
        raise RuntimeError(
            f"The members of the lazy stack{place} differ in their keys or shapes, so their "
            "entries cannot be lined up. Select the entries that agree, or pad the others."
        )
