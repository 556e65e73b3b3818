"""`dispatch`: calling a function of a container with plain tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

from torch import Tensor

from tensordict._core import build, deprecations
from tensordict._core.keys import NestedKey, as_path
from tensordict._core.node import Node, kind_of
from tensordict._core.types import KeyPath, Shape, Value
from tensordict._tree import resize
from tensordict._tree.write import coerce
from tensordict.nn._entries import IGNORED, read_all
from tensordict.nn._switches import DISPATCH

# Any: the decorated function keeps whatever signature it has.
F = TypeVar("F", bound=Callable[..., Any])


class NoKeysError(TypeError, RuntimeError):
    """A dispatched function was not told its keys."""


class dispatch:
    """Decorate a function of a container so that tensors can be passed in its place.

    The first parameter after `self` must be called `tensordict`. Positional tensors fill the
    input keys in order, and keyword tensors are matched to them by name. Such a call returns the
    outputs instead of the container: one value, or a tuple. A container passes straight through.

    Args:
        separator: What joins the parts of a nested key to give its keyword.
        source: The input keys, or the attribute of `self` that lists them.
        dest: The output keys, or the attribute of `self` that lists them.
        auto_batch_size: Whether the container takes the leading shape common to the inputs as
            its batch size. Otherwise it has none.
    """

    DEFAULT_SEPARATOR: ClassVar[str] = "_"
    DEFAULT_SOURCE: ClassVar[str] = "in_keys"
    DEFAULT_DEST: ClassVar[str] = "out_keys"

    separator: str
    source: str | Sequence[NestedKey]
    dest: str | Sequence[NestedKey]
    auto_batch_size: bool

    @overload
    def __new__(cls, function: F, /) -> F: ...  # type: ignore[misc]  # Bare, it decorates.
    @overload
    def __new__(
        cls,
        separator: str = "_",
        source: str | Sequence[NestedKey] = "in_keys",
        dest: str | Sequence[NestedKey] = "out_keys",
        auto_batch_size: bool = True,
    ) -> Self: ...
    def __new__(  # type: ignore[misc]  # The function arrives as `separator`.
        cls,
        separator: str | F = "_",
        source: str | Sequence[NestedKey] = "in_keys",
        dest: str | Sequence[NestedKey] = "out_keys",
        auto_batch_size: bool = True,
    ) -> Self | F:
        self = super().__new__(cls)
        self.source, self.dest, self.auto_batch_size = source, dest, auto_batch_size
        if isinstance(separator, str):
            self.separator = separator
            return self
        self.separator = cls.DEFAULT_SEPARATOR
        return self(separator)

    def __call__(self, func: F) -> F:
        """Wrap a function or a method."""
        signature = inspect.signature(func)
        names = list(signature.parameters)
        position = 1 if names[:1] in (["self"], ["cls"]) else 0
        if names[position : position + 1] != ["tensordict"]:
            raise RuntimeError(
                "@dispatch needs a function whose first parameter, after self, is named "
                f"'tensordict', but the parameters are {names}."
            )
        if not DISPATCH.value:
            return func

        @functools.wraps(func)
        def wrapper(*args: Value, **kwargs: Value) -> Value:
            if (len(args) > position and isinstance(args[position], Node)) or not DISPATCH.value:
                return func(*args, **kwargs)
            return self._call_with_values(func, args[:position], args[position:], kwargs)

        wrapper.__dict__["__signature__"] = _with_optional_container(signature, position)
        return wrapper  # type: ignore[return-value]  # It takes all that `func` takes.

    def get_source(self, func: object, self_func: object) -> Sequence[NestedKey]:
        """Return the input keys for the module `self_func`. Deprecated."""
        deprecations.warn(
            DeprecationWarning, "dispatch.get_source() is deprecated. Read the module's in_keys."
        )
        return _resolve(self.source, (self_func,))

    def _call_with_values(
        self,
        func: Callable[..., Value],
        bound: tuple[object, ...],
        args: tuple[Value, ...],
        kwargs: dict[str, Value],
    ) -> Value:
        source = _resolve(self.source, bound)
        if "tensordict" in kwargs and "tensordict" not in source:
            return func(*bound, *args, **kwargs)
        inputs = self._take_inputs(source, args, kwargs)
        container = _container(inputs, self.auto_batch_size)
        try:
            result = func(*bound, container, *args[len(inputs) :], **kwargs)
        except Exception as error:
            if args and type(args[0]) is dict and source and as_path(source[0])[0] in args[0]:
                raise TypeError(
                    "Expected a container or tensors, but got a dict of the inputs. Pass "
                    "TensorDict(inputs), or **inputs."
                ) from error
            raise
        dest = _resolve(self.dest, bound)
        outputs = read_all(result, [k for k in dest if k != IGNORED] if IGNORED in dest else dest)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _take_inputs(
        self, source: Sequence[NestedKey], args: tuple[Value, ...], kwargs: dict[str, Value]
    ) -> dict[KeyPath, Value]:
        """Pair the keys with arguments. The keywords that are used leave `kwargs`."""
        inputs: dict[KeyPath, Value] = {}
        for key in source:
            path = (key,) if isinstance(key, str) else as_path(key)
            if path in inputs:
                continue
            name = self.separator.join(path)
            if len(inputs) < len(args):
                if name in kwargs:
                    detail = TypeError(f"{name!r} was given at position {len(inputs)} and by name.")
                    raise RuntimeError("Duplicated argument in args and kwargs.") from detail
                inputs[path] = args[len(inputs)]
            elif name in kwargs:
                inputs[path] = kwargs.pop(name)
        return inputs


def dispatched(forward: Callable[..., Value]) -> Callable[..., Value]:
    """`dispatch` for the library's modules.

    As with `nn.Module.forward`, a subclass may give the method any signature. Calls are typed.
    """
    return dispatch(auto_batch_size=False)(forward)


def _container(inputs: dict[KeyPath, Value], auto_batch_size: bool) -> Node:
    container = _of_tensors(inputs, auto_batch_size)
    if container is None:
        container = build.dense({}, (), None, None)
        coerce.fill(container, inputs)
        if auto_batch_size:
            resize.infer_batch_size(container)
    return container


def _of_tensors(inputs: dict[KeyPath, Value], auto_batch_size: bool) -> Node | None:
    """The shortcut for plain tensors, which need no conversion. Other inputs give None."""
    root = None
    for path, tensor in inputs.items():
        if type(tensor) is not Tensor or not kind_of(tensor).is_regular:
            return None
        shape = tuple(tensor.shape) if auto_batch_size else ()
        if root is None:
            root = build.dense({}, shape, None, None)
        level: Value = root
        for key in path[:-1]:
            if key not in level._entries_:
                level._entries_[key] = build.dense({}, shape, None, None)
            _narrow(level, shape)
            level = level._entries_[key]
            if type(level) is Tensor:
                return None
        if path[-1] in level._entries_:
            return None
        _narrow(level, shape)
        level._entries_[path[-1]] = tensor
    return root


def _narrow(level: Node, shape: Shape) -> None:
    """Shorten a batch size until `shape` starts with it."""
    while level._shape_ != shape[: len(level._shape_)]:
        level._shape_ = level._shape_[:-1]


def _resolve(keys: str | Sequence[NestedKey], bound: tuple[object, ...]) -> Sequence[NestedKey]:
    if not isinstance(keys, str):
        return keys
    if not bound:
        raise NoKeysError(
            f"A plain function has no attribute {keys!r} to read keys from. Pass them as lists: "
            "@dispatch(source=[...], dest=[...])."
        )
    found: Sequence[NestedKey] = getattr(bound[0], keys)
    return found


def _with_optional_container(signature: inspect.Signature, position: int) -> inspect.Signature:
    """The signature with a default for `tensordict`, so that `torch.export` can bind keywords."""
    parameters = list(signature.parameters.values())
    for at, parameter in enumerate(parameters[position:], position):
        positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if positional and parameter.default is parameter.empty:
            parameters[at] = parameter.replace(default=None)
    return signature.replace(parameters=parameters)
