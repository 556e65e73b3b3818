"""Operations that every rank of a group takes part in.

Each starts with a small exchange in which the ranks describe what they hold, or report that they
have failed. So every rank either goes on or raises, and none is left waiting.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from tensordict._core.errors import DimensionError
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._distributed import wire
from tensordict._distributed.parcels import Label, Parcel, pack, unpack
from tensordict._distributed.wire import (
    Attempt,
    Failure,
    Outline,
    PendingTransfer,
    WireContents,
    WireLeaf,
)
from tensordict._io import consolidated
from tensordict._tree import combine, split, walk
from tensordict._tree.write import rows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Op: TypeAlias = "dist.ReduceOp | dist.ReduceOp.RedOpType"

_BUCKET_BYTES = 25 << 20  # As in DistributedDataParallel.


def broadcast(
    node: Node | None, src: int, group: ProcessGroup, device: torch.device | None
) -> Node:
    """The container of rank `src`, on each rank."""
    root = _group_rank(group, src)
    packing = Attempt(lambda: _packed([node] if group.rank() == root else [], group, device))
    heard: list[Value] = [packing.message(lambda parcels: [parcel.label for parcel in parcels])]
    dist.broadcast_object_list(heard, src, group)
    parcels = packing.result({root: heard[0]})
    (label,) = heard[0]
    buffer = _buffer(parcels[0] if parcels else None, label.size, group)
    dist.broadcast(buffer, src, group)
    if parcels and node is not None and device is None and consolidated.block_of(node) is not None:
        return node
    return unpack(label, buffer, device)


def scatter(
    nodes: Sequence[Node] | None, src: int, group: ProcessGroup, device: torch.device | None
) -> Node:
    """One of the containers of rank `src`, on each rank."""
    root = _group_rank(group, src)
    sends = group.rank() == root
    packing = Attempt(lambda: _packed(_one_for_each(nodes, group) if sends else [], group))
    told = packing.message(_addressed)
    heard: list[Value] = [None]
    each: Value = [told] * group.size() if isinstance(told, Failure) else told
    dist.scatter_object_list(heard, each if sends else None, src, group)
    parcels = packing.result({root: heard[0]})
    label, size = heard[0]
    buffer = _buffer(None, size, group)
    dist.scatter(buffer, [_buffer(parcel, size, group) for parcel in parcels] or None, src, group)
    return unpack(label, buffer, device)


def all_gather(node: Node, group: ProcessGroup) -> list[Node]:
    """The container of each rank, on each rank."""
    packing = Attempt(lambda: pack(node, wire.device_of(group)))
    labels: list[Label] = _from_all(packing.message(lambda parcel: parcel.label), group)
    parcel = packing.result(dict(enumerate(labels)))
    size = max(label.size for label in labels)
    buffers = [_buffer(None, size, group) for _ in labels]
    dist.all_gather(buffers, _buffer(parcel, size, group), group)
    return [unpack(label, buffer) for label, buffer in zip(labels, buffers, strict=True)]


def gather_into(node: Node, dst: int, group: ProcessGroup) -> bool:
    """Write the containers of the other ranks into the rows of the one on `dst`. True there."""
    root = _group_rank(group, dst)
    here, others = group.rank() == root, [rank for rank in range(group.size()) if rank != root]

    def prepare() -> tuple[list[Parcel], list[Outline]]:
        if here:
            return [], _row_outlines(node, len(others))
        return _packed([node], group), [WireContents(node).outline]

    step = Attempt(prepare)
    heard = _from_all(step.message(lambda done: ([p.label for p in done[0]], done[1])), group)
    parcels, _ = step.result(dict(enumerate(heard)))
    labels, outlines = zip(*heard, strict=True)
    for row, rank in enumerate(others):
        owner, at = (root, row) if outlines[root] else (others[0], 0)
        names = f"on rank {rank}", f"in a row on rank {owner}"
        wire.check_alike(outlines[rank][0], outlines[owner][at], names)
    size = max([labels[rank][0].size for rank in others], default=0)
    buffers = [_buffer(None, size, group) for _ in heard] if here else []
    dist.gather(_buffer(None if here else parcels[0], size, group), buffers or None, dst, group)
    with torch.no_grad():
        members = [unpack(labels[rank][0], buffers[rank]) for rank in others if here]
        if members:
            stacked = combine.stack(members, 0, lazy_if_needed=True)
            rows.write(node, None, stacked, rows.Missing.CREATE)
    return here


def reduce(
    node: Node, dst: int | None, op: Op | None, group: ProcessGroup, bucket_bytes: int | None
) -> list[PendingTransfer]:
    """Start reducing every tensor in place, on rank `dst` or, with None, on each rank."""
    reduction: Value = dist.ReduceOp.SUM if op is None else op  # torch annotates one of its types.
    limit = _BUCKET_BYTES if bucket_bytes is None else bucket_bytes
    receives = dst is None or _group_rank(group, dst) == group.rank()
    listing = Attempt(lambda: _reducible(node, receives, limit))
    call = {
        "op": str(getattr(reduction, "op", reduction)),
        "dst": str(dst),
        "bucket_bytes": str(limit),
    }
    _agree(listing, call, group)
    leaves = list(listing.value.tensors.values())
    places = Counter(leaf.tensor.data_ptr() for leaf in leaves if not leaf.tensor.is_sparse)
    # All are packed before any is reduced, since two keys may hold the same tensor.
    packed = [(bucket, _flat(bucket, places, receives)) for bucket in _buckets(leaves, limit)]
    transfers = []
    for bucket, flat in packed:
        if dst is None:
            work = dist.all_reduce(flat, reduction, group, async_op=True)
        else:
            work = dist.reduce(flat, dst, reduction, group, async_op=True)
        transfers.append(_written_back(work, bucket if receives else [], flat))
    return transfers


def _reducible(node: Node, receives: bool, limit: int) -> WireContents:
    if limit < 1:
        raise ValueError(f"bucket_bytes must be positive, but got {limit}.")
    contents = WireContents(node)
    if receives:
        contents.check_writable()
    return contents


def _agree(listing: Attempt[WireContents], call: Outline, group: ProcessGroup) -> None:
    """Raise on each rank unless all have alike tensors. If they do, only a hash is exchanged."""

    def outline(contents: WireContents) -> Outline:
        kinds = {place: leaf.tensor.device.type for place, leaf in contents.tensors.items()}
        return {**call, **{place: f"{contents.outline[place]} ({kinds[place]})" for place in kinds}}

    message = listing.message(outline)
    digest = hashlib.blake2b(repr(message).encode(), digest_size=16).digest()
    own = torch.frombuffer(bytearray(digest), dtype=torch.uint8).to(wire.device_of(group))
    digests = own.new_empty(group.size(), len(own))
    dist.all_gather(list(digests), own, group)
    heard = [] if bool((digests == own).all()) else _from_all(message, group)
    listing.result(dict(enumerate(heard)))
    for rank, other in enumerate(heard):
        wire.check_alike(heard[0], other, ("on rank 0", f"on rank {rank}"))


def _buckets(leaves: list[WireLeaf], limit: int) -> Iterator[list[WireLeaf]]:
    """Group tensors of one dtype and device, up to `limit` bytes. A larger one stays alone."""
    filling: dict[object, tuple[list[WireLeaf], int]] = {}
    for leaf in leaves:
        tensor = leaf.tensor
        if tensor.is_sparse or tensor.nbytes >= limit:
            yield [leaf]
            continue
        kind = tensor.dtype, tensor.device.type
        bucket, size = filling.get(kind, ([], 0))
        if size + tensor.nbytes > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(leaf)
        filling[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _flat(bucket: list[WireLeaf], places: Counter[int], receives: bool) -> Tensor:
    """What to reduce for a bucket: its only tensor where that is safe, and else a copy."""
    first = bucket[0].tensor
    if first.is_sparse:
        return first.clone()
    if len(bucket) == 1 and receives and first.is_contiguous() and places[first.data_ptr()] == 1:
        return first
    return torch.cat([leaf.tensor.reshape(-1).to(first.device) for leaf in bucket])


def _written_back(work: Value, bucket: list[WireLeaf], flat: Tensor) -> PendingTransfer:
    def write(future: torch.futures.Future[Value]) -> Tensor:
        future.wait()
        start = 0
        for leaf in bucket:
            shape, end = leaf.tensor.shape, start + leaf.tensor.numel()
            # torch skips the copy of a tensor onto itself.
            leaf.write(
                flat if len(bucket) == 1 and flat.shape == shape else flat[start:end].view(shape)
            )
            start = end
        # On CUDA this runs on a stream of its own. A future makes those who wait for it wait for
        # that stream only on the devices of the tensors that it holds.
        return flat

    return PendingTransfer(work.get_future().then(write))


def _group_rank(group: ProcessGroup, rank: int) -> int:
    position = dist.get_group_rank(group, rank)
    if not 0 <= position < group.size():
        raise ValueError(f"There is no rank {rank} among the {group.size()} ranks.")
    return position


def _one_for_each(nodes: Sequence[Node] | None, group: ProcessGroup) -> Sequence[Node]:
    if nodes is None or len(nodes) != group.size():
        found = "none" if nodes is None else len(nodes)
        raise ValueError(f"Expected a container for each of {group.size()} ranks, but got {found}.")
    return nodes


def _packed(
    nodes: Sequence[Value], group: ProcessGroup, home: torch.device | None = None
) -> list[Parcel]:
    return [pack(node, wire.device_of(group), home) for node in nodes]


def _addressed(parcels: list[Parcel]) -> list[tuple[Label, int]]:
    """Each label, with the size that all buffers are padded to."""
    size = max([parcel.label.size for parcel in parcels], default=0)
    return [(parcel.label, size) for parcel in parcels]


def _row_outlines(node: Node, count: int) -> list[Outline]:
    """What each row must be. An empty container takes any rows that are alike."""
    if node._shape_[:1] != (count,):
        raise DimensionError(
            f"The destination needs a row for each of the {count} other ranks, but its batch size "
            f"is {list(node._shape_)}."
        )
    return (
        [] if walk.is_empty(node) else [WireContents(row).outline for row in split.unbind(node, 0)]
    )


def _from_all(message: object, group: ProcessGroup) -> list[Value]:
    heard: list[Value] = [None] * group.size()
    dist.all_gather_object(heard, message, group)
    return heard


def _buffer(parcel: Parcel | None, size: int, group: ProcessGroup) -> Tensor:
    """`size` bytes that the group can move, which start with those of `parcel`."""
    if parcel is None:
        return torch.empty(size, dtype=torch.uint8, device=wire.device_of(group))
    missing = size - len(parcel.buffer)
    return torch.nn.functional.pad(parcel.buffer, (0, missing)) if missing else parcel.buffer
