"""Gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from tensordict._core.locking import lock
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._math import gradients, search
from tensordict._math.pairwise import unary
from tensordict._tree import walk


class AutogradOps(Node):
    """The autograd members of a tensor, for all leaves at once."""

    def detach(self) -> Self:
        """Return views of the tensors that are cut off from the autograd graph."""
        return unary(self, Tensor.detach, views=True)

    def detach_(self) -> Self:
        """Cut the tensors themselves off from the autograd graph."""
        gradients.detach_in_place(self)
        return self

    @property
    def data(self) -> Value:  # Not Self: a field of a tensorclass may take this name.
        """Views of the tensors that autograd does not watch.

        Assigning a container points each tensor that it has a key for at its storage.
        """
        return unary(self, _data_of, views=True)

    @data.setter
    def data(self, value: Value) -> None:
        gradients.set_data(self, value)

    @property
    def grad(self) -> Self | None:
        """The gradients of the tensors that have one, or None if none has.

        Assign a container with a gradient for each tensor, or None to drop them all.
        """
        result = gradients.collect(self, gradients.grad_of)
        return lock(result) if result is not None and self._locked_ else result

    @grad.setter
    def grad(self, value: Node | None) -> None:
        if value is None:
            AutogradOps.zero_grad(self)
        else:
            gradients.set_grad(self, value)

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires a gradient."""
        return search.any_tensor(self, lambda leaf: leaf.requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set the flag of every tensor. If one cannot take it, none is changed."""
        gradients.set_requires_grad(self, requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Drop the gradient of every tensor, or else fill it with zeros."""
        for leaf in walk.live_tensors(self):
            if (grad := gradients.grad_of(leaf)) is None:
                continue
            if set_to_none:
                leaf.grad = None
            else:
                (grad.detach() if grad.requires_grad else grad).zero_()
        return self

    def backward(
        self,
        gradient: Node | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Node | Sequence[Tensor] | None = None,
    ) -> None:
        """Differentiate all tensors that require a gradient, in one pass through the graph.

        Args:
            gradient: The gradient at each of them. Without it, each must have one element.
            retain_graph: Keep the graph for another pass.
            create_graph: Record the pass, for higher derivatives.
            inputs: Accumulate gradients only in these tensors.
        """
        outputs, starts = gradients.roots(self, gradient)
        targets = None if inputs is None else gradients.targets(inputs)
        torch.autograd.backward(outputs, starts, retain_graph, create_graph, inputs=targets)


def _data_of(leaf: Tensor) -> Tensor:
    return leaf.data
