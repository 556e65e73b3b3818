"""Reading a class body into `dataclasses.Field`s, by the rules of `@dataclass`.

Running that decorator on a scratch class gives the same fields, and takes as long as all the rest
of a class definition.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, InitVar
from typing import Any, ClassVar

from tensordict._core.types import Value
from tensordict._typed import hints
from tensordict._typed.hints import Annotation, Namespace
from tensordict._typed.schema import Declaration


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Example:
    field: int
    init_var: InitVar[int]
    class_var: ClassVar[int]


def kind_of(declared: Any) -> object:  # Any: no public name tells the kinds apart.
    """Whether a declaration is a `FIELD`, an `INIT_VAR` or a `CLASS_VAR`."""
    return declared._field_type


FIELD, INIT_VAR, CLASS_VAR = map(kind_of, _Example.__dataclass_fields__.values())


def declare(
    annotations: Mapping[str, Annotation],
    body: Mapping[str, Value],
    module: Namespace,
    kw_only: bool,
) -> dict[str, Declaration]:
    """Describe each annotated name of a class body."""
    for name, value in body.items():
        if isinstance(value, dataclasses.Field) and name not in annotations:
            raise TypeError(f"{name!r} is a field but has no type annotation")
    declarations = {}
    for name, annotation in annotations.items():
        head = hints.head_of(annotation, module)
        if head is KW_ONLY:
            kw_only = True
            continue
        value = body.get(name, MISSING)
        # Any: the attributes of a new Field are filled in here.
        declared: Any = (
            copy.copy(value)
            if isinstance(value, dataclasses.Field)
            else dataclasses.field(default=value)
        )
        declared.name, declared.type = name, annotation
        is_init_var = head is InitVar or type(head) is InitVar
        declared._field_type = CLASS_VAR if head is ClassVar else INIT_VAR if is_init_var else FIELD
        if declared.kw_only is MISSING:
            declared.kw_only = kw_only
        if declared._field_type is FIELD and type(declared.default).__hash__ is None:
            raise ValueError(
                f"mutable default {type(declared.default)} for field {name} is not allowed: use "
                "default_factory"
            )
        declarations[name] = declared
    return declarations


def made_by_dataclass(member: object) -> bool:
    """Say whether `@dataclass` generated this method."""
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    return inspect.isfunction(function) and (
        member.__module__ == "dataclasses"
        or function.__code__.co_qualname.startswith("__create_fn__")
    )
