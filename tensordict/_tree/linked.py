"""Reading a non-tensor entry as plain Python values."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from torch.compiler import is_compiling

from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import normalize
from tensordict._core.node import Entry, Node
from tensordict._core.types import Value
from tensordict._tree.write import rows

_SHORT = 256  # So many rows are copied in about a microsecond.
_CHANGES = ("clear", "reverse", "sort", "__delitem__", "__iadd__", "__imul__")


class LinkedList(list[Any]):  # Any: the rows hold whatever the user stored.
    """The values of a per-row entry, as a list whose item assignment writes to the container.

    Methods that change the length, such as `append`, change only the list.
    """

    _holder: Node | None = None
    _key: str | None = None
    _position: tuple[int, ...] = ()
    _is_intact: bool = True  # Whether no method has made it differ from the entry.

    def __init__(self, *args: Iterable[Value], td: Node | None = None, **kwargs: Value) -> None:
        """Build a list. With `td`, a non-tensor entry, assignments are written to that."""
        super().__init__(*args, **kwargs)
        self._holder = td

    def __setitem__(self, index: SupportsIndex | slice, value: Value) -> None:
        if isinstance(index, slice):
            value = list(value)
        holder = self._holder
        if holder is not None:
            at = normalize((*self._position, index), holder._shape_)
            whole_rows = at.shape or len(holder._shape_) > at.ndim
            item = value if whole_rows else non_tensor.single(value, ())
            source = item if self._key is None else {self._key: item}
            rows.write(holder, at, source, rows.Missing.RAISE)
        super().__setitem__(index, value)

    # Unlike those of a list, these five take keywords.

    def append(self, object: Value) -> None:
        """Add a value at the end of the list."""
        self._is_intact = False
        super().append(object)

    def extend(self, object: Iterable[Value]) -> None:
        """Add values at the end of the list."""
        self._is_intact = False
        super().extend(object)

    def insert(self, index: SupportsIndex, object: Value) -> None:
        """Add a value to the list, before position `index`."""
        self._is_intact = False
        super().insert(index, object)

    def pop(self, index: SupportsIndex = -1) -> Value:
        """Take a value out of the list, and return it."""
        self._is_intact = False
        return super().pop(index)

    def remove(self, value: Value) -> None:
        """Take the first equal value out of the list."""
        self._is_intact = False
        super().remove(value)

    def tolist(self) -> list[Value]:
        """Return the values in plain lists, as a tensor does."""
        return [item.tolist() if isinstance(item, LinkedList) else item for item in self]

    def __repr__(self) -> str:
        return f"LinkedList({super().__repr__()})"

    def __reduce__(self) -> tuple[type[list[Any]], tuple[list[Any]]]:
        return list, (list(self),)


def _ends_reuse(method: Callable[..., Value]) -> Callable[..., Value]:
    @functools.wraps(method)
    def change(self: LinkedList, *args: Value, **kwargs: Value) -> Value:
        self._is_intact = False
        return method(self, *args, **kwargs)

    return change


for _name in _CHANGES:
    setattr(LinkedList, _name, _ends_reuse(getattr(list, _name)))


def _long_list(entry: NonTensorNode) -> LinkedList:
    """The list of a whole column in memory. The last one serves again if nobody could tell.

    So `td["text"][i]` in a loop does not copy the column each time.
    """
    cells, unheld = entry._cells_, object()
    linked, cells.spare = cells.spare, None
    was_read = linked is not None
    if not (
        isinstance(linked, LinkedList)
        and sys.getrefcount(linked) == sys.getrefcount(unheld)
        and _is_as_made(linked, entry)
    ):
        linked = _link(entry._flat_(), 1, entry, None, ())
    # Most columns are read once, and keeping their list would leave them to the garbage collector.
    cells.spare = linked if was_read else unheld
    return linked


def _is_as_made(linked: LinkedList, entry: NonTensorNode) -> bool:
    values = entry._cells_.pool.values()
    if not (linked._is_intact and linked._holder is entry and len(linked) == len(values)):
        return False
    # `heapq` reorders a list past its methods.
    step = len(values) // 16
    return all(map(operator.is_, linked[::step], values[::step]))


def unwrap(holder: Node, key: str | None, entry: Entry) -> Value:
    """A tensor or child as it is, and the value or the rows of a non-tensor entry."""
    if not isinstance(entry, NonTensorNode):
        return entry
    if is_compiling() or entry._is_single_() or entry._is_mapped_():
        return entry._plain_()
    if type(holder._entries_) is dict or len(entry._shape_) > len(holder._shape_):
        holder, key = entry, None  # Then a list never writes to a later entry of the same key.
        if len(entry._shape_) == 1 and entry._shape_[0] > _SHORT and not entry._is_shared_():
            return _long_list(entry)
    return _link(entry._plain_(), len(entry._shape_), holder, key, ())


def _link(
    values: list[Value], ndim: int, holder: Node, key: str | None, position: tuple[int, ...]
) -> LinkedList:
    if ndim > 1:
        values = [_link(row, ndim - 1, holder, key, (*position, i)) for i, row in enumerate(values)]
    linked = LinkedList(values, td=holder)
    linked._key, linked._position = key, position
    return linked
