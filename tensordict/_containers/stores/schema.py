"""Allocating zeros from a schema, wherever they are to lie."""

from __future__ import annotations

import torch

from tensordict._api.backends import Schema
from tensordict._containers.dense import TensorDict
from tensordict._core.errors import show_key
from tensordict._core.keys import as_path
from tensordict._core.layout import as_shape
from tensordict._core.types import ShapeLike


def blank(schema: Schema, batch_size: ShapeLike | None) -> TensorDict:
    """A container of zeros that take no memory: each tensor is one zero, expanded."""
    batch, entries = as_shape(batch_size), {}
    for key, item in schema.items():
        if not (
            isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[1], torch.dtype)
        ):
            raise TypeError(
                f"The schema must give a feature shape and a torch.dtype for each key, but for "
                f"{show_key(as_path(key))} it gives {item!r}."
            )
        entries[key] = torch.zeros((), dtype=item[1], device="cpu").expand(
            batch + as_shape(item[0])
        )
    return TensorDict(entries, batch)
