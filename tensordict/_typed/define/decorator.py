"""`@tensorclass`: a tensorclass made from a class that exists already."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, dataclass_transform, overload

from tensordict._core.types import CastFilter, Value
from tensordict._typed import hints
from tensordict._typed.define.builder import Class
from tensordict._typed.define.declarations import made_by_dataclass
from tensordict._typed.tensorclass import TensorClass

T = TypeVar("T")


# No annotation can say "the same class, with one more base". The mypy plugin adds the base.
@overload
@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, dataclasses.Field))
def tensorclass(
    cls: type[T],
    /,
    *,
    autocast: bool = False,
    frozen: bool = False,
    nocast: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    skip_post_init_on_rebuild: bool = False,
    cast_filter: CastFilter | None = None,
    kw_only: bool = False,
    strict: bool = False,
) -> type[T]: ...
@overload
def tensorclass(
    *,
    autocast: bool = False,
    frozen: bool = False,
    nocast: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    skip_post_init_on_rebuild: bool = False,
    cast_filter: CastFilter | None = None,
    kw_only: bool = False,
    strict: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def tensorclass(
    cls: type[T] | None = None,
    /,
    *,
    autocast: bool = False,
    frozen: bool = False,
    nocast: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    skip_post_init_on_rebuild: bool = False,
    cast_filter: CastFilter | None = None,
    kw_only: bool = False,
    strict: bool = False,
) -> type[T] | Callable[[type[T]], type[T]]:
    """Make a class a tensorclass, as if it had been written as a subclass of `TensorClass`.

    Use it bare or with options, which are those of `TensorClass`. Prefer subclassing in new code,
    which type checkers understand without a plugin.
    """
    every = dict(
        autocast=autocast,
        frozen=frozen,
        nocast=nocast,
        shadow=shadow,
        tensor_only=tensor_only,
        skip_post_init_on_rebuild=skip_post_init_on_rebuild,
        cast_filter=cast_filter,
        kw_only=kw_only,
        strict=strict,
    )
    given = {name: value for name, value in every.items() if value}

    def decorate(cls: Class) -> Class:
        if not isinstance(cls, type):
            raise TypeError(f"@tensorclass decorates a class, but got {cls!r}.")
        if not issubclass(cls, TensorClass):
            return _recreate(cls, given)
        if given or "_postponed_" in vars(cls):
            cls._define_({**vars(cls).get("_given_", {}), **given})
        return cls

    return decorate if cls is None else decorate(cls)


def _recreate(cls: Class, given: Mapping[str, Value]) -> type:
    """Python cannot add a base to a class, so make it again, with the same body."""
    namespace = {name: value for name, value in vars(cls).items() if not _is_generated(name, value)}
    if "__dataclass_fields__" in vars(cls):
        own = hints.own_annotations(cls)
        namespace.update(
            {
                n: f
                for n, f in cls.__dataclass_fields__.items()
                if n in own and f in dataclasses.fields(cls)
            }
        )
        given = {"frozen": cls.__dataclass_params__.frozen, **given}
        if namespace.get("__hash__", True) is None:
            del namespace["__hash__"]
    namespace.update(__qualname__=cls.__qualname__, _decorated_=True)
    namespace["__annotations__"] = hints.own_annotations(cls)
    # A dataclass base comes after ours, so that none of its generated methods wins.
    bases = [base for base in cls.__bases__ if base is not object]
    late = [base for base in bases if dataclasses.is_dataclass(base) or base is typing.Generic]
    ordered = (*[base for base in bases if base not in late], TensorClass, *late)
    made = types.new_class(cls.__name__, ordered, dict(given), lambda body: body.update(namespace))
    for cell in _class_cells(namespace):
        if cell.cell_contents is cls:
            cell.cell_contents = made  # What `super()` reads.
    return made


def _is_generated(name: str, value: object) -> bool:
    """Whether Python or `@dataclass` put this member into a class."""
    if name.startswith(("__dataclass_", "_abc_")) or name in (
        "__slots__",
        "__match_args__",
        "__annotate_func__",
        "__annotations_cache__",
    ):
        return True
    if isinstance(value, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return True
    return name.startswith("__") and made_by_dataclass(value)


def _class_cells(namespace: Mapping[str, object]) -> Iterator[types.CellType]:
    for member in namespace.values():
        parts = [
            getattr(member, name, None) for name in ("fget", "fset", "fdel", "__func__", "func")
        ]
        for part in (member, *parts):
            function = inspect.unwrap(part) if inspect.isfunction(part) else None
            if inspect.isfunction(function) and "__class__" in function.__code__.co_freevars:
                yield (function.__closure__ or ())[function.__code__.co_freevars.index("__class__")]
