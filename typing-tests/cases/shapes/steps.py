"""Typed containers under pyrefly's shape types."""

import torch
from jaxtyping import Float, Shaped
from shape_extensions import static_jaxtyping
from torch import Tensor

import tensordict
from tensordict import TensorClass, TypedTensorDict


@static_jaxtyping("*batch obs")
class Step(TensorClass, strict=True):
    obs: Float[Tensor, "*batch obs"]
    reward: Float[Tensor, "*batch"]


@static_jaxtyping("*batch")
class State(TypedTensorDict):
    value: Float[Tensor, "*batch"]

    def _any_shape(self) -> "State":
        return self


@static_jaxtyping("b t")
def first(steps: Shaped[Step, "b t"]) -> Float[Tensor, "t"]:
    return steps[0].reward


@static_jaxtyping("b t")
def time_major(states: Shaped[State, "b t"]) -> Shaped[State, "t b"]:
    return states.transpose(0, 1)


@static_jaxtyping("b t")
def totals(steps: Shaped[Step, "b t"]) -> Float[Tensor, "b"]:
    return steps.clone().reward.sum(1)


steps = Step(torch.zeros(4, 5, 3), torch.zeros(4, 5), batch_size=[4, 5])
states = State(value=torch.zeros(4, 5), batch_size=[4, 5])
first(steps) + steps[0].reward + steps.unbind(0)[1].reward + steps.mean(0).reward
steps.reshape(-1).reward + steps.flatten().reward + torch.zeros(20)
time_major(states).value + states.permute(1, 0).value
steps[0] = steps[1]
for row in states:
    row.value + states[0]["value"] + torch.zeros(5)
rows: list[State] = [states, states]
tensordict.cat(rows).value + torch.zeros(8, 5)


@static_jaxtyping("b t")
def mistakes(steps: Shaped[Step, "b t"], states: State) -> Float[Tensor, "b"]:
    Step(torch.zeros(4, 5, 3), torch.zeros(4, 6))  # expect: field-type
    steps.reward = torch.zeros(3)  # expect: assigned-type
    states[0].valeu  # expect: unknown-attribute
    return steps.reward.sum(0)  # expect: returned-shape
