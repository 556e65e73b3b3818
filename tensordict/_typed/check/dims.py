"""The shape language of jaxtyping, matched against shapes alone so that no data is read."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensordict._core.types import Shape

BATCH = "*batch"
VARIES = -1
"""The size of a dimension that differs between rows. It matches any size."""

Size: TypeAlias = "int | Shape"


class ShapeWord(NamedTuple):
    """One word of a shape. With neither name, size nor formula it matches anything."""

    text: str
    name: str = ""  # Starts with a star if it stands for several dimensions.
    size: int | None = None
    many: bool = False
    broadcasts: bool = False
    formula: Callable[..., int] | None = None
    variables: tuple[str, ...] = ()


def parse(text: str) -> tuple[ShapeWord, ...]:
    """Read a shape such as `"*batch n 3"`, which jaxtyping has already found well formed."""
    return tuple(_parse_word(word) for word in text.split())


def _parse_word(word: str) -> ShapeWord:
    if word == "...":
        return ShapeWord(word, many=True)
    label, _, rest = word.rpartition("=")
    body = rest.lstrip("#*_?")
    marks = label + rest[: len(rest) - len(body)]
    many, broadcasts = "*" in marks, "#" in marks
    if "_" in rest[: len(rest) - len(body)] or not body:
        return ShapeWord(word, many=many)
    if body.isdigit():
        return ShapeWord(word, size=int(body), broadcasts=broadcasts)
    if body.isidentifier():
        return ShapeWord(word, "*" * many + body, many=many, broadcasts=broadcasts)
    if "{" in body:
        raise TypeError(f"the dimension {word!r} refers to the arguments of a function")
    names = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    variables = tuple(sorted(names - {"min", "max"}))
    # The text comes from the user's own annotation, and a function is what Dynamo can trace.
    formula = eval(f"lambda {', '.join(variables)}: {body}", {})
    return ShapeWord(word, broadcasts=broadcasts, formula=formula, variables=variables)


def align(dims: tuple[ShapeWord, ...], shape: Shape) -> list[tuple[ShapeWord, Size]] | None:
    """Pair each word with its size or sizes. Give None if the ranks disagree."""
    extra = len(shape) - len(dims)
    pairs: list[tuple[ShapeWord, Size]] = []
    at = 0
    for dim in dims:
        width = extra + 1 if dim.many else 1
        if width < 0 or at + width > len(shape):
            return None
        pairs.append((dim, shape[at : at + width] if dim.many else shape[at]))
        at += width
    return pairs if at == len(shape) else None


def least_rank(dims: tuple[ShapeWord, ...], batch_ndim: int) -> int:
    """The fewest dimensions that a shape can match in a container with this many."""
    return sum([batch_ndim if dim.name == BATCH else not dim.many for dim in dims])


def broadcast(first: Shape, second: Shape) -> Shape | None:
    """The shape that two broadcast to, or None. Unlike torch's, this knows `VARIES`."""
    ndim = max(len(first), len(second))
    first, second = [(1,) * (ndim - len(shape)) + shape for shape in (first, second)]
    sizes = []
    for one, other in zip(first, second, strict=True):
        if one != other and one not in (1, VARIES) and other not in (1, VARIES):
            return None
        sizes.append(other if one == 1 or (one == VARIES and other != 1) else one)
    return tuple(sizes)


def agrees(dim: ShapeWord, found: Size, expected: Size) -> bool:
    """Say whether a size, or a run of sizes, may stand where `expected` is asked for."""
    if not isinstance(found, tuple) or not isinstance(expected, tuple):
        return found == expected or VARIES in (found, expected) or (dim.broadcasts and found == 1)
    skipped = len(expected) - len(found)
    if skipped < 0 or (skipped and not dim.broadcasts):
        return False
    return all([agrees(dim, size, expected[skipped + at]) for at, size in enumerate(found)])
