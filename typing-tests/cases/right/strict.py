"""Strict classes, shapes and per-row values."""

from typing import assert_type

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from right.models import t
from tensordict import PerRow, TensorClass, TypedTensorDict


class Rays(TensorClass, strict=True):
    origin: Float[Tensor, "*batch 3"]
    label: PerRow[str]
    scene: str = "room"
    hit: Bool[Tensor, "*batch"] | None = None
    weight: PerRow[int] | None = None


class Run(TypedTensorDict, strict=True, frozen=True):
    loss: Tensor
    name: str
    label: PerRow[str]


origin = torch.zeros(2, 3)
rays = Rays(origin, ["a", "b"], batch_size=[2])
Rays(origin, "a", batch_size=[2])
Rays(origin, rays.label, weight=PerRow([1, 2]), batch_size=[2])
Rays(origin[None], [["a", "b"]], batch_size=[1, 2])

assert_type(rays.origin, Tensor)
assert_type(rays.hit, Tensor | None)
assert_type(rays.scene, str)
assert_type(rays.label, PerRow[str])
assert_type(rays.label.tolist(), list[str])
assert_type(rays[0].label.item(), str)
assert_type(rays.label[0].item(), str)
rays.label = ["c", "d"]
assert_type(rays.label, PerRow[str])

run = Run(loss=t, name="baseline", label=["a", "b", "c", "d"], batch_size=[4])
assert_type(run.name, str)
assert_type(run[:2].label, PerRow[str])
