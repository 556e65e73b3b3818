"""Which dimensions and integers a call involves, found before any of them has a size."""

from __future__ import annotations

import typing
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from tensordict._core.node import Node, entry_shape
from tensordict._dry_run import marks
from tensordict._dry_run.inputs import slots
from tensordict._dry_run.inputs.slots import EMPTY, Slot
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.check import dims
from tensordict._typed.hints import Annotation

LOOSE = "batch"
"""The dimension of whatever states no shape: a bare `Tensor` or container, and `...`."""

_MAX_NESTING = 8  # An alias may refer to itself.


class Survey:
    """What the annotations of the arguments say.

    Attributes:
        shapes: The shape of each tensor, as names and literal sizes.
        waves: The last dimensions of the floating-point tensors that have at most three.
        batches: The batch dimensions of the containers.
        parameters: The `int` parameters without a default, each a dimension.
        defaults: The `int` parameters with a default.
        given: The keywords, with those of the marked classes that have to be built.
        known: Every name that a keyword may have.
        plain: The parameters that take no tensor.
        in_results: The dimensions that the return annotation names.
        stated: The dimensions that the signature itself names, and not just a field.
        variadic: Those of them that are written `*name`.
        full: The dimensions that some shape has without a `#`.
        repeated: The dimensions that some shape has twice, as `"n n"` does.
        classes: The typed classes among the arguments.
        cases: How many runs it takes to try each alternative of each argument.
        has_loose: Whether some shape is left open.
        has_optional: Whether some value may be None.
        has_integers: Whether some tensor holds integers.
    """

    def __init__(self, given: Mapping[str, object]) -> None:
        self.shapes: list[list[str | int]] = []
        self.waves: set[str] = set()
        self.batches: set[str | int] = set()
        self.parameters: list[str] = []
        self.defaults: dict[str, int] = {}
        self.given = dict(given)
        self.known: set[str] = set()
        self.plain: set[str] = set()
        self.in_results: set[str] = set()
        self.stated: set[str] = set()
        self.variadic: set[str] = set()
        self.full: set[str] = set()
        self.repeated: set[str] = set()
        self.classes: set[type] = set()
        self.cases = 1
        self.has_loose = False
        self.has_optional = False
        self.has_integers = False
        self._seen: set[type] = set()

    @property
    def dimensions(self) -> list[str]:
        """The dimensions of the tensors, in order of appearance."""
        names = [name for shape in self.shapes for name in shape if isinstance(name, str)]
        return list(dict.fromkeys(names))

    @property
    def fixed(self) -> set[str]:
        """The names whose size is the same in every run."""
        return {*self.given, *self.defaults}

    def add_slots(self, found: Iterable[Slot], is_call: bool = False) -> None:
        """Take in the parameters of a constructor, or with `is_call` those of a function."""
        for slot in found:
            self.known.add(slot.name)
            if not any(slots.array_rule(option) for option in slot.options):
                self.plain.add(slot.name)
            # In a function, `dim: int = 1` is an axis even if some shape has a `dim`.
            if type(slot.default) is int and slot.default > int(is_call):
                self.defaults.setdefault(slot.name, slot.default)
            elif slot.is_int and slot.default is EMPTY and slot.name not in self.parameters:
                self.parameters.append(slot.name)
            elif slots.is_record(type(slot.default)):
                self.add_values(slot.default)
            if slot.name in self.given and slot.name in self.plain:
                self.add_values(self.given[slot.name])
            self._add_given_shape(slot)
            if slot.default is EMPTY or slot.default is None or slot.name in self.given:
                self._add(slot.annotation, 0, in_field=False)

    def _add_given_shape(self, slot: Slot) -> None:
        """A tensor or container that is given as a keyword sizes the dimensions that it has."""
        value = self.given.get(slot.name)
        if isinstance(value, (Tensor, Node)):
            for words in filter(None, map(slots.shape_of, slot.options)):
                pairs = dims.align(words, entry_shape(value)) or ()
                self.defaults |= {d.name: n for d, n in pairs if d.name and isinstance(n, int)}

    def add_values(self, holder: object) -> None:
        """Take the integers of a configuration for the sizes of their names."""
        self.defaults |= slots.integers_of(holder)

    def add_class(self, cls: type) -> None:
        """Take in a class that has to be built."""
        self._add(cls, 0, in_field=False)

    def add_result(self, annotation: Annotation) -> None:
        """Note the names that a return annotation uses."""
        result = Survey({})
        result._add(annotation, 0, in_field=False)
        self.in_results.update(result.dimensions)
        self.known.update(result.dimensions)
        self.repeated |= result.repeated

    def _add(self, annotation: Annotation, depth: int, in_field: bool) -> None:
        options = slots.options_of(annotation) if depth < _MAX_NESTING else []
        self.cases = max(self.cases, len(options) + slots.is_nullable(annotation))
        self.has_optional |= slots.is_nullable(annotation)
        for option in options:
            kind, rule = hints.class_of(option), slots.array_rule(option)
            if rule is not None:
                floats = rule.dtypes is None or any(d.is_floating_point for d in rule.dtypes)
                self.has_integers |= not floats
                self._add_shape(rule.shape, in_field, floats)
            elif choices := slots.choices_of(option):
                self.cases = max(self.cases, len(choices))
            elif kind is not None and issubclass(kind, Node):
                self._add_shape(slots.shape_of(option), in_field, False)
                self.batches.update(self.shapes[-1])
                self._add_fields(kind, depth)
            elif kind is not None and slots.is_collection(kind):
                for item in typing.get_args(option):
                    self._add(item, depth + 1, in_field)
            elif kind is not None and kind not in self._seen and is_buildable(kind):
                self._seen.add(kind)
                self.given = {**marks.keywords_of(kind), **self.given}
                self.add_slots(slots.constructor_of(kind))

    def _add_fields(self, cls: type, depth: int) -> None:
        if issubclass(cls, Typed) and cls not in self.classes:
            self.classes.add(cls)
            fields, before = slots.constructor_of(cls), len(self.shapes)
            for slot in fields:
                self.known.add(slot.name)
                self._add(slot.annotation, depth + 1, in_field=True)
            named = {name for shape in self.shapes[before:] for name in shape}
            for slot in fields:
                if slot.name in named and type(slot.default) is int and slot.default > 0:
                    self.defaults.setdefault(slot.name, slot.default)

    def _add_shape(
        self, shape: tuple[dims.ShapeWord, ...] | None, in_field: bool, floats: bool
    ) -> None:
        if shape is None:
            self.has_loose |= not in_field
            self.shapes.append([] if in_field else [LOOSE])
            return
        words: list[str | int] = []
        for at, dim in enumerate(shape):
            if dim.size is not None:
                words.append(dim.size)
            elif not (in_field and dim.many and at == 0):  # That is the batch size.
                words += dim.variables or [dimension_name(dim, len(shape) - at)]
            self.has_loose |= dim.many and not dim.name and not in_field
            if dim.many and dim.name and not in_field:
                self.variadic.add(dim.name.lstrip("*"))
            if not dim.broadcasts:
                self.full.add(dim.name)
            self.cases = max(self.cases, 1 + (dim.broadcasts or bool(self.variadic)))
        names = [word for word in words if isinstance(word, str)]
        self.shapes.append(words)
        self.known.update(names)
        self.repeated.update(name for name in names if names.count(name) > 1)
        if not in_field:
            self.stated.update(names)
        if floats and words and len(words) + in_field <= 3 and isinstance(words[-1], str):
            self.waves.add(words[-1])


def dimension_name(dim: dims.ShapeWord, from_end: int) -> str:
    """The name under which a word of a shape gets its size. Each `_` is named for its place."""
    return dim.name.lstrip("*") or (LOOSE if dim.many else f"_{from_end}")


def is_buildable(cls: type) -> bool:
    """Say whether a class may be built from the annotations of its constructor.

    Records, the user's own modules and marked classes may. The constructor of another class could
    open a file or a connection.
    """
    own_module = issubclass(cls, nn.Module) and not cls.__module__.startswith(
        ("torch.", "tensordict.")
    )
    return own_module or slots.is_record(cls) or bool(marks.marks_on(cls))
