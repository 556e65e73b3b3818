"""Reducing each leaf, or all leaves together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, deprecations, shapes
from tensordict._core.batchop import BatchOp, follow_names
from tensordict._core.entries import stacked
from tensordict._core.errors import DimensionError, show_key, show_place
from tensordict._core.keys import NestedKey, unravel_key_to_tuple
from tensordict._core.layout import as_dim
from tensordict._core.node import Entry, N, Node, Reason, kind_of, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._math import pairwise, values
from tensordict._math.operands import expanded
from tensordict._tree import combine, split, structure, walk
from tensordict._tree.rebuild import Rebuild, fold

Dim: TypeAlias = int | Sequence[int] | Literal["feature"] | None
Rename: TypeAlias = Callable[[str], NestedKey]
Reducer: TypeAlias = Callable[[Tensor, Any], Tensor]  # Any: some of torch's stubs refuse None.
"""Takes a tensor and the dimensions to remove from it: a tuple, or None for all."""

_SMALL = 8192  # Up to so many elements, copying a leaf costs less than reducing it by itself.


def run(
    node: Node,
    fn: Reducer,
    dim: Dim,
    keepdim: bool = False,
    together: bool | None = None,
    rename: Rename | None = None,
    lead: Shape = (),
) -> Entry:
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
            return _features_together(node, fn, len(lead))
        if not dims:
            return _all_together(node, fn)
        joined, dims = side_by_side(node, dims)
        return _reduced(fn, joined, dims, keepdim, len(lead))
    if isinstance(dim, str):
        result = _Features(fn, lead).along(node)
    elif dims:
        result = Along(fn, lead, keepdim).along(node, batch_dims(node, dims))
    else:
        result = Whole(fn, lead, keepdim).along(node)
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

    def reducer(tensor: Tensor, dims: Shape | None) -> Tensor:
        if dims is None:
            return fn(tensor.reshape(-1), 0)
        if len(dims) == 1:
            return fn(tensor, dims[0])
        return fn(tensor.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1), 0)

    return reducer


def flat(tensor: Tensor) -> Tensor:
    """All elements of any tensor, in one dimension."""
    return kind_of(tensor).flat(tensor)


def as_regular(tensor: Tensor) -> Tensor:
    """All elements of any tensor, in one that torch can reduce."""
    return tensor if kind_of(tensor).is_regular else flat(tensor)


def as_features(tensor: Tensor, batch_ndim: int) -> Tensor:
    """The tensor with exactly one dimension after the batch dimensions."""
    if not batch_ndim:
        return flat(tensor)
    extra = tensor.ndim - batch_ndim
    return tensor if extra == 1 else tensor.flatten(batch_ndim) if extra else tensor.unsqueeze(-1)


def side_by_side(node: Node, dims: Shape) -> tuple[Tensor, Shape]:
    """All leaves joined along the first of `dims`, and `dims` made non-negative."""
    if not pairwise.holds_tensors(node):
        raise _no_tensors()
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
    return {path: leaf for path, _, leaf in dense_entries(node) if isinstance(leaf, Tensor)}


def dense_entries(node: Node) -> list[walk.Found]:
    """Read every entry of a tree, with its lazy stacks as if they were dense."""
    try:
        return walk.entries(node, read=True)
    except RuntimeError:
        if stacked.is_regular(node):
            raise
    raise _cannot_line_up(())


def renamed(node: Node, rename: Rename | None) -> Node:
    """A tree with each key renamed. It is untyped, as the new keys are no fields."""
    if rename is None:
        return node

    # Any: the results are entries, and those of members are containers.
    def level(path: KeyPath, holder: Node, entries: dict[str, Any]) -> Node:
        placed: dict[KeyPath, Entry] = {}
        for key, entry in entries.items():
            name = unravel_key_to_tuple(given := rename(key))
            if not name or name in placed:
                raise KeyError(
                    f"key_transform must give distinct keys, but made {given!r} of {key!r}."
                )
            placed[name] = entry
        return structure.assemble(holder, list(placed.items()))

    def stack(path: KeyPath, holder: Node, members: list[Any]) -> Node:
        return stacked.restacked(holder, members)

    result = fold(node, lambda _, __, leaf: leaf, level, stack)
    assert isinstance(result, Node)
    return result


class Along(Rebuild):
    """Reduces batch dimensions, which go down the tree as its one operand.

    Subclasses keep the traversal, and change which dimensions go.
    """

    def __init__(self, fn: Reducer, lead: Shape = (), keepdim: bool = False) -> None:
        self.fn = fn
        self.lead = lead
        self.keepdim = keepdim

    def along(self, node: N, dims: Shape = ()) -> N:
        """Reduce a tree along the batch dimensions `dims`."""
        return self.whole(node, (dims,))

    # The steps of a rebuild.

    def for_plain(self, node: Node, others: Sequence[Shape]) -> Callable[[Tensor], Tensor]:
        fn, dims = self.fn, others[0]
        if self.keepdim:
            return lambda leaf: _reduced(fn, leaf, dims, True, len(self.lead))
        return lambda leaf: fn(leaf, dims)

    def tables(self, node: Node, others: Sequence[Shape]) -> list[Mapping[str, Entry]]:
        return []

    def explain(self, error: Exception, path: KeyPath) -> None:
        pairwise.at_key(error, path)

    def leaf(
        self, holder: Node, path: KeyPath, entry: Entry, others: Sequence[Shape]
    ) -> Entry | None:
        if isinstance(entry, Node):
            return self.values(entry, others[0], self.layout(holder, others[0])[0])
        kind = kind_of(entry)
        try:
            if not kind.has_rows:
                return kind.computed(self.without_rows(entry), self.layout(holder, others[0])[0])
            if not kind.is_regular:
                return self.ragged(holder, entry, others[0])
            return self.for_plain(holder, others)(entry)
        except (RuntimeError, IndexError) as error:
            raise pairwise.at_key(error, path) from None

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Sequence[Shape]) -> Entry:
        return self.whole(entry, others, path)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Sequence[Shape], path: KeyPath
    ) -> Node:
        shape, names = self.layout(node, others[0])
        return build.dense(entries, shape, node._device_, names)

    def stack(self, node: Node, others: Sequence[Shape], path: KeyPath) -> Node | None:
        entries = _read_as_dense(node)
        if entries is None:
            return self.unlike(node, others[0], path)
        if self.merges_members(node, others[0]):
            for key in [key for key, entry in entries.items() if pairwise.holds_values(entry)]:
                column: list[Any] = [holder._read_(key) for holder in stacked.holders(node)]
                if column and values.is_one_value(column):  # As a dense container would hold it.
                    entries[key] = kind_of(column[0]).carried(column[0], node._shape_)
        return self.level(structure.like(node, entries), others, path)

    # The rules of one reduction.

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        """The batch size and the names of the result for one container."""
        old, names = node._shape_, node._names_
        kept = [dim for dim in range(len(old)) if self.keepdim or dim not in dims]
        shape = self.lead + tuple([1 if dim in dims else old[dim] for dim in kept])
        return shape, names and follow_names(names, len(old), (*[None] * len(self.lead), *kept))

    def merges_members(self, stack: Node, dims: Shape) -> bool:
        """Whether the dimension of a lazy stack is among those that go."""
        return stack._stack_dim_ in dims

    def ragged(self, holder: Node, tensor: Tensor, dims: Shape) -> Tensor:
        """The result for a tensor whose rows differ in shape."""
        return self.for_plain(holder, (dims,))(tensor)

    def without_rows(self, tensor: Tensor) -> Tensor:
        """The result for a tensor that belongs to the whole batch."""
        return tensor

    def values(self, entry: Node, dims: Shape, shape: Shape) -> Entry | None:
        """Values that can differ along `dims` describe no row of the result, and are left out."""
        kind = kind_of(entry)
        if kind.is_constant(entry):
            return kind.carried(entry, shape)
        if not values.is_constant_along(entry, dims):
            return None
        rows = entry._transform_(_first_along(entry._shape_, dims, self.keepdim))
        return kind.carried(expanded(rows, self.lead + rows._shape_))

    def unlike(self, stack: Node, dims: Shape, path: KeyPath) -> Node:
        """The result for a lazy stack that has no dense form, member by member."""
        own = stack._stack_dim_
        if own in dims:
            raise _cannot_line_up(path)
        inner = (tuple([dim - (dim > own) for dim in dims]),)
        members = [self.whole(m, inner, path) for m in stacked.members_of(unwrapped(stack))]
        shape, names = self.layout(stack, dims)
        keeps_dims = len(shape) == len(self.lead) + len(stack._shape_)
        place = len(self.lead) + own - (0 if keeps_dims else sum([dim < own for dim in dims]))
        result = combine.stack(members, place, lazy_if_needed=True)
        result._set_layout_(result._shape_, result._device_, names)
        return result


class Scan(Along):
    """Runs along a batch dimension and keeps it, as `cummax` does."""

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        return node._shape_, node._names_

    def values(self, entry: Node, dims: Shape, shape: Shape) -> Entry | None:
        kind = kind_of(entry)
        stays = kind.is_constant(entry) or values.is_constant_along(entry, dims)
        return kind.carried(entry) if stays else None


class Normalization(Scan):
    """Rescales along a batch dimension. Each row stays what it was, and keeps its values."""

    def stack(self, node: Node, others: Sequence[Shape], path: KeyPath) -> Node | None:
        if node._stack_dim_ not in others[0]:
            return Rebuild.stack(self, node, others, path)
        result = super().stack(node, others, path)
        assert result is not None
        members = list(split.unbind(result, node._stack_dim_))
        return stacked.restacked(node, members)

    def part(self, other: Shape, stack: Node, position: int) -> Shape:
        return tuple([dim - (dim > stack._stack_dim_) for dim in other])

    def merges_members(self, stack: Node, dims: Shape) -> bool:
        return False

    def values(self, entry: Node, dims: Shape, shape: Shape) -> Entry | None:
        return kind_of(entry).carried(entry)


class _Features(Along):
    """Reduces what follows the batch dimensions of each container."""

    def for_plain(self, node: Node, others: Sequence[Shape]) -> Callable[[Tensor], Tensor]:
        fn, ndim = self.fn, len(node._shape_)
        return lambda leaf: fn(as_features(leaf, ndim), (ndim,))

    def ragged(self, holder: Node, tensor: Tensor, dims: Shape) -> Tensor:
        ndim = len(holder._shape_) - 1
        if ndim < 0:
            return self.fn(flat(tensor), None)
        rows = [self.fn(as_features(row, ndim), (ndim,)) for row in kind_of(tensor).rows(tensor)]
        return torch.stack(rows, len(self.lead))


class Whole(Along):
    """Reduces every element of each leaf."""

    def for_plain(self, node: Node, others: Sequence[Shape]) -> Callable[[Tensor], Tensor]:
        fn = self.fn
        if self.keepdim:
            return lambda leaf: fn(leaf, None).reshape(self.lead + (1,) * leaf.ndim)
        return lambda leaf: fn(leaf, None)

    def layout(self, node: Node, dims: Shape) -> tuple[Shape, Names]:
        return super().layout(node, tuple(range(len(node._shape_)))) if self.keepdim else ((), None)

    def merges_members(self, stack: Node, dims: Shape) -> bool:
        return True

    def ragged(self, holder: Node, tensor: Tensor, dims: Shape) -> Tensor:
        result = self.fn(flat(tensor), None)
        return result.reshape(self.lead + (1,) * tensor.ndim) if self.keepdim else result

    def values(self, entry: Node, dims: Shape, shape: Shape) -> Entry | None:
        kind = kind_of(entry)
        return kind.carried(entry, shape) if kind.is_constant(entry) else None

    def unlike(self, stack: Node, dims: Shape, path: KeyPath) -> Node:
        result = self.whole(_pooled([unwrapped(stack)], path), ((),), path)
        if not self.keepdim:
            return result
        shape = self.lead + (1,) * len(stack._shape_)
        return result._transform_(shapes.reshape(result._shape_, shape))


class Norm(Whole):
    """A norm is of a whole tensor, whether it is batched or not."""

    def without_rows(self, tensor: Tensor) -> Tensor:
        return self.fn(flat(tensor), None)


def _read_as_dense(stack: Node) -> dict[str, Entry] | None:
    """One level of a lazy stack, or None if its members differ. Comparing them first is slow."""
    try:
        return None if -1 in stack._shape_ else dict(stack._read_all_())
    except RuntimeError:
        if stacked.is_regular(stack):
            raise
        return None


def _first_along(shape: Shape, dims: Shape, keepdim: bool) -> BatchOp:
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


def _all_together(node: Node, fn: Reducer) -> Tensor:
    leaves = [flat(leaf) for leaf in walk.tensors(node)]
    if not leaves:
        raise _no_tensors()
    if not is_compiling() and (fn is torch.sum or fn is torch.mean):
        # Sums add up, so large leaves need not be copied. In 16 bits the parts would be rounded.
        count = sum([leaf.numel() for leaf in leaves])
        dtypes = {leaf.dtype for leaf in leaves} if count > _SMALL * len(leaves) else None
        if dtypes in ({torch.float32}, {torch.float64}):
            total = torch.stack([leaf.sum() for leaf in leaves]).sum()
            return total if fn is torch.sum else total / count
    return fn(torch.cat(leaves), None)


def _features_together(node: Node, fn: Reducer, lead: int) -> Tensor:
    ndim, found = len(node._shape_), walk.entries(node, by_member=True)
    stored = [(path, entry) for path, _, entry in found if walk.is_tensor(entry)]
    if not stored:
        raise _no_tensors()
    for path, entry in stored:
        if not kind_of(entry).has_rows:
            raise DimensionError(
                f"The {walk.class_of(entry).__name__} at key {show_key(path)} has no features for "
                "each row. Exclude it first."
            )
    if not ndim:
        return _all_together(node, fn)
    has_stack = stacked.is_stack(node) or any(
        [isinstance(entry, Node) and stacked.is_stack(entry) for _, _, entry in found]
    )
    regular = all([kind_of(entry).is_regular for _, entry in stored])
    if regular and (not has_stack or stacked.is_regular(node)):
        columns = [as_features(leaf, ndim) for leaf in dense_tensors(node).values()]
        return fn(torch.cat(columns, ndim), (ndim,))
    dim = node._stack_dim_
    rows = [_features_together(row, fn, lead) for row in split.unbind(unwrapped(node), dim)]
    return torch.stack(rows, lead + dim)


def _pooled(nodes: Sequence[Node], path: KeyPath) -> Node:
    """One container without batch dimensions, with all that these have under each key."""
    holders = [holder for node in nodes for holder in stacked.holders(node)] or nodes
    columns: dict[str, list[Entry]] = {}
    for holder in holders:
        for key, entry in holder._read_all_().items():
            columns.setdefault(key, []).append(entry)
    entries = {key: _pool(column, (*path, key)) for key, column in columns.items()}
    return holders[0]._wrap_(build.dense(entries, (), holders[0]._device_, None), Reason.SHELL)


def _pool(column: list[Entry], path: KeyPath) -> Entry:
    tensors = [entry for entry in column if isinstance(entry, Tensor)]
    if len(tensors) == len(column):
        has_rows = kind_of(tensors[0]).has_rows
        return torch.cat([flat(tensor) for tensor in tensors]) if has_rows else tensors[0]
    nodes = [entry for entry in column if isinstance(entry, Node)]
    if tensors or len({node._is_leaf_ for node in nodes}) > 1:
        raise pairwise.unlike_kinds(path)
    return values.pooled(nodes) if nodes[0]._is_leaf_ else _pooled(nodes, path)


def _no_tensors() -> ValueError:
    return ValueError("reduce=True reduces all tensors together, but the container has none.")


def _cannot_line_up(path: KeyPath) -> RuntimeError:
    return RuntimeError(
        f"The members of the lazy stack{show_place(path)} differ in their keys or shapes, so their "
        "entries cannot be lined up. Select the entries that agree, or pad the others."
    )
