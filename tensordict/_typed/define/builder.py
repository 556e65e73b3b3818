"""Turning a class statement into a typed class: its schema, accessors and constructor."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from tensordict._core import deprecations
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._typed import attributes, hints, options
from tensordict._typed.base import Typed
from tensordict._typed.define import comparison, constructor, signature, typeguard_support
from tensordict._typed.define.fields import collect
from tensordict._typed.post_init import PostInit
from tensordict._typed.schema import Field, Schema
from tensordict._typed.versioning import ClassVersioning

# Any: a class is given its members one by one here.
Class: typing.TypeAlias = Any

_ROOT = "_is_root_"
_REPLACEABLE = ("data", "fields")
_PARAMS = {
    frozen: vars(dataclasses.make_dataclass("Params", [], frozen=frozen, eq=False))[
        "__dataclass_params__"
    ]
    for frozen in (False, True)
}


def split_options(
    cls: type, keywords: dict[str, Value], known: Collection[str]
) -> dict[str, Value]:
    """Take our options out of the class keywords. The rest must be meant for another base."""
    if not keywords:
        return {}
    others = [
        vars(base)["__init_subclass__"]
        for base in cls.__mro__[1:-1]
        if "__init_subclass__" in vars(base)
        if not (issubclass(base, Node) or base is typing.Generic)
    ]
    # Names as common as `order` and `init` go to another base that asks for them.
    asked = {name for hook in others for name in inspect.signature(hook.__func__).parameters}
    ours = set(known) - (asked & set(options.OF_DATACLASS))
    given = {name: keywords.pop(name) for name in list(keywords) if name in ours}
    if keywords and not others:
        raise options.unknown_option(cls.__name__, next(iter(keywords)), known)
    return given


def define(cls: Class, root: type[Typed], given: Mapping[str, Value]) -> None:
    """Give a subclass of `root` its schema, its field accessors and its constructor."""
    parents = [base._schema_ for base in cls.__bases__ if issubclass(base, Typed)]
    chosen = options.inherit([parent.options for parent in parents], given)
    if vars(cls).get(_ROOT):
        cls._schema_ = Schema(cls.__name__, chosen)
        return
    # The decorator defines a subclass a second time, when its body has been replaced.
    body = vars(cls)["_body_"] if "_body_" in vars(cls) else dict(vars(cls))
    cls._body_ = body
    if (
        cls._is_tensorclass_
        and chosen.frozen
        and not all(p.is_root or p.options.frozen for p in parents)
    ):
        raise TypeError("cannot inherit frozen dataclass from a non-frozen one")
    schema = Schema(cls.__name__, chosen, body)
    annotations = hints.own_annotations(cls)
    annotations.pop("__schema_version__", None)  # It belongs to the class, however annotated.
    if not cls._is_tensorclass_:
        annotations = {name: value for name, value in annotations.items() if name[0] != "_"}
    collect(cls, schema, annotations)
    for field in schema.fields.values():
        _check_field(cls, root, schema, field)
    cls._schema_ = schema
    _add_accessors(cls, schema)
    comparison.add_operators(cls, schema)
    _add_constructor(cls, schema, parents)
    cls.__dataclass_fields__ = {name: field.declared for name, field in schema.arguments.items()}
    cls.__dataclass_params__ = _PARAMS[chosen.frozen]
    if chosen.match_args and "__match_args__" not in body:
        declared = cls.__dataclass_fields__.values()
        positional = tuple([f.name for f in declared if f.init and not f.kw_only])
        cls.__match_args__ = positional  # type: ignore[misc]  # mypy takes it for a constant.
    cls._field_order_ = tuple(schema.fields)
    cls._versioning_ = ClassVersioning(cls)


def postpone(cls: Class, error: Exception) -> None:
    """Keep an error until the class is called. A decorator may yet bring a missing option."""

    def __init__(self: object, *args: object, **kwargs: object) -> None:
        raise error

    cls.__init__ = cls._postponed_ = __init__


def _check_field(cls: type[Typed], root: type[Typed], schema: Schema, field: Field) -> None:
    name, chosen = field.name, schema.options
    if len(name) > 2 and name[0] == name[-1] == "_":
        raise AttributeError(
            f"{schema.name} cannot have a field named {name!r}: names with an underscore at each "
            "end belong to the library. Rename it."
        )
    is_deprecated = hasattr(getattr(root, name, None), "__deprecated__")
    replaceable = is_deprecated or (cls._is_tensorclass_ and name in _REPLACEABLE)
    if hasattr(root, name) and not (chosen.shadow or replaceable):
        raise AttributeError(
            f"{schema.name} cannot have a field named {name!r}, which would hide the member of "
            f"{root.__name__} of that name. Rename it, or set shadow=True on the class."
        )
    if cls._is_tensorclass_ and chosen.tensor_only and not (field.hint.batched or field.problem):
        raise TypeError(
            f"tensor_only requires a tensor or a container in each annotation, but "
            f"{schema.name}.{name} is annotated {hints.show(field.hint.annotation)}."
        )
    if field.owner is cls:
        _warn_about_field(cls, schema, field)


def _warn_about_field(cls: type[Typed], schema: Schema, field: Field) -> None:
    owner, name, declared = schema.name, field.name, field.declared
    if not declared.compare:
        deprecations.ignored_field_option(owner, name, "compare=False", "== compares every field.")
    if schema.options.strict or not cls._is_tensorclass_:
        return
    if isinstance(field.default, (Tensor, Node)):
        deprecations.shared_default(owner, name)
    effect = (
        "__init__ still takes the field, by name or in order, unless the class has strict=True."
    )
    if not declared.init:
        deprecations.ignored_field_option(owner, name, "init=False", effect)
    if declared.kw_only and field.in_order:
        deprecations.ignored_field_option(owner, name, "kw_only=True", effect)


def _add_accessors(cls: Class, schema: Schema) -> None:
    direct = []
    for name, field in schema.fields.items():
        if field.owner is cls or not _is_users_property(getattr(cls, name, None)):
            setattr(cls, name, attributes.accessor(name, field.optional))
            direct.append(name)
    for name, field in schema.init_vars.items():
        if field.has_default and field.owner is cls:
            setattr(cls, name, field.default)  # dataclasses.replace() reads it.
    chosen = schema.options
    cls._direct_fields_ = frozenset(
        () if chosen.frozen or chosen.strict or chosen.autocast else direct
    )


def _is_users_property(member: object) -> bool:
    return isinstance(member, property) and not member.fget.__module__.startswith("tensordict.")


def _add_constructor(cls: Class, schema: Schema, parents: list[Schema]) -> None:
    post_init = None
    if cls._is_tensorclass_ and hasattr(cls, "__post_init__"):
        post_init = PostInit(cls, schema)
    cls._post_init_ = post_init
    may_be_uniform = any(field.problem or field.hint.uniform for field in schema.fields.values())
    merges_rows = schema.options.strict and may_be_uniform
    cls._finishes_ = bool(post_init or schema.options.frozen or merges_rows)
    custom = schema.body.get("__init__")
    if custom is not None:
        cls.__init__ = constructor.around_custom(cls, custom)
    elif not schema.options.init:
        cls.__init__ = constructor.inherited(cls)
        return
    elif not (parents[0].has_custom_init and parents[0].arguments == schema.arguments):
        cls.__init__ = signature.generate(cls)
        typeguard_support.watch(cls)
        return
    elif "__init__" in vars(cls):
        del cls.__init__
    schema.has_custom_init = True


def with_flags(cls: Class, item: object, known: Collection[str]) -> object:
    """Serve `cls[item]`, whose item is either flags or the arguments of a generic class."""
    items = item if isinstance(item, tuple) else (item,)
    if getattr(cls, "__parameters__", ()) and not all(
        isinstance(i, str) and i in known for i in items
    ):
        # Generic comes after every class of ours in the MRO.
        return super(Node, cls).__class_getitem__(item)  # pyright: ignore[reportAttributeAccessIssue]
    for flag in items:
        if not isinstance(flag, str) or flag not in known:
            raise options.unknown_option(cls.__name__, flag, known)
    return _flagged(cls, tuple(sorted(set(map(str, items)))))


@functools.cache
def _flagged(cls: Class, flags: tuple[str, ...]) -> type:
    namespace = {_ROOT: cls._schema_.is_root, "__module__": cls.__module__, "__doc__": cls.__doc__}
    name = f"{cls.__name__}[{', '.join(map(repr, flags))}]"
    return types.new_class(
        name, (cls,), dict.fromkeys(flags, True), lambda ns: ns.update(namespace)
    )


def init_of_root(instance: Typed, args: tuple[Value, ...], kwargs: dict[str, Value]) -> None:
    """Serve `super().__init__()` in a class whose parent has no fields."""
    layout = [kwargs.pop(name, None) for name in ("batch_size", "device", "names")]
    if args or kwargs or instance._source_ is None:
        raise NotImplementedError(
            "The base class has no fields to set. Declare them in a subclass, and in a custom "
            "__init__ assign them as attributes."
        )
    constructor.lay_out(instance, *layout)


def exempt_from_type_checks(root: type) -> None:
    """Keep the library's own annotations from tools that inspect a user's class.

    Each function is marked, because a mark on the class would pass to its subclasses.
    """
    for base in root.__mro__[:-1]:
        base.__annotations__ = {}  # `get_type_hints` is to give the fields and nothing else.
        for name, member in vars(base).items():
            if isinstance(member, property):
                functions: list[Callable[..., Any] | None] = [member.fget, member.fset, member.fdel]
            else:
                functions = [getattr(member, "__func__", member)]
            for function in functions:
                if inspect.isfunction(function) and name != "__init__":
                    function.__no_type_check__ = True  # type: ignore[attr-defined]  # As `typing.no_type_check` does.
