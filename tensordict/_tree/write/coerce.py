"""Turning a user's value into an entry that fits a container."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.entries import non_tensor
from tensordict._core.keys import as_path
from tensordict._core.layout import is_on, padded_names
from tensordict._core.layout import starts_with as starts_with
from tensordict._core.node import Entry, N, Node, Plan, kind_of
from tensordict._core.numbers import NUMBERS as NUMBERS
from tensordict._core.numbers import as_numbers as as_numbers
from tensordict._core.numbers import from_numpy as from_numpy
from tensordict._core.options import LIST_TO_STACK
from tensordict._core.types import DeviceLike, Shape, Value
from tensordict._tree import resize
from tensordict._tree.combine import stack
from tensordict._tree.nesting import check_nesting
from tensordict._tree.walk import leaf_in_the_way, stored_tensors


def admit(node: Node, key: str, value: Value, depth: int = 0) -> Entry:
    """Convert and validate a value as a plain tensordict does."""
    if type(value) is Tensor:
        return fit_tensor(node, key, value)
    if isinstance(value, Node):
        return fit_child(node, key, value, depth)
    if isinstance(value, Tensor):
        return fit_tensor(node, key, value)
    if type(value) is dict or (type(value) is not str and isinstance(value, Mapping)):
        return _child_from(node, key, value, depth)
    entry = admit(node, key, convert(value, node._shape_), depth)
    if isinstance(entry, Node) and entry._is_leaf_:
        entry._device_ = node._device_
    return entry


def fill(node: Node, source: Mapping[Any, Value], depth: int = 0) -> None:
    """Store the items of `source` in a new, empty, dense container."""
    entries: dict[str, Entry] = node._entries_  # type: ignore[assignment]  # It is dense.
    shape, device = node._shape_, node._device_
    rows = shape[0] if len(shape) == 1 else None
    for key, value in source.items():
        if type(key) is not str:
            entries.clear()
            return fill(node, grouped(source), depth)
        if type(value) is Tensor and (device is None or value.device == device):
            try:  # The first case of `starts_with`, without the call.
                if value.shape[0] == rows if rows is not None else starts_with(value, shape):
                    entries[key] = value
                    continue
            except (IndexError, RuntimeError):
                pass
        if type(value) is dict:
            entry: Entry = _child_from(node, key, value, depth, True)
        else:
            entry = admit(node, key, value, depth)
        entries[key] = entry
        if isinstance(entry, Node) and entry._names_ is not None:
            adopt_names(node, entry)
    return None


def unsure_keys(node: Node) -> list[str]:
    """The keys of a new dense container, but for those whose values plainly fit it."""
    shape, device, names, unsure = node._shape_, node._device_, node._names_, []
    rows = shape[0] if len(shape) == 1 else None
    for key, value in node._entries_.items():
        if type(value) is Tensor:
            try:  # As in `fill`.
                fits = value.shape[0] == rows if rows is not None else starts_with(value, shape)
            except (IndexError, RuntimeError):
                fits = False
            if fits and (device is None or value.device == device):
                continue
        elif isinstance(value, Node) and value._shape_ == shape:
            on_device = device is None or device == value._device_
            if (on_device and (names is None or names == value._names_)) or value._is_leaf_:
                continue
        unsure.append(key)
    return unsure


def grouped(source: Mapping[Any, Value]) -> dict[str, Value]:
    """Rewrite tuple keys as nested dicts, by one level, and leave `source` as it is."""
    result: dict[str, Value] = {}
    deeper: dict[str, dict[Any, Value]] = {}
    for key, value in source.items():
        if type(key) is str:
            result[key] = value
            continue
        path = as_path(key)
        first = str.__str__(path[0]) if type(path[0]) is not str else path[0]
        if len(path) > 1:
            last = len(path) == 2 and type(path[1]) is str
            deeper.setdefault(first, {})[path[1] if last else path[1:]] = value
            result.setdefault(first, {})
        else:
            result[first] = value
    for first, below in deeper.items():
        present = result[first]
        if isinstance(present, Node) and not present._is_leaf_:
            present = present._read_all_()
        if type(present) is not dict and not isinstance(present, Mapping):
            raise leaf_in_the_way((first,), (first, *as_path(next(iter(below)))))
        result[first] = {**present, **below}
    return result


def convert(value: Value, shape: Shape) -> Entry:
    """Make an entry of something that is neither a tensor, a container nor a mapping."""
    if isinstance(value, list) and LIST_TO_STACK.value is False:
        tensor = as_numbers(value)
        return non_tensor.single(value, shape) if tensor is None else tensor
    tensor = as_numbers(value)
    if tensor is not None:
        return tensor
    if isinstance(value, list):
        return from_list(value)
    if isinstance(value, np.ndarray) and shape and value.shape[: len(shape)] == shape:
        return non_tensor.per_row(value.ravel().tolist(), value.shape)
    if type(value) is tuple and (len(value),) == shape:
        return non_tensor.per_row(list(value), shape)
    return non_tensor.single(value, shape)


def from_list(rows: list[Value]) -> Node:
    """Give each item of a list its own row."""
    nodes = [row for row in rows if isinstance(row, Node)]
    if nodes and len(nodes) == len(rows):
        return stack(nodes, 0, lazy_if_needed=True)
    return non_tensor.from_list(rows)


def fit_tensor(node: Node, key: str, tensor: Tensor) -> Tensor:
    """Check a tensor against the batch size, and move it to the device."""
    tensor, device = kind_of(tensor).fit(tensor, node._shape_, key), node._device_
    return tensor if device is None or is_on(tensor.device, device) else tensor.to(device)


def fit_child(node: Node, key: str, child: Node, depth: int = 0) -> Node:
    """Return `child`, or a shallow copy that has the batch size, device and names of `node`."""
    shape, device = node._shape_, node._device_
    if child._is_leaf_:
        return kind_of(child).fit(child, shape, key)
    check_nesting(node, key, child, depth)
    if child._shape_[: len(shape)] != shape:
        child = shallow_copy(child)
        plan: Plan = []
        resize.plan_batch_size(plan, child, shape, (key,))
        child._commit_(plan)
    if device is not None and child._device_ != device:
        stays = _lies_on(child, device)
        child = child._map_(same_tensor if stays else lambda t: t.to(device), stays, device)
    if node._names_ is not None:
        child = _named_like(node._names_, key, child)
    return child


def _lies_on(node: Node, device: torch.device) -> bool:
    return all([is_on(tensor.device, device) for tensor in stored_tensors(node)])


def shallow_copy(node: N) -> N:
    """New containers around the same leaves."""
    return node._map_(same_tensor, True)


def adopt_names(node: Node, child: Node) -> None:
    """Let an unnamed container take the names that a new child has for its dimensions."""
    if node._names_ is None and not child._is_leaf_:
        leading = padded_names(child._names_, len(node._shape_))
        if any(name is not None for name in leading):
            resize.set_names(node, leading)


def same_tensor(tensor: Tensor) -> Tensor:
    """The leaf function of a shallow copy."""
    return tensor


def _named_like(names: tuple[str | None, ...], key: str, child: Node) -> Node:
    own = padded_names(child._names_, len(names))
    if own == names:
        return child
    if any(mine and theirs and mine != theirs for mine, theirs in zip(own, names, strict=True)):
        raise errors.DimensionError(
            f"The dimensions of key {key!r} are named {list(own)}, but its container names them "
            f"{list(names)}. Rename them, or set its names to None."
        )
    child = shallow_copy(child)
    resize.set_names(child, resize.inherited_names(names, child))
    return child


def _child_from(
    node: Node, key: str, source: Mapping[Any, Value], depth: int, fresh: bool = False
) -> Node:
    """`fresh` says that `node` is being built, so that nothing in `source` can hold it."""
    if depth >= errors.MAX_DEPTH:
        raise errors.too_deep(key)
    child = build.dense({}, node._shape_, node._device_, node._names_)
    try:
        fill(child, source, depth + 1)
    except RuntimeError as error:
        errors.place_under(error, (key,))
        raise
    if not fresh:
        check_nesting(node, key, child)
    return child


def sent_ahead(source: Mapping[Any, Value], device: DeviceLike) -> dict[Any, Value]:
    """Queue the copies of a dict's tensors to a device."""

    def send(value: Value) -> Value:
        if isinstance(value, Tensor):
            return value.to(device, non_blocking=True)
        return sent_ahead(value, device) if type(value) is dict else value

    return {key: send(value) for key, value in source.items()}
