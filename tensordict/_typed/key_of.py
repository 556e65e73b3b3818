"""Keys written as attribute access, so that editors complete, rename and check them."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import TypeVar

from tensordict._core.errors import show_key
from tensordict._core.keys import unravel_key_to_tuple
from tensordict._core.node import Node
from tensordict._core.types import KeyPath
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.hints import Hint
from tensordict._typed.schema import Schema

T = TypeVar("T")


def key_of(cls: type[T], field: Callable[[T], object]) -> tuple[str, ...]:
    """Return the key of the field that a function reads.

    `key_of(Transition, lambda t: t.next.obs)` is `("next", "obs")`. A type checker reads the
    function, and so checks the key.

    Args:
        cls: A tensorclass or a `TypedTensorDict` class.
        field: Reads one field, at any depth. It may index a tensordict with a key on the way.
            It is called once, on a stand-in that holds no data.

    Raises:
        AttributeError: If the function reads something that is no field.
        TypeError: If it does anything but read a field.
    """
    if _schema_of(typing.get_origin(cls) or cls) is None:
        raise TypeError(
            f"key_of() takes a tensorclass or a TypedTensorDict class, but got {cls!r}."
        )
    if not callable(field):
        raise TypeError(f"key_of() takes a function, as in `lambda t: t.obs`, but got {field!r}.")
    result = field(typing.cast("T", _Recorder((), Hint(cls))))
    path = _state(result)[0] if type(result) is _Recorder else ()
    if not path:
        raise TypeError(
            "The function given to key_of() must return one field of its argument, as in "
            f"`lambda t: t.next.obs`, but it returned {result!r}."
        )
    return path


class _Recorder:
    """Stands for the value at a path, of which only the annotation is known."""

    def __init__(self, path: KeyPath, hint: Hint) -> None:
        self.state = (path, hint)

    # Not `__getattr__`: a field may have any name, that of this object's own attribute too.
    def __getattribute__(self, name: str) -> _Recorder:
        return _step(self, name, by_key=False)

    def __getitem__(self, key: object) -> _Recorder:
        names = unravel_key_to_tuple(key)
        if not names:
            raise TypeError(f"key_of() follows fields and keys, but got the index {key!r}.")
        recorder = self
        for name in names:
            recorder = _step(recorder, name, by_key=True)
        return recorder

    def __repr__(self) -> str:
        path = _state(self)[0]
        return f"<field {show_key(path)}>" if path else "<the argument itself>"


def _state(recorder: object) -> tuple[KeyPath, Hint]:
    state: tuple[KeyPath, Hint] = object.__getattribute__(recorder, "state")
    return state


def _schema_of(kind: object) -> Schema | None:
    return kind._schema_ if isinstance(kind, type) and issubclass(kind, Typed) else None


def _step(recorder: _Recorder, name: str, by_key: bool) -> _Recorder:
    """Go one level down, if any class that the annotation allows can have that entry."""
    path, hint = _state(recorder)
    kinds = [kind for option in hint.options if (kind := hints.class_of(option)) is not None]
    schemas = [schema for kind in kinds if (schema := _schema_of(kind)) is not None]
    for schema in schemas:
        if name in schema.fields:
            schema.retry()
            return _Recorder((*path, name), schema.fields[name].hint)
    is_open = any(issubclass(kind, Node) and _schema_of(kind) is None for kind in kinds)
    if hint.anything or (by_key and is_open):
        return _Recorder((*path, name), hints.ANYTHING)
    if schemas:
        raise schemas[0].unknown(name, "make a key for")
    raise AttributeError(
        f"Cannot make a key for {name!r} under {show_key(path)}, which is declared as "
        f"{hints.show(hint.annotation)} and has no fields."
        + (f" Write [{name!r}] for an entry of it." if is_open else "")
    )
