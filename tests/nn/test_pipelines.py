import copy
import functools
import pickle

import pytest
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from tensordict import TensorClass, TensorDict, TypedTensorDict
from tensordict.nn import Pipeline, TensorClassModuleBase, stage


class Raw(TensorClass):
    x: Tensor


class Encoded(Raw):
    h: Tensor


class Scored(TypedTensorDict):
    score: Tensor


class Encode(TensorClassModuleBase[Raw, Encoded]):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, raw):
        return Encoded(raw.x, self.layer(raw.x), batch_size=raw.batch_size)


def score(encoded: "Encoded") -> Scored:
    return Scored(score=encoded.h.sum(-1), batch_size=encoded.batch_size)


def loss(scored: Scored) -> Tensor:
    return scored.score.mean()


def double(raw: Raw) -> Raw:
    return Raw(raw.x * 2, batch_size=raw.batch_size)


RAW = Raw(torch.ones(4, 2), batch_size=[4])


def test_stages_run_in_order_and_train():
    encode = Encode()
    train = double >> encode >> score >> loss
    assert (type(train), train.input_type, train.output_type) == (Pipeline, Raw, Tensor)
    result = train(RAW)
    assert result == encode.layer(RAW.x * 2).sum(-1).mean()
    result.backward()
    assert [p.grad is not None for p in train.parameters()] == [True, True]
    assert "FunctionStage(score)" in repr(train)


def test_names_do_not_depend_on_brackets_and_parts_stay_as_they_are():
    first, second = stage(double), Encode() >> score
    expected = ["1.layer.weight", "1.layer.bias"]
    assert list((first >> second).state_dict()) == expected
    assert list((first >> Encode() >> score).state_dict()) == expected
    assert (len(first.stages), len(second.stages)) == (1, 2)


def test_a_module_may_be_a_stage_twice():
    layer = nn.Linear(2, 2)
    assert torch.equal((stage(layer) >> layer)(RAW.x), layer(layer(RAW.x)))


def test_hooks_of_a_part_still_run():
    part = stage(torch.neg)
    part.register_forward_pre_hook(lambda module, args: args[0] * 10)
    assert (part >> torch.abs)(torch.ones(())) == 10


def test_a_subclass_may_be_passed_on():
    assert type((Encode() >> double)(RAW)) is Raw


def test_functions_without_usable_annotations_are_stages():
    def unknown(x: "OnlyForCheckers"):  # noqa: F821
        return x

    pipeline = stage(unknown) >> functools.partial(torch.mul, other=3) >> float
    assert pipeline(torch.ones(())) == 3
    assert (pipeline.input_type, stage(torch.neg).output_type) == (object, object)


def test_annotations_with_a_batch_size_join():
    def first(raw: Shaped[Raw, "b"]) -> Shaped[Encoded, "b"]:  # noqa: F821
        return Encode()(raw)

    def second(raw: Shaped[Raw, "rows"]) -> Tensor:  # noqa: F821
        return raw.x

    assert (stage(first) >> second)(RAW) is RAW.x


def test_mistakes():
    with pytest.raises(TypeError, match="loss takes Scored, but Encode before it returns Encoded"):
        Encode() >> loss
    with pytest.raises(TypeError, match="the class Encode"):
        stage(double) >> Encode
    with pytest.raises(TypeError, match="unsupported operand"):
        Encode() >> 3
    with pytest.raises(TypeError, match="got 3"):
        stage(3)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(again):
    train = Encode() >> score >> (lambda scored: scored.score.max())
    other = again(train)
    assert other(RAW) == train(RAW)
    assert next(other.parameters()) is not next(train.parameters())


def test_compiles_whole():
    train = stage(double) >> Encode() >> score >> loss
    assert torch.compile(train, backend="eager", fullgraph=True)(RAW) == train(RAW)


def test_as_a_module_over_tensordicts():
    module = (stage(double) >> Encode()).as_td_module()
    assert (module.in_keys, module.out_keys) == (["x"], ["x", "h"])
    assert module(TensorDict(x=RAW.x, batch_size=[4]))["h"].shape == (4, 3)
