"""Private members of containers that TorchRL and tdhook use, as thin adapters to ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensordict._api.apply import ApplyOps
from tensordict._api.collection import TensorCollection
from tensordict._compat import deprecated, module_pickles, nn
from tensordict._containers.dense import TensorDict
from tensordict._containers.lazy import LazyStackedTensorDict
from tensordict._containers.view import view_of
from tensordict._core import build, context
from tensordict._core.entries import non_tensor
from tensordict._core.entries.stacked import is_stack
from tensordict._core.index import normalize
from tensordict._core.layout import as_device, as_shape
from tensordict._core.node import Node
from tensordict._core.types import NO_DEFAULT, DeviceLike, Index, NamesLike, ShapeLike, Value
from tensordict._printing import summary
from tensordict._tree import combine, walk
from tensordict._tree.write import assign, rows
from tensordict._typed import tensorclass
from tensordict._typed.base import Typed
from tensordict._typed.define.builder import exempt_from_type_checks
from tensordict._typed.public import TensorClass, TypedTensorDict

_define_tensorclass = vars(tensorclass.TensorClass)["_define_"].__func__


def _get_str(self: TensorCollection, key: str, default: Value = NO_DEFAULT) -> Value:
    entry = self._entries_.get(key)
    if entry is not None:
        return entry
    return TensorCollection.get(self, key, default) if default is NO_DEFAULT else default


def _set_str(
    self: TensorCollection,
    key: str,
    value: Value,
    *,
    inplace: bool,
    validated: bool,
    ignore_lock: bool = False,
    non_blocking: bool = False,
) -> TensorCollection:
    if (
        validated
        and not inplace
        and type(self) is TensorDict
        and (ignore_lock or not self._locked_)
    ):
        if type(value) is Tensor:
            self._entries_[key] = value
            return self
        if isinstance(value, (Node, Tensor)):
            self._bind_(key, value)
            return self
    if ignore_lock:
        return TensorCollection.update(self, {key: value}, inplace=inplace, ignore_lock=True)
    return TensorCollection.set(self, key, value, bool(inplace), non_blocking=non_blocking)


def _fast_apply(
    self: TensorCollection,
    fn: Callable[..., Value],
    *others: TensorCollection,
    filter_empty: bool | None = False,
    **options: Value,
) -> Value:
    return ApplyOps.apply(self, fn, *others, filter_empty=filter_empty, **options)


def _apply_nest(self: TensorCollection, fn: Callable[..., Value], **options: Value) -> Value:
    return _fast_apply(self, fn, **{"filter_empty": None, **options})


def _consolidated(self: TensorCollection) -> dict[str, Value] | None:
    """The block of a consolidated container, and where in it each tensor lies."""
    tensors = walk.tensors(self) if TensorCollection.is_consolidated(self) else []
    if not tensors:
        return None
    metadata: dict[str, Value] = {}
    for path, leaf in walk.leaves(self).items():
        if isinstance(leaf, Tensor):
            level = functools.reduce(
                lambda above, key: above.setdefault(key, {}), path[:-1], metadata
            )
            start = int(leaf.storage_offset()) * leaf.itemsize
            place = (str(leaf.dtype), list(leaf.shape), start, start + leaf.nbytes, 0)
            level.setdefault("leaves", {})[path[-1]] = place
    block = tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
    return {"storage": block, "metadata": metadata}


def _has_names(self: Node) -> bool:
    return self._names_ is not None


def _get_sub_tensordict(self: Node, idx: Index) -> Node:
    return view_of(self, normalize(idx, self._shape_))


def _stack_onto_(self: Node, list_item: Sequence[Node], dim: int) -> Node:
    rows.write(self, None, combine.lazy_stack(list_item, dim), rows.Missing.CREATE)
    return self


def _new_unsafe(
    cls: type[TensorDict],
    /,
    source: Mapping[Any, Value] | None = None,  # Any: keys may be nested.
    batch_size: ShapeLike | None = None,
    device: DeviceLike | None = None,
    names: NamesLike = None,
    non_blocking: bool | None = None,
    lock: bool = False,
    **entries: Value,
) -> TensorDict:
    if cls is TensorDict and type(source) is dict and names is None and not (lock or entries):
        for key, value in source.items():
            if type(value) is not Tensor or type(key) is not str:
                break
        else:  # The caller vouches for the shapes and the device.
            return build.dense(source.copy(), as_shape(batch_size), as_device(device), None)  # type: ignore[return-value]  # It is that class.
    return cls(source, batch_size, device, names, non_blocking, lock, **entries)


def _from_tensordict(
    cls: type[Typed], tensordict: Node, non_tensordict: Mapping[str, Value] | None = None
) -> Typed:
    for key, value in (non_tensordict or {}).items():
        if value is not None:
            assign.set_entry(tensordict, (key,), non_tensor.single(value, ()))
    return cls._take_in_(tensordict, complete=False)


def _define_(cls: type[Typed], given: Mapping[str, Value]) -> None:
    _define_tensorclass(cls, given)
    # TorchRL's History swaps its storage by assigning `self.__dict__["_tensordict"]`.
    if cls.__module__ == "torchrl.data.llm.history":
        stored = property(
            lambda self: vars(self).get("_tensordict"),
            lambda self, source: vars(self).update(_tensordict=source),
        )
        setattr(cls, "_source_", stored)  # noqa: B010  Checkers know it as an attribute.


MEMBERS: dict[object, dict[str, object]] = {
    TensorCollection: {
        "_get_str": _get_str,
        "_set_str": _set_str,
        "_fast_apply": _fast_apply,
        "_apply_nest": _apply_nest,
        "_get_sub_tensordict": _get_sub_tensordict,
        "clear_refs_for_compile_": context.irreversible,
        "_consolidated": property(_consolidated),
        "_has_names": _has_names,
        "_stack_onto_": _stack_onto_,
        "_lazy": property(is_stack),
    },
    TensorDict: {"_new_unsafe": classmethod(_new_unsafe)},
    LazyStackedTensorDict: {
        "_has_exclusive_keys": property(lambda self: bool(summary.exclusive_keys(self)))
    },
    Typed: {
        "_from_tensordict": classmethod(_from_tensordict),
        "_tensordict": property(lambda self: self._source_),
    },
    tensorclass.TensorClass: {"_define_": classmethod(_define_)},
}


def install() -> None:
    """Add the adapters and the deprecated members to their classes and modules."""
    for table in (MEMBERS, nn.MEMBERS, module_pickles.MEMBERS, deprecated.MEMBERS):
        for owner, members in table.items():
            for name, member in members.items():
                setattr(owner, name, member)
    exempt_from_type_checks(TensorClass)
    exempt_from_type_checks(TypedTensorDict)
