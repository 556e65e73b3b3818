"""Modules from one tensorclass to another."""

from __future__ import annotations

import abc
import typing
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from torch import Tensor, nn

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._convert import plain
from tensordict._core.keys import NestedKey, as_key
from tensordict._core.node import Entry, Node
from tensordict._core.types import KeyPath, Value
from tensordict._tree import structure, walk
from tensordict._tree.write import assign, coerce
from tensordict._typed.schema import settle
from tensordict._typed.tensorclass import TensorClassBase
from tensordict.nn import _entries
from tensordict.nn._base import C, TensorDictModuleBase
from tensordict.nn._dispatch import dispatch

__all__ = ["TensorClassModuleBase", "TensorClassModuleWrapper"]

# Unbounded, as a checker without the plugin cannot tell that a decorated class is a tensorclass.
In = TypeVar("In")
Out = TypeVar("Out")


class TensorClassModuleBase(nn.Module, abc.ABC, Generic[In, Out]):
    """A module with a typed call: subclass `TensorClassModuleBase[In, Out]`, and write `forward`.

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
                setattr(cls, name, given.get(inherited, inherited))

    @abc.abstractmethod
    def forward(self, x: In, /) -> Out:
        """Compute the output."""

    if TYPE_CHECKING:

        def __call__(self, x: In) -> Out:  # pyright: ignore[reportIncompatibleVariableOverride]  # torch declares a variable.
            """Run `forward`, with the module's hooks."""
            ...

    def as_td_module(self) -> TensorClassModuleWrapper:
        """Return a module over tensordicts, for a `TensorDictSequential`."""
        return TensorClassModuleWrapper(self)


class TensorClassModuleWrapper(TensorDictModuleBase):
    """Run a `TensorClassModuleBase` on a tensordict. The keys are the fields of its two classes.

    Other entries of the input are ignored, and the result is a new `TensorDict` of the outputs.
    """

    in_keys: list[NestedKey]
    out_keys: list[NestedKey]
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
