"""The habits of libraries that build on the containers, and take whatever they are given."""

from typing import Any, assert_type

import torch
from jaxtyping import Shaped
from torch import Tensor

from right.models import Obs, Observed, Step, obs, prior, step, t, td
from tensordict import (
    TensorClass,
    TensorDict,
    TensorDictBase,
    TypedTensorDict,
    is_tensor_collection,
    is_tensorclass,
    lazy_stack,
    promote,
    unravel_key,
)


def count_keys(data: TensorDictBase) -> int:
    return len(data.keys())


def size(data: Any) -> int:
    if is_tensorclass(data):
        data.pixels.sum()
        return count_keys(data.to_tensordict())
    if is_tensor_collection(data):
        data["pixels"].sum()
        return data.copy().batch_size[0] + count_keys(data)
    return 0


def build(kind: type) -> TensorClass | None:
    return kind.from_dict({"pixels": t, "camera": "rear"}) if is_tensorclass(kind) else None


assert size(obs) < size(td) and build(Obs) is not None

ragged = lazy_stack([TensorDict(x=torch.ones(n)) for n in (1, 2)])
assert_type(ragged.get("x", as_padded_tensor=True), Tensor)
assert_type(ragged.get("x", as_nested_tensor=True), Tensor)
assert_type(ragged.get("x", as_list=True), list[Tensor])
"_".join(unravel_key(("next", ("obs",))))
td._get_str("pixels").sum()


def first(steps: Shaped[Step, "b"]) -> Shaped[Step, ""]:
    return assert_type(steps, Step)[0]


assert_type(first(step).obs, Obs)
assert_type(promote(prior, Observed, y=t), Observed)


class Ranked(TensorClass, eq=True, slots=True, unsafe_hash=True, match_args=False):
    rank: Tensor


class Empty(TensorClass, init=False):
    value: Tensor


class Pair(TypedTensorDict, kw_only=False):
    left: Tensor
    right: Tensor


low, high = Ranked(torch.tensor(1)), Ranked(torch.tensor(2))
assert low == low.clone() and low != high
assert hash(low) != hash(high)
empty = Empty()
empty.value = t
assert_type(Pair(t, right=t, batch_size=[4]).left, Tensor)


class Renamed(TensorClass):
    __schema_version__ = 2
    reward: Tensor

    @classmethod
    def __migrate__(cls, old: TensorDict, version: int) -> TensorDict:
        return old.rename_key_("rew", "reward")
