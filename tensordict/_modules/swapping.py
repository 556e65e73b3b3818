"""Putting the tensors of a container into a module, and taking them out again."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tensordict._core import build
from tensordict._core.context import Finish
from tensordict._core.entries import non_tensor
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.errors import DimensionError, listing, show_key, suggestion
from tensordict._core.node import Entry, Node, unwrapped
from tensordict._core.types import KeyPath
from tensordict._modules import lazy_modules, parameters
from tensordict._torch.functorch import transforms_active
from tensordict._torch.modules import buffers_of, children_of, load_pre_hooks_of, parameters_of
from tensordict._tree import walk
from tensordict._tree.write import coerce

# One of the dicts in which a module keeps attributes. Any: `__dict__` holds anything.
Store = MutableMapping[str, Any]


class Slot(NamedTuple):
    """One attribute that is replaced. A new tensor may have to live in another store."""

    name: str
    old_store: Store
    old: Tensor | None
    new_store: Store
    new: Tensor | None
    holder: Node


class Swap:
    """One call of `to_module`. It is checked in full before the module is touched."""

    def __init__(
        self, inplace: bool = False, preserve: bool = True, non_blocking: bool = False
    ) -> None:
        self.inplace = inplace
        self.preserve = preserve
        self.non_blocking = non_blocking
        self.slots: list[Slot] = []
        self.copies: list[tuple[Tensor, Tensor, Tensor]] = []  # Target, new value, old value.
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
            child = walk.as_child(entry)
            if child is not None:
                former[name] = self.plan(child, _submodule(module, name, path), (*path, name))
            elif isinstance(entry, Tensor) or _is_none(entry):
                new = entry if isinstance(entry, Tensor) else None
                old = self._attribute(node, module, name, new, path)
                former[name] = non_tensor.single(None, ()) if old is None else old
            elif isinstance(module, nn.Module) and not isinstance(module, Node):
                raise TypeError(
                    f"Expected a tensor at {show_key((*path, name))}, but found a non-tensor value."
                )
        result = self.visited[id(module)] = build.dense(former, (), None, None)
        return result

    def _attribute(
        self, holder: Node, module: nn.Module | Node, name: str, new: Tensor | None, path: KeyPath
    ) -> Tensor | None:
        store = _store_of(module, name, path)
        old: Tensor | None = store[name]
        if self.inplace:
            return self._copy(old, new, (*path, name))
        target = store
        # A compiled graph can neither make a parameter nor deregister one.
        if not (isinstance(module, Node) or new is None or is_compiling()):
            target, new = self._place(module, store, old, new)
        self.slots.append(Slot(name, store, old, target, new, holder))
        return old

    def _place(
        self, module: nn.Module, store: Store, old: Tensor | None, new: Tensor
    ) -> tuple[Store, Tensor]:
        """The store for a new tensor, and the form that it takes there."""
        if lazy_modules.awaits_shape(module, new):
            self.awaiting.append(module)
            return buffers_of(module) if store is buffers_of(module) else parameters_of(module), new
        if self.preserve and store is parameters_of(module):
            return store, self._as_parameter(new, old)
        if not isinstance(new, nn.Parameter):
            return module.__dict__ if store is parameters_of(module) else store, new
        if self.preserve and store is buffers_of(module):
            return store, new if new.requires_grad else new.detach()
        return parameters_of(module), new

    def _as_parameter(self, new: Tensor, old: Tensor | None) -> Tensor:
        """A parameter as trainable as `old`, unless that would cut `new` off from its graph."""
        if old is None or nn.parameter.is_lazy(new) or _is_transformed(new):
            return new
        trainable = old.requires_grad and (new.is_floating_point() or new.is_complex())
        if new.requires_grad == trainable if isinstance(new, nn.Parameter) else new.requires_grad:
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
        self.copies.append((old, new, saved))
        return saved

    def run(self) -> None:
        """Make the changes."""
        for slot in self.slots:
            if slot.new_store is not slot.old_store:
                self.orders.setdefault(id(slot.old_store), (slot.old_store, list(slot.old_store)))
                del slot.old_store[slot.name]
            slot.new_store[slot.name] = slot.new
        for module in self.awaiting:
            lazy_modules.initialize_later(module)
        for target, new, _ in self.copies:
            target.detach().copy_(new.detach(), self.non_blocking)

    def undo(self) -> None:
        """Give the module back exactly what it had, in the order it had it."""
        for name, old_store, old, new_store, new, holder in self.slots:
            latest = new_store.get(name)
            if new_store is not old_store:
                new_store.pop(name, None)
            old_store[name] = old
            if latest is not new and latest is not None and not is_compiling():
                # The module assigned this attribute, as it may a running statistic.
                holder._bind_(name, coerce.fit_tensor(holder, name, latest))
        for store, order in self.orders.values():
            for name in filter(store.__contains__, order):
                store[name] = store.pop(name)
        for target, _, saved in self.copies:
            target.detach().copy_(saved)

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
    return isinstance(entry, NonTensorNode) and entry._is_single_() and entry._first_() is None


def _is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` or forward-mode differentiation is following this tensor."""
    if transforms_active():
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]  # In torch.


def _submodule(module: nn.Module | Node, name: str, path: KeyPath) -> nn.Module | Node:
    found = (
        walk.child_of(module, name) if isinstance(module, Node) else children_of(module).get(name)
    )
    if found is None:
        raise _unknown(module, name, path, "submodule")
    return found


def _store_of(module: nn.Module | Node, name: str, path: KeyPath) -> Store:
    stores: list[Any]  # Any: each is a `Store`, with values of a narrower type.
    if isinstance(module, Node):
        stores = [unwrapped(module)._entries_]
    else:
        stores = [parameters_of(module), buffers_of(module)]
    for store in stores:
        if name in store:
            found: Store = store
            return found
    if isinstance(module.__dict__.get(name), Tensor):
        return module.__dict__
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
