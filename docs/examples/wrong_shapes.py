"""Mistakes that pass every type checker. show_checks.py has dry runs find them."""

# The strings in jaxtyping annotations are shapes, not forward references.

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from tensordict import TensorClass, TensorDict, dry_run
from tensordict.nn import TensorDictModule, TensorDictSequential


class Step(TensorClass):
    """One step of an episode, or a batch of them."""

    token: Int[Tensor, "*batch"]
    value: Float[Tensor, "*batch 1"]
    reward: Float[Tensor, "*batch"]


@dry_run
def value_loss(steps: Shaped[Step, "b"]) -> Float[Tensor, ""]:
    """The error of the predicted values."""
    return (steps.value - steps.reward).square().mean()  # mistake: every value meets every reward


@dry_run
def episode_returns(steps: Shaped[Step, "b t"]) -> Float[Tensor, "b"]:
    """The total reward of each episode."""
    return steps.reward.sum(0)  # mistake: a sum over the wrong dimension


@dry_run
def time_first(steps: Shaped[Step, "b t"]) -> Shaped[Step, "t b"]:
    """The same steps, for a recurrent network."""
    return steps.reshape(steps.shape[1], steps.shape[0])  # mistake: a reshape is no transpose


@dry_run
def compact(steps: Step) -> Step:
    """The steps in half the memory."""
    return steps.to(torch.bfloat16)  # mistake: the token ids are cast too


@dry_run
def score(obs: Float[Tensor, "b 4"]) -> Tensor:
    """Run two layers in a row."""
    net = TensorDictSequential(
        TensorDictModule(nn.Linear(4, 8), in_keys=["obs"], out_keys=["hidden"]),
        TensorDictModule(nn.Linear(8, 1), in_keys=["hiden"], out_keys=["score"]),
    )
    data = net(TensorDict(obs=obs))  # mistake: a module reads a key that nobody wrote
    result: Tensor = data["score"]
    return result
