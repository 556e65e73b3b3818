"""`MemoryMappedTensor`: a tensor whose memory is a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_compiling
from typing_extensions import deprecated

from tensordict._core import build
from tensordict._core.layout import as_shape, int_arguments
from tensordict._core.types import DeviceLike, Index, PathLike, Shape, ShapeLike
from tensordict._io import atomic, storages
from tensordict._io.nested import element_count, strided_view
from tensordict._io.storages import DeviceError, FileInTheWayError, Mode, Origin
from tensordict._io.stored import SavedBytes
from tensordict._pickle import pickled_as
from tensordict._torch.tensors import base_of, no_torch_function, row_shapes, untyped

ShapeOrRowShapes: TypeAlias = ShapeLike | Tensor
"""A shape, or a table with the shape of each row of a nested tensor."""

_index = Tensor.__getitem__


class MemoryMappedTensor(Tensor):
    """A CPU tensor that lies in a file, or in shared memory without a name.

    Only the pages in use are read, so it can be larger than memory. Indexing and splitting give
    views of this class, and other operations give plain tensors. A pickle holds the name of the
    file, while `torch.save` stores the values. Make one with the class methods.
    """

    def __new__(
        cls,
        source: Tensor | UntypedStorage | PathLike | None,
        *,
        dtype: torch.dtype | None = None,
        shape: ShapeOrRowShapes | None = None,
        index: Index = None,
        device: DeviceLike | None = None,
        handler: Any = None,  # Any: whatever has a fileno().
        filename: PathLike | None = None,
    ) -> Self:
        """Map a file, view a storage or wrap a tensor.

        Args:
            source: The name of a file to map, a storage to view, or a tensor. A tensor is copied
                to `filename` if there is one, and else wrapped as it is.
            dtype: How to read a file or a storage.
            shape: The shape of the data.
            index: Selects a part of the data.
            device: The CPU, if given.
            handler: An open file or its descriptor, to map when `source` is None.
            filename: The file to copy a tensor to, or the file that a storage maps.
        """
        _check_device(device)
        if isinstance(source, (UntypedStorage, torch.TypedStorage)):
            return cls.from_storage(
                source, shape=shape, dtype=dtype, index=index, filename=filename
            )
        if isinstance(source, Tensor):
            source = source if dtype is None else source.to(dtype)
            if filename is not None:
                source = cls.from_tensor(source, filename=filename, shape=shape)
            return cls._over_(source, None, index)
        if dtype is None or shape is None or (source is None and handler is None):
            raise TypeError("To map a file, pass its name or a handler, and dtype and shape.")
        if source is None:
            source = f"/dev/fd/{handler if isinstance(handler, int) else handler.fileno()}"
        return cls.from_filename(os.path.realpath(source), dtype, shape, index)

    def __init__(self, source: object, **options: object) -> None:
        """Do nothing, as `__new__` has made the tensor."""

    if not TYPE_CHECKING:
        __torch_function__ = no_torch_function

    @classmethod
    def from_tensor(
        cls,
        input: Tensor,
        *,
        filename: PathLike | None = None,
        existsok: bool = False,
        copy_existing: bool = False,
        copy_data: bool = True,
        shape: ShapeOrRowShapes | None = None,
    ) -> Self:
        """Copy a tensor to a file, or to shared memory. One that is there already is returned.

        Args:
            input: The values.
            filename: The file to write. It appears whole or not at all.
            existsok: Whether to replace an existing file.
            copy_existing: Whether a tensor that has a file may be copied to another.
            copy_data: With False, the result is that of `empty`.
            shape: A shape to broadcast the values to.
        """
        if not isinstance(input, Tensor):
            raise TypeError(f"Expected a tensor to map, but got a {type(input).__name__}.")
        if input.requires_grad:
            raise RuntimeError("A mapped tensor cannot require grad. Pass tensor.detach().")
        if input.layout is not torch.strided:
            raise NotImplementedError(
                f"One file cannot hold a tensor with layout {input.layout}. Convert it, or put a "
                "jagged tensor in a TensorDict and call memmap() on that."
            )
        if isinstance(input, cls) and shape is None and copy_data:
            origin = storages.origin_of(input.untyped_storage())
            if filename is None and storages.is_unnamed(input):
                return input
            if filename is not None and origin is not None:
                if not storages.same_path(origin.filename, filename):
                    check_copy(origin, copy_existing)
                elif whole_file(input) is not None:
                    return input
        if input.is_nested:
            shape, input = row_shapes(input), input.contiguous().values()
        sizes = tuple(input.shape) if shape is None else shape
        if not copy_data:
            return cls._reopen_(sizes, input.dtype, filename, existsok)
        return cls._create_(sizes, input.dtype, input, filename, existsok)

    @classmethod
    def from_filename(
        cls,
        filename: PathLike,
        dtype: torch.dtype,
        shape: ShapeOrRowShapes,
        index: Index = None,
        mode: Mode = None,
    ) -> Self:
        """Map the start of an existing file of raw values. It is never created or lengthened.

        Args:
            filename: The file.
            dtype: How to read it.
            shape: The shape of the data.
            index: Selects a part of the data.
            mode: With `"r+"` writes reach the file, and with `"r"` they stay in this process.
                None is `"r+"` if the file can be written.
        """
        storages.check_mode(mode)
        block = SavedBytes(_flat_shape(shape), dtype)
        with storages.opened(filename, mode) as file:
            data = file.mapped(block.nbytes)
        return cls._over_(storages.typed_view(data, dtype, block.shape), shape, index)

    @classmethod
    def from_storage(
        cls,
        storage: UntypedStorage | torch.TypedStorage,
        *,
        shape: ShapeOrRowShapes | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        index: Index = None,
        filename: PathLike | None = None,
        handler: object = None,
    ) -> Self:
        """View a storage without copying it.

        Args:
            storage: The memory.
            shape: The shape of the data. By default it has one dimension.
            dtype: How to read it. By default that of a typed storage, else `int64`.
            device: The CPU, if given.
            index: Selects a part of the data.
            filename: The file that the storage maps, if it does not know.
            handler: Has no effect, as a storage keeps its own mapping alive.
        """
        if isinstance(storage, torch.TypedStorage):
            dtype, storage = dtype or storage.dtype, untyped(storage)
        _check_device(device or storage.device)
        dtype, size = dtype or torch.int64, storage.nbytes()
        block = SavedBytes(
            (size // dtype.itemsize,) if shape is None else _flat_shape(shape), dtype
        )
        if block.nbytes > size:
            raise ValueError(
                f"Shape {list(block.shape)} of {dtype} needs {block.nbytes} bytes, but the "
                f"storage has {size}."
            )
        filename = filename or storage.filename
        if filename is not None and storages.origin_of(storage) is None:
            origin = Origin(os.path.abspath(filename), os.stat(filename).st_ino, True, 0, size)
            storages.traced_to(storages.as_bytes(storage), origin)
        data = storages.typed_view(storages.as_bytes(storage), dtype, block.shape)
        return cls._over_(data, shape, index)

    @classmethod
    @deprecated("Use MemoryMappedTensor(None, handler=...) or from_filename().")
    def from_handler(
        cls,
        handler: Any,  # Any: whatever has a fileno().
        shape: ShapeOrRowShapes,
        dtype: torch.dtype,
        index: Index = None,
    ) -> Self:
        """Map an open file."""
        return cls(None, handler=handler, shape=shape, dtype=dtype, index=index)

    @classmethod
    def full(
        cls,
        *size: ShapeOrRowShapes,
        fill_value: complex | None = None,
        shape: ShapeOrRowShapes | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        filename: PathLike | None = None,
        existsok: bool = False,
    ) -> Self:
        """Make a tensor that holds one number, in a new file or in shared memory."""
        _check_device(device)
        given: Any = size  # Any: sizes, a shape and a fill value are told apart here.
        if fill_value is None:
            if len(given) != 2 or isinstance(given[0], int):
                raise TypeError("Write full(shape, value) or full(*sizes, fill_value=value).")
            given, fill_value = given[:1], given[1]
        dtype = dtype or torch.get_default_dtype()
        value = torch.tensor(fill_value, dtype=dtype, device="cpu") if fill_value else None
        return cls._create_(
            _sizes(given) if shape is None else shape, dtype, value, filename, existsok
        )

    @classmethod
    def zeros(
        cls,
        *size: ShapeOrRowShapes,
        shape: ShapeOrRowShapes | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        filename: PathLike | None = None,
        existsok: bool = False,
    ) -> Self:
        """Make a tensor of zeros. It takes disk space or memory only as it is written to."""
        options: dict[str, Any] = dict(shape=shape, dtype=dtype, device=device, filename=filename)
        return cls.full(*size, fill_value=0, existsok=existsok, **options)

    @classmethod
    def empty(
        cls,
        *size: ShapeOrRowShapes,
        shape: ShapeOrRowShapes | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        filename: PathLike | None = None,
        existsok: bool = False,
    ) -> Self:
        """As `zeros`, but with `existsok` a file of the right size keeps its values."""
        _check_device(device)
        sizes = _sizes(size) if shape is None else shape
        return cls._reopen_(sizes, dtype or torch.get_default_dtype(), filename, existsok)

    @classmethod
    def ones(
        cls,
        *size: ShapeOrRowShapes,
        shape: ShapeOrRowShapes | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        filename: PathLike | None = None,
        existsok: bool = False,
    ) -> Self:
        """Make a tensor of ones."""
        options: dict[str, Any] = dict(shape=shape, dtype=dtype, device=device, filename=filename)
        return cls.full(*size, fill_value=1, existsok=existsok, **options)

    @classmethod
    def full_like(
        cls, input: Tensor, fill_value: complex, *, filename: PathLike | None = None
    ) -> Self:
        """Make a tensor that holds one number, with the shape and dtype of another."""
        shape = row_shapes(input) if input.is_nested else input.shape
        return cls.full(shape=shape, fill_value=fill_value, dtype=input.dtype, filename=filename)

    @classmethod
    def zeros_like(cls, input: Tensor, *, filename: PathLike | None = None) -> Self:
        """Make a tensor of zeros with the shape and dtype of another."""
        return cls.full_like(input, 0, filename=filename)

    @classmethod
    def empty_like(cls, input: Tensor, *, filename: PathLike | None = None) -> Self:
        """The same as `zeros_like`, which costs no more."""
        return cls.full_like(input, 0, filename=filename)

    @classmethod
    def ones_like(cls, input: Tensor, *, filename: PathLike | None = None) -> Self:
        """Make a tensor of ones with the shape and dtype of another."""
        return cls.full_like(input, 1, filename=filename)

    @property
    def filename(self) -> str:
        """The absolute name of the file. Raises `RuntimeError` if there is none."""
        origin = storages.origin_of(self.untyped_storage())
        if origin is None:
            raise RuntimeError("This MemoryMappedTensor lies in memory and has no file.")
        return origin.filename

    @property
    @deprecated("Keep the tensor that was indexed, and read its shape.")
    def parent_shape(self) -> torch.Size:
        """The shape of the mapped tensor that this one is a view of, or else its own."""
        base = base_of(self)
        return self.shape if base is None or base.dtype != self.dtype else base.shape

    def __getitem__(self, index: Any) -> Tensor:  # Any: as in torch.
        result = _index(self, index)
        if type(index) is Tensor or is_compiling() or base_of(result) is None:
            return result
        return result.as_subclass(MemoryMappedTensor)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """Remove a dimension, and return the views along it."""
        return _views(torch.unbind(self, dim))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Cut into a number of views."""
        return _views(torch.chunk(self, chunks, dim))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Cut into views of given sizes."""
        return _views(Tensor.split(self, split_size, dim))  # type: ignore[no-untyped-call]  # torch has no annotations here.

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:  # Any: a recipe for pickle.
        origin = storages.reference_to(self.untyped_storage())
        if origin is None or storages.by_value(protocol) or self.is_nested:
            whole = not self.is_nested and self.nbytes == self.untyped_storage().nbytes()
            plain = self.as_subclass(Tensor) if whole else self.clone()
            return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]  # torch has no annotations here.
        return _remap, (
            origin.lasting(),
            self.dtype,
            tuple(self.shape),
            self.stride(),
            self.storage_offset(),
        )

    @classmethod
    def _over_(
        cls, data: Tensor, sizes: ShapeOrRowShapes | None = None, index: Index = None
    ) -> Self:
        """Give a tensor this class. If `sizes` is a table, the result is nested."""
        if isinstance(sizes, Tensor) and sizes.ndim == 2:
            data = strided_view(data, sizes, "The shape")
        if index is not None:
            data = data[index]
        with storages.ordinary_mode():
            return data.detach().as_subclass(cls)

    @classmethod
    def _reopen_(
        cls, sizes: ShapeOrRowShapes, dtype: torch.dtype, filename: PathLike | None, existsok: bool
    ) -> Self:
        """Map a file that has the right size, or else make zeros."""
        if existsok and filename is not None and os.path.isfile(filename):
            fits = os.path.getsize(filename) == SavedBytes(_flat_shape(sizes), dtype).nbytes
            if fits and not os.path.islink(filename):
                return cls.from_filename(filename, dtype, sizes, mode="r+")
        return cls._create_(sizes, dtype, None, filename, existsok)

    @classmethod
    def _create_(
        cls,
        sizes: ShapeOrRowShapes,
        dtype: torch.dtype,
        values: Tensor | None,
        filename: PathLike | None,
        existsok: bool,
    ) -> Self:
        shape = _flat_shape(sizes)
        block = SavedBytes(shape, dtype, None if values is None else values.expand(shape))
        if filename is None:
            data = storages.typed_view(storages.anonymous(block.nbytes), dtype, shape)
            block.copy_into(data)
            return cls._over_(data, sizes)
        if os.path.islink(filename):
            raise RuntimeError(f"Cannot write to {filename}: it is a symbolic link.")
        with atomic.replacing_file(filename) as staged:
            if not existsok and os.path.exists(filename):
                raise in_the_way(filename)
            with open(staged, "wb") as stream:
                block.write(stream, sparse=True)
            with storages.opened(staged, "r+") as file:
                data = file.mapped(block.nbytes, os.path.abspath(filename))
        return cls._over_(storages.typed_view(data, dtype, shape), sizes)


def in_the_way(filename: PathLike) -> FileInTheWayError:
    """The error for a file that `existsok=False` protects."""
    return FileInTheWayError(
        f"The file {filename} already exists. Pass existsok=True to replace it."
    )


def check_copy(origin: Origin, copy_existing: bool) -> None:
    """Raise unless a mapped tensor may be copied to another file."""
    if not copy_existing and origin.is_current():
        raise RuntimeError(
            f"The tensor already has a file associated, {origin.filename}. Pass "
            "copy_existing=True to write a second copy of it."
        )


def whole_file(tensor: object, or_unchanged: bool = False) -> Origin | None:
    """The origin of a tensor that is all of a file, and whose writes reach that file.

    With `or_unchanged`, a private mapping that was never written to counts too.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_cpu or not tensor.is_contiguous():
        return None
    origin = storages.reference_to(tensor.untyped_storage())
    if origin is None or not (origin.shared or or_unchanged) or tensor.is_conj() or tensor.is_neg():
        return None
    covers = origin.start == 0 and tensor.nbytes == origin.nbytes
    return origin if covers and os.path.getsize(origin.filename) == origin.nbytes else None


def _check_device(device: DeviceLike | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise DeviceError(f"A mapped tensor lies on the CPU, but got device {device}.")


def _sizes(given: Any) -> ShapeOrRowShapes:  # Any: sizes, a shape and a table are told apart here.
    is_table = len(given) == 1 and isinstance(given[0], Tensor) and given[0].ndim > 0
    sizes: ShapeOrRowShapes = given[0] if is_table else int_arguments(given)
    return sizes


def _flat_shape(sizes: ShapeOrRowShapes) -> Shape:
    """The shape of the stored values."""
    if not isinstance(sizes, Tensor):
        return as_shape(sizes)
    return (element_count(sizes, "The shape"),) if sizes.ndim == 2 else as_shape(sizes.tolist())


def _views(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if is_compiling():
        return tuple(parts)
    return tuple([part.as_subclass(MemoryMappedTensor) for part in parts])


@pickled_as("mapped_tensor")
def _remap(origin: Origin, dtype: torch.dtype, shape: Shape, strides: Shape, offset: int) -> Tensor:
    data = storages.typed_view(storages.remap(origin), dtype, (origin.nbytes // dtype.itemsize,))
    return MemoryMappedTensor._over_(data.as_strided(shape, strides, offset))


def _send(tensor: MemoryMappedTensor) -> Any:  # Any: a recipe for pickle.
    """Pickle for another process, which must get the same memory even if it has no name."""
    storage = tensor.untyped_storage()
    if storages.origin_of(storage) is not None and storages.reference_to(storage) is None:
        return MemoryMappedTensor, (tensor.clone(),)
    return MemoryMappedTensor, (tensor.as_subclass(Tensor),)


ForkingPickler.register(MemoryMappedTensor, _send)
build.mapped_tensor = MemoryMappedTensor
