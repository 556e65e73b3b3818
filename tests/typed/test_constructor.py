"""Defaults, positional arguments, `InitVar`, `__post_init__` and a custom `__init__`."""

import dataclasses
import inspect
import traceback
from dataclasses import KW_ONLY, InitVar, field
from typing import ClassVar

import pytest
import torch
from torch import Tensor

from tensordict import TensorClass, TensorDict, lazy_stack, pad_sequence

Constant = ClassVar
ONE, TWO = torch.ones(2), torch.full((2,), 2.0)


class Pair(TensorClass):
    a: Tensor
    b: Tensor


def test_the_signature_shows_the_fields_and_then_the_layout():
    parameters = inspect.signature(Pair).parameters
    assert list(parameters) == ["a", "b", "batch_size", "device", "names", "lock"]
    assert parameters["a"].annotation is Tensor and parameters["batch_size"].default is None


def test_wrong_calls():
    with pytest.raises(TypeError, match="missing 2 required positional arguments: 'a', 'b'"):
        Pair()
    with pytest.raises(TypeError, match="takes 3 positional arguments but 4 were given"):
        Pair(ONE, ONE, ONE)
    with pytest.raises(TypeError, match="multiple values"):
        Pair(ONE, a=ONE)
    with pytest.raises(NotImplementedError):
        TensorClass()


def test_keys_follow_the_declaration():
    assert list(Pair(b=ONE, a=ONE).keys()) == ["a", "b"]


def test_a_default_must_come_last_and_be_immutable():
    with pytest.raises(TypeError, match="non-default argument 'b'"):

        class Order(TensorClass):
            a: str = ""
            b: Tensor

    for default in ([], TensorDict(), Pair(ONE, ONE)):
        with pytest.raises(ValueError, match="mutable default"):
            type("Mutable", (TensorClass,), {"__annotations__": {"a": object}, "a": default})


def test_a_tensor_default_is_shared_and_warns():
    class Fixed(TensorClass, frozen=True):
        x: Tensor

    with pytest.warns(FutureWarning) as caught:

        class State(TensorClass):
            step: Tensor = torch.tensor(0)
            inner: Fixed = Fixed(ONE)
            own: Tensor = field(default_factory=lambda: torch.tensor(0))

    assert len(caught) == 2
    first, second = State(), State()
    assert first.step is second.step and first.own is not second.own


def test_kw_only_is_not_inherited():
    class Config(TensorClass, kw_only=True):
        a: Tensor

    class More(Config):
        b: Tensor

    with pytest.raises(TypeError, match="takes 1 positional arguments but 2 were given"):
        Config(ONE)
    assert More(TWO, a=ONE).b is TWO and Config.__match_args__ == ()


@pytest.mark.parametrize("option", [{"init": False}, {"kw_only": True}, {"compare": False}])
def test_ignored_field_options_warn(option):
    with pytest.warns(UserWarning, match=next(iter(option))):

        class Odd(TensorClass):
            a: Tensor = field(**option)

    assert Odd(a=ONE).a is ONE


def test_positional_arguments_follow_the_declaration_and_warn_if_the_signature_differs():
    with pytest.warns(UserWarning):

        class Sample(TensorClass):
            label: Tensor = field(default=None, kw_only=True)
            x: Tensor = None

        class Marked(TensorClass):
            x: Tensor
            _: KW_ONLY
            y: Tensor = None

    assert Sample(ONE, label=TWO).x is ONE
    with pytest.warns(FutureWarning, match="label"):
        assert Sample(ONE).label is ONE
    assert Marked(ONE).x is ONE
    with pytest.warns(FutureWarning):
        assert Marked(ONE, TWO).y is TWO
    assert "x" in inspect.signature(Sample).parameters


def test_init_vars_that_post_init_needs():
    class Scaled(TensorClass):
        x: Tensor
        scale: InitVar[float] = 1.0

        def __post_init__(self, scale):
            self.x = self.x * scale

    class Needy(TensorClass):
        x: Tensor
        scale: InitVar[float]

        def __post_init__(self, scale):
            pass

    assert Scaled(ONE, 3.0).clone().x.tolist() == [3, 3] and list(Scaled(ONE).keys()) == ["x"]
    with pytest.raises(TypeError, match="'scale'"):
        Needy(ONE)
    with pytest.raises(TypeError, match="Give it a default"):
        Needy(ONE, 2.0).clone()


def test_init_vars_that_post_init_has_defaults_for():
    seen = []

    class Lenient(TensorClass):
        first: InitVar[int] = 1
        second: InitVar[int] = 2
        x: Tensor = None

        def __post_init__(self, a="own", b="own"):
            seen.append((a, b))

    Lenient(x=ONE, second=5).clone()
    assert seen == [("own", 5), ("own", "own")]
    with pytest.warns(FutureWarning):
        assert Lenient(ONE).x is ONE


def test_init_vars_without_a_use():
    class Dropped(TensorClass):
        x: Tensor
        unused: InitVar[int] = 0

    class Refused(Dropped):
        def __post_init__(self):
            pass

    assert list(Dropped(ONE, unused=3).keys()) == ["x"]
    with pytest.raises(AttributeError, match="unused"):
        Refused(ONE, unused=3)


@pytest.fixture(params=[False, True], ids=["every_time", "skips_rebuilds"])
def counted(request):
    class Counted(TensorClass, skip_post_init_on_rebuild=request.param):
        x: Tensor
        mask: Tensor = None
        calls = []

        def __post_init__(self):
            self.calls.append(tuple(self.x.shape))
            if self.mask is None:
                self.mask = torch.ones(self.batch_size, dtype=torch.bool)

    class Inherited(Counted):
        skips = request.param

    return Inherited


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda data: data[0],
        lambda data: data.clone(),
        lambda data: data.to(torch.float64),
        lambda data: data.reshape(1, 2),
        lambda data: data.apply(torch.clone),
        lambda data: data.replace(x=TWO),
        lambda data: torch.stack([data, data]),
        lambda data: torch.cat([data, data]),
        lambda data: TensorDict(inner=data).clone(),
        lambda data: data.memmap(),
        lambda data: data.memmap_like(),
        lambda data: data.consolidate(),
        lambda data: TensorDict(inner=data).consolidate(),
    ],
)
def test_post_init_runs_once_on_each_rebuild(counted, rebuild):
    data = counted(ONE, batch_size=[2])
    assert len(counted.calls) == 1 and data.mask.all()
    rebuild(data)
    assert len(counted.calls) == (1 if counted.skips else 2)


@pytest.mark.parametrize(
    "bring",
    [
        lambda cls: cls.from_tensordict(TensorDict(x=ONE)),
        lambda cls: cls.from_tensordict(TensorDict(x=ONE, lock=True)),
        lambda cls: cls.from_dict({"x": ONE}),
        lambda cls: cls.from_any({"x": ONE}),
        lambda cls: cls.from_list([{"x": ONE}]),
        lambda cls: cls.fromkeys(["x"]),
    ],
)
def test_post_init_runs_on_data_that_comes_in(counted, bring):
    assert bring(counted).mask.all() and len(counted.calls) == 1


class Clamped(TensorClass):
    x: Tensor

    def __post_init__(self):
        self.x = self.x.clamp(min=0)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (lambda data, path: data.memmap(path), Clamped.load_memmap),
        (lambda data, path: data.memmap_like(path), Clamped.load_memmap),
        (lambda data, path: data.consolidate(path), TensorDict.from_consolidated),
    ],
)
def test_post_init_leaves_a_saved_copy_on_its_storage(save, load, tmp_path):
    saved = save(Clamped(torch.ones(2, 3), batch_size=[2]), tmp_path / "data")
    assert saved.is_locked
    saved.x.fill_(7)
    assert load(tmp_path / "data").x.eq(7).all()


def test_post_init_runs_on_a_saved_copy_alone(counted, tmp_path):
    data, other = counted(ONE, batch_size=[2]), counted(TWO, batch_size=[2])
    stack = lazy_stack([data, other])
    counted.calls.clear()
    data.save(tmp_path / "data.tdz")
    stack.memmap(tmp_path / "stack")
    assert counted.calls == ([] if counted.skips else [(2,)] * 3)
    counted.calls.clear()
    data.memmap_(tmp_path / "data")
    other.consolidate(inplace=True)
    assert counted.calls == []


def test_post_init_runs_on_each_member_of_a_lazy_stack(counted):
    members = [TensorDict(x=torch.zeros(1)), TensorDict(x=torch.zeros(2))]
    stack = counted.from_tensordict(lazy_stack(members))
    assert counted.calls == [(1,), (2,)] and all("mask" in member for member in members)
    stack.clone()
    assert len(counted.calls) == (2 if counted.skips else 4)


def test_post_init_does_not_run_on_shells(counted):
    data = counted(ONE)
    assert data.empty().mask is None
    TensorDict(inner=data).empty(recurse=True)
    other = counted(ONE, batch_size=[2])
    pad_sequence([other, other])
    assert len(counted.calls) == 2


class Points(TensorClass):
    xyz: Tensor
    unit: str = "m"

    def __init__(self, n):
        self.xyz = torch.zeros(n, 3)
        self.batch_size = [n]

    def __post_init__(self):
        self.unit = "rebuilt"


def test_a_custom_init_replaces_the_generated_one():
    points = Points(4, device="meta", lock=True)
    assert (points.batch_size, points.unit, points.xyz.is_meta) == ((4,), "m", True)
    assert points.is_locked and points[:2].unit == "rebuilt"
    assert list(inspect.signature(Points).parameters)[:2] == ["n", "batch_size"]


def test_a_custom_init_is_inherited_until_fields_are_added():
    class Same(Points):
        pass

    class More(Points):
        colour: str = "red"

    assert Same(2).batch_size == (2,) and More(torch.zeros(3)).colour == "red"


def test_a_custom_init_sees_the_layout_and_the_defaults():
    class Seen(TensorClass):
        x: Tensor
        unit: str = "m"

        def __init__(self, batch_size):
            assert (self.batch_size, self.names, self.unit) == ((2,), ["row"], "m")
            self.x = torch.zeros(batch_size)

    assert Seen(batch_size=[2], names=["row"]).x.shape == (2,)


def test_a_custom_init_must_set_the_required_fields():
    class Lazy(Pair):
        def __init__(self, clear):
            self.a = ONE
            if clear:
                self.b = None

    assert Lazy(True).b is None
    with pytest.raises(TypeError, match=r"Lazy.__init__\(\) did not set the required field 'b'"):
        Lazy(False)


def test_super_init():
    class Twin(Pair):
        c: str = "c"

        def __init__(self, value, **layout):
            super().__init__(value, b=value, batch_size=[2], lock=True)

    class Triplet(Twin):
        def __init__(self):
            super().__init__(ONE)

    class Rootless(TensorClass):
        x: Tensor

        def __init__(self, **fields):
            super().__init__(**fields)
            self.x = ONE

    triplet = Triplet(device="meta")
    assert (triplet.batch_size, triplet.c, triplet.is_locked) == ((2,), "c", True)
    assert triplet.b.is_meta and Rootless().x is ONE
    with pytest.raises(NotImplementedError):
        Rootless(x=ONE)


def test_a_custom_init_can_fill_a_frozen_class():
    class Fixed(TensorClass, frozen=True):
        x: Tensor

        def __init__(self, x):
            self.x = x + 1

    assert Fixed(ONE).is_locked and Fixed(ONE).__replace__().x.tolist() == [3, 3]


@pytest.mark.parametrize("quoted", [False, True])
def test_a_body_is_read_as_dataclasses_reads_it(quoted):
    texts = {
        "a": "Tensor",
        "b": "ClassVar[int]",
        "c": "InitVar[int]",
        "d": "Constant[int]",
        "e": "int",
    }
    texts |= {"f": "dataclasses.InitVar", "_": "KW_ONLY", "g": "str"}

    def body():
        annotations = {name: text if quoted else eval(text) for name, text in texts.items()}
        defaults = {"b": [], "c": 1, "e": field(default_factory=int, repr=False), "f": None}
        return {"__annotations__": annotations, "__module__": __name__, **defaults}

    ours = type("Made", (TensorClass,), body(), strict=True)
    model = dataclasses.dataclass(type("Made", (), body()))
    assert list(map(repr, dataclasses.fields(ours))) == list(map(repr, dataclasses.fields(model)))
    assert list(inspect.signature(ours).parameters)[:-4] == list(
        inspect.signature(model).parameters
    )
    with pytest.raises(TypeError, match="no type annotation"):
        type("Made", (TensorClass,), {"x": field()})


def test_a_traceback_shows_the_generated_constructor():
    with pytest.raises(RuntimeError) as caught:
        Pair(ONE, torch.ones(3), batch_size=[2])
    frame = traceback.extract_tb(caught.tb)[1]
    assert frame.filename == f"<generated __init__ of {__name__}.Pair>"
    assert frame.line.startswith("_self_._constructor_.run(")
    assert inspect.getsource(Pair.__init__).startswith("def __init__(_self_, /, a, b, *")


def test_classes_of_one_name_keep_their_own_source():
    first, second = [type("Same", (TensorClass,), {"__annotations__": {n: Tensor}}) for n in "xy"]
    assert "(x, )" in inspect.getsource(first.__init__)
    assert "(y, )" in inspect.getsource(second.__init__)
