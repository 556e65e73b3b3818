"""Mistakes in a class definition."""

from torch import Tensor

from right.models import Obs
from tensordict import TensorClass, TypedTensorDict, tensorclass


class Misspelt(TensorClass, autocats=True): ...  # expect: unknown-keyword


class NotForThis(TypedTensorDict, skip_post_init_on_rebuild=True): ...  # expect: unknown-keyword


@tensorclass(nocats=True)  # expect: unknown-decorator-keyword
class Decorated: ...


class Worded(TensorClass, strict="yes"): ...  # expect: keyword-value


class Clash(TensorClass, autocast=True, tensor_only=True): ...  # expect: conflicting-keywords


@tensorclass(autocast=True, nocast=True)
class DecoratedClash: ...  # expect: conflicting-keywords


class Cast(TensorClass, autocast=True): ...


class InheritedClash(Cast, nocast=True): ...  # expect: conflicting-keywords


class Bracketed(TensorClass["nocats"]): ...  # expect: wrong-brackets


class BracketClash(TensorClass["frozen", "autocast", "nocast"]): ...  # expect: wrong-brackets


class LateFreeze(Obs, frozen=True): ...  # expect: late-freeze


class Careless(TensorClass):
    sum: Tensor  # expect: hidden-member


class CarelessState(TypedTensorDict):
    mean: Tensor  # expect: hidden-member


class Fast(TensorClass, tensor_only=True):
    name: str  # expect: not-a-tensor
