"""Keys, unpacking and torch's joins, which need the plugin."""
# checkers: plugin

from collections.abc import Sequence
from dataclasses import field
from typing import Any, Final, Generic, Literal, TypedDict, TypeVar, assert_type

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from right.models import (
    Nested,
    Obs,
    Observed,
    Prior,
    Step,
    nested,
    obs,
    observed,
    prior,
    step,
    t,
    td,
)
from tensordict import MetaData, PerRow, TensorClass, TensorDict, TensorDictBase, TypedTensorDict

T = TypeVar("T")
C = TypeVar("C", bound=TensorClass)
ETA: Final = "eta"

assert_type(prior[ETA], Tensor)
assert_type(prior[("eta",)], Tensor)
assert_type(nested["prior"], Prior)
assert_type(nested["prior", "eta"], Tensor)
assert_type(nested["obs", ("pixels",)], Tensor)
assert_type(prior.get("eta"), Tensor)
assert_type(observed.get("noise"), Tensor | None)
assert_type(observed.get("noise", t), Tensor)
assert_type(step.get("obs"), Obs)
assert_type(step.get(("obs", "camera")), str)
assert_type(step.get("done"), Tensor | None)
assert_type(prior.clone().pop("eta"), Tensor)

# What the plugin cannot know, it leaves alone.
assert_type(prior.get("y", None), Any)
assert_type(step.get(("info", "anything")), Any)
assert_type(prior["eta".lower()], Any)
prior.select("eta", "y", strict=False)
prior.select(*["eta"])
prior.clone().pop("y", None)


def read(state: Nested, key: Literal["prior", "obs"], any_stage: TypedTensorDict) -> None:
    assert_type(state[key], Prior | Obs)
    assert_type(any_stage["eta"], Any)


read(nested, "obs", prior)

state = observed.clone()
state["eta"] = t
state[0] = observed[1]
state.set("noise", None).set("noise", t).set_("y", t)
del state["noise"]
state.update({"eta": t}, beta=t)
state.replace({"eta": t})
step.clone().set(("obs", "camera"), "rear").set(("info", "anything"), t)
step.replace(reward=t, done=None)
step.clone().update({"obs": {"pixels": t}}, inplace=True)
step.select("reward", ("obs", "pixels")).exclude("done")
obs.clone().set("camera", MetaData("rear"))


class Text(TensorClass, strict=True):
    label: PerRow[str]
    mode: Literal["train", "test"] = "train"


text = Text(["a", "b"], batch_size=[2])
assert_type(text.set("label", ["c", "d"]).set("mode", "test").get("label"), PerRow[str])


class Slot(TypedTensorDict, Generic[T]):
    item: T


assert_type(Slot(item=obs)["item", "pixels"], Tensor)
assert_type(Slot[Tensor](**Slot(item=t))["item"], Tensor)


class Defaults(TypedTensorDict):
    plain: Tensor | None = None
    made: Tensor = field(default_factory=lambda: t)
    name: str = "run"


class Stored(Defaults, strict=True): ...


assert_type(Defaults().get("made"), Tensor)
assert_type(Defaults().get("name"), str | None)
assert_type(Stored().get("name"), str)
assert_type(Stored().get("plain"), Tensor | None)
assert_type(step.get("done", t), Tensor | None)


class Shadowed(TensorClass):
    x: Tensor

    def select(self, *keys: Any, **options: Any) -> Any:
        return keys


Shadowed(t).select("anything")


class Extra(TypedDict):
    y: Tensor


class Record(TensorClass):
    eta: Tensor
    beta: Tensor


extra: Extra = {"y": t}
opaque: dict[str, Any] = {"y": t}
Observed(**prior, y=t)
Observed(**observed, noise=t)
Observed(**prior, **extra)
Observed(**prior, **opaque)
Observed(**prior.exclude("eta"), eta=t, y=t)
Prior(**observed.select("eta", "beta"))
Prior(**observed.exclude(*["y"]))
Record(**prior, batch_size=[4])
Record(t, **prior.select("beta"))


class Depth(Obs): ...


def join(rows: Sequence[C], bases: list[TensorDictBase]) -> C:
    assert_type(torch.cat(bases), TensorDictBase)
    return torch.stack(rows)


def join_variadic(rows: tuple[Obs, *tuple[Obs, ...]], pair: tuple[Obs, Depth]) -> None:
    assert_type(torch.stack(rows), Obs)
    assert_type(torch.cat(pair), Obs)


many = [obs, obs]
assert_type(join(many, [td]), Obs)
assert_type(torch.stack([step, step], dim=1), Step)
assert_type(torch.stack([obs, *many]), Obs)
assert_type(torch.stack([row for row in obs]), Obs)
assert_type(torch.stack(obs.unbind(0)), Obs)
assert_type(torch.stack([obs] * 2, out=torch.stack(many)), Obs)
assert_type(torch.cat(tensors=(prior, prior)), Prior)
assert_type(torch.cat([torch.cat([td, td]), td]), TensorDict)
assert_type(torch.cat([row.pixels for row in many]), Tensor)
assert_type(torch.zeros_like(prior), Prior)
assert_type(torch.squeeze(torch.unsqueeze(obs, 0), 0), Obs)
assert_type(torch.gather(prior, 0, torch.tensor([1])), Prior)
assert_type(torch.unbind(obs), tuple[Obs, ...])
assert_type(torch.split(obs, 2)[0], Obs)
assert_type(torch.zeros_like(t), Tensor)
loader = DataLoader(obs, batch_size=2)
assert_type(loader, DataLoader[Obs])
