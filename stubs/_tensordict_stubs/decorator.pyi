import dataclasses
from collections.abc import Callable
from typing import TypeVar, dataclass_transform, overload

from tensordict._core.types import CastFilter

_T = TypeVar("_T")

# No annotation can say "the same class, with one more base". The mypy plugin adds the base.
@overload
@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, dataclasses.Field))
def tensorclass(
    cls: type[_T],
    /,
    *,
    autocast: bool = ...,
    frozen: bool = ...,
    nocast: bool = ...,
    shadow: bool = ...,
    tensor_only: bool = ...,
    skip_post_init_on_rebuild: bool = ...,
    cast_filter: CastFilter | None = ...,
    kw_only: bool = ...,
    strict: bool = ...,
) -> type[_T]:
    """Turn a class with annotated fields into a tensorclass.

    Only mypy, with the plugin, sees the methods that this adds. Every checker sees those of a
    subclass of `TensorClass`.
    """

@overload
def tensorclass(
    *,
    autocast: bool = ...,
    frozen: bool = ...,
    nocast: bool = ...,
    shadow: bool = ...,
    tensor_only: bool = ...,
    skip_post_init_on_rebuild: bool = ...,
    cast_filter: CastFilter | None = ...,
    kw_only: bool = ...,
    strict: bool = ...,
) -> Callable[[type[_T]], type[_T]]:
    """Return a decorator that makes a tensorclass with these options."""
