"""Putting nested and unbatched tensors together again from their blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.types import Shape
from tensordict._io.stored import SavedTensor
from tensordict._io.values import damaged
from tensordict._torch.tensors import nested_view


def assemble(
    saved: SavedTensor, parts: Mapping[str, Tensor], batch: Shape, where: object
) -> Tensor:
    """Undo `tensor_of`, around the same memory."""
    data = parts["data"]
    if saved.form == "plain":
        return data
    if saved.form == "unbatched":
        return UnbatchedTensor(data, batch)
    if any(parts[part].dtype not in (torch.int32, torch.int64) for part in parts if part != "data"):
        raise damaged(where, "the sizes of a nested tensor are not integers")
    if saved.form == "strided":
        return strided_view(data, parts["shape"], where)
    offsets, lengths = parts["offsets"], parts.get("lengths")
    fits = 1 <= saved.ragged_dim <= data.ndim and offsets.ndim == 1 and len(offsets) > 0
    fits = fits and (lengths is None or lengths.shape == (len(offsets) - 1,))
    if fits and offsets.is_cpu:
        starts = offsets[:-1]
        spans = offsets.diff() if lengths is None else lengths
        room = data.shape[saved.ragged_dim - 1] - starts
        fits = bool(((starts >= 0) & (spans >= 0) & (spans <= room)).all())
    if not fits:
        raise damaged(where, "the offsets of a jagged tensor do not fit its values")
    offsets, lengths = offsets.to(data.device), None if lengths is None else lengths.to(data.device)
    return torch.nested.nested_tensor_from_jagged(data, offsets, lengths, saved.ragged_dim)


class Aligner:
    """Gives jagged tensors with the same row lengths the same tensors of offsets and lengths.

    torch lets two jagged tensors meet in an operation only if they share those objects.
    """

    def __init__(self) -> None:
        self.seen: dict[object, list[dict[str, Tensor]]] = {}

    def shared(self, saved: SavedTensor, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parts of a jagged tensor, with the sizes of an earlier one if they are the same."""
        sizes = {part: tensor for part, tensor in parts.items() if part != "data"}
        # Comparing on an accelerator would wait for it, so there only known twins are joined.
        readable = sizes["offsets"].is_cpu
        if not readable and saved.ragged_size is None:
            return dict(parts)
        ends = [
            t.flatten()[-2:].tolist() if readable else saved.ragged_size for t in sizes.values()
        ]
        key = str([ends, [(part, t.dtype, t.shape) for part, t in sizes.items()]])
        candidates = self.seen.setdefault(key, [])
        for other in candidates:
            if not readable or all(torch.equal(sizes[part], other[part]) for part in sizes):
                return {"data": parts["data"], **other}
        candidates.append(sizes)
        return dict(parts)


def element_count(sizes: Tensor, where: object) -> int:
    """How many elements a nested tensor has, given a table with the shape of each row."""
    if sizes.ndim != 2 or not sizes.numel() or bool((sizes < 0).any()):
        raise damaged(where, "the table of sizes of a nested tensor is not valid")
    return sum(math.prod(row) for row in sizes.tolist())


def strided_view(data: Tensor, sizes: Tensor, where: object) -> Tensor:
    """A nested tensor over flat `data`, whose rows have the shapes in `sizes`."""
    if data.ndim != 1 or element_count(sizes, where) != len(data):
        raise damaged(where, "the sizes of a nested tensor do not add up to its values")
    if start := int(data.storage_offset()) * data.itemsize:  # torch would ignore the offset.
        data = data.new_empty(0).set_(data.untyped_storage()[start : start + data.nbytes])
    return nested_view(data.as_subclass(Tensor), sizes.to("cpu", torch.int64, copy=True))
