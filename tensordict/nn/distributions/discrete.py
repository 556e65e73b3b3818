"""Categories as one-hot tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Categorical, RelaxedOneHotCategorical

__all__ = ["OneHotCategorical", "rand_one_hot"]


def _one_hot(index: Tensor, count: int) -> Tensor:
    # torch's one_hot reads the indices, which vmap does not allow.
    return (index.unsqueeze(-1) == torch.arange(count, device=index.device)).long()


def rand_one_hot(values: Tensor, do_softmax: bool = True) -> Tensor:
    """Draw one category along the last dimension of logits or, without softmax, probabilities."""
    bounds = (values.softmax(-1) if do_softmax else values).cumsum(-1)
    passed = bounds[..., :-1] <= torch.rand_like(bounds[..., :1])
    return _one_hot(passed.sum(-1), values.shape[-1])


class OneHotCategorical(Categorical):
    """A `Categorical` whose values are one-hot `long` tensors.

    Give either `logits` or `probs`. A trailing dimension of size 1 after the categories is dropped.
    """

    num_params: int = 1

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, **kwargs: bool | None
    ) -> None:
        super().__init__(probs=_squeezed(probs), logits=_squeezed(logits), **kwargs)

    def log_prob(self, value: Tensor) -> Tensor:
        """Score a one-hot tensor."""
        score: Tensor = super().log_prob(value.argmax(-1))  # type: ignore[no-untyped-call]  # In torch.
        return score

    @property
    def mode(self) -> Tensor:
        """The first of the most likely categories."""
        return _one_hot(self.logits.argmax(-1), self.param_shape[-1])

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode."""
        return self.mode

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw categories."""
        index = super().sample(torch.Size(sample_shape or ()))  # type: ignore[no-untyped-call]  # In torch.
        return _one_hot(index, self.param_shape[-1])

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw one-hot floats that have the gradient of a relaxed sample."""
        relaxed = RelaxedOneHotCategorical(self.logits.new_ones(()), logits=self.logits)
        soft = relaxed.rsample(torch.Size(sample_shape or ()))
        return _one_hot(soft.argmax(-1), soft.shape[-1]) + (soft - soft.detach())


def _squeezed(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim < 2 else parameter.squeeze(-1)
