"""`@tensorclass` and `from_dataclass`."""

import dataclasses
import pickle
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import pytest
import torch
from beartype import beartype
from beartype.roar import BeartypeCallHintParamViolation
from torch import Tensor

from tensordict import TensorClass, TensorDict, from_dataclass, is_tensorclass, tensorclass

T = TypeVar("T")


class Greeter:
    def greet(self):
        return "hello"


@tensorclass
class Legacy(Greeter):
    """Kept."""

    x: Tensor
    note: str = "n"

    def greet(self):
        return super().greet() + "!"

    def __getitem__(self, index):
        return super().__getitem__(index)


@dataclass
class Inner:
    y: Tensor


@dataclass(slots=True)
class Sample:
    x: Tensor
    inner: Inner | None = None
    tags: tuple = field(default_factory=tuple)

    def __post_init__(self):
        self.x = self.x * 2

    def total(self):
        return self.x.sum()


class Extended(from_dataclass(Inner)):
    pass


def test_the_decorator_keeps_the_body_and_super():
    data = Legacy(torch.zeros(2), batch_size=[2])
    assert (data[0].greet(), Legacy.__doc__, Legacy.__qualname__) == ("hello!", "Kept.", "Legacy")
    assert isinstance(data, TensorClass) and pickle.loads(pickle.dumps(data)).note == "n"
    with pytest.raises(TypeError, match="class"):
        tensorclass(len)


def test_a_subclass_may_get_its_options_from_the_decorator():
    @tensorclass(shadow=True, kw_only=True)
    class Child(Legacy):
        sum: Tensor

    @tensorclass
    class Plain(Legacy):
        more: str = field(default_factory=str)

    @tensorclass(nocast=True)
    class Counted(Legacy):
        count: int = 1

    class Undecorated(Legacy):
        sum: Tensor = None

    assert Child(torch.zeros(1), sum=torch.ones(1)).sum == 1
    assert Plain(torch.zeros(1)).more == "" and type(Counted(torch.zeros(1)).count) is int
    with pytest.raises(AttributeError, match="shadow"):
        Undecorated(torch.zeros(1))
    with pytest.raises(AttributeError, match="shadow"):
        tensorclass(Undecorated)


@pytest.mark.parametrize("keywords", [{}, {"slots": True}, {"frozen": True}])
def test_the_decorator_on_a_dataclass(keywords):
    @tensorclass
    @dataclass(**keywords)
    class Both(Generic[T]):
        x: T
        tags: tuple = field(default_factory=tuple)

    data = Both[Tensor](torch.zeros(2), batch_size=[2])
    assert data.tags == () and (data == data).x.all() and "batch_size" in repr(data)
    assert data.is_locked == ("frozen" in keywords)


def test_the_decorator_on_a_subclass_of_a_dataclass():
    @tensorclass
    class Outer(Inner):
        z: Tensor

    data = Outer(torch.zeros(2), torch.ones(2), batch_size=[2])
    assert (data == data).y.shape == (2,)


def test_from_dataclass_on_a_type_leaves_it_alone():
    before = dict(vars(Sample))
    cls = from_dataclass(Sample)
    data = cls(torch.ones(2), batch_size=[2])
    assert cls.__name__ == "Sample_tc" and data.clone().total() == 4 and data.tags == ()
    assert dict(vars(Sample)) == before and not is_tensorclass(Sample)
    assert from_dataclass(Sample) is cls and from_dataclass(cls) is cls


def test_from_dataclass_on_an_instance_shares_tensors_and_converts_nested_ones():
    sample = Sample(torch.ones(3, 2), Inner(torch.zeros(3)))
    data = from_dataclass(sample, auto_batch_size=True, batch_dims=1)
    assert data.x is sample.x and data.batch_size == (3,) and data[0].inner.y.shape == ()
    assert torch.stack([from_dataclass(sample), from_dataclass(sample)]).x.shape == (2, 3, 2)
    assert from_dataclass(sample, batch_size=[3], device="meta").inner.y.is_meta
    assert type(TensorDict.from_dataclass(sample, as_tensorclass=True)) is type(data)


def test_converted_classes_pickle():
    for data in (from_dataclass(Inner(torch.ones(2)), frozen=True), Extended(torch.ones(2))):
        loaded = pickle.loads(pickle.dumps(data))
        assert type(loaded) is type(data) and loaded.y.all()


def test_dest_cls():
    class Target(TensorClass):
        y: Tensor

    class Holder(TensorClass):
        x: Tensor
        inner: Target
        tags: tuple
        extra: str = "e"

    data = from_dataclass(Sample(torch.ones(2), Inner(torch.ones(2))), dest_cls=Holder)
    assert (type(data.inner), data.extra) == (Target, "e")
    with pytest.raises(TypeError, match="'x'"):
        from_dataclass(Inner(torch.ones(2)), dest_cls=Holder)
    with pytest.raises(TypeError, match="dest_cls"):
        from_dataclass(Inner(torch.ones(2)), dest_cls=TensorDict)


def test_flags():
    @dataclass
    class Count:
        n: int

    assert from_dataclass(Count, autocast=True)(torch.tensor(1)).n == 1
    assert type(from_dataclass(Count(1), nocast=True).n) is int
    with pytest.warns(FutureWarning, match="0-d tensor"):
        from_dataclass(Count(1))
    with pytest.warns(FutureWarning, match="exclude each other"):
        assert from_dataclass(Count(1.5), autocast=True, nocast=True).n == 1
    with pytest.warns(FutureWarning, match="exclude each other"):
        from_dataclass(Inner, tensor_only=True, nocast=True)
    with pytest.raises(TypeError, match="exclusive"):
        from_dataclass(Inner(torch.ones(1)), tensor_only=True, nocast=True)
    with pytest.raises(TypeError, match="annotated int"):
        from_dataclass(Count("one"), strict=True)


def test_wrong_arguments():
    inner = Inner(torch.ones(2, 3))
    with pytest.raises(TypeError, match="dataclass"):
        from_dataclass({"y": 1})
    with pytest.raises(TypeError, match="not both"):
        from_dataclass(inner, batch_size=[2], auto_batch_size=True)
    with pytest.warns(FutureWarning, match="auto_batch_size"):
        assert from_dataclass(inner, batch_dims=1).batch_size == ()


def test_inplace():
    @dataclass
    class Own:
        x: Tensor

    assert from_dataclass(Own, inplace=True) is Own and is_tensorclass(Own)
    data = Own(torch.ones(2), batch_size=[2])
    assert isinstance(data[0], Own) and dataclasses.fields(data)[0].name == "x"
    assert Own.from_dict({"x": torch.ones(1)}).x == 1


def test_a_dataclass_gives_a_tensorclass_neither_its_equality_nor_its_repr():
    @dataclasses.dataclass
    class Plain:
        x: Tensor

    class Child(Plain, TensorClass):
        pass

    @dataclasses.dataclass
    class Decorated(TensorClass):
        x: Tensor

    for cls in (Child, Decorated):
        instance = cls(torch.zeros(2), batch_size=[2])
        assert (instance == instance.clone()).x.tolist() == [True, True]
        assert repr(instance).endswith("(batch_size=[2], fields={x: f32[]})")


def test_an_operator_of_a_second_base_is_inherited():
    class Quiet(TensorClass):
        x: Tensor

    class Loud(TensorClass):
        def __repr__(self):
            return "loud"

    class Both(Quiet, Loud):
        pass

    assert repr(Both(torch.zeros(2))) == "loud"


def test_a_class_that_beartype_has_decorated_can_be_converted():
    @tensorclass
    @beartype
    class Checked:
        x: Tensor

        def scaled(self, factor: int) -> Tensor:
            return self.x * factor

    with pytest.raises(BeartypeCallHintParamViolation):
        Checked(torch.ones(2)).scaled("twice")


def test_from_dataclass_makes_no_default_for_a_field_that_has_a_value():
    @dataclass
    class Noisy:
        x: Tensor = field(default_factory=lambda: pytest.fail("The default was made."))

    assert from_dataclass(Noisy(torch.ones(2))).x.tolist() == [1, 1]
