"""Shared memory and consolidation."""

from __future__ import annotations

from functools import partial
from typing import Literal, Self, overload

from tensordict._core.layout import as_device
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, PathLike, Value
from tensordict._formats import consolidated, sharing
from tensordict._formats.progress import TensorDictFuture, now_or_later


class MemoryOps(Node):
    """Shared memory and consolidation."""

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, and lock. Other processes then see in-place writes."""
        return sharing.share_memory(self)

    def is_shared(self) -> bool:
        """Say whether `share_memory_` was called, and the container has been locked since."""
        return sharing.has_backing(self, "is_shared")

    @overload
    def consolidate(
        self,
        filename: PathLike | None = None,
        *,
        num_threads: int = 0,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        inplace: bool = False,
        return_early: Literal[False] = False,
        use_buffer: bool = False,
        share_memory: bool = False,
        pin_memory: bool = False,
        metadata: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Self: ...
    @overload
    def consolidate(
        self, filename: PathLike | None = None, *, return_early: Literal[True], **options: Value
    ) -> TensorDictFuture[Self]: ...
    @overload
    def consolidate(
        self, filename: PathLike | None = None, *, return_early: bool, **options: Value
    ) -> Self | TensorDictFuture[Self]: ...
    def consolidate(  # type: ignore[misc]  # The overloads for return_early abridge the other keywords.
        self,
        filename: PathLike | None = None,
        *,
        num_threads: int = 0,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        inplace: bool = False,
        return_early: bool = False,
        use_buffer: bool = False,
        share_memory: bool = False,
        pin_memory: bool = False,
        metadata: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Node | TensorDictFuture[Node]:
        """Copy all tensors into one block, and return a locked container of views of it.

        Pickling it or moving it to a device then copies only that block. A container that is
        already consolidated as asked is returned as it is.

        Args:
            filename: Make the block a mapped file, which `from_consolidated` opens.
            num_threads: How many threads copy, if there is no file.
            device: Where the block lies. By default, on the device of the container or the CPU.
            non_blocking: Do not wait for copies between devices.
            inplace: Give this container the views, and return it.
            return_early: With several threads, return a future at once.
            use_buffer: Write the file, but keep the block in shared memory apart from it.
            share_memory: Put the block in shared memory.
            pin_memory: Put the block in pinned memory, which needs an accelerator.
            metadata: Has no effect, as the structure always travels with the block.
            checksums: Record a checksum of each tensor in the file, for `verify_saved`.
            progress: Show a progress bar.
        """
        options = consolidated.Options(
            filename,
            num_threads,
            as_device(device),
            non_blocking,
            inplace,
            use_buffer,
            share_memory,
            pin_memory,
            checksums,
            progress,
        )
        job = partial(consolidated.consolidate, self, options)
        return now_or_later(job, return_early, num_threads)

    def is_consolidated(self) -> bool:
        """Say whether all tensors are views of the block that `consolidate` made for them."""
        return consolidated.block_of(self) is not None

    @classmethod
    def from_consolidated(cls, filename: PathLike) -> Self:
        """Map a file that `consolidate` wrote. Writes to the result stay in this process."""
        return consolidated.load(filename, cls)  # type: ignore[return-value]  # The saved class is known only at run time.
