"""Teaching `torch.vmap` about batch sizes.

As a pytree a container is only told its new leaves, from which neither the mapped dimension nor
the fate of per-row values can be known. torch has no hook for this, so its implementation is
wrapped. Arguments and results that hold no container pass through as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.layout import as_dim
from tensordict._core.node import Node, kind_of
from tensordict._torch.functorch import all_rows, each_row, varies_in_vmap, vmap_size
from tensordict._torch.patches import in_vmap, is_jacfwd_step, plain_vmap, vmap_name_of
from tensordict._torch.pytree import TreeSpec, spread_over_leaves, tree_flatten
from tensordict._transforms.crossing import Crossing, Unlike
from tensordict._tree import walk

# Arguments, results and their dimensions, nested in any way that torch knows.
Tree: TypeAlias = Any


class Flat:
    """How one container, or a tuple of containers and tensors, is nested.

    It answers as a `TreeSpec` does, which would take a third of a small call's time to make.
    """

    def __init__(self, boxed: bool) -> None:
        self.boxed = boxed

    def unflatten(self, leaves: list[Tree]) -> Tree:
        """The tree of these leaves."""
        return tuple(leaves) if self.boxed else leaves[0]

    def flatten_up_to(self, tree: Tree) -> list[Tree]:
        """What a tree holds in the place of each leaf."""
        return list(tree) if self.boxed else [tree]


class MappedSide:
    """The arguments or the results of a mapped function, where some are containers.

    Args:
        leaves: Their leaves. It puts what torch is to map in place of each container.
        spec: How those are nested.
        dims: The dimension of each leaf.
        outward: Whether they are the results.
        call: The call of `vmap` that they belong to.
    """

    def __init__(
        self,
        leaves: list[Tree],
        spec: TreeSpec | Flat,
        dims: list[Tree],
        outward: bool,
        call: MappedCall,
    ) -> None:
        self.leaves, self.spec, self.dims = leaves, spec, dims
        self.outward, self.call = outward, call
        self.crossings: dict[int, tuple[Crossing, int | None]] = {}
        self.bypassing: set[int] = set()  # The places whose tensors are not given to torch.
        self.sizes: list[int] = []  # Those of their mapped dimensions, on the way in.
        self.whole: dict[int, Tensor] = {}
        has_rows = [
            d is not None and not _is_unbatched(x) for x, d in zip(leaves, dims, strict=True)
        ]
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Node):
                self._take_apart(place, leaf)
            elif _is_unbatched(leaf) and (not varies_in_vmap(leaf) if outward else any(has_rows)):
                self.whole[place], leaves[place] = leaf, []

    def _take_apart(self, place: int, node: Node) -> None:
        dim: int | None = self.dims[place]
        shape = node._shape_
        # A container without a batch size is mapped over its tensors, as a dict would be.
        has_dim = dim is not None and (len(shape) > 0 or self.outward or dim < 0)
        if has_dim and dim is not None:
            dim = as_dim(dim, shape, int(self.outward))
        crossing = Crossing(node, dim, self.outward, self.call.left_behind)
        self.crossings[place] = crossing, dim
        given = crossing.tensors
        if has_dim and dim is not None and self.call.may_bypass:
            # torch takes longer to sort and check the tensors than to map them, and the batch
            # size vouches for them. It gets only one argument, to learn the size from.
            self.bypassing.add(place)
            if self.outward:
                crossing.tensors = all_rows(given, dim)
            else:
                self.sizes.append(shape[dim])
            given = [] if self.outward else given[:1]
        if not self.outward:
            self.dims[place] = dim
            given = given or ([torch.empty(()).expand(shape)] if has_dim else [])
        self.leaves[place] = given[0] if given and place in self.bypassing else given

    def assemble(self, crossed: Sequence[Tree], size: int = 0) -> Tree:
        """Put the tree together from what torch made of `leaves`. Results need the mapped size."""
        leaves: list[Tree] = [self.whole.get(place, leaf) for place, leaf in enumerate(crossed)]
        for place, (crossing, dim) in self.crossings.items():
            tensors, given = leaves[place], self.dims[place]
            if dim is not None and place in self.bypassing:
                tensors = crossing.tensors if self.outward else each_row(crossing.tensors, dim)
            elif dim is not None and given < 0:  # torch has counted from the last feature.
                tensors = [tensor.movedim(given, dim) for tensor in tensors]
            leaves[place] = crossing.build(tensors, size)
        return self.spec.unflatten(leaves)

    def own_size(self) -> int | None:
        """The mapped size, if containers that bypass torch are all that is mapped, and agree."""
        if any([dim is not None and at not in self.bypassing for at, dim in enumerate(self.dims)]):
            return None
        return self.sizes[0] if self.sizes and len(set(self.sizes)) == 1 else None

    def release(self) -> None:
        """Let the per-row values be read again."""
        for crossing, _ in self.crossings.values():
            for pool in crossing.pools:
                pool.active = False


class MappedCall:
    """What the two sides of one call of `vmap` share."""

    def __init__(self, chunk_size: int | None) -> None:
        # torch cuts and joins the chunks, and a trace has to record each step.
        self.may_bypass = chunk_size is None and not is_compiling()
        self.left_behind: list[tuple[Node, Unlike]] = []

    def side_of(self, tree: Tree, dims: Tree, outward: bool) -> MappedSide | None:
        """None leaves the tree to torch, which also reports dimensions that do not suit it."""
        if type(tree) is Tensor or (type(tree) is tuple and all([type(t) is Tensor for t in tree])):
            return None
        spec: TreeSpec | Flat
        flat: list[Tree] | None
        boxed = type(tree) is tuple
        leaves = list(tree) if boxed else [tree]
        flat = list(dims) if boxed and type(dims) is tuple else [dims] * len(leaves)
        if len(flat) == len(leaves) and all([isinstance(x, (Tensor, Node)) for x in leaves]):
            spec = Flat(boxed)
        else:
            leaves, spec = tree_flatten(tree, walk.is_node)
            flat = [dims] * len(leaves) if type(dims) is int else spread_over_leaves(dims, spec)
        if not any([_is_ours(leaf) for leaf in leaves]):
            return None
        if flat is None or not all([dim is None or isinstance(dim, int) for dim in flat]):
            return None
        return MappedSide(leaves, spec, flat, outward, self)


def _is_unbatched(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and type(leaf) is not Tensor and not kind_of(leaf).has_rows


def _is_ours(leaf: object) -> bool:
    return isinstance(leaf, Node) or _is_unbatched(leaf)


def with_containers(
    func: Callable[..., Tree],
    in_dims: Tree,
    out_dims: Tree,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Tree,
    **kwargs: Tree,
) -> Tree:
    """What `torch.vmap` runs in place of its own implementation."""
    call = MappedCall(chunk_size)
    inputs = call.side_of(args, in_dims, False) if isinstance(in_dims, (int, tuple)) else None
    outputs: list[tuple[MappedSide, bool]] = []
    chunk_sizes: list[int] = []
    # jacfwd moves the mapped dimension behind the features afterwards, so it joins no batch size.
    dims = None if is_jacfwd_step(func) else out_dims

    def mapped(*leaves: Tree, **keywords: Tree) -> Tree:
        result = func(*(leaves if inputs is None else inputs.assemble(leaves)), **keywords)
        # As for a tensor, one container may be given its dimension in a tuple.
        boxed = isinstance(out_dims, tuple) and _is_ours(result)
        side = call.side_of((result,) if boxed else result, dims, True)
        if side is None:
            return result
        outputs[:] = [(side, boxed)]  # Each chunk gives the same structure.
        chunk_sizes.append(vmap_size())
        return side.spec.unflatten(side.leaves)

    if not is_compiling():
        mapped.__name__ = vmap_name_of(func)  # For torch's error messages.
    size = None
    if inputs is not None:
        args, in_dims = tuple(inputs.leaves), tuple(inputs.dims)
        size = inputs.own_size() if call.may_bypass and type(out_dims) is int else None
    if size is None or size < 0:
        crossed = plain_vmap(mapped, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
    else:
        crossed = in_vmap(mapped, args, kwargs, size, randomness, out_dims)
    if inputs is not None:
        inputs.release()
    if not outputs:
        return crossed
    side, boxed = outputs[0]
    result = side.assemble(side.spec.flatten_up_to(crossed), sum(chunk_sizes))
    return result[0] if boxed else result
