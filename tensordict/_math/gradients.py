"""Autograd over the leaves of a tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from tensordict._core import deprecations
from tensordict._core.errors import DimensionError, show_key
from tensordict._core.node import Described, Entry, EntryInfo, N, Node, kind_of
from tensordict._core.types import KeyPath, Plan, Value
from tensordict._math import pairwise, search
from tensordict._torch.tensors import base_of
from tensordict._tree import structure, walk
from tensordict._tree.rebuild import Rebuild
from tensordict._tree.write import coerce

_Match: TypeAlias = tuple[KeyPath, Node, Tensor | EntryInfo, Tensor | None]


def grad_of(leaf: Tensor) -> Tensor | None:
    """The gradient, without the warning that torch gives for a tensor inside a graph."""
    return leaf.grad if leaf.is_leaf or leaf.retains_grad else None


def collect(node: N, find: Callable[[Tensor], Tensor | None]) -> N | None:
    """A tree of what `find` gives for each leaf, without those for which it gives None."""
    if not search.any_tensor(node, lambda leaf: find(leaf) is not None):
        return None
    return _Collection(find).run(node)


class _Collection(Rebuild):
    def __init__(self, find: Callable[[Tensor], Tensor | None]) -> None:
        self.find = find

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: object) -> Entry | None:
        if isinstance(entry, Node):
            return kind_of(entry).carried(entry)
        found = self.find(entry)
        if found is None or type(found) is type(entry) is Tensor:
            return found
        return kind_of(entry).computed(found, holder._shape_)

    def container(
        self, node: Node, entries: dict[str, Entry], others: object, path: KeyPath
    ) -> Node | None:
        return structure.like(node, entries) if entries or not node._keys_() else None


def set_requires_grad(node: Node, wanted: bool) -> None:
    """Change the flag of every tensor, or of none."""
    changing = []
    for path, _, leaf in walk.entries(node, by_member=True):
        if isinstance(leaf, Tensor):
            if leaf.requires_grad == wanted:
                continue
            if wanted and not (leaf.is_floating_point() or leaf.is_complex()):
                problem = (
                    f"is {leaf.dtype}, and only floating point and complex tensors can have one"
                )
            elif not leaf.is_leaf:
                problem = "is computed, so use detach()"
            else:
                changing.append(leaf)
                continue
        elif wanted and walk.is_tensor(leaf):
            problem = "is read anew from storage each time, so call clone() first"
        else:
            continue
        raise RuntimeError(
            f"Cannot change whether {show_key(path)} needs a gradient: it {problem}."
        )
    for tensor in changing:
        tensor.requires_grad_(wanted)


def detach_in_place(node: Node) -> None:
    """Cut every tensor off from its graph, or none."""
    found = walk.entries(node, by_member=True)
    watched = [(p, leaf) for p, _, leaf in found if isinstance(leaf, Tensor) and leaf.requires_grad]
    for path, leaf in watched:
        if base_of(leaf) is not None:
            raise RuntimeError(
                f"Key {show_key(path)} is a view, so it needs detach(), not detach_()."
            )
    for _, leaf in watched:
        leaf.detach_()


def set_data(node: Node, source: Node) -> None:
    """Point the tensors of `node` at the storage of those that `source` has."""
    _check_container(source, "data")
    if source._shape_ != node._shape_:
        raise DimensionError(
            f"data must have batch size {list(node._shape_)}, not {list(source._shape_)}."
        )
    for path, _, _ in walk.listed(source, leaves_only=True):
        walk.holder_of(node, path)
    plan: Plan = []
    for path, holder, leaf, new in _beside(node, source):
        if new is None:
            continue
        coerce.fit_tensor(holder, path[-1], new)
        probe = (
            leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else None
        )
        try:
            if probe is not None:
                probe.data = new
            elif (leaf.shape, leaf.dtype) != (new.shape, new.dtype):
                raise RuntimeError(f"A stored entry stays {leaf.dtype}{list(leaf.shape)}.")
        except RuntimeError as error:
            raise pairwise.at_key(error, path) from None
        plan.append((holder._modify_, path[-1], partial(_point_at, new)))
    node._commit_(plan)


def set_grad(node: Node, source: Node) -> None:
    """Give each tensor the gradient that `source` has for it, copied into any that exists."""
    _check_container(source, "grad")
    pairs: list[tuple[Tensor, Tensor]] = []
    for path, _, leaf, new in _beside(node, source):
        if isinstance(leaf, EntryInfo):
            raise RuntimeError(f"Key {show_key(path)} is in storage, where it has no gradient.")
        if new is None:
            raise pairwise.one_sided(path, False, "Each tensor needs a gradient.")
        if (new.shape, new.dtype, new.device) != (leaf.shape, leaf.dtype, leaf.device):
            raise RuntimeError(
                f"The gradient of {show_key(path)} must be {leaf.dtype}{list(leaf.shape)} on "
                f"{leaf.device}, but it is {new.dtype}{list(new.shape)} on {new.device}."
            )
        pairs.append((leaf, new))
    for tensor, new in pairs:
        if (old := grad_of(tensor)) is None:
            tensor.grad = new
        else:
            old.copy_(new)


def roots(node: Node, gradient: Node | None) -> tuple[list[Tensor], list[Tensor | None]]:
    """The tensors to differentiate, and the gradient to start from at each."""
    if gradient is not None:
        _check_container(gradient, "The gradient of a container")
    outputs: list[Tensor] = []
    starts: list[Tensor | None] = []
    for path, _, leaf, start in _beside(node, gradient):
        if not (isinstance(leaf, Tensor) and leaf.requires_grad):
            continue
        needs_start = gradient is not None or leaf.numel() != 1
        if start is None and needs_start and not kind_of(leaf).has_rows:
            _pass_over(leaf, path)
            continue
        if start is None and gradient is not None:
            raise pairwise.one_sided(path, False, "The gradient needs each key that requires grad.")
        if start is None and leaf.numel() != 1:
            raise RuntimeError(
                f"Key {show_key(path)} has shape {list(leaf.shape)}, and only a single element "
                "can do without a gradient. Pass one, or reduce the container first."
            )
        outputs.append(leaf)
        starts.append(start)
    if not outputs:
        raise RuntimeError(
            "No tensor in the container requires grad, so there is nothing to differentiate."
        )
    return outputs, starts


def targets(inputs: Node | Tensor | Sequence[Node | Tensor]) -> list[Tensor]:
    """The tensors to differentiate by. A container gives those that require grad."""
    if isinstance(inputs, Node):
        return [leaf for leaf in walk.live_tensors(inputs) if leaf.requires_grad]
    if isinstance(inputs, Tensor):
        return [inputs]
    return [leaf for item in inputs for leaf in targets(item)]


def grad(
    outputs: Sequence[Node | Tensor],
    inputs: Sequence[Node | Tensor],
    grad_outputs: Value = None,
    **options: Value,
) -> Value:
    """`torch.autograd.grad`. One container as the input gives one container, and no tuple."""
    given = (
        grad_outputs if isinstance(grad_outputs, (list, tuple)) else [grad_outputs] * len(outputs)
    )
    tensors: list[Tensor] = []
    starts: list[Value] = []
    for output, start in zip(outputs, given, strict=True):
        found = roots(output, start) if isinstance(output, Node) else ([output], [start])
        tensors += found[0]
        starts += found[1]
    leaves = targets(inputs)
    grads = torch.autograd.grad(tensors, leaves, starts, **options)
    by_id = {id(leaf): value for leaf, value in zip(leaves, grads, strict=True)}

    def find(leaf: Tensor) -> Tensor | None:
        return by_id.get(id(leaf))

    results = tuple([collect(x, find) if isinstance(x, Node) else find(x) for x in inputs])
    return results[0] if len(inputs) == 1 and isinstance(inputs[0], Node) else results


def _pass_over(leaf: Tensor, path: KeyPath) -> None:
    """Reductions leave a tensor without rows as it is, so it is no part of a reduced loss."""
    base = base_of(leaf)
    if not (leaf.is_leaf or (base is not None and base.is_leaf)):
        deprecations.warn(
            UserWarning,
            f"Nothing is differentiated from key {show_key(path)}, as sum() and mean() do not "
            f"reduce an {type(leaf).__name__}. Reduce it yourself, or pass a gradient for it.",
        )


def _point_at(new: Tensor, leaf: Tensor) -> None:
    leaf.data = new


def _check_container(value: object, name: str) -> None:
    if not isinstance(value, Node):
        raise TypeError(f"{name} must be a container, but got a {type(value).__name__}.")


def _beside(node: Node, other: Node | None) -> list[_Match]:
    """Each stored tensor, unread, with its path, its holder, and its match in `other`."""
    matching = _Matching()
    matching.run(node, (other,))
    return matching.found


class _Matching(Rebuild):
    """Goes down two trees side by side, and builds nothing."""

    reads = False

    def __init__(self) -> None:
        self.found: list[_Match] = []

    def leaf(
        self, holder: Node, path: KeyPath, entry: Described, others: Sequence[Node | None]
    ) -> None:
        if not isinstance(entry, Node) and walk.is_tensor(entry):
            partner = self.below(others[0], path)
            if isinstance(partner, Node):
                raise pairwise.unlike_kinds(path)
            self.found.append((path, holder, entry, partner))

    def child(
        self, holder: Node, path: KeyPath, entry: Node, others: Sequence[Node | None]
    ) -> None:
        partner = self.below(others[0], path)
        if isinstance(partner, Tensor):
            raise pairwise.unlike_kinds(path)
        self.run(entry, (walk.as_child(partner),), path)

    def container(
        self, node: Node, entries: dict[str, Entry], others: object, path: KeyPath
    ) -> None:
        return None
