"""Several bases: mixins, protocols, abstract classes and diamonds."""

import abc
from typing import Protocol, assert_type

from torch import Tensor

from right.models import Obs, Prior, t
from tensordict import TensorClass, TensorDict, TypedTensorDict


class Mixin:
    def describe(self) -> str:
        return type(self).__name__


class Describes(Protocol):
    def describe(self) -> str: ...


class HasEta(Protocol):
    eta: Tensor


class Scored(TypedTensorDict, abc.ABC):
    score: Tensor


class Merged(Mixin, Prior, Scored): ...


class Weighted(TensorClass):
    weight: Tensor


class Both(Obs, Weighted, Mixin, Describes): ...


class Plain(TensorDict, Mixin): ...


merged = Merged(eta=t, beta=t, score=t, batch_size=[4])
assert_type(merged[0].describe(), str)
assert_type(merged.update(eta=t) == merged, Merged)
assert_type(Both(weight=t, pixels=t, batch_size=[4])[0], Both)
has_eta: HasEta = merged
