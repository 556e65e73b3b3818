"""From lazy stacks to nested tensors, and from nested tensors to padded ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries.stacked import is_stack, members_of
from tensordict._core.errors import KeyMismatchError, show_key
from tensordict._core.layout import common_shape, shape_of
from tensordict._core.node import Entry, N, Node, Reason, as_child, entry_shape, kind_of, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._padding import ragged, sequences, values
from tensordict._tree import combine, structure, walk
from tensordict._tree.rebuild import Rebuild


class Densifier:
    """Replaces the lazy stacks of a tree. No key is lost, even if only some members have it."""

    def __init__(self, layout: torch.layout) -> None:
        self.layout = layout

    def tree(self, node: N, path: KeyPath = ()) -> N:
        """The tree itself, if it has no lazy stack."""
        if members := members_of(unwrapped(node)):
            members = [self.tree(member, path) for member in members]
            return node._wrap_(self._stack(members, node._stack_dim_, node._names_, path))
        changed: dict[str, Entry] = {}
        for key, entry in node._describe_all_().items():
            child = None if type(entry) is Tensor else as_child(entry)
            if child is not None and (done := self.tree(child, (*path, key))) is not child:
                changed[key] = done
        if not (changed or is_stack(node)):
            return node
        return node._wrap_(structure.like(node, {**node._read_all_(), **changed}))

    def _stack(self, members: Sequence[Node], dim: int, names: Names, path: KeyPath) -> Node:
        shapes = [member._shape_ for member in members]
        uneven = bool(ragged.varying_dims(shapes, path))
        shape = common_shape(shapes)
        shape = (*shape[:dim], len(members), *shape[dim:])
        tables = [member._read_all_() for member in members]
        entries: dict[str, Entry] = {}
        for key in dict.fromkeys([key for table in tables for key in table]):
            below = (*path, key)
            column: combine.Column = [table.get(key) for table in tables]
            if not all([type(entry) is Tensor for entry in column]):
                column = _completed(list(column), shapes, below)
            head: Entry = column[0]
            if isinstance(head, Tensor):
                entries[key] = self._tensors(column, dim, shape, below)
            elif head._is_leaf_:
                rows = [values.as_list(e, len(shape) - 1) for e in column] if uneven else column
                entries[key] = values.stacked(rows, dim, below)
            else:
                inner = names and names + (None,) * (len(head._shape_) + 1 - len(names))
                entries[key] = head._wrap_(self._stack(column, dim, inner, below))
        devices = {member._device_ for member in members}
        return build.dense(entries, shape, devices.pop() if len(devices) == 1 else None, names)

    def _tensors(self, column: combine.Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        kind = kind_of(column[0])
        if not kind.has_rows:
            return kind.stack(column, dim, batch, path)
        shapes = [shape_of(row) for row in column]
        if kind.is_regular and not ragged.varying_dims(shapes, path):
            return torch.stack(list(column), dim)
        if dim != 0:
            raise ragged.unlike_shapes(shapes, path, "they can be nested along dimension 0 only")
        return ragged.nested(column, self.layout, path)


def _completed(column: list[Entry | None], batches: list[Shape], path: KeyPath) -> combine.Column:
    """Give the members that lack an entry an empty one."""
    present = [entry for entry in column if entry is not None]
    if len({(isinstance(e, Node), as_child(e) is None) for e in present}) > 1:
        kinds = sorted({type(entry).__name__ for entry in present})
        raise TypeError(f"Cannot stack key {show_key(path)}, which holds {kinds}.")
    model, own = next((e, batch) for e, batch in zip(column, batches, strict=True) if e is not None)
    if len(present) == len(column) or not kind_of(model).has_rows:
        return present
    features = common_shape([entry_shape(entry) for entry in present])[len(own) :]
    return [
        _empty(model, batch, features, path) if entry is None else entry
        for entry, batch in zip(column, batches, strict=True)
    ]


def _empty(model: Entry, batch: Shape, features: Shape, path: KeyPath) -> Entry:
    if isinstance(model, Node) and model._is_leaf_:
        return values.constant(None, batch)
    emptied = tuple([max(size, 0) for size in features])
    if isinstance(model, Node):
        return model._wrap_(build.dense({}, batch + emptied, model._device_, None), Reason.SHELL)
    if not features:
        raise KeyMismatchError(
            f"Only some members have the key {show_key(path)}, and it has no dimension that could "
            "be left empty for the others. Set it in all of them, or exclude it."
        )
    return model.new_empty(batch + (emptied if -1 in features else (0, *features[1:])))


def to_padded(node: N, value: float, mask_key: KeyPath | None) -> N:
    """Pad every nested tensor."""
    if is_stack(node) and -1 in node._shape_:
        node = Densifier(torch.jagged if node._shape_.count(-1) == 1 else torch.strided).tree(node)
    if mask_key is None:
        return _Unnesting(value).whole(node)
    shapes = _row_shapes(node)
    if shapes is None:
        raise RuntimeError(
            f"mask_key needs a batch dimension whose size varies, but the batch size is "
            f"{list(node._shape_)}. To mask entries of different lengths, use pad_sequence()."
        )
    sequences.check_mask_key([node], mask_key)
    result = node._wrap_(_Unnesting(value).whole(unwrapped(node)), Reason.SHELL)
    device = walk.tensors(node)[0].device
    ones = [torch.ones(shape, dtype=torch.bool, device=device) for shape in shapes]
    sequences.put(result, mask_key, ragged.padded(ones, False, False, mask_key))
    return node._wrap_(unwrapped(result))


def _row_shapes(node: Node) -> list[Shape] | None:
    """The batch size of each row of a container whose batch size holds -1."""
    if -1 not in node._shape_:
        return None
    model = next((tensor for tensor in walk.tensors(node) if not kind_of(tensor).is_regular), None)
    if model is None:
        return None
    return [tuple(row.shape)[: len(node._shape_) - 1] for row in kind_of(model).rows(model)]


class _Unnesting(Rebuild):
    """Pads nested tensors. The padded batch size of a container goes down as the one operand."""

    def __init__(self, value: float) -> None:
        self.value = value

    def level(self, node: Node, others: Sequence[Shape], path: KeyPath) -> Node | None:
        shapes, shape = _row_shapes(node), node._shape_
        if shapes:
            shape = (len(shapes), *ragged.longest(shapes))
        elif others:
            shape = others[0] + shape[len(others[0]) :]
        return super().level(node, (shape,), path)

    def stack(self, node: Node, others: Sequence[Shape], path: KeyPath) -> Node | None:
        return super().stack(node, (), path)

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Sequence[Shape]) -> Entry:
        shape = others[0]
        if isinstance(entry, Node):
            stays = shape == holder._shape_
            return kind_of(entry).carried(entry) if stays else values.unlisted(entry, shape)
        kind = kind_of(entry)
        if not kind.has_rows:
            return kind.computed(entry, shape)
        return entry if kind.is_regular else ragged.unnested(entry, self.value, False, path)

    def container(
        self, node: Node, entries: dict[str, Entry], others: Sequence[Shape], path: KeyPath
    ) -> Node:
        return build.dense(entries, others[0], node._device_, node._names_)
