"""Letting `@typeguard.typechecked` on a class check its generated `__init__`.

typeguard rewrites each method from the source of its module, where a generated one is not to be
found, and it has no hook. But it builds each property of the class anew, by calling the property's
own class. So a property of a class of ours tells us that the decorator was applied.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Union, no_type_check

from tensordict._typed.base import Typed
from tensordict._typed.hints import Annotation
from tensordict._typed.schema import Field, settle


def watch(cls: type[Typed]) -> None:
    """Prepare a class with a generated `__init__` for the decorator."""

    @no_type_check
    def owner(instance):
        """The getter of the property, which is the part that typeguard passes on."""
        return cls

    setattr(cls, "_typeguard_", _Tripwire(owner))  # noqa: B010  Checkers need not know it.


class _Tripwire(property):
    def __init__(self, fget: Callable[[object], type[Typed]], **rebuilt: object) -> None:
        super().__init__(fget)
        if rebuilt and "typeguard" in sys.modules:
            cls = fget(None)
            cls.__init__ = _checked(cls, vars(cls)["__init__"])  # type: ignore[method-assign]  # As a decorator does.

    @no_type_check
    def __call__(self):
        """beartype knows no subclass of property, and refuses a member that it cannot call."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Tripwire, (self.fget,)  # cloudpickle sends a local class whole.


def _checked(cls: type[Typed], init: Callable[..., None]) -> Callable[..., None]:
    import typeguard

    signature = inspect.signature(init)

    @functools.wraps(init)
    def __init__(self: Typed, /, *args: object, **kwargs: object) -> None:
        settle(cls)
        given = {**dict(zip(list(signature.parameters)[1:], args, strict=False)), **kwargs}
        for name, field in cls._schema_.fields.items():
            try:
                if name in given:
                    typeguard.check_type(given[name], _accepted(field))
            except typeguard.TypeCheckError as error:
                error.append_path_element(f'argument "{name}"')
                raise
        init(self, *args, **kwargs)

    __init__.__annotations__ = init.__annotations__  # From Python 3.14 on, `wraps` does not.
    return __init__


def _accepted(field: Field) -> Annotation:
    """A `PerRow` field takes lists and single values too."""
    return Any if field.hint.per_row else Union[tuple(field.hint.options)]  # noqa: UP007  The members are computed.
