"""Mistakes in a constructor call."""

from torch import Tensor

from right.models import Obs, Observed, Prior, Step, obs, observed, prior, t
from tensordict import PerRow, TensorClass, TypedTensorDict, tensorclass


class Named(TensorClass, kw_only=True):
    label: PerRow[str]


class Points(TensorClass):
    xyz: Tensor

    def __init__(self, n: int) -> None: ...


class Renamed(TypedTensorDict):
    eta: str
    beta: Tensor


@tensorclass
class Frame:
    pixels: Tensor


Step(obs)  # expect: missing-field
Observed(eta=t, y=t)  # expect: missing-field
Frame()  # expect: missing-field
Points()  # expect: missing-field
Obs(t, camra="rear")  # expect: unknown-field
Step(obs, t, gamma=0.5)  # expect: unknown-field
Prior(eta=t, beta=t, y=t)  # expect: unknown-field
Frame(t, camera="rear")  # expect: unknown-field
Obs([1.0])  # expect: field-type
Step(prior, t)  # expect: field-type
Prior(eta=t, beta=None)  # expect: field-type
Named(label=3)  # expect: field-type
Frame("image")  # expect: field-type
Obs(t, batch_size=2.5)  # expect: keyword-type
Obs(t, device=[0])  # expect: keyword-type
Obs(t, lock="yes")  # expect: keyword-type
Prior(eta=t, beta=t, names=3)  # expect: keyword-type
Obs(t, "rear", [4])  # expect: too-many-positional
Observed(**prior)  # expect: unpacked-fields
Prior(**observed)  # expect: unpacked-fields
Observed(**prior, y=t, eta=t)  # expect: unpacked-fields
Observed(**prior.exclude("eta"), y=t)  # expect: unpacked-fields
Renamed(**prior)  # expect: unpacked-fields
Obs(**prior, pixels=t)  # expect: unpacked-fields
