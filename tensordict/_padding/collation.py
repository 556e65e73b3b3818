"""Batching the samples of a DataLoader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensordict._core import build
from tensordict._core.entries.stacked import is_stack
from tensordict._core.errors import show_key
from tensordict._core.index import along
from tensordict._core.keys import KeyTree, key_tree
from tensordict._core.node import Node, Reason, kind_of, unwrapped
from tensordict._core.types import KeyPath, Value
from tensordict._padding import ragged, sequences
from tensordict._tree import combine, structure, walk


def stack_samples(samples: Sequence[Node]) -> Node:
    """Stack densely, and lazily where that fails. Trying is much faster than comparing first."""
    try:
        return combine.stack(samples, 0)
    except RuntimeError:
        return combine.stack(samples, 0, lazy_if_needed=True)


class Collator:
    """One call of `collate`."""

    def __init__(
        self, fills: Mapping[KeyPath, float], jagged: Sequence[KeyPath], mask_key: KeyPath | None
    ) -> None:
        if mask_key is not None and not fills:
            raise ValueError("mask_key needs pad_keys, which names the entries to pad and mask.")
        for path in jagged:
            if path in fills:
                raise ValueError(f"Key {show_key(path)} is in both pad_keys and nested_keys.")
        self.fills, self.jagged, self.mask_key = fills, jagged, mask_key

    def samples(self, batch: Sequence[Value]) -> Value:
        """Collate by the type of the first sample."""
        first = batch[0]
        if isinstance(first, Node):
            return self._containers(list(batch))
        if isinstance(first, Mapping):
            _check_alike([sample.keys() == first.keys() for sample in batch], "keys")
            return {key: self.samples([sample[key] for sample in batch]) for key in first}
        if not isinstance(first, (tuple, list)):
            return default_collate(list(batch))
        _check_alike([len(sample) == len(first) for sample in batch], "length")
        columns = [self.samples(column) for column in zip(*batch, strict=True)]
        if isinstance(first, list):
            return columns
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)

    def rows(self, stack: Node) -> Node:
        """Collate the rows that a lazy stack, being the dataset, has read at once."""
        rows = [stack._index_(along(0, row, stack._shape_)) for row in range(stack._shape_[0])]
        return self._containers(rows)

    def _containers(self, nodes: list[Node]) -> Node:
        named = [*self.fills, *self.jagged]
        if not named:
            return stack_samples(nodes)
        self._check(nodes, named)
        padder = sequences.Padder(0, 0, self.fills, False)
        first = nodes[0]
        batch = first._wrap_(self._join(nodes, key_tree(named), (), padder), Reason.SHELL)
        if self.mask_key is not None:
            sequences.put(batch, self.mask_key, padder.masks(batch))
        return first._wrap_(unwrapped(batch))

    def _check(self, nodes: list[Node], named: list[KeyPath]) -> None:
        for node in nodes:
            if not isinstance(node, Node):
                raise TypeError(f"Cannot collate a container and a {type(node).__name__}.")
            if self.fills and node._shape_:
                raise ValueError(
                    f"pad_keys needs samples with batch size [], but got {list(node._shape_)}. Use "
                    "pad_sequence() to pad a batch dimension."
                )
            for path in named:
                if not walk.is_tensor(walk.holder_of(node, path)._describe_(path[-1])):
                    raise KeyError(f"Key {show_key(path)} holds no tensor to pad or nest.")
        if self.mask_key is not None:
            sequences.check_mask_key(nodes, self.mask_key)

    def _join(
        self, nodes: combine.Column, named: KeyTree, path: KeyPath, padder: sequences.Padder
    ) -> Node:
        """Stack what is not named, then add what is. The result is not yet in its class."""
        if nodes[0]._source_ is not None:
            nodes = combine.sources_of(nodes, path)
        unnamed: KeyTree = dict.fromkeys(named)
        batch = stack_samples([structure.exclude(node, unnamed) for node in nodes])
        for key, below in named.items():
            column: combine.Column = [node._read_(key) for node in nodes]
            at = (*path, key)
            if below is not None:
                entry = column[0]._wrap_(self._join(column, below, at, padder))
            elif at in self.fills:
                entry = padder.tensors(column, 0, at)
            else:
                entry = ragged.nested(column, torch.jagged, at)
            if is_stack(batch) and _holds_nested(entry):
                raise ValueError(
                    "With nested_keys, the other entries must have the same keys and shapes in all "
                    "samples. Name each entry whose length varies in pad_keys or nested_keys."
                )
            batch._bind_(key, entry)
        if is_stack(batch):
            return batch
        entries = {key: batch._read_(key) for key in nodes[0]._keys_()}
        return build.dense(entries, batch._shape_, batch._device_, batch._names_)


def _holds_nested(entry: Tensor | Node) -> bool:
    tensors = walk.tensors(entry) if isinstance(entry, Node) else [entry]
    return not all([kind_of(tensor).is_regular for tensor in tensors])


def _check_alike(alike: list[bool], what: str) -> None:
    if not all(alike):
        raise RuntimeError(f"Sample {alike.index(False)} differs from the first in its {what}.")
