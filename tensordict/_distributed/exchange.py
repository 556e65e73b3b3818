"""Sending a container from one rank to another.

The sender describes it, the receiver agrees or refuses, and then all tensors cross in one buffer.
gloo aborts the process on a message that is too long, so nothing may be sent unannounced.
"""

from __future__ import annotations

import atexit
import contextlib
import pickle
import random
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.node import Node, Plan, kind_of
from tensordict._core.types import Shape, Value
from tensordict._distributed import parcels, wire
from tensordict._distributed.wire import Attempt, Outline, PendingTransfer, WireContents
from tensordict._io.consolidated import arrange, block_of
from tensordict._io.stored import SavedBytes
from tensordict._torch.streams import on_callers_stream
from tensordict._tree import walk
from tensordict._tree.write.rows import Missing, RowWriter

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

_FRAME_BYTES = 4096  # Most descriptions fit, and then take one message.
_LENGTH_BYTES = 8
_REPLY_BIT = 1 << 30  # Keeps replies apart from a transfer that runs the other way.
_UNUSED_TAG = 2 * _REPLY_BIT - 1

_LATEST: weakref.WeakValueDictionary[object, PendingTransfer] = weakref.WeakValueDictionary()
_THREADS: weakref.WeakKeyDictionary[threading.Thread, Channel] = weakref.WeakKeyDictionary()


class Channel:
    """One direction between this rank and another, under one tag."""

    def __init__(
        self,
        sends: bool,
        rank: int | None,
        group: ProcessGroup | None,
        group_rank: int | None = None,
        tag: int = 0,
        pseudo_rand: bool = False,
    ) -> None:
        name = "dst" if sends else "src"
        if (rank is None) == (group_rank is None) or (rank is None and group is None):
            raise ValueError(f"Pass either {name}, or group_{name} together with group.")
        if not 0 <= tag < _REPLY_BIT:
            raise ValueError(f"init_tag must be from 0 to {_REPLY_BIT - 1}, but got {tag}.")
        self.group = wire.resolved(group)
        if rank is not None:
            group_rank = torch.distributed.get_group_rank(self.group, rank)
        self.peer = group_rank or 0
        if self.peer == self.group.rank() or not 0 <= self.peer < self.group.size():
            raise ValueError(
                f"{name} must be another of the {self.group.size()} ranks, but got {self.peer} on "
                f"rank {self.group.rank()} of the group."
            )
        self.tag = random.Random(tag).randrange(_REPLY_BIT) if pseudo_rand else tag
        self.sends, self.device = sends, wire.device_of(self.group)

    def run(self, transfer: Callable[[], T]) -> T:
        """Carry out a transfer once the earlier ones on this channel have ended."""
        _wait_for(_LATEST.get(self._identity()))
        return transfer()

    def start(self, transfer: Callable[[], None]) -> PendingTransfer:
        """As `run`, in a thread: the other rank needs answers before this one calls `wait`."""
        earlier = _LATEST.get(self._identity())
        future: torch.futures.Future[None] = torch.futures.Future()
        started = _LATEST[self._identity()] = PendingTransfer(future)

        def work(_: PendingTransfer) -> None:  # The argument keeps the entry of _LATEST alive.
            try:
                _wait_for(earlier)
                transfer()
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]  # torch annotates it wrongly.
            else:
                future.set_result(None)

        thread = threading.Thread(target=on_callers_stream(work), args=(started,), daemon=True)
        _THREADS[thread] = self
        thread.start()
        return started

    def put(self, buffer: Tensor) -> None:
        """Send bytes."""
        if buffer.numel():
            tag = self.tag if self.sends else self.tag | _REPLY_BIT
            self.group.send([buffer.to(self.device)], self.peer, tag).wait()

    def take(self, size: int, into: Tensor | None = None) -> Tensor:
        """Receive exactly `size` bytes."""
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device) if into is None else into
        if size:
            tag = self.tag | _REPLY_BIT if self.sends else self.tag
            self.group.recv([buffer], self.peer, tag).wait()
        return buffer

    def tell(self, message: object) -> None:
        """Send an object of any size."""
        data = pickle.dumps(message)
        framed = bytearray(len(data).to_bytes(_LENGTH_BYTES) + data).ljust(_FRAME_BYTES)
        buffer = torch.frombuffer(framed, dtype=torch.uint8)
        self.put(buffer[:_FRAME_BYTES])
        self.put(buffer[_FRAME_BYTES:])

    def hear(self) -> Value:
        """Receive an object."""
        data = self.take(_FRAME_BYTES).numpy(force=True).tobytes()
        rest = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES]) - _FRAME_BYTES
        data += self.take(max(rest, 0)).numpy(force=True).tobytes()
        return pickle.loads(data[_LENGTH_BYTES:])

    def _identity(self) -> object:
        return id(self.group), self.peer, self.tag, self.sends


@atexit.register
def _end_abandoned() -> None:
    """End the transfers that nobody waited for, as the program exits.

    A thread that returned from gloo while Python shuts down would abort the process. gloo cannot
    cancel, but a timeout closes its connections, and that wakes every thread.
    """
    for thread, channel in list(_THREADS.items()):
        if thread.is_alive() and channel.device.type == "cpu":
            with contextlib.suppress(RuntimeError):
                never = channel.group.recv([torch.empty(1)], channel.peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))
            thread.join(1)


def _wait_for(earlier: PendingTransfer | None) -> None:
    if earlier is not None:
        with contextlib.suppress(Exception):  # Its own caller is told of that.
            earlier.wait()


class Offer(NamedTuple):
    """What a sender is about to send."""

    outline: Outline
    offsets: list[int]
    size: int
    values: bytes  # Pickled apart, so that the receiver can refuse what it cannot unpickle.


def sending(node: Node, channel: Channel, consolidated: bool) -> Callable[[], None]:
    """Pack a container now, and return the function that sends it."""
    packing = Attempt(lambda: _packed(node, channel.device, consolidated))

    def send() -> None:
        channel.tell(packing.message(lambda packed: packed[0]))
        channel.put(packing.result({channel.peer: channel.hear()})[1])

    return send


def receiving(node: Node, channel: Channel, consolidated: bool) -> Callable[[], None]:
    """Return the function that receives into a container, as it is now."""
    listing = Attempt(lambda: WireContents(node))

    def receive() -> None:
        offer = channel.hear()
        check = Attempt(lambda: _accepted(listing.result({channel.peer: offer}), offer, channel))
        channel.tell(check.message(lambda _: None))
        plan, contents = check.result({}), listing.value
        offsets, own = _block(node, contents) if consolidated else ([], None)
        if own is not None and (offsets, len(own), own.device) == (
            offer.offsets,
            offer.size,
            channel.device,
        ):
            channel.take(offer.size, own)
        else:
            buffer = channel.take(offer.size)
            for leaf, offset in zip(contents.tensors.values(), offer.offsets, strict=True):
                plan.append((leaf.write, _view(buffer, offset, leaf.tensor)))
        node._commit_(plan)

    return receive


def send_whole(node: Node, channel: Channel, device: torch.device | None) -> None:
    """Send a container to a rank that knows nothing of it."""
    packing = Attempt(lambda: parcels.pack(node, channel.device, device))

    def send() -> None:
        channel.tell(packing.message(lambda parcel: parcel.label))
        channel.put(packing.result({}).buffer)

    channel.run(send)


def receive_whole(channel: Channel, device: torch.device | None) -> Node:
    """Receive what `send_whole` sends."""

    def receive() -> Node:
        label = channel.hear()
        wire.check_heard({channel.peer: label})
        return parcels.unpack(label, channel.take(label.size), device)

    return channel.run(receive)


def last_tag(node: Node, channel: Channel) -> int:
    """The end of the range of tags, one for each tensor, that callers set aside for a transfer."""
    return channel.tag + max(len(walk.stored_tensors(node)) - 1, 0)


def _packed(node: Node, device: torch.device, consolidated: bool) -> tuple[Offer, Tensor]:
    contents = WireContents(node)
    offsets, buffer = _block(node, contents) if consolidated else ([], None)
    if buffer is None:
        offsets, buffer = _copied(contents, device)
    values = {place: _as_lists(entry) for place, (_, _, entry) in contents.values.items()}
    return Offer(contents.outline, offsets, len(buffer), pickle.dumps(values)), buffer.to(device)


def _as_lists(entry: Node) -> tuple[Shape | None, Value]:
    """None and the one value, or the shape and the value of each element."""
    kind = kind_of(entry)
    if kind.is_constant(entry):
        return None, kind.plain(entry)
    return entry._shape_, kind.elements(entry)


def _copied(contents: WireContents, device: torch.device) -> tuple[list[int], Tensor]:
    for place, leaf in contents.tensors.items():
        if leaf.tensor.layout is not torch.strided:
            raise TypeError(f"Key {place} is sparse, and cannot be sent. Call to_dense() on it.")
    tensors = [leaf.tensor for leaf in contents.tensors.values()]
    places = [SavedBytes(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    buffer = torch.empty(arrange(places), dtype=torch.uint8, device=device)
    for tensor, block in zip(tensors, places, strict=True):
        _view(buffer, block.start, tensor).copy_(tensor)
    return [block.start for block in places], buffer


def _block(node: Node, contents: WireContents) -> tuple[list[int], Tensor | None]:
    """The offsets of the tensors of a consolidated container, and the bytes that they lie in."""
    tensors = [leaf.tensor for leaf in contents.tensors.values()]
    starts = [int(t.storage_offset()) * t.element_size() for t in tensors if not t.is_sparse]
    return starts, block_of(node)


def _view(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def _accepted(contents: WireContents, offer: Offer, channel: Channel) -> Plan:
    """Check an offer, and plan the writes of its non-tensor values."""
    ranks = f"on rank {channel.peer}", f"on rank {channel.group.rank()}"
    wire.check_alike(offer.outline, contents.outline, ranks)
    contents.check_writable()
    writer = RowWriter([], Missing.RAISE)
    values: dict[str, tuple[Shape | None, Value]] = pickle.loads(offer.values)
    for place, (shape, value) in values.items():
        holder, key, _ = contents.values[place]
        entry = non_tensor.single(value, ()) if shape is None else non_tensor.per_row(value, shape)
        writer.entry(holder, key, None, entry, None, (key,))
    return writer.plan
