"""What programs written for PyPI's tensordict expect of a tensorclass."""

import collections

import pytest
import torch
from torch import Tensor

from tensordict import NonTensorData, PerRow, TensorClass, TensorDict


class Item(TensorClass):
    x: Tensor
    label: str = "cat"
    tags: PerRow[str] = "none"


def items():
    return Item(torch.zeros(2), ["a", "b"], ["c", "d"], batch_size=[2])


def test_the_other_spellings_of_parameters():
    item = items().set(key="x", value=torch.ones(2)).set("x", torch.full((2,), 2.0), True, False)
    item.set_at_("x", 5.0, idx=0).set_at_("x", 6.0, 1, False)
    assert item.x.tolist() == [5, 6]
    assert item.update_({"x": torch.ones(2)}, False, True).update_(x=3, inplace=True).x[0] == 3
    with pytest.raises(TypeError, match="one of item and value"):
        item.set("x", item.x, value=item.x)
    with pytest.raises(TypeError, match="one of index and idx"):
        item.set_at_("x", 1.0)
    with pytest.warns(DeprecationWarning, match="safe"):
        assert Item.from_tensordict(TensorDict(x=1), None, False).x == 1


def test_get_at_gives_values_as_get_does():
    item = items()
    assert item.get_at("label", 1) == "b" and item.get_at("label", slice(1)) == ["a"]
    assert item.get_at("tags", 1).item() == "d" and item.get_at("x", 1) == 0


def test_rows_of_an_unrelated_class_must_have_the_same_fields():
    class Other(TensorClass):
        x: Tensor

    class Twin(TensorClass):
        x: Tensor
        label: str
        tags: PerRow[str]

    class Child(Other):
        y: Tensor

    item, child = items(), Child(torch.zeros(2), torch.zeros(2), batch_size=[2])
    with pytest.raises(ValueError, match=r"Other, with fields \['x'\]"):
        item[0] = Other(torch.ones(()))
    item[1] = Twin(torch.ones(()), "e", "f")
    child[0] = Other(torch.ones(()))
    assert item.x.tolist() == [0, 1] and child.x.tolist() == [1, 0]


def test_a_mapping_that_is_no_dict_stays_in_a_non_tensor_field():
    class Holder(TensorClass, tensor_only=True):
        info: NonTensorData
        parts: TensorDict

    info = collections.UserDict(source=1)
    holder = Holder(info, info)
    assert holder.info.data is info and holder.parts["source"] == 1
