"""Joining containers or their leaves, cutting them apart, and padding them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from tensordict._api import packing
from tensordict._api.packing import PackLayout
from tensordict._core import build, deprecations
from tensordict._core.entries.stacked import is_regular, is_stack, members_of
from tensordict._core.errors import DimensionError, KeyMismatchError, show_key
from tensordict._core.index import along
from tensordict._core.keys import NestedKey, as_key, as_path
from tensordict._core.layout import as_dim
from tensordict._core.locking import lock
from tensordict._core.node import N, Node, Plan, Route, unwrapped
from tensordict._core.types import Value
from tensordict._math import reduce
from tensordict._padding import densify, padding, ragged, sequences
from tensordict._tree import combine, split, walk
from tensordict._tree.write import assign, exact, rows

if TYPE_CHECKING:
    from tensordict._api.collection import TensorCollection
    from tensordict._containers.dense import TensorDict
    from tensordict._containers.lazy import LazyStackedTensorDict

C = TypeVar("C", bound="TensorCollection")


def stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
    """Copy containers with the same keys and shapes into one, along a new batch dimension."""
    join = combine.stack if out is None else partial(_stack_for, out)
    return _join(join, torch.stack, input, dim, out)


def _stack_for(out: Node, nodes: Sequence[Node], dim: int) -> Node:
    """A stack that is only to be written into `out`. A lazy one spares that a second copy."""
    plain = all([isinstance(node, Node) and node._is_dense_ for node in nodes])
    if nodes and plain and (is_stack(out) or exact.is_large(nodes[0])):
        like = all([node._shape_ == nodes[0]._shape_ for node in nodes])
        if like and is_regular(lazy := combine.lazy_stack(nodes, dim)):
            return lazy
    return combine.stack(nodes, dim)


def cat(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
    """Copy containers with the same keys into one, along an existing batch dimension."""
    return _join(combine.cat, torch.cat, input, dim, out)


@overload
def lazy_stack(
    input: Iterable[TensorDict],
    dim: int = 0,
    *,
    out: None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> LazyStackedTensorDict: ...
@overload
def lazy_stack(
    input: Iterable[C],
    dim: int = 0,
    *,
    out: C | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
) -> C: ...
def lazy_stack(
    input: Iterable[TensorCollection],
    dim: int = 0,
    *,
    out: TensorCollection | None = None,
    stack_dim_name: str | None = None,
    strict_shape: bool = False,
    **form: Value,
) -> Value:
    """Stack containers without copying them. Their keys and shapes may differ.

    Args:
        input: The members. Typed containers give their own class around the stack.
        dim: Where the new batch dimension goes.
        out: A container to copy the result into.
        stack_dim_name: The name of the new dimension.
        strict_shape: Refuse members whose batch sizes differ.
        **form: For tensors in place of containers, the keywords of `get` that say how to return
            them, such as `as_padded_tensor`.
    """
    if form:
        members = [build.dense({"tensor": _tensor(t, form)}, (), None, None) for t in input]
        return cast("TensorCollection", build.lazy(members, 0, None)).get("tensor", **form)
    join = partial(combine.lazy_stack, name=stack_dim_name, strict=strict_shape)
    return _join(join, torch.stack, input, dim, out)


def maybe_dense_stack(
    input: Iterable[C], dim: int = 0, *, out: C | None = None, strict: bool = False
) -> C:
    """Stack densely where keys and shapes agree, and lazily at the levels where they do not.

    With `strict`, `out` must have every key already.
    """
    missing = rows.Missing.RAISE if strict else rows.Missing.CREATE
    return _join(partial(combine.stack, lazy_if_needed=True), torch.stack, input, dim, out, missing)


@overload
def dense_stack_tds(td_list: LazyStackedTensorDict, dim: int | None = None) -> TensorCollection: ...
@overload
def dense_stack_tds(td_list: Sequence[C], dim: int | None = None) -> C: ...
def dense_stack_tds(
    td_list: Sequence[TensorCollection] | LazyStackedTensorDict, dim: int | None = None
) -> Node:
    """Stack a list along `dim`, or the members of a lazy stack along its own dimension."""
    if isinstance(td_list, Node):
        if not is_stack(td_list):
            return td_list
        if dim is not None and as_dim(dim, td_list._shape_) != td_list._stack_dim_:
            raise DimensionError(
                f"The stack lies along dimension {td_list._stack_dim_}, not {dim}."
            )
        return td_list._wrap_(combine.stack(members_of(unwrapped(td_list)), td_list._stack_dim_))
    if dim is None:
        raise ValueError("dense_stack_tds() needs dim to stack a list.")
    return combine.stack(td_list, dim)


class CombineOps(Node):
    """Joining containers or their leaves, cutting them into views, and padding them."""

    @staticmethod
    def stack(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
        """The function `stack`."""
        return stack(input, dim, out=out)

    @staticmethod
    def cat(input: Iterable[C], dim: int = 0, *, out: C | None = None) -> C:
        """The function `cat`."""
        return cat(input, dim, out=out)

    @overload
    @staticmethod
    def lazy_stack(
        input: Iterable[TensorDict],
        dim: int = 0,
        *,
        out: None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> LazyStackedTensorDict: ...
    @overload
    @staticmethod
    def lazy_stack(
        input: Iterable[C],
        dim: int = 0,
        *,
        out: C | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
    ) -> C: ...
    @staticmethod
    def lazy_stack(
        input: Iterable[TensorCollection],
        dim: int = 0,
        *,
        out: TensorCollection | None = None,
        stack_dim_name: str | None = None,
        strict_shape: bool = False,
        **form: Value,
    ) -> Value:
        """The function `lazy_stack`."""
        return lazy_stack(
            input, dim, out=out, stack_dim_name=stack_dim_name, strict_shape=strict_shape, **form
        )

    @staticmethod
    def maybe_dense_stack(
        input: Iterable[C], dim: int = 0, *, out: C | None = None, strict: bool = False
    ) -> C:
        """The function `maybe_dense_stack`."""
        return maybe_dense_stack(input, dim, out=out, strict=strict)

    def to_lazystack(self, dim: int = 0) -> Self:
        """Return a lazy stack of views of the rows along `dim`."""
        dim, names = as_dim(dim, self._shape_), self._names_
        if is_stack(self) and self._stack_dim_ == dim:
            return self
        members = split.unbind(unwrapped(self), dim)
        return self._wrap_(combine.lazy_stack(members, dim, names[dim] if names else None))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Return a view of each row along a batch dimension."""
        return split.unbind(self, dim)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Cut into views of `split_size` rows, or of each size in a list."""
        return _pieces(self, split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Cut into at most `chunks` views of one size, but for a shorter last one."""
        size = self._shape_[as_dim(dim, self._shape_)]
        _check_count(chunks)
        return _pieces(self, (size + chunks - 1) // chunks if size else [0] * chunks, dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> tuple[Self, ...]:
        """Cut into exactly so many views, of nearly one size, or at the listed positions."""
        dim = as_dim(dim, self._shape_)
        cuts = (
            indices_or_sections.tolist()
            if isinstance(indices_or_sections, Tensor)
            else indices_or_sections
        )
        if isinstance(cuts, int):
            _check_count(cuts)
            size = self._shape_[dim]
            sizes = [size // cuts + (i < size % cuts) for i in range(cuts)]
            return _pieces(self, sizes, dim)
        spans = pairwise([None, *cuts, None])
        pieces = [self._index_(along(dim, slice(*span), self._shape_)) for span in spans]
        return _locked_like(tuple(pieces), self)

    def pad(
        self, pad_size: Sequence[int], value: float = 0.0, inplace: bool = False, safe: bool = True
    ) -> Self:
        """Grow the batch dimensions. Non-tensor entries hold None in the new rows.

        Args:
            pad_size: How much to add before and after each dimension, from the first one on.
                A negative size cuts rows off.
            value: What the new rows of the tensors hold.
            inplace: Let this container take the padded tensors.
            safe: With `inplace`, change nothing unless every entry can be padded. False needs
                less memory, as it replaces the tensors one at a time.
        """
        margins = padding.as_margins(pad_size, self._shape_)
        if not inplace:
            return padding.pad(self, margins, value)
        padding.pad_in_place(self, margins, value, safe)
        return self

    def densify(self, layout: torch.layout = torch.strided) -> Self:
        """Replace lazy stacks with dense containers, nesting the tensors that differ in shape.

        Members that lack a key get an empty tensor, or None for a non-tensor value.

        Args:
            layout: That of the nested tensors: `torch.strided` or `torch.jagged`.
        """
        return densify.Densifier(layout).tree(self)

    def to_padded_tensor(self, padding: float = 0.0, mask_key: NestedKey | None = None) -> Self:
        """Replace each nested tensor with a padded one.

        Args:
            padding: What fills the gaps.
            mask_key: Where to store a mask that is true on data. The batch size must hold -1.
        """
        return densify.to_padded(self, padding, None if mask_key is None else as_path(mask_key))

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """Copy the tensors to page-locked memory, as `DataLoader(pin_memory=True)` does.

        Args:
            num_threads: How many threads share the work. By default the calling one does it.
            inplace: Let this container take the pinned tensors.
        """
        pinned: dict[int, Tensor] = {}
        if num_threads:
            tensors = walk.live_tensors(self)
            with ThreadPoolExecutor(num_threads) as pool:
                copies = pool.map(lambda tensor: tensor.pin_memory(), tensors)
                pinned = dict(zip(map(id, tensors), copies, strict=True))
        result = self._map_(lambda t: pinned[id(t)] if id(t) in pinned else t.pin_memory())
        return assign.in_place_or_new(self, result, inplace)

    def pin_memory_(self, num_threads: int = 0) -> Self:
        """An older spelling of `pin_memory(inplace=True)`."""
        deprecations.warn(
            DeprecationWarning,
            "pin_memory_() replaces the tensors and does not change them. Write "
            "pin_memory(inplace=True).",
        )
        CombineOps.pin_memory(self, num_threads, inplace=True)
        return self

    def cat_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Concatenate entries into one under `out_key`, and remove them unless `keep_entries`."""
        return _join_entries(self, torch.cat, keys, out_key, dim, keep_entries)

    def stack_tensors(
        self, *keys: NestedKey, out_key: NestedKey, dim: int = 0, keep_entries: bool = False
    ) -> Self:
        """Stack entries into one under `out_key`, and remove them unless `keep_entries`."""
        return _join_entries(self, torch.stack, keys, out_key, dim, keep_entries)

    def cat_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Concatenate all tensors into one.

        Args:
            dim: The dimension to join along.
            sorted: True orders them by key, and a list of all their keys gives that order.
            out: A tensor to write the result into.
        """
        return torch.cat(_ordered(self, sorted), dim, out=out)

    def stack_from_tensordict(
        self,
        dim: int = 0,
        *,
        sorted: bool | Sequence[NestedKey] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Stack all tensors into one. The arguments are those of `cat_from_tensordict`."""
        return torch.stack(_ordered(self, sorted), dim, out=out)

    def pack(
        self, dim: int = -1, *, layout: PackLayout[Any] | None = None
    ) -> tuple[Tensor, PackLayout[Self]]:
        """Flatten the features of all leaves, and put them side by side in one tensor.

        Args:
            dim: Where the dimension of features goes among the batch dimensions.
            layout: The columns of an earlier call, which the leaves must match. Without it,
                they are ordered by key.

        Returns:
            The tensor, and the layout whose `unpack` turns such a tensor into a container.
        """
        return packing.pack(self, dim, layout)


def _join(
    join: Callable[..., Value],
    join_tensors: Callable[..., Value],
    input: Iterable[C],
    dim: int,
    out: C | None,
    missing: rows.Missing = rows.Missing.CREATE,
) -> C:
    items = input if isinstance(input, (list, tuple)) else list(input)
    # Code that walks a tree calls these functions on its leaves as well.
    tensors = len(items) > 0 and isinstance(items[0], Tensor)
    result: C = join_tensors(items, dim, out=out) if tensors else join(items, dim)
    if out is None or tensors:
        return result
    if out._shape_ != result._shape_:
        raise DimensionError(
            f"out must have batch size {list(result._shape_)}, but it has {list(out._shape_)}."
        )
    rows.write(out, None, result, missing)
    return out


def _tensor(item: object, form: Mapping[str, object]) -> Tensor:
    if not isinstance(item, Tensor):
        raise TypeError(
            f"lazy_stack() takes {sorted(form)} only with tensors, but got a {type(item).__name__}."
        )
    return item


def _pieces(node: N, sizes: int | Sequence[int], dim: int) -> tuple[N, ...]:
    return _locked_like(split.split(node, sizes, dim), node)


def _locked_like(pieces: tuple[N, ...], origin: Node) -> tuple[N, ...]:
    return tuple([lock(piece) for piece in pieces]) if origin._locked_ else pieces


def _check_count(count: int) -> None:
    if count < 1:
        raise DimensionError(f"The number of pieces must be positive, but got {count}.")


def pad(
    tensordict: C,
    pad_size: Sequence[int],
    value: float = 0.0,
    inplace: bool = False,
    safe: bool = True,
) -> C:
    """Grow the batch dimensions of a container, as its `pad` method does."""
    if not isinstance(tensordict, Node):
        raise TypeError(f"pad() takes a container, but got a {type(tensordict).__name__}.")
    return CombineOps.pad(tensordict, pad_size, value, inplace, safe)


def pad_sequence(
    list_of_tensordicts: Sequence[C],
    pad_dim: int = 0,
    padding_value: float
    | Mapping[Any, float] = 0.0,  # Any: the key type of a Mapping is invariant.
    out: C | None = None,
    return_mask: bool | NestedKey = False,
    padding_side: Literal["left", "right"] = "right",
) -> C:
    """Pad each entry to its longest along one dimension, and stack the samples.

    Scalars are stacked as they are. `__post_init__` does not run on the result.

    Args:
        list_of_tensordicts: The samples, which have the same keys.
        pad_dim: The dimension of each entry to pad. If it is a batch dimension, the batch size
            grows too, and non-tensor entries hold None in the padding.
        padding_value: What fills the gaps. A mapping gives a value by key, and 0 for the rest.
        out: A container to write the result into.
        return_mask: The key, or True for "masks", of a nested container with a mask for each
            padded entry, true on data. A tensorclass must declare that field.
        padding_side: Where the padding goes.
    """
    left = ragged.pads_left(padding_side)
    if isinstance(padding_value, Mapping):
        padder = sequences.Padder(
            pad_dim, 0, {as_path(k): v for k, v in padding_value.items()}, left
        )
    else:
        padder = sequences.Padder(pad_dim, padding_value, {}, left)
    key = sequences.MASKS if return_mask is True else as_path(return_mask) if return_mask else None
    batch = sequences.pad_sequence(list_of_tensordicts, padder, key)
    if out is None:
        return batch
    rows.write(out, None, batch, rows.Missing.CREATE)
    return out


@overload
def unpad_sequence(
    padded: TensorDict, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> LazyStackedTensorDict: ...
@overload
def unpad_sequence(
    padded: C, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> C: ...
def unpad_sequence(
    padded: TensorCollection, mask: TensorCollection | Tensor | None = None, *, pad_dim: int = 0
) -> TensorCollection:
    """Undo `pad_sequence`: return a lazy stack of views of the samples, without their masks.

    Args:
        padded: The batch.
        mask: A mask for each padded entry, or one tensor of shape `[samples, length]` for all.
            By default it is the entry "masks".
        pad_dim: As given to `pad_sequence`.
    """
    return sequences.unpad_sequence(padded, mask, pad_dim)


def _join_entries(
    node: N,
    join: Callable[[list[Value], int], Value],
    keys: Sequence[NestedKey],
    out_key: NestedKey,
    dim: int,
    keep: bool,
) -> N:
    paths, target = [as_path(key) for key in keys], as_path(out_key)
    joined = join([walk.fetch(node, path) for path in paths], dim)
    plan: Plan = []
    for path in () if keep else dict.fromkeys(paths):
        if len(path) < len(target) and target[: len(path)] == path:
            raise KeyError(
                f"out_key {show_key(target)} lies in {show_key(path)}, which is removed."
            )
        if path != target:
            assign.plan_delete(plan, node, path)
    assign.plan_set(plan, node, target, joined, Route.SET)
    node._commit_(plan)
    return node


def _ordered(node: Node, order: bool | Sequence[NestedKey] | None) -> list[Tensor]:
    leaves = reduce.dense_tensors(node)
    if order is None or isinstance(order, bool):
        return [leaves[path] for path in (sorted(leaves, key=".".join) if order else leaves)]
    paths = [as_path(key) for key in order]
    if sorted(paths) != sorted(leaves):
        raise KeyMismatchError(
            f"sorted must list each of {[as_key(path) for path in leaves]} once, but got {order}."
        )
    return [leaves[path] for path in paths]
