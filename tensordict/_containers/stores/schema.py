"""Allocating zeros from a schema, wherever they are to lie. A backend loads only if it is used."""

from __future__ import annotations

from typing import cast

import torch

from tensordict._api.backends import LeafSchema
from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._core.errors import show_key
from tensordict._core.keys import as_path
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node, Reason, unwrapped
from tensordict._core.types import DeviceLike, ShapeLike, Value
from tensordict._tree import versions

_STORAGES = (None, "memmap", "shared", "h5", "zarr", "redis", "dragonfly")


def allocate(
    cls: type[Node],
    schema: LeafSchema,
    batch_size: ShapeLike | None,
    storage: str | None,
    device: DeviceLike | None,
    options: dict[str, Value],
) -> Node:
    """What `from_schema` does."""
    if storage not in _STORAGES:
        raise ValueError(f"storage must be one of {list(_STORAGES)}, but got {storage!r}.")
    zeros: Node = blank(schema, batch_size)
    if not hasattr(cls, "_schema_"):
        return _placed(zeros, storage, device, options)
    shell = object.__new__(cls)._wrap_(zeros, Reason.SHELL)
    # Without a record of its schema version, the data would be migrated when it is next opened.
    is_versioned = storage not in (None, "shared") and versions.of_tree(shell)
    return cls._ingest_(
        unwrapped(_placed(shell if is_versioned else zeros, storage, device, options))
    )


def blank(schema: LeafSchema, batch_size: ShapeLike | None) -> TensorDict:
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


def _placed(
    zeros: Node, storage: str | None, device: DeviceLike | None, options: dict[str, Value]
) -> Node:
    target = as_device(device)
    if storage is not None and storage not in ("memmap", "shared"):
        from tensordict._containers.stores import entry_points

        return entry_points.save_zeros(zeros, storage, target, options)
    if storage == "memmap":
        if target is not None and target.type != "cpu":
            raise ValueError(f"Memory-mapped tensors lie on the CPU, but got device={device!r}.")
        mapped = TensorCollection.memmap_like(cast("TensorCollection", zeros), **options)
        return mapped if isinstance(mapped, Node) else mapped.result()
    if options:
        raise TypeError(f"from_schema(storage={storage!r}) does not take {sorted(options)}.")
    dense = zeros._map_(lambda t: torch.zeros(t.shape, dtype=t.dtype, device=target), False, target)
    return dense if storage is None else cast("TensorDict", dense).share_memory_()
