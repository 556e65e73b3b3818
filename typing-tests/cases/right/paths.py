"""Each import path leads to the one class, and names shared with modules to the functions."""

from typing import assert_type

from torch import Tensor

import tensordict
from right.models import obs, t
from tensordict.base import TensorDictBase
from tensordict.tensorclass import TensorClass, tensorclass
from tensordict.typedtensordict import TypedTensorDict


@tensordict.tensorclass
class Frame:
    pixels: Tensor


@tensorclass(frozen=True)
class Still:
    pixels: Tensor


class Pose(TensorClass):
    xyz: Tensor


class State(TypedTensorDict):
    xyz: Tensor


assert_type(Frame(t).pixels, Tensor)
assert_type(Still(t).pixels, Tensor)
assert_type(Pose(t, batch_size=[4])[0], Pose)
base: TensorClass = obs
other: tensordict.TensorClass = Pose(t)
mapping: TensorDictBase = State(xyz=t)
typed: tensordict.TypedTensorDict = State(xyz=t)
