import dataclasses
from typing import Any, Literal, TypeAlias, TypeVar, dataclass_transform

from _tensordict_stubs.rebatching import Rebatching
from _tensordict_stubs.support import AnyBaseMeta, keyword
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike
from tensordict._typed.typed_tensordict import TypedTensorDictBase

_Class = TypeVar("_Class")
_Flag: TypeAlias = Literal["frozen", "shadow", "strict", "autocast", "nocast", "tensor_only"]

@dataclass_transform(
    eq_default=False,
    kw_only_default=True,
    field_specifiers=(dataclasses.field, dataclasses.Field, keyword),
)
class TypedTensorDictMeta(AnyBaseMeta):
    # pyright checks class keywords against this, and ty against `__init_subclass__`.
    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        /,
        *,
        frozen: bool = ...,
        shadow: bool = ...,
        strict: bool = ...,
        autocast: bool = ...,
        nocast: bool = ...,
        tensor_only: bool = ...,
        kw_only: bool = ...,
        init: bool = ...,
        eq: bool = ...,
        order: bool = ...,
        unsafe_hash: bool = ...,
        match_args: bool = ...,
        slots: bool = ...,
    ) -> TypedTensorDictMeta: ...

class TypedTensorDict(Rebatching, TypedTensorDictBase, metaclass=TypedTensorDictMeta):
    """A tensordict with declared fields, which read both as attributes and by key.

    Subclass it and annotate the fields. The constructor takes the fields by keyword, along with
    `batch_size`, `device`, `names`, `non_blocking` and `lock`. It is a mapping, so `**state`
    passes the fields of one stage on to the next.
    """

    __keyword_batch_size__: ShapeLike | None = keyword(
        alias="batch_size", default=None, kw_only=True
    )
    __keyword_device__: DeviceLike | None = keyword(alias="device", default=None, kw_only=True)
    __keyword_names__: NamesLike = keyword(alias="names", default=None, kw_only=True)
    __keyword_non_blocking__: bool | None = keyword(
        alias="non_blocking", default=None, kw_only=True
    )
    __keyword_lock__: bool | None = keyword(alias="lock", default=None, kw_only=True)

    def __class_getitem__(cls: _Class, flags: _Flag | tuple[_Flag, ...], /) -> _Class:
        """Set class options, as in `TypedTensorDict["frozen", "shadow"]`."""
    def __init_subclass__(
        cls,
        *,
        frozen: bool = ...,
        shadow: bool = ...,
        strict: bool = ...,
        autocast: bool = ...,
        nocast: bool = ...,
        tensor_only: bool = ...,
        kw_only: bool = ...,
        init: bool = ...,
        eq: bool = ...,
        order: bool = ...,
        unsafe_hash: bool = ...,
        match_args: bool = ...,
        slots: bool = ...,
    ) -> None: ...
