"""Nested keys, and their flat form: a tuple of strings, called a path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensordict._core.errors import InvalidKeyError
from tensordict._core.types import KeyPath

KEY_SEPARATOR: str = "."
"""The default text between the parts of a flattened key."""

if TYPE_CHECKING:
    NestedKey: TypeAlias = "str | tuple[NestedKey, ...]"
    """A string, or a tuple of nested keys that leads into nested containers."""
else:
    # An alias cannot be given to isinstance, which run-time checkers and other libraries do.
    class _NestedKeyMeta(type):
        def __instancecheck__(cls, instance):
            return bool(unravel_key_to_tuple(instance))

    class NestedKey(metaclass=_NestedKeyMeta):
        """A string, or a tuple of nested keys that leads into nested containers."""


def unravel_key_to_tuple(key: object) -> KeyPath:
    """Flatten a nested key to a tuple of strings. Anything that is no key gives `()`."""
    if not isinstance(key, tuple):
        return (key,) if isinstance(key, str) else ()
    for part in key:
        if type(part) is not str:
            break
    else:
        return key if type(key) is tuple else tuple(key)
    path: KeyPath = ()
    for part in key:
        if isinstance(part, str):
            path += (part,)
        elif inner := unravel_key_to_tuple(part):
            path += inner
        else:
            return ()
    return path


def as_path(key: object) -> KeyPath:
    """Flatten a nested key, or raise if it is none."""
    if type(key) is str:
        return (key,)
    path = unravel_key_to_tuple(key)
    if not path:
        advice = " Write a nested key as a tuple, and several keys as separate arguments."
        raise InvalidKeyError(
            f"A key must be a string or a non-empty tuple of strings, but got {key!r}."
            + (advice if isinstance(key, list) else "")
        )
    return path


def as_key(path: KeyPath) -> str | KeyPath:
    """Shorten a path of one part to that string."""
    return path[0] if len(path) == 1 else path


# Any: the parts are strings, yet a list of results must go on to take any nested key.
def unravel_key(key: NestedKey) -> str | tuple[Any, ...]:
    """Return the shortest spelling of a key: `("a", ("b",))` is `("a", "b")`, `("a",)` is `"a"`."""
    if isinstance(key, str):
        return key
    path = unravel_key_to_tuple(key) if isinstance(key, tuple) else as_path(key)
    return path[0] if len(path) == 1 else path


def unravel_key_list(keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Apply `unravel_key` to each key."""
    return [key if type(key) is str else as_key(as_path(key)) for key in keys]


KeyTree: TypeAlias = "dict[str, KeyTree | None]"


def key_tree(keys: Iterable[NestedKey]) -> KeyTree:
    """Group keys by their first part. `None` marks an entry that is named as a whole."""
    root: KeyTree = {}
    for key in keys:
        if isinstance(key, str):
            root[key] = None
            continue
        path = unravel_key_to_tuple(key) or as_path(key)
        branch: KeyTree | None = root
        for part in path[:-1]:
            if branch is not None:
                branch = branch.setdefault(part, {})
        if branch is not None:
            branch[path[-1]] = None
    return root
