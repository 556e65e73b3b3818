"""`LazyStackedTensorDictStore`: a lazy stack on a Redis server."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self, SupportsIndex, cast

import torch
from torch import Tensor

from tensordict._backends.catalog import MAX_ENTRIES, Group
from tensordict._backends.redis.base import Address
from tensordict._backends.redis.stack import StackDriver
from tensordict._backends.session import Session
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._containers.stores import redis_opening as opening
from tensordict._containers.stores.external import (
    ExternalTensorDict,
    assembled,
    handle,
    load_groups,
    mapped,
    transact,
    typed,
)
from tensordict._core import build, errors, locking
from tensordict._core.batchop import BatchOp
from tensordict._core.entries import stacked
from tensordict._core.index import EVERYTHING, BatchIndex, check_bounds, consumes_dim, normalize
from tensordict._core.layout import as_device, as_dim, as_shape, padded_names
from tensordict._core.node import Entry, Node, Plan, Reason, unwrapped
from tensordict._core.types import DeviceLike, KeyPath, Names, Shape, ShapeLike, Value
from tensordict._pickle import pickled_as
from tensordict._tree import resize


class StackMember(ExternalTensorDict):
    """One member of a `LazyStackedTensorDictStore`. It reads and writes on the server."""

    # Within a stack, which asks the server once for all its members whether the keys changed.
    _in_stack_: bool = False

    def _keys_(self) -> Collection[str]:
        if self._in_stack_:
            return self._session_.group(self._path_).entries.keys()
        return super()._keys_()

    def _child_(self, key: str, group: Group) -> Node:
        child = super()._child_(key, group)
        cast("StackMember", unwrapped(child))._in_stack_ = self._in_stack_
        return child


class LazyStackedTensorDictStore(opening.OnRedis, LazyStackedTensorDict):
    """A lazy stack whose members lie on a Redis server. Their keys and shapes may differ.

    `store[i]` is a member, which reads and writes on the server. The number of members is fixed.

    Args:
        count: The number of members.
        stack_dim: The batch dimension along which they lie.
        inner_batch_size: The batch size of each.

    The other arguments are those of `TensorDictStore`.
    """

    _handles_: list[Node]
    _paths_: list[KeyPath]
    _is_whole_: bool = False

    def __init__(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        count: int,
        stack_dim: int = 0,
        inner_batch_size: ShapeLike,
        device: DeviceLike | None = None,
        client: Value = None,
        td_id: str | None = None,
        cache_metadata: bool = True,
        timeout: float | None = None,
        allow_pickle: bool | None = None,
        **redis_kwargs: Value,
    ) -> None:
        inner = as_shape(inner_batch_size)
        dim = as_dim(stack_dim, inner, 1)
        _check_count(count)
        redis_kwargs.update(client=client, td_id=td_id, cache_metadata=cache_metadata)
        redis_kwargs.update(timeout=timeout, allow_pickle=allow_pickle)
        driver = StackDriver(
            opening.address(backend, host, port, db, unix_socket_path, prefix, **redis_kwargs)
        )
        driver.stack_dim = dim
        empty = _by_position([build.dense({}, inner, None, None)] * count, None)
        session = opening.open_or_create(driver, empty, as_device(device))
        self._attach_whole_(session, opening.device_of(driver, device))
        expected = (*inner[:dim], count, *inner[dim:])
        if (self._shape_, self._stack_dim_) != (expected, dim):
            raise errors.DimensionError(
                f"Expected batch size {list(expected)} and stack_dim {dim}, but {driver.where} "
                f"exists with {list(self._shape_)} and {self._stack_dim_}. Open it with "
                "from_store(), or use another td_id."
            )

    def _attach_whole_(self, session: Session, device: torch.device | None) -> Self:
        root, driver = session.root, session.driver
        assert isinstance(driver, StackDriver)
        members = [
            typed(session, session.group((key,)), handle(StackMember, session, (key,), device))
            for key in root.entries
        ]
        for member in members:
            cast("StackMember", unwrapped(member))._in_stack_ = True
        self._is_whole_ = True
        return self._attach_(session, members, driver.stack_dim, padded_names(root.names, 1)[0])

    def _attach_(self, session: Session, members: list[Node], dim: int, name: str | None) -> Self:
        self._session_, self._handles_ = session, members
        self._paths_ = [cast("StackMember", unwrapped(member))._path_ for member in members]
        self._stack_dim_, self._stack_name_ = dim, name
        self._measure_()
        return self

    def _part_(self, members: list[Node], dim: int) -> Self:
        """Some members, or containers nested in them, over the same store."""
        return object.__new__(type(self))._attach_(self._session_, members, dim, self._stack_name_)

    @classmethod
    def from_lazy_stack(
        cls,
        lazy_td: LazyStackedTensorDict,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> LazyStackedTensorDictStore:
        """Copy a lazy stack to the server. See `TensorDictStore.from_tensordict`."""
        if not isinstance(lazy_td, Node) or lazy_td._members_ is None:
            raise TypeError(f"Expected a lazy stack, but got a {type(lazy_td).__name__}.")
        progress, is_new = kwargs.pop("progress", False), kwargs.get("td_id") is None
        address = opening.address(backend, host, port, db, unix_socket_path, prefix, **kwargs)
        target = lazy_td._device_ if device is None else as_device(device)
        return upload_stack(lazy_td, address, target, is_new, progress)

    @classmethod
    def from_store(
        cls,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        td_id: str,
        device: DeviceLike | None = None,
        **kwargs: Value,
    ) -> Self:
        """Open an existing lazy stack, or raise KeyError. See `TensorDictStore.from_store`."""
        driver = StackDriver(
            opening.address(
                backend, host, port, db, unix_socket_path, prefix, td_id=td_id, **kwargs
            )
        )
        session = Session(driver)
        return object.__new__(cls)._attach_whole_(session, opening.device_of(driver, device))

    def clear_redis(self) -> None:
        """Delete the data from the server. On a part of a store, delete only its entries."""
        if self._is_whole_:
            opening.clear(self._session_, 1)
        else:
            self._commit_([(m._change_, dict.fromkeys(m._keys_())) for m in self._members_])

    def __repr__(self) -> str:
        return self._show_(count=len(self._handles_), stack_dim=self._stack_dim_)

    # The members.

    @property
    def _members_(self) -> list[Node]:  # type: ignore[override]  # They are fixed.
        self._session_.refresh()
        return self._handles_

    def _add_(self, position: int, added: Sequence[Node]) -> None:
        raise RuntimeError(
            f"A stack on a server has a fixed number of members, here {len(self._handles_)}. "
            "Allocate enough of them, or copy a longer stack to the server."
        )

    def _set_layout_(self, shape: Shape, device: torch.device | None, names: Names) -> None:
        name = names[self._stack_dim_] if names else None
        if self._is_whole_ and name != self._stack_name_:
            count = (len(self._handles_),)
            self._session_.run(lambda stage: stage.set_layout((), count, (name,) if name else None))
        super()._set_layout_(shape, device, names)

    def _commit_(self, plan: Plan) -> None:
        self._session_.run(lambda _: Node._commit_(self, plan))

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        transact(self._session_, self, make_plan)

    # Reading.

    def _groups_(self, positions: Sequence[int] | None, key: str | None) -> dict[KeyPath, Group]:
        """The groups of some members, or of all. `key` keeps just that entry."""
        paths = self._paths_ if positions is None else [self._paths_[n] for n in positions]
        groups = {path: self._session_.group(path, committed=True) for path in paths}
        if key is None:
            return groups
        return {p: Group(g.shape, g.names, None, {key: g.entries[key]}) for p, g in groups.items()}

    def _load_(
        self, positions: Sequence[int] | None = None, key: str | None = None
    ) -> LazyStackedTensorDict:
        """Members in memory, from one read of the server."""
        session = self._session_

        def load() -> list[Node]:
            groups = self._groups_(positions, key)
            loaded = load_groups(session, groups, None, self._handles_[0]._device_)
            return [typed(session, *pair) for pair in zip(groups.values(), loaded, strict=True)]

        loaded = build.lazy(session.retrying(load), self._stack_dim_, self._stack_name_)
        return cast("LazyStackedTensorDict", loaded)

    def _load_stacked_(self, positions: Sequence[int] | None, key: str | None) -> Node:
        """Like `_load_`, but dense where the members are alike, which is many times faster."""
        session, dim = self._session_, self._stack_dim_

        def load() -> Node:
            groups = self._groups_(positions, key)
            (_, *path), first = next(iter(groups.items()))
            leaves = first.leaves(tuple(path))
            plain = first.kind is None and all(leaf.dtype for leaf in leaves.values())
            if not plain or any(group != first for group in groups.values()):
                return self._load_(positions, key)
            driver = cast("StackDriver", session.driver)
            stacks = driver.read_alike([int(member[0]) for member in groups], leaves)
            blocks = {at: stack.movedim(0, dim).contiguous() for at, stack in stacks.items()}
            added = BatchIndex(
                None, dim, (*first.shape[:dim], len(groups)), (*range(dim), None), False
            )
            result = assembled(
                session, tuple(path), first, blocks, added, self._handles_[0]._device_
            )
            if self._stack_name_ is not None:
                resize.set_names(result, self._names_)
            return result

        return session.retrying(load)

    def _rows_(self, index: BatchIndex, key: str | None = None) -> Node:
        """Read only the members that an index touches, and apply it to them."""
        items, count = list(index.items()), len(self._handles_)
        places = [place for place, item in enumerate(items) if consumes_dim(item)]
        if len(places) <= self._stack_dim_ or 0 in index.shape:
            return self._load_stacked_(None, key)._index_(index)
        check_bounds(index, self._shape_)
        place = places[self._stack_dim_]
        if isinstance(item := items[place], Tensor):
            unique, items[place] = torch.unique(item.cpu() % count, return_inverse=True)
            positions = unique.tolist()
        elif isinstance(item, slice):
            positions, items[place] = list(range(count)[item]), EVERYTHING
        else:
            positions, items[place] = [item], 0
        loaded = self._load_stacked_(positions, key)
        return loaded._index_(normalize(tuple(items), loaded._shape_))

    def _read_(self, key: str, index: BatchIndex | None = None) -> Entry:
        if index is not None:
            return self._rows_(index, key)._read_(key)
        described = [member._describe_(key) for member in self._handles_]
        children = [child for child in described if isinstance(child, Node)]
        if len(children) < len(described):
            return self._take_(key)
        first = children[0]
        if any(type(child) is not type(first) for child in children):
            return self._part_(children, self._stack_dim_)
        return first._wrap_(
            self._part_([unwrapped(c) for c in children], self._stack_dim_), Reason.SHELL
        )

    def _take_(self, key: str) -> Entry:
        return self._load_stacked_(None, key)._read_(key)

    def _read_all_(self, index: BatchIndex | None = None) -> Mapping[str, Entry]:
        return (self._load_() if index is None else self._rows_(index))._read_all_()

    def _index_(self, index: BatchIndex) -> Self:
        selection = stacked.select_members(self, index) if index.basic else None
        if selection is None or not selection.positions:
            return cast("Self", self._rows_(index))
        if any(item != EVERYTHING for item in selection.rest):
            return super()._index_(index)
        members = [self._handles_[position] for position in selection.positions]
        if selection.new_dim is not None:
            return self._part_(members, selection.new_dim)
        member = members[0]
        alone = handle(
            StackMember, self._session_, self._paths_[selection.positions[0]], member._device_
        )
        return cast(
            "Self", member._wrap_(locking.lock(alone) if member._locked_ else alone, Reason.SHELL)
        )

    def _transform_(self, op: BatchOp) -> Self:
        return cast("Self", self._load_()._transform_(op))

    def _map_(
        self,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        return cast("Self", mapped(self._load_(), fn, views, device))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Value, ...]:
        if not self._is_whole_:
            return self._load_().__reduce_ex__(protocol)
        self._session_.check_open()
        return _reopened, (self._session_.driver, self._device_, self._locked_)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return cast("Self", self._load_())


def stack_over(session: Session, device: torch.device | None) -> LazyStackedTensorDictStore:
    """The container over a whole open store."""
    return object.__new__(LazyStackedTensorDictStore)._attach_whole_(session, device)


def upload_stack(
    stack: Node, address: Address, device: torch.device | None, is_new: bool, progress: bool
) -> LazyStackedTensorDictStore:
    """Copy a lazy stack, or a typed container around one, to the server."""
    members, dim, names = stack._members_ or [], stack._stack_dim_, stack._names_
    _check_count(len(members))
    driver = StackDriver(address)
    driver.stack_dim = dim
    source = stack._wrap_(_by_position(members, names[dim] if names else None), Reason.SHELL)
    return stack_over(opening.upload(driver, source, device, is_new, progress, stack), device)


def _by_position(members: list[Node], name: str | None) -> Node:
    """The members as the driver holds them. This is no valid container, and only describes one."""
    entries: dict[str, Entry] = {str(position): member for position, member in enumerate(members)}
    return build.dense(entries, (len(members),), None, (name,) if name else None)


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_ENTRIES:
        raise ValueError(f"A stack on a server has 1 to {MAX_ENTRIES} members, but got {count}.")


@pickled_as("stored_stack")
def _reopened(driver: StackDriver, device: torch.device | None, locked: bool) -> Node:
    stack = stack_over(Session(driver), device)
    return locking.lock(stack) if locked else stack
