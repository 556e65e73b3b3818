"""Reading and assigning the attributes of a typed container."""

from __future__ import annotations

import functools
import typing

from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core import errors
from tensordict._core.entries.stacked import is_stack
from tensordict._core.layout import starts_with
from tensordict._core.node import Route, unwrapped
from tensordict._core.types import Value
from tensordict._tree.write import assign, coerce
from tensordict._typed.base import Typed
from tensordict._typed.errors import ReadOnlyError
from tensordict._typed.overlay import growing, stored_behind

# Members of a file, a server or a lazy stack, which programs use on the class that wraps it.
_OF_STORAGE = ("close", "clear_redis", "td_id", "_td_id", "stack_dim", "tensordicts")


def accessor(name: str, optional: bool) -> property:
    """The property of a field. Subscripting is the quicker read, unless the key is missing."""

    def read(self: Typed) -> Value:
        try:
            entry = self._source_._entries_[name]
        except KeyError:  # The field is unset, unless a backend has more to say.
            return read_optional(self)
        if type(entry) is Tensor or isinstance(entry, Typed):
            return entry
        return self._field_value_(name, entry)

    def read_optional(self: Typed) -> Value:
        entry = self._source_._entries_.get(name)
        return entry if type(entry) is Tensor else self._field_value_(name, entry)

    def write(self: Typed, value: Value) -> None:
        self._assign_field_(name, value)

    def delete(self: Typed) -> None:
        assign.delete(self, (name,))

    exempt = typing.no_type_check
    getter = read_optional if optional else read
    return property(exempt(getter), exempt(write), exempt(delete), f"The field `{name}`.")


def set_attribute(self: Typed, name: str, value: Value) -> None:
    """Serve `__setattr__`. A field without checks of its own, in a dense source, needs no plan."""
    source = self._source_
    if name not in type(self)._direct_fields_ or type(source) is not TensorDict or source._locked_:
        return self._set_attribute_(name, value)
    if type(value) is Tensor and source._device_ is None:
        shape = source._shape_
        try:  # `starts_with` is spelt out for one dimension, to save the call.
            if value.shape[0] == shape[0] if len(shape) == 1 else starts_with(value, shape):
                source._entries_[name] = value
                return None
        except (IndexError, RuntimeError):
            pass  # The general path says what is wrong.
    if type(value) is TensorDict:  # No class converts it.
        return source._bind_(name, coerce.fit_child(source, name, value))
    return source._change_({name: self._admit_(name, value, Route.SET)})


def has_custom_setattr(cls: type) -> bool:
    """Say whether the user has replaced `__setattr__`."""
    found: object = cls.__setattr__
    return found is not set_attribute


def set_member(instance: Typed, name: str, value: Value, private: bool) -> None:
    """Assign an attribute that needs more than a place in the entries."""
    member = getattr(type(instance), name, None)
    if not (private or isinstance(member, property) or hasattr(type(member), "__set__")):
        raise instance._schema_.unknown(name)
    if name == "device" and isinstance(member, property) and member.fset is None:
        raise ReadOnlyError(f"The device of a {type(instance).__name__} is fixed. Use to(device).")
    object.__setattr__(instance, name, value)


def missing_attribute(instance: Typed, name: str) -> Value:
    """Serve `__getattr__`: a key that is stored without being a field, or else an error."""
    cls = type(instance)
    if hasattr(cls, name):  # A property raised AttributeError. Let it say why.
        return object.__getattribute__(instance, name)
    if name in _OF_STORAGE and instance._source_ is not None:
        for store in (unwrapped(instance), stored_behind(instance)):
            if hasattr(store, name):
                return getattr(store, name)
    if name in ("append", "insert") and is_stack(instance):
        return functools.partial(_add_member, instance, name)
    if name[:1] == "_":
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if cls._is_tensorclass_ and instance._source_ is not None and name in instance._keys_():
        return instance._present_(name, instance._read_(name), None)
    raise AttributeError(_Misspelt(cls, name))


def _add_member(stack: Typed, method: str, *arguments: Value) -> None:
    """Call a method of the lazy stack behind an instance, whose members have no class."""
    *position, member = arguments
    getattr(growing(stack), method)(*position, unwrapped(stack._ingest_(member)))


class _Misspelt:
    """A message that is worked out when it is read, which keeps `hasattr` cheap."""

    def __init__(self, cls: type[Typed], name: str) -> None:
        self.cls, self.name = cls, name

    def __str__(self) -> str:
        schema = self.cls._schema_
        # Among hundreds of methods something is always close, so ask for the same start too.
        members = [member for member in dir(self.cls) if member[:1] == self.name[:1]]
        hint = schema.suggestion(self.name) or errors.suggestion(self.name, members)
        return (
            f"{self.cls.__name__!r} object has no attribute or field {self.name!r}.{hint} Its "
            f"fields are {errors.listing(schema.fields)}."
        )

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)
