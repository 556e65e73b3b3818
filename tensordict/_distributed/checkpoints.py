"""Containers in `torch.distributed.checkpoint`, which knows only dicts, lists and tensors.

It asks a container for its state dict only at the top of a state, and then drops the `_metadata`
with the non-tensor values. So those values become an item, and deeper containers become dicts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from tensordict._core.node import Node, as_child, unwrapped
from tensordict._core.types import Value
from tensordict._torch.checkpoints import StateDict, StoredNames
from tensordict._transforms.state_records import PER_ROW, SINGLE, VALUES_ITEM, Record
from tensordict._tree.write import assign


def to_save(state: Value) -> Value:
    """A state in the form that is saved. What holds no container is returned as it is."""
    if (node := as_child(state)) is not None:
        return {key: to_save(entry) for key, entry in _entries(node).items()}
    parts = {key: to_save(part) for key, part in _parts(state)}
    values = {name: _values_item(record) for name, record in _records(state).items()}
    if not values and all([parts[key] is part for key, part in _parts(state)]):
        return state
    return list(parts.values()) if isinstance(state, list) else {**parts, **values}


@contextlib.contextmanager
def loading(state: StateDict, stored_names: StoredNames) -> Iterator[None]:
    """Give a state the form that was saved for the length of a block, and keep what it loads."""
    stand_ins = _StandIns(stored_names)
    stand_ins.put_into(state, "")
    try:
        yield
    finally:
        stand_ins.take_out_of(state)
    stand_ins.write_back()


class _StandIns:
    """The dicts that take the place of containers while a checkpoint fills them.

    Attributes:
        levels: By the id of each dict: itself, its container, and what it held before.
        values: Each state dict with non-tensor values, the name of their item, and their record.
    """

    def __init__(self, stored_names: StoredNames) -> None:
        self.stored_names = stored_names
        self.levels: dict[int, tuple[StateDict, Node, StateDict]] = {}
        self.values: list[tuple[StateDict, str, Record]] = []
        self.loaded: list[tuple[Record, Record]] = []

    def put_into(self, state: Value, prefix: str) -> None:
        """Replace the containers in a dict or list, and ask for the values of a state dict."""
        for key, part in _parts(state):
            node = as_child(part)
            # Earlier releases let torch pickle a tensorclass whole.
            if node is not None and f"{prefix}{key}" not in (self.stored_names() or ()):
                before = _entries(node)
                part = state[key] = dict(before)
                self.levels[id(part)] = part, node, before
            self.put_into(part, f"{prefix}{key}.")
        for name, record in _records(state).items():
            # They also lost the values of a state dict that was made before the call.
            if (names := self.stored_names()) is None or prefix + name in names:
                state[name] = _values_item(record)
                self.values.append((state, name, record))

    def take_out_of(self, state: Value) -> None:
        """Undo `put_into`. The places are looked up anew, since torch replaces each list."""
        for holder, name, record in self.values:
            self.loaded.append((record, holder.pop(name)[0]))
        self.values = []
        for key, part in _parts(state):
            self.take_out_of(part)
            if id(part) in self.levels:
                state[key] = self.levels[id(part)][1]

    def write_back(self) -> None:
        """Store all that did not go straight into a container's own tensors."""
        for record, values in self.loaded:
            record.update(values)
        for after, node, before in self.levels.values():
            is_live = unwrapped(node)._is_dense_
            for key, entry in after.items():
                is_tensor = isinstance(entry, Tensor)
                if entry is before[key] and (is_live or not is_tensor):
                    continue
                # torch replaces a tensor on the meta device, which there is no writing into.
                with torch.no_grad():
                    assign.Update(inplace=entry is before[key] or not is_tensor).run(
                        node, {key: entry}
                    )


def _entries(node: Node) -> StateDict:
    # An unset field counts, so that loading a value for it fails and is not skipped in silence.
    return {**node._read_all_(), **dict.fromkeys(node._unset_fields_())}


def _parts(state: object) -> list[tuple[Value, Value]]:
    """The items of a dict or list. Anything else has none, as torch saves it whole."""
    if isinstance(state, dict):
        return list(state.items())
    return list(enumerate(state)) if isinstance(state, list) else []


def _records(state: object) -> dict[str, Record]:
    """The records of a state dict that hold non-tensor values, by the name of their item."""
    records = getattr(state, "_metadata", {}) if isinstance(state, dict) else {}
    return {
        f"{level}.{VALUES_ITEM}".removeprefix("."): record
        for level, record in records.items()
        if SINGLE in record or PER_ROW in record
    }


def _values_item(record: Record) -> tuple[Record]:
    # In a tuple, which torch saves whole. It would take a dict apart.
    return ({kind: record.get(kind, {}) for kind in (SINGLE, PER_ROW)},)
