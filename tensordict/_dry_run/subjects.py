"""What a mark stands for: which function is called, on what, and what its annotations say."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import typing
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from tensordict._dry_run import marks
from tensordict._dry_run.checks.problems import SourceLine
from tensordict._dry_run.inputs import slots
from tensordict._dry_run.inputs.builder import InputBuilder, UnbuildableError, check_keywords
from tensordict._dry_run.inputs.slots import EMPTY, Slot
from tensordict._dry_run.inputs.survey import Survey
from tensordict._dry_run.marks import Mark, definition_of
from tensordict._typed import hints
from tensordict._typed.base import Typed

_MAX_YIELDED = 20


class Subject:
    """A marked function, method or class, ready to be called.

    Args:
        mark: The mark.
        place: Where it is written.
    """

    def __init__(self, mark: Mark, place: SourceLine) -> None:
        self.mark, self.place = mark, place
        self.definition = definition_of(mark.target)
        self.name: str = self.definition.__qualname__

    def read(self) -> None:
        """Read the annotations. It raises `UnbuildableError`, `TypeError` or `ValueError`."""
        is_class = isinstance(self.definition, type)
        self.owner = self.definition if is_class else _owner_of(self.definition)
        self.function = _entry_point(self.definition) if is_class else self.definition
        self.parameters: list[Slot] = []
        self.result = Slot("return")
        if self.function is not None:
            self.parameters = slots.parameters_of(self.function, self.owner)
            self.result = slots.result_of(self.function, self.owner)
        if is_class and self.function is not None:
            self._take_type_arguments()
        if self.result.problem:
            raise TypeError(f"the result cannot be checked, as {self.result.problem}")
        self._is_constructor = self.function is None or self.function.__name__ == "__init__"
        self._self = self._receiver(is_class)
        self.parameters = [] if self._is_constructor else self.parameters
        inherited = marks.keywords_of(self.owner) if self.owner and not is_class else {}
        self.survey = Survey({**inherited, **self.mark.keywords})
        if self._self is not None and self.owner is not None and not issubclass(self.owner, Typed):
            self.survey.add_slots(slots.constructor_of(self.owner))
        elif self._self is not None:
            self.survey.add_slots([self._self])
        self.survey.add_slots(self.parameters, is_call=True)
        self.survey.add_result(self.result.annotation)
        check_keywords(self.survey, self.mark.keywords, self.name)
        self.literals = self._literals()

    def _receiver(self, is_class: bool) -> Slot | None:
        """Take `self` or `cls` off the parameters, and give the slot of `self` if it is needed."""
        if self.owner is None:
            return None
        if self.function is None:
            return Slot("self", self.owner)
        member = inspect.getattr_static(self.owner, self.function.__name__, None)
        if isinstance(member, staticmethod) and not is_class:
            return None
        first, *self.parameters = self.parameters
        if isinstance(member, classmethod):
            return None
        stated = first.annotation is not EMPTY and issubclass(self.owner, Typed)
        return first if stated else Slot(first.name, self.owner)

    def _take_type_arguments(self) -> None:
        """A `TensorClassModuleBase[In, Out]` says what an unannotated `forward` does not."""
        taken = getattr(self.owner, "input_type", EMPTY)
        given = getattr(self.owner, "output_type", EMPTY)
        if len(self.parameters) == 2 and self.parameters[1].annotation is EMPTY:
            self.parameters[1] = self.parameters[1]._replace(annotation=taken)
        if self.result.annotation is EMPTY:
            self.result = self.result._replace(annotation=given)

    def _literals(self) -> set[int]:
        """The integers in the code, and those that it reads from its module."""
        members = vars(self.owner).values() if self.owner else ()
        functions = [definition_of(f) for f in (self.function, *members) if callable(f)]
        found: set[int] = set()
        for function in functions:
            for code in _nested(getattr(function, "__code__", None)):
                values = [*code.co_consts, *map(function.__globals__.get, code.co_names)]
                values += [n for value in values if type(value) is tuple for n in value]
                found.update(abs(value) for value in values if type(value) is int)
        return found

    def prepare(self, builder: InputBuilder) -> Callable[[], object]:
        """Build the instance and the arguments, and return the call."""
        receiver: Any = self.owner  # Any: the class or an instance, whichever has the member.
        if self._self is not None and self.owner is not None:
            is_typed = issubclass(self.owner, Typed)
            name, annotation = self._self[:2]
            receiver = builder.value(name, annotation) if is_typed else builder.instance(self.owner)
        if self._is_constructor:
            return lambda: None
        positional, keywords = builder.arguments(self.parameters)
        if isinstance(self.definition, type):
            return lambda: self._finished(receiver(*positional, **keywords))
        if self.owner is None:
            return lambda: self._finished(self._public()(*positional, **keywords))
        name = self.definition.__name__
        if name.startswith("__") and not name.endswith("__"):
            name = f"_{self.owner.__name__.lstrip('_')}{name}"
        member = inspect.getattr_static(self.owner, name, None)
        if isinstance(member, (property, functools.cached_property)):
            return lambda: self._finished(getattr(receiver, name))
        return lambda: self._finished(getattr(receiver, name)(*positional, **keywords))

    def _public(self) -> Callable[..., object]:
        """The function with the decorators above the mark, such as `torch.no_grad()`."""
        public = self.definition.__globals__.get(self.name)
        is_same = callable(public) and definition_of(public) is self.definition
        function: Callable[..., object] = public if is_same else self.mark.target
        return function

    def _finished(self, result: object) -> object:
        """Run the body of a coroutine or a generator, which calling it has not."""
        if inspect.iscoroutine(result):
            return asyncio.run(result)
        if inspect.isgenerator(result) and inspect.isgeneratorfunction(self.function):
            return list(itertools.islice(result, _MAX_YIELDED))
        return result

    @property
    def expected(self) -> hints.Annotation:
        """The annotation of what `prepare`'s call returns. What a generator yields is listed."""
        annotation = self.result.annotation
        items = typing.get_args(annotation)
        if self.function is not None and inspect.isgeneratorfunction(self.function):
            return list[items[0]] if items else EMPTY  # type: ignore[valid-type]  # Made at run time.
        return EMPTY if self._is_constructor else annotation


def _owner_of(function: Any) -> type | None:
    """The class in whose body a function is written."""
    *outer, _ = function.__qualname__.split(".")
    if not outer or outer[-1] == "<locals>":
        return None
    found: object = function.__globals__.get(outer[0])
    for name in outer[1:]:
        found = getattr(found, name, None)
    if not isinstance(found, type):
        raise UnbuildableError("self", "its class is defined inside a function")
    return found


def _entry_point(cls: type) -> Any:  # Any: a function, whose attributes checkers do not know.
    """The method that calling an instance runs. Without one, a dry run only builds the instance."""
    name = "forward" if issubclass(cls, nn.Module) else "__call__"
    holder = next((base for base in cls.__mro__ if name in vars(base)), nn.Module)
    return None if holder is nn.Module else definition_of(vars(holder)[name])


def _nested(code: CodeType | None) -> Iterator[CodeType]:
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _nested(constant)
