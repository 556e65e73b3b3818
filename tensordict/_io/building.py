"""Turning a saved tree into containers, or back into the container that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tensordict._core import build, deprecations, locking
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import show_key, show_place
from tensordict._core.index import along
from tensordict._core.layout import padded_names
from tensordict._core.node import Entry, N, Node, Reason, entry_shape, unwrapped
from tensordict._core.types import KeyPath, Names
from tensordict._io.classes import find_class, ingests, is_typed
from tensordict._io.nested import Aligner, assemble
from tensordict._io.stored import (
    SavedBytes,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    groups_in,
)
from tensordict._io.values import damaged
from tensordict._tree import versions


class TreeBuilder:
    """Makes the containers of a tree, and checks that its parts fit together.

    Args:
        where: The file to blame.
        device: The device of every container. With None, each keeps the one of its source.
        asked: The class on which a loader was called.
        move: Brings a finished tensor to `device`.
        typed: With False, saved classes are not looked for.
        rebuilds: Whether the result is handed out as a copy of the tree's source, so that
            `__post_init__` runs on it.
        fetch: Gives the tensor of a block.
    """

    def __init__(
        self,
        where: object = None,
        device: torch.device | None = None,
        asked: type[Node] | None = None,
        move: Callable[[Tensor], Tensor] | None = None,
        typed: bool = True,
        rebuilds: bool = False,
        fetch: Callable[[SavedBytes], Tensor] = SavedBytes.tensor,
    ) -> None:
        self.fetch, self.where, self.device, self.move = fetch, where, device, move
        self.asked = asked if asked is not None and ingests(asked) else None
        self.typed, self.rebuilds = typed, rebuilds
        self.classes: dict[str, type[Node]] = {}
        self.aligner: Aligner | None = None

    def migration(self, tree: SavedTree) -> versions.Migration | None:
        """What brings the data up to its classes, if it is older. Newer data is refused."""
        if not self.typed or isinstance(tree, SavedValues):
            return None
        if self.asked is None and not any(group.kind for group in groups_in(tree)):
            return None
        migration = versions.Migration(self.record(tree), self.asked, self.where)
        return migration if migration.needed else None

    def record(self, group: SavedGroup) -> versions.Saved:
        """The classes and versions in a tree."""
        children = {
            key: self.record(e) for key, e in group.entries.items() if isinstance(e, SavedGroup)
        }
        cls = self.find(group.kind) if group.kind else None
        return versions.Saved(cls, group.schema_version, children, group.stack_dim is not None)

    def run(self, tree: SavedTree) -> Node:
        """The root container."""
        if isinstance(tree, SavedValues):
            return self.values(tree, None)
        schema = getattr(self.asked, "_schema_", None)
        # A strict class gives what the type checkers expect, or raises.
        is_strict = schema is not None and schema.options.strict
        if self.asked is not None and (is_strict or not tree.needs_class):
            saved = self.find(tree.kind) if tree.kind else None
            wanted = saved if saved is not None and issubclass(saved, self.asked) else self.asked
            return versions.ingest(wanted, self.store(tree, ()), self.where)
        return self.group(tree, ())

    def entry(self, item: SavedItem, holder: SavedGroup, path: KeyPath) -> Entry:
        """Any entry of a container."""
        if isinstance(item, SavedTensor):
            tensor = (
                self.fetch(item.blocks["data"])
                if item.form == "plain"
                else self.assembled(item, holder)
            )
            return tensor if self.move is None else self.move(tensor)
        return (
            self.group(item, path)
            if isinstance(item, SavedGroup)
            else self.values(item, holder.names)
        )

    def assembled(self, item: SavedTensor, holder: SavedGroup) -> Tensor:
        """A tensor that is not plain."""
        parts = {part: self.fetch(block) for part, block in item.blocks.items()}
        if item.form == "jagged":
            self.aligner = self.aligner or Aligner()
            parts = self.aligner.shared(item, parts)
        return assemble(item, parts, holder.shape, self.where)

    def values(self, item: SavedValues, above: Names) -> NonTensorNode:
        """A non-tensor entry with cells of its own, in a container with these names."""
        if item.form == "rows":
            items: Any = (
                item.items if item.in_file else list(item.items)
            )  # Any: it stands for a list.
            entry = non_tensor.per_row(items, item.shape)
        else:
            entry = non_tensor.single(item.items[0], item.shape)
        if item.form == "meta":
            entry.__class__ = build.meta_data if item.node is None else type(item.node)
        if item.node is not None and item.form == "rows":
            entry._varying_ = item.node._varying_
        entry._names_ = item.names or (above and padded_names(above, len(item.shape)))
        entry._device_ = self.device
        return entry

    def group(self, group: SavedGroup, path: KeyPath) -> Node:
        """A container, in its class."""
        store = self.store(group, path)
        if group.node is not None and self.rebuilds and group.kind is not None:
            return _rebuilt(group.node, store)
        if group.node is not None:
            return group.node._wrap_(store, Reason.SHELL)
        if group.kind is None or not self.typed:
            return store
        cls = self.find(group.kind)
        if cls is not None:
            return versions.ingest(cls, store, f"{self.where}{show_place(path)}")
        name = group.kind.rpartition(".")[2]
        problem = (
            f"Could not find the class {group.kind} saved in {self.where} among the container "
            f"classes. Import the module that defines it, load with the method of {name}, or "
            "call tensordict.load(path, raw=True) for the data alone."
        )
        if group.needs_class:
            raise RuntimeError(problem)
        deprecations.warn(UserWarning, f"{problem} The result is a TensorDict.")
        return store

    def find(self, name: str) -> type[Node] | None:
        """A saved class. One of another program is also looked for beside the class asked for."""
        cls = self.classes.get(name) or find_class(name, self.asked)
        if cls is None and self.asked is not None:
            cls = find_class(f"{self.asked.__module__}.{name.rpartition('.')[2]}")
        if cls is None or not is_typed(cls):
            return None
        return self.classes.setdefault(name, cls)

    def store(self, group: SavedGroup, path: KeyPath) -> Node:
        """A dense container or a lazy stack."""
        shape = group.shape
        entries = {
            key: self.entry(item, group, (*path, key)) for key, item in group.entries.items()
        }
        if group.stack_dim is not None and entries:
            return self.stack(group, group.stack_dim, list(entries.values()), path)
        for key, entry in entries.items() if group.node is None and shape else ():
            item = group.entries[key]
            form = item.form if isinstance(item, SavedTensor) else None
            found = (
                tuple(entry.shape)
                if isinstance(entry, Tensor) and form == "plain"
                else entry_shape(entry)
            )
            if found[: len(shape)] != shape and form != "unbatched":
                raise damaged(
                    self.place(group),
                    f"key {show_key((*path, key))} has shape {list(found)}, which does not start "
                    f"with the batch size {list(shape)}",
                )
        device = self.device
        if group.node is not None and device is None:
            device = group.node._device_
        names = group.names if group.stack_dim is None else None
        dense = build.dense(entries, shape, device, names)
        dim = group.split_dim
        if dim is None:
            return dense
        members: list[Node] = [dense._index_(along(dim, at, shape)) for at in range(shape[dim])]
        return build.lazy(members, dim, names and names[dim])  # type: ignore[arg-type]  # Names are never empty.

    def stack(self, group: SavedGroup, dim: int, entries: list[Entry], path: KeyPath) -> Node:
        """A lazy stack of members that agree on their batch size."""
        members = [e for e in entries if isinstance(e, Node) and not e._is_leaf_]
        shapes = {member._shape_ for member in members}
        fits = len(members) == len(entries) and len(shapes) == 1 and dim <= len(min(shapes))
        if not fits and group.node is None:
            raise damaged(self.place(group), f"the members of the stack at {path} do not agree")
        return build.lazy(members, dim, group.names[0] if group.names else None)

    def place(self, group: SavedGroup) -> str:
        """The file to blame for a container."""
        return f"{self.where}/{group.folder}" if group.folder else str(self.where)


def _rebuilt(source: Node, store: Node) -> Node:
    """Wrap a store whose tensors must go on viewing their storage, whatever is assigned to them."""
    stored = [
        (level, {key: e for key, e in level._read_all_().items() if isinstance(e, Tensor)})
        for level in locking.stores(store)
        if level._members_ is None
    ]
    result = source._wrap_(store)
    for level, tensors in stored:
        for key, tensor in tensors.items():
            level._bind_(key, tensor)
    return result


def levels(tree: SavedTree, node: Node) -> Iterator[tuple[SavedTree, Node]]:
    """Pair each container and non-tensor entry of a tree with what was built from it."""
    store = unwrapped(node)
    yield tree, store
    if isinstance(tree, SavedValues):
        return
    for position, (key, item) in enumerate(tree.entries.items()):
        if not isinstance(item, SavedTensor):
            members = store._members_
            child = store._entries_.get(key) if members is None else members[position]
            if isinstance(child, Node):  # A __post_init__ may have replaced it.
                yield from levels(item, child)


def check_in_memory(tree: SavedTree, method: str) -> None:
    """Raise unless the entries of every container can be replaced by other tensors."""
    for item in groups_in(tree):
        if item.node is not None and item.stack_dim is None:
            store = unwrapped(item.node)
            if not isinstance(store._entries_, dict):
                raise NotImplementedError(
                    f"{method} cannot work in place on a {type(store).__name__}, whose tensors "
                    "are not in memory. Call memmap() or to_tensordict() to get a copy."
                )


def adopt(node: N, tree: SavedTree, built: Node) -> N:
    """Give the container that a tree was made from the entries of one built from it."""
    for item, result in list(levels(tree, built)):
        if isinstance(item, SavedValues) or item.node is None or item.stack_dim is not None:
            continue
        for key, entry in item.entries.items():
            if not isinstance(entry, SavedGroup):
                item.node._bind_(key, result._read_(key))
        item.node._set_layout_(item.shape, result._device_, item.names)
    return node
