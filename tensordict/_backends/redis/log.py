"""The changes of a store since its manifest was written, so that none has to write all of that.

Each transaction adds one JSON step: the token of the layout before it, the token after it, and its
changes. Another handle catches up by reading the steps that it has missed.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensordict._backends.catalog import Group, Leaf, take_header
from tensordict._core.types import KeyPath
from tensordict._io.values import Json, parse_json

KEY = "__changes__"

Change: TypeAlias = tuple[str, KeyPath, Json]
"""What happens to a path: a "group" header, more "keys", a "leaf" as stored, or "removal"."""

_SHORT_MANIFEST = 4096  # Up to this many bytes, it is written anew at each change.


class LogState(NamedTuple):
    """The steps that a log has, and the bytes that it may still take before it is folded in."""

    length: int = 0
    room: int = 0

    @classmethod
    def beside(cls, manifest_size: int) -> LogState:
        """An empty log, which may grow as long as its manifest."""
        return cls(0, manifest_size if manifest_size > _SHORT_MANIFEST else 0)

    def after(self, steps: Sequence[bytes | str]) -> LogState:
        """With these steps added."""
        return LogState(self.length + len(steps), self.room - sum(map(len, steps)))


def step(before: str, after: str, changes: Sequence[Change]) -> str:
    """One item of the log."""
    return json.dumps([before, after, changes])


def changes_in(steps: Iterable[bytes], where: str) -> list[Change]:
    """The changes of some steps, in order."""
    parsed = [parse_json(text, where)[2] for text in steps]
    return [(event, tuple(path), data) for changes in parsed for event, path, data in changes]


def leads(steps: Sequence[bytes], before: str, after: str, where: str) -> bool:
    """Whether the steps are all that happened between two layouts."""
    for text in steps:
        start, end, _ = parse_json(text, where)
        if start != before:
            return False
        before = end
    return bool(steps) and before == after


def headers_after(groups: Iterable[Json], changes: Iterable[Change]) -> list[tuple[KeyPath, Json]]:
    """The header of each group of a manifest, parents first, with the changes made."""
    headers = {tuple(path): header for path, header in groups}
    for event, path, data in changes:
        if event == "group":
            headers[path] = data
        elif event == "keys":
            headers[path]["keys"] += data
        elif event == "removal":
            headers.pop(path, None)
    return sorted(headers.items(), key=lambda item: len(item[0]))


def groups_after(
    root: Group,
    changes: Iterable[Change],
    leaf_at: Callable[[KeyPath, Json, Group], Leaf],
    where: str,
) -> dict[KeyPath, Group]:
    """Copies of the root and of the other groups that the changes touch, with the changes made."""
    copies: dict[KeyPath, Group] = {(): dataclasses.replace(root, entries=root.entries.copy())}

    def copy_of(path: KeyPath) -> Group:
        if path not in copies:
            entries = copy_of(path[:-1]).entries
            old = entries.get(path[-1])
            old = old if isinstance(old, Group) else Group()
            entries[path[-1]] = copies[path] = dataclasses.replace(old, entries=old.entries.copy())
        return copies[path]

    for event, path, data in changes:
        if event == "group":
            take_header(copy_of(path), Group.from_header(data, where), data["keys"])
        elif event == "keys":
            entries = copy_of(path).entries
            entries.update({key: entries.pop(key) for key in data})
        elif event == "leaf":
            parent = copy_of(path[:-1])
            parent.entries[path[-1]] = leaf_at(path, data, parent)
        else:
            del copy_of(path[:-1]).entries[path[-1]]
            copies.pop(path, None)
    return copies
