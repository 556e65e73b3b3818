import dataclasses
from typing import Any, Literal, TypeAlias, TypeVar, dataclass_transform

from _tensordict_stubs.rebatching import Rebatching
from _tensordict_stubs.support import AnyBaseMeta, keyword
from tensordict._core.types import CastFilter, DeviceLike, NamesLike, ShapeLike
from tensordict._typed.tensorclass import TensorClassBase

_Class = TypeVar("_Class")
_Cast: TypeAlias = Literal["autocast", "nocast", "tensor_only"]
_Flag: TypeAlias = Literal["frozen", "shadow", "skip_post_init_on_rebuild", "strict"]

# Any flags, of which at most one chooses how values are cast.
_Flags: TypeAlias = (
    _Cast
    | _Flag
    | tuple[_Flag, ...]
    | tuple[_Cast, *tuple[_Flag, ...]]
    | tuple[_Flag, _Cast, *tuple[_Flag, ...]]
    | tuple[_Flag, _Flag, _Cast, *tuple[_Flag, ...]]
    | tuple[_Flag, _Flag, _Flag, _Cast, *tuple[_Flag, ...]]
    | tuple[*tuple[_Flag, ...], _Cast]
)

# A class that names this metaclass counts as neither frozen nor mutable, so its subclasses may be
# either. With the transform on the class itself, checkers would reject `frozen=True`.
@dataclass_transform(
    eq_default=False, field_specifiers=(dataclasses.field, dataclasses.Field, keyword)
)
class TensorClassMeta(AnyBaseMeta):
    # pyright checks class keywords against this, and ty against `__init_subclass__`.
    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        namespace: dict[str, Any],
        /,
        *,
        autocast: bool = ...,
        nocast: bool = ...,
        tensor_only: bool = ...,
        frozen: bool = ...,
        shadow: bool = ...,
        skip_post_init_on_rebuild: bool = ...,
        strict: bool = ...,
        kw_only: bool = ...,
        cast_filter: CastFilter | None = ...,
        init: bool = ...,
        eq: bool = ...,
        order: bool = ...,
        unsafe_hash: bool = ...,
        match_args: bool = ...,
        slots: bool = ...,
    ) -> TensorClassMeta: ...

class ReplaceableMembers(Rebatching, TensorClassBase):
    # A field of any type may take either name without `shadow`. The mypy plugin restores the
    # members' types where no field does.
    data: Any
    fields: Any

class TensorClass(ReplaceableMembers, metaclass=TensorClassMeta):
    """A dataclass of tensors that share their leading dimensions, and that acts like one tensor.

    Subclass it and annotate the fields. The constructor takes the fields, then the keywords
    `batch_size`, `device`, `names` and `lock`. Indexing, `to`, `reshape` and the other operations
    apply to every field and return the subclass.
    """

    __keyword_batch_size__: ShapeLike | None = keyword(
        alias="batch_size", default=None, kw_only=True
    )
    __keyword_device__: DeviceLike | None = keyword(alias="device", default=None, kw_only=True)
    __keyword_names__: NamesLike = keyword(alias="names", default=None, kw_only=True)
    __keyword_lock__: bool | None = keyword(alias="lock", default=None, kw_only=True)

    def __class_getitem__(cls: _Class, flags: _Flags, /) -> _Class:
        """Set class options, as in `TensorClass["frozen", "nocast"]`."""
    def __init_subclass__(
        cls,
        *,
        autocast: bool = ...,
        nocast: bool = ...,
        tensor_only: bool = ...,
        frozen: bool = ...,
        shadow: bool = ...,
        skip_post_init_on_rebuild: bool = ...,
        strict: bool = ...,
        kw_only: bool = ...,
        cast_filter: CastFilter | None = ...,
        init: bool = ...,
        eq: bool = ...,
        order: bool = ...,
        unsafe_hash: bool = ...,
        match_args: bool = ...,
        slots: bool = ...,
    ) -> None: ...
