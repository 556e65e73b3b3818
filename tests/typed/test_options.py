"""The class flags, in each of their three forms."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Optional

import numpy as np
import pytest
import torch
from jaxtyping import Float
from torch import Tensor

from tensordict import (
    NonTensorData,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    lazy_stack,
    tensorclass,
)


class Leaf(TensorClass):
    value: Tensor


@pytest.fixture(params=["bracket", "keyword", "decorator"])
def make(request):
    def make(*flags, body=None, **annotations):
        namespace = {"__annotations__": annotations, "__module__": __name__, **(body or {})}
        keywords = dict.fromkeys(flags, True)
        if request.param == "decorator":
            return tensorclass(**keywords)(type("Made", (), namespace))
        if request.param == "bracket" and flags:
            return type("Made", (TensorClass[flags],), namespace)
        return type("Made", (TensorClass,), namespace, **keywords)

    return make


@pytest.mark.parametrize("value", [1, 1.5, True, np.zeros(2), [1, 2]])
def test_numbers_and_arrays_become_tensors_by_default(make, value):
    assert isinstance(make(x=Any)(value).x, Tensor)


@pytest.mark.parametrize("value", ["text", (1, 2), {"a": 1}, Path("here")])
def test_other_values_stay(make, value):
    assert make(x=Any)(value, batch_size=[2]).x is value


@pytest.mark.parametrize("annotation", [int, float, bool, Optional[int], int | float, "int"])  # noqa: UP045
def test_a_number_field_keeps_its_number_in_a_batch(make, annotation):
    cls = make(x=annotation)
    assert type(cls(3, batch_size=[2]).x) is int
    with pytest.warns(FutureWarning, match="0-d tensor"):
        assert isinstance(cls(3).x, Tensor)


@pytest.mark.parametrize("value", [1, 1.5, True, np.zeros(2)])
def test_nocast(make, value):
    data = make("nocast", x=Any)(value)
    assert data.x is value and data.update({"x": value}).x is value


def test_update_converts_a_dict_unless_the_field_is_one(make):
    data = make(a=Any, b=dict, c=Tensor)(None, None, None)
    data.update({"a": {"k": 1}, "b": {"k": 1}, "c": (1, 2)})
    assert (type(data.a), type(data.b), type(data.c)) == (TensorDict, dict, Tensor)


@pytest.mark.parametrize(
    "annotation",
    [
        Tensor,
        torch.nn.Parameter,
        TensorDict,
        Leaf,
        Tensor | None,
        Leaf | Tensor,
        Float[Tensor, "n"],
        "Unknown",
    ],
)
def test_tensor_only_takes_tensor_annotations(make, annotation):
    cls = make("tensor_only", x=annotation)
    assert isinstance(cls(1).x, Tensor) and isinstance(cls("text").x, NonTensorData)
    assert cls("text").get("x") == "text"


@pytest.mark.parametrize("annotation", [int, str, Any, Tensor | int])
def test_tensor_only_refuses_others(make, annotation):
    with pytest.raises(TypeError, match="tensor_only"):
        make("tensor_only", x=annotation)


@pytest.mark.parametrize(
    "flags", [("autocast", "nocast"), ("autocast", "tensor_only"), ("nocast", "tensor_only")]
)
def test_casting_flags_exclude_each_other(make, flags):
    with pytest.raises(TypeError, match="exclusive"):
        make(*flags, x=Tensor)


@pytest.mark.parametrize(
    ("annotation", "value", "kind"),
    [
        (int, torch.tensor(3), int),
        (float, 3, float),
        (str, 3, str),
        (Tensor, [1, 2], Tensor),
        (Tensor, range(2), Tensor),
        (Float[Tensor, "n"], np.zeros(2), Tensor),
        (TensorDict, {"a": 1}, TensorDict),
        (TensorDict, Leaf(torch.zeros(1)), TensorDict),
        (Leaf, {"value": 1}, Leaf),
        (Leaf, TensorDict(value=1), Leaf),
        (Leaf, Leaf(torch.zeros(1)), Leaf),
        (Path, "here", type(Path())),
        (np.ndarray, [1], np.ndarray),
        (list, [1], list),
        (Any, [1], list),
        (Sequence[int], {1}, set),
        (int, NonTensorData("kept"), str),
        (Leaf | None, {"value": 1}, dict),
        (int | None, 1, Tensor),
    ],
)
def test_autocast(make, annotation, value, kind):
    data = make("autocast", x=annotation)(value)
    assert type(data.x) is kind
    data.x = value
    assert type(data.x) is kind


@pytest.mark.parametrize(("annotation", "value"), [(Tensor, "text"), (int, "text"), (Leaf, 3)])
def test_autocast_names_the_field_that_it_cannot_cast(make, annotation, value):
    with pytest.raises(TypeError, match=r"Made\.x"):
        make("autocast", x=annotation)(value)


def test_update_and_from_dict_autocast_only_dicts(make):
    cls = make("autocast", count=int, leaf=Leaf)
    items = {"count": torch.tensor(3), "leaf": {"value": 1}}
    for data in (cls.from_dict(items), cls(None, None).update(items)):
        assert isinstance(data.count, Tensor) and type(data.leaf) is Leaf


def test_autocast_casts_nothing_if_an_annotation_does_not_resolve():
    class Local(TensorClass):
        x: Tensor

    class Outer(TensorClass, autocast=True):
        inner: "Local"
        count: int

    with pytest.warns(UserWarning, match="type_hints are none"):
        assert isinstance(Outer(None, torch.tensor(3)).count, Tensor)


def test_frozen(make):
    data = make("frozen", x=Tensor, y=Any)(torch.zeros(2), None, batch_size=[2])
    for name in ("x", "batch_size"):
        with pytest.raises(
            dataclasses.FrozenInstanceError, match=f"cannot assign to field '{name}'"
        ):
            setattr(data, name, torch.ones(2))
    with pytest.raises(dataclasses.FrozenInstanceError):
        del data.x
    for instance in (data, data.clone(), data[:], data.replace(y="new")):
        with pytest.raises(RuntimeError, match="locked"):
            instance.set("y", torch.ones(2))
    data.set_("x", torch.ones(2))
    assert data.x.all() and data.replace(x=torch.zeros(2)).x.sum() == 0
    assert hash(data) == hash(data.copy()) != hash(data.clone())
    stack = lazy_stack([data, data])
    assert hash(stack) == hash(stack)


def test_post_init_of_a_frozen_class_assigns_as_in_a_dataclass(make):
    def post_init(self):
        object.__setattr__(self, "x", self.x.abs())

    data = make("frozen", body={"__post_init__": post_init}, x=Tensor)(-torch.ones(1))
    assert data.clone().x == 1


def test_frozen_is_inherited_and_cannot_start_below_a_mutable_class(make):
    frozen, mutable = make("frozen", x=Tensor), make(x=Tensor)
    assert type("Child", (frozen,), {})(torch.zeros(1)).is_locked
    with pytest.raises(TypeError, match="cannot inherit frozen dataclass from a non-frozen one"):
        tensorclass(frozen=True)(type("Child", (mutable,), {}))
    with pytest.raises(TypeError, match="non-frozen"):
        type("Child", (TensorClass["frozen"],), {}, frozen=False)


@pytest.mark.parametrize("name", ["batch_size", "device", "names", "sum", "keys", "get", "to_dict"])
def test_a_member_name_needs_shadow(make, name):
    with pytest.raises(AttributeError, match="shadow=True"):
        make(**{name: Tensor})
    assert getattr(make("shadow", **{name: Tensor})(**{name: torch.ones(2)}), name).shape == (2,)


@pytest.mark.parametrize("base", [TensorClass, TypedTensorDict])
def test_a_class_may_shadow_every_member(base):
    names = [name for name in dir(base) if name[0] != "_" and name != "batch_size"]
    cls = type("All", (base,), {"__annotations__": dict.fromkeys(names, Tensor)}, shadow=True)
    data = cls(**dict.fromkeys(names, torch.ones(2)), batch_size=[2])
    result = base.clone(torch.stack([data, data])[0] + 1)
    assert result.clone.tolist() == [2, 2] and "sum" in repr(result)


def test_the_private_names_of_the_library_are_never_fields(make):
    with pytest.raises(AttributeError, match="Rename it"):
        make("shadow", _source_=Tensor)


def test_unknown_options_suggest_the_closest():
    with pytest.raises(TypeError, match="Did you mean 'frozen'"):
        TensorClass["frozn"]
    with pytest.raises(TypeError, match="Did you mean 'frozen'"):
        type("Bad", (TensorClass,), {}, frozn=True)
    with pytest.raises(TypeError, match="Generic"):
        TensorClass[int]


def test_a_subclass_can_turn_a_flag_off():
    class Kept(TensorClass["nocast"]):
        x: Any

    class Cast(Kept, nocast=False):
        pass

    assert isinstance(Cast(1).x, Tensor) and TensorClass["nocast"] is TensorClass["nocast"]
