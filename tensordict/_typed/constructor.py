"""The `__init__` of a typed class. Only its signature is generated, over one shared body."""

from __future__ import annotations

import enum
import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeAlias

from torch import Tensor

from tensordict._algo import assign, coerce, resize
from tensordict._algo.ingest import Wanted
from tensordict._containers.base import TensorDictBase
from tensordict._core import build, locking, transitions
from tensordict._core.layout import as_device, as_names, as_shape
from tensordict._core.node import Entry, Node, Route
from tensordict._core.types import DeviceLike, NamesLike, ShapeLike, Value
from tensordict._typed import attributes, hints
from tensordict._typed.base import Typed
from tensordict._typed.schema import Field, settle

Init: TypeAlias = Callable[..., None]

LAYOUT = {"batch_size": None, "device": None, "names": None, "lock": False}
"""The keyword arguments that follow the fields, and their defaults."""

USER_INIT = "_user_init_"

_set = object.__setattr__


class _Marker(enum.Enum):
    ABSENT = "<absent>"
    FACTORY = "<factory>"

    def __repr__(self) -> str:
        return self.value


ABSENT = _Marker.ABSENT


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
            raise self.schema.unknown(next(iter(unknown)))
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
            if direct and type(value) is Tensor and coerce.starts_with(value, shape):
                entries[key] = value
            elif direct and isinstance(value, Typed):
                source._bind_(key, coerce.fit_child(source, key, value))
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
        raise TypeError(
            f"{self.schema.name}.__init__() takes {limit + 1} positional arguments but "
            f"{limit + 1 + len(surplus)} were given"
        )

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
            raise self.schema.unknown(next(iter(unknown)))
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
        source = instance._from_items_(items, Wanted(None, None, device, batch_size, names))
        instance._warn_of_missing_(source)
        instance._adopt_(source)._take_in_(source, owned=True)
        if lock:
            locking.lock(instance)
        return None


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


def generate(cls: type[Typed], constructor: Constructor) -> Init:
    """Make an `__init__` whose parameters are the fields, for `help` and run-time checkers."""
    schema = cls._schema_
    stored = (*constructor.keys, *constructor.init_vars)
    accepted = [
        field
        for name, field in schema.arguments.items()
        if name in stored and (field.declared.init or not schema.options.strict)
    ]
    is_mapping = issubclass(cls, TensorDictBase)
    positional = [f for f in accepted if f.declared.init and not (f.declared.kw_only or is_mapping)]
    keywords = [field for field in accepted if field not in positional]
    options = {**LAYOUT, "non_blocking": None} if is_mapping else LAYOUT
    layout = {name: default for name, default in options.items() if name not in stored}
    init = _compile(
        cls, constructor, [f.name for f in positional], [f.name for f in keywords], layout
    )
    init.__annotations__ = {f.name: _annotation(cls, f) for f in accepted} | {"return": None}
    init.__signature__ = _signature(cls, positional, keywords, layout, init.__annotations__)  # type: ignore[attr-defined]  # inspect reads it.
    needs_vars = constructor.post_init is not None and constructor.post_init.needs
    in_order = [f.name for f in accepted if f.in_order and (needs_vars or f.name in schema.fields)]
    if is_mapping or schema.options.strict or in_order == [field.name for field in positional]:
        return init
    return _in_declared_order(
        init, constructor.required, in_order, [field.name for field in positional]
    )


def _compile(
    cls: type[Typed],
    constructor: Constructor,
    positional: Sequence[str],
    keywords: Sequence[str],
    layout: Mapping[str, object],
) -> Init:
    for name in (*positional, *keywords):
        if not name.isidentifier() or keyword.iskeyword(name):
            raise TypeError(f"{cls.__name__} cannot have a field named {name!r}.")
    stored = (*constructor.keys, *constructor.init_vars)
    # The body is found through the instance, as Dynamo cannot trace an object in a closure. A
    # subclass has a body of its own under another name, and reaches this one with `super()`.
    attribute = f"_constructor_{id(constructor):x}_"
    setattr(cls, attribute, constructor)
    found = f"_self_.{attribute}"
    values = "".join(
        f"{n}," if n in (*positional, *keywords) else f"{found}.absent," for n in stored
    )
    rest = f"({values}), _unknown_, " + ", ".join(n if n in layout else "None" for n in LAYOUT)
    parameters = [f"{name}=absent" for name in positional] + ["*_surplus_"]
    parameters += [f"{name}=absent" for name in keywords]
    parameters += [f"{name}={default}" for name, default in layout.items()]
    limit, first = len(positional), "_self_, /"
    body = f"{found}.run(_self_, {rest})"
    if issubclass(cls, TensorDictBase):
        limit, first = 1, "_self_, _mapping_=None, /"
        later = "non_blocking" if "non_blocking" in layout else "None"
        body += f" if _mapping_ is None and not {later}"
        body += f" else {found}.run_mapping(_self_, _mapping_, {later}, {rest})"
    text = (
        f"def __init__({first}, {', '.join(parameters)}, **_unknown_):\n"
        f"    if _surplus_: {found}.refuse_surplus({limit}, _surplus_)\n"
        f"    {body}"
    )
    # In the module of the class, where a run-time checker looks up the names in annotations.
    scope: dict[str, Any] = {"absent": ABSENT}  # Any: it receives the function too.
    exec(text, getattr(sys.modules.get(cls.__module__), "__dict__", {}), scope)
    init: Init = scope["__init__"]
    init.__qualname__, init.__module__ = f"{cls.__qualname__}.__init__", cls.__module__
    return init


def _annotation(cls: type[Typed], field: Field) -> hints.Annotation:
    """The annotation of a parameter: that of its field, in a form that any checker resolves."""
    written = field.declared.type
    if field.name in cls._schema_.init_vars:
        return Any if isinstance(written, str) else getattr(written, "type", Any)
    if field.hint.per_row:
        return Any  # Lists and single values are taken too.
    if field.problem:
        return written if field.owner.__module__ == cls.__module__ else Any
    return hints.unqualified(field.hint.annotation)


def _signature(
    cls: type[Typed],
    positional: Sequence[Field],
    keywords: Sequence[Field],
    layout: Mapping[str, object],
    annotations: Mapping[str, hints.Annotation],
) -> inspect.Signature:
    taken = cls._schema_.arguments
    parameters = [Parameter("_self_" if "self" in taken else "self", Parameter.POSITIONAL_ONLY)]
    if issubclass(cls, TensorDictBase):
        name = "_source_" if "source" in taken else "source"
        parameters.append(Parameter(name, Parameter.POSITIONAL_ONLY, default=None))
    for field in (*positional, *[field for field in keywords if field.declared.init]):
        kind = Parameter.POSITIONAL_OR_KEYWORD if field in positional else Parameter.KEYWORD_ONLY
        default = (
            field.default if field.has_default else ABSENT if field.optional else Parameter.empty
        )
        default = default if field.factory is None else _Marker.FACTORY
        if (
            field in positional
            and default is Parameter.empty
            and parameters[-1].default is not default
        ):
            raise TypeError(f"non-default argument {field.name!r} follows default argument")
        parameters.append(
            Parameter(field.name, kind, default=default, annotation=annotations[field.name])
        )
    parameters += [Parameter(n, Parameter.KEYWORD_ONLY, default=d) for n, d in layout.items()]
    return inspect.Signature(parameters, return_annotation=None)


def _in_declared_order(
    init: Init, required: tuple[str, ...], declared: list[str], signed: list[str]
) -> Init:
    """Give positional arguments to the fields as they are declared, if that makes a valid call."""

    def suits(order: list[str], count: int, keywords: Mapping[str, Value]) -> bool:
        taken = order[:count]
        return (
            count <= len(order)
            and not any([name in keywords for name in taken])
            and all([name in taken or name in keywords for name in required])
        )

    @functools.wraps(init)
    def __init__(self: Typed, /, *args: Value, **kwargs: Value) -> None:
        count = len(args)
        if not suits(declared, count, kwargs):
            return init(self, *args, **kwargs)
        if declared[:count] != signed[:count]:
            transitions.positional_order(type(self).__name__, declared[:count])
        return init(self, **dict(zip(declared[:count], args, strict=True)), **kwargs)

    return __init__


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
        layout = {name: kwargs.get(name) if name in layout_names else None for name in LAYOUT}
        own = {k: v for k, v in kwargs.items() if k not in LAYOUT or k in passed_on}
        outermost = self._source_ is None
        if outermost:
            _set(self, "_source_", build.dense({}, (), None, None))
            _set(self, "_assigned_", set())
        lay_out(self, layout["batch_size"], layout["device"], layout["names"])
        getattr(cls, USER_INIT)(self, *args, **own)
        if outermost:
            _complete(self, bool(layout["lock"]))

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
    store = instance._source_
    lock, store._locked_ = lock or store._locked_ or schema.options.frozen, False
    for name, field in schema.fields.items():
        if name in assigned or name in instance._keys_():
            continue
        if not field.optional:
            raise TypeError(f"{schema.name}.__init__() did not set the required field {name!r}.")
        if field.has_default and field.default is not None and instance._stores_default_(field):
            instance._assign_field_(name, field.initial(schema.options.strict))
    _set(instance, "_assigned_", None)
    if schema.options.strict:
        settle(type(instance))
        instance._check_complete_()
        instance._check_entries_(as_stored=True)
    if lock:
        locking.lock(instance)
