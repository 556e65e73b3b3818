"""Facts about tensors and storages that torch keeps private."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import unset_fake_temporarily

_private: Any = torch  # Any: torch's stubs leave most of these names out.

shares_storage: Callable[[Tensor, Tensor], bool] = _private._C._is_alias_of
"""Whether two tensors are views of the same memory."""

copy_each: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = _private._foreach_copy_
"""Copy each source into its target, with few kernels on an accelerator."""

is_view: Callable[[Tensor], bool] = Tensor._is_view
"""Whether `base_of` knows a base. It is quicker, but cannot be traced."""

any_requires_grad: Callable[..., bool] = _private._C._any_requires_grad
"""Whether one of its arguments requires a gradient. It cannot be traced."""

no_torch_function: Any = _private._C._disabled_torch_function_impl  # Any: torch tests its identity.
"""As the `__torch_function__` of a subclass, it makes torch treat instances as plain tensors."""


# Any: it takes lists of what the method takes.
def foreach(method: str) -> Callable[..., Any] | None:
    """The function that applies a method of `Tensor` to lists of tensors, if there is one."""
    return getattr(torch, f"_foreach_{method}", None)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. Autograd knows none in inference mode."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write to a tensor or its views. Not for inference tensors."""
    return tensor._version


def is_restricted_view(view: Tensor) -> bool:
    """Whether autograd refuses a write to a view, as it does for those of `unbind` and `split`."""
    return bool(_private._C._autograd._get_creation_meta(view).name != "DEFAULT")


def ragged_dim(jagged: Any) -> int:  # Any: the class of jagged tensors is private.
    """The dimension along which the rows of a jagged tensor differ."""
    dim: int = jagged._ragged_idx
    return dim


def row_shapes(nested: Tensor) -> Tensor:
    """A table with the shape of each row of a strided nested tensor."""
    return nested._nested_tensor_size()


def nested_view(data: Tensor, shapes: Tensor) -> Tensor:
    """A strided nested tensor over flat `data`. torch starts at the first byte of its storage."""
    strides, offsets = _private._nested_compute_contiguous_strides_offsets(shapes)
    view: Tensor = _private._nested_view_from_buffer(data, shapes, strides, offsets)
    return view


def untyped(storage: torch.TypedStorage) -> UntypedStorage:
    """The bytes of a typed storage, without the warning that `untyped()` gives."""
    return storage._untyped_storage


def shared_storage(nbytes: int, descriptor: int | None = None) -> UntypedStorage:
    """New shared memory that nothing is copied into: over an open file, or where torch chooses."""
    make = _private.UntypedStorage
    storage: UntypedStorage = (
        make._new_shared(nbytes)
        if descriptor is None
        else make._new_shared_fd_cpu(descriptor, nbytes)
    )
    return storage


def fake_mode() -> contextlib.AbstractContextManager[object] | None:
    """The `FakeTensorMode` that is active, under which new tensors have no data."""
    mode: contextlib.AbstractContextManager[object] | None = _private._C._get_dispatch_mode(
        _private._C._TorchDispatchModeKey.FAKE
    )
    return mode


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave `FakeTensorMode`, if it is active, for the length of a block."""
    with unset_fake_temporarily():
        yield
