"""Flattening all leaves into one tensor of features, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic

import torch
from torch import Tensor
from typing_extensions import TypeVar

from tensordict._core import build
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.keys import NestedKey, as_key, as_path
from tensordict._core.layout import as_dim, numel
from tensordict._core.node import Entry, Node, Reason, kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._math import reduce
from tensordict._tree import structure, walk

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict

C_co = TypeVar("C_co", bound=Node, covariant=True, default="TensorDict")


@dataclass(frozen=True, init=False)
class PackLayout(Generic[C_co]):
    """Where `pack` put each leaf. It is immutable and hashable, and compares by value.

    Attributes:
        keys: The key of each leaf, in the order of the columns.
        shapes: What follows the batch size in the shape of each leaf.
        dim: The dimension that holds the columns.
        nested: For each nested container: its key, the batch dimensions that it adds, and its
            class if it is typed.
        device: The device of the container.
        cls: The class of the container, if it is typed.
        offsets: The column at which each leaf starts.
        numel: How many columns there are.
    """

    keys: tuple[NestedKey, ...]
    shapes: tuple[torch.Size, ...]
    dim: int
    nested: tuple[tuple[NestedKey, torch.Size, type[Node] | None], ...]
    device: torch.device | None
    cls: type[C_co] | None
    offsets: tuple[int, ...] = field(init=False)
    numel: int = field(init=False)

    def __init__(
        self,
        keys: Sequence[NestedKey],
        shapes: Sequence[Sequence[int]],
        dim: int = -1,
        nested: Sequence[tuple[NestedKey, Sequence[int], type[Node] | None]] = (),
        device: torch.device | None = None,
        cls: type[C_co] | None = None,
    ) -> None:
        if len(keys) != len(shapes):
            raise ValueError(f"Got {len(keys)} keys, but {len(shapes)} shapes.")
        starts = [0, *accumulate([numel(shape) for shape in shapes])]
        settled = {
            "keys": tuple([as_key(as_path(key)) for key in keys]),
            "shapes": tuple([torch.Size(shape) for shape in shapes]),
            "dim": dim,
            "nested": tuple([(key, torch.Size(shape), kind) for key, shape, kind in nested]),
            "device": device,
            "cls": cls,
            "offsets": tuple(starts[:-1]),
            "numel": starts[-1],
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def unpack(self, flat: Tensor) -> C_co:
        """Return a container of views of `flat`, whose other dimensions become the batch size."""
        columns = flat.movedim(as_dim(self.dim, flat.shape), -1)
        if columns.shape[-1] != self.numel:
            raise DimensionError(
                f"Expected {self.numel} columns along dimension {self.dim}, but the tensor has "
                f"shape {list(flat.shape)}."
            )
        batch = tuple(columns.shape[:-1])
        pieces = columns.split_with_sizes([numel(shape) for shape in self.shapes], -1)
        leaves = [
            (as_path(key), piece.view(batch + tuple(shape)))
            for key, shape, piece in zip(self.keys, self.shapes, pieces, strict=True)
        ]
        nested = {as_path(key): (tuple(extra), cls) for key, extra, cls in self.nested}
        nested[()] = ((), self.cls)
        device = None if self.device is None else flat.device
        return _rebuilt(leaves, nested, batch, device, ())  # type: ignore[return-value]  # It has the class `cls`.


def pack(node: Node, dim: int, layout: PackLayout[Any] | None) -> tuple[Tensor, PackLayout[Any]]:
    """One tensor with the features of all leaves along `dim`, and its layout."""
    batch = node._shape_
    ndim = len(batch)
    dim = as_dim(dim, batch, 1)
    found = reduce.dense_entries(node)
    leaves = _packable(found)
    shapes = {path: tuple(leaf.shape[ndim:]) for path, leaf in leaves.items()}
    if layout is None:
        layout = _layout_of(node, found, shapes, dim - ndim - 1)
    else:
        _check_layout(layout, shapes, dim, ndim)
    paths = [as_path(key) for key in layout.keys]
    columns = [reduce.as_features(leaves[path], ndim) for path in paths]
    flat = torch.cat(columns, -1) if columns else torch.empty(*batch, 0, device=node._device_)
    return flat.movedim(-1, dim).contiguous(), layout


def _packable(found: list[walk.Found]) -> dict[KeyPath, Tensor]:
    leaves: dict[KeyPath, Tensor] = {}
    first = None
    for path, _, leaf in found:
        if walk.as_child(leaf) is not None:
            continue
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"Key {show_key(path)} holds no tensor, so it cannot be packed. Call "
                "filter_non_tensor_data() first."
            )
        if not ((kind := kind_of(leaf)).has_rows and kind.is_regular):
            raise RuntimeError(f"Key {show_key(path)} has no fixed number of features per row.")
        first = leaf if first is None else first
        if leaf.dtype != first.dtype or leaf.device != first.device:
            raise TypeError(
                f"Packed leaves share one dtype and device, but the first is {first.dtype} on "
                f"{first.device} and {show_key(path)} is {leaf.dtype} on {leaf.device}. Use to()."
            )
        leaves[path] = leaf
    return leaves


def _layout_of(
    node: Node, found: list[walk.Found], shapes: dict[KeyPath, Shape], dim: int
) -> PackLayout[Any]:
    paths = sorted(shapes, key=".".join)
    children = {path: entry for path, _, entry in found if isinstance(entry, Node)}
    nested = [
        (as_key(path), child._shape_[len(node._shape_) :], _class_of(child))
        for path, child in sorted(children.items(), key=lambda item: ".".join(item[0]))
    ]
    features = [shapes[path] for path in paths]
    return PackLayout(paths, features, dim, nested, node._device_, _class_of(node))


def _class_of(node: Node) -> type[Node] | None:
    """The class that operations on a typed container return."""
    if node._source_ is None:
        return None
    result = node._wrap_(structure.like(node, {}), Reason.SHELL)
    return None if result._source_ is None else type(result)


def _check_layout(
    layout: PackLayout[Any], shapes: dict[KeyPath, Shape], dim: int, ndim: int
) -> None:
    if layout.dim not in (dim, dim - ndim - 1):
        raise ValueError(f"The layout packs along dimension {layout.dim}, and not along {dim}.")
    wanted = {
        as_path(key): tuple(shape) for key, shape in zip(layout.keys, layout.shapes, strict=True)
    }
    for path in [*wanted, *shapes]:
        if path not in wanted or path not in shapes:
            lacking = "layout" if path in shapes else "container"
            raise KeyMismatchError(f"The {lacking} lacks the key {show_key(path)}.")
        if wanted[path] != shapes[path]:
            raise DimensionError(
                f"The layout gives {show_key(path)} the features {list(wanted[path])}, but it has "
                f"{list(shapes[path])}."
            )


def _rebuilt(
    leaves: list[tuple[KeyPath, Tensor]],
    nested: dict[KeyPath, tuple[Shape, type[Node] | None]],
    batch: Shape,
    device: torch.device | None,
    at: KeyPath,
) -> Node:
    depth = len(at)
    own = {path[-1]: leaf for path, leaf in leaves if path[:-1] == at}
    entries: dict[str, Entry] = {}
    for path in [*[path for path, _ in leaves], *nested]:
        if len(path) <= depth or path[:depth] != at or path[depth] in entries:
            continue
        key = path[depth]
        below = (*at, key)
        entries[key] = own[key] if key in own else _rebuilt(leaves, nested, batch, device, below)
    extra, cls = nested.get(at, ((), None))
    node = build.dense(entries, batch + extra, device, None)
    return node if cls is None else cls._ingest_(node)
