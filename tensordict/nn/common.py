"""Modules that wrap a callable: over tensors, over a container, or another module."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from tensordict._api.collection import TensorCollection
from tensordict._core import deprecations
from tensordict._core.keys import NestedKey
from tensordict._core.node import Node
from tensordict._core.types import NO_DEFAULT, Value
from tensordict._torch.modules import buffers_of, children_of, parameters_of
from tensordict._tree.write import assign
from tensordict.nn import _entries
from tensordict.nn._base import C, TensorDictModuleBase
from tensordict.nn._dispatch import dispatch, dispatched
from tensordict.nn._entries import (
    IGNORED,
    Inplace,
    KeyList,
    Keys,
    key_list,
    new_destination,
    read,
    read_all,
    write,
)
from tensordict.nn._switches import SKIP_EXISTING, can_skip

__all__ = [
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictModuleWrapper",
    "WrapModule",
    "as_tensordict_module",
    "dispatch",
]


class TensorDictModule(TensorDictModuleBase):
    """Feed entries of a container to a callable, and store what it returns.

    Public attributes that the wrapper lacks are looked up on the callable.

    Args:
        module: Returns one value, a tuple with one for each output key, or a dict or container
            that has all the output keys.
        in_keys: The keys of its positional arguments, or a dict from its keywords to keys.
        out_keys: Where its results go. A result at `"_"` is dropped.
        out_to_in_map: False if the dict `in_keys` leads from keys to keywords instead.
        inplace: True writes into the input, False into a new `TensorDict` without batch
            dimensions, and `"empty"` into an empty container like the input.
        method: The method of `module` to call, if not the module itself.
        method_kwargs: Further keywords for every call.
        strict: Whether a missing input raises at once. Otherwise None is passed for it, and it
            is reported only if the call fails.
        get_kwargs: Options of `get` for reading the inputs, such as `as_padded_tensor`.
    """

    in_keys: KeyList
    out_keys: KeyList
    module: Any  # Any callable, whose own attributes users read back.
    inplace: Inplace
    method: str | None
    method_kwargs: dict[str, Value]
    strict: bool

    def __init__(
        self,
        module: Callable[..., Value],
        in_keys: Keys | Mapping[str, NestedKey] | Mapping[NestedKey, str],
        out_keys: Keys,
        *,
        out_to_in_map: bool | None = None,
        inplace: Inplace = True,
        method: str | None = None,
        method_kwargs: Mapping[str, Value] | None = None,
        strict: bool = False,
        get_kwargs: Mapping[str, Value] | None = None,
    ) -> None:
        super().__init__()
        target = module if method is None else getattr(module, method, None)
        if not callable(target) or isinstance(target, type):
            found = repr(module) if method is None else f"{type(module).__name__}.{method}"
            raise ValueError(f"Expected a module instance or a function, but {found} is neither.")
        _entries.check_inplace(inplace)
        self._keywords_, self.in_keys = _parse_in_keys(in_keys, out_to_in_map)
        # Both, as a subclass may have replaced the property.
        self.out_keys = self._out_keys = key_list(out_keys, "out_keys")
        self.module = module
        self.inplace = inplace
        self.method = method
        self.method_kwargs = dict(method_kwargs or {})
        self.strict = strict
        self._get_kwargs_ = dict(get_kwargs or {})

    @dispatched
    def forward(
        self, tensordict: Node, *args: Value, tensordict_out: Node | None = None, **kwargs: Value
    ) -> Node:
        """Run the callable. `tensordict_out` receives the outputs, and `kwargs` are passed on."""
        # Written flat, as each further call would add a twentieth to a small module's time.
        if args:
            raise ValueError(
                f"{self._describe_()} got {len(args)} positional argument(s) too many. Pass "
                "tensordict_out, and arguments of the wrapped module, by keyword."
            )
        in_keys, skip = self.in_keys, SKIP_EXISTING.get()
        if skip and can_skip(skip, tensordict, in_keys, self.out_keys):
            return tensordict
        if self.strict or self._get_kwargs_:
            inputs = self._read_with_options_(tensordict)
        else:
            inputs = read_all(tensordict, in_keys, None)
        function = children_of(self).get("module")
        adapted = self.method or self.method_kwargs or self._keywords_
        try:
            if function is None or kwargs or adapted:
                result = self._call_with_options_(inputs, kwargs)
            else:
                result = function(*inputs)
            keys = self._all_out_keys_ or self._out_keys
            single = type(result) is Tensor and len(keys) == 1
            outputs = (result,) if single else _one_for_each(keys, result)
        except Exception as error:
            if not is_compiling():
                self._require_inputs_(tensordict, error)
                error.add_note(f"Raised in {self._describe_()}.")
            raise
        if tensordict_out is None:
            inplace = self.inplace
            tensordict_out = tensordict if inplace is True else new_destination(tensordict, inplace)
        write(tensordict_out, keys, outputs)
        return tensordict_out

    def _read_with_options_(self, tensordict: Any) -> list[Value]:  # Any: it has `get`.
        if self.strict:
            self._require_inputs_(tensordict)
        if not self._get_kwargs_:
            return read_all(tensordict, self.in_keys, None)
        options = self._get_kwargs_
        return [TensorCollection.get(tensordict, key, None, **options) for key in self.in_keys]

    def _call_with_options_(self, inputs: list[Value], kwargs: dict[str, Value]) -> Value:
        function = self.module if self.method is None else getattr(self.module, self.method)
        if self.method_kwargs:
            kwargs = {**self.method_kwargs, **kwargs}
        if self._keywords_ is None:
            return function(*inputs, **kwargs)
        return function(**dict(zip(self._keywords_, inputs, strict=True)), **kwargs)

    def _require_inputs_(self, tensordict: Node, cause: Exception | None = None) -> None:
        missing = _entries.absent(tensordict, self.in_keys)
        if missing:
            message = _entries.missing_inputs(self._describe_(), tensordict, missing)
            failure = f" Given None instead, it raised {type(cause).__name__}." if cause else ""
            raise KeyError(message + failure) from cause

    def _describe_(self) -> str:
        inner = getattr(self.module, "__name__", type(self.module).__name__)
        return f"{_entries.describe(self, self.in_keys, self.out_keys)} around {inner}"

    def _repr_fields_(self) -> dict[str, object]:
        return {"module": self.module, **super()._repr_fields_()}

    def __getattr__(self, name: str) -> Any:  # Any: whatever the callable has.
        return _own_or_wrapped(self, name, "module")


def _parse_in_keys(
    in_keys: Keys | Mapping[Any, NestedKey], out_to_in_map: bool | None
) -> tuple[list[str] | None, list[NestedKey]]:
    """The keywords of the inputs, if they are passed so, and their keys."""
    keywords = None
    if isinstance(in_keys, Mapping):
        sides: list[list[Value]] = [list(in_keys), list(in_keys.values())]
        names, keys = sides[::-1] if out_to_in_map is False else sides
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"Keywords must be strings, but got {names}. Check out_to_in_map.")
        keywords, in_keys = names, keys
    elif out_to_in_map is not None:
        deprecations.warn(UserWarning, "out_to_in_map needs a dict as in_keys. Remove it.")
    parsed = key_list(in_keys, "in_keys")
    if IGNORED in parsed:
        deprecations.warn(UserWarning, "No module writes the key '_'. Give this input another key.")
    return keywords, parsed


def _one_for_each(keys: Sequence[NestedKey], result: Value) -> Sequence[Value]:
    """Deal out what a callable returned."""
    values: Sequence[Value]
    if isinstance(result, tuple):
        values = result
    elif result is None:
        values = ()
    elif isinstance(result, Node) and result._is_tensorclass_ and len(keys) == 1:
        values = (result,)  # Even if it has a field of that name.
    else:
        values = _by_key(result, keys) or (result,)
    if len(values) != len(keys):
        raise RuntimeError(
            f"The wrapped module returned {len(values)} value(s) for the {len(keys)} out_keys "
            f"{keys}. Return a tuple with one value for each, and use the key '_' to drop one."
        )
    return values


def _by_key(result: object, keys: Sequence[NestedKey]) -> list[Value] | None:
    """The values that a dict or container has at `keys`, unless it lacks any."""
    values = [None if key == IGNORED else _look_up(result, key) for key in keys]
    complete = all(value is not NO_DEFAULT for value in values)
    return values if complete and any(key != IGNORED for key in keys) else None


def _look_up(result: object, key: NestedKey) -> Value:
    if isinstance(result, Node):
        return NO_DEFAULT if _entries.absent(result, [key]) else read(result, key)
    if not isinstance(result, Mapping):
        return NO_DEFAULT
    if key in result or isinstance(key, str):
        return result.get(key, NO_DEFAULT)
    return _look_up(result.get(key[0]), key[1] if len(key) == 2 else key[1:])


def _own_or_wrapped(module: nn.Module, name: str, wrapped: str) -> Value:
    """An attribute that ordinary lookup missed: a registered one, or that of the wrapped object."""
    if name.startswith("_"):  # Such as torch's own stores, before `__init__` has made them.
        return nn.Module.__getattr__(module, name)
    children = children_of(module) if "training" in module.__dict__ else {}
    if name in children:
        return children[name]
    inner = children[wrapped] if wrapped in children else module.__dict__.get(wrapped)
    registered = inner is not None and (name in parameters_of(module) or name in buffers_of(module))
    if inner is None or registered or not hasattr(inner, name):
        return nn.Module.__getattr__(module, name)
    return getattr(inner, name)


class TensorDictModuleWrapper(TensorDictModuleBase):
    """Stands in for `td_module`, with its keys and attributes. Subclass it to change a method."""

    td_module: TensorDictModuleBase

    def __init__(self, td_module: TensorDictModuleBase) -> None:
        super().__init__()
        self.td_module = td_module

    def forward(self, *args: Value, **kwargs: Value) -> Value:
        """Call the wrapped module."""
        result = self.td_module(*args, **kwargs)
        if self._all_out_keys_ is None or not isinstance(result, tuple):
            return result
        written = [key for key in self._all_out_keys_ if key != IGNORED]
        selected = [result[written.index(key)] for key in self.out_keys]
        return selected[0] if len(selected) == 1 else tuple(selected)

    def __getattr__(self, name: str) -> Any:  # Any: whatever the wrapped module has.
        return _own_or_wrapped(self, name, "td_module")


class WrapModule(TensorDictModuleBase):
    """Make a module of a function from container to container.

    Args:
        func: The function.
        inplace: Whether its result is merged into the input, which is then returned.
        in_keys: What it reads. They inform a sequence, and are not checked.
        out_keys: What it writes, likewise.
    """

    in_keys: KeyList
    out_keys: KeyList
    func: Callable[..., Value]
    inplace: bool

    def __init__(
        self,
        func: Callable[..., Value],
        *,
        inplace: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__()
        if not callable(func):
            raise TypeError(f"Expected a module or a function, but got a {type(func).__name__}.")
        self.func = func
        self.inplace = inplace
        self.in_keys = key_list(in_keys or [], "in_keys")
        self.out_keys = key_list(out_keys or [], "out_keys")

    def forward(self, data: C) -> C:
        """Call the function."""
        result: C = self.func(data)
        if not self.inplace or result is data:
            return result
        assign.Update().run(data, result)
        return data


class as_tensordict_module:
    """Decorate a function or method over tensors, so that it acts as a `TensorDictModule`."""

    def __init__(self, *, in_keys: Keys, out_keys: Keys) -> None:
        self.in_keys: list[NestedKey] = key_list(in_keys, "in_keys")
        self.out_keys: list[NestedKey] = key_list(out_keys, "out_keys")

    def __call__(self, func: Callable[..., Value]) -> Callable[..., Value]:
        """Wrap the function."""
        bound = 1 if list(inspect.signature(func).parameters)[:1] in (["self"], ["cls"]) else 0

        @functools.wraps(func)
        def call(*inputs: Value, _owner_: tuple[object, ...], **kwargs: Value) -> Value:
            return func(*_owner_, *inputs, **kwargs)

        # Built now, as Dynamo could not build it during a first call.
        module = TensorDictModule(call, self.in_keys, self.out_keys)

        @functools.wraps(func)
        def wrapper(*args: Value, **kwargs: Value) -> Value:
            return module(*args[bound:], _owner_=args[:bound], **kwargs)

        return wrapper
