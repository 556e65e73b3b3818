import enum
from collections import OrderedDict
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch

import tensordict
from tensordict import NestedKey, NonTensorData, NonTensorStack, TensorDict, lazy_stack
from tensordict._core.errors import MAX_DEPTH

Z = torch.zeros


def test_version_is_that_of_the_api():
    assert tensordict.__version__ == "0.15.7+typed.1"


@pytest.mark.parametrize("size", [3, [3], (3,), torch.Size([3]), np.array([3]), [torch.tensor(3)]])
def test_batch_size_spellings(size):
    assert TensorDict(a=Z(3), batch_size=size).batch_size == torch.Size([3])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 1.5}, TypeError),
        ({"batch_size": [-1]}, ValueError),
        ({"batch_size": [2], "names": ["a", "b"]}, ValueError),
        ({"batch_size": [2, 2], "names": ["a", "a"]}, ValueError),
        ({"batch_size": [2], "names": [1]}, TypeError),
        ({"source": [1]}, TypeError),
        ({"source": {1: Z(1)}}, KeyError),
        ({"source": {"a": Z(1), ("a", "b"): Z(1)}}, KeyError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error):
        TensorDict(**options)


def test_mismatch_names_the_key_and_both_shapes():
    with pytest.raises(RuntimeError, match=r"batch dimension mismatch.*'a'.*\[3\].*\[2, 5\]"):
        TensorDict(a=Z(2, 5), batch_size=[3])


def test_tuple_keys_merge_with_dicts_and_containers():
    child = TensorDict(b=Z(1))
    td = TensorDict({"a": child, ("a", ("c",)): Z(2), "d": OrderedDict(e=Z(3)), ("d", "f"): 1}, g=2)
    assert set(td.keys(True, True)) == {("a", "b"), ("a", "c"), ("d", "e"), ("d", "f"), "g"}
    assert list(child.keys()) == ["b"]


def test_string_enum_is_a_key():
    class Key(enum.StrEnum):
        OBS = "obs"

    td = TensorDict({Key.OBS: Z(1)})
    assert td[Key.OBS] is td["obs"] and type(next(iter(td.keys()))) is str


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, torch.tensor(True)),
        (np.float16(2), torch.tensor(2, dtype=torch.float16)),
        ([[1, 2], [3, 4]], torch.tensor([[1, 2], [3, 4]])),
        ((1.5, 2), torch.tensor([1.5, 2])),
        (np.arange(3)[::-1], torch.tensor([2, 1, 0])),
        (np.arange(2, dtype=">i4"), torch.tensor([0, 1], dtype=torch.int32)),
        ([np.zeros(1), np.ones(1)], torch.tensor([[0], [1]], dtype=torch.float64)),
        ([Z(2), Z(2)], Z(2, 2)),
    ],
)
def test_numbers_become_tensors(value, expected):
    torch.testing.assert_close(TensorDict(a=value)["a"], expected)


@pytest.mark.parametrize("value", [None, "ab", b"ab", {1, 2}, 2**70, range(3), ("a", "b", "c")])
def test_other_objects_are_one_value(value):
    td = TensorDict(a=value, batch_size=[2])
    assert type(td.get("a")) is NonTensorData and td["a"] == value and td[1]["a"] == value


@pytest.mark.parametrize(
    "rows", [["a", "b"], ("a", "b"), np.array(["a", "b"]), [[1], [2, 3]], [1, "a"]]
)
def test_sequences_give_a_value_to_each_row(rows):
    td = TensorDict(a=rows, batch_size=[2])
    assert type(td.get("a")) is NonTensorStack and td[1]["a"] == rows[1]


def test_list_settings():
    assert tensordict.list_to_stack() and tensordict.list_to_stack(allow_none=True) is None
    whole = tensordict.set_list_to_stack(False)(
        lambda: TensorDict(a=["x"], b=[1, 2], batch_size=2)
    )()
    assert whole[0]["a"] == ["x"] and whole["b"].tolist() == [1, 2]
    assert TensorDict(a=[TensorDict(b=1), TensorDict(b=2)], batch_size=2)["a", "b"].tolist() == [
        1,
        2,
    ]


def test_copy_constructor_shares_leaves_only():
    source = TensorDict(a=Z(2), batch_size=[2], names=["t"], device="cpu")
    td = TensorDict(source, lock=True)
    assert td["a"] is source["a"] and td.shape == () and td.device is None and td.is_locked


def test_device_moves_everything():
    td = TensorDict({"a": Z(1), "b": {"c": Z(1)}}, device="meta", non_blocking=True)
    td["d"], td["e"] = Z(1), TensorDict(f=Z(1))
    assert (
        all(leaf.is_meta for leaf in td.values(True, True)) and td["e"].is_meta and not td.is_cuda
    )
    assert td.clear_device_()["b"].device is None and td.auto_device_()["b"].is_meta


def test_the_index_of_a_cpu_is_kept_as_a_label():
    leaf = Z(2)
    td = TensorDict(a=leaf, inner=TensorDict(b=leaf), batch_size=[2], device="cpu:1")
    assert td.device == td["inner"].device == torch.stack([td, td]).device == torch.device("cpu:1")
    assert td["a"] is leaf and td["inner", "b"] is leaf
    assert td.to("cpu:1") is td and td.to("cpu:0").device == torch.device("cpu:0")


def test_child_takes_the_batch_size_without_changing_the_original():
    child = TensorDict(a=Z(3, 2), s="x")
    td = TensorDict(child=child, batch_size=[3])
    assert td["child"].batch_size == (3,) and child.batch_size == () and td[0]["child", "s"] == "x"
    with pytest.raises(RuntimeError, match=r"\('child', 'a'\)"):
        TensorDict(child=child, batch_size=[4])


def test_it_is_a_mapping():
    td = TensorDict(a=Z(1), s="x")
    assert isinstance(td, MutableMapping) and dict(**td)["s"] == "x"
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(td)
    with pytest.raises(TypeError, match="0-d"):
        iter(td)


def test_subclass_keeps_its_class():
    class Mine(TensorDict):
        pass

    td = Mine(a=Z(2), batch_size=[2])
    results = [
        td[0],
        td.clone(),
        td.reshape(1, 2),
        td.select("a"),
        torch.stack([td]),
        *td.unbind(0),
    ]
    assert {type(result) for result in [*results, td.apply(abs), torch.cat([td])]} == {Mine}


def test_keys_unravel():
    assert tensordict.unravel_key((("a",),)) == "a" == tensordict.unravel_key("a")
    assert tensordict.unravel_key_list([("a", ("b", "c")), "d"]) == [("a", "b", "c"), "d"]
    assert tensordict.unravel_key_to_tuple(("a", 1)) == ()
    assert isinstance(("a", ("b",)), NestedKey) and not isinstance((), NestedKey)


def test_container_cannot_hold_itself():
    td = TensorDict(a={"b": {}})
    stack = lazy_stack([td])
    for write in (
        lambda: td.set("me", td),
        lambda: td.set(("a", "b", "c"), td),
        lambda: td["a"].update({"c": {"d": td}}),
        lambda: td.set("stack", stack),
    ):
        with pytest.raises(ValueError, match="hold itself"):
            write()
    assert list(td.keys(True)) == [("a", "b"), "a"]


def deep(levels):
    return TensorDict({("n",) * levels + ("a",): Z(2)}, batch_size=[2])


def test_deepest_nesting_works():
    td = deep(MAX_DEPTH)
    assert td.depth == MAX_DEPTH >= 100 and repr(td)
    td[0] = torch.stack([td, td.clone()]).reshape(-1).apply(lambda t: t + 1).double()[1]
    assert td.lock_().unlock_().flatten_keys().popitem()[1].tolist() == [1, 0]


def test_deeper_nesting_is_refused():
    def grow_downward():
        root = node = TensorDict()
        for _ in range(MAX_DEPTH + 1):
            node = node.set("n", TensorDict())["n"]
        return root

    loop = {}
    loop["self"] = loop
    for build in (
        lambda: deep(5000),
        lambda: TensorDict().set(("n",) * 5000, 1),
        lambda: TensorDict(n=deep(MAX_DEPTH)),
        lambda: TensorDict(loop),
        grow_downward,
    ):
        with pytest.raises(ValueError, match="levels deep"):
            build()


def test_walking_down_a_chain_is_not_nesting():
    node, visited = TensorDict(), []
    for _ in range(3 * MAX_DEPTH):
        visited.append(node)
        node = node.set("next", TensorDict()).pop("next")
    assert visited[0].depth == 0
