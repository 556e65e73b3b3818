"""How a pickle carries the tensors of a container."""

from __future__ import annotations

import ctypes
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tensordict._core.node import kind_of
from tensordict._core.types import Shape, Value
from tensordict._pickle import pickled_as
from tensordict._torch.tensors import ragged_dim
from tensordict._transforms import restore
from tensordict._transforms.restore import PickledCall, Reduction

_OUT_OF_BAND_PROTOCOL = 5
# Below this, a copy costs nothing, and torch's way keeps a tensor tied to its uses outside.
_OUT_OF_BAND_BYTES = 1024

# By the id of its tensor, each stand-in that a pickle under way holds.
_STAND_INS: weakref.WeakValueDictionary[int, Carried] = weakref.WeakValueDictionary()


def portable(entry: object, protocol: int) -> object:
    """What to pickle for an entry."""
    if not isinstance(entry, Tensor):
        return entry
    if entry.layout is torch.jagged:
        jagged: Value = entry  # torch does not annotate these members.
        data = jagged.values().detach().requires_grad_(entry.requires_grad)
        return PickledCall(
            (restore.jagged, (data, jagged.offsets(), jagged.lengths(), ragged_dim(entry)))
        )
    plain = type(entry) is Tensor and entry.layout is torch.strided
    if not plain or not kind_of(entry).is_regular or entry.requires_grad:
        return entry
    if not (_is_part(entry) or _goes_out_of_band(entry, protocol)):
        return entry
    # One for each tensor, so that a tensor under two keys is still one when it is loaded.
    return _STAND_INS.setdefault(id(entry), Carried(entry))


class Carried:
    """Is pickled as a plain tensor, without the rest of its storage, and out of band if it can."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | Reduction:
        tensor = self.tensor
        if not _goes_out_of_band(tensor, int(protocol)):
            recipe: Reduction = (tensor.clone() if _is_part(tensor) else tensor).__reduce_ex__(
                protocol
            )  # type: ignore[no-untyped-call]  # torch has no annotations here.
            return recipe
        if not _has_no_gaps(tensor):
            tensor = tensor.clone()
        # Not `numpy()`, after which torch never lets the tensor grow.
        memory: Value = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
        memory.owner = tensor
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
        return tensor_over, (pickle.PickleBuffer(memory), *layout)


# Another process gets the tensor itself, so that writes to shared memory still reach both.
ForkingPickler.register(Carried, lambda carried: reduce_tensor(carried.tensor))  # type: ignore[no-untyped-call]  # As above.


@pickled_as("tensor_over")
def tensor_over(buffer: Value, dtype: torch.dtype, shape: Shape, strides: Shape) -> Tensor:
    """A tensor in the memory of a buffer, or in a copy where it could not safely use that."""
    data = np.frombuffer(buffer, np.uint8)
    # torch has no read-only tensors, so a write would reach whoever else reads the buffer.
    if not data.flags.writeable or data.ctypes.data % dtype.itemsize:
        data = data.copy()
    storage = torch.from_numpy(data).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def _is_part(tensor: Tensor) -> bool:
    """Whether torch would write more than the tensor: all its storage, once for each view."""
    return tensor.untyped_storage().nbytes() > tensor.nbytes


def _goes_out_of_band(tensor: Tensor, protocol: int) -> bool:
    return (
        protocol >= _OUT_OF_BAND_PROTOCOL
        and tensor.is_cpu
        # The storage of an expanded tensor is the smaller thing to send.
        and _OUT_OF_BAND_BYTES <= tensor.nbytes <= tensor.untyped_storage().nbytes()
        and not (vars(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
    )


def _has_no_gaps(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(
        sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    ).is_contiguous()
