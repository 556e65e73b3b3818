"""`from_dataclass`: a tensorclass, or an instance of one, from a dataclass."""

from __future__ import annotations

import abc
import copyreg
import dataclasses
import functools
import inspect
import types
from typing import TYPE_CHECKING, Any, TypeVar, overload

from torch import Tensor

from tensordict._convert import objects
from tensordict._core import build, deprecations
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node, Route
from tensordict._core.types import DeviceLike, ShapeLike, Value
from tensordict._pickle import pickled_as
from tensordict._tree import resize
from tensordict._typed import options
from tensordict._typed.define.builder import Class
from tensordict._typed.tensorclass import TensorClass, TensorClassBase

if TYPE_CHECKING:
    from tensordict._typed import public

C = TypeVar("C", bound="public.TensorClass")
Made = TypeVar("Made", bound=TensorClassBase)

_PASSED_DOWN = ("autocast", "nocast", "frozen", "shadow", "strict")


@overload
def from_dataclass(
    obj: object,
    *,
    dest_cls: type[C],
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: ShapeLike | None = None,
    device: DeviceLike | None = None,
) -> C: ...
@overload
def from_dataclass(
    obj: object,
    *,
    dest_cls: type | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: ShapeLike | None = None,
    frozen: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    inplace: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    device: DeviceLike | None = None,
    strict: bool = False,
) -> Any: ...  # Any: the class is made at run time, and has the members of two.
def from_dataclass(
    obj: object,
    *,
    dest_cls: type | None = None,
    auto_batch_size: bool = False,
    batch_dims: int | None = None,
    batch_size: ShapeLike | None = None,
    frozen: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    inplace: bool = False,
    shadow: bool = False,
    tensor_only: bool = False,
    device: DeviceLike | None = None,
    strict: bool = False,
) -> Any:
    """Convert a dataclass to a tensorclass, or an instance of the one to an instance of the other.

    The new class is a subclass named `<name>_tc`, which keeps the methods that `TensorClass` does
    not have. The same dataclass and flags always give the same class.

    Args:
        obj: The dataclass or the instance, whose tensors are shared.
        dest_cls: For an instance, the tensorclass to build. The flags then have no effect.
        auto_batch_size: For an instance, take the longest batch size that the entries share.
        batch_dims: The most dimensions that `auto_batch_size` may find.
        batch_size: For an instance, the batch size.
        frozen: As for `TensorClass`.
        autocast: As for `TensorClass`.
        nocast: As for `TensorClass`.
        inplace: For a class, return `obj` itself, changed so that calling it builds tensorclasses.
        shadow: As for `TensorClass`.
        tensor_only: As for `TensorClass`.
        device: For an instance, the device to move the tensors to.
        strict: As for `TensorClass`.
    """
    if not dataclasses.is_dataclass(obj):
        raise TypeError(
            f"from_dataclass() takes a dataclass or an instance of one, but got {obj!r}."
        )
    is_type = isinstance(obj, type)
    cls: Class = obj if is_type else type(obj)
    if is_type and getattr(cls, "_is_tensorclass_", False):
        return obj
    if is_type or dest_cls is None:
        every = dict(tensor_only=tensor_only, autocast=autocast, nocast=nocast)
        every.update(frozen=frozen, shadow=shadow, strict=strict)
        flags = _compatible([name for name, value in every.items() if value], is_type)
        dest_cls = cls if issubclass(cls, TensorClass) and not flags else converted(cls, flags)
    if is_type:
        return _redirect(cls, dest_cls) if inplace else dest_cls
    if not issubclass(dest_cls, TensorClassBase):
        raise TypeError(f"dest_cls must be a tensorclass, but got {dest_cls.__name__}.")
    if auto_batch_size and batch_size is not None:
        raise TypeError("Pass batch_size or auto_batch_size, but not both.")
    if batch_dims is not None and not auto_batch_size:
        deprecations.warn(
            FutureWarning, "batch_dims has no effect here without auto_batch_size=True."
        )
    return _instance(obj, dest_cls, batch_size, device, auto_batch_size, batch_dims)


def _compatible(flags: list[str], is_type: bool) -> tuple[str, ...]:
    casting = [flag for flag in flags if flag in options.CASTING]
    if len(casting) > 1 and not is_type and "tensor_only" in casting:
        options.check_exclusive(options.Options(**dict.fromkeys(casting, True)))  # type: ignore[arg-type]  # They are all flags.
    if len(casting) > 1:
        deprecations.conflicting_options(casting, casting[0])
    return tuple([flag for flag in flags if flag not in casting[1:]])


def _instance(
    obj: Any,  # Any: an instance of any dataclass.
    cls: type[Made],
    batch_size: ShapeLike | None,
    device: DeviceLike | None,
    auto_batch_size: bool,
    batch_dims: int | None,
) -> Made:
    source = build.dense({}, as_shape(batch_size), as_device(device), None)
    shell, schema = cls._shell_(source), cls._schema_
    values = objects.dataclass_fields_of(obj)
    for name, field in schema.fields.items():
        if name in values:
            continue
        if not field.optional:
            raise TypeError(
                f"{type(obj).__name__} lacks the field {name!r}, which {schema.name} requires."
            )
        values[name] = field.initial(schema.options.strict)
    for name, value in values.items():
        entry = shell._admit_(name, _nested(shell, name, value), Route.SET)
        if entry is not None:
            source._bind_(name, entry)
    if auto_batch_size:
        resize.infer_batch_size(source, batch_dims)
    # The dataclass has run its `__post_init__` already, and a second run may not be harmless.
    return cls._take_in_(source, owned=True, post_init=not isinstance(obj, cls.__bases__[-1]))


def _nested(shell: TensorClassBase, name: str, value: Value) -> Value:
    """Convert a dataclass within a dataclass, so that its tensors follow the batch too."""
    field = shell._schema_.fields.get(name)
    if field is None or isinstance(value, (type, Node)) or not _holds_tensors(value):
        return value
    kind: Class = shell._nested_class_(field)
    if kind is None or not issubclass(kind, TensorClassBase):
        chosen = shell._schema_.options
        source: type = type(value)
        kind = converted(source, tuple([f for f in _PASSED_DOWN if getattr(chosen, f)]))
    return _instance(value, kind, shell._shape_, shell._device_, False, None)


def _holds_tensors(value: Value) -> bool:
    if not dataclasses.is_dataclass(value):
        return False
    values = objects.dataclass_fields_of(value).values()
    return any(
        isinstance(v, (Tensor, Node)) or (not isinstance(v, type) and _holds_tensors(v))
        for v in values
    )


class _Converted(abc.ABCMeta):
    """The type of the classes made here. No module holds them, so they pickle as a recipe."""


@pickled_as("dataclass_twin")
@functools.cache
def converted(cls: type, flags: tuple[str, ...]) -> type:
    """The tensorclass for a dataclass."""
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__, "_recipe_": (cls, flags)}
    namespace["__qualname__"] = f"{cls.__qualname__}_tc"
    bases = (cls,) if issubclass(cls, TensorClass) else (TensorClass, cls)
    # A dataclass runs `__post_init__` when it is constructed, and was not written to run it again.
    keywords = dict.fromkeys((*flags, "skip_post_init_on_rebuild"), True) | {
        "metaclass": _Converted
    }
    return types.new_class(
        f"{cls.__name__}_tc", bases, keywords, lambda body: body.update(namespace)
    )


def _reduce_class(cls: _Converted) -> Any:  # Any: pickle takes a name or a call.
    return (converted, vars(cls)["_recipe_"]) if "_recipe_" in vars(cls) else cls.__qualname__


def _redirect(cls: Class, made: Class) -> Class:
    """Python cannot add a base to a class, so let it hand its work to the subclass."""
    cls.__new__ = staticmethod(
        lambda kind, *args, **kwargs: object.__new__(made if kind is cls else kind)
    )
    cls._is_tensorclass_ = True
    for name, member in inspect.getmembers(made, inspect.ismethod):
        if name[0] != "_" and not hasattr(cls, name):
            setattr(cls, name, member)
    return cls


copyreg.pickle(_Converted, _reduce_class)
objects.as_tensorclass = from_dataclass
