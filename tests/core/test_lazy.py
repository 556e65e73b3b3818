import pytest
import torch

import tensordict
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack, maybe_dense_stack
from tests.containers import check, ids, lazy, sample

Z = torch.zeros


@pytest.fixture
def ragged():
    members = [TensorDict(a=torch.ones(n), c=Z(2), s=f"s{n}") for n in (1, 2, 3)]
    members[1]["only"] = Z(1)
    return lazy_stack(members)


def test_members_are_kept(ragged):
    first = ragged.tensordicts[0]
    assert ragged[0] is first and ragged[:2][0] is first and ragged.stack_dim == 0
    ragged["new", "x"] = torch.arange(3)
    ragged["c"] += 1
    assert first["new", "x"] == 0 and first["c"].all()


def test_rows_drawn_twice_are_independent(ragged):
    drawn = ragged[[2, 2]]
    drawn[0]["a"].zero_()
    assert drawn[1]["a"].all() and ragged[2]["a"].all()


def test_ragged_entry_says_how_to_read_it(ragged):
    with pytest.raises(
        RuntimeError, match=r"(?s)\[1\].*\[3\].*as_list.*as_padded_tensor.*as_nested"
    ):
        ragged["a"]
    assert ragged.get_item_shape("a") == (3, -1)
    assert ragged.get("a", as_padded_tensor=True).sum(1).tolist() == [1, 2, 3]


def test_partial_keys_are_never_dropped_in_silence(ragged):
    assert list(ragged.keys()) == ["a", "c", "s"] and ragged.get("only") is None
    regular = ragged.exclude("a")
    for densify in (regular.contiguous, regular.to_tensordict):
        with pytest.warns(UserWarning, match="only"):
            assert densify().sorted_keys == ["c", "s"]
    with pytest.raises(RuntimeError, match="only"):
        regular.to_dict()
    assert "only" in ragged.clone().double().flip(0).apply(abs)[1]
    assert "only" not in ragged.del_("only")[1]


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.unsqueeze(0).expand(2, 3).reshape(-1),
        lambda t: t[None].repeat(2, 1).flatten(),
        lambda t: torch.stack([t, t])[[0, 1, 1], [2, 1, 0]],
        lambda t: torch.cat([t, t.roll(1, 0)]),
        lambda t: torch.cat([t[None], t[None]]).flatten(),
        lambda t: t[torch.tensor([[0, 1], [2, 0]])].flatten(),
    ],
)
def test_ragged_members_follow_operations(ragged, operation):
    lengths = operation(torch.tensor([1, 2, 3])).tolist()
    result = operation(ragged)
    assert [len(row["a"]) for row in result] == lengths
    assert [row["s"] for row in result] == [f"s{n}" for n in lengths]


def test_a_list_gives_each_member_its_own(ragged):
    ragged["a"] = [Z(4), Z(5), Z(6)]
    ragged[1:] = lazy_stack([TensorDict(a=torch.ones(5)), TensorDict(a=torch.ones(6))])
    assert [row["a"].sum() for row in ragged] == [0, 5, 6]


def test_members_of_different_batch_size():
    stack = lazy_stack([sample(ids(2)), sample(ids(3))])
    assert stack.batch_size == (2, -1)
    check(stack.clone()[1], ids(3))
    with pytest.raises(RuntimeError, match="not reshaped"):
        stack.flatten()
    with pytest.raises(RuntimeError, match="batch sizes"):
        lazy_stack(stack.tensordicts, strict_shape=True)


def test_growing():
    stack = LazyStackedTensorDict(batch_size=[2], device="cpu", stack_dim_name="n")
    assert (stack.clone().batch_size, stack[:0].batch_size, stack.is_cpu) == ((0, 2), (0, 2), True)
    rows = sample(ids(4, 2))
    stack.append(rows[1])
    stack.insert(0, rows[0])
    stack.extend(rows[2:3])
    stack.extend([rows[3]])
    check(stack, ids(4, 2))
    assert stack.names == ["n", None]
    for bad, error in [(sample(ids(3)), RuntimeError), (Z(2), TypeError)]:
        with pytest.raises(error):
            stack.append(bad)
    with pytest.raises(RuntimeError, match="locked"):
        stack.lock_().append(rows[0])


def test_constructor_options():
    members = [TensorDict(a=Z(2), batch_size=[2]) for _ in range(3)]
    stack = LazyStackedTensorDict(
        *members, stack_dim=-1, names=["i", "j"], hook_in=torch.neg, hook_out=torch.abs
    )
    stack["a"] = torch.ones(2, 3)
    assert members[0].names == ["i"] and members[0]["a"].sum() == -2 and stack["a"].sum() == 6
    with pytest.raises(RuntimeError, match="meta"):
        LazyStackedTensorDict(*members, device="meta")


def test_maybe_dense_stack_is_lazy_only_where_needed():
    rows = [TensorDict(a=Z(1), n={"b": Z(n)}) for n in (1, 2)]
    stack = maybe_dense_stack(rows)
    assert (type(stack), type(stack["n"])) == (TensorDict, LazyStackedTensorDict)
    assert type(TensorDict.maybe_dense_stack([rows[0], TensorDict()])) is LazyStackedTensorDict


def test_dense_stack_tds():
    stack = lazy(sample(ids(2, 3)), 1)
    check(tensordict.dense_stack_tds(stack), ids(2, 3))
    check(tensordict.dense_stack_tds(stack.tensordicts, 0), ids(2, 3).T)
    for arguments in [(stack, 0), (stack.tensordicts,)]:
        with pytest.raises(ValueError, match="dim"):
            tensordict.dense_stack_tds(*arguments)


def test_legacy_switch():
    with tensordict.set_lazy_legacy(True):
        assert (
            tensordict.lazy_legacy() and type(torch.stack([TensorDict()])) is LazyStackedTensorDict
        )
    assert not tensordict.lazy_legacy()


def test_block_on_a_child_reaches_the_members():
    stack = lazy(sample(ids(2, 3)))
    with stack["inner"].view(-1) as flat:
        flat["z"] = torch.arange(6)
    with stack[1:].to(torch.float64) as wide:
        wide["new"] = wide["x"]
    assert torch.equal(stack["inner", "z"], ids(2, 3)) and "new" in stack[1]


def test_clear_reaches_the_members_of_a_stack_of_stacks(ragged):
    stack = lazy_stack([ragged, ragged.clone()])
    assert stack.clear().is_empty() and list(stack[0][1].keys()) == []


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t + t,
        lambda t: t == t,
        lambda t: t + torch.tensor(1.0),
        lambda t: tensordict.merge_tensordicts(t, t),
    ],
)
def test_a_stack_without_members_keeps_its_layout(operation):
    result = operation(LazyStackedTensorDict(batch_size=[3], device="cpu"))
    assert (result.batch_size, result.device) == ((0, 3), torch.device("cpu"))


def test_a_stack_merges_with_itself():
    stack = lazy(sample(ids(2, 3)))
    check(tensordict.merge_tensordicts(stack, stack), ids(2, 3))
