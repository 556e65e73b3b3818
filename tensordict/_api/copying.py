"""Copies of a container, and new ones with the same structure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from tensordict._api.layout import is_contiguous
from tensordict._core import build
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.entries.stacked import each_holder, is_stack
from tensordict._core.layout import as_device, as_names, as_shape, int_arguments
from tensordict._core.node import Entry, N, Node, Reason, kind_of
from tensordict._core.types import (
    NO_DEFAULT,
    DeviceLike,
    NamesLike,
    NoDefault,
    Shape,
    ShapeLike,
    Value,
)
from tensordict._tree import resize, structure
from tensordict._tree.apply import Application
from tensordict._tree.write import assign, coerce


class CopyOps(Node):
    """Copies of a container, and new ones with the same structure.

    The `new_*` methods keep the keys and the dimensions that follow the batch. A non-tensor entry
    keeps its value if it has just one, and holds None otherwise. Their `device` defaults to that
    of the container, and `empty_lazy` leaves out the entries of lazy stacks.
    """

    def clone(self, recurse: bool = True) -> Self:
        """Return an unlocked copy. With `recurse=False` it shares the leaves, as `copy` does."""
        return self._map_(clone_tensor) if recurse else coerce.shallow_copy(self)

    def copy(self) -> Self:
        """Return new, unlocked containers at every level, around the same leaves."""
        return coerce.shallow_copy(self)

    def contiguous(self, *, canonical: bool = False, inplace: bool = False) -> Self:
        """Return a dense container in memory whose tensors are contiguous.

        A lazy stack whose members differ in a shape raises an error. A key that only some of them
        have is left out, with a warning.

        Args:
            canonical: Also copy a contiguous tensor whose strides are not the usual ones, as
                those of dimensions of size 1 may be.
            inplace: Let this container take the contiguous tensors.
        """
        leaf = _canonical if canonical else Tensor.contiguous
        if not (inplace or canonical) and is_contiguous(self):
            return coerce.shallow_copy(self)
        if not inplace:
            return structure.densified(self, leaf, common_keys=True)
        assign.overwrite(self, self._map_(leaf, True))
        return self

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: ShapeLike | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        names: NamesLike | NoDefault = NO_DEFAULT,
    ) -> Self:
        """Return a container without entries. Its layout is this one's, unless given.

        Args:
            recurse: Keep the nested containers and non-tensor values, without their tensors.
            batch_size: Another batch size.
            device: Another device.
            names: Other dimension names.
        """
        result: Node
        if self._is_leaf_ or (recurse and batch_size is None):
            result = structure.skeleton(self, keep_values=True)
        elif (
            recurse
            and (shape := as_shape(batch_size)) == self._shape_[: len(shape)]
            and not is_stack(self)
        ):
            result = structure.skeleton(self, keep_values=True)
            resize.set_batch_size(result, shape)
        elif recurse:
            result = structure.reallocated(
                self, as_shape(batch_size), len(self._shape_), None, Reason.SHELL
            )
        elif batch_size is None:
            result = each_holder(self, Reason.SHELL, _hollow)
        else:
            shape = as_shape(batch_size)
            kept = self._names_ if shape == self._shape_ else None
            result = self._wrap_(build.dense({}, shape, self._device_, kept), Reason.SHELL)
        if device is not NO_DEFAULT:
            resize.record_device(result, as_device(device))
        if names is not NO_DEFAULT:
            resize.set_names(result, as_names(names, len(result._shape_)))
        return result

    def new_empty(
        self,
        *size: ShapeLike,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        layout: torch.layout = torch.strided,
        pin_memory: bool | None = None,
        empty_lazy: bool = False,
    ) -> Self:
        """Return uninitialised tensors with batch size `size`."""
        options = _options(dtype, device, requires_grad, layout, pin_memory)
        return _new(
            self, int_arguments(size), device, empty_lazy, lambda t, s: t.new_empty(s, **options)
        )

    def new_zeros(
        self,
        *size: ShapeLike,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        layout: torch.layout = torch.strided,
        pin_memory: bool | None = None,
        empty_lazy: bool = False,
    ) -> Self:
        """Return zeros with batch size `size`."""
        options = _options(dtype, device, requires_grad, layout, pin_memory)
        return _new(
            self, int_arguments(size), device, empty_lazy, lambda t, s: t.new_zeros(s, **options)
        )

    def new_ones(
        self,
        *size: ShapeLike,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        layout: torch.layout = torch.strided,
        pin_memory: bool | None = None,
        empty_lazy: bool = False,
    ) -> Self:
        """Return ones with batch size `size`."""
        options = _options(dtype, device, requires_grad, layout, pin_memory)
        return _new(
            self, int_arguments(size), device, empty_lazy, lambda t, s: t.new_ones(s, **options)
        )

    def new_full(
        self,
        size: ShapeLike,
        fill_value: complex,
        *,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        layout: torch.layout = torch.strided,
        pin_memory: bool | None = None,
        empty_lazy: bool = False,
    ) -> Self:
        """Return tensors filled with one value, with batch size `size`."""
        options = _options(dtype, device, requires_grad, layout, pin_memory)
        return _new(
            self,
            as_shape(size),
            device,
            empty_lazy,
            lambda t, s: t.new_full(s, fill_value, **options),
        )

    def new_tensor(
        self,
        data: Value,
        *,
        dtype: torch.dtype | None = None,
        device: DeviceLike | NoDefault | None = NO_DEFAULT,
        requires_grad: bool = False,
        pin_memory: bool | None = None,
    ) -> Self:
        """Return a copy of `data` in the dtype and on the device of each tensor here.

        Per-row values are left out, as they belong to the rows of this container.

        Args:
            data: A container with the same keys, or one value for every key. Its shape is the
                batch size of the result.
            dtype: One dtype for all.
            device: One device for all.
            requires_grad: Whether the copies record gradients.
            pin_memory: Whether they lie in pinned memory.
        """
        options = _options(dtype, device, requires_grad, torch.strided, pin_memory)
        whole = None if isinstance(data, Node) else torch.as_tensor(data)

        def copy(model: Tensor, value: Value = whole) -> Tensor:
            made: Tensor = model.new_empty(value.shape, **{**options, "requires_grad": False})
            return made.copy_(value.detach()).requires_grad_(requires_grad)

        application = Application(copy)
        application.shape = data._shape_ if whole is None else tuple(whole.shape)
        application.filter_empty = False
        application.device = device if device is NO_DEFAULT else as_device(device)
        blank = structure.filtered(self, _fits_any_batch, Reason.SHELL)
        return application.run(blank, [data] if whole is None else [])  # type: ignore[return-value]  # It keeps the class.


def _fits_any_batch(entry: Entry) -> bool:
    return not (isinstance(entry, Node) and entry._is_leaf_) or kind_of(entry).is_constant(entry)


def _options(
    dtype: torch.dtype | None,
    device: DeviceLike | NoDefault | None,
    requires_grad: bool,
    layout: torch.layout,
    pin_memory: bool | None,
) -> dict[str, Value]:
    return {
        "dtype": dtype,
        "device": None if device is NO_DEFAULT else device,
        "requires_grad": requires_grad,
        "layout": layout,
        "pin_memory": bool(pin_memory),
    }


def _new(
    node: N,
    shape: Shape,
    device: DeviceLike | NoDefault | None,
    empty_lazy: bool,
    make: Callable[[Tensor, Shape], Tensor],
) -> N:
    result = structure.reallocated(
        node, as_shape(shape), len(node._shape_), make, Reason.REBUILD, empty_lazy
    )
    if device is not NO_DEFAULT:
        resize.record_device(result, as_device(device))
    if node._names_ is not None and shape:  # They line up on the right, as in broadcasting.
        resize.set_names(result, ((None,) * len(shape) + node._names_)[-len(shape) :])
    return result


def _hollow(node: Node) -> Node:
    return build.dense({}, node._shape_, node._device_, node._names_)


def _canonical(tensor: Tensor) -> Tensor:
    usual = torch.empty(tensor.shape, device="meta").stride()
    return (
        tensor
        if tensor.stride() == usual
        else tensor.clone(memory_format=torch.contiguous_format).view(-1).view(tensor.shape)
    )
