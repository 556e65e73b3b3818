import pytest
import torch

from tensordict import TensorDict, group_by, merge_tensordicts
from tensordict.utils import expand_as_right, expand_right, isin, remove_duplicates
from tests.containers import Sample, check, sample
from tests.math.samples import agree, batch, pair, worded

REPEATS = torch.tensor([7, 1, 7, 3, 1])


@pytest.mark.parametrize("key", ["id", "label", ("inner", "y")])
def test_group_by(make, key):
    values, groups = group_by(make(sample(REPEATS)), key)
    assert list(values) == {"id": [1, 3, 7], "label": ["r1", "r3", "r7"]}.get(key, [1.5, 3.5, 7.5])
    for group, expected in zip(groups, ([1, 1], [3], [7, 7]), strict=True):
        check(group, torch.tensor(expected))


def test_group_by_whole_rows_keeps_their_order():
    td = sample(torch.tensor([[2, 1], [0, 5], [2, 1]])).set("place", torch.arange(6).view(3, 2))
    values, groups = group_by(td, "id")
    assert values.tolist() == [[0, 5], [2, 1]]
    assert groups[1]["place"].tolist() == [[0, 1], [4, 5]]
    assert group_by(td, "label")[0] == [("r0", "r5"), ("r2", "r1")]
    assert group_by(td[:0], "id")[1] == ()


@pytest.mark.parametrize(
    ("td", "key", "error"),
    [
        (TensorDict(a=1), "a", ValueError),
        (pair(), "c", KeyError),
        (sample(REPEATS), "inner", TypeError),
        (worded("a", None), "s", TypeError),
    ],
)
def test_bad_groupings(td, key, error):
    with pytest.raises(error):
        group_by(td, key)


def test_isin_and_remove_duplicates(make):
    td = make(sample(REPEATS).set("extra", torch.arange(5)))
    assert isin(td, sample(torch.tensor([3, 1])), "x").tolist() == [False, True, False, True, True]
    result, places = remove_duplicates(td, "x", return_indices=True)
    check(result, torch.tensor([1, 3, 7]))
    assert (result.get("extra").tolist(), places.tolist()) == ([1, 3, 0], [2, 0, 2, 1, 0])


def test_isin_and_remove_duplicates_along_another_dimension():
    td = sample(REPEATS.expand(2, 5))
    check(remove_duplicates(td, "id", -1), torch.tensor([1, 3, 7]).expand(2, 3))
    assert isin(td, td[:, :1], "id", 1).tolist() == [True, False, True, False, False]
    with pytest.raises(ValueError, match="as many batch dimensions"):
        isin(td, td[0], "id")
    with pytest.raises(KeyError, match="must hold a tensor"):
        remove_duplicates(td, "inner")


def test_merge(make):
    td, other = make(), batch().set("extra", torch.ones(2, 3))
    merged = merge_tensordicts(td, other)
    agree(merged, torch.clone, td)
    assert merged.get("extra").all()
    assert td.get("extra", None) is None
    agree(merge_tensordicts(td, other, callback_exist=torch.add), torch.add, td, other)


def test_merge_calls_back_for_keys_that_all_have():
    first, second = pair().set("n", pair()), pair().set("n", pair() * 3)
    merged = merge_tensordicts(first, second, callback_exist={("n", "a"): torch.add})
    assert merged["n", "a"].tolist() == [4, 8]
    assert merged["n", "b"] is first["n", "b"]
    merged = merge_tensordicts(first, second, pair(), callback_exist=lambda *xs: sum(xs))
    assert (merged["a"].tolist(), merged["n", "a"].tolist()) == ([3, 6], [1, 2])


def test_bad_merges():
    with pytest.raises(RuntimeError, match="at least two"):
        merge_tensordicts(pair())
    with pytest.raises(TypeError, match="got a dict"):
        merge_tensordicts(pair(), {})
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        merge_tensordicts(pair(), TensorDict(c=torch.ones(3)))
    with pytest.raises(KeyError, match="cannot be paired"):
        merge_tensordicts(pair(), TensorDict(a={"b": 1}))
    with pytest.raises(AttributeError, match="no such field"):
        merge_tensordicts(Sample.from_tensordict(batch()), batch().rename_key_("x", "z"))


def test_expanding_on_the_right():
    column = torch.tensor([1, 2])
    assert expand_right(column, (-1, 3)).tolist() == [[1] * 3, [2] * 3]
    assert expand_as_right(column, batch()).data_ptr() == column.data_ptr()
    check(expand_as_right(sample(column), torch.ones(2, 3)), column[:, None].expand(2, 3))
    for shape in [(3, 2), ()]:
        with pytest.raises(RuntimeError, match=r"Cannot expand shape \[2\]"):
            expand_right(column, shape)


def test_a_cast_of_floating_tensors_only(make_in_memory):
    source = batch().set("id", torch.full((2, 3), 50257))
    source["inner", "y"] = source["inner", "y"] > 0.5
    result = make_in_memory(source).to(torch.bfloat16, floating_only=True)
    dtypes = [result.get(key).dtype for key in ("id", "x", ("inner", "y"))]
    assert dtypes == [torch.int64, torch.bfloat16, torch.bool]
    assert result.get("id")[0, 0] == 50257
