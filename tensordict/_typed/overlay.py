"""`Overlay`: keeps what a `__post_init__` assigns out of the file or server that is being read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Self, SupportsIndex, cast

import torch
from torch import Tensor

from tensordict._containers.base import TensorDictBase
from tensordict._containers.view import RowView
from tensordict._core import build, errors
from tensordict._core.entries import stacked
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.index import BatchIndex
from tensordict._core.node import Changes, Entry, EntryInfo, Node, Plan, Reason, unwrapped
from tensordict._core.types import Names, Shape, Value
from tensordict._pickle import pickled_as
from tensordict._tree import walk
from tensordict._tree.write import rows


class Overlay(TensorDictBase):
    """A container outside memory, with some of its entries replaced by ones in memory.

    While it is open, every change stays in memory. Once it is closed by `_close_`, writes are the
    user's own and reach the store, and also the entry in memory if there is one.

    Attributes:
        _under_: The container outside memory.
        _own_: The entries in memory, and the overlays of nested containers.
        _hidden_: The stored keys that were deleted while it was open.
    """

    def __init__(self, under: Node) -> None:
        self._under_, self._is_open_ = under, True
        self._own_ = build.dense({}, under._shape_, under._device_, under._names_)
        self._hidden_: set[str] = set()
        self._stored_shape_ = under._shape_
        self._shape_, self._device_, self._names_ = under._shape_, under._device_, under._names_

    def _close_(self) -> Node:
        """End the run of `__post_init__`. If that changed nothing, give back the bare store."""
        self._is_open_ = False
        for key in list(self._own_._keys_()):
            child = _overlay_in(self._own_._describe_(key))
            if child is not None and child._is_open_ and child._close_() is not child:
                self._own_._delete_(key)
        under = self._under_
        same_layout = (self._shape_, self._names_) == (under._shape_, under._names_)
        if same_layout and not (self._own_._keys_() or self._hidden_):
            return under
        self._locked_ = self._locked_ or under._locked_
        return self

    # Reading.

    def _keys_(self) -> Collection[str]:
        stored = [key for key in self._under_._keys_() if key not in self._hidden_]
        if self._under_._shape_ != self._stored_shape_:
            raise errors.DimensionError(
                f"The stored batch size has changed from {list(self._stored_shape_)} to "
                f"{list(self._under_._shape_)} since __post_init__ assigned "
                f"{errors.listing(self._own_._keys_())}. Open the store again."
            )
        return dict.fromkeys([*stored, *self._own_._keys_()]).keys()

    def _holder_(self, key: str) -> Node:
        """Where an entry lies. While open, a nested container is given an overlay of its own."""
        if key in self._own_._keys_():
            return self._own_
        child = walk.child_of(self._under_, key) if self._is_open_ else None
        if child is None:
            return self._under_
        overlay = Overlay(unwrapped(child))
        typed = overlay if child._source_ is None else child._wrap_(overlay, Reason.SHELL)
        self._own_._bind_(key, typed)
        return self._own_

    def _describe_(self, key: str) -> Entry | EntryInfo:
        return self._holder_(key)._describe_(key)

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        return self._holder_(key)._read_(key, index)

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        # One trip to the store, though it brings the entries that are replaced as well.
        entries = {**self._under_._read_all_(index), **self._own_._read_all_(index)}
        return {key: entries[key] for key in self._keys_()}

    def _subscript_(self, index: BatchIndex) -> Self:
        return cast("Self", RowView(self, index))

    # Writing.

    def _check_changes_(self, changes: Changes) -> None:
        super()._check_changes_(changes)
        if not self._is_open_:
            self._under_._check_changes_(changes)

    def _commit_(self, plan: Plan) -> None:
        if self._is_open_:
            Node._commit_(self, plan)
        else:
            self._under_._commit_(plan)

    def _check_cast_(self, key: str, value: Tensor, dtype: torch.dtype) -> None:
        self._under_._check_cast_(key, value, dtype)

    def _bind_(self, key: str, entry: Entry) -> None:
        self._change_({key: entry})

    def _delete_(self, key: str) -> None:
        self._change_({key: None})

    def _change_(self, changes: Changes) -> None:
        if self._is_open_:
            self._own_._change_(changes)
            self._hidden_ |= {key for key, entry in changes.items() if entry is None}
        else:
            stored = self._under_._keys_()
            self._under_._change_(
                {k: e for k, e in changes.items() if e is not None or k in stored}
            )
            self._own_._change_(dict.fromkeys(changes))
            self._hidden_ -= changes.keys()

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        if self._is_open_ and key not in self._own_._keys_():
            self._own_._bind_(key, _copied(self._under_._read_(key)))
        is_stored = key in self._under_._keys_() and key not in self._hidden_
        if is_stored and not self._is_open_:
            # The stored entry may have another dtype than the one in memory, so check it afresh.
            rows.write(self._under_, index, {key: value}, rows.Missing.RAISE)
        if key in self._own_._keys_():
            self._own_._write_(key, index, value)

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        if self._is_open_ or key in self._own_._keys_():
            entry = _copied(self._read_(key))
            change(cast("Tensor", entry))
            self._write_(key, None, entry)
        else:
            self._under_._modify_(key, change)

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        if not self._is_open_:
            self._under_._set_layout_(shape, device, names)
            self._stored_shape_ = shape
        self._own_._set_layout_(shape, device, names)
        super()._set_layout_(shape, device, names)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Value, ...]:
        return _restored, (self._under_, self._own_, sorted(self._hidden_))


def restacked(stack: Node, members: list[Node]) -> Node:
    """A stored lazy stack, or one in memory if `__post_init__` gave a member an overlay."""
    if all([new is old for new, old in zip(members, stacked.members_of(stack), strict=True)]):
        return stack
    result = stacked.restacked(stack, members)
    vars(result)["_under_"] = stack
    return result


def stored_behind(node: Node) -> Node:
    """The container that holds the stored entries, below any wrappers and overlays."""
    under: Node | None = vars(unwrapped(node)).get("_under_")
    return unwrapped(node) if under is None else stored_behind(under)


def growing(stack: Node) -> Node:
    """The lazy stack behind an instance, to add members to."""
    if stored_behind(stack) is not unwrapped(stack):
        raise RuntimeError(
            f"This {type(stack).__name__} keeps values from its __post_init__ in memory, so a new "
            "member would not reach the store. Add it to storage_of(instance), and open that again."
        )
    return unwrapped(stack)


def _overlay_in(entry: object) -> Overlay | None:
    store = unwrapped(entry) if isinstance(entry, Node) else None
    return store if isinstance(store, Overlay) else None


def _copied(entry: Entry) -> Entry:
    """A view of rows may hand out the very tensors that are stored."""
    return entry._map_(clone_tensor) if isinstance(entry, Node) else entry.clone()


@pickled_as("overlay")
def _restored(under: Node, own: Node, hidden: list[str]) -> Overlay:
    overlay = Overlay(under)
    overlay._own_, overlay._hidden_ = own, set(hidden)
    overlay._set_layout_(own._shape_, under._device_, own._names_)
    overlay._is_open_ = False
    return overlay
