"""Loading, for every format: classes, migrations, devices, and filling an existing container."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensordict._core import errors, locking
from tensordict._core.backing import Backing
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.layout import CPU
from tensordict._core.node import Changes, N, Node, as_child, unwrapped
from tensordict._core.types import PathLike
from tensordict._io import sharing, storages
from tensordict._io.building import TreeBuilder
from tensordict._io.format import Format, LoadOptions, Opened
from tensordict._io.sharing import Shared
from tensordict._io.stored import SavedGroup, SavedTensor, SavedTree
from tensordict._torch.tensors import fake_mode, real_tensors
from tensordict._tree import walk
from tensordict._tree.casting import DeviceTransfer
from tensordict._tree.versions import Migration


def load(format: Format, path: PathLike, options: LoadOptions) -> Node:
    """Make the containers of saved data, around its mapped tensors unless they go elsewhere."""
    storages.check_mode(options.mode)
    if format.open is not None:
        return format.open(path, options)
    if fake_mode() is not None or (options.device is not None and options.device.type == "meta"):
        options = dataclasses.replace(options, content=False)
    with _placing(options) as move:
        opened = format.read(path, options)
        if options.mode == "r+" and not opened.writes_through:
            raise ValueError(f"Writes cannot reach {path}, a {format.name} file. Pass mode='r'.")
        tree, device = _part_of(opened, path, options), options.device or opened.device
        builder = TreeBuilder(
            path, device, None if options.raw else options.asked, move, not options.raw
        )
        migration = builder.migration(tree)
        if migration is not None:
            if opened.writes_through and move is None and options.mode == "r+":
                raise migration.writing_refused()
            return _migrated(format, path, options, builder, opened.writes_through and not move)
        result = builder.run(tree)
    is_mapped = move is None and tree is opened.tree
    return opened.attach(result) if is_mapped and opened.attach else result


def _migrated(
    format: Format, path: PathLike, options: LoadOptions, builder: TreeBuilder, writable: bool
) -> Node:
    """Read old data again, privately, since a migration may write to the tensors it is given."""
    opened = format.read(path, dataclasses.replace(options, mode="r"))
    tree = _part_of(opened, path, options)
    migration = builder.migration(tree)
    if migration is None:  # Another process has upgraded it meanwhile.
        return load(format, path, options)
    result = migration.run(
        TreeBuilder(path, builder.device, None, builder.move, typed=False).run(tree)
    )
    for store in locking.stores(result) if writable else ():
        store._backing_ = _Migrated(migration)
    return result


class _Migrated(Backing):
    """Refuses the writes that the caller expects to reach a file, which holds an older schema."""

    def __init__(self, migration: Migration) -> None:
        self.error = migration.writing_refused

    def check_writable(self, node: Node) -> None:
        """Raise the error that names `upgrade`."""
        raise self.error()


def _part_of(opened: Opened, path: PathLike, options: LoadOptions) -> SavedTree:
    if opened.subpath == options.subpath:
        return opened.tree
    part = opened.tree.find(options.subpath) if isinstance(opened.tree, SavedGroup) else None
    if part is None or isinstance(part, SavedTensor):
        raise ValueError(
            f"No tensordict found under subpath {show_key(options.subpath)} in {path}."
        )
    return part


@contextlib.contextmanager
def _placing(options: LoadOptions) -> Iterator[Callable[[Tensor], Tensor] | None]:
    """Give the function that brings a mapped tensor where it is wanted, if that is elsewhere."""
    target, fake = options.device or CPU, fake_mode()
    if fake is not None:

        def faked(tensor: Tensor) -> Tensor:
            with fake:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=target)

        with real_tensors():
            yield faked
    elif target == CPU:
        yield None
    else:
        transfer = DeviceTransfer.as_one_copy(options.non_blocking)
        yield lambda tensor: transfer.copy(tensor, target, None)
        transfer.finish()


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
    backing = loaded._backing_
    stays_mapped = was_mapped and isinstance(backing, Shared) and backing.root is not None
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
                f"Cannot load a {type(unwrapped(loaded)).__name__} of batch size "
                f"{list(loaded._shape_)} into a {type(unwrapped(out)).__name__} of batch size "
                f"{list(out._shape_)}. Call load_memmap() without out."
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
        mine, theirs = walk.child_of(out, key), as_child(entry)
        dense = mine is not None and theirs is not None and mine._members_ is theirs._members_
        if mine is not None and theirs is not None and (dense or _is_same_stack(mine, theirs)):
            _plan(mine, theirs, steps)
        else:
            changes[key] = entry


def _is_same_stack(first: Node, second: Node) -> bool:
    stacks = first._members_ is not None and second._members_ is not None
    return stacks and (first._stack_dim_, first._shape_) == (second._stack_dim_, second._shape_)
