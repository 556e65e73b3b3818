"""Parameters and fields, read in one way: each is a slot with an annotation and a default."""

from __future__ import annotations

import ast
import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import itertools
import linecache
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor
from typing_extensions import is_typeddict

from tensordict._dry_run.marks import definition_of
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.check import dims
from tensordict._typed.check.contract import TensorRule, tensor_rule
from tensordict._typed.hints import Annotation, Namespace
from tensordict._typed.schema import module_of, settle

EMPTY: Any = inspect.Parameter.empty  # Any: it stands in for annotations and for defaults.
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class Slot(NamedTuple):
    """A parameter or a field. `problem` says why its annotation does not resolve, if so."""

    name: str
    annotation: Annotation = EMPTY
    default: object = EMPTY
    kind: object = _KEYWORD
    problem: str = ""

    @property
    def options(self) -> list[Annotation]:
        """The alternatives of its annotation other than None."""
        return options_of(self.annotation)

    @property
    def is_int(self) -> bool:
        """Whether it takes an integer and nothing else but None."""
        return self.options == [int]


def options_of(annotation: Annotation) -> list[Annotation]:
    """The alternatives of an annotation other than None."""
    found = [] if annotation is EMPTY else hints.alternatives(annotation)
    return [plain_shape(option) for option in found if option is not type(None)]


def is_nullable(annotation: Annotation) -> bool:
    """Say whether None is one of the alternatives."""
    return annotation is not EMPTY and type(None) in hints.alternatives(annotation)


def plain_shape(option: Annotation) -> Annotation:
    """Read jaxtyping's `{size}` and `{self.size}` as the dimension `size`."""
    if not hints.is_shaped(option) or "{" not in option.dim_str:
        return option
    words = [
        "_" if re.search(r"\{[^}]*[\[(]", word) else re.sub(r"[A-Za-z_]\w*\.|[{}]", "", word)
        for word in option.dim_str.split()
    ]
    return option.dtype[option.array_type, " ".join(words)]


def shape_of(option: Annotation) -> tuple[dims.ShapeWord, ...] | None:
    """The shape or batch size that one alternative states, if any."""
    return dims.parse(option.dim_str) if hints.is_shaped(option) else None


def array_rule(option: Annotation) -> TensorRule | None:
    """What one alternative asks of a tensor or a NumPy array. None if it allows neither."""
    kind = hints.class_of(option)
    if kind is None and hints.is_shaped(option):
        kind = Tensor
    if kind is None or not issubclass(kind, (Tensor, np.ndarray)):
        return None
    if issubclass(kind, Tensor) and hints.class_of(option) is kind:
        return tensor_rule(option)
    as_tensor = option.dtype[Tensor, option.dim_str] if hints.is_shaped(option) else Tensor
    rule = tensor_rule(as_tensor)
    return rule and rule._replace(kind=kind)


def choices_of(option: Annotation) -> Sequence[object]:
    """The values of a `Literal`, an enum or a `bool`. Any other annotation has none."""
    kind = hints.class_of(option)
    if kind is not None and issubclass(kind, enum.Enum):
        return list(kind)
    if hints.origin_of(option) is Literal:
        return typing.get_args(option)
    return [True, False] if kind is bool else []


def is_collection(kind: type) -> bool:
    """Say whether this is a built-in or abstract collection, whose arguments are its items."""
    standard = kind.__module__ in ("builtins", "collections", "collections.abc")
    return standard and issubclass(kind, collections.abc.Iterable) and kind not in (str, bytes)


def is_record(kind: type) -> bool:
    """Say whether this is a dataclass, a `NamedTuple` or a `TypedDict`."""
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return named_tuple or is_typeddict(kind) or dataclasses.is_dataclass(kind)


def parameters_of(function: Callable[..., object], owner: type | None = None) -> list[Slot]:
    """The parameters of a function, with `self` if it has one."""
    function = definition_of(function)
    return [
        _resolved(Slot(p.name, p.annotation, p.default, p.kind), function, owner)
        for p in _signature(function).parameters.values()
    ]


def result_of(function: Callable[..., object], owner: type | None = None) -> Slot:
    """The return annotation of a function."""
    function = definition_of(function)
    return _resolved(Slot("return", _signature(function).return_annotation), function, owner)


def fields_of(cls: type) -> list[Slot]:
    """The annotated attributes of a dataclass, a `NamedTuple` or a `TypedDict`."""
    written = {
        name: _resolved(Slot(name, annotation), base, base)
        for base in reversed(cls.__mro__)
        for name, annotation in hints.own_annotations(base).items()
    }
    if dataclasses.is_dataclass(cls):
        return [written[field.name] for field in dataclasses.fields(cls)]
    return list(written.values())


def constructor_of(cls: type) -> list[Slot]:
    """What a class is built from. For a typed class, that is all its fields."""
    if issubclass(cls, Typed):
        settle(cls)
        return [
            Slot(name, _annotation_of(field), _default_of(field), problem=field.problem)
            for name, field in cls._schema_.arguments.items()
        ]
    if is_typeddict(cls):
        return fields_of(cls)
    function = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    if not hasattr(definition_of(function), "__code__"):
        return []
    # A generated constructor does not know the module in which each field was declared.
    generated = is_record(cls) and definition_of(function).__code__.co_filename.startswith("<")
    declared = {slot.name: slot for slot in fields_of(cls)} if generated else {}
    return [
        declared[slot.name]._replace(default=slot.default) if slot.name in declared else slot
        for slot in parameters_of(function, cls)[1:]
    ]


def named_batch(cls: type) -> list[str] | None:
    """The names with which all shapes in a typed class begin, as `"b t"` and `"b t d"` do.

    It is None if they leave the batch dimensions open, as `"*batch d"` does.
    """
    found = [shape_of(option) for slot in constructor_of(cls) for option in slot.options]
    shapes = [shape for shape in found if shape is not None and not (shape and shape[0].many)]
    if not shapes:
        return None
    columns = [
        {"" if dim.many else dim.name for dim in same} for same in zip(*shapes, strict=False)
    ]
    shared = itertools.takewhile(lambda names: len(names) == 1 and "" not in names, columns)
    return [name for (name,) in shared]


def _annotation_of(field: Any) -> Annotation:  # Any: a field or an `InitVar`.
    annotation = field.hint.annotation
    return annotation.type if isinstance(annotation, dataclasses.InitVar) else annotation


def _default_of(field: Any) -> object:
    return field.initial(own_copy=False) if field.has_default else EMPTY


def _signature(function: Callable[..., object]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    else:
        return inspect.signature(function)


def _resolved(slot: Slot, definition: Any, owner: type | None) -> Slot:
    """Evaluate an annotation with the names that its function or class can see."""
    if slot.annotation is EMPTY:
        return slot
    module = module_of(definition) if isinstance(definition, type) else definition.__globals__
    local: dict[str, object] = {}
    for scope in (owner, definition):
        local.update({p.__name__: p for p in getattr(scope, "__type_params__", ())})
    if owner is not None:
        local.update({k: v for k, v in vars(owner).items() if isinstance(v, type)})
        local[owner.__name__] = owner
    try:
        try:
            annotation = hints.evaluate(slot.annotation, module, local)
        except NameError:
            annotation = hints.evaluate(slot.annotation, module, _for_checkers(module) | local)
    except Exception as error:  # An annotation is any expression.
        return slot._replace(annotation=EMPTY, problem=f"its annotation does not resolve ({error})")
    if isinstance(annotation, dataclasses.InitVar):
        annotation = annotation.type
    return slot._replace(annotation=_with_self(annotation, owner))


def _with_self(annotation: Annotation, owner: type | None) -> Annotation:
    return owner if annotation is typing.Self and owner is not None else annotation


def _for_checkers(module: Namespace) -> dict[str, object]:
    """The names that a module defines under `if TYPE_CHECKING:`."""
    names = dict(module)
    source = "".join(linecache.getlines(module.get("__file__", ""), module))
    for block in ast.parse(source).body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                if isinstance(statement, (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)):
                    # A stub-only import fails. That matters only if the annotation needs it.
                    with contextlib.suppress(Exception):
                        exec(compile(ast.Module([statement], []), "<typing>", "exec"), names)
    return {name: value for name, value in names.items() if name not in module}


def integers_of(holder: object) -> Mapping[str, int]:
    """The attributes of an object, such as a configuration, that could be sizes."""
    if isinstance(holder, (type, Tensor)):
        return {}
    names = [*getattr(holder, "_fields", ()), *getattr(holder, "__dataclass_fields__", ())]
    values = {name: getattr(holder, name, None) for name in names}
    values |= {**vars(type(holder)), **getattr(holder, "__dict__", {})}
    return {name: value for name, value in values.items() if type(value) is int and value > 0}
