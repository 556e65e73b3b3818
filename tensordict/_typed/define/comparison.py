"""The operators and the hash of a typed class, as its options and its body decide them."""

from __future__ import annotations

import operator
import typing
from collections.abc import Callable
from typing import Any

from tensordict._api.collection import TensorCollection
from tensordict._core.node import unwrapped
from tensordict._typed.base import Typed
from tensordict._typed.define import declarations
from tensordict._typed.schema import Schema

_ORDER = {
    "__lt__": operator.lt,
    "__le__": operator.le,
    "__gt__": operator.gt,
    "__ge__": operator.ge,
}


def add_operators(cls: type[Typed], schema: Schema) -> None:
    """Give a class its `==` and repr, and the comparisons and the hash that its options ask for."""
    _keep_out_dataclass_methods(cls)
    options = schema.options
    if options.eq:
        _give_truth(cls)
    for name, compare in _ORDER.items() if options.order else ():
        if name in schema.body:
            raise TypeError(f"{schema.name} has order=True, and so cannot define {name} itself.")
        setattr(cls, name, _ordering(compare))
    is_hashable = options.unsafe_hash or (options.frozen and cls._is_tensorclass_)
    if is_hashable and vars(cls).get("__hash__") is None:
        cls.__hash__ = _hash_fields  # type: ignore[method-assign]  # As a dataclass is given it.


def _give_truth(cls: type[Typed]) -> None:
    """Serve `eq=True`, under which pyright takes `==` for a bool and the others for a container.

    It stays a container, which has a truth value: whether every element is equal.
    """
    for name, method in (("__eq__", _equal), ("__ne__", _unequal), ("__bool__", _truth)):
        if getattr(cls, name) is getattr(TensorCollection, name):  # Else it is the user's own.
            setattr(cls, name, method)


@typing.no_type_check
def _equal(self, other):
    return _with_verdict(TensorCollection.__eq__(self, other), TensorCollection.all)


@typing.no_type_check
def _unequal(self, other):
    return _with_verdict(TensorCollection.__ne__(self, other), TensorCollection.any)


@typing.no_type_check
def _truth(self):
    verdict = vars(self).get("_verdict_")
    return TensorCollection.__bool__(self) if verdict is None else bool(verdict(self))


def _with_verdict(result: object, verdict: Callable[[TensorCollection], object]) -> object:
    if isinstance(result, Typed):
        vars(result)["_verdict_"] = verdict
    return result


def _keep_out_dataclass_methods(cls: type) -> None:
    """Keep out the `==` and repr of `@dataclass`, on a base or on this class itself.

    That decorator leaves alone what a class has of its own.
    """
    for name in ("__eq__", "__repr__"):
        for base in cls.__mro__:
            member = vars(base).get("_body_", vars(base)).get(name)
            if member is not None and not declarations.made_by_dataclass(member):
                setattr(cls, name, member)
                break


# Any: fields have any type.
def _ordering(compare: Callable[[Any, Any], object]) -> Callable[[Typed, object], object]:
    """Compare the fields in order, as tuples are compared. That takes one element in a tensor."""

    @typing.no_type_check
    def method(self: Typed, other: object) -> object:
        if type(other) is not type(self):
            return NotImplemented
        names = [name for name, field in self._schema_.fields.items() if field.declared.compare]
        return bool(compare(*[[getattr(side, name) for name in names] for side in (self, other)]))

    return typing.cast("Callable[[Typed, object], object]", method)


@typing.no_type_check
def _hash_fields(self: Typed) -> int:
    """Equal for instances that hold the same tensors, as a tensor's hash is its identity."""
    entries = self._entries_
    held = entries.items() if type(entries) is dict else [("", unwrapped(self))]
    return hash(frozenset([(key, id(entry)) for key, entry in held]))
