"""Communication through `torch.distributed`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self, cast, overload

import torch

from tensordict._core.layout import as_device
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike
from tensordict._distributed import collectives, exchange, wire
from tensordict._distributed.exchange import Channel
from tensordict._distributed.wire import PendingTransfer
from tensordict._tree.ingest import as_class

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from tensordict._distributed.collectives import Op


class DistributedOps(Node):
    """Communication through `torch.distributed`.

    Ranks are global unless a name says otherwise, and `group` defaults to all of them. If the
    containers of a call do not fit each other, every rank in it raises RuntimeError. Classes and
    non-tensor values travel as pickles, so the ranks must trust each other.
    """

    def send(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> None:
        """Send all entries to a rank that calls `recv` on a container with the same structure.

        Args:
            dst: The receiver.
            group: The process group.
            group_dst: The receiver's rank in `group`, in place of `dst`. The group then need not
                be registered with torch.
            init_tag: Tells transfers apart that run at the same time. Both sides pass the same.
            pseudo_rand: Use a tag that is drawn with `init_tag` as the seed.
            consolidated: If the container is consolidated, use its storage and spare a copy.
        """
        channel = Channel(True, dst, group, group_dst, init_tag, pseudo_rand)
        channel.run(exchange.sending(self, channel, consolidated))

    def recv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> int | None:
        """Write what `send` or `isend` sends into the existing entries. The options are `send`'s.

        Returns:
            The tag plus one for each tensor after the first, or None with `consolidated`.
        """
        channel = Channel(False, src, group, group_src, init_tag, pseudo_rand)
        channel.run(exchange.receiving(self, channel, consolidated))
        return None if consolidated else exchange.last_tag(self, channel)

    @overload
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: Literal[True],
        consolidated: bool = False,
    ) -> list[PendingTransfer]: ...
    @overload
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: Literal[False] = False,
        consolidated: bool = False,
    ) -> int | None: ...
    @overload
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: bool,
        consolidated: bool = False,
    ) -> list[PendingTransfer] | int | None: ...
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: bool = False,
        consolidated: bool = False,
    ) -> list[PendingTransfer] | int | None:
        """As `send`. With `return_early`, return at once a list of transfers to `wait()` for.

        Otherwise it waits, and returns what `recv` does.
        """
        channel = Channel(True, dst, group, group_dst, init_tag, pseudo_rand)
        transfer = exchange.sending(self, channel, consolidated)
        if return_early:
            return [channel.start(transfer)]
        channel.run(transfer)
        return None if consolidated else exchange.last_tag(self, channel)

    @overload
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: Literal[True],
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> list[PendingTransfer]: ...
    @overload
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: bool = False,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> list[PendingTransfer] | None: ...
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: bool = False,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> list[PendingTransfer] | None:
        """As `recv`. With `return_premature`, return at once the transfers to `wait()` for."""
        channel = Channel(False, src, group, group_src, init_tag, pseudo_rand)
        transfer = exchange.receiving(self, channel, consolidated)
        if return_premature:
            return [channel.start(transfer)]
        channel.run(transfer)
        return None

    def init_remote(
        self,
        dst: int | None = None,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
        use_broadcast: bool = False,
    ) -> None:
        """Send the whole container to a rank that knows nothing of it and calls `from_remote_init`.

        Args:
            dst: The receiver. With `use_broadcast`, every other rank receives.
            group: The process group.
            device: The kind of device on which the receiver gets it, unless that names one.
            use_broadcast: Send to all ranks. They must pass this too.
        """
        if use_broadcast:
            collectives.broadcast(
                self, torch.distributed.get_rank(), wire.resolved(group), as_device(device)
            )
        else:
            exchange.send_whole(self, Channel(True, dst, group), as_device(device))

    @classmethod
    def from_remote_init(
        cls,
        src: int,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
        use_broadcast: bool = False,
    ) -> Self:
        """Receive what `init_remote` sends on rank `src`, in its class, and put it on `device`."""
        if use_broadcast:
            node = collectives.broadcast(None, src, wire.resolved(group), as_device(device))
        else:
            node = exchange.receive_whole(Channel(False, src, group), as_device(device))
        return as_class(cls, node)

    def broadcast(
        self, src: int, *, group: ProcessGroup | None = None, device: DeviceLike | None = None
    ) -> Self:
        """Return the container of rank `src`, in its class and on `device`, on every rank.

        The other ranks may call this on any container, which is left as it is.
        """
        return cast(Self, collectives.broadcast(self, src, wire.resolved(group), as_device(device)))

    def scatter(
        self,
        src: int,
        tensordicts: Sequence[Self] | None = None,
        *,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
    ) -> Self:
        """Return this rank's item of the `tensordicts` of rank `src`, on `device`.

        The container on which it is called plays no part.
        """
        return cast(
            Self, collectives.scatter(tensordicts, src, wire.resolved(group), as_device(device))
        )

    def all_gather(self, *, group: ProcessGroup | None = None) -> list[Self]:
        """Return a copy of the container of each rank. They may differ in any way."""
        return cast("list[Self]", collectives.all_gather(self, wire.resolved(group)))

    def gather_and_stack(self, dst: int, group: ProcessGroup | None = None) -> Self | None:
        """Write the containers of the other ranks into the rows of the one on rank `dst`.

        Returns:
            On `dst` its container, which has a row for each other rank. Elsewhere, None.
        """
        return self if collectives.gather_into(self, dst, wire.resolved(group)) else None

    @overload
    def all_reduce(
        self,
        op: Op | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: Literal[True],
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer]: ...
    @overload
    def all_reduce(
        self,
        op: Op | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: bool = False,
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer] | None: ...
    def all_reduce(
        self,
        op: Op | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: bool = False,
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer] | None:
        """Reduce each tensor over the ranks, in place. Each rank keeps its non-tensor values.

        Args:
            op: The reduction. The default is the sum.
            group: The process group.
            async_op: Once the ranks have compared structures, return transfers to `wait()` for.
            bucket_bytes: Tensors of one dtype travel in buffers of up to this size, or 25 MiB.
        """
        transfers = collectives.reduce(self, None, op, wire.resolved(group), bucket_bytes)
        return _finished(transfers, wait=not async_op)

    @overload
    def reduce(
        self,
        dst: int,
        op: Op | None = None,
        *,
        async_op: Literal[True],
        return_premature: Literal[True],
        group: ProcessGroup | None = None,
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer]: ...
    @overload
    def reduce(
        self,
        dst: int,
        op: Op | None = None,
        async_op: bool = False,
        return_premature: bool = False,
        group: ProcessGroup | None = None,
        *,
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer] | None: ...
    def reduce(
        self,
        dst: int,
        op: Op | None = None,
        async_op: bool = False,
        return_premature: bool = False,
        group: ProcessGroup | None = None,
        *,
        bucket_bytes: int | None = None,
    ) -> list[PendingTransfer] | None:
        """As `all_reduce`, but only the container of rank `dst` changes.

        With both `async_op` and `return_premature`, it returns the transfers without waiting.
        """
        transfers = collectives.reduce(self, dst, op, wire.resolved(group), bucket_bytes)
        return _finished(transfers, wait=not (async_op and return_premature))


def _finished(transfers: list[PendingTransfer], wait: bool) -> list[PendingTransfer] | None:
    if not wait:
        return transfers
    torch.futures.wait_all([transfer.get_future() for transfer in transfers])
    return None
