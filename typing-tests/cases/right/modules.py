"""tensordict.nn."""

from typing import assert_type

from torch import Tensor, nn

from right.models import Fixed, Obs, Step, obs, t, td
from tensordict import TensorDict, TensorDictBase, key_of
from tensordict.nn import TensorClassModuleBase, TensorDictModule, TensorDictSequential, dispatch


class Shift(nn.Module):
    in_keys = ["pixels"]
    out_keys = ["shifted"]

    @dispatch
    def forward(self, tensordict: TensorDictBase, by: float = 1.0) -> TensorDictBase:
        return tensordict.set("shifted", tensordict["pixels"] + by)

    @dispatch(source=["pixels"], dest=["pixels"])
    def probe(self, tensordict: TensorDict) -> TensorDict:
        return tensordict


class Still(Shift):
    def probe(self, tensordict: TensorDict) -> TensorDict:
        return tensordict


class Head(TensorClassModuleBase[Obs, Fixed]):
    def forward(self, x: Obs) -> Fixed:
        return Fixed(x.pixels, batch_size=x.batch_size)


shift = Shift()
assert_type(shift.forward(td.clone(), by=2.0), TensorDictBase)
assert_type(shift.probe(tensordict=td), TensorDict)
shift(pixels=t)
shift.forward(pixels=t)  # expect: dispatched-call
shift.probe(t)  # expect: dispatched-call

layer = TensorDictModule(nn.Identity(), in_keys=["pixels"], out_keys=[("next", "pixels")])
assert_type(TensorDictSequential(layer, layer)(td.clone()), TensorDict)
TensorDictModule(nn.Identity(), in_keys=[key_of(Step, lambda s: s.obs.pixels)], out_keys=["y"])
assert_type(Head()(obs).weight, Tensor)
