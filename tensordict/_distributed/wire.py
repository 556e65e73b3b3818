"""What ranks tell each other about a container, and how a failure on one reaches the others."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from tensordict._core.errors import show_key
from tensordict._core.node import Described, Entry, EntryInfo, Node, entry_shape, kind_of
from tensordict._core.types import KeyPath, Value
from tensordict._torch.streams import devices_of_group
from tensordict._tree.rebuild import fold

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.futures import Future

T = TypeVar("T")

Outline: TypeAlias = dict[str, str]
"""What each leaf is, by its place, in words that an error message can quote."""

HeldLeaves: TypeAlias = list[tuple[str, Node, str, Entry]]
"""Leaves, each with its place in words, its holder and its key."""

_MAX_LISTED_DIFFERENCES = 5


class WireLeaf(NamedTuple):
    """A tensor and where it is kept. A nested tensor is stood for by its values."""

    holder: Node
    key: str
    tensor: Tensor
    nested: bool

    def write(self, value: Tensor) -> None:
        """Copy `value` in, whatever the tensor's part in autograd."""
        with torch.inference_mode():
            if self.nested:
                self.tensor.copy_(value)
            else:
                self.holder._write_(self.key, None, value.to(self.tensor.device))


class WireContents:
    """The leaves of a container as they are stored, in an order that all ranks agree on."""

    def __init__(self, node: Node) -> None:
        self.tensors: dict[str, WireLeaf] = {}
        self.values: dict[str, tuple[Node, str, Node]] = {}
        self.outline: Outline = {}
        for place, holder, key, entry in fold(node, _one_leaf, _by_key, _by_member, read=False):
            if isinstance(entry, Node):
                self.values[place] = holder, key, entry
                self.outline[place] = "a non-tensor value"
            else:
                ragged = not kind_of(entry).is_regular
                plain = entry.values() if ragged else entry
                self.tensors[place] = WireLeaf(holder, key, plain.detach(), ragged)
                self.outline[place] = _described(entry)

    def check_writable(self) -> None:
        """Raise unless every tensor can be written in place."""
        for place, leaf in self.tensors.items():
            tensor = leaf.tensor
            steps = tensor.stride() if tensor.layout is torch.strided else ()
            if any(size > 1 and not step for size, step in zip(tensor.shape, steps, strict=False)):
                raise RuntimeError(
                    f"Key {place} is an expanded tensor, which cannot be written in place. Call "
                    "clone() first."
                )


def _one_leaf(path: KeyPath, holder: Node, entry: Described) -> HeldLeaves:
    read = holder._read_(path[-1]) if isinstance(entry, EntryInfo) else entry
    return [(show_key(path), holder, path[-1], read)]


def _by_key(path: KeyPath, node: Node, below: dict[str, HeldLeaves]) -> HeldLeaves:
    return [leaf for key in sorted(below) for leaf in below[key]]


def _by_member(path: KeyPath, stack: Node, members: list[HeldLeaves]) -> HeldLeaves:
    return [
        (f"{place} in member {position}", holder, key, entry)
        for position, member in enumerate(members)
        for place, holder, key, entry in member
    ]


def _described(tensor: Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(entry_shape(tensor))}"
    if not kind_of(tensor).is_regular:
        return f"{text} with rows {[list(row.shape) for row in tensor.unbind()]}"
    return text if tensor.layout is torch.strided else f"{text} in {tensor.layout}"


def check_alike(one: Outline, other: Outline, names: tuple[str, str]) -> None:
    """Raise if two outlines differ. `names` say whose they are, such as "on rank 0"."""
    if one == other:
        return
    places = [place for place in {**one, **other} if one.get(place) != other.get(place)]
    lines = [
        f"\n  {place} is {one.get(place, 'missing'):.200} {names[0]}, but "
        f"{other.get(place, 'missing'):.200} {names[1]}"
        for place in places[:_MAX_LISTED_DIFFERENCES]
    ]
    more = len(places) - len(lines)
    raise RuntimeError(
        f"The ranks differ, so nothing was transferred:{''.join(lines)}"
        + (f"\n  and {more} more" if more else "")
    )


class Failure(NamedTuple):
    """Sent in place of a message, so that no rank waits for one that has raised."""

    text: str


class Attempt(Generic[T]):
    """A local step whose error is held back until the other ranks have heard of it."""

    value: T

    def __init__(self, step: Callable[[], T]) -> None:
        self.error: Exception | None = None
        try:
            self.value = step()
        except Exception as error:
            self.error = error

    def message(self, part: Callable[[T], object]) -> object:
        """What to tell the others: `part` of the result, or that there is none."""
        if self.error is not None:
            return Failure(f"{type(self.error).__name__}: {self.error}")
        return part(self.value)

    def result(self, heard: Mapping[int, object]) -> T:
        """The result, unless this step failed or a message that was `heard` from a rank says so."""
        if self.error is not None:
            raise self.error
        check_heard(heard)
        return self.value


def check_heard(messages: Mapping[int, object]) -> None:
    """Raise if a rank sent a failure."""
    for rank, message in messages.items():
        if isinstance(message, Failure):
            raise RuntimeError(f"Rank {rank} of the group raised {message.text}")


class PendingTransfer:
    """A transfer under way, with the methods of a `torch.distributed.Work` and of a future."""

    def __init__(self, future: Future[Any]) -> None:  # Any: its value is never read.
        self._future = future
        self._ended = ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait until the container may be used. Raise what went wrong, if anything did."""
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise TimeoutError(f"The transfer did not end within {timeout}.")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        """Say whether the transfer has ended. Raise if it failed, for callers that only poll."""
        return self._ended.is_set() and self.wait()

    def done(self) -> bool:
        """Say whether the transfer has ended, well or not."""
        return self._ended.is_set()

    def get_future(self) -> Future[Any]:
        """A future that completes with the transfer."""
        return self._future


def resolved(group: ProcessGroup | None) -> ProcessGroup:
    """The given group, or the default one."""
    found: Value = torch.distributed.group.WORLD if group is None else group
    if found is None:
        raise ValueError("There is no default process group. Call init_process_group() first.")
    if isinstance(found, int):  # What new_group() returns to the ranks that it leaves out.
        raise ValueError("This rank is not a member of the group.")
    return found  # type: ignore[no-any-return]  # A group's backend serves as well.


def device_of(group: ProcessGroup) -> torch.device:
    """Where a buffer must lie for the group to move it: the CPU, if the group has that."""
    types = devices_of_group(group)
    if any(device.type == "cpu" for device in types) or (not types and group.name() != "nccl"):
        return torch.device("cpu")
    kind = types[0].type if types else "cuda"  # CUDA only
    return torch.device(kind, torch.accelerator.current_device_index())  # CUDA only
