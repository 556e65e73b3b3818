"""Promotions that would raise, and writes that would be lost."""

import torch
from torch import Tensor

from right.models import Nested, Obs, Observed, Prior, Step, nested, obs, prior, step, t, td
from tensordict import TensorClass, promote


class Scored(Obs, kw_only=True):
    score: Tensor
    tags: list[str] | None = None


class Finished(TensorClass):
    obs: Obs
    reward: Tensor
    done: Tensor


def promotions(unknown: dict[str, Tensor]) -> None:
    promote(obs, Scored)  # expect: promoted-fields
    promote(obs, Scored, score=t, scroe=t)  # expect: promoted-fields
    promote(obs, Scored, score="high")  # expect: promoted-fields
    promote(obs.exclude("pixels"), Scored, score=t)  # expect: promoted-fields
    promote(prior, Observed)  # expect: promoted-fields
    promote(promote(prior, Observed, y=t), Prior)  # expect: promoted-fields
    promote(step.exclude("info"), Finished)  # expect: promoted-fields
    promote(td, Scored, scroe=t)  # expect: promoted-fields
    promote(obs, Scored, score=t).scroe  # expect: unknown-attribute
    promote(obs, dict)  # expect: argument-type

    promote(obs, Scored, score=t, tags=[], pixels=t)
    promote(obs, Scored, **unknown)
    promote(td, Scored, score=t)
    promote(step.exclude("info"), Finished, done=t)


def writes(mask: Tensor, steps: list[Step], stages: dict[str, Nested], key: str) -> None:
    step[0].reward = t  # expect: lost-write
    step[mask].obs.pixels = t  # expect: lost-write
    step.obs[:2].camera = "rear"  # expect: lost-write
    prior[1:].eta, obs.pixels = t, t  # expect: lost-write
    prior[0]["eta"] = t  # expect: lost-write
    nested[0, ...].prior.eta = t  # expect: lost-write
    step[mask].reward += 1  # expect: lost-write

    for row in range(2):
        with torch.no_grad():
            step[row].reward += 1
    step.reward[0] = 1
    step[0].reward[...] = 1
    step[0] = step[1]
    steps[0].reward = t
    stages["first"].prior.eta = t
    nested["prior"].eta = t
    nested[key].eta = t
