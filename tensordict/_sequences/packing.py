"""Laying the sequences of a batch end to end, with one row for each token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast, overload

import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.entries.cells import same_value
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.index import along
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Entry, Node, entry_shape, index_entry, kind_of
from tensordict._core.types import KeyPath
from tensordict._padding import sequences
from tensordict._padding import values as text
from tensordict._sequences import jagged
from tensordict._sequences.arguments import C, count_rows
from tensordict._sequences.jagged import Run
from tensordict._torch.tensors import version_of
from tensordict._tree import walk

C_co = TypeVar("C_co", bound=TensorCollection, covariant=True)
R = TypeVar("R", bound=TensorCollection)


@dataclass(frozen=True, eq=False)
class PackedSequences(Generic[C_co]):
    """What `pack_sequences` returns.

    Attributes:
        tokens: The batch, in its class, with one row for each token. An entry that had one value
            for each sequence repeats it for each of its tokens.
        positions: The position of each token in its sequence, from 0.
        sequence_ids: The row of the batch that each token came from.
        offsets: Where each sequence starts, and the last one ends, as int32: the `cu_seqlens` of
            variable-length attention.
        max_length: The length of the longest sequence: its `max_seqlen`.
    """

    tokens: C_co
    positions: Tensor
    sequence_ids: Tensor
    offsets: Tensor
    max_length: int
    _origin: _Origin = field(repr=False)


def pack_sequences(batch: C, keys: Sequence[NestedKey] | None = None) -> PackedSequences[C]:
    """Lay the sequences of a batch end to end. Jagged entries are viewed, and not copied.

    Args:
        batch: A container with one batch dimension, or a lazy stack of sequences.
        keys: The entries that hold the sequences, which must have the same lengths. By default
            they are all jagged entries. Other jagged entries are left out of the tokens.
    """
    rows = count_rows(batch, "pack_sequences")
    if len(batch._shape_) > 1:
        raise DimensionError(
            f"pack_sequences() needs one batch dimension, but got batch size {list(batch._shape_)}."
            " Use flatten() first."
        )
    dense = jagged.without_stacks(batch, "pack_sequences")
    leaves = walk.leaves(dense)
    origin = _Origin(leaves, _runs(dense, leaves, keys))
    counts = origin.offsets.diff().long()
    total = len(next(iter(origin.runs.values())).tokens)
    sequence_ids = torch.repeat_interleave(counts, output_size=total)
    repeat = along(0, sequence_ids, (rows,))

    def pack(path: KeyPath, entry: Entry) -> Entry | None:
        if path in origin.runs:
            return origin.runs[path].tokens
        if jagged.is_ragged(entry):
            return None
        # `index_select` is several times as fast as brackets.
        plain = type(entry) is Tensor and entry.device == sequence_ids.device
        repeated = entry.index_select(0, sequence_ids) if plain else index_entry(entry, repeat)  # type: ignore[union-attr]  # It is a tensor.
        origin.repeats[path] = repeated, _version(repeated)
        return repeated

    starts = origin.offsets.index_select(0, sequence_ids)
    return PackedSequences(
        jagged.rebuilt(dense, total, pack),
        torch.arange(total, device=starts.device).sub_(starts),
        sequence_ids,
        origin.offsets.int(),
        int(counts.max()) if rows else 0,
        origin,
    )


@overload
def unpack_sequences(packed: PackedSequences[C], values: None = None) -> C: ...
@overload
def unpack_sequences(packed: PackedSequences[TensorCollection], values: Tensor) -> Tensor: ...
@overload
def unpack_sequences(packed: PackedSequences[TensorCollection], values: R) -> R: ...
def unpack_sequences(
    packed: PackedSequences[TensorCollection], values: Tensor | TensorCollection | None = None
) -> Tensor | TensorCollection:
    """Undo `pack_sequences`. The jagged tensors are views, and line up with those of the batch.

    An entry that had one value for each sequence has it again. A tensor that was added to the
    tokens, or changed there, becomes jagged. Text that was set there gives a list for each row.

    Args:
        packed: What `pack_sequences` returned.
        values: What to unpack in place of `packed.tokens`: a tensor or a container with one row
            for each token, such as the output of a model.
    """
    if not isinstance(packed, PackedSequences):
        raise TypeError(
            f"unpack_sequences() takes what pack_sequences() returned, but got a "
            f"{type(packed).__name__}. Pass values for each token as the second argument."
        )
    origin, given = packed._origin, packed.tokens if values is None else values
    _check_tokens(given, len(packed.positions))
    if isinstance(given, Tensor):
        return origin.sequences(given)
    result = jagged.rebuilt(given, origin.rows, origin.unpacked)
    for path, entry in origin.leaves.items() if values is None else ():
        left_out = path not in origin.runs and path not in origin.repeats
        if left_out and not walk.has(result, path):
            sequences.put(result, path, entry)
    return result


class _Origin:
    """What unpacking needs to know of the batch.

    Attributes:
        leaves: Its entries.
        runs: Those that were packed.
        repeats: What was made of those that were repeated, and its version then.
    """

    def __init__(self, leaves: Mapping[KeyPath, Entry], runs: dict[KeyPath, Run]) -> None:
        self.leaves, self.runs = leaves, runs
        self.repeats: dict[KeyPath, tuple[Entry, int | None]] = {}
        self.offsets = next(iter(runs.values())).offsets
        self.rows = len(self.offsets) - 1

    def sequences(self, tokens: Tensor, dim: int = 1) -> Tensor:
        # On the same device these are the very offsets of the batch, which torch asks of operands.
        return Run(tokens, self.offsets.to(tokens.device), dim).jagged()

    def unpacked(self, path: KeyPath, entry: Entry) -> Entry:
        repeated, version = self.repeats.get(path, (None, None))
        if entry is repeated and self._is_unchanged(path, entry, version):
            return self.leaves[path]
        if isinstance(entry, Node):
            return self._texts(path, entry)
        if not kind_of(entry).has_rows:
            return kind_of(entry).computed(entry, (self.rows,))
        run = self.runs.get(path)
        return self.sequences(entry, run.dim if run and run.tokens.ndim == entry.ndim else 1)

    def _is_unchanged(self, path: KeyPath, entry: Entry, version: int | None) -> bool:
        original = self.leaves[path]
        if not (isinstance(entry, Tensor) and isinstance(original, Tensor)):
            return False  # Text is left to `_texts`.
        if not kind_of(entry).has_rows or (version is not None and version == _version(entry)):
            return True
        # Pickling changes the version too, and an inference tensor has none.
        counts = self.offsets.diff().to(original.device)
        expected = original.repeat_interleave(counts, dim=0, output_size=len(entry))
        return torch.allclose(entry, expected, rtol=0, atol=0, equal_nan=True)

    def _texts(self, path: KeyPath, entry: Node) -> Entry:
        repeated = self.repeats.get(path, (None,))[0]
        if entry is repeated:
            return self.leaves[path]
        if kind_of(entry).is_constant(entry):
            return kind_of(entry).carried(entry, (self.rows,))
        words = text.by_row(entry, 1)
        if isinstance(repeated, Node) and same_value(text.by_row(repeated, 1), words):
            return self.leaves[path]  # It is a copy of the repeats, as after to().
        edges = self.offsets.tolist()
        return text.listed([words[edges[row] : edges[row + 1]] for row in range(self.rows)])


def _runs(
    batch: Node, leaves: Mapping[KeyPath, Entry], keys: Sequence[NestedKey] | None
) -> dict[KeyPath, Run]:
    """The entries to pack, taken apart."""
    if keys is None:
        paths = [path for path, entry in leaves.items() if jagged.is_ragged(entry)]
    else:
        paths = [as_path(key) for key in ([keys] if isinstance(keys, str) else keys)]
    if not paths:
        raise ValueError(
            "pack_sequences() found no jagged entry. If all sequences have one length, name their "
            "entries in keys."
        )
    runs: dict[KeyPath, Run] = {}
    for path in paths:
        entry = leaves[path] if path in leaves else walk.fetch(batch, path)
        if not (isinstance(entry, Tensor) and _holds_sequences(entry)):
            raise KeyError(f"Key {show_key(path)} holds no tensor with a sequence in each row.")
        runs[path] = Run.of(entry, path)
        _check_lengths(paths[0], runs[paths[0]].offsets, path, runs[path].offsets)
    return runs


def _holds_sequences(tensor: Tensor) -> bool:
    return jagged.is_ragged(tensor) or (kind_of(tensor).has_rows and tensor.ndim > 1)


def _check_lengths(first: KeyPath, offsets: Tensor, other: KeyPath, others: Tensor) -> None:
    if offsets is others or torch.equal(offsets, others.to(offsets)):
        return
    wanted, found = offsets.diff().tolist(), others.diff().tolist()
    row = next(row for row in range(len(found)) if found[row] != wanted[row])
    raise DimensionError(
        f"Packed entries must have the same lengths, but row {row} has {wanted[row]} tokens at "
        f"{show_key(first)} and {found[row]} at {show_key(other)}. Name those to pack in keys."
    )


def _check_tokens(values: object, total: int) -> None:
    if not isinstance(values, (Tensor, Node)):
        raise TypeError(f"values must be a tensor or a container, not a {type(values).__name__}.")
    shape = entry_shape(values)
    if shape[:1] != (total,) or (isinstance(values, Node) and len(shape) > 1):
        raise DimensionError(
            f"Expected one row for each of the {total} tokens, but got shape {list(shape)}."
        )


def _version(entry: Entry) -> int | None:
    """A number that a change in place raises. Text and inference tensors keep none."""
    counted = isinstance(entry, Tensor) and not entry.is_inference()
    return version_of(cast("Tensor", entry)) if counted else None
