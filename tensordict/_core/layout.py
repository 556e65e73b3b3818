"""Turning user input into a layout: a batch size, dimension names and a device."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensordict._core.errors import ArgumentError, DimensionError
from tensordict._core.types import DeviceLike, Names, NamesLike, Shape, ShapeLike

CPU = torch.device("cpu")


def as_shape(size: ShapeLike | None) -> Shape:
    """Validate a batch size. It is kept as a tuple, which is cheaper to slice than a Size."""
    if size is None:
        return ()
    if type(size) is int and size >= 0:  # Dynamo would fix a symbolic size on an error below.
        return (size,)
    try:
        shape = tuple(size)  # type: ignore[arg-type]  # An int is handled just below.
    except TypeError:
        return _checked_shape((size,), size)
    for length in shape:
        if type(length) is not int or length < 0:
            return _checked_shape(shape, size)
    return shape


def _checked_shape(lengths: Iterable[Any], given: object) -> Shape:
    try:
        shape = tuple(
            [
                n if type(n) is int or isinstance(n, torch.SymInt) else operator.index(n)
                for n in lengths
            ]
        )
    except TypeError:
        raise ArgumentError(
            f"batch_size must be an int or a sequence of ints, but got {given!r}."
        ) from None
    if any(isinstance(length, int) and length < 0 for length in shape):
        raise DimensionError(f"batch_size cannot hold a negative size, but got {given!r}.")
    return shape  # type: ignore[return-value]  # A SymInt stands in for an int while tracing.


def int_arguments(args: Sequence[ShapeLike], keyword: ShapeLike | None = None) -> Shape:
    """Read sizes or dimensions given as `f(2, 3)`, as `f((2, 3))` or by keyword."""
    for size in args if keyword is None else (None,):
        if type(size) is not int:
            break
    else:
        return tuple(args)  # type: ignore[arg-type]  # All were just found to be ints.
    given: Any = args if keyword is None else (keyword,)  # Ints and sequences are told apart here.
    if len(given) == 1 and isinstance(given[0], (tuple, list, range)):
        given = given[0]
    elif len(given) == 1 and isinstance(given[0], torch.Tensor):
        given = given[0].flatten().tolist()
    return tuple([n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in given])  # type: ignore[misc]  # As above.


def as_device(device: DeviceLike | None) -> torch.device | None:
    """Return the device as its tensors report it. Only a CPU keeps an index that they drop."""
    if device is None:
        return None
    if not isinstance(device, torch.device):
        device = torch.device(device)
    if device != CPU and device.index is None:  # Reading its type is slow.
        if device.type == "cuda" and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        if device.type == "mps":
            return torch.device("mps", 0)
    return device


def is_on(found: torch.device | None, device: torch.device) -> bool:
    """Say whether a tensor that reports `found` is on `device`.

    Programs use "cpu:0" and "cpu:1" as labels, to test their moves without a GPU.
    """
    return found == device or (found is not None and found.type == device.type == "cpu")


def as_names(names: NamesLike, ndim: int) -> Names:
    """Validate one name, or None, for each of `ndim` batch dimensions."""
    if names is None:
        return None
    given = [name for name in names if name is not None]
    if not given:
        return None
    if isinstance(names, str) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"names must be a list of strings and None, but got {names!r}.")
    if len(names) != ndim:
        raise ValueError(
            f"Expected one name for each of the {ndim} batch dimensions, but got {list(names)}."
        )
    if len(set(given)) != len(given):
        raise ValueError(f"Dimension names must be unique, but got {list(names)}.")
    return tuple(names)


def padded_names(names: Names, ndim: int) -> tuple[str | None, ...]:
    """Cut or pad names to exactly `ndim` items."""
    return ((names or ()) + (None,) * ndim)[:ndim]


def tidy_names(names: tuple[str | None, ...]) -> Names:
    """Return None in place of names that name nothing."""
    return names if any(name is not None for name in names) else None


def as_dim(dim: int, shape: Sequence[int], extra: int = 0) -> int:
    """Make a batch dimension non-negative. `extra` counts dimensions about to be added."""
    ndim = len(shape) + extra
    if not -ndim <= dim < ndim:
        allowed = f"from {-ndim} to {ndim - 1}" if ndim else "but there is none"
        raise DimensionError(
            f"Dimension {dim} is out of range for batch size {list(shape)}: expected a batch "
            f"dimension {allowed}."
        )
    return dim + ndim if dim < 0 else dim


def numel(shape: Sequence[int]) -> int:
    """Multiply sizes, symbolic ones included."""
    count = 1
    for length in shape:
        count *= length
    return count


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Say whether torch can expand `shape` to `target`."""
    offset = len(target) - len(shape)
    return offset >= 0 and all([n in (1, target[offset + i]) for i, n in enumerate(shape)])


def starts_with(tensor: Tensor, shape: Shape) -> bool:
    """The quick test of a plain tensor against a batch size. `Kind.fit` has the last word."""
    dims = len(shape)
    if not dims:
        return True
    try:
        found = tensor.shape
        # Slicing a Size costs as much as reading it, and most batches have one or two dimensions.
        if dims > 2:
            return found[:dims] == shape
        return found[0] == shape[0] and (dims == 1 or found[1] == shape[1])
    except (IndexError, RuntimeError):  # It has no dimension, or is a strided nested tensor.
        return False


def shape_of(tensor: Tensor) -> Shape:
    """The shape of any tensor, with -1 for a dimension whose size varies between rows."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    if tensor.layout is torch.jagged:
        return tuple([size if isinstance(size, int) else -1 for size in tensor.shape])
    return (tensor.size(0), *common_shape([tuple(row.shape) for row in tensor.unbind()]))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The sizes that shapes agree on, and -1 elsewhere. Differing ranks give `(-1,)`."""
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        return (-1,)
    columns = zip(*shapes, strict=True)
    return tuple([sizes[0] if all(n == sizes[0] for n in sizes) else -1 for sizes in columns])
