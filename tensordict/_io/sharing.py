"""Containers whose tensors other processes can reach: in shared memory, or mapped from files."""

from __future__ import annotations

import dataclasses
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from tensordict._core import build, locking
from tensordict._core.backing import Backing
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.node import N, Node
from tensordict._io import building, storages
from tensordict._io.memmap.mirror import Guard, Link, Mirror, Scratch, nothing
from tensordict._io.outline import Group, Outline, Values, items_in, outline_of
from tensordict._pickle import pickled_as
from tensordict._tree import walk


@pickled_as("SharedBacking")
@dataclasses.dataclass
class Shared(Backing):
    """The backing of one container.

    Attributes:
        root: The directory that was saved or loaded, if there is one.
        folder: Where the manifest of this container lies in it.
        prefix: The directory as the user spelt it.
        is_class: Whether the folder holds the fields of a tensorclass, which lies just above.
        token: The save that wrote it.
        live: Whether non-tensor entries see the writes of other processes.
    """

    is_shared: bool = False
    is_memmap: bool = False
    root: str | None = None
    folder: str = ""
    prefix: str = ""
    token: object = None
    live: bool = False
    is_class: bool = False

    def path(self, base: str) -> Path:
        """What to load to get this container, with its class."""
        return Path(base, self.folder).parent if self.is_class else Path(base, self.folder)

    def viewed(self, view: Node) -> None:
        """A view lies in the same memory, so it is locked too. It has no directory of its own."""
        if self.is_shared or self.is_memmap:
            backing = Shared(self.is_shared, self.is_memmap)
            for store in locking.stores(locking.lock(view)):
                store._backing_ = store._backing_ or backing

    def reduce(self, node: Node) -> tuple[object, ...] | None:
        """Pickle the container so that it still reaches the same memory and files."""
        if node._members_ is not None:
            return None
        entries = dict(node._read_all_())
        links = {
            key: entry._cells_.on_write.link
            for key, entry in entries.items()
            if isinstance(entry, NonTensorNode)
            and isinstance(entry._cells_.on_write, Mirror)
            and entry._where_ is None
        }
        plain = build.dense(entries, node._shape_, node._device_, node._names_)
        return _restore, (plain, self, links, node._locked_)

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        # A plain pickle holds the values of any tensor that has no file.
        return (nothing, ()) if self.root is None or storages.by_value(protocol) else _send(self)


def _send(backing: Shared) -> Any:  # Any: a recipe for pickle.
    return Shared, tuple(vars(backing).values())


@pickled_as("shared", safe=True)
def _restore(node: Node, backing: Shared | None, links: dict[str, Link | None], lock: bool) -> Node:
    # The safe mode of torch.load may call this. It can make neither a Link nor a Shared.
    for key, link in links.items():
        entry = node._read_(key)
        if isinstance(link, Link) and isinstance(entry, NonTensorNode):
            entry = entry._copy_()
            Mirror(entry, link)
            node._bind_(key, entry)
    node._backing_ = backing if isinstance(backing, Shared) else None
    return locking.lock(node) if lock else node


ForkingPickler.register(Shared, _send)


def has_backing(node: Node, flag: str) -> bool:
    """Say whether a container, or every member of a lazy stack, `is_shared` or `is_memmap`."""
    if node._members_:
        return all(has_backing(member, flag) for member in node._members_)
    return node._backing_ is not None and getattr(node._backing_, flag) is True


def mark(outline: Outline, node: N, backing: Shared, allow_pickle: bool | None = None) -> N:
    """Give each container of a tree its backing, and tie non-tensor entries to their files."""
    scratch: Scratch | None = None
    parents = {
        id(entry): group.folder
        for _, group in items_in(outline)
        if isinstance(group, Group)
        for entry in group.entries.values()
    }
    for number, (item, store) in enumerate(building.levels(outline, node)):
        if isinstance(item, Group):
            store._backing_ = dataclasses.replace(
                backing, folder=item.folder, is_class=item.needs_class
            )
        elif not isinstance(store, NonTensorNode) or store._where_ is not None:
            continue
        elif backing.root is not None and item.folder and id(item) in parents:
            parent = parents[id(item)]
            link = Link(
                backing.root, item.folder, parent, backing.token, allow_pickle, backing.live
            )
            link.stamp = link.current_stamp()
            Mirror(store, link)
        elif backing.live and store._cells_.on_write is None:
            scratch = scratch or Scratch()
            Mirror(store, Link(scratch.path, f"{number}/", None, None, True, True), scratch)
    return node


def guarded(outline: Outline, node: N, where: object) -> N:
    """Refuse writes to the non-tensor entries of a tree, which the file `where` could not keep."""
    for _, entry in building.levels(outline, node):
        if isinstance(entry, NonTensorNode):
            Guard(entry, where)
    return node


def share_memory(node: N) -> N:
    """Move every tensor to shared memory, and lock."""
    check_exclusive(node, "is_memmap")
    outline = outline_of(node)
    building.check_in_memory(outline, "share_memory_()")
    for holder, key, tensor in list(walk.stored_tensors(node)):
        assert isinstance(tensor, torch.Tensor)
        jagged: Any = tensor  # Any: a jagged tensor has methods that Tensor does not declare.
        if tensor.layout is torch.jagged:
            for part in (jagged.values(), jagged.offsets(), jagged.lengths()):
                if part is not None:
                    part.share_memory_()
        elif (origin := storages.origin_of(tensor.untyped_storage())) is None:
            tensor.share_memory_()  # type: ignore[no-untyped-call]  # torch has no annotations here.
        elif not origin.shared:  # torch takes any mapping for shared, even a private one.
            holder._bind_(key, tensor.clone().share_memory_())  # type: ignore[no-untyped-call]  # As above.
    for _, group in items_in(outline):
        if isinstance(group, Group) and group.node is not None:
            _own_values(group, group.node)
    return locking.lock(mark(outline, node, Shared(is_shared=True, live=True)))


def _own_values(group: Group, holder: Node) -> None:
    """Give non-tensor entries cells that no other container writes to."""
    for key, item in group.entries.items():
        entry = item.node if isinstance(item, Values) else None
        if entry is not None and entry._cells_.on_write is None:
            holder._bind_(key, entry._copy_())


def check_exclusive(node: Node, flag: str) -> None:
    """Raise if a container is already shared in the other way."""
    if has_backing(node, flag):
        raise RuntimeError(
            "A container cannot be both memory-mapped and in shared memory: they are mutually "
            "exclusive, and either reaches other processes. Work on a clone()."
        )
