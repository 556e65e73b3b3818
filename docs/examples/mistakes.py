"""Typical mistakes, each marked by a comment. show_checks.py has mypy and pyright find them."""

import torch
from torch import Tensor

import tensordict
from tensordict import TensorClass, TypedTensorDict


class Outcome(TensorClass):
    """What came of an action."""

    reward: Tensor
    bonus: Tensor | None = None


class Step(TensorClass):
    """One step of an episode."""

    obs: Tensor
    next: Outcome


class Goal(TensorClass, frozen=True):
    """A target that must not change."""

    position: Tensor


class Memory(TypedTensorDict):
    """What a recurrent policy carries along."""

    hidden: Tensor


@tensordict.dry_run
def total(outcome: Outcome) -> Tensor:
    """Add up the rewards."""
    return outcome.reward.sum()


def mistakes(step: Step, goal: Goal, memory: Memory) -> None:
    """Each line is wrong."""
    x = torch.zeros(8)
    Step(obs=x, batch_size=[8])  # mistake: a field is missing
    Outcome(reward=x, bonsu=x)  # mistake: a keyword is misspelt
    Outcome(reward="high")  # mistake: a value has the wrong type
    print(step[:4].to("cpu").next.rewrad)  # mistake: a typo, after indexing and moving
    print(tensordict.stack([step, step]).observation)  # mistake: no such field, after stacking
    print(step.next.bonus.mean())  # mistake: the field may be None
    total(step.reshape(2, 4))  # mistake: a Step is no Outcome
    step.next = x  # mistake: a tensor in place of a nested class
    goal.position = x  # mistake: the class is frozen
    print(memory.hiden)  # mistake: a typo on a TypedTensorDict
