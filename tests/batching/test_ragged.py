import pickle
from functools import partial

import pytest
import torch

from tensordict import TensorDict, UnbatchedTensor, collate, lazy_stack
from tests.batching.helpers import LINE_CLASSES, dense_class, jagged, lines, rows_of, strings
from tests.containers import check, ids, sample

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LAYOUTS = [torch.jagged, torch.strided]


def stack_of(*shapes, dim=0, batch_size=()):
    return lazy_stack([TensorDict(x=torch.ones(s), batch_size=batch_size) for s in shapes], dim)


@pytest.mark.parametrize("cls", LINE_CLASSES)
def test_three_ways_to_read_a_ragged_entry(cls):
    stack = lazy_stack(lines(cls, 1, 2))
    assert [row.tolist() for row in stack.get("words", as_list=True)] == [[0], [0, 1]]
    padded = stack.get("words", as_padded_tensor=True, padding_side="left", padding_value=9)
    assert padded.tolist() == [[9, 0], [0, 1]]
    for layout in (None, *LAYOUTS):
        nested = stack.get("words", as_nested_tensor=True, layout=layout)
        assert rows_of(nested) == [[0], [0, 1]] and nested.layout is (layout or torch.jagged)
    assert stack.get("score", as_padded_tensor=True).tolist() == [0.5, 1]
    assert type(stack.get("text", as_list=True)) is type(stack.get("text"))
    assert stack.get("absent", 3, as_list=True) == 3


def test_a_padded_read_has_the_batch_size_in_front():
    stack = stack_of((2, 1, 4), (2, 3, 1), (2, 1, 1), dim=1, batch_size=[2])
    assert stack.get("x", as_padded_tensor=True).shape == (2, 3, 3, 4)


def test_stacks_of_stacks():
    stack = lazy_stack([stack_of(1, 2), stack_of(3, 1)])
    padded = stack.get("x", as_padded_tensor=True, padding_side="left")
    assert padded.tolist() == [[[0, 0, 1], [0, 1, 1]], [[1, 1, 1], [0, 0, 1]]]
    assert [[len(x) for x in row] for row in stack.get("x", as_list=True)] == [[1, 2], [3, 1]]
    with pytest.raises(ValueError, match="two levels"):
        stack.get("x", as_nested_tensor=True)


def test_the_same_reads_of_a_jagged_entry():
    td = TensorDict(x=jagged(1, 2), y=ids(2), batch_size=[2])
    assert td.get("x", as_nested_tensor=True) is td["x"]
    assert [row.tolist() for row in td.get("x", as_list=True)] == rows_of(td["x"])
    assert td.get("x", as_padded_tensor=True).shape == (2, 2, 2)
    assert td.get("y", as_padded_tensor=True) is td.get("y", as_list=True) is td["y"]


def test_bad_reads():
    with pytest.raises(ValueError, match="only one of"):
        stack_of(1, 2).get("x", as_list=True, as_padded_tensor=True)
    with pytest.raises(ValueError, match="layout must be"):
        stack_of(1, 2).get("x", as_nested_tensor=True, layout=torch.sparse_coo)
    with pytest.raises(RuntimeError, match="one dimension only"):
        stack_of((1, 2), (2, 1)).get("x", as_nested_tensor=True)
    with pytest.raises(TypeError, match="in some members"):
        lazy_stack([TensorDict(x=[1]), TensorDict(x="s")]).get("x", as_padded_tensor=True)


def test_densify_without_ragged_entries(make):
    container = make(ids(2, 3)).refine_names("a", "b")
    dense = container.densify()
    check(dense, ids(2, 3))
    assert type(dense) is dense_class(container) and dense.densify() is dense
    assert dense.names == dense.get("inner").names == ["a", "b"]
    check(container.to_padded_tensor(), ids(2, 3))


@pytest.mark.parametrize("cls", LINE_CLASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_densify_then_pad(cls, layout):
    dense = TensorDict(inner=lazy_stack(lines(cls, 1, 2)), batch_size=[2]).densify(layout)
    assert type(dense["inner"]) is cls and dense["inner", "words"].layout is layout
    padded = dense.to_padded_tensor(-1)["inner"]
    assert padded.get("words").tolist() == [[0, -1], [0, 1]] and strings(padded, "text") == [
        "t1",
        "t2",
    ]
    assert dense[:0].to_padded_tensor()["inner", "words"].shape[0] == 0


def test_densify_keeps_what_only_some_members_have():
    table = UnbatchedTensor(torch.ones(5))
    full = TensorDict(boxes=torch.ones(2, 4), note="n", inner={"y": torch.ones(1)}, table=table)
    dense = lazy_stack([TensorDict(), full]).densify(torch.jagged)
    assert [row.shape for row in dense["boxes"].unbind()] == [(0, 4), (2, 4)]
    assert dense["note"] == [None, "n"] and rows_of(dense["inner", "y"]) == [[], [1]]
    assert dense.to_padded_tensor()["table"].shape == (5,)


@pytest.mark.parametrize("cls", LINE_CLASSES)
def test_a_partly_set_scalar_is_never_dropped_in_silence(cls):
    first, second = lines(cls, 1, 1)
    batch = collate([first.exclude("score"), second])
    with pytest.raises(KeyError, match=r"Only some members.*'score'"):
        batch.densify()
    for stack in (batch, batch.pad([0, 0])):
        told = (
            partial(pytest.warns, UserWarning)
            if cls is TensorDict
            else partial(pytest.raises, KeyError)
        )
        with told(match=r"Only some members.*'score'"):
            stack.contiguous()


def test_what_cannot_be_densified():
    with pytest.raises(RuntimeError, match="along dimension 0 only"):
        stack_of((2, 1), (2, 2), dim=1, batch_size=[2]).densify()
    with pytest.raises(TypeError, match="Cannot stack key 'x'"):
        lazy_stack([TensorDict(x=1), TensorDict(x="s")]).densify()


def test_a_ragged_batch_dimension():
    parts = [ids(1), ids(3, start=5)]
    stack = lazy_stack([sample(part).set("notes", {"a": "b"}) for part in parts])
    dense = stack.densify(torch.jagged)
    assert dense.batch_size == (2, -1)
    for source in (stack, dense, dense[[0, 1]], pickle.loads(pickle.dumps(dense))):
        padded = source.to_padded_tensor(-1, mask_key="mask")
        assert padded.batch_size == padded["notes"].batch_size == (2, 3)
        assert padded["label"][0] == ["r0", None, None]
        check(padded[padded["mask"]], torch.cat(parts))
    with pytest.raises(RuntimeError, match="mask_key needs a batch dimension"):
        sample(ids(2)).to_padded_tensor(mask_key="mask")


@pytest.mark.parametrize("cls", LINE_CLASSES)
@pytest.mark.parametrize(
    ("operation", "lengths"),
    [
        (lambda b: b[1:], [3, 2]),
        (lambda b: b[::2], [1, 2]),
        (lambda b: b[[2, 2, 0]], [2, 2, 1]),
        (lambda b: b[torch.tensor([True, False, True])], [1, 2]),
        (lambda b: b.__getitems__([1]), [3]),
        (lambda b: b.split([1, 2])[1], [3, 2]),
        (lambda b: b.chunk(2)[0], [1, 3]),
        (lambda b: torch.cat([b[2:], b]), [2, 1, 3, 2]),
        (lambda b: collate(list(b.unbind(0)), nested_keys=["words"]), [1, 3, 2]),
        (lambda b: b.flip(0), [2, 3, 1]),
        (lambda b: b.clone().to("cpu"), [1, 3, 2]),
        (lambda b: pickle.loads(pickle.dumps(b[1:])), [3, 2]),
    ],
)
def test_jagged_entries_follow_their_rows(cls, operation, lengths):
    result = operation(collate(lines(cls, 1, 3, 2), nested_keys=["words"]))
    assert type(result) is cls and result.get("words").layout is torch.jagged
    assert rows_of(result.get("words")) == [list(range(n)) for n in lengths]
    assert strings(result, "text") == [f"t{n}" for n in lengths]
