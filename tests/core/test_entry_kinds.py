"""What each kind of entry answers, beyond the table in tests/kinds."""

import heapq

import pytest
import torch

from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor


def jagged(*lengths):
    rows = [torch.arange(float(length)) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: b[1:],
        lambda b: b[torch.tensor([2, 0])],
        lambda b: b[torch.tensor([True, False, True])],
        lambda b: b.split(2)[0],
        lambda b: b.flip(0),
        lambda b: torch.cat([b, b[:1]]),
    ],
)
def test_jagged_entries_stay_aligned(operation):
    x = jagged(1, 2, 3)
    result = operation(TensorDict(a=x, inner={"b": x * 2}, batch_size=[3]))
    assert torch.equal((result["a"] * result["inner", "b"]).values(), 2 * result["a"].values() ** 2)


def test_offsets_made_in_inference_mode_do_not_reach_autograd():
    with torch.inference_mode():
        kept = TensorDict(x=jagged(4, 1, 7), batch_size=[3])[[2, 0]]
    x = jagged(4, 1, 7).requires_grad_()
    TensorDict(x=x, batch_size=[3])[[2, 0]]["x"].values().sum().backward()
    assert kept["x"].size(0) == 2 and x.grad.values().sum() == 11


def test_a_slice_of_a_jagged_entry_is_a_view():
    td = TensorDict(x=jagged(1, 2, 3), batch_size=[3])
    td[1:2].add_(10)
    assert td["x"].values().tolist() == [0, 10, 11, 0, 1, 2]
    assert td.bytes() == 6 * 4 + 4 * 8


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
@pytest.mark.parametrize("order", [1, -1])
def test_joining_plain_with_unbatched_loses_no_row(join, order):
    tensors = [torch.zeros(2, 3), torch.ones(2, 3)]
    parts = [TensorDict(x=x, batch_size=[2]) for x in (tensors[0], UnbatchedTensor(tensors[1]))]
    joined = join(parts[::order])["x"]
    assert type(joined) is torch.Tensor and torch.equal(joined, join(tensors[::order]))


def test_an_unbatched_entry_without_rows_cannot_join_a_plain_one():
    parts = [
        TensorDict(x=x, batch_size=[2]) for x in (UnbatchedTensor(torch.ones(5)), torch.ones(2))
    ]
    with pytest.raises(RuntimeError, match="key 'x'"):
        torch.cat(parts)


def test_one_string_for_a_large_batch_is_stacked_without_being_repeated():
    parts = [TensorDict(note=note, batch_size=[300, 400]) for note in "abc"]
    stacked = torch.stack(parts, 1)
    assert len(stacked.get("note")._cells_.pool.values()) == 3
    assert stacked[:, 1]["note"] == "b" and stacked[7, :, 9]["note"] == ["a", "b", "c"]
    copy, both = stacked.clone(), torch.cat([stacked[:2], stacked[:3]])
    stacked[7, 1, 9] = TensorDict(note="x")
    assert stacked[7, :, 9]["note"] == ["a", "x", "c"]
    assert copy[7, :, 9]["note"] == both[4, :, 0]["note"] == ["a", "b", "c"]


def test_writing_the_value_that_all_rows_have_keeps_it_one_value():
    td = TensorDict(note="a", batch_size=[2])
    td[:] = TensorDict(note=["a", "a"], batch_size=[2])
    assert td["note"] == "a"


def test_a_wrapper_reads_as_a_class_with_the_field_data():
    entry = NonTensorData("a")
    assert (entry.get("data"), entry.get("other", 1)) == ("a", 1)
    assert entry.set("data", len)([1, 2]) == 2
    assert NonTensorData.from_tensordict(TensorDict(batch_size=[2]), {"data": 3}).tolist() == [3, 3]
    assert isinstance(MetaData("v"), MetaData[str]) and not isinstance(MetaData(1), MetaData[str])


def test_rows_by_the_keywords_of_a_lazy_stack():
    rows = NonTensorStack.from_list(non_tensors=["b"])
    rows.insert(0, tensordict="a")
    rows.append(tensordict="c")
    assert rows.tolist() == ["a", "b", "c"]
    assert NonTensorStack("a", stack_dim_name="row").names == ["row"]
    column = TensorDict(s=[["a"], ["b"]], batch_size=[2, 1])["s"].tolist()
    assert column == [["a"], ["b"]] and type(column[0]) is list


def column(rows=1000):
    return TensorDict(s=[str(row) for row in range(rows)], batch_size=[rows])


def test_reading_rows_of_a_long_column_copies_it_twice_at_most(monkeypatch):
    td, copies, flat = column(), [], NonTensorStack._flat_
    monkeypatch.setattr(NonTensorStack, "_flat_", lambda self: copies.append(1) or flat(self))
    read = [td["s"][row] for row in range(50)]
    assert read == [str(row) for row in range(50)] and len(copies) == 2


def changed_by(change, td):
    values = td["s"]
    change(values)
    return values


@pytest.mark.parametrize("change", [lambda v: v.sort(), lambda v: v.insert(0, "x"), heapq.heapify])
def test_a_changed_list_of_a_long_column_is_not_seen_again(change):
    td = column().flip(0)
    before = list(td["s"])
    changed = list(changed_by(change, td))
    assert changed != before and td["s"] == before


def test_lists_of_a_long_column_follow_writes_and_are_not_shared():
    td = column()
    seen = [td["s"][3]]
    held = td["s"]
    seen.append(held[3])
    td[2:5][1] = TensorDict(s="new")
    seen.append(td["s"][3])
    td["s"][3] = "newer"
    seen += [td["s"][3], held[3]]
    assert seen == ["3", "3", "new", "newer", "3"] and td["s"] is not td["s"]
