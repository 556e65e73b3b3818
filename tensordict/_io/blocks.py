"""A tensor as runs of bytes: taking it apart, streaming the runs out, and putting it together."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import show_key
from tensordict._core.index import BatchIndex, along
from tensordict._core.layout import numel
from tensordict._core.node import EntryInfo, Node
from tensordict._core.types import KeyPath, Shape
from tensordict._io.progress import Advance
from tensordict._io.values import NotEncodableError, damaged

CHUNK = 16 << 20
"""The size of the parts in which a tensor is written. Two are in memory at most."""

# The blocks that make up each form of tensor. A jagged tensor may have "lengths" as well.
FORMS = {
    "plain": ("data",),
    "unbatched": ("data",),
    "strided": ("data", "shape"),
    "jagged": ("data", "offsets"),
}


class Unread(NamedTuple):
    """A tensor that is still in a file or on a server."""

    holder: Node
    key: str


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """A dense array of bytes.

    Attributes:
        source: What to write. Bytes that it does not cover are zeros.
        name: The file or member that holds it.
        start: Its offset, in a format that has all blocks in one file.
        crc: Its CRC-32, if one is recorded.
    """

    shape: Shape
    dtype: torch.dtype
    source: Tensor | Unread | None = None
    name: str = ""
    start: int = 0
    crc: int | None = None

    @property
    def nbytes(self) -> int:
        """Its size."""
        return numel(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[Tensor]:
        """Consecutive parts of the source, each small enough to hold in memory."""
        source = self.source
        if isinstance(source, Tensor):
            yield from _split(source.detach())
        elif source is not None:
            for index in self._row_ranges():
                piece = source.holder._read_(source.key, index)
                assert isinstance(piece, Tensor)
                yield from _split(piece.detach())

    def _row_ranges(self) -> list[BatchIndex | None]:
        if self.nbytes <= CHUNK:
            return [None]
        rows = self.shape[0]
        step = max(1, CHUNK * rows // self.nbytes)
        return [along(0, slice(at, at + step), self.shape) for at in range(0, rows, step)]

    def chunks(self) -> Iterator[memoryview]:
        """The bytes of the source."""
        return (bytes_of(piece) for piece in self.pieces() if piece.numel())

    def write(self, file: IO[bytes], advance: Advance, sparse: bool, checksum: bool) -> None:
        """Write the block where `file` stands. `sparse` leaves a hole in place of zeros."""
        left, crc = self.nbytes, 0
        for chunk in self.chunks():
            file.write(chunk)
            crc = zlib.crc32(chunk, crc) if checksum else crc
            left -= len(chunk)
            advance(len(chunk))
        if left and sparse:
            file.truncate(file.seek(left, 1))
        if left and (checksum or not sparse):
            zeros = memoryview(bytes(min(left, CHUNK)))
            for at in range(0, left, CHUNK):
                crc = zlib.crc32(zeros[: left - at], crc) if checksum else crc
                if not sparse:
                    file.write(zeros[: left - at])
        advance(left)
        self.crc = crc if checksum else None

    def copy_into(self, target: Tensor, advance: Advance, non_blocking: bool = False) -> None:
        """Copy the source into a contiguous tensor of the same shape."""
        if isinstance(self.source, Tensor):
            target.copy_(self.source.detach(), non_blocking)
        elif self.source is not None:
            flat, at = target.view(-1), 0
            for piece in self.pieces():
                flat[at : at + piece.numel()].view(piece.shape).copy_(piece)
                at += piece.numel()
        advance(self.nbytes)


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    """A tensor of one of the `FORMS`."""

    form: str
    blocks: dict[str, Block]
    ragged_dim: int = 1


def leaf_of(holder: Node, path: KeyPath, entry: Tensor | EntryInfo) -> Leaf:
    """Take apart the tensor at `path`, without reading it if it is stored elsewhere."""
    if isinstance(entry, EntryInfo):
        if entry.dtype is not None and -1 not in entry.shape and entry.kind is Tensor:
            source = Unread(holder, path[-1])
            return Leaf("plain", {"data": Block(tuple(entry.shape), entry.dtype, source)})
        entry = holder._read_(path[-1])  # type: ignore[assignment]  # It was described as a tensor.
    tensor: Any = entry  # Any: nested tensors have methods that Tensor does not declare.
    if tensor.is_quantized or tensor.layout not in (torch.strided, torch.jagged):
        raise NotEncodableError(
            f"Key {show_key(path)} holds a sparse or quantized tensor, which has no plain bytes "
            "to store. Call to_dense() or dequantize() on it first."
        )
    if not tensor.is_nested:
        if isinstance(tensor, UnbatchedTensor):
            return Leaf("unbatched", {"data": block_of(tensor.as_subclass(Tensor))})
        return Leaf("plain", {"data": block_of(tensor)})
    if tensor.layout is torch.jagged:
        parts = {"data": tensor.values(), "offsets": tensor.offsets(), "lengths": tensor.lengths()}
        blocks = {part: block_of(value) for part, value in parts.items() if value is not None}
        return Leaf("jagged", blocks, tensor._ragged_idx)
    sizes = tensor._nested_tensor_size()
    data = tensor.detach().contiguous().values()[: int(sizes.prod(1).sum())]
    return Leaf("strided", {"data": block_of(data), "shape": block_of(sizes)})


def block_of(tensor: Tensor) -> Block:
    """The block that holds a dense tensor."""
    return Block(tuple(tensor.shape), tensor.dtype, tensor)


def source_of(block: Block) -> Tensor:
    """The tensor of a block that is in memory, or mapped."""
    assert isinstance(block.source, Tensor)
    return block.source


def assemble(leaf: Leaf, parts: Mapping[str, Tensor], batch: Shape, where: object) -> Tensor:
    """Undo `leaf_of`, around the same memory."""
    data = parts["data"]
    if leaf.form == "plain":
        return data
    if leaf.form == "unbatched":
        return UnbatchedTensor(data, batch)
    if any(parts[part].dtype not in (torch.int32, torch.int64) for part in parts if part != "data"):
        raise damaged(where, "the sizes of a nested tensor are not integers")
    if leaf.form == "strided":
        return strided_view(data, parts["shape"], where)
    offsets, lengths = parts["offsets"], parts.get("lengths")
    fits = 1 <= leaf.ragged_dim <= data.ndim and offsets.ndim == 1 and len(offsets) > 0
    fits = fits and (lengths is None or lengths.shape == (len(offsets) - 1,))
    if fits and offsets.is_cpu:
        starts = offsets[:-1]
        spans = offsets.diff() if lengths is None else lengths
        room = data.shape[leaf.ragged_dim - 1] - starts
        fits = bool(((starts >= 0) & (spans >= 0) & (spans <= room)).all())
    if not fits:
        raise damaged(where, "the offsets of a jagged tensor do not fit its values")
    offsets, lengths = offsets.to(data.device), None if lengths is None else lengths.to(data.device)
    return torch.nested.nested_tensor_from_jagged(data, offsets, lengths, leaf.ragged_dim)


def element_count(sizes: Tensor, where: object) -> int:
    """How many elements a nested tensor has, given a table with the shape of each row."""
    if sizes.ndim != 2 or not sizes.numel() or bool((sizes < 0).any()):
        raise damaged(where, "the table of sizes of a nested tensor is not valid")
    return sum(numel(row) for row in sizes.tolist())


def strided_view(data: Tensor, sizes: Tensor, where: object) -> Tensor:
    """A nested tensor over flat `data`, whose rows have the shapes in `sizes`."""
    if data.ndim != 1 or element_count(sizes, where) != len(data):
        raise damaged(where, "the sizes of a nested tensor do not add up to its values")
    sizes = sizes.to("cpu", torch.int64, copy=True)
    private: Any = torch  # Any: there is no public way to view memory as a nested tensor.
    strides, offsets = private._nested_compute_contiguous_strides_offsets(sizes)
    if start := int(data.storage_offset()) * data.itemsize:  # torch would ignore the offset.
        data = data.new_empty(0).set_(data.untyped_storage()[start : start + data.nbytes])
    view: Tensor = private._nested_view_from_buffer(
        data.as_subclass(Tensor), sizes, strides, offsets
    )
    return view


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in C order: its own memory, where that has them."""
    dense = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    # Unlike numpy(), this does not stop the tensor's storage from being resized later.
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).data


def checksum_of(block: Block, advance: Advance) -> int:
    """The CRC-32 of the source of a block."""
    crc = 0
    for chunk in block.chunks():
        crc = zlib.crc32(chunk, crc)
        advance(len(chunk))
    return crc


def _split(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.nbytes <= CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _split(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK * len(tensor) // tensor.nbytes)):  # type: ignore[no-untyped-call]  # torch has no annotations here.
            yield from _split(part)
