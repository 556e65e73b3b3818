"""Right programs that not every checker accepts."""

from typing import NotRequired, assert_type

import torch
from torch import Tensor

from right.models import Fixed, Obs, Prior, obs, prior, t
from tensordict import MetaData, TensorClass, TypedTensorDict, tensorclass


class Loose(TensorClass["nocast"]):  # expect: bracket-form
    count: int


class StillFixed(Fixed):  # expect: inherited-frozen
    bias: Tensor


class FinalStage(Prior, frozen=True):  # expect: frozen-stage
    y: Tensor


class Totals(TensorClass, shadow=True):
    sum: Tensor  # expect: shadow


class Traced(TypedTensorDict):
    trace: NotRequired[Tensor]  # expect: not-required


@tensorclass
class Frame:
    pixels: Tensor


assert_type(Totals(sum=t).sum, Tensor)
assert_type(Frame(t).pixels, Tensor)
Frame(t).clone()  # expect: decorator-members
Frame(t, batch_size=[4])  # expect: decorator-members
torch.stack([obs, obs])  # expect: torch-join
assert_type(prior["eta"], Tensor)  # expect: key-type
Prior({"eta": t, "beta": t})  # expect: mapping-form
Obs(t, camera=MetaData("front"))  # expect: wrapper-value
