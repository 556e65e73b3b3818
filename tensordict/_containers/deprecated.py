"""The deprecated members, as checkers see them. `_compat` adds them at run time.

They are declared on the two plain containers only, so that a field may still have such a name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor
from typing_extensions import deprecated

from tensordict._core.keys import NestedKey
from tensordict._core.types import CastFilter, PathLike, Value

if TYPE_CHECKING:

    class DeprecatedMembers:
        @deprecated("Use load_memmap_().")
        def load_(self, prefix: PathLike, *args: Value, **kwargs: Value) -> Self: ...
        @deprecated("Use apply() with torch.quantize_per_tensor.")
        def qint8(self, *, cast_filter: CastFilter | None = ...) -> Self: ...
        @deprecated("Use apply() with torch.quantize_per_tensor.")
        def qint32(self, *, cast_filter: CastFilter | None = ...) -> Self: ...
        @deprecated("Use apply() with torch.quantize_per_tensor.")
        def quint8(self, *, cast_filter: CastFilter | None = ...) -> Self: ...
        @deprecated("Use apply() with torch.quantize_per_tensor.")
        def quint4x2(self, *, cast_filter: CastFilter | None = ...) -> Self: ...

    class DeprecatedStackMembers(DeprecatedMembers):
        @deprecated("Use get(key, as_nested_tensor=True).")
        def get_nestedtensor(
            self, key: NestedKey, default: Value = ..., *, layout: torch.layout | None = None
        ) -> Value: ...
        @deprecated("Use keys().")
        def valid_keys(self, *args: Value, **kwargs: Value) -> Iterable[NestedKey]: ...
        @property
        @deprecated("Pass the hook to the constructor.")
        def hook_in(self) -> Callable[[Tensor], Tensor] | None: ...
        @property
        @deprecated("Pass the hook to the constructor.")
        def hook_out(self) -> Callable[[Tensor], Tensor] | None: ...

else:
    DeprecatedMembers = DeprecatedStackMembers = object
