"""Saving to files and loading from them."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Literal, Self, overload

import torch
from torch import Tensor, UntypedStorage

from tensordict._core import locking
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, PathLike, Value
from tensordict._io import consolidated, sharing
from tensordict._io.memmap import directory, growing, saving
from tensordict._io.memmap.directory import Options
from tensordict._io.memmap.mapped import MemoryMappedTensor, Sizes
from tensordict._io.progress import TensorDictFuture, now_or_later
from tensordict._io.storages import Mode


class FileOps(Node):
    """Saving to files and loading from them."""

    @overload
    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: Literal[False] = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        archive: bool | None = None,
        compression: str | int | None = None,
        atomic: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Self: ...
    @overload
    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: Literal[True],
        **options: Value,
    ) -> TensorDictFuture[Self]: ...
    @overload
    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: bool,
        **options: Value,
    ) -> Self | TensorDictFuture[Self]: ...
    def memmap(  # type: ignore[misc]  # The overloads for return_early abridge the other keywords.
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        archive: bool | None = None,
        compression: str | int | None = None,
        atomic: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Node | TensorDictFuture[Node]:
        """Save the container, and return a locked one whose tensors map the saved files.

        A crash leaves the old data or the new, whole. Other files in the directory stay.

        Args:
            prefix: The directory, or a file that ends with `.tdz` for an archive. By default, the
                directory that the container maps, or else shared memory without a name.
            copy_existing: Allow a copy of tensors that map files elsewhere.
            num_threads: How many threads write.
            return_early: With several threads, return a future at once.
            share_non_tensor: Let non-tensor entries see the writes of other processes.
            existsok: With False, an existing file is an error.
            robust_key: With False, keys are file names as they are, and must be fit for that.
            archive: Write one zip file, whatever the name. The result is then not locked, and
                writes to it stay in this process.
            compression: `"deflate"`, `"bzip2"` or `"lzma"`, for the tensors of an archive.
            atomic: Insist on a place on the disk. Every save to one is atomic.
            checksums: Record a checksum of each entry, for `verify_saved`.
            progress: Show a progress bar.
        """
        options = Options(
            copy_existing,
            num_threads,
            share_non_tensor,
            existsok,
            robust_key is not False,
            checksums,
            progress,
        )
        job = partial(saving.save, self, prefix, options, archive, compression, atomic)
        return now_or_later(job, return_early, num_threads)

    save = memmap
    dumps = memmap

    @overload
    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: Literal[False] = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        atomic: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Self: ...
    @overload
    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: Literal[True],
        **options: Value,
    ) -> TensorDictFuture[Self]: ...
    @overload
    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: bool,
        **options: Value,
    ) -> Self | TensorDictFuture[Self]: ...
    def memmap_(  # type: ignore[misc]  # The overloads for return_early abridge the other keywords.
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        atomic: bool = False,
        checksums: bool = False,
        progress: bool = False,
    ) -> Node | TensorDictFuture[Node]:
        """As `memmap`, but this container takes the mapped tensors and is locked."""
        options = Options(
            copy_existing,
            num_threads,
            share_non_tensor,
            existsok,
            robust_key is not False,
            checksums,
            progress,
        )
        job = partial(saving.save_in_place, self, prefix, options, atomic)
        return now_or_later(job, return_early, num_threads)

    @overload
    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: Literal[False] = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        archive: bool | None = None,
    ) -> Self: ...
    @overload
    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: Literal[True],
        **options: Value,
    ) -> TensorDictFuture[Self]: ...
    @overload
    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        return_early: bool,
        **options: Value,
    ) -> Self | TensorDictFuture[Self]: ...
    def memmap_like(  # type: ignore[misc]  # The overloads for return_early abridge the other keywords.
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        return_early: bool = False,
        share_non_tensor: bool = False,
        existsok: bool = True,
        robust_key: bool | None = True,
        archive: bool | None = None,
    ) -> Node | TensorDictFuture[Node]:
        """As `memmap`, but with zeros that take no space until they are written to.

        Where the directory holds a key with the same dtype and row shape, its rows are kept, so
        that a buffer can be reopened. Writes to the result reach an archive too.
        """
        options = Options(
            copy_existing, num_threads, share_non_tensor, existsok, robust_key is not False
        )
        job = partial(saving.allocate, self, prefix, options, archive)
        return now_or_later(job, return_early, num_threads)

    @classmethod
    def load_memmap(
        cls,
        prefix: PathLike,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        *,
        out: Self | None = None,
        robust_key: bool | None = True,
        subpath: NestedKey | None = None,
        mode: Mode = None,
        num_threads: int = 0,
        allow_pickle: bool | None = None,
    ) -> Self:
        """Map a directory or an archive. No tensor is read until it is used.

        The result is not locked. It has the class that was saved, or else this class.

        Args:
            prefix: The directory or the archive.
            device: Copy the tensors there. `"meta"` gives only their shapes.
            non_blocking: Do not wait for those copies.
            out: A container to take the loaded entries in place of its own, and to be returned.
            robust_key: With False, take keys as file names as they are.
            subpath: Load only this nested container: a nested key, or its parts joined by `/`.
            mode: With `"r+"` writes reach the files, and with `"r"` they stay in this process.
                The default is `"r+"` for a directory that can be written, and else `"r"`.
            num_threads: How many threads inflate a compressed archive.
            allow_pickle: Load pickled values, which can run any code. Otherwise they are an error.

        Raises:
            DamagedDataError: A file is short, or contradicts another.
            FileNotFoundError: A file is missing.
        """
        target = as_device(device)
        if out is not None and out._device_ is not None:
            if target not in (None, out._device_):
                raise ValueError(f"Cannot load to {target}: out is on {out._device_}.")
            target = out._device_
        asked, robust = cls if out is None else type(out), robust_key is not False
        loaded = saving.load(
            asked, prefix, target, non_blocking, subpath, mode, robust, allow_pickle, num_threads
        )
        return loaded if out is None else saving.load_into(out, loaded)  # type: ignore[return-value]  # The saved class is known only at run time.

    @classmethod
    def load(
        cls,
        prefix: PathLike,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        *,
        out: Self | None = None,
        robust_key: bool | None = True,
        subpath: NestedKey | None = None,
        mode: Mode = None,
        num_threads: int = 0,
        allow_pickle: bool | None = None,
    ) -> Self:
        """The same as `load_memmap`."""
        return cls.load_memmap(
            prefix,
            device,
            non_blocking,
            out=out,
            robust_key=robust_key,
            subpath=subpath,
            mode=mode,
            num_threads=num_threads,
            allow_pickle=allow_pickle,
        )

    def load_memmap_(
        self,
        prefix: PathLike,
        robust_key: bool | None = True,
        *,
        allow_pickle: bool | None = None,
        mode: Mode = None,
    ) -> Self:
        """Replace the entries of this container with loaded ones. See `load_memmap`."""
        loaded = saving.load(
            type(self),
            prefix,
            self._device_,
            False,
            None,
            mode,
            robust_key is not False,
            allow_pickle,
        )
        return saving.load_into(self, loaded)

    def memmap_refresh_(self, *, allow_pickle: bool | None = None) -> Self:
        """Load `saved_path` again, to see the keys, rows and values that others have saved."""
        home = directory.home_of(self)
        if home is None or not sharing.has_backing(self, "is_memmap"):
            raise RuntimeError(
                "Cannot refresh a container that is not memory-mapped in a directory. Call "
                "memmap_(prefix) first, or load_memmap_(prefix)."
            )
        FileOps.load_memmap_(self, home, allow_pickle=allow_pickle)
        return self

    def make_memmap(
        self,
        key: NestedKey,
        shape: Sizes,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """Add zeros to a memory-mapped container and to its directory, and return them.

        If `shape` is a table with one shape for each row, the tensor is nested.
        """
        if isinstance(shape, Tensor):
            like: Tensor = MemoryMappedTensor.zeros(shape, dtype=dtype)
        else:
            like = torch.zeros((), dtype=dtype, device="cpu").expand(as_shape(shape))
        return growing.add_tensor(
            self, as_path(key), like, Options(robust_key=robust_key is not False), blank=True
        )

    def make_memmap_from_tensor(
        self,
        key: NestedKey,
        tensor: Tensor,
        *,
        copy_data: bool = True,
        existsok: bool = True,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """As `make_memmap`, with the shape and dtype of a tensor, and its values if `copy_data`."""
        options = Options(existsok=existsok, robust_key=robust_key is not False)
        return growing.add_tensor(self, as_path(key), tensor, options, blank=not copy_data)

    def make_memmap_from_storage(
        self,
        key: NestedKey,
        storage: UntypedStorage,
        shape: Sizes,
        *,
        dtype: torch.dtype | None = None,
        robust_key: bool | None = True,
    ) -> MemoryMappedTensor:
        """As `make_memmap`, from a storage, which is copied unless it maps the key's file."""
        tensor = MemoryMappedTensor.from_storage(storage, shape=shape, dtype=dtype)
        return FileOps.make_memmap_from_tensor(self, key, tensor, robust_key=robust_key)

    def is_memmap(self) -> bool:
        """Say whether `memmap` made this container, or each member, and it is still locked."""
        return sharing.has_backing(self, "is_memmap")

    @property
    def saved_path(self) -> Path | None:
        """The directory of a memory-mapped container, or None if it lies in memory."""
        if not sharing.has_backing(self, "is_memmap"):
            raise AttributeError("The container has no saved path, as it is not memory-mapped.")
        backing = self._backing_
        if not isinstance(backing, sharing.Shared) or backing.root is None:
            return None
        # A relative path is wrong once the current directory has changed.
        valid = os.path.abspath(backing.prefix) == backing.root
        return backing.path(backing.prefix if valid else backing.root)

    def as_tensor(self) -> Self:
        """Return a shallow copy, with `as_tensor()` called on each leaf that has that method."""
        result = self._map_(lambda leaf: getattr(leaf, "as_tensor", lambda: leaf)(), True)
        return locking.locked_like(result, self)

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
