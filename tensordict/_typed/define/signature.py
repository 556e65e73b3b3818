"""The function that stands in a class as its generated `__init__`.

It has a real parameter for each field, which run-time checkers need, and passes them all to a
`Constructor`. Classes with the same arrangement of parameters share one compiled template.
"""

from __future__ import annotations

import functools
import keyword
import linecache
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from tensordict._containers.base import TensorDictBase
from tensordict._core import deprecations
from tensordict._core.types import Value
from tensordict._typed import hints
from tensordict._typed.base import Typed
from tensordict._typed.define.constructor import ABSENT, LAYOUT, Constructor, Init, Marker
from tensordict._typed.schema import Field, module_of

_BODY = "_constructor_"
_MAPPING_LAYOUT = {**LAYOUT, "non_blocking": None}


def generate(cls: type[Typed]) -> Init:
    """Make the `__init__` of a class."""
    schema, constructor = cls._schema_, Constructor(cls)
    strict, is_mapping = schema.options.strict, issubclass(cls, TensorDictBase)
    stored = constructor.keys + constructor.init_vars
    accepted = [
        field
        for name, field in schema.arguments.items()
        if name in stored and (field.declared.init or not strict)
    ]
    by_keyword = is_mapping and _takes_mapping(cls)
    positional = [
        f.name for f in accepted if f.declared.init and not (f.declared.kw_only or by_keyword)
    ]
    keywords = [field.name for field in accepted if field.name not in positional]
    every_option = _MAPPING_LAYOUT if is_mapping else LAYOUT
    layout = {name: default for name, default in every_option.items() if name not in stored}
    init = _function(cls, constructor, positional, keywords, layout)
    shown = _shown(cls, positional, keywords, layout, init.__code__.co_filename)
    annotations = {field.name: _annotation(cls, field) for field in accepted} | {"return": None}
    init.__annotations__ = shown.__annotations__ = annotations
    init.__wrapped__ = shown  # type: ignore[attr-defined]  # inspect reads it.
    if is_mapping or strict:
        return init
    needs_vars = constructor.post_init is not None and constructor.post_init.needs
    in_order = [f.name for f in accepted if f.in_order and (needs_vars or f.name in schema.fields)]
    return (
        init
        if in_order == positional
        else _in_declared_order(init, constructor.required, in_order, positional)
    )


def _takes_mapping(cls: type[Typed]) -> bool:
    """Whether the first place is that of a mapping, as it is unless a class has `kw_only=False`."""
    schemas = [vars(base)["_schema_"] for base in cls.__mro__ if "_schema_" in vars(base)]
    return issubclass(cls, TensorDictBase) and all(s.is_root or s.options.kw_only for s in schemas)


def _function(
    cls: type[Typed],
    constructor: Constructor,
    positional: list[str],
    keywords: list[str],
    layout: Mapping[str, object],
) -> FunctionType:
    """Every parameter is optional, and any other is taken, so that the body can word the errors."""
    stored = constructor.keys + constructor.init_vars
    for name in stored:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise TypeError(f"{cls.__name__} cannot have a field named {name!r}.")
    template, source = _template(
        len(stored),
        tuple(map(stored.index, positional)),
        tuple(map(stored.index, keywords)),
        tuple(layout),
        issubclass(cls, TensorDictBase),
        _takes_mapping(cls),
    )
    # The body is found through the instance, as Dynamo cannot trace an object in a closure. A
    # subclass has a body of its own under another name, and reaches this one with `super()`.
    attribute = f"_constructor_{id(constructor):x}_"
    setattr(cls, attribute, constructor)
    code = template.replace(
        co_varnames=tuple(
            [stored[int(n[1:])] if n[1:].isdigit() else n for n in template.co_varnames]
        ),
        co_names=tuple([attribute if name == _BODY else name for name in template.co_names]),
        co_qualname=f"{cls.__qualname__}.__init__",
        co_filename=_publish(cls, source.format(*stored)),
    )
    defaults = (None,) * (code.co_posonlyargcount - 1) + (ABSENT,) * len(positional)
    # In the module of the class, where a run-time checker looks up the names in annotations.
    function = FunctionType(code, module_of(cls), None, defaults)
    function.__kwdefaults__ = {**dict.fromkeys(keywords, ABSENT), **layout}
    function.__module__ = cls.__module__
    return function


@functools.cache
def _template(
    count: int,
    positional: tuple[int, ...],
    keywords: tuple[int, ...],
    layout: tuple[str, ...],
    is_mapping: bool,
    takes_mapping: bool,
) -> tuple[CodeType, str]:
    """The code of an `__init__` whose fields are `_0`, `_1`, ..., and its source with `{0}`, `{1}`.

    No line that can fail names a field, so the columns in a traceback suit any names.
    """
    body, taken = f"_self_.{_BODY}", positional + keywords
    parameters = [
        "_self_, _mapping_, /" if takes_mapping else "_self_, /",
        *[f"{{{at}}}" for at in positional],
        "*_surplus_",
        *[f"{{{at}}}" for at in keywords],
        *layout,
        "**_unknown_",
    ]
    values = "".join(f"{{{at}}}, " if at in taken else f"{body}.absent, " for at in range(count))
    rest = "_values_, _unknown_, " + ", ".join(n if n in layout else "None" for n in LAYOUT)
    lines = [
        f"def __init__({', '.join(parameters)}):",
        "    if _surplus_:",
        f"        {body}.refuse_surplus({1 if takes_mapping else len(positional)}, _surplus_)",
        f"    _values_ = ({values})",
    ]
    if is_mapping:
        mapping = "_mapping_" if takes_mapping else "None"
        later = "non_blocking" if "non_blocking" in layout else "None"
        lines += [
            f"    if {mapping} is not None or {later}:",
            f"        return {body}.run_mapping(_self_, {mapping}, {later}, {rest})",
        ]
    source = "\n".join([*lines, f"    {body}.run(_self_, {rest})", ""])
    scope: dict[str, Any] = {}  # Any: it receives the function.
    exec(source.format(*[f"_{at}" for at in range(count)]), scope)
    return scope["__init__"].__code__, source


def _publish(cls: type, source: str) -> str:
    """Put source text where tracebacks and debuggers find it, and return its file name."""
    lines, number = source.splitlines(keepends=True), 1
    while True:  # A class may be defined again with other fields, as in a notebook.
        suffix = f" #{number}" if number > 1 else ""
        filename = f"<generated __init__ of {cls.__module__}.{cls.__qualname__}{suffix}>"
        # Without a time of modification, `linecache` never drops an entry as stale.
        entry = (len(source), None, lines, filename)
        if linecache.cache.setdefault(filename, entry) == entry:
            return filename
        number += 1


def _nothing() -> None:
    pass


def _shown(
    cls: type[Typed],
    positional: list[str],
    keywords: list[str],
    layout: Mapping[str, object],
    filename: str,
) -> FunctionType:
    """An empty function with the signature for `help` to show. An `inspect.Signature` is slow."""
    fields = cls._schema_.arguments
    first = ["_self_" if "self" in fields else "self"]
    defaults: list[Value] = []
    if _takes_mapping(cls):
        first.append("_source_" if "source" in fields else "source")
        defaults.append(None)
    for name in positional:
        if fields[name].optional:
            defaults.append(_default(fields[name]))
        elif defaults:
            raise TypeError(f"non-default argument {name!r} follows default argument")
    keywords = [name for name in keywords if fields[name].declared.init]
    names = (*first, *positional, *keywords, *layout)
    code = _nothing.__code__.replace(
        co_posonlyargcount=len(first),
        co_argcount=len(first) + len(positional),
        co_kwonlyargcount=len(keywords) + len(layout),
        co_nlocals=len(names),
        co_varnames=names,
        co_filename=filename,
        co_firstlineno=1,
        co_qualname=f"{cls.__qualname__}.__init__",
    )
    function = FunctionType(code, module_of(cls), "__init__", tuple(defaults))
    optional = {name: _default(fields[name]) for name in keywords if fields[name].optional}
    function.__kwdefaults__ = {**optional, **layout}
    return function


def _default(field: Field) -> Value:
    if field.factory is not None:
        return Marker.FACTORY
    return field.default if field.has_default else ABSENT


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
            deprecations.positional_order(type(self).__name__, declared[:count])
        return init(self, **dict(zip(declared[:count], args, strict=True)), **kwargs)

    __init__.__annotations__ = init.__annotations__  # From Python 3.14 on, `wraps` does not.
    return __init__
