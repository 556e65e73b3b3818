"""Saving to files and loading from them."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Literal, Self, cast, overload

import torch
from torch import Tensor, UntypedStorage

from tensordict._api import formats
from tensordict._core import locking
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, KeyPath, PathLike, Value
from tensordict._io import building, consolidated, loading, sharing
from tensordict._io.format import LoadOptions, SaveOptions
from tensordict._io.memmap import adding, archive, directory, reopening
from tensordict._io.memmap.mapped import MemoryMappedTensor, ShapeOrRowShapes
from tensordict._io.progress import TensorDictFuture
from tensordict._io.storages import Mode
from tensordict._io.stored import tree_of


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
        options = SaveOptions(
            copy_existing,
            num_threads,
            share_non_tensor,
            existsok,
            robust_key is not False,
            checksums,
            progress,
            compression,
        )
        job = partial(_save, self, prefix, options, archive, atomic)
        return TensorDictFuture(job) if return_early and num_threads > 1 else job()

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
        options = SaveOptions(
            copy_existing,
            num_threads,
            share_non_tensor,
            existsok,
            robust_key is not False,
            checksums,
            progress,
        )
        job = partial(_save_in_place, self, prefix, options, atomic)
        return TensorDictFuture(job) if return_early and num_threads > 1 else job()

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
        progress: bool = False,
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
        progress: bool = False,
    ) -> Node | TensorDictFuture[Node]:
        """As `memmap`, but with zeros that take no space until they are written to.

        Where the directory holds a key with the same dtype and row shape, its rows are kept, so
        that a buffer can be reopened. Keys that this container lacks stay in the directory, and a
        warning names each key whose values are zeroed or cut. An archive starts from zeros, and
        writes reach it too.
        """
        options = SaveOptions(
            copy_existing,
            num_threads,
            share_non_tensor,
            existsok,
            robust_key is not False,
            progress=progress,
        )
        job = partial(_allocate, self, prefix, options, archive)
        return TensorDictFuture(job) if return_early and num_threads > 1 else job()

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
        """Map a directory, an archive or a file of another format. No tensor is read until used.

        The result is not locked. It has the class that was saved, or else this class.

        Args:
            prefix: The saved data.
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
        options = LoadOptions(
            cls,
            as_device(device),
            non_blocking,
            as_subpath(subpath),
            mode,
            robust_key is not False,
            allow_pickle,
            num_threads,
        )
        return cast("Self", load_saved(prefix, options, out))  # Only the data knows its class.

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
        options = LoadOptions(
            mode=mode, robust_key=robust_key is not False, allow_pickle=allow_pickle
        )
        load_saved(prefix, options, self)
        return self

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
        shape: ShapeOrRowShapes,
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
        return adding.add_tensor(
            self, as_path(key), like, SaveOptions(robust_key=robust_key is not False), blank=True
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
        options = SaveOptions(existsok=existsok, robust_key=robust_key is not False)
        return adding.add_tensor(self, as_path(key), tensor, options, blank=not copy_data)

    def make_memmap_from_storage(
        self,
        key: NestedKey,
        storage: UntypedStorage,
        shape: ShapeOrRowShapes,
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
        backing = self._backing_
        if not (backing is not None and backing.is_memmap) and not sharing.has_backing(
            self, "is_memmap"
        ):
            raise AttributeError("The container has no saved path, as it is not memory-mapped.")
        if not isinstance(backing, sharing.Shared) or backing.root is None:
            return None
        # A relative path is wrong once the current directory has changed.
        valid = backing.prefix == backing.root or os.path.abspath(backing.prefix) == backing.root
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
        options = consolidated.ConsolidateOptions(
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
        return TensorDictFuture(job) if return_early and num_threads > 1 else job()

    def is_consolidated(self) -> bool:
        """Say whether all tensors are views of the block that `consolidate` made for them."""
        return self._backing_ is not None and consolidated.block_of(self) is not None

    @classmethod
    def from_consolidated(cls, filename: PathLike) -> Self:
        """Map a file that `consolidate` wrote. Writes to the result stay in this process."""
        return cast("Self", loading.load(formats.CONSOLIDATED, filename, LoadOptions(cls)))


def _save(
    node: Node, prefix: PathLike | None, options: SaveOptions, as_archive: bool | None, atomic: bool
) -> Node:
    if _is_archive(prefix, as_archive) and prefix is not None:
        return archive.save(tree_of(node), prefix, options)
    if options.compression is not None:
        raise ValueError("Only an archive can be compressed. Pass archive=True or a .tdz name.")
    prefix = _destination(node, prefix, atomic)
    if prefix is None:
        return directory.to_memory(tree_of(node), options)
    return directory.save(tree_of(node), prefix, options)


def _save_in_place(node: Node, prefix: PathLike | None, options: SaveOptions, atomic: bool) -> Node:
    sharing.check_exclusive(node, "is_shared")
    tree = tree_of(node)
    building.check_in_memory(tree, "memmap_()")
    if _is_archive(prefix, None):
        raise ValueError(
            f"memmap_() writes a directory. To write the archive {prefix}, call save()."
        )
    prefix = _destination(node, prefix, atomic)
    if prefix is None:
        return directory.to_memory(tree, options, node)
    directory.check_distinct(tree)
    return directory.save(tree, prefix, options, node)


def _allocate(
    node: Node, prefix: PathLike | None, options: SaveOptions, as_archive: bool | None
) -> Node:
    tree, as_archive = reopening.blank(tree_of(node)), _is_archive(prefix, as_archive)
    if prefix is None:
        return directory.to_memory(tree, options)
    allocate = reopening.new_archive if as_archive else reopening.allocate
    return allocate(tree, prefix, options)


def _is_archive(prefix: PathLike | None, asked: bool | None) -> bool:
    if asked and prefix is None:
        raise ValueError("An archive needs a file. Pass its name as prefix.")
    if asked is None and prefix is not None:
        return os.fspath(prefix).endswith(archive.SUFFIX) and not os.path.isdir(prefix)
    return bool(asked)


def _destination(node: Node, prefix: PathLike | None, atomic: bool) -> PathLike | None:
    """Without a prefix, a container that maps a directory is saved there."""
    prefix = directory.home_of(node) if prefix is None else prefix
    if prefix is None and atomic:
        raise ValueError("atomic=True needs a place to save to. Pass a prefix.")
    return prefix


def as_subpath(subpath: NestedKey | None) -> KeyPath:
    """Read a nested key, or its parts joined by `/`."""
    if subpath is None or isinstance(subpath, str):
        return tuple([part for part in (subpath or "").split("/") if part])
    return as_path(subpath)


def load_saved(prefix: PathLike, options: LoadOptions, out: Node | None) -> Node:
    """Load data of any format, into `out` if there is one."""
    if out is None:
        return formats.load(prefix, options)
    if out._device_ is not None and options.device not in (None, out._device_):
        raise ValueError(f"Cannot load to {options.device}: out is on {out._device_}.")
    options.asked, options.device = type(out), out._device_ or options.device
    return loading.load_into(out, formats.load(prefix, options))
