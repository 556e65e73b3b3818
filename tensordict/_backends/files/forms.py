"""How tensors and Python values lie in the NumPy arrays that HDF5 and Zarr take and give."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensordict._backends.codec import Values, as_values
from tensordict._core.errors import show_key
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._io.values import NotEncodableError

NumpyArray: TypeAlias = NDArray[Any]  # Any: its dtype is known only at run time.

NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for bits in ("8", "16", "32", "64")
    for name in ("bool", "complex64", "complex128", f"int{bits}", f"uint{bits}", f"float{bits}")
    if name != "float8"
}
_TORCH_DTYPES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
_NONE = "\uffff"  # A noncharacter, for the rows of a text column that are None.
_FINER_THAN_PYTHON = ("ns", "ps", "fs", "as")


def to_array(block: Tensor | Values) -> NumpyArray:
    """A CPU tensor, or text, as it is stored. A dtype that NumPy lacks is widened, exactly."""
    if not isinstance(block, Tensor):
        return as_values([_NONE if v is None else v for v in block.ravel().tolist()], block.shape)
    if block.dtype not in NUMPY_DTYPES:
        block = block.to(torch.complex64 if block.is_complex() else torch.float32)
    return block.numpy(force=True)


def stored_dtype(path: KeyPath, dtype: torch.dtype) -> np.dtype[Any]:
    """The dtype of the array that holds a tensor."""
    if dtype in NUMPY_DTYPES:
        return NUMPY_DTYPES[dtype]
    try:
        return to_array(torch.zeros(1, dtype=dtype, device="cpu")).dtype
    except RuntimeError:
        raise NotEncodableError(
            f"Key {show_key(path)} has dtype {dtype}, which this format cannot hold. View it as "
            "an integer dtype, or save with memmap()."
        ) from None


def tensor_dtype(stored: np.dtype[Any]) -> torch.dtype | None:
    """The dtype of the tensor that an array reads as. None if it reads as Python values."""
    return _TORCH_DTYPES.get(stored.newbyteorder("=")) if stored.kind in "biufc" else None


def fitted_chunks(chunks: Sequence[int], shape: Shape) -> Shape:
    """Apply chunk sizes to the leading dimensions of any array, and leave its others whole."""
    sizes = [*chunks[: len(shape)], *shape[len(chunks) :]]
    return tuple([max(min(chunk, size), 1) for chunk, size in zip(sizes, shape, strict=True)])


def is_text(values: Values) -> bool:
    """Whether each value is None, or a string that both formats give back as it is."""
    items = values.ravel().tolist()
    if not {str, type(None)}.issuperset(map(type, items)):
        return False
    text = "".join(filter(None, items))
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return "\0" not in text and _NONE not in text


def as_text(value: Value) -> Value:
    """Undo `to_array` for one string. Bytes that are not UTF-8 stay bytes."""
    if type(value) is bytes:
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return value
    return None if type(value) is str and value == _NONE else value


def times_of(array: NumpyArray) -> list[Value]:
    """Dates or durations as Python's, in any unit. One that those cannot hold stays NumPy's."""
    flat = exact = array.ravel()
    if np.datetime_data(array.dtype)[0] in _FINER_THAN_PYTHON:
        flat = exact.astype(f"{array.dtype.kind}8[us]")
    kinds = (datetime.date, datetime.timedelta)  # Out of their range, NumPy gives a bare int.
    return [
        time if time is None or (same and isinstance(time, kinds)) else original
        for time, same, original in zip(flat.tolist(), flat == exact, exact, strict=True)
    ]
