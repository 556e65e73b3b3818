"""Short paths through the commonest calls on a `TensorDict`.

Each handles plain tensors under string keys, and leaves all else to the general method, with
which the tests compare it. Checkers see only the general methods.
"""

from __future__ import annotations

import functools
from typing import Any, Self

import torch
from torch import Tensor

from tensordict._api.casting import CastOps
from tensordict._containers.base import TensorDictBase
from tensordict._core import build
from tensordict._core.index import EVERYTHING, BatchIndex, normalize
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Entry, Node, Route, index_entry
from tensordict._core.types import Value
from tensordict._tree.write import assign

# A key or an index. The kinds are told apart by exact type, which a checker cannot follow.
Subscript = Any


class Shortcuts(Node):
    """A base of `TensorDict` at run time."""

    _entries_: dict[str, Entry]  # pyright: ignore[reportIncompatibleVariableOverride]  # Others only read it.

    def __getitem__(self, index: Subscript) -> Value:
        """Return the entry at a key, without any wrapper, or the rows at an index."""
        if type(index) is str:
            try:
                entry = self._entries_[index]
            except KeyError:
                pass
            else:
                if type(entry) is Tensor:
                    return entry
        elif type(index) is tuple:
            if len(index) == 2 and type(index[0]) is str and type(index[1]) is str:
                child: Value = self._entries_.get(index[0])
                if type(child) is type(self):
                    leaf = child._entries_.get(index[1])
                    if type(leaf) is Tensor:
                        return leaf
        elif type(index) is int or (type(index) is slice and index != EVERYTHING):
            return self._index_(normalize(index, self._shape_))
        return TensorDictBase.__getitem__(self, index)  # type: ignore[call-overload]  # It is a base too.

    def __setitem__(self, index: Subscript, value: Value) -> None:
        """Store a value under a key, as `set` does, or write it into the rows at an index."""
        if type(index) is str and type(value) is Tensor and not self._locked_:
            shape = self._shape_
            try:  # As in `coerce.starts_with`, whose call would cost a fifth more.
                fits = (
                    value.shape[0] == shape[0]
                    if len(shape) == 1
                    else value.shape[: len(shape)] == shape
                )
            except (IndexError, RuntimeError):
                fits = False
            if fits and (self._device_ is None or value.device == self._device_):
                self._entries_[index] = value
                return
        TensorDictBase.__setitem__(self, index, value)  # type: ignore[index]  # It is a base too.

    def set(
        self, key: NestedKey, item: Value, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """See `AccessOps.set`."""
        if type(key) is str and not (inplace or non_blocking):
            Shortcuts.__setitem__(self, key, item)
        else:
            assign.set_entry(self, as_path(key), item, Route.SET, inplace, non_blocking)
        return self

    set.__doc__ = TensorDictBase.set.__doc__

    @functools.wraps(CastOps.to, assigned=("__doc__",))
    def to(self, *args: Value, **kwargs: Value) -> Value:
        # A training loop sends each batch to a device that it is often on already.
        plain = len(args) == 1 and not kwargs and type(args[0]) is torch.device
        if plain and args[0] == self._device_ and self._undo_ is None:
            return self
        return CastOps.to(self, *args, **kwargs)  # type: ignore[call-overload]  # It is a base too.

    def _index_(self, index: BatchIndex) -> Self:
        at, gathers = index.at, index.gathers
        rows: dict[str, Entry] = {}
        entry: Any  # Its kind is told by exact type.
        try:
            for key, entry in self._entries_.items():
                if type(entry) is not Tensor and type(entry) is not build.mapped_tensor:
                    is_node = isinstance(entry, Node)
                    rows[key] = entry._index_(index) if is_node else index_entry(entry, index)
                elif gathers and entry.is_cpu and entry.ndim < 4:
                    # Twice as fast as brackets, which only keep the strides of images better.
                    rows[key] = entry.index_select(0, at)
                else:
                    rows[key] = entry[at]
        except (RuntimeError, IndexError):  # Negative positions, nested tensors, other devices.
            return super()._index_(index)
        if self._names_ is not None or self._locked_:
            return self._indexed_(rows, index)
        return build.dense(rows, index.shape + self._shape_[index.ndim :], self._device_, None)  # type: ignore[return-value]  # This is that class.
