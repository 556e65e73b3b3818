import pytest
import torch

from tensordict import NonTensorData, TensorDict, lazy_stack
from tests.containers import KINDS, Sample, check, ids, sample

Z = torch.zeros


@pytest.fixture(params=["dense", "lazy"])
def td(request):
    dense = TensorDict(a=Z(2), n={"b": Z(2)}, batch_size=[2])
    return dense if request.param == "dense" else lazy_stack([row.clone() for row in dense])


def test_update_merges(td):
    td.update({"n": {"c": torch.ones(2)}, ("n", "d"): torch.ones(2), "a": Z(2)}, a=torch.ones(2))
    td.update(TensorDict(n={"e": Z(2)}), f=Z(2)).update(td).update()
    assert set(td["n"].keys()) == {"b", "c", "d", "e"} and td["a"].all() and "f" in td
    with pytest.raises(TypeError, match="list"):
        td.update([1])


def test_update_binds_clones_or_copies():
    old, new = Z(2), torch.ones(2)
    assert TensorDict(a=old).update({"a": new})["a"] is new
    assert TensorDict(a=old).update({"a": new}, clone=True)["a"] is not new
    td = TensorDict(a=old).update({"a": new, "b": new}, inplace=True)
    assert td["a"] is old and old.all() and td["b"] is new
    assert td.set("a", Z(2), inplace=True)["a"] is old and not old.any()


def test_update_chosen_keys(td):
    source = TensorDict(
        a=torch.ones(2), n={"b": torch.ones(2), "c": Z(2)}, m={"x": Z(2), "y": Z(2)}, batch_size=2
    )
    td.update(source, keys_to_update=[("n", "b"), ("m", "x")])
    assert set(td.keys(True, True)) == {"a", ("n", "b"), ("m", "x")} and not td["a"].any()
    td.update_(source.apply(lambda t: t * 5), keys_to_update=["a"])
    assert (td["a"].tolist(), td["n", "b"].tolist()) == ([5, 5], [1, 1])


def test_update_can_replace_a_child(td):
    td.update({"n": TensorDict(c=Z(2), batch_size=2)}, is_leaf=lambda cls: True)
    assert list(td["n"].keys()) == ["c"]


def test_update_batch_size(td):
    longer = TensorDict(a=Z(3), n={"b": Z(3)}, batch_size=[3])
    with pytest.raises(RuntimeError, match="update_batch_size"):
        td.update(longer)
    with pytest.raises(RuntimeError, match="must replace"):
        td.update(longer.select("a"), update_batch_size=True)
    assert (
        td.update(longer, clone=True, update_batch_size=True)["n", "b"].shape
        == td.batch_size
        == (3,)
    )


def test_update_ignoring_the_lock(td):
    td.lock_().update({"m": {"x": Z(2)}}, ignore_lock=True)
    assert td[0].is_locked or td["m"].is_locked
    with pytest.raises(RuntimeError, match="locked"):
        td["m", "y"] = Z(2)


def test_update_in_place_and_extra_keys(td):
    td.update_(TensorDict(a=torch.ones(2), extra=Z(2), batch_size=2))
    assert td["a"].all() and "extra" not in td
    with pytest.raises(KeyError, match="extra"):
        td.update_(TensorDict(extra=Z(2), batch_size=2))
    assert not td.update_(a=Z(2)).copy_(td)["a"].any()


def test_overlapping_source_can_be_cloned():
    td = sample(ids(4))
    check(td.update_at_(td[:3], slice(1, None), clone=True), torch.tensor([0, 0, 1, 2]))
    check(td.update_({"id": td["id"]}, clone=True), torch.tensor([0, 0, 1, 2]))


def test_shifting_rows_within_one_buffer():
    td = sample(ids(4))
    td[1:] = td[:3]
    check(td, torch.tensor([0, 0, 1, 2]))


def test_copy_at(td):
    assert td.copy_at_(TensorDict(a=1.0), 1)["a"].tolist() == [0, 1]
    assert td.copy_at_({"a": 2.0}, 0, fast=False)["a"].tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="fast=False"):
        td.copy_at_({"a": 2.0}, 0)


def test_replace_leaves_the_original(td):
    new = td.replace({"a": torch.ones(2)}, n={"c": Z(2)})
    assert new["a"].all() and ("n", "b") in new and not td["a"].any() and ("n", "c") not in td


def test_set_at_reaches_features():
    td = TensorDict(a=Z(2, 3, dtype=torch.float64), batch_size=[2])
    td.set_at_("a", 0.1, (1, 2)).set_at_("a", torch.ones(2), (..., 0))
    assert td["a"].tolist() == [[1, 0, 0], [1, 0, 0.1]] and td.get_at("a", (1, 2)) == 0.1


def test_rows_are_not_spread_over_features():
    td = TensorDict(a=Z(3, 3), batch_size=[3])
    with pytest.raises(RuntimeError, match=r"\[3\].*'a'.*\[3, 3\]"):
        td[:] = TensorDict(a=torch.arange(3.0), batch_size=[3])


@pytest.mark.parametrize("index", [1, slice(1, 3), [1, 2]], ids=str)
def test_row_write_creates_entries(index):
    td = TensorDict(batch_size=[4])
    td[index] = sample(ids(4)[index])
    check(td[index], ids(4)[index])
    assert td[0]["label"] is None and not td[3]["x"].any()


def test_row_write_casts_and_checks():
    td = TensorDict(a=Z(2), p=Z(2, requires_grad=True), s=["x", "y"], batch_size=[2])
    td[[1]] = TensorDict(a=torch.tensor([3]), s=torch.tensor([4]), batch_size=[1])
    td[0] = TensorDict(a=NonTensorData(2))
    assert (td["a"].tolist(), td["s"]) == ([2, 3], ["x", 4])
    with pytest.raises(RuntimeError, match="no_grad"):
        td[0] = {"a": 9, "p": 1}
    with pytest.raises(TypeError, match="str"):
        td[0] = "text"
    assert td["a"][0] == 2


@pytest.mark.parametrize("kind", ["tensorclass", "lazy_tensorclass"])
def test_none_field_leaves_no_stale_value(kind):
    buffer = KINDS[kind](sample(ids(3)).set("extra", torch.ones(3)))
    row = Sample.from_tensordict(sample(torch.tensor(7)))
    with pytest.raises(KeyError, match="'extra' is None"):
        buffer[0] = row
    check(buffer, ids(3))
    buffer[0] = row.replace(extra=Z(()), label=None)
    assert buffer.label == [None, "r1", "r2"]


@pytest.mark.parametrize("index", [1, slice(1, 3), (slice(None), 0), ...], ids=str)
def test_short_write_agrees_with_the_general_one(index):
    short, general = (sample(ids(4, 3)).exclude("label") for _ in range(2))
    value = sample(ids(4, 3, start=50)[index]).exclude("label").double()
    short[index] = value
    general[index] = value.to_dict()
    assert (short == general).all() and short["id"].dtype is torch.int64 and short["id"].max() > 49
