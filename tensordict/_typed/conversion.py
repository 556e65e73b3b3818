"""How a tensorclass stores a value, by its flags and the annotation of the field."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tensordict._core import deprecations
from tensordict._core.node import Node, Route, unwrapped
from tensordict._core.numbers import as_numbers
from tensordict._core.types import Value
from tensordict._tree.write import coerce
from tensordict._typed import objects
from tensordict._typed.base import Typed
from tensordict._typed.errors import CastError
from tensordict._typed.hints import show
from tensordict._typed.schema import Field


def by_default(holder: Typed, field: Field, value: Value, route: Route) -> Value:
    """Wrap what is to stay as it is. The source converts anything else as a TensorDict does."""
    options, hint, shape = holder._schema_.options, field.hint, holder._shape_
    if isinstance(value, (Tensor, Node)):
        return value
    if options.tensor_only:
        # A dict becomes a tensordict, as in PyPI's tensordict. Another mapping is a value.
        is_object = isinstance(value, Mapping) and not isinstance(value, dict)
        stays = is_object and hint.container is not None and hint.container._is_leaf_
        return objects.for_all_rows(value, shape) if stays else value
    if isinstance(value, (int, float, complex)):
        is_cast = options.autocast and hint.exact is not None
        stays = options.nocast or (hint.number and (is_cast or len(shape) > 0))
        if hint.number and not (stays or options.autocast):
            deprecations.number_becomes_tensor(holder._schema_.name, field.name)
    elif isinstance(value, Mapping):
        stays = route is Route.SET or hint.mapping
    elif isinstance(value, np.ndarray):
        stays = options.nocast
    else:
        stays = not (isinstance(value, list) or (route is not Route.SET and hint.tensor))
    return objects.for_all_rows(value, shape) if stays else value


def autocast(holder: Typed, field: Field, value: Value) -> Value:
    """Convert a value to the class that its field is annotated with."""
    schema, kind = holder._schema_, field.hint.exact
    if schema.unresolved:
        deprecations.unresolved_hints(schema.name, schema.unresolved[0].problem)
        return value
    if field.hint.anything and isinstance(value, list):
        return objects.for_all_rows(value, holder._shape_)
    if kind is None or field.hint.anything or field.hint.per_row:
        return value
    if isinstance(value, Node) and value._is_leaf_:
        return value
    if issubclass(kind, Node):
        return _to_container(holder, field, kind, value)
    try:
        if issubclass(kind, Tensor):
            return value if isinstance(value, Tensor) else _to_tensor(value)
        if kind in (int, float, str, bool, complex) or not isinstance(value, kind):
            value = _to_object(field, kind, value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CastError(
            f"Cannot cast a {type(value).__name__} to {show(field.hint.annotation)} for "
            f"{schema.name}.{field.name}: {error}"
        ) from error
    return (
        value if isinstance(value, (Tensor, Node)) else objects.for_all_rows(value, holder._shape_)
    )


def _to_tensor(value: Value) -> Tensor:
    tensor = as_numbers(value)
    return torch.as_tensor(value) if tensor is None else tensor


def _to_object(field: Field, kind: type, value: Value) -> Value:
    if kind is np.ndarray:
        return np.asarray(value)
    # A subscripted or abstract class, such as `Sequence[int]`, is no recipe for a conversion.
    is_recipe = field.hint.options[0] is kind and not getattr(kind, "__abstractmethods__", None)
    return kind(value) if is_recipe and not getattr(kind, "_is_protocol", False) else value


def _to_container(holder: Typed, field: Field, kind: type[Node], value: Value) -> Value:
    if isinstance(value, kind):
        return value
    if isinstance(value, Node) and not issubclass(kind, Typed):
        return coerce.shallow_copy(unwrapped(value)) if value._is_tensorclass_ else value
    if not isinstance(value, (Mapping, Node)):
        raise CastError(
            f"Cannot cast a {type(value).__name__} to {kind.__name__} for {holder._schema_.name}."
            f"{field.name}. Pass a dict or a container."
        )
    if isinstance(value, Node) or holder._nested_class_(field) is not None:
        return holder._convert_annotated_(field, value, Route.MERGE)
    return coerce.admit(holder._source_, field.name, value)
