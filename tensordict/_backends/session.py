"""The state that all containers over one open store share, and its transactions.

This is where the rule of every backend is kept: a call acts on what the store holds now, or raises
`StaleHandleError`. A driver says when its catalog is out of date, and the session loads it again
and repeats the call.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from tensordict._backends import catalog
from tensordict._backends.catalog import Group
from tensordict._backends.driver import Driver
from tensordict._backends.errors import ClosedError, ConflictError, StoreKindError, stale
from tensordict._backends.staging import Stage, group_at
from tensordict._core import deprecations
from tensordict._core.errors import show_place
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._io.classes import find_class
from tensordict._io.progress import progress_bar
from tensordict._io.stored import check_loadable
from tensordict._io.values import DamagedDataError

T = TypeVar("T")

Layouts: TypeAlias = Mapping[KeyPath, tuple[Shape, Names]]
"""The batch size and the names of some groups."""

_MAX_ATTEMPTS = 20


class Session:
    """An open store: its driver, what it is known to hold, and the transaction under way.

    Attributes:
        root: The catalog, with the layouts that this handle uses. A transaction replaces it.
        recorded: The layouts that the store itself records.
        outdated: Whether the catalog must be loaded again, whatever the driver says.
        is_raw: Whether containers go without the classes that the store records.
    """

    def __init__(self, driver: Driver, root: Group | None = None) -> None:
        self.driver = driver
        self.root = driver.load() if root is None else root
        self.recorded = _layouts(self.root.groups())
        self.stage: Stage | None = None
        self.closed = self.outdated = self.has_restructured = False
        self.lock = threading.RLock()
        self.is_raw = False
        self.typed_class = functools.cache(_typed_class)
        self.warned_of: set[str] = set()
        _sessions.add(self)

    def group(self, path: KeyPath, committed: bool = False) -> Group:
        """The group at a path, as the transaction under way has left it."""
        stage = self.stage
        return group_at(self.root if stage is None or committed else stage.root, path, self.driver)

    def class_of(self, group: Group) -> type[Node] | None:
        """The typed class that a group records, if that is known here and reads it as it is."""
        if group.kind is None or self.is_raw:
            return None
        found = self.typed_class(group.kind)
        version = getattr(found, "__schema_version__", 1)
        if found is not None and version == group.schema_version:
            return found
        if group.kind not in self.warned_of:
            self.warned_of.add(group.kind)
            problem = (
                "which is not a typed container known here, so it reads without it. Import or "
                "define that class first"
                if found is None
                else f"at schema version {group.schema_version} and not {version}, so it reads "
                "without it. TensorDict.from_h5, TensorDict.from_zarr and from_store migrate it"
            )
            deprecations.warn(
                UserWarning, f"The stored data has the class {group.kind!r:.200}, {problem}."
            )
        return None

    def check_open(self) -> None:
        """Raise after `close`."""
        if self.closed:
            raise ClosedError(f"{self.driver.where} was closed. Open it again to use it.")

    def close(self) -> None:
        """Close the driver, once."""
        with self.lock:
            if not self.closed:
                self.closed = True
                self.driver.close()

    # Following other handles.

    def refresh(self) -> None:
        """Catch up with other handles."""
        with self.lock:
            self.check_open()
            if self.stage is None and (self.outdated or not self.driver.is_current()):
                self._reload()

    def own_layouts(self) -> Layouts:
        """The layouts that were inferred for this handle or given to it, and are not recorded."""
        layouts = {path: (g.shape, g.names) for path, g in self.root.groups().items()}
        return {path: own for path, own in layouts.items() if self.recorded.get(path) != own}

    def _reload(self) -> None:
        changed = None if self.outdated else self.driver.load_changes(self.root)
        self.outdated = True  # Until the end, since a load that fails leaves the driver half way.
        if changed is not None:
            self._check_schemas(changed)
            self.root = changed[()]
            self.recorded.update(_layouts(changed))
        else:
            try:
                found = self.driver.load()
            except StoreKindError:
                event = "was saved over with another kind of store"
                raise stale(self.driver.where, event) from None
            self._check_schemas(found.groups())
            self.adopt(found, self.own_layouts(), self.recorded)
        self.outdated = False

    def _check_schemas(self, groups: Mapping[KeyPath, Group]) -> None:
        """The class of a container that is open would misread data of another version."""
        for path, group in groups.items():
            old = self.root.find(path)
            if (
                isinstance(old, Group)
                and old.entries
                and old.schema_version != group.schema_version
            ):
                event = f"now has schema version {group.schema_version}{show_place(path)}"
                raise stale(self.driver.where, event)

    def adopt(self, root: Group, own: Layouts, recorded: Layouts | None) -> None:
        """Take a new catalog, with each `own` layout whose group still has the `recorded` one."""
        root = root.copy() if own else root  # The driver's own has what is recorded.
        groups = root.groups()
        now = _layouts(groups)
        for path, (shape, names) in own.items():
            unchanged = recorded is None or now.get(path) == recorded.get(path)
            if unchanged and (group := groups.get(path)) is not None:
                group.shape, group.names, group.declared = shape, names, True
        if own or len(now) < len(groups):
            catalog.impose(root, root.shape)
            if (found := catalog.misfit(root, False)) is not None:
                path, leaf, batch = found
                event = (
                    f"now has shape {list(leaf.shape)}, and this handle batch size {list(batch)}"
                )
                raise stale(self.driver.place(path), event)
        self.root, self.recorded = root, now

    def retrying(self, call: Callable[[], T]) -> T:
        """Make a call, and make it again for as long as another handle gets in its way."""
        with self.lock:
            self.check_open()
            if self.stage is not None:
                return call()
            if self.outdated or not self.driver.checks_itself:
                self.refresh()
            with contextlib.suppress(ConflictError):
                return call()
            for attempt in range(_MAX_ATTEMPTS):
                # A catalog that was merely old is no reason to hold others off.
                turn = self.driver.reserved() if attempt else contextlib.nullcontext()
                with contextlib.suppress(ConflictError), turn:
                    self.refresh()
                    return call()
            raise TimeoutError(
                f"Other writers kept changing {self.driver.where}; nothing was done."
            )

    def forked(self) -> None:
        """Forget the call that a thread of the parent was making, which a child never finishes."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.outdated = self.outdated or self.stage is not None
            self.lock, self.stage = threading.RLock(), None
        if not self.closed:
            self.driver.forked()

    # Writing.

    def run(self, change: Callable[[Stage], object]) -> None:
        """Stage a change and write it, unless it is part of a transaction that is under way."""
        self.retrying(functools.partial(self._attempt, change))

    def replace(self, source: Node, progress: bool = False, stands_for: Node | None = None) -> None:
        """Make the store a copy of a container, which is read piece by piece.

        `stands_for` is the lazy stack whose members `source` holds under their positions.
        """
        if source._is_leaf_:
            raise TypeError(
                f"Put the {type(source).__name__} under a key of a container to save it."
            )
        check_loadable(source if stands_for is None else stands_for)

        def change(stage: Stage) -> None:
            stage.bind((), source, stream=True)
            if stands_for is not None:
                stage.record_versions((), stands_for)
            tensors = [contents for contents in stage.puts.values() if contents.dtype is not None]
            total = sum(contents.nbytes for contents in tensors)
            advance = bars.enter_context(progress_bar(total, progress))
            for contents in tensors:
                contents.advance = advance
            # The store allocates zeros by itself, so no block of them is ever counted.
            zeros = sum(contents.nbytes for contents in tensors if contents.fetch is None)
            stage.afterwards.append(lambda: advance(zeros))

        with contextlib.ExitStack() as bars:
            self.run(change)

    def _attempt(self, change: Callable[[Stage], object]) -> None:
        if self.stage is not None:
            change(self.stage)
            return
        driver = self.driver
        stage = self.stage = Stage(driver, self.root)
        try:
            with driver.transaction() if driver.writable else contextlib.nullcontext():
                self._stage(change, stage)
                if stage.root is not self.root and not self.has_restructured:
                    # New entries rely on a batch size that the store was opened with.
                    for path in self.own_layouts().keys() & self.recorded.keys():
                        stage.record(path)
                stage.flush()
        except BaseException as error:
            if stage.touched and not driver.holds_back:
                self.outdated = True
                if isinstance(error, ConflictError):  # A second `add_` would count twice.
                    raise stale(
                        driver.where, "was changed by another program during a write"
                    ) from None
            raise
        finally:
            self.stage = None
        self.has_restructured = self.has_restructured or stage.root is not self.root
        self.root = stage.root
        self.recorded.update(_layouts(stage.headers))
        for step in stage.afterwards:
            step()

    def _stage(self, change: Callable[[Stage], object], stage: Stage) -> None:
        """A change that is refused, or comes to nothing, gives the driver nothing to check."""
        try:
            change(stage)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            if not isinstance(error, (ConflictError, DamagedDataError)):
                self._check_current(stage)
            raise
        if not (stage.puts or stage.writes or stage.drafts):
            self._check_current(stage)

    def _check_current(self, stage: Stage) -> None:
        if self.driver.checks_itself and not stage.touched and not self.driver.is_current():
            raise ConflictError


def _layouts(groups: Mapping[KeyPath, Group]) -> dict[KeyPath, tuple[Shape, Names]]:
    """Those that are declared."""
    return {path: (group.shape, group.names) for path, group in groups.items() if group.declared}


def _typed_class(kind: str) -> type[Node] | None:
    found = find_class(kind)
    return found if hasattr(found, "_schema_") else None


def _after_fork() -> None:
    for session in list(_sessions):
        session.forked()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
