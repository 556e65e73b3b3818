"""Stages that do not fit together."""

from right.pipelines import Clip, Frame, Framed, Heard, guess, hear, record
from tensordict.nn import TensorClassModuleBase, stage


def joins(clip: Clip) -> None:
    print(Frame() >> guess)  # expect: stage-order
    print(stage(guess) >> hear)  # expect: stage-order
    print(stage(record) >> stage(hear))  # expect: stage-order
    print(guess >> Frame())  # expect: stage-order
    (stage(hear) >> guess)(clip)  # expect: pipeline-input
    print((Frame() >> hear)(clip).logit)  # expect: unknown-attribute


def narrower(module: TensorClassModuleBase[Framed, Heard]) -> None: ...


narrower(Frame())  # expect: pipeline-input
