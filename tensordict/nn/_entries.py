"""How modules read their inputs from a container and write their outputs to one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core import build
from tensordict._core.errors import listing, show_key, suggestion
from tensordict._core.keys import NestedKey, as_key, as_path, unravel_key_to_tuple
from tensordict._core.node import Node, Plan, Reason, Route
from tensordict._core.types import NO_DEFAULT, Value
from tensordict._tree import linked, walk
from tensordict._tree.write import assign

Keys: TypeAlias = "NestedKey | Sequence[NestedKey]"
"""A list of keys, or one key. A tuple is one nested key."""

# Any: it lets a subclass assign a `list[str]` or define a property, and reads are still checked.
KeyList: TypeAlias = list[NestedKey] | Any
"""The `in_keys` or `out_keys` of a module."""

Inplace: TypeAlias = bool | Literal["empty"] | None

IGNORED = "_"
"""The output key of a value that is not written."""


def key_list(keys: Keys, parameter: str) -> list[NestedKey]:
    """Check an argument that gives one key or several, and spell each in its shortest form."""
    given: object = [keys] if isinstance(keys, (str, tuple)) and keys != () else keys
    paths = [unravel_key_to_tuple(key) for key in given] if isinstance(given, Iterable) else [()]
    if not all(paths) or isinstance(given, (set, frozenset)):
        raise ValueError(
            f"{parameter} must be a key or a list of keys, where a key is a string or a tuple of "
            f"strings, but got {keys!r}."
        )
    return [as_key(path) for path in paths]


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    """The key beside `key` whose last part ends in `suffix`."""
    path = as_path(key)
    return as_key((*path[:-1], path[-1] + suffix))


def read(node: Node, key: NestedKey, default: Value = NO_DEFAULT) -> Value:
    """What `node[key]` gives, or `default` if there is no such entry."""
    path = (key,) if type(key) is str else as_path(key)
    holder = node if len(path) == 1 else walk.owner_of(node, path)
    if holder is not None:
        entry = holder._entries_.get(path[-1])
        if entry is not None:
            return linked.unwrap(holder, path[-1], entry)
    if default is not NO_DEFAULT:
        return default
    if holder is not None and path[-1] in holder._unset_fields_():
        return None
    raise walk.not_found(node, path)


def read_all(node: Node, keys: Iterable[NestedKey], default: Value = NO_DEFAULT) -> list[Value]:
    """`read` for each key, with a shortcut for the tensors of a `TensorDict`."""
    values = []
    for key in keys:
        entry: Value = node
        parts: Value = key if type(key) is tuple else (key,)  # One that nests is no entry's key.
        for part in parts:
            entry = entry._entries_.get(part) if type(entry) is TensorDict else None
        values.append(entry if type(entry) is Tensor else read(node, key, default))
    return values


def write(node: Node, keys: Sequence[NestedKey], values: Sequence[Value]) -> None:
    """Set one value at each key. If any of them is refused, none is written."""
    # The short path: plain tensors that fit dense containers which are there already.
    stores = []
    for key, value in zip(keys, values, strict=True):
        holder: Value = node
        last: Value = key
        if type(key) is tuple and type(node) is TensorDict:
            holder, last = walk.owner_of(node, last), key[-1]
        plain = type(value) is Tensor and type(holder) is TensorDict and type(last) is str
        if not plain or key == IGNORED or not holder._takes_(last, value):
            return _write_checked(node, keys, values)
        stores.append((holder._entries_, last, value))
    for entries, last, value in stores:
        entries[last] = value
    return None


def _write_checked(node: Node, keys: Sequence[NestedKey], values: Sequence[Value]) -> None:
    plan: Plan = []
    later = []
    for key, value in zip(keys, values, strict=True):
        if key == IGNORED:
            continue
        path = (key,) if isinstance(key, str) else as_path(key)
        if plan and len(path) > 1 and walk.owner_of(node, path) is None:
            # An earlier output may create the same parent, so this one is only checked for now.
            assign.plan_set([], node, path, value, Route.SET)
            later.append((path, value))
        else:
            assign.plan_set(plan, node, path, value, Route.SET)
    node._commit_(plan)
    for path, value in later:
        assign.set_entry(node, path, value)


def check_inplace(inplace: object) -> None:
    """Raise unless this is a value of the `inplace` option."""
    if inplace not in (True, False, None, "empty"):
        raise ValueError(f"inplace must be True, False, 'empty' or None, but got {inplace!r}.")


def new_destination(source: Node, inplace: Inplace) -> Node:
    """The container for the outputs of a module that does not write into its input."""
    if inplace != "empty":
        return build.dense({}, (), None, None)
    empty = build.dense({}, source._shape_, source._device_, source._names_)
    return source._wrap_(empty, Reason.SHELL)


def describe(module: object, in_keys: Sequence[NestedKey], out_keys: Sequence[NestedKey]) -> str:
    """Name a module in one line, for a message."""
    return f"{type(module).__name__}(in_keys={list(in_keys)}, out_keys={list(out_keys)})"


def absent(node: Node, keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Those of the keys that have no entry."""
    return [key for key in keys if not walk.has(node, as_path(key))]


def missing_inputs(module: str, node: Node, missing: Sequence[NestedKey]) -> str:
    """Say which inputs a module lacks, and which keys it was given."""
    paths = [path for path, _, _ in walk.listed(node, True, True, walk.is_leaf_nontensor)]
    wanted = [as_path(key) for key in missing]
    present = listing(".".join(path) for path in paths)
    first = wanted[0]
    elsewhere = [path for path in paths if first[-1] in (path[-1], ".".join(path))]
    beside = [path[-1] for path in paths if path[:-1] == first[:-1]]
    return (
        f"{module} needs {', '.join(map(show_key, wanted))}, but its input, a "
        f"{type(node).__name__}, has the keys {present}."
        + (
            f" Did you mean {show_key(elsewhere[0])}?"
            if elsewhere
            else suggestion(first[-1], beside)
        )
    )
