"""Batch operations on the tensors that cannot simply be handed to torch: unbatched and nested."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._C import _autograd
from torch.compiler import is_compiling

from tensordict._core.batchop import BatchOp
from tensordict._core.entries.unbatched import UnbatchedTensor
from tensordict._core.index import BatchIndex
from tensordict._core.layout import numel
from tensordict._core.types import Shape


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


def transform_leaf(tensor: Tensor, op: BatchOp) -> Tensor:
    """Apply a batch operation to any tensor."""
    if isinstance(tensor, UnbatchedTensor):
        return UnbatchedTensor(tensor, op.shape + tensor._batch_shape_[op.ndim :])
    if tensor.is_nested:
        return _transform_nested(tensor, op)
    return op.leaf(tensor, op.shape)


def write_leaf(tensor: Tensor, index: BatchIndex | None, value: Tensor) -> None:
    """Copy `value` into any tensor, or into some of its rows."""
    if is_compiling():  # A trace cannot tell what overlaps, and Inductor fuses the copy away.
        value = value if index is None else value.clone()
    elif value is not tensor:
        base = value._base
        if base is not None and (base is tensor or base is tensor._base):
            value = value.clone()  # torch refuses some overlapping copies, and botches the others.
    if tensor.is_nested:
        _write_nested(tensor, index, value)
    elif index is None:
        if value is not tensor:
            tensor.copy_(value)
    else:
        usable = index.basic or index.gathers or not tensor.is_cpu
        tensor[index.at if usable else index.on(tensor.device)] = value


def write_obstacle(tensor: Tensor, index: BatchIndex | None, fills: bool = False) -> str | None:
    """Why torch would refuse to change these rows in place, if it would.

    `fills` says that the change only overwrites with one number, so that elements may overlap.
    """
    if tensor.requires_grad and torch.is_grad_enabled():
        base = None if is_compiling() else tensor._base
        if tensor.is_leaf or (base is not None and base.is_leaf and base.requires_grad):
            return (
                "A leaf Variable that requires grad, or a view of one, cannot be changed in place. "
                "Use torch.no_grad(), or replace the entry."
            )
        if base is not None and _autograd._get_creation_meta(tensor).name != "DEFAULT":
            return "Autograd cannot follow a change to a view from unbind() or split(). Clone it."
    if is_compiling():  # A trace fails before any of it has run.
        return None
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "An inference tensor cannot be changed in place outside inference mode."
    if fills or tensor.is_nested or tensor.layout is not torch.strided or 0 not in tensor.stride():
        return None
    if index is not None and not index.basic:
        return None
    rows = tensor if index is None else tensor[index.at]
    if rows.numel() and any(
        n > 1 and not s for n, s in zip(rows.shape, rows.stride(), strict=True)
    ):
        return (
            "More than one element of the entry refers to a single memory location, as after "
            "expand(). Call clone() first."
        )
    return None


def shares_storage(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors are views of the same memory."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]  # Not in torch's stubs.


def storages(values: Iterable[object]) -> set[int]:
    """Where the tensors among `values` keep their elements."""
    found = set()
    for value in values:
        # Sparse tensors, and subclasses that wrap other tensors, have no storage to ask.
        try:
            if isinstance(value, Tensor):
                found.add(value.untyped_storage().data_ptr())
        except RuntimeError:
            continue
    return found


def written_rows(
    tensor: Tensor, index: BatchIndex | None, value: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Pair the rows of a nested tensor that an index selects with their new values."""
    rows = tensor.unbind()
    picked = torch.arange(len(rows), device="cpu")
    if index is not None:
        picked = picked[index.on(picked.device)]
    one_value = picked.ndim == 0 or value.ndim == 0
    values = [value] * picked.numel() if one_value else value.unbind()
    if len(values) != picked.numel():
        raise RuntimeError(
            f"Expected {picked.numel()} rows for a nested tensor, but got {len(values)}."
        )
    return [(rows[row], new) for row, new in zip(picked.flatten().tolist(), values, strict=True)]


def _write_nested(tensor: Tensor, index: BatchIndex | None, value: Tensor) -> None:
    for row, new in written_rows(tensor, index, value):
        row.copy_(new)


def nested_like(model: Tensor, rows: Sequence[Tensor]) -> Tensor:
    """Copy rows into a nested tensor with the layout, and the ragged dimension, of `model`."""
    if model.layout is not torch.jagged:
        return torch.nested.as_nested_tensor(list(rows), dtype=model.dtype, device=model.device)
    ragged = shape_of(model).index(-1)
    values = torch.cat(list(rows), ragged - 1) if rows else model.values().narrow(ragged - 1, 0, 0)
    lengths = [row.shape[ragged - 1] for row in rows]
    offsets = torch.tensor([0, *lengths], device=model.device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(
        values,
        offsets,
        jagged_dim=ragged,
        min_seqlen=min(lengths, default=0),
        max_seqlen=max(lengths, default=0),
    )


def _transform_nested(tensor: Tensor, op: BatchOp) -> Tensor:
    """Apply the operation to row numbers, then gather those rows."""
    rows = tensor.unbind()
    batch = shape_of(tensor)[: op.ndim]
    if op.ndim <= 1:
        numbers = op.leaf(torch.arange(numel(batch), device="cpu").view(batch), op.shape)
        if op.ndim == 1 and numbers.ndim == 0:
            return rows[int(numbers)]
        if op.ndim == 1 and numbers.ndim == 1:
            return nested_like(tensor, [rows[number] for number in numbers.tolist()])
        if op.ndim == 0 and not op.shape:
            return tensor
    raise RuntimeError(
        f"A nested tensor has one batch dimension, so it cannot go from batch size {list(batch)} "
        f"to {list(op.shape)}. Pad it first with to_padded_tensor()."
    )
