"""`TensorDictBase`: a container that is also a mapping from keys to entries."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, Self, overload

from tensordict._algo import assign, walk
from tensordict._algo.linked import unwrap
from tensordict._core.keys import NestedKey, unravel_key_to_tuple
from tensordict._core.types import Index, Value
from tensordict._ops.collection import TensorCollection
from tensordict._ops.indexing import read_rows, write_rows

# Checkers see the mapping as a base. At run time it is only registered, which keeps the slow
# ABCMeta out of every isinstance check.
if TYPE_CHECKING:
    _Mapping = MutableMapping[Any, Value]  # Any: keys may be strings or tuples.
else:
    _Mapping = object


class TensorDictBase(TensorCollection, _Mapping):  # type: ignore[misc]  # Iteration yields rows, and several methods take more than a mapping's.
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
            write_rows(self, index, value)  # type: ignore[arg-type]  # It is no key.


MutableMapping.register(TensorDictBase)  # pyright: ignore[reportAttributeAccessIssue]  # typeshed hides ABCMeta here.
