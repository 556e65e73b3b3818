"""Gathering the parameters and buffers of modules into containers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tensordict._core import build
from tensordict._core.errors import show_key
from tensordict._core.node import Entry, Node
from tensordict._core.types import KeyPath
from tensordict._modules import lazy_modules
from tensordict._torch.modules import buffers_of, children_of, parameters_of
from tensordict._tree import casting, combine, walk
from tensordict._tree.write import coerce


def collect(module: nn.Module, use_state_dict: bool = False, filter_empty: bool = True) -> Node:
    """The tensors of a module themselves, with a nested container for each submodule."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module, but got a {type(module).__name__}.")
    if use_state_dict:
        return unflattened(module.state_dict())
    if isinstance(module, Node):
        shared = coerce.shallow_copy(module)._read_all_()
        return build.dense(dict(shared), module._shape_, module._device_, module._names_)
    registered = [*parameters_of(module).items(), *buffers_of(module).items()]
    entries: dict[str, Entry] = {name: tensor for name, tensor in registered if tensor is not None}
    for name, child in children_of(module).items():
        if child is not None:
            below = collect(child, False, filter_empty)
            if below._entries_ or not filter_empty:
                entries[name] = below
    return build.dense(entries, (), None, None)


def unflattened(state: dict[str, Tensor]) -> Node:
    """A module's state dict as a tree."""
    tree = build.dense({}, (), None, None)
    coerce.fill(tree, {tuple(name.split(".")): value for name, value in state.items()})
    return tree


def stack(trees: Sequence[Node], lazily: bool, expand_identical: bool) -> Node:
    """Stack what `collect` gave for several modules. A dense stack has parameters of its own."""
    if not trees:
        raise ValueError("from_modules() needs at least one module.")
    leaves = [walk.leaves(tree) for tree in trees]
    if lazily:
        for path, leaf in [item for found in leaves for item in found.items()]:
            if isinstance(leaf, Tensor) and nn.parameter.is_lazy(leaf):
                raise RuntimeError(
                    f"{show_key(path)} is not initialised yet. Call each lazy module once first, "
                    "or pass lazy_stack=False."
                )
        return build.lazy(list(trees), 0, None)

    def like_original(path: KeyPath, stacked: Tensor) -> Tensor:
        first = leaves[0][path]
        assert isinstance(first, Tensor)
        if nn.parameter.is_lazy(first):
            trained = isinstance(first, nn.Parameter)
            return lazy_modules.empty_stack(stacked, trained, first.requires_grad)
        if expand_identical and all(found[path] is first for found in leaves):
            return first.expand(stacked.shape)
        if isinstance(first, nn.Parameter):
            return nn.Parameter(stacked, first.requires_grad)
        return nn.Buffer(stacked)

    with torch.no_grad():
        dense = combine.stack([tree._map_(lazy_modules.placeholder, True) for tree in trees], 0)
    return casting.map_with_path(dense, like_original)
