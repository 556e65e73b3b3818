"""What every kind of store on Redis has: an address, and a description that the server keeps."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tensordict._backends.catalog import Group
from tensordict._backends.driver import Driver
from tensordict._backends.errors import NoStoreError
from tensordict._backends.redis import log
from tensordict._backends.redis.link import ServerLink
from tensordict._backends.redis.scripts import MANIFEST
from tensordict._backends.redis.space import ABSENT, SHARDS, ScriptCall, Space
from tensordict._core.types import Value
from tensordict._io.values import DamagedDataError, Json, damaged, parse_json
from tensordict._pickle import pickled_as

Fields: TypeAlias = Mapping[str, str]

_HEADERS = ("__batch_size__", "__device__", "__tensorclass__", MANIFEST, "__type__", SHARDS)
_STACK_HEADERS = ("__count__", "__stack_dim__", "__inner_batch_size__")


@pickled_as("RedisAddress")
class Address(NamedTuple):
    """Where a store lies, and how it is used."""

    link: ServerLink
    prefix: str
    td_id: str
    backend: str
    cache_metadata: bool
    allow_pickle: bool | None
    writable: bool = True


class StoreListing(NamedTuple):
    """What the server says of a store, at one moment.

    Attributes:
        steps: The items of the log.
        leaves: The fields and the size of each, by name.
    """

    headers: Mapping[str, str]
    manifest: Mapping[str, Json]
    steps: list[bytes]
    leaves: Mapping[str, tuple[Fields, int]]


class ServerDriver(Driver):
    """A store on Redis.

    Attributes:
        root: The catalog that `load` or the last transaction gave.
        next_root: The one that the transaction under way makes, if it changes.
        device: The device that the store records, as text.
        may_be_absent: Whether no keys mean an empty store, and not one that has vanished.
        replaces: Whether the next transaction starts by removing whatever the server holds.
    """

    def __init__(self, address: Address) -> None:
        self.address: Address = address
        self.space: Space = Space(address.link, address.prefix, address.td_id)
        super().__init__(self.space.where, address.writable, address.allow_pickle)
        self.checks_itself: bool = address.cache_metadata
        self.root: Group = Group()
        self.next_root: Group | None = None
        self.device: str = ""
        self.may_be_absent: bool = False
        self.replaces: bool = False

    def __reduce__(self) -> tuple[Value, ...]:
        return type(self), (self.address,), self.pickled_state()

    def pickled_state(self) -> dict[str, Value]:
        """The attributes that the server cannot tell."""
        empty = {"root": self.root, "may_be_absent": True} if self.may_be_absent else {}
        return {"codec": self.codec, **empty}

    def close(self) -> None:
        """Close the connection."""
        self.address.link.close()

    def forked(self) -> None:
        """redis-py makes new connections by itself."""
        self.space.forked()

    def clear(self, empty: Group) -> None:
        """Remove the store from the server. This handle goes on as an empty one."""
        self.space.clear()
        self.root, self.may_be_absent = empty, True

    def reserved(self) -> contextlib.AbstractContextManager[object]:
        """Take the lease."""
        return self.space.leased() if self.writable else contextlib.nullcontext()

    def is_current(self) -> bool:
        """Compare the token of the layout."""
        if self.replaces:
            return True
        return self.address.cache_metadata and self.space.look()[0] == self.space.layout

    @property
    def call(self) -> ScriptCall:
        """The transaction under way."""
        assert self.space.call is not None
        return self.space.call

    def put_catalog(self, root: Group) -> None:
        """Keep it until the transaction ends."""
        self.next_root = root

    def committed(self) -> None:
        """Take the catalog of the transaction that has just been made."""
        if self.next_root is not None:
            self.root, self.may_be_absent, self.replaces = self.next_root, False, False

    # Describing.

    def describe(self, listing: StoreListing) -> Group:
        """Build the catalog. Raises `StoreKindError` if the store is for another driver."""
        raise NotImplementedError

    def load(self) -> Group:
        """Read the headers and the description of each leaf."""
        deadline = time.monotonic() + self.address.link.timeout
        while (found := self._list()) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Other writers kept changing the keys of {self.where}.")
        layout, listing = found
        if layout != ABSENT:
            try:
                self.root = self.describe(listing)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                if isinstance(error, DamagedDataError):
                    raise
                raise damaged(self.where, f"its description is faulty ({error!r:.200})") from None
            self.device, self.may_be_absent = listing.headers["__device__"], False
        elif not self.may_be_absent:
            raise NoStoreError(f"Found no data for {self.where}: it was removed, or never written.")
        self.space.layout = layout
        return self.root

    def _list(self) -> tuple[str, StoreListing] | None:
        """Two trips: the first tells which leaves to ask about. None if the second finds others."""
        suffixes = (*_HEADERS, *_STACK_HEADERS)
        general = [("SMEMBERS", "__keys__"), ("LRANGE", log.KEY, "0", "-1")]
        layout, (keys, steps, *texts) = self.space.look([*general, *[("GET", s) for s in suffixes]])
        headers = {
            s: _text(text) for s, text in zip(suffixes, texts, strict=True) if text is not None
        }
        manifest = parse_json(headers.get(MANIFEST, "{}"), self.where)
        version = 2 if SHARDS in headers else 1
        if not isinstance(manifest, dict) or manifest.get("version", 1) != version:
            raise damaged(self.where, f"{MANIFEST} is not a manifest of format version {version}")
        # An earlier release leaves the log as it is when it writes a manifest, without this field.
        steps = steps if manifest.get("log") else []
        # Leaves that PyPI's tensordict could not read are kept out of the set that it lists.
        names = sorted({*map(_text, keys), *map(str, manifest.get("unlisted", ()))})
        if manifest.get("listed") and not (keys or steps) and layout != ABSENT:
            raise damaged(self.where, "its set __keys__ has vanished")
        asked = [
            (c, f"{k}:{name}") for name in names for c, k in (("HGETALL", "m"), ("STRLEN", "d"))
        ]
        again, replies = self.space.look(asked) if asked else (layout, [])
        fields = [
            dict(zip(map(_text, r[::2]), map(_text, r[1::2]), strict=True)) for r in replies[::2]
        ]
        leaves = dict(zip(names, zip(fields, replies[1::2], strict=True), strict=True))
        return (layout, StoreListing(headers, manifest, steps, leaves)) if again == layout else None


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
