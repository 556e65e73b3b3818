"""Reading annotations: resolving their names, and what they say about storing a value."""

from __future__ import annotations

import collections.abc
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar
from typing import Annotated, Any, ClassVar, Final, NotRequired, Required, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from tensordict._core.node import Node
from tensordict._typed.per_row import PerRow

# Anything may be written after a colon.
Annotation: TypeAlias = Any
Namespace: TypeAlias = dict[str, Any]

_LISTS = (collections.abc.Sequence, np.ndarray)
_ALIASES = (TypeAliasType, getattr(typing, "TypeAliasType", TypeAliasType))
_MARKS = {"ClassVar": ClassVar, "InitVar": InitVar, "KW_ONLY": KW_ONLY, "NotRequired": NotRequired}
_QUALIFIERS = (Annotated, Final, NotRequired, Required)


def origin_of(annotation: Annotation) -> Annotation:
    """`typing.get_origin`, whose overloads mislead checkers about an argument of unknown type."""
    return typing.get_origin(annotation)


def own_annotations(cls: type) -> dict[str, Annotation]:
    """The annotations in the body of a class, with undefined names left as references."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    else:
        return inspect.get_annotations(cls)


def evaluate(annotation: Annotation, module: Namespace, local: Mapping[str, object]) -> Annotation:
    """Replace the strings and forward references in an annotation with what they name."""
    if isinstance(annotation, type):
        return annotation
    # Only in a class may an annotation be `Final`.
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    return typing.get_type_hints(holder, module, dict(local), include_extras=True)["field"]


def alternatives(annotation: Annotation) -> list[Annotation]:
    """The types that an annotation allows, with unions, aliases and qualifiers opened up."""
    if type(annotation) is type:
        return [annotation]
    if is_shaped(annotation) and annotation.array_type is types.NoneType:
        return [types.NoneType]  # jaxtyping spreads `Shaped[Step | None, "b"]` over the union.
    origin, arguments = origin_of(annotation), typing.get_args(annotation)
    if origin is typing.Union or origin is types.UnionType:
        return [option for member in arguments for option in alternatives(member)]
    if origin in _QUALIFIERS:
        return alternatives(arguments[0])
    if isinstance(annotation, TypeVar):
        limits = annotation.__constraints__ or (annotation.__bound__ or Any,)
        return [option for limit in limits for option in alternatives(limit)]
    if isinstance(annotation, typing.NewType):
        return alternatives(annotation.__supertype__)
    if isinstance(origin or annotation, _ALIASES):
        return alternatives(annotation.__value__)
    return [types.NoneType if annotation is None else annotation]


def specialised(annotation: Annotation, arguments: Mapping[object, Annotation]) -> Annotation:
    """An annotation with type variables replaced by the arguments that a subclass gave them."""
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    is_class = origin_of(annotation) is None  # A bare generic class has variables of its own.
    variables = () if is_class else getattr(annotation, "__parameters__", ())
    if not any(variable in arguments for variable in variables):
        return annotation
    return annotation[tuple([arguments.get(variable, variable) for variable in variables])]


def unqualified(annotation: Annotation) -> Annotation:
    """An annotation without the marks that only a field may carry, such as `NotRequired`."""
    while not isinstance(annotation, type) and origin_of(annotation) in (
        Final,
        NotRequired,
        Required,
    ):
        annotation = typing.get_args(annotation)[0]
    return annotation


def class_of(option: Annotation) -> type | None:
    """The class behind one alternative, if it has one. A jaxtyping array gives its array type."""
    if is_shaped(option):
        option = alternatives(option.array_type)[0]
    kind = Tensor if is_legacy_tensor(option) else origin_of(option) or option
    return kind if isinstance(kind, type) and kind is not Any else None


def is_legacy_tensor(option: Annotation) -> bool:
    """Say whether this is a class such as `torch.LongTensor`. Only checkers see a subclass."""
    return type(option) is type(torch.LongTensor)


def is_shaped(option: Annotation) -> bool:
    """Say whether this is a jaxtyping array annotation, without importing jaxtyping."""
    return isinstance(option, type) and hasattr(option, "dim_str") and hasattr(option, "array_type")


def head_of(annotation: Annotation, module: Namespace) -> Annotation:
    """What stands before the brackets of an annotation, even if the rest does not resolve."""
    if isinstance(annotation, type):
        return annotation
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):
        head = origin_of(annotation) or annotation
        return head_of(typing.get_args(annotation)[0], module) if head is Annotated else head
    name = text.partition("[")[0].strip("'\" ")
    return _MARKS.get(name.rpartition(".")[2]) or module.get(name)


def show(annotation: Annotation) -> str:
    """Spell an annotation for a message."""
    text = annotation.__name__ if isinstance(annotation, type) else repr(annotation)
    for prefix in ("jaxtyping.", "typing.", f"{PerRow.__module__}."):
        text = text.replace(prefix, "")
    return text


class Hint:
    """What a resolved annotation says about storing and reading a field.

    Attributes:
        options: Its alternatives.
        anything: Whether it allows every value.
        nullable: Whether it allows None.
        number: Whether it allows Python numbers and nothing else but None.
        tensor: Whether it allows a tensor.
        batched: Whether it allows tensors or containers and nothing else but None.
        mapping: Whether it asks for a mapping that is no container.
        per_row: Whether it allows a `PerRow`.
        holds_lists: Whether the object in one row may be a list, and so is not a further dimension.
        uniform: Whether it promises one Python object for the whole batch.
        container: The one container class that it allows, if there is just one.
        exact: The class that it names, unless it is a union.
    """

    def __init__(self, annotation: Annotation, owner: type | None = None) -> None:
        self.annotation = annotation
        self.options = [owner if o is typing.Self else o for o in alternatives(annotation)]
        kinds = [class_of(option) for option in self.options if option is not types.NoneType]
        known = [kind for kind in kinds if kind is not None]
        containers = [kind for kind in known if issubclass(kind, Node)]
        self.anything = any(option is Any or option is object for option in self.options)
        self.nullable = self.anything or len(kinds) < len(self.options)
        self.number = bool(kinds) and all(kind in (int, float, bool) for kind in kinds)
        self.tensor = any(issubclass(kind, Tensor) for kind in known)
        self.batched = all(kind is not None and issubclass(kind, (Tensor, Node)) for kind in kinds)
        self.mapping = not containers and any(issubclass(k, collections.abc.Mapping) for k in known)
        self.per_row = PerRow in known
        items = [typing.get_args(o) or (Any,) for o in self.options if class_of(o) is PerRow]
        inner = [class_of(option) for (item,) in items for option in alternatives(item)]
        self.holds_lists = not self.per_row or any(
            kind is not None and issubclass(kind, _LISTS) and not issubclass(kind, (str, bytes))
            for kind in inner
        )
        self.uniform = not (self.batched or self.per_row or self.anything)
        self.container: type[Node] | None = containers[0] if len(containers) == 1 else None
        self.exact = known[0] if known and len(self.options) == 1 else None


ANYTHING = Hint(Any)
TENSOR = Hint(Tensor)
