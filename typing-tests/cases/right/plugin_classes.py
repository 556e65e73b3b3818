"""Class forms that need the plugin."""
# checkers: plugin

from dataclasses import dataclass
from typing import Annotated, Generic, NotRequired, Self, TypeAlias, TypedDict, TypeVar, assert_type

import torch
from torch import Tensor

import tensordict as lib
from right.models import Obs, Prior, t
from tensordict import TensorClass, TypedTensorDict, tensorclass
from tensordict import TensorClass as Record

T = TypeVar("T")
DEBUG = bool(t.numel())

Frozen = TensorClass["frozen"]
Snapshot: TypeAlias = TypedTensorDict["frozen", "shadow"]


class Early(TensorClass["nocast"]):
    later: "Later | None" = None


class Later(lib.TensorClass["frozen", "nocast"]):
    count: int


class Latest(Later):
    extra: int = 0


class Renamed(Record["strict", "skip_post_init_on_rebuild"], kw_only=True):
    x: Tensor


class Aliased(Frozen):
    x: Tensor


class Wide(Obs["shadow"]):
    sum: Tensor | None = None


class Saved(Snapshot):
    data: Tensor
    device: str


class Boxed(TensorClass["nocast"], Generic[T]):
    item: T


class Checked(TensorClass, strict=DEBUG):
    x: Tensor


class Outer:
    class Inner(TensorClass["frozen"]):
        x: Tensor


def local() -> None:
    class Inner(TensorClass["nocast", "shadow"]):
        max: int

    class Deeper(Inner):
        min: int

    assert_type(Deeper(1, 2, batch_size=[]).min, int)


local()
assert_type(Early(Later(1)).later, Later | None)
assert_type(Latest(1, 2).clone(), Latest)
assert_type(Renamed(x=t, batch_size=[4])[0], Renamed)
assert_type(Wide(t).sum, Tensor | None)
assert_type(Saved(data=t, device="disk").data, Tensor)
assert_type(Boxed(3).item, int)
assert_type(Outer.Inner(t).x, Tensor)


class Layout(TensorClass, shadow=True):
    batch_size: str
    names: Tensor


assert_type(Layout(batch_size="large", names=t, device="cpu").batch_size, str)


@dataclass
class Plain:
    x: Tensor


@tensorclass
class Frame(Plain):
    camera: str = "front"

    def first(self) -> Self:
        return self[0]

    def flat(self) -> None:
        self.batch_size = []


class Stereo(Frame):
    right: Tensor | None = None


@lib.tensorclass(frozen=True, kw_only=True, shadow=True)
class Still:
    mean: Tensor


@tensorclass(nocast=True)
class Counted(Obs):
    count: int = 0


@tensorclass
class Pair(Generic[T]):
    item: T


frame = Frame(t, batch_size=[4], device="cpu", names=["env"])
base: TensorClass = frame
assert_type(frame.to("cpu")[None], Frame)
assert_type(frame.first(), Frame)
assert_type(frame.batch_size, torch.Size)
assert_type(frame.data, Frame)
assert_type(lib.stack([frame, frame]), Frame)
assert_type(Stereo(t, "rear", t, batch_size=[4]).clone(), Stereo)
assert_type(Still(mean=t, batch_size=[4]).mean, Tensor)
assert_type(Counted(t, count=1).clone(), Counted)
assert_type(Pair(t, batch_size=[4])[0].item, Tensor)


class Traced(Prior):
    trace: NotRequired[Tensor]
    note: Annotated[NotRequired[Tensor], "why"]

    @classmethod
    def start(cls) -> Self:
        return cls(eta=t, beta=t)


class Config(TypedDict):
    seed: NotRequired[int]


config: Config = {}
assert_type(Traced.start().get("trace"), Tensor | None)
assert_type(Traced(eta=t, beta=t, trace=t).trace, Tensor)
