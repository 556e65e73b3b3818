"""A tensor that belongs to a whole batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import deprecations
from tensordict._core.batchop import BatchOp
from tensordict._core.entries.kind import Column, Destination
from tensordict._core.entries.tensor import PLAIN, SUBCLASS_KINDS, TensorKind
from tensordict._core.errors import show_key
from tensordict._core.index import BatchIndex
from tensordict._core.layout import as_shape
from tensordict._core.types import KeyPath, Plan, Shape, ShapeLike, Value

if TYPE_CHECKING:
    from tensordict._core.node import EntryInfo


class UnbatchedKind(TensorKind):
    """A tensor without rows. Only the batch size that it reports follows its container."""

    has_rows = False

    def is_constant(self, entry: Tensor | EntryInfo) -> bool:
        return True

    def plain(self, entry: Tensor) -> Tensor:
        return entry.as_subclass(Tensor)

    def flat(self, entry: Tensor) -> Tensor:
        return self.plain(entry).reshape(-1)

    def computed(self, result: Tensor, batch: Shape) -> Tensor:
        return UnbatchedTensor(result, batch)

    def fit(self, entry: Tensor, batch: Shape, key: str | KeyPath) -> Tensor:
        return entry if _batch_of(entry) == batch else UnbatchedTensor(entry, batch)

    def rebatched(self, entry: Tensor, batch: Shape) -> Tensor:
        return UnbatchedTensor(entry, batch)

    def index(self, entry: Tensor, index: BatchIndex) -> Tensor:
        return UnbatchedTensor(entry, index.shape + _batch_of(entry)[index.ndim :])

    def transform(self, entry: Tensor, op: BatchOp) -> Tensor:
        return UnbatchedTensor(entry, op.shape + _batch_of(entry)[op.ndim :])

    def stack(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        if not _all_unbatched(column):  # The others have rows, which must not be dropped.
            return super().stack(column, dim, batch, path)
        return UnbatchedTensor(first_unbatched(column, path), batch)

    def cat(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        if not _all_unbatched(column):
            return super().cat(column, dim, batch, path)
        return UnbatchedTensor(first_unbatched(column, path), batch)

    def read_across(self, column: Column, dim: int, batch: Shape) -> Tensor:
        if _all_unbatched(column):
            return UnbatchedTensor(column[0], batch)
        return PLAIN.read_across(column, dim, batch)

    def blank(
        self,
        like: Tensor,
        batch: Shape,
        features: Shape,
        filler: Value,
        device: torch.device | None,
    ) -> Tensor:
        return UnbatchedTensor(like, batch)

    def resized(
        self, entry: Tensor, ndim: int, batch: Shape, make: Callable[[Tensor, Shape], Tensor]
    ) -> Tensor:
        return UnbatchedTensor(entry.clone(), batch + _batch_of(entry)[ndim:])

    def plan_write(
        self, plan: Plan, existing: Tensor | EntryInfo, value: Value, to: Destination
    ) -> None:
        # A write to some rows passes it over, unless the value is for the whole batch too.
        if to.index is None or isinstance(value, UnbatchedTensor):
            whole = Destination(to.holder, to.path, None, None, to.non_blocking)
            super().plan_write(plan, existing, value, whole)


def _batch_of(entry: Tensor) -> Shape:
    return cast("UnbatchedTensor", entry)._batch_shape_


def _all_unbatched(column: Column) -> bool:
    return all([isinstance(entry, UnbatchedTensor) for entry in column])


def first_unbatched(column: Column, path: KeyPath) -> Tensor:
    """The one unbatched tensor that a joined container keeps."""
    first: Tensor = column[0]
    if not is_compiling() and any(t.data_ptr() != first.data_ptr() for t in column):
        deprecations.warn(
            UserWarning,
            f"The UnbatchedTensor entries at key {show_key(path)} have different storages, and "
            "only the first is kept. Store plain tensors to keep them all.",
        )
    return first


class UnbatchedTensor(Tensor):
    """A tensor whose shape need not start with the batch size of its container.

    Indexing or reshaping the container leaves its data alone and changes only its `batch_size`.
    Arithmetic, `clone` and `to` apply to it as to any other leaf.

    Args:
        data: The tensor, whose storage is shared.
        batch_size: The batch size to report. A container sets it to its own.
    """

    _batch_shape_: Shape = ()

    def __new__(cls, data: Tensor, batch_size: ShapeLike | None = None) -> Self:
        if batch_size is None and isinstance(data, UnbatchedTensor):
            batch_size = data._batch_shape_
        # Dynamo can turn a plain tensor into a subclass, but not one that is a subclass already.
        if type(data) is cls and is_compiling():
            tensor = cast("Self", data.view_as(data))
        else:
            tensor = torch.as_tensor(data).as_subclass(cls)
        tensor._batch_shape_ = as_shape(batch_size)
        return tensor

    if TYPE_CHECKING:  # Dynamo would call it without its positional arguments.

        def __init__(self, data: Tensor, batch_size: ShapeLike | None = None) -> None: ...

    @property
    def batch_size(self) -> torch.Size:
        """The batch size of the container that holds this tensor."""
        return torch.Size(self._batch_shape_)

    @batch_size.setter
    def batch_size(self, value: ShapeLike) -> None:
        self._batch_shape_ = as_shape(value)

    def copy(self) -> Self:
        """Return another wrapper around the same data."""
        return type(self)(self)

    @classmethod
    def __torch_function__(  # Any: torch passes on whatever the function was called with.
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]  # torch has no annotations here.
        if func is torch.autograd.grad:  # The gradient of a tensor with rows has rows.
            pairs = zip(result, args[1], strict=True)
            return tuple(
                [g if g is None or isinstance(x, cls) else g.as_subclass(Tensor) for g, x in pairs]
            )
        if isinstance(result, cls) and args and isinstance(args[0], cls):
            result._batch_shape_ = args[0]._batch_shape_
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        plain = self.as_subclass(Tensor).detach().requires_grad_(self.requires_grad)
        return type(self)(copy.deepcopy(plain, memo), self._batch_shape_)

    def __reduce_ex__(self, protocol: object) -> tuple[type[Self], tuple[Tensor, Shape]]:
        plain = self.as_subclass(Tensor).detach().requires_grad_(self.requires_grad)
        return type(self), (plain, self._batch_shape_)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]  # torch leaves it untyped.
        return f"UnbatchedTensor({self.as_subclass(Tensor)!r})"


SUBCLASS_KINDS.append((UnbatchedTensor, UnbatchedKind()))
