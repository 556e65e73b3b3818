"""Moving to another device, and casting to another dtype."""

from __future__ import annotations

from collections.abc import Sequence
from types import NoneType
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, cast, overload

import torch
from torch import Tensor

from tensordict._api.layout import common_dtype
from tensordict._core import build, context, deprecations, locking
from tensordict._core.entries.stacked import is_stack
from tensordict._core.layout import as_device, as_shape, is_on
from tensordict._core.node import N, Node, kind_of
from tensordict._core.types import (
    NO_DEFAULT,
    CastFilter,
    DeviceLike,
    KeyPath,
    NoDefault,
    Shape,
    ShapeLike,
    Value,
)
from tensordict._tree import casting, resize, walk
from tensordict._tree.apply import Application
from tensordict._tree.write import assign, writeback

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection
    from tensordict._containers.dense import TensorDict

AttrName: TypeAlias = Literal["device", "dtype", "shape"]


class CastOps(Node):
    """Moving to another device, and casting to another dtype."""

    @overload
    def to(
        self,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool | None = None,
        *,
        memory_format: torch.memory_format | None = None,
        batch_size: ShapeLike | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        floating_only: bool = False,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
    ) -> Self: ...
    @overload
    def to(
        self,
        dtype: torch.dtype,
        non_blocking: bool | None = None,
        *,
        memory_format: torch.memory_format | None = None,
        batch_size: ShapeLike | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        floating_only: bool = False,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
    ) -> Self: ...
    @overload
    def to(
        self,
        tensor: Tensor,
        non_blocking: bool | None = None,
        *,
        memory_format: torch.memory_format | None = None,
        batch_size: ShapeLike | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        floating_only: bool = False,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
    ) -> Self: ...
    @overload
    def to(
        self,
        other: TensorCollection,
        non_blocking: bool | None = None,
        *,
        memory_format: torch.memory_format | None = None,
        batch_size: ShapeLike | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        floating_only: bool = False,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
    ) -> Self: ...
    def to(  # pyright: ignore[reportInconsistentOverload]  # *args takes the positional forms.
        self,
        *args: Value,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        tensor: Tensor | None = None,
        other: TensorCollection | None = None,
        non_blocking: bool | None = None,
        memory_format: torch.memory_format | None = None,
        batch_size: ShapeLike | None = None,
        cast_filter: CastFilter | NoDefault | None = NO_DEFAULT,
        floating_only: bool = False,
        non_blocking_pin: bool = False,
        num_threads: int | None = None,
        inplace: bool = False,
    ) -> Self:
        """Move and cast the tensors, in any form that `Tensor.to` takes.

        The container itself is returned if it is on the device already and nothing else is asked
        for. In a `with` statement, the end of the block writes what was added or changed back to
        the original, on its device and in its dtypes. Untouched values stay exact.

        Args:
            *args: A device with an optional dtype, a dtype, a tensor or a container.
            device: The device of the result.
            dtype: The dtype of every tensor that passes `cast_filter`, integers and bools too.
            tensor: Gives both.
            other: Gives its device, and its dtype if it has just one. The result of `attrs()`
                gives both for each key.
            non_blocking: None queues all copies and waits once if the target is not CUDA. True
                never waits, and False waits for each copy.
            memory_format: The memory format of tensors with 4 or 5 dimensions.
            batch_size: The batch size of the result. On its own, it is set in place.
            cast_filter: Chooses, from the path and the tensor, which to cast. It defaults to the
                filter that a tensorclass declares; None casts all.
            floating_only: Cast only floating-point tensors, and leave integers and masks alone.
            non_blocking_pin: Pin each tensor before it is sent to the device.
            num_threads: How many threads pin. By default the calling thread does.
            inplace: Let this container take the new tensors.
        """
        model: Tensor | Node | None = tensor if other is None else other
        for position, arg in enumerate(args):
            if isinstance(arg, torch.dtype) and dtype is None:
                dtype = arg
            elif (
                position
                and isinstance(arg, (bool, NoneType))
                and type(args[position - 1]) is not bool
            ):
                non_blocking = _positional_non_blocking(arg, non_blocking)
            elif not position and device is None and (arg is None or type(arg) in _DEVICE_TYPES):
                device = cast("DeviceLike | None", arg)
            elif not position and model is None and isinstance(arg, (Tensor, Node)):
                model = arg
            else:
                raise TypeError(
                    "to() takes a device with an optional dtype, a dtype, a tensor or a container, "
                    f"but got {arg!r} as argument {position + 1}."
                )
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(
                f"dtype must be a torch.dtype, such as torch.float32, but got {dtype!r}."
            )
        if isinstance(model, Node) and _is_attrs(model):
            return _finished(
                self,
                _to_attrs(
                    self,
                    model,
                    casting.DeviceTransfer(non_blocking, non_blocking_pin),
                    floating_only,
                ),
                inplace,
            )
        if isinstance(model, Node):
            device, dtype = model._device_, common_dtype(model)
        elif model is not None:
            device, dtype = model.device, model.dtype
        target = device if device is None or device == self._device_ else as_device(device)
        assert not isinstance(target, (str, int))
        stays = target is None or target == self._device_
        if stays and dtype is None and memory_format is None:
            if batch_size is not None:
                resize.set_batch_size(self, as_shape(batch_size))
            return context.irreversible(self)
        chosen = self._cast_filter_ if cast_filter is NO_DEFAULT else cast_filter
        if floating_only:
            chosen = _only_floating(chosen, dtype)
        if stays and dtype is not None and memory_format is None:
            result = casting.to_dtype(self, dtype, chosen)
        else:
            transfer = casting.DeviceTransfer(non_blocking, non_blocking_pin)
            if non_blocking_pin and num_threads and target is not None and target.type == "cuda":
                transfer.pin_ahead(self, num_threads)  # CUDA only
            result = casting.cast(self, target, dtype, transfer, memory_format, chosen)
        if batch_size is not None:
            result = _with_batch_size(result, as_shape(batch_size))
        return _finished(self, result, inplace)

    def cpu(self, **kwargs: Value) -> Self:
        """Move to the CPU. It takes the keywords of `to`."""
        return CastOps.to(self, "cpu", **kwargs)  # pyright: ignore[reportReturnType]  # It loses Self in an unbound call.

    def cuda(self, device: DeviceLike | None = None, **kwargs: Value) -> Self:
        """Move to a CUDA device, by default the current one. It takes the keywords of `to`."""
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return CastOps.to(self, target, **kwargs)  # pyright: ignore[reportReturnType]  # CUDA only

    def record_stream(self, stream: torch.Stream) -> Self:
        """Keep the memory of each CUDA tensor from being reused until `stream` is done with it."""
        for tensor in walk.stored_tensors(self):
            if isinstance(tensor, Tensor) and tensor.is_cuda:  # CUDA only
                tensor.record_stream(stream)
        return self

    def attrs(
        self,
        *,
        fields: Sequence[AttrName] = ("device", "dtype", "shape"),
        num_threads: int | None = None,
    ) -> TensorDict:
        """Record the device, dtype and shape of each tensor as a `TensorAttrs`, to pass to `to`.

        Args:
            fields: Which of the three to record.
            num_threads: Accepted for compatibility. Reading attributes takes no time to share.
        """
        unknown = set(fields) - {"device", "dtype", "shape"}
        if unknown:
            raise ValueError(f"fields may name device, dtype and shape, but got {sorted(unknown)}.")
        application = Application(
            lambda t: build.tensor_attrs(**{f"tgt_{f}": getattr(t, f) for f in fields})
        )
        application.shape, application.device = (), None
        application.filter_empty = application.keeps_class = application.keeps_unbatched = False
        return cast("TensorDict", application.run(self))


_DEVICE_TYPES = (torch.device, str, int)


def _positional_non_blocking(given: bool | None, keyword: bool | None) -> bool | None:
    if given:
        deprecations.positional_non_blocking()
    return keyword if given is not False else False


def _finished(node: N, result: N, inplace: bool) -> N:
    if inplace:
        assign.overwrite(node, result)
        return context.irreversible(node)
    return context.reversible(locking.locked_like(result, node), node, writeback.cast_back)


def _with_batch_size(node: N, shape: Shape) -> N:
    if node._names_ is not None or is_stack(node) or _loses_layout(node, shape):
        deprecations.batch_size_with_cast()
    application = Application(lambda tensor: tensor)
    application.shape, application.filter_empty = shape, False
    return cast("N", application.run(node))


def _loses_layout(node: Node, shape: Shape) -> bool:
    below = locking.stores(node)[1:]
    return any(is_stack(c) or c._names_ is not None or len(c._shape_) > len(shape) for c in below)


def _is_attrs(node: Node) -> bool:
    found = [entry for _, _, entry in walk.entries(node, by_member=True)]
    if is_stack(node) or any(map(walk.is_tensor, found)):
        return False
    return any(type(entry) is build.tensor_attrs for entry in found)


def _only_floating(also: CastFilter | None, dtype: torch.dtype | None) -> CastFilter:
    takes_complex = dtype is not None and dtype.is_complex  # A real one drops the imaginary part.

    def passes(path: KeyPath, tensor: Tensor) -> bool:
        inexact = tensor.is_floating_point() or (takes_complex and tensor.is_complex())
        return inexact and (also is None or also(path, tensor))

    return passes


def _to_attrs(node: N, attrs: Node, transfer: casting.DeviceTransfer, floating_only: bool) -> N:
    def recorded(path: KeyPath, field: str) -> Value:
        entry = walk.find(attrs, (*path, field))
        return kind_of(entry).plain(entry) if isinstance(entry, Node) else None

    def convert(path: KeyPath, tensor: Tensor) -> Tensor:
        casts = not floating_only or tensor.is_floating_point()
        dtype = recorded(path, "tgt_dtype") if casts else None
        return transfer.copy(tensor, recorded(path, "tgt_device"), dtype)

    result = transfer.run(node, convert, None)
    device, tensors = node._device_, walk.stored_tensors(result)
    if device is not None and not all(is_on(tensor.device, device) for tensor in tensors):
        resize.record_device(result, None)
    return result
