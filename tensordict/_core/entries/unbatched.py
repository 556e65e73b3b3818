"""A tensor that belongs to a whole batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core.layout import as_shape
from tensordict._core.types import Shape, ShapeLike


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

    @classmethod
    def __torch_function__(  # Any: torch passes on whatever the function was called with.
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]  # torch has no annotations here.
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
