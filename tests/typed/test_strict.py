"""`strict=True` and `validate`."""

# The strings in jaxtyping annotations are shapes, not forward references.
# ruff: noqa: UP037

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import (
    Annotated,
    Any,
    Final,
    Generic,
    Literal,
    NewType,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
)

import numpy as np
import pytest
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from typing_extensions import TypeAliasType

from tensordict import (
    NonTensorData,
    PerRow,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    lazy_stack,
    pad_sequence,
    tensorclass,
    validate,
)

z = torch.zeros


@pytest.fixture(params=["keyword", "bracket", "decorator", "inherited", "mapping"])
def make(request):
    def make(defaults=None, **annotations):
        body = {"__annotations__": annotations, "__module__": __name__, **(defaults or {})}
        if request.param == "decorator":
            return tensorclass(strict=True)(type("Made", (), body))
        base, keywords = {
            "keyword": (TensorClass, {"strict": True}),
            "bracket": (TensorClass["strict"], {}),
            "inherited": (type("Parent", (TensorClass,), {}, strict=True), {}),
            "mapping": (TypedTensorDict["strict"], {}),
        }[request.param]
        return type("Made", (base,), body, **keywords)

    return make


@pytest.fixture(params=[TensorClass, TypedTensorDict])
def base(request):
    return request.param["strict"]


def declare(base, **annotations):
    return type("Made", (base,), {"__annotations__": annotations, "__module__": __name__})


@pytest.fixture
def cloud(base):
    class Cloud(base):
        pos: Float[Tensor, "*batch n 3"]
        mass: Float[Tensor, "*batch n"]
        name: str = "cloud"

    return Cloud(pos=z(2, 5, 3), mass=z(2, 5), batch_size=[2])


class Leaf(TensorClass, strict=True):
    x: Float[Tensor, "*batch 2"]


class Movie(TypedDict):
    title: str


class Sized(Protocol):
    def size(self): ...


UserId = NewType("UserId", int)
Name = TypeAliasType("Name", str | None)
Text = TypeVar("Text", bound=str)

CASES = [
    (int, 3, "3"),
    (int, True, z(())),
    (float, 3, 1j),
    (bool, False, 0),
    (str, "a", ["a"]),
    (str | None, None, 3),
    (Tensor, z(1), [0.0]),
    (Tensor, torch.nn.Parameter(z(1)), 1.0),
    (Tensor, z(1), np.zeros(1)),
    (Tensor, z(1), None),
    (torch.nn.Parameter, torch.nn.Parameter(z(1)), z(1)),
    (Tensor | int, 3, "3"),
    (np.ndarray, np.zeros(1), z(1)),
    (Float[np.ndarray, "2"], np.zeros(2), np.zeros(3)),
    (Float[Any, "2"], z(2), z(3)),
    (Leaf, Leaf(z(2)), TensorDict(x=z(2))),
    (Leaf, Leaf(z(2)), {"x": z(2)}),
    (TensorDict, TensorDict(), Leaf(z(2))),
    (Literal["a", 1], "a", True),
    (list[int], [1, 2], [1, "2"]),
    (Sequence[str | int], ("a", 1), ("a", 1.0)),
    (tuple[int, str], (1, "a"), (1,)),
    (tuple[int, ...], (1, 2), (1, None)),
    (dict[str, list[int]], {"a": [1]}, {"a": ["b"]}),
    (Iterator[int], iter([1]), [1]),
    (Callable[[int], int], abs, 3),
    (type[int], bool, str),
    (Movie, {"title": "a"}, "a"),
    (UserId, 3, "3"),
    (Name, "a", 3),
    (Text, "a", 3),
    (Annotated[int, "note"], 3, "3"),
    (Final[int], 3, "3"),
    (torch.dtype, torch.half, "half"),
]


@pytest.mark.parametrize(("annotation", "right", "wrong"), CASES)
def test_values_are_kept_as_they_are_or_refused(base, annotation, right, wrong):
    cls = declare(base, x=annotation)
    data = cls(x=right)
    for write in (lambda: cls(x=wrong), lambda: setattr(data, "x", wrong)):
        with pytest.raises(TypeError, match=r"Made.* x|Made\.x"):
            write()
    assert data.x is right and validate(data) is data


@pytest.mark.parametrize("annotation", [Any, object, Sized])
@pytest.mark.parametrize("value", [z(1), 3, [1], TensorDict()])
def test_annotations_that_allow_anything(base, annotation, value):
    assert declare(base, x=annotation)(x=value).x is value


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("*batch 3", (2, 3), (2, 4)),
        ("*batch 3", (2, 3), (2, 1, 3)),
        ("*batch", (2,), (2, 1)),
        ("*batch n n", (2, 4, 4), (2, 4, 5)),
        ("*batch _ rows=3", (2, 9, 3), (2, 9, 4)),
        ("b 3", (2, 3), (2,)),
        ("... 3", (2, 7, 3), (2, 3, 7)),
        ("*any 3 3", (2, 3, 3), (2,)),
        ("b n n+1", (2, 3, 4), (2, 3, 3)),
        ("b max(n,2)*2 n", (2, 6, 3), (2, 4, 3)),
        ("b n #n", (2, 3, 1), (2, 3, 2)),
        ("b #n #n", (2, 3, 1), (2, 3, 2)),
        ("b #3", (2, 1), (2, 2)),
        ("*#batch 3", (2, 3), (2, 2, 3)),
    ],
)
def test_shapes(base, text, right, wrong):
    cls = declare(base, x=Float[Tensor, text])
    validate(cls.from_tensordict(lazy_stack([TensorDict(x=row) for row in z(right)])))
    assert cls(x=z(right), batch_size=[2]).x.shape == right
    with pytest.raises(TypeError, match="Expected"):
        cls(x=z(wrong), batch_size=[2])


def test_dtypes_and_unions_of_shapes(base):
    cls = declare(
        base, x=Int[Tensor, "2"] | Bool[Tensor, "3"] | None, y=Shaped[Tensor, "unknown+1"]
    )
    for x in (z(2, dtype=torch.int8), z(3, dtype=torch.bool), None):
        assert cls(x=x, y=z(1)).x is x
    for x in (z(2), z(2, dtype=torch.uint8), z(2, dtype=torch.bool)):
        with pytest.raises(TypeError, match=str(x.dtype)):
            cls(x=x, y=z(1))


def test_the_error_names_the_field_both_shapes_and_the_binder(cloud):
    with pytest.raises(TypeError) as caught:
        type(cloud)(pos=z(2, 5, 3), mass=z(2, 4), batch_size=[2])
    for part in ("Cloud.mass", "[2, 4]", "[2, 5]", "'n' is 5", "'pos'", "[2, 5, 3]"):
        assert part in str(caught.value)
    with pytest.raises(TypeError, match=r"'\*batch' is the batch size, \[\]"):
        type(cloud)(pos=z(2, 5, 3), mass=z(2, 5))


def test_a_formula_of_a_field_that_stays_is_checked(base):
    data = declare(base, edges=Float[Tensor, "n+1"], bins=Float[Tensor, "n"])(edges=z(4), bins=z(3))
    with pytest.raises(TypeError, match="edges"):
        data.bins = z(5)


@pytest.mark.parametrize(
    "write",
    [
        lambda data, mass: setattr(data, "mass", mass),
        lambda data, mass: data.set("mass", mass),
        lambda data, mass: data.update({"name": "new", "mass": mass}),
        lambda data, mass: data.update(TensorDict(mass=mass, batch_size=[2])),
        lambda data, mass: data.replace(mass=mass),
        lambda data, mass: TensorDict(cloud=data).set(("cloud", "mass"), mass),
        lambda data, mass: data.from_dict({"pos": data.pos, "mass": mass}, batch_size=[2]),
        lambda data, mass: data.from_any(
            {"pos": data.pos, "mass": mass, "name": "a"}, batch_size=[2]
        ),
        lambda data, mass: data.from_tensordict(data.to_tensordict().set("mass", mass)),
    ],
)
@pytest.mark.parametrize("mass", [z(2, 4), z(2, 5, dtype=torch.long), "heavy", None])
def test_every_way_in_is_checked_and_changes_nothing(cloud, write, mass):
    with pytest.raises(TypeError, match="mass"):
        write(cloud, mass)
    assert (cloud.mass.shape, cloud.name) == ((2, 5), "cloud")
    write(cloud, z(2, 5))


def test_fields_that_share_a_dimension_change_together(cloud):
    new = {"pos": z(2, 7, 3), "mass": z(2, 7)}
    assert cloud.replace(**new).mass.shape == cloud.update(new).mass.shape == (2, 7)


@pytest.mark.parametrize(
    "remove",
    [
        lambda data: delattr(data, "mass"),
        lambda data: data.pop("mass"),
        lambda data: data.del_("mass"),
        lambda data: data.exclude("mass", inplace=True),
        lambda data: data.clear(),
    ],
)
def test_a_required_field_cannot_be_removed(cloud, remove):
    with pytest.raises(TypeError, match="required"):
        remove(cloud)
    assert len(cloud.keys()) == 3


def test_a_field_that_a_rebuild_dropped_does_not_read_as_none(cloud):
    part = cloud.select("pos")
    with pytest.raises(AttributeError, match="not set"):
        _ = part.mass
    with pytest.raises(TypeError, match="mass"):
        validate(part)
    with pytest.raises(TypeError, match="mass"):
        type(cloud).from_dict({"pos": cloud.pos}, batch_size=[2])


@pytest.mark.parametrize(
    "store",
    [
        lambda data: data.set("extra", z(2)),
        lambda data: data.set_non_tensor("extra", 1),
        lambda data: data.create_nested("extra"),
        lambda data: data.update(TensorDict(extra=z(2), batch_size=[2])),
        lambda data: data.__setitem__(0, TensorDict(extra=z(()))),
        lambda data: data.from_tensordict(data.to_tensordict().set("extra", z(2))),
    ],
)
def test_undeclared_keys_raise(cloud, store):
    with pytest.raises(AttributeError, match="extra"):
        store(cloud)


def test_numbers_strings_and_defaults(make):
    cls = make(
        {"step": z(()), "leaf": None, "label": "a"},
        count=int,
        step=Tensor,
        leaf=Leaf | None,
        label=str,
    )
    first, second = cls(count=1), cls.from_dict({"count": 2})
    first.step.add_(1)
    assert (type(first.count), first.label, first.leaf) == (int, "a", None)
    assert second.step == cls(count=1).step == 0 and second.label == "a"


def test_a_container_default_is_copied():
    class Fixed(TensorClass, frozen=True):
        x: Tensor

    class Holder(TensorClass, strict=True):
        inner: Fixed = Fixed(z(1))

    assert Holder().inner.x is not Holder().inner.x


def test_a_dict_is_raw_data_that_is_converted(base):
    cls = declare(base, x=Tensor, leaf=Leaf, td=TensorDict)
    data = cls.from_dict({"x": np.zeros(2), "leaf": {"x": [0.0, 1.0]}, "td": {"a": 1}})
    assert (type(data.x), type(data.leaf), type(data.td)) == (Tensor, Leaf, TensorDict)
    with pytest.raises(TypeError, match=r"Leaf\.x"):
        cls.from_dict({"x": z(1), "leaf": {"x": z(3)}, "td": {}})


def test_plain_children_are_checked_as_their_class(base):
    cls = declare(base, leaf=Leaf)
    data = cls.from_tensordict(TensorDict(leaf={"x": z(2)}))
    for write in (
        lambda: data.set(("leaf", "x"), z(3)),
        lambda: cls.from_tensordict(TensorDict(leaf={"x": z(3)})),
        lambda: data.empty().update(TensorDict(leaf={"x": z(3)})),
    ):
        with pytest.raises(TypeError, match=r"Leaf\.x"):
            write()


def test_positional_arguments_follow_the_signature():
    class Sample(TensorClass, strict=True):
        label: str = field(default="", kw_only=True)
        x: Tensor | None = None
        made: int = field(default=0, init=False)

    assert Sample(z(1)).x is not None and Sample().made == 0
    with pytest.raises(TypeError):
        Sample(z(1), "a")
    with pytest.raises(TypeError, match="made"):
        Sample(made=1)


def test_post_init_and_a_custom_init_must_fill_what_is_required():
    class Masked(TensorClass, strict=True):
        x: Tensor
        mask: Tensor = None

        def __post_init__(self):
            if self.mask is None and self.x.ndim:
                self.mask = self.x > 0

    class Custom(TensorClass, strict=True):
        x: Float[Tensor, "*batch 3"]

        def __init__(self, n, width=3):
            self.x = z(n, width)
            self.batch_size = [n]

    assert Masked(z(2)).mask.shape == (2,) and Custom(2).batch_size == (2,)
    with pytest.raises(TypeError, match="mask"):
        Masked(z(()))
    with pytest.raises(TypeError, match="Expected"):
        Custom(2, width=4)


def test_strict_with_autocast_converts_and_then_checks():
    class Cast(TensorClass, strict=True, autocast=True):
        x: Float[Tensor, "2"]
        n: int

    assert Cast([0.0, 1.0], torch.tensor(3)).n == 3
    with pytest.raises(TypeError, match="Expected"):
        Cast([0.0], 3)


@pytest.mark.parametrize("join", [torch.stack, torch.cat, lazy_stack])
def test_a_plain_field_stays_one_value(cloud, join):
    joined = join([cloud, cloud.clone()])
    assert joined.name == joined[0].name == joined.get("name") == "cloud"
    with pytest.raises(TypeError, match=r"PerRow\[str\]"):
        join([cloud, cloud.replace(name="other")])


def test_a_plain_field_of_rows_that_come_in_is_one_value(base):
    cls = declare(base, count=int)
    assert cls.from_list([{"count": 1}, {"count": 1}]).to_dict() == {"count": 1}
    with pytest.raises(TypeError, match=r"PerRow\[int\]"):
        cls.from_list([{"count": 1}, {"count": 2}])


def test_a_row_write_cannot_make_a_plain_field_differ(cloud):
    row = cloud[0].replace(mass=torch.ones(5))
    for value in (row.replace(name="other"), TensorDict(mass=row.mass, name=NonTensorData(3))):
        with pytest.raises(TypeError, match="name"):
            cloud[1] = value
    assert cloud.name == "cloud" and not cloud.mass.any()
    cloud[1] = row
    cloud[:] = cloud.replace(name="all")
    cloud.set_("name", "each")
    assert cloud.name == "each" and cloud.mass[1].all()


def test_rebuilds_are_not_checked_until_asked(cloud):
    counts = cloud.int()
    with pytest.raises(TypeError, match="int32"):
        validate(TensorDict(nested=lazy_stack([TensorDict(cloud=counts)])))
    with pytest.raises(TypeError, match="container"):
        validate(z(1))


def test_validate_checks_a_class_that_is_not_strict():
    class Loose(TensorClass):
        x: Float[Tensor, "*batch 2"]
        label: PerRow[str] = "a"
        other: Self | None = None

    validate(Loose(z(2), other=Loose(z(2))))
    for wrong in (Loose(z(3)), Loose(None), Loose(z(2), 3), Loose(z(2), other=Loose(z(3)))):
        with pytest.raises(TypeError, match="Loose"):
            validate(wrong)


def test_a_lazy_stack_may_vary_in_a_named_dimension(cloud):
    short = cloud.replace(pos=z(2, 1, 3), mass=z(2, 1))
    assert validate(lazy_stack([cloud, short])).name == "cloud"


def test_annotations_are_resolved_late_or_reported(base):
    class Local(base):
        x: int

    class Outer(base):
        local: Local

    early = declare(base, x="Late")
    with pytest.raises(TypeError, match=r"Made\.x.*Late"):
        early(x=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "Late", types.NoneType | int)
        assert early(x=1).x == 1
    assert Outer(local=Local(x=1)).local.x == 1
    with pytest.raises(TypeError, match="arguments of a function"):
        declare(base, x=Float[Tensor, "{size}"])(x=z(1))


def test_a_frozen_child_does_not_turn_the_checks_off():
    class Fixed(TensorClass, frozen=True):
        x: Tensor

    class Holder(TensorClass, strict=True, frozen=True):
        inner: Fixed
        count: int

    holder = Holder(Fixed(z(1)), 1)
    for write in (holder.replace, lambda **items: holder.update(items, ignore_lock=True)):
        with pytest.raises(TypeError, match="count"):
            write(count="one")


def test_an_empty_container_is_filled_by_rows():
    class Row(TypedTensorDict, strict=True):
        x: Float[Tensor, "*batch 2"]
        site: str
        label: PerRow[str]

    rows = Row.from_tensordict(TensorDict(batch_size=[3]), check=False)
    rows[1] = Row(x=torch.ones(2), site="north", label="b")
    assert (validate(rows).site, rows.label.tolist()) == ("north", ["", "b", ""])


def test_one_row_cannot_set_an_optional_field_for_all(base):
    class Row(base):
        x: Tensor
        note: str | None = None

    rows = Row(x=z(2), batch_size=[2])
    with pytest.raises(TypeError, match="PerRow"):
        rows[0] = Row(x=z(()), note="mine")
    assert rows.note is None


def test_a_frozen_class_is_locked_after_a_tree_map(base):
    class Fixed(base["frozen"]):
        x: Tensor

    assert torch.utils._pytree.tree_map(torch.clone, Fixed(x=z(1))).is_locked


def test_a_subclass_is_checked_against_its_type_arguments():
    Item = TypeVar("Item")

    class Box(TensorClass, Generic[Item], strict=True):
        one: Item
        many: list[Item]
        rows: PerRow[Item]

    class Names(Box[str]):
        pass

    assert Box(1, [2], 3).one == 1
    assert Names("a", ["b"], "c").rows.item() == "c"
    for values in [(1, ["b"], "c"), ("a", [2], "c"), ("a", ["b"], 3)]:
        with pytest.raises(TypeError, match=r"is annotated .*str"):
            Names(*values)


@pytest.mark.parametrize("tensor_only", [False, True])
def test_a_legacy_tensor_class_names_a_dtype(tensor_only):
    class Tokens(TensorClass, strict=True, tensor_only=tensor_only):
        ids: torch.LongTensor

    assert Tokens(torch.arange(2)).ids.tolist() == [0, 1]
    with pytest.raises(TypeError, match="int64"):
        Tokens(torch.zeros(2))


def test_wrapping_stores_the_defaults_only_if_nothing_else_is_missing():
    class Run(TensorClass, strict=True):
        x: Tensor
        name: str = "run"
        seed: int = 3

    source = TensorDict(x=torch.zeros(2), batch_size=[2])
    run = Run.from_tensordict(source)
    assert (run.name, run.seed, source["seed"]) == ("run", 3, 3)
    for refused in (TensorDict(), TensorDict(x=torch.zeros(2), lock=True)):
        with pytest.raises(TypeError, match="missing required"):
            Run.from_tensordict(refused)
        assert "name" not in refused


def test_padding_keeps_a_plain_field_single():
    class Line(TensorClass, strict=True):
        x: Tensor
        language: str

    short, long = (Line(torch.zeros(n), "en") for n in (1, 2))
    assert pad_sequence([short, long]).to_dict()["language"] == "en"
    with pytest.raises(TypeError, match="PerRow"):
        pad_sequence([short, long.replace(language="fr")])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda steps, value: steps.__setitem__(0, TensorDict(done=torch.tensor(value))),
        lambda steps, value: steps.__setitem__(slice(1), {"done": value}),
        lambda steps, value: steps.set_at_("done", torch.tensor([value]), [0]),
        lambda steps, value: steps.update_(done=torch.tensor([value, 0])),
        lambda steps, value: steps.set("done", torch.tensor([value, 0]), inplace=True),
    ],
)
def test_a_write_in_place_cannot_drop_a_fraction(dtype, lazy, write):
    class Step(TensorClass, strict=True):
        done: Tensor

    steps = Step(z(2, dtype=dtype), batch_size=[2])
    steps = lazy_stack(list(steps)) if lazy else steps
    for value in (0.7, float("nan")):
        with pytest.raises(TypeError, match=rf"Step\.done holds {dtype}"):
            write(steps, value)
    assert steps.done.tolist() == [0, 0]
    write(steps, 1.0)
    assert steps.done.tolist() == [1, 0]
