"""`Node`: the primitives that a container supplies, and the traversals built on them.

Names with one underscore at each end belong to the library. Users subclass the typed containers
and may hide any public name with a field, or define private helpers such as `_read`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.batchop import BatchOp, follow_names
from tensordict._core.entries.kind import Destination, Kind
from tensordict._core.entries.ragged import RAGGED
from tensordict._core.entries.tensor import PLAIN, SUBCLASS_KINDS, TensorKind
from tensordict._core.index import BatchIndex
from tensordict._core.layout import shape_of
from tensordict._core.types import CastFilter, KeyPath, Names, Shape, Value
from tensordict._core.types import Plan as Plan

if TYPE_CHECKING:
    import weakref

    from tensordict._core.backing import Backing
    from tensordict._core.context import Undo

Entry: TypeAlias = "Tensor | Node"
Changes: TypeAlias = "Mapping[str, Entry | None]"
"""New entries by key. None removes the key."""

N = TypeVar("N", bound="Node")


class EntryInfo(NamedTuple):
    """What is known of an entry without reading it. A non-tensor entry has no dtype."""

    shape: Shape
    dtype: torch.dtype | None
    device: torch.device | None = None
    kind: type = Tensor


Described: TypeAlias = "Entry | EntryInfo"
"""An entry, or what is known of one that would cost something to read."""


class NodeKind(Kind[N]):
    """An entry that is a `Node` answers through its own traversals. So does a lazy stack."""

    def shape(self, entry: N) -> Shape:
        return entry._shape_

    def index(self, entry: N, index: BatchIndex) -> N:
        return entry._index_(index)

    def transform(self, entry: N, op: BatchOp) -> N:
        return entry._transform_(op)

    def map(
        self,
        entry: N,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> N:
        return entry._map_(fn, views, device)

    def carried(self, entry: N, batch: Shape | None = None) -> N:
        """A leaf, as the result of an operation on tensors keeps it, with batch size `batch`."""
        raise NotImplementedError

    def plan_own_write(self, plan: Plan, entry: N, value: Value, to: Destination) -> None:
        """`plan_write`, for a leaf that is written to by itself and not through a container."""
        raise NotImplementedError


class Reason(enum.Enum):
    """Why a typed container is made around existing entries. It decides on `__post_init__`."""

    INGEST = enum.auto()  # The data comes from outside.
    REBUILD = enum.auto()  # An operation made it from another instance.
    SHELL = enum.auto()  # It is still to be filled, or is a stand-in.
    EXACT = enum.auto()  # It is finished, but __post_init__ must not see it: gradients, padding.


class Route(enum.Enum):
    """How a value reaches a container. Typed containers convert and check accordingly."""

    SET = enum.auto()  # The constructor, an assignment or `set`.
    MERGE = enum.auto()  # An item of a dict.
    ADOPT = enum.auto()  # An entry of another container, or a method that takes any key.


class Node:
    """A tree of entries that share their leading dimensions.

    A backend implements the primitives. They take one-level keys and entries that are already
    validated, and never check the lock.
    """

    _shape_: Shape
    _device_: torch.device | None
    _names_: Names
    _locked_: bool = False

    # The container that a wrapper stands for.
    _source_: Node | None = None
    # The containers that a lazy stack is made of. `entries/stacked.py` knows what to do with them.
    _members_: list[Node] | None = None
    _stack_dim_: int = 0
    # Dense: `_entries_` is a dict of its own and all there is, so a write to a tensor is a write.
    _is_dense_: bool = False
    # A leaf has a batch size and no keys. Any other node is a container.
    _is_leaf_: bool = False
    _kind_: ClassVar[NodeKind[Any]] = NodeKind()  # Any: each subclass has the kind for itself.
    _is_tensorclass_: bool = False
    _cast_filter_: CastFilter | None = None

    # Rarely set, so that they cost an ordinary instance nothing.
    _backing_: Backing | None = None
    _lock_holders_: tuple[weakref.ref[Node], ...] = ()
    _parent_: weakref.ref[Node] | None = None
    _undo_: Undo | None = None
    _open_blocks_: tuple[Callable[[bool], None], ...] = ()

    if TYPE_CHECKING:
        _entries_: Mapping[str, Entry]
    else:

        @property
        def _entries_(self):
            """The entries as a mapping. The dense container puts its own dict in this place."""
            return EntryView(self)

    # Primitives.

    def _keys_(self) -> Collection[str]:
        """The keys, in order."""
        raise NotImplementedError

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        """An existing entry, or the rows of it that `index` selects."""
        raise NotImplementedError

    def _describe_(self, key: str) -> Entry | EntryInfo:
        """An existing entry if it costs nothing to get, as a child must. Else facts about it."""
        return self._read_(key)

    def _bind_(self, key: str, entry: Entry) -> None:
        """Add or replace an entry."""
        raise NotImplementedError

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        """Copy into an existing tensor or non-tensor entry, or into some of its rows.

        A tensor has the entry's dtype and broadcasts to the selection.
        """
        raise NotImplementedError

    def _delete_(self, key: str) -> None:
        """Remove an existing entry."""
        raise NotImplementedError

    def _allocate_(self, key: str, shape: Shape, like: Tensor) -> None:
        """Add a tensor of zeros."""
        device = self._device_ or like.device
        self._bind_(key, torch.zeros(shape, dtype=like.dtype, device=device))

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        """Record a new layout for this level."""
        self._shape_, self._device_, self._names_ = shape, device, names

    # Hooks, for backends that can do better than one entry at a time.

    def _has_(self, key: str) -> bool:
        """Whether there is an entry under `key`."""
        return key in self._keys_()

    def _describe_all_(self) -> Mapping[str, Described]:
        """`_describe_` for every key. The caller must not change the mapping."""
        return {key: self._describe_(key) for key in self._keys_()}

    def _classify_all_(self) -> Mapping[str, Described]:
        """`_describe_all_`, for a caller that asks an `EntryInfo` only for its kind and class."""
        return self._describe_all_()

    def _reach_(self, keys: KeyPath) -> Node | None:
        """The nested container that these keys lead to, if there is one. It reads no data."""
        if not keys:
            return self
        child = as_child(self._describe_(keys[0])) if self._has_(keys[0]) else None
        return None if child is None else child._reach_(keys[1:])

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        """Every entry, leaving none out. The caller must not change the mapping."""
        return {key: self._read_(key, index) for key in self._keys_()}

    def _change_(self, changes: Changes) -> None:
        """Bind and delete several entries."""
        for key, entry in changes.items():
            if entry is not None:
                self._bind_(key, entry)
            elif key in self._keys_():
                self._delete_(key)

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        """Run an in-place function on a tensor entry, and keep what it did."""
        tensor = self._read_(key)
        assert isinstance(tensor, Tensor)
        change(tensor)
        self._write_(key, None, tensor)

    def _take_(self, key: str) -> Entry:
        """An existing entry, in a form that outlives its removal."""
        return self._read_(key)

    def _commit_(self, plan: Plan) -> None:
        """Carry out the writes of one call."""
        for step in plan:
            step[0](*step[1:])

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        """Validate the writes of one call and make them. A store may do both again."""
        plan: Plan = []
        make_plan(plan)
        self._commit_(plan)

    # Hooks for wrappers.

    def _wrap_(self, source: Node, reason: Reason = Reason.REBUILD) -> Self:
        """Give a finished result the class that operations on this container return."""
        return source  # type: ignore[return-value]  # Unwrapped containers share one interface.

    @classmethod
    def _ingest_(cls, source: Node) -> Self:
        """Give data from outside, such as a file, the class that was asked for."""
        return source  # type: ignore[return-value]  # As above.

    def _admit_(self, key: str, value: Value, route: Route) -> Entry | None:
        """Convert a value to an entry that fits this container. None removes the key."""
        raise NotImplementedError

    def _takes_(self, key: str, tensor: Tensor) -> bool:
        """Whether a plain tensor can go into `_entries_` as it is. False is always safe."""
        return False

    def _trusts_(self, other: Node) -> bool:
        """Whether a wrapper takes all leaves of `other` as they are. False is always safe."""
        return False

    def _check_changes_(self, changes: Changes) -> None:
        """Raise unless these entries may be bound or removed."""
        if self._locked_:
            raise errors.locked(changes)

    def _check_values_(self, changes: Changes) -> None:
        """Raise unless these entries suit the class, whatever the lock says."""

    def _filler_(self, key: str, entry: Node) -> Value:
        """What the rows of a non-tensor entry hold that were given no value, such as padding."""
        return None

    def _uniform_keys_(self) -> Collection[str]:
        """The keys whose one value must hold for every row, even for a row of padding."""
        return ()

    def _check_write_(self, key: str, index: BatchIndex | None, values: Node) -> None:
        """Raise unless these non-tensor values may be written in place."""

    def _check_cast_(self, key: str, value: Tensor, dtype: torch.dtype) -> None:
        """Raise unless `value` may be cast to `dtype`, to be written in place."""

    def _unset_fields_(self) -> list[str]:
        """The declared fields that have no entry and read as None."""
        return []

    def _hidden_keys_(self) -> Collection[str]:
        """The keys to leave out of a repr."""
        return ()

    def _present_(self, key: str, entry: Entry | None, default: Value) -> Value:
        """What `get` returns for an entry, or for none."""
        return default if entry is None else entry

    # Traversals. But for `_subscript_`, each returns a container in memory.

    def _index_(self, index: BatchIndex) -> Self:
        """Select rows."""
        return self._indexed_(self._read_all_(index), index)  # type: ignore[arg-type]  # An indexed read is a new dict.

    def _indexed_(self, rows: dict[str, Entry], index: BatchIndex) -> Self:
        """Put the rows that `index` selected from each entry into a container."""
        names = self._names_
        result = build.dense(
            rows,
            index.shape + self._shape_[index.ndim :],
            self._device_,
            names and follow_names(names, index.ndim, index.dims),
        )
        if self._locked_ and index.basic and self._backing_ is not None:
            self._backing_.viewed(result)
        return result  # type: ignore[return-value]  # As in `_wrap_`.

    def _subscript_(self, index: BatchIndex) -> Self:
        """What brackets return. A backend may give a view that writes through."""
        return self._index_(index)

    def _transform_(self, op: BatchOp) -> Self:
        """Apply a batch operation."""
        leaf, shape = op.leaf, op.shape
        entries: dict[str, Entry] = {}
        for key, entry in self._read_all_().items():
            if type(entry) is Tensor and not entry.is_nested:
                entries[key] = leaf(entry, shape)
            elif isinstance(entry, Node):
                entries[key] = entry._transform_(op)
            else:
                entries[key] = kind_of(entry).transform(entry, op)
        names = follow_names(self._names_, op.ndim, op.dims) if op.keeps_names else None
        return build.dense(entries, shape + self._shape_[op.ndim :], self._device_, names)  # type: ignore[return-value]  # As in `_wrap_`.

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        """Replace each tensor with one of the same leading shape, unchecked.

        Args:
            fn: Makes the new tensor.
            views: Whether `fn` returns views, so that non-tensor values must be shared as well.
            device: The device of the result, if `fn` changes it.
        """
        entries: dict[str, Entry] = {}
        for key, entry in self._read_all_().items():
            if type(entry) is Tensor or not isinstance(entry, Node):
                entries[key] = fn(entry)
            else:
                entries[key] = entry._map_(fn, views, device)
        return build.dense(entries, self._shape_, device or self._device_, self._names_)  # type: ignore[return-value]  # As in `_wrap_`.


class EntryView(Mapping[str, Entry]):
    """The entries of a container that reads them on demand."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __getitem__(self, key: str) -> Entry:
        if not self.node._has_(key):
            raise KeyError(key)
        return self.node._read_(key)

    def get(self, key: str, default: Value = None, /) -> Value:
        # The inherited method would take a KeyError of the backend for a missing key.
        return self.node._read_(key) if self.node._has_(key) else default

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.node._has_(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.node._keys_())

    def __len__(self) -> int:
        return len(self.node._keys_())


@overload
def kind_of(entry: Tensor) -> TensorKind: ...
@overload
def kind_of(entry: N) -> NodeKind[N]: ...
@overload
def kind_of(entry: Described) -> Kind[Any]: ...
def kind_of(entry: Described) -> Kind[Any]:  # Any: it is the kind for this very entry.
    """The kind of an entry, read or not."""
    if type(entry) is Tensor:
        return RAGGED if entry.is_nested else PLAIN
    if isinstance(entry, Node):
        return entry._kind_
    if entry.dtype is None:
        return build.non_tensor_data._kind_
    for cls, kind in SUBCLASS_KINDS:
        if isinstance(entry, cls) or (isinstance(entry, EntryInfo) and issubclass(entry.kind, cls)):
            return kind
    ragged = entry.is_nested if isinstance(entry, Tensor) else -1 in entry.shape
    return RAGGED if ragged else PLAIN


def entry_shape(entry: Described) -> Shape:
    """The shape of a tensor or the batch size of anything else, with -1 where rows differ."""
    if isinstance(entry, Node):
        return entry._shape_
    return entry.shape if isinstance(entry, EntryInfo) else shape_of(entry)


def index_entry(entry: Entry, index: BatchIndex) -> Entry:
    """Select rows of any entry."""
    return entry._index_(index) if isinstance(entry, Node) else kind_of(entry).index(entry, index)


def as_child(entry: object) -> Node | None:
    """The entry if it is a nested container, else None."""
    return entry if isinstance(entry, Node) and not entry._is_leaf_ else None


def unwrapped(node: Node) -> Node:
    """The container that holds the entries, below any wrappers."""
    while node._source_ is not None:
        node = node._source_
    return node
