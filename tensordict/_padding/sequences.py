"""Padding samples of different lengths into one batch, and cutting them out again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.index import along
from tensordict._core.keys import key_tree
from tensordict._core.layout import tidy_names
from tensordict._core.node import (
    Entry,
    N,
    Node,
    Reason,
    Route,
    entry_shape,
    index_entry,
    kind_of,
    unwrapped,
)
from tensordict._core.types import KeyPath, Shape
from tensordict._padding import ragged, values
from tensordict._tree import combine, structure, walk

MASKS: KeyPath = ("masks",)

# The padded dimension of an entry, and the part of it that each sample fills.
Cut: TypeAlias = tuple[int, list[slice]]


def padded_dim(pad_dim: int, ndim: int, batch_ndim: int, path: KeyPath) -> int | None:
    """The dimension to pad in a sample's tensor, or None for a scalar, which has no length."""
    if -ndim <= pad_dim < ndim:
        return pad_dim % ndim
    if ndim == batch_ndim:
        return None
    raise DimensionError(
        f"pad_dim {pad_dim} is out of range for key {show_key(path)}, with {ndim} dimensions."
    )


class Padder:
    """Pads the columns of a list of samples along one dimension.

    Attributes:
        lengths: The padded dimension of each tensor, its size in each sample, and its device.
    """

    def __init__(
        self, pad_dim: int, fill: float, fills: Mapping[KeyPath, float], left: bool
    ) -> None:
        self.pad_dim, self.fill, self.fills, self.left = pad_dim, fill, fills, left
        self.lengths: dict[KeyPath, tuple[int, list[int], torch.device]] = {}

    def container(self, nodes: combine.Column, path: KeyPath, typed: Node | None = None) -> Node:
        """Pad and stack every entry. Their `typed` wrapper decides on non-tensor padding."""
        first: Node = nodes[0]
        holder = first if typed is None else typed
        if not all([walk.as_child(node) is not None for node in nodes]):
            raise _unlike_kinds(nodes, path)
        if first._source_ is not None:
            inner = self.container(combine.sources_of(nodes, path), path, first)
            return first._wrap_(inner, Reason.EXACT if path else Reason.SHELL)  # Masks may follow.
        shapes = [node._shape_ for node in nodes]
        varying = ragged.varying_dims(shapes, path)
        if len(varying) > 1 or (self.pad_dim >= 0 and varying not in ([], [self.pad_dim])):
            raise self._unlike(shapes, path)
        shape = (len(nodes), *ragged.longest(shapes))
        entries: dict[str, Entry] = {}
        for key, column in combine.columns_of(nodes, path).items():
            head, below = column[0], (*path, key)
            kind = kind_of(head)
            if not kind.has_rows:
                entries[key] = kind.stack(column, 0, shape, below)
            elif kind.is_tensor:
                entries[key] = self.tensors(column, len(shapes[0]), below)
            elif head._is_leaf_:
                if key in holder._uniform_keys_() and varying:
                    column = [kind_of(entry).rebatched(entry, shape[1:]) for entry in column]
                entries[key] = self._values(holder, column, shapes, below)
            else:
                entries[key] = self.container(column, below)
        device = first._device_ if all([n._device_ == first._device_ for n in nodes]) else None
        names = first._names_ and (None, *first._names_)
        return first._wrap_(build.dense(entries, shape, device, names))

    def tensors(self, column: combine.Column, batch_ndim: int, path: KeyPath) -> Tensor:
        """Pad and stack one tensor of each sample."""
        if not all([isinstance(row, Tensor) and kind_of(row).is_regular for row in column]):
            raise _unlike_kinds(column, path)
        shapes = [row.shape for row in column]
        varying = ragged.varying_dims(shapes, path)
        dim = padded_dim(self.pad_dim, len(shapes[0]), batch_ndim, path)
        if varying not in ([], [dim]):
            raise self._unlike(shapes, path)
        if dim is not None:
            self.lengths[path] = dim, [shape[dim] for shape in shapes], column[0].device
        return ragged.padded(column, self.fills.get(path, self.fill), self.left, path)

    def masks(self, batch: Node) -> Node:
        """A mask for each tensor that was padded: true on data."""
        placed: list[tuple[KeyPath, Entry]] = []
        for path, (dim, lengths, device) in self.lengths.items():
            valid = ragged.valid_positions(lengths, self.left, device)
            axis = min(dim + 1, len(batch._shape_))
            shape = (*batch._shape_[:axis], valid.shape[1], *batch._shape_[axis + 1 :])
            spread = [size if at in (0, axis) else 1 for at, size in enumerate(shape)]
            placed.append((path, valid.view(spread).expand(shape).contiguous()))
        return structure.assemble(batch, placed)

    def _values(
        self, holder: Node, column: combine.Column, shapes: list[Shape], path: KeyPath
    ) -> Node:
        full = ragged.longest(shapes)
        if all([isinstance(entry, Node) and entry._is_leaf_ for entry in column]):
            column = [
                values.padded_to(entry, shape, full, self.left, holder._filler_(path[-1], entry))
                for entry, shape in zip(column, shapes, strict=True)
            ]
        return values.stacked(column, 0, path)

    def _unlike(self, shapes: Sequence[Sequence[int]], path: KeyPath) -> DimensionError:
        return ragged.unlike_shapes(shapes, path, f"they may differ only at pad_dim {self.pad_dim}")


def pad_sequence(samples: Sequence[N], padder: Padder, mask_key: KeyPath | None) -> N:
    """Pad every entry and stack. No `__post_init__` runs, as it would see the padding."""
    combine.first_of(samples, "pad")
    first = samples[0]
    if mask_key is not None:
        check_mask_key(samples, mask_key)
    batch = padder.container(list(samples), ())
    for path in padder.fills:
        if not walk.has(batch, path):
            raise walk.not_found(first, path)
        if not isinstance(walk.fetch(batch, path), Tensor):
            raise KeyError(f"padding_value names {show_key(path)}, which holds no tensor.")
    if mask_key is not None:
        put(batch, mask_key, padder.masks(batch))
    return first._wrap_(unwrapped(batch), Reason.EXACT)


def check_mask_key(samples: Sequence[Node], key: KeyPath) -> None:
    """Raise unless the samples have room for masks at `key`."""
    if any([isinstance(sample, Node) and walk.has(sample, key) for sample in samples]):
        raise ValueError(f"The masks would replace the entry {show_key(key)}. Choose another key.")
    owner: Node | None = samples[0]
    for part in key:
        if owner is None:
            break
        if owner._is_tensorclass_ and part not in (*owner._keys_(), *owner._unset_fields_()):
            raise RuntimeError(
                f"{type(owner).__name__} has no field {part!r} for the masks. Declare "
                f"`{part}: TensorDict | None = None`, or name another field."
            )
        owner = walk.child_of(owner, part)


def put(batch: Node, path: KeyPath, entry: Entry) -> None:
    """Add an entry to a container that was just built, even if its class is frozen."""
    for depth, part in enumerate(path[:-1]):
        if part not in batch._keys_():
            unwrapped(batch)._bind_(part, structure.like(batch, {}))
        child = walk.child_of(batch, part)
        if child is None:
            raise walk.leaf_in_the_way(path[: depth + 1], path)
        batch = child
    admitted = batch._admit_(path[-1], entry, Route.ADOPT)
    unwrapped(batch)._change_({path[-1]: admitted})


def unpad_sequence(padded: N, mask: Node | Tensor | None, pad_dim: int) -> N:
    """A lazy stack of views of the samples."""
    if not padded._shape_:
        raise ValueError("unpad_sequence() needs a batch of samples, but got batch size [].")
    if mask is None:
        mask = walk.child_of(padded, MASKS[0])
        if mask is None:
            raise ValueError(
                f"There is no 'masks' entry among {errors.listing(padded._keys_())}. Pass a mask, "
                "or pad with return_mask=True."
            )
        own = [MASKS[0]]
    else:
        own = [key for key in padded._keys_() if padded._describe_(key) is mask]
    data = structure.exclude(unwrapped(padded), key_tree(own))
    samples = _rows(data, _cuts(data, mask, pad_dim), (), None)
    name = padded._names_[0] if padded._names_ else None
    return padded._wrap_(build.lazy(samples, 0, name), Reason.EXACT)


def _cuts(data: Node, mask: Node | Tensor, pad_dim: int) -> dict[KeyPath, Cut]:
    cuts: dict[KeyPath, Cut] = {}
    last: tuple[Tensor, list[slice]] | None = None
    for path, leaf in walk.leaves(data).items():
        if isinstance(leaf, Node) or not kind_of(leaf).has_rows:
            continue
        dim = padded_dim(pad_dim, leaf.ndim - 1, len(walk.holder_of(data, path)._shape_) - 1, path)
        if dim is None:
            continue
        valid = mask if isinstance(mask, Tensor) else walk.fetch(mask, path)
        if not isinstance(valid, Tensor):
            raise KeyError(f"The masks hold no tensor at key {show_key(path)}.")
        if valid.ndim > 2 and isinstance(mask, Node):
            axis = min(dim + 1, valid.ndim - 1)
            valid = valid.movedim(axis, -1).flatten(1, -2).any(1)
        expected = [leaf.shape[0], leaf.shape[dim + 1]]
        if list(valid.shape) != expected:
            raise ValueError(
                f"Key {show_key(path)} needs a mask of shape {expected}, but got "
                f"{list(valid.shape)}."
            )
        # Most entries have the mask of the one before, and comparing is the cheaper.
        if last is None or not (valid.device == last[0].device and torch.equal(valid, last[0])):
            last = valid, _runs(valid.bool(), path)
        cuts[path] = dim, last[1]
    return cuts


def _runs(valid: Tensor, path: KeyPath) -> list[slice]:
    """The one run of true values in each row."""
    counts, starts = valid.sum(1), (valid.cumsum(1) == 0).sum(1)
    steps = torch.arange(valid.shape[1], device=valid.device) - starts.unsqueeze(1)
    if not torch.equal(valid, (steps >= 0) & (steps < counts.unsqueeze(1))):
        raise ValueError(f"The mask of key {show_key(path)} must be contiguous in each row.")
    return [slice(at, at + n) for at, n in zip(starts.tolist(), counts.tolist(), strict=True)]


def _rows(node: Node, cuts: dict[KeyPath, Cut], path: KeyPath, cut: Cut | None) -> list[Node]:
    """`cut` is that of the batch dimensions of the parent, if one of them was padded."""
    shape = node._shape_[1:]
    for below, found in cuts.items():
        if below[: len(path)] == path and found[0] < len(shape):
            if cut is not None and found != cut:
                raise ValueError(
                    f"The mask of key {show_key(below)} differs from that of its batch."
                )
            cut = found
    columns: dict[str, Sequence[Entry]] = {}
    for key, entry in node._read_all_().items():
        child = walk.as_child(entry)
        if child is not None:
            columns[key] = _rows(child, cuts, (*path, key), cut)
        else:
            own = cuts.get((*path, key), cut)
            columns[key] = [_row(entry, node._shape_, row, own) for row in range(node._shape_[0])]
    names = node._names_ and tidy_names(node._names_[1:])
    rows: list[Node] = []
    for row in range(node._shape_[0]):
        if cut is not None:
            dim, span = cut[0], cut[1][row]
            shape = (*shape[:dim], span.stop - span.start, *shape[dim + 1 :])
        entries = {key: column[row] for key, column in columns.items()}
        rows.append(node._wrap_(build.dense(entries, shape, node._device_, names), Reason.EXACT))
    return rows


def _row(entry: Entry, batch: Shape, row: int, cut: Cut | None) -> Entry:
    if cut is not None and type(entry) is Tensor:
        span = cut[1][row]
        return entry[row].narrow(cut[0], span.start, span.stop - span.start)
    entry = index_entry(entry, along(0, row, batch))
    if cut is None:
        return entry
    shape = entry_shape(entry) if kind_of(entry).has_rows else batch[1:]
    return index_entry(entry, along(cut[0], cut[1][row], shape))


def _unlike_kinds(column: combine.Column, path: KeyPath) -> TypeError:
    kinds = {
        "nested tensor" if isinstance(e, Tensor) and not kind_of(e).is_regular else type(e).__name__
        for e in column
    }
    place = f"key {show_key(path)}" if path else "the samples"
    return TypeError(
        f"Cannot pad {place}: expected containers or plain tensors, got {sorted(kinds)}."
    )
