"""The class keywords that checkers accept because `dataclass_transform` defines them."""

import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TypedTensorDict

each_root = pytest.mark.parametrize("root", [TensorClass, TypedTensorDict])
ONE, TWO = torch.tensor(1), torch.tensor(2)


@each_root
@pytest.mark.parametrize("eq", [True, False])
def test_equality_stays_elementwise_and_other_names_refused(root, eq):
    class Point(root, eq=eq, slots=True):
        x: Tensor

    point = Point(x=torch.arange(2), batch_size=[2])
    assert (point == Point(x=torch.zeros(2), batch_size=[2])).x.tolist() == [True, False]
    with pytest.raises(AttributeError, match="'y'"):
        point.y = ONE


@each_root
def test_eq_gives_a_comparison_a_truth_value(root):
    class Point(root, eq=True):
        x: Tensor
        unit: str = "m"

    class Child(Point): ...

    for cls in (Point, Child):
        first, same, other = [cls(x=torch.tensor([0, last])) for last in (1, 1, 2)]
        assert first == same and first != other and [other, same].index(first) == 1
        assert [bool(first != same), bool(first == other)] == [False, False]
        assert cls(x=first.x, unit="km") != cls(x=first.x, unit="m")
        with pytest.raises(RuntimeError):
            bool(first)


@each_root
def test_order_compares_the_fields_in_turn(root):
    class Job(root, order=True):
        priority: Tensor
        size_hint: Tensor

    jobs = [Job(priority=p, size_hint=s) for p, s in [(TWO, ONE), (ONE, TWO), (ONE, ONE)]]
    assert [(int(j.priority), int(j.size_hint)) for j in sorted(jobs)] == [(1, 1), (1, 2), (2, 1)]
    assert (jobs[0] >= jobs[0]) is True and (jobs[0] > jobs[0]) is False
    with pytest.raises(TypeError, match="__lt__"):
        type("Own", (root,), {"__lt__": max}, order=True)


@each_root
@pytest.mark.parametrize("strict", [False, True])
def test_without_init_the_parents_serves(root, strict):
    class Parent(root, strict=strict):
        x: Tensor

    class Child(Parent, init=False):
        y: Tensor
        unit: str = "m"

    class Grandchild(Child): ...

    child = Child(x=torch.ones(2), batch_size=[2])
    child.y = torch.zeros(2)
    assert (child.batch_size, child.unit, child[0].y) == ((2,), "m", 0)
    with pytest.raises(TypeError, match="'y'"):
        Child(x=ONE, y=ONE)
    assert Grandchild(x=ONE, y=TWO).y == 2


def test_without_init_a_custom_one_must_still_set_the_fields():
    class Own(TensorClass, init=False):
        x: Tensor

        def __init__(self) -> None: ...

    with pytest.raises(TypeError, match="did not set"):
        Own()


@each_root
def test_unsafe_hash_follows_the_tensors(root):
    class Key(root, unsafe_hash=True):
        x: Tensor

    assert hash(Key(x=ONE)) == hash(Key(x=ONE)) != hash(Key(x=TWO))


def test_match_args_can_be_left_out():
    class Named(TensorClass, match_args=False):
        x: Tensor

    class Child(Named): ...

    assert not hasattr(Named, "__match_args__") and Child.__match_args__ == ("x",)


def test_a_typed_tensordict_takes_fields_in_order_without_kw_only():
    class Pair(TypedTensorDict, kw_only=False):
        left: Tensor
        right: Tensor

    class Triple(Pair):
        last: Tensor

    assert Pair(ONE, TWO, device="cpu", non_blocking=True).right == 2
    assert Triple(ONE, TWO, last=ONE).right == 2
    with pytest.raises(TypeError, match="positional"):
        Triple(ONE, TWO, ONE)


def test_another_base_keeps_a_keyword_that_it_asks_for():
    class Registered:
        def __init_subclass__(cls, order=0, **keywords):
            super().__init_subclass__(**keywords)
            cls.position = order

    class Stage(TensorClass, Registered, order=3, slots=True):
        x: Tensor

    assert Stage.position == 3 and isinstance(Stage(ONE) < Stage(TWO), Stage)
