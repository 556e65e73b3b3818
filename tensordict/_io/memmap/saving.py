"""Choosing between a directory, an archive and memory, for the `memmap` family of methods."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tensordict._core import errors, locking
from tensordict._core.errors import DimensionError
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Changes, N, Node, unwrapped
from tensordict._core.types import KeyPath, PathLike
from tensordict._io import building, sharing, storages
from tensordict._io.blocks import Block
from tensordict._io.building import CPU, Builder
from tensordict._io.memmap import archive, directory
from tensordict._io.memmap.directory import Options, Request
from tensordict._io.outline import outline_of
from tensordict._io.sharing import Shared
from tensordict._io.storages import Mode
from tensordict._tree import walk
from tensordict._tree.casting import Transfer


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


def save(
    node: Node,
    prefix: PathLike | None,
    options: Options,
    as_archive: bool | None,
    compression: str | int | None,
    atomic: bool,
) -> Node:
    """The work of `memmap`."""
    if _is_archive(prefix, as_archive) and prefix is not None:
        return archive.save(
            outline_of(node), prefix, options, archive.method_named(compression), None
        )
    if compression is not None:
        raise ValueError("Only an archive can be compressed. Pass archive=True or a .tdz name.")
    prefix = _destination(node, prefix, atomic)
    if prefix is None:
        return directory.to_memory(outline_of(node), options)
    return directory.save(outline_of(node), prefix, options)


def save_in_place(node: Node, prefix: PathLike | None, options: Options, atomic: bool) -> Node:
    """The work of `memmap_`."""
    sharing.check_exclusive(node, "is_shared")
    outline = outline_of(node)
    building.check_in_memory(outline, "memmap_()")
    if _is_archive(prefix, None):
        raise ValueError(
            f"memmap_() writes a directory. To write the archive {prefix}, call save()."
        )
    prefix = _destination(node, prefix, atomic)
    if prefix is None:
        return directory.to_memory(outline, options, node)
    directory.check_distinct(outline)
    return directory.save(outline, prefix, options, node)


def allocate(
    node: Node, prefix: PathLike | None, options: Options, as_archive: bool | None
) -> Node:
    """The work of `memmap_like`."""
    outline = directory.blank(outline_of(node))
    if prefix is None and not as_archive:
        return directory.to_memory(outline, options)
    if _is_archive(prefix, as_archive) and prefix is not None:
        return archive.save(outline, prefix, options, archive.method_named(None), "r+")
    assert prefix is not None
    if options.existsok:
        directory.reuse(outline, prefix, options.robust_key)
    return directory.save(outline, prefix, options)


def load(
    asked: type[Node] | None,
    prefix: PathLike,
    device: torch.device | None = None,
    non_blocking: bool = False,
    subpath: NestedKey | None = None,
    mode: Mode = None,
    robust_key: bool = True,
    allow_pickle: bool | None = None,
    num_threads: int = 0,
) -> Node:
    """The work of `load_memmap`."""
    storages.check_mode(mode)
    target, transfer = device or CPU, Transfer(non_blocking or None)
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)

    def moved(tensor: Tensor) -> Tensor:
        if fake is None:
            return transfer.copy(tensor, target, None)
        with fake:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=target)

    def builder(fetch: Callable[[Block], Tensor], where: object) -> Builder:
        return Builder(fetch, where, target, asked, None if use == CPU else moved)

    use = target if fake is None else torch.device("meta")
    request = Request(builder, _subpath(subpath), mode, robust_key, allow_pickle, num_threads, use)
    with contextlib.nullcontext() if fake is None else unset_fake_temporarily():
        result = (archive.load if os.path.isfile(prefix) else directory.load)(prefix, request)
    transfer.finish()
    return result


def _subpath(subpath: NestedKey | None) -> KeyPath:
    if subpath is None or isinstance(subpath, str):
        return tuple([part for part in (subpath or "").split("/") if part])
    return as_path(subpath)


def load_into(out: N, loaded: Node) -> N:
    """Give `out` the loaded entries and no others. Its nested containers are kept."""
    was_mapped = sharing.has_backing(out, "is_memmap")
    if out._locked_ and not was_mapped:
        raise errors.locked(loaded._keys_())
    steps: list[tuple[Node, Node, Changes]] = []
    _plan(out, loaded, steps)
    locked = [store for store in locking.stores(out) if store._locked_]
    try:
        # Not `unlock`, which a locked parent would refuse.
        for store in locked:
            store._locked_ = False
        for target, _, changes in steps:
            target._check_changes_(changes)
    finally:
        for store in locked:
            store._locked_ = True
    stays_mapped = was_mapped and isinstance(loaded._backing_, Shared)
    if was_mapped and not stays_mapped:
        locking.unlock(out)
    for target, source, changes in steps:
        if source._members_ is None:
            target._set_layout_(source._shape_, target._device_, source._names_)
        target._change_(changes)
        unwrapped(target)._backing_ = source._backing_
    for store in locking.stores(out) if stays_mapped else ():
        if isinstance(store._backing_, Shared):
            store._backing_.is_memmap = True
    return locking.lock(out) if stays_mapped else out


def _plan(out: Node, loaded: Node, steps: list[tuple[Node, Node, Changes]]) -> None:
    if out._members_ is not None or loaded._members_ is not None:
        if not _is_same_stack(out, loaded):
            raise DimensionError(
                f"Cannot load a {type(unwrapped(loaded)).__name__} of batch size {list(loaded._shape_)} "
                f"into a {type(unwrapped(out)).__name__} of batch size {list(out._shape_)}. Call "
                "load_memmap() without out."
            )
        steps.append((out, loaded, {}))
        for member, stored in zip(out._members_ or (), loaded._members_ or (), strict=True):
            _plan(member, stored, steps)
        return
    changes: dict[str, Node | Tensor | None] = {
        k: None for k in out._keys_() if k not in loaded._keys_()
    }
    steps.append((out, loaded, changes))
    for key, entry in loaded._read_all_().items():
        mine, theirs = walk.child_of(out, key), walk.as_child(entry)
        dense = mine is not None and theirs is not None and mine._members_ is theirs._members_
        if mine is not None and theirs is not None and (dense or _is_same_stack(mine, theirs)):
            _plan(mine, theirs, steps)
        else:
            changes[key] = entry


def _is_same_stack(first: Node, second: Node) -> bool:
    stacks = first._members_ is not None and second._members_ is not None
    return stacks and (first._stack_dim_, first._shape_) == (second._stack_dim_, second._shape_)
