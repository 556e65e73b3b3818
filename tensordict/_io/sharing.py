"""Containers whose tensors other processes can reach: in shared memory, or mapped from files."""

from __future__ import annotations

import dataclasses
import functools
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from tensordict._core import build, locking
from tensordict._core.backing import Backing
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.node import N, Node
from tensordict._io import atomic, building, storages
from tensordict._io.memmap.folder import Folder, read_whole, token_of
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.mirror import UNREAD, FileLink, Guard, Mirror, Scratch, nothing
from tensordict._io.memmap.reader import Reader
from tensordict._io.storages import Origin
from tensordict._io.stored import SavedGroup, SavedTree, SavedValues, blocks_in, groups_in, tree_of
from tensordict._io.values import outdated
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
        live: Whether non-tensor entries without a directory see the writes of other processes.
        watched: The directory that the tensors of a view lie in.
        stamp: The version of the directory for which the tensors were last found current.
    """

    is_shared: bool = False
    is_memmap: bool = False
    root: str | None = None
    folder: str = ""
    prefix: str = ""
    token: object = None
    live: bool = False
    is_class: bool = False
    watched: str | None = None
    stamp: object = None

    def path(self, base: str) -> Path:
        """What to load to get this container, with its class."""
        return _folder_path(base, self.folder, self.is_class)

    def viewed(self, view: Node) -> None:
        """A view lies in the same memory, so it is locked too. It has no directory of its own."""
        if self.is_shared or self.is_memmap:
            watched = self.root or self.watched
            backing = Shared(self.is_shared, self.is_memmap, watched=watched, stamp=self.stamp)
            for store in locking.stores(locking.lock(view)):
                store._backing_ = store._backing_ or backing

    def check_writable(self, node: Node) -> None:
        """Raise if a save has replaced the files, so that a write would be lost."""
        root = self.root or self.watched
        if root is None or (stamp := atomic.stamp(f"{root}/{MANIFEST}")) == self.stamp:
            return
        sources = [block.source for block in blocks_in(tree_of(node))]
        mapped = [(t, _shared_origin(t)) for t in sources if isinstance(t, torch.Tensor)]
        gone = [
            (t, o)
            for t, o in mapped
            if o and o.filename.startswith(f"{root}/") and not o.is_current()
        ]
        # Without a manifest the directory was removed, or an append is moving its files in.
        if stamp is None or (gone and atomic.stamp(f"{root}/{MANIFEST}") != stamp):
            return
        # All successors are found before any is taken, so that a refusal changes nothing.
        stale = [(tensor, self._successor(tensor, origin)) for tensor, origin in gone]
        for tensor, current in stale:
            tensor.data = current[: len(tensor)]
        self.stamp = stamp

    def _successor(self, tensor: torch.Tensor, origin: Origin) -> torch.Tensor:
        """The file that took the place of a tensor's in an append, which copies a linked file."""
        if (
            self.root is not None
            and type(tensor) is build.mapped_tensor
            and tensor.nbytes == origin.nbytes
        ):
            source = Folder(self.root, "r+")
            reader = Reader(source, lenient=True)
            if (
                source.has(self.folder + MANIFEST)
                and token_of(reader.fields(self.folder)) == self.token
            ):
                for block in blocks_in(reader.tree(self.folder)):
                    is_longer = block.shape[1:] == tensor.shape[1:] and block.nbytes > origin.nbytes
                    if (
                        is_longer
                        and block.dtype == tensor.dtype
                        and source.where(block.name) == origin.filename
                    ):
                        return source.tensor(block)
        raise outdated(self.root or self.watched)

    def check_unpickled(self, node: Node) -> None:
        """Raise if the tensors were found in a later save, whose files got the old numbers."""
        origins = filter(None, map(_shared_origin, node._read_all_().values()))
        if self.token is not None and any(o.filename.startswith(f"{self.root}/") for o in origins):
            fields = read_whole(
                self.root or "", "r", lambda source: Reader(source).fields(self.folder)
            )
            if token_of(fields) != self.token:
                raise outdated(self.root)

    def reduce(self, node: Node) -> tuple[object, ...] | None:
        """Pickle the container so that it still reaches the same memory and files."""
        if node._members_ is not None:
            return None
        entries: dict[str, Any] = dict(node._read_all_())  # Any: some become stand-ins.
        links: dict[str, FileLink | None] = {}
        for key, entry in entries.items():
            is_whole = isinstance(entry, NonTensorNode) and entry._where_ is None
            if is_whole and isinstance(mirror := entry._cells_.on_write, Mirror):
                link = links[key] = mirror.link_to_send()
                if link is not None and link.stamp == UNREAD:
                    entries[key] = _InFiles(entry)
        plain = build.dense(entries, node._shape_, node._device_, node._names_)
        return _restore, (plain, self, links, node._locked_)

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        # A plain pickle holds the values of any tensor that has no file.
        return (nothing, ()) if self.root is None or storages.by_value(protocol) else _send(self)


@functools.lru_cache(64)  # Making a path takes far longer than any other property does.
def _folder_path(base: str, folder: str, is_class: bool) -> Path:
    return Path(base, folder).parent if is_class else Path(base, folder)


class _InFiles:
    """Pickles a large non-tensor entry without its values, when its `FileLink` goes along."""

    def __init__(self, entry: NonTensorNode) -> None:
        self.entry = entry

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        entry = self.entry
        if not storages.by_value(protocol):
            entry = non_tensor.single(None, entry._shape_)
            entry._names_, entry._device_ = self.entry._names_, self.entry._device_
        return entry.__reduce_ex__(protocol)


class MappedFile(Backing):
    """The backing of a container whose writes reach one file."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def check_writable(self, node: Node) -> None:
        """Raise if a save has replaced the file, so that a write would be lost."""
        if self.origin.is_replaced():
            raise outdated(self.origin.filename)


def _shared_origin(source: object) -> Origin | None:
    if not isinstance(source, torch.Tensor) or source.layout is not torch.strided:
        return None
    origin = storages.origin_of(source.untyped_storage())
    return origin if origin is not None and origin.shared else None


def _send(backing: Shared) -> Any:  # Any: a recipe for pickle.
    return Shared, tuple(vars(backing).values())


@pickled_as("shared", safe=True)
def _restore(
    node: Node, backing: Shared | None, links: dict[str, FileLink | None], lock: bool
) -> Node:
    # The safe mode of torch.load may call this. It can make neither a FileLink nor a Shared.
    if isinstance(backing, Shared):
        backing.check_unpickled(node)
    for key, link in links.items():
        entry = node._read_(key)
        if isinstance(link, FileLink) and isinstance(entry, NonTensorNode):
            entry = entry._copy_()
            Mirror(entry, link)
            node._bind_(key, entry)
    node._backing_ = backing if isinstance(backing, Shared) else None
    return locking.lock(node) if lock else node


ForkingPickler.register(Shared, _send)


def has_backing(node: Node, flag: str) -> bool:
    """Say whether a container, or every member of a lazy stack, `is_shared` or `is_memmap`."""
    for member in node._members_ or ():
        if not has_backing(member, flag):
            return False
    backing = node._backing_
    return bool(node._members_) or (backing is not None and getattr(backing, flag) is True)


def mark(
    tree: SavedTree, node: N, backing: Shared, allow_pickle: bool | None = None, writes: bool = True
) -> N:
    """Give each container of a tree its backing, and tie non-tensor entries to their files.

    Without `writes`, the entries only follow what others write.
    """
    scratch: Scratch | None = None
    parents = {
        id(entry): group.folder for group in groups_in(tree) for entry in group.entries.values()
    }
    for number, (item, store) in enumerate(building.levels(tree, node)):
        if isinstance(item, SavedGroup):
            own = dataclasses.replace(backing, folder=item.folder, is_class=item.needs_class)
            has_table = any(isinstance(e, SavedValues) and e.in_file for e in item.entries.values())
            # A backing without a directory still keeps large entries out of pickles.
            store._backing_ = own if writes else Shared() if has_table else None
        elif not isinstance(store, NonTensorNode) or store._where_ is not None:
            continue
        elif backing.root is not None and item.folder and id(item) in parents:
            place = backing.root, item.folder, parents[id(item)], backing.token
            Mirror(store, FileLink(*place, allow_pickle, backing.live, item.stamp, writes))
        elif backing.live and store._cells_.on_write is None:
            scratch = scratch or Scratch()
            Mirror(store, FileLink(scratch.path, f"{number}/", None, None, True, True), scratch)
    return node


def guarded(tree: SavedTree, node: N, where: object) -> N:
    """Tie a tree to the one file that it maps, which cannot keep a write to a non-tensor entry."""
    origin = next(filter(None, (_shared_origin(block.source) for block in blocks_in(tree))), None)
    for _, store in building.levels(tree, node):
        if isinstance(store, NonTensorNode):
            Guard(store, where)
        elif origin is not None:
            store._backing_ = MappedFile(origin)
    return node


def share_memory(node: N) -> N:
    """Move every tensor to shared memory, and lock."""
    check_exclusive(node, "is_memmap")
    tree = tree_of(node)
    building.check_in_memory(tree, "share_memory_()")
    for path, holder, tensor in walk.entries(node, by_member=True):
        if not isinstance(tensor, torch.Tensor):
            continue
        key = path[-1]
        jagged: Any = tensor  # Any: a jagged tensor has methods that Tensor does not declare.
        if tensor.layout is torch.jagged:
            for part in (jagged.values(), jagged.offsets(), jagged.lengths()):
                if part is not None:
                    part.share_memory_()
        elif (origin := storages.origin_of(tensor.untyped_storage())) is None:
            tensor.share_memory_()  # type: ignore[no-untyped-call]  # torch has no annotations here.
        elif not origin.shared:  # torch takes any mapping for shared, even a private one.
            holder._bind_(key, tensor.clone().share_memory_())  # type: ignore[no-untyped-call]  # As above.
    for group in groups_in(tree):
        if group.node is not None:
            _own_values(group, group.node)
    return locking.lock(mark(tree, node, Shared(is_shared=True, live=True)))


def _own_values(group: SavedGroup, holder: Node) -> None:
    """Give non-tensor entries cells that no other container writes to."""
    for key, item in group.entries.items():
        entry = item.node if isinstance(item, SavedValues) else None
        if entry is not None and entry._cells_.on_write is None:
            holder._bind_(key, entry._copy_())


def check_exclusive(node: Node, flag: str) -> None:
    """Raise if a container is already shared in the other way."""
    if has_backing(node, flag):
        raise RuntimeError(
            "A container cannot be both memory-mapped and in shared memory: they are mutually "
            "exclusive, and either reaches other processes. Work on a clone()."
        )
