"""An annotation, turned once into the tests that its values must pass."""

from __future__ import annotations

import collections.abc
import re
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from typing_extensions import is_protocol, is_typeddict

from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._typed.check import dims
from tensordict._typed.hints import (
    Annotation,
    Hint,
    alternatives,
    class_of,
    is_legacy_tensor,
    is_shaped,
    origin_of,
)
from tensordict._typed.per_row import PerRow

Test: TypeAlias = Callable[[Value], bool]
Simple: TypeAlias = tuple[tuple[torch.dtype, ...] | None, tuple[str | int | None, ...] | None]

# Checkers let an int stand for a float, and either for a complex number.
_PROMOTED: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}
# The usual dtypes come first, where a search ends soonest.
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float32, torch.int64, *vars(torch).values())
    if type(dtype) is torch.dtype
}
_MAX_NESTING = 8  # An alias may refer to itself.


class TensorRule(NamedTuple):
    """One kind of tensor that a field allows. None puts no limit."""

    kind: type
    dtypes: tuple[torch.dtype, ...] | None = None
    shape: tuple[dims.ShapeWord, ...] | None = None


class ContainerRule(NamedTuple):
    """One class of container that an annotation allows, and its batch size. None allows any."""

    kind: type[Node]
    shape: tuple[dims.ShapeWord, ...] | None = None


class Contract:
    """What a field may hold.

    Attributes:
        tensors: The tensors it allows.
        container_rules: The containers it allows.
        containers: Their classes.
        any_batch_size: The classes that it allows whatever their batch size.
        values: The tests for other objects, of which one must pass.
        named: Whether its shapes name dimensions that other fields may share.
        simple: The dtypes and the sizes after `*batch`, if the one tensor it allows is that plain.
    """

    def __init__(self, hint: Hint) -> None:
        self.tensors: list[TensorRule] = []
        self.container_rules: list[ContainerRule] = []
        self.values: list[Test] = []
        for option in hint.options:
            self._allow(option)
        self.containers = tuple([rule.kind for rule in self.container_rules])
        self.any_batch_size = tuple([r.kind for r in self.container_rules if r.shape is None])
        shapes = [rule.shape for rule in self.tensors] + [r.shape for r in self.container_rules]
        self.named = any(
            dim.formula or dim.name not in ("", dims.BATCH)
            for shape in shapes
            for dim in shape or ()
        )
        self.simple = _simplified(self.tensors[0]) if len(self.tensors) == 1 else None

    def _allow(self, option: Annotation) -> None:
        kind = class_of(option)
        if option is torch.tensor:
            raise TypeError("torch.tensor is a function. Annotate it torch.Tensor")
        if kind is PerRow:
            self.values.append(_test((*typing.get_args(option), Any)[0]))
        elif (container := container_rule(option)) is not None:
            self.container_rules.append(container)
        elif (tensor := tensor_rule(option)) is not None:
            self.tensors.append(tensor)
        else:
            self.values.append(_test(option))
            if option is Any or option is object or is_protocol(kind or object):
                self.tensors.append(TensorRule(Tensor))
                self.container_rules.append(ContainerRule(Node))
            elif is_shaped(option) and kind is None:
                self.tensors.append(_tensor_rule(option, Tensor))


def container_rule(option: Annotation) -> ContainerRule | None:
    """Read one alternative such as `Step` or `Shaped[Step, "b t"]`. Any other gives None."""
    kind = class_of(option)
    if kind is None or not issubclass(kind, Node):
        return None
    return ContainerRule(kind, dims.parse(option.dim_str) if is_shaped(option) else None)


def tensor_rule(option: Annotation) -> TensorRule | None:
    """Read one alternative such as `Tensor` or `Float[Tensor, "b 3"]`. Any other gives None."""
    kind = class_of(option)
    return _tensor_rule(option, kind) if kind is not None and issubclass(kind, Tensor) else None


def _simplified(rule: TensorRule) -> Simple | None:
    if rule.kind is not Tensor:
        return None
    if rule.shape is None:
        return rule.dtypes, None
    if not rule.shape or rule.shape[0].name != dims.BATCH:
        return None
    if any(dim.many or dim.broadcasts or dim.formula for dim in rule.shape[1:]):
        return None
    return rule.dtypes, tuple([dim.name or dim.size for dim in rule.shape[1:]])


def _tensor_rule(option: Annotation, kind: type) -> TensorRule:
    if is_legacy_tensor(option):
        return TensorRule(kind, (option.dtype,))
    if not is_shaped(option):
        return TensorRule(kind)
    dtypes = None
    if isinstance(option.dtypes, (list, tuple)):
        wanted = [re.compile(name) for name in option.dtypes]
        dtypes = tuple([d for name, d in _DTYPES.items() if any(w.fullmatch(name) for w in wanted)])
    return TensorRule(kind, dtypes, dims.parse(option.dim_str))


def _test(annotation: Annotation, depth: int = 0) -> Test:
    """Test a Python object against any annotation. What cannot be tested passes."""
    if depth > _MAX_NESTING:
        return lambda value: True
    tests = [_test_option(option, depth + 1) for option in alternatives(annotation)]
    return tests[0] if len(tests) == 1 else lambda value: any([test(value) for test in tests])


def _test_option(option: Annotation, depth: int) -> Test:
    kind, arguments = class_of(option), typing.get_args(option)
    if origin_of(option) is Literal:
        return lambda value: any([type(value) is type(a) and value == a for a in arguments])
    if is_shaped(option):
        return lambda value: isinstance(value, option)
    if kind is None or (is_protocol(kind) and not getattr(kind, "_is_runtime_protocol", False)):
        return lambda value: True
    kinds = (dict,) if is_typeddict(kind) else _PROMOTED.get(kind, (kind,))
    contents = _test_contents(kind, arguments, depth) if arguments else None
    if contents is None:
        return lambda value: isinstance(value, kinds)
    return lambda value: isinstance(value, kinds) and contents(value)


def _test_contents(kind: type, arguments: tuple[Annotation, ...], depth: int) -> Test | None:
    """Look inside the standard collections. An iterator would be used up."""
    if kind is type:
        bases = tuple([class_of(option) or object for option in alternatives(arguments[0])])
        return lambda value: any([base in value.__mro__ or is_protocol(base) for base in bases])
    if kind.__module__ not in ("builtins", "collections", "collections.abc"):
        return None
    if not issubclass(kind, collections.abc.Collection):
        return None
    tests = [_test(argument, depth) for argument in arguments if argument is not ...]
    if issubclass(kind, collections.abc.Mapping):
        return lambda value: all([t(v) for pair in value.items() for t, v in zip(tests, pair)])  # noqa: B905  # Counter has one argument.
    if kind is tuple and ... not in arguments:
        return lambda value: (
            len(value) == len(tests) and all([t(v) for t, v in zip(tests, value, strict=True)])
        )
    return lambda value: all([tests[0](item) for item in value])
