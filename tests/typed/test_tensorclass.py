"""Fields, members and the class statement of a tensorclass."""

import abc
import copy
import dataclasses
import inspect
import pickle
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Optional, TypeVar

import pytest
import torch
from torch import Tensor

from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    TensorAttrs,
    TensorClass,
    TensorDict,
    TensorDictBase,
    is_inexact,
    is_tensor_collection,
    is_tensorclass,
    lazy_stack,
)

T = TypeVar("T")


class Reading(TensorClass):
    signal: Tensor
    sensor: str = "lidar"
    backup: Optional["Reading"] = None


class Log(TensorClass):
    last: Reading
    later: "Later | None" = None


class Later(TensorClass):
    x: Tensor


class Box(TensorClass, Generic[T]):
    content: T


def reading(n=3, **fields):
    return Reading(torch.arange(float(n)), batch_size=[n], **fields)


def test_fields_read_and_write_as_attributes():
    data = reading()
    data.signal = torch.ones(3, 2)
    data.sensor = "radar"
    data.backup = reading()
    assert data.signal.shape == (3, 2)
    assert (data.sensor, data.backup.sensor) == ("radar", "lidar")
    assert data[:2].backup.batch_size == (2,)


def test_the_default_batch_size_is_empty():
    assert Reading(torch.zeros(3)).batch_size == ()


def test_layout_keywords():
    data = Reading(torch.zeros(3), batch_size=3, device="meta", names=["row"], lock=True)
    assert (data.signal.device.type, data.names, data.is_locked) == ("meta", ["row"], True)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("shape", [(), (2,), (3,), (2, 3), (2, 4), (2, 3, 1)])
def test_the_shortcuts_agree_with_set(batch, shape):
    def outcome(action):
        try:
            return action(
                Reading(torch.zeros(batch), batch_size=batch), torch.ones(shape)
            ).signal.shape
        except RuntimeError as error:
            return str(error)

    def assigned(data, value):
        data.signal = value
        return data

    expected = outcome(lambda data, value: data.set("signal", value))
    assert outcome(assigned) == expected
    assert outcome(lambda _, value: Reading(value, batch_size=batch)) == expected


def test_assignment_respects_device_and_lock():
    data = reading(device="meta")
    data.signal = torch.ones(3)
    assert data.signal.is_meta
    with pytest.raises(RuntimeError, match="locked"):
        reading(lock=True).signal = torch.ones(3)


def test_it_is_no_mapping():
    data = reading()
    assert not isinstance(data, (TensorDictBase, Mapping))
    assert is_tensor_collection(data) and is_tensorclass(data) and is_tensorclass(Reading)
    assert not is_tensorclass(TensorDict()) and not is_tensorclass(int)
    with pytest.raises(ValueError, match="get"):
        data["signal"]
    with pytest.raises(ValueError):
        dict(**data)


def test_get_returns_plain_values():
    log = Log(reading())
    assert log.get(("last", "sensor")) == "lidar"
    assert log.last.get("backup") is None
    assert log.get("nothing", 4) == 4


@pytest.mark.parametrize(
    "mistake",
    [
        lambda data: data.signl,
        lambda data: setattr(data, "signl", torch.zeros(3)),
        lambda data: delattr(data, "signl"),
        lambda data: data.set("signl", torch.zeros(3)),
        lambda data: data.replace(signl=torch.zeros(3)),
        lambda data: data.update({"signl": torch.zeros(3)}),
        lambda data: Reading(signl=torch.zeros(3)),
        lambda data: Reading.from_dict({"signl": torch.zeros(3)}),
        lambda data: Reading.from_tensordict(TensorDict(signl=torch.zeros(3))),
    ],
)
def test_an_unknown_field_suggests_the_closest(mistake):
    data = reading()
    with pytest.raises(AttributeError, match="Did you mean 'signal'"):
        mistake(data)
    assert set(data.keys()) == {"signal", "sensor"}


def test_the_error_of_a_misspelt_member_survives_pickling():
    with pytest.raises(AttributeError, match="reshape") as caught:
        _ = reading().rshape
    assert "reshape" in repr(caught.value)
    assert "reshape" in str(pickle.loads(pickle.dumps(caught.value)))
    assert not hasattr(reading(), "_private")


@pytest.mark.parametrize(
    "store",
    [
        lambda data: data.set_non_tensor("extra", 1),
        lambda data: data.setdefault("extra", torch.zeros(3)),
        lambda data: data.create_nested("extra"),
        lambda data: data.rename_key_("signal", "extra"),
        lambda data: data.update(TensorDict(extra=torch.zeros(3), batch_size=[3])),
        lambda data: data.__setitem__(0, TensorDict(extra=torch.zeros(()))),
    ],
)
def test_some_methods_store_an_undeclared_key_and_warn(store):
    data = reading()
    with pytest.warns(DeprecationWarning, match="'extra'"):
        store(data)
    assert "extra" in data and data.extra is not None


@pytest.mark.parametrize(
    "unset",
    [
        lambda data: setattr(data, "sensor", None),
        lambda data: delattr(data, "sensor"),
        lambda data: data.del_("sensor"),
        lambda data: data.pop("sensor"),
    ],
)
def test_a_none_field_has_no_entry(unset):
    data = reading()
    unset(data)
    assert data.sensor is None and list(data.keys()) == ["signal"]
    assert data.to_dict()["sensor"] is None and "sensor: None" in repr(data)


def test_a_required_field_may_be_none():
    assert Later(None).x is None


def test_methods_properties_and_constants():
    class Logits(TensorClass):
        logits: Tensor
        temperature: ClassVar[float] = 2.0

        @property
        def scaled(self):
            return self.logits / self.temperature

        @scaled.setter
        def scaled(self, value):
            self.logits = value * self.temperature

        @property
        def broken(self):
            return self.logits.no_such_thing

    data = Logits(torch.zeros(2))
    data.scaled = torch.ones(2)
    assert data.logits.tolist() == [2, 2] and list(data.keys()) == ["logits"]
    assert [field.name for field in Logits.fields()] == ["logits"]
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = data.broken


def test_non_tensor_values_follow_their_rows():
    a, b = Reading(torch.zeros(()), "a"), Reading(torch.zeros(()), "b")
    assert torch.stack([a, a]).sensor == ["a", "a"]
    shared = Reading(torch.zeros(()), MetaData("cfg"))
    assert torch.stack([shared, shared]).sensor == "cfg"
    batch = reading()
    batch[1] = b
    assert batch.sensor == ["lidar", "b", "lidar"]
    assert torch.cat([reading(1), reading(1)]).sensor == "lidar"
    assert (batch == reading()).sensor.tolist() == [True, False, True]


def test_repr_leaves_out_hidden_fields():
    class Config(TensorClass):
        weights: Tensor
        note: str = dataclasses.field(default="", repr=False, metadata={"unit": "text"})

    config = Config(torch.zeros(2), "tuned")
    assert "note" not in repr(config) and "note" not in config._repr_html_()
    assert dataclasses.fields(Config)[1].metadata["unit"] == "text"


def test_custom_setattr_runs_in_the_constructor_too():
    class Clamped(TensorClass):
        x: Tensor
        y: Tensor | None = None

        def __setattr__(self, key, value):
            super().__setattr__(key, value.clamp(0, 1) if key == "x" else value)

        def __getitem__(self, index):
            return self.get(index) if isinstance(index, str) else super().__getitem__(index)

    data = Clamped(torch.tensor([-1.0, 2.0]), batch_size=[2])
    assert data["x"].tolist() == [0, 1] and data[1].x == 1
    data.x = torch.tensor([5.0, 5.0])
    assert data.x.tolist() == [1, 1]


def test_from_tensordict_shares_the_storage():
    td = TensorDict(signal=torch.zeros(3), batch_size=[3])
    data = Reading.from_tensordict(td, {"sensor": "radar", "backup": None})
    data.signal = torch.ones(3)
    assert td["signal"].tolist() == [1, 1, 1] and data.sensor == "radar"
    with pytest.raises(KeyError, match="both"):
        Reading.from_tensordict(td, {"sensor": "sonar"})
    with pytest.raises(ValueError, match="other"):
        Reading.from_tensordict(TensorDict(other=torch.zeros(1)))
    with pytest.raises(TypeError, match="from_dict"):
        Reading.from_tensordict({"signal": torch.zeros(1)})
    with pytest.raises(TypeError, match="subclass"):
        TensorClass.from_tensordict(TensorDict())


def test_a_plain_child_reads_as_the_class_of_its_field():
    td = TensorDict(last={"signal": torch.zeros(3)}, later={"x": torch.zeros(3)}, batch_size=[3])
    log = Log.from_tensordict(td)
    assert (type(log.last), type(log[0].later), type(log.get("last"))) == (Reading, Later, Reading)
    log.last.signal = torch.ones(3)
    assert type(td["last"]) is TensorDict and td["last", "signal"].all()
    assert type(Log(TensorDict(other=torch.zeros(1))).last) is TensorDict


def test_from_dict():
    items = {"last": {"signal": torch.zeros(3, 2), "sensor": ["a", "b", "c"]}, "later": None}
    log = Log.from_dict(items, batch_dims=1, names=["row"])
    assert (log.batch_size, log.names, log[1].last.sensor) == ((3,), ["row"], "b")
    assert type(dict(log.items())["last"]) is Reading
    assert Log.from_dict(log).last.sensor == ["a", "b", "c"]
    assert Box.from_dict({"content": 3}, batch_size=[2]).content == 3
    with pytest.warns(FutureWarning, match="sensor"):
        assert Reading.from_dict({"signal": torch.zeros(3)}).sensor is None
    with pytest.raises(TypeError, match="dict"):
        Reading.from_dict([1])


def test_from_dict_refuses_a_dict_that_holds_itself():
    items = {"signal": torch.zeros(1)}
    items["backup"] = items
    with pytest.raises(ValueError, match="deep"):
        Reading.from_dict(items)


def test_update_gives_a_dict_or_a_tensordict_the_class_of_its_field():
    for value in ({"x": torch.zeros(1)}, TensorDict(x=torch.zeros(1))):
        log = Log(None).update({"later": value})
        assert type(dict(log.items())["later"]) is Later


def test_a_lazy_stack_keeps_the_class_and_can_be_extended():
    stack = lazy_stack([Later(torch.zeros(1)), Later(torch.zeros(2))])
    stack.extend([Later(torch.zeros(3))])
    stack.extend(Later(torch.zeros(2, 4), batch_size=[2]))
    assert [len(row.x) for row in stack] == [1, 2, 3, 4, 4]
    assert not isinstance(stack, LazyStackedTensorDict)
    with pytest.raises(AttributeError, match="lazy"):
        reading().extend([])


def test_dataclass_functions_and_match():
    data = reading()
    assert dataclasses.is_dataclass(data)
    assert dataclasses.asdict(data)["sensor"] == "lidar"
    other = dataclasses.replace(data, sensor="radar")
    assert (other.sensor, other.batch_size) == ("radar", ())
    match data:
        case Reading(signal, sensor):
            assert signal is data.signal and sensor == "lidar"
        case _:
            pytest.fail("no match")


def test_copy_replace_keeps_the_layout_where_it_fits():
    replace = getattr(copy, "replace", lambda obj, **changes: obj.__replace__(**changes))
    data = reading(names=["row"], device="cpu")
    kept = replace(data, signal=torch.ones(3))
    assert (kept.batch_size, kept.names, kept.sensor) == ((3,), ["row"], "lidar")
    unfit = replace(data, signal=torch.ones(5))
    assert (unfit.batch_size, unfit.device.type, unfit.sensor) == ((), "cpu", "lidar")
    assert replace(data, batch_size=[]).batch_size == ()
    assert replace(data, names=["step"]).names == ["step"]
    assert replace(reading(2, sensor=["a", "b"]), signal=torch.ones(2))[1].sensor == "b"


def test_inheritance():
    class Tagged(Reading):
        tag: str = "t"
        sensor = "radar"

    class Fixed(Reading):
        @property
        def sensor(self):
            return "fixed"

    class Below(Fixed):
        pass

    assert list(inspect.signature(Tagged).parameters)[:4] == ["signal", "sensor", "backup", "tag"]
    tagged = Tagged(torch.zeros(1))
    assert tagged.get("sensor") == "radar" and isinstance(tagged, Reading)
    assert Below(torch.zeros(1)).sensor == "fixed"


def test_other_bases():
    seen = []

    @dataclasses.dataclass
    class Plain:
        x: Tensor

    class Hooked:
        def __init_subclass__(cls, colour=None, **keywords):
            super().__init_subclass__(**keywords)
            seen.append(colour)

    class Mixed(TensorClass, Plain, Hooked, abc.ABC, colour="red", nocast=True):
        y: int

    assert Mixed(torch.zeros(1), 2).y == 2 and seen == ["red"]


def test_generic_classes():
    class Pair(Generic[T], TensorClass["frozen"]):
        first: T

    class Numbers(Box[Tensor]):
        label: str = ""

    assert type(Box[Tensor](torch.zeros(2), batch_size=[2])[0]) is Box
    assert Pair[str]("a").first == "a" and Pair[str]("a").is_locked
    assert Numbers(torch.zeros(1)).label == ""
    assert Box["nocast"](1).content == 1


def test_cast_filter_is_an_inherited_keyword():
    class Mesh(TensorClass, cast_filter=is_inexact):
        points: Tensor
        cells: Tensor

    class Fine(Mesh):
        pass

    mesh = Fine(torch.zeros(2), torch.zeros(2, dtype=torch.long))
    assert (mesh.half().points.dtype, mesh.half().cells.dtype) == (torch.half, torch.long)
    assert mesh.half(cast_filter=None).cells.dtype is torch.half
    with pytest.raises(TypeError, match="cast_filter"):
        type("Bad", (TensorClass,), {}, cast_filter=True)


def test_tensor_attrs():
    attrs = TensorDict(a=torch.zeros(2, dtype=torch.half)).attrs()["a"]
    assert type(attrs) is TensorAttrs and (attrs.tgt_dtype, attrs.tgt_shape) == (torch.half, (2,))
    assert TensorAttrs.from_tensor(torch.zeros(2), fields=["dtype"]).tgt_device is None


@pytest.mark.parametrize(
    "name", ["self", "lock", "args", "type_", "_hidden", "absent", "data", "fields"]
)
def test_awkward_field_names(name):
    cls = type("Odd", (TensorClass,), {"__annotations__": {name: Any}})
    assert getattr(cls(**{name: "value"}, batch_size=[2])[0], name) == "value"


@pytest.mark.parametrize("name", ["a b", "class", "x=print(1)"])
def test_a_name_that_is_no_identifier_never_becomes_code(name):
    with pytest.raises(TypeError, match="field named"):
        type("Odd", (TensorClass,), {"__annotations__": {name: Any}})


def test_a_lazy_stack_of_instances_grows_like_a_list():
    class Row(TensorClass):
        x: torch.Tensor

    stack = lazy_stack([Row(torch.zeros(2))])
    stack.append(Row(torch.zeros(3)))
    stack.insert(0, Row(torch.zeros(1)))
    assert [(type(row), len(row.x)) for row in stack] == [(Row, 1), (Row, 2), (Row, 3)]
    assert (stack.stack_dim, len(stack.tensordicts)) == (0, 3)
    with pytest.raises(ValueError, match="no such field"):
        stack.append(TensorDict(y=torch.zeros(1)))
    assert not hasattr(stack[0], "append")


def test_assigning_a_container_checks_it_and_changes_nothing_on_failure():
    class Holder(TensorClass):
        data: TensorDict | None

    holder = Holder(data=None, batch_size=[2], names=["t"])
    holder.data = TensorDict(x=torch.ones(2, 3))
    assert (holder.data.batch_size, holder.data.names) == ((2,), ["t"])
    with pytest.raises(RuntimeError, match="'data', 'x'"):
        holder.data = TensorDict(x=torch.ones(3))
    assert holder.data["x"].shape == (2, 3)
    with holder.lock_(), pytest.raises(RuntimeError, match="locked"):
        holder.data = TensorDict()
    holder.data = None
    assert holder.data is None and not list(holder.keys())
