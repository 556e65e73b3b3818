"""Constructors, inheritance and class keywords."""

import abc
import dataclasses
from dataclasses import KW_ONLY, InitVar, field
from typing import Any, Generic, Self, TypeVar, assert_type

import torch
from torch import Tensor

from right.models import Fixed, Obs, Observed, Prior, Step, obs, prior, t
from tensordict import TensorClass, TypedTensorDict, is_inexact

T = TypeVar("T")

assert_type(Step(obs, t, batch_size=4), Step)
Obs(pixels=t, camera="rear", batch_size=t.shape, device=t.device, names=["env"], lock=True)
Obs(t, "rear", batch_size=(4,), device="cpu", names=[None])
Obs(t, batch_size=None, device=None, names=None)
Prior(eta=t, beta=t, batch_size=[4], device="cpu", names=("env",), non_blocking=False, lock=True)
assert_type(Observed(**prior, y=t, batch_size=prior.batch_size), Observed)
assert_type(dataclasses.replace(obs, camera="rear"), Obs)


class Depth(Obs):
    distance: Tensor | None = None


class FixedBias(Fixed, frozen=True):
    bias: Tensor


class Tuned(TensorClass, tensor_only=True, skip_post_init_on_rebuild=True, cast_filter=is_inexact):
    x: Tensor
    inner: Obs | None = None


class Loose(Tuned, tensor_only=False, nocast=True):
    count: int = 0


class Named(TensorClass, kw_only=True):
    low: Tensor | None = None
    high: Tensor


class Positional(Named):
    first: Tensor


class Split(TensorClass, strict=True):
    x: Tensor
    _: KW_ONLY
    note: str = field(default="", repr=False)


Depth(t, "rear", t, batch_size=[4])
FixedBias(t, t, batch_size=[4])
assert_type(Loose(t, count=3).count, int)
Named(high=t)
Split(t, note="kept")


class Scaled(TensorClass):
    x: Tensor
    gain: InitVar[float] = 1.0

    def __post_init__(self, gain: float) -> None:
        self.x = self.x * gain

    @classmethod
    def zeros(cls, n: int) -> Self:
        return cls(torch.zeros(n), batch_size=[n])


assert_type(Scaled(t, gain=2.0), Scaled)
assert_type(Scaled.zeros(2), Scaled)


class Points(TensorClass):
    xyz: Tensor

    def __init__(self, n: int) -> None:
        self.xyz = torch.zeros(n, 3)
        self.batch_size = [n]


class Blank(Obs):
    def __init__(self, n: int) -> None:
        super().__init__(torch.zeros(n), batch_size=[n])


assert_type(Points(4)[:2], Points)
Points(4, device="cpu")  # expect: custom-init-keywords
Blank(4)


class Clamped(TensorClass):
    x: Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.clamp(0, 1) if name == "x" else value)


class Shape(TensorClass, abc.ABC):
    @abc.abstractmethod
    def area(self) -> Tensor: ...


class Square(Shape):
    side: Tensor

    def area(self) -> Tensor:
        return self.side**2


assert_type(Square(t).area(), Tensor)


class Box(TensorClass, Generic[T]):
    item: T


class ObsBox(Box[Obs]):
    extra: Tensor


class Slot(TypedTensorDict, Generic[T]):
    item: T


assert_type(Box(obs, batch_size=[4])[0].item, Obs)
assert_type(Box[Tensor](t).item, Tensor)
assert_type(ObsBox(obs, t).item, Obs)
assert_type(Slot(item=obs).item, Obs)


class Tree(TensorClass):
    value: Tensor
    left: "Tree | None" = None


assert_type(Tree(t, Tree(t)).left, Tree | None)


class Packet(TensorClass):
    data: Tensor
    fields: str


assert_type(Packet(t, "a").data, Tensor)
assert_type(Packet(t, "a").fields, str)


class Tagged(TensorClass):
    def __init_subclass__(cls, tag: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)


class Labelled(Tagged, tag="a"):  # expect: own-keyword
    x: Tensor


match obs:
    case Obs(pixels, camera=camera):
        assert_type(pixels, Tensor)
        assert_type(camera, str)
