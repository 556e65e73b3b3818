"""The value of a write, when it is a whole container: checking it, and dealing out its rows."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from tensordict._core import build, shapes
from tensordict._core.entries.kind import Destination
from tensordict._core.entries.stacked import is_regular, members_of
from tensordict._core.entries.tensor import storages
from tensordict._core.errors import DimensionError, UnknownFieldError, show_place
from tensordict._core.index import Item, is_traced, normalize
from tensordict._core.layout import broadcasts_to
from tensordict._core.node import Entry, Node, Reason, as_child, entry_shape, kind_of, unwrapped
from tensordict._core.numbers import NUMBERS
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._tree import walk
from tensordict._tree.rebuild import Others, Rebuild
from tensordict._tree.write import coerce


def check_batch(given: Shape, target: Shape, path: KeyPath) -> None:
    """Raise unless a container with batch size `given` can be written to `target`."""
    shared = min(len(given), len(target))
    if given[:shared] != target[:shared] and not broadcasts_to(given, target):
        place = show_place(path)
        raise DimensionError(
            f"Cannot write a container with batch size {list(given)}{place}: the destination has "
            f"batch size {list(target)}."
        )


def check_fields(node: Node, value: Node, path: KeyPath) -> None:
    """Raise if a tensorclass is given the rows of another class with fields that it lacks."""
    declared = {*node._keys_(), *node._unset_fields_()}
    if foreign := [key for key in value._keys_() if key not in declared]:
        raise UnknownFieldError(
            f"Cannot write a {type(value).__name__} into a {type(node).__name__}"
            f"{show_place(path)}, which has no field(s) {foreign}."
        )


def spread(value: Value, target: Shape, path: KeyPath) -> Value:
    """Give a value the batch size `target`, so that it can be dealt out to members."""
    if isinstance(value, Mapping) and not isinstance(value, Node):
        items = coerce.grouped(value).items()
        return {key: _spread_item(item, target, (*path, key)) for key, item in items}
    if not isinstance(value, Node) or value._shape_[: len(target)] == target:
        return value
    check_batch(value._shape_, target, path)
    if value._shape_ == target[: len(value._shape_)]:
        found = [entry_shape(leaf) for leaf in walk.tensors(value)]
        if found and all(shape[: len(target)] == target for shape in found):
            return coerce.fit_child(build.dense({}, target, None, None), "value", value)
    return value._transform_(shapes.expand(value._shape_, target))


def _spread_item(item: Value, target: Shape, path: KeyPath) -> Value:
    if isinstance(item, NUMBERS) or (isinstance(item, Tensor) and item.ndim == 0):
        return item
    if isinstance(item, Mapping) or as_child(item) is not None:
        return spread(item, target, path)
    return coerce.admit(build.dense({}, target, None, None), path[-1], item)


def part(value: Value, row: tuple[Item, ...]) -> Value:
    """The rows of a spread value that go to one member."""
    if type(value) is Tensor and value.ndim:
        return value[row[0] if len(row) == 1 else row]
    if isinstance(value, Node):
        return value._index_(normalize(row[0] if len(row) == 1 else row, value._shape_))
    if isinstance(value, dict):
        return {key: part(item, row) for key, item in value.items()}
    batched = isinstance(value, Tensor) and value.ndim and kind_of(value).has_rows
    return value[row] if batched else value


def overlaps(value: Value, members: list[Node]) -> bool:
    """Whether a source may share memory with the members that it is written into."""
    if is_traced():
        return True
    read = storages(_tensors_in(value, value))
    return bool(read) and any(read & storages(_tensors_in(member, value)) for member in members)


def _tensors_in(tree: Value, written: Value) -> list[object]:
    """The tensors in memory that a container or a dict holds under the keys that are written."""
    if isinstance(written, dict) and (isinstance(tree, dict) or _is_dense(tree)):
        items = tree if isinstance(tree, dict) else tree._entries_
        return [t for key, below in written.items() for t in _tensors_in(items.get(key), below)]
    return list(walk.live_tensors(tree)) if isinstance(tree, Node) else [tree]


def _is_dense(tree: object) -> bool:
    return isinstance(tree, Node) and unwrapped(tree)._is_dense_


def features(to: Destination, shape: Shape) -> Shape:
    """The dimensions of a new entry that follow the batch size, from those of its first rows."""
    return _features(shape, to.batch if to.given is None else to.given, to.batch)


def _features(shape: Shape, given: Shape, target: Shape) -> Shape:
    covers_target = len(given) > len(target) or shape[: len(target)] == target
    return shape[len(target) if covers_target else len(given) :]


def blank(to: Destination, entry: Entry, device: torch.device | None) -> Entry:
    """A full-size entry of zeros, or of None, that the rows of `entry` fit into."""
    sizes = (to.batch if to.given is None else to.given, to.batch, to.holder._shape_)
    child, maker = as_child(entry), _Blank(device)
    if child is None:
        return maker.leaf(to.holder, to.path, entry, [sizes])
    return maker.child(to.holder, to.path, child, [sizes])


class _Blank(Rebuild):
    """Its operand is three batch sizes: of the value, of its rows, and of the new container."""

    reason = Reason.SHELL

    def __init__(self, device: torch.device | None) -> None:
        self.device = device

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Entry:
        given, target, batch = others[0]
        filler = holder._filler_(path[-1], entry) if isinstance(entry, Node) else None
        below = _features(entry_shape(entry), given, target)
        made: Entry = kind_of(entry).blank(entry, batch, below, filler, self.device)
        return made

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Others) -> Entry:
        given, target, batch = others[0]
        below = _features(entry._shape_, given, target)
        return self.whole(entry, [(entry._shape_, target + below, batch + below)], path)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Others, path: KeyPath
    ) -> Node:
        return build.dense(entries, others[0][2], None, None)

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        _, target, batch = others[0]
        extra = len(node._shape_) - node._stack_dim_  # The dimensions from that of the stack on.
        if is_regular(node) or target[-extra:] != batch[-extra:] or len(batch) < extra:
            return self.level(node, others, path)
        # The members differ, and all rows have them all: each gets a blank of its own.
        sizes = [tuple([n for i, n in enumerate(s) if i != len(s) - extra]) for s in others[0]]
        members = [self.whole(member, [sizes], path) for member in members_of(unwrapped(node))]
        return build.lazy(members, len(batch) - extra, None)
