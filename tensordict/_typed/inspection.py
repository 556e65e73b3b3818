"""Questions about typed classes and their instances."""

from __future__ import annotations

from typing import TYPE_CHECKING, Never, TypeGuard, TypeVar, overload

from typing_extensions import TypeIs

from tensordict._api.collection import TensorCollection
from tensordict._core.entries import stacked
from tensordict._core.node import Node
from tensordict._tree import walk
from tensordict._typed.base import Typed
from tensordict._typed.schema import settle

if TYPE_CHECKING:
    from _tensordict_stubs.narrowing import SomeTensorClass
    from tensordict._typed.public import TensorClass

C = TypeVar("C", bound=TensorCollection)


# Only a value of type Any fits the first overload, and would otherwise be taken for a class.
@overload
def is_tensorclass(obj: Never) -> TypeGuard[SomeTensorClass]: ...  # pyright: ignore[reportOverlappingOverload]  # On purpose.
@overload
def is_tensorclass(obj: type) -> TypeIs[type[TensorClass]]: ...  # pyright: ignore[reportOverlappingOverload]  # A class is an object too.
@overload
def is_tensorclass(obj: object) -> TypeIs[TensorClass]: ...
def is_tensorclass(obj: object) -> bool:
    """Say whether an object is a tensorclass, or an instance of one."""
    return getattr(obj if isinstance(obj, type) else type(obj), "_is_tensorclass_", False) is True


def validate(obj: C) -> C:
    """Check a container, and those inside it, against the annotations of their classes.

    It makes the checks of `strict=True` on any class, and reads no stored tensor. Use it on
    results that are not checked as they are made, such as those of `apply`, `to` and `select`.

    Returns:
        `obj` itself.

    Raises:
        TypeError: If a required field is unset, a key is no field, or a value, dtype or shape
            does not suit its annotation.
    """
    if not isinstance(obj, Node):
        raise TypeError(f"validate() takes a container, but got a {type(obj).__name__}.")
    _validate(obj)
    return obj


def _validate(obj: Node) -> None:
    if isinstance(obj, Typed):
        settle(type(obj), True)
        if obj._is_tensorclass_ or obj._schema_.options.strict:
            obj._check_declared_()
        obj._check_complete_()
        obj._check_entries_()
    elif stacked.is_stack(obj):
        for member in stacked.members_of(obj):
            _validate(member)
        return
    for key in obj._keys_():
        child = walk.child_of(obj, key)
        if child is not None:
            _validate(child)
