"""The options of a typed class, given as keywords, in brackets or to the decorator."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tensordict._core.errors import suggestion
from tensordict._core.types import CastFilter, Value
from tensordict._typed.errors import UnknownOptionError

CASTING = ("autocast", "nocast", "tensor_only")
"""The flags that exclude each other."""

FLAGS = (*CASTING, "frozen", "shadow", "skip_post_init_on_rebuild", "strict")
"""The options that brackets take."""

OF_DATACLASS = ("init", "match_args", "order", "unsafe_hash", "eq", "slots")
"""The class keywords that every checker accepts, because `dataclass_transform` defines them."""

_NOT_INHERITED = ("kw_only", "init", "match_args", "order", "unsafe_hash")


class Options(NamedTuple):
    """The options in force for one class. `TensorClass` says what each means."""

    autocast: bool = False
    nocast: bool = False
    tensor_only: bool = False
    frozen: bool = False
    shadow: bool = False
    skip_post_init_on_rebuild: bool = False
    strict: bool = False
    kw_only: bool = False
    cast_filter: CastFilter | None = None
    init: bool = True
    match_args: bool = True
    order: bool = False
    unsafe_hash: bool = False
    eq: bool = False
    slots: bool = False  # It asks for what holds anyway: a name that is no field is refused.


def inherit(parents: Collection[Options], given: Mapping[str, Value]) -> Options:
    """Lay the options that a class gives over those of its bases."""
    chosen: dict[str, Value] = {}
    for parent in parents:
        for name, value in zip(Options._fields, parent, strict=True):
            if value and name not in _NOT_INHERITED:
                chosen.setdefault(name, value)
    if chosen.get("frozen") and not given.get("frozen", True):
        raise TypeError("cannot inherit non-frozen dataclass from a frozen one")
    options = Options(**{**chosen, **given})
    if not (options.cast_filter is None or callable(options.cast_filter)):
        raise TypeError(f"cast_filter must be a function, but got {options.cast_filter!r}.")
    return options


def check_exclusive(options: Options) -> None:
    """Raise if two ways of casting were asked for."""
    chosen = [name for name in CASTING if getattr(options, name)]
    if len(chosen) > 1:
        raise TypeError(
            f"{chosen[0]} is exclusive with {chosen[1]}. Keep one, and turn an inherited one off "
            f"with a class keyword such as {chosen[1]}=False."
        )


def unknown_option(owner: str, name: object, known: Collection[str]) -> UnknownOptionError:
    """The error for an option that a class does not take."""
    generic = "" if isinstance(name, str) else " For type arguments, add Generic[...] to the bases."
    return UnknownOptionError(
        f"{owner} has no option {name!r}.{suggestion(str(name), known)} Its options are "
        f"{list(known)}.{generic}"
    )
