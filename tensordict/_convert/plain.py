"""Containers as plain Python objects."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Literal, NamedTuple, SupportsIndex, TypeAlias

from torch import Tensor

from tensordict._core.entries import non_tensor
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.entries.cells import nest
from tensordict._core.entries.stacked import is_stack
from tensordict._core.errors import KeyMismatchError
from tensordict._core.index import normalize
from tensordict._core.node import Entry, N, Node, kind_of, unwrapped
from tensordict._core.types import KeyPath, Value
from tensordict._pickle import pickled_as
from tensordict._tree import split, structure
from tensordict._tree.linked import LinkedList
from tensordict._tree.rebuild import Others, Rebuild, fold
from tensordict._tree.write import coerce, rows

TensorForm: TypeAlias = bool | Literal["numpy"]


class Style(NamedTuple):
    """The options of `to_dict` and `tolist`."""

    retain_none: bool = True
    tensors: TensorForm = False
    lists_first: bool = False


def to_dict(node: Node, style: Style) -> dict[str, Value]:
    """Nested dicts, by default around the same tensors."""
    result: dict[str, Value] = {}
    for key, entry in node._read_all_().items():
        if type(entry) is Tensor or isinstance(entry, Tensor):
            result[key] = _converted(entry, style.tensors) if style.tensors else entry
        elif not entry._is_leaf_:
            result[key] = to_list(entry, style) if style.lists_first else to_dict(entry, style)
        else:
            kind = kind_of(entry)
            lists = style.lists_first
            value = nest(kind.elements(entry), entry._shape_) if lists else kind.plain(entry)
            if value is not None or style.retain_none:
                result[key] = value
    if style.retain_none and node._is_tensorclass_:
        result.update(dict.fromkeys(node._unset_fields_()))
    return result


def to_list(node: Node, style: Style | None) -> Value:
    """Nested lists of the elements of a batch: dicts, or containers if there is no style."""
    if not node._shape_:
        return (
            node if style is None else to_dict(node if is_stack(node) else unwrapped(node), style)
        )
    return [
        to_list(row, style) for row in split.unbind(node if style is None else unwrapped(node), 0)
    ]


class LinkedRows(LinkedList):
    """The rows of a container, as a list whose item assignment writes to it."""

    def __setitem__(self, index: SupportsIndex | slice, value: Value) -> None:
        node = self._holder
        assert node is not None
        if isinstance(index, slice):
            for position, row in zip(range(len(self))[index], list(value), strict=True):
                self[position] = row
            return
        _write_rows(node, (index,), value)
        list.__setitem__(self, index, value)


def _write_rows(node: Node, position: tuple[SupportsIndex, ...], value: Value) -> None:
    if isinstance(value, list):
        for at, row in enumerate(value):
            _write_rows(node, (*position, at), row)
    else:
        rows.write(node, normalize(position, node._shape_), value, rows.Missing.CREATE)


def to_tensordict(node: Node, retain_none: bool = False, copies: bool = True) -> Node:
    """A copy made of plain, dense containers. Without `copies`, the leaves are shared."""
    return _PlainCopy(retain_none, copies).whole(node)


class _PlainCopy(Rebuild):
    keeps_class = False

    def __init__(self, retain_none: bool, copies: bool) -> None:
        self.retain_none, self.copies = retain_none, copies

    def for_plain(self, node: Node, others: object) -> Callable[..., Tensor]:
        # A lazy stack has just made a new tensor of those of its members.
        return clone_tensor if self.copies and not is_stack(node) else coerce.same_tensor

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: object) -> Entry:
        return kind_of(entry).map(entry, clone_tensor) if self.copies else entry

    def alone(self, leaf: N) -> N:
        return leaf._map_(clone_tensor) if self.copies else leaf

    def level(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        source = unwrapped(node)
        if self.copies and not is_stack(source) and type(source._entries_) is not dict:
            # A file need not copy what it reads, and its `_map_` knows that.
            result = _PlainCopy(self.retain_none, False).level(source._map_(clone_tensor), (), path)
        else:
            result = super().level(source, others, path)
        if result is not None and self.retain_none and node._is_tensorclass_:
            for key in node._unset_fields_():
                result._bind_(key, non_tensor.single(None, node._shape_))
        return result

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        try:
            return self.level(node, others, path)
        except KeyMismatchError:  # Some members lack a key. This leaves it out, and warns.
            dense = structure.densified(node, coerce.same_tensor, common_keys=True)
        return self.level(dense, others, path)


def to_namedtuple(node: Node, kind: Callable[..., Value] | None) -> Value:
    """Named tuples around the same tensors. A nested one has `kind` if that takes its keys."""
    return fold(
        node,
        lambda _, __, leaf: kind_of(leaf).plain(leaf) if isinstance(leaf, Node) else leaf,
        functools.partial(_as_tuple, kind),
    )


def _as_tuple(
    kind: Callable[..., Value] | None, path: KeyPath, node: Node, values: dict[str, Value]
) -> Value:
    if kind is not None:
        for given in ({**dict.fromkeys(node._unset_fields_()), **values}, values):
            if _takes(kind, given):
                return kind(**given)
    if kind is None or path:
        return _generic_tuple(tuple(values), tuple(values.values()))
    raise TypeError(
        f"dest_cls takes {list(inspect.signature(kind).parameters)}, but the keys are "
        f"{list(values)}."
    )


def _takes(kind: Callable[..., Value], values: dict[str, Value]) -> bool:
    try:
        inspect.signature(kind).bind(**values)
    except TypeError:
        return False
    return True


@pickled_as("generic_tuple")
def _generic_tuple(names: tuple[str, ...], values: tuple[Value, ...]) -> Value:
    return _generic_class(names)(*values)


@functools.lru_cache(maxsize=256)
def _generic_class(names: tuple[str, ...]) -> Value:
    """One class for each set of keys. It has no name to import, so it pickles by its fields."""

    def reduce(self: tuple[Value, ...]) -> Value:
        return _generic_tuple, (names, tuple(self))

    fields = collections.namedtuple("GenericDict", names)  # type: ignore[misc]  # The fields are data.
    return type("GenericDict", (fields,), {"__slots__": (), "__reduce__": reduce})


def _converted(tensor: Tensor, form: TensorForm) -> Value:
    if not (kind := kind_of(tensor)).is_regular:
        parts = [_converted(row, form) for row in kind.rows(tensor)]
        return tuple(parts) if form == "numpy" else parts
    return tensor.numpy() if form == "numpy" else tensor.tolist()
