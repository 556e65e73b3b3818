"""`@dry_run`, and the record of what it has marked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

T = TypeVar("T")


class Mark(NamedTuple):
    """A marked function or class, and the keywords of its decorator."""

    target: Any  # Any: a class, a function, or whatever another decorator made of one.
    keywords: Mapping[str, object]


# By module. Kept beside the targets and not on them, so that they stay exactly as they were.
_MARKS: dict[str, dict[tuple[str, int], list[Mark]]] = {}


@overload
def dry_run(target: T, /) -> T: ...
@overload
def dry_run(**keywords: object) -> Callable[[T], T]: ...
def dry_run(target: object = None, /, **keywords: object) -> object:
    """Mark a function, a method or an `nn.Module` class for `python -m tensordict check`.

    The check builds the arguments from their annotations, calls the code on tiny CPU tensors and
    compares the result with the return annotation. Marking itself runs nothing. Repeat the
    decorator to check several sets of keywords.

    Args:
        target: What to mark. It is returned unchanged.
        **keywords: The size of a dimension or the value of a parameter, as in `d=12, heads=4`.
    """

    def mark(target: T) -> T:
        inner = definition_of(target)
        if not (isinstance(inner, type) or hasattr(inner, "__code__")):
            raise TypeError(
                f"dry_run marks a function, a method or a class, but got {target!r}. Give sizes by "
                "keyword, as in @dry_run(d=12), and mark a module's class, not an instance."
            )
        line = 0 if isinstance(inner, type) else inner.__code__.co_firstlineno
        place = _MARKS.setdefault(inner.__module__, {}).setdefault((inner.__qualname__, line), [])
        # A definition that runs again replaces its marks, so they never pile up.
        place[:] = [old for old in place if definition_of(old.target) is inner]
        place.append(Mark(target, keywords))
        return target

    return mark if target is None else mark(target)


def definition_of(target: Any) -> Any:  # Any: as in `Mark`.
    """The function or class as it was written, below any decorators."""
    while not isinstance(target, type):
        names = ("__wrapped__", "__func__", "fget", "func")
        inner = next(filter(None, [getattr(target, name, None) for name in names]), None)
        if inner is None:
            break
        target = inner
    return target


def marks_in(module: str) -> list[Mark]:
    """The marks on what a module defines."""
    return [mark for place in _MARKS.get(module, {}).values() for mark in place]


def marks_on(target: object) -> list[Mark]:
    """The marks on one function or class."""
    inner = definition_of(target)
    marks = marks_in(getattr(inner, "__module__", ""))
    return [mark for mark in marks if definition_of(mark.target) is inner]


def keywords_of(cls: type) -> Mapping[str, object]:
    """The keywords with which a class, or its nearest marked base, is built."""
    marks = next(filter(None, [marks_on(base) for base in cls.__mro__]), None)
    return marks[0].keywords if marks else {}
