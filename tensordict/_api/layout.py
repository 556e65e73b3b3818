"""The batch size, the names, the device and the lock, and facts about the leaves."""

from __future__ import annotations

from collections.abc import Iterable
from types import EllipsisType, TracebackType
from typing import TYPE_CHECKING, Self, cast, overload

import torch
from torch import Tensor

from tensordict._core import build, context, locking
from tensordict._core.entries.stacked import holders
from tensordict._core.errors import DimensionError, suggestion
from tensordict._core.layout import as_dim, as_names, as_shape, numel, padded_names
from tensordict._core.node import Described, Entry, EntryInfo, Node, as_child, kind_of, unwrapped
from tensordict._core.types import KeyPath, NamesLike, ShapeLike
from tensordict._math.gradients import grad_of
from tensordict._tree import resize, walk
from tensordict._tree.rebuild import fold
from tensordict._tree.write import coerce, writeback

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict


class LayoutOps(Node):
    """The batch size, the names, the device and the lock, and facts about the leaves."""

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all entries share. Assigning one checks every entry."""
        return torch.Size(self._shape_)

    @batch_size.setter
    def batch_size(self, value: ShapeLike) -> None:
        resize.set_batch_size(self, as_shape(value))

    @property
    def shape(self) -> torch.Size:
        """The batch size."""
        return torch.Size(self._shape_)

    @shape.setter
    def shape(self, value: ShapeLike) -> None:
        resize.set_batch_size(self, as_shape(value))

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self._shape_)

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions."""
        return len(self._shape_)

    def dim(self) -> int:
        """Return the number of batch dimensions."""
        return len(self._shape_)

    def ndimension(self) -> int:
        """Return the number of batch dimensions."""
        return len(self._shape_)

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """Return the batch size, or the size of one batch dimension."""
        return torch.Size(self._shape_) if dim is None else self._shape_[as_dim(dim, self._shape_)]

    def numel(self) -> int:
        """Return the number of batch elements: 1 if there is no batch dimension."""
        if -1 not in self._shape_:
            return numel(self._shape_)
        return sum([numel(holder._shape_) for holder in holders(self)])

    def __len__(self) -> int:
        """The size of the first batch dimension, or 0 if there is none."""
        shape = self._shape_
        return shape[0] if shape else 0

    def __bool__(self) -> bool:
        raise RuntimeError(
            f"The truth value of a {type(self).__name__} is ambiguous. Use all(), any(), "
            "is_empty() or `is not None`."
        )

    def auto_batch_size_(
        self, batch_dims: int | None = None, keep_compliant_size: bool = False
    ) -> Self:
        """Give each container the longest batch size that its entries share.

        Args:
            batch_dims: The most dimensions to take.
            keep_compliant_size: Let a nested container keep a batch size longer than that.
        """
        resize.infer_batch_size(self, batch_dims, keep_compliant_size)
        return self

    @property
    def names(self) -> list[str | None]:
        """The name of each batch dimension, or None. Assigning them renames the children too."""
        names = self._names_
        return (
            [None] * len(self._shape_)
            if names is None
            else list(padded_names(names, len(self._shape_)))
        )

    @names.setter
    def names(self, value: NamesLike) -> None:
        resize.set_names(self, as_names(value, len(self._shape_)))

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the dimensions that have no name yet, in place. `...` skips over dimensions."""
        current = padded_names(self._names_, len(self._shape_))
        wanted = _spelt_out(names, current)
        if any(old not in (None, new) for old, new in zip(current, wanted, strict=False)):
            raise DimensionError(
                f"Cannot refine the names {list(current)} to {wanted}. Use rename_() to change one."
            )
        resize.set_names(self, as_names(wanted, len(current)))
        return self

    def rename(self, *names: str | EllipsisType | None, **rename_map: str | None) -> Self:
        """Return a shallow copy with new dimension names, given in order or as `old="new"`."""
        copy = coerce.shallow_copy(self)
        LayoutOps.rename_(copy, *names, **rename_map)
        return copy

    def rename_(self, *names: str | EllipsisType | None, **rename_map: str | None) -> Self:
        """Rename the dimensions in place. `rename_(None)` drops every name."""
        current = padded_names(self._names_, len(self._shape_))
        if bool(names) == bool(rename_map):
            raise ValueError('Pass the new names either in order or as old="new".')
        for old in rename_map.keys() - set(current):
            hint = suggestion(old, [name for name in current if name])
            raise ValueError(f"No dimension is named {old!r}: the names are {list(current)}.{hint}")
        wanted = [rename_map.get(name, name) if name else None for name in current]
        resize.set_names(
            self, as_names(_spelt_out(names, current) if names else wanted, len(current))
        )
        return self

    @property
    def device(self) -> torch.device | None:
        """The device that every tensor is on and new ones are moved to, or None for no rule."""
        return self._device_

    def auto_device_(self) -> Self:
        """Record the device that all tensors are on, or None if they are on several."""
        devices = {tensor.device for tensor in walk.stored_tensors(self)}
        if devices:
            resize.record_device(self, devices.pop() if len(devices) == 1 else None)
        return self

    def clear_device_(self) -> Self:
        """Set `device` to None here and below. No tensor moves."""
        resize.record_device(self, None)
        return self

    @property
    def is_cpu(self) -> bool:
        """Whether `device` is the CPU."""
        return self._device_ is not None and self._device_.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether `device` is a CUDA device."""
        return self._device_ is not None and self._device_.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether `device` is the meta device."""
        return self._device_ is not None and self._device_.type == "meta"

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all tensors have, or None."""
        return common_dtype(self)

    @property
    def depth(self) -> int:
        """The number of levels of nested containers: 0 if there are none, or only empty ones."""
        found = walk.entries(self, by_member=True)
        return max([len(path) - 1 for path, _, e in found if as_child(e) is None], default=0)

    def is_floating_point(self) -> bool:
        """Say whether every tensor has a floating-point dtype."""
        dtypes = [tensor.dtype for tensor in walk.stored_tensors(self)]
        return all(dtype is not None and dtype.is_floating_point for dtype in dtypes)

    def is_contiguous(self) -> bool:
        """Say whether every tensor is in memory and contiguous. A lazy stack never is."""
        return is_contiguous(self)

    def bytes(self, *, count_duplicates: bool = True) -> int:
        """Return the size of the tensors and their gradients, without reading them.

        Args:
            count_duplicates: Whether a tensor stored under several keys counts each time.
        """
        stored = walk.stored_tensors(self)
        if not count_duplicates:
            stored = list({id(tensor): tensor for tensor in stored}.values())
        return sum(map(_nbytes, stored))

    def data_ptr(self, *, storage: bool = False) -> TensorDict:
        """Return the address of each tensor, or of its storage, in a tree with no batch size.

        The members of a lazy stack appear under the keys "0", "1" and so on.
        """
        return cast("TensorDict", _addresses(self, storage))

    @property
    def is_locked(self) -> bool:
        """Whether entries cannot be added, replaced or removed. In-place writes still work."""
        return self._locked_ or (self._members_ is not None and locking.is_locked(self))

    @is_locked.setter
    def is_locked(self, value: bool) -> None:
        (locking.lock if value else locking.unlock)(self)

    def lock_(self) -> Self:
        """Lock this container and all below it. In a `with` statement, only for the block."""
        was_locked = self._locked_
        return context.reversible(locking.lock(self), self, writeback.restore_lock, was_locked)

    def unlock_(self) -> Self:
        """Unlock this container and all below it. In a `with` statement, only for the block."""
        was_locked = locking.is_locked(self)
        return context.reversible(locking.unlock(self), self, writeback.restore_lock, was_locked)

    def __enter__(self) -> Self:
        """Start a block whose end undoes the operation that gave this container."""
        context.enter(self)
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        context.leave(self, exc_type is None)


def common_dtype(node: Node) -> torch.dtype | None:
    """The dtype that all tensors have, or None."""
    dtypes = {tensor.dtype for tensor in walk.stored_tensors(node)}
    return dtypes.pop() if len(dtypes) == 1 else None


def _spelt_out(
    names: Iterable[str | EllipsisType | None], current: tuple[str | None, ...]
) -> list[str | None]:
    given = list(names)
    wanted: list[str | None] = []
    for name in given:
        if isinstance(name, EllipsisType):
            wanted += current[len(wanted) : len(wanted) + len(current) - len(given) + 1]
        else:
            wanted.append(name)
    return wanted


def is_contiguous(node: Node) -> bool:
    """Say whether a tree is dense, in memory and contiguous."""
    store = unwrapped(node)
    if not store._is_dense_:
        return store._is_leaf_
    for entry in store._entries_.values():
        if not (entry.is_contiguous() if isinstance(entry, Tensor) else is_contiguous(entry)):
            return False
    return True


def _nbytes(tensor: Tensor | EntryInfo) -> int:
    if not isinstance(tensor, Tensor):
        return numel(tensor.shape) * (0 if tensor.dtype is None else tensor.dtype.itemsize)
    grad = grad_of(tensor)
    return kind_of(tensor).nbytes(tensor) + (0 if grad is None else _nbytes(grad))


def _addresses(node: Node, storage: bool) -> Node:
    def address(path: KeyPath, holder: Node, entry: Described) -> Entry | None:
        if not isinstance(entry, Tensor):
            return None
        number = entry.untyped_storage().data_ptr() if storage else entry.data_ptr()
        return torch.tensor(number, device="cpu")

    def level(path: KeyPath, node: Node, found: dict[str, Entry | None]) -> Entry | None:
        entries = {key: entry for key, entry in found.items() if entry is not None}
        return build.dense(entries, (), torch.device("cpu"), None)

    def members(path: KeyPath, stack: Node, found: list[Entry | None]) -> Entry | None:
        return level(path, stack, {str(position): part for position, part in enumerate(found)})

    return cast("Node", fold(node, address, level, members))
