"""Comparing a result with its annotation, down through collections, records and fields."""

from __future__ import annotations

import collections.abc
import itertools
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core.entries.stacked import is_stack
from tensordict._core.node import Node, entry_shape
from tensordict._core.types import Shape
from tensordict._dry_run.checks.problems import Code, Part, Problem
from tensordict._dry_run.inputs import slots
from tensordict._dry_run.inputs.slots import EMPTY
from tensordict._dry_run.inputs.survey import Survey
from tensordict._tree import walk
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.check import dims
from tensordict._typed.check.contract import Contract, TensorRule
from tensordict._typed.hints import Annotation, Hint
from tensordict._typed.per_row import PerRow
from tensordict._typed.schema import Field, settle

Bound = dict[str, dims.Size]
_MAX_ITEMS = 100  # Of one collection.
_MAX_DEPTH = 30  # A record may hold itself.


class Matcher:
    """Finds where a value departs from its annotation.

    Attributes:
        bound: The size of each name. One that is new takes the size with which it is first met.
        problems: What was found.
        distance: How many sizes were wrong, by which runs are ranked.
    """

    def __init__(self, bound: Mapping[str, dims.Size], survey: Survey) -> None:
        self.bound: Bound = dict(bound)
        self.survey = survey
        self.problems: list[Problem] = []
        self.distance = 0
        self._arguments = bound
        self._sources: dict[str, str] = {}  # Where in the result each other name got its size.
        self._depth = 0
        # A formula waits for the end, as a later item may give its names their sizes.
        self._formulas: list[tuple[str, Shape, tuple[dims.ShapeWord, ...], Bound]] = []

    def run(self, result: object, annotation: Annotation) -> list[Problem]:
        """Check a whole result. Of each kind of problem it gives the first, and counts the rest."""
        self._match("result", result, annotation)
        for where, shape, words, bound in self._formulas:
            self._compare(where, "shape", shape, words, bound)
        found = []
        for code in dict.fromkeys(problem.code for problem in self.problems):
            first, *rest = [problem for problem in self.problems if problem.code == code]
            more = f" (and {len(rest)} more like it)" if rest else ""
            found.append(first._replace(parts=(*first.parts, more)))
        return found

    def _report(self, code: Code, *parts: Part, firm: bool = True) -> None:
        self.problems.append(Problem(code, parts, firm=firm))

    def _match(self, place: str, value: object, annotation: Annotation) -> None:
        if annotation is EMPTY or self._depth > _MAX_DEPTH:
            return
        if value is None and slots.is_nullable(annotation):
            return
        options = [o for o in slots.options_of(annotation) if _is_instance(value, o)]
        if not options:
            found = "None" if value is None else f"a {type(value).__name__}"
            advice = "; call item() on it" if _wants_item(value, annotation) else ""
            wanted = hints.show(annotation) if slots.options_of(annotation) else "None"
            self._report("type", f"{_said(place)} is {found}, but is annotated `{wanted}`{advice}")
            return
        attempts = []
        for option in options:
            attempt = self if len(options) == 1 else Matcher(self.bound, self.survey)
            outer, attempt._depth = self._depth, self._depth + 1
            attempt._match_option(place, value, option)
            self._depth = outer
            attempts.append(attempt)
        best = min(attempts, key=lambda attempt: (len(attempt.problems), attempt.distance))
        if best is not self:
            self.bound.update(best.bound)
            self.problems += best.problems
            self.distance += best.distance
            self._formulas += best._formulas

    def _match_option(self, place: str, value: Any, option: Annotation) -> None:  # Any: by option.
        kind = hints.class_of(option)
        if (rule := slots.array_rule(option)) is not None:
            self._array(place, value, rule)
        elif isinstance(value, Node):
            if (words := slots.shape_of(option)) is not None:
                self._shape(place, "batch size", tuple(value._shape_), words)
            self._container(place, value)
        elif kind is not None and slots.is_record(kind):
            for slot in slots.fields_of(kind):
                self._member(place, value, kind, slot)
        elif kind is not None and slots.is_collection(kind) and typing.get_args(option):
            self._items(place, value, kind, typing.get_args(option))

    def _member(self, place: str, record: Any, cls: type, slot: slots.Slot) -> None:
        if not isinstance(record, dict):
            if hasattr(record, slot.name):
                self._match(f"{place}.{slot.name}", getattr(record, slot.name), slot.annotation)
        elif slot.name in record:
            self._match(f"{place}[{slot.name!r}]", record[slot.name], slot.annotation)
        elif _is_required(cls, slot):
            self._report("field", f"{_said(place)} lacks the key {slot.name!r} of {cls.__name__}")

    def _items(self, place: str, value: Any, kind: type, items: tuple[Annotation, ...]) -> None:
        if isinstance(value, Mapping) and issubclass(kind, Mapping):
            self._alike(place, value.items(), items[1] if len(items) == 2 else Any)
        elif kind is tuple and ... not in items:
            if len(value) != len(items):
                self._report(
                    "type", f"{_said(place)} has {len(value)} items, but needs {len(items)}"
                )
                return
            for at, (item, annotation) in enumerate(zip(value, items, strict=True)):
                self._match(f"{place}[{at}]", item, annotation)
        elif isinstance(value, collections.abc.Collection):
            self._alike(place, enumerate(value), items[0])

    def _alike(
        self, place: str, items: Iterable[tuple[object, object]], annotation: Annotation
    ) -> None:
        """Check the items of a list or dict. A free dimension may differ between them."""
        bound, before = self.bound, len(self.problems)
        for key, item in itertools.islice(items, _MAX_ITEMS):
            self.bound = dict(bound)
            self._match(f"{place}[{key!r}]", item, annotation)
            if len(self.problems) > before:
                break
        self.bound = bound

    # Containers.

    def _container(self, place: str, node: Node) -> None:
        if not isinstance(node, Typed):
            for key in node._keys_():
                if (child := walk.child_of(node, key)) is not None:
                    self._container(f"{place}.{key}", child)
            return
        settle(type(node))
        schema, outer = node._schema_, self.bound
        resized = self._resizable(type(node))
        self.bound = {name: size for name, size in outer.items() if name not in resized}
        self.bound[dims.BATCH] = tuple(node._shape_)
        self.bound.update(zip(slots.named_batch(type(node)) or (), node._shape_, strict=False))
        before = len(self.problems)
        for name, field in schema.fields.items():
            self._field(f"{place}.{name}", node, field)
        strangers = [key for key in node._keys_() if key not in schema.fields]
        if strangers and (node._is_tensorclass_ or schema.options.strict):
            self._report(
                "field", f"{_said(place)} has {strangers}, which {schema.name} does not declare"
            )
        if len(self.problems) == before:
            self._check_not_swapped(place, resized, outer)
        self.bound = outer

    def _resizable(self, cls: type[Typed]) -> set[str]:
        """The names that only the fields of an argument gave, if this class has those fields.

        A function from `Reply` to `Reply` may cut every field short, as each instance has sizes
        of its own.
        """
        given = {id(f) for c in self.survey.classes if issubclass(c, Typed) for f in _fields(c)}
        shapes = [
            slots.shape_of(option) or ()
            for field in _fields(cls)
            if id(field) in given
            for option in slots.options_of(field.hint.annotation)
        ]
        names = {dim.name for shape in shapes for dim in shape}
        return names - self.survey.stated - set(self.survey.parameters)

    def _check_not_swapped(self, place: str, resized: set[str], outer: Bound) -> None:
        changed = {
            name: self.bound[name]
            for name in sorted(resized)
            if name in outer and self.bound.get(name, outer[name]) != outer[name]
        }
        for name, size in changed.items():
            if isinstance(size, int) and [other for other in changed if outer[other] == size]:
                advice = "; the dimensions are in the wrong order, so permute them"
                self._report(
                    "shape", f"{_said(place)} has ", size, f" for `{name}`{advice}", firm=False
                )
                return

    def _field(self, place: str, node: Typed, field: Field) -> None:
        if field.name not in node._keys_():
            if not (node._may_lack_(field) or field.hint.anything or field.optional):
                advice = "keep it, or return a class without it"
                self._report("field", f"{_said(place)} is not set, but is required; {advice}")
            return
        value = getattr(node, field.name)
        if field.hint.per_row and isinstance(value, PerRow):
            for option in field.hint.options:
                if hints.class_of(option) is PerRow:
                    item = (*typing.get_args(option), Any)[0]
                    self._alike(place, enumerate(value.flatten().tolist()), item)
        elif field.hint.container is TensorDict and isinstance(value, Node) and is_stack(value):
            self._container(place, value)  # A lazy stack stacks its children lazily too.
        elif field.hint.batched or node._schema_.options.strict:
            self._match(place, value, field.hint.annotation)
        elif isinstance(value, (Tensor, Node)) and any(map(hints.is_shaped, field.hint.options)):
            # Otherwise a class that is not strict makes tensors of numbers, and lists of rows.
            self._match(place, value, field.hint.annotation)

    # Tensors.

    def _array(self, place: str, value: Any, rule: TensorRule) -> None:
        dtype = getattr(torch, str(value.dtype), None) if isinstance(value, np.ndarray) else None
        dtype = value.dtype if isinstance(value, Tensor) else dtype
        if rule.dtypes is not None and dtype not in rule.dtypes:
            self._report(
                "dtype", f"{_said(place)} has dtype {_dtype_advice(value.dtype, rule.dtypes)}"
            )
        if rule.shape is not None:
            shape = entry_shape(value) if isinstance(value, Tensor) else value.shape
            self._shape(place, "shape", tuple(shape), rule.shape)

    def _shape(
        self, place: str, what: str, shape: Shape, words: tuple[dims.ShapeWord, ...]
    ) -> None:
        for dim, size in dims.align(words, shape) or ():
            is_new = dim.name and dim.name not in self.bound
            if is_new and not dim.broadcasts and size != dims.VARIES:
                self.bound[dim.name], self._sources[dim.name] = size, place
        waits = any(name not in self.bound for dim in words for name in dim.variables)
        if waits and dims.align(words, shape) is not None:
            self._formulas.append((place, shape, words, self.bound))
        else:
            self._compare(place, what, shape, words, self.bound)

    def _compare(
        self, place: str, what: str, shape: Shape, words: tuple[dims.ShapeWord, ...], bound: Bound
    ) -> None:
        expected, pairs = [_expected(dim, bound) for dim in words], dims.align(words, shape)
        wrong = [
            (dim, size, wanted)
            for (dim, size), wanted in zip(pairs or (), expected, strict=False)
            if wanted is not None and not dims.agrees(dim, size, wanted)
        ]
        if pairs is not None and not wrong:
            return
        self.distance += len(wrong) or len(words) + 1
        flat = [n for size in expected for n in (size if isinstance(size, tuple) else [size])]
        same_rank = pairs is not None and len(flat) == len(shape)
        parts: list[Part] = [f"{_said(place)} has {what} ", shape, ", but is annotated "]
        parts.append(f"`[{', '.join(dim.text for dim in words)}]`")
        advice = _shape_advice(shape, flat)
        for dim, _, wanted in wrong[:1]:
            if dim.name in self._sources and wanted != self._arguments.get(dim.name):
                parts += [
                    f", and {_said(self._sources[dim.name])} has ",
                    wanted,
                    f" for `{dim.text}`",
                ]
                advice = "; what shares a dimension must change together"
            elif dim.many:
                parts += [f", where `{dim.text}` is ", wanted]
        parts.append(advice)
        # A size that was rounded, or cut to a default, may equal another dimension only by chance.
        sizes = list(self._arguments.values())
        plain = all(dim.name and size in sizes for dim, size, _ in wrong)
        self.problems.append(Problem("shape", tuple(parts), firm=not same_rank, mixes_up=plain))


def _said(place: str) -> str:
    return "the result" if place == "result" else f"`{place}`"


def _fields(cls: type[Typed]) -> Iterable[Field]:
    return cls._schema_.fields.values()


def _is_required(typed_dict: type, slot: slots.Slot) -> bool:
    # With string annotations, a TypedDict does not see `NotRequired` itself.
    listed = slot.name in getattr(typed_dict, "__required_keys__", ())
    return listed and hints.origin_of(slot.annotation) is not typing.NotRequired


def _expected(dim: dims.ShapeWord, bound: Bound) -> dims.Size | None:
    if dim.formula is None:
        return dim.size if dim.size is not None else bound.get(dim.name)
    if all(name in bound for name in dim.variables):
        return dim.formula(*[bound[name] for name in dim.variables])
    return None


def _is_instance(value: object, option: Annotation) -> bool:
    """Test the outermost class only."""
    rule, kind = slots.array_rule(option), hints.class_of(option)
    if rule is not None:
        return isinstance(value, rule.kind)
    if kind is not None and (issubclass(kind, (Node, PerRow)) or slots.is_collection(kind)):
        return isinstance(value, kind)
    if isinstance(value, np.generic) and kind in (int, float, bool):
        value = value.item()
    contract = Contract(Hint(option))
    return any(test(value) for test in contract.values)


def _wants_item(value: object, annotation: Annotation) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and Hint(annotation).number


def _dtype_advice(found: object, allowed: Sequence[torch.dtype]) -> str:
    floats = all(dtype.is_floating_point for dtype in allowed)
    wanted = "a floating-point one" if floats and len(allowed) > 1 else allowed[0]
    if not floats and len(allowed) > 1:
        wanted = f"one such as {allowed[0]}"
    if allowed[0].is_complex:
        advice = "an operation such as abs() has dropped the imaginary part"
    elif allowed[0] is torch.bool and getattr(found, "itemsize", 0) > 2:
        advice = "combine masks with & and |, and cast only where they are used"
    elif getattr(found, "is_floating_point", False) and not floats:
        divides = found is torch.float32
        advice = "divide with //, and " * divides + "cast only the floating-point tensors"
    elif found is torch.float64:
        advice = "an operand is float64, as NumPy's arrays are, so cast that one"
    else:
        advice = f"cast it with to({allowed[0]})"
    return f"{found}, but its annotation asks for {wanted}; {advice}"


def _shape_advice(shape: Shape, expected: list[int | None]) -> str:
    known = [size for size in expected if size is not None]
    if len(known) == len(expected) and sorted(known) == sorted(shape):
        return "; the dimensions are in another order, so transpose or permute them"
    solid = [size for size in shape if size != 1]
    if len(shape) != len(expected) and solid == [size for size in known if size != 1]:
        more = len(shape) > len(expected)
        return "; squeeze the extra dimension" if more else "; unsqueeze it, or keep the dimension"
    if len(shape) > len(expected):
        return "; a dimension was not reduced, or broadcasting added one"
    if len(shape) < len(expected):
        return "; a dimension was reduced or indexed away"
    if all(
        want is None or abs(want - size) <= 1 for size, want in zip(shape, expected, strict=True)
    ):
        return "; it is off by one, so check the slices and the padding"
    return "; check which dimension is reduced, sliced or joined, and the sizes of the layers"
