"""Classes that the other cases share."""

from dataclasses import field
from typing import ClassVar

import torch
from torch import Tensor

from tensordict import TensorClass, TensorDict, TypedTensorDict

t = torch.zeros(4)


class Obs(TensorClass):
    pixels: Tensor
    camera: str = "front"


class Step(TensorClass):
    obs: Obs
    reward: Tensor
    done: Tensor | None = None
    info: TensorDict = field(default_factory=lambda: TensorDict(batch_size=[4]))
    gamma: ClassVar[float] = 0.99


class Fixed(TensorClass, frozen=True):
    weight: Tensor


class Prior(TypedTensorDict):
    eta: Tensor
    beta: Tensor


class Observed(Prior):
    y: Tensor
    noise: Tensor | None = None


class Nested(TypedTensorDict):
    prior: Prior
    obs: Obs


class Sealed(TypedTensorDict, frozen=True):
    weight: Tensor


obs = Obs(t, batch_size=[4])
step = Step(obs, t, batch_size=[4])
fixed = Fixed(t, batch_size=[4])
prior = Prior(eta=t, beta=t, batch_size=[4])
observed = Observed(eta=t, beta=t, y=t, batch_size=[4])
nested = Nested(prior=prior, obs=obs, batch_size=[4])
sealed = Sealed(weight=t, batch_size=[4])
td = TensorDict({"pixels": t}, batch_size=[4])
