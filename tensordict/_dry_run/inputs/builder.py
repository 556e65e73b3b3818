"""Building a value from its annotation."""

from __future__ import annotations

import collections.abc
import inspect
import itertools
import math
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tensordict._containers.dense import TensorDict
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cells import nest
from tensordict._core.errors import listing, suggestion
from tensordict._core.node import Node
from tensordict._core.types import Shape
from tensordict._dry_run.inputs import slots
from tensordict._dry_run.inputs.sizes import Sizes
from tensordict._dry_run.inputs.slots import EMPTY, Slot
from tensordict._dry_run.inputs.survey import LOOSE, Survey, dimension_name, is_buildable
from tensordict._dry_run.inputs.tensors import Filler, usual_dtype
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.check import dims
from tensordict._typed.check.contract import TensorRule
from tensordict._typed.hints import Annotation
from tensordict._typed.per_row import PerRow

T = TypeVar("T")
_ITEMS = 3  # In a list or a dict whose length no annotation gives.
_CONSTANTS: dict[object, object] = {
    float: 0.5,
    complex: 0.5j,
    bytes: b"data",
    slice: slice(None),
    torch.device: torch.device("cpu"),
    torch.dtype: torch.float32,
}


class UnbuildableError(TypeError):
    """An annotation does not say enough to make a value."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"cannot build `{name}`: {reason}")
        self.name, self.reason = name, reason


class InputBuilder:
    """Makes the values of one run, which share their dimensions.

    Args:
        survey: What the annotations say.
        sizes: The size of each dimension.
        filler: Makes the tensors.
        case: Which alternative each union, enum and flag takes. In case 0, whatever is optional
            is set, and in odd cases it is not.
        loose: The dimensions of whatever states no shape.

    Attributes:
        runs: The sizes behind each `*name`.
        leading: The dimensions that took their size from a batch size.
        guesses: Where an annotation said too little, for a message.
        tensors: Every tensor made, with the name of its parameter or field.
    """

    def __init__(
        self,
        survey: Survey,
        sizes: Sizes,
        filler: Filler,
        case: int = 0,
        loose: tuple[str, ...] | None = None,
    ) -> None:
        self.survey, self.sizes, self.filler = survey, sizes, filler
        self.case, self.loose = case, loose
        self.runs: dict[str, Shape] = {}
        self.leading: set[str] = set()
        self.guesses: list[str] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self._modules: list[nn.Module] = []
        self._open: list[type] = []
        self._batch: Shape | None = None  # Of the container whose fields are being made.

    # Calls.

    def arguments(self, parameters: Iterable[Slot]) -> tuple[list[object], dict[str, object]]:
        """The positional and keyword arguments of a call."""
        positional: list[object] = []
        keywords: dict[str, object] = {}
        for slot in parameters:
            if slot.kind is inspect.Parameter.VAR_POSITIONAL:
                if self._has_shapes(slot.annotation):
                    positional += [self.value(slot.name, slot.annotation) for _ in range(_ITEMS)]
            elif slot.kind is inspect.Parameter.KEYWORD_ONLY:
                if (value := self._argument(slot)) is not slot.default:
                    keywords[slot.name] = value
            elif slot.kind is not inspect.Parameter.VAR_KEYWORD:
                positional.append(self._argument(slot))
        return positional, keywords

    def instance(self, cls: type[T]) -> T:
        """Call the constructor of a class. Its integer attributes size the dimensions they name."""
        if inspect.isabstract(cls) or cls in self._open:
            reason = "is abstract" if inspect.isabstract(cls) else "needs an instance of itself"
            raise UnbuildableError(cls.__name__, f"the class {reason}")
        self._open.append(cls)
        try:
            positional, keywords = self.arguments(slots.constructor_of(cls))
        finally:
            self._open.pop()
        made = cls(*positional, **keywords)
        survey = self.survey
        decided = {*survey.parameters, *survey.defaults, *survey.given}
        for name, size in slots.integers_of(made).items():
            if size > 1 and name in survey.known - decided:
                self.sizes.known[name] = size
        if isinstance(made, nn.Module):
            self._modules.append(made)
        return made

    def _argument(self, slot: Slot) -> object:
        name, given = slot.name, self.survey.given
        is_array = any(slots.array_rule(option) for option in slot.options)
        takes_number = not is_array or int in slot.options or float in slot.options
        if name in given and (type(given[name]) is not int or takes_number):
            return given[name]
        if name == "device" and (slot.default is not None or slot.annotation is EMPTY):
            return torch.device("cpu") if slot.options == [torch.device] else "cpu"
        if slot.default is EMPTY:
            if slot.annotation is not EMPTY:
                return self.value(name, slot.annotation)
            if name in self.survey.dimensions or name in self.survey.in_results:
                return self.sizes.of(name)
            raise UnbuildableError(name, slot.problem or "it has no annotation")
        is_size = slot.is_int and (name in self.sizes.known or name in self.survey.in_results)
        if slot.default is None and (is_size or self._has_shapes(slot.annotation)):
            return None if self.case % 2 else self.value(name, slot.annotation)
        return slot.default

    def _has_shapes(self, annotation: Annotation) -> bool:
        """Say whether an annotation tells enough to try a value in place of a default of None."""
        return any(
            hints.is_shaped(option)
            or issubclass(hints.class_of(option) or object, Typed)
            or slots.is_record(hints.class_of(option) or object)
            or (
                slots.is_collection(hints.class_of(option) or object)
                and any(self._has_shapes(item) for item in typing.get_args(option))
            )
            for option in slots.options_of(annotation)
        )

    # Values.

    def value(self, name: str, annotation: Annotation) -> object:
        """A value for the parameter or field `name`."""
        options, nullable = slots.options_of(annotation), slots.is_nullable(annotation)
        if nullable and (self.case % 2 or not options):
            return None
        start = self.case // (1 + nullable) % len(options)
        errors = []
        for option in options[start:] + options[:start]:
            try:
                return self._option(name, option)
            except UnbuildableError as error:
                errors.append(error)
        if nullable:
            return None
        raise errors[0]

    def _option(self, name: str, option: Annotation) -> object:
        kind, arguments = hints.class_of(option), typing.get_args(option)
        if (rule := slots.array_rule(option)) is not None:
            return self._array(name, rule)
        if choices := slots.choices_of(option):
            return self._one_of(choices)
        if kind is None or kind is object:
            if self._batch is None:
                raise UnbuildableError(name, f"{hints.show(option)} could be anything")
            return self._array(name, TensorRule(Tensor))
        if issubclass(kind, Node):
            return self._container(name, kind, slots.shape_of(option))
        if kind is torch.Size:
            return torch.Size([self.sizes.of(f"{name}{at}") for at in range(2)])
        if kind is PerRow:
            return self._column(name, (*arguments, str)[0])
        if kind in (int, str) or kind in _CONSTANTS:
            return self._scalar(name, kind)
        if is_buildable(kind):
            return self.instance(kind)
        if slots.is_collection(kind) and (arguments or self._batch is not None):
            return self._collection(name, kind, arguments)
        return self._helper(name, kind, option)

    def _scalar(self, name: str, kind: type) -> object:
        if kind is int:
            is_size = self._batch is None or name in self.sizes.known
            return self.sizes.of(name) if is_size else 1
        return name if kind is str else _CONSTANTS[kind]

    def _helper(self, name: str, kind: type, option: Annotation) -> object:
        """The few objects of torch that a training step takes and that need no sizes."""
        if kind is torch.Generator:
            return torch.Generator().manual_seed(0)
        if issubclass(kind, torch.optim.Optimizer) and self._modules:
            weights = dict.fromkeys(p for module in self._modules for p in module.parameters())
            make: Any = torch.optim.SGD if kind is torch.optim.Optimizer else kind  # Any: by class.
            return make(weights, lr=0.01)
        raise UnbuildableError(name, f"{hints.show(option)} says too little about its value")

    def _one_of(self, choices: Sequence[object]) -> object:
        return choices[self.case % len(choices)]

    def _collection(self, name: str, kind: type, arguments: tuple[Annotation, ...]) -> object:
        if issubclass(kind, collections.abc.Mapping):
            return self._mapping(name, kind, arguments)
        if kind is tuple and ... not in arguments:
            annotations = list(arguments)
        else:
            annotations = list(arguments[:1]) * _ITEMS
        # Each integer is a dimension of its own, as in `size: tuple[int, int]`.
        items = [
            self.value(f"{name}{at}" if item in (int, str) else name, item)
            for at, item in enumerate(annotations)
        ]
        if issubclass(kind, collections.abc.Iterator):
            return (item for item in items)
        if inspect.isabstract(kind):
            return set(items) if issubclass(kind, collections.abc.Set) else items
        make: Callable[[list[object]], object] = kind
        return make(items)

    def _mapping(self, name: str, kind: type, arguments: tuple[Annotation, ...]) -> object:
        if len(arguments) != 2:
            return {}
        keys = slots.choices_of(arguments[0])
        if not keys:
            keys = tuple([self.value(f"{name}{at}", arguments[0]) for at in range(_ITEMS)])
            if self._batch is None:
                self.guesses.append(f"`{name}` was given made-up keys; a TypedDict would name them")
        items = {key: self.value(name, arguments[1]) for key in keys}
        return kind(items) if kind is collections.OrderedDict else items

    def _column(self, name: str, item: Annotation) -> object:
        shape = self._batch if self._batch is not None else self._loose_shape()
        case, values = self.case, []
        for row in range(math.prod(shape)):
            self.case = 2 * self.filler.pick(60) + self.filler.pick(2)  # Each row chooses anew.
            values.append(self.value(f"{name} {row}" if item is str else name, item))
        self.case = case
        return PerRow(values) if self._batch is None else nest(values, shape)

    # Tensors.

    def _array(self, name: str, rule: TensorRule) -> object:
        if rule.shape is not None:
            shape = self._shape(name, rule.shape)
        elif self._batch is not None:
            is_sized = type(self.survey.given.get(name)) is int or name in self.survey.parameters
            is_width = is_sized and name not in self.survey.dimensions
            shape = (*self._batch, self.sizes.of(name)) if is_width else self._batch
        else:
            shape = self._loose_shape()
        if rule.shape is None:
            self.guesses.append(f"`{name}` states no shape, so it was given {list(shape)}")
        last = [dim.name for dim in rule.shape or ()][-2:]
        square = len(last) == 2 and last[0] == last[1] != "" and shape[-1] == shape[-2]
        tensor = self.filler.tensor(name, shape, usual_dtype(rule.dtypes), square)
        if not issubclass(rule.kind, Tensor):
            return tensor.numpy()
        if issubclass(rule.kind, nn.Parameter):
            tensor = nn.Parameter(tensor, tensor.is_floating_point())
        elif rule.kind is not Tensor:
            tensor = rule.kind(tensor)
        self.tensors.append((name, tensor))
        return tensor

    def _shape(self, name: str, words: tuple[dims.ShapeWord, ...]) -> Shape:
        shape: list[int] = []
        for at, dim in enumerate(words):
            if dim.many:
                shape += self._run(dim, at)
            elif dim.size is not None:
                shape.append(dim.size)
            elif dim.formula is not None:
                shape.append(int(dim.formula(*[self.sizes.of(v) for v in dim.variables])))
            elif dim.broadcasts and self.case % 2 and dim.name in self.survey.full:
                shape.append(1)
            else:
                shape.append(self.sizes.of(dimension_name(dim, len(words) - at)))
        if min(shape, default=0) < 0:
            raise ValueError(f"`{name}` would have the shape {shape}. Give larger sizes.")
        return tuple(shape)

    def _run(self, dim: dims.ShapeWord, at: int) -> Shape:
        """The sizes behind `...` or `*name`. A name claims any rank, so it gets two and one."""
        if self._batch is not None and (at == 0 or dim.name == dims.BATCH):
            return self._batch
        if not dim.name:
            return self._loose_shape() if self._batch is None else (self.sizes.of("_"),)
        name = dim.name.lstrip("*")
        twice = self.case % 2 == 0 and self._batch is None
        names = [name, f"{name}2"] if twice else [name]
        return self.runs.setdefault(dim.name, tuple([self.sizes.of(n) for n in names]))

    def _loose_shape(self) -> Shape:
        names = (LOOSE,) if self.loose is None else self.loose
        return self.runs.get(dims.BATCH) or tuple([self.sizes.of(name) for name in names])

    # Containers.

    def _container(self, name: str, cls: type, words: tuple[dims.ShapeWord, ...] | None) -> Node:
        if not issubclass(cls, Typed) or cls._schema_.is_root:
            if self._batch is None:
                raise UnbuildableError(name, f"{cls.__name__} declares no fields")
            return TensorDict(batch_size=self._batch if words is None else self._shape(name, words))
        if words is not None:
            return self.container(cls, self._shape(name, words))
        if self._batch is not None:
            return self.container(cls, self._batch)
        if (names := slots.named_batch(cls)) is not None:
            rank = 1 if self.loose is None else len(self.loose)
            return self.container(cls, tuple([self.sizes.of(each) for each in names[:rank]]))
        self.guesses.append(
            f'`{name}` states no batch size, as `Shaped[{cls.__name__}, "b t"]` would'
        )
        if LOOSE in self.survey.variadic:
            return self.container(cls, self._run(dims.parse(dims.BATCH)[0], 0))
        return self.container(cls, self.runs.setdefault(dims.BATCH, self._loose_shape()))

    def container(self, cls: type[Typed], batch_size: Shape) -> Typed:
        """An instance of a typed class."""
        values = self.fields(cls, batch_size)
        if cls._schema_.has_custom_init:  # Its parameters need not be the fields.
            return cls._take_in_(cls._staged_(values, TensorDict(batch_size=batch_size)), True)
        make: Any = cls  # Any: the constructor is generated.
        taken = {k: v for k, v in values.items() if cls._schema_.arguments[k].declared.init}
        made: Typed = make(**taken, batch_size=batch_size)
        return made

    def fields(self, cls: type[Typed], batch_size: Shape) -> dict[str, object]:
        """A value for each field of a typed class, apart from those that keep their default."""
        if self._open.count(cls) > 1:
            raise UnbuildableError(cls.__name__, "the class needs an instance of itself")
        found = slots.constructor_of(cls)
        for slot in found:
            self._lead_with(batch_size, cls, slot)
        outer, self._batch = self._batch, batch_size
        self._open.append(cls)
        try:
            values = {slot.name: self._field(slot) for slot in found}
        finally:
            self._batch = outer
            self._open.pop()
        for slot in found:
            value = slot.default if values[slot.name] is EMPTY else values[slot.name]
            if _would_become_tensor(cls, slot.name, value):
                values[slot.name] = non_tensor.single(value, batch_size)
        return {name: value for name, value in values.items() if value is not EMPTY}

    def _field(self, slot: Slot) -> object:
        if slot.problem:
            raise UnbuildableError(slot.name, slot.problem)
        hint, given = hints.Hint(slot.annotation), self.survey.given
        is_size = type(given.get(slot.name)) is int and (hint.batched or hint.per_row)
        if slot.name in given and not is_size:
            return given[slot.name]
        if slot.default is EMPTY or hint.per_row or (hint.batched and slot.default is not None):
            return self.value(slot.name, slot.annotation)
        if slot.default is not None or self.case % 2:
            return EMPTY
        return self.value(slot.name, slot.annotation)

    def _lead_with(self, batch_size: Shape, cls: type, slot: Slot) -> None:
        """Where a field names its batch dimensions, as in `"b t d"`, give them their sizes."""
        words = next(filter(None, map(slots.shape_of, slot.options)), ())
        leading = itertools.takewhile(lambda dim: not dim.many, words)
        for dim, size in zip(leading, batch_size, strict=False):
            if dim.name and self.survey.given.get(dim.name, size) != size:
                raise ValueError(
                    f"{dim.name!r} is a batch dimension of {cls.__name__}.{slot.name}, so its size "
                    f"is {size}, but {dim.name}={self.survey.given[dim.name]} was given."
                )
            if dim.name:
                self.sizes.known[dim.name] = size
                self.leading.add(dim.name)


def _would_become_tensor(cls: type[Typed], name: str, value: object) -> bool:
    """Say whether a class would make a tensor or a child of what is one object for the batch."""
    field, options = cls._schema_.fields.get(name), cls._schema_.options
    if field is None or not field.hint.uniform or options.strict or options.tensor_only:
        return False
    return isinstance(value, (int, float, complex, list, tuple, dict))


def check_keywords(survey: Survey, keywords: Mapping[str, object], owner: str) -> None:
    """Raise for a keyword that names nothing, or that gives a dimension no proper size."""
    for name, value in keywords.items():
        if name not in survey.known:
            known = sorted(word for word in survey.known if not word.startswith("_"))
            raise TypeError(
                f"{owner} has no dimension, field or parameter {name!r}."
                f"{suggestion(name, known)} It has {listing(known)}."
            )
        if name not in survey.dimensions or name in survey.plain:
            continue
        if type(value) is not int and not (isinstance(value, (Tensor, Node)) or value is None):
            raise TypeError(f"The size of {name!r} must be an int, but got {value!r}.")
        if type(value) is int and value < 0:
            raise ValueError(f"The size of {name!r} must not be negative, but got {value}.")
