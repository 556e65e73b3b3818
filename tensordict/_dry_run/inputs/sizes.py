"""A size for each dimension, all different, so that a size tells which dimension it is."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from tensordict._dry_run.inputs.survey import Survey

MAX_ELEMENTS = 2**22
"""No dimension is scaled up if an argument would then have more elements than this."""

# What a name says about its size. A wrong guess costs one attempt, never a report.
_LIMIT = re.compile(r"max|vocab|capacity|context|ctx|block_size|positions")
_REPEATS = re.compile(r"layer|depth|blocks|level|stage|kv|octave|downs|dilation")
_POSITION = re.compile(r"(_id|_?idx|index|_token|^start|^offset)$")
_DIVISOR = re.compile(r"head(s|$)|group|patch|stride|factor|scale|ratio|window|chunk|pool|hop")
_SMALL = re.compile(r"kernel|^k$|top_?k|_k$|radius|steps|iter")


class Recipe(NamedTuple):
    """One way to choose the inputs of a run.

    Attributes:
        unit: What the sizes are multiples of.
        scaled: The dimensions that `unit` applies to: the last two of each shape, all but the
            first, all, or only the last of a floating-point tensor.
        counts: How the `int` parameters that are in no shape compare with the other sizes.
        reverse: Whether the first dimension is the largest, and not the smallest.
        shift: How many primes to skip. A second run with other sizes tells names from chance.
        loose: The dimensions of whatever states no shape, if not the usual ones.
        span: The dimension that integers range over, instead of being 0 or 1.
        ordered: Whether values rise along the last dimension, and floats add up to one there.
    """

    unit: int = 1
    scaled: Literal["last", "inner", "all", "wave"] = "last"
    counts: Literal["small", "large", "by name", "halving"] = "small"
    reverse: bool = False
    shift: int = 0
    loose: tuple[str, ...] | None = None
    span: str | None = None
    ordered: bool = False


class Sizes:
    """The size of each dimension. One that was not foreseen gets the next free prime.

    Attributes:
        known: The sizes, by name.
        used: The names whose size has been asked for.
    """

    def __init__(self, fixed: dict[str, int], avoided: Collection[int] = ()) -> None:
        self.known = dict(fixed)
        self.used: set[str] = set()
        self._taken = set(fixed.values())
        self._avoided = set(avoided)

    def of(self, name: str) -> int:
        """The size of a dimension."""
        self.used.add(name)
        if name not in self.known:
            self.known[name] = self.next_prime()
        return self.known[name]

    def next_prime(self, start: int = 5, unit: int = 1) -> int:
        """Take a prime that is not in use, times `unit`. Code is full of literal 2s and 3s."""
        unused = (p for p in _primes(start) if not {p, p * unit} & self._taken)
        prime = next(p for p in unused if p * unit not in self._avoided)
        self._taken.update((prime, prime * unit))
        return prime * unit


def choose(survey: Survey, recipe: Recipe, literals: Collection[int] = ()) -> Sizes:
    """Size every dimension that the survey found, avoiding the integers in the code."""
    dimensions = survey.dimensions
    named = {*dimensions, *survey.parameters, *survey.in_results}
    given = {k: v for k, v in survey.given.items() if type(v) is int and v >= 0}
    fixed = {k: v for k, v in survey.defaults.items() if k in named} | given
    written = [size for shape in survey.shapes for size in shape if isinstance(size, int)]
    # 2 and 3 are never sizes by themselves, and are needed as small multipliers.
    avoided = [n for n in (*literals, *written, *survey.defaults.values()) if n > 3]
    sizes = Sizes(fixed, avoided)
    free = [name for name in dict.fromkeys(dimensions + survey.parameters) if name not in fixed]
    limits = [name for name in free if _LIMIT.search(name)]
    shapes = [name for name in free if name in dimensions and name not in limits]
    counts = [name for name in free if name not in dimensions and name not in limits]
    scaled = _scaled(survey, recipe, shapes, fixed)
    if recipe.counts == "halving":
        sizes.known |= {name: 2 ** (len(counts) - at) for at, name in enumerate(counts[-8:])}
    elif recipe.counts == "by name":
        sizes.known |= _by_name(counts)
        scaled += [name for name in counts if name not in sizes.known and not _SMALL.search(name)]
    shapes = shapes[::-1] if recipe.reverse else shapes
    order = shapes + counts if recipe.counts == "large" else counts + shapes
    first = _first_multiplier(recipe)
    for _ in range(recipe.shift):
        sizes.next_prime(first if scaled else 5)
    for name in order:
        if name in scaled:
            # A large unit is for images and waves. The width of a layer needs only a few factors.
            is_width = name in counts and recipe.unit > 32
            sizes.known[name] = sizes.next_prime(first, 8 if is_width else recipe.unit)
    for name in order:
        if name not in sizes.known:
            sizes.known[name] = sizes.next_prime()
    for name in limits:
        sizes.known[name] = sizes.next_prime(max([5, *sizes.known.values()]))
    return sizes


def _first_multiplier(recipe: Recipe) -> int:
    return 2 if recipe.unit >= 32 else 3


def _by_name(counts: list[str]) -> dict[str, int]:
    divisors = itertools.cycle((4, 2, 8))
    positions = {name: 1 for name in counts if _POSITION.search(name)}
    return positions | {
        name: 2 if _REPEATS.search(name) else next(divisors)
        for name in counts
        if name not in positions and (_REPEATS.search(name) or _DIVISOR.search(name))
    }


def _scaled(survey: Survey, recipe: Recipe, free: list[str], fixed: dict[str, int]) -> list[str]:
    """The dimensions to multiply by the unit, from the last on, while the inputs stay small."""
    if recipe.unit == 1:
        return []
    if recipe.scaled == "wave":
        leading = survey.batches | {shape[0] for shape in survey.shapes if len(shape) > 1}
        waves: list[str | int] = [name for name in free if name in survey.waves - leading]
        wanted = waves[:1]
    else:
        depth = 2 if recipe.scaled == "last" else max(map(len, survey.shapes), default=0)
        inner = [s if recipe.scaled == "all" or len(s) == 1 else s[1:] for s in survey.shapes]
        wanted = [s[-at] for at in range(1, depth + 1) for s in inner if len(s) >= at]

    def estimate(word: str | int, scaled: list[str]) -> int:
        if isinstance(word, int):
            return word
        multipliers = _primes(_first_multiplier(recipe))
        sizes = {name: next(multipliers) * recipe.unit for name in scaled}
        return (sizes | fixed).get(word, 7)

    scaled: list[str] = []
    for name in dict.fromkeys(wanted):
        if isinstance(name, str) and name in free:
            more = [*scaled, name]
            elements = [math.prod(estimate(word, more) for word in s) for s in survey.shapes]
            scaled = more if max(elements) <= MAX_ELEMENTS else scaled
    return scaled


def _primes(start: int) -> Iterator[int]:
    for number in itertools.count(start):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
