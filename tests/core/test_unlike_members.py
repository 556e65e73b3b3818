"""Lazy stacks whose members differ in shapes or keys, beside dense containers."""

import pytest
import torch

from tensordict import (
    LazyStackedTensorDict,
    TensorClass,
    TensorDict,
    dense_stack_tds,
    lazy_stack,
    maybe_dense_stack,
)


def agents(dim=0):
    """Two members of batch size [4], with observations of width 2 and 5."""
    members = [TensorDict(obs=torch.full((4, n), float(n)), batch_size=[4]) for n in (2, 5)]
    return lazy_stack(members, dim)


def steps():
    """Two steps, of which only the second has a reward."""
    return lazy_stack([TensorDict(obs=1.0), TensorDict(obs=2.0, reward=7.0)])


def widths(stack):
    return [member["obs"].shape[-1] for member in stack.tensordicts]


@pytest.mark.parametrize("stack_dim", [0, 1])
@pytest.mark.parametrize("dim", [0, 1])
def test_cat_undoes_a_split_with_an_empty_piece(stack_dim, dim):
    stack = agents(stack_dim)
    joined = torch.cat(stack.split([1, 0, stack.shape[dim] - 1], dim), dim)
    assert (joined.shape, joined.stack_dim, widths(joined)) == (stack.shape, stack_dim, [2, 5])


@pytest.mark.parametrize("dense_first", [False, True])
def test_joins_with_a_dense_piece_keep_every_member(dense_first):
    dense = TensorDict(obs=torch.zeros(2, 4, 3), batch_size=[2, 4])
    pieces = [dense, agents()] if dense_first else [agents(), dense]
    assert widths(torch.cat(pieces)) == ([3, 3, 2, 5] if dense_first else [2, 5, 3, 3])
    pair = [TensorDict(obs=torch.zeros(2), batch_size=[2]), steps()]
    assert torch.cat(pair)[3]["reward"] == 7


def test_update_turns_a_dense_child_into_a_stack_and_keeps_its_other_keys():
    child = TensorDict(obs=torch.zeros(2, 4, 2), done=torch.ones(2, 4), batch_size=[2, 4])
    target = TensorDict(agents=child, batch_size=[2])
    target.update(TensorDict(agents=agents(), batch_size=[2]))
    assert widths(target["agents"]) == [2, 5] and target["agents", "done"].sum() == 8
    assert child["obs"].shape == (2, 4, 2)


@pytest.mark.parametrize("index", [slice(1, 3), torch.tensor([1, 2])], ids=str)
def test_a_key_of_some_members_is_written_into_their_rows(index):
    buffer = TensorDict(obs=torch.zeros(4), reward=torch.full((4,), -1.0), batch_size=[4])
    buffer[index] = steps()
    assert buffer["obs"].tolist() == [0, 1, 2, 0] and buffer["reward"].tolist() == [-1, -1, 7, -1]


@pytest.mark.parametrize(
    "densify",
    [
        lambda stack: stack.contiguous(),
        lambda stack: TensorDict(batch_size=[2]).update(stack),
        lambda stack: TensorDict(obs=torch.zeros(2), batch_size=[2]).update_at_(stack, slice(2)),
    ],
)
def test_a_key_that_a_dense_container_has_no_place_for_is_named(densify):
    with pytest.warns(UserWarning, match="reward"):
        dense = densify(steps())
    assert list(dense.keys()) == ["obs"] and dense["obs"].tolist() == [1, 2]


def test_new_tensors_keep_unlike_members():
    zeros = agents().new_zeros(3, 2, 6)
    assert (zeros.shape, zeros.stack_dim, widths(zeros)) == ((3, 2, 6), 1, [2, 5])


def test_a_row_write_creates_a_child_of_unlike_members():
    buffer = TensorDict(batch_size=[3])
    buffer[1] = TensorDict(agents=agents())
    assert buffer["agents"][:, 1]["obs"].sum((1, 2)).tolist() == [0, 100, 0]


def test_membership_and_a_stack_that_is_dense_already():
    stack = steps()
    assert stack[1] in stack and stack[1].clone() not in stack
    dense = TensorDict(x=torch.ones(2), batch_size=[2])
    assert dense_stack_tds(dense) is dense


def test_an_empty_stack_keeps_its_shape():
    empty = LazyStackedTensorDict(batch_size=[3])
    results = [torch.cat([empty, empty]), empty.clone(), empty.apply(abs), empty.exclude("a")]
    assert [result.shape for result in results] == [(0, 3)] * 4


def test_moving_only_the_stack_dimension_keeps_the_members():
    stack = agents()
    moved = stack.transpose(0, 1)
    assert moved.shape == (4, 2) and moved[:, 1] is stack[1]


def test_from_a_list_of_dicts():
    rows = [{"obs": torch.zeros(4, 2)}, {"obs": torch.zeros(4, 5)}]
    stack = LazyStackedTensorDict.from_dict(rows, batch_dims=1, stack_dim=1, stack_dim_name="agent")
    assert (stack.shape, stack.names, widths(stack)) == ((4, 2), [None, "agent"], [2, 5])


def test_lazy_stack_of_tensors_takes_the_forms_of_get():
    rows = [torch.ones(1), torch.ones(2)]
    padded = lazy_stack(rows, as_padded_tensor=True, padding_side="left")
    assert padded.tolist() == [[0, 1], [1, 1]]
    with pytest.raises(TypeError, match="only with tensors"):
        lazy_stack([TensorDict()], as_list=True)


def test_expand_makes_like_members_dense_and_keeps_unlike_ones():
    like = lazy_stack([TensorDict(obs=1.0), TensorDict(obs=2.0)]).expand(3, 2)
    assert type(like) is TensorDict and like["obs"].tolist() == [[1, 2]] * 3
    assert widths(agents().expand(3, 2, 4)) == [2, 5]


def test_children_of_unlike_batch_sizes_make_their_parent_lazy():
    turns = [TensorDict(chat=TensorDict(text=list(t), batch_size=[len(t)])) for t in ("ab", "abc")]
    stack = maybe_dense_stack(turns)
    assert isinstance(stack, LazyStackedTensorDict) and stack[1]["chat", "text"] == list("abc")


def test_selected_fields_of_a_nested_tensorclass_can_be_written_back():
    class Observation(TensorClass):
        label: str
        pixels: torch.Tensor

    td = TensorDict(obs=Observation("a", torch.ones(2), batch_size=[2]), batch_size=[2])
    td[torch.arange(2)] = td.select(("obs", "label"))
    assert td["obs"].pixels.tolist() == [1, 1]
    with pytest.raises(KeyError, match="pixels"):
        td["obs"][:] = td["obs"].select("label")
