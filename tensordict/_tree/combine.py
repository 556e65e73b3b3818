"""Stacking and concatenating containers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensordict._core import build
from tensordict._core.entries import non_tensor
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.entries.kind import Column as Column
from tensordict._core.entries.stacked import is_unlike, stack_name
from tensordict._core.entries.unbatched import first_unbatched as first_unbatched
from tensordict._core.errors import DimensionError, KeyMismatchError, show_place
from tensordict._core.layout import as_dim
from tensordict._core.node import Entry, N, Node, entry_shape, kind_of, unwrapped
from tensordict._core.types import KeyPath, Shape
from tensordict._tree.nesting import check_depth, check_nesting
from tensordict._tree.split import unbind


def stack(nodes: Sequence[N], dim: int, lazy_if_needed: bool = False) -> N:
    """Stack along a new batch dimension. `lazy_if_needed` stacks unlike containers lazily."""
    dim = as_dim(dim, first_of(nodes, "stack")._shape_, 1)
    return _stack(list(nodes), dim, (), lazy_if_needed)  # type: ignore[return-value]  # It keeps the class.


def cat(nodes: Sequence[N], dim: int) -> N:
    """Concatenate along a batch dimension."""
    shape = first_of(nodes, "concatenate")._shape_
    if not shape:
        raise DimensionError(
            "Cannot concatenate containers with batch size []. To join single items use stack()."
        )
    dim = as_dim(dim, shape)
    return _cat(list(nodes), dim, ())  # type: ignore[return-value]  # It keeps the class.


def lazy_stack(
    nodes: Sequence[N],
    dim: int,
    name: str | None = None,
    strict: bool = False,
    checked: bool = True,
) -> N:
    """Stack without copying. Typed containers give their class around a lazy stack.

    The children of the members of another stack need not be `checked` for their depth again.
    """
    first = first_of(nodes, "stack")
    dim = as_dim(dim, first._shape_, 1)
    if first._is_leaf_:
        return stack(nodes, dim)
    if first._is_tensorclass_ or (
        first._source_ is not None and all(type(node) is type(first) for node in nodes)
    ):
        return nodes[0]._wrap_(lazy_stack(sources_of(list(nodes), ()), dim, name, strict, checked))
    shape = first._shape_
    for node in nodes:
        if not isinstance(node, Node) or node._is_leaf_ or node._shape_ != shape:
            _check_batch(first, node, strict)
        if checked and node._members_ is not None:  # Any other was checked when it was built.
            check_depth(node)
    return build.lazy(list(nodes), dim, name)  # type: ignore[return-value]  # It has the same interface.


def check_member(stacked: Node | None, first: Node, member: object, strict: bool = False) -> None:
    """Raise unless `member` may join `first` in a lazy stack, or in a new one if that is None."""
    node = _check_batch(first, member, strict)
    if stacked is not None:
        check_nesting(stacked, "member", node)
    elif node._members_ is not None:
        check_depth(node)


def _check_batch(first: Node, member: object, strict: bool) -> Node:
    if not isinstance(member, Node) or member._is_leaf_:
        raise TypeError(f"A lazy stack holds containers, but got a {type(member).__name__}.")
    if len(member._shape_) != len(first._shape_) or (strict and member._shape_ != first._shape_):
        raise _unlike_batches("stack", (), first, member)
    return member


def _stack(nodes: Column, dim: int, path: KeyPath, lazy_if_needed: bool) -> Node:
    first: Node = nodes[0]
    if first._source_ is not None:
        return _join_wrapped(
            nodes, path, lambda sources: _stack(sources, dim, path, lazy_if_needed)
        )
    shape, device, names = first._shape_, first._device_, first._names_
    batch = (*shape[:dim], len(nodes), *shape[dim:])
    if first._is_leaf_:
        return kind_of(first).stack(nodes, dim, batch, path)
    if first._members_ is not None and _alike_stacks(nodes):
        return _stack_members(nodes, dim, path, lazy_if_needed)
    kind = type(first)
    tables: list[Mapping[str, Entry]] = []
    if first._is_dense_:
        tables = [node._entries_ for node in nodes if type(node) is kind and node._shape_ == shape]
    if len(tables) != len(nodes):
        if lazy_if_needed and not all([_is_dense_like(node, shape) for node in nodes]):
            return lazy_stack([first, *nodes[1:]], dim)
        for node in nodes:
            if not isinstance(node, Node) or node._shape_ != shape:
                raise _unlike_batches("stack", path, first, node)
        if unlike := [node for node in nodes if is_unlike(node)]:
            return _stack_members(_as_stacks(nodes, unlike[0]), dim, path, lazy_if_needed)
        tables = [node._read_all_() for node in nodes]
    if device is not None and not all([node._device_ == device for node in nodes]):
        device = None
    if lazy_if_needed and not all([table.keys() == tables[0].keys() for table in tables]):
        return lazy_stack([first, *nodes[1:]], dim)
    entries: dict[str, Entry] = {}
    for key, column in _transposed(tables, path, "stack"):
        entry = column[0]
        if type(entry) is Tensor:
            try:  # Its kind explains a failure, and mends a result of another kind.
                entries[key] = joined = torch.stack(column, dim) if dim else torch.stack(column)
                if type(joined) is Tensor:
                    continue
            except (RuntimeError, TypeError):
                pass
        if lazy_if_needed and not all([_size_of(other) == _size_of(entry) for other in column]):
            return lazy_stack([first, *nodes[1:]], dim)
        if isinstance(entry, Node):
            entries[key] = _stack(column, dim, (*path, key), lazy_if_needed)
        else:
            entries[key] = kind_of(entry).stack(column, dim, batch, (*path, key))
    names = names and (*names[:dim], None, *names[dim:])
    return first._wrap_(build.dense(entries, batch, device, names))


def _stack_members(stacks: Column, dim: int, path: KeyPath, lazy_if_needed: bool) -> Node:
    own_dim = stacks[0]._stack_dim_
    members = [
        _stack(list(column), dim - (dim > own_dim), path, lazy_if_needed)
        for column in zip(*[stack._members_ for stack in stacks], strict=True)
    ]
    return build.lazy(members, own_dim + (dim <= own_dim), stack_name(stacks[0]))


def _cat(nodes: Column, dim: int, path: KeyPath) -> Node:
    first: Node = nodes[0]
    if first._source_ is not None:
        return _join_wrapped(nodes, path, lambda sources: _cat(sources, dim, path))
    if first._is_leaf_:
        return kind_of(first).cat(nodes, dim, first._shape_, path)
    if first._members_ is not None and _alike_stacks(nodes, dim != first._stack_dim_):
        return _cat_members(nodes, dim, path)
    shape, device = _total_along(nodes, dim, path)
    try:
        entries = _cat_entries([node._read_all_() for node in nodes], dim, shape, path)
    except RuntimeError:
        stacks = [node for node in nodes if node._members_ is not None]
        if not stacks:
            raise
        # What cannot be one tensor can still be a member.
        return _cat_members(_as_stacks(nodes, stacks[0]), dim, path)
    return first._wrap_(build.dense(entries, shape, device, first._names_))


def _cat_entries(
    tables: list[Mapping[str, Entry]], dim: int, shape: Shape, path: KeyPath
) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key, column in _transposed(tables, path):
        entry = column[0]
        if type(entry) is Tensor:
            try:  # As in `_stack`.
                entries[key] = joined = torch.cat(column, dim) if dim else torch.cat(column)
                if type(joined) is Tensor:
                    continue
            except (RuntimeError, TypeError):
                pass
        if isinstance(entry, Node):
            entries[key] = _cat(column, dim, (*path, key))
        else:
            entries[key] = kind_of(entry).cat(column, dim, shape, (*path, key))
    return entries


def _cat_members(stacks: Column, dim: int, path: KeyPath) -> Node:
    first: Node = stacks[0]
    ragged = any(-1 in stack._shape_ for stack in stacks)
    layout = None if ragged else _total_along(stacks, dim, path)
    own_dim, groups = first._stack_dim_, [stack._members_ for stack in stacks]
    if dim == own_dim:
        members = [member._map_(clone_tensor) for group in groups for member in group]
    else:
        columns = zip(*groups, strict=True)
        members = [_cat(list(column), dim - (dim > own_dim), path) for column in columns]
    result = build.lazy(members, own_dim, stack_name(first))
    if not members and layout is not None:
        result._set_layout_(*layout, first._names_)
    return result


def _as_stacks(nodes: Column, model: Node) -> list[Node]:
    """All containers as lazy stacks along the dimension that `model` lies along."""
    dim, name = model._stack_dim_, stack_name(model)
    stacks = [build.lazy(list(unbind(unwrapped(node), dim)), dim, name) for node in nodes]
    for node, stack in zip(nodes, stacks, strict=True):
        if not node._shape_[dim]:
            stack._set_layout_(node._shape_, node._device_, node._names_)
    return stacks


def _total_along(nodes: Column, dim: int, path: KeyPath) -> tuple[Shape, torch.device | None]:
    """The batch size and the device of a concatenation."""
    first: Node = nodes[0]
    usual, device = first._shape_, first._device_
    before, after = usual[:dim], usual[dim + 1 :]
    total = 0
    for node in nodes:
        shape = node._shape_ if isinstance(node, Node) else ()
        if shape != usual and (
            len(shape) <= dim or shape[:dim] != before or shape[dim + 1 :] != after
        ):
            raise _unlike_batches("concatenate", path, first, node)
        if device is not None and node._device_ != device:
            device = None
        total += shape[dim]
    return (*before, total, *after), device


def columns_of(nodes: Column, path: KeyPath) -> dict[str, Column]:
    """The entries of containers with the same keys, by key."""
    tables = [node._entries_ if node._is_dense_ else node._read_all_() for node in nodes]
    return dict(_transposed(tables, path))


def _transposed(
    tables: list[Mapping[str, Entry]], path: KeyPath, verb: str = ""
) -> Iterable[tuple[str, Column]]:
    first = tables[0]
    count = len(first)
    try:
        # With no key missing, equal totals mean that none is extra either.
        if sum(map(len, tables)) == count * len(tables):
            # Twice as fast, but not for many tables with few keys, and Dynamo cannot trace it.
            if count > (1 if len(tables) < 32 else 3) and not is_compiling():
                return zip(first, zip(*map(itemgetter(*first), tables)))  # noqa: B905  # Equal by construction.
            return [(key, [table[key] for table in tables]) for key in first]
    except KeyError:
        pass
    raise _unlike_keys(first, next(t for t in tables if t.keys() != first.keys()), path, verb)


def _join_wrapped(nodes: Column, path: KeyPath, join: Callable[[Column], Node]) -> Node:
    first: Node = nodes[0]
    try:
        joined = join(sources_of(nodes, path, fill=False))
    except KeyMismatchError:  # Comparing the keys beforehand would slow down every join.
        if not first._is_tensorclass_:
            raise
        joined = join(sources_of(nodes, path))
    return first._wrap_(joined)


def sources_of(nodes: Column, path: KeyPath, fill: bool = True) -> Column:
    """Unwrap containers that will be joined under the class of the first."""
    kind = type(nodes[0])
    sources = [node._source_ for node in nodes if type(node) is kind]
    if len(sources) == len(nodes):
        return _with_none_values(nodes, sources) if kind._is_tensorclass_ and fill else sources
    for node in nodes:
        if not isinstance(node, Node) or (
            kind._is_tensorclass_
            and node._is_tensorclass_
            and not (isinstance(node, kind) or issubclass(kind, type(node)))
        ):
            raise TypeError(
                f"Cannot join {kind.__name__} and {type(node).__name__}{show_place(path)}. Give "
                "them one class, or convert them with to_tensordict()."
            )
    return [node if node._source_ is None else node._source_ for node in nodes]


def _with_none_values(nodes: Column, sources: Column) -> Column:
    """Where a non-tensor field is None in some tensorclasses, make None their value."""
    keys = sources[0]._keys_()
    if all([source._keys_() == keys for source in sources]):
        return sources
    described = {k: source._describe_(k) for source in sources for k in source._keys_()}
    optional = [k for k, entry in described.items() if isinstance(entry, Node) and entry._is_leaf_]
    completed = []
    for node, source in zip(nodes, sources, strict=True):
        unset = [key for key in optional if key in node._unset_fields_()]
        if unset:
            nones = {key: non_tensor.single(None, source._shape_) for key in unset}
            entries = {**source._read_all_(), **nones}
            source = build.dense(entries, source._shape_, source._device_, source._names_)
        completed.append(source)
    return completed


def _is_dense_like(node: object, shape: Shape) -> bool:
    return isinstance(node, Node) and node._members_ is None and node._shape_ == shape


def _size_of(entry: Entry) -> Shape | None:
    """What must agree for a dense stack. Non-tensor values always join."""
    return None if isinstance(entry, Node) and entry._is_leaf_ else entry_shape(entry)


def _alike_stacks(nodes: Column, same_count: bool = True) -> bool:
    dim, count = nodes[0]._stack_dim_, len(nodes[0]._members_)
    return (count > 0 or not same_count) and all(
        isinstance(node, Node)
        and node._members_ is not None
        and node._stack_dim_ == dim
        and (not same_count or len(node._members_) == count)
        for node in nodes
    )


def first_of(nodes: Sequence[Node], verb: str) -> Node:
    """The first of the containers to join."""
    if len(nodes) == 0:
        raise DimensionError(f"Cannot {verb} an empty list of containers.")
    if not isinstance(nodes[0], Node):
        raise TypeError(f"Can only {verb} containers, but got a {type(nodes[0]).__name__}.")
    return nodes[0]


def _unlike_batches(verb: str, path: KeyPath, first: Node, other: object) -> Exception:
    if not isinstance(other, Node):
        return TypeError(
            f"Cannot {verb} a container and a {type(other).__name__}{show_place(path)}."
        )
    return DimensionError(
        f"Cannot {verb} containers{show_place(path)} with batch sizes {list(first._shape_)} and "
        f"{list(other._shape_)}."
        + (
            " Use cat(), pad_sequence() or lazy_stack()."
            if verb == "stack"
            else " Sizes of tensors must match in the other dimensions."
        )
    )


def _unlike_keys(
    first: Mapping[str, Entry], other: Mapping[str, Entry], path: KeyPath, verb: str
) -> KeyError:
    # TorchRL matches the first words, to fall back on a lazy stack.
    opening = "The sets of keys in the tensordicts to stack are exclusive. " * (verb == "stack")
    return KeyMismatchError(
        f"{opening}Cannot join containers with different keys{show_place(path)}: only some have "
        f"{sorted(set(first) ^ set(other))}. Set them everywhere, or use lazy_stack()."
    )
