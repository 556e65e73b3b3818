"""Putting the tensors of a container into a module, and taking them out again."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.lazy import LazyModuleMixin

from tensordict._core import build
from tensordict._core.context import Finish
from tensordict._core.entries import non_tensor
from tensordict._core.errors import DimensionError, listing, show_key, suggestion
from tensordict._core.node import Entry, Node, kind_of, unwrapped
from tensordict._core.types import KeyPath
from tensordict._modules import lazy_modules, parameters
from tensordict._modules.registry import is_parameter
from tensordict._torch.functorch import transforms_active
from tensordict._torch.modules import (
    buffers_of,
    children_of,
    load_pre_hooks_of,
    mark_as_buffer,
    parameters_of,
)
from tensordict._tree import walk
from tensordict._tree.write import coerce

# One of the dicts in which a module keeps attributes. Any: `__dict__` holds anything.
Store: TypeAlias = MutableMapping[str, Any]
Role: TypeAlias = Literal["parameter", "buffer", "attribute"]


# One attribute that is replaced: its name, its store and value before, its store and value after,
# and the container that gave it. A plain tuple, as a loss makes one for each weight in each call.
Replacement: TypeAlias = tuple[str, Store, Tensor | None, Store, Tensor | None, Node]


class Swap:
    """One call of `to_module`. It is checked in full before the module is touched."""

    def __init__(
        self, inplace: bool = False, preserve: bool = True, non_blocking: bool = False
    ) -> None:
        self.inplace = inplace
        self.preserve = preserve
        self.non_blocking = non_blocking
        self.compiling = is_compiling()
        self.replacements: list[Replacement] = []
        self.copies: list[tuple[Tensor, Tensor, Tensor]] = []  # Target, new value, old value.
        # By `id`: the stores that lose an attribute, with the order to give them back.
        self.orders: dict[int, tuple[Store, list[str]]] = {}
        self.visited: dict[int, Node] = {}
        self.awaiting: list[nn.Module] = []
        self.made: dict[int, Tensor] = {}

    def plan(self, node: Node, module: nn.Module | Node, path: KeyPath = ()) -> Node:
        """Record the changes, and return what the module holds now."""
        if id(module) in self.visited:  # A shared submodule is written once.
            return self.visited[id(module)]
        former: dict[str, Entry] = {}
        for name, entry in node._read_all_().items():
            if type(entry) is nn.Parameter or not isinstance(entry, Node):
                old = self._attribute(node, module, name, entry, path)
            elif not entry._is_leaf_:
                former[name] = self.plan(entry, _submodule(module, name, path), (*path, name))
                continue
            elif _is_none(entry):
                old = self._attribute(node, module, name, None, path)
            elif isinstance(module, Node):
                continue
            else:
                raise TypeError(
                    f"Expected a tensor at {show_key((*path, name))}, but found a non-tensor value."
                )
            former[name] = non_tensor.single(None, ()) if old is None else old
        result = self.visited[id(module)] = build.dense(former, (), None, None)
        return result

    def _attribute(
        self, holder: Node, module: nn.Module | Node, name: str, new: Tensor | None, path: KeyPath
    ) -> Tensor | None:
        store, role = _find(module, name, path)
        old: Tensor | None = store[name]
        if self.inplace:
            return self._copy(old, new, (*path, name))
        target = store
        # A compiled graph can neither make a parameter nor deregister one.
        if not (new is None or new is old or self.compiling):
            if not isinstance(module, Node):
                target, new = self._place(module, store, role, old, new)
            elif self.preserve:
                new = self._in_role(role, old, new)
        if target is not store and id(store) not in self.orders:
            self.orders[id(store)] = store, list(store)
        self.replacements.append((name, store, old, target, new, holder))
        return old

    def _place(
        self, module: nn.Module, store: Store, role: Role, old: Tensor | None, new: Tensor
    ) -> tuple[Store, Tensor]:
        """The store for a new tensor, and the form that it takes there."""
        if isinstance(module, LazyModuleMixin) and lazy_modules.awaits_shape(new):
            self.awaiting.append(module)
            return store if role == "buffer" else parameters_of(module), new
        if self.preserve and role != "attribute":
            return store, self._in_role(role, old, new)
        if is_parameter(new):
            return parameters_of(module), new
        return module.__dict__ if role == "parameter" else store, new

    def _in_role(self, role: Role, old: Tensor | None, new: Tensor) -> Tensor:
        """A parameter as trainable as `old`, or a buffer, but never cut off from its graph."""
        was_parameter = is_parameter(new)
        if role == "buffer":
            if not was_parameter or nn.parameter.is_lazy(new):
                return new
            return mark_as_buffer(new.view_as(new) if new.requires_grad else new.detach())
        if old is None or (new.requires_grad and (old.requires_grad or not was_parameter)):
            return new
        trainable = old.requires_grad and (new.is_floating_point() or new.is_complex())
        if was_parameter and new.requires_grad == trainable:
            return new
        if _is_transformed(new) or nn.parameter.is_lazy(new):
            return new
        if id(new) not in self.made:  # Tied weights stay tied.
            self.made[id(new)] = nn.Parameter(new.detach(), trainable)
        return self.made[id(new)]

    def _copy(self, old: Tensor | None, new: Tensor | None, path: KeyPath) -> Tensor:
        if old is None or new is None or old.shape != new.shape:
            expected, found = [None if t is None else list(t.shape) for t in (old, new)]
            raise DimensionError(
                f"Cannot copy {show_key(path)} in place: expected shape {expected}, but got "
                f"{found}."
            )
        saved = old.detach().clone()
        target, value, former = old.detach(), new.detach(), saved
        # An expanded tensor, as weights shared between stacked modules are, has one row to write.
        for dim in _expanded_dims(old):
            if not torch.equal(value, value.narrow(dim, 0, 1).expand_as(value)):
                raise RuntimeError(
                    f"Cannot copy {show_key(path)} in place: the module's tensor is expanded along "
                    f"dimension {dim}, but the new one varies there."
                )
            target, value, former = [t.narrow(dim, 0, 1) for t in (target, value, former)]
        self.copies.append((target, value, former))
        return saved.detach().requires_grad_(old.requires_grad)

    def run(self) -> None:
        """Make the changes."""
        for name, old_store, _, new_store, new, _ in self.replacements:
            if new_store is not old_store:
                del old_store[name]
            new_store[name] = new
        for module in self.awaiting:
            lazy_modules.initialize_later(module)
        for target, new, _ in self.copies:
            target.copy_(new, self.non_blocking)

    def undo(self) -> None:
        """Give the module back exactly what it had, in the order it had it."""
        for name, old_store, old, new_store, new, holder in self.replacements:
            latest = new_store[name] if name in new_store else None  # noqa: SIM401  The stores of a scripted module have no `get`.
            if new_store is not old_store:
                new_store.pop(name, None)
            old_store[name] = old
            if latest is not new and latest is not None and not self.compiling:
                # The module assigned this attribute, as it may a running statistic.
                holder._bind_(name, coerce.fit_tensor(holder, name, latest))
        for store, order in self.orders.values():
            if list(store) != order:
                for name in filter(store.__contains__, order):
                    store[name] = store.pop(name)
        for target, _, saved in self.copies:
            target.copy_(saved)

    def finish(self, succeeded: bool) -> None:
        """End a `with` block."""
        self.undo()


def swap_in(node: Node, module: nn.Module) -> Swap:
    """Load `node` into `module`, and return the way back."""
    swap = Swap()
    swap.plan(node, module)
    swap.run()
    return swap


def begin_block(result: Node, origin: Node, swap: Swap) -> Finish:
    """The `with` form of `to_module`."""
    return swap.finish


def through_load_hooks(node: Node, module: nn.Module) -> Node:
    """What the hooks that run before `load_state_dict` make of a tree."""
    state: dict[str, Any] = {
        ".".join(path): leaf for path, leaf in walk.leaves(node).items()
    }  # Any: as torch has it.
    for name, submodule in module.named_modules():
        for hook in load_pre_hooks_of(submodule):
            hook(state, f"{name}." if name else "", {}, True, [], [], [])
    return parameters.unflattened(state)


def _is_none(entry: Entry) -> bool:
    kind = kind_of(entry)
    return kind.is_constant(entry) and kind.plain(entry) is None


def _is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` or forward-mode differentiation is following this tensor."""
    if transforms_active():
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]  # In torch.


def _expanded_dims(tensor: Tensor) -> list[int]:
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return [dim for dim, stride in enumerate(strides) if stride == 0 and tensor.shape[dim] > 1]


def _submodule(module: nn.Module | Node, name: str, path: KeyPath) -> nn.Module | Node:
    found: nn.Module | Node | None
    if isinstance(module, Node):
        found = walk.child_of(module, name)
    else:
        children = children_of(module)
        found = children[name] if name in children else None  # noqa: SIM401  As in `undo`.
    if found is None:
        raise _unknown(module, name, path, "submodule")
    return found


def _find(module: nn.Module | Node, name: str, path: KeyPath) -> tuple[Store, Role]:
    """The store that holds an attribute, and what the attribute is to the module."""
    if isinstance(module, Node):
        entries: Store = unwrapped(module)._entries_  # type: ignore[assignment]  # `TensorDictParams` wraps dense containers only.
        if name in entries:
            return entries, "parameter" if isinstance(entries[name], nn.Parameter) else "buffer"
    elif name in (store := parameters_of(module)):
        return store, "parameter"
    elif name in (store := buffers_of(module)):
        return store, "buffer"
    if isinstance(module.__dict__.get(name), Tensor):
        return module.__dict__, "attribute"
    raise _unknown(module, name, path, "parameter or buffer")


def _unknown(module: nn.Module | Node, name: str, path: KeyPath, kind: str) -> KeyError:
    if isinstance(module, Node):
        known = list(module._keys_())
    else:
        known = [*parameters_of(module), *buffers_of(module), *children_of(module)]
    return KeyError(
        f"Key {show_key((*path, name))} matches no {kind} of {type(module).__name__}, which has "
        f"{listing(known)}.{suggestion(name, known)}"
    )
