"""What the containers on Redis share: how they are reached, made and shown."""

from __future__ import annotations

import dataclasses
import uuid
from typing import cast

import torch

from tensordict._backends.catalog import Group
from tensordict._backends.redis.base import Address, ServerDriver
from tensordict._backends.redis.link import ServerLink
from tensordict._backends.session import Session
from tensordict._backends.staging import Stage, check_writable
from tensordict._containers.dense import TensorDict
from tensordict._convert import plain
from tensordict._core import deprecations
from tensordict._core.layout import as_device
from tensordict._core.node import Node
from tensordict._core.types import DeviceLike, Value
from tensordict._io.values import damaged


class OnRedis(Node):
    """A container over a store on Redis."""

    _session_: Session

    @property
    def _address_(self) -> Address:
        driver = self._session_.driver
        assert isinstance(driver, ServerDriver)
        return driver.address

    @property
    def td_id(self) -> str:
        """What `from_store` needs to open this store again."""
        return self._address_.td_id

    @property
    def _td_id(self) -> str:
        """Where programs written for PyPI's tensordict look for the id."""
        return self._address_.td_id

    def close(self) -> None:
        """Close the connection. The data stays on the server."""
        self._session_.close()

    def to_local(self) -> TensorDict:
        """Read everything into memory. It warns: write `to_tensordict()`."""
        deprecations.warn(DeprecationWarning, "Write to_tensordict() in place of to_local().")
        return cast("TensorDict", plain.to_tensordict(self, False))

    def _show_(self, **more: object) -> str:
        facts = {
            "keys": "<closed>" if self._session_.closed else sorted(self._keys_()),
            "batch_size": torch.Size(self._shape_),
            **more,
            "device": self._device_,
            "backend": repr(self._address_.backend),
            "td_id": repr(self._address_.td_id),
        }
        lines = ",\n".join(f"    {name}={value}" for name, value in facts.items())
        return f"{type(self).__name__}(\n{lines})"


def address(
    backend: str,
    host: str,
    port: int,
    db: int,
    unix_socket_path: str | None,
    prefix: str,
    *,
    client: Value = None,
    td_id: str | None = None,
    cache_metadata: bool = True,
    timeout: float | None = None,
    allow_pickle: bool | None = None,
    mode: str = "r+",
    **options: Value,
) -> Address:
    """Gather the arguments that every constructor takes."""
    if td_id is not None and not (isinstance(td_id, str) and td_id):
        raise ValueError(f"td_id must be a string that is not empty, but got {td_id!r}.")
    if mode not in ("r", "r+"):
        raise ValueError(f"mode must be 'r' or 'r+', but got {mode!r}.")
    if client is None:
        socket = unix_socket_path and str(unix_socket_path)
        options.update(host=host, port=port, db=db, unix_socket_path=socket)
    link = ServerLink(options, timeout, client)
    td_id = td_id or str(uuid.uuid4())
    return Address(link, prefix, td_id, backend, cache_metadata, allow_pickle, mode == "r+")


def open_or_create(driver: ServerDriver, empty: Node, device: torch.device | None) -> Session:
    """Open a store. If there is none, make it like `empty`, unless another process is first."""
    driver.may_be_absent, driver.device = True, str(device or "")
    session = Session(driver)

    def create(stage: Stage) -> None:
        if driver.may_be_absent:
            stage.bind((), empty)

    session.run(create)
    return session


def upload(
    driver: ServerDriver,
    source: Node,
    device: torch.device | None,
    is_new: bool,
    progress: bool,
    stands_for: Node | None = None,
) -> Session:
    """Copy a container to the server. Unless the id `is_new`, it replaces what is there."""
    driver.may_be_absent, driver.replaces, driver.device = True, not is_new, str(device or "")
    session = Session(driver, driver.root)
    session.replace(source, progress, stands_for)
    return session


def clear(session: Session, depth: int) -> None:
    """Delete a store. The handle keeps its groups down to `depth`, without anything else."""
    driver = session.driver
    assert isinstance(driver, ServerDriver)
    with session.lock:
        session.check_open()
        check_writable(driver)
        empty = _hollow(session.root, depth)
        driver.clear(empty)
        session.root = empty


def _hollow(group: Group, depth: int) -> Group:
    inner = {k: e for k, e in group.entries.items() if isinstance(e, Group)} if depth else {}
    return dataclasses.replace(group, entries={k: _hollow(e, depth - 1) for k, e in inner.items()})


def device_of(driver: ServerDriver, given: DeviceLike | None) -> torch.device | None:
    """The device that was asked for, or else the one that the store records."""
    if given is not None or not driver.device:
        return as_device(given)
    try:
        return as_device(driver.device)
    except RuntimeError:
        raise damaged(driver.where, f"{driver.device!r:.60} is not a device") from None
