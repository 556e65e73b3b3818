"""Padding, ragged entries and pinned memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import torch
from torch import Tensor

from tensordict._algo import assign, densify, padding, ragged, rows, sequences, walk
from tensordict._core import transitions
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Node

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict
    from tensordict._containers.lazy import LazyStackedTensorDict
    from tensordict._ops.collection import TensorCollection

C = TypeVar("C", bound="TensorCollection")


class PaddingOps(Node):
    """Padding, ragged entries and pinned memory."""

    def pad(
        self, pad_size: Sequence[int], value: float = 0.0, inplace: bool = False, safe: bool = True
    ) -> Self:
        """Grow the batch dimensions. Non-tensor entries hold None in the new rows.

        Args:
            pad_size: How much to add before and after each dimension, from the first one on.
                A negative size cuts rows off.
            value: What the new rows of the tensors hold.
            inplace: Let this container take the padded tensors.
            safe: With `inplace`, change nothing unless every entry can be padded. False needs
                less memory, as it replaces the tensors one at a time.
        """
        margins = padding.as_margins(pad_size, self._shape_)
        if not inplace:
            return padding.pad(self, margins, value)
        padding.pad_in_place(self, margins, value, safe)
        return self

    def densify(self, layout: torch.layout = torch.strided) -> Self:
        """Replace lazy stacks with dense containers, nesting the tensors that differ in shape.

        Members that lack a key get an empty tensor, or None for a non-tensor value.

        Args:
            layout: That of the nested tensors: `torch.strided` or `torch.jagged`.
        """
        return densify.Densifier(layout).tree(self)

    def to_padded_tensor(self, padding: float = 0.0, mask_key: NestedKey | None = None) -> Self:
        """Replace each nested tensor with a padded one.

        Args:
            padding: What fills the gaps.
            mask_key: Where to store a mask that is true on data. The batch size must hold -1.
        """
        return densify.to_padded(self, padding, None if mask_key is None else as_path(mask_key))

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """Copy the tensors to page-locked memory, as `DataLoader(pin_memory=True)` does.

        Args:
            num_threads: How many threads share the work. By default the calling one does it.
            inplace: Let this container take the pinned tensors.
        """
        pinned: dict[int, Tensor] = {}
        if num_threads:
            tensors = [t for _, _, t in walk.stored_tensors(self) if isinstance(t, Tensor)]
            with ThreadPoolExecutor(num_threads) as pool:
                copies = pool.map(lambda tensor: tensor.pin_memory(), tensors)
                pinned = dict(zip(map(id, tensors), copies, strict=True))
        result = self._map_(lambda t: pinned[id(t)] if id(t) in pinned else t.pin_memory())
        return assign.taken(self, result, inplace)

    def pin_memory_(self, num_threads: int = 0) -> Self:
        """An older spelling of `pin_memory(inplace=True)`."""
        transitions.warn(
            DeprecationWarning,
            "pin_memory_() replaces the tensors and does not change them. Write "
            "pin_memory(inplace=True).",
        )
        PaddingOps.pin_memory(self, num_threads, inplace=True)
        return self


def pad(
    tensordict: C,
    pad_size: Sequence[int],
    value: float = 0.0,
    inplace: bool = False,
    safe: bool = True,
) -> C:
    """Grow the batch dimensions of a container, as its `pad` method does."""
    if not isinstance(tensordict, Node):
        raise TypeError(f"pad() takes a container, but got a {type(tensordict).__name__}.")
    return PaddingOps.pad(tensordict, pad_size, value, inplace, safe)


def pad_sequence(
    list_of_tensordicts: Sequence[C],
    pad_dim: int = 0,
    padding_value: float
    | Mapping[Any, float] = 0.0,  # Any: the key type of a Mapping is invariant.
    out: C | None = None,
    return_mask: bool | NestedKey = False,
    padding_side: Literal["left", "right"] = "right",
) -> C:
    """Pad each entry to its longest along one dimension, and stack the samples.

    Scalars are stacked as they are. `__post_init__` does not run on the result.

    Args:
        list_of_tensordicts: The samples, which have the same keys.
        pad_dim: The dimension of each entry to pad. If it is a batch dimension, the batch size
            grows too, and non-tensor entries hold None in the padding.
        padding_value: What fills the gaps. A mapping gives a value by key, and 0 for the rest.
        out: A container to write the result into.
        return_mask: The key, or True for "masks", of a nested container with a mask for each
            padded entry, true on data. A tensorclass must declare that field.
        padding_side: Where the padding goes.
    """
    left = ragged.pads_left(padding_side)
    if isinstance(padding_value, Mapping):
        padder = sequences.Padder(
            pad_dim, 0, {as_path(k): v for k, v in padding_value.items()}, left
        )
    else:
        padder = sequences.Padder(pad_dim, padding_value, {}, left)
    key = sequences.MASKS if return_mask is True else as_path(return_mask) if return_mask else None
    batch = sequences.pad_sequence(list_of_tensordicts, padder, key)
    if out is None:
        return batch
    rows.write(out, None, batch, rows.Missing.CREATE)
    return out


@overload
def unpad_sequence(
    padded: TensorDict, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> LazyStackedTensorDict: ...
@overload
def unpad_sequence(
    padded: C, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> C: ...
def unpad_sequence(
    padded: TensorCollection, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> TensorCollection:
    """Undo `pad_sequence`: return a lazy stack of views of the samples, without their masks.

    Args:
        padded: The batch.
        mask: A mask for each padded entry, or one tensor of shape `[samples, length]` for all.
            By default it is the entry "masks".
        pad_dim: As given to `pad_sequence`.
    """
    return sequences.unpad_sequence(padded, mask, pad_dim)
