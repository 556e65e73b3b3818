"""Calling `__post_init__`, with the `InitVar`s that it takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from tensordict._core.types import Value
from tensordict._typed.schema import Field, Schema


class PostInit:
    """How to call the `__post_init__` of one class.

    Attributes:
        takes: Whether it accepts the `InitVar`s.
        needs: Whether it cannot be called without them.
    """

    def __init__(self, cls: Any, schema: Schema) -> None:  # Any: the method is the user's.
        self.schema = schema
        self.takes = self.needs = False
        self.keywords: dict[str, str] = {}
        if schema.init_vars:
            signature = inspect.signature(cls.__post_init__)
            self.takes = _binds(signature, 1 + len(schema.init_vars))
            self.needs = self.takes and not _binds(signature, 1)
            named = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
            self.keywords = dict(zip(schema.init_vars, [p.name for p in named[1:]], strict=False))

    def call(self, instance: Any, given: Mapping[str, Value]) -> None:  # Any: as above.
        """Run it with the `InitVar`s that were given, and with defaults for those it needs."""
        if not (self.needs or given):
            instance.__post_init__()
        elif self.needs or not all([name in self.keywords for name in given]):
            fields = self.schema.init_vars.values()
            instance.__post_init__(
                *[given[f.name] if f.name in given else self._default(f) for f in fields]
            )
        else:
            instance.__post_init__(**{self.keywords[name]: value for name, value in given.items()})

    def _default(self, field: Field) -> Value:
        if not field.has_default:
            raise TypeError(
                f"{self.schema.name}.__post_init__() needs the InitVar {field.name!r}, which only "
                "the constructor is given. Give it a default, or set skip_post_init_on_rebuild."
            )
        return field.default


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
