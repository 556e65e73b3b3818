"""The options reach a class in every form, or the plugin says that they cannot."""
# checkers: plugin

import enum
from typing import NotRequired

from torch import Tensor

from right import plugin_classes as other
from right.models import Obs, Prior, t
from tensordict import TensorClass, TypedTensorDict, tensorclass

FLAG = "frozen"
OPTIONS = {"frozen": True}


class Remote(other.Frozen):
    x: Tensor


class Child(other.Aliased): ...


def frozen(inner: other.Outer.Inner, latest: other.Latest, saved: other.Saved) -> None:
    Local = TensorClass["frozen"]

    class Near(Local):
        x: Tensor

    class Nearer(Near):
        y: Tensor

    Near(t).x = t  # expect: frozen-field
    Nearer(t, t).y = t  # expect: frozen-field
    Remote(t).x = t  # expect: frozen-field
    Child(t).x = t  # expect: frozen-field
    inner.x = t  # expect: frozen-field
    latest.extra = 1  # expect: frozen-field
    saved.data = t  # expect: frozen-field


class Computed(TensorClass[FLAG]): ...  # expect: wrong-brackets


class NotGeneric(Obs[int]): ...  # expect: wrong-brackets


class KeywordOnly(TensorClass["kw_only"]): ...  # expect: wrong-brackets


class Spaced(TypedTensorDict["frozen, shadow"]): ...  # expect: wrong-brackets


Misspelt = TensorClass["frozne"]  # expect: wrong-brackets


class Mixed(TensorClass["autocast"], nocast=True): ...  # expect: conflicting-keywords


class Perhaps(TensorClass, shadow=other.DEBUG): ...  # expect: keyword-value


@tensorclass(**OPTIONS)  # expect: unreadable-options
class Spread: ...


@tensorclass  # expect: keyword-value
class Colour(enum.Enum):
    RED = 1


@tensorclass  # expect: keyword-value
class Both(Prior): ...


@tensorclass
class Careless:
    sum: Tensor  # expect: hidden-member


class NotHere(TensorClass):
    x: NotRequired[Tensor]  # expect: misplaced-not-required


other.Still(t)  # expect: too-many-positional
other.Frame(t, batch_size="four")  # expect: keyword-type
other.Traced(eta=t, trace=t)  # expect: missing-field
other.Traced(eta=t, beta=t, trace=1.0)  # expect: field-type
Prior(t)  # expect: field-type
