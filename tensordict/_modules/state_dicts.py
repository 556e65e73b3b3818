"""State dicts of containers. The items are the tensors; `state_records` says where the rest is."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping

import torch
from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.node import Described, Node, as_child, entry_shape, kind_of
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._transforms.state_records import PER_ROW, SINGLE, UNSET, VALUES_ITEM, Record
from tensordict._tree import resize, walk
from tensordict._tree.write import assign


def save(
    node: Node, state: MutableMapping[str, Value], prefix: str, keep_vars: bool, flatten: bool
) -> None:
    """Add the entries of `node` to a state dict."""
    top = _record(node)
    records = {prefix.removesuffix("."): top}
    items: dict[str, Value] = {}
    _save_unset(top, node, ())
    paths: dict[str, KeyPath] = {}
    found: list[Value] = (
        walk.entries(node, read=True)
        if flatten
        else [((key,), node, entry) for key, entry in node._read_all_().items()]
    )
    for path, _, entry in found:
        name = ".".join(path)
        if paths.setdefault(name, path) is not path:
            raise KeyError(
                f"The keys {show_key(paths[name])} and {show_key(path)} would both be saved as "
                f"{name!r}. Pass flatten=False."
            )
        if isinstance(entry, Tensor):
            items[prefix + name] = entry if keep_vars else entry.detach()
        elif entry._is_leaf_:
            _save_values(top, name, entry)
        elif flatten:
            records[prefix + name] = _record(entry)
            _save_unset(top, entry, path)
        else:
            items[prefix + name] = OrderedDict()
            save(entry, items[prefix + name], "", keep_vars, flatten)
    if isinstance(state, OrderedDict):
        vars(state).setdefault("_metadata", OrderedDict()).update(records)
    elif SINGLE in top or PER_ROW in top:
        raise TypeError(
            "Only an OrderedDict has room for non-tensor values. Pass one as destination."
        )
    state.update(items)


def _record(node: Node) -> Record:
    return {"batch_size": torch.Size(node._shape_), "device": node._device_}


def _save_unset(record: Record, node: Node, path: KeyPath) -> None:
    for field in node._unset_fields_():
        name = ".".join((*path, field))
        record.setdefault(SINGLE, {})[name] = None
        record.setdefault(UNSET, []).append(name)


def _save_values(record: Record, name: str, entry: Node) -> None:
    kind = kind_of(entry)
    if kind.is_constant(entry):
        record.setdefault(SINGLE, {})[name] = kind.plain(entry)
    else:
        record.setdefault(PER_ROW, {})[name] = (list(entry._shape_), kind.elements(entry))


class Loader:
    """Reads a state dict, flat or nested, into values and batch sizes by path.

    Attributes:
        held: What the container has now.
        unset: The paths whose None stood for a field without a value, and not for an entry.
    """

    def __init__(self, node: Node, from_flatten: bool | None) -> None:
        self.node = node
        self.from_flatten = from_flatten
        self.values: dict[KeyPath, Value] = {}
        self.shapes: dict[KeyPath, Shape] = {}
        self.unset: set[KeyPath] = set()
        self.held: dict[KeyPath, Described] = {path: e for path, _, e in walk.entries(node)}
        # The container decides whether "a.b" is one key or two.
        self.known = {".".join(path): path for path in self.held}

    def read(self, state: Mapping[str, Value], at: KeyPath = ()) -> None:
        """Take in one dict and those nested in it."""
        if "_tensordict" in state and "_non_tensordict" in state:
            return self._read_old_tensorclass(state["_tensordict"], state["_non_tensordict"], at)
        for name, value in state.items():
            if type(value) is Tensor:
                self.values[self._path(at, name)] = value
            elif name == "__batch_size":
                self.shapes[at] = tuple(value)
            elif name == VALUES_ITEM:
                self.read_record(value[0], at)
            elif isinstance(value, Mapping) and not isinstance(value, Node):
                self.read(value, (*at, name))
            elif name != "__device":
                self.values[self._path(at, name)] = value
        for level, record in getattr(state, "_metadata", {}).items():
            self.read_record(record, self._path(at, level) if level else at)
        return None

    def _read_old_tensorclass(self, tensors: Record, others: Record, at: KeyPath) -> None:
        """Older releases of PyPI's tensordict give a tensorclass two parts, and a value too."""
        if {"data", "_metadata"} <= others.keys():
            self.values[at] = non_tensor.single(others["data"], ())
        else:
            self.read(tensors, at)
            self.read_record({SINGLE: others, "_type": "tensorclass"}, at)

    def read_record(self, record: Record, at: KeyPath) -> None:
        """Take in the metadata of one level."""
        if record.get("_type") == "NonTensorData":  # PyPI's tensordict makes a level of a value.
            self.values[at] = non_tensor.single(record[SINGLE]["data"], ())
            return
        if "batch_size" in record:
            self.shapes[at] = tuple(record["batch_size"])
        for name, value in record.get(SINGLE, {}).items():
            path = self._path(at, name)
            self.values[path] = None if value is None else non_tensor.single(value, ())
            # PyPI's tensordict gives a type to the record of a tensorclass.
            if value is None and ("_type" in record or name in record.get(UNSET, ())):
                self.unset.add(path)
        for name, (shape, rows) in record.get(PER_ROW, {}).items():
            self.values[self._path(at, name)] = non_tensor.per_row(list(rows), tuple(shape))

    def _path(self, at: KeyPath, name: str) -> KeyPath:
        path = (*at, name)
        if self.from_flatten is False or path in self.held:
            return path
        return self.known.get(".".join(path)) or (*at, *name.split("."))

    def check_keys(self) -> None:
        """Raise unless the state has the leaves of the container. A field may be None in either."""
        emptied = {path for path, value in self.values.items() if value is None}
        missing = [p for p, e in self.held.items() if p not in self.values and as_child(e) is None]
        if missing:
            given = {path[:n] for path in self.values for n in range(1, len(path))}
            missing = [
                p for p in missing if p not in given and not any(p[: len(e)] == e for e in emptied)
            ]
        new = [path for path in self.values if path not in self.held and path not in emptied]
        extra = [path for path in new if not self._fills_a_field(path)]
        if missing or extra:
            raise KeyMismatchError(
                f"The state dict lacks the keys {_names(missing)} and has the unexpected keys "
                f"{_names(extra)}. Pass strict=False to load it all the same."
            )
        self.unset |= emptied

    def _fills_a_field(self, path: KeyPath) -> bool:
        """Whether a path that the container lacks leads to or through an unset field."""
        node = self.node
        for key in path:
            child = walk.child_of(node, key)
            if child is None:
                return key in node._unset_fields_()
            node = child
        return False

    def write(self, in_place: bool) -> None:
        """Store the values and batch sizes. Whatever could fail is tried before any change."""
        values: dict[str | KeyPath, Value] = {}
        for path, value in self.values.items():
            held = self.held.get(path)
            if in_place and held is not None and isinstance(value, Tensor):
                _check_shape(entry_shape(held), entry_shape(value), path)
            if value is not None or not self._reads_as_none(path):
                values[path[0] if len(path) == 1 else path] = value
        for level, shape in self._resized_levels():
            resize.plan_batch_size([], level, shape)
        with torch.no_grad():
            assign.Update(inplace=in_place, clone=in_place).run(self.node, values)
        for level, shape in self._resized_levels():
            resize.set_batch_size(level, shape)

    def _reads_as_none(self, path: KeyPath) -> bool:
        """Whether a saved None would change nothing, so that even a locked container takes it."""
        held = self.held.get(path)
        if held is None:
            return path in self.unset or self._fills_a_field(path)
        return isinstance(held, Node) and held._is_leaf_ and kind_of(held).plain(held) is None

    def _resized_levels(self) -> Iterator[tuple[Node, Shape]]:
        """One at a time, since resizing a container resizes those within it."""
        for path, shape in self.shapes.items():
            level = walk.owner_of(self.node, (*path, ""))
            if level is not None and level._shape_ != shape:
                yield level, shape


def _check_shape(expected: Shape, found: Shape, path: KeyPath) -> None:
    if found != expected:
        raise DimensionError(
            f"Cannot load {show_key(path)}: expected shape {list(expected)}, but the state dict "
            f"has shape {list(found)}."
        )


def _names(paths: list[KeyPath]) -> list[str]:
    return [".".join(path) for path in paths]
