import pytest
import torch

from tensordict import TensorDict, assert_allclose_td, assert_close, lazy_stack
from tests.containers import Sample
from tests.math.samples import (
    LABELS,
    agree,
    batch,
    jagged,
    pair,
    ragged,
    worded,
    words,
)


def test_equality_compares_tensors_and_values(make):
    source = batch()
    other = source.clone()
    other[0, 1] = batch(start=50)[0, 1]
    td, same = make(source), torch.tensor([[True, False, True], [True] * 3])
    for partner in (other, make(other.clone()), other.to_dict()):
        agree(td == partner, torch.eq, td, other)
        agree(td != partner, torch.ne, td, other)
        assert torch.equal((td == partner).get("label"), same)
        assert torch.equal((td != partner).get("label"), ~same)


def test_a_number_leaves_values_alone(make):
    td = make()
    assert words(td == 1) == words(td > 1) == LABELS
    assert (td != 1).all()
    assert not (td == 1).any()


def test_single_values():
    single = worded("u", "w").set("s", "u")
    assert (single == worded("u", "w"))["s"].tolist() == [True, False]
    assert (worded("u", "w") == single)["s"].tolist() == [True, False]
    assert (worded("u", "w") == {"a": 1, "s": "w"})["s"].tolist() == [False, True]
    assert (single.to("cpu") != single)["s"].tolist() == [False, False]
    assert (single == worded("u", "w").set("s", torch.ones(2)))["s"].tolist() == [False, False]


def test_a_field_that_is_none_compares_as_none():
    item = Sample.from_tensordict(batch())
    assert (item == item.to_tensordict(retain_none=True)).all()
    assert not (item == item.to_tensordict().set("extra", "word")).extra.any()


@pytest.mark.parametrize("extra", [torch.ones(2), "word", {}])
def test_keys_must_agree(extra):
    for first, second in ((pair(), pair().set("c", extra)), (pair().set("c", extra), pair())):
        with pytest.raises(KeyError, match="'c'"):
            _ = first == second


def test_other_objects_are_unequal_and_unordered():
    assert (pair() == None) is False  # noqa: E711
    assert (pair() != "word") is True
    with pytest.raises(TypeError):
        _ = pair() < "word"


def test_all_and_any(make):
    td = make() > 0.5
    agree(td.all(0), lambda x: x.all(0), td)
    agree(td.any(-1), lambda x: x.any(1), td)
    assert (td.any(), td.all()) == (True, False)
    with pytest.raises(RuntimeError, match="out of range"):
        td.all(2)


def test_all_and_any_of_special_containers():
    assert (TensorDict().all(), TensorDict(s="word").any()) == (True, False)
    assert (ragged() == ragged()).all()
    assert (jagged() == jagged()).all()


def test_assert_close(make):
    source = batch()
    td, off = make(source.clone()), source.clone()
    off["inner", "y"] += 0.01
    assert assert_close(td, source) is assert_allclose_td(source, td) is True
    assert assert_close(td, off, rtol=0, atol=0.02)
    with pytest.raises(AssertionError, match=r"(?s)\('top', 'inner', 'y'\).*not close.*note$"):
        assert_close(td, off, msg="note", prefix="top")
    with pytest.raises(AssertionError, match="dtype"):
        assert_close(td, source.double())
    with pytest.raises(KeyError, match="'x'"):
        assert_close(td, source.exclude("x"))
    assert assert_close(td, source.exclude("x"), intersection=True)


def test_assert_close_of_special_entries():
    nan = pair() * float("nan")
    assert assert_close(nan, nan)
    assert assert_close(ragged(), ragged())
    assert assert_close(jagged(), jagged())
    with pytest.raises(AssertionError):
        assert_close(nan, nan, equal_nan=False)
    with pytest.raises(AssertionError, match="holds a Tensor"):
        assert_close(pair(), pair().set("a", "word"))
    with pytest.raises(KeyError, match="'e'"):
        assert_close(lazy_stack([m.exclude("e") for m in ragged()]), ragged())
    with pytest.raises(TypeError, match="two containers"):
        assert_close(pair(), torch.ones(2))


def test_strict_closeness_compares_text_batch_sizes_and_classes(make):
    source = batch()
    td, changed = make(source.clone()), source.clone()
    assert assert_close(td, make(source.clone()), strict=True)
    changed["label"][1][0] = "other"
    assert assert_close(td, make(changed.clone()))
    with pytest.raises(AssertionError, match=r"at key 'label' is '.+', but 'other' was expected"):
        assert_close(td, make(changed), strict=True)
    with pytest.raises(AssertionError, match=r"batch size is \[2\], but \[\]"):
        assert_close(pair(), TensorDict(pair().to_dict()), strict=True)
    with pytest.raises(AssertionError, match="class is Sample, but TensorDict"):
        assert_close(Sample.from_tensordict(source), source, strict=True)
