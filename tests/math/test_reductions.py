import pytest
import torch

from tensordict import NonTensorStack, TensorDict, lazy_stack
from tests.math.samples import (
    KEYS,
    LABELS,
    agree,
    batch,
    jagged,
    pair,
    ragged,
    rows,
    unbatched,
    worded,
    words,
)

NAMES = ["sum", "nansum", "mean", "nanmean", "prod", "std", "var", "amax", "amin"]
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.mark.parametrize("name", NAMES)
def test_reductions(make, name):
    td, fn = make(), getattr(torch, name)
    method = getattr(td, name)
    agree(method(), fn, td)
    agree(method(keepdim=True), lambda x: fn(x).view([1] * x.ndim), td)
    agree(method(0), lambda x: fn(x, 0), td)
    agree(method(-1, True), lambda x: fn(x, 1, keepdim=True), td)
    agree(method((1, 0)), lambda x: fn(x.flatten(0, 1), 0), td)
    torch.testing.assert_close(method("feature").get("x"), fn(td.get("x"), 2))
    sizes = [r.batch_size for r in (method(), method(0), method(1, True), method("feature"))]
    assert sizes == [(), (3,), (2, 1), (2, 3)]
    columns = torch.cat([td.get(key).reshape(2, 3, -1) for key in KEYS], -1)
    torch.testing.assert_close(method(reduce=True), fn(columns))
    torch.testing.assert_close(method("feature", reduce=True), fn(columns, -1))


def test_options(make):
    td = make()
    agree(td.sum(0, dtype=torch.float64), lambda x: x.double().sum(0), td)
    agree(td.var(1, correction=0), lambda x: x.var(1, correction=0), td)
    agree(td.norm(dtype=torch.float64), lambda x: x.double().norm(), td)
    agree(td.logsumexp(), lambda x: x.logsumexp((0, 1)), td)
    agree(td.logsumexp(-1, True), lambda x: x.logsumexp(1, True), td)


def test_typed_containers_keep_their_class(make_in_memory):
    td = make_in_memory()
    expected = TensorDict if td._source_ is None else type(td)
    assert {type(r) for r in (td.sum(), td.mean(0), td.max(1).indices, td.norm())} == {expected}
    assert type(td.softmax(0)) is type(td)


def test_names_and_longer_batch_sizes():
    td = batch().set("n", TensorDict(z=torch.ones(2, 3, 4, 5), batch_size=[2, 3, 4]))
    td.names = ["p", "q"]
    assert (td.sum(0).names, td.sum(1, True).names) == (["q"], ["p", "q"])
    assert (td.sum(0)["n"].batch_size, td.sum()["n"].batch_size) == ((3, 4), ())
    assert td.sum("feature")["n", "z"].shape == (2, 3, 4)


def test_leaves_together_along_a_dimension():
    td = TensorDict(a=torch.ones(2, 3), b=torch.full((2, 1), 5.0), batch_size=[2])
    assert td.sum(1, True, reduce=True).tolist() == [[8], [8]]
    assert td.max(1, reduce=True).indices.tolist() == [3, 3]
    assert td.cummin(1, reduce=True, return_indices=False).shape == (2, 4)
    assert td[0].sum("feature", reduce=True) == 8
    with pytest.warns(FutureWarning, match="non-negative"):
        assert td.sum(-1, reduce=True).tolist() == [8, 8]
    with pytest.raises(ValueError, match="has none"):
        TensorDict(s="word").sum(reduce=True)


@pytest.mark.parametrize("name", ["max", "min", "cummax", "cummin"])
def test_values_and_indices(make, name):
    td, fn = make(), getattr(torch, name)
    result = getattr(td, name)(-1)
    assert type(result) is getattr(torch.return_types, name)
    agree(result.values, lambda x: fn(x, 1).values, td)
    agree(result.indices, lambda x: fn(x, 1).indices, td)
    agree(getattr(td, name)(0, return_indices=False), lambda x: fn(x, 0).values, td)
    with pytest.raises(TypeError, match="one dimension"):
        getattr(td, name)((0, 1))


def test_whole_extremes(make):
    td = make()
    agree(td.max(), torch.max, td)
    agree(td.min(), torch.min, td)


def test_quantile(make):
    td, several = make(), torch.tensor([0.1, 0.2, 0.5, 0.9])
    agree(td.quantile(0.3), lambda x: x.quantile(0.3), td)
    agree(td.quantile(several), lambda x: x.quantile(several), td)
    result = td.quantile(several, 1, True, interpolation="lower")
    agree(result, lambda x: x.quantile(several, 1, True, interpolation="lower"), td)
    assert result.batch_size == (4, 2, 1)
    assert words(td.quantile(several, "feature")) == [LABELS] * 4


def test_softmax(make):
    td = make()
    for dim in (0, 1):
        result = td.softmax(dim - 2, torch.float64)
        agree(result, lambda x, dim=dim: x.double().softmax(dim), td)
        assert words(result) == LABELS


def test_key_transform(make):
    result = make().mean(0, key_transform=str.upper)
    assert type(result) is type(result["INNER"]) is TensorDict
    assert set(result.keys(True, True)) == {"ID", "X", ("INNER", "Y")}
    assert "X" in make().norm(key_transform=str.upper)
    with pytest.raises(KeyError, match="distinct"):
        make().sum(key_transform=lambda key: "same")


def test_out():
    out = TensorDict(a=torch.zeros(()))
    storage = out["a"]
    assert pair().norm(out=out) is out
    assert (storage, out["b"]) == (pair()["a"].norm(), pair()["b"].norm())
    assert torch.equal(pair().logsumexp(out=TensorDict())["b"], pair()["b"].logsumexp(0))


def test_no_row_is_mislabelled(make):
    td = make()
    for result in (td.sum(), td.mean(0), td.max(1).values, td.cummax(0).values, td.norm()):
        assert "label" not in result.keys()  # noqa: SIM118
    assert words(td.sum("feature")) == LABELS


def test_values_stay_where_they_still_describe_the_rows():
    episodes = torch.stack([pair().set("task", name) for name in "uvw"])
    assert episodes.mean(1)["task"] == ["u", "v", "w"]
    assert episodes.mean(1, True)["task"] == [["u"], ["v"], ["w"]]
    assert episodes.cummax(1).values["task"] == episodes["task"]
    assert "task" not in episodes.mean(0)
    assert episodes[0].sum()["task"] == episodes[0].sum(0)["task"] == "u"
    # The keys of a result do not depend on the values.
    assert "s" not in worded("u", "u").sum(0)
    assert "s" not in TensorDict(s=NonTensorStack(), batch_size=[0]).sum(0)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((2,), IndexError),
        (((0, -2),), IndexError),
        (("p",), TypeError),
        (("feature", True), TypeError),
    ],
)
def test_bad_dimensions(arguments, error):
    with pytest.raises(error):
        batch().sum(*arguments)


def test_errors_name_the_key():
    with pytest.raises(RuntimeError, match="At key 'count'"):
        pair().set("count", torch.tensor([1, 2])).mean()


def test_ragged_stacks():
    td = ragged()
    assert td.sum().to_dict() == {"a": 6, "n": {"c": 4}, "e": 1}
    assert td.mean(keepdim=True)["a"].tolist() == [[2]]
    assert lazy_stack([td, td]).sum()["a"] == 12
    assert rows(td.sum("feature", key_transform=str.upper), "A") == [1, 5]
    assert td.exclude("e").sum("feature")["a"].tolist() == [1, 5]
    assert td.sum("feature", reduce=True).tolist() == [3, 8]
    assert td.sum(reduce=True) == 11
    with pytest.raises(RuntimeError, match="differ in their keys or shapes"):
        td.sum(0)
    with pytest.raises(KeyError, match="cannot be paired"):
        lazy_stack([TensorDict(a=1), TensorDict(a="word", b=1)]).sum()


def test_episodes_of_different_lengths():
    members = [TensorDict(r=torch.ones(n), task=f"t{n}", batch_size=[n]) for n in (1, 3)]
    td = lazy_stack(members, stack_dim_name="episode")
    total = td.sum(1)
    assert (total["r"].tolist(), total["task"], total.names) == ([1, 3], ["t1", "t3"], ["episode"])
    assert rows(td.softmax(1), "r") == [[1], pytest.approx([1 / 3] * 3)]
    assert lazy_stack(members, 1).sum(0, True)["r"].tolist() == [[1, 3]]


def test_jagged_and_unbatched_tensors():
    assert (jagged().sum()["j"], jagged().sum(reduce=True)) == (6, 6)
    assert jagged().sum("feature")["j"].tolist() == [1, 5]
    assert jagged().mean("feature", reduce=True).tolist() == [1, 2.5]
    td = unbatched()
    assert td.sum(0)["u"].tolist() == td.sum()["u"].tolist() == [3, 0, 4]
    assert (td.norm()["u"], td.sum(reduce=True)) == (5, 9)
    with pytest.raises(RuntimeError, match="UnbatchedTensor"):
        td.sum("feature", reduce=True)


@pytest.mark.parametrize("name", ["max", "min", "cummax", "cummin"])
def test_each_leaf_is_searched_once(name):
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    td = TensorDict(a=torch.tensor([1, 2]), b=torch.tensor([4, 3]), batch_size=[2])
    with Recorder():
        found = getattr(td, name)((0,))
    assert calls.count(name) == 2
    assert torch.equal(found.indices["b"], getattr(td["b"], name)(0).indices)


def test_a_lazy_stack_keeps_the_one_value_that_all_members_have():
    def stack(*notes):
        return lazy_stack([TensorDict(a=torch.ones(2), note=note) for note in notes])

    assert stack("k", "k").sum(0)["note"] == stack("k", "k").norm()["note"] == "k"
    assert "note" not in stack("k", "z").sum(0)


def test_softmax_keeps_the_stack_dimension_of_unlike_members():
    members = [TensorDict(a=torch.randn(2, width), batch_size=[2]) for width in (1, 3)]
    result = lazy_stack(members, 1).softmax(0)
    assert result.stack_dim == 1
    assert torch.equal(result[:, 1]["a"], members[1]["a"].softmax(0))


def test_key_transform_may_give_nested_keys():
    result = TensorDict(a=torch.ones(2), b=torch.ones(3)).sum(key_transform=lambda k: ("sum", k))
    assert result.to_dict(convert_tensors=True) == {"sum": {"a": 2, "b": 3}}


@pytest.mark.parametrize("name", ["sum", "mean"])
def test_large_leaves_are_reduced_together(name):
    td = TensorDict(a=torch.rand(30000), b=torch.rand(100, 7))
    expected = getattr(torch.cat([td["a"], td["b"].flatten()]), name)()
    torch.testing.assert_close(getattr(td, name)(reduce=True), expected)
