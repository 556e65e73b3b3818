"""What the end of a `with` block writes back to the container that it was derived from."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build, errors, locking
from tensordict._core.context import Finish
from tensordict._core.node import Entry, Node, unwrapped
from tensordict._tree import walk
from tensordict._tree.structure import each_member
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
            Update().run(
                origin, _changes(unwrapped(result), before, origin, versions, _home(origin))
            )

    return finish


def _changes(
    now: Node,
    before: Node | None,
    origin: Node | None,
    versions: dict[int, int],
    home: torch.device | None,
) -> Node:
    """The entries of `now` to write back. Untouched ones stay out, so that no cast rounds them."""
    if now._members_ is not None and before is not None and origin is not None:
        positions = iter(range(len(now._members_)))

        def member(part: Node) -> Node:
            at = next(positions)
            earlier, first = walk.member_part(before, now, at), walk.member_part(origin, now, at)
            return _changes(part, earlier, first, versions, home)

        return each_member(now, member)
    entries: dict[str, Entry] = {}
    for key, entry in now._read_all_().items():
        earlier = None if before is None else before._entries_.get(key)
        first = None if origin is None else origin._entries_.get(key)
        child = walk.as_child(entry)
        if child is not None:
            changed = _changes(child, walk.as_child(earlier), walk.as_child(first), versions, home)
            entries[key] = changed if first is not None else child._wrap_(changed)
        elif isinstance(entry, Node):
            entries[key] = entry
        elif not isinstance(first, Tensor):
            entries[key] = entry.to(home)
        elif entry is not earlier:
            entries[key] = entry.to(first.device, first.dtype)
        elif entry is not first and (merged := _edited(entry, first, versions)) is not None:
            entries[key] = merged
    return build.dense(entries, now._shape_, None, now._names_)


def _edited(tensor: Tensor, first: Tensor, versions: dict[int, int]) -> Tensor | None:
    """Merge in-place edits of a cast tensor into its original. None if there are none."""
    if tensor.is_meta and versions.get(id(tensor)) == _version(tensor):
        return None
    back = tensor.to(first.device)
    if back.is_nested or back.shape != first.shape or first.is_meta:
        return back.to(first.dtype)
    cast = first.to(back.dtype)
    untouched = (back == cast) | ((back != back) & (cast != cast))  # NaN is unequal to itself.
    if not is_compiling() and bool(untouched.all()):
        return None
    return torch.where(untouched, first, back.to(first.dtype))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _home(origin: Node) -> torch.device | None:
    """Where new entries go: the device of the origin, or the one that all its tensors are on."""
    devices = {tensor.device for _, _, tensor in walk.stored_tensors(origin)}
    return origin._device_ or (devices.pop() if len(devices) == 1 else None)
