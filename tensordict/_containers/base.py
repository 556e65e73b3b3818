"""`TensorDictBase`: a container that is also a mapping from keys to entries."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch

from tensordict._api.collection import TensorCollection
from tensordict._api.update import UpdateSource, read_rows
from tensordict._core.index import normalize
from tensordict._core.keys import NestedKey, unravel_key_to_tuple
from tensordict._core.types import Index, IsLeaf, Value
from tensordict._tree import walk
from tensordict._tree.linked import unwrap
from tensordict._tree.write import assign, rows

# Checkers see the mapping as a base. At run time it is only registered, which keeps the slow
# ABCMeta out of every isinstance check.
if TYPE_CHECKING:
    from _tensordict_stubs.adapters import ContainerAdapters

    class _Mapping(ContainerAdapters, MutableMapping[Any, Value]):  # Any: keys may be tuples.
        pass

else:
    _Mapping = object


class TensorDictBase(TensorCollection, _Mapping):
    """The base of the containers whose brackets take keys as well as indices.

    It is a `MutableMapping`, so `**td` works, but `len` and iteration go along the first batch
    dimension.
    """

    if TYPE_CHECKING:  # Only on a tensorclass may a field take this name.

        @property
        def data(self) -> Self:
            """Views of the tensors that autograd does not watch."""
            ...

        @data.setter
        def data(self, value: TensorCollection) -> None: ...

    if TYPE_CHECKING:
        # These differ from a mapping's. Unless a class below both repeats them, checkers report
        # the difference in each class of the user's that has a second base.
        def __eq__(self, other: object) -> Self: ...  # type: ignore[override]
        def clear(self) -> Self: ...  # type: ignore[override]
        def setdefault(self, key: NestedKey, default: Value, inplace: bool = False) -> Value: ...  # type: ignore[override]
        @overload
        def get(self, key: NestedKey, *, as_list: Literal[True]) -> list[torch.Tensor]: ...
        @overload
        def get(
            self,
            key: NestedKey,
            *,
            as_padded_tensor: Literal[True],
            padding_side: Literal["left", "right"] = "right",
            padding_value: float = 0.0,
        ) -> torch.Tensor: ...
        @overload
        def get(
            self,
            key: NestedKey,
            *,
            as_nested_tensor: Literal[True],
            layout: torch.layout | None = None,
        ) -> torch.Tensor: ...
        @overload
        def get(
            self,
            key: NestedKey,
            default: Value = None,
            *,
            as_list: bool = False,
            as_padded_tensor: bool = False,
            as_nested_tensor: bool = False,
            padding_side: Literal["left", "right"] = "right",
            padding_value: float = 0.0,
            layout: torch.layout | None = None,
        ) -> Value: ...
        def get(  # pyright: ignore[reportIncompatibleMethodOverride]  # As said above.
            self,
            key: NestedKey,
            default: Value = None,
            *,
            as_list: bool = False,
            as_padded_tensor: bool = False,
            as_nested_tensor: bool = False,
            padding_side: Literal["left", "right"] = "right",
            padding_value: float = 0.0,
            layout: torch.layout | None = None,
        ) -> Value: ...
        def update(  # type: ignore[override]
            self,
            input_dict_or_td: UpdateSource | None = None,
            clone: bool = False,
            inplace: bool = False,
            *,
            non_blocking: bool = False,
            keys_to_update: Sequence[NestedKey] | None = None,
            is_leaf: IsLeaf | None = None,
            update_batch_size: bool = False,
            ignore_lock: bool = False,
            **kwargs: Value,
        ) -> Self: ...

    if (
        not TYPE_CHECKING
    ):  # Programs written for PyPI's tensordict annotate with `TensorDict[K, V]`.
        __class_getitem__ = classmethod(GenericAlias)

    @overload
    def __getitem__(self, index: str | tuple[NestedKey, *tuple[NestedKey, ...]]) -> Value: ...
    @overload
    def __getitem__(self, index: Index) -> Self: ...
    @overload
    def __getitem__(self, index: NestedKey) -> Value: ...
    def __getitem__(self, index: NestedKey | Index) -> Value:
        """Return the entry at a key, without any wrapper, or the rows at an index."""
        path = unravel_key_to_tuple(index)
        if not path:
            return read_rows(self, index)  # type: ignore[arg-type]  # It is no key.
        holder = walk.holder_of(self, path)
        return unwrap(holder, path[-1], holder._read_(path[-1]))

    def __setitem__(self, index: NestedKey | Index, value: Value) -> None:
        """Store a value under a key, as `set` does, or write it into the rows at an index."""
        path = unravel_key_to_tuple(index)
        if path:
            assign.set_entry(self, path, value)
        else:
            rows.write(self, normalize(index, self._shape_), value, rows.Missing.CREATE)


MutableMapping.register(TensorDictBase)  # pyright: ignore[reportAttributeAccessIssue]  # typeshed hides ABCMeta here.
