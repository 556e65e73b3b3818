"""Between the entries of a container and the leaves of a store, for each kind of entry."""

from __future__ import annotations

import torch
from torch import Tensor

from tensordict._backends.catalog import Leaf, follows_rows
from tensordict._backends.codec import Values, as_values
from tensordict._backends.driver import BLOCK_VALUES, Block, Contents, Driver
from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import show_key
from tensordict._core.index import normalize
from tensordict._core.layout import CPU, numel
from tensordict._core.node import Described, Entry, EntryInfo, Node, as_child, entry_shape, kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._io.storages import bytes_of
from tensordict._io.values import NotEncodableError


def info_of(leaf: Leaf, batch: Shape, device: torch.device | None) -> EntryInfo:
    """What a leaf will read as."""
    if leaf.dtype is not None:
        cls = UnbatchedTensor if leaf.metadata else Tensor
        return EntryInfo(leaf.shape, leaf.dtype, device or CPU, cls)
    if follows_rows(leaf, batch):
        return EntryInfo(leaf.shape, None, None, build.non_tensor_stack)
    return EntryInfo(batch, None, None, build.meta_data if leaf.metadata else build.non_tensor_data)


def entry_of(block: Block, leaf: Leaf, batch: Shape, device: torch.device | None) -> Entry:
    """What was read of a leaf, as an entry of a container with this batch size."""
    if isinstance(block, Tensor):
        tensor = block if device is None else block.to(device)
        return UnbatchedTensor(tensor, batch) if leaf.metadata else tensor
    if block.shape:
        entry = non_tensor.per_row(block.ravel().tolist(), block.shape)
    else:
        entry = non_tensor.single(block.item(), batch)
    if leaf.metadata:
        entry.__class__ = build.meta_data
    entry._device_ = device
    return entry


def contents_of(entry: Tensor | NonTensorNode, path: KeyPath, driver: Driver) -> Contents:
    """An entry in memory, as data to store."""
    if isinstance(entry, NonTensorNode):
        return Contents.of(values_of(entry), entry._is_metadata_)
    is_unbatched = isinstance(entry, UnbatchedTensor) and driver.takes_unbatched
    tensor = storable(entry.as_subclass(Tensor) if is_unbatched else entry, path)
    if _is_blank(tensor):
        return Contents(tuple(tensor.shape), tensor.dtype, None, is_unbatched)
    return Contents.of(tensor, is_unbatched)


def streamed(holder: Node, key: str, entry: Described) -> Contents | None:
    """An entry that is read from its container block by block, if it can be and that is of use."""
    kind, shape = kind_of(entry), entry_shape(entry)
    dtype = None if isinstance(entry, Node) else entry.dtype
    # Only a container over a store can read rows of a tensor that lie beyond its batch size.
    reads_rows = bool(holder._shape_) or (
        isinstance(entry, EntryInfo) and hasattr(holder, "_session_")
    )
    is_long = numel(shape) > BLOCK_VALUES if dtype is None else isinstance(entry, EntryInfo)
    if as_child(entry) is not None or kind.is_constant(entry) or not (reads_rows and is_long):
        return None

    def fetch(rows: slice | None) -> Block:
        found = holder._read_(key, None if rows is None else normalize(rows, shape))
        if isinstance(found, Tensor):
            return storable(found, (key,))
        return as_values(kind_of(found).elements(found), found._shape_)

    return Contents(shape, dtype, fetch)


def values_of(entry: NonTensorNode) -> Values:
    """The value of each element, or an array of shape `()` with the one value."""
    if entry._is_single_():
        return as_values([entry._first_()], ())
    return as_values(entry._flat_(), entry._shape_)


def storable(tensor: Tensor, path: KeyPath) -> Tensor:
    """Refuse a tensor that is more than a shape, a dtype and bytes."""
    special = {
        "an UnbatchedTensor": isinstance(tensor, UnbatchedTensor),
        "a nested tensor": tensor.is_nested,
        "a sparse tensor": tensor.layout is not torch.strided,
        "a quantized tensor": tensor.is_quantized,
        "a meta tensor": tensor.is_meta,
    }
    for kind, found in special.items():
        if found:
            raise NotEncodableError(
                f"Key {show_key(path)} holds {kind}, and this backend stores only plain tensors. "
                "Convert it, or save with memmap()."
            )
    return tensor


def _is_blank(tensor: Tensor) -> bool:
    """Whether it is one zero, expanded, so that the store can allocate it by itself."""
    if tensor.numel() < 2 or any(tensor.stride()):
        return False
    return not any(bytes_of(tensor.detach()[(0,) * tensor.ndim].cpu()))
