"""The pytree view of a container: its children, and the rest, from which it is built again."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tensordict._core import build, shapes
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import Cells, Pool, same_value
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError
from tensordict._core.layout import is_on
from tensordict._core.node import Entry, Node, Reason, as_child, entry_shape, kind_of
from tensordict._core.types import Names, Shape, Value
from tensordict._torch.functorch import as_it_is
from tensordict._torch.pytree import mapped_function, watch_tree_map
from tensordict._tree import walk

# The shape of each child, or None for one that need not start with the batch size. A size that is
# jagged or symbolic reads -1.
BatchSizes: TypeAlias = list[Shape | None]


class LeafPool(Pool):
    """Holds a leaf that is no tensor, such as torch's placeholders, so that it stays a leaf."""

    __slots__ = ()


class Structure:
    """All of a dense container but its children. Equal structures can be mapped together.

    Attributes:
        keys: Every key.
        sizes: What the children were like, to tell what has become of the batch dimensions.
        values: The non-tensor entries, which are no children.
        unbatched: The keys of the `UnbatchedTensor`s.
    """

    __slots__ = ("device", "keys", "names", "shape", "sizes", "unbatched", "values")

    def __init__(
        self,
        keys: tuple[str, ...],
        sizes: BatchSizes,
        shape: Shape,
        device: torch.device | None,
        names: Names,
        values: dict[str, NonTensorNode] | None = None,
        unbatched: Sequence[str] = (),
    ) -> None:
        self.keys = keys
        self.sizes = sizes
        self.shape = shape
        self.device = device
        self.names = names
        self.values = values
        self.unbatched = unbatched

    def child_keys(self) -> Sequence[str]:
        """The keys of the children."""
        values = self.values
        return [key for key in self.keys if key not in values] if values else self.keys

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self.keys != other.keys:
            return False
        mine, theirs = self.values or {}, other.values or {}
        return list(mine) == list(theirs) and all([same_values(mine[k], theirs[k]) for k in mine])

    def __hash__(self) -> int:
        return hash(self.keys)

    def __repr__(self) -> str:
        values = self.values or {}
        return f"[{', '.join(f'{k}={values[k]!r}' if k in values else k for k in self.keys)}]"


def same_values(first: NonTensorNode, second: NonTensorNode) -> bool:
    """Compare non-tensor entries. One value for a whole batch fits any batch size."""
    if first is second or first._is_mapped_() or second._is_mapped_():
        return True
    if first._is_single_() and second._is_single_():
        return same_value(first._first_(), second._first_())
    return first._shape_ == second._shape_ and same_value(first._flat_(), second._flat_())


def flatten(node: Node, order: tuple[str, ...]) -> tuple[list[Value], Structure]:
    """Take a container apart, with the keys that are in `order` first."""
    entries = node._read_all_()
    keys = tuple(entries)
    if order and keys != order:
        known = [key for key in order if key in entries]
        keys = tuple(known + sorted([key for key in keys if key not in order]))
        entries = {key: entries[key] for key in keys}
    children: list[Value] = [*entries.values()]
    sizes = _plain_sizes(children)
    found = Structure(keys, sizes, node._shape_, node._device_, node._names_)
    if not sizes:
        children = _describe(entries, found)
    return children, found


def _describe(entries: Mapping[str, Entry], found: Structure) -> list[Value]:
    """Record what is special about the entries, and return those that are children."""
    children: list[Value] = []
    found.values, found.unbatched = {}, (unbatched := [])
    for key, entry in entries.items():
        if type(entry) is Tensor or not isinstance(entry, NonTensorNode):
            children.append(entry)
            if type(entry) is not Tensor and not kind_of(entry).has_rows:
                unbatched.append(key)
        elif type(entry._cells_.pool) is LeafPool:
            children.append(entry._first_())
        else:
            found.values[key] = entry
            if is_dynamo_compiling():  # The body of a loop or branch may not mark it later.
                entry._cells_.pool.lent = True
            elif not entry._cells_.uniform:
                watch_tree_map()
    found.sizes = _plain_sizes(children) or [_size(child) for child in children]
    found.shape = _static(found.shape)
    return children


def unflatten(children: Sequence[Value], old: Structure) -> Node:
    """Build a dense container around new children, with the batch size that suits them."""
    shape, device, names, values = old.shape, old.device, old.names, old.values
    entries: dict[str, Value] = dict(zip(old.child_keys() if values else old.keys, children))  # noqa: B905  torch has counted them.
    rows = _mapped_rows(old, children) if values else {}
    only_rows = rows and not any(map(_has_tensors, children))
    if only_rows or _plain_sizes(children) != old.sizes:
        shape = next(iter(rows.values()))._shape_ if only_rows else _batch_size(old, entries)
        entries = {
            key: _fitted(key, child, before, old, shape)
            for (key, child), before in zip(entries.items(), old.sizes, strict=True)
        }
        names = names if _same_dimensions(old.shape, shape) else None
    if values:
        for key, entry in values.items():
            mapped = _without_stand_ins(rows[key], shape) if key in rows else None
            entries[key] = followed(entry, old.shape, shape, key) if mapped is None else mapped
        entries = {key: entries[key] for key in old.keys}
    if device is not None and not all([_lies_on(child, device) for child in children]):
        device = None
    return build.dense(entries, shape, device, names)


def _mapped_rows(old: Structure, children: Sequence[Value]) -> dict[str, NonTensorNode]:
    """What the function of a `tree_map` makes of each entry with per-row values.

    They are no leaves, as most functions take only tensors. So an entry is left out where the
    function does not take it, and its rows then stay where they were.
    """
    function = None if is_compiling() else mapped_function()
    if function is None or not all([isinstance(child, (Tensor, Node)) for child in children]):
        return {}
    # Dimensions of size 1 stand in for the features, so that -1 means what it does for a tensor.
    rank = max([len(size) for size in old.sizes if size is not None], default=0)
    found: dict[str, NonTensorNode] = {}
    for key, entry in (old.values or {}).items():
        if entry._is_mapped_() or entry._is_single_() or entry._shape_ != old.shape:
            continue
        probe = non_tensor.per_row(entry._flat_(), old.shape + (1,) * (rank - len(old.shape)))
        with contextlib.suppress(Exception):
            if isinstance(result := function(probe), NonTensorNode) and result is not probe:
                found[key] = result
    return found


def _without_stand_ins(mapped: NonTensorNode, shape: Shape) -> NonTensorNode | None:
    """One of `_mapped_rows` with the batch size that the tensors have. None if it has another."""
    features = mapped._shape_[len(shape) :]
    if mapped._shape_[: len(shape)] != shape or any([size != 1 for size in features]):
        return None
    return non_tensor.per_row(mapped._flat_(), shape)


def _plain_sizes(children: Sequence[Value]) -> BatchSizes:
    """`_size` for each of the usual children, quickly. Any other child gives an empty list."""
    if is_compiling():
        return []
    sizes: BatchSizes = []
    try:
        for child in children:
            if type(child) is Tensor:
                sizes.append(child.shape)
            elif isinstance(child, Node) and not child._is_leaf_:
                for size in child._shape_:
                    if type(size) is not int:
                        return []
                sizes.append(child._shape_)
            else:
                return []
    except RuntimeError:  # A strided nested tensor has no shape.
        return []
    return sizes


def _same_dimensions(old: Shape, new: Shape) -> bool:
    """If two sizes changed, the dimensions may have changed places."""
    changed = [a != b and -1 not in (a, b) for a, b in zip(old, _static(new), strict=False)]
    return len(old) == len(new) and sum(changed) <= 1


def _size(child: object) -> Shape | None:
    if isinstance(child, Node):
        return None if child._is_leaf_ else _static(child._shape_)
    if isinstance(child, Tensor) and kind_of(child).has_rows:
        return _static(entry_shape(child))
    return None


def _static(shape: Shape) -> Shape:
    """Hide symbolic sizes.

    Comparing one would tie an exported program to its value, and one from the body of a compiled
    loop or branch means nothing outside it.
    """
    if is_compiling():
        # Dynamo takes a symbolic size for an int. This import is slow, but tracing has made it.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return tuple([size if has_static_value(size) else -1 for size in shape])
    return tuple([size if isinstance(size, int) else -1 for size in shape])


def _batch_size(old: Structure, entries: Mapping[str, Value]) -> Shape:
    """The old batch size if it fits, else what lies before the unchanged feature dimensions."""
    ndim = len(old.shape)
    pairs = [
        (before, entry_shape(child))
        for (key, child), before in zip(entries.items(), old.sizes, strict=True)
        if key not in old.unbatched and _size(child) is not None and _has_tensors(child)
    ]
    if not pairs:
        return old.shape
    first = pairs[0][1]
    unknown = -1 in old.shape or -1 in _static(first)[:ndim]
    if unknown and all([before is None or len(before) == len(new) for before, new in pairs]):
        return first[:ndim]
    if all([new[:ndim] == old.shape for _, new in pairs]):
        return old.shape
    heads = [_head(before, new, ndim) for before, new in pairs]
    if heads[0] is not None and all([head == heads[0] for head in heads]):
        return heads[0]
    kept = 0
    while all([new[kept : kept + 1] == old.shape[kept : kept + 1] for _, new in pairs]):
        kept += 1
    return old.shape[:kept]


def _head(before: Shape | None, new: Shape, ndim: int) -> Shape | None:
    if before is None:
        return None
    cut = len(new) - (len(before) - ndim)
    return new[:cut] if cut >= 0 and _static(new[cut:]) == tuple(before)[ndim:] else None


def _has_tensors(child: Value) -> bool:
    return not isinstance(child, Node) or any([kind_of(t).has_rows for t in walk.tensors(child)])


def _fitted(key: str, child: Value, before: Shape | None, old: Structure, shape: Shape) -> Entry:
    if isinstance(child, Tensor):
        unbatched = key in old.unbatched or not kind_of(child).has_rows
        if not unbatched:
            return child
        with as_it_is(child):  # `grad` builds its result before it has ended.
            return UnbatchedTensor(child, shape)
    if (node := as_child(child)) is not None:
        has_followed = before is not None and _static(node._shape_) != before
        return node if has_followed or _has_tensors(node) else followed(node, old.shape, shape, key)
    return non_tensor.make(build.non_tensor_data, Cells(LeafPool([child], 1), shape, True), shape)


def followed(node: Node, old: Shape, new: Shape, key: str) -> Node:
    """Give the batch size `new`, in place of `old`, to what has no tensor to tell it."""
    shape = new + node._shape_[len(old) :]
    if isinstance(node, NonTensorNode):
        return (
            non_tensor.resized(node, shape) if node._cells_.uniform else _rows(node, old, new, key)
        )
    if _static(new) == old or node._shape_[: len(old)] != old:
        return node
    entries: dict[str, Entry] = {
        name: followed(e, old, new, name) if isinstance(e, Node) else UnbatchedTensor(e, shape)
        for name, e in node._read_all_().items()
    }
    return node._wrap_(build.dense(entries, shape, node._device_, None), Reason.SHELL)


def _rows(entry: NonTensorNode, old: Shape, new: Shape, key: str) -> Node:
    if entry._is_mapped_() and new == old:
        return entry  # Nothing can write to it.
    if new == old[: len(new)] or -1 in old or -1 in _static(new):
        return entry._copy_()
    if entry._is_single_():
        return non_tensor.resized(entry, new + entry._shape_[len(old) :])
    added = len(new) - len(old)
    if added < 0 or new[added:] != old:
        raise DimensionError(
            f"The tensors went from batch size {list(old)} to {list(new)}, which does not tell "
            f"what became of the per-row values at key {key!r}. Index the container itself."
        )
    expanded = entry._transform_(shapes.expand(old, new))._copy_()
    expanded._varying_ = tuple(range(added, len(expanded._shape_)))
    return expanded


def _lies_on(child: object, device: torch.device) -> bool:
    if isinstance(child, Node):
        return child._device_ == device
    return not isinstance(child, Tensor) or is_on(child.device, device)
