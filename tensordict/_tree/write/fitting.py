"""Fitting a value to the rows that it is to be written into."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.errors import DimensionError, show_key, show_place
from tensordict._core.index import BatchIndex, Item, is_traced, normalize
from tensordict._core.layout import broadcasts_to
from tensordict._core.leaves import write_leaf
from tensordict._core.node import Entry, Node, Plan, Reason, unwrapped
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._tree import shapes, walk
from tensordict._tree.write import coerce


def exact_plan(node: Node, index: BatchIndex | None, value: Value) -> Plan | None:
    """The short path of a write within bounds: dense trees whose entries fit exactly. Else None."""
    if is_traced():
        return None
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    plan: Plan = []
    if not _pair_up(node, index, value, targets, sources, plan):
        return None
    if targets:
        plan.append((torch._foreach_copy_, targets, sources))  # pyright: ignore[reportPrivateImportUsage]  # It has no public name.
    return plan or None


def _pair_up(
    node: Node,
    index: BatchIndex | None,
    value: Value,
    targets: list[Tensor],
    sources: list[Tensor],
    plan: Plan,
) -> bool:
    store = node if node._source_ is None else unwrapped(node)
    if not store._is_dense_:
        return False
    mine, theirs = store._entries_, value
    shape = store._shape_ if index is None else index.shape + store._shape_[index.ndim :]
    if type(value) is not dict:
        if not isinstance(value, Node):
            return False
        given = value if value._source_ is None else unwrapped(value)
        if not given._is_dense_ or given._shape_ != shape:
            return False
        theirs = given._entries_
        if given is not value and len(mine) != len(theirs):  # A field may be None.
            return False
    plain = Tensor, build.mapped_tensor
    for key, source in theirs.items():
        entry: Value = mine.get(key)
        if type(source) is Tensor and type(entry) in plain:
            if entry.requires_grad or source.requires_grad or entry.is_inference():
                return False
            if index is not None and not index.basic:
                if not _fills_rows(source, entry, index):
                    return False
                plan.append((write_leaf, entry, index, source))
                continue
            try:
                target, base = entry if index is None else entry[index.at], source._base
                # A stride of 0 marks an expanded or a sparse tensor.
                if target.shape != source.shape or 0 in target.stride():
                    return False
            except RuntimeError:  # A nested or compressed tensor.
                return False
            if source.is_meta or source.layout is not torch.strided:
                return False
            if base is not None and (base is entry or base is entry._base):
                return False
            targets.append(target)
            sources.append(source)
        elif isinstance(entry, NonTensorNode) and isinstance(source, NonTensorNode):
            if source._shape_ != shape or entry._shape_ != store._shape_:
                return False
            node._check_write_(key, index, source)
            plan.append((entry._assign_, index, source))
        elif not (
            isinstance(entry, Node) and _pair_up(entry, index, source, targets, sources, plan)
        ):
            return False
    return True


def _fills_rows(source: Tensor, entry: Tensor, index: BatchIndex) -> bool:
    """Whether a tensor is just like the rows that an index would copy out of an entry."""
    if entry.is_nested or source.is_nested or not entry.layout is source.layout is torch.strided:
        return False
    alike = source.dtype is entry.dtype and source.device == entry.device
    return alike and source.shape == index.shape + entry.shape[index.ndim :]


def spread(value: Value, target: Shape, path: KeyPath) -> Value:
    """Give a value the batch size `target`, so that it can be dealt out to members."""
    if isinstance(value, Mapping) and not isinstance(value, Node):
        items = coerce.grouped(value).items()
        return {key: _spread_item(item, target, (*path, key)) for key, item in items}
    if not isinstance(value, Node) or value._shape_[: len(target)] == target:
        return value
    check_batch(value._shape_, target, path)
    if value._shape_ == target[: len(value._shape_)]:
        found = [walk.entry_shape(leaf) for leaf in walk.tensors(value)]
        if found and all(shape[: len(target)] == target for shape in found):
            return coerce.fit_child(build.dense({}, target, None, None), "value", value)
    return value._transform_(shapes.expand(value._shape_, target))


def _spread_item(item: Value, target: Shape, path: KeyPath) -> Value:
    if isinstance(item, coerce.NUMBERS) or (isinstance(item, Tensor) and item.ndim == 0):
        return item
    if isinstance(item, (Mapping, Node)) and not isinstance(item, NonTensorNode):
        return spread(item, target, path)
    return coerce.admit(build.dense({}, target, None, None), path[-1], item)


def part(value: Value, row: tuple[Item, ...]) -> Value:
    """The rows of a spread value that go to one member."""
    if isinstance(value, Node):
        return value._index_(normalize(row[0] if len(row) == 1 else row, value._shape_))
    if isinstance(value, dict):
        return {key: part(item, row) for key, item in value.items()}
    batched = isinstance(value, Tensor) and value.ndim and not isinstance(value, UnbatchedTensor)
    return value[row] if batched else value


def check_batch(given: Shape, target: Shape, path: KeyPath) -> None:
    """Raise unless a container with batch size `given` can be written to `target`."""
    shared = min(len(given), len(target))
    if given[:shared] != target[:shared] and not broadcasts_to(given, target):
        place = show_place(path)
        raise DimensionError(
            f"Cannot write a container with batch size {list(given)}{place}: the destination has "
            f"batch size {list(target)}."
        )


def check_layouts(entry: Tensor, index: BatchIndex | None, value: Tensor, path: KeyPath) -> None:
    """Raise unless torch can copy `value` into `entry`: a sparse one takes only its like, whole."""
    if entry.is_nested or (entry.layout is value.layout is torch.strided):
        return
    if entry.layout is not value.layout or index is not None:
        raise RuntimeError(
            f"Cannot write a {value.layout} tensor into the {entry.layout} tensor at key "
            f"{show_key(path)}. Replace the entry with set()."
        )


def wrong_shape(path: KeyPath, found: Shape, expected: Shape) -> DimensionError:
    """The error for a value that does not fit the rows."""
    return DimensionError(
        f"Cannot write a value of shape {list(found)} at key {show_key(path)}: expected shape "
        f"{list(expected)}."
    )


def as_tensor(value: Value, dtype: torch.dtype | None, path: KeyPath) -> Tensor:
    """Convert a value for a tensor entry."""
    if isinstance(value, Tensor):
        return value
    plain = value._plain_() if isinstance(value, NonTensorNode) else value
    tensor = coerce.as_numbers(plain)
    if tensor is None:
        raise TypeError(f"Key {show_key(path)} holds a tensor, but got a {type(plain).__name__}.")
    if (
        dtype is torch.float64
        and isinstance(plain, (float, list, tuple))
        and tensor.dtype is not dtype
    ):
        return torch.as_tensor(plain, dtype=dtype)  # The default dtype would round it.
    return tensor


def as_values(
    value: Value, given: Shape, full: Shape, batch_ndim: int, path: KeyPath
) -> NonTensorNode:
    """Convert and check a value for a non-tensor entry whose selection has shape `full`.

    Dimensions beyond the batch came from lists. Where they differ, the value's go back to lists.
    """
    if isinstance(value, Tensor) and tuple(value.shape) == given:
        value = non_tensor.per_row(value.flatten().tolist(), given)
    elif isinstance(value, list) and full:
        value = coerce.from_list(value)
    if not isinstance(value, NonTensorNode):
        return non_tensor.single(value, ())
    values: NonTensorNode = value
    if values._shape_ == full or values._is_single_():
        return values
    own_ndim = min(len(given), batch_ndim)
    if values._shape_[own_ndim:] != full[batch_ndim:]:
        values, full = non_tensor.folded(values, own_ndim), full[:batch_ndim]
    if not broadcasts_to(values._shape_, full):
        raise wrong_shape(path, value._shape_, full)
    return values


def features(shape: Shape, given: Shape, target: Shape) -> Shape:
    """The dimensions of a new entry that follow the batch size."""
    covers_target = len(given) > len(target) or shape[: len(target)] == target
    return shape[len(target) if covers_target else len(given) :]


def blank(
    holder: Node,
    key: str,
    entry: Entry,
    given: Shape,
    target: Shape,
    batch: Shape,
    device: torch.device | None,
) -> Entry:
    """A full-size entry of zeros, or of None, that the rows of `entry` fit into."""
    if isinstance(entry, NonTensorNode):
        return non_tensor.single(holder._filler_(key, entry), batch)
    if isinstance(entry, UnbatchedTensor):
        return UnbatchedTensor(entry, batch)
    shape = batch + features(walk.entry_shape(entry), given, target)
    if isinstance(entry, Tensor):
        return torch.zeros(shape, dtype=entry.dtype, device=device or entry.device)
    below = target + shape[len(batch) :]
    entries = {
        k: blank(entry, k, e, entry._shape_, below, shape, device)
        for k, e in entry._read_all_().items()
    }
    return entry._wrap_(build.dense(entries, shape, None, None), Reason.SHELL)
