import copy
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import Tensor

from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict._transforms import restore
from tests.batching.helpers import Card, hand, jagged, rows_of
from tests.containers import KINDS, check, ids, sample


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"weights_only": True, **options})


def trusted(value):
    return saved(value, weights_only=False)


STORES = [pickled, saved, trusted]
ROUTES = [*STORES, copy.copy, copy.deepcopy]


class Tagged(TensorDict):
    pass


class TaggedStack(LazyStackedTensorDict):
    pass


class Stateful(TensorDict):
    def __reduce__(self):
        return str, ("mine",)


class Outer:
    class Counted(TensorClass):
        x: Tensor

        def __post_init__(self):
            self.x = self.x + 1


class Call:
    def __init__(self, function, *args):
        self.recipe = function, args

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("route", ROUTES)
def test_round_trip(make, route):
    container = make(ids(2, 3)).refine_names("a", "b").lock_()
    result = route(container)
    check(result, ids(2, 3))
    assert (type(result), result.names) == (type(container), ["a", "b"])
    assert type(result.get("inner")) is type(container.get("inner"))
    assert result.is_locked == (route in STORES)


@pytest.mark.parametrize("route", [pickled, saved, copy.deepcopy])
def test_the_result_is_independent(make, route):
    container = make(ids(2, 3))
    route(container)[0] = make(ids(3, start=20))
    check(container, ids(2, 3))


def test_a_shallow_copy_shares_tensors_and_not_keys():
    td = sample(ids(2))
    shallow = copy.copy(td)
    shallow["inner", "new"] = ids(2)
    assert shallow["x"] is td["x"] and ("inner", "new") not in td.keys(True)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "entry",
    [
        NonTensorData({"a": 1}, batch_size=[2], names=["n"]),
        MetaData("m", batch_size=[2]),
        NonTensorStack("a", ["b"]),
        NonTensorStack("a"),
        NonTensorStack("a", "b", "c")[1:],
        NonTensorStack("a", "b")[:0],
    ],
)
def test_non_tensor_entries(route, entry):
    result = route(entry)
    assert (type(result), result.tolist(), result.names) == (
        type(entry),
        entry.tolist(),
        entry.names,
    )


def test_a_view_of_shared_memory_stays_one_for_another_process():
    td = TensorDict(x=torch.zeros(4).share_memory_(), batch_size=[4])
    pickle.loads(ForkingPickler.dumps(td[1:3]))["x"].add_(1)
    assert td["x"].tolist() == [0, 1, 1, 0]


def test_a_row_is_pickled_without_the_other_rows():
    row = TensorDict(x=torch.ones(100), batch_size=[100])[0]
    assert pickled(row)["x"].untyped_storage().nbytes() == 4
    block = torch.zeros(8, dtype=torch.uint8)
    assert saved(TensorDict(a=block[:4], b=block[4:].view(torch.int32)))["b"] == 0
    assert b"c2" not in pickle.dumps(hand(1, 2)[0])


@pytest.mark.parametrize("route", ROUTES)
def test_special_tensors(route):
    rows = jagged(1, 3)
    td = TensorDict(a=rows, b=rows * 2, u=UnbatchedTensor(torch.ones(5)), batch_size=[2])
    td["w"] = torch.nn.Parameter(torch.ones(2))
    result = route(td)
    assert rows_of(result["a"] + result["b"]) == rows_of(rows * 3)
    assert (type(result["u"]), result["u"].batch_size) == (UnbatchedTensor, (2,))
    assert type(result["w"]) is torch.nn.Parameter
    assert route(td[:0])["a"].size(0) == 0


@pytest.mark.parametrize("route", ROUTES)
def test_lazy_stacks_that_are_ragged_or_empty(route):
    members = [TensorDict(x=torch.ones(n), batch_size=[n]) for n in (1, 2)]
    members[0]["only"] = torch.ones(1)
    result = route(lazy_stack(members))
    assert result.batch_size == (2, -1) and "only" in result[0]
    assert route(result.exclude("only").densify(torch.jagged)).batch_size == (2, -1)
    empty = route(LazyStackedTensorDict(batch_size=[3], stack_dim=1, stack_dim_name="s"))
    assert (empty.batch_size, empty.names) == ((3, 0), [None, "s"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_subclass_keeps_its_class_and_attributes(route):
    td = Tagged(x=torch.ones(2))
    td.tag = ["t"]
    assert (type(route(td)), route(td).tag) == (Tagged, ["t"])


def test_classes_that_customise_pickling():
    assert pickled(Stateful()) == "mine"
    assert type(saved(TaggedStack(TensorDict(x=1)))) is TaggedStack


def test_deep_copies_keep_ties_and_take_only_what_a_view_shows():
    layer, big = torch.nn.Linear(1, 1), torch.ones(100)
    row = big[:1]
    td = TensorDict(bias=layer.bias, graph=layer.bias * 2, a=row, b=row, objects=NonTensorData([1]))
    new_layer, new = copy.deepcopy((layer, td))
    assert new["bias"] is new_layer.bias and new["a"] is new["b"]
    assert new["a"].untyped_storage().nbytes() == 4 and new["graph"].requires_grad
    assert new["objects"] == [1] and new["objects"] is not td["objects"]


def test_loading_runs_no_post_init():
    assert saved(Outer.Counted(x=torch.zeros(()))).x == 1


def test_map_location_changes_the_device():
    assert saved(sample(ids(2)).to("cpu"), map_location="meta").device == torch.device("meta")


def test_a_local_class_travels_with_cloudpickle():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(TensorClass):
        x: Tensor

        def twice(self):
            return self.x * 2

    data = cloudpickle.dumps(Local(x=torch.ones(2), batch_size=[2]))
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # As in another process.
    loaded = pickle.loads(data)
    assert type(loaded) is not Local and loaded[0].twice() == 2
    assert type(loaded)(x=torch.ones(())).twice() == 2


def test_the_safe_mode_imports_nothing_and_finds_only_containers(tmp_path, monkeypatch):
    (tmp_path / "unseen.py").write_text("import tensordict\nclass Mine(tensordict.TensorDict): ...")
    monkeypatch.syspath_prepend(tmp_path)
    wanted = Call(restore.imported_class, "unseen", "Mine")
    with pytest.raises(TypeError, match="Import unseen before loading"):
        saved(wanted)
    assert "unseen" not in sys.modules
    assert trusted(wanted) is sys.modules.pop("unseen").Mine
    with pytest.raises(TypeError, match="no such container class"):
        saved(Call(restore.imported_class, "io", "BytesIO"))
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
        saved(Call(Card, 1, "a"))
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
        saved(TensorDict(thing=NonTensorData(Outer())))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            (restore.dense, {"x": torch.ones(2)}, (3,), None, None, False),
            "batch dimension mismatch",
        ),
        ((restore.dense, {"x": 1}, (), None, None, False), "holds a int"),
        ((restore.dense, {}, ("a",), None, None, False), "has the batch size"),
        ((restore.lazy, [1], 0, None, (1,), None, False), "holds containers"),
        ((restore.instance, "dict", TensorDict(), {}), "Expected a container and its class"),
        ((restore.jagged, torch.ones(2), torch.tensor([0, 9]), None, 1), "lie outside"),
        (
            (restore.values, Call(restore.imported_class, "tensordict", "NonTensorStack"))
            + ([1, 2], (3,), None, None, None),
            "2 values",
        ),
    ],
)
def test_inconsistent_files_are_refused(recipe, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        saved(Call(*recipe))


def out_of_band(value, change=lambda buffer: buffer):
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return data, pickle.loads(data, buffers=[change(buffer) for buffer in buffers])


@pytest.mark.parametrize("prepare", [*KINDS.values(), TensorDict.consolidate])
def test_protocol_5_carries_tensors_out_of_band(prepare):
    container = prepare(sample(ids(300, 2)).set("label", "one")[None])
    data, result = out_of_band(container)
    assert len(data) < 4000 and type(result) is type(container)
    leaves = [torch.utils._pytree.tree_leaves(tree) for tree in (container, result)]
    assert all(a.data_ptr() == b.data_ptr() and a.equal(b) for a, b in zip(*leaves, strict=True))


def test_protocol_5_keeps_layouts_and_ties():
    block = torch.rand(8, 4, 16, 16)
    entries = {
        "half": block.bfloat16(),
        "flags": block > 0.5,
        "channels_last": block.contiguous(memory_format=torch.channels_last),
        "part": block[2:4],
        "gaps": block[:, :2],
        "expanded": block[0].expand(9, -1, -1, -1),
        "conjugate": block.cfloat().mul(1j).conj(),
        "buffer": torch.nn.Buffer(block),
    }
    td = TensorDict(entries, n={"again": entries["half"]})
    for result in (out_of_band(td)[1], pickle.loads(pickle.dumps(td, 5))):
        torch.testing.assert_close({key: result[key] for key in entries}, entries)
        assert result["n", "again"] is result["half"] and isinstance(
            result["buffer"], torch.nn.Buffer
        )
        assert result["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert result["part"].untyped_storage().nbytes() == block[2:4].nbytes
    block.resize_(9, 4, 16, 16)


def test_a_read_only_buffer_is_not_written_to():
    td = TensorDict(x=torch.zeros(1000))
    out_of_band(td, lambda buffer: buffer.raw().toreadonly())[1].add_(1)
    assert not td["x"].any()
