"""`TensorDictStore`: a container on a Redis server."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar, cast, overload

from tensordict._api.backends import LeafSchema
from tensordict._api.collection import TensorCollection
from tensordict._backends.errors import StoreKindError
from tensordict._backends.redis.base import Address, ServerDriver
from tensordict._backends.redis.driver import RedisDriver
from tensordict._backends.redis.sharded import ShardedDriver, check_count
from tensordict._backends.redis.stack import StackDriver
from tensordict._backends.session import Session
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._containers.stores import redis_opening as opening
from tensordict._containers.stores.classes import as_stored
from tensordict._containers.stores.external import ExternalTensorDict, handle
from tensordict._containers.stores.lazy_store import (
    LazyStackedTensorDictStore,
    stack_over,
    upload_stack,
)
from tensordict._containers.stores.persistent import sized
from tensordict._containers.stores.schema import blank
from tensordict._core import build, locking
from tensordict._core.entries import stacked
from tensordict._core.errors import DimensionError
from tensordict._core.index import BatchIndex
from tensordict._core.layout import as_device, as_names, as_shape
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._io.classes import find_class
from tensordict._tree import resize
from tensordict._tree.write import coerce

C = TypeVar("C", bound=TensorCollection)

_HOW_TO_UPGRADE = " For a store, that is from_store(td_id=..., mode='r').to_store(td_id=...)."


class TensorDictStore(opening.OnRedis, ExternalTensorDict):
    """A container whose entries lie on a Redis server or cluster, for any process to share.

    Each call is one atomic step on the server. Indexing reads the rows into memory. The data
    stays on the server until `clear_redis()`; `from_store(td_id=...)` opens it again.

    Args:
        backend: A label for the kind of server, such as "redis" or "dragonfly".
        host: The server, or any node of a cluster.
        port: Its port.
        db: The number of the database.
        unix_socket_path: A socket to use in place of `host` and `port`.
        prefix: What the keys on the server start with.
        batch_size: That of a new store. An existing one keeps its own.
        device: Where tensors are moved when they are read.
        client: A client of redis-py to use in place of an address.
        td_id: The id of the store, which is opened if it exists. By default a new one.
        cache_metadata: Keep shapes and dtypes between calls, and ask the server only whether
            they changed. Pass False if PyPI's tensordict changes the store meanwhile.
        timeout: The seconds to wait for the server or for other writers. By default 30.
        allow_pickle: Load values that only a pickle can hold. Loading one can run any code.
        shards: Spread the rows of a new store over this many nodes of a cluster. A call is then
            one atomic step on each.
        **redis_kwargs: Further arguments of `redis.Redis`, such as `password` and `ssl`.
    """

    def __init__(
        self,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        client: Value = None,
        td_id: str | None = None,
        cache_metadata: bool = True,
        timeout: float | None = None,
        allow_pickle: bool | None = None,
        shards: int | None = None,
        **redis_kwargs: Value,
    ) -> None:
        redis_kwargs.update(client=client, td_id=td_id, cache_metadata=cache_metadata)
        redis_kwargs.update(timeout=timeout, allow_pickle=allow_pickle)
        address = opening.address(backend, host, port, db, unix_socket_path, prefix, **redis_kwargs)
        driver = _driver(address, shards)
        empty = build.dense({}, as_shape(batch_size), None, None)
        try:
            session = opening.open_or_create(driver, empty, as_device(device))
        except StoreKindError as error:
            if shards is not None:
                raise
            try:
                session = Session(driver := ShardedDriver(address))
            except StoreKindError:
                raise error from None
        if isinstance(driver, ShardedDriver) and shards not in (None, driver.count):
            raise DimensionError(
                f"Expected {shards} shards, but {driver.where} exists with {driver.count}. Leave "
                "shards out, or use another td_id."
            )
        if batch_size is not None and session.root.shape != empty._shape_:
            raise DimensionError(
                f"Expected batch size {list(empty._shape_)}, but {driver.where} exists with "
                f"{list(session.root.shape)}. Leave batch_size out, or use another td_id."
            )
        self._attach_(session, (), opening.device_of(driver, device))

    def _subscript_(self, index: BatchIndex) -> Self:
        rows = self._index_(index)
        return locking.lock(rows) if index.basic else rows

    def clear_redis(self) -> None:
        """Delete the data from the server. On a nested container, delete only its entries."""
        if self._path_:
            self._change_(dict.fromkeys(self._keys_()))
        else:
            opening.clear(self._session_, 0)

    def __repr__(self) -> str:
        return self._show_()

    @overload
    @classmethod
    def from_tensordict(  # pyright: ignore[reportOverlappingOverload]  # A lazy stack is a container too.
        cls,
        td: LazyStackedTensorDict,
        *,
        backend: str = ...,
        host: str = ...,
        port: int = ...,
        db: int = ...,
        unix_socket_path: str | None = ...,
        prefix: str = ...,
        device: DeviceLike | None = ...,
        shards: None = ...,
        progress: bool = ...,
        **kwargs: Value,
    ) -> LazyStackedTensorDictStore: ...
    @overload
    @classmethod
    def from_tensordict(
        cls,
        td: TensorCollection,
        *,
        backend: str = ...,
        host: str = ...,
        port: int = ...,
        db: int = ...,
        unix_socket_path: str | None = ...,
        prefix: str = ...,
        device: DeviceLike | None = ...,
        shards: int | None = ...,
        progress: bool = ...,
        **kwargs: Value,
    ) -> Self: ...
    @classmethod
    def from_tensordict(
        cls,
        td: TensorCollection,
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: int | None = None,
        progress: bool = False,
        **kwargs: Value,
    ) -> Self | LazyStackedTensorDictStore:
        """Copy a container to the server, in place of any store with the same `td_id`.

        A lazy stack gives a `LazyStackedTensorDictStore`, or with `shards` is stored dense.
        `progress` shows a bar. The other arguments are those of the class.
        """
        if not isinstance(td, Node):
            raise TypeError(f"Expected a container to copy, but got a {type(td).__name__}.")
        is_new = kwargs.get("td_id") is None
        address = opening.address(backend, host, port, db, unix_socket_path, prefix, **kwargs)
        target = td._device_ if device is None else as_device(device)
        if shards is None and stacked.is_stack(td) and stacked.members_of(td):
            return upload_stack(td, address, target, is_new, progress)
        session = opening.upload(_driver(address, shards), td, target, is_new, progress)
        return handle(cls, session, (), target)

    @classmethod
    def from_dict(  # type: ignore[override]  # It needs to be told where to write.
        cls,
        input_dict: Mapping[Any, Value] | TensorCollection,  # Any: a key is a str or a tuple.
        *,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        auto_batch_size: bool = False,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | None = None,
        batch_dims: int | None = None,
        names: NamesLike = None,
        **kwargs: Value,
    ) -> Self:
        """Copy a dict to the server. See `TensorDict.from_dict` and `from_tensordict`."""
        source = sized(input_dict, auto_batch_size, batch_size, batch_dims)
        if names is not None:
            source = coerce.shallow_copy(source)
            resize.set_names(source, as_names(names, len(source._shape_)))
        kwargs.update(backend=backend, host=host, port=port, db=db, prefix=prefix, device=device)
        return cls.from_tensordict(
            cast("TensorCollection", source), unix_socket_path=unix_socket_path, **kwargs
        )

    @classmethod
    def from_schema(  # type: ignore[override]  # Its storage is the server.
        cls,
        schema: LeafSchema,
        *,
        batch_size: ShapeLike | None = None,
        backend: str = "redis",
        host: str = "localhost",
        port: int = 6379,
        db: int = 0,
        unix_socket_path: str | None = None,
        prefix: str = "tensordict",
        device: DeviceLike | None = None,
        shards: int | None = None,
        **kwargs: Value,
    ) -> Self:
        """Have the server allocate zeros. `schema` maps each key to a feature shape and a dtype."""
        kwargs.update(backend=backend, host=host, port=port, db=db, prefix=prefix, device=device)
        return cls.from_tensordict(
            blank(schema, batch_size), unix_socket_path=unix_socket_path, shards=shards, **kwargs
        )

    @overload
    @classmethod
    def from_store(
        cls,
        *,
        backend: str = ...,
        host: str = ...,
        port: int = ...,
        db: int = ...,
        unix_socket_path: str | None = ...,
        prefix: str = ...,
        td_id: str,
        device: DeviceLike | None = ...,
        tensorclass_cls: type[C],
        mode: Literal["r", "r+"] = ...,
        **kwargs: Value,
    ) -> C: ...
    @overload
    @classmethod
    def from_store(
        cls,
        *,
        backend: str = ...,
        host: str = ...,
        port: int = ...,
        db: int = ...,
        unix_socket_path: str | None = ...,
        prefix: str = ...,
        td_id: str,
        device: DeviceLike | None = ...,
        tensorclass_cls: str | None = ...,
        mode: Literal["r", "r+"] = ...,
        **kwargs: Value,
    ) -> Self: ...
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
        tensorclass_cls: type[TensorCollection] | str | None = None,
        mode: Literal["r", "r+"] = "r+",
        **kwargs: Value,
    ) -> Node:
        """Open an existing store, or raise KeyError.

        The result is wrapped in `tensorclass_cls`, a class or its `module.Name`, or else in the
        typed class that was saved. `mode="r"` refuses writes, and migrates data of an earlier
        `__schema_version__` into memory. The other arguments are those of the class.
        """
        wanted = (
            find_class(tensorclass_cls) if isinstance(tensorclass_cls, str) else tensorclass_cls
        )
        if tensorclass_cls is not None and not hasattr(wanted, "_schema_"):
            raise TypeError(
                f"tensorclass_cls must be a typed container, but got {tensorclass_cls!r}."
            )
        address = opening.address(
            backend, host, port, db, unix_socket_path, prefix, td_id=td_id, mode=mode, **kwargs
        )
        return as_stored(_existing(cls, address, device), wanted, _HOW_TO_UPGRADE)


def _existing(
    cls: type[TensorDictStore], address: Address, device: DeviceLike | None
) -> TensorDictStore | LazyStackedTensorDictStore:
    """Open a store of any kind. The first driver that does not refuse it is the right one."""
    driver: ServerDriver
    for driver in (RedisDriver(address), ShardedDriver(address)):
        with contextlib.suppress(StoreKindError):
            return handle(cls, Session(driver), (), opening.device_of(driver, device))
    driver = StackDriver(address)
    return stack_over(Session(driver), opening.device_of(driver, device))


def _driver(address: Address, shards: int | None) -> ServerDriver:
    return RedisDriver(address) if shards is None else ShardedDriver(address, check_count(shards))
