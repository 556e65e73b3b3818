"""Joining the leaves of one container into a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tensordict._algo import assign, packing, reduce, walk
from tensordict._algo.packing import PackLayout
from tensordict._core.errors import KeyMismatchError, show_key
from tensordict._core.keys import NestedKey, as_key, as_path
from tensordict._core.node import N, Node, Plan, Route
from tensordict._core.types import Value


class PackingOps(Node):
    """Joining leaves with each other. Here `dim` is any dimension of the tensors."""

    def cat_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Concatenate entries into one under `out_key`, and remove them unless `keep_entries`."""
        return _join_entries(self, torch.cat, keys, out_key, dim, keep_entries)

    def stack_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Stack entries into one under `out_key`, and remove them unless `keep_entries`."""
        return _join_entries(self, torch.stack, keys, out_key, dim, keep_entries)

    def cat_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Concatenate all tensors into one.

        Args:
            dim: The dimension to join along.
            sorted: True orders them by key, and a list of all their keys gives that order.
            out: A tensor to write the result into.
        """
        return torch.cat(_ordered(self, sorted), dim, out=out)

    def stack_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Stack all tensors into one. The arguments are those of `cat_from_tensordict`."""
        return torch.stack(_ordered(self, sorted), dim, out=out)

    def pack(
        self, dim: int = -1, *, layout: PackLayout[Any] | None = None
    ) -> tuple[Tensor, PackLayout[Self]]:
        """Flatten the features of all leaves, and put them side by side in one tensor.

        Args:
            dim: Where the dimension of features goes among the batch dimensions.
            layout: The columns of an earlier call, which the leaves must match. Without it,
                they are ordered by key.

        Returns:
            The tensor, and the layout whose `unpack` turns such a tensor into a container.
        """
        return packing.pack(self, dim, layout)


def _join_entries(
    node: N,
    join: Callable[[list[Value], int], Value],
    keys: Sequence[NestedKey],
    out_key: NestedKey,
    dim: int,
    keep: bool,
) -> N:
    paths, target = [as_path(key) for key in keys], as_path(out_key)
    joined = join([walk.fetch(node, path) for path in paths], dim)
    plan: Plan = []
    for path in () if keep else dict.fromkeys(paths):
        if len(path) < len(target) and target[: len(path)] == path:
            raise KeyError(
                f"out_key {show_key(target)} lies in {show_key(path)}, which is removed."
            )
        if path != target:
            assign.plan_delete(plan, node, path)
    assign.plan_set(plan, node, target, joined, Route.SET)
    node._commit_(plan)
    return node


def _ordered(node: Node, order: bool | Sequence[NestedKey] | None) -> list[Tensor]:
    leaves = reduce.dense_tensors(node)
    if order is None or isinstance(order, bool):
        return [leaves[path] for path in (sorted(leaves, key=".".join) if order else leaves)]
    paths = [as_path(key) for key in order]
    if sorted(paths) != sorted(leaves):
        raise KeyMismatchError(
            f"sorted must list each of {[as_key(path) for path in leaves]} once, but got {order}."
        )
    return [leaves[path] for path in paths]
