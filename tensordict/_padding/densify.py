"""From lazy stacks to nested tensors, and from nested tensors to padded ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import nest, unnest
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import KeyMismatchError, show_key
from tensordict._core.leaves import common_shape, shape_of
from tensordict._core.node import Entry, N, Node, Reason, unwrapped
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._padding import ragged, sequences
from tensordict._tree import combine, combine_values, structure, walk


class Densifier:
    """Replaces the lazy stacks of a tree. No key is lost, even if only some members have it."""

    def __init__(self, layout: torch.layout) -> None:
        self.layout = layout
        self.offsets: ragged.SharedOffsets = {}

    def tree(self, node: N, path: KeyPath = ()) -> N:
        """The tree itself, if it has no lazy stack."""
        if node._members_:
            members = [self.tree(member, path) for member in node._members_]
            return node._wrap_(self._stack(members, node._stack_dim_, node._names_, path))
        children = {key: walk.child_of(node, key) for key in node._keys_()}
        done = {key: self.tree(c, (*path, key)) for key, c in children.items() if c is not None}
        if node._members_ is None and all([done[key] is children[key] for key in done]):
            return node
        return node._wrap_(structure.like(node, {**node._read_all_(), **done}))

    def _stack(self, members: Sequence[Node], dim: int, names: Names, path: KeyPath) -> Node:
        shapes = [member._shape_ for member in members]
        uneven = bool(ragged.varying_dims(shapes, path))
        shape = common_shape(shapes)
        shape = (*shape[:dim], len(members), *shape[dim:])
        tables = [member._read_all_() for member in members]
        entries: dict[str, Entry] = {}
        for key in dict.fromkeys([key for table in tables for key in table]):
            below = (*path, key)
            column = _completed([table.get(key) for table in tables], shapes, below)
            head = column[0]
            if isinstance(head, NonTensorNode):
                rows = [_as_list(e, len(shape) - 1) for e in column] if uneven else column
                entries[key] = combine_values.stack(rows, dim, below)
            elif isinstance(head, Node):
                inner = names and names + (None,) * (len(head._shape_) + 1 - len(names))
                entries[key] = head._wrap_(self._stack(column, dim, inner, below))
            elif isinstance(head, UnbatchedTensor):
                entries[key] = UnbatchedTensor(combine.first_unbatched(column, below))
                entries[key]._batch_shape_ = shape  # type: ignore[union-attr]  # It may hold -1.
            else:
                entries[key] = self._tensors(column, dim, below)
        devices = {member._device_ for member in members}
        return build.dense(entries, shape, devices.pop() if len(devices) == 1 else None, names)

    def _tensors(self, column: Sequence[Tensor], dim: int, path: KeyPath) -> Tensor:
        shapes = [shape_of(row) for row in column]
        if not (column[0].is_nested or ragged.varying_dims(shapes, path)):
            return torch.stack(list(column), dim)
        if dim != 0:
            raise ragged.unlike_shapes(shapes, path, "they can be nested along dimension 0 only")
        return ragged.nested(column, self.layout, path, self.offsets)


def _completed(column: list[Entry | None], batches: list[Shape], path: KeyPath) -> combine.Column:
    """Give the members that lack an entry an empty one."""
    present = [entry for entry in column if entry is not None]
    if len({(isinstance(e, Node), isinstance(e, NonTensorNode)) for e in present}) > 1:
        kinds = sorted({type(entry).__name__ for entry in present})
        raise TypeError(f"Cannot stack key {show_key(path)}, which holds {kinds}.")
    model, own = next((e, batch) for e, batch in zip(column, batches, strict=True) if e is not None)
    if len(present) == len(column) or isinstance(model, UnbatchedTensor):
        return present
    features = common_shape([walk.entry_shape(entry) for entry in present])[len(own) :]
    return [
        _empty(model, batch, features, path) if entry is None else entry
        for entry, batch in zip(column, batches, strict=True)
    ]


def _empty(model: Entry, batch: Shape, features: Shape, path: KeyPath) -> Entry:
    if isinstance(model, NonTensorNode):
        return non_tensor.single(None, batch)
    emptied = tuple([max(size, 0) for size in features])
    if isinstance(model, Node):
        return model._wrap_(build.dense({}, batch + emptied, model._device_, None), Reason.SHELL)
    if not features:
        raise KeyMismatchError(
            f"Only some members have the key {show_key(path)}, and it has no dimension that could "
            "be left empty for the others. Set it in all of them, or exclude it."
        )
    return model.new_empty(batch + (emptied if -1 in features else (0, *features[1:])))


def _as_list(entry: NonTensorNode, ndim: int) -> NonTensorNode:
    """Rows of different lengths cannot share a grid, so each member keeps its own in a list."""
    entry = non_tensor.folded(entry, ndim)
    return non_tensor.single(nest(entry._flat_(), entry._shape_), ())


def to_padded(node: N, value: float, mask_key: KeyPath | None) -> N:
    """Pad every nested tensor."""
    if node._members_ is not None and -1 in node._shape_:
        node = Densifier(torch.jagged if node._shape_.count(-1) == 1 else torch.strided).tree(node)
    if mask_key is None:
        return _padded(node, value, (), None)
    shapes = _row_shapes(node)
    if shapes is None:
        raise RuntimeError(
            f"mask_key needs a batch dimension whose size varies, but the batch size is "
            f"{list(node._shape_)}. To mask entries of different lengths, use pad_sequence()."
        )
    sequences.check_mask_key([node], mask_key)
    result = node._wrap_(_padded(unwrapped(node), value, (), None), Reason.SHELL)
    device = walk.tensors(node)[0].device
    ones = [torch.ones(shape, dtype=torch.bool, device=device) for shape in shapes]
    sequences.put(result, mask_key, ragged.padded(ones, False, False, mask_key))
    return node._wrap_(unwrapped(result))


def _row_shapes(node: Node) -> list[Shape] | None:
    """The batch size of each row of a container whose batch size holds -1."""
    if -1 not in node._shape_:
        return None
    model = next((tensor for tensor in walk.tensors(node) if tensor.is_nested), None)
    if model is None:
        return None
    return [tuple(row.shape)[: len(node._shape_) - 1] for row in model.unbind()]


def _padded(node: N, value: float, path: KeyPath, outer: Shape | None) -> N:
    if node._members_ is not None:
        stack = structure.each_member(node, lambda m: _padded(m, value, path, None))
        return node._wrap_(stack)
    shapes, shape = _row_shapes(node), node._shape_
    if shapes:
        shape = (len(shapes), *ragged.longest(shapes))
    elif outer is not None:
        shape = outer + shape[len(outer) :]
    entries: dict[str, Entry] = {}
    for key, entry in node._read_all_().items():
        if isinstance(entry, NonTensorNode):
            entries[key] = entry._copy_() if shape == node._shape_ else _unlisted(entry, shape)
        elif isinstance(entry, Node):
            entries[key] = _padded(entry, value, (*path, key), shape)
        elif isinstance(entry, UnbatchedTensor):
            entries[key] = UnbatchedTensor(entry, shape)
        else:
            entries[key] = ragged.unnested(entry, value, False, (*path, key))
    return node._wrap_(build.dense(entries, shape, node._device_, node._names_))


def _unlisted(entry: NonTensorNode, shape: Shape) -> NonTensorNode:
    """Undo `_as_list`, with None in the padding."""
    if -1 in entry._shape_:
        return non_tensor.resized(entry, shape)
    rows = [non_tensor.per_row(*unnest(values, len(shape) - 1)) for values in entry._flat_()]
    grown = [sequences.padded_values(row, row._shape_, shape[1:], False) for row in rows]
    return combine_values.stack(grown, 0)
