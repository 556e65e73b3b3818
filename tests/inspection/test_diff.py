import math

import pytest
import torch

import tensordict
from tensordict import TensorClass, TensorDict, UnbatchedTensor, diff


def kinds(a, b, **tolerances):
    return [(found.key, found.kind) for found in diff(a, b, **tolerances)]


def test_equal_data_has_no_difference(data, stored):
    data["obs"][0, 0, 0] = math.nan
    found = diff(stored(data), stored(data.clone()))
    assert found == [] and str(found) == "No differences."


def test_values_and_text_in_every_container(data, stored):
    other = data.clone()
    other["obs"][5, 0, 0] += 3
    other["obs"][2, 3, 1] += 0.5
    other[4, 1] = other[4, 1].replace(text="changed")
    assert sorted(str(diff(stored(data), stored(other))).splitlines()) == [
        "'obs': 2 of 48 values differ, by up to 3; first at [2, 3, 1]: 23 != 23.5",
        "'text': 1 of 24 values differs; first at [4, 1]: 'row 4 1' != 'changed'",
    ]


def test_keys_layout_and_class(data):
    class Point(TensorClass):
        x: torch.Tensor

    other = data.exclude("text").clone().set(("next", "new"), torch.zeros(6, 4))
    other["obs"] = data["obs"][..., :1].double()
    assert sorted(kinds(data, other)) == [
        (("next", "new"), "key"), (("obs",), "dtype"), (("obs",), "shape"), (("text",), "key"),
    ]  # fmt: skip
    point = Point(torch.ones(2), batch_size=[2], device="cpu", names=["n"])
    assert str(diff(point, TensorDict(x=torch.ones(2)))).splitlines() == [
        "the container: class Point != TensorDict",
        "the container: batch size [2] != []",
        "the container: names ['n'] != None",
        "the container: device cpu != None",
    ]
    for value in ({}, "text", UnbatchedTensor(torch.ones(2))):
        assert kinds(TensorDict(x=torch.ones(2)), TensorDict(x=value)) == [(("x",), "class")]
    assert kinds(TensorDict(x=torch.ones(2)), TensorDict(x=torch.ones(2, device="meta"))) == [
        (("x",), "device")
    ]


def test_tolerances_hide_no_wrong_id():
    a = TensorDict(x=torch.tensor([1.0, math.inf]), id=torch.tensor([50257, 2**60]))
    b = TensorDict(x=torch.tensor([1.001, math.inf]), id=torch.tensor([50257, 2**60 + 1]))
    assert kinds(a, b) == [(("x",), "values"), (("id",), "values")]
    assert kinds(a, b, rtol=0.01) == kinds(a, b, atol=2) == [(("id",), "values")]
    assert "50257 != 50176" in str(diff(a, a.to(torch.bfloat16), rtol=0.01))


def test_ragged_rows_and_unlike_members():
    def jagged(*rows):
        rows = [torch.tensor(row) for row in rows]
        return TensorDict(x=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=[2])

    assert not diff(jagged([1], [2, 3]), jagged([1], [2, 3]))
    assert "first at [1, 1]: 3 != 4" in str(diff(jagged([1], [2, 3]), jagged([1], [2, 4])))
    assert "row 0 has shape [1] != [2]" in str(diff(jagged([1], [2, 3]), jagged([1, 2], [3])))
    first, second = TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(2))
    a, b = (tensordict.lazy_stack([first, last]) for last in (second, second.replace(y=1.0)))
    assert str(diff(a, b)) == "'y': only in the second (in member 1)"


def test_a_long_list_and_long_texts_print_briefly():
    a = TensorDict({f"k{n}": "x" * 1000 + "old" for n in range(200)})
    found = diff(a, TensorDict(dict.fromkeys(a.keys(), "x" * 1000 + "new")))
    assert len(found) == 200 and len(str(found)) < 5000 and "xold' != '...x" in str(found)


def test_bad_arguments(data):
    with pytest.raises(TypeError, match="takes a container"):
        diff(data, {})
    for wrong in (-1, math.nan):
        with pytest.raises(ValueError, match="atol must be zero or more"):
            diff(data, data, atol=wrong)
