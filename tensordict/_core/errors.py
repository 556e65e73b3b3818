"""Exceptions, and the messages that several operations share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from tensordict._core.types import KeyPath

MAX_DEPTH = 100
"""How many containers may lie below a root. Every operation recurses, within Python's limit."""

_MAX_LISTED_KEYS = 30


# Programs written for PyPI's tensordict catch a different built-in for the same mistake,
# depending on the method. These classes answer to each of them.
class DimensionError(IndexError, RuntimeError, ValueError):
    """A dimension or a size does not suit the batch size."""


class InvalidKeyError(KeyError, TypeError, RuntimeError):
    """Something that is no string, or tuple of strings, was used as a key."""


class KeyMismatchError(KeyError, RuntimeError):
    """Containers that must have the same keys do not."""

    def __str__(self) -> str:
        # KeyError would put quotes around the text, whose first words TorchRL matches.
        return BaseException.__str__(self)


class LeafInTheWayError(KeyError, ValueError):
    """A nested key leads through an entry that is no container."""


class ArgumentError(TypeError, ValueError):
    """An argument is of a kind that the function does not take."""


class UnknownFieldError(AttributeError, ValueError, TypeError):
    """A typed container was given a name that its class does not declare."""


def show_key(key: str | KeyPath) -> str:
    """Spell a key as a user would write it."""
    return repr(key[0] if isinstance(key, tuple) and len(key) == 1 else key)


def show_place(path: KeyPath) -> str:
    """Where in a tree something is, for a message. At the root, nothing."""
    return f" at key {show_key(path)}" if path else ""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listing(keys: Iterable[str]) -> str:
    """List keys in order, cut short if there are many."""
    ordered = sorted(keys)
    hidden = len(ordered) - _MAX_LISTED_KEYS
    return f"{ordered[:_MAX_LISTED_KEYS]}" + (f" and {hidden} more" if hidden > 0 else "")


def missing_key(
    key: str, owner: str, present: Iterable[str], under: KeyPath = (), hint: str = ""
) -> KeyError:
    """The error for a key that a container, found at `under`, lacks."""
    known = list(present)
    place = f" under {show_key(under)}" if under else ""
    return KeyError(
        f"key {key!r} not found{place} in {owner} with keys {listing(known)}."
        + (hint or suggestion(key, known))
    )


def batch_mismatch(
    key: str | KeyPath, expected: Sequence[int], found: Sequence[int]
) -> RuntimeError:
    """The error for a value whose shape does not start with the batch size."""
    error = RuntimeError(
        f"batch dimension mismatch for key {show_key(key)}: its shape must start with the batch "
        f"size {list(expected)}, but it is {list(found)}. Correct the batch size, reshape the "
        "value, or wrap it in UnbatchedTensor or NonTensorData if it belongs to the whole batch."
    )
    vars(error)["key_path"] = key if isinstance(key, tuple) else (key,)
    return error


def wrong_shape(path: KeyPath, found: Sequence[int], expected: Sequence[int]) -> DimensionError:
    """The error for a value that does not fit the rows that it is written into."""
    return DimensionError(
        f"Cannot write a value of shape {list(found)} at key {show_key(path)}: expected shape "
        f"{list(expected)}."
    )


def place_under(error: RuntimeError, keys: KeyPath, advice: str = "") -> None:
    """Let a `batch_mismatch` name its entry as a container further up knows it."""
    if path := vars(error).get("key_path"):
        whole = vars(error)["key_path"] = (*keys, *path)
        error.args = (str(error).replace(show_key(path), show_key(whole), 1) + advice,)


def locked(keys: Iterable[str]) -> RuntimeError:
    """The error for adding, replacing or removing entries of a locked container."""
    return RuntimeError(
        f"Cannot modify locked TensorDict: {listing(keys)} cannot be added, replaced or removed. "
        "Write into an existing entry with set_(), or call unlock_() first."
    )


def too_deep(key: str) -> ValueError:
    """The error for nesting beyond `MAX_DEPTH`."""
    return ValueError(
        f"Key {key!r} would nest containers more than {MAX_DEPTH} levels deep, which is the "
        "limit. A dict that holds itself has the same effect."
    )
