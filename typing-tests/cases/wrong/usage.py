"""Mistakes in the use of an instance."""

from typing import Self

import torch
from torch import Tensor, nn

import tensordict
from right.models import (
    Fixed,
    Obs,
    Prior,
    Step,
    fixed,
    nested,
    obs,
    prior,
    sealed,
    step,
    t,
    td,
)
from tensordict import PerRow, TensorClass, key_of, tensorclass
from tensordict.nn import TensorClassModuleBase, TensorDictModule


@tensorclass(frozen=True)
class Still:
    pixels: Tensor


class Text(TensorClass):
    label: PerRow[str]


def attributes(still: Still, text: Text) -> None:
    print(step.rewad)  # expect: unknown-attribute
    print(step.obs[0].clone().pixles)  # expect: unknown-attribute
    print(prior.etta)  # expect: unknown-attribute
    print(still.pixles)  # expect: unknown-attribute
    print(obs.lock)  # expect: unknown-attribute
    print(text.label.upper())  # expect: unknown-attribute
    print(tensordict.stack([obs, obs]).pixles)  # expect: unknown-attribute
    print(Obs.load_memmap("saved").pixles)  # expect: unknown-attribute
    step.rewad = t  # expect: unknown-attribute
    prior.etta = t  # expect: unknown-attribute
    print(step.done.shape)  # expect: optional-field
    obs.camera = t  # expect: assigned-type
    prior.eta = None  # expect: assigned-type
    text.label = 3  # expect: assigned-type
    fixed.weight = t  # expect: frozen-field
    sealed.weight = t  # expect: frozen-field
    still.pixels = t  # expect: frozen-field
    key_of(Step, lambda s: s.obs.pixles)  # expect: key-of


def arguments(head: TensorClassModuleBase[Obs, Fixed]) -> None:
    obs["pixels"]  # expect: string-index
    obs.to(devcie="cpu")  # expect: to-arguments
    obs.to(dtype="float32")  # expect: to-arguments
    td.to(1.5)  # expect: to-arguments
    obs.unsqueeze("first")  # expect: argument-type
    td.get(0)  # expect: argument-type
    Obs.from_tensordict(t)  # expect: argument-type
    Obs.load_memmap(7)  # expect: argument-type
    tensordict.stack(["a", "b"])  # expect: argument-type
    torch.stack([obs, t])  # expect: argument-type
    torch.stack([obs, fixed])  # expect: argument-type
    TensorDictModule(nn.Identity(), in_keys=[1], out_keys=["y"])  # expect: argument-type
    head(fixed)  # expect: argument-type


def keys() -> None:
    prior["etta"]  # expect: unknown-key
    nested["prior", "etta"]  # expect: unknown-key
    nested["prior", "eta", "x"]  # expect: unknown-key
    prior.get("etta")  # expect: unknown-key
    step.get(("obs", "pixles"))  # expect: unknown-key
    step.set("rewad", t)  # expect: unknown-key
    step.set_("rewad", t)  # expect: unknown-key
    step.select("reward", "dne")  # expect: unknown-key
    step.exclude(("obs", "pixles"))  # expect: unknown-key
    step.replace(rewad=t)  # expect: unknown-key
    step.update({"rewad": t})  # expect: unknown-key
    prior.pop("etta")  # expect: unknown-key
    del prior["etta"]  # expect: unknown-key
    prior["etta"] = t  # expect: extra-key
    prior.set("etta", t)  # expect: extra-key
    prior.replace(etta=t)  # expect: extra-key
    prior["eta"] = torch.float32  # expect: key-value
    nested["obs", "camera"] = t  # expect: key-value
    step.set("obs", t)  # expect: key-value
    step.replace(reward=None)  # expect: key-value
    step.replace(obs=prior)  # expect: key-value
    obs.update({"camera": t})  # expect: key-value
    sealed["weight"] = t  # expect: frozen-key
    fixed.set("weight", t)  # expect: frozen-key


class Stage(Prior):
    def scaled(self) -> Self:
        self.get("etta")  # expect: unknown-key
        return self.replace(eta="large")  # expect: key-value
