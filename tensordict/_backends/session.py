"""The state that all containers over one store share, and its reads and transactions."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch

from tensordict._backends.catalog import Group, Leaf, follows_rows
from tensordict._backends.codec import as_values
from tensordict._backends.driver import Block, ConflictError, Driver, Request, region_shape
from tensordict._backends.selection import Selection
from tensordict._backends.staging import Stage
from tensordict._core import deprecations
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, Names, Shape
from tensordict._io.classes import find_class
from tensordict._io.outline import check_loadable
from tensordict._io.progress import progress_bar
from tensordict._io.storages import memory_size

T = TypeVar("T")

_MAX_ATTEMPTS = 20


class ClosedError(KeyError, ValueError, RuntimeError):
    """A container was used after `close()`."""


class Session:
    """An open store: its driver, what it is known to hold, and the transaction under way."""

    def __init__(self, driver: Driver, root: Group | None = None) -> None:
        self.driver = driver
        self.root = driver.load() if root is None else root
        self.stage: Stage | None = None
        self.closed = False
        self.lock = threading.RLock()
        self.class_named = functools.cache(_class_named)

    def group(self, path: KeyPath, committed: bool = False) -> Group:
        """The group at a path, as the transaction under way has left it."""
        stage = self.stage
        group = (self.root if stage is None or committed else stage.root).find(path)
        if not isinstance(group, Group):
            raise KeyError(f"{self.driver.place(path)} is no longer a nested container.")
        return group

    def own_layouts(self) -> dict[KeyPath, tuple[Shape, Names]]:
        """The layout of each group, which the store itself may not record."""
        groups = self.root.walk()
        return {path: (g.shape, g.names) for path, g in groups if isinstance(g, Group)}

    def refresh(self) -> None:
        """Catch up with other handles."""
        with self.lock:
            self.check_open()
            if self.stage is None and not self.driver.is_current():
                self.root = self.driver.load()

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

    def retrying(self, call: Callable[[], T]) -> T:
        """Make a call, and make it again for as long as another handle gets in its way."""
        with self.lock:
            self.check_open()
            if self.stage is not None:
                return call()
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

    def run(self, change: Callable[[Stage], object]) -> None:
        """Stage a change and write it, unless it is part of a transaction that is under way."""
        self.retrying(functools.partial(self._attempt, change))

    def replace(self, source: Node, progress: bool = False, stands_for: Node | None = None) -> None:
        """Make the store a copy of a container, which is read piece by piece.

        `stands_for` is the lazy stack whose members `source` holds under their positions.
        """
        if source._is_non_tensor_:
            raise TypeError(
                f"Put the {type(source).__name__} under a key of a container to save it."
            )
        check_loadable(source if stands_for is None else stands_for)

        def change(stage: Stage) -> None:
            stage.bind((), source, stream=True)
            tensors = [contents for contents in stage.puts.values() if contents.dtype is not None]
            total = sum(contents.nbytes for contents in tensors)
            advance = bars.enter_context(progress_bar(total, progress))
            for contents in tensors:
                contents.advance = advance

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
                change(stage)
                stage.flush()
        except BaseException:
            if stage.touched and not driver.holds_back:
                self.root = stage.recovered()
            raise
        finally:
            self.stage = None
        self.root = stage.root
        for step in stage.afterwards:
            step()

    def read(
        self, wanted: Mapping[KeyPath, tuple[Leaf, Shape]], index: BatchIndex | None
    ) -> dict[KeyPath, Block]:
        """Read leaves, each given with the batch size of its group, in one call of the driver.

        Values that belong to the whole batch come as an array of shape `()`.
        """
        requests: list[Request] = []
        finishers: dict[KeyPath, tuple[int, int, Callable[[list[Block]], Block]]] = {}
        selections: dict[Shape, Selection] = {}
        for path, (leaf, batch) in wanted.items():
            start = len(requests)
            batched = leaf.dtype is not None or follows_rows(leaf, batch)
            selection = None
            if index is not None and batched:
                leading = leaf.shape[: index.ndim]
                selection = selections.get(leading) or Selection(index, leading)
                selections[leading] = selection
            finish = self._request(requests, path, leaf, selection)
            finishers[path] = start, len(requests), finish if batched else _one_value
        blocks = self.driver.read_many(requests)
        return {path: finish(blocks[a:b]) for path, (a, b, finish) in finishers.items()}

    def _request(
        self, requests: list[Request], path: KeyPath, leaf: Leaf, selection: Selection | None
    ) -> Callable[[list[Block]], Block]:
        """Add the reads of one leaf, and return what makes the result of their blocks."""
        shape = leaf.shape if selection is None else selection.shape + leaf.shape[selection.ndim :]
        if numel(shape) == 0:
            return lambda _: _nothing(shape, leaf.dtype)
        regions = selection.regions if selection is not None and leaf.partial else [()]
        for region in regions:
            check_room(region_shape(region, leaf.shape), leaf.dtype, self.driver, path)
            requests.append((path, leaf, region))
        if selection is None:
            return lambda blocks: blocks[0]
        if leaf.partial:
            return selection.result
        return lambda blocks: selection.result([blocks[0][at] for at in selection.regions])


def check_room(shape: Shape, dtype: torch.dtype | None, driver: Driver, path: KeyPath) -> None:
    """Refuse a read that the machine has no memory for, whatever the store declares."""
    size = numel(shape) * (dtype.itemsize if dtype else 8)
    if size > memory_size():
        raise MemoryError(
            f"{driver.place(path)} would take {size} bytes to read with shape {list(shape)}, and "
            f"this machine has {memory_size()}. Read some of its rows at a time."
        )


def _class_named(kind: str) -> type[Node] | None:
    found = find_class(kind)
    if found is None or not hasattr(found, "_schema_"):
        deprecations.warn(
            UserWarning,
            f"The stored data has the class {kind!r:.200}, which is not a typed container known "
            "here, so it reads without it. Import or define that class first.",
        )
        return None
    return found


def _nothing(shape: Shape, dtype: torch.dtype | None) -> Block:
    return (
        np.empty(shape, object) if dtype is None else torch.empty(shape, dtype=dtype, device="cpu")
    )


def _one_value(blocks: list[Block]) -> Block:
    return as_values([blocks[0].tolist() if blocks else []], ())
