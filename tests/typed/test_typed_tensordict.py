import dataclasses
from collections.abc import MutableMapping
from typing import Annotated, ClassVar, Generic, NotRequired, TypeVar

import pytest
import torch
from torch import Tensor

from tensordict import (
    NonTensorData,
    TensorClass,
    TensorDict,
    TensorDictBase,
    TypedTensorDict,
    is_tensorclass,
    lazy_stack,
)

T = TypeVar("T")
ONE = torch.ones(2)


class State(TypedTensorDict):
    eta: Tensor
    noise: Tensor | None = None


class Observed(State):
    y: Tensor
    weight: NotRequired[Tensor]
    quoted: "NotRequired[Undefined]"  # noqa: F821
    noted: Annotated[NotRequired[Tensor], "note"]
    rate: float = 0.5
    limit: ClassVar[int] = 3
    _cache: int


def test_stages():
    state = State(eta=ONE, batch_size=[2])
    observed = Observed(**state, y=ONE, batch_size=state.batch_size)
    assert isinstance(observed, (State)) and sorted(observed.keys()) == ["eta", "y"]
    assert isinstance(state, TensorDictBase) and isinstance(state, MutableMapping)
    assert not is_tensorclass(state) and state["eta"] is state.eta is ONE
    assert Observed.__required_keys__ == {"eta", "y"}
    assert Observed.__optional_keys__ == {"noise", "weight", "quoted", "noted", "rate"}


def test_optional_fields_are_no_entries():
    observed = Observed(eta=ONE, y=ONE, noise=None)
    assert (observed.noise, observed.rate, len(observed.keys())) == (None, 0.5, 2)
    assert "noise" not in repr(observed) and observed.get("noise", 1) == 1
    with pytest.raises(AttributeError, match="has field 'weight' declared but not set"):
        _ = observed.weight
    observed.noise = ONE
    observed.noise = None
    assert "noise" not in observed
    assert State.from_any({"eta": ONE, "noise": None}).noise is None


def test_a_stage_can_require_an_optional_field():
    class Noisy(State):
        noise: Tensor
        fresh: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(()))

    assert Noisy.__required_keys__ == {"eta", "noise"} and "fresh" in Noisy(eta=ONE, noise=ONE)


def test_the_keyword_constructor_checks_the_keys():
    with pytest.raises(TypeError, match=r"missing required field\(s\): eta, y"):
        Observed()
    with pytest.raises(TypeError, match="Did you mean 'eta'"):
        State(etta=ONE)
    with pytest.raises(TypeError, match="Did you mean 'eta'"):
        State({}, etta=ONE)
    with pytest.raises(TypeError, match="by keyword"):
        State(ONE)


def test_values_are_stored_as_in_a_tensordict():
    class Run(TypedTensorDict):
        name: str
        step: int
        nothing: Tensor

    run = Run(name="a", step=3, nothing=None)
    assert isinstance(run.name, NonTensorData) and isinstance(run.get("name"), NonTensorData)
    assert run["name"] == "a" and isinstance(run.step, Tensor) and run["nothing"] is None


def test_other_ways_in_keep_undeclared_keys():
    items = {"eta": ONE, "extra": ONE}
    for state in (State(items), State.from_dict(items), State.from_tensordict(TensorDict(items))):
        state["more"] = "text"
        state.set("most", ONE)
        assert set(state.keys()) == {"eta", "extra", "more", "most"} and state["more"] == "text"


def test_the_positional_form():
    td = TensorDict(eta=ONE, batch_size=[2], names=["row"], device="cpu")
    state = State(td, noise=ONE, lock=True)
    assert (state.names, state.is_locked, state.noise is ONE) == (["row"], True, True)
    assert "noise" not in td and not td.is_locked


@pytest.mark.parametrize("args", [(), ({},)])
def test_non_blocking(args):
    assert State(*args, eta=ONE, device="meta", non_blocking=True).eta.is_meta


def test_missing_fields_warn_or_raise():
    for build in (State, State.from_dict):
        with pytest.warns(FutureWarning, match="eta"):
            assert "eta" not in build({})
    assert "eta" not in State.from_dict({}, check=False)
    assert "eta" not in State(eta=ONE).from_dict_instance({"noise": ONE})
    with pytest.raises(TypeError, match="check=False"):
        State.from_tensordict(TensorDict())


def test_an_empty_tensordict_is_filled_by_rows():
    empty = TensorDict(batch_size=[3])
    state = State.from_tensordict(empty, check=False)
    state[1] = State(eta=ONE)
    assert empty["eta"].sum(1).tolist() == [0, 2, 0]


def test_a_row_without_an_optional_field_leaves_no_stale_value():
    with pytest.raises(KeyError, match="noise"):
        State(eta=ONE, noise=ONE, batch_size=[2])[0] = State(eta=ONE[0])


def test_writes_go_to_the_wrapped_container():
    class Plain(TensorClass):
        eta: Tensor

    members = [TensorDict(eta=torch.zeros(())) for _ in range(2)]
    State.from_tensordict(lazy_stack(members)).eta = ONE
    assert members[1]["eta"] == 1
    plain = Plain(torch.zeros(2))
    State.from_tensordict(plain).eta = ONE
    assert plain.eta is ONE and Plain.from_tensordict(State(eta=ONE)).eta is ONE


def test_removing_a_field():
    for remove in (
        lambda s: s.pop("eta"),
        lambda s: s.exclude("eta", inplace=True),
        lambda s: delattr(s, "eta"),
    ):
        state = State(eta=ONE)
        remove(state)
        assert not hasattr(state, "eta")
        with pytest.raises(KeyError):
            state["eta"]


def test_attributes_that_are_no_fields():
    state = State(eta=ONE)
    state._note = 1
    assert state._note == 1
    with pytest.raises(AttributeError, match="Did you mean 'eta'"):
        state.etta = ONE


def test_nested_classes():
    class Plain(TensorClass):
        eta: Tensor

    class Outer(TypedTensorDict):
        state: State
        plain: Plain

    outer = Outer.from_tensordict(TensorDict(state={"eta": ONE}, plain={"eta": ONE}))
    assert (type(outer.state), type(outer["state"]), type(outer.plain)) == (
        State,
        State,
        TensorDict,
    )


def test_options():
    class Fixed(TypedTensorDict["shadow", "frozen"]):
        data: Tensor

    class Below(Fixed):
        pass

    class Late(State, frozen=True):
        pass

    for fixed, name in [(Below(data=ONE.clone()), "data"), (Late(eta=ONE.clone()), "eta")]:
        with pytest.raises(RuntimeError, match="locked"):
            setattr(fixed, name, ONE)
        assert not fixed.set_(name, 0)[name].any()
    with pytest.raises(AttributeError, match="shadow"):
        type("Bad", (TypedTensorDict,), {"__annotations__": {"data": Tensor}})
    with pytest.raises(TypeError, match="no option"):
        TypedTensorDict["skip_post_init_on_rebuild"]


@pytest.mark.parametrize("option", ["autocast", "nocast", "tensor_only"])
def test_casting_options_warn_each_time_and_do_nothing(option):
    for _ in range(2):
        with pytest.warns(DeprecationWarning, match=option) as caught:

            class Old(TypedTensorDict[option]):
                x: int

        assert len(caught) == 1 and isinstance(Old(x=1).x, Tensor)
    with pytest.warns(DeprecationWarning, match=option):
        type("Old", (TypedTensorDict,), {}, **{option: True})


def test_generic_custom_init_and_no_post_init():
    class Box(TypedTensorDict, Generic[T]):
        content: T

        def __post_init__(self):
            raise AssertionError

    class Filled(Box[Tensor]):
        def __init__(self, n):
            super().__init__(content=torch.zeros(n), batch_size=[n])

    assert Box[Tensor](content=ONE).clone().content.all() and Filled(3)[:2].batch_size == (2,)
