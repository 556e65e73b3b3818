"""The connection to the Redis server, or the cluster node, that holds one store."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tensordict._core.extras import require
from tensordict._core.types import Value
from tensordict._pickle import pickled_as

T = TypeVar("T")

# Any: redis-py is optional, and types each reply as a union with an awaitable.
Client: TypeAlias = Any
Command: TypeAlias = tuple[Value, ...]

Trips: TypeAlias = Generator[Sequence[Command], list[Value], T]
"""Work that yields the commands of each of its round trips, and is sent their replies.

The commands of one trip run as one step, and must be safe to repeat.
"""

NodeAddress: TypeAlias = tuple[str, int]
Slots: TypeAlias = Mapping[range, NodeAddress]
"""The primary of each run of slots. It is empty for a server that is no cluster."""

DEFAULT_TIMEOUT = 30.0
_MAX_STRING = 512 * 2**20
_PAUSE = 0.05
_SENTINEL = "sentinel"  # Among the options: how to ask for the address.
# What a client holds that belongs to its own connections, or that would decode the replies.
_NOT_COPIED = ("retry", "driver_info", "redis_connect_func", "decode_responses", "maint_", "oss_")


@pickled_as("RedisLink")
class ServerLink:
    """Sends commands to the node that has the keys, and follows a cluster when they move.

    Args:
        options: Arguments of `redis.Redis`. They may hold passwords, so they are never shown.
        timeout: Seconds to wait for the server, and for other writers.
        client: A client to use, or to take the options from if it cannot be used as it is.

    Attributes:
        seed: The client of the node that the user named.
        client: That of the node which answered last.
        nodes: The nodes to ask in turn while one is out of reach. Without any, that is an error.
        was_reached: Whether the last command got through.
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
        self.nodes: list[NodeAddress] = []
        self.was_reached = True

    def _connect(self, **address: Value) -> Client:
        if not {"host", "unix_socket_path", _SENTINEL} & self.options.keys():
            raise TypeError("This client has no fixed address, so it can only be used as it is.")
        defaults = {
            "socket_timeout": self.timeout,
            "socket_connect_timeout": self.timeout,
            # By default redis-py tries many times, and a dead server would outlast the timeout.
            "retry": self.redis.retry.Retry(self.redis.backoff.NoBackoff(), 0),
        }
        options = {**defaults, **self.options, **address}
        if (watched := options.pop(_SENTINEL, None)) is None:
            return self.redis.Redis(**options)
        sentinel = self.redis.Sentinel(**watched["sentinel"])
        find = sentinel.master_for if watched["is_master"] else sentinel.slave_for
        return find(watched["service"], **options)

    def __reduce__(self) -> tuple[Value, ...]:
        return ServerLink, (self.options, self.timeout)

    def __str__(self) -> str:
        if _SENTINEL in self.options:
            return f"the Sentinel service {self.options[_SENTINEL]['service']!r}"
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

    def run(self, trips: Trips[T]) -> T:
        """Make the round trips of some work, and give its result."""
        return side_by_side([(self, trips)])[0]

    def post(self, commands: Sequence[Command]) -> Callable[[], list[Value]]:
        """Send the commands of one trip without waiting. The result must be called, and waits."""
        errors, pool = self.redis.exceptions, self.client.connection_pool
        wire = [("MULTI",), *commands, ("EXEC",)] if len(commands) > 1 else commands
        try:
            connection = pool.get_connection()
        except errors.RedisError:
            return lambda: self.send_together(commands)
        try:
            connection.send_packed_command(connection.pack_commands(wire))
        except errors.RedisError:  # The connection has closed itself.
            pool.release(connection)
            return lambda: self.send_together(commands)

        def replies() -> list[Value]:
            try:
                last = [connection.read_response() for _ in wire][-1]
                found = last if len(commands) > 1 else [last]
                if not any(isinstance(reply, Exception) for reply in found):
                    return list(found)
            except BaseException as error:
                connection.disconnect()  # Further replies may be waiting in it.
                if isinstance(error, errors.TimeoutError) or not isinstance(
                    error, errors.RedisError
                ):
                    raise
            finally:
                pool.release(connection)
            return self.send_together(commands)  # It follows the slot, or raises the error.

        return replies

    def is_lost(self, error: BaseException) -> bool:
        """Whether an error means that a server did not answer."""
        errors = self.redis.exceptions
        return isinstance(error, (errors.ConnectionError, errors.TimeoutError))

    def keys_under(self, prefix: str) -> list[bytes]:
        """Every key that starts with a prefix which holds a hash tag."""
        self.send("EXISTS", prefix)  # This finds the node, which SCAN would not.
        pattern = "".join([f"\\{char}" if char in "*?[]\\" else char for char in prefix])
        return self._routed(lambda client: list(client.scan_iter(f"{pattern}*", 10_000)))

    def _routed(self, run: Callable[[Client], T]) -> T:
        errors, deadline = self.redis.exceptions, time.monotonic() + self.timeout
        while True:
            try:
                self.was_reached = True
                return run(self.client)
            except (errors.AskError, errors.TryAgainError, errors.ClusterDownError) as error:
                if time.monotonic() > deadline:
                    raise
                if isinstance(error, errors.MovedError):
                    self._go_to((error.host, error.port))
                else:  # The slot is on its way to another node.
                    time.sleep(_PAUSE)
            except (errors.ConnectionError, errors.TimeoutError) as error:
                self.was_reached = False
                is_refused = isinstance(error, errors.AuthenticationError)
                if is_refused or not self.nodes or time.monotonic() > deadline:
                    self._use(self.seed)  # After a failover, the first node knows where to go.
                    raise
                # The node may be starting again, or another may know of its successor.
                time.sleep(_PAUSE)
                self.nodes = [*self.nodes[1:], self.nodes[0]]
                self._go_to(self.nodes[0])

    def _go_to(self, node: NodeAddress) -> None:
        host = node[0] or self.options.get("host")  # A node may leave its own name out.
        self._use(self._connect(host=host, port=node[1], unix_socket_path=None))

    # Stores that are spread over a cluster.

    def follow_cluster(self) -> Slots:
        """Learn the nodes of a cluster, so as to wait from now on for one that is out of reach."""
        try:
            ranges = self.send("CLUSTER", "SLOTS")
        except self.redis.ResponseError:  # It is a single server.
            return {}
        slots: dict[range, NodeAddress] = {}
        nodes: set[NodeAddress] = set()
        for first, last, *holders in ranges:
            addresses = [((host or b"").decode(), port) for host, port, *_ in holders]
            slots[range(first, last + 1)] = addresses[0]
            nodes.update(addresses)
        self.nodes = sorted(nodes)
        return slots

    def owner(self, key: str, slots: Slots) -> NodeAddress | None:
        """The primary that holds a key."""
        slot = self.redis.crc.key_slot(key.encode())
        return next((node for run, node in slots.items() if slot in run), None)

    def branch(self, key: str, slots: Slots) -> ServerLink:
        """A link that follows the slot of another key by itself. It shares the first client."""
        link = object.__new__(ServerLink)
        vars(link).update(vars(self), client=self.seed, borrowed=self.seed)
        if (node := self.owner(key, slots)) is not None:
            link._go_to(node)
        return link

    def string_limit(self) -> int:
        """The most bytes that the server takes in one string."""
        if self.limit is None:
            self.limit = _MAX_STRING
            with contextlib.suppress(self.redis.ResponseError):  # Hosted servers refuse CONFIG.
                found = self._routed(lambda client: client.config_get("proto-max-bulk-len"))
                self.limit = min([_MAX_STRING, *map(int, found.values())])
        return self.limit


def side_by_side(work: Sequence[tuple[ServerLink, Trips[T]]]) -> list[T]:
    """Make the round trips to several nodes at once: send to all, and then wait for each.

    After an error the others still hear the replies to what they sent, and then it is raised.
    """
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    waiting: dict[int, Callable[[], Value]] = dict.fromkeys(range(len(work)), lambda: None)
    while waiting:
        sent, waiting = waiting, {}
        for number, replies in sent.items():
            link, trips = work[number]
            try:
                commands = _resumed(trips, replies)
                if len(work) == 1:  # The client's own way, with its retries and hooks.
                    waiting[number] = functools.partial(link.send_together, commands)
                elif not errors:
                    waiting[number] = link.post(commands)
            except StopIteration as stop:
                results[number] = stop.value
            except BaseException as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(work))]


def _resumed(trips: Trips[T], replies: Callable[[], Value]) -> Sequence[Command]:
    try:
        found = replies()
    except Exception as error:
        return trips.throw(error)
    return trips.send(found)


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
    options = _copied(given)
    if (manager := getattr(pool, "sentinel_manager", None)) is not None:
        addresses = [sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels]
        sentinel = {
            "sentinels": [(address["host"], address["port"]) for address in addresses],
            "min_other_sentinels": manager.min_other_sentinels,
            "sentinel_kwargs": _copied(manager.sentinel_kwargs),
        }
        watched = {"service": pool.service_name, "is_master": pool.is_master}
        options[_SENTINEL] = {"sentinel": sentinel, **watched}
    return options


def _copied(given: Mapping[str, Value]) -> dict[str, Value]:
    known = inspect.signature(require("redis", "redis").Redis).parameters.keys()
    return {
        name: value
        for name, value in given.items()
        if name in known - {"connection_pool"}
        and not name.startswith(_NOT_COPIED)
        and type(value) is not object
    }
