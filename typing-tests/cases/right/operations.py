"""Operations keep the class, and helpers keep or narrow it."""

from typing import Self, assert_type

import torch
from torch import Tensor

import tensordict
from right.models import Obs, Prior, Step, obs, prior, step, t, td
from tensordict import TensorClass, TensorDict, TensorDictBase, key_of

assert_type(step.obs.pixels, Tensor)
assert_type(step.done, Tensor | None)
assert_type(step.batch_size, torch.Size)
assert_type(step.device, torch.device | None)
assert_type(step.numel(), int)

assert_type(obs[0], Obs)
assert_type(obs[..., None], Obs)
assert_type(obs[t > 0], Obs)
assert_type(obs[[0, 1]], Obs)
assert_type(prior[1:], Prior)
assert_type(td[0], TensorDict)
assert_type(next(iter(obs)), Obs)
assert_type(next(iter(prior)), Prior)
assert_type(obs.reshape(2, 2).permute(1, 0).flatten().unsqueeze(0).squeeze(0), Obs)
assert_type(obs.view((2, 2)).transpose(0, 1).contiguous().expand(3, 2, 2), Obs)
assert_type(obs.unbind(0), tuple[Obs, ...])
assert_type(obs.chunk(2)[0], Obs)
assert_type(obs.split(2)[0], Obs)
assert_type(obs.clone().detach().cpu().float().int().bool(), Obs)
assert_type(obs.apply(torch.abs), Obs)
assert_type(obs.replace(camera="rear"), Obs)
assert_type(prior.select("eta"), Prior)
assert_type(prior.exclude("eta"), Prior)
assert_type(2.0 * prior + prior - 1, Prior)
assert_type(prior.exp().sum(0), Prior)
assert_type(prior == prior, Prior)
assert_type(obs.to_tensordict(), TensorDict)

assert_type(obs.to("cpu", torch.float64, False), Obs)
assert_type(obs.to(torch.half, cast_filter=lambda key, leaf: leaf.is_floating_point()), Obs)
assert_type(obs.to(device="cpu", non_blocking=True), Obs)
assert_type(prior.to(t), Prior)
assert_type(td.to(other=td), TensorDict)
with obs.clone().to(torch.float64) as wide:
    assert_type(wide, Obs)

copy = obs.clone()
copy[0] = obs[1]
copy.pixels = t
copy.batch_size = []
copy.names = None

assert_type(tensordict.stack([obs, obs]), Obs)
assert_type(tensordict.cat((prior, prior), dim=0), Prior)
assert_type(tensordict.lazy_stack([obs, obs]), Obs)
assert_type(tensordict.collate([obs[0], obs[1]]), Obs)
assert_type(tensordict.pad(prior, [0, 1]), Prior)
assert_type(tensordict.pad_sequence([prior, prior[:2]]), Prior)
assert_type(torch.stack([t, t]), Tensor)

assert_type(Obs.from_tensordict(td), Obs)
assert_type(Obs.from_dict({"pixels": t, "camera": "rear"}, batch_size=[4]), Obs)
assert_type(Prior.from_tensordict(td, check=False), Prior)
assert_type(obs.memmap("saved"), Obs)
assert_type(Obs.load_memmap("saved"), Obs)
assert_type(Obs.load("saved"), Obs)
assert_type(tensordict.validate(obs), Obs)

assert_type(key_of(Step, lambda s: s.obs.pixels), tuple[str, ...])
assert_type(step.select(key_of(Step, lambda s: s.reward)), Step)
torch.relu(prior[key_of(Prior, lambda p: p.eta)])


class Cloud(TensorClass):
    points: Tensor

    def head(self, n: int) -> Self:
        return self[:n].detach()


class Coloured(Cloud):
    colour: Tensor


assert_type(Coloured(t, t, batch_size=[4]).head(2), Coloured)


def narrow(value: Obs | Tensor, either: Obs | TensorDict, anything: object) -> None:
    if tensordict.is_tensor_collection(value):
        assert_type(value.numel(), int)
    else:
        torch.relu(value)
    if not tensordict.is_tensorclass(either):
        torch.relu(either["pixels"])
    if tensordict.is_tensor_collection(anything):
        assert_type(anything.batch_size, torch.Size)


narrow(obs, td, prior)
narrow(t, obs, 3)


def keys_of(container: TensorDictBase) -> list[str]:
    return [key.upper() for key in container.keys()]


keys_of(prior)

# A checker cannot know an entry of a plain tensordict, so it must not get in the way.
loose = TensorDict({"a": t, ("next", "a"): t, "info": {"name": "run"}}, batch_size=[4])
torch.relu(loose["next", "a"])
torch.relu(loose.get("a", t))
loose["next"]["b"] = t
assert_type(loose.set(("next", "c"), t), TensorDict)
assert "a" in loose and ("next", "a") in loose
