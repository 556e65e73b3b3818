"""Plain tensors, whose answers the other kinds of tensor inherit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import numbers
from tensordict._core.batchop import BatchOp
from tensordict._core.entries.kind import Column, Destination, Kind
from tensordict._core.errors import batch_mismatch, show_key
from tensordict._core.index import BatchIndex
from tensordict._core.layout import broadcasts_to, numel, shape_of, starts_with
from tensordict._core.types import KeyPath, Plan, Shape, Value
from tensordict._torch.tensors import base_of, is_restricted_view

if TYPE_CHECKING:
    from tensordict._core.node import EntryInfo


class TensorKind(Kind[Tensor]):
    """A tensor whose shape starts with the batch size."""

    is_tensor = True

    def shape(self, entry: Tensor) -> Shape:
        return tuple(entry.shape)

    def elements(self, entry: Tensor) -> list[Value]:
        return self.flat(entry).tolist()

    def flat(self, entry: Tensor) -> Tensor:
        """Every element, in a plain tensor of one dimension."""
        return entry.reshape(-1)

    def rows(self, entry: Tensor) -> Sequence[Tensor]:
        """Views of the rows along the first dimension."""
        return entry.unbind()

    def from_rows(self, like: Tensor, rows: Sequence[Tensor]) -> Tensor:
        """Undo `rows`, in the layout of `like`."""
        return torch.stack(list(rows))

    def computed(self, result: Tensor, batch: Shape) -> Tensor:
        """Give this kind to what torch has computed from an entry of this kind."""
        return result if type(result) is Tensor else _without_kind(result)

    def nbytes(self, entry: Tensor) -> int:
        """The size of its data."""
        return entry.numel() * entry.dtype.itemsize

    def fit(self, entry: Tensor, batch: Shape, key: str | KeyPath) -> Tensor:
        if not starts_with(entry, batch) and shape_of(entry)[: len(batch)] != batch:
            raise batch_mismatch(key, batch, shape_of(entry))
        return entry

    def index(self, entry: Tensor, index: BatchIndex) -> Tensor:
        return entry[index.at if index.basic else index.on(entry.device)]

    def transform(self, entry: Tensor, op: BatchOp) -> Tensor:
        return op.leaf(entry, op.shape)

    def split(
        self, entry: Tensor, batch: Shape, dim: int, sizes: list[int] | None
    ) -> Sequence[Tensor]:
        if type(entry) is not Tensor or not self.is_regular:
            # Autograd lets a view from an index be changed in place, as users of a parameter do.
            return super().split(entry, batch, dim, sizes)
        return entry.unbind(dim) if sizes is None else entry.split_with_sizes(sizes, dim)

    def map(
        self,
        entry: Tensor,
        fn: Callable[[Tensor], Tensor],
        views: bool = False,
        device: torch.device | None = None,
    ) -> Tensor:
        return fn(entry)

    def stack(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        return joined(torch.stack, column, dim, batch, path)

    def cat(self, column: Column, dim: int, batch: Shape, path: KeyPath) -> Tensor:
        return joined(torch.cat, column, dim, batch, path)

    def read_across(self, column: Column, dim: int, batch: Shape) -> Tensor:
        """What a lazy stack with batch size `batch` reads as, whose members hold `column`."""
        return self.computed(torch.stack(column, dim), batch)

    def blank(
        self,
        like: Tensor,
        batch: Shape,
        features: Shape,
        filler: Value,
        device: torch.device | None,
    ) -> Tensor:
        return torch.zeros(batch + features, dtype=like.dtype, device=device or like.device)

    def resized(
        self, entry: Tensor, ndim: int, batch: Shape, make: Callable[[Tensor, Shape], Tensor]
    ) -> Tensor:
        """Like `entry` with `batch` for its first `ndim` dimensions, from `make(entry, shape)`."""
        return make(entry, batch + tuple(entry.shape[ndim:]))

    def plan_write(
        self, plan: Plan, existing: Tensor | EntryInfo, value: Value, to: Destination
    ) -> None:
        plan.append((to.holder._write_, to.path[-1], to.index, self.fitted(existing, value, to)))

    def fitted(self, existing: Tensor | EntryInfo, value: Value, to: Destination) -> Tensor:
        """The value as a tensor that torch is sure to copy into the destination."""
        tensor = self.writable(existing, value, to)
        full, found = to.selected(tuple(existing.shape)), shape_of(tensor)
        while len(found) > len(full) and found[0] == 1:
            tensor, found = tensor[0], found[1:]
        # With too few dimensions, torch would spread the rows over the features.
        given = (to.given or ())[: len(to.batch)]
        askew = numel(given) > 1 and len(found) - len(given) < len(full) - len(to.batch)
        if askew or not broadcasts_to(found, full):
            raise to.misfit(found, full)
        # A copy to the host must have ended before it is copied again.
        later = to.non_blocking and tensor.is_cpu
        return tensor.to(existing.device or tensor.device, existing.dtype, later)

    def writable(self, existing: Tensor | EntryInfo, value: Value, to: Destination) -> Tensor:
        """The checks of `fitted` that are not about shapes."""
        tensor = numbers.as_tensor(value, existing.dtype, to.path)
        if existing.dtype is not None and tensor.dtype is not existing.dtype:
            to.holder._check_cast_(to.path[-1], tensor, existing.dtype)
        if not isinstance(existing, Tensor):
            return tensor
        if obstacle := write_obstacle(existing, to.index):
            raise RuntimeError(f"Cannot write key {show_key(to.path)}. {obstacle}")
        # A sparse tensor takes only its like, and only whole.
        unusual = self.is_regular and not existing.layout is tensor.layout is torch.strided
        if unusual and (existing.layout is not tensor.layout or to.index is not None):
            raise RuntimeError(
                f"Cannot write a {tensor.layout} tensor into the {existing.layout} tensor at key "
                f"{show_key(to.path)}. Replace the entry with set()."
            )
        return tensor

    def write(self, entry: Tensor, index: BatchIndex | None, value: Tensor) -> None:
        if is_compiling():  # A trace cannot tell what overlaps, and Inductor fuses the copy away.
            value = value if index is None else value.clone()
        elif value is not entry and overlap(entry, value):
            value = value.clone()  # torch refuses some overlapping copies, and botches the others.
        self.copy_into(entry, index, value)

    def copy_into(self, entry: Tensor, index: BatchIndex | None, value: Tensor) -> None:
        """`write`, for a value that does not overlap the entry."""
        if index is not None:
            usable = index.basic or index.gathers or not entry.is_cpu
            entry[index.at if usable else index.on(entry.device)] = value
        elif value is not entry:
            entry.copy_(value)


PLAIN = TensorKind()

SUBCLASS_KINDS: list[tuple[type[Tensor], TensorKind]] = []
"""The subclasses of `Tensor` that are kinds of their own. Any other one is a plain tensor."""


def overlap(entry: Tensor, value: Tensor) -> bool:
    """Say whether a value is a view of the entry, or of what the entry is a view of."""
    base = base_of(value)
    return base is not None and (base is entry or base is base_of(entry))


def _without_kind(tensor: Tensor) -> Tensor:
    """Undo what `__torch_function__` does: give a result the subclass of any one operand."""
    special = any([isinstance(tensor, cls) for cls, _ in SUBCLASS_KINDS])
    return tensor.as_subclass(Tensor) if special else tensor


def joined(
    join: Callable[..., Tensor], column: Column, dim: int, batch: Shape, path: KeyPath
) -> Tensor:
    """Stack or concatenate tensors row by row, and name the key if they do not fit."""
    try:
        return PLAIN.fit(_without_kind(join(column, dim)), batch, path)
    except (RuntimeError, TypeError) as error:
        # TorchRL matches the first words, to fall back on a lazy stack.
        opening = "The shapes of the tensors to stack is incompatible. " * (join is torch.stack)
        raise cannot_join(column, path, error, opening) from error


def cannot_join(column: Column, path: KeyPath, cause: Exception, opening: str = "") -> RuntimeError:
    """The error for entries that torch refuses to join."""
    return RuntimeError(
        f"{opening}Cannot join the entries at key {show_key(path)}, which are "
        f"{show_column(column)}: {str(cause).rstrip('.')}.\n"
        "For entries of different shapes, use lazy_stack() or pad_sequence()."
    )


def show_column(column: Column) -> list[str]:
    """The distinct classes and shapes of some entries, for a message."""
    shapes = [shape_of(e) if isinstance(e, Tensor) else e._shape_ for e in column]
    shown = [f"{type(e).__name__}{list(shape)}" for e, shape in zip(column, shapes, strict=True)]
    return list(dict.fromkeys(shown))


def write_obstacle(tensor: Tensor, index: BatchIndex | None, fills: bool = False) -> str | None:
    """Why torch would refuse to change these rows in place, if it would.

    `fills` says that the change only overwrites with one number, so that elements may overlap.
    """
    if tensor.requires_grad and torch.is_grad_enabled():
        base = None if is_compiling() else base_of(tensor)
        if tensor.is_leaf or (base is not None and base.is_leaf and base.requires_grad):
            return (
                "A leaf Variable that requires grad, or a view of one, cannot be changed in place. "
                "Use torch.no_grad(), or replace the entry."
            )
        if base is not None and is_restricted_view(tensor):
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
