"""Modules from one typed container to another, and pipelines of them."""

from __future__ import annotations

import abc
import inspect
import itertools
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from torch import Tensor, nn

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._convert import plain
from tensordict._core.keys import as_key
from tensordict._core.node import Entry, Node
from tensordict._core.types import KeyPath, Value
from tensordict._pickle import pickled_as
from tensordict._torch.modules import children_of, has_call_hooks
from tensordict._tree import structure, walk
from tensordict._tree.write import assign, coerce
from tensordict._typed.base import Typed
from tensordict._typed.schema import settle
from tensordict._typed.tensorclass import TensorClassBase
from tensordict.nn import _entries
from tensordict.nn._base import C, TensorDictModuleBase
from tensordict.nn._dispatch import dispatch
from tensordict.nn._entries import KeyList
from tensordict.nn._pickling import HoldsFunctions

__all__ = ["Pipeline", "TensorClassModuleBase", "TensorClassModuleWrapper", "stage"]

# Unbounded, as a checker without the plugin cannot tell that a decorated class is a tensorclass.
In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
Other = TypeVar("Other")


class TensorClassModuleBase(nn.Module, abc.ABC, Generic[In, Out]):
    """A module with a typed call: subclass `TensorClassModuleBase[In, Out]`, and write `forward`.

    `first >> second` joins it with other such modules and with plain functions, in a `Pipeline`.

    Attributes:
        input_type: The class `In`, a tensorclass or `Tensor`.
        output_type: The class `Out`, likewise.
    """

    input_type: type[In]
    output_type: type[Out]

    def __init_subclass__(cls, **kwargs: Value) -> None:
        super().__init_subclass__(**kwargs)
        for base in vars(cls).get("__orig_bases__", ()):
            origin = typing.get_origin(base)
            if not (isinstance(origin, type) and issubclass(origin, TensorClassModuleBase)):
                continue
            # The base may be a generic subclass, which has passed on type variables of its own.
            given = dict(zip(vars(origin)["__parameters__"], typing.get_args(base), strict=False))
            variables = vars(TensorClassModuleBase)["__parameters__"]
            for name, variable in zip(("input_type", "output_type"), variables, strict=True):
                inherited = getattr(origin, name, variable)
                if name not in vars(cls):
                    setattr(cls, name, given.get(inherited, inherited))

    @abc.abstractmethod
    def forward(self, x: In, /) -> Out:
        """Compute the output."""

    if TYPE_CHECKING:

        def __call__(self, x: In) -> Out:  # pyright: ignore[reportIncompatibleVariableOverride]  # torch declares a variable.
            """Run `forward`, with the module's hooks."""
            ...

    # `Value`: such a module returns the class that it is given, or a `TensorDict`.
    @overload
    def __rshift__(self, after: TensorDictModuleBase, /) -> Pipeline[In, Value]: ...
    @overload
    def __rshift__(self, after: Callable[[Out], Other], /) -> Pipeline[In, Other]: ...
    def __rshift__(self, after: Callable[..., object], /) -> Pipeline[In, Value]:
        """Join a module or a function that takes the output of this one."""
        return Pipeline(self, after) if callable(after) else NotImplemented

    def __rrshift__(self, before: Callable[[Other], In], /) -> Pipeline[Other, Out]:
        """Join a function that makes the input of this module."""
        return Pipeline(before, self) if callable(before) else NotImplemented

    def as_td_module(self) -> TensorClassModuleWrapper:
        """Return a module over tensordicts, for a `TensorDictSequential`."""
        return TensorClassModuleWrapper(self)


class Pipeline(TensorClassModuleBase[In, Out]):
    """Stages that run in turn, each on the result of the one before. `>>` and `stage` make one.

    Its submodules are named by position, as in `nn.Sequential`, however the joins are bracketed.
    """

    def __init__(self, first: Callable[[In], object], /, *others: Callable[..., object]) -> None:
        super().__init__()
        stages = [part for given in (first, *others) for part in _stages_of(given)]
        for before, after in itertools.pairwise(stages):
            _check_joint(before, after)
        for position, module in enumerate(stages):
            self.add_module(str(position), module)

    @property
    def stages(self) -> list[nn.Module]:
        """The modules in order. A function is in a module of its own."""
        return [module for module in children_of(self).values() if module is not None]

    if not TYPE_CHECKING:  # To a checker these stay attributes.
        input_type = property(lambda self: getattr(self.stages[0], "input_type", object))
        output_type = property(lambda self: getattr(self.stages[-1], "output_type", object))

    def forward(self, x: In, /) -> Out:
        """Run the stages."""
        value: Value = x
        for module in self.stages:
            value = module(value)
        result: Out = value
        return result


@pickled_as("FunctionStage")
class FunctionStage(HoldsFunctions):
    """A function as a stage of a pipeline. Its annotations give the types of the stage."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: object, /) -> object:
        """Call the function."""
        return self.function(x)

    @property
    def input_type(self) -> object:
        """The annotation of its first parameter."""
        return _annotations(self.function)[0]

    @property
    def output_type(self) -> object:
        """The annotation of its result."""
        return _annotations(self.function)[1]

    def extra_repr(self) -> str:
        """The name of the function."""
        return getattr(self.function, "__name__", repr(self.function))


@overload
def stage(function: TensorDictModuleBase, /) -> Pipeline[TensorCollection, Value]: ...  # type: ignore[overload-overlap]  # Such a module is callable too.
@overload
def stage(function: Callable[[In], Out], /) -> Pipeline[In, Out]: ...
def stage(function: Callable[..., object], /) -> Pipeline[Value, Value]:
    """Start a pipeline from a function or any module of one argument, to go on with `>>`."""
    return Pipeline(function)


def _stages_of(given: Callable[..., object]) -> list[nn.Module]:
    # A pipeline with hooks stays whole, or they would no longer run.
    if isinstance(given, Pipeline) and type(given) is Pipeline and not has_call_hooks(given):
        return given.stages
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise TypeError(f"A stage must be an instance, but got the class {given.__name__}.")
    if not callable(given):
        raise TypeError(f"A stage must be a module or a function, but got {given!r}.")
    return [given if isinstance(given, nn.Module) else FunctionStage(given)]


def _annotations(function: Callable[..., object]) -> tuple[object, object]:
    """What a function says that it takes and returns. `object` stands for no answer."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except (
        AttributeError,
        NameError,
        TypeError,
        ValueError,
    ):  # No signature, or unknown names.
        return object, object
    taken = next((parameter.annotation for parameter in signature.parameters.values()), object)
    returned = function if isinstance(function, type) else signature.return_annotation
    return (
        object if taken is signature.empty else taken,
        object if returned is signature.empty else returned,
    )


def _check_joint(before: nn.Module, after: nn.Module) -> None:
    """Refuse what a checker would, as far as two typed classes tell."""
    given, needed = getattr(before, "output_type", None), getattr(after, "input_type", None)
    if not (isinstance(given, type) and isinstance(needed, type)):
        return
    if issubclass(given, Typed) and issubclass(needed, Typed) and not issubclass(given, needed):
        raise TypeError(
            f"{_name(after)} takes {needed.__name__}, but {_name(before)} before it returns "
            f"{given.__name__}. Is a stage missing, or out of order?"
        )


def _name(module: nn.Module) -> str:
    return module.extra_repr() if isinstance(module, FunctionStage) else type(module).__name__


class TensorClassModuleWrapper(TensorDictModuleBase):
    """Run a `TensorClassModuleBase` on a tensordict. The keys are the fields of its two classes.

    Other entries of the input are ignored, and the result is a new `TensorDict` of the outputs.
    """

    in_keys: KeyList
    out_keys: KeyList
    tc_module: TensorClassModuleBase[Any, Any]  # Any: the wrapper is not typed by them.

    def __init__(self, module: TensorClassModuleBase[Any, Any]) -> None:
        super().__init__()
        self._input_class_ = _tensorclass(module, "input_type")
        self.in_keys = [as_key(path) for path in _leaf_fields(self._input_class_)]
        self.out_keys = [as_key(path) for path in _leaf_fields(_tensorclass(module, "output_type"))]
        self.tc_module = module

    if TYPE_CHECKING:

        @overload  # type: ignore[override]  # The result is not of the input's class.
        def __call__(self, tensordict: TensorCollection, *, tensordict_out: C) -> C: ...
        @overload
        def __call__(self, tensordict: TensorCollection) -> TensorDict: ...
        @overload
        def __call__(self, *tensors: Tensor, **kwargs: Value) -> Value: ...
        def __call__(self, *args: Value, **kwargs: Value) -> Value:  # pyright: ignore[reportIncompatibleMethodOverride]  # It takes tensors too.
            """Run the module on a container, or on the tensors that it would hold."""

    @dispatch
    def forward(
        self,
        tensordict: TensorCollection,
        *args: Value,
        tensordict_out: TensorCollection | None = None,
        **kwargs: Value,
    ) -> Value:
        """Call the module on the input fields. `tensordict_out` receives the outputs, if given."""
        if args or kwargs:
            raise TypeError(f"Expected only the inputs {self.in_keys}, but got more arguments.")
        missing: list[KeyPath] = []
        inputs = _as_instance(self._input_class_, tensordict, missing)
        if missing:
            name = _entries.describe(self.tc_module, self.in_keys, self.out_keys)
            raise KeyError(_entries.missing_inputs(name, tensordict, missing))
        result = plain.to_tensordict(self.tc_module(inputs), copies=False)
        if tensordict_out is None:
            return result
        assign.Update().run(tensordict_out, result)
        return tensordict_out


def _tensorclass(module: object, name: str) -> type[TensorClassBase]:
    declared = getattr(module, name, None)
    cls = typing.get_origin(declared) or declared
    if not (isinstance(cls, type) and issubclass(cls, TensorClassBase)):
        raise ValueError(
            f"The {name} of {type(module).__name__} must be a tensorclass, but it is {declared!r}. "
            "Subclass TensorClassModuleBase[In, Out] with two tensorclasses."
        )
    return cls


def _nested_class(cls: type[TensorClassBase], name: str) -> type[TensorClassBase] | None:
    nested = cls._schema_.fields[name].hint.container
    return nested if nested is not None and issubclass(nested, TensorClassBase) else None


def _leaf_fields(cls: type[TensorClassBase], above: tuple[type, ...] = ()) -> list[KeyPath]:
    settle(cls)
    paths: list[KeyPath] = []
    for name in cls._schema_.fields:
        nested = _nested_class(cls, name)
        if nested is None or nested in (*above, cls):  # A class that holds itself has no last leaf.
            paths.append((name,))
        else:
            paths += [(name, *path) for path in _leaf_fields(nested, (*above, cls))]
    return paths


def _as_instance(
    cls: type[TensorClassBase], node: Node, missing: list[KeyPath], at: KeyPath = ()
) -> Node:
    """The fields of `cls` among the entries. Those it cannot do without are added to `missing`."""
    entries: dict[str, Entry] = {}
    for name, field in cls._schema_.fields.items():
        nested, child = _nested_class(cls, name), walk.child_of(node, name)
        if nested is not None and child is not None:
            entries[name] = _as_instance(nested, child, missing, (*at, name))
        elif name in node._keys_():
            entries[name] = node._read_(name)
        elif not (field.optional or field.hint.nullable):
            missing.append((*at, name))
    fields = structure.like(node, entries)
    if missing:
        return fields
    for name, field in cls._schema_.fields.items():
        default = None if name in entries else field.initial(own_copy=True)
        if default is not None:
            fields._bind_(name, coerce.admit(fields, name, default))
    return cls._ingest_(fields)
