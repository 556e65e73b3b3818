"""`ExternalTensorDict`: the one container behind every backend that returns copies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Self, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor

from tensordict._backends import catalog, reading
from tensordict._backends.catalog import Group, Leaf
from tensordict._backends.driver import Block, Contents, Driver
from tensordict._backends.entries import entry_of, info_of
from tensordict._backends.session import Layouts, Session
from tensordict._backends.staging import Stage, check_writable
from tensordict._containers.base import TensorDictBase
from tensordict._containers.stores import stored_rows
from tensordict._containers.view import RowView
from tensordict._core import build, errors, locking
from tensordict._core.batchop import BatchOp, follow_names
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.index import BatchIndex
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Changes, Entry, EntryInfo, Node, Plan, Reason
from tensordict._core.types import DeviceLike, KeyPath, Names, Shape, ShapeLike, Value
from tensordict._pickle import pickled_as
from tensordict._transforms.restore import class_reference
from tensordict._tree.write.coerce import same_tensor

E = TypeVar("E", bound="ExternalTensorDict")


class ExternalTensorDict(TensorDictBase):
    """A container whose entries a `Driver` keeps outside this process's memory.

    Reading an entry gives a new tensor. Writes and in-place methods go to the store, and so do
    those of a nested container or of the rows that an index selects. Any other operation returns
    a `TensorDict` in memory.

    Args:
        driver: The open store.
        batch_size: By default the one that the store records.
        device: Where tensors are moved when they are read.
    """

    _session_: Session
    _path_: KeyPath
    _children_: dict[str, tuple[str | None, Node]]

    def __init__(
        self,
        driver: Driver,
        *,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        session = Session(driver)
        if batch_size is not None:
            give_batch_size(session, as_shape(batch_size))
        self._attach_(session, (), as_device(device))

    def _attach_(self, session: Session, path: KeyPath, device: torch.device | None) -> Self:
        self._session_, self._path_, self._device_, self._children_ = session, path, device, {}
        return self

    def close(self) -> None:
        """Let go of the store. Its data stays, and no container over this handle works any more."""
        self._session_.close()

    # The layout and the keys.

    @property
    def _shape_(self) -> Shape:  # type: ignore[override]  # Set through `_set_layout_`.
        return self._session_.group(self._path_).shape

    @property
    def _names_(self) -> Names:  # type: ignore[override]  # As above.
        return self._session_.group(self._path_).names

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        if (shape, names) != (self._shape_, self._names_):
            self._session_.run(lambda stage: stage.set_layout(self._path_, shape, names))
        self._device_ = device

    def _keys_(self) -> Collection[str]:
        self._session_.refresh()
        return self._session_.group(self._path_).entries.keys()

    def _describe_(self, key: str) -> Entry | EntryInfo:
        group = self._session_.group(self._path_)
        item = self._item_(group, key)
        if isinstance(item, Group):
            return self._child_(key, item)
        return info_of(item, group.shape, self._device_)

    def _item_(self, group: Group, key: str) -> Group | Leaf:
        item = group.entries.get(key)
        if item is None:
            raise errors.missing_key(key, type(self).__name__, group.entries, self._path_)
        return item

    def _child_(self, key: str, group: Group) -> Node:
        """The same object each time, since it has a lock and a device of its own."""
        known = self._children_.get(key)
        if known is None or known[0] != group.kind:
            child = handle(type(self), self._session_, (*self._path_, key), self._device_)
            known = self._children_[key] = group.kind, typed(self._session_, group, child)
            child._locked_ = child._locked_ or self._locked_
        return known[1]

    # Reading.

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        item = self._item_(self._session_.group(self._path_), key)
        if index is None and isinstance(item, Group):
            return self._child_(key, item)
        return self._load_(index, key)._entries_[key]

    def _take_(self, key: str) -> Entry:
        return self._load_(None, key)._entries_[key]

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        return self._load_(index)._entries_

    def _load_(self, index: BatchIndex | None, key: str | None = None) -> Node:
        """These rows in memory, from one read of the store. `key` keeps just that entry."""
        session, path = self._session_, self._path_
        shape = session.group(path, committed=True).shape

        device = self._device_
        if device is not None and device.type != "cpu" and index is None:
            return self._converted_(lambda _, tensor: tensor.to(device), None, key)

        def load() -> Node:
            group = session.group(path, committed=True)
            if index is not None and group.shape != shape:
                raise errors.DimensionError(
                    f"Another writer has changed the batch size of {session.driver.place(path)} "
                    f"from {list(shape)} to {list(group.shape)}. Index it again."
                )
            return load_groups(session, {path: self._only_(group, key)}, index, device)[0]

        return session.retrying(load)

    def _converted_(
        self,
        convert: Callable[[KeyPath, Tensor], Tensor],
        device: torch.device | None,
        key: str | None = None,
    ) -> Node:
        """All rows, cast or moved a block at a time, so that only the result has to fit."""
        session, path = self._session_, self._path_

        def load() -> Node:
            group = self._only_(session.group(path, committed=True), key)
            blocks = reading.read_converted(
                session.driver,
                reading.leaves_of({path: group}),
                lambda at, tensor: convert(at[len(path) :], tensor),
            )
            return assembled(session, path, group, blocks, None, device or self._device_)

        return session.retrying(load)

    def _only_(self, group: Group, key: str | None) -> Group:
        if key is None:
            return group
        return Group(group.shape, group.names, None, {key: self._item_(group, key)})

    def _subscript_(self, index: BatchIndex) -> Self:
        return cast("Self", RowView(self, index))

    def _index_(self, index: BatchIndex) -> Self:
        rows = self._load_(index)
        return cast("Self", stored_rows.link(rows, self, index) if index.basic else rows)

    def _transform_(self, op: BatchOp) -> Self:
        return cast("Self", self._load_(None)._transform_(op))

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        return cast("Self", mapped(self._load_(None), fn, views, device))

    # Writing.

    def _commit_(self, plan: Plan) -> None:
        self._session_.run(lambda _: Node._commit_(self, plan))

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        transact(self._session_, self, make_plan)

    def _afterwards_(self, step: Callable[[], object]) -> None:
        """Run something once the call under way has been written."""
        with self._session_.lock:
            stage = self._session_.stage
            step() if stage is None else stage.afterwards.append(step)

    def _check_changes_(self, changes: Changes) -> None:
        super()._check_changes_(changes)
        check_writable(self._session_.driver)

    def _change_(self, changes: Changes) -> None:
        def change(stage: Stage) -> None:
            for key, entry in changes.items():
                if entry is None:
                    stage.delete((*self._path_, key))
                elif entry is not self._children_.get(key, (None, None))[1]:
                    stage.bind((*self._path_, key), entry)

        self._session_.run(change)

    def _bind_(self, key: str, entry: Entry) -> None:
        self._change_({key: entry})

    def _delete_(self, key: str) -> None:
        self._change_({key: None})

    def _allocate_(self, key: str, shape: Shape, like: Tensor) -> None:
        self._session_.run(
            lambda stage: stage.put((*self._path_, key), Contents(shape, like.dtype))
        )

    def _write_(self, key: str, index: BatchIndex | None, value: Entry) -> None:
        self._session_.run(lambda stage: stage.write((*self._path_, key), index, value))

    def _modify_(self, key: str, change: Callable[[Tensor], object]) -> None:
        self._session_.run(lambda stage: stage.modify((*self._path_, key), change, self._device_))

    # A pickle opens the store again.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Value, ...]:
        session = self._session_
        session.check_open()
        own = session.own_layouts()
        recorded = {path: session.recorded[path] for path in own if path in session.recorded}
        state = (self._path_, self._device_, self._locked_, recorded, session.is_raw)
        return _reopened, (class_reference(type(self), protocol), session.driver, own, *state)


def handle(cls: type[E], session: Session, path: KeyPath, device: torch.device | None) -> E:
    """A container over a group of an open store."""
    return object.__new__(cls)._attach_(session, path, device)


def transact(session: Session, node: Node, make_plan: Callable[[Plan], object]) -> None:
    """Plan inside the transaction, and so again if another writer is first."""

    def change(_: Stage) -> None:
        plan: Plan = []
        make_plan(plan)
        Node._commit_(node, plan)

    session.run(change)


def give_batch_size(session: Session, shape: Shape, validate: bool = True) -> None:
    """Use another batch size than the stored one. Only an empty store is told of it."""
    driver, root = session.driver, session.root
    if driver.writable and not root.entries:
        session.run(lambda stage: stage.bind((), build.dense({}, shape, None, None)))
        return
    catalog.impose(root, shape)
    found = catalog.misfit(root, False) if validate else None
    if found is not None:
        raise errors.DimensionError(
            f"batch dimension mismatch: {driver.place(found[0])} has shape {list(found[1].shape)}, "
            f"which does not start with the batch size {list(found[2])}."
        )


def typed(session: Session, group: Group, node: Node, reason: Reason = Reason.SHELL) -> Node:
    """Give a container the class that its group records."""
    cls = None if group.kind is None else session.class_of(group)
    return node if cls is None else object.__new__(cls)._wrap_(node, reason)


def mapped(
    loaded: Node, fn: Callable[[Tensor], Tensor], views: bool, device: torch.device | None
) -> Node:
    """`_map_` of what was just read, which needs no further copy."""
    copies = fn is clone_tensor or fn is same_tensor
    return loaded if copies and device is None else loaded._map_(fn, views, device)


def load_groups(
    session: Session,
    groups: Mapping[KeyPath, Group],
    index: BatchIndex | None,
    device: torch.device | None,
) -> list[Node]:
    """Read the same rows of several groups at once."""
    blocks = reading.read(session.driver, reading.leaves_of(groups), index)
    return [assembled(session, *item, blocks, index, device) for item in groups.items()]


def assembled(
    session: Session,
    path: KeyPath,
    group: Group,
    blocks: Mapping[KeyPath, Block],
    index: BatchIndex | None,
    device: torch.device | None,
) -> Node:
    """A container in memory, from the blocks that were read for the leaves of a group."""
    shape, names = group.shape, group.names
    if index is not None:
        shape = index.shape + shape[index.ndim :]
        names = follow_names(names, index.ndim, index.dims)
    entries: dict[str, Entry] = {}
    for key, item in group.entries.items():
        if isinstance(item, Group):
            child = assembled(session, (*path, key), item, blocks, index, device)
            reason = Reason.SHELL if index is None else Reason.REBUILD
            entries[key] = typed(session, item, child, reason)
        else:
            entries[key] = entry_of(blocks[(*path, key)], item, shape, device)
    return build.dense(entries, shape, device, names)


@pickled_as("stored_container")
def _reopened(
    cls: type[E],
    driver: Driver,
    layouts: Layouts,
    path: KeyPath,
    device: torch.device | None,
    locked: bool,
    recorded: Layouts | None = None,
    is_raw: bool = False,
) -> E:
    session = Session(driver)
    session.is_raw = is_raw
    session.adopt(session.root, layouts, recorded)
    node = handle(cls, session, path, device)
    return locking.lock(node) if locked else node
