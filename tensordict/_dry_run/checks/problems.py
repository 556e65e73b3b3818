"""A mistake as one run sees it, and its message in the names of the dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from tensordict._core.types import Shape

Code: TypeAlias = Literal[
    "shape",
    "dtype",
    "type",
    "field",
    "wiring",
    "exception",
    "broadcast",
    "reshape",
    "lossy-cast",
    "argument",
    "import",
    "timeout",
    "not-run",
    "nothing-marked",
]
Part: TypeAlias = str | int | Shape
"""A piece of a message. Sizes stay numbers until it is known what to call them."""


class SourceLine(NamedTuple):
    """A line of a file."""

    path: str
    line: int


class Problem(NamedTuple):
    """Something that went wrong in one run.

    Attributes:
        parts: The message.
        stack: The user's lines that led to it, the deepest first.
        suspect: A size that is suspicious only if it is a dimension, and no literal.
        firm: Whether other sizes or values could not make it go away.
        mixes_up: Whether it is about sizes that must be equal, and not about their being too
            small or indivisible.
    """

    code: Code
    parts: tuple[Part, ...]
    stack: tuple[SourceLine, ...] = ()
    suspect: int | None = None
    firm: bool = False
    mixes_up: bool = False

    @property
    def sizes(self) -> list[int]:
        """Every size that the message mentions."""
        numbers = [part for part in self.parts if not isinstance(part, str)]
        return [size for part in numbers for size in ((part,) if isinstance(part, int) else part)]

    def resembles(self, other: Problem) -> bool:
        """Say whether another run met the same thing, perhaps with other sizes."""
        same_place = (self.code, self.stack) == (other.code, other.stack)
        return same_place and _outline(self.parts) == _outline(other.parts)


def _outline(parts: Sequence[Part]) -> list[object]:
    return [len(part) if isinstance(part, tuple) else type(part) for part in parts]


def listed(shapes: Sequence[Shape]) -> list[Part]:
    """Shapes with commas and an "and" between them."""
    parts: list[Part] = []
    for at, shape in enumerate(shapes):
        parts += [" and " if at == len(shapes) - 1 else ", ", shape] if at else [shape]
    return parts


def spell(problem: Problem, sizes: Mapping[str, int], twin: Twin | None = None) -> str:
    """The message, with each size as a formula of names.

    One run cannot tell `b+t` from a literal 12. A formula that also holds in a `twin` run with
    other sizes is no coincidence.
    """
    found = problem.sizes
    others, other_sizes = (twin.problem.sizes, twin.sizes) if twin else (found, sizes)
    names = {name: (size, other_sizes.get(name, -1)) for name, size in sizes.items()}
    words = iter([_name(pair, names) for pair in zip(found, others, strict=True)])
    text = ""
    for part in problem.parts:
        if isinstance(part, str):
            text += part
        elif isinstance(part, int):
            text += f"`{next(words)}`"
        else:
            text += f"`[{', '.join(next(words) for _ in part)}]`"
    return text


class Twin(NamedTuple):
    """The same problem in a run with other sizes."""

    problem: Problem
    sizes: Mapping[str, int]


_Pair: TypeAlias = tuple[int, int]  # One size in the two runs.


def _name(wanted: _Pair, names: Mapping[str, _Pair]) -> str:
    exact = [name for name, pair in names.items() if pair == wanted]
    if len(exact) == 1 and wanted[0] != 1:
        return "_" if exact[0].startswith("_") else exact[0]
    if wanted[0] == wanted[1]:
        return str(wanted[0])
    return next(_formulas(wanted, names), str(wanted[0]))


def _formulas(wanted: _Pair, names: Mapping[str, _Pair]) -> Iterator[str]:
    """Formulas that give the wanted size in both runs, the simplest first."""
    names = {name: pair for name, pair in names.items() if min(pair) > 1}
    products = {
        "*".join(chosen): (
            math.prod(names[name][0] for name in chosen),
            math.prod(names[name][1] for name in chosen),
        )
        for count in (1, 2, 3)
        for chosen in itertools.combinations_with_replacement(names, count)
    }
    yield from (text for text, pair in products.items() if pair == wanted)
    for text, (first, second) in products.items():
        offset, factor = wanted[0] - first, wanted[0] // first
        if wanted[1] - second == offset and abs(offset) <= 4:
            yield f"{text}{offset:+}"
        if (first * factor, second * factor) == wanted:
            yield f"{factor}*{text}"
    for (a, left), (b, right) in itertools.permutations(names.items(), 2):
        if (left[0] + right[0], left[1] + right[1]) == wanted:
            yield f"{a}+{b}"
        if (left[0] - right[0], left[1] - right[1]) == wanted:
            yield f"{a}-{b}"
        if (left[0], left[1]) == (wanted[0] * right[0], wanted[1] * right[1]):
            yield f"{a}//{b}"
        if (left[0] * (right[0] - 1), left[1] * (right[1] - 1)) == wanted:
            yield f"{a}*({b}-1)"
    for divisor, offset in itertools.product((2, 4, 8, 3, 16, 32), (0, 1)):
        for name, pair in names.items():
            if (pair[0] // divisor + offset, pair[1] // divisor + offset) == wanted:
                yield f"{name}//{divisor}" + "+1" * offset
