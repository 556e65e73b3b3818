"""Containers in a DataLoader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, TypeVar, overload

from tensordict._api.collection import TensorCollection
from tensordict._core.entries.stacked import members_of
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._padding.collation import Collator, stack_samples

C = TypeVar("C", bound=TensorCollection)


# Any: the key type of a Mapping is invariant, and keys are strings or tuples.
@overload
def collate(
    batch: list[C] | C,
    *,
    pad_keys: Mapping[Any, float] | None = None,
    nested_keys: Sequence[NestedKey] | None = None,
    mask_key: NestedKey | None = None,
) -> C: ...
@overload
def collate(
    batch: object,
    *,
    pad_keys: Mapping[Any, float] | None = None,
    nested_keys: Sequence[NestedKey] | None = None,
    mask_key: NestedKey | None = None,
) -> Value: ...
def collate(
    batch: object,
    *,
    pad_keys: Mapping[Any, float] | None = None,
    nested_keys: Sequence[NestedKey] | None = None,
    mask_key: NestedKey | None = None,
) -> Value:
    """Batch a list of samples: a `collate_fn` that can pad.

    Containers keep their class. They are stacked densely where keys and shapes agree, and lazily
    elsewhere. Dicts, tuples and lists are collated item by item, and the rest as torch does it.

    Args:
        batch: The samples. Anything but a list with items is returned as it is.
        pad_keys: The entries to pad along their first dimension, each with its padding value.
        nested_keys: The entries to gather into jagged tensors.
        mask_key: The key of a nested container with a mask for each of `pad_keys`, true on data.
            A tensorclass must declare that field.
    """
    if not isinstance(pad_keys, (Mapping, NoneType)):
        raise TypeError(f"pad_keys maps each key to its fill value, but got {pad_keys!r}.")
    jagged = [nested_keys] if isinstance(nested_keys, str) else nested_keys or ()
    collator = Collator(
        {as_path(key): value for key, value in (pad_keys or {}).items()},
        [as_path(key) for key in jagged],
        None if mask_key is None else as_path(mask_key),
    )
    if isinstance(batch, Node) and members_of(batch) and (pad_keys or jagged):
        return collator.rows(batch)
    return collator.samples(batch) if isinstance(batch, list) and batch else batch


def default_collate(batch: Sequence[Node] | Node, *, collate_fn_map: object = None) -> Node:
    """What torch's default `collate_fn` does with containers."""
    # A container that is its own dataset has read the whole batch at once.
    return batch if isinstance(batch, Node) else stack_samples(batch)
