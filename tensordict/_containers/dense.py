"""`TensorDict`: entries in a dict, in memory."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._api.casting import CastOps
from tensordict._api.collection import TensorCollection
from tensordict._containers.base import TensorDictBase
from tensordict._containers.deprecated import DeprecatedMembers
from tensordict._core import build, locking
from tensordict._core.batchop import BatchOp
from tensordict._core.errors import ArgumentError
from tensordict._core.index import EVERYTHING, BatchIndex, normalize
from tensordict._core.keys import as_path
from tensordict._core.layout import as_device, as_names, as_shape, starts_with
from tensordict._core.node import (
    Changes,
    Entry,
    Node,
    Reason,
    Route,
    index_entry,
    kind_of,
    unwrapped,
)
from tensordict._core.types import DeviceLike, KeyPath, Names, NamesLike, Shape, ShapeLike, Value
from tensordict._tree import walk
from tensordict._tree.write import assign, coerce, rows

_SET = Route.SET  # Reading a member of an enum is slow.


class TensorDict(TensorDictBase, DeprecatedMembers):
    """A dict of tensors that share their leading dimensions, and that acts like one tensor.

    Args:
        source: The entries: a dict, which may be nested and have tuple keys, or another container.
            Its tensors are shared, not copied.
        batch_size: The leading dimensions that every entry must have. By default there are none.
        device: A device that every tensor is moved to, now and later.
        names: A name, or None, for each batch dimension.
        non_blocking: Let the copies to `device` run asynchronously, without waiting for them.
        lock: Lock the result.
        **kwargs: More entries.
    """

    __slots__ = ("_device_", "_entries_", "_locked_", "_names_", "_shape_")
    _entries_: dict[str, Entry]  # pyright: ignore[reportIncompatibleVariableOverride]  # Others only read it.
    _is_dense_ = True
    _keeps_class_: bool = True

    def __init__(
        self,
        source: Mapping[Any, Value] | TensorCollection | None = None,  # Any: see `update`.
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        names: NamesLike = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **kwargs: Value,
    ) -> None:
        if type(source) is not dict and source is not None:
            if isinstance(source, Node):
                source = source._read_all_()
            elif not isinstance(source, Mapping):
                raise ArgumentError(
                    f"source must be a dict or a container, but got a {type(source).__name__}."
                )
        self._entries_ = {}  # pyright: ignore[reportIncompatibleVariableOverride]  # As declared above.
        self._shape_ = as_shape(batch_size)
        self._device_ = None if device is None else as_device(device)
        self._names_ = None if names is None else as_names(names, len(self._shape_))
        self._locked_ = False
        items: Mapping[Any, Value] = (
            kwargs if source is None else {**source, **kwargs} if kwargs else source
        )
        if non_blocking and device is not None:
            items = coerce.sent_ahead(items, device)
        coerce.fill(self, items)
        if lock:
            locking.lock(self)

    def __init_subclass__(cls, **kwargs: Value) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_dense_ = cls._write_ is TensorDict._write_
        # Only subclasses pay for keeping their class.
        for name in ("_wrap_", "_ingest_", "_index_", "_transform_", "_map_"):
            if cls._keeps_class_ and inspect.getattr_static(cls, name) is inspect.getattr_static(
                TensorDict, name
            ):
                setattr(cls, name, vars(_Subclass)[name])

    def _keys_(self) -> Collection[str]:
        return self._entries_.keys()

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        entry = self._entries_[key]
        return entry if index is None else index_entry(entry, index)

    def _describe_(self, key: str) -> Entry:
        return self._entries_[key]

    def _has_(self, key: str) -> bool:
        return key in self._entries_

    def _describe_all_(self) -> dict[str, Entry]:
        return self._entries_

    def _classify_all_(self) -> dict[str, Entry]:
        return self._entries_

    def _reach_(self, keys: KeyPath) -> Node | None:
        return walk.owner_of(self, keys + ("",)) if self._is_dense_ else super()._reach_(keys)

    def _read_all_(self, index: BatchIndex | None = None) -> dict[str, Entry]:
        if index is None:
            return self._entries_
        return {key: index_entry(entry, index) for key, entry in self._entries_.items()}

    def _bind_(self, key: str, entry: Entry) -> None:
        self._entries_[key] = entry
        if type(entry) is not Tensor and isinstance(entry, Node) and not entry._is_leaf_:
            if entry._names_ is not None:
                coerce.adopt_names(self, entry)
            if not is_compiling():
                object.__setattr__(unwrapped(entry), "_parent_", weakref.ref(self))

    def _change_(self, changes: Changes) -> None:
        entries = self._entries_
        for key, entry in changes.items():
            if type(entry) is Tensor:
                entries[key] = entry
            elif entry is None:
                entries.pop(key, None)
            else:
                self._bind_(key, entry)

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        entry = self._entries_[key]
        kind_of(entry).write(entry, index, value)

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        entry = self._entries_[key]
        assert isinstance(entry, Tensor)
        if self._backing_ is not None and not is_compiling():
            self._backing_.check_writable(self)
        change(entry)

    def _takes_(self, key: str, tensor: Tensor) -> bool:
        device = self._device_
        if self._locked_ or not self._is_dense_ or (device is not None and tensor.device != device):
            return False
        return starts_with(tensor, self._shape_)

    def _delete_(self, key: str) -> None:
        del self._entries_[key]

    def _index_(self, index: BatchIndex) -> Self:
        at, gathers = index.at, index.gathers
        picked: dict[str, Entry] = {}
        entry: Any  # Its kind is told by exact type.
        try:
            for key, entry in self._entries_.items():
                if type(entry) is not Tensor and type(entry) is not build.mapped_tensor:
                    picked[key] = index_entry(entry, index)
                elif gathers and entry.is_cpu and entry.ndim < 4:
                    # Twice as fast as brackets, which only keep the strides of images better.
                    picked[key] = entry.index_select(0, at)
                else:
                    picked[key] = entry[at]
        except (RuntimeError, IndexError):  # Negative positions, nested tensors, other devices.
            return super()._index_(index)
        if self._names_ is not None or self._locked_:
            return self._indexed_(picked, index)
        return build.dense(picked, index.shape + self._shape_[index.ndim :], self._device_, None)  # type: ignore[return-value]  # This is that class.

    # The calls that a training loop makes most often take plain tensors under string keys here, and
    # leave all else to the general methods, which are the ones that checkers see.
    if not TYPE_CHECKING:

        def __getitem__(self, index):
            """Return the entry at a key, without any wrapper, or the rows at an index."""
            if type(index) is str:
                try:
                    entry = self._entries_[index]
                except KeyError:
                    pass
                else:
                    if type(entry) is Tensor or type(entry) is TensorDict:
                        return entry
            elif type(index) is tuple:
                entry = self
                for key in index:
                    if type(key) is not str or type(entry) is not TensorDict:
                        break
                    entry = entry._entries_.get(key)
                else:
                    if type(entry) is Tensor or type(entry) is TensorDict:
                        return entry
            elif type(index) is int or (type(index) is slice and index != EVERYTHING):
                return self._index_(normalize(index, self._shape_))
            return TensorDictBase.__getitem__(self, index)

        def __setitem__(self, index, value):
            """Store a value under a key, as `set` does, or write it into the rows at an index."""
            if type(index) is str and type(value) is Tensor and not self._locked_:
                shape = self._shape_
                try:  # The first case of `starts_with`, whose call would cost a fifth more.
                    fits = (
                        value.shape[0] == shape[0]
                        if len(shape) == 1
                        else not shape or starts_with(value, shape)
                    )
                except (IndexError, RuntimeError):
                    fits = False
                if fits and (self._device_ is None or value.device == self._device_):
                    self._entries_[index] = value
                    return
            if type(index) in (int, slice, Tensor):
                rows.write(self, normalize(index, self._shape_), value, rows.Missing.CREATE)
            else:
                TensorDictBase.__setitem__(self, index, value)

        @functools.wraps(TensorDictBase.set, assigned=("__doc__",))
        def set(self, key, item, inplace=False, *, non_blocking=False):
            if type(key) is str and not (inplace or non_blocking):
                TensorDict.__setitem__(self, key, item)
            else:
                assign.set_entry(self, as_path(key), item, _SET, inplace, non_blocking)
            return self

        @functools.wraps(CastOps.to, assigned=("__doc__",))
        def to(self, *args, **kwargs):
            plain = len(args) == 1 and not kwargs and type(args[0]) is torch.device
            if plain and args[0] == self._device_ and self._undo_ is None:
                return self
            return CastOps.to(self, *args, **kwargs)


class _Subclass(Node):
    """The traversals of a user's subclass of `TensorDict`, which keep its class."""

    def _wrap_(self, source: Node, reason: Reason = Reason.REBUILD) -> Self:
        if type(source) is TensorDict:
            source.__class__ = type(self)  # type: ignore[assignment]  # The result is new, so nothing else sees it.
        return source  # type: ignore[return-value]  # As above.

    @classmethod
    def _ingest_(cls, source: Node) -> Self:
        return object.__new__(cls)._wrap_(
            coerce.shallow_copy(source) if source._backing_ is None else source
        )

    def _index_(self, index: BatchIndex) -> Self:
        return self._wrap_(TensorDict._index_(cast("TensorDict", self), index))

    def _transform_(self, op: BatchOp) -> Self:
        return self._wrap_(Node._transform_(self, op))

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        return self._wrap_(Node._map_(self, fn, views, device))


_new = object.__new__


def _unchecked(
    entries: dict[str, Entry], shape: Shape, device: torch.device | None, names: Names
) -> TensorDict:
    result = _new(TensorDict)
    result._entries_ = entries
    result._shape_ = shape
    result._device_ = device
    result._names_ = names
    result._locked_ = False
    return result


build.dense = _unchecked
