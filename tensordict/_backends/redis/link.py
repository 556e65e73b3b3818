"""The connection to the Redis server, or the cluster node, that holds one store."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tensordict._core.extras import require
from tensordict._core.types import Value
from tensordict._pickle import pickled_as

T = TypeVar("T")

# Any: redis-py is optional, and types each reply as a union with an awaitable.
Client: TypeAlias = Any
Command: TypeAlias = tuple[Value, ...]

DEFAULT_TIMEOUT = 30.0
_MAX_STRING = 512 * 2**20
_PAUSE = 0.05
# What a client holds that belongs to its own connections, or that would decode the replies.
_NOT_COPIED = ("retry", "driver_info", "redis_connect_func", "decode_responses", "maint_", "oss_")


@pickled_as("RedisLink")
class Link:
    """Sends commands to the node that has the keys, and follows a cluster when they move.

    Args:
        options: Arguments of `redis.Redis`. They may hold passwords, so they are never shown.
        timeout: Seconds to wait for the server, and for other writers.
        client: A client to use, or to take the options from if it cannot be used as it is.
    """

    def __init__(
        self, options: Mapping[str, Value], timeout: float | None, client: Client = None
    ) -> None:
        self.redis = require("redis", "redis")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
        self.options = dict(options) if client is None else {**_options_of(client), **options}
        self.timeout: float = timeout or self.options.get("socket_timeout") or DEFAULT_TIMEOUT
        if timeout is not None and client is not None:
            self.options.update(socket_timeout=timeout, socket_connect_timeout=timeout)
        self.options.pop("decode_responses", None)
        usable = client is not None and _gives_bytes(client)
        self.borrowed = client if usable and timeout is None and not options else None
        self.seed = self.client = self.borrowed or self._connect()
        self.limit: int | None = None

    def _connect(self, **address: Value) -> Client:
        if not {"host", "unix_socket_path"} & self.options.keys():
            raise TypeError("This client has no fixed address, so it can only be used as it is.")
        defaults = {
            "socket_timeout": self.timeout,
            "socket_connect_timeout": self.timeout,
            # By default redis-py tries many times, and a dead server would outlast the timeout.
            "retry": self.redis.retry.Retry(self.redis.backoff.NoBackoff(), 0),
        }
        return self.redis.Redis(**{**defaults, **self.options, **address})

    def __reduce__(self) -> tuple[Value, ...]:
        return Link, (self.options, self.timeout)

    def __str__(self) -> str:
        host, port = self.options.get("host"), self.options.get("port")
        return str(self.options.get("unix_socket_path") or f"{host}:{port}")

    def close(self) -> None:
        """Close the connections that this link made."""
        self._use(self.seed)
        if self.seed is not self.borrowed:
            self.seed.close()

    def _use(self, client: Client) -> None:
        if self.client is not self.seed:
            self.client.close()
        self.client = client

    def send(self, *command: Value) -> Value:
        """Run one command."""
        return self._routed(lambda client: client.execute_command(*command))

    def send_together(self, commands: Sequence[Command]) -> list[Value]:
        """Run commands as one step. They must be safe to repeat."""

        def run(client: Client) -> list[Value]:
            with client.pipeline(transaction=True) as pipeline:
                for command in commands:
                    pipeline.execute_command(*command)
                return list(pipeline.execute())

        return self._routed(run) if len(commands) > 1 else [self.send(*commands[0])]

    def keys_under(self, prefix: str) -> list[bytes]:
        """Every key that starts with a prefix which holds a hash tag."""
        self.send("EXISTS", prefix)  # This finds the node, which SCAN would not.
        pattern = "".join([f"\\{char}" if char in "*?[]\\" else char for char in prefix])
        return self._routed(lambda client: list(client.scan_iter(f"{pattern}*", 10_000)))

    def _routed(self, run: Callable[[Client], T]) -> T:
        errors, deadline = self.redis.exceptions, time.monotonic() + self.timeout
        while True:
            try:
                return run(self.client)
            except (errors.AskError, errors.TryAgainError, errors.ClusterDownError) as error:
                if time.monotonic() > deadline:
                    raise
                if isinstance(error, errors.MovedError):
                    host = error.host or self.options.get("host")
                    self._use(self._connect(host=host, port=error.port, unix_socket_path=None))
                else:  # The slot is on its way to another node.
                    time.sleep(_PAUSE)
            except (errors.ConnectionError, errors.TimeoutError):
                self._use(self.seed)  # After a failover, the first node knows where to go.
                raise

    def string_limit(self) -> int:
        """The most bytes that the server takes in one string."""
        if self.limit is None:
            self.limit = _MAX_STRING
            with contextlib.suppress(self.redis.ResponseError):  # Hosted servers refuse CONFIG.
                found = self._routed(lambda client: client.config_get("proto-max-bulk-len"))
                self.limit = min([_MAX_STRING, *map(int, found.values())])
        return self.limit


def _gives_bytes(client: Client) -> bool:
    """Whether a client is synchronous, has one server and leaves its replies as they are."""
    is_plain = isinstance(client, require("redis", "redis").Redis)
    return is_plain and not client.get_encoder().decode_responses


def _options_of(client: Client) -> dict[str, Value]:
    """Arguments of `redis.Redis` that reach the same server as any client of redis-py."""
    redis = require("redis", "redis")
    if isinstance(client, redis.RedisCluster):
        client = client.get_redis_connection(client.get_default_node())
    pool = getattr(client, "connection_pool", None)
    if pool is None:
        raise TypeError(
            "client must be a redis.Redis, a redis.RedisCluster or a redis.asyncio.Redis, but got "
            f"a {type(client).__name__}."
        )
    given = {"unix_socket_path" if k == "path" else k: v for k, v in pool.connection_kwargs.items()}
    given["ssl"] = "SSL" in pool.connection_class.__name__
    known = inspect.signature(redis.Redis).parameters
    return {
        name: value
        for name, value in given.items()
        if name in known and not name.startswith(_NOT_COPIED) and type(value) is not object
    }
