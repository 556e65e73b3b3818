"""What the end of a `with` block writes back to the container that it was derived from."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, errors, locking
from tensordict._core.context import Finish
from tensordict._core.node import Entry, Node, as_child, kind_of, unwrapped
from tensordict._core.types import KeyPath
from tensordict._torch.tensors import version_of
from tensordict._tree import walk
from tensordict._tree.rebuild import Others, Rebuild
from tensordict._tree.write import rows
from tensordict._tree.write.assign import Update, overwrite
from tensordict._tree.write.coerce import shallow_copy


def through(result: Node, origin: Node, inverse: Callable[..., Node], *args: object) -> Finish:
    """Undo a change of shape or keys with `inverse(result, *args)`, and update the origin."""

    def finish(succeeded: bool) -> None:
        if not succeeded or result is origin:
            return
        restored = inverse(unwrapped(result), *args)
        if origin._locked_:
            rows.write(origin, None, restored, rows.Missing.RAISE)
        else:
            Update().run(origin, restored)

    return finish


def in_place(node: Node, origin: Node, inverse: Callable[..., Node], *args: object) -> Finish:
    """Undo a change that was made in place, however the block ends."""
    return lambda succeeded: overwrite(node, inverse(unwrapped(node), *args))


def restore_lock(node: Node, origin: Node, was_locked: bool) -> Finish:
    """Put the lock back as it was, however the block ends."""

    def finish(succeeded: bool) -> None:
        if was_locked:
            locking.lock(node)
        elif node._locked_:
            locking.unlock(node)

    return finish


def cast_back(result: Node, origin: Node) -> Finish | None:
    """Give the origin what the block added or changed, on its own devices and in its dtypes."""
    if result is origin:
        return None
    if origin._locked_:
        raise errors.locked(origin._keys_())
    before = shallow_copy(unwrapped(result))
    versions = {id(tensor): _version(tensor) for tensor in walk.tensors(before) if tensor.is_meta}

    def finish(succeeded: bool) -> None:
        if succeeded:
            changes = _Changes(versions, _home(origin)).whole(unwrapped(result), [before, origin])
            Update().run(origin, changes)

    return finish


class _Changes(Rebuild):
    """The entries to write back, beside the tree before the block and its origin.

    Untouched ones stay out, so that no cast rounds them.
    """

    keeps_class = False

    def __init__(self, versions: dict[int, int], home: torch.device | None) -> None:
        self.versions, self.home = versions, home

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry | None:
        earlier, first = [self.below(other, path) for other in others]
        if isinstance(entry, Node):
            return entry
        if not isinstance(first, Tensor):
            return entry.to(self.home)
        if entry is not earlier:
            return entry.to(first.device, first.dtype)
        return None if entry is first else _edited(entry, first, self.versions)

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Others) -> Entry:
        earlier, first = [self.below(other, path) for other in others]
        changed = self.whole(entry, [as_child(earlier), as_child(first)], path)
        return changed if first is not None else entry._wrap_(changed)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Others, path: KeyPath
    ) -> Node:
        return build.dense(entries, node._shape_, None, node._names_)


def _edited(tensor: Tensor, first: Tensor, versions: dict[int, int]) -> Tensor | None:
    """Merge in-place edits of a cast tensor into its original. None if there are none."""
    if tensor.is_meta and versions.get(id(tensor)) == _version(tensor):
        return None
    back = tensor.to(first.device)
    if not kind_of(back).is_regular or back.shape != first.shape or first.is_meta:
        return back.to(first.dtype)
    cast = first.to(back.dtype)
    untouched = (back == cast) | ((back != back) & (cast != cast))  # NaN is unequal to itself.
    if not is_compiling() and bool(untouched.all()):
        return None
    return torch.where(untouched, first, back.to(first.dtype))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _home(origin: Node) -> torch.device | None:
    """Where new entries go: the device of the origin, or the one that all its tensors are on."""
    devices = {tensor.device for tensor in walk.stored_tensors(origin)}
    return origin._device_ or (devices.pop() if len(devices) == 1 else None)
