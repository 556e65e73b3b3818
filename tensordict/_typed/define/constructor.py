"""What the `__init__` of a typed class does, be it generated or the user's own."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, TypeAlias

from torch import Tensor

from tensordict._core import build, locking
from tensordict._core.layout import as_device, as_names, as_shape, starts_with
from tensordict._core.node import Entry, Node, Route
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._tree import resize
from tensordict._tree.ingest import LayoutRequest
from tensordict._tree.write import assign, coerce
from tensordict._typed import attributes
from tensordict._typed.base import Typed
from tensordict._typed.schema import settle

Init: TypeAlias = Callable[..., None]

LAYOUT = {"batch_size": None, "device": None, "names": None, "lock": False}
"""The keyword arguments that follow the fields, and their defaults."""

USER_INIT = "_user_init_"

_set = object.__setattr__


class Marker(enum.Enum):
    """The defaults that stand for no value."""

    ABSENT = "<absent>"
    FACTORY = "<factory>"

    def __repr__(self) -> str:
        return self.value


ABSENT = Marker.ABSENT


class Constructor:
    """The body of the generated `__init__` of one class.

    Attributes:
        keys: The fields that it sets, in the order of declaration.
        init_vars: The `InitVar`s that it accepts.
        required: The arguments that have no default.
        direct: Whether a plain tensor needs nothing but the test of its shape.
    """

    absent = ABSENT

    def __init__(self, cls: type[Typed]) -> None:
        self.schema = schema = cls._schema_
        self.post_init = post_init = cls._post_init_
        self.keys = tuple(schema.fields)
        self.init_vars = tuple(schema.init_vars) if post_init is None or post_init.takes else ()
        needs_vars = post_init is not None and post_init.needs
        self.required = tuple(
            name
            for name, field in schema.arguments.items()
            if not field.optional and (name in schema.fields or needs_vars)
        )
        self.by_attribute = attributes.has_custom_setattr(cls) and not schema.options.frozen
        self.direct = not (self.by_attribute or schema.options.autocast)
        options = schema.options
        self.finishes = bool(post_init or options.strict or options.frozen or self.init_vars)

    def run(
        self,
        instance: Typed,
        values: tuple[Value, ...],
        unknown: Mapping[str, Value],
        batch_size: ShapeLike | None,
        device: DeviceLike | None,
        names: NamesLike,
        lock: bool,
    ) -> None:
        """Fill a new instance. `values` has an item for each field, and then for each `InitVar`."""
        if unknown:
            raise self.schema.unknown(next(iter(unknown)), others=LAYOUT)
        if instance._source_ is not None:
            return self._resume(instance, values, batch_size, device, names, lock)
        shape = as_shape(batch_size)
        entries: dict[str, Entry] = {}
        source = build.dense(
            entries,
            shape,
            None if device is None else as_device(device),
            None if names is None else as_names(names, len(shape)),
        )
        _set(instance, "_source_", source)
        direct = self.direct and device is None
        for key, value in zip(self.keys, values):  # noqa: B905  # The InitVars come last.
            if direct and (
                starts_with(value, shape)
                if type(value) is Tensor
                else isinstance(value, Typed) and _fits(source, key, value._source_)
            ):
                entries[key] = value
            else:
                self._store(instance, key, value, values)
        if self.finishes or lock:
            self._finish(instance, values, lock)
        return None

    def _store(self, instance: Typed, key: str, value: Value, values: tuple[Value, ...]) -> None:
        if value is ABSENT:
            field = self.schema.fields[key]
            if not field.optional:
                self._check_given(instance, values)
            if not instance._stores_default_(field):
                return
            value = field.initial(self.schema.options.strict)
            if value is None and not self.by_attribute:
                return
        if self.by_attribute:
            setattr(instance, key, value)
        elif instance._assigned_ is not None:
            instance._assign_field_(key, value)
        else:
            entry = instance._admit_(key, value, Route.SET)
            if entry is not None:
                instance._source_._bind_(key, entry)

    def _check_given(self, instance: Typed, values: tuple[Value, ...]) -> None:
        given = dict(zip(self.keys + self.init_vars, values, strict=True))
        missing = [name for name in self.required if given[name] is ABSENT]
        if not missing:
            return
        if not instance._is_tensorclass_:
            raise TypeError(f"{self.schema.name}() missing required field(s): {', '.join(missing)}")
        raise TypeError(
            f"{self.schema.name}.__init__() missing {len(missing)} required positional "
            f"argument{'s' * (len(missing) > 1)}: {', '.join([repr(name) for name in missing])}"
        )

    def _finish(self, instance: Typed, values: tuple[Value, ...], lock: bool) -> None:
        options = self.schema.options
        if options.strict:
            settle(type(instance))
            instance._check_entries_(as_stored=True)
        self._call_post_init(instance, values)
        if options.strict:
            instance._check_complete_()
        if lock or options.frozen:
            locking.lock(instance)

    def _call_post_init(self, instance: Typed, values: tuple[Value, ...]) -> None:
        if self.post_init is None:
            return
        if self.init_vars:
            self._check_given(instance, values)
        given = zip(self.init_vars, values[len(self.keys) :], strict=True)
        self.post_init.call(instance, {name: value for name, value in given if value is not ABSENT})

    def _resume(
        self,
        instance: Typed,
        values: tuple[Value, ...],
        batch_size: ShapeLike | None,
        device: DeviceLike | None,
        names: NamesLike,
        lock: bool,
    ) -> None:
        """Serve `super().__init__(...)`, whose instance exists already."""
        lay_out(instance, batch_size, device, names)
        for key, value in zip(self.keys, values):  # noqa: B905  # As in `run`.
            if value is not ABSENT or key not in instance._keys_():
                self._store(instance, key, value, values)
        self._call_post_init(instance, values)
        if lock:
            locking.lock(instance)

    def refuse_surplus(self, limit: int, surplus: tuple[Value, ...]) -> None:
        """Refuse a call with more positional arguments than `self` and `limit` others."""
        cause = TypeError("Pass batch_size, device, names and keyword-only fields by keyword.")
        raise TypeError(
            f"{self.schema.name}.__init__() takes {limit + 1} positional arguments but "
            f"{limit + 1 + len(surplus)} were given"
        ) from cause

    def run_mapping(
        self,
        instance: Typed,
        mapping: Mapping[Any, Value] | Node | None,  # Any: keys may be nested.
        non_blocking: bool | None,
        values: tuple[Value, ...],
        unknown: Mapping[str, Value],
        batch_size: ShapeLike | None,
        device: DeviceLike | None,
        names: NamesLike,
        lock: bool,
    ) -> None:
        """Serve the arguments that only a TypedTensorDict takes. Keywords add to the mapping."""
        if unknown:
            raise self.schema.unknown(next(iter(unknown)), others=LAYOUT)
        if isinstance(mapping, Node):
            names = mapping._names_ if names is None and batch_size is None else names
            batch_size = mapping._shape_ if batch_size is None else batch_size
            device = mapping._device_ if device is None else device
            mapping = mapping._read_all_()
        if not (mapping is None or isinstance(mapping, Mapping)):
            raise TypeError(
                f"{self.schema.name}() takes its fields by keyword, or one dict or container, but "
                f"got a {type(mapping).__name__}."
            )
        given = {k: v for k, v in zip(self.keys, values, strict=True) if v is not ABSENT}
        items = {**(mapping or {}), **given}
        if non_blocking and device is not None:
            items = coerce.sent_ahead(items, device)
        if mapping is None:
            values = tuple([items.get(key, ABSENT) for key in self.keys])
            return self.run(instance, values, unknown, batch_size, device, names, lock)
        source = instance._from_items_(items, LayoutRequest(None, None, device, batch_size, names))
        instance._warn_of_missing_(source)
        instance._adopt_(source)._take_in_(source, owned=True)
        if lock:
            locking.lock(instance)
        return None


def _fits(source: Node, key: str, store: Node) -> bool:
    """Bind the source of a typed child, which is quicker to examine, if it fits as it is."""
    if coerce.fit_child(source, key, store) is not store:
        return False
    source._bind_(key, store)
    return True


def lay_out(
    instance: Typed, batch_size: ShapeLike | None, device: DeviceLike | None, names: NamesLike
) -> None:
    """Give an instance that is being built the parts of a layout that were passed."""
    if batch_size is not None:
        resize.set_batch_size(instance, as_shape(batch_size))
    if device is not None:
        target = as_device(device)
        assign.overwrite(instance, instance._source_._map_(lambda t: t.to(target), True, target))
    if names is not None:
        resize.set_names(instance, as_names(names, len(instance._shape_)))


def inherited(cls: type[Typed]) -> Init:
    """Serve `init=False`: the `__init__` of the parent, after which new fields may stay unset."""
    parent: Init = next(vars(c)["__init__"] for c in cls.__mro__[1:] if "__init__" in vars(c))
    return around_custom(cls, parent)


def around_custom(cls: type[Typed], custom: Init) -> Init:
    """Make the instance before the user's `__init__` runs, and complete it afterwards."""
    signature = inspect.signature(custom)
    named = signature.parameters
    passed_on = tuple([name for name in LAYOUT if name in named or name in cls._schema_.fields])
    layout_names = tuple([name for name in LAYOUT if name not in cls._schema_.fields])
    # typeguard rewrites functions from their source, and so must find this one unwrapped.
    setattr(cls, USER_INIT, custom)

    @functools.wraps(custom)
    def __init__(self: Typed, /, *args: Value, **kwargs: Value) -> None:
        layout = {name: kwargs[name] for name in layout_names if name in kwargs}
        if layout:
            kwargs = {k: v for k, v in kwargs.items() if k not in LAYOUT or k in passed_on}
        outermost = self._source_ is None
        if outermost:
            _set(self, "_source_", build.dense({}, (), None, None))
            _set(self, "_assigned_", set())
        if layout:
            lay_out(self, layout.get("batch_size"), layout.get("device"), layout.get("names"))
        getattr(cls, USER_INIT)(self, *args, **kwargs)
        if outermost:
            _complete(self, bool(layout.get("lock")))

    added = [
        Parameter(n, Parameter.KEYWORD_ONLY, default=LAYOUT[n])
        for n in layout_names
        if n not in named
    ]
    parameters = sorted([*named.values(), *added], key=lambda parameter: parameter.kind)
    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]  # inspect reads it.
    return __init__


def _complete(instance: Typed, lock: bool) -> None:
    schema, assigned = instance._schema_, instance._assigned_ or set()
    store, insists = instance._source_, schema.options.init or schema.has_custom_init
    lock, store._locked_ = lock or store._locked_ or schema.options.frozen, False
    for name, field in schema.fields.items():
        if name in assigned or store._has_(name):
            continue
        if insists and not field.optional:
            raise TypeError(f"{schema.name}.__init__() did not set the required field {name!r}.")
        if field.has_default and field.default is not None and instance._stores_default_(field):
            instance._assign_field_(name, field.initial(schema.options.strict))
    _set(instance, "_assigned_", None)
    if schema.options.strict:
        settle(type(instance))
        if insists:
            instance._check_complete_()
        instance._check_entries_(as_stored=True)
    if lock:
        locking.lock(instance)
