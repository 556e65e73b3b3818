"""`promote`."""

import dataclasses

import pytest
import torch
from jaxtyping import Float
from torch import Tensor

from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict, lazy_stack, promote

X, R = torch.arange(6.0).view(2, 3), torch.ones(2)


@pytest.fixture(
    params=[TensorClass, TensorClass["strict"], TypedTensorDict, TypedTensorDict["strict"]]
)
def stages(request):
    class Prompt(request.param, kw_only=True):
        tokens: Tensor
        text: PerRow[str]
        mask: Tensor | None = None

    class Scored(Prompt, kw_only=True):
        reward: Float[Tensor, "*batch"]
        unit: str = "nats"
        extra: TensorDict = dataclasses.field(default_factory=TensorDict)

    prompt = Prompt(tokens=X, text=["a", "b"], batch_size=[2], names=["b"], device="cpu")
    return prompt, Scored


@pytest.mark.parametrize("form", ["typed", "plain", "locked"])
def test_it_shares_the_tensors_and_keeps_the_layout(stages, form):
    prompt, cls = stages
    source = TensorDict(dict(prompt._entries_), [2], "cpu", ["b"]) if form == "plain" else prompt
    scored = promote(source.lock_() if form == "locked" else source, cls, reward=R)
    assert type(scored) is cls and scored.tokens is X and scored.reward is R
    assert (scored.batch_size, scored.names, scored.device.type) == ((2,), ["b"], "cpu")
    assert (scored.text.tolist(), scored.mask, scored.unit) == (["a", "b"], None, "nats")
    assert scored.extra.batch_size == (2,) and not scored.is_locked
    assert sorted(source.keys()) == ["text", "tokens"]


def test_a_lazy_stack_stays_one(stages):
    prompt, cls = stages
    rows = [type(prompt)(tokens=torch.ones(n), text=str(n)) for n in (1, 3)]
    scored = promote(lazy_stack(rows), cls, reward=torch.tensor([5.0, 6.0]))
    assert scored[1].tokens is rows[1].tokens and scored[1].reward == 6
    assert "reward" not in list(rows[1].keys())


def test_a_keyword_replaces_or_unsets_a_field(stages):
    prompt, cls = stages
    masked = promote(prompt, cls, reward=R, tokens=X + 1, mask=R)
    assert masked.tokens[0, 0] == 1 and prompt.tokens is X
    assert promote(masked, cls, mask=None).mask is None


def test_missing_and_unknown_fields_raise(stages):
    prompt, cls = stages
    with pytest.raises(TypeError, match=r"requires \['reward'\]"):
        promote(prompt, cls)
    with pytest.raises(TypeError, match=r"requires \['tokens'\]"):
        promote(prompt.exclude("tokens"), cls, reward=R)
    with pytest.raises(TypeError, match="Did you mean 'reward'"):
        promote(prompt, cls, rewrad=R)
    with pytest.raises(TypeError, match=r"no fields for the keys .*'reward'.*exclude"):
        promote(promote(prompt, cls, reward=R), type(prompt))
    with pytest.raises(RuntimeError, match="reward"):
        promote(prompt, cls, reward=torch.ones(3))


def test_the_next_class_checks_and_finishes_the_result():
    class Start(TensorClass):
        x: Tensor
        note: str | None = None

    class Strict(TensorClass, strict=True, frozen=True):
        x: Float[Tensor, "*batch n"]
        y: Float[Tensor, "*batch n"]
        note: str | None = "default"
        total: Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "total", self.x + self.y)

    result = promote(Start(X, batch_size=[2]), Strict, y=X)
    assert result.is_locked and result.note is None and torch.equal(result.total, 2 * X)
    with pytest.raises(TypeError, match="'n' is 3"):
        promote(Start(X, batch_size=[2]), Strict, y=X[:, :2])


@pytest.mark.parametrize("cls", [TensorDict, TensorClass, "Scored"])
def test_it_takes_a_class_with_fields(cls):
    with pytest.raises(TypeError, match="class with fields"):
        promote(TensorDict(), cls)
