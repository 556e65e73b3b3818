from typing import TypeVar

import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TensorClassModuleBase, TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

X = torch.arange(3.0)
T = TypeVar("T")


class Point(TensorClass):
    x: Tensor


class Query(TensorClass):
    point: Point
    mask: Tensor | None
    unit: str = "m"


class Answer(TensorClass):
    moved: Point
    unit: str


class Reads(TensorClassModuleBase[Query, T]):
    pass


class Move(Reads[Answer]):
    def forward(self, query):
        return Answer(query.point + 1, query.unit, batch_size=query.batch_size)


def test_types_and_keys():
    assert (Move.input_type, Move.output_type) == (Query, Answer)
    wrapper = Move().as_td_module()
    assert wrapper.in_keys == [("point", "x"), "mask", "unit"]
    assert wrapper.out_keys == [("moved", "x"), "unit"]


def test_the_wrapper_returns_only_outputs():
    given, wrapper = (
        TensorDict(point={"x": X, "more": X}, other=X, batch_size=[3]),
        Move().as_td_module(),
    )
    result = wrapper(given)
    assert type(result) is type(result["moved"]) is TensorDict
    assert (list(result.keys()), result.batch_size, result["unit"]) == (
        ["moved", "unit"],
        (3,),
        "m",
    )
    assert "moved" not in given
    assert wrapper(given, tensordict_out=given)["moved", "x"].tolist() == [1, 2, 3]
    assert wrapper(point_x=X, unit="km")[1] == "km"
    sequence = TensorDictSequential(wrapper, TensorDictModule(torch.neg, ("moved", "x"), "y"))
    assert sequence(given)["y"].tolist() == [-1, -2, -3]


def test_mistakes():
    class ToTensor(Reads[Tensor]):
        def forward(self, query):
            return query.point.x

    with pytest.raises(ValueError, match="output_type"):
        ToTensor().as_td_module()
    with pytest.raises(TypeError, match="abstract"):
        Reads()
    with pytest.raises(KeyError, match=r"Move.*needs \('point', 'x'\).*point.y"):
        Move().as_td_module()(TensorDict(point={"y": X}))
    with pytest.raises(TypeError, match="more arguments"):
        Move().as_td_module()(point_x=X, typo=X)


class Early(TensorClass):
    inner: "Later"


class Later(TensorClass):
    x: Tensor


def test_keys_reach_into_a_class_that_is_defined_later():
    class Unwrap(TensorClassModuleBase[Early, Point]):
        def forward(self, early):
            return Point(early.inner.x)

    assert Unwrap().as_td_module().in_keys == [("inner", "x")]
