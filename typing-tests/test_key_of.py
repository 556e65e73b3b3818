"""`key_of` at run time."""

from typing import Any, Generic, TypeVar

import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TensorDict, TypedTensorDict, key_of, tensorclass

T = TypeVar("T")


class Transition(TensorClass):
    reward: Tensor
    next: "Later | None" = None
    info: TensorDict | None = None
    anything: Any = None

    @property
    def doubled(self):
        return 2 * self.reward


class Later(TypedTensorDict):
    obs: Tensor
    state: Tensor | None = None


@tensorclass(shadow=True)
class Totals:
    sum: Transition | Later


class Box(TensorClass, Generic[T]):
    item: T


@pytest.mark.parametrize(
    ("cls", "field", "key"),
    [
        (Transition, lambda t: t.reward, ("reward",)),
        (Transition, lambda t: t.next.obs, ("next", "obs")),
        (Transition, lambda t: t.next["state"], ("next", "state")),
        (Transition, lambda t: t.info["a", ("b",)]["c"], ("info", "a", "b", "c")),
        (Transition, lambda t: t.anything.x, ("anything", "x")),
        (Later, lambda t: t.state, ("state",)),
        (Totals, lambda t: t.sum.obs, ("sum", "obs")),
        (Box[Later], lambda t: t.item.obs, ("item", "obs")),
    ],
)
def test_the_key_is_the_path_read(cls, field, key):
    assert key_of(cls, field) == key


def test_the_key_works_on_an_instance():
    obs = torch.arange(3)
    transition = Transition(torch.zeros(3), Later(obs=obs))
    key = key_of(Transition, lambda t: t.next.obs)
    assert transition.select(key).get(key) is obs


@pytest.mark.parametrize(
    ("field", "error", "message"),
    [
        (lambda t: t.rewad, AttributeError, "Did you mean 'reward'"),
        (lambda t: t.next["ob"], AttributeError, "Later has no such field"),
        (lambda t: t.doubled, AttributeError, "'doubled'"),
        (lambda t: t.reward.shape, AttributeError, "'shape' under 'reward'.* Tensor"),
        (lambda t: t.info.a, AttributeError, r"Write \['a'\]"),
        (lambda t: t[0].reward, TypeError, "the index 0"),
        (lambda t: t, TypeError, "the argument itself"),
        (lambda t: "reward", TypeError, "must return one field"),
        (lambda t: (t.reward, t.next), TypeError, "<field 'reward'>, <field 'next'>"),
    ],
)
def test_anything_but_a_field_is_refused(field, error, message):
    with pytest.raises(error, match=message):
        key_of(Transition, field)


@pytest.mark.parametrize("cls", [TensorDict, int, Transition(torch.zeros(3))])
def test_only_typed_classes_have_fields(cls):
    with pytest.raises(TypeError, match="takes a tensorclass"):
        key_of(cls, lambda t: t.reward)
