"""State dicts of containers. The items are the tensors; `state_records` says where the rest is."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._transforms.state_records import PER_ROW, SINGLE, VALUES_ITEM, Record
from tensordict._tree import resize, walk
from tensordict._tree.write import assign


def save(
    node: Node, state: MutableMapping[str, Value], prefix: str, keep_vars: bool, flatten: bool
) -> None:
    """Add the entries of `node` to a state dict."""
    items: dict[str, Value] = {}
    records: dict[str, Record] = {}
    taken: dict[str, KeyPath] = {}

    def visit(level: Node, path: KeyPath) -> None:
        records[(prefix + ".".join(path)).removesuffix(".")] = _record(level)
        top = records[prefix.removesuffix(".")]
        unset = dict.fromkeys(level._unset_fields_())
        for key, entry in {**level._read_all_(), **unset}.items():
            name = _claim(taken, (*path, key))
            if isinstance(entry, Tensor):
                items[prefix + name] = entry if keep_vars else entry.detach()
            elif entry is None or isinstance(entry, NonTensorNode):
                _save_values(top, name, entry)
            elif flatten:
                visit(entry, (*path, key))
            else:
                items[prefix + name] = OrderedDict()
                save(entry, items[prefix + name], "", keep_vars, flatten)

    visit(node, ())
    if isinstance(state, OrderedDict):
        state.__dict__.setdefault("_metadata", OrderedDict()).update(records)
    elif any(SINGLE in record or PER_ROW in record for record in records.values()):
        raise TypeError(
            "Only an OrderedDict has room for non-tensor values. Pass one as destination."
        )
    state.update(items)


def _record(node: Node) -> Record:
    return {"batch_size": torch.Size(node._shape_), "device": node._device_}


def _claim(taken: dict[str, KeyPath], path: KeyPath) -> str:
    name = ".".join(path)
    if taken.setdefault(name, path) != path:
        raise KeyError(
            f"The keys {show_key(taken[name])} and {show_key(path)} would both be saved as "
            f"{name!r}. Pass flatten=False."
        )
    return name


def _save_values(record: Record, name: str, entry: NonTensorNode | None) -> None:
    if entry is None or entry._is_single_():
        record.setdefault(SINGLE, {})[name] = None if entry is None else entry._first_()
    else:
        record.setdefault(PER_ROW, {})[name] = (list(entry._shape_), entry._flat_())


class Loader:
    """Reads a state dict, flat or nested, into values and batch sizes by path."""

    def __init__(self, node: Node, from_flatten: bool | None) -> None:
        self.node = node
        self.from_flatten = from_flatten
        self.values: dict[KeyPath, Value] = {}
        self.shapes: dict[KeyPath, Shape] = {}
        # The container decides whether "a.b" is one key or two.
        self.known = {".".join(path): path for path, _ in walk.walk(node)}

    def read(self, state: Mapping[str, Value], at: KeyPath = ()) -> None:
        """Take in one dict and those nested in it."""
        for name, value in state.items():
            if name == "__batch_size":
                self.shapes[at] = tuple(value)
            elif name == VALUES_ITEM:
                self.read_record(value[0], at)
            elif name == "_tensordict" and "_non_tensordict" in state:
                self._read_old_tensorclass(value, state["_non_tensordict"], at)
            elif name == "_non_tensordict" and "_tensordict" in state:
                continue
            elif isinstance(value, Mapping) and not isinstance(value, Node):
                self.read(value, (*at, name))
            elif name != "__device":
                self.values[self._path(at, name)] = value
        for level, record in getattr(state, "_metadata", {}).items():
            self.read_record(record, self._path(at, level) if level else at)

    def _read_old_tensorclass(self, tensors: Record, others: Record, at: KeyPath) -> None:
        """Older releases of PyPI's tensordict give a tensorclass two parts, and a value too."""
        if {"data", "_metadata"} <= others.keys():
            self.values[at] = non_tensor.single(others["data"], ())
        else:
            self.read(tensors, at)
            self.read_record({SINGLE: others}, at)

    def read_record(self, record: Record, at: KeyPath) -> None:
        """Take in the metadata of one level."""
        if record.get("_type") == "NonTensorData":  # PyPI's tensordict makes a level of a value.
            self.values[at] = non_tensor.single(record[SINGLE]["data"], ())
            return
        if "batch_size" in record:
            self.shapes[at] = tuple(record["batch_size"])
        for name, value in record.get(SINGLE, {}).items():
            self.values[self._path(at, name)] = (
                None if value is None else non_tensor.single(value, ())
            )
        for name, (shape, rows) in record.get(PER_ROW, {}).items():
            self.values[self._path(at, name)] = non_tensor.per_row(list(rows), tuple(shape))

    def _path(self, at: KeyPath, name: str) -> KeyPath:
        if self.from_flatten is False or walk.has(self.node, (*at, name)):
            return (*at, name)
        return self.known.get(".".join((*at, name)), (*at, *name.split(".")))

    def check_keys(self) -> None:
        """Raise unless the state has the leaves of the container. A field may be None in either."""
        leaves = [path for path, _ in walk.walk(self.node, True, True, walk.is_leaf_nontensor)]
        given = {path[:n] for path in self.values for n in range(1, len(path) + 1)}
        emptied = {path for path, value in self.values.items() if value is None}
        missing = [
            p for p in leaves if p not in given and not any(p[: len(e)] == e for e in emptied)
        ]
        extra = [path for path in self.values if path not in emptied and not self._expects(path)]
        if missing or extra:
            raise KeyMismatchError(
                f"The state dict lacks the keys {_names(missing)} and has the unexpected keys "
                f"{_names(extra)}. Pass strict=False to load it all the same."
            )
        for path in emptied:
            if not walk.has(self.node, path):
                del self.values[path]

    def _expects(self, path: KeyPath) -> bool:
        node = self.node
        for key in path[:-1]:
            child = walk.child_of(node, key)
            if child is None:
                return key in node._unset_fields_()
            node = child
        return path[-1] in node._keys_() or path[-1] in node._unset_fields_()

    def write(self, in_place: bool) -> None:
        """Store the values and batch sizes. Whatever could fail is tried before any change."""
        for path, value in self.values.items():
            if in_place and isinstance(value, Tensor) and walk.has(self.node, path):
                _check_shape(
                    walk.entry_shape(walk.holder_of(self.node, path)._describe_(path[-1])),
                    value,
                    path,
                )
        for level, shape in self._levels():
            resize.plan_batch_size([], level, shape)
        with torch.no_grad():
            assign.Update(inplace=in_place, clone=in_place).run(self.node, self.values)
        for level, shape in self._levels():
            resize.set_batch_size(level, shape)

    def _levels(self) -> list[tuple[Node, Shape]]:
        found = [
            (walk.owner_of(self.node, (*path, "")), shape) for path, shape in self.shapes.items()
        ]
        return [(level, shape) for level, shape in found if level is not None]


def _check_shape(expected: Shape, value: Tensor, path: KeyPath) -> None:
    found = walk.entry_shape(value)
    if found != expected:
        raise DimensionError(
            f"Cannot load {show_key(path)}: expected shape {list(expected)}, but the state dict "
            f"has shape {list(found)}."
        )


def _names(paths: list[KeyPath]) -> list[str]:
    return [".".join(path) for path in paths]
