import collections
import dataclasses
import pickle
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch
from torch import Tensor

import tensordict
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tests.containers import KINDS, Inner, Sample, TypedSample, check, features, ids, labels, sample

ROWS = ids(2, 3)
each_kind = pytest.mark.parametrize("kind", KINDS)


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Record:
    x: Tensor
    name: str = "r"
    inner: object = None


class Point(TensorClass):
    x: Tensor
    name: str = "p"
    inner: object = None


def jagged():
    return torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)], layout=torch.jagged)


class TestToDict:
    @each_kind
    def test_round_trip_keeps_classes(self, kind):
        td = KINDS[kind](sample(ROWS))
        back = td.from_dict_instance(td.to_dict(), batch_size=ROWS.shape)
        check(back, ROWS)
        assert set(back.keys()) == set(td.keys())
        assert isinstance(back, Sample) == isinstance(td, Sample)
        assert isinstance(back, TypedSample) == isinstance(td, TypedSample)
        assert isinstance(back.get("inner"), Inner) == isinstance(td.get("inner"), Inner)
        check(td.from_dict_instance(td), ROWS)

    def test_instance_keeps_values_that_look_like_entries(self):
        td = TensorDict(batch_size=[2], x=torch.ones(2))
        values = {"size": (3, 4), "config": {"a": 1}, "all": [1, 2]}
        td.update({key: NonTensorData(value) for key, value in values.items()})
        td["rows"] = NonTensorStack(1, 2)
        given = {**td.to_dict(), "new": [5, 6]}
        back = td.from_dict_instance(given, batch_size=[2])
        assert {key: back[1][key] for key in values} == values
        assert back[1]["rows"] == 2 and type(back[1]["rows"]) is int
        assert torch.equal(back["new"], torch.tensor([5, 6]))

    def test_shares_tensors_and_gives_plain_lists(self):
        td = sample(ROWS)
        result = td.to_dict()
        assert result["inner"]["y"] is td["inner", "y"]
        assert type(result["label"]) is list and result["label"] == labels(ROWS)

    def test_none(self):
        point = Point(x=torch.ones(2))
        assert point.to_dict()["inner"] is None
        assert "inner" not in point.to_dict(retain_none=False)
        assert TensorDict(a=None).to_dict(retain_none=False) == {}
        assert point.to_tensordict(retain_none=True)["inner"] is None
        assert "inner" not in point.to_tensordict()

    def test_converts_tensors(self):
        td = TensorDict(a=torch.arange(2), j=jagged(), n={"s": "x"}, batch_size=[2])
        assert td.to_dict(convert_tensors=True) == {
            "a": [0, 1],
            "j": [[1], [0, 0]],
            "n": {"s": "x"},
        }
        assert td.to_dict(convert_tensors=True, tolist_first=True)["n"] == [{"s": "x"}] * 2
        arrays = td.numpy()
        arrays["a"][0] = 7
        assert td["a"][0] == 7
        assert [row.tolist() for row in arrays["j"]] == [[1], [0, 0]]
        with pytest.raises(ValueError, match="convert_tensors"):
            td.to_dict(convert_tensors="list")

    def test_keys_of_some_members_are_never_dropped_in_silence(self):
        stack = lazy_stack([TensorDict(a=1), TensorDict(a=2, b=3)])
        for method in (stack.to_dict, stack.numpy, stack.to_namedtuple):
            with pytest.raises(RuntimeError, match="'b'"):
                method()
        with pytest.warns(UserWarning, match="'b'"):
            assert list(stack.to_tensordict().keys()) == ["a"]
        assert stack.tolist(convert_tensors=True) == [{"a": 1}, {"a": 2, "b": 3}]

    @each_kind
    def test_to_tensordict_is_a_plain_copy(self, kind):
        td = KINDS[kind](sample(ROWS))
        copy = td.to_tensordict()
        check(copy, ROWS)
        assert type(copy) is type(copy["inner"]) is TensorDict
        copy[0] = sample(ids(3, start=50))
        check(td, ROWS)


class TestToList:
    @each_kind
    def test_elements(self, kind):
        td = KINDS[kind](sample(ROWS))
        element = td.tolist(convert_tensors=True)[1][2]
        assert element == {"id": 5, "x": [10.0, -5.0], "label": "r5", "inner": {"y": 5.5}}
        check(td.tolist(convert_nodes=False)[1][2], ROWS[1, 2])

    @each_kind
    def test_from_list_undoes_it(self, kind):
        td = KINDS[kind](sample(ids(3)))
        check(TensorDict.from_list(td.tolist()), ids(3))
        back = Sample.from_list(td.tolist())
        assert type(back) is Sample
        check(back, ids(3))

    def test_linked_list_writes_through(self):
        td = sample(ROWS)
        rows = td.tolist(as_linked_list=True)
        rows[0] = sample(ids(3, start=10)).tolist()
        rows[1:] = [sample(ids(3, start=13))]
        check(td, ROWS + 10)
        assert rows[0][1]["label"] == "r11"

    def test_conflicting_options(self):
        with pytest.raises(TypeError, match="convert_nodes"):
            sample(ROWS).tolist(convert_nodes=False, convert_tensors=True)


class TestFromDict:
    def test_layout(self):
        source = {"a": torch.zeros(3, 4), ("n", "b"): torch.zeros(3, 4, 5), "s": "x"}
        assert tensordict.from_dict(source).batch_size == ()
        auto = tensordict.from_dict(source, auto_batch_size=True, names=["p", "q"], device="meta")
        assert (auto.batch_size, auto["n"].batch_size) == ((3, 4), (3, 4, 5))
        assert auto.names == ["p", "q"] and auto["n", "b"].is_meta
        assert tensordict.from_dict(source, batch_dims=1)["n"].batch_size == (3,)
        assert tensordict.from_dict(source, batch_size=[3], auto_batch_size=True).batch_size == (3,)

    def test_conflicts(self):
        with pytest.raises(ValueError, match="batch_dims=1"):
            tensordict.from_dict({}, batch_size=[3], batch_dims=1)
        with pytest.raises(TypeError, match="auto_batch_size"):
            tensordict.from_tuple((), batch_size=[3], auto_batch_size=True)
        with pytest.raises(ValueError, match="negative"):
            tensordict.from_dict({}, batch_dims=-1)
        with pytest.raises(TypeError, match="list"):
            tensordict.from_dict([1])

    def test_numbers_stay_numbers_in_a_batch(self):
        td = tensordict.from_dict({"k": 1, "n": {"k": 2.5}}, batch_size=[3])
        assert td.to_dict() == {"k": 1, "n": {"k": 2.5}}
        assert isinstance(tensordict.from_dict({"k": 1})["k"], Tensor)

    def test_leaves_given_containers_alone(self):
        inner = TensorDict(b=torch.zeros(3, 4))
        assert tensordict.from_dict(inner) is inner
        assert tensordict.from_dict({"n": inner}, auto_batch_size=True).batch_size == (3, 4)
        assert tensordict.from_dict(inner, batch_size=[3], device="meta")["b"].is_meta
        assert inner.batch_size == () and inner["b"].is_cpu

    @pytest.mark.parametrize("convert", [tensordict.from_any, tensordict.from_pytree])
    def test_a_dict_that_holds_itself(self, convert):
        loop = {}
        loop["again"] = loop
        with pytest.raises(ValueError, match="levels deep"):
            convert(loop)

    def test_compiles(self):
        def build(x):
            td = TensorDict.from_dict({"a": x, "n": {"b": x + 1}}, batch_size=[2])
            return td.to_dict()["n"]["b"]

        compiled = torch.compile(build, fullgraph=True, backend="eager")
        assert torch.equal(compiled(torch.zeros(2)), torch.ones(2))

    def test_make_tensordict(self):
        td = tensordict.make_tensordict({"a": torch.ones(2)}, a=0, b=[1, 2], auto_batch_size=True)
        assert td.batch_size == (2,) and td["a"].tolist() == [1, 1]
        assert set(tensordict.make_tensordict(td, c=1).keys()) == {"a", "b", "c"}

    def test_fromkeys(self):
        td = tensordict.fromkeys(["a", ("n", "b")], 1)
        td["a"] += 1
        assert td.to_dict(convert_tensors=True) == {"a": 2, "n": {"b": 1}}
        assert Inner.fromkeys(["y"]).y == 0


class TestFromAny:
    def test_converts_at_every_depth(self):
        array = np.array([(1,), (2,)], dtype=[("f", "i4")])
        inner = Pair((1, "a"), collections.UserDict(array=array, plain=np.ones(2)))
        td = tensordict.from_any(Record(torch.ones(2), inner=inner))
        assert td.to_dict(convert_tensors=True) == {
            "x": [1, 1],
            "name": "r",
            "inner": {
                "left": {"0": 1, "1": "a"},
                "right": {"array": {"f": [1, 2]}, "plain": [1, 1]},
            },
        }

    def test_lists(self):
        assert tensordict.from_any([[1, 2], [3, 4]]).shape == (2, 2)
        for rows in (["a", "b"], [{"a": 1}, {"a": 2}], [[1], [1, 2]], [1, None]):
            stack = tensordict.from_any(rows)
            assert type(stack) is NonTensorStack and stack.tolist() == rows

    @pytest.mark.parametrize(
        "value", ["text", 3, None, Record, {1, 2}, torch.ones(1), TensorDict()]
    )
    def test_other_objects_come_back(self, value):
        assert tensordict.from_any(value) is value

    @pytest.mark.parametrize("mode", ["r", "r+"])
    def test_open_hdf5_file(self, mode, tmp_path):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["y"] = np.arange(6).reshape(2, 3)
        with h5py.File(tmp_path / "data.h5", mode) as file:
            td = tensordict.from_any(file, batch_size=[2])
            assert type(td) is tensordict.PersistentTensorDict and td.batch_size == (2,)
            assert tensordict.from_any({"file": file})["file", "y"].shape == (2, 3)
            assert td.to_tensordict().to_dict(convert_tensors=True) == {"y": [[0, 1, 2], [3, 4, 5]]}
            assert Inner.from_any(file, auto_batch_size=True)[1, 2].y == 5

    def test_results_of_torch(self):
        result = torch.ones(3, 2).max(1)
        with pytest.warns(FutureWarning, match="from_namedtuple"):
            assert set(tensordict.from_any(result).keys()) == {"0", "1"}
        assert set(tensordict.from_namedtuple(result).keys()) == {"values", "indices"}

    def test_typed_classes(self):
        x = torch.ones(2)
        made = [
            Point.from_any({"x": x}, batch_size=[2]),
            Point.from_dataclass(Record(x), auto_batch_size=True),
            Point.from_namedtuple(collections.namedtuple("N", "x")(x), batch_dims=1),
            Point.from_struct_array(np.ones(2, dtype=[("x", "f4")])),
            TensorDict.from_dataclass(Record(x), dest_cls=Point, batch_size=[2]),
        ]
        for point in made:
            assert type(point) is Point and point.batch_size == (2,) and torch.equal(point.x, x)
        converted = TensorDict.from_dataclass(Record(x), as_tensorclass=True)
        assert tensordict.is_tensorclass(converted) and converted.name == "r"

    def test_strict_classes_keep_their_numbers(self):
        class Counted(TensorClass, strict=True):
            count: int
            inner: Inner

        value = Counted.from_any(
            {"count": 3, "inner": collections.namedtuple("N", "y")(torch.ones(1))}
        )
        assert type(value.count) is int and type(value.inner) is Inner

    @pytest.mark.parametrize(
        ("method", "value"),
        [
            ("from_tuple", 3),
            ("from_namedtuple", (1, 2)),
            ("from_dataclass", Record),
            ("from_dataclass", {}),
            ("from_struct_array", np.ones(2)),
            ("from_struct_array", [1]),
        ],
    )
    def test_wrong_type(self, method, value):
        with pytest.raises(TypeError, match="Expected"):
            getattr(TensorDict, method)(value)


class TestFromList:
    def test_lazy_only_when_needed(self):
        alike, ragged = ([{"a": torch.ones(n)} for n in sizes] for sizes in ((2, 2), (2, 3)))
        assert type(TensorDict.from_list(alike)) is TensorDict
        assert type(TensorDict.from_list(alike, lazy=True)) is LazyStackedTensorDict
        assert type(TensorDict.from_list(ragged)) is LazyStackedTensorDict
        with pytest.raises(RuntimeError, match="'a'"):
            TensorDict.from_list(ragged, lazy=False)

    @pytest.mark.parametrize("row", [{"a": torch.ones(3, 4)}, TensorDict(a=torch.ones(3, 4))])
    def test_layout_describes_the_result(self, row):
        assert TensorDict.from_list([row] * 2, auto_batch_size=True).batch_size == (2, 3, 4)
        assert TensorDict.from_list([row] * 2, batch_size=[2, 3]).batch_size == (2, 3)
        td = TensorDict.from_list([row] * 2, batch_dims=2, names=["n", "t"], device="meta")
        assert (td.batch_size, td.names, td.device.type) == ((2, 3), ["n", "t"], "meta")
        for wrong in ({"batch_size": [3]}, {"batch_dims": 0}):
            with pytest.raises(ValueError, match="2 items"):
                TensorDict.from_list([row] * 2, **wrong)


class TestNamedTuples:
    @each_kind
    def test_round_trip_and_pickle(self, kind):
        result = pickle.loads(pickle.dumps(KINDS[kind](sample(ROWS)).to_namedtuple()))
        assert torch.equal(result.inner.y, ROWS + 0.5)
        check(tensordict.from_namedtuple(result, batch_size=ROWS.shape), ROWS)

    def test_dest_cls(self):
        td = TensorDict(left={"left": "a", "right": "b"}, right={"other": "c"})
        result = td.to_namedtuple(Pair)
        assert type(result) is type(result.left) is Pair and result.right.other == "c"
        with pytest.raises(TypeError, match="'other'"):
            td["right"].to_namedtuple(Pair)

    def test_dest_cls_gets_unset_fields(self):
        result = Point(x=torch.ones(1)).to_namedtuple(collections.namedtuple("N", "x name inner"))
        assert result.inner is None


class TestStructuredArrays:
    @each_kind
    def test_round_trip(self, kind):
        array = KINDS[kind](sample(ROWS)).to_struct_array()
        assert array.shape == (2, 3) and array["label"].dtype == "U10"
        assert np.array_equal(array["x"], features(ROWS))
        check(tensordict.from_struct_array(array), ROWS)

    def test_shares_aligned_fields(self):
        array = np.zeros(2, dtype=[("wide", "i8"), ("narrow", "f4"), ("big", ">i4"), ("pad", "i4")])
        td = tensordict.from_struct_array(array)
        array["narrow"] = 3
        assert td["narrow"].tolist() == [3, 3] and td["wide"].tolist() == td["big"].tolist() == [
            0,
            0,
        ]

    def test_objects_long_text_and_dates(self):
        td = TensorDict(o=NonTensorData((1, 2)), s="x" * 30, batch_size=[2])
        assert td.to_struct_array().tolist() == [((1, 2), "x" * 30)] * 2
        dates = np.ones(2, dtype=[("t", "M8[ns]")])
        assert tensordict.from_struct_array(dates)[0]["t"] == dates["t"][0]

    @pytest.mark.parametrize("make", [jagged, lambda: UnbatchedTensor(torch.ones(2))])
    def test_entries_without_regular_rows(self, make):
        with pytest.raises(ValueError, match="'a'"):
            TensorDict(a=make(), batch_size=[2]).to_struct_array()


class TestPytrees:
    def test_round_trip(self):
        x, inner = torch.ones(2), TensorDict(b=torch.ones(2))
        tree = {
            "list": [x] * 11 + ["last", None],
            3: Pair([x], ()),
            ("a", "b"): collections.OrderedDict(_pytree_type=inner),
            "default": collections.defaultdict(list, k=x),
            "sorted": x.sort(),
        }
        back = tensordict.from_pytree(tree).to_pytree()
        flat, spec = torch.utils._pytree.tree_flatten({**back, "default": None})
        expected, expected_spec = torch.utils._pytree.tree_flatten({**tree, "default": None})
        assert spec == expected_spec
        assert all(a is b for a, b in zip(flat, expected, strict=True))
        assert type(back["default"]) is collections.defaultdict and back["default"]["k"] is x

    def test_survives_operations(self):
        td = tensordict.from_pytree({1: (torch.arange(2), np.ones(2))}, auto_batch_size=True)
        stacked = torch.stack([td, td])[:, 1].to_pytree()
        assert type(stacked[1]) is tuple and stacked[1][0].tolist() == [1, 1]

    def test_leaves(self):
        td = TensorDict(a=1)
        assert tensordict.from_pytree(td) is td and td.to_pytree() is td
        assert tensordict.from_pytree(3) == torch.tensor(3)
        assert tensordict.from_pytree("text") == "text"
        assert tensordict.from_pytree([3], batch_size=[2]).to_pytree() == [3]
