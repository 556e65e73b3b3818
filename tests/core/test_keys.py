import pytest
import torch

from tensordict import NonTensorData, TensorDict, is_leaf_nontensor, lazy_stack
from tensordict.base import NO_DEFAULT

Z = torch.zeros


@pytest.fixture(params=["dense", "lazy"])
def td(request):
    dense = TensorDict(a=Z(2), n={"b": Z(2, 1), "c": Z(2, 3)}, s="x", batch_size=[2])
    return dense if request.param == "dense" else lazy_stack([row.clone() for row in dense])


def leaves(td):
    return set(td.keys(True, True, is_leaf_nontensor))


def test_views(td):
    assert list(td.keys(True)) == ["a", ("n", "b"), ("n", "c"), "n", "s"]
    assert [key for key, _ in td.items(True)] == ["a", "n", ("n", "b"), ("n", "c"), "s"]
    assert list(td.keys(leaves_only=True)) == ["a"] and len(td.values(True, True)) == 3
    assert ("a",) in td.keys() and ("n", "b") not in td.keys() and 1 not in td.keys()  # noqa: SIM118
    assert "n" not in td.keys(True, True) and td.keys() - {"a"} == {"n", "s"}
    assert list(td.set("A", Z(2)).keys(sort=True)) == td.sorted_keys == ["A", "a", "n", "s"]
    assert "'a'" in repr(td.keys()) and td.entry_class("a") is torch.Tensor


def test_views_look_up_entries_by_identity():
    td = TensorDict(a=Z(2))
    assert td["a"] in td.values() and ("a", td["a"]) in td.items() and Z(2) not in td.values()


def test_missing_keys(td):
    for read in (
        lambda: td["n", "bb"],
        lambda: td.get(("n", "bb"), NO_DEFAULT),
        lambda: td.pop(("n", "bb")),
    ):
        with pytest.raises(KeyError, match=r"under 'n'.*Did you mean 'b'"):
            read()
    for use in (
        lambda: td["a", "b"],
        lambda: td.set(("a", "b"), Z(2)),
        lambda: td.select(("a", "b")),
    ):
        with pytest.raises(KeyError, match="is a leaf"):
            use()
    with pytest.raises(KeyError, match="must be a string"):
        td.get(0)
    assert td.pop("z", 1) == td.get_non_tensor("z", 1) == td.get_at("z", 0, 1) == 1


def test_set_makes_the_way(td):
    td["p", "q", "r"] = torch.ones(2)
    assert td.setdefault(("p", "q", "r"), Z(2)).all() and not td.setdefault("new", Z(2)).any()
    assert td.create_nested(("p", "empty"))["p", "empty"].batch_size == (2,)
    assert td.set_non_tensor("list", [1, 2, 3])[0]["list"] == [1, 2, 3]


def test_removal(td):
    assert td.popitem()[0] == "s"
    del td["n", "b"]
    assert leaves(td) == {"a", ("n", "c")}
    with pytest.raises(KeyError):
        td.del_("s")
    with pytest.raises(KeyError):
        td.clear().popitem()


@pytest.mark.parametrize(
    ("old", "new"),
    [("a", ("m", "a")), ("a", ("a", "b")), (("n", "b"), "n"), ("a", "s"), ("a", "a")],
)
def test_rename_key(td, old, new):
    shape = td[old].shape
    td.rename_key_(old, new)
    assert td[new].shape == shape and (old == new or old not in td.keys(True, True))


def test_rename_keys(td):
    with pytest.raises(KeyError, match="already present"):
        td.rename_key_("a", "s", safe=True)
    swapped = td.rename_keys(
        {("n", "b"): ("n", "c"), ("n", "c"): ("n", "b"), "z": "y"}, strict=False
    )
    assert swapped["n", "b"].shape == (2, 3) and td["n", "b"].shape == (2, 1)
    for mapping in ({"z": "y"}, {"a": "s"}, {"s": ("a", "b")}):
        with pytest.raises(KeyError):
            td.rename_keys(mapping)


def test_in_place_selection(td):
    assert td.select("a", "n", ("n", "b"), "z", strict=False, inplace=True) is td
    assert leaves(td) == {"a", ("n", "b"), ("n", "c")}
    assert leaves(td.exclude(("n", "b"), "z", inplace=True)) == {"a", ("n", "c")}
    assert leaves(td.select(("n", "c"), as_tensordict=True)) == {("n", "c")}


def test_split_keys(td):
    named, wide, rest = td.split_keys({"s": "t"}, lambda path, leaf: leaf.ndim == 2)
    assert (leaves(named), leaves(wide), list(rest.keys())) == (
        {"t"},
        {("n", "b"), ("n", "c")},
        ["a"],
    )
    first, _ = td.split_keys(["a", "z"], strict=False, default=torch.ones(2), reproduce_struct=True)
    assert first["z"].all() and first["n"].is_empty()
    assert td.split_keys([("n", "b"), ("n", "c")], inplace=True)[1] is td and "n" not in td


def test_separates(td):
    with pytest.raises(KeyError):
        td.separates("a", "z")
    taken = td.separates(("n", "b"), ("n", "c"), "z", strict=False)
    assert taken[0]["z"] is None and ("n", "c") in taken and set(td.keys()) == {"a", "s"}


def test_flatten_keys(td):
    flat = td.flatten_keys("/")
    assert leaves(flat) == {"a", "n/b", "n/c", "s"} and leaves(flat.unflatten_keys("/")) == leaves(
        td
    )
    assert "n" in td.flatten_keys(is_leaf=lambda cls: True)
    with td.flatten_keys() as flat:
        flat["n.d"] = torch.ones(2)
    assert td["n", "d"].all()
    with td.flatten_keys(inplace=True):
        assert "n.d" in td
    assert ("n", "d") in td


def test_colliding_keys_are_refused():
    with pytest.raises(KeyError, match=r"a\.b"):
        TensorDict({"a.b": 1, "a": {"b": 2}}).flatten_keys()
    with pytest.raises(KeyError):
        TensorDict({"a.b": 1, "a": 2}).unflatten_keys()
    merged = TensorDict({"a.b": 1, "a": {"c": 2}})
    assert set(merged.unflatten_keys()["a"].keys()) == {"b", "c"} and list(merged["a"].keys()) == [
        "c"
    ]


def test_filters(td):
    td["only"] = {"text": NonTensorData("x")}
    assert set(td.filter_non_tensor_data().keys()) == {"a", "n"}
    assert [key for key, _ in td.non_tensor_items(True)] == ["s", ("only", "text")]
    assert "e" not in td.set(("e", "f"), {}).filter_empty_()
