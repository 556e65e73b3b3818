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
from tensordict._core.node import Node
from tensordict._torch.functorch import vmap_size
from tensordict._torch.patches import is_jacfwd_step, plain_vmap, vmap_name_of
from tensordict._torch.pytree import TreeSpec, spread_over_leaves, tree_flatten
from tensordict._transforms.crossing import Crossing
from tensordict._tree import walk

# Arguments, results and their dimensions, nested in any way that torch knows.
Tree: TypeAlias = Any


class Side:
    """The arguments or the results of a mapped function, where some are containers.

    Attributes:
        leaves: Their leaves, with a list of tensors in place of each container.
        dims: The dimension of each leaf.
    """

    def __init__(self, leaves: list[Tree], spec: TreeSpec, dims: list[Tree], outward: bool) -> None:
        self.leaves, self.spec, self.dims, self.outward = leaves, spec, dims, outward
        self.crossings: dict[int, tuple[Crossing, int | None]] = {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Node):
                self._take_apart(place, leaf)

    def _take_apart(self, place: int, node: Node) -> None:
        dim, shape = self.dims[place], node._shape_
        # A container without a batch size is mapped over its tensors, as a dict would be.
        if dim is not None and (shape or self.outward or dim < 0):
            dim = as_dim(dim, shape, int(self.outward))
        crossing = Crossing(node, dim, self.outward)
        self.crossings[place] = crossing, dim
        self.leaves[place] = crossing.tensors
        if not self.outward:
            self.dims[place] = dim
            if dim is not None and shape and not crossing.tensors:
                crossing.tensors.append(torch.empty(()).expand(shape))  # It tells torch the size.

    def assemble(self, crossed: Sequence[Tree], size: int = 0) -> Tree:
        """Put the tree together from what torch made of `leaves`. Results need the mapped size."""
        leaves = list(crossed)
        for place, (crossing, dim) in self.crossings.items():
            tensors, given = leaves[place], self.dims[place]
            if dim is not None and given < 0:  # torch has counted from the last feature.
                tensors = [tensor.movedim(given, dim) for tensor in tensors]
            leaves[place] = crossing.build(tensors, size)
        return self.spec.unflatten(leaves)

    def release(self) -> None:
        """Let the per-row values be read again."""
        for crossing, _ in self.crossings.values():
            for pool in crossing.pools:
                pool.active = False


def _side_of(tree: Tree, dims: Tree, outward: bool) -> Side | None:
    """None leaves the tree to torch, which also reports dimensions that do not suit it."""
    if isinstance(tree, Tensor) or (type(tree) is tuple and all([type(t) is Tensor for t in tree])):
        return None
    leaves, spec = tree_flatten(tree, walk.is_node)
    if not any([isinstance(leaf, Node) for leaf in leaves]):
        return None
    flat = [dims] * len(leaves) if type(dims) is int else spread_over_leaves(dims, spec)
    if flat is None or not all([dim is None or isinstance(dim, int) for dim in flat]):
        return None
    return Side(leaves, spec, flat, outward)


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
    inputs = _side_of(args, in_dims, False) if isinstance(in_dims, (int, tuple)) else None
    outputs: list[tuple[Side, bool]] = []
    chunk_sizes: list[int] = []
    # jacfwd moves the mapped dimension behind the features afterwards, so it joins no batch size.
    dims = None if is_jacfwd_step(func) else out_dims

    def mapped(*leaves: Tree, **keywords: Tree) -> Tree:
        result = func(*(leaves if inputs is None else inputs.assemble(leaves)), **keywords)
        # As for a tensor, one container may be given its dimension in a tuple.
        boxed = isinstance(result, Node) and isinstance(out_dims, tuple)
        side = _side_of((result,) if boxed else result, dims, True)
        if side is None:
            return result
        outputs[:] = [(side, boxed)]  # Each chunk gives the same structure.
        chunk_sizes.append(vmap_size())
        return side.spec.unflatten(side.leaves)

    if not is_compiling():
        mapped.__name__ = vmap_name_of(func)  # For torch's error messages.
    if inputs is not None:
        args, in_dims = tuple(inputs.leaves), tuple(inputs.dims)
    crossed = plain_vmap(mapped, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)
    if inputs is not None:
        inputs.release()
    if not outputs:
        return crossed
    side, boxed = outputs[0]
    result = side.assemble(side.spec.flatten_up_to(crossed), sum(chunk_sizes))
    return result[0] if boxed else result
