"""Padding the jagged entries of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core.entries.stacked import is_stack
from tensordict._core.errors import show_key
from tensordict._core.keys import as_path
from tensordict._core.node import Entry, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath
from tensordict._padding import ragged
from tensordict._sequences import jagged
from tensordict._sequences.arguments import C, count_rows
from tensordict._sequences.jagged import Run
from tensordict._tree import structure, walk

Side: TypeAlias = Literal["left", "right"]
T = TypeVar("T")


def pad_ragged(
    batch: C,
    value: float | Mapping[Any, float] = 0,  # Any: the key type of a Mapping is invariant.
    side: Side | Mapping[Any, Side] = "right",
) -> tuple[C, TensorDict]:
    """Pad each jagged entry to its longest row. The other entries are shared.

    Args:
        batch: A container, or a lazy stack whose members hold tensors of different lengths.
        value: What fills the gaps. A mapping gives a value by key, and 0 for the other entries.
        side: Where the gaps go. A mapping gives a side by key, and "right" for the others.

    Returns:
        The padded batch, in its class, and a mask of shape `[rows, longest]` under the key of
        each padded entry, which is true for real values.
    """
    rows = count_rows(batch, "pad_ragged")
    fills, sides = _ByKey[float]("value", value, 0), _ByKey[Side]("side", side, "right")
    for given in (sides.default, *sides.given.values()):
        if given not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', but got {given!r}.")
    dense = jagged.without_stacks(batch, "pad_ragged")
    masks: list[tuple[KeyPath, Entry]] = []

    def pad(path: KeyPath, entry: Entry) -> Entry:
        if not jagged.is_ragged(entry) and (dense is batch or not _could_vary(batch, path)):
            return entry
        run = Run.of(cast("Tensor", entry), path)
        mask = _mask(run.offsets.diff(), sides.at(path) == "left")
        masks.append((path, mask))
        return _padded(run, mask, _exact(fills.at(path), run.tokens.dtype, path))

    padded = jagged.rebuilt(dense, rows, pad)
    for option in (fills, sides):
        option.check_keys(dense, [path for path, _ in masks])
    names = batch._names_ and batch._names_[:1]
    layout = TensorDict(batch_size=[rows], device=batch._device_, names=names)
    return padded, cast("TensorDict", structure.assemble(layout, masks))


class _ByKey(Generic[T]):
    """An argument that is one value for all entries, or a mapping from keys to values."""

    def __init__(self, name: str, argument: T | Mapping[Any, T], default: T) -> None:
        self.name = name
        self.given: dict[KeyPath, T] = {}
        self.default: T = default
        if isinstance(argument, Mapping):
            self.given = {as_path(key): item for key, item in argument.items()}
        else:
            self.default = argument

    def at(self, path: KeyPath) -> T:
        return self.given.get(path, self.default)

    def check_keys(self, batch: Node, padded: list[KeyPath]) -> None:
        for path in self.given:
            if path in padded or (len(path) == 1 and path[0] in batch._unset_fields_()):
                continue
            if not walk.has(batch, path):
                raise walk.not_found(batch, path)
            raise KeyError(
                f"{self.name} names {show_key(path)}, which is not jagged. The jagged entries are "
                f"[{', '.join([show_key(each) for each in padded])}]."
            )


def _could_vary(batch: Node, path: KeyPath) -> bool:
    """Whether a lazy stack holds rows at `path` that only happen to have one length.

    They get a mask too, so that the keys of the masks do not depend on the data.
    """
    holder = walk.owner_of(batch, path)
    if holder is None or not is_stack(holder) or not holder._has_(path[-1]):
        return False
    described = holder._describe_(path[-1])
    is_stacked_tensor = walk.is_tensor(described) and kind_of(described).has_rows
    return is_stacked_tensor and len(holder._shape_) == 1 < len(entry_shape(described))


def _mask(lengths: Tensor, left: bool) -> Tensor:
    longest = int(lengths.max()) if len(lengths) else 0
    steps = torch.arange(longest, device=lengths.device)
    return (steps.flip(0) if left else steps) < lengths.unsqueeze(1)


def _padded(run: Run, mask: Tensor, fill: float) -> Tensor:
    tokens = run.tokens
    result = tokens.new_full((*mask.shape, *tokens.shape[1:]), fill)
    if tokens.ndim == 1:
        return result.masked_scatter_(mask, tokens)
    # It copies whole tokens, where the call above would test the mask for each feature.
    result.flatten(0, 1).index_copy_(0, mask.flatten().nonzero().squeeze(1), tokens)
    return result.movedim(1, run.dim)


def _exact(fill: float, dtype: torch.dtype, path: KeyPath) -> float:
    """Refuse a value that would change on its way in: -100 would pad a mask with True."""
    if not hasattr(fill, "__float__"):
        raise TypeError(f"value must be a number, but got {fill!r} for key {show_key(path)}.")
    if dtype.is_floating_point or dtype.is_complex:
        return fill
    if fill % 1 != 0 or (dtype is torch.bool and fill not in (0, 1)):
        raise ValueError(
            f"Cannot pad key {show_key(path)} with {fill}, as it holds {dtype}. Give value as a "
            "mapping, with a number for each key."
        )
    ragged.check_fill(fill, dtype, path)
    return fill
