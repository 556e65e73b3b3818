"""Details that programs written for PyPI's tensordict rely on."""

import numpy as np
import pytest
import torch

import tensordict
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tests.containers import KINDS, check, features, ids, lazy, sample

Z = torch.zeros
ROWS = ids(3, 2)


@pytest.fixture(params=KINDS)
def box(request):
    return KINDS[request.param](sample(ROWS))


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.flip(0),
        lambda t: t.fliplr(),
        lambda t: t.flipud(),
        lambda t: t.roll(1, 0),
        lambda t: t.roll(2),
        lambda t: t.rot90(),
        lambda t: t.atleast_3d(),
    ],
)
def test_reordering_has_a_with_form(box, operation):
    with operation(box) as moved:
        moved.set("extra", moved.get("id") * 10)
    check(box, ROWS)
    assert torch.equal(box.get("extra"), ROWS * 10)


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.float(),
        lambda t: t.narrow(0, 1, 1),
        lambda t: t.flip(0),
        lambda t: t.roll(1),
        lambda t: t.rot90(),
        lambda t: t.tile(2),
        lambda t: t.repeat_interleave(2),
        lambda t: t.chunk(2)[0],
        lambda t: t.tensor_split([1])[0],
        lambda t: lazy_stack([t, t]),
    ],
)
def test_results_that_inherit_the_lock(operation):
    td = sample(ROWS)
    assert not operation(td).is_locked and operation(td.lock_()).is_locked


def test_an_ellipsis_reaches_the_last_dimension_of_one_entry(box):
    expected = features(ROWS)
    assert torch.equal(box.get_at("x", (..., 1)), expected[..., 1])
    expected[..., 0], expected[[0, 2]] = 7, torch.tensor([8.0, 9.0])
    box.set_at_("x", 7, (..., 0)).set_at_("x", torch.tensor([8.0, 9.0]), [0, 2])
    assert torch.equal(box.get("x"), expected)


def test_is_leaf_filters_keys_but_does_not_stop_the_search():
    td = TensorDict(n={"a": Z(1)})
    assert list(td.keys(True, True, is_leaf=lambda cls: True)) == [("n", "a"), "n"]


def test_nested_listings_are_iterators_too():
    values = TensorDict(a=1, n={"b": 2}).values(True, True)
    assert [next(values), next(values), next(values, None)] == [1, 2, None]


def test_facts():
    weight = Z(3, requires_grad=True)
    td = TensorDict(w=weight, empty={})
    assert (td.depth, td.bytes()) == (0, 12)
    weight.sum().backward()
    assert td.bytes() == 24
    assert lazy_stack([TensorDict(batch_size=[2]), TensorDict(batch_size=[3])]).numel() == 5


def test_addresses_of_a_lazy_stack_are_those_of_its_members():
    stack = lazy(sample(ROWS))
    addresses = stack.data_ptr()
    assert addresses.is_cpu and addresses["1", "inner", "y"] == stack[1]["inner", "y"].data_ptr()
    assert "label" not in addresses["0"]


def test_renaming_removes_the_containers_that_it_empties():
    td = TensorDict(n={"m": {"a": 1}}, kept={}, other={"b": 2}).lock_()
    renamed = td.rename_keys({("n", "m", "a"): "a"})
    assert set(renamed.keys()) == {"a", "kept", "other"} and not renamed["other"].is_locked


def test_a_new_batch_size_keeps_the_device():
    td = TensorDict(a=Z(2), batch_size=[2], device="meta")
    td.update(TensorDict(a=Z(3), batch_size=[3]), update_batch_size=True)
    assert td.shape == (3,) and td.is_meta and td["a"].is_meta


def test_new_containers():
    td = sample(ROWS).refine_names("a", "b").set("u", UnbatchedTensor(torch.ones(5)))
    assert td.new_zeros(4, 3, 2).names == [None, "a", "b"] and td.new_zeros(4)["u"].all()
    assert td.exclude("u").new_tensor([1, 2])["x"].tolist() == [1, 2]
    assert td.empty(True, batch_size=[3])["inner"].shape == (3, 2)
    assert td.empty(True, batch_size=[5]).shape == (5,)


def test_apply_fits_values_that_are_alike_to_a_new_batch_size():
    td = sample(ROWS).set("label", "same")
    for source in (td, lazy(td)):
        assert source.apply(lambda leaf: leaf[0], batch_size=[2])["label"] == "same"
    with pytest.raises(RuntimeError, match="'label'"):
        sample(ROWS).apply(lambda leaf: leaf[0], batch_size=[2])


def test_expand_as_a_container_expands_the_features():
    model = TensorDict(a=Z(3, 4), batch_size=[3])
    assert TensorDict(a=Z(1, 1), batch_size=[1]).expand_as(model)["a"].shape == (3, 4)


def test_an_index_of_several_dimensions_drops_the_name():
    td = sample(ROWS).refine_names("a", "b")
    assert td[torch.tensor([[0], [1]])].names == [None, None, "b"]


def test_sizes_may_be_tensors_arrays_and_ranges():
    td = sample(ROWS)
    check(td.repeat(torch.tensor([1, 2])), ROWS.repeat(1, 2))
    for sizes in (torch.tensor(2), np.array([2, 1]), range(2, 0, -1)):
        check(td.split(sizes)[1], ROWS[2:])


@pytest.mark.parametrize("name", ["stack", "cat", "lazy_stack", "maybe_dense_stack"])
def test_joining_takes_iterators_and_tensors(name):
    join, model = getattr(tensordict, name), torch.cat if name == "cat" else torch.stack
    check(join(iter(sample(ROWS))), model(list(ROWS)))
    assert torch.equal(join(list(ROWS)), model(list(ROWS)))


def test_lists_of_containers_are_stacked_densely_if_they_can_be():
    assert type(TensorDict(n=[TensorDict(a=1), TensorDict(a=2)])["n"]) is TensorDict
    assert type(TensorDict(n=[TensorDict(a=1), TensorDict(b=2)])["n"]) is LazyStackedTensorDict


def test_each_member_takes_one_string_of_a_list():
    stack = lazy(sample(ROWS)).set("label", ["a", "b", "c"])
    assert stack[1]["label"] == "b" and stack.to_lazystack() is stack


@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        (lambda t: t.select(), (2, 0)),
        (lambda t: t.flatten_keys(), (2, 0)),
        (lambda t: t.apply(torch.neg), (2, 0)),
        (lambda t: t.to("meta"), (2, 0)),
        (lambda t: t.unsqueeze(0), (1, 2, 0)),
        (lambda t: t.transpose(0, 1), (0, 2)),
        (lambda t: torch.stack([t, t, t]), (3, 2, 0)),
    ],
)
def test_an_empty_lazy_stack_keeps_its_batch_size(operation, shape):
    assert operation(LazyStackedTensorDict(batch_size=[2], stack_dim=1)).shape == shape


def test_a_lazy_stack_prints_the_kinds_of_its_first_member():
    stack = lazy_stack([TensorDict(n={"a": 1}, s=text) for text in "ab"])
    assert repr(stack).splitlines()[1:] == ["    n: {a: i64[]},", "    s: str})"]


def test_non_tensor_wrappers():
    rows = NonTensorData("a", [2]).maybe_to_stack()
    assert type(rows) is NonTensorStack and rows.tolist() == ["a", "a"]
    assert NonTensorData("a").maybe_to_stack().data == "a"
    assert TensorDict(s="a", device="cpu").get("s").is_cpu
    assert MetaData[int](1).data == 1 and MetaData[list[int]]([1]).data == [1]
    with pytest.raises(TypeError, match="needs int data"):
        MetaData[int]("1")


def test_new_rows_of_a_strict_class_hold_valid_values():
    class Clip(tensordict.TensorClass, strict=True):
        x: torch.Tensor
        path: tensordict.PerRow[str]

    clips = Clip(Z(2), ["a", "b"], batch_size=[2])
    grown = [clips.pad([0, 1]), clips.new_zeros(1), tensordict.pad_sequence([clips, clips[:1]])]
    assert [item.path.tolist() for item in grown] == [["a", "b", ""], [""], [["a", "b"], ["a", ""]]]


def test_one_value_written_to_every_row_stays_one_value():
    td = TensorDict(batch_size=[3])
    td[:] = TensorDict(s="a", batch_size=[3])
    assert td["s"] == "a"


def test_tensors_among_non_tensor_values_can_be_converted():
    rows = NonTensorStack(Z(1), "a")
    assert rows.tolist(convert_tensors=True) == [[0], "a"]
    assert isinstance(rows.tolist(convert_tensors="numpy")[0], np.ndarray)


def test_contiguous_shares_the_strings_only_if_it_shares_the_tensors():
    td = sample(ROWS)
    td.transpose(0, 1).contiguous()[0] = sample(ids(3, start=50))
    check(td, ROWS)
    td.contiguous().to("cpu")[0] = sample(ids(2, start=50))
    check(td, torch.cat([ids(1, 2, start=50), ROWS[1:]]))


def test_attrs_records_unbatched_tensors():
    td = TensorDict(a=Z(1).long(), u=UnbatchedTensor(Z(1)))
    restored = td.half().to(td.attrs())
    assert (restored["a"].dtype, restored["u"].dtype) == (torch.int64, torch.float32)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("leaves_only", [False, True])
def test_the_short_path_of_listings_agrees_with_the_general_one(box, nested, leaves_only):
    def listings(*args):
        items = [(key, type(value)) for key, value in box.items(*args)]
        return list(box.keys(*args)), items, [type(value) for value in box.values(*args)]

    assert listings(nested, leaves_only) == listings(
        nested, leaves_only, tensordict.default_is_leaf
    )
