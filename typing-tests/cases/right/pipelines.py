"""Stages joined with `>>`, and the keys of modules."""

from typing import assert_type

from torch import Tensor, nn

from tensordict import NestedKey, TensorClass, TensorDict
from tensordict.nn import (
    Pipeline,
    TensorClassModuleBase,
    TensorDictModule,
    TensorDictModuleBase,
    stage,
)


class Clip(TensorClass):
    wave: Tensor


class Framed(Clip):
    frames: Tensor


class Heard(Framed):
    logits: Tensor


class Frame(TensorClassModuleBase[Clip, Framed]):
    def forward(self, x: Clip) -> Framed:
        return Framed(x.wave, x.wave.unfold(-1, 4, 4), batch_size=x.batch_size)


def record(wave: Tensor) -> Clip:
    return Clip(wave)


def hear(x: Framed) -> Heard:
    return Heard(x.wave, x.frames, x.frames.sum(-1), batch_size=x.batch_size)


def guess(x: Heard) -> Tensor:
    return x.logits.argmax(-1)


def loudness(x: Clip) -> float:
    return float(x.wave.abs().max())


def joins(clip: Clip, table: TensorDict, layer: TensorDictModule) -> None:
    assert_type(Frame() >> hear, Pipeline[Clip, Heard])
    assert_type(record >> Frame(), Pipeline[Tensor, Framed])
    assert_type((Frame() >> (stage(hear) >> guess))(clip), Tensor)
    assert_type((Frame() >> hear >> loudness)(clip), float)
    assert_type((Frame() >> Frame())(clip), Framed)
    (Frame() >> (lambda x: x.frames))(clip)
    (stage(guess) >> nn.Flatten()).parameters()
    (stage(layer) >> layer)(table)
    wider: TensorClassModuleBase[Heard, Clip] = Frame()
    print(wider)


class Listed(TensorDictModuleBase):
    in_keys = ["wave", ("next", "wave")]


class Given(TensorDictModuleBase):
    def __init__(self, names: list[str], paths: list[tuple[str, str]]) -> None:
        super().__init__()
        self.in_keys = names
        self.out_keys = paths

    def all_keys(self) -> list[NestedKey]:
        return self.in_keys + self.out_keys
