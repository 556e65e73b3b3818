"""`promote`: from the class of one stage of a program to that of the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar, cast

from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core import build, errors
from tensordict._core.entries.stacked import every_key
from tensordict._core.node import Node, Route, unwrapped
from tensordict._core.types import Value
from tensordict._tree.write import coerce
from tensordict._typed.base import Typed
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.schema import Field, settle

if TYPE_CHECKING:
    from tensordict._typed.public import TensorClass, TypedTensorDict

T = TypeVar("T", bound="TensorClass | TypedTensorDict")


def promote(batch: TensorCollection, cls: type[T], /, **added: Value) -> T:
    """Return a batch as an instance of another class, with further fields.

    The result shares the tensors and nested containers of `batch`, which is left as it is, and has
    its batch size, names and device. Defaults fill the fields that neither gives, and
    `__post_init__` runs. A lazy stack stays one.

    Args:
        batch: Any container. Each of its keys must be a field of `cls`, so `exclude` the others.
        cls: A tensorclass or a `TypedTensorDict` class.
        **added: The new fields. They may also replace fields of `batch`.

    Raises:
        TypeError: If a field is missing or unknown, or does not suit a strict class.
    """
    if not (isinstance(cls, type) and issubclass(cls, Typed)) or cls._schema_.is_root:
        raise TypeError(f"promote() takes a class with fields second, but got {cls!r}.")
    if not isinstance(batch, Node) or batch._is_leaf_:
        raise TypeError(f"promote() takes a container first, but got a {type(batch).__name__}.")
    settle(cls)
    source, fields = _own_copy(unwrapped(batch)), cls._schema_.fields
    given = {*every_key(source), *added}
    if given != fields.keys():
        if not given <= fields.keys():
            raise _unknown(cls, source, added)
        absent = [field for name, field in fields.items() if name not in given]
        added = {**_defaults(batch, cls, absent), **added}
    is_direct = not cls._schema_.options.autocast
    for name, value in added.items():
        if is_direct and type(value) is Tensor and source._takes_(name, value):
            source._bind_(name, value)
        else:
            source._change_({name: cls._shell_(source)._admit_(name, value, Route.SET)})
    return cast("T", cls._take_in_(source))


def _own_copy(store: Node) -> Node:
    """A container with the same entries, to which others can be added."""
    entries = store._entries_
    if type(entries) is not dict:
        return coerce.shallow_copy(store)
    return build.dense(entries.copy(), store._shape_, store._device_, store._names_)


def _defaults(batch: Node, cls: type[Typed], absent: list[Field]) -> dict[str, Value]:
    """The values of the fields that have no entry and were not added."""
    values: dict[str, Value] = {}
    missing = []
    own = batch._schema_.fields if isinstance(batch, Typed) else {}
    for field in absent:
        before = own.get(field.name)
        if field.name in batch._unset_fields_() and field.hint.nullable:
            values[field.name] = None  # It reads as None, which no default is to replace.
        elif before is not None and before.has_default and not batch._stores_default_(before):  # type: ignore[attr-defined]  # It is typed.
            if before is not field:  # The batch reads as its own default, so keep that.
                values[field.name] = before.initial(own_copy=True)
        elif not field.optional:
            missing.append(field.name)
        elif field.has_default and cls._stores_default_(field):
            values[field.name] = field.initial(cls._schema_.options.strict)
    if missing:
        raise FieldTypeError(
            f"Cannot promote an instance of {type(batch).__name__} to {cls.__name__}, which also "
            f"requires {errors.listing(missing)}. Pass each as a keyword."
        )
    return values


def _unknown(cls: type[Typed], holder: Node, added: dict[str, Value]) -> Exception:
    schema = cls._schema_
    for name in added:
        if name not in schema.fields:
            return schema.unknown(name, "add")
    extra = [key for key in every_key(holder) if key not in schema.fields]
    return errors.UnknownFieldError(
        f"Cannot promote to {schema.name}, which has no fields for the keys "
        f"{errors.listing(extra)}.{schema.suggestion(extra[0])} To drop them, call exclude() first."
    )
