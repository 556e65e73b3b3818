"""`TensorDictSequential`: modules that run in turn on one container."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias, overload

from torch import nn

from tensordict._core.entries.stacked import members_of
from tensordict._core.keys import NestedKey, key_tree, unravel_key_list
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._torch.modules import children_of
from tensordict._tree.write import assign, coerce
from tensordict.nn import _entries
from tensordict.nn._base import TensorDictModuleBase
from tensordict.nn._dispatch import dispatched
from tensordict.nn._entries import Inplace, KeyList, Keys, key_list
from tensordict.nn._switches import SKIP_EXISTING, can_skip
from tensordict.nn.common import TensorDictModule, WrapModule

__all__ = ["TensorDictSequential"]

Step: TypeAlias = Callable[..., Value]
Steps: TypeAlias = Step | Iterable[Step] | Mapping[str, Step]
NamedSteps: TypeAlias = list[tuple[str, TensorDictModuleBase]]


class TensorDictSequential(TensorDictModule):
    """Run modules in order, each on the container that the one before returned.

    Its `in_keys` are the inputs that no earlier module writes, and its `out_keys` all outputs.
    It can be indexed, sliced and edited like a list, and by name if it was given a dict.

    Args:
        *modules: The modules, or one list or dict of them. A callable that lists no keys is
            put in a `WrapModule`.
        partial_tolerant: Whether to skip a module whose inputs are missing. On a lazy stack it
            then runs on the members that have them.
        selected_out_keys: The outputs to keep, as with `select_out_keys`.
        inplace: Where the outputs go, as in `TensorDictModule`. With None, the result is that
            of the last module.
    """

    in_keys: KeyList
    out_keys: KeyList
    module: Any  # A ModuleList or a ModuleDict, which is indexed accordingly.
    partial_tolerant: bool

    def __init__(
        self,
        *modules: Steps,
        partial_tolerant: bool = False,
        selected_out_keys: Keys | None = None,
        inplace: Inplace = None,
    ) -> None:
        steps = as_container(modules)
        in_keys, out_keys = chain_keys(steps_in(steps))
        super().__init__(steps, in_keys, out_keys, inplace=inplace)
        self.partial_tolerant = partial_tolerant
        if selected_out_keys is not None:
            self._select_(key_list(selected_out_keys, "selected_out_keys"))

    @dispatched
    def forward(
        self, tensordict: Node, tensordict_out: Node | None = None, **kwargs: Value
    ) -> Node:
        """Run the modules. With `tensordict_out`, the outputs go there and the input is kept."""
        skip = SKIP_EXISTING.get()
        if skip and can_skip(skip, tensordict, self.in_keys, self.out_keys):
            return tensordict
        inplace, selects = self.inplace, self._all_out_keys_ is not None
        if tensordict_out is None and inplace is None and not selects:
            return self._run_all_(tensordict, kwargs)
        writes_input = tensordict_out is None and inplace in (True, None)
        scratch = tensordict if writes_input and not selects else coerce.shallow_copy(tensordict)
        result = self._run_all_(scratch, kwargs)
        keys = self.out_keys
        if writes_input:
            tensordict_out = tensordict
            # An input that a module overwrote takes its new value, selected or not.
            unwritten = _entries.absent(tensordict, self.out_keys_source)
            keys = [key for key in self.out_keys_source if key in keys or key not in unwritten]
        elif tensordict_out is None:
            tensordict_out = _entries.new_destination(tensordict, inplace)
        if result is not tensordict_out:
            assign.Update().run(tensordict_out, result, key_tree(keys))
        return tensordict_out

    def _run_all_(self, tensordict: Node, kwargs: dict[str, Value]) -> Node:
        if kwargs:
            raise RuntimeError(
                f"{type(self).__name__} got the unexpected keyword(s) {list(kwargs)}. Its inputs "
                f"are {self.in_keys}."
            )
        for module in self._steps_():
            tensordict = self._run_step_(module, tensordict, kwargs)
        return tensordict

    def _run_step_(self, module: Value, tensordict: Node, kwargs: dict[str, Value]) -> Node:
        if not self.partial_tolerant or not _entries.absent(tensordict, module.in_keys):
            result: Node | None = module(tensordict, **kwargs)
            if result is None:
                name = _entries.describe(module, module.in_keys, module.out_keys)
                raise TypeError(f"{name} returned None. A step must return its container.")
            return result
        for member in members_of(tensordict):
            result = self._run_step_(module, member, kwargs)
            if result is not member:
                assign.Update().run(member, result, key_tree(module.out_keys))
        return tensordict

    def select_out_keys(self, *selected_out_keys: NestedKey) -> Self:
        """From now on, write only these outputs. The others are still computed."""
        self._select_(selected_out_keys)
        return self

    def select_subsequence(
        self, in_keys: Keys | None = None, out_keys: Keys | None = None
    ) -> TensorDictSequential:
        """Return a sequence of the modules that can run on `in_keys` and lead to `out_keys`."""
        known = key_list(self.in_keys if in_keys is None else in_keys, "in_keys")
        wanted = key_list(self.out_keys if out_keys is None else out_keys, "out_keys")
        result = self._pruned_(known, wanted)
        if result is None:
            raise ValueError(f"No module of the sequence leads from {known} to {wanted}.")
        return result

    def _pruned_(
        self, known: Sequence[NestedKey], wanted: Sequence[NestedKey]
    ) -> TensorDictSequential | None:
        available, needed = list(known), list(wanted)
        runnable: NamedSteps = []
        module: TensorDictModuleBase | None
        for name, module in self._named_():
            if isinstance(module, TensorDictSequential):
                module = module._pruned_(available, module.out_keys)
            if module is not None and all(key in available for key in module.in_keys):
                runnable.append((name, module))
                available += module.out_keys
        kept: NamedSteps = []
        for name, module in reversed(runnable):
            if isinstance(module, TensorDictSequential):
                module = module._pruned_(module.in_keys, needed)
            if module is not None and any(key in needed for key in module.out_keys):
                kept.insert(0, (name, module))
                needed += module.in_keys
        return self._part_(kept) if kept else None

    # The sequence as a list.

    def _named_(self) -> NamedSteps:
        return list(zip(children_of(self.module), self._steps_(), strict=True))

    def _steps_(self) -> list[TensorDictModuleBase]:
        return steps_in(self.module)

    def _like_modules_(self, named: NamedSteps) -> nn.Module:
        if isinstance(self.module, nn.ModuleDict):
            return as_container([dict(named)])
        return as_container([[module for _, module in named]])

    def _class_for_(self, named: NamedSteps) -> type[TensorDictSequential]:
        """The nearest class whose constructor takes any number of modules."""
        return _class_for_parts(type(self))  # type: ignore[arg-type]  # Every class is hashable.

    def _part_(self, named: NamedSteps) -> TensorDictSequential:
        part = self._class_for_(named)(*[module for _, module in named])
        if isinstance(self.module, nn.ModuleDict):
            part.module = self._like_modules_(named)
        part.partial_tolerant, part.inplace = self.partial_tolerant, self.inplace
        return part

    def _replace_steps_(self, named: NamedSteps) -> None:
        selected = None if self._all_out_keys_ is None else self.out_keys
        self.module = self._like_modules_(named)
        self.in_keys, self.out_keys = chain_keys(self._steps_())
        if selected is not None:
            self._select_([key for key in selected if key in self.out_keys])

    def _position_(self, index: int | str) -> int:
        names = list(children_of(self.module))
        if isinstance(index, str):
            if index not in names:
                raise KeyError(f"The sequence has no module {index!r}. It has {names}.")
            return names.index(index)
        if not -len(names) <= index < len(names):
            raise IndexError(f"Index {index} is out of range for {len(names)} modules.")
        return index % len(names)

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[TensorDictModuleBase]:
        return iter(self._steps_())

    @overload
    def __getitem__(self, index: int | str) -> TensorDictModuleBase: ...
    @overload
    def __getitem__(self, index: slice) -> TensorDictSequential: ...
    def __getitem__(self, index: int | str | slice) -> TensorDictModuleBase:
        if isinstance(index, slice):
            return self._part_(self._named_()[index])
        return self._steps_()[self._position_(index)]

    def __setitem__(self, index: int | str, tensordict_module: Step) -> None:
        named, step = self._named_(), _as_step(tensordict_module)
        if isinstance(index, str) and isinstance(self.module, nn.ModuleDict):
            named.append((index, step))  # A name that exists keeps its place.
        else:
            position = self._position_(index)
            named[position] = (named[position][0], step)
        self._replace_steps_(named)

    def __delitem__(self, index: int | str | slice) -> None:
        named = self._named_()
        del named[index if isinstance(index, slice) else self._position_(index)]
        self._replace_steps_(named)

    def insert(self, index: int, module: Step) -> None:
        """Add a module before position `index`."""
        if isinstance(self.module, nn.ModuleDict):
            raise TypeError("These modules have names. Add one with sequence[name] = module.")
        named = self._named_()
        named.insert(index, ("", _as_step(module)))
        self._replace_steps_(named)

    def append(self, module: Step) -> Self:
        """Add a module at the end."""
        self.insert(len(self), module)
        return self

    def extend(self, modules: Iterable[Step]) -> Self:
        """Add modules at the end."""
        for module in list(modules):
            self.append(module)
        return self


@functools.lru_cache  # Reading a signature takes longer than building the part.
def _class_for_parts(sequence: type[TensorDictSequential]) -> type[TensorDictSequential]:
    for cls in sequence.__mro__:
        parameters = list(inspect.signature(cls).parameters.values())
        takes_modules = parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
        if takes_modules and issubclass(cls, TensorDictSequential):
            return cls
    raise AssertionError("TensorDictSequential itself takes modules.")


def as_container(arguments: Sequence[Value]) -> nn.ModuleList | nn.ModuleDict:
    """Collect the positional arguments of a sequence, each as a module that lists its keys."""
    only = arguments[0] if len(arguments) == 1 else None
    if isinstance(only, (Mapping, nn.ModuleDict)):
        return nn.ModuleDict({name: _as_step(module) for name, module in only.items()})
    listed = isinstance(only, nn.ModuleList) or (isinstance(only, Iterable) and not callable(only))
    return nn.ModuleList([_as_step(module) for module in (arguments[0] if listed else arguments)])


def steps_in(container: nn.Module) -> list[TensorDictModuleBase]:
    """The modules in what `as_container` made, each as often as it is listed."""
    return list(children_of(container).values())  # type: ignore[arg-type]  # As in `_as_step`.


def _as_step(module: Value) -> TensorDictModuleBase:
    if not TensorDictModuleBase.is_tdmodule_compatible(module):
        return WrapModule(module)
    if isinstance(module, nn.Module):
        return module  # type: ignore[return-value]  # Any module that lists its keys will do.
    return WrapModule(module, in_keys=module.in_keys, out_keys=module.out_keys)


def chain_keys(modules: Iterable[TensorDictModuleBase]) -> tuple[list[NestedKey], list[NestedKey]]:
    """The keys that modules in a row need, and those they write, in the order of the last write."""
    in_keys: list[NestedKey] = []
    out_keys: list[NestedKey] = []
    for module in modules:
        for key in unravel_key_list(module.in_keys):
            if key not in in_keys and key not in out_keys:
                in_keys.append(key)
        for key in unravel_key_list(module.out_keys):
            out_keys = [*[other for other in out_keys if other != key], key]
    return in_keys, out_keys
