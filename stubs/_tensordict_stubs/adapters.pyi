"""The private members that TorchRL calls, which `tensordict._compat` adds when it is imported."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from tensordict._core.types import Index

# Any: they take and give whatever an entry may be.
class ContainerAdapters:
    @property
    def _lazy(self) -> bool: ...
    def _get_str(self, key: str, default: Any = ...) -> Any: ...
    def _set_str(
        self,
        key: str,
        value: Any,
        *,
        inplace: bool,
        validated: bool,
        ignore_lock: bool = False,
        non_blocking: bool = False,
    ) -> Self: ...
    def _fast_apply(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any: ...
    def _apply_nest(self, fn: Callable[..., Any], **options: Any) -> Any: ...
    def _get_sub_tensordict(self, idx: Index) -> Self: ...
    def _has_names(self) -> bool: ...
    def _stack_onto_(self, list_item: Sequence[Any], dim: int) -> Self: ...
