import pickle
import threading

import numpy as np
import pytest
import torch

import tensordict
from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor
from tensordict.utils import LinkedList

Z = torch.zeros


def shared(value, *shape):
    return TensorDict(x=Z(shape), s=value, batch_size=shape)


def test_stacking_gives_rows_and_indexing_gives_the_value_back():
    stack = torch.stack([shared("a", 2), shared("a", 2), shared("b", 2)], 1)
    assert type(stack.get("s")) is NonTensorStack and stack["s"] == [["a", "a", "b"]] * 2
    assert stack[:, 2]["s"] == "b" and stack[0, :2]["s"] == ["a", "a"]
    stack[1, 2] = shared("c")
    assert stack[:, 2]["s"] == ["b", "c"] and stack[:, 0].clone()["s"] == "a"


def test_cat_keeps_one_value_only_if_it_is_the_same():
    assert torch.cat([shared("a", 1), shared("a", 2)])["s"] == "a"
    mixed = torch.cat([shared(NonTensorData(value), 1) for value in (1, True, 1.0)])["s"]
    assert [type(value) for value in mixed] == [int, bool, float]


def test_metadata_stays_whole_while_equal():
    rows = [shared(MetaData({"lr": np.ones(2), "steps": [1, Z(2)]})) for _ in range(2)]
    assert type(torch.stack(rows)[:1].get("s")) is MetaData
    assert torch.stack([shared(MetaData(1)), shared(MetaData[int](2))])["s"] == [1, 2]
    with tensordict.set_capture_non_tensor_stack(True):
        assert tensordict.capture_non_tensor_stack() and torch.stack([shared("a")] * 2)["s"] == "a"


@pytest.mark.parametrize(
    "view", [lambda t: t[1:], lambda t: t.view(2, 2)[:, 1], lambda t: t.detach()[1:]]
)
def test_write_through_a_view_of_a_shared_value(view):
    td = shared("old", 4)
    sibling, copy = td[:2], td[[0, 1]]
    view(td)[0] = shared("new")
    assert td["s"] == ["old", "new", "old", "old"] and type(td.get("s")) is NonTensorStack
    assert sibling["s"] == ["old", "new"] and copy["s"] == "old"


def test_in_place_write_to_one_row_reaches_the_batch():
    td = shared("old", 2)
    td[1].update_(shared("new"))
    td.unbind(0)[0].set_("s", "first")
    assert td["s"] == ["first", "new"]


def test_writing_the_same_or_everything_keeps_one_value():
    td = shared("a", 2)
    td[0] = shared("a")
    assert td["s"] == "a" and td.set_("s", "b")["s"] == "b"


def test_results_with_new_tensors_have_their_own_values():
    td = TensorDict(x=Z(2), s=["a", "b"], batch_size=[2])
    for result in (
        td.apply(abs),
        td.double(),
        td.clone(),
        td.flip(0),
        td.new_zeros(2),
        td.empty(True),
    ):
        result[0] = {"s": "changed"}
    assert td["s"] == ["a", "b"]


def test_clone_copies_mutable_values_where_it_can():
    td = TensorDict(
        config=NonTensorData({"k": []}), rows=[{"k": []}], guard=threading.Lock(), batch_size=1
    )
    clone = td.clone()
    clone["config"]["k"].append(1)
    clone["rows"][0]["k"].append(1)
    assert td["config"] == td["rows"][0] == {"k": []} and clone["guard"] is td["guard"]


def test_lists_of_any_length_stay_in_their_rows():
    rows = [TensorDict(words=words) for words in (["a", "b"], ["c"], ["d", "e"])]
    assert torch.stack(rows)["words"] == [["a", "b"], ["c"], ["d", "e"]]
    regular = torch.stack([rows[0], rows[2]])
    assert torch.cat([regular, rows[1][None]])["words"] == [["a", "b"], ["d", "e"], ["c"]]
    regular[0] = rows[2]
    regular[1] = rows[1]
    assert regular["words"] == [["d", "e"], ["c"]]


def test_wrong_number_of_rows():
    td = shared("a", 3)
    for write in (lambda: td.set("s", ["a", "b"]), lambda: td.set_("s", ["a", "b"])):
        with pytest.raises(RuntimeError, match=r"'s'"):
            write()
    with pytest.raises(RuntimeError, match="non-tensor"):
        torch.stack([td, shared(Z(3), 3)])


def test_linked_list():
    td = TensorDict(s=["a", "b", "c"], batch_size=[3])
    values = td["s"]
    assert isinstance(values, LinkedList) and repr(values) == "LinkedList(['a', 'b', 'c'])"
    values[0] = ["x"]
    values[1:] = "yz"
    values.append("only here")
    assert td["s"] == [["x"], "y", "z"] and type(pickle.loads(pickle.dumps(values))) is list
    plain = LinkedList([1])
    plain[0] = 2
    assert plain == [2]


def test_wrappers_on_their_own():
    one = NonTensorData(NonTensorData("a"), batch_size=[2], names=["t"])
    assert (one.data, one.tolist(), one.to_dict(), one[None].names) == (
        "a",
        ["a", "a"],
        "a",
        [None, "t"],
    )
    assert one == "a" and one != "b" and (one != NonTensorStack("a", "b")).tolist() == [False, True]
    one.data = "b"
    one.batch_size = [3]
    assert one.tolist() == ["b"] * 3 and tensordict.is_non_tensor(one) and not one.is_empty()
    with pytest.raises(TypeError, match="no keys"):
        one.set("key", 1)
    assert one.update(NonTensorData("c", [3])).data == "c"


def test_stack_on_its_own():
    stack = NonTensorStack.from_list([["a", "b"], ["c", "d"]])
    assert stack.batch_size == (2, 2) and stack.tensordicts[1].tolist() == ["c", "d"]
    stack[0, 0] = "z"
    stack.tolist(as_linked_list=True)[1] = ["x", "y"]
    assert stack.tolist() == [["z", "b"], ["x", "y"]]
    with pytest.raises(AttributeError, match="tolist"):
        stack.data  # noqa: B018
    with pytest.raises(RuntimeError):
        stack.batch_size = [3]
    flat = NonTensorStack(MetaData(1), MetaData(1))
    assert flat.data == 1
    flat.append(Z(1))
    flat.insert(0, 0)
    assert flat.tolist(convert_tensors=True) == [0, 1, 1, [0]]


@pytest.fixture
def unbatched():
    return TensorDict(x=Z(2, 3), u=UnbatchedTensor(torch.ones(7)), batch_size=[2, 3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t[0],
        lambda t: t[[1, 1, 0]],
        lambda t: t.reshape(6),
        lambda t: t.unbind(1)[0],
        lambda t: t.split(1)[0],
        lambda t: torch.stack([t, t]),
        lambda t: torch.cat([t, t]),
        lambda t: t.to_lazystack(),
        lambda t: t.clone().double(),
        lambda t: t.apply(lambda leaf: leaf[0], batch_size=[3]),
        lambda t: t.new_ones(5),
        lambda t: pickle.loads(pickle.dumps(t)),
    ],
)
def test_unbatched_tensor_keeps_its_data(unbatched, operation):
    result = operation(unbatched)
    assert type(result["u"]) is UnbatchedTensor and result["u"].tolist() == [1] * 7
    assert result["u"].batch_size == result.batch_size and unbatched["u"].batch_size == (2, 3)


def test_unbatched_writes_and_stacks(unbatched):
    unbatched[0] = 0
    assert unbatched["u"].all()
    unbatched[0] = unbatched.apply(lambda leaf: leaf * 0 + 5)[1]
    assert (unbatched["u"] == 5).all() and not unbatched.set_("u", Z(7))["u"].any()
    assert repr(UnbatchedTensor(Z(2))) == "UnbatchedTensor(tensor([0., 0.]))"
    with pytest.warns(UserWarning, match="only the first"):
        torch.stack([unbatched, unbatched.clone()])


def test_a_linked_list_takes_keywords_and_its_length_is_its_own():
    td = TensorDict(text=["a", "b"], batch_size=[2])
    values = td["text"]
    values.append(object="c")
    values.extend(object=["d"])
    values.insert(index=0, object="e")
    values.remove(value="b")
    assert (values.pop(index=1), values, td["text"]) == ("a", ["e", "c", "d"], ["a", "b"])
