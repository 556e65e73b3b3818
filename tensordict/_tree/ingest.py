"""The layout options that every `from_*` constructor takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tensordict._core import build
from tensordict._core.layout import as_device, as_names, as_shape
from tensordict._core.node import N, Node
from tensordict._core.types import DeviceLike, NamesLike, Shape, ShapeLike, Value
from tensordict._tree import resize
from tensordict._tree.write import coerce


class LayoutConflictError(TypeError, ValueError):
    """A batch size was both given and asked to be computed."""


class LayoutRequest:
    """The batch size, device and names that a caller asked for.

    Attributes:
        shape: The batch size, or None if none was given.
        infers: Whether the batch size is to be computed from the entries.
        max_ndim: The most dimensions that a computed batch size may have.
    """

    __slots__ = ("device", "infers", "max_ndim", "names", "shape")

    def __init__(
        self,
        auto_batch_size: bool | None = None,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: ShapeLike | None = None,
        names: NamesLike = None,
        *,
        size_wins: bool = False,
    ) -> None:
        """`size_wins` lets `batch_size` override `auto_batch_size` instead of conflicting."""
        computed = batch_dims is not None or (auto_batch_size and not size_wins)
        if batch_size is not None and computed:
            other = "auto_batch_size=True" if batch_dims is None else f"batch_dims={batch_dims}"
            raise LayoutConflictError(
                f"batch_size={batch_size!r} gives the batch size and {other} asks to compute it. "
                "Pass only one of them."
            )
        if batch_dims is not None and batch_dims < 0:
            raise ValueError(f"batch_dims cannot be negative, but got {batch_dims}.")
        self.shape: Shape | None = None if batch_size is None else as_shape(batch_size)
        self.infers: bool = batch_size is None and bool(auto_batch_size or batch_dims is not None)
        self.max_ndim: int | None = batch_dims
        self.device: torch.device | None = as_device(device)
        self.names: NamesLike = names

    def build(self, items: Mapping[Any, Value], natural: Shape = ()) -> Node:
        """A container of `items`. `natural` is its batch size if no other was asked for."""
        node = build.dense({}, natural if self.shape is None else self.shape, self.device, None)
        coerce.fill(node, items)
        return self.finish(node)

    def impose(self, node: N) -> N:
        """An existing container, or a shallow copy of it if anything was asked for."""
        if self.shape is None and self.device is None and self.names is None and not self.infers:
            return node
        device = self.device
        node = node._map_(lambda tensor: tensor.to(device=device), True, device)
        if self.shape is not None:
            resize.set_batch_size(node, self.shape)
        return self.finish(node)

    def finish(self, node: N) -> N:
        """Compute the batch size of a new container if that was asked for, and name it."""
        if self.infers:
            resize.infer_batch_size(node, self.max_ndim)
        if self.names is not None:
            resize.set_names(node, as_names(self.names, len(node._shape_)))
        return node


def as_class(cls: type[N], node: Node) -> N:
    """Give data from outside the class on which a constructor was called."""
    return node if isinstance(node, cls) else cls._ingest_(node)
