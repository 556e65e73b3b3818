"""`TensorDictModuleBase`: what every module over containers has."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

import torch
from torch import Tensor, nn

from tensordict._api.collection import TensorCollection
from tensordict._containers.base import TensorDictBase
from tensordict._core import deprecations
from tensordict._core.keys import NestedKey, as_path, unravel_key_list
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._modules import swapping
from tensordict._modules.parameters import collect
from tensordict._pickle import pickled_as
from tensordict._torch.modules import children_of, forward_hooks_of
from tensordict._tree import walk
from tensordict._tree.write import assign
from tensordict.nn._entries import IGNORED, KeyList
from tensordict.nn._pickling import HoldsFunctions

C = TypeVar("C", bound=TensorCollection)

_KEY_LISTS = ("in_keys", "out_keys")


class OutKeyError(ValueError, RuntimeError):
    """A key was selected that the module does not write."""


class _DeclaredKeys:
    """A list of keys in the body of a subclass. It hides the property that would shorten them."""

    def __init__(self, name: str, keys: Iterable[NestedKey]) -> None:
        self.name = name
        self.keys = _shortest_keys(keys)

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> object:
        return self.keys if module is None else module.__dict__.get(self.name, self.keys)

    def __set__(self, module: nn.Module, keys: Iterable[NestedKey] | None) -> None:
        module.__dict__[self.name] = _shortest_keys(keys)


class TensorDictModuleBase(HoldsFunctions):
    """A module that reads `in_keys` from a container and writes `out_keys`.

    A subclass defines `forward(self, tensordict)`, and gives the two lists as class attributes,
    as properties or in its `__init__`.
    """

    # Any: TorchRL's subclasses keep lists of their own under these names, or None.
    _in_keys: Any
    _out_keys: Any
    # What `out_keys` was before `select_out_keys`, while a selection holds.
    _all_out_keys_: list[NestedKey] | None = None
    # The selection itself, for subclasses that put all the keys back into `_out_keys`.
    _selected_keys_: list[NestedKey] | None = None

    if TYPE_CHECKING:
        # Variables to a checker, so that a subclass may assign them in its body.
        in_keys: KeyList
        out_keys: KeyList

        @overload
        def __call__(
            self, tensordict: TensorCollection, *, tensordict_out: C, **kwargs: Value
        ) -> C: ...
        @overload
        def __call__(self, tensordict: C, *args: Value, **kwargs: Value) -> C: ...
        @overload
        def __call__(self, first: Tensor, /, *args: Value, **kwargs: Value) -> Value: ...
        @overload
        def __call__(self, **kwargs: Value) -> Value: ...
        def __call__(self, *args: Value, **kwargs: Value) -> Value:
            """Run the module on a container, or on the tensors that it would hold."""

    else:

        @property
        def in_keys(self):
            """The keys that the module reads."""
            return self._in_keys

        @in_keys.setter
        def in_keys(self, keys):
            self._in_keys = _shortest_keys(keys)

        @property
        def out_keys(self):
            """The keys that the module writes. After `select_out_keys`, the selected ones."""
            return self._visible_out_keys_()

        @out_keys.setter
        def out_keys(self, keys):
            self._out_keys = _shortest_keys(keys)
            self._all_out_keys_ = self._selected_keys_ = None

        @property
        def __name__(self):
            """torch.vmap names a function in every call, and falls back on a costly repr."""
            return type(self).__name__

    def __init_subclass__(cls, **kwargs: Value) -> None:
        super().__init_subclass__(**kwargs)
        for name in _KEY_LISTS:
            if isinstance(vars(cls).get(name), list):
                setattr(cls, name, _DeclaredKeys(name, vars(cls)[name]))

    def _visible_out_keys_(self) -> list[NestedKey]:
        keys: list[NestedKey] = self._selected_keys_ or self._out_keys
        return keys

    @property
    def out_keys_source(self) -> list[NestedKey]:
        """Every key that the module computes, selected or not."""
        return self.out_keys if self._all_out_keys_ is None else self._all_out_keys_

    @staticmethod
    def is_tdmodule_compatible(module: object) -> bool:
        """Say whether an object lists its `in_keys` and `out_keys`."""
        return hasattr(module, "in_keys") and hasattr(module, "out_keys")

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """From now on, leave the other outputs out of the result. Inputs are never removed."""
        self._select_(out_keys)
        if _drop_unselected not in forward_hooks_of(self).values():
            self.register_forward_hook(_drop_unselected)
        return self

    def _select_(self, out_keys: Iterable[NestedKey]) -> None:
        everything, kept = list(self.out_keys_source), unravel_key_list(out_keys)
        unknown = [key for key in kept if key not in unravel_key_list(everything)]
        if unknown:
            raise OutKeyError(
                f"Cannot select {unknown}: the out_keys of {type(self).__name__} are {everything}."
            )
        self.out_keys = kept
        self._all_out_keys_, self._selected_keys_ = everything, kept

    def reset_out_keys(self) -> Self:
        """Undo `select_out_keys`."""
        if self._all_out_keys_ is not None:
            self.out_keys = self._all_out_keys_
            self._all_out_keys_ = self._selected_keys_ = None
        return self

    def reset_parameters_recursive(
        self, parameters: TensorDictBase | None = None
    ) -> TensorDictBase | None:
        """Call `reset_parameters` on each submodule that has it.

        Args:
            parameters: Values in the layout of `from_module` to reset, in place, instead of the
                module's own.

        Returns:
            The new values of `parameters`, if they were given.
        """
        if parameters is None:
            if not reset_children(self):
                deprecations.warn(
                    UserWarning,
                    f"Nothing was reset: no submodule of {type(self).__name__} has a "
                    "reset_parameters() method.",
                )
            return None
        if parameters._shape_:
            raise RuntimeError(
                f"Expected parameters without batch dimensions, but got batch size "
                f"{list(parameters._shape_)}. Reset each row by itself."
            )
        swap = swapping.swap_in(parameters._map_(torch.detach), self)
        try:
            reset_children(self)
            return cast("TensorDictBase", collect(self)._map_(_trainable))
        finally:
            swap.undo()

    def _repr_fields_(self) -> dict[str, object]:
        keys = {name: getattr(self, name, []) for name in _KEY_LISTS}
        return {**children_of(self), **keys}

    def __repr__(self) -> str:
        fields = ",\n".join(f"{name}={value!r}" for name, value in self._repr_fields_().items())
        return f"{type(self).__name__}(\n{textwrap.indent(fields, '    ')})"


def reset_children(module: nn.Module) -> bool:
    """Reset the modules below this one, innermost first. Say whether any could be."""
    found = False
    for child in module.children():
        found |= reset_children(child)
        reset: Any = getattr(child, "reset_parameters", None)  # Any: it is a convention only.
        if reset is not None:
            reset()
            found = True
    return found


def _trainable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def _shortest_keys(keys: Iterable[NestedKey] | None) -> list[NestedKey] | None:
    """Spell each key in its shortest form. None stands for keys that are worked out later."""
    if keys is None:
        return None
    return unravel_key_list([keys] if isinstance(keys, str) else keys)


@pickled_as("drop_unselected")
def _drop_unselected(module: TensorDictModuleBase, args: object, output: object) -> None:
    if module._all_out_keys_ is None or not isinstance(output, Node):
        return
    kept = [as_path(key) for key in (*module.out_keys, *module.in_keys, IGNORED)]
    for key in module._all_out_keys_:
        path = as_path(key)
        related = any(path[: len(other)] == other[: len(path)] for other in kept)
        if related or not walk.has(output, path):
            continue
        while len(path) > 1 and len(walk.holder_of(output, path)._keys_()) == 1:
            path = path[:-1]
        assign.delete(output, path)
